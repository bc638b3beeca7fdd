"""The resources that the plugin offers: one GPU's slots, slots of any GPU, and whole GPUs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

from floorplan_core import names
from floorplan_core.api.topology import TopologySpec
from floorplan_deviceplugin.kubelet.admission import Admissions
from floorplan_deviceplugin.kubelet.node import Node
from floorplan_deviceplugin.share import slots, whole
from floorplan_deviceplugin.share.edits import Edits
from floorplan_deviceplugin.share.slots import NotYet, PodName, Refused, Slot

log = logging.getLogger(__name__)


class Offer(ABC):
    admissions: Admissions | None = None
    """Only where the resource's name does not say which GPU is meant."""

    def __init__(self, node: Node, resource: str) -> None:
        self.node, self.resource = node, resource

    @abstractmethod
    def devices(self) -> dict[str, bool]:
        """Each device's ID, and whether it is healthy."""

    @abstractmethod
    async def prefer(self, available: Sequence[str], count: int) -> list[str]:
        """The devices that would do, best first."""

    @abstractmethod
    def edits(self, ids: Sequence[str]) -> Edits: ...

    @abstractmethod
    async def prepare(self, ids: Sequence[str]) -> None:
        """Make ready for the start of the container that has these devices, or raise `Refused`."""


class _Slots(Offer):
    def edits(self, ids: Sequence[str]) -> Edits:
        return self.node.editor.edits(Slot.parse(ids[0]), recorded=_recorded(self.node))

    def _only(self, ids: Sequence[str]) -> Slot:
        if len(ids) != 1:
            raise Refused(f"a container may ask for one {self.resource}, not {len(ids)}")
        return Slot.parse(ids[0])

    def _best(self, available: Sequence[Slot]) -> list[str]:
        return [str(slot) for slot in slots.prefer(self.node.state, available)]


class SlotsOfOneGpu(_Slots):
    """For replicas, which are made after their GPU is chosen and whose names are never reused."""

    def __init__(self, node: Node, index: int) -> None:
        super().__init__(node, names.slot_resource(index))
        self._index = index

    def devices(self) -> dict[str, bool]:
        healthy = self._index in self.node.in_service
        return {str(Slot(self.node.gpus[self._index].uuid, n)): healthy for n in slots.OF_ONE_GPU}

    async def prefer(self, available: Sequence[str], count: int) -> list[str]:
        return self._best([Slot.parse(text) for text in available])

    async def prepare(self, ids: Sequence[str]) -> None:
        slot = self._only(ids)
        self.node.usable(self._index)
        holders = await self.node.kubelet.holders(self.resource, ids)
        async with self.node.preparing:
            gpu = self.node.usable(self._index)
            ledger = await self.node.latest_ledger(gpu)
            if len(holders) > 1:
                holders = [pod for pod in holders if pod in {PodName(e.namespace, e.pod) for e in ledger}]
            if len(holders) != 1:
                raise NotYet(f"the kubelet names {len(holders)} tenants as holding slot {slot}")
            assignment = slots.prepare(self.node.state, gpu, slot, holders[0], ledger)
        _log_start(holders[0], len(assignment.sms), gpu, slot)


class SlotsOfAnyGpu(_Slots):
    """For pods whose resources were fixed before their GPU was chosen."""

    admissions: Admissions

    def __init__(self, node: Node) -> None:
        super().__init__(node, names.PARTITION_RESOURCE)
        self.admissions = Admissions(node, self.resource)

    def devices(self) -> dict[str, bool]:
        return {str(Slot(uuid, n)): up for uuid, up in _health(self.node).items() for n in slots.OF_ANY_GPU}

    async def prefer(self, available: Sequence[str], count: int) -> list[str]:
        if count != 1:
            raise Refused(f"a container may ask for one {self.resource}, not {count}")
        (index,) = await self.admissions.gpus(count)
        uuid = self.node.gpus[index].uuid
        if best := self._best([slot for slot in map(Slot.parse, available) if slot.uuid == uuid]):
            return best
        raise Refused(f"the kubelet has no free slot of GPU {index}, which the ledger gives the pod")

    async def prepare(self, ids: Sequence[str]) -> None:
        slot = self._only(ids)
        pod, uid = await _holder(self, ids)
        async with self.node.preparing:
            gpu = self.node.usable(self.node.index_of(slot.uuid))
            assignment = slots.prepare(
                self.node.state, gpu, slot, pod, await self.node.latest_ledger(gpu), uid
            )
        _log_start(pod, len(assignment.sms), gpu, slot)


class WholeGpus(Offer):
    """A device is a GPU's UUID."""

    admissions: Admissions

    def __init__(self, node: Node) -> None:
        super().__init__(node, names.GPUS_RESOURCE)
        self.admissions = Admissions(node, self.resource)

    def devices(self) -> dict[str, bool]:
        return _health(self.node)

    async def prefer(self, available: Sequence[str], count: int) -> list[str]:
        gpus = [self.node.gpus[index] for index in await self.admissions.gpus(count)]
        if taken := [gpu.index for gpu in gpus if gpu.uuid not in available]:
            raise Refused(f"the ledger gives the pod GPU {taken[0]}, which the kubelet does not have free")
        return [gpu.uuid for gpu in gpus]

    def edits(self, ids: Sequence[str]) -> Edits:
        return self.node.editor.whole_edits(
            sorted(ids, key=self.node.index_of), recorded=_recorded(self.node)
        )

    async def prepare(self, ids: Sequence[str]) -> None:
        pod, uid = await _holder(self, ids)
        async with self.node.preparing:
            gpus = [self.node.usable(index) for index in sorted(map(self.node.index_of, ids))]
            whole.prepare(
                self.node.state, [(gpu, await self.node.latest_ledger(gpu)) for gpu in gpus], pod, uid
            )
        log.info("pod %s gets the whole of GPUs %s", pod, [gpu.index for gpu in gpus])


async def _holder(offer: Offer, ids: Sequence[str]) -> tuple[PodName, str]:
    """The pod that has the devices, and its UID. The kubelet gives only a name, which may be reused."""
    listed = await offer.node.kubelet.holders(offer.resource, ids)
    found = [(name, pod["metadata"]["uid"]) for name in listed if (pod := await offer.node.read_pod(name))]
    if len(found) != 1:
        raise NotYet(f"the kubelet names {len(found)} pods of this node as holding {', '.join(ids)}")
    return found[0]


def _health(node: Node) -> dict[str, bool]:
    return {gpu.uuid: node.index_of(gpu.uuid) in node.in_service for gpu in node.gpus.values()}


def _recorded(node: Node) -> bool:
    return not any(gpu.source == "Probed" for gpu in node.serving() or node.gpus.values())


def _log_start(pod: PodName, sms: int, gpu: TopologySpec, slot: Slot) -> None:
    log.info("pod %s gets %d SMs of GPU %d in slot %d", pod, sms, gpu.index, slot.number)
