"""Faults while borrowers are resized, and moved for pods that come and go. Each node must have one GPU.

What is asked of a GPU always fits on it once every change has been made. So no borrower need ever restart.
"""

import itertools
from collections.abc import Callable

from floorplan_core.names import MAX_SMS_ANNOTATION, WORKLOADS
from testbed.api import Object
from testbed.cluster import Cluster
from testbed.runs.faults.run import FaultRun, held_twice
from testbed.tenants import Tenant, controller, tenants, workload

_GROUP, _GROUPS = 8, 15  # The aligned split of the recorded H100.
_LENDS = {"chat": "Never", "idle": "WhenIdle", "batch": "Always"}
_SIZES = {
    "chat": (16, 24, 40, 56),
    "idle": (8, 16, 32),
    "batch": (8, 24, 48),
    "pod": (8,),
    "one-side": (0, 48),
    "late": (0, 16),
}
"""The SMs that each workload of a node may be given, of which it starts with the first."""


def _role(tenant: Tenant) -> str:
    return tenant.workload.removesuffix(f"-{tenant.node}")


def _borrows(role: str) -> bool:
    return role in _LENDS or role == "pod"


def _kept(tenant: Tenant) -> set[int]:
    """The groups that no neighbour may borrow."""
    lends = _LENDS.get(_role(tenant), "Never") != "Never"
    return set() if lends or not tenant.assignment else set(tenant.assignment.groups)


def _body(role: str, node: str, sms: int) -> Object:
    name, replicas, sms = f"{role}-{node}", int(sms > 0), sms or max(_SIZES[role])
    if role in ("pod", "late"):
        body = controller("Deployment", name, replicas, sms)
        annotations = {MAX_SMS_ANNOTATION: "all"} if _borrows(role) else {}
        body["spec"]["template"]["metadata"]["annotations"] = annotations
    else:
        body = workload(name, replicas, sms)
        shape = {"maxSMs": "all", "lend": _LENDS[role]} if _borrows(role) else {"affinity": "OneSide"}
        body["spec"]["partition"] |= shape
    body["spec"]["template"]["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
    return body


class ResizingRun(FaultRun):
    def __init__(self, cluster: Cluster, seed: int, log: Callable[[str], None] = print) -> None:
        super().__init__(cluster, seed, log)
        self._sms = {node: {role: sizes[0] for role, sizes in _SIZES.items()} for node in cluster.nodes}
        self._groups: dict[str, set[int]] = {}
        self._suspected: set[str] = set()

    def _begin(self) -> None:
        for node, sizes in self._sms.items():
            for role in filter(_borrows, sizes):
                self._scale(_body(role, node, sizes[role]))

    def _alter(self) -> str:
        return ", ".join(map(self._alter_node, self._sms))

    def _alter_node(self, node: str) -> str:
        now = self._sms[node]
        free = _GROUP * _GROUPS - sum(now.values())
        fitting = {
            role: [n for n in _SIZES[role] if n != sms and n <= sms + free] for role, sms in now.items()
        }
        role = self._random.choice([role for role in fitting if fitting[role]])
        now[role] = self._random.choice(fitting[role])
        if _borrows(role):
            self._cluster.wait_until_serving()
            self._cluster.patch(WORKLOADS, f"{role}-{node}", {"spec": {"partition": {"sms": now[role]}}})
            self.report.changes += 1
        else:
            self._scale(_body(role, node, now[role]))
        return f"{role}-{node} to {now[role]} SMs"

    def _trouble(self, pods: list[Object], workloads: list[Object]) -> str | None:
        running = tenants(self._cluster)
        for node, sizes in self._sms.items():
            here = [tenant for tenant in running if tenant.node == node]
            own = {_role(t): set(t.assignment.groups) for t in here if t.assignment}
            held = {role: _GROUP * len(groups) for role, groups in own.items()}
            if held != {role: sms for role, sms in sizes.items() if sms}:
                return f"the processes of {node} hold {held}, and not {sizes}"
            lent = set(range(_GROUPS)).difference(*map(_kept, here))
            for tenant in here:
                if _borrows(role := _role(tenant)) and set(tenant.borrowed) != lent - own[role]:
                    return f"{tenant.pod} may borrow {tenant.borrowed}, and not all of {lent - own[role]}"
        behind = [w["metadata"]["name"] for w in workloads if w["status"]["updatedReplicas"] != 1]
        return f"the status of {behind[0]} is out of date" if behind else None

    def _breaches(self, running: list[Tenant]) -> set[str]:
        """The slots are read one after another, while they change. So a breach must show in two samples."""
        found = held_twice(running) | {
            f"{a.pod} could borrow an SM that {b.pod} does not lend"
            for a, b in itertools.permutations(running, 2)
            if a.node == b.node and _kept(b) & set(a.borrowed)
        }
        for tenant in running:
            groups = set(tenant.assignment.groups if tenant.assignment else ())
            before = self._groups.setdefault(tenant.pod_uid, groups)
            if not groups or (groups != before and not _borrows(_role(tenant))):
                found.add(f"{tenant.pod} had its assignment changed or removed while it ran")
                continue
            self.report.resizes += len(groups) != len(before)
            self.report.moves += not (groups <= before or groups >= before)
            self._groups[tenant.pod_uid] = groups
        confirmed, self._suspected = found & self._suspected, found
        return confirmed
