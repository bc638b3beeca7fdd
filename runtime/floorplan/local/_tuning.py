"""Every setting that changes only speed. `python -m benchmarks.local --tune` times others beside them.

For usual head sizes each fits its programs on an SM with no spills, and keeps 36 KiB or more of loads in
flight there. An H100's memory calls for about 20. Those for heads of 128 and for 128 rows were timed on one.
"""

from dataclasses import dataclass

from floorplan.local._layout import ceil_div

SHORTEST_SPLIT, USUAL_SPLIT = 64, 512
# Longer items need this many for each program, or the last would keep the others waiting.
_LONG_ITEMS_PER_PROGRAM = 3.5
# The keys that one program writes to the cache.
WRITTEN_ROWS = 16
# Work is cut finer only to keep this share of the programs busy, since each item starts with idle look-ups.
ITEMS_PER_PROGRAM = 0.6
_FEWEST_STEPS, _MOST_SHARES = 8, 8


@dataclass(frozen=True, kw_only=True)
class Tuning:
    columns: int
    """The query heads, or the rows of input, that one item takes."""
    tokens: int = 0
    """The tokens of one turn of attention's loop."""
    warps: int = 4
    stages: int
    """Triton's `num_stages`. The product looks up a flip before each tile, so a prefetch takes two."""
    programs_per_sm: int


def attention(group: int, key_width: int, value_width: int, latent: bool) -> Tuning:
    if latent and group > 32:
        return Tuning(columns=64, tokens=32, warps=8, stages=3, programs_per_sm=1)
    width = key_width + value_width
    tokens = 128 if width <= 128 else 64 if width <= 256 else 32
    return Tuning(
        columns=32 if group > 16 and width > 128 else 16, tokens=tokens, stages=3, programs_per_sm=2
    )


def split(sequences: int, tokens: int, heads: int, sms: int, longest: int) -> int:
    """The tokens of an item. Long ones write fewer partial results, and short ones fill the SMs."""
    size = longest
    while size > SHORTEST_SPLIT:
        wanted = _LONG_ITEMS_PER_PROGRAM if size > USUAL_SPLIT else ITEMS_PER_PROGRAM
        if sequences * heads * ceil_div(tokens, size) >= wanted * 2 * sms:
            break
        size //= 2
    return size


def matmul(rows: int, groups: int) -> Tuning:
    """Groups are uneven, and one that outgrows its tile reads its weights again."""
    likely = rows if groups == 1 else min(rows, 2 * ceil_div(rows, groups))
    if likely <= 32:
        return Tuning(columns=16 if likely <= 16 else 32, stages=5, programs_per_sm=3)
    if likely <= 64:
        return Tuning(columns=64, stages=5, programs_per_sm=2)
    return Tuning(columns=128, stages=7, programs_per_sm=1)


def shares(items: int, steps: int, programs: int) -> int:
    """Into how many parts the inputs are cut, so that a narrow layer still fills the SMs."""
    count = 1
    while (
        count < _MOST_SHARES
        and steps >= 2 * count * _FEWEST_STEPS
        and items * count < ITEMS_PER_PROGRAM * programs
    ):
        count *= 2
    return count
