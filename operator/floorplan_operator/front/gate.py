"""The last step for a gated pod: its allocation goes into the ledger, and the pod to the scheduler."""

import logging
import time

from floorplan_core.api.workload_status import Reason
from floorplan_core.kube.client import Conflict, KubeError
from floorplan_operator.allocation.ledger import AllocationLost
from floorplan_operator.cache.gpus import Allocation, annotations_for
from floorplan_operator.cache.pods import Pod
from floorplan_operator.cache.workloads import Cause
from floorplan_operator.front.backoff import Backoff
from floorplan_operator.front.context import Context
from floorplan_operator.front.moves import announce_moves
from floorplan_operator.manifests.plain import release_patch
from floorplan_operator.manifests.tenant import visible_devices

log = logging.getLogger(__name__)


async def let_go(context: Context, allocation: Allocation, pod: Pod, backoff: Backoff) -> list[Allocation]:
    """Returns what it got on each GPU, if it went.

    If a write's outcome is unknown, the allocation stays assumed, and the next pass resumes.
    """
    allocator, cluster = context.allocator, context.cluster
    try:
        announce_moves(context, await allocator.commit(allocation))
    except AllocationLost as error:
        log.info("%s", error)
        return []
    parts = cluster.parts(allocation)
    if not (specs := cluster.specs(allocation)):
        await allocator.release([allocation])
        return []
    assert pod.gated is not None
    devices = visible_devices(specs, cluster.nodes.get(allocation.node), context.settings)
    try:
        await context.pods.patch(
            pod, release_patch(pod.gated, allocation.node, annotations_for(parts), devices)
        )
    except KubeError as error:
        if isinstance(error, Conflict) or not error.refused or error.status in (401, 429):
            raise
        # Some other webhook or policy objects, and SMs must not be held for a pod that cannot go on.
        await allocator.release([allocation])
        backoff.back_off(Cause(Reason.POD_REFUSED, error.detail), time.monotonic())
        return []
    allocator.forget(allocation)
    return parts
