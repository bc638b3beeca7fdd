"""Tokens a second of a compacted model against its original and fp8, under stock vLLM in one partition.

It starts a real node on GPU 0, so it needs what the tests in tests/gpu/chart_on_node need.
"""

import argparse
import json
import shlex
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pynvml

from benchmarks.vllm.pipeline import fill_claim, manifest, serving
from benchmarks.vllm.server import MODEL_NAME, SERVE, is_up
from benchmarks.vllm.turns import ratios, take_turns
from floorplan_core.names import WORKLOADS
from testbed.api import Object
from testbed.cluster import Cluster, running
from testbed.gpu.cluster import GpuCluster, obstacle
from testbed.gpu.failures import TENANTS, wait_on_pods
from testbed.shell import unwind_on_signals, wait_for
from testbed.tools import CHAT_MODEL


class Case(NamedTuple):
    budget: Object
    sms: int
    """Of the servers. Every Job has 32, which for a budget in time must be what the servers have."""


CASES = {
    "speedup-32": Case({"targetSpeedup": 1.25}, 32),
    "fma-32": Case({"targetFMA": 0.8}, 32),
    "fma-8": Case({"targetFMA": 0.8}, 8),
}
# An export is two folders down in the claim, all of which the replicas mount.
_ORIGINAL = "$(FLOORPLAN_MODEL_PATH)/../../original"
MODELS = {
    "compacted": ["$(FLOORPLAN_MODEL_PATH)"],
    "original": [_ORIGINAL],
    "fp8": [_ORIGINAL, "--quantization=fp8"],
}
PORTS = {name: 8000 + index for index, name in enumerate(MODELS)}
_FLAGS = [
    f"--served-model-name={MODEL_NAME}",
    "--max-num-batched-tokens=2048",
    "--no-enable-prefix-caching",
    "--disable-uvicorn-access-log",
    # The three share the partition's memory.
    f"--kv-cache-memory-bytes={2 << 30}",
    "--gpu-memory-utilization=0.2",
]
_START_S = 900


def side_by_side(name: str, case: Case, compaction: Object) -> Object:
    """A workload whose one container serves all three models, so that they have the very same SMs."""
    workload = manifest(name, case.budget | compaction)
    servers = [
        shlex.join(["python", *SERVE, *MODELS[model], f"--port={port}", *_FLAGS]) + " &"
        for model, port in PORTS.items()
    ]
    script = "\n".join(["trap 'kill `jobs -p`; wait' TERM", *servers, "wait -n"])
    workload["spec"]["template"]["spec"]["containers"][0]["command"] = ["bash", "-c", script]
    workload["spec"]["partition"] = {"sms": case.sms, "memory": "20Gi"}
    return workload


def _create(cluster: Cluster, names: list[str], compaction: Object) -> None:
    """A case waits for the Job of an earlier one with its budget, and then serves the same export."""
    for index, name in enumerate(names):
        for twin in (other for other in names[:index] if CASES[other].budget == CASES[name].budget):

            def exported(twin: str = twin) -> Object | None:
                return (cluster.get(WORKLOADS, twin) or {}).get("status", {}).get("model")

            wait_on_pods(cluster, TENANTS, exported, f"the export of {twin}", _START_S)
        cluster.create(side_by_side(name, CASES[name], compaction))


def _started(cluster: Cluster, name: str) -> tuple[Object, dict[str, str]]:
    """The workload's status, and its servers' addresses."""
    status, pod = serving(cluster, name, _START_S)
    urls = {model: cluster.url(pod, port) for model, port in PORTS.items()}
    wait_on_pods(cluster, TENANTS, lambda: all(map(is_up, urls.values())), f"the peers of {name}", _START_S)
    return status, urls


def _gpu_busy() -> Callable[[], float]:
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    return lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu


def measure(status: Object, urls: dict[str, str], options: argparse.Namespace) -> Object:
    runs = list(take_turns(urls, options.repeats, options.seconds, _gpu_busy()))
    (held,) = status["assignments"]
    return {
        "sms": len(held["sms"]),
        "export": status["model"],
        "ratios": {model: ratios(runs, model) for model in ("compacted", "fp8")},
        "runs": runs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm.compacted", description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--max-loss-increase", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--data", type=Path, help="a text file, if not Python's manual")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5, help="of each window")
    options = parser.parse_args()
    if reason := obstacle():
        sys.exit(reason)
    unwind_on_signals()
    with running(GpuCluster, 1) as cluster:
        cluster.deploy()
        gpu = wait_for(cluster.healthy_gpu, "a healthy GPU", timeout=120)["spec"]
        fill_claim(cluster, options.data)
        _create(
            cluster, options.cases, {"steps": options.steps, "maxLossIncrease": options.max_loss_increase}
        )
        # No window opens while a Job trains or a server starts.
        started = {name: _started(cluster, name) for name in options.cases}
        settings = {key: value for key, value in vars(options).items() if key not in ("out", "cases")}
        result = {
            "gpu": gpu["product"],
            "vllm": version("vllm"),
            "model": CHAT_MODEL,
            "options": settings | {"data": options.data and options.data.name},
            "cases": {},
        }
        for name, (status, urls) in started.items():
            result["cases"][name] = CASES[name].budget | measure(status, urls, options)
            options.out.write_text(json.dumps(result, indent=1) + "\n")
            print(name, json.dumps(result["cases"][name]["ratios"]), flush=True)


if __name__ == "__main__":
    main()
