"""Where a borrower's work goes, against a fake driver."""

import os
import random
import re
import signal
import time

import pytest

from floorplan.activity import ACTIVITY_FILE, read_activity, reset_activity
from floorplan.assignment import NOTES_FILE, Assignment, write_assignment
from floorplan.loans import LOANS_FILE
from floorplan.verify.borrowing import borrowed_sets
from floorplan_core.files.recorded import load_recorded
from testbed.shell import wait_for
from tests.gpu.lending import REREAD_S, Lending
from tests.gpu.support import build_library, share_of

STREAM = 10


@pytest.fixture
def start(client, tmp_path):
    def started(**fields):
        gpu, slot = load_recorded("h100-a").spec, tmp_path / "slot"
        write_assignment(slot, Assignment.of(gpu, share_of(gpu, 16, 2, **fields), "pod-1"))
        reset_activity(slot)
        (tmp_path / NOTES_FILE).touch()
        process = client(FLOORPLAN_SLOT=str(slot))
        assert process("cuda.cuInit(0), call(cuda.cuCtxSetCurrent, 132), get(cuda.cuStreamCreate, 1)") == (
            0,
            0,
            STREAM,
        )
        return process, Lending(slot)

    return started


@pytest.fixture
def borrower(start):
    return start(max_sms="all")


def waits(process):
    return [(int(a), int(b)) for a, b in re.findall(r"(\d+) waits for (\d+)", process.errors())]


def test_kernels_and_graphs_follow_the_loans_and_each_move_waits_for_the_work_before_it(borrower):
    process, node = borrower
    graph = process(f"capture({STREAM})")
    both = f"launch({STREAM}), replay({graph}, {STREAM})"
    assert process(both) == (16, 16)
    node.lend(node.others[:10])
    assert process(both) == (36, 36)
    node.lend(node.others)
    assert process(both) == (132, 132)
    node.lend()
    assert process(both) == (16, 16)
    assert waits(process) == [(36000, STREAM), (132000, 36000), (STREAM, 132000)]
    assert not read_activity(node.slot).pinned


def test_a_tenant_without_max_sms_ignores_loans_and_resizes(start):
    process, node = start()
    node.lend(node.others)
    node.resize(node.own + node.others[:4])
    assert process(f"launch(), launch({STREAM}), fake('greens').value") == (16, 16, 1)


def test_a_wait_goes_to_where_the_work_went_and_a_blocking_copy_comes_after_it(borrower):
    process, node = borrower
    node.lend(node.others)
    assert process("launch()") == 132
    node.lend()
    assert process("call(cuda.cuStreamSynchronize, 0), fake('ran_on').value") == (0, 132)
    assert process("call(cuda.cuMemcpy, 0, 0, 0), fake('ran_on').value") == (0, 16)
    assert waits(process) == [(132000, 1), (1, 132000)]
    process("call(cuda.cuCtxSynchronize_v2, 0)")
    assert "drained 132\n" in process.errors()


def test_through_any_changes_work_runs_only_on_what_is_allowed_and_never_loses_a_standing_loan(borrower):
    process, node = borrower
    graph, rng, exact = process(f"capture({STREAM})"), random.Random(1), 0
    for _ in range(20):
        others = rng.sample(node.others, len(node.others))
        standing, lenders = others[: rng.randrange(20)], [others[20:21], others[21:23], others[23:27]]
        node.lend(standing, lenders)
        for _ in range(4):
            busy = rng.sample(range(3), rng.randrange(4))
            node.set_busy(*busy, pause=0.001)
            allowed = 16 + 2 * len(standing) + sum(2 * len(lenders[n]) for n in range(3) if n not in busy)
            exact += process(f"launch(), replay({graph})") == (allowed, allowed)
    assert exact == 80
    assert process("fake('greens').value") == 10
    assert process(f"call(cuda.cuGraphExecDestroy, {graph}), fake('graphs').value") == (0, 0)


def test_more_lenders_than_places_cost_idle_sms_and_never_a_busy_lenders(borrower):
    process, node = borrower
    lenders = [node.others[2**n : 2 ** (n + 1)] for n in range(5)]
    node.lend(node.others[:1], lenders)
    for idle in range(31, -1, -1):
        node.set_busy(*(n for n in range(5) if not idle >> n & 1), pause=0.001)
        used = (process("launch()") - 18) // 2
        assert used >= 0
        assert used & ~idle == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-4]),
        lambda path: path.write_bytes(path.read_bytes().replace(b",", b",,", 1)),
        lambda path: path.write_bytes(re.sub(rb"groups=\d+,", b"groups=", path.read_bytes())),
        lambda path: path.write_bytes(random.Random(1).randbytes(40000)),
    ],
)
def test_with_its_loans_lost_or_damaged_a_tenant_runs_on_its_own_sms(borrower, damage):
    process, node = borrower
    node.lend(node.others)
    assert process("launch()") == 132
    damage(node.slot / LOANS_FILE)
    time.sleep(REREAD_S)
    assert process("launch()") == 16


@pytest.mark.parametrize("content", [b"", b"\0" * 4096])
def test_a_lender_whose_file_is_damaged_counts_as_busy(borrower, content):
    process, node = borrower
    node.lend(when_idle=[node.others])
    assert process("launch()") == 132
    (node.lenders[0] / ACTIVITY_FILE).write_bytes(content)
    time.sleep(REREAD_S)
    assert process("launch()") == 16


def test_a_burst_runs_on_a_busy_lenders_sms_and_a_step_around_a_long_graph_does_not(borrower):
    process, node = borrower
    short = process(f"capture({STREAM})")
    process("setattr(fake('nodes'), 'value', 64)")
    step = f"[replay({process(f'capture({STREAM})')}), *(launch() for _ in range(32))]"
    for_bursts, only_idle = node.others[:10], node.others[10:]
    node.lend(when_idle=[for_bursts, only_idle], bursts=for_bursts)
    assert process(step) == [132] * 33
    node.set_busy(0, 1)
    assert process(f"{step} + {step}") == [16] * 66
    assert process(f"launch(), replay({short}), launch({STREAM})") == (36, 36, 16)
    assert process(step) == [16] * 33


def test_a_burst_gets_its_sms_though_earlier_loans_have_used_every_place(borrower):
    process, node = borrower
    for count in range(1, 10):
        node.lend(node.others[-count:])
        assert process("launch()") == 16 + 2 * count
    node.lend(when_idle=[node.others], bursts=node.others[:3])
    node.set_busy(0)
    assert process("[launch() for _ in range(40)][-1]") == 22


def test_a_burst_gets_its_sms_for_one_place_when_idle_lenders_have_used_them_all(borrower):
    process, node = borrower
    for_bursts, only_idle = node.others[:1], [node.others[2**n : 2 ** (n + 1)] for n in range(1, 5)]
    node.lend(when_idle=[*only_idle, for_bursts], bursts=for_bursts)

    def launch_beside(idle):
        node.set_busy(*(n for n in range(5) if not idle >> n & 1))
        return process(f"launch({STREAM})")

    for idle in range(1, 10):
        assert launch_beside(idle) == 16 + 4 * idle
    assert process("[launch() for _ in range(50)]") == [52] * 32 + [18] * 18
    for idle in range(2, 10):
        assert launch_beside(idle) == 16 + 4 * idle


def test_a_burst_gets_nothing_that_is_not_lent(borrower):
    process, node = borrower
    node.lend(when_idle=[node.others[:2]], bursts=node.others)
    node.set_busy(0)
    assert process("max(launch() for _ in range(100))") == 20


def test_a_borrower_that_was_stopped_looks_again_before_its_first_launch(borrower):
    process, node = borrower
    node.lend(node.others)
    assert process("launch()") == 132
    os.kill(process.process.pid, signal.SIGSTOP)
    node.lend()
    process.say("launch()")
    os.kill(process.process.pid, signal.SIGCONT)
    assert process.hear() == "16"


@pytest.mark.parametrize(("loan", "window"), [("standing", 1024), ("bursts", 1024), ("when_idle", 32)])
def test_only_a_bounded_number_of_unfinished_kernels_is_on_borrowed_sms(borrower, loan, window):
    process, node = borrower
    node.lend(node.others, [node.others] * (loan != "standing"), node.others * (loan == "bursts"))
    process("setattr(fake('running'), 'value', 1)")
    assert process("[launch() for _ in range(1100)]") == [132] * window + [16] * (1100 - window)
    assert process("setattr(fake('running'), 'value', 0), launch()") == (None, 132)


def test_a_resize_moves_work_but_never_to_fewer_sms_than_the_process_was_told(borrower):
    process, node = borrower
    node.resize(node.own + node.others[:4])
    assert process("launch(), get(cuda.cuDeviceGetAttribute, 16, 0)") == (24, 16)
    node.resize(node.own[:4])
    assert process("launch()") == 24
    (node.slot / "assignment").write_text("nonsense")
    time.sleep(REREAD_S)
    assert process("launch()") == 24


def test_a_process_that_starts_after_a_growth_survives_the_shrink_that_undoes_it(borrower, client):
    _, node = borrower
    node.resize(node.own + node.others[:4])
    late = client(FLOORPLAN_SLOT=str(node.slot))
    late("cuda.cuInit(0), call(cuda.cuCtxSetCurrent, 132), get(cuda.cuStreamCreate, 1)")
    graph = late(f"capture({STREAM})")
    assert late(f"replay({graph}), get(cuda.cuDeviceGetAttribute, 16, 0)") == (24, 16)
    node.resize(node.own)
    assert late(f"call(cuda.cuGraphExecUpdate_v2, {graph}, 0, 0), replay({graph})") == (0, 16)
    assert (node.slot.parent / NOTES_FILE).read_text() == ""


def test_with_no_memory_for_another_context_a_borrower_goes_on_at_home(borrower):
    process, node = borrower
    process("setattr(fake('most_greens'), 'value', 1)")
    node.lend(node.others)
    assert process("launch()") == 16


def test_a_graph_that_the_program_updates_stays_at_home_and_that_is_reported_after_a_move(borrower):
    process, node = borrower
    notes = node.slot.parent / NOTES_FILE
    graph = process(f"capture({STREAM})")
    node.lend(node.others)
    assert process(f"replay({graph}), call(cuda.cuGraphExecUpdate_v2, {graph}, 0, 0)") == (132, 0)
    assert process(f"replay({graph}), launch()") == (16, 132)
    assert (read_activity(node.slot).pinned, notes.read_text()) == (True, "")
    node.lend()
    node.resize(node.others[:8])
    process(f"replay({graph})")
    assert "has work that cannot move" in notes.read_text()


def test_cublas_alone_is_told_the_most_sms(borrower, fake_driver, tmp_path):
    process, _ = borrower
    source = tmp_path / "asks.c"
    source.write_text(
        "int cuDeviceGetAttribute(); int sms() { int n; cuDeviceGetAttribute(&n, 16, 0); return n; }"
    )
    for name, told in (("libcublasLt.so.13", 132), ("libother.so", 16)):
        library = build_library(tmp_path / name, source, fake_driver / "libcuda.so.1")
        assert process(f"ctypes.CDLL('{library}').sms()") == told


def busy_until(slot):
    return int.from_bytes((slot / ACTIVITY_FILE).read_bytes()[8:16], "little")


def test_any_tenant_is_busy_from_its_launch_until_its_work_has_run(start):
    process, node = start()
    before = time.monotonic_ns()
    process("setattr(fake('running'), 'value', 1), launch()")
    assert busy_until(node.slot) > before
    wait_for(lambda: read_activity(node.slot).busy_seconds > 0.05, "busy time")
    process("setattr(fake('running'), 'value', 0)")
    wait_for(lambda: busy_until(node.slot) < time.monotonic_ns() - 10**8, "the tenant to be idle")
    activity = read_activity(node.slot)
    assert activity.busy_seconds < (time.monotonic_ns() - before) / 1e9 - 0.1
    assert activity.borrowed_seconds == {}


def test_a_borrower_counts_its_time_on_each_borrowed_group(borrower):
    process, node = borrower
    node.lend(node.others[:3])
    process("setattr(fake('running'), 'value', 1), launch()")
    wait_for(lambda: read_activity(node.slot).busy_seconds > 0.02, "busy time")
    assert read_activity(node.slot).borrowed_seconds.keys() == set(node.others[:3])


def test_nobody_asks_about_a_stream_while_it_is_captured(start):
    process, _ = start()
    process(f"setattr(fake('running'), 'value', 1), launch({STREAM})")
    process(f"call(cuda.cuStreamBeginCapture_v2, {STREAM}, 0), launch({STREAM})")
    time.sleep(0.05)
    assert process("fake('bad_queries').value") == 0


def test_verify_takes_every_choice_of_idle_lenders():
    loans = {"groups": "1,2,3,4", "lenders": "2", "lender0": "2,4", "lender1": "3,4"}
    found = sorted((sorted(groups), idle) for groups, idle in borrowed_sets({0}, loans))
    assert found == [([1], False), ([1, 2], True), ([1, 2, 3, 4], True), ([1, 3], True)]
