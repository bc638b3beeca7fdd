"""One pass over one workload. Each stage decides over the cache with no I/O, then applies what it decided."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from floorplan_core.api.workload_status import Reason
from floorplan_core.kube.client import WORKLOADS, KubeError
from floorplan_operator.cache.gpus import Tenant
from floorplan_operator.cache.jobs import is_of_a_job
from floorplan_operator.cache.pods import COMPACTION, REPLICA, Pod
from floorplan_operator.cache.workloads import Cause, Workload
from floorplan_operator.framework.concurrency import each
from floorplan_operator.framework.store import Key
from floorplan_operator.front.backoff import Wait
from floorplan_operator.front.context import Context
from floorplan_operator.front.health import IGNORED_POD_PATIENCE, ignored
from floorplan_operator.front.placeholders import keep_placeholder
from floorplan_operator.front.preemption import preempt
from floorplan_operator.manifests.objects import owner_reference
from floorplan_operator.workload.capacity import in_the_way, no_room_to_surge
from floorplan_operator.workload.creation import Creator
from floorplan_operator.workload.job import patch_job
from floorplan_operator.workload.preparation import Preparation, prepare
from floorplan_operator.workload.repair import Repairs, plan_repairs
from floorplan_operator.workload.requests import demand_of
from floorplan_operator.workload.resizing import has_outgrown, resize_replicas
from floorplan_operator.workload.revisions import Revisions
from floorplan_operator.workload.rollout import (
    available_in,
    is_current,
    is_held,
    step_for,
    unsettled_replicas,
)
from floorplan_operator.workload.service import keep_service
from floorplan_operator.workload.status import report

log = logging.getLogger(__name__)

# A large workload goes back to the end of the queue after this many new replicas.
REPLICAS_PER_PASS = 16
_UNWATCHED_POD_POLL_S = 1.0
_DRAIN_RETRY_S = 5.0
_REFUSAL_RETRY_S = 15.0
_ROUTINE = (Reason.RETIRED, Reason.POD_COMPLETED)


class Pass:
    def __init__(self, context: Context, key: Key) -> None:
        self.recheck_at: list[float] = []
        self._began = time.monotonic()
        self._context = context
        self._cluster = context.cluster
        self._allocator = context.allocator
        self._key = key
        self._workload = workload = context.workloads.records.get(key)
        subject = (workload.uid, workload.revision) if workload else ("", None)
        self._backoff = context.backoff_of(key, REPLICA, subject)
        judged_by = workload and (
            workload.min_ready_s,
            *map(workload.labels.get, context.settings.propagated_labels),
        )
        self._revisions = Revisions(context, workload, self._backoff, self.recheck_at) if workload else None
        if self._backoff.settled_for != judged_by:
            self._backoff.settled_for, self._backoff.needs = judged_by, None
            self._backoff.admitted_at = -math.inf
            self._cluster.unsettle(key)

    async def run(self) -> None:
        context, workload = self._context, self._workload
        context.waiting.discard(self._key)
        await self._repair()
        if workload is None:
            await self._collect_garbage()
        if workload is None or workload.deleting:
            del context.backoff[self._key]
            self._allocator.nominate(self._key)
            return
        assert self._revisions is not None
        if await resize_replicas(context, workload, self._backoff):
            await self._repair()
        await self._retire(step_for(self._cluster, workload).retire)
        preparation = await prepare(context, workload, self.recheck_at)
        wait, wanting = await self._replenish(workload, await self._revisions.stable(), preparation)
        wait = wait or self._unbound()
        self._await_availability(workload)
        if no_service := await keep_service(context, workload):
            self.recheck_at.append(time.monotonic() + _REFUSAL_RETRY_S)
        number = await self._revisions.record()
        await report(context, workload, wait, preparation, no_service, number, self.recheck_at)
        needed = wait and wait.for_capacity and context.settings.placeholder_image
        await keep_placeholder(context, self._key, demand_of(wanting, context.settings) if needed else None)

    async def _repair(self) -> None:
        context = self._context
        podless = [t.allocation for t in self._cluster.unsettled_tenants(self._key) if t.pod is None]
        absent = await each(map(context.pods.is_absent, podless))
        if not all(absent):
            self.recheck_at.append(time.monotonic() + _UNWATCHED_POD_POLL_S)
        gone = {allocation.entry.id for allocation, no in zip(podless, absent, strict=True) if no}
        plan = plan_repairs(
            self._cluster, self._key, self._workload, gone, context.settings, time.monotonic()
        )
        for name in plan.settled:
            self._cluster.unsettled.discard(self._key, name)
        self.recheck_at += plan.recheck_at
        for pod, cause in plan.remove:
            self._back_off(pod, cause)
        await each(self._remove(pod, cause) for pod, cause in plan.remove)
        await self._allocator.release(plan.release)
        await each(self._allocator.bind(allocation, pod) for allocation, pod in plan.bind)
        await self._amend(plan)
        for pod in plan.drain:
            await self._drain(pod)

    def _back_off(self, pod: Pod, cause: Cause) -> None:
        backoff, workload, now = self._backoff, self._workload, time.monotonic()
        node, patience_s = pod.destination or "", self._context.settings.scheduler_patience_s
        if workload and workload.awaits_model and pod.role == COMPACTION:
            subject = workload.uid, workload.as_compaction().revision
            backoff = self._context.backoff_of(self._key, COMPACTION, subject)
        elif self._revisions and self._revisions.is_of_stable(pod):
            backoff = self._revisions.stable_backoff()
        if cause.reason in (Reason.POD_FAILED, Reason.POD_COMPLETED):
            backoff.back_off(cause, now)
            backoff.shun(node, cause, 0, now)
        elif cause.reason in (Reason.UNSCHEDULABLE, Reason.NOT_SCHEDULED):
            backoff.shun(node, cause, patience_s, now)
        if cause.reason == Reason.NOT_SCHEDULED:
            backoff.cause, backoff.until = cause, now + 2 * IGNORED_POD_PATIENCE * patience_s

    async def _amend(self, plan: Repairs) -> None:
        """A webhook may refuse a change to a pod, which must not hold up the rest."""
        changes = plan.amend
        jobs = [job for job in self._context.jobs.of[self._key].values() if job.owner_uid is None]
        if (plan.adopt or jobs) and (workload := self._workload):
            # The cache may not know yet that this is the very workload that is orphaning them.
            body = await self._context.kube.find(WORKLOADS, workload.name, namespace=workload.namespace)
            if (
                body
                and body["metadata"]["uid"] == workload.uid
                and "deletionTimestamp" not in body["metadata"]
            ):
                owned = {"ownerReferences": [owner_reference(workload)]}
                changes += [(pod, owned) for pod in plan.adopt]
                await each(patch_job(self._context, job, {"metadata": owned}) for job in jobs)
        try:
            await each(self._context.pods.amend(pod, metadata) for pod, metadata in changes)
        except KubeError as error:
            log.warning("%s/%s: %s", *self._key, error)
            self.recheck_at.append(time.monotonic() + _REFUSAL_RETRY_S)

    async def _collect_garbage(self) -> None:
        """After API server restarts the garbage collector can be minutes behind, while the pods hold SMs."""
        namespace, name = self._key
        pods = [
            pod for pod in self._cluster.pods_of[self._key].values() if pod.owner_uid and not pod.terminating
        ]
        if pods and not await self._context.kube.find(WORKLOADS, name, namespace=namespace):
            await each(map(self._context.pods.collect, pods))

    async def _drain(self, pod: Pod) -> None:
        context = self._context
        if await context.pods.evict(pod):
            context.activity.removals.labels(Reason.DRIVER_UPGRADE).inc()
            self._post(
                Cause(Reason.DRIVER_UPGRADE, f"Evicted {pod.name}: its node's driver is to be upgraded")
            )
            return
        self.recheck_at.append(time.monotonic() + _DRAIN_RETRY_S)
        if pod.uid not in self._backoff.undrained:
            self._backoff.undrained.add(pod.uid)
            message = f"A PodDisruptionBudget keeps {pod.name} on a node that awaits a driver upgrade"
            self._post(Cause(Reason.DRIVER_UPGRADE, message))

    def _post(self, cause: Cause) -> None:
        if self._workload:
            self._context.events.post(self._workload, cause, warning=cause.reason not in _ROUTINE)

    async def _remove(self, pod: Pod, cause: Cause) -> None:
        # A Job does not count an evicted pod among its tries.
        if not (is_of_a_job(pod) and await self._context.pods.evict(pod)):
            await self._context.pods.delete(pod)
        self._context.activity.removals.labels(cause.reason).inc()
        self._post(Cause(cause.reason, f"Deleted {pod.name}: {cause.message}"))

    async def _retire(self, replicas: Sequence[Tenant]) -> None:
        cause = Cause(Reason.RETIRED, "the workload was scaled down or updated")
        await each(self._remove(replica.pod, cause) for replica in replicas if replica.pod)
        await self._allocator.release([replica.allocation for replica in replicas if replica.pod is None])

    async def _replenish(
        self, workload: Workload, stable: Workload | None, preparation: Preparation
    ) -> tuple[Wait | None, Workload]:
        """Returns what it waits for, and the revision that does.

        Lost replicas of the stable revision come first, unless one of those has had to give way.
        """
        if stable is None or has_outgrown(self._cluster, workload, stable):
            return await self._grow(workload, preparation, restores=False), workload
        if self._backoff.gave_way:
            wait = await self._grow(workload, preparation, restores=True)
            lack = None if wait and wait.passing else await self._restore(workload, stable)
        else:
            lack = await self._restore(workload, stable)
            if lack and lack.cause.reason == Reason.PREEMPTING:
                return lack, stable
            wait = await self._grow(workload, preparation, restores=True)
        return (wait, workload) if wait else (lack, stable)

    async def _restore(self, workload: Workload, stable: Workload) -> Wait | None:
        assert self._revisions is not None
        count = min(step_for(self._cluster, workload, restores=True).restore, REPLICAS_PER_PASS)
        if not count:
            return None
        creator = Creator(self._context, stable, self.recheck_at, self._revisions.stable_backoff())
        if not (wait := await creator.held_back()):
            allocated, wait = await creator.start(count)
            if wait and wait.for_capacity and not allocated:
                wait = await preempt(self._context, creator, count, wait, self.recheck_at)
            wait = creator.backing_off() or wait
        # The rollout may yet make up for it, and the deadline says when it has not.
        return replace(wait, passing=True) if wait and workload.wanted_revision else wait

    async def _grow(self, workload: Workload, preparation: Preparation, *, restores: bool) -> Wait | None:
        replicas, _ = unsettled_replicas(self._cluster, workload)
        wanted = min(step_for(self._cluster, workload, restores=restores).create, REPLICAS_PER_PASS)
        uncreated = [
            r.allocation for r in replicas if r.pod is None and not r.leaving and is_current(workload, r)
        ]
        creator, wait = Creator(self._context, workload, self.recheck_at), None
        if workload.fault:
            wait = Wait(Cause(Reason.INVALID_SPEC, workload.fault))
        elif preparation.wait and is_held(workload, replicas) and not (wanted or uncreated):
            if self._missing(workload) > 0 and not restores:
                wait = replace(preparation.wait, for_capacity=False)
        elif (wanted or uncreated) and not (wait := await creator.held_back()):
            if self._missing(workload) <= 0 and self._allocator.may_preempt(request := creator.request()):
                # A surge takes nobody's place while an old replica could give up its own.
                creator.displaces = not in_the_way(self._context, workload, request)
            allocated, wait = await creator.start(wanted, uncreated)
            if backing_off := creator.backing_off():
                wait = backing_off
            elif wait:
                # Writes bring another pass, which finds the same wait with nothing else going on.
                return wait if allocated else await self._find_capacity(workload, wait, wanted, creator)
        self._allocator.nominate(self._key)
        return wait

    def _missing(self, workload: Workload) -> int:
        """How many replicas it lacks, of any version."""
        replicas, settled = unsettled_replicas(self._cluster, workload)
        return workload.replicas - settled - sum(not replica.leaving for replica in replicas)

    async def _find_capacity(self, workload: Workload, wait: Wait, wanted: int, creator: Creator) -> Wait:
        own = in_the_way(self._context, workload, creator.request())
        assert self._revisions is not None
        if idle := [r for r in own if not r.ready and not self._revisions.is_coming_back(r)]:
            # A replica that serves nothing is no reason to hold up its own replacement.
            if not any(replica.leaving for replica in own):
                self._backoff.gave_way = True
                await self._retire(idle[:1])
            return replace(wait, passing=True, for_capacity=False)
        count = min(wanted, self._missing(workload)) if own else wanted
        if wait.for_capacity and count > 0:
            wait = await preempt(self._context, creator, count, wait, self.recheck_at)
        else:
            self._allocator.nominate(self._key)
        if not own or wait.passing:
            return wait
        assert workload.spec is not None
        replicas, _ = unsettled_replicas(self._cluster, workload)
        starting = any(is_current(workload, replica) and not replica.ready for replica in replicas)
        if starting and workload.spec.strategy.limits(workload.replicas)[1] and not self._backoff.node_cause:
            # Once that one is ready, the next old one may stop.
            return replace(wait, passing=True, for_capacity=False)
        return no_room_to_surge(wait)

    def _await_availability(self, workload: Workload) -> None:
        if workload.min_ready_s:
            # One that became available during this pass is not settled yet, and gets a second look.
            replicas, _ = unsettled_replicas(self._cluster, workload)
            delays = [available_in(workload, r) for r in replicas if r.ready]
            spent = time.monotonic() - self._began
            self.recheck_at += [time.monotonic() + delay for delay in delays if delay > -spent]

    def _unbound(self) -> Wait | None:
        """A trial on another node is no progress until the scheduler has bound its pod."""
        pods = self._cluster.unsettled_pods(self._key)
        unbound = [pod for pod in pods if pod.role == REPLICA and not (pod.node or pod.terminating)]
        for pod in unbound:
            if pod.ignored_since is not None:
                due = pod.ignored_since + self._context.settings.scheduler_patience_s
                if time.monotonic() >= due:
                    return Wait(ignored(pod))
                self.recheck_at.append(due)
        if not unbound:
            self._backoff.node_cause = None
        return Wait(self._backoff.node_cause) if self._backoff.node_cause else None
