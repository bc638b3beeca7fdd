"""Faults while workloads are created, scaled and deleted, past what the GPUs can hold."""

from functools import cached_property

from floorplan_core.names import TOPOLOGIES
from testbed.api import Object
from testbed.runs.faults.run import FaultRun, held_twice
from testbed.tenants import Tenant, controller, workload

# Five of these fill the aligned groups of a recorded H100, so freed SMs are soon given again.
_SMS = 24
_REPLICAS_PER_GPU = 5
_CHANGING = ("a", "b", "deployment", "statefulset")
_KINDS = {"deployment": "Deployment", "statefulset": "StatefulSet"}


class ScalingRun(FaultRun):
    @cached_property
    def _gpus(self) -> int:
        return len(self._cluster.items(TOPOLOGIES))

    def _begin(self) -> None:
        self._scale(workload("steady", 1, _SMS))
        self._scale(controller("Deployment", "steady-pods", 1, _SMS))
        self._scale(workload("pairs", len(self._cluster.nodes), 12, cluster_size=2))

    def _alter(self) -> str:
        name, replicas = self._random.choice(_CHANGING), self._random.randint(0, 2 * self._gpus)
        kind = _KINDS.get(name)
        self._scale(controller(kind, name, replicas, _SMS) if kind else workload(name, replicas, _SMS))
        return f"{name} to {replicas} replicas"

    def _trouble(self, pods: list[Object], workloads: list[Object]) -> str | None:
        pairs = self._wanted["pairs"]
        expected = pairs + min(sum(self._wanted.values()) - pairs, _REPLICAS_PER_GPU * self._gpus)
        return None if len(pods) == expected else f"{len(pods)} pods, {expected} expected"

    def _breaches(self, running: list[Tenant]) -> set[str]:
        return held_twice(running) | {
            f"{tenant.pod} had its assignment changed or removed while it ran"
            for tenant in running
            if (first := self._seen[tenant.pod_uid]).pid == tenant.pid
            and first.assignment != tenant.assignment
        }
