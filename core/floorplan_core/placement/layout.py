"""A GPU's layout as bit masks, in which bit n stands for SM n."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from floorplan_core.api.topology import Share, Split, TopologySpec

UNKNOWN_GPC = -1

_Groups = tuple[tuple[int, ...], ...]


def mask_of(sms: Iterable[int]) -> int:
    mask = 0
    for sm in sms:
        mask |= 1 << sm
    return mask


class Group(NamedTuple):
    """One group of one of the driver's splits."""

    number: int
    mask: int
    side: int
    gpc: int
    one_sided: bool
    parent: int | None
    """The aligned group that holds this one."""
    sms: tuple[int, ...]


class Shape(NamedTuple):
    """The counts that decide how a request is rounded. Chips of one product share them."""

    sms: int
    aligned_size: int
    aligned_sms: int
    fine_size: int
    fine_sms: int

    def demand(self, sms: int | None, large_clusters: bool) -> tuple[Split, int]:
        """The split that serves a request, and the SMs that it then takes. None asks for all."""
        if sms is None:
            return "whole", self.sms
        if self.aligned_sms and (large_clusters or not self.fine_sms):
            if sms <= self.aligned_sms:
                return "aligned", sms + -sms % self.aligned_size
        elif sms <= self.fine_sms and (rounded := sms + -sms % self.fine_size) < self.sms:
            return "fine", rounded
        return "whole", max(sms, self.sms)


@dataclass(frozen=True, eq=False)
class Layout:
    shape: Shape
    sms: tuple[int, ...]
    mask: int
    sides: tuple[int, ...]
    aligned: tuple[Group, ...]
    fine: tuple[Group, ...]

    def groups(self, split: Split) -> tuple[Group, ...]:
        return self.aligned if split == "aligned" else self.fine if split == "fine" else ()

    def groups_of(self, share: Share) -> list[Group]:
        """In the share's order. Empty for a whole GPU, and for a share that was made for another layout."""
        split = self.groups(share.split)
        groups = [split[number] for number in share.groups if number < len(split)]
        return groups if sorted(sm for group in groups for sm in group.sms) == share.sms else []


def layout_of(gpu: TopologySpec) -> Layout:
    """Equal layouts give the same object, so a fleet pays once for each kind of chip."""
    parts = [(tuple(gpc.sms), gpc.side, index) for index, gpc in enumerate(gpu.gpcs)]
    parts += [(tuple(p.sms), p.side, UNKNOWN_GPC if p.gpc is None else p.gpc) for p in gpu.lone_pairs]
    return _build(tuple(parts), tuple(map(tuple, gpu.splits.aligned)), tuple(map(tuple, gpu.splits.fine)))


@lru_cache(maxsize=1024)
def _build(parts: tuple[tuple[tuple[int, ...], int, int], ...], aligned: _Groups, fine: _Groups) -> Layout:
    side_of = {sm: side for sms, side, _ in parts for sm in sms}
    gpc_of = {sm: gpc for sms, _, gpc in parts for sm in sms}
    parent_of = {sm: number for number, sms in enumerate(aligned) for sm in sms}

    def group(number: int, sms: tuple[int, ...]) -> Group:
        first = sms[0]
        one_sided = all(side_of[sm] == side_of[first] for sm in sms)
        return Group(
            number, mask_of(sms), side_of[first], gpc_of[first], one_sided, parent_of.get(first), sms
        )

    return Layout(
        shape=Shape(
            sms=len(side_of),
            aligned_size=len(aligned[0]) if aligned else 0,
            aligned_sms=len(parent_of),
            fine_size=len(fine[0]) if fine else 0,
            fine_sms=sum(map(len, fine)),
        ),
        sms=tuple(sorted(side_of)),
        mask=mask_of(side_of),
        sides=tuple(sorted(set(side_of.values()))),
        aligned=tuple(group(*item) for item in enumerate(aligned)),
        fine=tuple(group(*item) for item in enumerate(fine)),
    )
