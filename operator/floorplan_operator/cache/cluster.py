"""The GPUs, nodes and pods that allocation decides over, indexed for that. Nothing here does I/O."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from floorplan_core import names
from floorplan_core.api.topology import GPUTopology, LedgerEntry, Outage, TopologySpec, TopologyStatus
from floorplan_core.kube import client as kube
from floorplan_core.placement import Fleet
from floorplan_operator.cache.footprints import Footprint
from floorplan_operator.cache.gpus import Allocation, Change, Gpu, Tenant, allocation_of, read_gpu
from floorplan_operator.cache.namespaces import NO_QUOTA, Namespace, Quota, read_namespace
from floorplan_operator.cache.nodes import Node, read_node
from floorplan_operator.cache.occupancy import BOUND_PODS, Occupancy, Resident, pod_id, read_resident
from floorplan_operator.cache.outages import outage_of
from floorplan_operator.cache.pods import ROLE_LABEL, Pod, read_pod
from floorplan_operator.cache.priorities import Priority, read_priority
from floorplan_operator.framework.index import Index
from floorplan_operator.framework.store import Key, Store


class Cluster:
    """A GPU's allocations are those of its stored ledger, and those assumed for a write that is under way.

    Decisions also count the resizes and moves that are being written. Owners see those only once they are.

    What a ledger has lost is put back from the pods' own copies as soon as it is missed, so no decision
    sees their SMs as free. While a GPU has no ledger at all, its last allocations are remembered.
    """

    def __init__(
        self,
        touched: Callable[[Key], None] = lambda key: None,
        capacity_changed: Callable[[], None] = lambda: None,
    ) -> None:
        """`touched` names an owner of allocations, or with an empty namespace a GPU, that may need work."""
        self.touched = touched
        self.capacity_changed = capacity_changed
        self.primed = False
        """Whether the first lists have been read."""
        self.gpus = Store(kube.TOPOLOGIES, read_gpu, self._gpu_changed)
        self.pods = Store(kube.PODS, read_pod, self._pod_changed, labels=ROLE_LABEL)
        self.other_pods = Store(
            kube.PODS, read_resident, self._other_pod_changed, labels=f"!{ROLE_LABEL}", fields=BOUND_PODS
        )
        self.nodes = Store(kube.NODES, read_node, self._node_changed)
        self.namespaces = Store(kube.NAMESPACES, read_namespace, self._namespace_changed)
        self.priorities = Store(kube.PRIORITY_CLASSES, read_priority, lambda *_: self.capacity_changed())
        self.fleet = Fleet()
        self.occupancy = Occupancy()
        self.allocations_on: Index[str, Allocation] = Index()
        """By GPU and id."""
        self.allocations_of: Index[Key, Allocation] = Index()
        """By owner and tenant id."""
        self.allocations_in: Index[str, Allocation] = Index()
        """By namespace, and GPU with id."""
        self.pods_of: Index[Key, Pod] = Index()
        self.unsettled: Index[Key, None] = Index()
        """By owner, the tenant ids of the pods to which something has happened.

        An owner discards those that need nothing, so its work does not grow with their number.
        """
        self.gpus_on: Index[str, Gpu] = Index()
        self.pod_priorities: Counter[int] = Counter()
        self.invalid_gpus: dict[str, str] = {}
        self.unwatched: set[str] = set()
        """The nodes that have long had no ready prober."""
        self._pods_on: Index[str, Pod] = Index()
        self._stored: dict[str, list[Allocation]] = {}
        self._assumed: Index[str, Allocation] = Index()
        self.changes: Index[str, Sequence[Change]] = Index()
        """By GPU, and the id of the entry for whose sake they are made."""
        self._absent_since: dict[str, float] = {}

    @property
    def stores(self) -> list[Store[Any]]:
        """In the order in which they are first read. `other_pods` has a watch of its own."""
        return [self.nodes, self.namespaces, self.priorities, self.gpus, self.pods]

    def tenant(self, allocation: Allocation) -> Tenant:
        pod = self.pods.get(allocation.entry.pod, allocation.entry.namespace)
        return Tenant(allocation, pod if pod and allocation.entry.pod_uid in (None, pod.uid) else None)

    def parts(self, allocation: Allocation) -> list[Allocation]:
        """Its entries on all of its GPUs. Fewer than `allocation.gpus` if a write was cut short."""
        return list(
            filter(None, (self.allocations_on[gpu].get(allocation.entry.id) for gpu in allocation.gpus))
        )

    def specs(self, allocation: Allocation) -> list[TopologySpec] | None:
        """Of its GPUs. None if one of them has gone or is invalid."""
        found = [gpu.spec for gpu in map(self.gpus.get, allocation.gpus) if gpu and gpu.spec]
        return found if len(found) == len(allocation.gpus) else None

    def unsettled_tenants(self, owner: Key) -> list[Tenant]:
        held = self.allocations_of[owner]
        return [self.tenant(held[name]) for name in self.unsettled[owner] if name in held]

    def unsettled_pods(self, owner: Key) -> list[Pod]:
        pods = self.pods_of[owner]
        return [pods[name] for name in self.unsettled[owner] if name in pods]

    def unsettle(self, owner: Key) -> None:
        for name in (*self.allocations_of[owner], *self.pods_of[owner]):
            self.unsettled.add(owner, name, None)

    def stored(self, gpu: str) -> list[Allocation]:
        return self._stored.get(gpu, [])

    def quota(self, namespace: str) -> Quota:
        found = self.namespaces.get(namespace)
        return found.quota if found else NO_QUOTA

    def priority(self, class_name: str | None) -> Priority:
        if class_name:
            return self.priorities.get(class_name) or Priority()
        return next((found for found in self.priorities.records.values() if found.is_default), Priority())

    def absent_since(self, gpu: str) -> float | None:
        return self._absent_since.get(gpu)

    def outage(self, gpu: Gpu) -> Outage | None:
        return outage_of(gpu, self.nodes.get(gpu.node), self.unwatched)

    def touch_gpus(self, node: str) -> None:
        for name in self.gpus_on[node]:
            self.touched(("", name))

    def obstacle(self, name: str) -> str | None:
        """Why a GPU can take no tenant just now, in words that follow its name."""
        gpu = self.gpus.get(name)
        if gpu is None or gpu.spec is None:
            return "has no valid GPUTopology"
        if name != names.topology_name(gpu.node, gpu.spec.index):
            return "is not named after its node and index"
        node = self.nodes.get(gpu.node)
        if node is None:
            return "is on a node that does not exist"
        if names.slot_resource(gpu.spec.index) not in node.slots:
            return "is not advertised by its node's device plugin"
        if node.awaits_driver_upgrade:
            return "is on a node whose driver is about to be upgraded"
        if gpu.status is None:
            return "has a ledger that is being rebuilt"
        if gpu.status.health and gpu.status.health.state == "Unknown":
            return f"is of unknown health ({gpu.status.health.reason})"
        held = self.allocations_on[name].values()
        if any(allocation.entry.fingerprint != gpu.fingerprint for allocation in held):
            return "still has tenants of an earlier layout"
        if any(pod.running_on for pod in self._unlisted(name, held)):
            return "runs a pod that its ledger does not list"
        return None

    def assume(self, allocation: Allocation, footprint: Footprint) -> None:
        entry = allocation.entry
        self._assumed.add(allocation.gpu, entry.id, allocation)
        self.occupancy.set(pod_id(entry.namespace, entry.pod), Resident(allocation.node, footprint))
        self._reindex(allocation.gpu)

    def forget(self, allocation: Allocation) -> None:
        entry = allocation.entry
        pod = self.pods.get(entry.pod, entry.namespace)
        if pod is None or pod.gated:
            self.occupancy.set(pod_id(entry.namespace, entry.pod), None)
        for gpu in allocation.gpus:
            if entry.id in self._assumed[gpu]:
                self._assumed.discard(gpu, entry.id)
                self._reindex(gpu)

    def assume_changes(self, allocation: Allocation, changes: Sequence[Change]) -> None:
        self.changes.add(allocation.gpu, allocation.entry.id, changes)
        self._reindex(allocation.gpu)

    def forget_changes(self, allocation: Allocation) -> None:
        if allocation.entry.id in self.changes[allocation.gpu]:
            self.changes.discard(allocation.gpu, allocation.entry.id)
            self._reindex(allocation.gpu)
            self.capacity_changed()

    def expected(self, allocation: Allocation) -> LedgerEntry:
        """Its entry, once the changes that are under way have been written."""
        entry = allocation.entry
        for changes in self.changes[allocation.gpu].values():
            for change in changes:
                entry = change.applied(entry) or entry
        return entry

    def remember(self, gpu: str, allocations: Iterable[Allocation]) -> None:
        """Take these as the GPU's ledger, with whatever its pods show to be missing from it."""
        self._stored[gpu] = self._with_lost(gpu, list(allocations))
        if not self._stored[gpu]:
            del self._stored[gpu]
            self._absent_since.pop(gpu, None)
        elif self.gpus.get(gpu) is None:
            self._absent_since.setdefault(gpu, time.monotonic())
        self._reindex(gpu)

    def topology(self, name: str) -> GPUTopology | None:
        """The GPU with all its allocations, if it is valid."""
        gpu = self.gpus.get(name)
        if gpu is None or gpu.spec is None:
            return None
        status = TopologyStatus.model_construct(
            assignments=[self.expected(a) for a in self.allocations_on[name].values()],
            health=gpu.status.health if gpu.status else None,
        )
        metadata = {"name": name, "labels": gpu.labels}
        return GPUTopology.model_construct(metadata=metadata, spec=gpu.spec, status=status)

    def _unlisted(self, gpu: str, listed: Iterable[Allocation]) -> list[Pod]:
        known = {(other.entry.namespace, other.tenant_id) for other in listed}
        return [pod for pod in self._pods_on[gpu].values() if (pod.namespace, pod.tenant_id) not in known]

    def _with_lost(self, gpu: str, listed: list[Allocation]) -> list[Allocation]:
        """An older ledger may also list pods that have gone, or were never made. Those give way."""
        for pod in self._unlisted(gpu, listed):
            # A node starts no pod that its ledger does not list, so a new pod's word alone is not taken.
            was_listed = pod.running_on or not self.primed or pod.tenant_id in self.allocations_of[pod.owner]
            if not was_listed or not (lost := allocation_of(pod, gpu)):
                continue
            if restored := self._beside(listed, lost) or self._beside(self._as_copied(listed), lost):
                listed = restored
                self.touched(("", gpu))
        return listed

    def _beside(self, listed: list[Allocation], lost: Allocation) -> list[Allocation] | None:
        """The ledger with that entry too, unless a tenant has some of its SMs."""
        sms = set(lost.entry.sms)
        kept = [o for o in listed if self._is_alive(o) or (o.entry.pod_uid and sms.isdisjoint(o.entry.sms))]
        return [*kept, lost] if all(sms.isdisjoint(other.entry.sms) for other in kept) else None

    def _as_copied(self, listed: list[Allocation]) -> list[Allocation]:
        """An older ledger has borrowers where they were before a resize or a move. Their pods know better."""
        copied = []
        for old in filter(self._is_alive, listed):
            pod = self.tenant(old).pod
            copy = allocation_of(pod, old.gpu) if pod and old.entry.borrowing else None
            copied.append(copy if copy and copy.entry.id == old.entry.id else old)
        sms = [sm for allocation in copied for sm in allocation.entry.sms]
        if len(set(sms)) < len(sms):
            return listed
        return copied + [o for o in listed if not self._is_alive(o) and set(sms).isdisjoint(o.entry.sms)]

    def _is_alive(self, allocation: Allocation) -> bool:
        return bool(self.tenant(allocation).pod) or allocation.entry.id in self._assumed[allocation.gpu]

    def _reindex(self, name: str) -> None:
        old = dict(self.allocations_on[name])
        new = {**self._assumed[name], **{stored.entry.id: stored for stored in self.stored(name)}}
        for entry_id in old.keys() - new.keys():
            self.allocations_on.discard(name, entry_id)
            self.allocations_in.discard(old[entry_id].entry.namespace, name + entry_id)
            self._tell_owner(old[entry_id])
        for entry_id, allocation in new.items():
            if allocation != old.get(entry_id):
                self.allocations_on.add(name, entry_id, allocation)
                self.allocations_in.add(allocation.entry.namespace, name + entry_id, allocation)
                self._tell_owner(allocation)
        if topology := self.topology(name):
            self.fleet.put(topology)
        else:
            self.fleet.remove(name)
        if any(key not in new or new[key].entry.sms != held.entry.sms for key, held in old.items()):
            self.capacity_changed()

    def _tell_owner(self, changed: Allocation) -> None:
        if parts := self.parts(changed):
            self.allocations_of.add(changed.owner, changed.tenant_id, parts[0])
        else:
            self.allocations_of.discard(changed.owner, changed.tenant_id)
        self._touch(changed.owner, changed.tenant_id)

    def _gpu_changed(self, key: Key, old: Gpu | None, new: Gpu | None) -> None:
        name = key[1]
        if old:
            self.gpus_on.discard(old.node, name)
            self.invalid_gpus.pop(name, None)
        if new and new.fault:
            self.invalid_gpus[name] = new.fault
        if new:
            self.gpus_on.add(new.node, name, new)
            self._absent_since.pop(name, None)
            self.touched(key)
        if new and new.status:
            self.remember(name, (Allocation(name, new.node, entry) for entry in new.status.assignments))
        else:
            self.remember(name, self.stored(name))
        if not (old and new and old.status and (old.spec, old.labels) == (new.spec, new.labels)):
            self._touch_tenants(name)
            self.capacity_changed()
        elif old.status.health:
            self.capacity_changed()

    def _pod_changed(self, key: Key, old: Pod | None, new: Pod | None) -> None:
        if old:
            self.pods_of.discard(old.owner, old.tenant_id)
            for gpu in old.gpus:
                self._pods_on.discard(gpu, old.uid)
            self.pod_priorities -= Counter([old.priority])
            self._touch(old.owner, old.tenant_id)
        resident = None
        if new:
            self.pods_of.add(new.owner, new.tenant_id, new)
            self.pod_priorities[new.priority] += 1
            self._touch(new.owner, new.tenant_id)
            if new.destination and not new.finished:
                resident = Resident(new.destination, new.footprint, new.terminating)
            lost = new.tenant_id not in self.allocations_of[new.owner]
            for gpu in () if new.finished else new.gpus:
                self._pods_on.add(gpu, new.uid, new)
                if lost or len(new.gpus) > 1:
                    self.remember(gpu, self.stored(gpu))
        self.occupancy.set(pod_id(*key), resident)
        if old and old.destination and not old.finished and not resident:
            self.capacity_changed()

    def _other_pod_changed(self, key: Key, old: Resident | None, new: Resident | None) -> None:
        if key not in self.pods.records:
            self.occupancy.set(pod_id(*key), new)
        if any(resident and self.gpus_on[resident.node] for resident in (old, new)):
            self.capacity_changed()

    def _node_changed(self, key: Key, old: Node | None, new: Node | None) -> None:
        if not (old and new and (old.cordoned, old.down) == (new.cordoned, new.down)):
            self.touch_gpus(key[1])
        if new is None or new.awaits_driver_upgrade:
            for name, allocations in self._stored.items():
                if allocations[0].node == key[1]:
                    self._touch_tenants(name)
        self.capacity_changed()

    def _namespace_changed(self, _: Key, old: Namespace | None, new: Namespace | None) -> None:
        if (old.quota if old else NO_QUOTA) != (new.quota if new else NO_QUOTA):
            self.capacity_changed()

    def _touch_tenants(self, gpu: str) -> None:
        for allocation in self.allocations_on[gpu].values():
            self._touch(allocation.owner, allocation.tenant_id)

    def _touch(self, owner: Key, tenant_id: str) -> None:
        self.unsettled.add(owner, tenant_id, None)
        self.touched(owner)
