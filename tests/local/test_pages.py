"""The page arithmetic and the split of work between the sides."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from floorplan.local import CacheLayer, PagedCache, Pool, Weights, _memory
from floorplan.local._cache import make_plan
from floorplan.local._layout import SPAN_TOKENS
from floorplan_core.errors import FloorplanError
from tests.local.support import sides_of, slots_of

quickly = settings(max_examples=25, deadline=None, derandomize=True)
SMALL = CacheLayer(heads=1, qk=16, vo=16)
PARTITIONS = [(66, 66), (60, 72), (8, 24), (56, 0), (0, 3)]


def true_side(address):
    """As measured on an H100, with bit 23 for the bit of each frame."""
    return sum(address >> bit for bit in (12, 13, 16, 17, 19, 23)) % 2


@pytest.fixture
def h100_memory(monkeypatch):
    def flips(memory, _):
        return true_side(memory.data_ptr() + torch.arange(0, len(memory), 8192)).to(torch.int8)

    monkeypatch.setattr(_memory, "learn_flips", flips)


def sides_of_rows(plane, rows):
    return true_side(plane.data.data_ptr() + rows * plane.width * 2)


@pytest.mark.parametrize("counts", PARTITIONS)
@pytest.mark.parametrize(
    "layer", [CacheLayer(heads=3, qk=128, vo=40), CacheLayer(heads=1, qk=576, vo=512, latent=True)]
)
def test_every_row_of_a_page_has_a_place_of_its_own_on_the_pages_side(h100_memory, counts, layer):
    stored = PagedCache([layer], 33, sides_of(*counts))._layer(0)
    slots = torch.arange(33 * 16)
    wanted = (slots // 16 >= round(33 * counts[0] / sum(counts))).long()[:, None]
    for plane, rows in zip((stored.keys, stored.values), stored.locate(slots), strict=True):
        assert len(rows.unique()) == rows.numel()
        assert (sides_of_rows(plane, rows) == wanted).all()


@pytest.mark.parametrize("counts", PARTITIONS)
def test_every_groups_outputs_are_shared_as_the_sms_are(h100_memory, counts):
    stored = Weights(torch.zeros(3, 11 * 64, 300, dtype=torch.float16), sides_of(*counts))._stored
    rows = torch.stack([stored.locate(group) for group in range(3)])
    wanted = (torch.arange(11 * 64) // 64 >= round(11 * counts[0] / sum(counts))).long()[:, None]
    assert len(rows.unique()) == rows.numel()
    assert (sides_of_rows(stored.plane, rows) == wanted).all()


def test_a_pool_hands_out_each_page_once_from_the_side_asked_for(h100_memory):
    pool = Pool(1 << 20, sides_of(1, 1))
    taken = [pool.take(128, side) for side in (0, 1)]
    assert sorted(taken[0] + taken[1]) == list(range(256))
    for side, pages in enumerate(taken):
        assert {(true_side(pool.memory[page].data_ptr()), pool.side_of(page)) for page in pages} == {
            (side, side)
        }
    pool.release(taken[1][5:8])
    with pytest.raises(FloorplanError, match="side 0 has 0 free"):
        pool.take(1, 0)
    with pytest.raises(FloorplanError, match="in use"):
        pool.release([taken[0][0], taken[1][5]])
    assert pool.take(3, 1) == taken[1][5:8]
    pool.release(taken[0])  # The refused call released none of them.


@quickly
@given(
    st.sampled_from(PARTITIONS), st.lists(st.tuples(st.integers(0, 3), st.integers(-300, 900)), max_size=30)
)
def test_no_page_is_given_twice_or_lost(counts, steps):
    cache, tables = PagedCache([SMALL], 100, sides_of(*counts)), [[], [], [], []]
    for index, tokens in steps:
        table, before = tables[index], list(tables[index])
        if tokens < 0:
            cache.release(table)
        else:
            pages = max(len(before), -(-tokens // 16))
            fits = pages - len(before) <= 100 - cache.used
            assert cache.grow(table, tokens) == fits
            assert (len(table), table[: len(before)]) == (pages if fits else len(before), before)
        held = [page for each in tables for page in each]
        assert len(held) == len(set(held) & set(range(100))) == cache.used


@pytest.mark.parametrize("counts", PARTITIONS)
@pytest.mark.parametrize("lengths", [[32768], [512] * 128, [100 + 61 * i for i in range(33)]], ids=len)
@pytest.mark.parametrize("span", [512, SPAN_TOKENS], ids=["the server's", "default"])
def test_each_side_gets_work_in_proportion_to_its_sms_and_all_of_it_is_local(
    monkeypatch, span, counts, lengths
):
    monkeypatch.setattr(PagedCache, "_span", span)
    cache, tables = PagedCache([SMALL], 6000, sides_of(*counts)), [[] for _ in lengths]
    for table, length in zip(tables, lengths, strict=True):
        cache.grow(table, length)
    width = max(map(len, tables))
    padded = torch.tensor([table + [0] * (width - len(table)) for table in tables])
    plan = cache.decode(padded, torch.tensor(lengths))._plan
    splits, tokens = len(plan.queue) // len(lengths), [0, 0]
    for side, entries in enumerate(plan.queue[: plan.counts.sum()].split(plan.counts.tolist())):
        for sequence, split in (divmod(entry, splits) for entry in entries.tolist()):
            slots = slots_of(tables[sequence], lengths[sequence])[split * plan.split :][: plan.split]
            assert ((slots // 16 >= cache._boundary) == side).all()
            tokens[side] += len(slots)
    assert sum(tokens) == sum(lengths)
    assert abs(tokens[0] - sum(lengths) * counts[0] / sum(counts)) <= span


@quickly
@given(
    st.lists(st.integers(0, 320), min_size=1, max_size=7), st.sampled_from([64, 128, 512]), st.integers(0, 9)
)
def test_a_plan_queues_each_split_with_tokens_once_and_the_longest_first(lengths, split, boundary):
    tables = torch.arange(20 * len(lengths)).view(-1, 20) * 7 % 9
    plan = make_plan(tables, torch.tensor(lengths), split, boundary)
    wanted = [[], []]
    for entry, (sequence, start) in enumerate(
        (i, at) for i in range(len(lengths)) for at in range(0, 320, split)
    ):
        if start < lengths[sequence]:
            wanted[int(tables[sequence, start // 16] >= boundary)].append(
                (-min(split, lengths[sequence] - start), entry)
            )
    assert plan.counts.tolist() == [len(side) for side in wanted]
    assert plan.queue[: plan.counts.sum()].tolist() == [entry for side in wanted for _, entry in sorted(side)]
