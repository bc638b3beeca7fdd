"""Keeps the loans files of one GPU's slots in step with its tenants."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from floorplan.loans import write_loans
from floorplan_core.api.topology import TopologySpec
from floorplan_core.placement.loans import Tenant, plan_loans


def update_loans(gpu: TopologySpec, tenants: Mapping[Path, Tenant], withheld: Iterable[int] = ()) -> None:
    """`tenants` are by slot, oldest first, and each is named as its assignment's owner."""
    slots = {tenant.name: slot for slot, tenant in tenants.items()}
    for owner, loan in plan_loans(gpu, list(tenants.values()), withheld).items():
        lenders = {slots[lender]: touched for lender, touched in loan.lenders.items()}
        write_loans(slots[owner], owner, loan.groups, lenders, loan.bursts)
