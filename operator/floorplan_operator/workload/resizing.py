"""Bringing running replicas to a revision that differs from theirs only in `partition.sms`.

One write gives a replica's ledger entry its new SMs and the new revision, which makes it current. So there is
nothing to resume after a restart, and a replica that cannot be resized is left to the rollout.
"""

from functools import cache

from floorplan_core.api.workload_status import Reason
from floorplan_operator.allocation.request import Shortfall
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.gpus import Tenant
from floorplan_operator.cache.revision import revision_of
from floorplan_operator.cache.workloads import Cause, Workload
from floorplan_operator.framework.concurrency import each
from floorplan_operator.front.backoff import Backoff
from floorplan_operator.front.context import Context
from floorplan_operator.front.health import fault_of
from floorplan_operator.workload.rollout import is_current, staying_replicas, unsettled_replicas


async def resize_replicas(context: Context, workload: Workload, backoff: Backoff) -> bool:
    """Returns whether any was resized."""
    replicas = resizable(context.cluster, workload)
    return any(await each(_resize(context, workload, replica, backoff) for replica in replicas))


def resizable(cluster: Cluster, workload: Workload) -> list[Tenant]:
    """Outdated replicas that would be current at another size, but for those that scaling down will stop."""
    if not (workload.spec and workload.spec.partition.max_sms and workload.wanted_revision):
        return []
    if all(r.leaving or is_current(workload, r) for r in unsettled_replicas(cluster, workload)[0]):
        return []

    @cache
    def revisions_for(sms: int, group_size: int) -> set[str | None]:
        """An entry has its count rounded up to whole groups, so any of these may have been written."""
        return {_revision_at(workload, asked) for asked in range(sms - group_size + 1, sms + 1)}

    return [
        replica
        for replica in staying_replicas(cluster, workload)
        if (entry := replica.allocation.entry).borrowing
        and entry.revision != workload.revision
        and entry.revision in revisions_for(len(entry.sms), len(entry.sms) // len(entry.groups))
        and replica.pod
        and replica.pod.owner_uid in (None, workload.uid)
        and not fault_of(cluster, replica.allocation)
    ]


def has_outgrown(cluster: Cluster, workload: Workload, stable: Workload) -> bool:
    """Whether all replicas are at the new size, so one of the `stable` size would only be a copy of them."""
    sms = stable.spec and stable.spec.partition.max_sms and stable.spec.partition.sms
    if not (isinstance(sms, int) and workload.spec and _revision_at(workload, sms) == stable.revision):
        return False
    replicas, settled = unsettled_replicas(cluster, workload)
    return settled + sum(is_current(workload, r) and not r.leaving for r in replicas) >= workload.replicas


def _revision_at(workload: Workload, sms: int) -> str | None:
    assert workload.spec is not None
    partition = workload.spec.partition.model_copy(update={"sms": sms})
    return revision_of(workload.spec.model_copy(update={"partition": partition}), workload.status.model)


async def _resize(context: Context, workload: Workload, replica: Tenant, backoff: Backoff) -> bool:
    assert workload.spec is not None
    entry = replica.allocation.entry
    priority = context.cluster.priority(workload.constraints.priority_class_name).value
    outcome = await context.allocator.resize(
        replica.allocation, workload.spec.partition, priority, workload.revision
    )
    if isinstance(outcome, Shortfall):
        if entry.id not in backoff.unresized:
            backoff.unresized.add(entry.id)
            message = f"{entry.pod} cannot be resized in place, and is to be replaced: {outcome.message}"
            context.events.post(workload, Cause(Reason.NOT_RESIZED, message))
        return False
    if len(outcome.sms) != len(entry.sms):
        message = f"Resized {entry.pod} from {len(entry.sms)} to {len(outcome.sms)} SMs; it keeps running"
        context.events.post(workload, Cause(Reason.RESIZED, message))
    return True
