"""Asks the probers what the GPUs on a page are doing. The page is whole without their answers."""

import asyncio
import contextlib
import time
from collections.abc import Collection

import aiohttp

from floorplan_core.display.figures import FIGURES_PATH, PROBER_LABELS, PROBER_PORT, GpuFigures, NodeFigures
from floorplan_core.errors import FloorplanError
from floorplan_core.kube.client import PODS, Kube

_PATIENCE_S = 2.0
# The page has no login, so a visit must not cost the API server a list.
_ADDRESSES_LAST_S = 30.0


class Probers:
    def __init__(self, kube: Kube, namespace: str, port: int = PROBER_PORT) -> None:
        self._kube, self._namespace, self._port = kube, namespace, port
        self._addresses: dict[str, str] = {}
        self._due = 0.0

    async def figures(self, nodes: Collection[str]) -> dict[str, GpuFigures]:
        """By GPU name, from those of these nodes that answer in time."""
        if self._namespace and time.monotonic() >= self._due:
            self._due = time.monotonic() + _ADDRESSES_LAST_S
            with contextlib.suppress(FloorplanError, TimeoutError):
                async with asyncio.timeout(_PATIENCE_S):
                    pods = await self._kube.list(PODS, namespace=self._namespace, labels=PROBER_LABELS)
                running = [pod for pod in pods if pod.get("status", {}).get("podIP")]
                self._addresses = {pod["spec"]["nodeName"]: pod["status"]["podIP"] for pod in running}
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_PATIENCE_S)) as session:
            answers = await asyncio.gather(
                *(self._ask(session, self._addresses[node]) for node in nodes if node in self._addresses)
            )
        return {name: figures for answer in answers for name, figures in answer.gpus.items()}

    async def _ask(self, session: aiohttp.ClientSession, address: str) -> NodeFigures:
        host = f"[{address}]" if ":" in address else address
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError, FloorplanError):
            url = f"http://{host}:{self._port}{FIGURES_PATH}"
            async with session.get(url, allow_redirects=False, raise_for_status=True) as answer:
                return NodeFigures.parse(await answer.json(), stored=True)
        return NodeFigures()
