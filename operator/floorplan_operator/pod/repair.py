"""What is to be done about the allocations of one controller's pods. Nothing here does I/O."""

from collections.abc import Collection
from dataclasses import dataclass, field

from floorplan_core.api.workload_status import Reason
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.gpus import Allocation, outdated_copy
from floorplan_operator.cache.pods import PLAIN, Pod
from floorplan_operator.cache.workloads import Cause
from floorplan_operator.framework.settings import Settings
from floorplan_operator.framework.store import Key
from floorplan_operator.front.findings import findings_of
from floorplan_operator.front.health import fault_of, removal_of

_SCHEDULERS_DOING = (Reason.UNSCHEDULABLE, Reason.NOT_SCHEDULED)


@dataclass(slots=True)
class Repairs:
    release: list[Allocation] = field(default_factory=list)
    resume: list[tuple[Allocation, Pod]] = field(default_factory=list)
    """Pods that are still gated though they have an allocation, since a write failed."""
    remove: list[tuple[Pod, Cause]] = field(default_factory=list)
    drain: list[Pod] = field(default_factory=list)
    """To be evicted, as far as disruption budgets allow."""
    amend: list[tuple[Pod, dict[str, str]]] = field(default_factory=list)
    """New annotations for pods that have been moved."""
    warn: list[tuple[Pod, Cause]] = field(default_factory=list)
    settled: list[str] = field(default_factory=list)
    """Tenant ids that need no look until something happens to them."""
    recheck_at: list[float] = field(default_factory=list)


def plan_repairs(
    cluster: Cluster, owner: Key, gone: Collection[str], settings: Settings, now: float
) -> Repairs:
    """`gone` has the ids of entries whose pod the API server has just said is gone or finished."""
    plan, resumed = Repairs(), set()
    for tenant in cluster.unsettled_tenants(owner):
        allocation, pod = tenant.allocation, tenant.pod
        if pod is None:
            if allocation.entry.id in gone:
                plan.release.append(allocation)
        elif pod.gated and not (pod.terminating or pod.uid in resumed or fault_of(cluster, allocation)):
            resumed.add(pod.uid)
            plan.resume.append((allocation, pod))
        elif pod.gated or pod.finished:
            plan.release.append(allocation)
        elif pod.tenant_id != allocation.tenant_id:
            # Unless the pod runs on another allocation, it is about to be removed and may be using this one.
            if pod.tenant_id in cluster.allocations_of[owner]:
                plan.release.append(allocation)
        elif pod.terminating or _may_stay(plan, cluster, allocation, pod, settings, now):
            plan.settled.append(allocation.tenant_id)
    for tenant_id in cluster.unsettled[owner].keys() - cluster.allocations_of[owner].keys():
        pod = cluster.pods_of[owner].get(tenant_id)
        if pod and _is_litter(pod):
            message = f"a pod on {pod.node} ended ({pod.trouble or 'Completed'})"
            plan.remove.append((pod, Cause(Reason.POD_FAILED, message)))
        elif pod is None or pod.finished or pod.terminating:
            if pod is None or pod.role == PLAIN:
                plan.settled.append(tenant_id)
        elif pod.role == PLAIN and not pod.gated:
            plan.remove.append((pod, Cause(Reason.NO_ASSIGNMENT, "no ledger lists it")))
    return plan


def _is_litter(pod: Pod) -> bool:
    """A ReplicaSet replaces a pod that the kubelet has rejected, as after a reboot, but never deletes it.

    One that was running and stops cleanly counts as succeeded, which only the kubelet can make such a pod.
    """
    rejected = pod.succeeded or (pod.finished and (pod.trouble or "").startswith("UnexpectedAdmissionError"))
    replaced = pod.role == PLAIN and pod.workload.startswith(("deployment/", "replicaset/"))
    return rejected and replaced and not pod.terminating


def _may_stay(
    plan: Repairs, cluster: Cluster, allocation: Allocation, pod: Pod, settings: Settings, now: float
) -> bool:
    plan.warn += [(pod, finding) for finding in findings_of(cluster, [allocation])]
    if removal := removal_of(cluster, allocation, pod, settings):
        due, cause = removal
        if now < due:
            plan.recheck_at.append(due)
        elif pod.owner_uid is None and cause.reason in _SCHEDULERS_DOING:
            # Nothing would make it again, and the scheduler may yet find room.
            advice = "it is tied to that node; to try another, delete it and create it again"
            plan.warn.append((pod, Cause(cause.reason, f"{cause.message}; {advice}")))
        else:
            plan.remove.append((pod, cause))
        return False
    if (node := cluster.nodes.get(allocation.node)) and node.awaits_driver_upgrade:
        plan.drain.append(pod)
        return False
    if annotations := outdated_copy(allocation, pod):
        plan.amend.append((pod, annotations))
        return False
    return True
