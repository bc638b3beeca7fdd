"""What Floorplan itself costs: a cold probe, and the preload library beside a plain MPS client.

Run `python -m benchmarks.overhead` on an idle GPU, with nvcc on PATH.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice, permutations
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Literal

from floorplan_cli.host.reservations import Host
from floorplan_core.api.partition import Partition
from floorplan_node.mps import PIPE_VARIABLE

_PLAIN = "plain MPS"


def _spread(values: list[float]) -> dict[str, float]:
    return {"median": round(median(values), 4), "least": round(min(values), 4), "most": round(max(values), 4)}


def probes(runs: int) -> dict[str, object]:
    """The whole command in a new process, with no cache of ours or of the driver's compiler."""
    seconds, specs = [], []
    for _ in range(runs):
        start = time.monotonic()
        command = [sys.executable, "-m", "floorplan_cli", "probe", "-o", "json"]
        items = json.loads(subprocess.check_output(command, env=os.environ | {"CUDA_CACHE_DISABLE": "1"}))[
            "items"
        ]
        seconds.append((time.monotonic() - start) / len(items))
        specs.append(items[0]["spec"])
    return {
        "product": specs[0]["product"],
        "seconds_a_gpu": _spread(seconds),
        "fingerprints": [spec["fingerprint"] for spec in specs],
        "lone_pair_gpcs": [[pair.get("gpc") for pair in spec["lonePairs"]] for spec in specs],
    }


def _instructions(command: list[str], environment: dict[str, str]) -> dict[str, float]:
    """The CPU instructions of one launch in each file: the median of five processes."""
    traces = [subprocess.check_output([*command, "count"], env=environment, text=True) for _ in range(5)]
    counts = [Counter(Path(line).name for line in trace.splitlines()) for trace in traces]
    return {name: median(count[name] for count in counts) for name in counts[0]}


def _added_percent(launches: list[float], plain: list[float]) -> dict[str, float]:
    added = [100 * (ours / theirs - 1) for ours, theirs in zip(launches, plain, strict=True)]
    return {"mean": round(fmean(added), 2), "standard_error": round(stdev(added) / len(added) ** 0.5, 2)}


def library(runs: int, sms: int | Literal["all"]) -> dict[str, object]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Host().reserve(Partition(sms=sms, memory="4Gi"), "loop") as held,
    ):
        program, target = f"{folder}/loop", held.gpu.compute_capability.replace(".", "")
        subprocess.run(
            ["nvcc", f"-arch=sm_{target}", Path(__file__).with_name("launch_loop.cu"), "-o", program],
            check=True,
        )
        plain = os.environ | {PIPE_VARIABLE: str(held.daemon.pipe), "CUDA_VISIBLE_DEVICES": "0"}
        modes = {_PLAIN: ([program], plain), "Floorplan": ([program], held.environment())}
        if sms != "all":
            modes["own green context"] = ([program, "green"], plain)
        subprocess.check_output(program, env=plain)  # starts the MPS server
        starts: dict[str, list[float]] = {mode: [] for mode in modes}
        launches: dict[str, list[float]] = {mode: [] for mode in modes}
        for order in islice(cycle(permutations(modes)), runs):
            for mode in order:
                command, environment = modes[mode]
                began = time.monotonic()
                first, each = map(float, subprocess.check_output(command, env=environment).split())
                starts[mode].append(1000 * (first - began))
                launches[mode].append(each)
        return {
            mode: {
                "start_ms": _spread(starts[mode]),
                "launch_us": _spread(launches[mode]),
                "added_percent": _added_percent(launches[mode], launches[_PLAIN]),
                "instructions": _instructions(*modes[mode]),
            }
            for mode in modes
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--pairs", type=int, default=50, help="of launch loops, which vary by a few percent")
    options = parser.parse_args()
    if options.runs < 1 or options.pairs < 2:
        parser.error("it needs at least one run and two pairs")
    result = {"probe": probes(options.runs), "library": library(options.pairs, 32)}
    # A tenant with every SM goes through the same wrappers, and gets no green context.
    result["library_on_a_whole_gpu"] = library(options.pairs, "all")
    print(json.dumps(result))
