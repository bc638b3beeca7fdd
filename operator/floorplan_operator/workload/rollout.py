"""Scaling and updating: which replicas go next, and how many new ones are wanted."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.gpus import Tenant
from floorplan_operator.cache.workloads import Workload
from floorplan_operator.workload.progress import is_overdue, old_replicas_needed


@dataclass(frozen=True, slots=True)
class Step:
    retire: list[Tenant]
    create: int
    restore: int = 0
    """Replicas of the stable revision to make again."""


def is_current(workload: Workload, replica: Tenant) -> bool:
    """An orphan of an earlier workload of this name counts, since it is about to be adopted."""
    owned = replica.pod is None or replica.pod.owner_uid in (None, workload.uid)
    return owned and replica.allocation.entry.revision == workload.revision


def available_in(workload: Workload, replica: Tenant) -> float:
    """Seconds until the replica has been ready for minReadySeconds."""
    if not (replica.pod and replica.ready):
        return math.inf
    if not (workload.min_ready_s and replica.pod.ready_changed):
        return 0
    return datetime.fromisoformat(replica.pod.ready_changed).timestamp() + workload.min_ready_s - time.time()


def is_available(workload: Workload, replica: Tenant) -> bool:
    return available_in(workload, replica) <= 0


def unsettled_replicas(cluster: Cluster, workload: Workload) -> tuple[list[Tenant], int]:
    """The replicas that may need something, and how many more there are, all current and available."""
    tenants = cluster.unsettled_tenants(workload.key)
    replicas = [tenant for tenant in tenants if tenant.allocation.entry.purpose is None]
    return replicas, len(cluster.allocations_of[workload.key]) - len(tenants)


def step_for(cluster: Cluster, workload: Workload, *, restores: bool = False) -> Step:
    """`next_step`, without a look at every replica when some are only to be added."""
    replicas, settled = unsettled_replicas(cluster, workload)
    missing = workload.replicas - settled - sum(not replica.leaving for replica in replicas)
    only_current = not restores and all(is_current(workload, replica) for replica in replicas)
    if workload.revision and missing >= 0 and only_current:
        return Step([], missing)
    return next_step(workload, _all_replicas(cluster, workload), restores=restores)


def staying_replicas(cluster: Cluster, workload: Workload) -> list[Tenant]:
    """Those that would be kept if all were current, the most valuable first."""
    live = (replica for replica in _all_replicas(cluster, workload) if not replica.leaving)
    return sorted(live, key=_worth, reverse=True)[: workload.replicas]


def _all_replicas(cluster: Cluster, workload: Workload) -> list[Tenant]:
    tenants = map(cluster.tenant, cluster.allocations_of[workload.key].values())
    return [tenant for tenant in tenants if tenant.allocation.entry.purpose is None]


def is_held(workload: Workload, replicas: Sequence[Tenant]) -> bool:
    """Until a new model is ready no replica is updated, since the rest of the spec may suit only that one."""
    outdated = any(not replica.leaving and not is_current(workload, replica) for replica in replicas)
    return workload.revision is None or (workload.awaits_model and outdated)


def next_step(workload: Workload, replicas: Sequence[Tenant], *, restores: bool = False) -> Step:
    """As in a Deployment, a terminating replica counts toward neither `replicas` nor `maxSurge`.

    `restores` says that the stable revision is not the current one, and that its replicas can be made.
    """
    wanted = workload.replicas
    live = sorted((replica for replica in replicas if not replica.leaving), key=_worth, reverse=True)
    if restores and workload.wanted_revision is None:
        return Step(live[wanted:], 0, max(0, wanted - len(live)))
    if workload.spec is None or workload.revision is None:
        return Step(live[wanted:], 0)
    if is_held(workload, replicas):
        mixes_versions = workload.spec.strategy.type != "Recreate"
        return Step(live[wanted:], max(0, wanted - len(live)) if mixes_versions else 0)
    new = [replica for replica in live if is_current(workload, replica)]
    old = [replica for replica in live if not is_current(workload, replica)]
    new, excess = new[:wanted], new[wanted:]
    missing = wanted - len(new)
    if workload.spec.strategy.type == "Recreate":
        blocked = any(not is_current(workload, replica) for replica in replicas)
        return Step(excess + old, 0 if blocked else missing)
    # Old replicas stay while new ones cannot yet provide the least availability.
    needed = old_replicas_needed(workload, sum(is_available(workload, replica) for replica in new))
    kept, restore = min(len(old), needed), 0
    spare = wanted + workload.spec.strategy.limits(wanted)[0] - len(new) - kept
    if restores and (rollout := workload.status.rollout):
        # What is added to `replicas` is of the new revision, until that has missed its deadline.
        relied_on = needed if is_overdue(workload, rollout) else min(needed, rollout.stable_replicas)
        restore = max(0, min(relied_on - kept, spare))
    return Step(excess + old[kept:], max(0, min(missing, spare - restore)), restore)


def _worth(replica: Tenant) -> tuple[bool, bool, bool, float, str]:
    """Ready before started before scheduled, then the oldest."""
    pod = replica.pod
    age = -pod.created if pod else -math.inf
    return (
        replica.ready,
        bool(pod and pod.running_on),
        bool(pod and pod.node),
        age,
        replica.allocation.entry.id,
    )
