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
from gaugelasso.replay import Replayed

Loss = Callable[[Transformer, Tensor], Tensor]

# cuDNN's attention is left out: it compiles a plan for each new shape, and shapes keep changing.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def mixed_precision(device: torch.device) -> Iterator[None]:
    """bf16 on GPUs that have it; float32 elsewhere."""
    enabled = is_ampere_or_later(device)
    with torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False), sdpa_kernel(ATTENTION):
        yield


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
