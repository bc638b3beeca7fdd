"""After a cut, makes up for the lost channels by least squares, before any further training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gaugelasso import ranks
from gaugelasso.method.distillation import outputs, positions_in
from gaugelasso.model.transformer import Transformer

TOKENS = 8192
PRIOR_TOKENS = 2
"""The old weights count for as much as this many tokens a feature, so a small sample moves them little."""


@torch.no_grad()
def refit(before: Transformer, after: Transformer, stream_kept: list[int] | None, batch: Tensor) -> None:
    """Changes the matrix that ends each of `after`'s blocks, so that the stream there is nearest `before`'s.

    Blocks are solved in order within one pass, so each also corrects what the earlier ones left over.
    """
    spec, wanted = before.spec, []
    real = slice(None) if spec.outputs else (positions_in(batch, spec) >= 0).flatten()

    def record(writer: Any, stream: Tensor, features: Tensor | None) -> Tensor:
        result: Tensor = type(writer).add_to(writer, stream, features)
        wanted.append(result if stream_kept is None else result[..., stream_kept])
        return result

    def solve(writer: Any, stream: Tensor, features: Tensor | None) -> Tensor:
        add = partial(type(writer).add_to, writer, stream, features)
        error = (wanted.pop(0) - add()).flatten(0, 1)[real]
        inputs = (stream[..., :0] if features is None else features).flatten(0, 1)[real]
        count = inputs.shape[1]
        if writer.bias is not None and writer.bias.requires_grad:
            inputs = F.pad(inputs, (0, 1), value=1)
        gram, moment = (ranks.average((inputs.T @ other).double()) for other in (inputs, error))
        tokens = ranks.average(gram.new_tensor(len(inputs))) * ranks.count()
        gram.diagonal().add_(PRIOR_TOKENS * gram.trace() / tokens + 1e-12)
        change = torch.linalg.solve(gram, moment).T.float()
        writer.weight += change[:, :count]
        if change.shape[1] > count:
            writer.bias += change[:, count]
        result: Tensor = add()
        return result

    for model, step in ((before, record), (after, solve)):
        with _at_each_writer(model, step):
            if spec.outputs:  # The logits of so many tokens would be far larger than all the rest.
                model.hidden(batch.long())
            else:
                outputs(model, batch)


@contextmanager
def _at_each_writer(model: Transformer, step: Callable[..., Tensor]) -> Iterator[None]:
    writers: list[Any] = [m for name, m in model.blocks.named_modules() if name.endswith((".out", ".down"))]
    for writer in writers:
        writer.add_to = partial(step, writer)
    try:
        yield
    finally:
        for writer in writers:
            del writer.add_to
