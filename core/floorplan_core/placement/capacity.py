"""What is free on one GPU, and the share that a request would get of it."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from floorplan_core.api.partition import Partition
from floorplan_core.api.quantity import GIB, format_bytes
from floorplan_core.api.topology import MAX_SMS, Borrowing, Lend, Profile, Share, Split, TopologySpec
from floorplan_core.names import MAX_TENANTS_PER_GPU
from floorplan_core.placement.groups import pick_aligned, pick_fine
from floorplan_core.placement.layout import Group, Layout, Shape, layout_of, mask_of
from floorplan_core.placement.shortfall import Shortfall

# Kept back on every GPU. On an H100 the driver reserves 480 MiB, and the MPS server holds 66 MiB.
RESERVED_MEMORY_BYTES = GIB


def offered_memory(gpu: TopologySpec) -> int:
    """The bytes that a GPU's tenants may hold together."""
    return max(0, gpu.memory_bytes - RESERVED_MEMORY_BYTES)


def carve(gpu: TopologySpec, held: Sequence[Share], partition: Partition) -> Share | Shortfall:
    """The share that `partition` gets of one GPU beside the shares in `held`, or what is short."""
    if gpu.health.state != "Healthy":
        return Shortfall("NoHealthyGPU", f"the GPU is {describe_health(gpu)}")
    capacity, need = Capacity(layout_of(gpu), offered_memory(gpu), held), Need.of(partition)
    return capacity.carve(need) if capacity.fits(need) else capacity.shortfall(need, "the GPU")


def with_priority(share: Share, priority: int) -> Share:
    """The share for a pod of this priority. Above 0, a borrower's work goes first on SMs that are shared."""
    if share.borrowing is None:
        return share
    borrowing = share.borrowing.model_copy(update={"priority": "Normal" if priority > 0 else "Low"})
    return share.model_copy(update={"borrowing": borrowing})


def describe_health(gpu: TopologySpec) -> str:
    detail = ": ".join(filter(None, (gpu.health.reason, gpu.health.message)))
    return f"{gpu.health.state} ({detail})" if detail else gpu.health.state


class Need(NamedTuple):
    """A partition reduced to what placement reads. None stands for `all`."""

    sms: int | None
    memory: int | None
    large_clusters: bool
    one_side: bool
    profile: Profile
    max_sms: int | None = None
    """Here None stands for a tenant that does not borrow, and `all` is more than any GPU has."""
    lend: Lend | None = None

    @classmethod
    def of(cls, partition: Partition) -> "Need":
        return cls(
            sms=None if partition.sms == "all" else partition.sms,
            memory=partition.memory_bytes,
            large_clusters=partition.cluster_size > 2,
            one_side=partition.affinity == "OneSide",
            profile=partition.profile,
            max_sms=MAX_SMS if partition.max_sms == "all" else partition.max_sms,
            lend=None if partition.lend == "Never" else partition.lend,
        )


class FreeSMs(NamedTuple):
    """Free SMs, counted for each split. GPUs of equal counts can take the same Spread requests."""

    shape: Shape
    aligned: int
    fine: int
    whole: int

    def of(self, split: Split) -> int:
        return self.aligned if split == "aligned" else self.fine if split == "fine" else self.whole

    def covers(self, need: Need) -> bool:
        split, count = self.shape.demand(need.sms, need.large_clusters)
        return count <= self.of(split)


class Capacity:
    """One GPU with some shares held. It never changes."""

    __slots__ = ("busy", "free_memory", "free_sms", "layout", "offered", "tenants")

    def __init__(self, layout: Layout, offered: int, held: Sequence[Share]) -> None:
        self.layout = layout
        self.offered = offered
        self.tenants = len(held)
        self.busy = mask_of(sm for share in held for sm in share.sms)
        self.free_memory = offered - sum(share.memory_bytes for share in held)
        self.free_sms = self._count_free(None)

    def without(self, shares: Sequence[Share]) -> "Capacity":
        """The capacity once these held shares are released."""
        capacity = copy.copy(self)
        capacity.tenants -= len(shares)
        capacity.busy &= ~mask_of(sm for share in shares for sm in share.sms)
        capacity.free_memory += sum(share.memory_bytes for share in shares)
        capacity.free_sms = capacity._count_free(None)
        return capacity

    def taking(self, groups: Sequence[Group]) -> "Capacity":
        """The capacity with these SMs busy too."""
        capacity = copy.copy(self)
        capacity.busy |= sum(group.mask for group in groups)
        capacity.free_sms = capacity._count_free(None)
        return capacity

    def could_fit(self, need: Need) -> bool:
        """Whether it would fit if the free SMs were the right ones."""
        _, count = self.layout.shape.demand(need.sms, need.large_clusters)
        return self.tenants < MAX_TENANTS_PER_GPU and self.has_memory(need) and count <= self.free_sms.whole

    def fits(self, need: Need) -> bool:
        return self.tenants < MAX_TENANTS_PER_GPU and self.has_memory(need) and self.has_sms(need)

    def has_memory(self, need: Need) -> bool:
        return self.free_memory >= (need.memory or self.offered or 1)

    def has_sms(self, need: Need) -> bool:
        return self.free_sms.covers(need) and (not need.one_side or bool(self.sides_for(need)))

    def carve(self, need: Need) -> Share:
        """The share for a request that fits."""
        split, count = self.layout.shape.demand(need.sms, need.large_clusters)
        groups = self.pick(split, count, self.sides_for(need)[0] if need.one_side else None)
        assert groups is not None
        return self.share_of(need, groups)

    def pick(self, split: Split, sms: int, side: int | None, own: Sequence[Group] = ()) -> list[Group] | None:
        """Free groups of that many SMs, to join `own`. None if too few are free. `whole` has no groups."""
        if split == "whole":
            return []
        shape, intact = self.layout.shape, self._free(self.layout.aligned, side)
        if split == "aligned":
            count = sms // shape.aligned_size
            return pick_aligned(intact, count, own) if count <= len(intact) else None
        count, free = sms // shape.fine_size, self._free(self.layout.fine, side)
        return pick_fine(free, intact, count, own) if count <= len(free) else None

    def share_of(self, need: Need, groups: Sequence[Group]) -> Share:
        split, count = self.layout.shape.demand(need.sms, need.large_clusters)
        borrowing = self._borrowing(split, count, need.max_sms)
        return Share(
            split=split,
            groups=sorted(group.number for group in groups),
            sms=sorted(sm for group in groups for sm in group.sms) or list(self.layout.sms),
            memory_bytes=need.memory or self.offered,
            profile=need.profile,
            borrowing=borrowing,
            affinity="OneSide" if borrowing and need.one_side else None,
            lend=None if split == "whole" else need.lend,
        )

    def _borrowing(self, split: Split, own: int, most: int | None) -> Borrowing | None:
        if most is None or split == "whole":
            return None
        groups = self.layout.groups(split)
        size = len(groups[0].sms)
        return Borrowing(max_sms=max(own, min(most // size, len(groups)) * size), least_sms=own)

    def shortfall(self, need: Need, name: str, hint: bool | None = None) -> Shortfall:
        """What is short for a request that does not fit. `hint` says that small clusters fit elsewhere."""
        if not self.has_sms(need):
            shortfall = Shortfall("InsufficientSMs", self._short_of_sms(need, name))
        elif not self.has_memory(need):
            asked = format_bytes(need.memory) if need.memory else "all"
            free = f"{format_bytes(self.free_memory)} of {format_bytes(self.offered)}"
            message = f"needs {asked} of GPU memory; {name} has the SMs, but only {free} free"
            shortfall = Shortfall("InsufficientMemory", message)
        else:
            message = f"{name} has room, but already has the {MAX_TENANTS_PER_GPU} tenants that MPS allows"
            shortfall = Shortfall("TooManyTenants", message)
        if hint or self.fits(need._replace(large_clusters=False)):
            return Shortfall(shortfall.reason, f"{shortfall.message}; it would fit with clusterSize: 2")
        return shortfall

    def _short_of_sms(self, need: Need, name: str) -> str:
        shape = self.layout.shape
        split, count = shape.demand(need.sms, need.large_clusters)
        if count > shape.sms:
            return f"needs {count} SMs; {name} has only {shape.sms} in all"
        if split == "whole":
            why = "" if need.sms in (None, count) else f", as {need.sms} SMs is more than its groups hold"
            if need.one_side and len(self.layout.sides) > 1:
                return f"needs a whole GPU{why}, but affinity is OneSide and {name} has two sides"
            return f"needs a whole GPU{why}; {name} has {self.free_sms.whole} of {shape.sms} SMs free"
        rounded = "" if count == need.sms else f" ({need.sms} rounded up)"
        kind = f" in aligned groups of {shape.aligned_size}" if split == "aligned" else ""
        if need.one_side:
            most = max(self._count_free(side).of(split) for side in self.layout.sides)
            return f"needs {count} SMs{rounded}{kind} on one side; {name} has at most {most} free on a side"
        others = self.free_sms.whole - self.free_sms.of(split)
        outside = f", and {others} outside such groups" if others and kind else ""
        return f"needs {count} SMs{rounded}{kind}; {name} has {self.free_sms.of(split)} free{outside}"

    def sides_for(self, need: Need) -> list[int]:
        """The sides that could hold the request: first where it breaks least, then the fuller one."""
        shape = self.layout.shape
        split, count = shape.demand(need.sms, need.large_clusters)
        if split == "whole":
            return list(self.layout.sides) if len(self.layout.sides) == 1 else []
        ranked = []
        for side in self.layout.sides:
            free_sms = self._count_free(side)
            if free_sms.of(split) >= count:
                beyond_loose = max(0, count - (free_sms.fine - free_sms.aligned)) if split == "fine" else 0
                ranked.append((-(-beyond_loose // (shape.aligned_size or 1)), free_sms.of(split), side))
        return [side for _, _, side in sorted(ranked)]

    def _count_free(self, side: int | None) -> FreeSMs:
        layout, shape = self.layout, self.layout.shape
        return FreeSMs(
            shape=shape,
            aligned=len(self._free(layout.aligned, side)) * shape.aligned_size,
            fine=len(self._free(layout.fine, side)) * shape.fine_size,
            whole=(layout.mask & ~self.busy).bit_count(),
        )

    def _free(self, groups: Sequence[Group], side: int | None) -> list[Group]:
        busy = self.busy
        free = [group for group in groups if not group.mask & busy]
        return free if side is None else [group for group in free if group.side == side and group.one_sided]
