"""Writes to the GPUs' ledgers: one at a time for each GPU, and always guarded by `resourceVersion`."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from floorplan_core.api.topology import LedgerEntry, TopologyStatus
from floorplan_core.display.summary import topology_status
from floorplan_core.errors import FloorplanError
from floorplan_core.kube.client import TOPOLOGIES, Conflict, Kube, NotFound
from floorplan_core.placement import offered_memory
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.gpus import Allocation, Change, Gpu
from floorplan_operator.cache.pods import Pod


class AllocationLost(FloorplanError):
    """The GPU changed between the choice of a share and its write."""


class Ledger:
    def __init__(self, kube: Kube, cluster: Cluster) -> None:
        self._kube = kube
        self._cluster = cluster
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def commit(
        self,
        name: str,
        *,
        add: Sequence[Allocation] = (),
        change: Sequence[Change] = (),
        bind: Mapping[str, Pod] | None = None,
        drop: Collection[str] = (),
    ) -> None:
        """Change a ledger. With no change given, only build it or update its summary, if need be.

        `bind` has pods by the ids of their entries.
        """
        cluster, key, pods = self._cluster, ("", name), bind or {}
        async with self._locks.setdefault(name, asyncio.Lock()):
            while True:
                gpu = cluster.gpus.get(name)
                allocations = [
                    stored.with_pod(pods[stored.entry.id]) if stored.entry.id in pods else stored
                    for stored in cluster.stored(name)
                    if stored.entry.id not in drop
                ]
                # An earlier attempt may have been written though its answer was lost.
                new = [a for a in add if all(other.entry.id != a.entry.id for other in allocations)]
                if change and (new or not add):
                    allocations = _changed(gpu, allocations, change)
                for allocation in new:
                    _check_still_free(gpu, [other.entry for other in allocations], allocation.entry)
                    allocations.append(allocation)
                if gpu is None:
                    cluster.remember(name, allocations)
                    return
                entries = [allocation.entry for allocation in allocations]
                status = (
                    topology_status(gpu.spec, entries, cluster.outage(gpu))
                    if gpu.spec
                    else TopologyStatus(assignments=entries)
                )
                if status == gpu.status:
                    return
                version = cluster.gpus.versions[key]
                patch = {
                    "metadata": {"resourceVersion": str(version)},
                    "status": {**status.model_dump(by_alias=True, exclude={"assignments"}), **status.wire()},
                }
                try:
                    cluster.gpus.put(await self._kube.patch(TOPOLOGIES, name, patch, subresource="status"))
                    return
                except (Conflict, NotFound):
                    if fresh := await self._kube.find(TOPOLOGIES, name):
                        cluster.gpus.put(fresh)
                    else:
                        cluster.gpus.drop(key, version)
                    if cluster.gpus.versions.get(key) == version:
                        raise


def _changed(
    gpu: Gpu | None, allocations: Sequence[Allocation], changes: Sequence[Change]
) -> list[Allocation]:
    """All at once, since tenants may trade SMs."""
    by_id = {allocation.entry.id: allocation for allocation in allocations}
    pinned = (gpu and gpu.spec and gpu.spec.pinned) or ()
    for change in changes:
        held = by_id.get(change.before.id)
        if not (held and (entry := change.applied(held.entry))) or (change.is_move and entry.id in pinned):
            raise AllocationLost(f"the share of {change.before.pod} has changed, or been pinned")
        by_id[entry.id] = replace(held, entry=entry)
    for change in changes:
        others = [other.entry for other in by_id.values() if other.entry.id != change.after.id]
        _check_still_free(gpu, others, change.after)
    return list(by_id.values())


def _check_still_free(gpu: Gpu | None, held: Sequence[LedgerEntry], entry: LedgerEntry) -> None:
    """The last word on rule 1, against the very ledger that is about to be replaced."""
    if gpu is None or gpu.spec is None or gpu.fingerprint != entry.fingerprint:
        raise AllocationLost(f"the GPU chosen for {entry.pod} has changed")
    taken = {sm for other in held for sm in other.sms}
    memory = sum(other.memory_bytes for other in (*held, entry))
    if taken.intersection(entry.sms) or memory > offered_memory(gpu.spec):
        raise AllocationLost(f"the share of {gpu.name} chosen for {entry.pod} has been taken")
