"""The node's device plugin: an endpoint for each measured GPU, and two for all of them together."""

import asyncio
import logging

from floorplan_deviceplugin.kubelet.endpoint import Endpoint
from floorplan_deviceplugin.kubelet.following import follow_ledger
from floorplan_deviceplugin.kubelet.node import Node
from floorplan_deviceplugin.kubelet.offers import Offer, SlotsOfAnyGpu, SlotsOfOneGpu, WholeGpus
from floorplan_node.state import Inventory

_POLL_S = 0.5

log = logging.getLogger(__name__)


class Plugin:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._inventory: Inventory | None = None
        self._endpoints: list[Endpoint] = []
        self._tasks: list[asyncio.Task[None]] = []

    def unready(self) -> str | None:
        if self._inventory is None:
            return "the prober has not listed this node's GPUs yet"
        silent = [endpoint.resource for endpoint in self._endpoints if not endpoint.streams]
        return f"the kubelet is not listening to {', '.join(silent)}" if silent else None

    async def run(self) -> None:
        try:
            while True:
                inventory = self._node.state.inventory()
                if inventory and inventory != self._inventory:
                    self._follow(inventory)
                for task in self._tasks:
                    if task.done():
                        task.result()
                await asyncio.sleep(_POLL_S)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _follow(self, inventory: Inventory) -> None:
        node = self._node
        node.in_service.clear()
        for gpu in inventory.gpus:
            if gpu.uuid in inventory.in_service:
                node.editor.make_folders(gpu)
                node.in_service.add(gpu.index)
                if gpu.index not in node.gpus:
                    if gpu.source == "Recorded":
                        log.warning(
                            "GPU %d is a recorded chip: its tenants get no device and no MPS", gpu.index
                        )
                    self._serve(SlotsOfOneGpu(node, gpu.index))
                    self._tasks.append(asyncio.create_task(follow_ledger(node, gpu.index)))
                    if not node.gpus:
                        self._serve(SlotsOfAnyGpu(node))
                        self._serve(WholeGpus(node))
            if gpu.index in node.in_service or gpu.index in node.gpus:
                node.gpus[gpu.index] = gpu
        self._inventory = inventory

    def _serve(self, offer: Offer) -> None:
        self._endpoints.append(Endpoint(offer))
        self._tasks.append(asyncio.create_task(self._endpoints[-1].run()))
