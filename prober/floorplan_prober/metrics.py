"""Prometheus metrics of each GPU and tenant, from the latest survey. A scrape never waits for the driver."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from floorplan_core.display.figures import GpuFigures, NodeFigures, TenantFigures
from floorplan_core.names import topology_name
from floorplan_prober.health.faults import classify
from floorplan_prober.survey import Report
from floorplan_prober.view import View

# `gpu` is the GPUTopology's name, as in the operator's metrics, so that the two can be joined.
_GPU = ["node", "gpu", "index", "uuid"]
# Prometheus gives `namespace` and `pod` to the prober's own pod.
_TENANT = [*_GPU, "tenant_namespace", "tenant_pod", "workload"]


def _gpu(report: Report) -> list[str]:
    spec = report.spec
    return [spec.node, topology_name(spec.node, spec.index), str(spec.index), spec.uuid]


def gpu_metrics(reports: Mapping[int, Report], xids: Mapping[tuple[str, int], int]) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"floorplan_gpu_{name}", meaning, labels=[*_GPU, *labels])

    info = gauge("info", "Always 1.", "product", "driver", "fingerprint", "source")
    healthy = gauge("healthy", "1 if the GPU takes new replicas.", "state", "reason")
    mps_up = gauge("mps_up", "1 if the GPU's MPS daemon answers. Absent where none is called for.")
    contexts = gauge("mps_contexts", "Client contexts of the GPU's MPS server.")
    used = gauge("memory_used_bytes", "Memory in use, as the driver reports it.")
    foreign = gauge("foreign_processes", "Processes on the GPU that hold no share of it.")
    utilization = gauge(
        "utilization_ratio", "The part of the time in which any kernel ran, on however few SMs."
    )
    power = gauge("power_watts", "The card's power draw.")
    errors = CounterMetricFamily(
        "floorplan_gpu_xids", "Xid errors since the prober started.", labels=[*_GPU, "xid", "class"]
    )
    for report in reports.values():
        spec, gpu = report.spec, _gpu(report)
        info.add_metric([*gpu, spec.product, spec.driver_version, spec.fingerprint or "", spec.source], 1)
        state = spec.health.state
        healthy.add_metric([*gpu, state, spec.health.reason or ""], state == "Healthy")
        if report.mps_up is not None:
            mps_up.add_metric(gpu, report.mps_up)
        if report.mps_contexts is not None:
            contexts.add_metric(gpu, report.mps_contexts)
        if report.usage and spec.source == "Probed":
            used.add_metric(gpu, report.usage.memory_bytes)
            foreign.add_metric(gpu, len(report.occupants.foreign))
            for family, value in ((utilization, report.usage.utilization), (power, report.usage.power_watts)):
                if value is not None:
                    family.add_metric(gpu, value)
        for (uuid, code), count in xids.items():
            if uuid == spec.uuid:
                errors.add_metric([*gpu, str(code), classify(code)], count)
    yield from (info, healthy, mps_up, contexts, used, foreign, utilization, power, errors)


def tenant_metrics(reports: Mapping[int, Report], view: View) -> Iterator[Metric]:
    sms, limit, used = (
        GaugeMetricFamily(f"floorplan_tenant_{name}", meaning, labels=_TENANT)
        for name, meaning in (
            ("sms", "SMs that the pod holds."),
            ("memory_limit_bytes", "GPU memory that the pod may use."),
            ("memory_used_bytes", "GPU memory of the pod's processes. Absent while none uses the GPU."),
        )
    )
    busy, borrowed, lent = (
        CounterMetricFamily(f"floorplan_tenant_{name}", meaning, labels=_TENANT)
        for name, meaning in (
            ("busy_seconds", "Time in which the pod had work on the GPU. Absent while that is not known."),
            ("borrowed_sm_seconds", "The pod's busy time, times the SMs beyond its own that it could use."),
            ("lent_sm_seconds", "What the pod's neighbours borrowed of its SMs."),
        )
    )
    for index, report in reports.items():
        # A pod that was deleted by force can share the ledger, for a moment, with the next of its name.
        for entry in {(entry["namespace"], entry["pod"]): entry for entry in view.ledger(index)}.values():
            labels = [*_gpu(report), entry["namespace"], entry["pod"], entry["workload"]]
            sms.add_metric(labels, len(entry["sms"]))
            limit.add_metric(labels, entry["memoryBytes"])
            if (in_use := report.occupants.memory_bytes_by_pod.get(entry.get("podUID", ""))) is not None:
                used.add_metric(labels, in_use)
            figures = report.figures.get(entry["id"], TenantFigures())
            for family, total in (
                (busy, figures.busy_seconds),
                (borrowed, figures.borrowed_sm_seconds),
                (lent, figures.lent_sm_seconds),
            ):
                if total is not None:
                    family.add_metric(labels, total)
    yield from (sms, limit, used, busy, borrowed, lent)


def node_figures(reports: Mapping[int, Report]) -> NodeFigures:
    """The same figures, for the operator's page and `floorplan show`."""
    gpus = {}
    for report in reports.values():
        usage = report.usage
        gpus[topology_name(report.spec.node, report.spec.index)] = GpuFigures(
            utilization=usage.utilization if usage else None,
            power_watts=usage.power_watts if usage else None,
            tenants=report.figures,
        )
    return NodeFigures(gpus=gpus)
