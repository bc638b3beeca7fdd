"""Seeded fleets of recorded chips, and requests for them."""

import random
from typing import NamedTuple

from floorplan_core.api.partition import Partition
from floorplan_core.api.topology import GPUTopology
from floorplan_core.files.recorded import load_recorded, recorded_names
from floorplan_core.names import topology_name

GPUS_PER_NODE = 8
SMS_PER_GPU = 132


class Request(NamedTuple):
    sms: int
    cluster_size: int

    def partition(self, memory: str = "1Gi", profile: str = "Balanced", **more: object) -> Partition:
        fields = {"sms": self.sms, "clusterSize": self.cluster_size, "memory": memory, "profile": profile}
        return Partition.parse(fields | more)


def draw_request(rng: random.Random, most: int = 48, step: int = 1) -> Request:
    return Request(rng.randrange(8, most + 1, step), rng.choice((2, 8)))


def recorded_fleet(size: int) -> list[GPUTopology]:
    """The recorded H100s and H200 in turn, eight to a node."""
    chips = [load_recorded(name).spec for name in recorded_names()]
    gpus = []
    for number in range(size):
        node, index = f"node-{number // GPUS_PER_NODE:04}", number % GPUS_PER_NODE
        spec = chips[number % len(chips)].model_copy(update={"node": node, "index": index})
        gpus.append(GPUTopology(metadata={"name": topology_name(node, index)}, spec=spec))
    return gpus
