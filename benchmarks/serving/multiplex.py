"""Decode beside prefill, on halves of the SMs: what comes from SM choice, and what from memory.

The weights are random. With the default shapes it needs about 70 GiB while it converts them.
"""

import argparse
import itertools
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch.nn.attention import sdpa_kernel

from floorplan.local import Sides
from floorplan_server.batch import Span
from floorplan_server.lanes import Lane, Split, make_splits
from floorplan_server.loading import choose_device
from floorplan_server.local_cache import LocalCache
from floorplan_server.pages import pages_for
from floorplan_server.runner import Runner
from gaugelasso import Transformer, from_transformers
from gaugelasso.training import ATTENTION


class Window(NamedTuple):
    decode: float
    """Tokens a second, like the next two."""
    prefill: float
    decode_alone: float
    """On the same lane, while the other is idle."""
    longest_ms: float
    """Of a decode step beside prefill. A graph that waited for the other lane would show here."""


def options_of(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.multiplex", description=__doc__)
    parser.add_argument(
        "--model", default=Path(__file__).with_name("qwen3-8b-shapes"), help="its config.json"
    )
    parser.add_argument("--device")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--cached", type=int, default=512, help="tokens of each decoding sequence")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=2.5, help="of each window")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args(arguments)


def prepare(model: Transformer, sides: Sides, options: argparse.Namespace) -> Callable[[Split], Window]:
    """Fills a cache. The result measures one window."""
    lengths = [options.cached + 1] * options.batch + [options.prompt_tokens] * options.prompts
    cache = LocalCache(model.spec, model.embedding.dtype, sides, sum(map(pages_for, lengths)))
    runner, rng, spans = Runner(model, cache, graph_rows=options.batch), random.Random(0), []
    for length in lengths:
        spans.append(Span(rng.choices(range(model.spec.inputs), k=length), 0, []))
        cache.grow(spans[-1].table, length)
    with Lane(model.embedding.device).entered():
        for start in range(0, options.batch, 16):
            runner(spans[start : min(start + 16, options.batch)])
    decodes = [Span(span.tokens[-1:], options.cached, span.table) for span in spans[: options.batch]]

    def window(split: Split) -> Window:
        work = (split.decode, decodes), (split.prefill, spans[options.batch :])
        measured = threading.Event(), threading.Event()

        def step(index: int) -> float:
            start = time.perf_counter()
            with work[index][0].entered():
                runner(work[index][1])
            return time.perf_counter() - start

        def steps(index: int) -> list[float]:
            """A lane that has its figure works on until the other has too."""
            times: list[float] = []
            try:
                while sum(times) < options.seconds:
                    times.append(step(index))
            finally:
                measured[index].set()
            while not measured[1 - index].is_set():
                step(index)
            return times

        def rate(index: int, times: list[float]) -> float:
            return sum(len(span.tokens) for span in work[index][1]) / statistics.fmean(times)

        step(0), step(1)  # captures and compiles
        alone = rate(0, [step(0) for _ in range(10)])
        with ThreadPoolExecutor(2) as pool:
            decode, prefill = pool.map(steps, (0, 1))
        return Window(rate(0, decode), rate(1, prefill), alone, 1000 * max(decode))

    return window


@sdpa_kernel(ATTENTION)
def main(arguments: list[str] | None = None) -> None:
    options = options_of(arguments)
    device, config = choose_device(options.device), transformers.AutoConfig.from_pretrained(options.model)
    with device:
        model = from_transformers(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    model = model.requires_grad_(False).to(device, torch.bfloat16)
    splits = {
        "the driver's": make_splits(device, [0.5], by_topology=False)[0],
        "by topology": make_splits(device, [0.5])[0],
    }
    memories = {
        "side-blind": prepare(model, Sides.blind(device), options),
        "side-local": prepare(model, Sides.measure(device), options),
    }
    cases = list(itertools.product(splits, memories))
    rates: dict[tuple[str, str], list[Window]] = {case: [] for case in cases}
    for turn in range(options.rounds):
        for split, memory in cases[:: -1 if turn % 2 else 1]:
            rates[split, memory].append(memories[memory](splits[split]))

    print(
        torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", f"torch {torch.__version__}"
    )
    figures = "Decode, tokens/s (range) | Prefill | Decode alone | Longest decode step, ms"
    print(f"| Split | Memory | {figures} |\n{'|---' * 6}|")
    for case, rounds in rates.items():
        cells = [
            f"{statistics.median(x):.0f} ({min(x):.0f} to {max(x):.0f})" for x in zip(*rounds, strict=True)
        ]
        print(f"| {' | '.join([*case, *cells])} |")


if __name__ == "__main__":
    main()
