"""Partitions that borrow, on a real API server: their ledger entries, resizing in place, and moves."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.api import ApiError
from testbed.controlplane import NAMESPACE
from tests.operator.harness import with_spec
from tests.operator.test_pods import MEMORY, SMS, bare, create, ready, told
from tests.operator.test_rollouts import rollout

pytestmark = [pytest.mark.apiserver, pytest.mark.usefixtures("operator")]

BORROWS = {"maxSMs": "all"}
ALLOCATION, REVISION = "floorplan.dev/allocation", "floorplan.dev/revision"


@pytest.fixture(scope="module")
def urgent(control_plane):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    control_plane.create({**kind, "metadata": {"name": "fp-urgent"}, "value": 10})
    yield {"priorityClassName": "fp-urgent"}
    control_plane.delete("priorityclasses", "fp-urgent")


def entries(corner):
    """By pod name, once every pod's copy agrees with the ledger."""

    def agreed():
        ledger, copies = {entry["pod"]: entry for entry in corner.ledger()}, {}
        for meta in (pod["metadata"] for pod in corner.plane.items("pods", corner.namespace)):
            if copy := json.loads(meta["annotations"].get(ALLOCATION, "null")):
                same = meta["labels"].get(REVISION) == copy.get("revision")
                copies[meta["name"]] = same and {**copy, "podUID": meta["uid"]}
        return copies == ledger and ledger

    found = corner.wait(agreed, "the pods' copies")
    sms = [sm for entry in found.values() for sm in entry["sms"]]
    assert len(set(sms)) == len(sms)
    return found


def sizes(corner):
    return sorted(len(entry["sms"]) for entry in entries(corner).values())


def set_ledger(corner, ledger):
    change = {"status": {"assignments": ledger}}
    corner.plane.patch("gputopologies", corner.gpu(), change, subresource="status")


def test_both_fronts_record_loans_and_priority_and_a_quota_counts_only_own_sms(corner, urgent):
    corner.add_node()
    corner.annotate_namespace(sms="72")
    corner.running("chat", sms=32, partition={**BORROWS, "lend": "WhenIdle"}, template=with_spec(**urgent))
    loans = {"floorplan.dev/max-sms": "70", "floorplan.dev/lend": "Always"}
    create(corner, bare(corner, "batch", annotations=loans))
    ready(corner, "batch")
    corner.running("plain", sms=8)
    before = entries(corner)
    assert {entry["workload"]: (entry.get("borrowing"), entry.get("lend")) for entry in before.values()} == {
        "chat": ({"maxSMs": 120, "leastSMs": 32, "priority": "Normal"}, "WhenIdle"),
        "pod/batch": ({"maxSMs": 64, "leastSMs": 32, "priority": "Low"}, "Always"),
        "plain": (None, None),
    }
    set_ledger(corner, [])
    assert entries(corner) == before
    with pytest.raises(ApiError, match=r"max-sms\]: should be at least sms, or `all`; 16 is less than 32"):
        create(corner, bare(corner, "bad", annotations={"floorplan.dev/max-sms": "16"}))


def test_replicas_grow_and_are_rolled_back_in_place_and_only_a_smaller_start_replaces_them(corner):
    corner.add_node()
    corner.running("chat", replicas=2, sms=13, partition=BORROWS, strategy={"type": "Recreate"})
    uids, first = corner.uids(), entries(corner)

    corner.change("chat", partition={"sms": 48})
    status = corner.settled("chat")
    grown = entries(corner)
    assert (corner.uids(), sizes(corner)) == (uids, [48, 48])
    assert {replica["pod"]: replica["sms"] for replica in status["assignments"]} == {
        name: entry["sms"] for name, entry in grown.items()
    }
    assert all(set(first[name]["sms"]) < set(entry["sms"]) for name, entry in grown.items())
    assert "from 16 to 48 SMs" in told(corner, "chat", "Resized")
    assert rollout(corner, "status").code == 0
    _, old, new = (line.split() for line in rollout(corner, "history").lines)
    assert (old[2], new[3], new[-2:]) == ("0", "2", ["partition.sms:", "48"])

    rollout(corner, "undo")
    corner.settled("chat")
    assert entries(corner) == first

    corner.change("chat", partition={"sms": 8})
    corner.settled("chat", without=uids)
    assert "it was started for 16 to 120 SMs, not 8" in told(corner, "chat", "NotResized")

    uids = corner.uids()
    corner.change("chat", partition={"sms": 16, "memory": "4Gi"})
    corner.settled("chat", without=uids)


def test_a_replica_with_no_room_or_quota_is_left_to_the_rollout(corner):
    corner.add_node()
    corner.running("chat", replicas=2, sms=40, partition=BORROWS)
    uids = corner.uids()
    corner.annotate_namespace(sms="100")
    corner.change("chat", partition={"sms": 56})
    assert "floorplan.dev/quota-sms" in told(corner, "chat", "NotResized")
    corner.condition("chat", "Placed", "InsufficientSMs")
    assert sizes(corner) == [40, 56]
    corner.annotate_namespace(sms=None)
    corner.settled("chat")
    assert (corner.uids(), sizes(corner)) == (uids, [56, 56])

    corner.add_node("b")
    corner.change("chat", partition={"sms": 64})
    status = corner.settled("chat")
    assert [len(replica["sms"]) for replica in status["assignments"]] == [64, 64]
    assert (len(corner.uids() & uids), corner.nodes_of("chat")) == (1, [corner.node("a"), corner.node("b")])
    assert "its GPU has no room for 8 more SMs" in str(corner.events("chat", "NotResized"))


def test_resizing_a_replica_that_is_not_ready_starts_no_other(corner):
    corner.add_node()
    corner.running("chat", sms=16, partition=BORROWS)
    with corner.stand_ins.hold(lambda pod: pod["metadata"]["namespace"] == corner.namespace):
        corner.change("chat", replicas=2)
        corner.wait(lambda: len(corner.uids()) == 2, "a second pod")
        corner.condition("chat", "Placed", "AllReplicasPlaced")
        uids = corner.uids()
        corner.change("chat", partition={"sms": 24})
        corner.condition("chat", "Placed", "AllReplicasPlaced")
        assert (sizes(corner), corner.uids()) == ([24, 24], uids)


def test_rivals_for_the_same_sms_and_a_restart_in_the_middle_leave_the_ledger_sound(corner, operator):
    corner.add_node()
    for name in ("one", "two"):
        corner.running(name, sms=16, partition=BORROWS)
    uids, started = corner.uids(), corner.pods()
    with ThreadPoolExecutor() as pool:
        writes = [pool.submit(corner.change, name, partition={"sms": 80}) for name in ("one", "two")]
        writes += [pool.submit(corner.change_gpu, driverVersion=str(n)) for n in range(20)]
    assert not any(write.exception() for write in writes)
    corner.wait(lambda: corner.events("one", "NotResized") + corner.events("two", "NotResized"), "a loser")
    corner.wait(lambda: sizes(corner) == [16, 80], "a winner")

    # As if it had stopped between the write of the ledger and those of the pods.
    operator.process.kill()
    for meta in (pod["metadata"] for pod in started):
        stale = {"metadata": {"annotations": meta["annotations"], "labels": meta["labels"]}}
        corner.as_operator().patch("pods", meta["name"], stale, corner.namespace)
    for name in ("one", "two"):
        corner.change(name, partition={"sms": 56})
    corner.plane.delete("leases", "floorplan-operator", NAMESPACE)
    operator.start()
    corner.wait(lambda: sizes(corner) == [56, 56], "both to be resized")
    assert corner.uids() == uids


def test_borrowers_move_before_anyone_is_preempted_unless_they_are_pinned(corner, urgent):
    corner.add_node()
    corner.running("filler", sms=12, partition={"clusterSize": 2})
    corner.running("small", sms=4, partition={**BORROWS, "clusterSize": 2})
    annotations = {"floorplan.dev/max-sms": "all", "floorplan.dev/cluster-size": "2"}
    create(corner, bare(corner, "tiny", {SMS: 2, MEMORY: "1Gi"}, annotations=annotations))
    ready(corner, "tiny")
    corner.change("filler", replicas=0)
    corner.wait(lambda: len(corner.ledger()) == 2, "a gap")
    before = entries(corner)

    corner.change_gpu(pinned=[before["tiny"]["id"]])
    corner.create("big", sms=120)
    corner.condition("big", "Placed", "InsufficientSMs")
    corner.plane.delete("inferenceworkloads", "big", corner.namespace)
    corner.change_gpu(pinned=None)
    # The summary is written again only by an operator that has seen the change before it.
    corner.plane.patch("gputopologies", corner.gpu(), {"status": {"freeSMs": 0}}, subresource="status")
    corner.wait(lambda: corner.plane.get("gputopologies", corner.gpu())["status"]["freeSMs"], "the operator")
    assert entries(corner) == before

    create(corner, bare(corner, "large", {SMS: 120, MEMORY: "8Gi"}, **urgent))
    ready(corner, "large")
    after = entries(corner)
    for name, entry in before.items():
        assert after[name]["sms"] != entry["sms"]
        assert {**after[name], "sms": entry["sms"], "groups": entry["groups"]} == entry
    for name in ("small", "tiny"):
        assert "to make room for another pod" in told(corner, name, "Moved")

    set_ledger(corner, list(before.values()))
    assert entries(corner) == after
