"""Evaluates each input line, with work that shows where it ran and whether it ran in order."""

import ctypes
import random
import sys
import threading
import time
from pathlib import Path

import torch
from torch.nn import functional

from floorplan.verify.kernels import Kernels
from floorplan.verify.placement import hold
from floorplan.verify.slot import slot

sys.path.append(str(Path(__file__).parents[3]))
from tests.gpu.lending import Lending

kernels = Kernels()
told = torch.cuda.get_device_properties(0).multi_processor_count
torch.manual_seed(1)
start, up, down = (
    torch.randn(shape).cuda().bfloat16() for shape in ((512, 1024), (1024, 4096), (4096, 1024))
)
state, digest, spare = start.clone(), torch.zeros(512, 1024, dtype=torch.int64, device="cuda"), start.clone()
side = torch.cuda.Stream()
graphs = {}


def sms(cluster=1):
    return len(set(hold(kernels, cluster)[:, 0].tolist()))


def sms_in_graph(cluster=1):
    if cluster not in graphs:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            graphs[cluster] = graph, hold(kernels, cluster)
    graph, rows = graphs[cluster]
    graph.replay()
    return len(set(rows[:, 0].tolist()))


def sms_around_a_burst():
    """Those of a long graph, of the kernel that ends a burst, and of the graph again."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(100):
            spare.add_(0)
        rows = hold(kernels)

    def replayed():
        graph.replay()
        return len(set(rows[:, 0].tolist()))

    before = replayed()
    for _ in range(100):
        spare.add_(0)
    return before, sms(), replayed()


def barrier(cooperative):
    """Whether a block on each SM that the process was told of ran while all the others did."""
    rows = torch.zeros(told, 3, dtype=torch.int64, device="cuda")
    kernels.launch("hold", told, rows, 20_000_000, cooperative=cooperative)
    return bool(rows[:, 1].max() < rows[:, 2].min())


def step():
    """Each step reads the last, by two streams, a copy and a memset. A wrong bit stays in the digest."""
    main = torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        spare.copy_(state)
        pointer, size = ctypes.c_size_t(spare.data_ptr()), ctypes.c_size_t(2048)
        assert not kernels._driver.cuMemsetD8Async(pointer, 0, size, ctypes.c_size_t(side.cuda_stream))
        digest.mul_(31).add_(spare.view(torch.int16))
    heads = state.view(1, 512, 8, 128).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    hidden = torch.sin(mixed.transpose(1, 2).reshape(512, 1024) @ up) @ down
    main.wait_stream(side)
    state.copy_(functional.layer_norm(hidden, (1024,)))


def run(steps, graphed, changing):
    """The digest after so many steps. Nothing but the library orders one step after the last."""
    node, rng, work = Lending(slot()), random.Random(2), step
    step()
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        work = graph.replay
    state.copy_(start)
    digest.zero_()
    busy = 0
    for number in range(steps):
        if changing and number % 500 == 0:
            others = rng.sample(node.others, len(node.others))
            node.lend(others[9 : 9 + rng.randrange(len(others) - 9)], [others[:2], others[2:5], others[5:9]])
        if changing:
            busy = (busy + rng.randrange(1, 8)) % 8
            node.set_busy(*(n for n in range(3) if busy >> n & 1), pause=0.00021)
        work()
    assert state.isfinite().all()
    return int(digest.sum())


def timed_across_a_move():
    node, (first, last) = Lending(slot()), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    rows = torch.zeros(1, 3, dtype=torch.int64, device="cuda")
    first.record()
    for lent in (node.others, node.others[:2], []):
        node.lend(lent)
        kernels.launch("hold", 1, rows, 50_000_000)
    last.record()
    last.synchronize()
    return first.elapsed_time(last)


def is_waited_for(wait):
    """Whether `wait` returns only when the default stream's work has run."""
    rows, done = torch.zeros(1, 3, dtype=torch.int64, device="cuda"), torch.cuda.Event()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    kernels.launch("hold", 1, rows, 200_000_000)
    done.record()
    wait()
    return done.query()


def keep_busy(seconds):
    """Queues work that lasts so long, and returns at once."""
    graphs["rows"] = torch.zeros(1, 3, dtype=torch.int64, device="cuda")
    kernels.launch("hold", 1, graphs["rows"], int(seconds * 1e9))


def from_threads(count=2000):
    """Several threads add to one tensor on one stream while it moves."""
    node, total = Lending(slot()), torch.zeros(1 << 22, device="cuda")
    node.lend(when_idle=[node.others])
    threads = [threading.Thread(target=lambda: [total.add_(1) for _ in range(count)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        node.set_busy(0, pause=0.0003)
        node.set_busy(pause=0.0003)
        time.sleep(0)
    return total.unique().tolist()


for line in sys.stdin:
    print(">", repr(eval(line)), flush=True)
