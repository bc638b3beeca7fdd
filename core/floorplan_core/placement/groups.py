"""Which free groups of one GPU make a partition. Callers have checked that enough are free."""

from collections import Counter
from collections.abc import Iterable, Sequence

from floorplan_core.placement.layout import UNKNOWN_GPC, Group


def pick_aligned(intact: Sequence[Group], count: int, own: Sequence[Group] = ()) -> list[Group]:
    """`count` aligned groups, balanced over the sides and then over as many GPCs as there can be.

    They are to join `own`, which counts in that balance.
    """
    sides = _by_side(intact)
    options = [
        _across_gpcs(sides[0], first, own) + _across_gpcs(sides[1], count - first, own)
        for first in _even_shares(count, len(sides[0]), len(sides[1]), _skew(own))
    ]
    return min(options, key=lambda picked: (-len(_gpcs([*own, *picked])), _skew_left(intact, picked)))


def pick_fine(
    free: Sequence[Group], intact: Sequence[Group], count: int, own: Sequence[Group] = ()
) -> list[Group]:
    """`count` fine groups that leave as many aligned groups intact as can be.

    SMs outside aligned groups go first. Only the freedom that is left serves balance and spread.
    """
    outside = [group for group in free if group.parent is None]
    if count <= len(outside):
        return min(_balanced([*own], outside, count), key=lambda picked: -len(_gpcs(picked)))[len(own) :]

    count -= len(outside)
    taken = [*own, *outside]
    whole = {group.number for group in intact}
    remains = [group for group in free if group.parent is not None and group.parent not in whole]
    parts = {number: [group for group in free if group.parent == number] for number in whole}
    to_break = -((len(remains) - count) // len(parts[intact[0].number])) if count > len(remains) else 0

    def rank(picked: list[Group]) -> tuple[int, int, int]:
        broken = whole.intersection(group.parent for group in picked)
        left = _skew_left(intact, [group for group in intact if group.number in broken])
        return abs(_skew(picked)), -len(_gpcs(picked)), left

    # Remains of the fullest groups go first, which leaves the others a chance to become whole again.
    left_in = Counter(group.parent for group in remains)
    remains.sort(key=lambda group: (left_in[group.parent], group.parent))
    sides = _by_side(intact)
    options = []
    for first in range(max(0, to_break - len(sides[1])), min(to_break, len(sides[0])) + 1):
        broken = _across_gpcs(sides[0], first, taken + remains)
        broken += _across_gpcs(sides[1], to_break - first, taken + remains)
        options += _balanced(taken, remains + [part for g in broken for part in parts[g.number]], count)
    return min(options, key=rank)[len(own) :]


def alternating(groups: Sequence[Group], own: Sequence[Group] = ()) -> list[Group]:
    """`groups` in an order in which each goes to the side that has fewer, counting `own`."""
    turn, order = Counter(group.side for group in own), []
    for group in groups:
        order.append((turn[group.side], group))
        turn[group.side] += 1
    return [group for _, group in sorted(order)]


def _balanced(taken: list[Group], pool: Sequence[Group], count: int) -> list[list[Group]]:
    """The one or two most even ways to add `count` of `pool` to `taken`."""
    sides = _by_side(pool)
    return [
        taken + _covering(sides[0], first, taken) + _covering(sides[1], count - first, taken)
        for first in _even_shares(count, len(sides[0]), len(sides[1]), _skew(taken))
    ]


def _even_shares(count: int, on_first: int, on_second: int, skew: int) -> list[int]:
    """How many of `count` to take from side 0 so that the sides end most even."""
    least, most = max(0, count - on_second), min(count, on_first)
    return sorted({min(max(half, least), most) for half in ((count - skew) // 2, (count - skew + 1) // 2)})


def _covering(pool: Sequence[Group], count: int, taken: Iterable[Group]) -> list[Group]:
    """One group of each GPC that `taken` lacks, then the rest in the pool's order."""
    covered = _gpcs(taken) | {UNKNOWN_GPC}
    firsts: list[Group] = []
    rest: list[Group] = []
    for group in pool:
        (rest if group.gpc in covered else firsts).append(group)
        covered.add(group.gpc)
    return (firsts + rest)[:count]


def _across_gpcs(pool: Sequence[Group], count: int, taken: Iterable[Group]) -> list[Group]:
    """Deal from the GPCs in turn. Those with most to give go first, so later partitions can spread too."""
    supply = Counter(group.gpc for group in pool)
    turn = Counter(_gpcs(taken))
    order = []
    for group in pool:
        order.append((turn[group.gpc], -supply[group.gpc], group))
        turn[group.gpc] += 1
    return [group for _, _, group in sorted(order)[:count]]


def _by_side(groups: Sequence[Group]) -> tuple[list[Group], list[Group]]:
    return [group for group in groups if not group.side], [group for group in groups if group.side]


def _gpcs(groups: Iterable[Group]) -> set[int]:
    return {group.gpc for group in groups} - {UNKNOWN_GPC}


def _skew(groups: Sequence[Group]) -> int:
    """How many more groups lie on side 0 than on side 1."""
    return len(groups) - 2 * sum(group.side for group in groups)


def _skew_left(intact: Sequence[Group], picked: Sequence[Group]) -> int:
    return abs(_skew(intact) - _skew(picked))
