"""The operator's HTTP endpoints. All are read-only."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import aiohttp
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector

from floorplan_core.display.figures import GpuFigures
from floorplan_core.kube.client import Object
from floorplan_operator.cache.workloads import Workload
from floorplan_operator.controller import Controller
from floorplan_operator.pod.waiting import waiting_pods
from floorplan_operator.web.figures import Probers
from floorplan_operator.web.metrics import State
from floorplan_operator.web.page import HEADERS, render_page
from floorplan_operator.web.usage import usage_of


@dataclass
class _Collected(Collector):
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def _verdict(complaint: str | None) -> Response:
    return PlainTextResponse(f"{complaint or 'ok'}\n", 503 if complaint else 200)


def _outline(workload: Workload) -> Object:
    return {
        "metadata": {"namespace": workload.namespace, "name": workload.name},
        "spec": {
            "replicas": workload.replicas,
            "partition": workload.spec and workload.spec.partition.wire(),
        },
        "status": {
            "replicas": workload.status.replicas,
            "conditions": [condition.wire() for condition in workload.status.conditions],
        },
    }


async def _leaders_page(address: str, request: Request, q: str, page: int) -> Response:
    """The Service leads to a standby as often as to the leader."""
    if address and "Via" not in request.headers:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=30, connect=2)) as session,
                session.get(
                    f"http://{address}/",
                    params={"q": q, "page": page},
                    headers={"Via": "1.1 floorplan-operator"},
                    allow_redirects=False,
                    raise_for_status=True,
                ) as answer,
            ):
                return HTMLResponse(await answer.read(), headers=HEADERS)
    return _verdict("this operator is standing by, and the leader does not answer")


def make_app(controller: Controller) -> FastAPI:
    """Handlers are `async`, to read the cache on its own loop. Long rendering goes to a thread."""
    app = FastAPI(openapi_url=None)
    state = State(controller)
    probers = Probers(controller.kube, controller.settings.prober_namespace)

    @app.get("/healthz")
    async def alive() -> Response:
        return _verdict(controller.why_not_alive())

    @app.get("/readyz")
    async def ready() -> Response:
        return _verdict(controller.why_not_ready())

    @app.get("/metrics")
    async def metrics() -> Response:
        collected = _Collected([*controller.activity.registry.collect(), *state.collect()])
        return Response(await asyncio.to_thread(generate_latest, collected), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def overview(request: Request, q: str = "", page: int = 1) -> Response:
        if not controller.election.leading:
            return await _leaders_page(controller.election.holder_address, request, q, page)
        cluster = controller.cluster
        gpus = [gpu for _, name in cluster.gpus.records if (gpu := cluster.topology(name))]
        workloads = map(_outline, list(controller.workloads.records.values()))
        pods = waiting_pods(cluster.pods.records.values(), controller.last_told)
        usage, loop = usage_of(cluster), asyncio.get_running_loop()

        def figures_of(nodes: Collection[str]) -> dict[str, GpuFigures]:
            return asyncio.run_coroutine_threadsafe(probers.figures(nodes), loop).result()

        text = await asyncio.to_thread(render_page, gpus, workloads, q, page, usage, pods, figures_of)
        return HTMLResponse(text, headers=HEADERS)

    return app
