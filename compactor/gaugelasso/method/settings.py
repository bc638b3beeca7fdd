"""What to aim for, and how to get there."""

import math
from dataclasses import dataclass
from typing import Literal

from gaugelasso.errors import require
from gaugelasso.model.spec import KINDS, Kind

DROPS = ("layers", "blocks")
SPEED_TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class Target:
    """With only `fma`, the budget is always met. With `loss`, that comes first and `fma` may be missed."""

    context: int
    """The sequence length at which attention is costed."""
    fma: float | None = None
    """The share of the FMA to keep."""
    loss: float | None = None
    """The training loss to hold under pressure. Recovery ends well below it."""
    speedup: float | None = None
    """A budget in measured time, in place of the other two. It needs a focused schedule and a timer."""
    axes: tuple[Kind, ...] = KINDS
    drop: tuple[str, ...] = ()
    """With a budget, whole `layers`, or attention and FFN `blocks`, may go before pressure starts."""
    multiple: int = 8
    """FFN and residual widths become multiples of this; head sizes, of this or 8."""
    uniform: bool = False
    """Keeps all layers alike, as the stock export needs."""
    divisible: bool = False
    """With `uniform`, keeps the residual width a multiple of the head count, as stock Llama needs."""

    def __post_init__(self) -> None:
        require(self.context >= 1, f"the context must be at least 1 token, not {self.context}")
        require(
            self.fma is None or 0 < self.fma < 1,
            f"the FMA target is the share to keep, above 0 and below 1, not {self.fma}",
        )
        require(
            self.loss is None or 0 < self.loss < math.inf,
            f"the loss target must be positive, not {self.loss}",
        )
        require(
            self.speedup is None or 1 < self.speedup < math.inf,
            f"the speed-up target is how many times faster to be, above 1, not {self.speedup}",
        )
        require(
            self.speedup is None or (self.fma is None and self.loss is None),
            "a speed-up target takes the place of the FMA and loss targets; give only one kind",
        )
        require(
            set(self.drop) <= set(DROPS),
            f"what can be dropped is layers, blocks or none, not {', '.join(self.drop)}",
        )
        require(not self.drop or self.loss is None, "layers and blocks cannot be dropped under a loss target")
        require(
            not (self.uniform and "blocks" in self.drop),
            "a stock export can drop whole layers, but not single blocks",
        )
        require(self.multiple >= 1, f"widths cannot be multiples of {self.multiple}")
        require(
            self.axes and set(self.axes) <= set(KINDS),
            f"the axes must be among {', '.join(KINDS)}, not {', '.join(self.axes) or 'none'}",
        )

    @property
    def compacts(self) -> bool:
        return self.fma is not None or self.loss is not None or self.speedup is not None


@dataclass(frozen=True, kw_only=True)
class Schedule:
    learn_steps: int
    """No pressure. The learning rate warms up, and the loss at the end is taken as the noise floor."""
    pressure_steps: int
    """At most. What is left when the budget is met goes to recovery. With 0, the model is cut in one go."""
    recover_steps: int
    """No pressure, and the learning rate falls to zero."""
    learning_rate: float
    weight_decay: float = 0.0
    """Only while there is no pressure."""
    vocabulary_pace: float = 0.0
    """Above 0, the vocabulary table learns in recovery at this share of the rate, even if it was frozen."""
    focus: bool = False
    """With a budget, presses only the channels that it has no room for, ranking them anew at each stage.

    For pretrained weights, which are slow to grow back once they have all been shrunk."""
    update: Literal["implicit", "coupled"] = "implicit"
    """A shrinking step after Adam's, or the paper's way, in Adam's gradient, which removes more slowly."""
    penalty: Literal["symmetric", "product", "none"] = "symmetric"
    """The product of a channel's norms, and none at all, are there for comparison. They do not rebalance."""

    def __post_init__(self) -> None:
        require(self.learn_steps >= 1, "there must be at least one step before pressure starts")
        require(min(self.pressure_steps, self.recover_steps) >= 0, "a number of steps cannot be negative")
        require(
            0 < self.learning_rate < math.inf, f"the learning rate must be positive, not {self.learning_rate}"
        )
        require(0 <= self.weight_decay < math.inf, f"the weight decay cannot be {self.weight_decay}")
        require(
            0 <= self.vocabulary_pace < math.inf, f"the vocabulary's pace cannot be {self.vocabulary_pace}"
        )
        require(self.update in ("implicit", "coupled"), f"unknown update {self.update!r}")
        require(self.penalty in ("symmetric", "product", "none"), f"unknown penalty {self.penalty!r}")

    @property
    def steps(self) -> int:
        return self.learn_steps + self.pressure_steps + self.recover_steps

    @property
    def stages(self) -> int:
        """Of focused pressure. Channels take about 250 steps to die."""
        return min(8, max(1, self.pressure_steps // 250))

    @property
    def draws(self) -> int:
        """Of the sensitivity, for one ranking. Each costs less than a step."""
        return min(64, max(8, self.steps // self.stages // 8))

    @property
    def interval(self) -> int:
        """Steps between inspections, the only times at which the host waits for the device."""
        return min(25, max(2, (self.pressure_steps or self.steps) // 40))
