"""The one way to get SMs. It works like the scheduler's cache:

    assume(request, pod)   choose, and count the choice in memory
    commit(allocation)     write it to the ledger
    bind(allocation, pod)  add the pod's UID, once there is one
    forget(allocation)     count it no more, unless the ledger has it
    release(allocations)   take them out of the ledger
    resize(allocation)     give its entry more SMs, or fewer

Whoever asks turns its own objects into requests, and allocations into pods. It never touches a ledger.
"""

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import cast

from floorplan_core import placement
from floorplan_core.api.fingerprint import selectable_labels
from floorplan_core.api.partition import Partition
from floorplan_core.api.topology import GPUTopology, LedgerEntry, Share
from floorplan_core.api.workload_status import Reason
from floorplan_core.kube.client import Conflict
from floorplan_core.names import WORKLOAD_LABEL
from floorplan_core.placement.whole import pools
from floorplan_operator.allocation.eligibility import Eligibility, Nomination
from floorplan_operator.allocation.filters import Gone
from floorplan_operator.allocation.ledger import AllocationLost, Ledger
from floorplan_operator.allocation.preemption import Preemptions, plan_preemptions
from floorplan_operator.allocation.quota import over_quota
from floorplan_operator.allocation.request import Request, Shortfall
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.gpus import Allocation, Change
from floorplan_operator.cache.occupancy import pod_id
from floorplan_operator.cache.pods import Pod
from floorplan_operator.framework.concurrency import each
from floorplan_operator.framework.store import Key

# Disruption budgets are not watched, so a refused eviction is believed for this long.
_BUDGET_MEMORY_S = 25.0


class Allocator:
    def __init__(self, cluster: Cluster, ledger: Ledger | None = None, *, knows_nodes: bool = True) -> None:
        """With no `ledger` it only answers questions. Without `knows_nodes`, every GPU is eligible."""
        self._cluster = cluster
        self._ledger = ledger
        self._knows_nodes = knows_nodes
        self._nominations: dict[str, Nomination] = {}
        self._protected: dict[str, float] = {}

    def assume(self, request: Request, pod: str, pod_uid: str | None = None) -> Allocation | Shortfall:
        """There is no `await` here, so each choice counts every one before it."""
        choice = self._choose(request)
        if isinstance(choice, Shortfall):
            return choice
        chosen = [choice, *choice.others]
        if objection := over_quota(self._cluster, request.owner[0], [part.share for part in chosen]):
            return Shortfall(Reason.QUOTA_EXCEEDED, objection, for_capacity=False)
        entry_id, parts = secrets.token_hex(8), []
        whole = [part.gpu.spec.index for part in chosen] if request.partition.gpus else None
        for part in chosen:
            gpu = self._cluster.gpus.records["", part.gpu.name]
            entry = LedgerEntry(
                **vars(placement.with_priority(part.share, request.priority.value)),
                id=entry_id,
                namespace=request.owner[0],
                workload=request.owner[1],
                pod=pod,
                pod_uid=pod_uid,
                fingerprint=gpu.fingerprint or "",
                # A tenant outside MPS outlasts a restart of the daemon.
                epoch=None if whole else part.gpu.spec.epoch,
                revision=request.revision,
                purpose=request.purpose,
                gpus=whole,
            )
            parts.append(Allocation(gpu.name, gpu.node, entry))
            self._cluster.assume(parts[-1], request.footprint)
        if choice.moves:
            self._cluster.assume_changes(parts[0], [_change_of(move) for move in choice.moves])
        return parts[0]

    def forget(self, allocation: Allocation) -> None:
        self._cluster.forget_changes(allocation)
        self._cluster.forget(allocation)

    async def commit(self, allocation: Allocation) -> list[Allocation]:
        """Returns the tenants that the same write has moved for it.

        Raises `AllocationLost` if the GPU has changed since the choice. It may be called again.
        """
        assert self._ledger
        parts = self._cluster.parts(allocation)
        moves = self._cluster.changes[allocation.gpu].get(allocation.entry.id, ())
        try:
            if len(parts) < len(allocation.gpus):
                raise AllocationLost(f"the allocation of {allocation.entry.pod} was written only in part")
            for part in parts:
                await self._ledger.commit(part.gpu, add=[part], change=moves)
        except AllocationLost:
            await self.release([allocation])
            raise
        self._cluster.forget_changes(allocation)
        return [Allocation(allocation.gpu, allocation.node, move.after) for move in moves]

    async def resize(
        self, allocation: Allocation, partition: Partition, priority: int, revision: str | None
    ) -> LedgerEntry | Shortfall:
        """Raises `Conflict` if the ledger changes under it, when it is worth another try."""
        assert self._ledger
        change = self._choose_size(allocation, partition, priority, revision)
        if isinstance(change, Shortfall):
            return change
        self._cluster.assume_changes(allocation, [change])
        try:
            await self._ledger.commit(allocation.gpu, change=[change])
        except AllocationLost as error:
            raise Conflict(f"resize {allocation.entry.pod}", 409, "Conflict", str(error)) from None
        finally:
            self._cluster.forget_changes(allocation)
        return change.after

    async def bind(self, allocation: Allocation, pod: Pod) -> None:
        assert self._ledger
        # The first part comes last, since its UID is what tells that all have one.
        for part in reversed(self._cluster.parts(allocation)):
            await self._ledger.commit(part.gpu, bind={part.entry.id: pod})

    async def release(self, allocations: Sequence[Allocation]) -> None:
        assert self._ledger
        ids, gpus = {a.entry.id for a in allocations}, {gpu for a in allocations for gpu in a.gpus}
        await each(self._ledger.commit(gpu, drop=ids) for gpu in gpus)
        for allocation in allocations:
            self.forget(allocation)

    def may_preempt(self, request: Request) -> bool:
        """Once it has begun, its victims' pods may be gone while their entries still hold the SMs."""
        priority = request.priority
        outranks = priority.value > min(self._cluster.pod_priorities, default=priority.value)
        return priority.preempts and (outranks or self.is_nominated(request.owner))

    def preempt(self, request: Request, count: int) -> Preemptions:
        """Whom to evict for up to `count` such requests, on nodes where their pods would then fit."""
        now = time.monotonic()
        self._protected = {uid: until for uid, until in self._protected.items() if until > now}
        if not self.may_preempt(request):
            return Preemptions()
        outranked = _outranked_by(request)

        def eligibility() -> Eligibility:
            return self._eligibility(request, lambda pod, other: other.terminating or outranked(pod, other))

        return plan_preemptions(self._cluster, request, count, eligibility, self._protected)

    def protect(self, pod: Pod) -> None:
        """A disruption budget has refused its eviction."""
        self._protected[pod.uid] = time.monotonic() + _BUDGET_MEMORY_S

    def nominate(self, owner: Key, gpus: Collection[str] = (), priority: int = 0) -> None:
        """Keep these GPUs for the owner, and no others."""
        lifted = [gpu for gpu, kept in self._nominations.items() if kept.owner == owner and gpu not in gpus]
        for gpu in lifted:
            del self._nominations[gpu]
        self._nominations.update(dict.fromkeys(gpus, Nomination(owner, priority)))
        if lifted:
            self._cluster.capacity_changed()

    def is_nominated(self, owner: Key) -> bool:
        return any(kept.owner == owner for kept in self._nominations.values())

    def would_fit_without(self, request: Request, allocations: Collection[Allocation]) -> set[str]:
        """The nodes of these allocations on which the request would fit once they had been released."""
        ids = {allocation.entry.id for allocation in allocations}
        pods = {pod_id(allocation.entry.namespace, allocation.entry.pod) for allocation in allocations}
        eligible = self._eligibility(request, lambda pod, _: pod in pods)
        gpus = {gpu for node in {a.node for a in allocations} for gpu in self._cluster.gpus_on[node]}
        verdicts = self._verdicts(request, gpus, eligible, ids)
        return {self._cluster.gpus.records["", gpu].node for gpu in gpus if verdicts.get(gpu, "") is None}

    def explain(self, request: Request) -> dict[str, str | None]:
        """For each GPU, why it cannot take the request, or None if it can."""
        eligible = self._eligibility(request, _outranked_by(request) if request.priority.preempts else None)
        return self._verdicts(request, [name for _, name in self._cluster.gpus.records], eligible, ())

    def _verdicts(
        self, request: Request, names: Iterable[str], eligible: Eligibility, without: Collection[str]
    ) -> dict[str, str | None]:
        gpus = list(filter(None, map(self._cluster.topology, names)))
        verdicts = {gpu.name: self._verdict(request, gpu, eligible, without) for gpu in gpus}
        for pool in pools(gpu for gpu in gpus if verdicts[gpu.name] is None):
            if len(pool) < (count := request.partition.gpus or 1):
                short = f"is empty, but its node has {len(pool)} of the {count} such GPUs that are needed"
                verdicts |= {gpu.name: short for gpu in pool}
        return verdicts

    def _verdict(
        self, request: Request, gpu: GPUTopology, eligible: Eligibility, without: Collection[str]
    ) -> str | None:
        if not request.gpu_selector.matches(selectable_labels(gpu)):
            return "gpuSelector does not match it"
        held = [entry for entry in gpu.ledger if entry.id not in without]
        share = placement.carve(gpu.spec, held, request.partition)
        if not isinstance(share, Share):
            if not (room := placement.make_room(gpu.spec, held, request.partition)):
                return share.message
            share = room.share
        obstacle = eligible.obstacle(gpu) if self._knows_nodes else None
        shares = [share] * (request.partition.gpus or 1)
        obstacle = obstacle or over_quota(self._cluster, request.owner[0], shares, without=without)
        return obstacle and f"has room, but {obstacle}"

    def _choose_size(
        self, allocation: Allocation, partition: Partition, priority: int, revision: str | None
    ) -> Change | Shortfall:
        cluster, name = self._cluster, allocation.gpu
        gpu, held = cluster.topology(name), cluster.allocations_on[name].get(allocation.entry.id)
        if gpu is None or held is None:
            return Shortfall(Reason.GPU_GONE, f"{name} has no valid GPUTopology")
        before = cluster.expected(held)
        after = placement.resize(gpu.spec, gpu.ledger, before, partition)
        if isinstance(after, placement.Shortfall):
            return Shortfall(after.reason, after.message)
        if len(after.sms) > len(before.sms):
            kept = self._nominations.get(name)
            if obstacle := (kept and kept.obstacle(held.owner, priority)) or cluster.obstacle(name):
                return Shortfall(Reason.NO_USABLE_GPU, f"{name} {obstacle}")
            if objection := over_quota(cluster, before.namespace, [after], without={before.id}):
                return Shortfall(Reason.QUOTA_EXCEEDED, objection, for_capacity=False)
        return Change(before, after.model_copy(update={"revision": revision}))

    def _choose(self, request: Request) -> placement.Placement | Shortfall:
        eligible = self._eligibility(request)
        choice = self._choose_among(request, eligible)
        if isinstance(choice, placement.Shortfall) and eligible.crowded and request.priority.preempts:
            # For CPU, memory, ports and anti-affinity, the scheduler itself preempts pods of lower priority.
            eligible = self._eligibility(request, _outranked_by(request))
            choice = self._choose_among(request, eligible)
        return eligible.explain(choice) if isinstance(choice, placement.Shortfall) else choice

    def _choose_among(
        self, request: Request, eligible: Eligibility
    ) -> placement.Placement | placement.Shortfall:
        fleet, asked = self._cluster.fleet, (request.partition, request.owner, request.gpu_selector)
        tiers = list(self._tiers(request, eligible))
        for usable in tiers:
            choice = fleet.choose(*asked, usable, request.placement)
            if isinstance(choice, placement.Placement):
                return choice
        with_moves = (fleet.rearrange(*asked, usable, request.placement) for usable in tiers)
        return next(filter(None, with_moves), choice)

    def _tiers(
        self, request: Request, eligible: Eligibility
    ) -> Iterator[Callable[[GPUTopology], bool] | None]:
        """Ever wider sets of GPUs: on preferred nodes first, and last on those that have failed the pod."""
        if not self._knows_nodes:
            yield None
            return
        scores, last = eligible.filters.scores(), request.last_nodes

        def at_least(least: int) -> Callable[[GPUTopology], bool]:
            return lambda gpu: (
                scores.get(gpu.spec.node, 0) >= least and gpu.spec.node not in last and eligible(gpu)
            )

        levels = sorted(set(scores.values()) or {0}, reverse=True)
        yield from map(at_least, levels if last else levels[:-1])
        yield eligible

    def _eligibility(self, request: Request, gone: Gone | None = None) -> Eligibility:
        return Eligibility(self._cluster, request, self._nominations, gone)


def _change_of(move: placement.Move) -> Change:
    # This fleet's shares all come from ledgers.
    return Change(cast(LedgerEntry, move.before), cast(LedgerEntry, move.after))


def _outranked_by(request: Request) -> Gone:
    """An owner's own pods are never displaced for it."""
    return lambda _, other: (
        other.footprint.priority < request.priority.value
        and (
            other.footprint.namespace,
            other.footprint.labels.get(WORKLOAD_LABEL),
        )
        != request.owner
    )
