"""Preparing a slot for a pod and releasing it again. Nothing here knows how the kubelet asks."""

import fcntl
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from floorplan.activity import reset_activity
from floorplan.assignment import (
    ASSIGNMENT_FILE,
    LOCK_FILE,
    Assignment,
    in_use,
    read_assignment,
    write_assignment,
)
from floorplan.loans import remove_loans
from floorplan_core.api.topology import LedgerEntry, Share, TopologySpec
from floorplan_core.errors import FloorplanError
from floorplan_core.names import MAX_TENANTS_PER_GPU
from floorplan_deviceplugin.share import loans, moves
from floorplan_node.state import NodeState
from floorplan_node.tenancy import empty_notes, slots_by_owner

# The kubelet counts each resource's devices apart, so no slot may be offered under two.
OF_ONE_GPU = range(MAX_TENANTS_PER_GPU)
OF_ANY_GPU = range(MAX_TENANTS_PER_GPU, 2 * MAX_TENANTS_PER_GPU)

log = logging.getLogger(__name__)


class Refused(FloorplanError):
    """The container may not start. The kubelet shows the message on the pod and asks again later."""


class NotYet(Refused):
    """A refusal that usually passes within moments."""


@dataclass(frozen=True)
class PodName:
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class Slot:
    """An anonymous place for one tenant of a GPU. Which SMs it stands for is decided by the ledger."""

    uuid: str
    number: int

    @classmethod
    def parse(cls, text: str) -> "Slot":
        uuid, _, number = text.rpartition("::")
        if not uuid or "/" in uuid or not number.isdecimal():
            raise Refused(f"{text!r} is not a slot of Floorplan's")
        return cls(uuid, int(number))

    @classmethod
    def all_of(cls, uuid: str) -> list["Slot"]:
        return [cls(uuid, number) for number in (*OF_ONE_GPU, *OF_ANY_GPU)]

    def folder(self, state: NodeState) -> Path:
        return state.slots(self.uuid) / str(self.number)

    def __str__(self) -> str:
        return f"{self.uuid}::{self.number}"


def ledger_of(name: str, topology: dict[str, Any] | None) -> list[LedgerEntry]:
    """During an upgrade the operator may be a release ahead of this node, and write more fields."""
    entries = ((topology or {}).get("status") or {}).get("assignments")
    if entries is None:
        raise NotYet(f"GPUTopology {name} has no ledger yet")
    return [LedgerEntry.parse(entry, stored=True) for entry in entries]


def prefer(state: NodeState, available: Sequence[Slot]) -> list[Slot]:
    """Best first: slots with no assignment, then those that no process holds.

    The kubelet offers a slot that is taken after a forced deletion, or when it has lost its checkpoint.
    """

    def rank(slot: Slot) -> tuple[bool, bool, int]:
        folder = slot.folder(state)
        return in_use(folder), (folder / ASSIGNMENT_FILE).exists(), slot.number

    return sorted(available, key=rank)


def prepare(
    state: NodeState,
    gpu: TopologySpec,
    slot: Slot,
    pod: PodName,
    ledger: Sequence[LedgerEntry],
    uid: str | None = None,
) -> Assignment:
    """Write the pod's assignment into the slot, or raise `Refused`.

    `uid` is needed for a pod whose name may be reused.
    Calls for one GPU must come one at a time, each with a ledger no older than the last one's.
    """
    if slot.uuid != gpu.uuid:
        raise Refused(f"the slot is of {slot.uuid}, but GPU {gpu.index} is now {gpu.uuid}")
    entry = entry_of(gpu, pod, ledger, uid)
    if entry.gpus:
        raise Refused(f"the ledger gives pod {pod} whole GPUs, but it asks for a partition")
    check_entry(gpu, entry, ledger)
    if claim := state.claim(gpu.uuid):
        raise NotYet(claim.lingering(gpu.index))
    assignment = Assignment.of(gpu, entry, entry.pod_uid or "")
    follow(state, gpu, ledger)
    _check_leftovers(state, gpu, assignment, ledger)
    if (mps := state.mps_report(gpu.uuid)) and (crowding := mps.crowding(gpu.driver_version)):
        raise NotYet(crowding)
    folder = slot.folder(state)
    with _vacant(folder) as vacant:
        earlier = read_assignment(folder)
        returning = earlier is not None and earlier.owner == assignment.owner
        if earlier and returning and earlier.max_sms is None:
            # A container restarts with the library that it was first given, which may not know how to move.
            assignment = replace(assignment, max_sms=None, least_sms=None, priority=None)
        if vacant:
            if not returning:
                folder.mkdir(parents=True, exist_ok=True)
                empty_notes(folder)
                remove_loans(folder)
                reset_activity(folder)
            started, held = _holdings(state, gpu, ledger)
            others = {uid: other for uid, other in started.items() if other != folder}
            loans.lend(gpu, ledger, {**others, assignment.owner: folder}, {**held, folder: assignment})
            write_assignment(folder, assignment)
        elif earlier != assignment:
            raise NotYet(f"a process of an earlier pod still holds slot {slot.number} of GPU {gpu.index}")
    return assignment


def follow(state: NodeState, gpu: TopologySpec, ledger: Sequence[LedgerEntry]) -> None:
    """Move the running tenants whose entries have changed, and bring all loans up to date.

    The rule of `prepare` about the order of calls holds here too.
    """
    started, held = _holdings(state, gpu, ledger)
    wanted = {}
    for entry in ledger:
        if entry.borrowing and (folder := started.get(entry.pod_uid or "")):
            with suppress(Refused):
                check_entry(gpu, entry, ledger)
                if move := moves.moved(held[folder], Assignment.of(gpu, entry, entry.pod_uid or "")):
                    wanted[folder] = move
    if wanted:
        # A pod that has gone and holds no lock yet could still come to CUDA on these SMs.
        for slot in Slot.all_of(gpu.uuid):
            if slot.folder(state) not in started.values():
                release(state, slot)
        started, held = _holdings(state, gpu, ledger)
    going = moves.possible(wanted, held)
    loans.lend(gpu, ledger, started, held | going)
    # Those that shrink go first, since their SMs may be another's next.
    for folder, move in sorted(going.items(), key=lambda item: len(item[1].sms) - len(held[item[0]].sms)):
        write_assignment(folder, move)
        log.info("the pod with UID %s now has groups %s of GPU %d", move.owner, move.groups, gpu.index)


def _holdings(
    state: NodeState, gpu: TopologySpec, ledger: Sequence[LedgerEntry]
) -> tuple[dict[str, Path], dict[Path, Assignment]]:
    """The slots of the ledger's pods by UID, and the assignments of those and of all slots in use."""
    owners = {entry.pod_uid for entry in ledger}
    started = {uid: slot for uid, slot in slots_by_owner(state.slots(gpu.uuid)).items() if uid in owners}
    held = {}
    for folder in (lock.parent for lock in state.slots(gpu.uuid).glob(f"*/{LOCK_FILE}")):
        try:
            assignment = read_assignment(folder)
        except FloorplanError:
            # Its processes could be anywhere.
            anywhere = Share(split="whole", groups=[], sms=sorted(gpu.sides()), memory_bytes=0)
            assignment = Assignment.of(gpu, anywhere, "")
        if assignment and (folder in started.values() or in_use(folder)):
            held[folder] = assignment
    return {uid: folder for uid, folder in started.items() if folder in held}, held


def release(state: NodeState, slot: Slot) -> bool:
    """Withdraw the slot's assignment, unless a process holds it.

    The library locks before it reads, so a process that comes to CUDA later finds nothing and stops.
    """
    folder = slot.folder(state)
    with _vacant(folder) as vacant:
        if vacant:
            (folder / ASSIGNMENT_FILE).unlink(missing_ok=True)
            remove_loans(folder)
        return vacant


def entry_of(gpu: TopologySpec, pod: PodName, ledger: Sequence[LedgerEntry], uid: str | None) -> LedgerEntry:
    named = [entry for entry in ledger if PodName(entry.namespace, entry.pod) == pod]
    found = named[:1] if uid is None else [entry for entry in named if entry.pod_uid in (uid, None)]
    if not found:
        raise Refused(f"pod {pod} has no share of GPU {gpu.index}, so it cannot start; delete it")
    entry, *surplus = found
    if surplus:
        raise NotYet(f"the operator has yet to release one of the two shares of pod {pod}")
    if not entry.pod_uid:
        raise NotYet(f"the operator has not yet recorded the UID of pod {pod}")
    return entry


def check_entry(gpu: TopologySpec, entry: LedgerEntry, ledger: Sequence[LedgerEntry]) -> None:
    if entry.fingerprint != gpu.fingerprint:
        raise Refused(f"the share is for layout {entry.fingerprint}, but the GPU has {gpu.fingerprint}")
    if entry.epoch and gpu.epoch and entry.epoch != gpu.epoch:
        raise Refused("the GPU, its driver or its MPS daemon was replaced after the share was given")
    if entry.split == "whole":
        sms = sorted(gpu.sides())
    else:
        split = dict(enumerate(gpu.splits.aligned if entry.split == "aligned" else gpu.splits.fine))
        sms = sorted(sm for group in entry.groups for sm in split.get(group, [-1]))
    if not sms or sms != sorted(set(entry.sms)) or -1 in sms:
        raise Refused(f"{entry.split} groups {entry.groups} of this GPU are not the SMs {entry.sms}")
    for other in ledger:
        if other is not entry and (shared := sorted(set(other.sms) & set(entry.sms))):
            raise Refused(f"the ledger gives SMs {shared} to pod {other.namespace}/{other.pod} as well")


def _check_leftovers(
    state: NodeState, gpu: TopologySpec, wanted: Assignment, ledger: Sequence[LedgerEntry]
) -> None:
    """Release the slots of pods that have left the ledger, and keep clear of those that cannot be."""
    owners = {entry.pod_uid for entry in ledger}
    memory_bytes = wanted.memory_bytes
    for slot in Slot.all_of(gpu.uuid):
        try:
            held = read_assignment(slot.folder(state))
        except FloorplanError:
            if release(state, slot):
                continue
            raise
        if held is None or held.owner == wanted.owner:
            continue
        if held.owner not in owners and release(state, slot):
            continue
        if set(held.sms) & set(wanted.sms):
            if held.owner in owners:
                raise NotYet(f"the pod with UID {held.owner} has yet to leave SMs of this share")
            raise NotYet(
                f"a process of the deleted pod with UID {held.owner} still runs on SMs of this share"
            )
        memory_bytes += held.memory_bytes
    if memory_bytes > gpu.memory_bytes:
        raise NotYet("a process of a deleted pod still holds GPU memory that this pod needs")


@contextmanager
def _vacant(folder: Path) -> Iterator[bool]:
    """Whether no process holds the slot. If so, none can take it until the block ends."""
    try:
        lock = (folder / LOCK_FILE).open("rb")
    except FileNotFoundError:
        yield True
        return
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            vacant = False
        else:
            vacant = True
        yield vacant
