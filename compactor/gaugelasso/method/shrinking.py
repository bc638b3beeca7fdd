"""A model with its optimizer and its penalty, which are cut together."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gaugelasso import ranks
from gaugelasso.errors import require
from gaugelasso.method import depth
from gaugelasso.method.adam import best_adam
from gaugelasso.method.axes import Cut, Kept, Scores, declare, reorder
from gaugelasso.method.controller import Controller
from gaugelasso.method.penalty import Penalty
from gaugelasso.method.planning import Planner
from gaugelasso.method.prices import Timer
from gaugelasso.method.reach import check_reachable
from gaugelasso.method.sensitivity import Sensitivity, removal_costs
from gaugelasso.method.settings import Schedule, Target
from gaugelasso.method.state import State
from gaugelasso.model.spec import AxisId
from gaugelasso.model.transformer import Transformer

Probe = Callable[[Transformer], Tensor]
"""The loss of a model on one fixed batch."""
Repair = Callable[[Transformer, Transformer, list[int] | None], None]
"""Takes the models before and after a cut, and the stream's kept channels, and adjusts the second."""

WARMUP_STEPS = 200


class Shrinking:
    """It can take a step, rank its channels and lose some. `GaugeLasso` decides when."""

    def __init__(
        self,
        model: Transformer,
        target: Target,
        schedule: Schedule,
        *,
        sensitivity: Sensitivity | None = None,
        repair: Repair | None = None,
        timer: Timer | None = None,
    ) -> None:
        require(
            not target.speedup or (timer and schedule.focus), "a speed-up target needs `timer` and `focus`"
        )
        require(model.embedding.dtype == torch.float32, "keep the weights in float32, and use autocast")
        require(model.spec.final_gain or not model.spec.tied, "tied embeddings need `final_gain`")
        self.model, self.target, self.schedule = model, target, schedule
        self._sensitivity, self._repair, self._timer = sensitivity, repair, timer
        self.controller: Controller | None = None
        self.revision = 0
        """Changes whenever a captured CUDA graph of `update` has become stale."""
        self._rho, self._loss_sum = (torch.zeros((), device=model.embedding.device) for _ in range(2))
        for parameter in model.parameters():
            ranks.broadcast(parameter.data)
        self.state = State(start_fma=self.fma, embedding_rms=float(self._embedding_rms()))
        self.attach(steps=0)
        if target.compacts:
            check_reachable(model.spec, target, self._sizes, timer)

    @property
    def fma(self) -> float:
        return self.model.spec.fma(self.target.context)

    @torch.no_grad()
    def update(self, loss: Tensor, gradients: Sequence[Tensor | None]) -> None:
        """The device's half of a step. It never waits for the host, so it can be captured in a graph."""
        self._loss_sum += loss
        self.adam.gather(gradients)
        ranks.average(self.adam.gradients)
        pressed = self.state.phase == "pressure" and self.schedule.penalty != "none"
        self.adam.step(
            self.penalty.coefficients(self._rho * self.penalty.share) if pressed else None,
            coupled=self.schedule.update == "coupled",
            decay=0.0 if pressed else self.schedule.weight_decay,
        )

    def attach(self, *, steps: float) -> None:
        """Builds the optimizer and the penalty for the model's present shape, with zero moments."""
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad and p.numel()}
        pace = self.schedule.vocabulary_pace
        paced = pace and self.state.phase == "recover" and "embedding" in trained
        self.adam = best_adam(self.model.embedding.device)(
            trained, steps, {"embedding": pace} if paced else {}
        )
        self.penalty = self._penalty(uniform=self.target.uniform)
        self._sizes = self._planner.sizes(self.model.spec, (axis.id for axis in self.penalty.axes))
        self._rho.fill_(self.controller.rho if self.controller else 0.0)
        self._set_learning_rate()
        self._clock = time.perf_counter()
        self.revision += 1

    def scores(self) -> Scores:
        """Each channel's strength: a ranking of its utility per FMA, not a prediction of the loss."""
        return self.penalty.by_axis(ranks.broadcast(self.penalty.strengths()))

    @torch.no_grad()
    def cut(self, kept: Kept, probe: Probe | None = None) -> bool:
        """Keeps only the listed channels, with their optimizer state, unless `probe` shows harm."""
        model = self.model
        cut = Cut(model.spec, kept, self.adam.device)
        smaller = Transformer.from_tensors(cut.spec, cut.apply(model.state_dict()), model.frozen())
        if probe is not None:
            before, after = ranks.average(torch.stack([probe(model), probe(smaller)]).float()).tolist()
            if not after - before <= max(1e-3, 0.01 * abs(before)):
                self.state.refused_cuts += 1
                return False
        if self._repair:
            self._repair(model, smaller, kept.get(AxisId("residual")))
        self._become(smaller, lambda moments, power: cut.apply(moments, power=power))
        return True

    @torch.no_grad()
    def drop_layers(self, gone: Sequence[int]) -> None:
        """The layers after them move up, with their optimizer state."""
        model, state = self.model, self.state
        present = sorted(
            set(range(len(model.spec.layers) + len(state.layers_dropped))) - {*state.layers_dropped}
        )
        state.layers_dropped = sorted(state.layers_dropped + [present[index] for index in gone])
        frozen = depth.renumbered({name: model.get_parameter(name) for name in model.frozen()}, gone)
        tensors = depth.renumbered(model.state_dict(), gone)
        smaller = Transformer.from_tensors(depth.shallower(model.spec, gone), tensors, frozen)
        self._become(smaller, lambda moments, _: depth.renumbered(moments, gone))

    def refocus(self) -> None:
        """Tells a new penalty which channels the controller has under pressure."""
        if self.controller and self.controller.pressed:
            self.penalty.focus(self.controller.pressed)

    def _recover(self) -> None:
        """With the penalty gone, a vocabulary table can learn and keep the tokens that the data lacks."""
        self.state.phase, self.state.recovery_start = "recover", self.state.step
        if self.schedule.vocabulary_pace:
            fresh = {"embedding": torch.zeros_like(self.model.embedding.requires_grad_())}
            self._become(self.model, lambda moments, _: {**fresh, **moments})

    def _become(
        self, smaller: Transformer, carry: Callable[[Mapping[str, Tensor], int], Mapping[str, Tensor]]
    ) -> None:
        old, clock = self.adam, self._clock
        self.model.become(smaller)
        self.attach(steps=float(old.steps))
        self.adam.fill(self.adam.first, carry(old.views(old.first), -1))
        self.adam.fill(self.adam.second, carry(old.views(old.second), -2))
        self._clock = clock

    @property
    def _planner(self) -> Planner:
        return Planner(self.target, self.state.prices, self._timer)

    def _penalty(self, *, uniform: bool) -> Penalty:
        spec, product = self.model.spec, self.schedule.penalty == "product"
        axes = declare(spec, self.target.axes, uniform=uniform)
        return Penalty(spec, self.target.context, axes, self.adam, product=product)

    def _fma_with(self, counts: dict[AxisId, int]) -> float:
        counts = {axis: max(count, self._sizes[axis][0]) for axis, count in counts.items()}
        return self.model.spec.fma(self.target.context, counts)

    def _embedding_rms(self) -> Tensor:
        return self.model.embedding.detach().square().mean().sqrt()

    def _set_learning_rate(self) -> None:
        state, schedule = self.state, self.schedule
        share = min(1, (state.step + 1) / min(WARMUP_STEPS, math.ceil(schedule.learn_steps / 2)))
        if state.phase == "recover":
            share = (schedule.steps - state.step) / max(1, schedule.steps - state.recovery_start)
        self.adam.learning_rate.fill_(schedule.learning_rate * share)

    def _saliences(self, penalty: Penalty | None = None) -> Scores:
        penalty = penalty or self.penalty
        if self._sensitivity:
            seeds = range(self.state.step, self.state.step + self.schedule.draws)
            return removal_costs(self.model, penalty, self._sensitivity, seeds)
        return penalty.by_axis(ranks.broadcast(penalty.saliences()))

    def _matching_rho(self) -> float:
        """The rho at which the penalty pulls on a typical weight as hard as the task does."""
        second = self.adam.second[:: len(self.adam.second) // 20_000 | 1]
        gradient = second.where(second > 0, math.nan).nanmedian().nan_to_num().sqrt()
        return float(ranks.broadcast(gradient / self.penalty.force()))

    def _prepare_channels(self) -> None:
        """Pretrained weights start far from balance. Tied axes also need each layer sorted by strength."""
        penalty = self._penalty(uniform=False) if self.target.uniform else self.penalty
        for _ in range(4 * (self.schedule.penalty == "symmetric")):
            penalty.rebalance()
        if self.target.uniform:
            scores = (
                self._saliences(penalty)
                if self._sensitivity
                else penalty.by_axis(ranks.broadcast(penalty.strengths()))
            )
            # A stock model has one table of relative biases, so its layers' heads must stay in step.
            adam, kinds = self.adam, ("ffn",) if self.model.spec.relative_bias else ("ffn", "heads")
            for tensors in (self.model.state_dict(), adam.views(adam.first), adam.views(adam.second)):
                for axis in (axis for axis in penalty.axes if axis.id.kind in kinds):
                    reorder(axis, np.argsort(-scores[axis.id], kind="stable").tolist(), tensors)
