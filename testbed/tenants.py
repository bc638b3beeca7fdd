"""Workloads for real nodes, and what their processes really hold, as the kernel sees it."""

import contextlib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from floorplan.assignment import CONTAINER_SLOT, Assignment, read_assignment
from floorplan.loans import borrowed_groups
from floorplan_core.errors import FloorplanError
from floorplan_core.names import API_VERSION, MEMORY_RESOURCE, POD_UID_VARIABLE, SMS_RESOURCE
from testbed.api import Object
from testbed.cluster import Cluster
from testbed.images import BUSYBOX_IMAGE

_MARKER = "holding-its-slot"

# Like the preload library, it refuses to run without an assignment of its own. Only then does
# the marker, which the quotes hide here, appear in its command line.
_SCRIPT = f"""
grep -qx "owner=${POD_UID_VARIABLE}" {CONTAINER_SLOT}/assignment || exit 78
exec sh -c 'trap "exit 0" TERM; sleep 86400 & wait' holding-"its"-slot
"""


def workload(name: str, replicas: int, sms: int, cluster_size: int = 8, image: str = BUSYBOX_IMAGE) -> Object:
    """A workload whose pods meet the restricted Pod Security level, as a user that no image knows."""
    container = {
        "name": "main",
        "image": image,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", _SCRIPT],
        "env": [{"name": "WORKLOAD", "value": name}],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 12345,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    spec = {
        "replicas": replicas,
        "partition": {"sms": sms, "memory": "4Gi", "clusterSize": cluster_size},
        "template": {"spec": {"containers": [container], "terminationGracePeriodSeconds": 5}},
    }
    return {"apiVersion": API_VERSION, "kind": "InferenceWorkload", "metadata": {"name": name}, "spec": spec}


def pod_template(name: str, sms: int) -> Object:
    """The same pods, for any controller: they ask by their limits."""
    template: Object = workload(name, 1, sms)["spec"]["template"]
    limits = {SMS_RESOURCE: sms, MEMORY_RESOURCE: "4Gi"}
    template["spec"]["containers"][0]["resources"] = {"limits": limits}
    return {**template, "metadata": {"labels": {"app": name}}}


def controller(kind: str, name: str, replicas: int, sms: int) -> Object:
    """A Deployment or a StatefulSet."""
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": name}},
        "template": pod_template(name, sms),
    }
    if kind == "StatefulSet":
        spec |= {"serviceName": name, "podManagementPolicy": "Parallel"}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


@dataclass(frozen=True, kw_only=True)
class Tenant:
    """A live main process of a pod with a partition."""

    pid: int
    node: str
    workload: str
    pod: str
    pod_uid: str
    assignment: Assignment | None
    borrowed: tuple[int, ...]
    """The groups that its loans let it run on."""
    gpu_uuid: str
    """Of the GPU whose slot the kubelet mounted, and so the one that the runtime was asked for."""

    @property
    def alive(self) -> bool:
        with contextlib.suppress(OSError):
            return _MARKER in Path(f"/proc/{self.pid}/cmdline").read_text()
        return False


def tenants(cluster: Cluster) -> list[Tenant]:
    found = []
    for node in cluster.nodes.values():
        for pid in node.pod_processes(_MARKER):
            with contextlib.suppress(OSError, KeyError, ValueError, FloorplanError):
                # The shell's child looks like the shell until it has become `sleep`.
                if re.search(r"^NSpid:.*\t1$", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE):
                    found.append(_read(pid, node.name))
    return [tenant for tenant in found if tenant.alive]


def overlaps(running: list[Tenant]) -> list[tuple[Tenant, Tenant]]:
    """The pairs that hold one SM."""
    return [
        (a, b)
        for a, b in itertools.combinations(running, 2)
        if a.assignment
        and b.assignment
        and (a.node, a.gpu_uuid) == (b.node, b.gpu_uuid)
        and set(a.assignment.sms) & set(b.assignment.sms)
    ]


def _read(pid: int, node: str) -> Tenant:
    process = Path(f"/proc/{pid}")
    env = dict(item.split("=", 1) for item in (process / "environ").read_text().split("\0") if item)
    (gpu_uuid,) = re.findall(rf"/slots/([^/]+)/\d+ {CONTAINER_SLOT} ", (process / "mountinfo").read_text())
    slot = process / "root" / CONTAINER_SLOT.relative_to("/")
    return Tenant(
        gpu_uuid=gpu_uuid,
        pid=pid,
        node=node,
        workload=env["WORKLOAD"],
        pod=env["HOSTNAME"],
        pod_uid=env[POD_UID_VARIABLE],
        assignment=read_assignment(slot),
        borrowed=borrowed_groups(slot),
    )
