# mypy: ignore-errors
"""The KL divergence between two tensors of logits in Triton, which never stores their probabilities.

A program handles one token, and walks along its vocabulary.
"""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def _forward(got, wanted, found, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    got_top, wanted_top, got_sum, wanted_sum, gap = -1e30, -1e30, 0.0, 0.0, 0.0
    for start in range(0, SIZE, BLOCK):
        at = start + tl.arange(0, BLOCK)
        g = tl.where(at < SIZE, tl.load(got + token * SIZE + at, at < SIZE).to(tl.float32), -1e30)
        w = tl.where(at < SIZE, tl.load(wanted + token * SIZE + at, at < SIZE).to(tl.float32), -1e30)
        # The sums are relative to the largest logit so far, and are rescaled when that grows.
        g_top, w_top = tl.maximum(got_top, tl.max(g)), tl.maximum(wanted_top, tl.max(w))
        weights, fading = tl.exp(w - w_top), tl.exp(wanted_top - w_top)
        got_sum = got_sum * tl.exp(got_top - g_top) + tl.sum(tl.exp(g - g_top))
        wanted_sum = wanted_sum * fading + tl.sum(weights)
        gap = gap * fading + tl.sum(weights * (w - g))
        got_top, wanted_top = g_top, w_top
    got_log, wanted_log = got_top + tl.log(got_sum), wanted_top + tl.log(wanted_sum)
    tl.store(found + 3 * token, gap / wanted_sum + got_log - wanted_log)
    tl.store(found + 3 * token + 1, got_log)
    tl.store(found + 3 * token + 2, wanted_log)


@triton.jit
def _backward(got, wanted, found, scale, gradient, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(got + token * SIZE + at, at < SIZE).to(tl.float32) - tl.load(found + 3 * token + 1)
    w = tl.load(wanted + token * SIZE + at, at < SIZE).to(tl.float32) - tl.load(found + 3 * token + 2)
    tl.store(gradient + token * SIZE + at, (tl.exp(g) - tl.exp(w)) * tl.load(scale), at < SIZE)


class MeanDivergence(torch.autograd.Function):
    """Takes contiguous [tokens, vocabulary] logits. Only the first tensor gets a gradient."""

    @staticmethod
    def forward(context: Any, got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        tokens, size = got.shape
        found = got.new_empty(tokens, 3, dtype=torch.float32)
        _forward[(tokens,)](got, wanted, found, size, BLOCK)
        context.save_for_backward(got, wanted, found)
        return found[:, 0].mean()

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor, None]:
        got, wanted, found = context.saved_tensors
        (tokens, size), gradient = got.shape, torch.empty_like(got)
        _backward[tokens, triton.cdiv(size, BLOCK)](got, wanted, found, scale / tokens, gradient, size, BLOCK)
        return gradient, None
