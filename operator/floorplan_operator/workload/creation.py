"""Making replicas: first the allocation, then the pod, and back-off when that fails."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from floorplan_core.api.workload_status import Reason
from floorplan_core.kube.client import CLAIMS, KubeError, Object
from floorplan_core.names import FOR_A_PARTITION, GPUS_RESOURCE
from floorplan_operator.allocation.ledger import AllocationLost
from floorplan_operator.allocation.request import Request, Shortfall
from floorplan_operator.cache.gpus import Allocation, annotations_for, describe
from floorplan_operator.cache.pods import REPLICA, Pod
from floorplan_operator.cache.workloads import Cause, Workload
from floorplan_operator.clients.devices import objection_to_claims
from floorplan_operator.clients.volumes import read_volumes
from floorplan_operator.framework.concurrency import each
from floorplan_operator.front.backoff import Backoff, Wait
from floorplan_operator.front.context import Context
from floorplan_operator.front.moves import announce_moves
from floorplan_operator.front.needs import PodNeeds
from floorplan_operator.manifests.jobs import job_pod
from floorplan_operator.manifests.objects import new_pod_name, pod_for
from floorplan_operator.manifests.templates import model_claim
from floorplan_operator.manifests.tenant import visible_devices
from floorplan_operator.workload.requests import (
    access_modes,
    is_for_one_node,
    mounting_node,
    request_for,
)

log = logging.getLogger(__name__)

# Neither claims nor whatever changes pods at admission is watched.
_CLAIM_POLL_S = 5.0
_ADMISSION_POLL_S = 25.0


class Creator:
    """It judges the template until it has seen a pod as admitted. A dry run is made if a node objects."""

    def __init__(
        self, context: Context, workload: Workload, recheck_at: list[float], backoff: Backoff | None = None
    ) -> None:
        subject = workload.uid, workload.revision
        self.backoff = backoff or context.backoff_of(workload.key, workload.role, subject)
        self.displaces = True
        """Whether its pods may take the place of others."""
        self._context = context
        self._cluster = context.cluster
        self._allocator = context.allocator
        self._workload = workload
        self._recheck_at = recheck_at
        self._one_node = False

    async def held_back(self) -> Wait | None:
        """Why no pod may be made just now. After a refusal, ledgers are left alone until a dry run passes."""
        backoff, kube, workload = self.backoff, self._context.kube, self._workload
        refused = backoff.cause and backoff.cause.reason == Reason.POD_REFUSED
        if time.monotonic() >= backoff.until and (
            refused or (backoff.node_cause and self._admission_is_old())
        ):
            await self.would_be_admitted()
        if wait := self.backing_off():
            return wait
        backoff.cause = None
        assert workload.spec is not None
        pod = (workload.spec.template or {}).get("spec") or {}
        if (
            cause := await objection_to_claims(kube, workload.namespace, pod)
            or await self._check_model_claim()
        ):
            self._recheck_at.append(time.monotonic() + _CLAIM_POLL_S)
            return Wait(cause)
        if not backoff.volumes.known or time.monotonic() > backoff.volumes_at + _CLAIM_POLL_S:
            backoff.volumes = await read_volumes(kube, workload.namespace, self._needs().claims)
            backoff.volumes_at = time.monotonic()
        return None

    def backing_off(self) -> Wait | None:
        if self.backoff.cause and time.monotonic() < self.backoff.until:
            self._recheck_at.append(self.backoff.until)
            return Wait(self.backoff.cause)
        return None

    def request(self) -> Request:
        now = time.monotonic()
        doubted = self.backoff.doubted(now)
        request = request_for(self._cluster, self._workload, self._needs(), self.backoff.volumes)
        return replace(
            request,
            priority=request.priority if self.displaces else replace(request.priority, preempts=False),
            only_node=self.only_node(),
            last_nodes=frozenset(doubted),
            refused_nodes=frozenset(node for node, until in doubted.items() if now < until),
        )

    async def start(self, count: int, uncreated: Sequence[Allocation] = ()) -> tuple[int, Wait | None]:
        """Make up to `count` pods. Returns how many got an allocation, and what the next waits for."""
        allocations, shortfall = self._assume(count)
        if shortfall and shortfall.for_nodes and not allocations and self._admission_is_old():
            # Admission may add the toleration that the template lacks.
            if not await self.would_be_admitted():
                return 0, None
            allocations, shortfall = self._assume(count)
        try:
            await each([*map(self._commit_and_create, allocations), *map(self._create_on, uncreated)])
        finally:
            for allocation in allocations:
                self._allocator.forget(allocation)
        return len(allocations), self._wait_for(shortfall) if shortfall else None

    def assume_for(self, pod: Pod, admitted: Object) -> Allocation | Wait:
        """For a pod that a Job has made already."""
        self._learn(admitted)
        request = self.request()
        resources = (GPUS_RESOURCE,) if request.partition.gpus else FOR_A_PARTITION
        with self._context.activity.decisions.time():
            found = self._allocator.assume(replace(request, resources=resources), pod.name, pod.uid)
        if not isinstance(found, Shortfall):
            return found
        self._context.waiting.add(self._workload.key)
        return self._wait_for(found)

    async def would_be_admitted(self) -> bool:
        admitted = await self._create(self._unplaced_pod(), dry_run=True)
        if not isinstance(admitted, KubeError):
            self._learn(admitted)
        return not isinstance(admitted, KubeError)

    def _unplaced_pod(self) -> Object:
        if self._workload.role != REPLICA:
            return job_pod(self._workload, self._context.settings)
        return pod_for(self._workload, new_pod_name(self._workload.pod_stem), None, 0, self._context.settings)

    def _needs(self) -> PodNeeds:
        self.backoff.needs = self.backoff.needs or PodNeeds.of(self._unplaced_pod())
        return self.backoff.needs

    def _learn(self, admitted: Object) -> None:
        self.backoff.needs, self.backoff.admitted_at = PodNeeds.of(admitted), time.monotonic()

    def _admission_is_old(self) -> bool:
        return time.monotonic() > self.backoff.admitted_at + _ADMISSION_POLL_S

    async def _check_model_claim(self) -> Cause | None:
        if not (claim := model_claim(self._workload)):
            return None
        body = await self._context.kube.find(CLAIMS, claim[0], namespace=self._workload.namespace)
        if body is None:
            return Cause(Reason.CLAIM_MISSING, f"there is no PersistentVolumeClaim {claim[0]}")
        self._one_node = is_for_one_node(body)
        if "ReadWriteOncePod" in access_modes(body):
            message = f"claim {claim[0]} is ReadWriteOncePod, but replicas and their successors must share it"
            return Cause(Reason.CLAIM_NOT_SHARED, message)
        return None

    def only_node(self) -> str | None:
        return mounting_node(self._cluster, self._workload) if self._one_node else None

    def _assume(self, count: int) -> tuple[list[Allocation], Shortfall | None]:
        allocations: list[Allocation] = []
        while len(allocations) < count:
            with self._context.activity.decisions.time():
                found = self._allocator.assume(self.request(), new_pod_name(self._workload.pod_stem))
            if isinstance(found, Shortfall):
                self._context.waiting.add(self._workload.key)
                return allocations, found
            allocations.append(found)
        return allocations, None

    def _wait_for(self, shortfall: Shortfall) -> Wait:
        now, cause = time.monotonic(), Cause(shortfall.reason, shortfall.message)
        shunned = [until for until in self.backoff.doubted(now).values() if until > now]
        self._recheck_at.extend(shunned)
        if shunned and shortfall.for_capacity:
            cause = self.backoff.node_cause or cause
        return Wait(cause, for_capacity=shortfall.for_capacity)

    async def _commit_and_create(self, allocation: Allocation) -> None:
        try:
            announce_moves(self._context, await self._allocator.commit(allocation))
        except AllocationLost as error:
            log.info("%s", error)
            return
        await self._create_on(allocation)

    async def _create_on(self, allocation: Allocation) -> None:
        """Make the pod of a committed allocation. If the outcome is unknown, a later pass settles it."""
        context, workload, entry = self._context, self._workload, allocation.entry
        gpus, node = self._cluster.specs(allocation), self._cluster.nodes.get(allocation.node)
        parts = self._cluster.parts(allocation)
        if gpus is None or len(parts) < len(gpus):
            await self._allocator.release([allocation])
            return
        devices, copy = visible_devices(gpus, node, context.settings), annotations_for(parts)
        admitted = await self._create(
            pod_for(workload, entry.pod, allocation.node, gpus[0].index, context.settings, devices, copy)
        )
        if isinstance(admitted, KubeError):
            if admitted.refused:
                await self._allocator.release([allocation])
            return
        if self._admission_is_old():
            # The node's name is in its affinity, so that part is the template's.
            written = ((workload.spec and workload.spec.template) or {}).get("spec") or {}
            unpinned = {key: written.get(key) for key in ("affinity", "topologySpreadConstraints")}
            self._learn({**admitted, "spec": {**admitted["spec"], **unpinned}})
        context.activity.placements.inc()
        context.events.post(workload, Cause(Reason.ASSIGNED, f"Created {entry.pod} with {describe(parts)}"))
        if pod := self._cluster.tenant(allocation).pod:
            await self._allocator.bind(allocation, pod)
            if node and not pod.node and self._needs().constraints.unselected(node):
                # Admission has added a node selector, and the scheduler's refusal need not be waited for.
                await context.pods.delete(pod)

    async def _create(self, manifest: Object, *, dry_run: bool = False) -> Object | KubeError:
        """The pod as admitted. Or the failure, having backed off for it, if it is the pod's fault."""
        try:
            return await self._context.pods.create(manifest, dry_run=dry_run)
        except KubeError as error:
            if error.status in (0, 401, 429):
                raise
            # Without the random name, each retry's message equals the last, and the status is not rewritten.
            message = error.detail.replace(manifest["metadata"]["name"], f"{self._workload.pod_stem}-*")
            self.backoff.back_off(Cause(Reason.POD_REFUSED, message), time.monotonic())
            return error
