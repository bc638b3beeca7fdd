"""Carries changes of the ledgers to tenants that already run."""

import asyncio
import logging
import time

from floorplan_core.api.topology import TopologySpec
from floorplan_core.errors import FloorplanError
from floorplan_deviceplugin.kubelet.node import Node
from floorplan_deviceplugin.share import slots

# Only memory is looked at this often.
_POLL_S = 0.05
# No watch tells of a deleted pod's last process, or of a damaged file.
_CHECK_S = 1.0
# Containers wait to start meanwhile.
_READ_TIMEOUT_S = 5.0

log = logging.getLogger(__name__)


async def follow_ledger(node: Node, index: int) -> None:
    """The watch only says when to read: its copy may be older than one that a container was started by."""
    followed: object = None
    due, failure = 0.0, None
    while True:
        await asyncio.sleep(_POLL_S)
        gpu = node.gpus[index]
        watched = node.watched_ledger(gpu)
        changed = watched is not None and watched != followed
        if node.index_of(gpu.uuid) != index or not ((changed and not failure) or time.monotonic() >= due):
            continue
        due = time.monotonic() + _CHECK_S
        try:
            await _follow(node, gpu, changed)
        except (FloorplanError, OSError) as error:
            if repr(error) != failure:
                log.warning("cannot bring the tenants of GPU %d up to date: %r", index, error)
            failure = repr(error)
        else:
            followed, failure = watched, None


async def _follow(node: Node, gpu: TopologySpec, changed: bool) -> None:
    async with node.preparing:
        if changed:
            async with asyncio.timeout(_READ_TIMEOUT_S):
                await node.latest_ledger(gpu)
        ledger = node.ledgers.get(gpu.uuid, ())
        if changed or any(entry.borrowing for entry in ledger):
            slots.follow(node.state, gpu, ledger)
