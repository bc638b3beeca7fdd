"""Which running tenants can go to the SMs that the ledger now gives them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from floorplan.assignment import Assignment


def moved(now: Assignment, wanted: Assignment) -> Assignment | None:
    """`now` on the SMs of `wanted`. None if it is there already, or its processes cannot go there."""
    if now.max_sms is None or now.least_sms is None or wanted.max_sms is None or now.groups == wanted.groups:
        return None
    if (now.split, now.fingerprint) != (wanted.split, wanted.fingerprint):
        return None
    if not now.least_sms <= len(wanted.sms) <= now.max_sms:
        return None
    return replace(now, groups=wanted.groups, sms=wanted.sms, sides=wanted.sides)


def possible(moves: Mapping[Path, Assignment], held: Mapping[Path, Assignment]) -> dict[Path, Assignment]:
    """The moves that can be made together: none goes onto the SMs of a slot that stays where it is."""
    going = dict(moves)
    while True:
        staying = {sm for slot, assignment in held.items() if slot not in going for sm in assignment.sms}
        free = {slot: assignment for slot, assignment in going.items() if staying.isdisjoint(assignment.sms)}
        if free == going:
            return going
        going = free
