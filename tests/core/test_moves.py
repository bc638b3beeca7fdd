"""Shares that borrow: what they record, and how they are resized and moved."""

import random
from collections import Counter
from itertools import combinations

import pytest

from floorplan_core.placement import Fleet, Shortfall, carve, make_room, resize, with_priority
from tests.core.builders import A100, B200, H100, L4, RECORDED, ask, carve_all, gpu

LAYOUTS = [*RECORDED.values(), B200, A100, L4]
OWNER = "default", "new"


def borrower(sms, cluster_size=8, **fields):
    return ask(sms, cluster_size, **{"max_sms": "all", **fields})


def sides(spec, share):
    return Counter(spec.sides()[sm] for sm in share.sms)


def assert_sound(spec, shares):
    sms = [sm for share in shares for sm in share.sms]
    assert len(set(sms)) == len(sms)
    for share in shares:
        split = getattr(spec.splits, share.split)
        assert sorted(sm for group in share.groups for sm in split[group]) == share.sms


@pytest.mark.parametrize(
    ("request_", "least", "most"),
    [
        (borrower(30), 32, 120),
        (borrower(30, 2), 30, 132),
        (borrower(30, max_sms=47), 32, 40),
        (borrower(30, max_sms=31), 32, 32),
        (borrower(30, max_sms=1000), 32, 120),
    ],
)
def test_the_most_sms_are_whole_groups_that_the_split_has_and_never_under_the_own(request_, least, most):
    share = carve(H100, [], request_)
    assert share.borrowing.wire() == {"maxSMs": most, "leastSMs": least, "priority": "Low"}
    assert [with_priority(share, p).borrowing.priority for p in (-1, 0, 1)] == ["Low", "Low", "Normal"]


@pytest.mark.parametrize("request_", [ask(32), ask(32, lend="Never"), borrower(121, lend="Always")])
def test_a_share_that_is_whole_or_asked_for_no_loans_is_stored_as_it_always_was(request_):
    stored = with_priority(carve(H100, [], request_), 1).wire()
    assert stored.keys() == {"split", "groups", "sms", "memoryBytes", "profile"}


def scattered(spec, rng, most=6):
    """A few tenants among the holes that others have left."""
    held = []
    for _ in range(20):
        affinity = rng.choice(["Spread", "Spread", "OneSide"])
        make = rng.choice([borrower, borrower, borrower, ask])
        share = carve(spec, held, make(rng.randint(1, 24), rng.choice([2, 2, 8]), affinity=affinity))
        assert isinstance(share, Shortfall) or bool(share.affinity) == (
            make is borrower and affinity == "OneSide"
        )
        held += [] if isinstance(share, Shortfall) else [share]
    return rng.sample(held, min(most, len(held)))


def could_be_arranged(spec, held, lifted, new, one_side):
    """By counting alone: on each side, the intact aligned groups and the other free SMs."""
    side_of, busy = spec.sides(), {sm for share in held if share not in lifted for sm in share.sms}
    intact = Counter(side_of[group[0]] for group in spec.splits.aligned if busy.isdisjoint(group))
    free = Counter(side_of[sm] for group in spec.splits.fine if busy.isdisjoint(group) for sm in group)
    if isinstance(new, Shortfall) or new.split == "whole":
        return False
    blocks = [(s, next(iter(sides(spec, s))) if s.affinity else None) for s in lifted]
    for new_side in (0, 1) if one_side else (None,):
        wanted = Counter()
        for share, side in [*blocks, (new, new_side)]:
            wanted[share.split, side] += len(share.sms)
        left = [free[side] - wanted["aligned", side] - wanted["fine", side] for side in (0, 1)]
        groups = [intact[side] - wanted["aligned", side] // 8 for side in (0, 1)]
        usable = sum(min(count, sms // 8) for count, sms in zip(groups, left, strict=True))
        spread = wanted["aligned", None]
        if min(*left, *groups) >= 0 and usable * 8 >= spread and sum(left) >= spread + wanted["fine", None]:
            return True
    return False


def test_the_fewest_borrowers_move_and_keep_their_count_split_and_side():
    rng, moved = random.Random(16), Counter()
    for _ in range(250):
        spec = rng.choice(LAYOUTS)
        held = scattered(spec, rng)
        free = len(spec.sides()) - sum(len(share.sms) for share in held)
        one_side = rng.random() < 0.3
        sms = max(1, free // (1 + one_side) - rng.randint(-2, 14))
        request = ask(sms, rng.choice([2, 8, 8]), affinity="OneSide" if one_side else "Spread")
        borrowers, new = [share for share in held if share.borrowing], carve(spec, [], request)
        sets = (chosen for count in range(len(borrowers) + 1) for chosen in combinations(borrowers, count))
        fewest = next(
            (len(chosen) for chosen in sets if could_be_arranged(spec, held, chosen, new, one_side)), None
        )
        room = make_room(spec, held, request)
        assert (room and len(room.moves)) == fewest
        if room is None:
            continue
        moved[fewest] += 1
        staying = [share for share in held if share not in [move.before for move in room.moves]]
        assert_sound(spec, [*staying, *(move.after for move in room.moves), room.share])
        assert len(room.share.sms) >= sms
        assert not one_side or len(sides(spec, room.share)) == 1
        for before, after in room.moves:
            assert before.borrowing
            assert after.model_copy(update={"groups": before.groups, "sms": before.sms}) == before
            assert len(after.sms) == len(before.sms)
            assert before.affinity is None or sides(spec, after) == sides(spec, before)
    assert min(moved[1], moved[2]) >= 3


def in_every_group(count):
    """Borrowers of 2 SMs, each alone in an aligned group."""
    pairs = carve_all(H100, ask(12, 2), *[borrower(2, 2)] * 4 * count)
    return pairs[1::4]


def test_among_too_many_tenants_to_try_every_choice_none_moves_in_vain():
    held = in_every_group(11)
    assert "32 free" in carve(H100, held, ask(72)).message
    room = make_room(H100, held, ask(72))
    assert len(room.moves) == 5
    moved = [move.before for move in room.moves]
    assert_sound(H100, [*(s for s in held if s not in moved), *(m.after for m in room.moves), room.share])


def test_the_fleet_picks_the_gpu_with_fewest_moves_but_spares_pinned_tenants_and_those_of_other_layouts():
    def chosen(*gpus, **options):
        fleet = Fleet()
        for each in gpus:
            fleet.put(each)
        assert isinstance(fleet.choose(ask(120), OWNER), Shortfall)
        found = fleet.rearrange(ask(120), OWNER, **options)
        return found and (found.gpu.name, len(found.moves))

    two, one = gpu("a", H100, in_every_group(2)), in_every_group(1)
    assert chosen(two, gpu("b", H100, one)) == ("b", 1)
    assert chosen(two, gpu("b", H100, one), usable=lambda gpu: gpu.name == "a") == ("a", 2)
    assert chosen(two, gpu("b", H100.model_copy(update={"pinned": ["id0"]}), one)) == ("a", 2)
    assert chosen(gpu("b", H100, [one[0].model_copy(update={"groups": [900]})])) is None
    assert chosen(gpu("b", H100, [one[0].model_copy(update={"memory_bytes": 80 << 30})])) is None


def test_growing_keeps_every_sm_and_shrinking_gives_back_only_what_was_added():
    rng, outcomes = random.Random(3), Counter()
    for _ in range(100):
        spec, fields = rng.choice(LAYOUTS), {"affinity": rng.choice(["Spread", "OneSide"])}
        others, fields["cluster_size"] = scattered(spec, rng), rng.choice([2, 8])
        first = share = carve(spec, others, borrower(8, **fields))
        for sms in () if isinstance(first, Shortfall) else rng.choices(range(8, 56, 8), k=5):
            sized = resize(spec, [*others, share], share, borrower(sms, **fields))
            outcomes[type(sized)] += 1
            if isinstance(sized, Shortfall):
                assert sms > len(share.sms)
                more = carve(spec, [*others, share], ask(sms - len(share.sms), fields["cluster_size"]))
                assert isinstance(more, Shortfall) or more.split == "whole" or "on its side" in sized.message
                continue
            assert_sound(spec, [*others, sized])
            assert (len(sized.sms), sized.borrowing) == (sms, first.borrowing)
            smaller, larger = sorted((set(share.sms), set(sized.sms)), key=len)
            assert set(first.sms) <= smaller <= larger
            assert fields["affinity"] == "Spread" or len(sides(spec, sized)) == 1
            share = sized
    assert min(outcomes.values()) > 20


@pytest.mark.parametrize("cluster_size", [2, 8])
def test_a_spread_share_stays_balanced_at_every_size(cluster_size):
    share = carve(H100, [], borrower(8, cluster_size))
    for sms in (16, 24, 32, 96, 64, 48, 32):
        share = resize(H100, [share], share, borrower(sms, cluster_size))
        assert abs(sides(H100, share)[0] - sides(H100, share)[1]) <= (8 if sms == 24 else 4)


@pytest.mark.parametrize(
    ("started", "sms", "words"),
    [
        (borrower(32), 24, "started for 32 to 120 SMs, not 24"),
        (borrower(32), 121, "started for 32 to 120 SMs, not 132"),
        (borrower(16, max_sms=30), 30, "started for 16 to 24 SMs, not 32"),
        (ask(32), 40, "not started with maxSMs"),
    ],
)
def test_a_tenant_gets_no_size_that_its_kernels_were_not_sized_for(started, sms, words):
    share = carve(H100, [], started)
    assert words in resize(H100, [share], share, started.model_copy(update={"sms": sms})).message
