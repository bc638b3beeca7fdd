"""Where side-local data lies.

Memory changes side every 4 KiB chunk, and of each aligned pair of chunks one is on each side. So each side
has a linear address space, whose chunk `i` is in pair `i`; one bit a pair, its flip, says which of the two.
Any flips at all give every address a place of its own, so wrong ones cost only speed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from floorplan_core.errors import FloorplanError

CHUNK_BYTES = 4096
PAIR_BYTES = 2 * CHUNK_BYTES
CHUNK_ELEMENTS = CHUNK_BYTES // 2
INDEX_TYPES = (torch.int32, torch.int64)

PAGE_TOKENS = 16
# A sequence stays on one side for this many tokens, and no item of attention is longer.
SPAN_TOKENS = 2048
# Weights lie in tiles of this many outputs by this many inputs.
TILE_OUTPUTS = 64
TILE_INPUTS = 128


def require(condition: bool, message: str) -> None:
    if not condition:
        raise FloorplanError(message)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded(size: int) -> int:
    """The next power of two that a matrix instruction can take."""
    return max(16, 1 << (size - 1).bit_length())


def pairs_for(rows: int, width: int) -> int:
    """How many pairs hold this many rows on each side. A multiple of 4, so that flips fill whole words."""
    pairs = 4 * ceil_div(rows * width, 4 * CHUNK_ELEMENTS)
    require(
        2 * pairs * CHUNK_ELEMENTS // width < 2**31, f"{rows} rows a side are more than 32 bits can index"
    )
    return pairs


class Plane(NamedTuple):
    """A matrix on each side, whose width is a power of two, so that no row lies in two chunks."""

    data: Tensor
    """[pairs, 2, rows a chunk, width]"""
    flips: Tensor
    """[pairs] of int8: the side of each pair's first chunk. Once data is stored they must not change."""

    @property
    def width(self) -> int:
        return self.data.shape[3]

    @property
    def rows(self) -> Tensor:
        """Both sides' rows, as they lie in memory."""
        return self.data.view(-1, self.width)

    def locate(self, side: Tensor | int, row: Tensor) -> Tensor:
        """Where in `rows` these rows of a side are."""
        per_chunk = self.data.shape[2]
        pair = row // per_chunk
        return (2 * pair + ((self.flips[pair] ^ side) & 1)) * per_chunk + row % per_chunk

    def check(self, rows: int, size: int, like: Tensor) -> None:
        """Kernels rely on this for their bounds."""
        data, flips = self
        width = padded(size)
        require(
            data.shape == (len(flips), 2, CHUNK_ELEMENTS // width, width)
            and width <= CHUNK_ELEMENTS
            and data.is_contiguous()
            and flips.is_contiguous()
            and len(flips) >= pairs_for(rows, width),
            f"side-local memory of shape {list(data.shape)} does not hold {rows} rows of {size} on a side",
        )
        require(
            (data.dtype, data.device) == (like.dtype, like.device),
            f"the input is {like.dtype} on {like.device}, and the stored data {data.dtype} on {data.device}",
        )
        check_dtype(data.dtype)
        check_indices("flips", flips, 1, like, (torch.int8,))


class StoredLayer(NamedTuple):
    """One layer of a cache. Pages below `boundary` are on side 0.

    In a latent layer, `keys` holds only what a key has beyond its value, and `key_size` counts only that.
    """

    keys: Plane
    values: Plane
    heads: int
    key_size: int
    value_size: int
    latent: bool
    pages: int
    boundary: int

    def locate(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The rows [..., heads] of the slots' keys, and those of their values."""
        slots = slots[..., None].long()
        page = slots // PAGE_TOKENS
        side = (page >= self.boundary).long()
        first = (page - side * self.boundary) * self.heads + torch.arange(self.heads, device=slots.device)
        row = first * PAGE_TOKENS + slots % PAGE_TOKENS
        return self.keys.locate(side, row), self.values.locate(side, row)

    def check(self, like: Tensor) -> None:
        require(
            min(self.heads, self.key_size, self.value_size, self.pages) > 0,
            "a cache needs at least one head, page and dimension",
        )
        rows = side_rows(self.pages, self.boundary, self.heads * PAGE_TOKENS)
        self.keys.check(rows, self.key_size, like)
        self.values.check(rows, self.value_size, like)


class Plan(NamedTuple):
    """One step's work. An entry is `sequence * splits + split`, where a split is `split` tokens."""

    tables: Tensor
    lengths: Tensor
    queue: Tensor
    """Side 0's entries, then side 1's, then those with no tokens."""
    counts: Tensor
    """How many entries each side has."""
    split: int


class StoredWeights(NamedTuple):
    """In every group, the blocks of outputs below `boundary` are on side 0, so routing cannot skew it."""

    plane: Plane
    groups: int
    outputs: int
    inputs: int
    boundary: int

    def locate(self, group: int) -> Tensor:
        """The rows [padded outputs, steps] that hold a group's matrix."""
        steps = ceil_div(self.inputs, TILE_INPUTS)
        parts = []
        for side, blocks in enumerate((self.boundary, ceil_div(self.outputs, TILE_OUTPUTS) - self.boundary)):
            count = blocks * steps * TILE_OUTPUTS
            row = torch.arange(group * count, (group + 1) * count, device=self.plane.data.device)
            parts.append(self.plane.locate(side, row).view(blocks, steps, TILE_OUTPUTS))
        return torch.cat(parts).transpose(1, 2).flatten(0, 1)

    def check(self, like: Tensor) -> None:
        require(min(self.groups, self.outputs, self.inputs) > 0, "weights may not be empty")
        self.plane.check(
            weight_rows(self.groups, self.outputs, self.inputs, self.boundary), TILE_INPUTS, like
        )


def side_rows(units: int, boundary: int, rows_each: int) -> int:
    """The rows of the fuller side."""
    require(0 <= boundary <= units, f"side 0 cannot hold {boundary} of {units}")
    return max(boundary, units - boundary) * rows_each


def weight_rows(groups: int, outputs: int, inputs: int, boundary: int) -> int:
    rows_each = groups * ceil_div(inputs, TILE_INPUTS) * TILE_OUTPUTS
    return side_rows(ceil_div(outputs, TILE_OUTPUTS), boundary, rows_each)


def check_dtype(dtype: torch.dtype) -> None:
    require(dtype in (torch.bfloat16, torch.float16), f"only bfloat16 and float16 are supported, not {dtype}")


def check_indices(
    name: str, tensor: Tensor, dims: int, like: Tensor, dtypes: tuple[torch.dtype, ...] = INDEX_TYPES
) -> None:
    require(
        tensor.dim() == dims and tensor.dtype in dtypes and tensor.device == like.device,
        f"{name} must be a {dims}-D tensor of {' or '.join(map(str, dtypes))} on {like.device}, "
        f"not {list(tensor.shape)} of {tensor.dtype} on {tensor.device}",
    )
