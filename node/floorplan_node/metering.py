"""Turns what tenants write in their activity files into totals that never go down.

A tenant can write anything there, so nothing counts for more than the time that has passed.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from floorplan.activity import Activity, read_activity
from floorplan_core.api.topology import Share, TopologySpec
from floorplan_core.display.figures import TenantFigures


@dataclass(frozen=True, kw_only=True)
class Account:
    at: float
    """When it was last settled, on the monotonic clock."""
    reading: Activity | None = None
    """What the file said then. None until the tenant's library has written to it."""
    figures: TenantFigures = field(default_factory=TenantFigures)


def settle(
    gpu: TopologySpec,
    shares: Mapping[str, Share],
    slots: Mapping[str, Path],
    accounts: Mapping[str, Account],
    now: float,
) -> dict[str, Account]:
    """An account for each of `shares`. What was borrowed since the last call was lent by today's holders."""
    lender_of = {sm: name for name, share in shares.items() if share.lend for sm in share.sms}
    lent: defaultdict[str, float] = defaultdict(float)
    settled = {}
    for name, share in shares.items():
        account = accounts.get(name, Account(at=now))
        reading = read_activity(slots[name]) if name in slots else None
        settled[name], by_sm = _advance(gpu, share, account, reading, now)
        for sm, seconds in by_sm.items():
            if (lender := lender_of.get(sm, name)) != name:
                lent[lender] += seconds
    for name in set(lender_of.values()):
        total = (settled[name].figures.lent_sm_seconds or 0.0) + lent[name]
        settled[name] = with_figures(settled[name], lent_sm_seconds=total)
    return settled


def with_figures(account: Account, **figures: float | None) -> Account:
    return replace(account, figures=account.figures.model_copy(update=figures))


def _advance(
    gpu: TopologySpec, share: Share, account: Account, reading: Activity | None, now: float
) -> tuple[Account, dict[int, float]]:
    """The account with the tenant's own figures, and for how long it has since borrowed each SM."""
    elapsed, figures = max(0.0, now - account.at), account.figures
    account = with_figures(replace(account, at=now), seconds=(figures.seconds or 0.0) + elapsed)
    if reading is None or not reading.busy_seconds:
        return account, {}
    last = account.reading or Activity(busy_seconds=0.0, pinned=False, borrowed_seconds={})

    def increase(before: float, after: float) -> float:
        return min(max(after - before, 0.0), elapsed)

    busy = (figures.busy_seconds or 0.0) + increase(last.busy_seconds, reading.busy_seconds)
    account = with_figures(replace(account, reading=reading), busy_seconds=busy)
    if share.borrowing is None:
        return account, {}
    by_sm = {
        sm: increase(last.borrowed_seconds.get(number, 0.0), reading.borrowed_seconds.get(number, 0.0))
        for number, sms in enumerate(gpu.splits.aligned if share.split == "aligned" else gpu.splits.fine)
        for sm in sms
    }
    borrowed = (figures.borrowed_sm_seconds or 0.0) + sum(by_sm.values())
    return with_figures(account, borrowed_sm_seconds=borrowed), by_sm
