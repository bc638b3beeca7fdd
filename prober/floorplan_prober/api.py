"""The prober's HTTP endpoints."""

from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from floorplan_core.display.figures import FIGURES_PATH
from floorplan_node import service
from floorplan_prober.daemon import Prober
from floorplan_prober.metrics import gpu_metrics, node_figures, tenant_metrics


def make_app(prober: Prober) -> FastAPI:
    app = service.health_app("Floorplan prober", live=prober.stuck, ready=lambda: prober.unready)

    class Latest(Collector):
        def collect(self) -> Iterator[Metric]:
            if survey := prober.survey:
                yield from gpu_metrics(survey.reports, dict(survey.xid_counts))
                yield from tenant_metrics(survey.reports, prober.view())

    registry = CollectorRegistry()
    registry.register(Latest())

    @app.get("/gpus")
    async def gpus() -> list[dict[str, Any]]:
        """The `spec` of each GPU, with its health."""
        return [report.spec.wire() for report in prober.survey.reports.values()] if prober.survey else []

    @app.get("/gpus/{index}")
    async def gpu(index: int) -> dict[str, Any]:
        if not prober.survey or index not in prober.survey.reports:
            raise HTTPException(404, f"this node has no GPU {index}")
        return prober.survey.reports[index].spec.wire()

    @app.get(FIGURES_PATH)
    async def figures() -> dict[str, Any]:
        """Each GPU's utilisation and power, and its tenants' busy time and loans."""
        return node_figures(prober.survey.reports if prober.survey else {}).wire()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app
