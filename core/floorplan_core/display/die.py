"""A GPU arranged for drawing: sides, their rows, and each row's runs of SMs."""

import string
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from floorplan_core.api.quantity import format_bytes
from floorplan_core.api.topology import GPUTopology, Health, LedgerEntry, Outage, Share, TopologySpec
from floorplan_core.display.figures import GpuFigures, TenantFigures
from floorplan_core.display.stranded import stranded_sms
from floorplan_core.placement import offered_memory

_SYMBOLS = string.ascii_uppercase + string.ascii_lowercase
_RUN = 8
_RUNS_PER_ROW = 2


@dataclass(frozen=True)
class Run:
    """SMs drawn with no gap: an aligned group, the rest of a GPC, or a lone pair."""

    sms: list[int]
    lone: bool = False


@dataclass(frozen=True)
class Row:
    label: str
    runs: list[Run]


@dataclass(frozen=True)
class DieSide:
    number: int
    sms: int
    rows: list[Row]


@dataclass(frozen=True)
class Tenant:
    number: int
    name: str
    share: Share
    per_side: str
    """Such as 16/16."""
    figures: TenantFigures

    @property
    def symbol(self) -> str:
        return _SYMBOLS[self.number % len(_SYMBOLS)]

    @property
    def profile(self) -> str:
        gpus = len(self.share.gpus or []) if isinstance(self.share, LedgerEntry) else 0
        return f"{gpus} whole GPU{'s' * (gpus > 1)}" if gpus else self.share.profile

    @property
    def terms(self) -> str:
        """Such as `up to 64 SMs, lends when idle`. Empty for a tenant that neither borrows nor lends."""
        borrows = f"up to {self.share.borrowing.max_sms} SMs" if self.share.borrowing else None
        when = {"WhenIdle": "when idle", "ForBursts": "for bursts", "Always": "always"}
        lends = f"lends {when[self.share.lend]}" if self.share.lend in when else None
        return ", ".join(filter(None, (borrows, lends)))


@dataclass(frozen=True)
class Die:
    name: str
    spec: TopologySpec
    health: Health | Outage
    sides: list[DieSide]
    tenants: list[Tenant]
    holder: dict[int, Tenant]
    """By SM id."""
    figures: GpuFigures

    @property
    def free(self) -> str:
        known, offered = self.spec.sides(), offered_memory(self.spec)
        memory = format_bytes(offered - sum(tenant.share.memory_bytes for tenant in self.tenants))
        sms = len(known.keys() - self.holder.keys())
        amounts = f"{sms} of {len(known)} SMs and {memory} of {format_bytes(offered)}"
        if self.health.state != "Healthy":
            return f"{amounts} unused, and not on offer"
        if stranded_sms(self.spec, [tenant.share for tenant in self.tenants]):
            return f"{amounts} free; those SMs are stranded, with too little memory to use them"
        return f"{amounts} free"


def die_of(
    gpu: GPUTopology, planned: Iterable[tuple[str, Share]] = (), figures: GpuFigures | None = None
) -> Die:
    """The GPU with the tenants of its ledger, followed by `planned` ones."""
    side_of = gpu.spec.sides()
    sizes = sorted(Counter(side_of.values()).items())
    held = [("/".join(filter(None, (entry.namespace, entry.pod))), entry) for entry in gpu.ledger]
    figures = figures or GpuFigures()
    measured = {n: figures.tenants[e.id] for n, e in enumerate(gpu.ledger) if e.id in figures.tenants}
    tenants = [
        Tenant(number, name, share, per_side(gpu.spec, share), measured.get(number, TenantFigures()))
        for number, (name, share) in enumerate([*held, *planned])
    ]
    return Die(
        name=gpu.name,
        spec=gpu.spec,
        health=gpu.health,
        sides=[DieSide(side, size, _rows(gpu.spec, side)) for side, size in sizes],
        tenants=tenants,
        holder={sm: tenant for tenant in tenants for sm in tenant.share.sms},
        figures=figures,
    )


def per_side(gpu: TopologySpec, share: Share) -> str:
    side_of = gpu.sides()
    counts = Counter(side_of.get(sm) for sm in share.sms)
    return "/".join(str(counts[side]) for side in sorted(set(side_of.values())))


def sm_ranges(sms: Iterable[int]) -> str:
    """Such as 0-3,16-17."""
    ids = set(sms)
    starts, ends = (sorted(sm for sm in ids if sm + step not in ids) for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def _rows(gpu: TopologySpec, side: int) -> list[Row]:
    pairs = [pair for pair in gpu.lone_pairs if pair.side == side]
    rows, drawn = [], set()
    for index, gpc in enumerate(gpu.gpcs):
        if gpc.side != side:
            continue
        drawn.add(index)
        groups = [group for group in gpu.splits.aligned if group[0] in gpc.sms]
        rest = sorted(set(gpc.sms).difference(*groups))
        runs = [Run(sms) for sms in groups + [rest[at : at + _RUN] for at in range(0, len(rest), _RUN)]]
        lone = [Run(pair.sms, lone=True) for pair in pairs if pair.gpc == index]
        if gpu.splits.aligned:
            rows.append(Row(f"GPC {index}", runs + lone))
        else:
            # With no clusters the GPCs cannot be seen, and an entry is a whole side.
            rows += _wrapped("SMs", runs + lone)
    return rows + _wrapped("GPC ?", [Run(pair.sms, lone=True) for pair in pairs if pair.gpc not in drawn], 5)


def _wrapped(label: str, runs: list[Run], width: int = _RUNS_PER_ROW) -> list[Row]:
    return [Row("" if at else label, runs[at : at + width]) for at in range(0, len(runs), width)]
