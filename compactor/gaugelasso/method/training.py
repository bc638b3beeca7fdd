"""The training loop. On one GPU a whole step is replayed as a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gaugelasso import ranks
from gaugelasso.devices import is_ampere_or_later
from gaugelasso.method.lasso import GaugeLasso
from gaugelasso.method.state import Progress
from gaugelasso.model.transformer import Transformer

Loss = Callable[[Transformer, Tensor], Tensor]

# cuDNN's attention is left out: it compiles a plan for each new shape, and shapes keep changing.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def mixed_precision(device: torch.device) -> Iterator[None]:
    """bf16 on GPUs that have it; float32 elsewhere."""
    enabled = is_ampere_or_later(device)
    with torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False), sdpa_kernel(ATTENTION):
        yield


class Replayed:
    """Runs `work(batch)` eagerly the first time for each revision, and from then on as a graph."""

    def __init__(self, work: Callable[[Tensor], object]) -> None:
        self._work = work
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Stale graphs are kept. They hold the memory pool that all share, and in later releases of PyTorch
        # a graph that is freed takes its stream's cuBLAS workspace along, which the newest one still uses.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._batch = torch.empty(0)
        self._warm: object = None
        self._captured: object = None

    def __call__(self, batch: Tensor, revision: int = 0) -> None:
        key = revision, batch.shape
        if key != self._warm:
            self._warm = key
            with self._aside():
                self._work(batch)
            return
        if key != self._captured:
            self._captured, self._batch, graph = key, batch.clone(), torch.cuda.CUDAGraph()
            with self._aside():
                graph.capture_begin(pool=self._graphs[0].pool() if self._graphs else None)
                try:
                    self._work(self._batch)
                finally:
                    graph.capture_end()
            self._graphs.append(graph)
        self._batch.copy_(batch)
        self._graphs[-1].replay()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)


def train(
    lasso: GaugeLasso, loss: Loss, batches: Callable[[int], Tensor], *, graphs: bool = True
) -> Iterator[Progress]:
    """Runs the rest of the schedule, yielding at each inspection, when a checkpoint may be taken.

    `batches(step)` returns a tensor on the model's device. With `graphs`, `loss` must not wait for the
    device (no `.item()`, no boolean indexing).
    """
    device = lasso.adam.device

    def measure(model: Transformer, batch: Tensor) -> Tensor:
        with mixed_precision(device):
            return loss(model, batch)

    def work(batch: Tensor) -> None:
        value = measure(lasso.model, batch)
        parameters = list(lasso.adam.parameters.values())
        lasso.update(value.detach(), torch.autograd.grad(value, parameters, allow_unused=True))

    replayed = Replayed(work) if graphs and device.type == "cuda" and ranks.count() == 1 else None
    while not lasso.done:
        batch = batches(lasso.state.step)
        if replayed:
            replayed(batch, lasso.revision)
        else:
            work(batch)
        if progress := lasso.advance(lambda model, batch=batch: measure(model, batch)):  # type: ignore[misc]
            yield progress
