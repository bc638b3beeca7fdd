"""Loans and moves in the slots of one GPU, as its ledger changes."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from floorplan.activity import ACTIVITY_FILE, read_activity
from floorplan.assignment import ASSIGNMENT_FILE, Assignment, read_assignment, write_assignment
from floorplan.loans import LOANS_FILE, borrowed_groups
from floorplan_core.api.topology import Borrowing
from floorplan_deviceplugin.share import slots
from floorplan_deviceplugin.share.edits import Editor
from floorplan_deviceplugin.share.slots import NotYet, Refused, Slot, follow
from floorplan_node.state import NodeState
from testbed.shell import wait_for
from tests.node.reporting import report
from tests.node.standin_kubelet import Bench
from tests.node.test_slots import start, tenant, use_cuda


@pytest.fixture(scope="module")
def pairs(h100):
    """Disjoint pairs of aligned groups, each with one on either side."""
    side = h100.sides()
    on = [[n for n, sms in enumerate(h100.splits.aligned) if side[sms[0]] == each] for each in (0, 1)]
    return [list(pair) for pair in zip(*on, strict=False)]


def holder(gpu, pod, groups, **changes):
    return tenant(gpu, pod, groups).model_copy(update=changes)


def borrower(gpu, pod, groups, **changes):
    return holder(gpu, pod, groups, borrowing=Borrowing(max_sms=120, least_sms=16), **changes)


def not_lent(gpu, slot):
    return set(range(len(gpu.splits.aligned))) - {*borrowed_groups(slot), *read_assignment(slot).groups}


def inodes(slot):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in slot.iterdir()}


def test_a_newcomers_sms_leave_the_loans_before_it_gets_them_and_return_after_its_last_process(
    state, h100, pairs, monkeypatch
):
    ledger = [borrower(h100, "a", pairs[0])]
    slot, seen = start(state, h100, 0, ledger), []
    assert not_lent(h100, slot) == set()
    monkeypatch.setattr(
        slots,
        "write_assignment",
        lambda *given: (seen.append(not_lent(h100, slot)), write_assignment(*given)),
    )
    with use_cuda(start(state, h100, 1, [*ledger, holder(h100, "b", pairs[1])])):
        follow(state, h100, ledger)
        assert seen == [not_lent(h100, slot)] == [set(pairs[1])]
    follow(state, h100, ledger)
    assert not_lent(h100, slot) == set()


@pytest.mark.parametrize("lend", ["WhenIdle", "ForBursts"])
def test_the_loans_name_the_groups_that_a_burst_may_use(state, h100, pairs, lend):
    ledger = [borrower(h100, "a", pairs[0]), holder(h100, "b", pairs[1], lend=lend)]
    start(state, h100, 0, ledger)
    slot = start(state, h100, 1, ledger[::-1])
    listed = ",".join(map(str, sorted(pairs[1])))
    assert f"lender0={listed}\nbursts={listed * (lend == 'ForBursts')}\n" in (slot / LOANS_FILE).read_text()


def test_a_lender_is_linked_once_it_has_started_and_unchanged_loans_are_left_alone(state, h100, pairs):
    ledger = [borrower(h100, "a", pairs[0]), holder(h100, "b", pairs[1], lend="WhenIdle")]
    slot = start(state, h100, 0, ledger[::-1])
    assert not_lent(h100, slot) == set(pairs[1])
    lender = start(state, h100, 1, ledger)
    assert f"lender0={','.join(map(str, sorted(pairs[1])))}\n" in (slot / LOANS_FILE).read_text()
    before = inodes(slot)
    follow(state, h100, ledger)
    assert inodes(slot) == before
    (slot / "lender0.activity").unlink()
    follow(state, h100, ledger)
    assert (slot / "lender0.activity").samefile(lender / ACTIVITY_FILE)


def test_a_pod_keeps_its_activity_and_the_slots_next_pod_gets_nothing_of_it(state, h100, pairs):
    ledger = [holder(h100, "b", pairs[1], lend="WhenIdle"), borrower(h100, "a", pairs[0])]
    start(state, h100, 1, ledger[:1])
    slot = start(state, h100, 0, ledger)
    report(slot, 5)
    Editor(state).make_folders(h100)
    start(state, h100, 0, ledger)
    assert read_activity(slot).busy_seconds == 5
    start(state, h100, 0, [ledger[0], holder(h100, "next", pairs[0])])
    assert read_activity(slot).busy_seconds == 0
    assert not [*slot.glob(LOANS_FILE), *slot.glob("lender*")]


def test_a_resize_replaces_only_the_assignment_and_the_loans(state, h100, pairs):
    slot = start(state, h100, 0, [borrower(h100, "a", pairs[0])])
    before = inodes(slot)
    with use_cuda(slot):
        follow(state, h100, [borrower(h100, "a", pairs[0] + pairs[1])])
    assert read_assignment(slot).groups == (*pairs[0], *pairs[1])
    assert not set(borrowed_groups(slot)) & set(pairs[1])
    kept = {name for name, (inode, _) in inodes(slot).items() if inode == before[name][0]}
    assert kept >= before.keys() - {ASSIGNMENT_FILE, LOANS_FILE}


@pytest.mark.parametrize("change", [{"groups": [99]}, {"fingerprint": "other"}, {"borrowing": None}, {}])
def test_a_tenant_stays_put_if_its_new_entry_is_not_one_that_it_can_follow(state, h100, pairs, change):
    slot = start(state, h100, 0, [borrower(h100, "a", pairs[0])])
    groups = pairs[1] if change else pairs[1][:1]  # fewer SMs than it started with
    follow(state, h100, [borrower(h100, "a", groups).model_copy(update=change)])
    assert read_assignment(slot).groups == tuple(pairs[0])


def test_tenants_change_places_and_a_newcomer_gets_old_sms_by_one_ledger(state, h100, pairs):
    ledger = [borrower(h100, name, pairs[n]) for n, name in enumerate("abc")]
    folders = [start(state, h100, n, ledger[: n + 1]) for n in range(3)]
    after = [borrower(h100, name, pairs[n]) for name, n in zip("abc", (1, 0, 3), strict=True)]
    with use_cuda(folders[0]), use_cuda(folders[1]), use_cuda(folders[2]):
        folders.append(start(state, h100, 3, [*after, holder(h100, "d", pairs[2])]))
    assert [list(read_assignment(folder).groups) for folder in folders] == [pairs[n] for n in (1, 0, 3, 2)]


def test_a_move_waits_for_a_deleted_pods_process_and_so_does_whoever_comes_behind(state, h100, pairs):
    ledger = [borrower(h100, "a", pairs[0]), holder(h100, "old", pairs[1])]
    slot = start(state, h100, 0, ledger[:1])
    after = [borrower(h100, "a", pairs[1]), holder(h100, "new", pairs[0])]
    with use_cuda(start(state, h100, 1, ledger)), pytest.raises(NotYet, match="uid-a has yet to leave"):
        start(state, h100, 2, after)
    assert list(read_assignment(slot).groups) == pairs[0]
    start(state, h100, 2, after)
    assert list(read_assignment(slot).groups) == pairs[1]


def test_a_tenant_of_an_earlier_plugin_is_never_moved_and_never_looks_idle(state, h100, pairs):
    old = Slot(h100.uuid, 0).folder(state)
    write_assignment(old, Assignment.of(h100, holder(h100, "old", pairs[0]), "uid-old"))
    Editor(state).make_folders(h100)
    start(state, h100, 0, [borrower(h100, "old", pairs[0], lend="WhenIdle")])
    slot = start(
        state, h100, 1, [borrower(h100, "old", pairs[0], lend="WhenIdle"), borrower(h100, "a", pairs[1])]
    )
    assert "lenders=1" in (slot / LOANS_FILE).read_text()
    assert not [*slot.glob("lender*"), *old.glob(LOANS_FILE)]
    follow(state, h100, [borrower(h100, "old", pairs[2])])
    assert list(read_assignment(old).groups) == pairs[0]


def test_nothing_is_lent_beside_a_process_whose_assignment_is_damaged(state, h100, pairs):
    ledger = [borrower(h100, "a", pairs[0]), holder(h100, "b", pairs[1])]
    slot, other = start(state, h100, 0, ledger[:1]), start(state, h100, 1, ledger)
    (other / ASSIGNMENT_FILE).write_text("")
    with use_cuda(other):
        follow(state, h100, ledger[:1])
    assert borrowed_groups(slot) == ()


@pytest.mark.parametrize(("affinity", "sides"), [("OneSide", {1}), (None, {0, 1})])
def test_only_a_tenant_that_asked_for_one_side_borrows_on_it_alone(state, h100, pairs, affinity, sides):
    slot = start(state, h100, 0, [borrower(h100, "a", [pairs[0][1], pairs[1][1]], affinity=affinity)])
    assert {h100.sides()[h100.splits.aligned[group][0]] for group in borrowed_groups(slot)} == sides


def test_a_plugin_that_starts_catches_up_follows_the_ledger_and_repairs_loans(state, h100, pairs):
    slot = start(state, h100, 0, [borrower(h100, "a", pairs[0])])
    with contextlib.closing(Bench(state, [h100])) as bench:
        for groups in (pairs[1], pairs[1] + pairs[2]):
            bench.ledger = [borrower(h100, "a", groups)]
            wait_for(lambda groups=groups: list(read_assignment(slot).groups) == groups, "the move")
        (slot / LOANS_FILE).write_text("torn")
        wait_for(lambda: borrowed_groups(slot), "the repair")


steps = st.tuples(st.sampled_from(["start", "start", "move", "delete", "exit"]), *[st.integers(0, 3)] * 2)


@seed(16)
@settings(max_examples=25, deadline=None, database=None)
@given(st.lists(steps, min_size=12, max_size=24))
def test_no_process_holds_or_borrows_an_sm_of_another_that_does_not_lend(h100, pairs, script):
    ledger, processes = {}, {}
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as locks:
        state = NodeState(Path(root))
        for serial, (action, number, place) in enumerate(script):
            there = next((n for n, entry in ledger.items() if entry.groups == pairs[place]), None)
            if action == "start" and number not in ledger and there is None:
                ledger[number] = borrower(h100, f"p{serial}", pairs[place])
                with contextlib.suppress(Refused):
                    slot = start(state, h100, number, [*ledger.values()])
                    processes[slot] = locks.enter_context(use_cuda(slot))
            elif action == "move" and number in ledger:
                if there is not None:
                    ledger[there] = borrower(h100, ledger[there].pod, ledger[number].groups)
                ledger[number] = borrower(h100, ledger[number].pod, pairs[place])
            elif action == "delete":
                ledger.pop(number, None)
            elif action == "exit" and processes:
                processes.pop(next(iter(processes))).close()
            follow(state, h100, [*ledger.values()])
            held = [group for slot in processes for group in read_assignment(slot).groups]
            assert len(held) == len(set(held))
            assert not set(held) & {group for slot in processes for group in borrowed_groups(slot)}
