"""The shape and the speed that a compaction reached."""

import copy
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gaugelasso.model.spec import Kind, Spec
from gaugelasso.replay import Replayed

SATURATED, OVER_PROVISIONED = 0.9, 0.5


def verdicts(before: Spec, after: Spec, kinds: Collection[Kind]) -> dict[str, dict[str, Any]]:
    """For each kind of axis that was under pressure, the share of channels kept, overall and by depth."""
    result: dict[str, dict[str, Any]] = {}
    for kind in kinds:
        pairs = list(zip(before.widths()[kind], after.widths()[kind], strict=True))
        # The head sizes of a layer that has lost its attention say nothing about head sizes.
        moot = [kind in ("qk", "vo") and not layer.heads for layer in after.layers]
        judged = [pair for pair, skip in zip(pairs, moot, strict=True) if not skip]
        kept = sum(new for _, new in judged) / max(1, sum(old for old, _ in judged))
        by_layer = [
            _verdict(new / old) if old and not skip else None
            for (old, new), skip in zip(pairs, moot, strict=True)
        ]
        result[kind] = {"kept": kept, "verdict": _verdict(kept), "by_layer": by_layer}
    return result


def _verdict(kept: float) -> str:
    return "saturated" if kept > SATURATED else "over-provisioned" if kept < OVER_PROVISIONED else "balanced"


def serving_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def serving_copy(model: Any, device: torch.device) -> Any:
    return copy.deepcopy(model).to(device, serving_dtype(device))


@torch.no_grad()
def as_graph(forward: Callable[[Tensor], object], batch: Tensor) -> Callable[[], None]:
    """A pass that takes only the GPU's time, where Python may launch kernels more slowly than they run."""
    replay = partial(Replayed(forward), batch)
    replay()
    torch.cuda.empty_cache()  # A capture can neither use cached memory nor free it.
    replay()
    return replay


@torch.no_grad()
def latencies_ms(
    calls: Mapping[str, Callable[[], object]], device: torch.device, *, seconds: float = 1.0
) -> dict[str, float]:
    """The median wall time of each call. They take turns, so a change in load falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    rounds, deadline = 0, 0.0
    while rounds < 6 or (time.perf_counter() < deadline and rounds < 200):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times[name].append(1e3 * (time.perf_counter() - start))
        rounds, deadline = rounds + 1, deadline or time.perf_counter() + seconds
    return {name: statistics.median(values[1:]) for name, values in times.items()}
