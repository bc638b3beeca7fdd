"""Telling the owners of tenants that were moved to make room."""

from collections.abc import Iterable

from floorplan_core.api.workload_status import Reason
from floorplan_core.display.die import sm_ranges
from floorplan_operator.cache.gpus import Allocation
from floorplan_operator.cache.workloads import Cause
from floorplan_operator.front.context import Context


def announce_moves(context: Context, moved: Iterable[Allocation]) -> None:
    for allocation in moved:
        entry, pod = allocation.entry, context.cluster.tenant(allocation).pod
        if subject := context.workloads.records.get(allocation.owner) or pod:
            where = f"SMs {sm_ranges(entry.sms)} of {allocation.gpu}"
            message = f"Moved {entry.pod} to {where}, to make room for another pod; it keeps running"
            context.events.post(subject, Cause(Reason.MOVED, message))
