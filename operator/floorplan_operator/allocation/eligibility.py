"""Whether a request may use a GPU, whatever is free on it."""

from collections.abc import Mapping
from dataclasses import dataclass

from floorplan_core import placement
from floorplan_core.api.topology import GPUTopology
from floorplan_core.api.workload_status import Reason
from floorplan_operator.allocation.filters import Filters, Gone
from floorplan_operator.allocation.request import Request, Shortfall
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.framework.store import Key

_SHOWN_OBSTACLES = 3
_UNMOUNTABLE = (
    "is on another node than the one that has mounted the model's claim, which is not ReadWriteMany"
)


@dataclass(frozen=True, slots=True)
class Nomination:
    """A GPU kept for a request while its victims stop, so that they cannot take their places again."""

    owner: Key
    priority: int

    def obstacle(self, owner: Key, priority: int) -> str | None:
        if self.owner != owner and self.priority >= priority:
            return "is kept for a replica that is preempting others"
        return None


class Eligibility:
    """Placement calls this for each GPU that could win. It notes what stood in the way."""

    def __init__(
        self,
        cluster: Cluster,
        request: Request,
        nominations: Mapping[str, Nomination],
        gone: Gone | None = None,
    ) -> None:
        self.filters = Filters(cluster, request, gone)
        self.crowded = False
        """Whether a node was ruled out by the pods on it, or by a volume."""
        self._cluster = cluster
        self._request = request
        self._nominations = nominations
        self._nodes: dict[str, str | None] = {}
        self._obstacles: dict[str, str] = {}
        """The first GPU, by name, that each obstacle was seen on."""

    def __call__(self, gpu: GPUTopology) -> bool:
        if obstacle := self.obstacle(gpu):
            self._obstacles[obstacle] = min(gpu.name, self._obstacles.get(obstacle, gpu.name))
        return obstacle is None

    def obstacle(self, gpu: GPUTopology) -> str | None:
        """In words that follow the GPU's name."""
        request, node = self._request, gpu.spec.node
        if node not in self._nodes:
            self._nodes[node] = self._objection(node)
        if objection := self._nodes[node]:
            return f"is on a node {objection}"
        if request.only_node not in (None, node):
            return _UNMOUNTABLE
        if node in request.refused_nodes:
            return "is on a node that the scheduler refused"
        kept = self._nominations.get(gpu.name)
        return (kept and kept.obstacle(request.owner, request.priority.value)) or self._cluster.obstacle(
            gpu.name
        )

    def explain(self, shortfall: placement.Shortfall) -> Shortfall:
        examples = sorted(f"{name} {obstacle}" for obstacle, name in self._obstacles.items())
        examples += [
            f"{name} is invalid ({fault})" for name, fault in sorted(self._cluster.invalid_gpus.items())
        ]
        reason: str = shortfall.reason
        if _UNMOUNTABLE in self._obstacles:
            reason = Reason.CLAIM_NOT_SHARED
        elif self.crowded and reason == "NoEligibleNode":
            reason = Reason.UNSCHEDULABLE
        message = "; ".join([shortfall.message, *examples[:_SHOWN_OBSTACLES]])
        return Shortfall(reason, message, for_nodes=any(self._nodes.values()))

    def _objection(self, name: str) -> str | None:
        node = self._cluster.nodes.get(name)
        if node is None:
            return None
        if objection := self._request.constraints.objection(node):
            return objection
        if missing := next((name for name in self._request.resources if name not in node.slots), None):
            return f"that does not advertise {missing}"
        objection = self.filters.objection(node)
        self.crowded |= objection is not None
        return objection
