"""What the ledger and the slots together allow each borrower of a GPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from floorplan.assignment import Assignment
from floorplan.loans import remove_loans
from floorplan_core.api.topology import LedgerEntry, TopologySpec
from floorplan_core.placement.loans import Tenant
from floorplan_node.lending import update_loans


def lend(
    gpu: TopologySpec,
    ledger: Sequence[LedgerEntry],
    slots: Mapping[str, Path],
    held: Mapping[Path, Assignment],
) -> None:
    """Bring every loan up to date.

    `slots` has the slot of each started pod of the ledger, by UID. `held` has what those slots hold or are
    about to, and also what any other slot's processes still hold.
    """
    tenants: dict[Path, Tenant] = {}
    withheld: set[int] = set()
    for entry in ledger:
        if (slot := slots.get(entry.pod_uid or "")) and slot not in tenants:
            tenants[slot] = _tenant(entry, held[slot])
            # They differ while a move waits.
            withheld |= set(entry.sms) ^ set(held[slot].sms)
        elif entry.lend != "Always":
            withheld.update(entry.sms)
    for slot in held.keys() - tenants.keys():
        withheld.update(held[slot].sms)
        remove_loans(slot)
    update_loans(gpu, tenants, withheld)


def _tenant(entry: LedgerEntry, assignment: Assignment) -> Tenant:
    borrowing = entry.borrowing if assignment.max_sms else None
    actual = {"groups": list(assignment.groups), "sms": list(assignment.sms), "borrowing": borrowing}
    return Tenant(assignment.owner, entry.model_copy(update=actual))
