"""What must be mended before a workload is scaled: pods that ended, or lost their GPU, entry or owner."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from floorplan_core.api.topology import LedgerEntry
from floorplan_core.api.workload_status import Reason
from floorplan_core.kube.client import Object
from floorplan_core.names import ALLOCATION_ANNOTATION, REVISION_LABEL
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.gpus import Allocation, Tenant, outdated_copy
from floorplan_operator.cache.jobs import is_of_a_job
from floorplan_operator.cache.pods import COMPACTION, REPLICA, Pod
from floorplan_operator.cache.workloads import Cause, Workload
from floorplan_operator.framework.settings import Settings
from floorplan_operator.framework.store import Key
from floorplan_operator.front.findings import findings_of
from floorplan_operator.front.health import fault_of, removal_of
from floorplan_operator.manifests.labels import propagation
from floorplan_operator.workload.rollout import is_available, is_current


@dataclass(slots=True)
class Repairs:
    remove: list[tuple[Pod, Cause]] = field(default_factory=list)
    drain: list[Pod] = field(default_factory=list)
    """To be evicted, as far as disruption budgets allow."""
    release: list[Allocation] = field(default_factory=list)
    bind: list[tuple[Allocation, Pod]] = field(default_factory=list)
    amend: list[tuple[Pod, Object]] = field(default_factory=list)
    """Changes to pods' labels and annotations."""
    adopt: list[Pod] = field(default_factory=list)
    settled: list[str] = field(default_factory=list)
    """Names of pods that need no look until something happens to them."""
    recheck_at: list[float] = field(default_factory=list)


def plan_repairs(
    cluster: Cluster,
    key: Key,
    workload: Workload | None,
    gone: Collection[str],
    settings: Settings,
    now: float,
) -> Repairs:
    """`gone` has the ids of entries whose pod the API server has just said is gone or finished.

    The cache alone does not free an allocation: a pod also leaves the watch when its labels are edited.
    """
    plan, alive = Repairs(), workload if workload and not workload.deleting else None
    tenants = cluster.unsettled_tenants(key)
    for tenant in tenants:
        allocation, pod = tenant.allocation, tenant.pod
        if pod is None:
            if allocation.entry.id in gone and not (alive and _can_be_made(cluster, alive, allocation)):
                plan.release.append(allocation)
            continue
        if pod.finished:
            plan.release.append(allocation)
        elif allocation.entry.pod_uid is None:
            plan.bind.append((allocation, pod))
        # A finished compaction pod is kept for what it reports.
        if pod.terminating or (pod.finished and pod.role == COMPACTION):
            continue
        if workload and pod.owner_uid not in (None, workload.uid) and not is_of_a_job(pod):
            plan.remove.append((pod, Cause(Reason.RETIRED, "it belongs to an earlier workload of this name")))
        elif removal := removal_of(cluster, allocation, pod, settings):
            if now >= removal[0]:
                plan.remove.append((pod, _unless_completed(pod, removal[1])))
            else:
                plan.recheck_at.append(removal[0])
        elif (node := cluster.nodes.get(allocation.node)) and node.awaits_driver_upgrade:
            plan.drain.append(pod)
        elif not pod.gated and (change := _amendment(alive, allocation, pod, settings)):
            plan.amend.append((pod, change))
        elif alive and _is_settled(cluster, alive, tenant):
            plan.settled.append(pod.name)
    allocated = {tenant.pod.name for tenant in tenants if tenant.pod}
    for pod in cluster.unsettled_pods(key):
        needs_allocation = pod.role == REPLICA or (pod.wants_gpu and not pod.finished)
        if needs_allocation and pod.name not in allocated and not pod.terminating:
            plan.remove.append((pod, Cause(Reason.NO_ASSIGNMENT, "no ledger lists it")))
        elif alive and pod.owner_uid is None and not (pod.terminating or is_of_a_job(pod)):
            plan.adopt.append(pod)
    plan.settled += [
        name
        for name in cluster.unsettled[key]
        if name not in cluster.pods_of[key] and name not in cluster.allocations_of[key]
    ]
    return plan


def recover_from_statuses(cluster: Cluster, workloads: Iterable[Workload]) -> None:
    """After a start, take lost entries of pods that have no copy of their own from their workloads."""
    for workload in workloads:
        for copy in workload.status.assignments:
            pod, gpu = cluster.pods.get(copy.pod, workload.namespace), cluster.gpus.get(copy.gpu)
            if pod and not (pod.finished or pod.allocation or (gpu and gpu.status)):
                lost = Allocation(
                    copy.gpu, copy.node, LedgerEntry(**copy.model_dump(exclude={"node", "gpu"}))
                )
                if lost.owner == workload.key and cluster.tenant(lost).pod:
                    cluster.remember(lost.gpu, [*cluster.stored(lost.gpu), lost])


def _unless_completed(pod: Pod, cause: Cause) -> Cause:
    if cause.reason != Reason.POD_FAILED or not pod.succeeded:
        return cause
    message = (
        f"a pod on {pod.node} completed, and a replica is always replaced; for work that ends, use a Job"
    )
    return Cause(Reason.POD_COMPLETED, message)


def _amendment(workload: Workload | None, allocation: Allocation, pod: Pod, settings: Settings) -> Object:
    """A pod that release 0.1 made has neither a copy of its entry nor its revision as a label.

    After a resize or a move, both may be out of date.
    """
    labels, change = pod.footprint.labels, {}
    if workload:
        change = propagation(workload.labels, settings.propagated_labels, labels, pod.propagated)
    if pod.allocation is None or outdated_copy(allocation, pod):
        change.setdefault("annotations", {})[ALLOCATION_ANNOTATION] = allocation.annotation()
    if pod.role == REPLICA and allocation.entry.revision not in (None, labels.get(REVISION_LABEL)):
        change.setdefault("labels", {})[REVISION_LABEL] = allocation.entry.revision
    return change


def _can_be_made(cluster: Cluster, workload: Workload, allocation: Allocation) -> bool:
    entry = allocation.entry
    return (
        (entry.pod_uid, entry.purpose, entry.revision) == (None, None, workload.revision)
        and cluster.gpus.get(allocation.gpu) is not None
        and fault_of(cluster, allocation) is None
    )


def _is_settled(cluster: Cluster, workload: Workload, tenant: Tenant) -> bool:
    entry = tenant.allocation.entry
    return (
        bool(tenant.pod and tenant.pod.owner_uid and entry.pod_uid and entry.purpose is None)
        and is_available(workload, tenant)
        and is_current(workload, tenant)
        and not findings_of(cluster, [tenant.allocation])
    )
