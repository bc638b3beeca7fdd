"""What counts against a namespace's quota."""

import time
from collections.abc import Container, Iterable, Sequence

from floorplan_core.api.topology import Share
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.gpus import Allocation
from floorplan_operator.cache.namespaces import NO_QUOTA


def over_quota(
    cluster: Cluster,
    namespace: str,
    shares: Sequence[Share],
    more: Iterable[Share] = (),
    without: Container[str] = (),
) -> str | None:
    """Why the namespace may not take `shares`, with `more` held too and the entries of `without` released."""
    quota = cluster.quota(namespace)
    if quota == NO_QUOTA:
        return None
    sms, memory = [sm for part in shares for sm in part.sms], sum(part.memory_bytes for part in shares)
    share = shares[0].model_copy(update={"sms": sms, "memory_bytes": memory})
    held = [other for other in cluster.allocations_in[namespace].values() if other.entry.id not in without]
    if not quota.objection([*(_largest(cluster, other) for other in held), *more], share):
        return None
    running = (_largest(cluster, other) for other in held if not _stranded(cluster, other))
    return quota.objection([*running, *more], share)


def charged(cluster: Cluster, namespace: str) -> list[Share]:
    """What the namespace holds, as its quota counts."""
    return [held.entry for held in cluster.allocations_in[namespace].values() if not _stranded(cluster, held)]


def _largest(cluster: Cluster, allocation: Allocation) -> Share:
    """While a resize is being written, either size may come to hold."""
    return max(allocation.entry, cluster.expected(allocation), key=lambda entry: len(entry.sms))


def _stranded(cluster: Cluster, allocation: Allocation) -> bool:
    """Deleted, with no kubelet to confirm it. As in a ResourceQuota, it must not block its replacement."""
    pod = cluster.tenant(allocation).pod
    if pod is None or pod.deadline is None:
        return False
    node = cluster.nodes.get(allocation.node)
    return node is None or node.down or time.time() > pod.deadline
