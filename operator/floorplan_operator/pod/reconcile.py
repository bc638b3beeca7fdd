"""One pass over the pods of one controller, or over one bare pod."""

import logging
import time

from floorplan_core.api.workload_status import Reason
from floorplan_core.kube.client import KubeError
from floorplan_operator.cache.pods import PLAIN, Pod
from floorplan_operator.cache.workloads import Cause
from floorplan_operator.framework.concurrency import each
from floorplan_operator.framework.store import Key
from floorplan_operator.front.backoff import FORGIVEN_AFTER_S
from floorplan_operator.front.context import Context
from floorplan_operator.front.placeholders import Demand, keep_placeholder
from floorplan_operator.front.preemption import preempt
from floorplan_operator.pod.allocating import Allocating, Waiting
from floorplan_operator.pod.memory import Memory
from floorplan_operator.pod.repair import plan_repairs

log = logging.getLogger(__name__)

_UNWATCHED_POD_POLL_S = 1.0
_DRAIN_RETRY_S = 5.0
_REFUSAL_RETRY_S = 15.0


class PodPass:
    def __init__(self, context: Context, owner: Key, memories: dict[Key, Memory]) -> None:
        self.recheck_at: list[float] = []
        self._context = context
        self._cluster = context.cluster
        self._owner = owner
        self._memories = memories
        self._memory = memories.setdefault(owner, Memory())
        self._allocating = Allocating(context, self._memory, self.recheck_at)

    async def run(self) -> None:
        self._context.waiting.discard(self._owner)
        await self._repair()
        allocated = {
            tenant.allocation.entry.pod_uid for tenant in self._cluster.unsettled_tenants(self._owner)
        }
        gated = [pod for pod in self._pods() if pod.gated and not (pod.terminating or pod.uid in allocated)]
        waiting, unreadable = await self._allocating.run(gated)
        await self._find_capacity(waiting)
        for pod, cause in (*unreadable, *((p, g.wait.cause) for g in waiting if g.wait for p in g.pods)):
            self._warn(pod, cause)
        self._forget_the_rest()

    def _pods(self) -> list[Pod]:
        return [pod for pod in self._cluster.unsettled_pods(self._owner) if pod.role == PLAIN]

    async def _repair(self) -> None:
        context, cluster = self._context, self._cluster
        podless = [t.allocation for t in cluster.unsettled_tenants(self._owner) if t.pod is None]
        absent = await each(map(context.pods.is_absent, podless))
        if not all(absent):
            self.recheck_at.append(time.monotonic() + _UNWATCHED_POD_POLL_S)
        gone = {allocation.entry.id for allocation, no in zip(podless, absent, strict=True) if no}
        plan = plan_repairs(cluster, self._owner, gone, context.settings, time.monotonic())
        for tenant_id in plan.settled:
            cluster.unsettled.discard(self._owner, tenant_id)
        self.recheck_at += plan.recheck_at
        for pod, cause in plan.warn:
            self._warn(pod, cause)
        await each(self._remove(pod, cause) for pod, cause in plan.remove)
        await context.allocator.release(plan.release)
        await each(self._allocating.let_go(allocation, pod) for allocation, pod in plan.resume)
        for pod in plan.drain:
            await self._drain(pod)
        try:
            await each(context.pods.amend(pod, {"annotations": copy}) for pod, copy in plan.amend)
        except KubeError as error:
            # A webhook may refuse the change, which must not hold up the pods that wait.
            log.warning("%s/%s: %s", *self._owner, error)
            self.recheck_at.append(time.monotonic() + _REFUSAL_RETRY_S)

    async def _remove(self, pod: Pod, cause: Cause) -> None:
        context, backoff, now = self._context, self._memory.backoff, time.monotonic()
        if cause.reason == Reason.POD_FAILED:
            backoff.back_off(cause, now)
            backoff.shun(pod.destination or "", cause, 0, now)
        elif cause.reason in (Reason.UNSCHEDULABLE, Reason.NOT_SCHEDULED):
            backoff.shun(pod.destination or "", cause, context.settings.scheduler_patience_s, now)
        # An eviction marks the pod as disrupted, which a Job's failure policy can then overlook.
        if not await context.pods.evict(pod):
            await context.pods.delete(pod)
        context.activity.removals.labels(cause.reason).inc()
        context.events.post(pod, Cause(cause.reason, f"Deleted {pod.name}: {cause.message}"), warning=True)

    async def _drain(self, pod: Pod) -> None:
        if await self._context.pods.evict(pod):
            self._context.activity.removals.labels(Reason.DRIVER_UPGRADE).inc()
            message = f"Evicted {pod.name}: its node's driver is to be upgraded"
            self._context.events.post(pod, Cause(Reason.DRIVER_UPGRADE, message), warning=True)
        else:
            self.recheck_at.append(time.monotonic() + _DRAIN_RETRY_S)
            message = f"A PodDisruptionBudget keeps {pod.name} on a node that awaits a driver upgrade"
            self._warn(pod, Cause(Reason.DRIVER_UPGRADE, message))

    async def _find_capacity(self, waiting: list[Waiting]) -> None:
        """An owner has one nomination and one placeholder, so both go to its most urgent pods."""
        context, demand = self._context, None
        group = next((group for group in waiting if group.wait and group.wait.for_capacity), None)
        if group and group.wait:
            group.wait = await preempt(context, group, len(group.pods), group.wait, self.recheck_at)
            if group.wait.for_capacity and context.settings.placeholder_image:
                first = group.first
                demand = Demand(
                    first.pod, first.asked.partition, first.asked.gpu_selector, first.spec, first.pod.uid
                )
        else:
            context.allocator.nominate(self._owner)
        await keep_placeholder(context, self._owner, demand)

    def _warn(self, pod: Pod, cause: Cause) -> None:
        if self._memory.is_news(pod, cause, time.monotonic()):
            self._context.events.post(pod, cause, warning=cause.reason != Reason.PREEMPTING)

    def _forget_the_rest(self) -> None:
        memory, now = self._memory, time.monotonic()
        memory.keep_only({pod.uid for pod in self._pods()})
        if self._cluster.unsettled[self._owner]:
            return
        # The controller's next pod must still keep off a node that refused the last.
        if memory.backoff.doubted(now):
            self.recheck_at.append(now + FORGIVEN_AFTER_S)
        else:
            del self._memories[self._owner]
