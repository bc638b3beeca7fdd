"""What the resources of one node's plugin have in common."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from floorplan_core.api.topology import LedgerEntry, TopologySpec
from floorplan_core.kube.client import Object
from floorplan_deviceplugin.kubelet.client import Kubelet
from floorplan_deviceplugin.share.edits import Editor
from floorplan_deviceplugin.share.slots import PodName, Refused
from floorplan_node.state import NodeState

ReadLedger = Callable[[TopologySpec], Awaitable[Sequence[LedgerEntry]]]
ReadPod = Callable[[PodName], Awaitable[Object | None]]
"""None unless a pod of that name is bound to this node."""
WatchedLedger = Callable[[TopologySpec], object]
"""Something that changes when the ledger does, or None while that is not known. It makes no request."""


@dataclass(frozen=True, kw_only=True)
class Node:
    state: NodeState
    kubelet: Kubelet
    editor: Editor
    read_ledger: ReadLedger
    read_pod: ReadPod
    watched_ledger: WatchedLedger
    gpus: dict[int, TopologySpec] = field(default_factory=dict)
    """By index, the GPUs that are in service or have been."""
    in_service: set[int] = field(default_factory=set)
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held from the reading of a ledger until the container that it was read for is let through."""
    ledgers: dict[str, Sequence[LedgerEntry]] = field(default_factory=dict)
    """By UUID, the last ledger that was read while `preparing` was held."""

    async def latest_ledger(self, gpu: TopologySpec) -> Sequence[LedgerEntry]:
        """Call it with `preparing` held."""
        ledger = self.ledgers[gpu.uuid] = await self.read_ledger(gpu)
        return ledger

    def serving(self) -> list[TopologySpec]:
        return [self.gpus[index] for index in sorted(self.in_service)]

    def usable(self, index: int) -> TopologySpec:
        gpu = self.gpus[index]
        if index not in self.in_service:
            raise Refused(f"GPU {index} is out of service ({gpu.health.reason}): {gpu.health.message}")
        return gpu

    def index_of(self, uuid: str) -> int:
        """After GPUs are renumbered, a vacated index still has the UUID of the one that moved."""
        indices = [index for index, gpu in self.gpus.items() if gpu.uuid == uuid]
        if not indices:
            raise Refused(f"this node no longer has {uuid}")
        return max(indices, key=self.in_service.__contains__)
