"""Each tenant's busy time and loans, and whether it can be moved, from the files in its slot."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from floorplan.activity import read_activity
from floorplan.assignment import read_assignment
from floorplan_core.api.topology import LedgerEntry, TopologySpec
from floorplan_core.display.figures import TenantFigures
from floorplan_core.errors import FloorplanError
from floorplan_core.kube.client import Object
from floorplan_node.metering import Account, settle, with_figures


class Meter:
    """For one GPU. `slots` and `estimates` are by pod UID, and all results by ledger entry id."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts: dict[str, Account] = {}

    def sample(
        self,
        gpu: TopologySpec,
        ledger: Sequence[LedgerEntry],
        slots: Mapping[str, Path],
        estimates: Mapping[str, float],
    ) -> dict[str, TenantFigures]:
        """`estimates` are busy times from the GPU's utilisation. They serve until a tenant has its own."""
        started = {entry.id: slot for entry in ledger if (slot := slots.get(entry.pod_uid or ""))}
        accounts = settle(gpu, {entry.id: entry for entry in ledger}, started, self._accounts, self._clock())
        for entry in ledger:
            if accounts[entry.id].reading is None:
                estimate = estimates.get(entry.pod_uid or "")
                accounts[entry.id] = with_figures(accounts[entry.id], busy_seconds=estimate)
        self._accounts = accounts
        return {name: account.figures for name, account in accounts.items()}


def entries_of(ledger: Sequence[Object]) -> list[LedgerEntry]:
    """Those that this release can read."""
    entries = []
    for entry in ledger:
        with contextlib.suppress(FloorplanError):
            entries.append(LedgerEntry.parse(entry, stored=True))
    return entries


def pinned(ledger: Sequence[LedgerEntry], slots: Mapping[str, Path]) -> list[str]:
    """The ids of the borrowers that must stay on the SMs that they have."""
    borrowers = {entry.id: slots.get(entry.pod_uid or "") for entry in ledger if entry.borrowing}
    return sorted(name for name, slot in borrowers.items() if slot and _stays(slot))


def _stays(slot: Path) -> bool:
    """A pod that a plugin of an earlier release started has a library that cannot move."""
    with contextlib.suppress(FloorplanError, OSError):
        assignment, activity = read_assignment(slot), read_activity(slot)
        return bool((assignment and assignment.max_sms is None) or (activity and activity.pinned))
    return True
