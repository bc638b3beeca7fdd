"""The cluster around a GpuNode, with the chart's default values."""

import json
import os
import shutil
from pathlib import Path
from typing import ClassVar

from floorplan_core.names import TOPOLOGIES, WORKLOADS, topology_name
from floorplan_node.state import DEFAULT_ROOT, NodeState
from testbed.api import Object
from testbed.cluster import Cluster
from testbed.controlplane import NAMESPACE
from testbed.gpu import hostimage
from testbed.gpu.failures import OWN_PODS, wait_on_pods
from testbed.gpu.node import DRIVER_PROGRAMS, TOOLKIT, GpuNode
from testbed.shell import run, wait_for


def obstacle() -> str | None:
    """Why this machine cannot run a node on its GPU, if it cannot."""
    if os.geteuid() != 0:
        return "a real kubelet needs root"
    if missing := [name for name in (*DRIVER_PROGRAMS, *TOOLKIT) if not shutil.which(name)]:
        return f"a node with a real GPU needs {', '.join(missing)}"
    for uuid in run("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split():
        if NodeState(DEFAULT_ROOT).mps(uuid).processes():
            return f"another Floorplan node runs MPS for {uuid}, and this one would end its tenants"
    return None


class GpuCluster(Cluster):
    node_kind = GpuNode
    values: ClassVar[Object] = {"image": {"pullPolicy": "Never", "compute": "floorplan-node"}}
    own_pids = False

    def start(self) -> None:
        super().start()
        for handler in ("nvidia", "plain"):
            kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
            self.create({**kind, "metadata": {"name": handler}, "handler": handler})

    def gpu(self) -> Object:
        """The GPUTopology in any state. It is empty before the first probe."""
        return (self.serves(TOPOLOGIES) and self.get(TOPOLOGIES, topology_name("node1", 0))) or {}

    def healthy_gpu(self) -> Object | None:
        found = self.gpu()
        return found if found and found["spec"]["health"]["state"] == "Healthy" else None

    def deploy(self) -> None:
        if not self.get("deployments", "floorplan-operator", NAMESPACE):
            self.install(self.values)
        wait_on_pods(self, OWN_PODS, self.is_deployed, "Floorplan's pods to be ready and to offer slots")

    def vacate(self) -> None:
        """Remove every tenant, and wait for what follows: an upgrade replaces the MPS pod only now."""

        def settled() -> bool:
            gpu, mps = self.healthy_gpu(), self.get("daemonsets", "floorplan-mps", NAMESPACE)
            if not gpu or not mps or gpu["status"].get("assignments") or gpu["spec"].get("findings"):
                return False
            return bool(mps["status"].get("updatedNumberScheduled")) and self.is_deployed()

        self.remove_workloads()
        wait_for(settled, "the GPU to be empty and healthy", timeout=60)

    def describe(self) -> str:
        parts = [super().describe()]
        if gpu := self.gpu():
            parts += [
                f"--- {key}: {json.dumps(gpu['spec'].get(key))}" for key in ("health", "findings", "epoch")
            ]
            parts.append(f"--- ledger: {json.dumps(gpu.get('status', {}).get('assignments'))}")
            for workload in self.items(WORKLOADS):
                parts.append(f"--- {workload['metadata']['name']}: {json.dumps(workload.get('status'))}")
        for name in ("node1-kubelet", "node1-containerd"):
            errors = [
                line
                for line in self.processes[name].log().splitlines()
                if line[:1] == "E" or "level=error" in line
            ]
            parts += [f"--- errors of {name}", *(line[:600] for line in errors[-8:])]
        return "\n".join(parts)

    def _build_image(self, archive: Path) -> None:
        hostimage.write(archive)
