"""A running PyTorch process moves between sets of SMs, and its results do not change."""

import json
import subprocess
import sys
from ast import literal_eval
from contextlib import ExitStack
from pathlib import Path

import pytest

from floorplan.activity import read_activity
from floorplan.assignment import SLOT_VARIABLE
from floorplan.loans import write_loans
from floorplan.payload import VERIFY_SCRIPT
from floorplan_core.api.partition import Partition
from floorplan_core.placement import carve
from testbed.shell import wait_for
from tests.gpu.lending import Lending
from tests.gpu.support import Talker, python, share_of

pytestmark = pytest.mark.gpu


class Tenant(Talker):
    def __init__(self, environment):
        super().__init__(python("borrower.py"), environment)
        self.node = Lending(Path(environment[SLOT_VARIABLE]))

    def __call__(self, expression):
        return literal_eval(self.ask(expression))


@pytest.fixture(scope="module")
def tenants(gpu, confine):
    pairs = share_of(gpu, 16, 2, max_sms="all")
    shares = {
        "pairs": pairs,
        "aligned": share_of(gpu, 16, 8, max_sms="all"),
        "owner": carve(gpu, [pairs], Partition(sms=16, memory="4Gi", cluster_size=2, lend="WhenIdle")),
    }
    with ExitStack() as stack:
        yield {name: stack.enter_context(Tenant(confine(share))) for name, share in shares.items()}


@pytest.fixture(params=["pairs", "aligned"])
def borrower(request, tenants):
    tenant = tenants[request.param]
    tenant.each = 2 if request.param == "pairs" else 8
    tenant.node.lend()
    tenant.node.resize(tenant.node.own)
    return tenant


def test_kernels_and_graphs_run_on_the_sms_that_are_lent_and_on_no_more(borrower):
    node = borrower.node
    for lent in ([], node.others, node.others[:3], []):
        node.lend(lent)
        expected = 16 + borrower.each * len(lent)
        assert borrower("sms(), sms_in_graph()") == (expected, expected)
        if borrower.each == 8:
            assert borrower("sms(8), sms_in_graph(8)") == (expected, expected)
    node.resize(node.own + node.others[:2])
    assert borrower("sms(), sms_in_graph()") == (16 + 2 * borrower.each,) * 2
    assert not read_activity(node.slot).pinned


def test_barriers_get_the_sms_that_they_were_sized_for(borrower):
    for lent in (borrower.node.others, []):
        borrower.node.lend(lent)
        assert borrower("told, barrier(True), barrier(False)") == (16, True, True)


def test_waits_and_timings_cover_work_on_borrowed_sms(borrower):
    assert borrower("timed_across_a_move()") >= 150
    borrower.node.lend(borrower.node.others)
    assert not borrower("is_waited_for(lambda: None)")
    for wait in ("synchronize", "current_stream().synchronize", "empty_cache"):
        assert borrower(f"is_waited_for(torch.cuda.{wait})"), wait


def test_threads_that_share_a_moving_stream_keep_its_order(borrower):
    assert borrower("from_threads()") == [8000]


@pytest.mark.parametrize("graphed", [False, True])
def test_ten_thousand_changes_of_sms_change_no_bit(tenants, graphed):
    both = tenants["pairs"], tenants["aligned"]
    digests = []
    for changing in (False, True):
        for tenant in both:
            tenant.node.lend()
            tenant.say(f"run(10_000, {graphed}, {changing})")
        digests.append([tenant.hear() for tenant in both])
    assert digests[0] == digests[1]
    for tenant in both:
        activity = read_activity(tenant.node.slot)
        assert (activity.borrowed_seconds.keys(), activity.pinned) == (set(tenant.node.others), False)


def test_an_owners_sms_are_lent_only_while_it_has_no_work_and_its_busy_time_is_counted(tenants):
    borrower, owner = tenants["pairs"], tenants["owner"]
    node = borrower.node
    node.resize(node.own)
    write_loans(node.slot, node.assignment.owner, node.others, {owner.node.slot: owner.node.own})
    everything = 16 + 2 * len(node.others)
    owner("told")
    wait_for(lambda: borrower("sms()") == everything, "the loan")
    before = read_activity(owner.node.slot).busy_seconds
    owner("keep_busy(2)")
    assert [borrower("sms()") for _ in range(5)] == [everything - 16] * 5
    owner("torch.cuda.synchronize()")
    wait_for(lambda: borrower("sms()") == everything, "the loan to come back")
    assert read_activity(owner.node.slot).busy_seconds - before == pytest.approx(2, rel=0.2)


def test_a_burst_of_kernels_runs_on_the_sms_of_a_busy_owner_that_lends_for_bursts(borrower):
    node = borrower.node
    node.lend(when_idle=[node.others], bursts=node.others[:3])
    node.set_busy(0)
    assert borrower("sms_around_a_burst()") == (16, 16 + 3 * borrower.each, 16)


@pytest.mark.parametrize(("sms", "cluster_size", "most"), [(24, 8, "all"), (30, 2, 100)])
def test_verify_finds_right_results_on_every_set_of_sms(gpu, confine, sms, cluster_size, most):
    environment = confine(share_of(gpu, sms, cluster_size, max_sms=most))
    node = Lending(Path(environment[SLOT_VARIABLE]))
    node.lend(node.others[:2], [node.others[2:4], node.others[4:]])
    done = subprocess.run(
        [sys.executable, VERIFY_SCRIPT, "--json"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads(done.stdout)["checks"]
    assert [check["outcome"] for check in checks if check["name"].startswith("borrowing")] == ["passed"] * 4
