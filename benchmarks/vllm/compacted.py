"""Tokens a second of a compacted model against its original and fp8, each under stock vLLM in one partition.

It starts a real node on GPU 0, so it needs what the tests in tests/gpu/chart_on_node need.
"""

import argparse
import asyncio
import json
import statistics
import sys
from collections.abc import Iterator
from importlib.metadata import version
from itertools import product
from pathlib import Path

from benchmarks.vllm.load import window
from benchmarks.vllm.pipeline import PARTITION, fill_claim, manifest, serving
from floorplan_core.names import WORKLOAD_LABEL, WORKLOADS
from testbed.api import Object
from testbed.cluster import Cluster, running
from testbed.gpu.cluster import GpuCluster, obstacle
from testbed.shell import unwind_on_signals, wait_for
from testbed.tools import CHAT_MODEL

MODELS = {"compacted": [], "original": [], "fp8": ["--quantization=fp8"]}
"""With the flags that each adds. The last two serve the original's weights."""
_FLAGS = ["--max-num-batched-tokens=2048", "--no-enable-prefix-caching", "--disable-uvicorn-access-log"]
_WARM_UP_S = 3.0
_TRAINING_SMS = 96


def measure(url: str, seconds: float, seed: int) -> dict[str, float]:
    """A server kept full of long prompts, and then the rate at which one chat's answer comes."""
    for role in ("batch", "chat"):
        asyncio.run(window([url], [role], _WARM_UP_S, seed=-1))
    batch, chat = (asyncio.run(window([url], [role], seconds, seed)) for role in ("batch", "chat"))
    return {
        "batch_tokens_a_second": batch["batch_tokens_a_second"],
        "answer_tokens_a_second": round(1000 / chat["between_tokens_p50_ms"], 1),
    }


def ratios(runs: list[Object], model: str = "compacted") -> Object:
    """The model over the original, repeat by repeat."""
    changed, original = ([run for run in runs if run["model"] == name] for name in (model, "original"))
    found = {}
    for figure in ("batch_tokens_a_second", "answer_tokens_a_second"):
        each = [ours[figure] / theirs[figure] for ours, theirs in zip(changed, original, strict=True)]
        found[figure] = {"median": statistics.median(each), "least": min(each), "most": max(each)}
    return found


def _runs(cluster: Cluster, options: argparse.Namespace) -> Iterator[Object]:
    """They take turns alone on the GPU, so they get the same SMs and share any drift of the card."""
    budget = (
        {"targetSpeedup": options.target_speedup}
        if options.target_speedup
        else {"targetFMA": options.target_fma}
    )
    compaction = {**budget, "steps": options.steps, "maxLossIncrease": options.max_loss_increase}
    if not options.target_speedup:  # A budget in time is measured in the Job's own partition.
        compaction["partition"] = PARTITION | {"sms": _TRAINING_SMS}
    for repeat, name in product(range(options.repeats), MODELS):
        if repeat == 0:
            cluster.create(manifest(name, compaction if name == "compacted" else None, _FLAGS + MODELS[name]))
        cluster.patch(WORKLOADS, name, {"spec": {"replicas": 1}})
        status, pod = serving(cluster, name)
        figures = measure(cluster.url(pod, 8000), options.seconds, repeat)
        (held,) = status["assignments"]
        yield {"model": name, "repeat": repeat, **figures, "sms": held["sms"], "result": status.get("model")}
        cluster.patch(WORKLOADS, name, {"spec": {"replicas": 0}})
        wait_for(lambda: not cluster.items("pods", labels=WORKLOAD_LABEL), "the server to stop", timeout=120)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm.compacted", description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file to write")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--target-fma", type=float, default=0.8)
    budget.add_argument("--target-speedup", type=float)
    parser.add_argument("--max-loss-increase", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--data", type=Path, help="a text file, if not Python's manual")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="of each window")
    options = parser.parse_args()
    if reason := obstacle():
        sys.exit(reason)
    unwind_on_signals()
    with running(GpuCluster, 1) as cluster:
        cluster.deploy()
        gpu = wait_for(cluster.healthy_gpu, "a healthy GPU", timeout=120)["spec"]
        fill_claim(cluster, options.data)
        runs = list(_runs(cluster, options))
    result = {
        "gpu": gpu["product"],
        "vllm": version("vllm"),
        "model": CHAT_MODEL,
        "options": {key: value for key, value in vars(options).items() if key != "out"}
        | {"data": options.data and options.data.name},
        "same_sms": all(run["sms"] == runs[0]["sms"] for run in runs),
        "ratios": ratios(runs),
        "fp8_ratios": ratios(runs, "fp8"),
    }
    options.out.write_text(json.dumps({**result, "runs": runs}, indent=1, default=str))
    print(json.dumps(result, indent=1, default=str))


if __name__ == "__main__":
    main()
