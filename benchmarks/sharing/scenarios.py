"""Who runs beside whom. The first tenant is the one whose latency counts."""

from dataclasses import dataclass, replace

from benchmarks.sharing.modes import MODES, Layout

IDLE = "idle"
FLOORPLAN = ("Floorplan",)


@dataclass(frozen=True)
class Case:
    first: str
    others: str
    seconds: float
    modes: tuple[str, ...] = MODES


@dataclass(frozen=True)
class Scenario:
    layout: Layout
    cases: tuple[Case, ...]


_PROFILES = ("gemm", "decode", "copy")  # Compute, Balanced, Bandwidth
_FOUR = Layout(tenants=4, sms=32, cluster_size=2, percentage=25)
_RIVALS = ("MPS percentage", "Floorplan")

SCENARIOS = {
    "4x32": Scenario(
        _FOUR,
        (
            Case("decode", IDLE, 0.5),
            Case("decode", "gemm", 5),
            Case("decode", "copy", 5),
            *(Case("decode", others, 1.2) for others in ("decode", "prefill", "encoder")),
            Case("decode-1b", IDLE, 0.5),
            *(Case("decode-1b", others, 1.2) for others in ("gemm", "copy")),
            Case("cluster2", "cluster2", 0.3),
            # The rest of the interference table.
            *(
                Case(first, others, 0.4, FLOORPLAN)
                for first in ("gemm", "copy")
                for others in (IDLE, *_PROFILES)
            ),
        ),
    ),
    "4x32-paced": Scenario(
        replace(_FOUR, neighbours_traffic="Paced"),
        (
            Case("decode", "copy", 5, _RIVALS),
            Case("decode-1b", "copy", 1.2, _RIVALS),
            # What pacing costs neighbours of other kinds.
            *(Case("decode", others, 0.6, _RIVALS) for others in ("gemm", "decode", "prefill", "encoder")),
        ),
    ),
    "3x40": Scenario(
        Layout(tenants=3, sms=40, cluster_size=8, percentage=31),
        (Case("decode", "gemm", 5, _RIVALS), Case("decode", "copy", 5, _RIVALS)),
    ),
    "3x32": Scenario(
        Layout(tenants=3, sms=32, cluster_size=8, percentage=25),
        tuple(Case(f"cluster{size}", f"cluster{size}", 0.3) for size in (4, 8)),
    ),
}
