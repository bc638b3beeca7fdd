"""Energy a byte, by NVML's counter for the whole card. `far` shows the most that sides can matter."""

import functools
import math
import time
from collections.abc import Callable, Iterator

import pynvml

from benchmarks.local.cases import work_of
from benchmarks.local.timing import Replay, Row, copies_for, device, synchronize, view
from benchmarks.serving.energy import card_of

_WINDOW_S, _ROUNDS, _BATCH_S = 2.0, 3, 0.01
# The start of a window is left out, while the card's power settles.
_SETTLING = 0.25


def window(replay: Replay, millijoules: Callable[[], int], seconds: float) -> tuple[float, float]:
    """Watts, and seconds a call. The counter moves in steps, so both count from one step to another."""
    steps: list[tuple[float, int, int]] = []
    replays = math.ceil(_BATCH_S / (replay.seconds() * replay.calls))
    start, last, calls = time.perf_counter(), millijoules(), 0
    while (now := time.perf_counter() - start) < seconds:
        replay.start(replays)  # NVML is slow to answer, and the GPU must not idle meanwhile
        if (reading := millijoules()) != last and now > _SETTLING * seconds:
            steps.append((now, reading, calls))
        last, calls = reading, calls + replays * replay.calls
        synchronize()
    if len(steps) < 2:
        raise RuntimeError("NVML's energy counter does not move")
    elapsed, used, done = (end - begin for begin, end in zip(steps[0], steps[-1], strict=True))
    return used / 1000 / elapsed, elapsed / done


def energy(name: str) -> Iterator[Row]:
    counter = functools.partial(pynvml.nvmlDeviceGetTotalEnergyConsumption, card_of(device()))
    work, modes = work_of(name), ["local", "blind", "far"]
    replays = {mode: Replay(work.ours(view(mode)), copies_for(work.bytes)) for mode in modes}
    for turn in range(_ROUNDS):
        for mode in modes[turn:] + modes[:turn]:
            watts, seconds = window(replays[mode], counter, _WINDOW_S)
            yield {
                "kernel": mode,
                "watts": watts,
                "us": 1e6 * seconds,
                "pj_per_byte": 1e12 * watts * seconds / work.bytes,
            }
