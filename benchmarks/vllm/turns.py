"""Servers that take short turns under the same traffic, so that the host's drift falls on all alike."""

import asyncio
import statistics
from collections.abc import Callable, Iterator, Mapping

from benchmarks.vllm.load import window
from testbed.api import Object

FIGURES = ("batch_tokens_a_second", "answer_tokens_a_second")
_WARM_UP_S = 3.0
# The driver reports the busy share of a period that has passed, so the first readings are of the idle GPU.
_SETTLED_S, _READING_S = 1.5, 0.1


async def _warm_up(urls: list[str]) -> None:
    for role in ("batch", "chat"):
        await window(urls, [role] * len(urls), _WARM_UP_S, seed=-1)


async def _turn(url: str, seconds: float, seed: int, gpu_busy: Callable[[], float]) -> Object:
    """A server kept full of long prompts, and then the rate at which one chat's answer comes."""
    batch = asyncio.create_task(window([url], ["batch"], seconds, seed))
    await asyncio.sleep(_SETTLED_S)
    busy = [gpu_busy()]
    while not (await asyncio.wait([batch], timeout=_READING_S))[0]:
        busy.append(gpu_busy())
    chat = await window([url], ["chat"], seconds, seed)
    return {
        "batch_tokens_a_second": batch.result()["batch_tokens_a_second"],
        "batch_gpu_busy_percent": statistics.median(busy),
        "answer_tokens_a_second": round(1000 / chat["between_tokens_p50_ms"], 1),
    }


def take_turns(
    urls: Mapping[str, str], repeats: int, seconds: float, gpu_busy: Callable[[], float]
) -> Iterator[Object]:
    """Another model goes first in each repeat. `gpu_busy` reads the percentage of time that kernels ran."""
    asyncio.run(_warm_up(list(urls.values())))
    names = list(urls)
    for repeat in range(repeats):
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            yield {"model": name, "repeat": repeat} | asyncio.run(
                _turn(urls[name], seconds, repeat, gpu_busy)
            )


def ratios(runs: list[Object], model: str) -> Object:
    """The model over the original, repeat by repeat."""
    changed, original = ([run for run in runs if run["model"] == name] for name in (model, "original"))
    found = {}
    for figure in FIGURES:
        each = [ours[figure] / theirs[figure] for ours, theirs in zip(changed, original, strict=True)]
        found[figure] = {"median": statistics.median(each), "least": min(each), "most": max(each)}
    return found
