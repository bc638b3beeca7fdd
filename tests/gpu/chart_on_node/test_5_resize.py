"""Unmodified vLLM borrows, yields to a late tenant, is resized and borrows for bursts, while it answers."""

import time
from pathlib import Path

import pytest

from benchmarks.vllm.server import SERVE
from floorplan.activity import ACTIVITY_FILE, read_activity
from floorplan.assignment import CONTAINER_SLOT, read_assignment
from floorplan.loans import LOANS_FILE, borrowed_groups
from floorplan_core.names import WORKLOADS
from testbed.gpu.hostimage import MODEL
from testbed.shell import wait_for
from tests.gpu.chart_on_node.pods import COMPILED_ONCE, IDLE, START_S, create, ready_pod, remove
from tests.gpu.chart_on_node.test_1_vllm import asked_all_along
from tests.gpu.support import need_module

pytestmark = pytest.mark.gpu


def seen_by(cluster, marker, path):
    """A path in the container that has a process whose command line holds `marker`."""
    return Path(f"/proc/{cluster.nodes['node1'].pod_processes(marker)[0]}/root{path}")


def see_only_bursts_borrow(slot, lender):
    """Prompts run on the one group of a busy lender, and decoding does not."""
    (group,) = read_assignment(lender).groups
    assert f"lenders=1\nlender0={group}\nbursts={group}\n" in (slot / LOANS_FILE).read_text()
    assert (slot / "lender0.activity").samefile(lender / ACTIVITY_FILE)
    # The lender runs no CUDA, so it is marked busy by hand, in the writable mount beside its slot.
    with (lender.parent / ACTIVITY_FILE).open("r+b") as file:
        file.seek(8)
        file.write(b"\xff" * 8)

    def seconds():
        activity = read_activity(slot)
        there = activity.borrowed_seconds.get(group, 0)
        return {"off": activity.busy_seconds - there, "on": there}

    def see_work(where):
        enough = seconds()[where] + 0.1
        wait_for(lambda: seconds()[where] > enough, f"work {where} the busy lender's SMs", 30, 0.05)

    # In this order, since work from before the lender was busy must not pass for a burst.
    see_work("off")
    see_work("on")


def test_no_request_fails_while_a_borrower_yields_and_is_resized(cluster, gpu):
    need_module("vllm")
    probe = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1}
    container = {"readinessProbe": probe, "env": COMPILED_ONCE}
    create(cluster, "elastic", ["python", *SERVE, MODEL], container, sms=32, maxSMs="all", memory="8Gi")
    pod = ready_pod(cluster, "elastic", timeout=START_S)
    slot = seen_by(cluster, SERVE[1], CONTAINER_SLOT)

    def resize(sms):
        started = time.monotonic()
        cluster.patch(WORKLOADS, "elastic", {"spec": {"partition": {"sms": sms}}})
        wait_for(lambda: len(read_assignment(slot).sms) == sms, f"{sms} SMs", timeout=30, interval=0.01)
        print(f"{time.monotonic() - started:.2f} s to {sms} SMs")

    def see_it_borrow():
        group = min(wait_for(lambda: borrowed_groups(slot), "a loan"))
        before = read_activity(slot).borrowed_seconds.get(group, 0)
        wait_for(lambda: read_activity(slot).borrowed_seconds.get(group, 0) > before + 0.5, "borrowing", 30)

    with asked_all_along(cluster, pod):
        see_it_borrow()
        create(cluster, "late", IDLE, sms=8 * len(gpu.splits.aligned) - 64)
        ready_pod(cluster, "late")
        assert len(borrowed_groups(slot)) == 4
        for sms in (48, 40, 56, 32):
            resize(sms)
            see_it_borrow()
        remove(cluster, "late")
        see_it_borrow()
        create(cluster, "lender", IDLE, sms=8, lend="ForBursts")
        ready_pod(cluster, "lender")
        see_only_bursts_borrow(slot, seen_by(cluster, IDLE[-1], CONTAINER_SLOT))
    assert ready_pod(cluster, "elastic")["metadata"]["uid"] == pod["metadata"]["uid"]
    assert not read_activity(slot).pinned
