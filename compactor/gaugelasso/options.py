"""The options of `gaugelasso compact`, their defaults, and the schedule that follows from them."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gaugelasso import ranks
from gaugelasso.errors import InputError, require
from gaugelasso.export.writer import Format
from gaugelasso.method.settings import DROPS, Schedule, Target
from gaugelasso.model.source import Source
from gaugelasso.model.spec import KINDS, Kind

LEARN_SHARE, PRESSURE_SHARE = 0.04, 0.46
MINILM_SIZE = 6 * 384**2
VOCABULARY_PACE = 0.3
"""For a text encoder. It is low, as Adam moves a rare token by about eight steps whenever it is seen."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """The fields are the options of `gaugelasso compact`, and mean the same."""

    model: str
    data: Path | Sequence[Path] | None = None
    out: Path
    target_fma: float | None = None
    target_loss: float | None = None
    target_speedup: float | None = None
    max_loss_increase: float | None = None
    min_agreement: float | None = None
    eval_data: Path | Sequence[Path] | None = None
    steps: int = 4000
    export: Format = "native"
    axes: tuple[Kind, ...] = KINDS
    drop: tuple[str, ...] | None = None
    generated: float | None = None
    multiple: int | None = None
    context: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    refit: bool = False
    text_field: str = "text"
    pair_field: str | None = None
    seed: int = 0
    device: str | None = None
    checkpoint_seconds: float = 60

    def __post_init__(self) -> None:
        Target(
            context=1,
            axes=self.axes,
            drop=self.drop or (),
            uniform=self.export == "stock",
            fma=self.target_fma,
            loss=self.target_loss,
            speedup=self.target_speedup,
        )
        require(self.steps >= 1, f"there must be at least 1 step, not {self.steps}")
        require(self.export in ("native", "stock"), f"the export is native or stock, not {self.export!r}")
        gate = self.max_loss_increase
        require(gate is None or 0 <= gate < math.inf, f"the largest loss increase cannot be {gate}")
        least = self.min_agreement
        require(least is None or 0 <= least <= 1, f"the least agreement is a share from 0 to 1, not {least}")
        share = self.generated
        require(share is None or 0 <= share <= 1, f"the generated text is a share from 0 to 1, not {share}")
        require(listed(self.data) or share in (None, 1), "with no --data, all of the text must be generated")
        require(self.context is None or self.context >= 4, "the context must be at least 4 tokens")
        require(self.batch_size is None or self.batch_size >= 1, "a batch must have at least 1 row")
        require(self.seed >= 0, "the seed cannot be negative")

    @property
    def gated(self) -> bool:
        return self.max_loss_increase is not None or self.min_agreement is not None


def listed(paths: Path | Sequence[Path] | None) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths or ()]


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    require(
        kind in ("cpu", "cuda") and (index or "0").isdecimal(), f"the device is cpu or cuda, not {name!r}"
    )
    if kind == "cpu":
        return torch.device("cpu")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    require(number < torch.cuda.device_count(), f"there is no GPU cuda:{number}")
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError("the GPU ran out of memory; lower --batch-size or --context") from error


def _encoder_rate(source: Source) -> float:
    """A step moves every weight by about the rate, so a larger model strays further, and labels flip first.

    The constants are from runs of all-MiniLM-L6-v2, DistilBERT on SST-2 and bert-base-NER.
    """
    config = source.model.config
    larger: float = max(1, config.num_hidden_layers * config.hidden_size**2 / MINILM_SIZE)
    return (4e-4 if source.chooses_labels else 1e-3) / larger


def with_defaults(job: Job, source: Source, device: torch.device) -> Job:
    config, decoder = source.model.config, source.model.can_generate()
    longest = source.longest
    context = job.context or min(longest, 512 if decoder and device.type == "cuda" else 128)
    if source.images:
        require(job.context in (None, longest), f"an image is always {longest} tokens; leave out --context")
        context = longest
    require(context <= longest, f"a context of {context} is more than the model's {longest} positions")
    require(decoder or listed(job.data), "give --data: only a language model can write its own")
    require(decoder or not job.generated, "only a language model can generate text; leave out --generated")
    full_batch, full_rate = (4096, 2e-4) if decoder else (8192, _encoder_rate(source))
    rows = job.batch_size or max(1, (full_batch if device.type == "cuda" else 1024) // context)
    defaults: dict[str, Any] = {
        "context": context,
        "target_fma": 0.5 if job.target_loss is None and job.target_speedup is None else None,
        # Much of a small model's time is in launches and norms, which only go with their block.
        "drop": () if job.target_speedup is None else ("layers",) if job.export == "stock" else DROPS,
        "generated": 0.0 if listed(job.data) else 1.0,
        "multiple": 32 if config.hidden_size >= 256 else 8,
        "batch_size": rows,
        # In distillation, Adam's noise floor goes as the square of the rate over the tokens a step.
        "learning_rate": full_rate * min(1, rows * context * ranks.count() / full_batch) ** 0.5,
    }
    return replace(job, **{key: value for key, value in defaults.items() if getattr(job, key) is None})


def plan(job: Job, source: Source) -> tuple[Target, Schedule]:
    assert job.context is not None
    assert job.multiple is not None
    assert job.learning_rate is not None
    stock = job.export == "stock"
    target = Target(
        context=job.context,
        fma=job.target_fma,
        loss=job.target_loss,
        speedup=job.target_speedup,
        axes=job.axes,
        drop=job.drop or (),
        multiple=job.multiple,
        uniform=stock,
        divisible=stock and source.model.config.model_type == "llama",
    )
    learn, pressure = math.ceil(LEARN_SHARE * job.steps), int(PRESSURE_SHARE * job.steps)
    schedule = Schedule(
        learn_steps=learn,
        pressure_steps=pressure,
        recover_steps=job.steps - learn - pressure,
        learning_rate=job.learning_rate,
        vocabulary_pace=0 if source.images or source.model.can_generate() else VOCABULARY_PACE,
        focus=True,
    )
    return target, schedule
