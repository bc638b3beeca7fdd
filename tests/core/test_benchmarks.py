"""The placement benchmark's models and its harness. No time is asserted."""

import pytest

from benchmarks.placement import decisions, gaps, packing
from benchmarks.placement.fleets import Request


def sms_granted(scheme, *sizes):
    return [grant and grant.sms for grant in (scheme.grant(Request(size, 2)) for size in sizes)]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([8] * 8, [16] * 7 + [None]), ([48, 32, 32, 8], [60, 32, 32, None]), ([24] * 5, [26] * 4 + [None])],
)
def test_the_mig_model_holds_what_an_h100_does(sizes, expected):
    assert sms_granted(packing.Mig(1), *sizes) == expected


def test_the_mps_model_keeps_a_gpus_shares_equal():
    assert sms_granted(packing.EqualMpsShares(1), 40, 48, 8, 8, 8) == [44, None, 44, 44, None]


@pytest.mark.parametrize("make", dict.fromkeys([*packing.SCHEMES, *gaps.SCHEMES]))
def test_a_release_gives_the_room_back(make):
    scheme = make(1)
    first, _ = scheme.grant(Request(48, 8)), scheme.grant(Request(48, 8))
    assert scheme.grant(Request(48, 8)) is None
    first.release()
    assert scheme.grant(Request(48, 8)) is not None


def test_64_gpus_are_95_percent_held_before_the_first_refusal():
    held = [packing.until_refused(packing.Floorplan(64), seed, churn=0.5, step=1)[0] for seed in range(10)]
    assert sum(held) / (10 * 64 * 132) >= 0.95


def test_on_one_stream_moves_only_put_off_the_first_refusal():
    schemes = packing.Floorplan, gaps.WithMoves
    runs = [[gaps.at_first_refusal(make(2), seed, 0.5, 1) for make in schemes] for seed in range(12)]
    assert any(fixed < moving for fixed, moving in runs)
    assert all(fixed <= moving for fixed, moving in runs)


def test_the_decision_benchmark_fills_its_fleet():
    gpus, seconds = decisions.fill(50, 5, None)
    assert sum(len(gpu.ledger) for gpu in gpus) == len(seconds) == 250
