"""The operator's workers, and the one queue that feeds them."""

import asyncio
import logging
import random
import time
from collections import Counter
from datetime import datetime

from floorplan_core.errors import FloorplanError
from floorplan_core.kube.client import SERVICES, WORKLOADS, Conflict, Kube, KubeError
from floorplan_operator.allocation.allocator import Allocator
from floorplan_operator.allocation.ledger import Ledger
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.jobs import Jobs
from floorplan_operator.cache.pods import ROLE_LABEL, Pod, is_plain
from floorplan_operator.cache.workloads import Cause, read_service, read_workload
from floorplan_operator.clients.events import Events
from floorplan_operator.clients.pods import PodApi
from floorplan_operator.clients.probers import watch_probers
from floorplan_operator.framework.audit import DEAD_AFTER, UNREADY_AFTER, Audit
from floorplan_operator.framework.election import Election
from floorplan_operator.framework.metrics import Activity
from floorplan_operator.framework.reflector import fill_patiently, follow
from floorplan_operator.framework.settings import Settings
from floorplan_operator.framework.store import Key, Store
from floorplan_operator.framework.watches import Watches
from floorplan_operator.framework.workqueue import WorkQueue
from floorplan_operator.front.context import Context
from floorplan_operator.pod.memory import Memory
from floorplan_operator.pod.reconcile import PodPass
from floorplan_operator.workload.reconcile import Pass
from floorplan_operator.workload.repair import recover_from_statuses

log = logging.getLogger(__name__)

# Choices are made one at a time, but the writes of several workloads overlap, so a slow webhook stalls few.
WORKERS = 8
_FIRST_RETRY_S = 0.05
_LONGEST_RETRY_S = 5.0
# Waiting workloads are also looked at this often, since disruption budgets are not watched. Each draws its
# own delay, or those that were woken together would all stand before new pods together again.
_WAITING_RECHECK_S = 15.0, 30.0
# For each waiting workload. A pass over one takes about 1 ms, so a backlog leaves most time to other work.
_WAKE_SPACING_S = 0.005
_LEDGER_PRIORITY = 2**31


class Controller:
    def __init__(self, kube: Kube, settings: Settings, election: Election) -> None:
        self.kube = kube
        self.settings = settings
        self.election = election
        kube.before_write = election.check
        self.queue: WorkQueue[Key] = WorkQueue()
        self.cluster = cluster = Cluster(self._touch, self._wake_waiting)
        self.workloads = Store(WORKLOADS, read_workload, lambda key, *_: self._touch(key))
        services = Store(SERVICES, read_service, lambda key, *_: self._touch(key), labels=ROLE_LABEL)
        jobs = Jobs(self._touch)
        stores = [*cluster.stores, services, jobs, self.workloads]
        self.activity = Activity()
        self._watches = Watches(kube, stores)
        self.audit = Audit(kube, stores, self._watches, settings.audit_period_s)
        self._ledger = Ledger(kube, cluster)
        self._context = Context(
            kube=kube,
            cluster=cluster,
            workloads=self.workloads,
            services=services,
            jobs=jobs,
            settings=settings,
            allocator=Allocator(cluster, self._ledger),
            pods=PodApi(kube, cluster),
            events=Events(kube),
            activity=self.activity,
        )
        self._memories: dict[Key, Memory] = {}
        self._failures: Counter[Key] = Counter()
        self._retry_at: dict[Key, float] = {}
        self._unvisited: set[Key] = set()
        self._wake_is_due = False
        self._woken_at = 0.0

    def last_told(self, pod: Pod) -> Cause | None:
        return self._memories[pod.owner].last_told(pod) if pod.owner in self._memories else None

    def why_not_alive(self) -> str | None:
        return self.audit.complaint(DEAD_AFTER) if self.election.leading else None

    def why_not_ready(self) -> str | None:
        if not self.election.leading:
            return "the operator has not read its Lease" if self.election.holder is None else None
        if not self.cluster.primed or self._unvisited:
            return "the operator is still reading the cluster"
        return self.audit.complaint(UNREADY_AFTER) or (
            None if self._watches.running else "the watches are down"
        )

    async def run(self) -> None:
        """A standby caches nothing, so a new leader decides on lists that hold the last one's writes."""
        await self.election.acquire()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.election.hold())
                await self._start(tasks)
        except ExceptionGroup as failures:
            # Under `except*`, the image's Python 3.11.2 would wrap it in a new group.
            if all(isinstance(failure, FloorplanError) for failure in failures.exceptions):
                raise failures.exceptions[0] from None
            raise
        finally:
            self._watches.stop()

    async def _start(self, tasks: asyncio.TaskGroup) -> None:
        cluster, workloads = self.cluster, self.workloads.records
        await self.audit.prime()
        version = await fill_patiently(self.kube, cluster.other_pods)
        recover_from_statuses(cluster, workloads.values())
        cluster.primed = True
        self._watches.start()
        self._unvisited = {*cluster.gpus.records, *workloads, *cluster.unsettled.groups}
        self._add_oldest_first(self._unvisited)
        log.info("Watching %d GPUs and %d workloads", len(cluster.gpus.records), len(workloads))
        tasks.create_task(follow(self.kube, cluster.other_pods, version))
        tasks.create_task(self.audit.run())
        tasks.create_task(self._context.events.run())
        if namespace := self.settings.prober_namespace:
            tasks.create_task(watch_probers(self.kube, cluster, namespace, self.settings.prober_patience_s))
        for _ in range(WORKERS):
            tasks.create_task(self._work())

    async def _work(self) -> None:
        while True:
            key = await self.queue.take()
            # A failed pass forgets what it assumed, which queues it again at once.
            if (early := self._retry_at.get(key, 0) - time.monotonic()) > 0:
                self.queue.done(key)
                self.queue.add_after(key, early, self._priority(key))
                continue
            delays = []
            try:
                with self.activity.passes.time():
                    delays = await self._handle(key)
                del self._failures[key]
                self._retry_at.pop(key, None)
            except Exception as error:
                self._complain(key, error)
                delays = [min(_FIRST_RETRY_S * 2 ** min(self._failures[key], 10), _LONGEST_RETRY_S)]
                self._failures[key] += 1
                self._retry_at[key] = time.monotonic() + delays[0]
            finally:
                self._unvisited.discard(key)
                self.queue.done(key)
            if delays:
                self.queue.add_after(key, min(delays), self._priority(key))
            # A pass that writes nothing never yields, and a long run of them would starve the watches.
            await asyncio.sleep(0)

    async def _handle(self, key: Key) -> list[float]:
        """Returns the delays after which the key needs another look, though no event may come."""
        if not key[0]:
            await self._ledger.commit(key[1])
            return []
        visit = PodPass(self._context, key, self._memories) if is_plain(key[1]) else Pass(self._context, key)
        await visit.run()
        delays = [moment - time.monotonic() for moment in visit.recheck_at]
        return [*delays, random.uniform(*_WAITING_RECHECK_S)] if key in self._context.waiting else delays

    def _complain(self, key: Key, error: Exception) -> None:
        name = "/".join(filter(None, key))
        if isinstance(error, Conflict):
            log.debug("%s: %s", name, error)
            return
        self.activity.errors.inc()
        log.warning("%s: %s", name, error, exc_info=None if isinstance(error, KubeError) else error)

    def _priority(self, key: Key) -> int:
        if not key[0]:
            return _LEDGER_PRIORITY
        if is_plain(key[1]):
            return next((pod.priority for pod in reversed(self.cluster.pods_of[key].values())), 0)
        workload = self.workloads.records.get(key)
        return self.cluster.priority(workload.constraints.priority_class_name).value if workload else 0

    def _touch(self, key: Key) -> None:
        if self.cluster.primed:
            self.queue.add(key, self._priority(key))

    def _wake_waiting(self) -> None:
        if self._context.waiting and not self._wake_is_due:
            self._wake_is_due = True
            due = self._woken_at + _WAKE_SPACING_S * len(self._context.waiting)
            asyncio.get_running_loop().call_later(due - time.monotonic(), self._wake)

    def _wake(self) -> None:
        self._wake_is_due, self._woken_at = False, time.monotonic()
        self._add_oldest_first(self._context.waiting)

    def _add_oldest_first(self, keys: set[Key]) -> None:
        for key in sorted(keys, key=lambda key: (self._created(key), key)):
            self._touch(key)

    def _created(self, key: Key) -> float:
        if workload := self.workloads.records.get(key):
            return datetime.fromisoformat(workload.created).timestamp()
        return min((pod.created for pod in self.cluster.unsettled_pods(key) if pod.gated), default=0.0)
