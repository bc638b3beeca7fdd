"""The paged cache of keys and values, and the plan that gives each side its share of a decode step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from floorplan.local import _operators, _reference, _tuning
from floorplan.local._layout import (
    PAGE_TOKENS,
    SPAN_TOKENS,
    Plan,
    StoredLayer,
    ceil_div,
    check_dtype,
    check_indices,
    require,
    side_rows,
)
from floorplan.local._memory import FreePages, allocate_plane
from floorplan.local._partition import Sides, first_share, sm_table
from floorplan_core.errors import FloorplanError

# Larger heads do not fit an SM's registers and shared memory.
_WIDEST_HEAD, _WIDEST_LATENT, _WIDEST_POSITION = 256, 512, 64


@dataclass(frozen=True, kw_only=True)
class CacheLayer:
    """The shape of one layer's keys and values."""

    heads: int
    """Key heads. Queries may have any multiple of them."""
    qk: int
    vo: int
    latent: bool = False
    """MLA with absorbed weights: a token's value is the first `vo` numbers of its key, and is stored once."""

    def __post_init__(self) -> None:
        require(self.heads > 0, f"a layer needs at least one head: {self}")
        if self.latent:
            require(
                0 < self.vo <= _WIDEST_LATENT and 0 < self.qk - self.vo <= _WIDEST_POSITION,
                f"vo must be 1 to {_WIDEST_LATENT}, and qk 1 to {_WIDEST_POSITION} more than that: {self}",
            )
        else:
            require(
                0 < self.qk <= _WIDEST_HEAD and 0 < self.vo <= _WIDEST_HEAD,
                f"qk and vo must be 1 to {_WIDEST_HEAD}: {self}",
            )


class PagedCache:
    """Pages of 16 tokens, shared between the sides in proportion to their SMs.

    A page number holds for every layer. Token `t` of page `p` has slot `16 * p + t`.
    """

    _span = SPAN_TOKENS

    def __init__(
        self, layers: Sequence[CacheLayer], pages: int, sides: Sides, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        check_dtype(dtype)
        require(len(layers) > 0 and pages > 0, f"a cache cannot have {len(layers)} layers and {pages} pages")
        self.pages = pages
        self._boundary = first_share(sides, pages)
        self._layers = [self._allocate(layer, sides, dtype) for layer in layers]
        self._free = FreePages(pages, self._boundary)
        self._sm_sides, self._sms = sm_table(sides), len(sides.of_sm)

    def _allocate(self, layer: CacheLayer, sides: Sides, dtype: torch.dtype) -> StoredLayer:
        rows = side_rows(self.pages, self._boundary, layer.heads * PAGE_TOKENS)
        sizes = layer.qk - layer.latent * layer.vo, layer.vo
        keys, values = (allocate_plane(sides, rows, size, dtype) for size in sizes)
        return StoredLayer(keys, values, layer.heads, *sizes, layer.latent, self.pages, self._boundary)

    @property
    def used(self) -> int:
        return sum(self._free.used)

    def grow(self, table: list[int], tokens: int) -> bool:
        """Extends a sequence's page table to hold `tokens`, or leaves it as it is and returns False."""
        free, missing = self._free, ceil_div(tokens, PAGE_TOKENS) - len(table)
        if missing > self.pages - self.used:
            return False
        for _ in range(missing):
            if len(table) * PAGE_TOKENS % self._span:
                side = free.side_of(table[-1])
            else:  # the side that is less full
                side = int(free.used[1] * free.sizes[0] < free.used[0] * free.sizes[1])
            table.append(free.take(side if free.left(side) else 1 - side))
        return True

    def release(self, table: list[int]) -> None:
        """Takes back a table's pages, and empties it."""
        self._free.release(table)
        table.clear()

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor | None = None) -> None:
        """Stores keys [slots, heads, qk] and, unless the layer is latent, values [slots, heads, vo].

        A slot outside the cache, such as -1, is skipped.
        """
        stored = self._layer(layer)
        require((values is None) == stored.latent, "a latent layer takes no values, and any other needs them")
        _check_shape("keys", keys, stored.heads, stored.key_size + stored.latent * stored.value_size)
        if values is None:
            keys, values = keys[..., stored.value_size :], keys[..., : stored.value_size]
        _check_shape("values", values, stored.heads, stored.value_size)
        _operators.write_cache(*stored.keys, *stored.values, slots, keys, values, self.pages, self._boundary)

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of the keys and the values in these slots, for prefill. Unwritten slots hold anything."""
        check_indices("slots", slots, slots.dim(), self._sm_sides)
        return _reference.read(self._layer(layer), slots)

    def decode(self, tables: Tensor, lengths: Tensor) -> "DecodeStep":
        """Plans one step's attention, for all layers. It reads nothing back, so a CUDA graph can hold it.

        `tables` is [sequences, pages], padded with any number. `lengths` counts the new token.
        """
        check_indices("tables", tables, 2, self._sm_sides)
        check_indices("lengths", lengths, 1, self._sm_sides)
        sequences, width = tables.shape
        require(width > 0, "page tables need at least one column")
        require(lengths.shape[0] == sequences, "each page table needs one length")
        heads = min(layer.heads for layer in self._layers)
        split = _tuning.split(sequences, width * PAGE_TOKENS, heads, self._sms, self._span)
        tables = tables.clamp(0, self.pages - 1).int().contiguous()
        lengths = lengths.clamp(0, width * PAGE_TOKENS).int().contiguous()
        return DecodeStep(self, make_plan(tables, lengths, split, self._boundary))

    def _layer(self, layer: int) -> StoredLayer:
        require(
            0 <= layer < len(self._layers), f"the cache has {len(self._layers)} layers, and no layer {layer}"
        )
        return self._layers[layer]


def make_plan(tables: Tensor, lengths: Tensor, split: int, boundary: int) -> Plan:
    """A split belongs to the side of its first page. Each side takes its longest first, for a short tail."""
    side = (tables[:, :: split // PAGE_TOKENS] >= boundary).int()
    starts = torch.arange(0, side.shape[1] * split, split, dtype=torch.int32, device=tables.device)
    tokens = (lengths[:, None] - starts).clamp(max=split)
    side = torch.where(tokens > 0, side, 2)
    queue = (side * split - tokens).flatten().argsort(stable=True).int()
    counts = torch.stack([side == 0, side == 1]).sum((1, 2), dtype=torch.int32)
    return Plan(tables, lengths, queue, counts, split)


class DecodeStep:
    """Attention of one new token a sequence. Made once a step and called once a layer."""

    def __init__(self, cache: PagedCache, plan: Plan) -> None:
        self._cache, self._plan = cache, plan

    def __call__(
        self, layer: int, queries: Tensor, scale: float, window: int | None = None, *, reference: bool = False
    ) -> Tensor:
        """Takes [sequences, query heads, qk] and returns [sequences, query heads, vo].

        Only a sequence's last `window` tokens count. One of length 0 gives zeros.
        """
        cache, plan = self._cache, self._plan
        stored = cache._layer(layer)
        window = plan.tables.shape[1] * PAGE_TOKENS if window is None else window
        if reference:
            _operators.check_decode(stored, plan, queries, window)
            return _reference.decode(stored, plan.tables, plan.lengths, queries, scale, window)
        out: Tensor = _operators.decode_attention(
            queries,
            *stored.keys,
            *stored.values,
            *stored[2:],
            *plan,
            cache._sm_sides,
            cache._sms,
            scale,
            window,
        )
        return out


def _check_shape(name: str, tensor: Tensor, heads: int, size: int) -> None:
    if tensor.shape[1:] != (heads, size):
        raise FloorplanError(f"{name} must be [slots, {heads}, {size}], not {list(tensor.shape)}")
