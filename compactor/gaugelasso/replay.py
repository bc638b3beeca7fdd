"""Repeated work on a GPU as a CUDA graph, which spares the host its launches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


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
