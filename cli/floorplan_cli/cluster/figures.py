"""What the GPUs are doing, asked of their probers through the API server."""

import asyncio
import contextlib
from collections.abc import Collection

from floorplan_core.display.figures import FIGURES_PATH, PROBER_LABELS, PROBER_PORT, GpuFigures, NodeFigures
from floorplan_core.errors import FloorplanError
from floorplan_core.kube.client import PODS, Kube, KubeError, Resource

_DAEMON_SETS = Resource("apps/v1", "daemonsets")
_PATIENCE_S = 3.0
_AT_ONCE = 32


async def read_figures(kube: Kube, nodes: Collection[str]) -> dict[str, GpuFigures]:
    """By GPU name, from those of these nodes that answer in time. A refusal raises KubeError."""
    # Any pod may wear the chart's labels, but only those beside its DaemonSet are Floorplan's.
    owners = await kube.list(_DAEMON_SETS, fields="metadata.name=floorplan-prober")
    paths = [
        PODS.path(home, f"{pod['metadata']['name']}:{PROBER_PORT}", "proxy") + FIGURES_PATH
        for home in {owner["metadata"]["namespace"] for owner in owners}
        for pod in await kube.list(PODS, namespace=home, labels=PROBER_LABELS)
        if pod["spec"].get("nodeName") in nodes and pod.get("status", {}).get("podIP")
    ]
    figures: dict[str, GpuFigures] = {}
    refusals: list[KubeError] = []
    turns = asyncio.Semaphore(_AT_ONCE)

    async def ask(path: str) -> None:
        try:
            async with turns:
                figures.update(NodeFigures.parse(await kube.request("GET", path), stored=True).gpus)
        except FloorplanError as error:
            if isinstance(error, KubeError) and error.status == 403:
                refusals.append(error)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_S):
            await asyncio.gather(*map(ask, paths))
    if refusals:
        raise refusals[0]
    return figures
