# mypy: ignore-errors
"""Triton kernels that each pass once over all weights, whatever the number of tensors.

A program handles one tile, described by six numbers: its offset in the flat buffer, the rows and columns
from there to the tensor's edge, the row stride, and the line numbers of its first row and first column.
"""

import triton
import triton.language as tl

TILE_ROWS = tl.constexpr(16)
TILE_COLUMNS = tl.constexpr(128)


@triton.jit
def _locate(tiles):
    tile = tiles + tl.program_id(0) * 6
    row, column = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_COLUMNS)
    has_row, has_column = row < tl.load(tile + 1), column < tl.load(tile + 2)
    at = tl.load(tile) + row[:, None] * tl.load(tile + 3) + column[None, :]
    inside = has_row[:, None] & has_column[None, :]
    return at, inside, tl.load(tile + 4) + row, has_row, tl.load(tile + 5) + column, has_column


@triton.jit
def line_sums(tiles, weights, coefficients, sums, WEIGHTED: tl.constexpr):
    at, inside, rows, has_row, columns, has_column = _locate(tiles)
    w = tl.load(weights + at, inside, 0.0)
    squares = w * w
    if WEIGHTED:
        by_row = tl.load(coefficients + rows, has_row, 0.0)
        squares *= by_row[:, None] + tl.load(coefficients + columns, has_column, 0.0)[None, :]
    tl.atomic_add(sums + rows, tl.sum(squares, 1), has_row, sem="relaxed")
    tl.atomic_add(sums + columns, tl.sum(squares, 0), has_column, sem="relaxed")


@triton.jit
def rescale(tiles, weights, first, second, scales):
    at, inside, rows, has_row, columns, has_column = _locate(tiles)
    by_row = tl.load(scales + rows, has_row, 1.0)
    scale = by_row[:, None] * tl.load(scales + columns, has_column, 1.0)[None, :]
    tl.store(weights + at, tl.load(weights + at, inside) * scale, inside)
    tl.store(first + at, tl.load(first + at, inside) / scale, inside)
    tl.store(second + at, tl.load(second + at, inside) / (scale * scale), inside)


@triton.jit
def adam(
    tiles,
    paces,
    weights,
    gradients,
    first,
    second,
    coefficients,
    gradient_norm,
    learning_rate,
    steps,
    decay,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    IMPLICIT: tl.constexpr,
    COUPLED: tl.constexpr,
):
    at, inside, rows, has_row, columns, has_column = _locate(tiles)
    w = tl.load(weights + at, inside, 0.0)
    g = tl.load(gradients + at, inside, 0.0) / tl.maximum(tl.load(gradient_norm), 1.0)
    if IMPLICIT or COUPLED:
        by_row = tl.load(coefficients + rows, has_row, 0.0)
        c = by_row[:, None] + tl.load(coefficients + columns, has_column, 0.0)[None, :]
    if COUPLED:
        g += c * w
    m = BETA1 * tl.load(first + at, inside, 0.0) + (1 - BETA1) * g
    v = BETA2 * tl.load(second + at, inside, 0.0) + (1 - BETA2) * g * g
    t, rate = tl.load(steps), tl.load(learning_rate)
    stride = rate * tl.load(paces + tl.program_id(0)) / (tl.sqrt(v / (1 - tl.exp(t * tl.log(BETA2)))) + EPS)
    w = w * (1 - rate * decay) - stride * m / (1 - tl.exp(t * tl.log(BETA1)))
    if IMPLICIT:
        w /= 1 + stride * c
    tl.store(weights + at, w, inside)
    tl.store(first + at, m, inside)
    tl.store(second + at, v, inside)
