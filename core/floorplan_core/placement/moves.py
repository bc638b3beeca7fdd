"""The fewest tenants of one GPU to move to other SMs of it, so that a request fits."""

from collections.abc import Sequence
from itertools import combinations
from math import comb
from typing import NamedTuple

from floorplan_core.api.partition import Partition
from floorplan_core.api.topology import LedgerEntry, Share, Split, TopologySpec
from floorplan_core.placement.capacity import Capacity, Need, offered_memory
from floorplan_core.placement.groups import alternating
from floorplan_core.placement.layout import Group, layout_of
from floorplan_core.placement.resizing import on_groups

# Every choice among 10 tenants.
_MOST_CHOICES = comb(10, 5)


class Move(NamedTuple):
    before: Share
    after: Share


class Room(NamedTuple):
    share: Share
    moves: list[Move]


class _Block(NamedTuple):
    """SMs to be found for a tenant. With a `side`, they must all lie on it."""

    split: Split
    sms: int
    side: int | None


def make_room(gpu: TopologySpec, held: Sequence[Share], partition: Partition) -> Room | None:
    """The share that `partition` gets once some of `held` have moved, or None if no moves are enough.

    A tenant keeps its split and its count, and with `OneSide` its side.
    """
    if gpu.health.state != "Healthy":
        return None
    capacity, tenants = Capacity(layout_of(gpu), offered_memory(gpu), held), movable(gpu, held)
    return fewest_moves(capacity, Need.of(partition), tenants, len(tenants))


def movable(gpu: TopologySpec, held: Sequence[Share]) -> list[Share]:
    pinned = gpu.pinned or ()
    return [s for s in held if s.borrowing and not (isinstance(s, LedgerEntry) and s.id in pinned)]


def fewest_moves(capacity: Capacity, need: Need, tenants: Sequence[Share], at_most: int) -> Room | None:
    """Exact for up to 10 tenants. Among more it may settle for a set of which no one can stay."""
    tenants = sorted(filter(capacity.layout.groups_of, tenants), key=lambda s: (len(s.sms), s.sms))
    if not capacity.could_fit(need) or not (room := _repack(capacity, need, tenants)):
        return None
    for count in range(min(at_most, len(tenants)) + 1):
        if comb(len(tenants), count) > _MOST_CHOICES:
            for spared in reversed(tenants):
                others = [tenant for tenant in tenants if tenant is not spared]
                if fewer := _repack(capacity, need, others):
                    tenants, room = others, fewer
            return room if len(room.moves) <= at_most else None
        for chosen in combinations(tenants, count):
            if found := _repack(capacity, need, chosen):
                return found
    return None


def _repack(capacity: Capacity, need: Need, tenants: Sequence[Share]) -> Room | None:
    """Lift the tenants off the GPU, and put them back together with the request."""
    cleared, layout = capacity.without(tenants), capacity.layout
    if not cleared.has_sms(need):
        return None
    split, count = layout.shape.demand(need.sms, need.large_clusters)
    blocks = [
        _Block(s.split, len(s.sms), layout.groups_of(s)[0].side if s.affinity else None) for s in tenants
    ]
    for side in cleared.sides_for(need) if need.one_side else [None]:
        if picked := _pack(cleared, [_Block(split, count, side), *blocks]):
            moves = [
                Move(share, on_groups(share, alternating(groups)))
                for share, groups in zip(tenants, picked[1:], strict=True)
                if {group.number for group in groups} != set(share.groups)
            ]
            return Room(capacity.share_of(need, picked[0]), moves)
    return None


def _pack(capacity: Capacity, blocks: Sequence[_Block]) -> list[list[Group]] | None:
    """Those with least freedom choose first, so this fails only where no arrangement exists."""
    picked: dict[int, list[Group]] = {}
    for at in sorted(range(len(blocks)), key=lambda at: (blocks[at].side is None, blocks[at].split)):
        if (groups := capacity.pick(*blocks[at])) is None:
            return None
        picked[at], capacity = groups, capacity.taking(groups)
    return [picked[at] for at in range(len(blocks))]
