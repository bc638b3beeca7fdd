"""What moving running tenants adds to the share of SMs held, on the streams of `packing` and 8 GPUs.

Two models show what is left to gain. They count SMs, and know no sides or GPCs.
"""

import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

from benchmarks.placement.fleets import SMS_PER_GPU, Request, draw_request, recorded_fleet
from benchmarks.placement.packing import Floorplan, Grant, Scheme, until_refused
from floorplan_core.api.topology import Share
from floorplan_core.placement import Fleet, Placement

GPUS = 8
ALIGNED_SMS_PER_GPU = 120
MOST_MIGRATIONS = 3
_OWNER = "default", "placed"


class WithMoves:
    """The real placement, as the operator calls it, when every tenant has `maxSMs`."""

    def __init__(self, size: int) -> None:
        self.fleet = Fleet()
        self.held: dict[str, dict[object, Share]] = {}
        self.grants = self.moves = 0
        for gpu in recorded_fleet(size):
            self.fleet.put(gpu)

    def grant(self, request: Request) -> Grant | None:
        asked = request.partition(maxSMs="all"), ("default", "new")
        fitting = self.fleet.choose(*asked)
        choice = fitting if isinstance(fitting, Placement) else self.fleet.rearrange(*asked)
        if choice is None:
            return None
        held, tenant = self.held.setdefault(choice.gpu.name, {}), object()
        for move in choice.moves:
            held.update({other: move.after for other, share in held.items() if share is move.before})
        held[tenant] = choice.share
        self.grants, self.moves = self.grants + 1, self.moves + len(choice.moves)

        def store() -> None:
            self.fleet.put(choice.gpu)
            for share in held.values():
                self.fleet.hold(choice.gpu.name, share, _OWNER)

        def release() -> None:
            del held[tenant]
            store()

        store()
        return Grant(len(choice.share.sms), release)


@dataclass(frozen=True, eq=False)
class _Tenant:
    sms: int
    aligned: bool

    @classmethod
    def of(cls, request: Request) -> "_Tenant":
        return cls(request.sms + -request.sms % request.cluster_size, request.cluster_size == 8)


class Migrating:
    """No GPU has gaps, and a few tenants of one GPU may go to others, which would restart their pods."""

    def __init__(self, size: int) -> None:
        self.gpus: list[list[_Tenant]] = [[] for _ in range(size)]

    def grant(self, request: Request) -> Grant | None:
        tenant = _Tenant.of(request)
        if not (_join(self.gpus, tenant) or self._migrate_for(tenant)):
            return None
        return Grant(tenant.sms, lambda: next(gpu for gpu in self.gpus if tenant in gpu).remove(tenant))

    def _migrate_for(self, tenant: _Tenant) -> bool:
        for count in range(1, MOST_MIGRATIONS + 1):
            for at, gpu in enumerate(self.gpus):
                for leaving in combinations(sorted(gpu, key=lambda other: -other.sms), count):
                    left = [other for other in gpu if other not in leaving]
                    others = [list(other) for other in self.gpus if other is not gpu]
                    if _join([left], tenant) and all(_join(others, other) for other in leaving):
                        self.gpus = [*others[:at], left, *others[at:]]
                        return True
        return False


def _join(gpus: list[list[_Tenant]], tenant: _Tenant) -> bool:
    """Add it to the fullest GPU that has room, if one has."""

    def held(tenants: list[_Tenant], *, only_aligned: bool = False) -> int:
        return sum(other.sms for other in tenants if other.aligned or not only_aligned)

    for gpu in sorted(gpus, key=held, reverse=True):
        joined = [*gpu, tenant]
        if held(joined) <= SMS_PER_GPU and held(joined, only_aligned=True) <= ALIGNED_SMS_PER_GPU:
            gpu.append(tenant)
            return True
    return False


class OnePool:
    """As if a partition could span GPUs. A request is refused only when too few SMs are free in all."""

    def __init__(self, size: int) -> None:
        self.free = size * SMS_PER_GPU

    def grant(self, request: Request) -> Grant | None:
        sms = _Tenant.of(request).sms
        if sms > self.free:
            return None
        self._take(sms)
        return Grant(sms, lambda: self._take(-sms))

    def _take(self, sms: int) -> None:
        self.free -= sms


SCHEMES: list[Callable[[int], Scheme]] = [Floorplan, WithMoves, Migrating, OnePool]


def once_full(scheme: Scheme, seed: int, churn: float, step: int, arrivals: int = 200) -> float:
    """The mean of the SMs held after each of the arrivals that follow the first refusal.

    Up to that refusal, the stream is that of `until_refused`. A refused request does not come back.
    """
    rng, live, samples = random.Random(seed), list[Grant](), list[int]()
    while len(samples) < arrivals:
        if grant := scheme.grant(draw_request(rng, step=step)):
            live.append(grant)
        if samples or not grant:
            samples.append(sum(held.sms for held in live))
        if rng.random() < churn and live:
            live.pop(rng.randrange(len(live))).release()
    return statistics.mean(samples)


def at_first_refusal(scheme: Scheme, seed: int, churn: float, step: int) -> float:
    return until_refused(scheme, seed, churn, step)[0]


def report(quick: bool) -> Iterator[str]:
    seeds = range(2 if quick else 50)
    yield f"Share of the SMs of {GPUS} GPUs held, mean over {len(seeds)} seeds:\n"
    models = "Model: to other GPUs too | Model: one pool"
    yield f"| When | Sizes | Churn | No moves | With moves | Moves in 100 placements | {models} |"
    yield "|---|---|---|---|---|---|---|---|"
    for when, measure in (("At the first refusal", at_first_refusal), ("After it", once_full)):
        for step, sizes in ((1, "8, 9 ... 48"), (8, "8, 16 ... 48")):
            for churn in (0.5, 0.9):
                cells = []
                for make in SCHEMES:
                    schemes = [make(GPUS) for _ in seeds]
                    held = [measure(schemes[seed], seed, churn, step) for seed in seeds]
                    cells.append(f"{statistics.mean(held) / (GPUS * SMS_PER_GPU):.1%}")
                    if moving := [scheme for scheme in schemes if isinstance(scheme, WithMoves)]:
                        cells.append(
                            f"{100 * sum(s.moves for s in moving) / sum(s.grants for s in moving):.1f}"
                        )
                yield f"| {when} | {sizes} | {churn} | {' | '.join(cells)} |"
