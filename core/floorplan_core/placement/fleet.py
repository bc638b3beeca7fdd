"""The choice between GPUs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace

from floorplan_core.api.fingerprint import selectable_labels
from floorplan_core.api.partition import Partition, Policy
from floorplan_core.api.quantity import GIB
from floorplan_core.api.selector import LabelSelector
from floorplan_core.api.topology import GPUTopology, LedgerEntry, Share, TopologySpec
from floorplan_core.placement.buckets import Bucket, Gpu, Kind, Owner, Rank
from floorplan_core.placement.capacity import Capacity, Need, describe_health, offered_memory
from floorplan_core.placement.labels import LabelIndex
from floorplan_core.placement.layout import layout_of
from floorplan_core.placement.moves import Move, fewest_moves, movable
from floorplan_core.placement.shortfall import Shortfall
from floorplan_core.placement.victims import Candidate, Harm, fewest_victims
from floorplan_core.placement.whole import Looseness, groups_of, pools

# One GPU in this many is kept empty for requests that need a whole one, while other requests fit elsewhere.
_RESERVE_RATIO = 8
# Once moves on some GPU would do, this many more are searched for fewer. One search can take 10 ms.
_FURTHER_SEARCHES = 8


@dataclass(frozen=True)
class Placement:
    gpu: GPUTopology
    """As it was given to `Fleet.put`."""
    share: Share
    others: Sequence["Placement"] = ()
    """The rest of a request for several whole GPUs, by index."""
    moves: Sequence[Move] = ()
    """The tenants of that GPU that must move for it."""


@dataclass(frozen=True)
class Preemption:
    gpu: GPUTopology
    victims: list[LedgerEntry]
    """Empty when the tenants that are leaving anyway will make room."""
    share: Share
    """What the replica would get once they have gone."""
    others: Sequence["Preemption"] = ()
    """The rest of a request for several whole GPUs."""


class Fleet:
    """GPUs and the shares held on them. A choice depends on that state alone, not on how it was reached."""

    def __init__(self) -> None:
        self._gpus: dict[str, Gpu] = {}
        self._labels = LabelIndex()
        self._buckets: dict[Kind, Bucket] = {}
        self._empty: set[str] = set()
        self._by_memory: dict[int, set[str]] = {}
        """Like `_empty`, of healthy GPUs."""
        self._with_borrowers: set[str] = set()
        """Likewise."""

    def put(self, topology: GPUTopology) -> None:
        """Add a GPU or replace it, with the shares in its ledger. Shares added by `hold` are dropped."""
        self._labels.put(topology.name, selectable_labels(topology))
        self._store(topology, [((entry.namespace, entry.workload), entry) for entry in topology.ledger])

    def remove(self, name: str) -> None:
        """Forget a GPU, if it is known."""
        self._labels.remove(name)
        self._unstore(name)

    def hold(self, name: str, share: Share, owner: Owner) -> None:
        """Count a share as taken, for callers that keep no ledger."""
        gpu = self._gpus[name]
        self._store(gpu.topology, [*gpu.held, (owner, share)])

    def choose(
        self,
        partition: Partition,
        owner: Owner,
        selector: LabelSelector | None = None,
        usable: Callable[[GPUTopology], bool] | None = None,
        policy: Policy = "Spread",
    ) -> Placement | Shortfall:
        """Where one more replica of `owner` should go. Nothing is held until `put` or `hold` says so.

        `usable` rules out GPUs for the caller's own reasons, such as a cordoned node. It is asked only about
        GPUs that could win, so it may be slow.
        """
        need = Need.of(partition)
        matching = self._labels.select(selector)

        def allowed(name: str) -> bool:
            return name in matching and (usable is None or usable(self._gpus[name].topology))

        if partition.gpus:
            return self._choose_whole(partition.gpus, need, selector, allowed)
        spread = owner if policy == "Spread" else None
        if gpu := self._best(need, spread, allowed):
            if (
                not gpu.held
                and need.profile != "Bandwidth"
                and gpu.topology.name in (kept := self._reserve(matching))
            ):
                other = self._best(need, spread, allowed, kept)
                # No reserve is worth having all of a workload's replicas fail with one GPU.
                if other and not (spread and 0 < other.replicas.get(owner, 0) == self._replicas(owner)):
                    gpu = other
            return Placement(gpu.topology, gpu.capacity.carve(need))
        if nearest := self._nearest(need, allowed):
            small = need._replace(large_clusters=False)
            hint = need.large_clusters and self._best(small, None, allowed) is not None
            return nearest.capacity.shortfall(need, f"the best GPU, {nearest.topology.name},", hint)
        return self._no_candidate(selector)

    def rearrange(
        self,
        partition: Partition,
        owner: Owner,
        selector: LabelSelector | None = None,
        usable: Callable[[GPUTopology], bool] | None = None,
        policy: Policy = "Spread",
    ) -> Placement | None:
        """For a replica that `choose` has refused, a GPU on which few tenants must move for it."""
        need, matching = Need.of(partition), self._labels.select(selector)

        def order(gpu: Gpu) -> tuple[int, int, int, str]:
            rivals = gpu.kind.bandwidth_tenants if need.profile == "Bandwidth" else 0
            replicas = gpu.replicas.get(owner, 0) if policy == "Spread" else 0
            return rivals, replicas, gpu.capacity.free_sms.whole, gpu.topology.name

        gpus = (self._gpus[name] for name in self._with_borrowers if name in matching)
        best: Placement | None = None
        further = _FURTHER_SEARCHES
        for gpu in sorted((gpu for gpu in gpus if gpu.capacity.could_fit(need)), key=order):
            if usable and not usable(gpu.topology):
                continue
            tenants = movable(gpu.topology.spec, [share for _, share in gpu.held])
            room = fewest_moves(gpu.capacity, need, tenants, len(best.moves) - 1 if best else len(tenants))
            further -= best is not None
            if room:
                best = Placement(gpu.topology, room.share, moves=room.moves)
            if best and (len(best.moves) <= 1 or not further):
                break
        return best

    def preempt(
        self,
        partition: Partition,
        priority_of: Callable[[LedgerEntry], int | None],
        selector: LabelSelector | None = None,
        usable: Callable[[GPUTopology], bool] | None = None,
        leaving: Callable[[LedgerEntry], bool] = lambda entry: False,
    ) -> Preemption | None:
        """The fewest tenants of one GPU to evict for a replica that waits, or None if no eviction helps.

        `priority_of` gives None for an entry that may not be evicted, such as one of no lower priority.
        Entries that are `leaving` count as gone. Ties go to the lowest priorities, then the fewest SMs.
        """
        need = Need.of(partition)
        best: tuple[Harm, Gpu, Capacity, list[LedgerEntry]] | None = None
        clearable: dict[str, Sequence[Candidate]] = {}
        for name in sorted(self._labels.select(selector)):
            gpu = self._gpus[name]
            if gpu.topology.spec.health.state != "Healthy":
                continue
            gone, candidates = [], []
            for entry in gpu.topology.ledger:
                if leaving(entry):
                    gone.append(entry)
                elif (priority := priority_of(entry)) is not None:
                    candidates.append(Candidate(priority, entry))
            capacity = gpu.capacity.without(gone) if gone else gpu.capacity
            victims = fewest_victims(capacity, need, candidates, best[0].victims if best else len(candidates))
            if victims is None or (best and Harm.of(victims) >= best[0]):
                continue
            if usable is None or usable(gpu.topology):
                if partition.gpus:
                    clearable[name] = victims
                else:
                    best = Harm.of(victims), gpu, capacity, [victim.entry for victim in victims]
        if partition.gpus:
            return self._clear_whole(partition.gpus, need, clearable)
        if best is None:
            return None
        _, gpu, capacity, entries = best
        return Preemption(gpu.topology, entries, capacity.without(entries).carve(need))

    def _choose_whole(
        self, count: int, need: Need, selector: LabelSelector | None, allowed: Callable[[str], bool]
    ) -> Placement | Shortfall:
        free = list(pools(self._gpus[name].topology for name in self._empty if allowed(name)))
        tightest = [next(groups_of(pool, count)) for pool in free if len(pool) >= count]
        if tightest:
            _, group = min(tightest, key=lambda found: (found[0][:3], _size(found[1][0].spec), found[0]))
            first, *others = (Placement(gpu, self._gpus[gpu.name].capacity.carve(need)) for gpu in group)
            return replace(first, others=others)
        wanted = f"needs {count} empty GPUs of one kind on one node" if count > 1 else "needs an empty GPU"
        if most := max(free, key=len, default=None):
            return Shortfall(
                "InsufficientGPUs", f"{wanted}; the best node, {most[0].spec.node}, has {len(most)}"
            )
        if self._nearest(need, allowed):
            return Shortfall("InsufficientGPUs", f"{wanted}; every GPU that it may use has a tenant")
        return self._no_candidate(selector)

    def _clear_whole(
        self, count: int, need: Need, clearable: Mapping[str, Sequence[Candidate]]
    ) -> Preemption | None:
        def cost(found: tuple[Looseness, list[GPUTopology]]) -> tuple[Harm, Looseness]:
            # A tenant of several of these GPUs is evicted once.
            victims = {victim.entry.id: victim for gpu in found[1] for victim in clearable[gpu.name]}
            return Harm.of(list(victims.values())), found[0]

        groups = (
            found
            for pool in pools(self._gpus[name].topology for name in clearable)
            for found in groups_of(pool, count)
        )
        if (best := min(groups, key=cost, default=None)) is None:
            return None
        first, *others = (
            Preemption(
                gpu,
                [victim.entry for victim in clearable[gpu.name]],
                self._gpus[gpu.name].capacity.without(gpu.ledger).carve(need),
            )
            for gpu in best[1]
        )
        return replace(first, others=others)

    def _reserve(self, matching: AbstractSet[str]) -> set[str]:
        """The empty GPUs to open last: all once they are few, and else those larger than most."""
        everything = len(matching) == len(self._gpus)
        empty = self._empty if everything else self._empty & matching
        sizes = {size: names if everything else names & matching for size, names in self._by_memory.items()}
        total, smaller, kept = sum(map(len, sizes.values())), 0, set()
        if len(empty) * _RESERVE_RATIO <= total:
            return empty
        for size in sorted(sizes):
            if 2 * smaller > total:
                kept |= sizes[size] & empty
            smaller += len(sizes[size])
        return kept

    def _replicas(self, owner: Owner) -> int:
        return sum(bucket.replicas(owner) for bucket in self._buckets.values())

    def _best(
        self,
        need: Need,
        owner: Owner | None,
        allowed: Callable[[str], bool],
        skip: AbstractSet[str] = frozenset(),
    ) -> Gpu | None:
        best, fewest, rivals = None, float("inf"), 0
        for rank, bucket in self._ranked(need):
            if best and (rank.bandwidth_rivals > rivals or not fewest):
                break
            least = bucket.least_replicas(owner)
            if least >= fewest:
                continue
            for name in bucket.with_memory(need.memory or 0):
                if name in skip:
                    continue
                gpu = self._gpus[name]
                replicas = gpu.replicas.get(owner, 0) if owner else 0
                if replicas < fewest and gpu.capacity.fits(need) and allowed(name):
                    best, fewest, rivals = gpu, replicas, rank.bandwidth_rivals
                    if replicas == least:
                        break
        return best

    def _ranked(self, need: Need) -> list[tuple[Rank, Bucket]]:
        filled = (bucket for bucket in self._buckets.values() if bucket.gpus)
        return sorted((rank, bucket) for bucket in filled if (rank := bucket.rank(need)))

    def _nearest(self, need: Need, allowed: Callable[[str], bool]) -> Gpu | None:
        """The GPU that comes closest: the one with most memory if any has the SMs, else with most SMs."""

        def most_memory_first(bucket: Bucket) -> Iterator[Gpu]:
            return (self._gpus[name] for _, name in reversed(bucket.gpus) if allowed(name))

        with_sms = [
            next((g for g in most_memory_first(s) if g.capacity.has_sms(need)), None)
            for _, s in self._ranked(need)
        ]
        if any(with_sms):
            return min(filter(None, with_sms), key=lambda gpu: (-gpu.capacity.free_memory, gpu.topology.name))

        def nearness(bucket: Bucket) -> tuple[int, int, Kind]:
            free_sms = bucket.kind.free_sms
            return (
                free_sms.of(free_sms.shape.demand(need.sms, need.large_clusters)[0]),
                free_sms.whole,
                bucket.kind,
            )

        buckets = sorted(
            (bucket for bucket in self._buckets.values() if bucket.gpus), key=nearness, reverse=True
        )
        return next((gpu for bucket in buckets for gpu in most_memory_first(bucket)), None)

    def _no_candidate(self, selector: LabelSelector | None) -> Shortfall:
        matching = sorted(self._labels.select(selector))
        if not self._gpus:
            return Shortfall("NoGPUs", "there is no GPUTopology, so no GPU is known")
        if not matching:
            return Shortfall(
                "NoMatchingGPU", f"gpuSelector matches no GPUTopology: {self._labels.explain(selector)}"
            )
        if any(self._gpus[name].topology.spec.health.state == "Healthy" for name in matching):
            return Shortfall(
                "NoEligibleNode", "no healthy GPU that matches is on a node that can take the pod"
            )
        health = describe_health(self._gpus[matching[0]].topology.spec)
        return Shortfall("NoHealthyGPU", f"no GPU that matches is healthy; {matching[0]} is {health}")

    def _store(self, topology: GPUTopology, held: Sequence[tuple[Owner, Share]]) -> None:
        spec, old = topology.spec, self._unstore(topology.name)
        layout = old.capacity.layout if old and old.topology.spec is spec else layout_of(spec)
        capacity = Capacity(layout, offered_memory(spec), [share for _, share in held])
        profiles = [share.profile for _, share in held]
        kind = Kind(capacity.free_sms, profiles.count("Bandwidth"), tuple(sorted(set(profiles))))
        gpu = self._gpus[topology.name] = Gpu(
            topology, held, Counter(owner for owner, _ in held), capacity, kind
        )
        if spec.health.state == "Healthy":
            self._buckets.setdefault(kind, Bucket(kind)).add(gpu)
            self._by_memory.setdefault(_size(spec), set()).add(topology.name)
            if not held:
                self._empty.add(topology.name)
            elif any(share.borrowing for _, share in held):
                self._with_borrowers.add(topology.name)

    def _unstore(self, name: str) -> Gpu | None:
        gpu = self._gpus.pop(name, None)
        if gpu and gpu.topology.spec.health.state == "Healthy":
            self._buckets[gpu.kind].remove(gpu)
            self._by_memory[_size(gpu.topology.spec)].remove(name)
            self._empty.discard(name)
            self._with_borrowers.discard(name)
        return gpu


def _size(gpu: TopologySpec) -> int:
    """Memory in steps of 8 GiB, since drivers report one product's a little differently."""
    return round(gpu.memory_bytes / (8 * GIB))
