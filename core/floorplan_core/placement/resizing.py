"""A running tenant's share at another size, on the same GPU.

A share lists its groups in the order in which it got them. So shrinking cuts off the end of the list, and
leaves the SMs that the tenant started with.
"""

from collections.abc import Sequence
from typing import TypeVar

from floorplan_core.api.partition import Partition
from floorplan_core.api.topology import Share, TopologySpec
from floorplan_core.placement.capacity import Capacity, Need, offered_memory
from floorplan_core.placement.groups import alternating
from floorplan_core.placement.layout import Group, layout_of
from floorplan_core.placement.shortfall import Shortfall

Held = TypeVar("Held", bound=Share)


def resize(gpu: TopologySpec, held: Sequence[Share], share: Held, partition: Partition) -> Held | Shortfall:
    """`share`, which is among `held`, with the SMs that `partition` asks for. Nothing else of it changes."""
    layout, need = layout_of(gpu), Need.of(partition)
    split, count = layout.shape.demand(need.sms, need.large_clusters)
    limits, own = share.borrowing, layout.groups_of(share)
    if limits is None or not own:
        return Shortfall("InsufficientSMs", "it was not started with maxSMs on this layout")
    if split != share.split or not limits.least_sms <= count <= limits.max_sms:
        sizes = f"{limits.least_sms} to {limits.max_sms}"
        return Shortfall("InsufficientSMs", f"it was started for {sizes} SMs, not {count}")
    if (more := count - len(share.sms)) <= 0:
        return on_groups(share, own[: count // len(own[0].sms)])
    side = own[0].side if need.one_side else None
    added = Capacity(layout, offered_memory(gpu), held).pick(split, more, side, own)
    if added is None:
        where = " on its side" if need.one_side else ""
        return Shortfall("InsufficientSMs", f"its GPU has no room for {more} more SMs{where}")
    return on_groups(share, own + alternating(added, own))


def on_groups(share: Held, groups: Sequence[Group]) -> Held:
    sms = sorted(sm for group in groups for sm in group.sms)
    return share.model_copy(update={"groups": [group.number for group in groups], "sms": sms})
