"""Runs every scene under every mode on GPU 0, which nothing else may be using, and writes JSON and tables."""

import argparse
import asyncio
import json
import tempfile
import uuid
from collections.abc import Iterator
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, get_args

from benchmarks.vllm.load import SCENES, window
from benchmarks.vllm.modes import Launch, modes, servers_of, waves
from benchmarks.vllm.report import headline, tables
from benchmarks.vllm.server import Server, three_billion
from floorplan_cli.host.reservations import Host
from floorplan_core.api.topology import Lend
from floorplan_node.mps import PIPE_VARIABLE

# vLLM's defaults follow the memory that it sees, so every mode is given the same by name. The utilisation
# only has to pass its check of free memory.
_FLAGS = [
    f"--kv-cache-memory-bytes={4 << 30}",
    "--gpu-memory-utilization=0.05",
    "--max-num-batched-tokens=2048",
    "--max-num-seqs=256",
    "--no-enable-prefix-caching",
    "--disable-uvicorn-access-log",
]
_WARM_UP_S = 1.5
# Weights, cache, context and working memory.
_SERVER_BYTES = 12_800 << 20


def _stop(servers: list[Server]) -> None:
    for server in servers:
        server.ask_to_stop()
    for server in servers:
        server.close()


def _measure(
    options: argparse.Namespace, planned: list[dict[str, list[Launch]]], pipe: Path, logs: Path
) -> Iterator[dict[str, Any]]:
    """The modes whose servers fit on the card together take turns, and so share any drift of it."""
    running: dict[tuple[int, Launch], Server] = {}
    try:
        for wave in planned:
            wanted = servers_of(wave)
            _stop([running.pop(key) for key in running.keys() - wanted])
            for index, launch in wanted - running.keys():
                variables = {PIPE_VARIABLE: str(pipe), "CUDA_VISIBLE_DEVICES": "0", **dict(launch.variables)}
                log = logs / f"{uuid.uuid4().hex}.log"
                running[index, launch] = Server([*three_billion(), *_FLAGS], variables, log, launch.prefix)
            for (_, launch), server in running.items():
                if not server.started():
                    raise RuntimeError(
                        f"a server did not start with {launch}:\n{server.process.log()[-5000:]}"
                    )
            urls = {mode: [running[key].url for key in enumerate(wave[mode])] for mode in wave}
            for mode, role in product(wave, ("batch", "chat")):
                asyncio.run(window(urls[mode], [role] * 4, _WARM_UP_S, seed=-1))
            measured: dict[tuple[object, ...], dict[str, float]] = {}
            for repeat, scene, mode in product(range(options.repeats), SCENES, wave):
                # Modes that differ only in servers that the scene leaves idle share a window.
                key = (repeat, scene, *urls[mode][: len(SCENES[scene])])
                if key not in measured:
                    measured[key] = asyncio.run(window(urls[mode], SCENES[scene], options.seconds, repeat))
                yield {"mode": mode, "scene": scene, "repeat": repeat, **measured[key]}
    finally:
        _stop(list(running.values()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results") / "vllm.json")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8.0, help="the length of each window")
    parser.add_argument(
        "--batch-percentage", type=int, nargs="+", default=[25, 50], help="for modes with both MPS settings"
    )
    parser.add_argument(
        "--chat-lends", choices=get_args(Lend), default="Never", help="when it borrows and goes first"
    )
    parser.add_argument(
        "--others-lend", choices=get_args(Lend), default="ForBursts", help="for every other borrower"
    )
    parser.add_argument("--modes", nargs="+", metavar="NAME", help="run only these")
    options = parser.parse_args()
    known = modes(options.batch_percentage, options.chat_lends, options.others_lend)
    if unknown := set(options.modes or []) - known.keys():
        parser.error(f"there is no mode {min(unknown)!r}; choose from {'; '.join(known)}")
    chosen = {mode: launches for mode, launches in known.items() if mode in (options.modes or known)}
    options.out.parent.mkdir(parents=True, exist_ok=True)

    host = Host()
    gpu = host.gpus()[0]
    results: dict[str, Any] = {
        "version": 1,
        "gpu": {"product": gpu.product, "fingerprint": gpu.fingerprint, "driver": gpu.driver_version},
        "vllm": version("vllm"),
        "torch": version("torch"),
        "seconds": options.seconds,
        "lend": {"chat": options.chat_lends, "others": options.others_lend},
        "rows": [],
    }
    daemon = host.daemon(gpu)
    started = daemon.start()
    try:
        with tempfile.TemporaryDirectory() as logs:
            planned = waves(chosen, gpu.memory_bytes // _SERVER_BYTES)
            for row in _measure(options, planned, daemon.pipe, Path(logs)):
                print(json.dumps(row), flush=True)
                results["rows"].append(row)
                options.out.write_text(json.dumps(results).replace('{"mode"', '\n{"mode"') + "\n")
    finally:
        if started:
            daemon.quit()
    print(tables(results), headline(results), sep="\n")


if __name__ == "__main__":
    main()
