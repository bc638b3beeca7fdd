"""GPUs, and the allocations on them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from floorplan_core import names
from floorplan_core.api.fingerprint import fingerprint
from floorplan_core.api.quantity import format_bytes
from floorplan_core.api.topology import LedgerEntry, TopologySpec, TopologyStatus
from floorplan_core.errors import FloorplanError
from floorplan_core.kube.client import Object
from floorplan_operator.cache.pods import Pod, copied_entries, is_plain
from floorplan_operator.framework.store import Key


@dataclass(frozen=True, slots=True, kw_only=True)
class Gpu:
    name: str
    uid: str
    generation: int
    labels: dict[str, str]
    node: str
    spec: TopologySpec | None
    """None if it is invalid, and `fault` says how."""
    fault: str | None
    status: TopologyStatus | None
    """None until the operator has built its ledger."""
    fingerprint: str | None
    since: float = field(default=0.0, compare=False)
    """When its health, epoch or fingerprint was first seen as it is now."""


def read_gpu(body: Object, old: Gpu | None) -> Gpu:
    meta = body["metadata"]
    spec, fault, layout = None, None, None
    if old and (old.uid, old.generation) == (meta["uid"], meta["generation"]):
        spec, fault, layout = old.spec, old.fault, old.fingerprint
    else:
        try:
            spec = TopologySpec.parse(body.get("spec"), stored=True)
            layout = spec.fingerprint or (fingerprint(spec) if spec.gpcs else None)
        except FloorplanError as error:
            fault = str(error)
    same = old and old.spec and spec and (old.spec.health, old.spec.epoch) == (spec.health, spec.epoch)
    status = (
        TopologyStatus.parse(body["status"], stored=True) if "assignments" in body.get("status", {}) else None
    )
    if status and old and old.status:
        # The indexes hold the earlier objects of unchanged entries, so these would be second copies.
        known = {entry.id: entry for entry in old.status.assignments}
        status.assignments[:] = [known[e.id] if known.get(e.id) == e else e for e in status.assignments]
    return Gpu(
        name=meta["name"],
        uid=meta["uid"],
        generation=meta["generation"],
        labels=meta.get("labels", {}),
        node=body.get("spec", {}).get("node", ""),
        spec=spec,
        fault=fault,
        status=status,
        fingerprint=layout,
        since=old.since if old and same and old.fingerprint == layout else time.monotonic(),
    )


@dataclass(frozen=True, slots=True)
class Allocation:
    """A ledger entry, and where it is. The entry on the first of several whole GPUs stands for them all."""

    gpu: str
    node: str
    entry: LedgerEntry

    @property
    def owner(self) -> Key:
        return self.entry.namespace, self.entry.workload

    @property
    def tenant_id(self) -> str:
        return self.entry.id if is_plain(self.entry.workload) else self.entry.pod

    @property
    def gpus(self) -> list[str]:
        """Those whose ledgers should have an entry of this id."""
        return [names.topology_name(self.node, index) for index in self.entry.gpus or []] or [self.gpu]

    def with_pod(self, pod: Pod) -> "Allocation":
        return Allocation(self.gpu, self.node, self.entry.model_copy(update={"pod_uid": pod.uid}))

    def annotation(self) -> str:
        """The copy that its pod carries."""
        return self.entry.model_dump_json(by_alias=True, exclude_none=True, exclude={"pod_uid"})


@dataclass(frozen=True, slots=True)
class Change:
    """Other SMs for an entry that keeps its id and its pod: a resize, or a move."""

    before: LedgerEntry
    after: LedgerEntry

    @property
    def is_move(self) -> bool:
        return len(self.after.sms) == len(self.before.sms) and self.after.sms != self.before.sms

    def applied(self, entry: LedgerEntry) -> LedgerEntry | None:
        """None for another entry, or for one that something else has changed since."""
        if _changeable(entry) not in (_changeable(self.before), _changeable(self.after)):
            return None
        return self.after.model_copy(update={"pod_uid": entry.pod_uid})


def _changeable(entry: LedgerEntry) -> tuple[object, ...]:
    return entry.id, entry.groups, entry.revision


def annotations_for(parts: Sequence[Allocation]) -> dict[str, str]:
    """What a pod carries of its allocation. `allocation_of` reads it back."""
    copies = ",".join(part.annotation() for part in parts)
    return {
        names.ALLOCATION_ANNOTATION: f"[{copies}]" if len(parts) > 1 else copies,
        names.GPU_ANNOTATION: ",".join(part.gpu for part in parts),
    }


def outdated_copy(allocation: Allocation, pod: Pod) -> dict[str, str]:
    """The annotation to write on a pod whose entry has been resized or moved. Empty if there is none."""
    if allocation.entry.borrowing is None or pod.allocation == allocation.annotation():
        return {}
    return {names.ALLOCATION_ANNOTATION: allocation.annotation()}


def describe(parts: Sequence[Allocation]) -> str:
    entry, gpus = parts[0].entry, ", ".join(part.gpu for part in parts)
    return (
        f"all of {gpus}"
        if entry.gpus
        else f"{len(entry.sms)} SMs and {format_bytes(entry.memory_bytes)} of {gpus}"
    )


def allocation_of(pod: Pod, gpu: str | None = None) -> Allocation | None:
    """What the pod's annotation says of that GPU, or of its first, if that is about this pod."""
    for name, copy in zip(pod.gpus, copied_entries(pod.allocation), strict=False):
        if gpu in (None, name) and pod.destination:
            try:
                entry = LedgerEntry.parse(copy, stored=True)
            except FloorplanError:
                return None
            if (entry.namespace, entry.workload, entry.pod) == (*pod.owner, pod.name):
                return Allocation(name, pod.destination, entry).with_pod(pod)
    return None


def is_leaving(entry: LedgerEntry, pod: Pod | None) -> bool:
    """Whether an entry holds its SMs only until its pod has gone and that has been noticed."""
    if pod is None:
        return entry.pod_uid is not None
    return pod.terminating or pod.finished


@dataclass(frozen=True, slots=True)
class Tenant:
    """An allocation and its pod."""

    allocation: Allocation
    pod: Pod | None
    """None before the pod is made, and after it has gone."""

    @property
    def leaving(self) -> bool:
        return is_leaving(self.allocation.entry, self.pod)

    @property
    def ready(self) -> bool:
        return self.pod is not None and self.pod.ready and not self.leaving
