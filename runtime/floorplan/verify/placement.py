"""Shows where kernels really run. Under MPS `%smid` is virtual, so no check relies on its value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch

from floorplan.sides import SURVEY_ADDRESSES, SURVEY_STRIDE, classify
from floorplan.verify.check import CannotCheck, Check, judged
from floorplan.verify.kernels import MPS_ENABLED, Kernels
from floorplan.verify.slot import read_fields, slot

# More blocks than any GPU has SMs, each held for longer than the GPU takes to start them all.
_BLOCKS = 512
_HOLD_NS = 2_000_000
# Busy neighbours add delays, and the least of many tries leaves them out.
_REPEATS = 32
_SURVEYS = 3


def check_placement() -> list[Check]:
    path = slot() / "assignment"
    try:
        fields = read_fields(path)
        sides, limit, split = fields["sides"].split(","), int(fields["memory_bytes"]), fields["split"]
    except (OSError, KeyError, ValueError) as error:
        return [judged("assignment", False, f"this process is in no partition: {path}: {error!r}")]

    kernels = Kernels()
    under_mps, total, reached = (
        kernels.attribute(MPS_ENABLED),
        torch.cuda.mem_get_info()[1],
        reach(kernels, 1),
    )
    checks = [
        judged("MPS", bool(under_mps), "connected" if under_mps else "not connected"),
        judged(
            "memory", total <= limit, f"the device reports {total >> 20} MiB, the limit is {limit >> 20} MiB"
        ),
        judged(
            "SMs", reached == len(sides), f"blocks ran on {reached} SMs at once, {len(sides)} are assigned"
        ),
        _check_sides(kernels, reached, sides),
    ]
    if split == "aligned":
        checks.append(_check_clusters(kernels, len(sides)))
    return checks


def hold(kernels: Kernels, cluster: int = 1) -> torch.Tensor:
    """Fills every SM that the process may use. Each row has a block's SM, start and end."""
    rows = torch.zeros(_BLOCKS, 3, dtype=torch.int64, device="cuda")
    kernels.launch("hold", _BLOCKS, rows, _HOLD_NS, cluster=cluster)
    return rows


def reach(kernels: Kernels, cluster: int) -> int:
    """How many SMs can run blocks of such clusters at one time."""
    _, starts, ends = hold(kernels, cluster).cpu().T
    return int(((starts[None] <= starts[:, None]) & (starts[:, None] < ends[None])).sum(1).max())


def _check_clusters(kernels: Kernels, assigned: int) -> Check:
    try:
        reached = reach(kernels, 8)
    except CannotCheck as error:
        return judged("clusters of 8", False, str(error))
    return judged("clusters of 8", reached == assigned, f"they reach {reached} of {assigned} SMs")


def _check_sides(kernels: Kernels, sms: int, assigned: list[str]) -> Check:
    """Latency tells the sides apart but cannot name them, so the larger count comes first."""
    target = torch.zeros(SURVEY_ADDRESSES * SURVEY_STRIDE, dtype=torch.uint8, device="cuda")
    rows = torch.zeros(sms, 1 + SURVEY_ADDRESSES, dtype=torch.int32, device="cuda")
    for _ in range(_SURVEYS):
        turns = torch.zeros(2, dtype=torch.int32, device="cuda")
        kernels.launch(
            "time_accesses", sms, rows, turns, target, SURVEY_STRIDE, SURVEY_ADDRESSES, _REPEATS, 0, -1
        )
        found = classify(rows[:, 1:].tolist())
        if found is not None:
            measured, expected = _tally(map(str, found)), _tally(assigned)
            return judged("sides", measured == expected, f"{measured} by latency, {expected} assigned")
    return Check("sides", "skipped", "the GPU is too busy for latencies to show the sides")


def _tally(sides: Iterable[str]) -> str:
    return "+".join(str(count) for _, count in Counter(sides).most_common())
