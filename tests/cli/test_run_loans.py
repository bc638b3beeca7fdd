"""`run` with tenants that borrow and lend, on the fake host of test_run."""

import json
import os
from types import SimpleNamespace

import pytest

from floorplan.activity import ACTIVITY_FILE
from floorplan.assignment import read_assignment
from floorplan.loans import LOANS_FILE, borrowed_groups
from floorplan_cli.host import accounts
from tests.cli.test_run import RUN, card, host  # noqa: F401
from tests.core.builders import ask
from tests.core.command import floorplan
from tests.node.reporting import report

# ruff: noqa: F811


@pytest.mark.parametrize(("priority", "level"), [(1, "Normal"), (0, "Low"), (-5, "Low")])
def test_the_flags_reach_the_slot(host, tmp_path, priority, level):
    flags = ("--max-sms", 64, "--lend", "Always", "--priority", priority)
    assert floorplan(*RUN, *flags, "--", "sh", "-c", 'cp "$FLOORPLAN_SLOT"/* "$0"', tmp_path).code == 0
    assignment = read_assignment(tmp_path)
    assert (assignment.max_sms, assignment.least_sms, assignment.priority) == (64, 32, level)
    assert len(borrowed_groups(tmp_path)) == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--max-sms", 16), "--max-sms should be at least --sms"),
        (("--max-sms", "lots"), "maxSMs"),
        (("--lend", "Sometimes"), "lend"),
    ],
)
def test_a_bad_flag_is_refused_by_name(host, flags, cause):
    result = floorplan(*RUN, *flags, "true")
    assert (result.code, cause in result.err) == (2, True), result.err


def test_loans_follow_the_tenants_that_start_and_end(host):
    with host.reserve(ask(16, max_sms="all"), "borrower") as borrower:
        alone = set(borrowed_groups(borrower.slot))
        with host.reserve(ask(32), "owner") as owner:
            assert set(borrowed_groups(borrower.slot)) == alone - set(owner.share.groups) != alone
            assert not (owner.slot / LOANS_FILE).exists()
        with host.reserve(ask(32, lend="WhenIdle"), "lender") as lender:
            assert set(borrowed_groups(borrower.slot)) == alone
            assert (borrower.slot / "lender0.activity").samefile(lender.slot / ACTIVITY_FILE)
        assert not list(borrower.slot.glob("lender*"))


def test_the_sms_of_a_killed_launcher_are_lent_again_at_the_next_command(host):
    with host.reserve(ask(16, max_sms="all"), "borrower") as borrower:
        alone = borrowed_groups(borrower.slot)
        with host.reserve(ask(32), "owner") as owner:
            inherited = os.dup(owner.lock)
        assert borrowed_groups(borrower.slot) != alone
        os.close(inherited)
        floorplan("show", "--local")
        assert borrowed_groups(borrower.slot) == alone


def test_loans_are_written_again_only_if_damaged(host):
    with host.reserve(ask(16, max_sms="all"), "borrower") as borrower:
        path = borrower.slot / LOANS_FILE
        with path.open("rb") as first:
            host.topologies()
            assert os.fstat(first.fileno()).st_nlink == 1
            whole = first.read()
        path.write_bytes(whole.replace(b"groups=", b"groups=9,"))
        assert borrowed_groups(borrower.slot) == ()
        host.topologies()
        assert path.read_bytes() == whole


def test_show_gives_busy_time_and_loans_with_each_second_credited_to_the_lender_of_its_time(
    host, card, monkeypatch
):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(accounts, "time", clock)
    card.utilization, card.power_mw = 75, 300_000
    with host.reserve(ask(16, max_sms="all"), "borrower") as borrower:
        groups = borrowed_groups(borrower.slot)
        report(borrower.slot, 10, dict.fromkeys(groups, 10))
        clock.monotonic = lambda: 20.0
        with host.reserve(ask(32, lend="Always"), "lender"):
            report(borrower.slot, 13, dict.fromkeys(groups, 13))
            clock.monotonic = lambda: 30.0
            lines = floorplan("show", "--local").lines
            (gpu,) = json.loads(floorplan("show", "--local", "-o", "json").out)["gpus"]
    assert {
        "75% utilisation, 300 W",
        "up to 120 SMs; busy 13 s of 30; borrowed 1,352 SM-s",
        "lends always; lent 96 SM-s",
    } <= set(lines)
    assert (gpu["utilization"], gpu["powerWatts"]) == (0.75, 300)
    assert [
        (tenant["workload"], *map(tenant.get, ("busySeconds", "borrowedSMSeconds", "lentSMSeconds")))
        for tenant in gpu["tenants"]
    ] == [("borrower", 13, 1352, None), ("lender", None, None, 96)]
