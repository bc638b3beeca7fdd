"""Resizes and moves against a ledger that changes between the decision and its write."""

import asyncio
import copy
from types import SimpleNamespace

import pytest

from floorplan_core.kube.client import Conflict
from floorplan_operator.allocation.allocator import Allocator
from floorplan_operator.allocation.ledger import AllocationLost, Ledger
from floorplan_operator.allocation.request import Request
from floorplan_operator.cache.cluster import Cluster
from tests.core.builders import H100, ask, carve_all, gpu
from tests.core.test_moves import borrower, in_every_group
from tests.operator.test_decisions import meta

GPU = "a-gpu0"


class Scene:
    """One GPU, and an API server that guards it by `resourceVersion`."""

    def __init__(self, *shares):
        ledger = [entry.wire() | {"fingerprint": H100.fingerprint} for entry in gpu("a", H100, shares).ledger]
        spec = {**H100.wire(), "node": "a", "index": 0}
        self.body = {"metadata": meta(GPU), "spec": spec, "status": {"assignments": ledger}}
        self.writes = 0
        self.cluster = Cluster()
        self.cluster.nodes.put(
            {"metadata": meta("a"), "status": {"allocatable": {"floorplan.dev/gpu-0": "48"}}}
        )
        self.cluster.gpus.put(copy.deepcopy(self.body))
        self.allocator = Allocator(self.cluster, Ledger(self, self.cluster), knows_nodes=False)

    @property
    def ledger(self):
        return self.body["status"]["assignments"]

    def assume(self, partition):
        return self.allocator.assume(Request(owner=("default", "new"), partition=partition), "new")

    def resize(self, number, sms):
        return self.allocator.resize(self.cluster.stored(GPU)[number], borrower(sms), 0, "next")

    def touch(self):
        self.body["metadata"] = meta(GPU, generation=self.body["metadata"]["generation"] + 1)

    async def find(self, *_):
        return copy.deepcopy(self.body)

    async def patch(self, _, name, change, subresource):
        await asyncio.sleep(0)
        if change["metadata"]["resourceVersion"] != self.body["metadata"]["resourceVersion"]:
            raise Conflict(name, 409, "Conflict", "it has changed")
        self.body["status"], self.writes = change["status"], self.writes + 1
        self.touch()
        return copy.deepcopy(self.body)


def test_moves_and_their_newcomer_are_one_write_which_a_late_bind_does_not_undo():
    scene = Scene(*in_every_group(2))
    stale = scene.cluster.stored(GPU)[0]

    async def story():
        first, second = scene.assume(ask(112)), scene.assume(ask(8))
        moved = [await scene.allocator.commit(allocation) for allocation in (first, second)]
        assert ([len(each) for each in moved], scene.writes) == ([1, 1], 2)
        scene.cluster.parts = lambda allocation: [stale]
        await scene.allocator.bind(stale, SimpleNamespace(uid="late"))

    asyncio.run(story())
    assert scene.ledger[0]["podUID"] == "late"
    assert len({sm for entry in scene.ledger for sm in entry["sms"]}) == 124


def test_a_tenant_that_was_pinned_since_the_decision_is_not_moved():
    scene = Scene(*in_every_group(1))
    before, allocation = copy.deepcopy(scene.ledger), scene.assume(ask(120))
    scene.body["spec"]["pinned"] = ["id0"]
    scene.touch()
    with pytest.raises(AllocationLost):
        asyncio.run(scene.allocator.commit(allocation))
    assert scene.ledger == before == [entry.wire() for entry in scene.cluster.topology(GPU).ledger]


def test_a_resize_does_not_take_sms_that_a_write_which_it_had_not_seen_gave_away():
    own, rest = carve_all(H100, borrower(32), ask(88))
    scene = Scene(own)
    scene.ledger.append(Scene(own, rest).ledger[1])
    scene.touch()
    with pytest.raises(Conflict):
        asyncio.run(scene.resize(0, 64))
    assert asyncio.run(scene.resize(0, 64)).reason == "InsufficientSMs"
    assert scene.writes == 0


def test_sms_and_quota_count_as_taken_while_a_resize_is_being_written():
    scene = Scene(*carve_all(H100, borrower(32)))
    scene.cluster.namespaces.put(
        {"metadata": meta("default", annotations={"floorplan.dev/quota-sms": "100"})}
    )

    async def story():
        writing = asyncio.create_task(scene.resize(0, 96))
        await asyncio.sleep(0)
        assert scene.writes == 0
        assert [scene.assume(ask(sms)).reason for sms in (32, 8)] == ["InsufficientSMs", "QuotaExceeded"]
        await writing

    asyncio.run(story())
    assert (len(scene.ledger[0]["sms"]), scene.ledger[0]["revision"]) == (96, "next")


def test_a_replica_does_not_grow_into_the_room_that_is_kept_for_a_preemptor():
    scene = Scene(*carve_all(H100, borrower(32)))
    scene.allocator.nominate(("default", "urgent"), [GPU], 10)
    assert "is kept for a replica that is preempting" in asyncio.run(scene.resize(0, 40)).message


def test_why_counts_a_gpu_as_having_room_if_moves_would_make_it():
    request = Request(owner=("default", "new"), partition=ask(120))
    assert Scene(*in_every_group(1)).allocator.explain(request) == {GPU: None}
