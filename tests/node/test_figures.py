"""Busy time and loans, from the tenants' files to the prober's metrics and the operator's page."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from floorplan.activity import ACTIVITY_FILE
from floorplan.assignment import Assignment, write_assignment
from floorplan_deviceplugin.share.slots import Slot
from floorplan_operator.web.figures import Probers
from floorplan_operator.web.page import render_page
from floorplan_prober import survey
from floorplan_prober.health.busytime import BusyTime
from floorplan_prober.health.meter import Meter
from floorplan_prober.metrics import node_figures, tenant_metrics
from tests.core.builders import gpu as topology
from tests.node.reporting import report
from tests.node.test_health import Rig
from tests.node.test_lending import borrower, holder
from tests.node.test_slots import start


class Tenants(Rig):
    """`a` borrows on groups 0 and 1, `b` lends group 2, and `c` has group 3."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gpu = gpu = self.look()
        self.entries = [
            borrower(gpu, "a", [0, 1], id="a"),
            holder(gpu, "b", [2], id="b", lend="Always"),
            holder(gpu, "c", [3], id="c"),
        ]
        self.a, self.b, self.c = (start(self.state, gpu, n, self.entries[: n + 1]) for n in range(3))
        self.ledger += [entry.wire() for entry in self.entries]
        self.look()
        self.look()

    def totals(self, after_s=2):
        self.look(after_s)
        return {
            (sample.labels["tenant_pod"], sample.name.split("_")[2]): sample.value
            for family in tenant_metrics(self.survey.reports, self.view())
            for sample in family.samples
            if sample.name.endswith("_total")
        }


@pytest.fixture
def rig(monkeypatch, state, clock):
    monkeypatch.setattr(survey, "Meter", lambda: Meter(clock))
    monkeypatch.setattr(survey, "BusyTime", lambda: BusyTime(clock))
    return Tenants(monkeypatch, state, clock)


def test_borrowed_seconds_are_lent_by_whoever_holds_those_sms_at_the_time(rig):
    report(rig.a, 1.5, {2: 1, 9: 0.5})
    report(rig.b, 0.25)
    assert rig.totals() == {("a", "busy"): 1.5, ("a", "borrowed"): 12, ("b", "busy"): 0.25, ("b", "lent"): 8}
    rig.ledger[1] = holder(rig.gpu, "b", [9], id="b", lend="Always").wire()
    report(rig.a, 3.5, {2: 3, 9: 1.5})
    assert rig.totals().items() >= {(("a", "borrowed"), 36), (("b", "lent"), 16)}


def test_whatever_a_tenant_writes_its_counters_never_fall_or_outrun_the_clock(rig):
    def seen():
        totals = rig.totals()
        return totals["a", "busy"], totals["a", "borrowed"], totals["b", "lent"]

    report(rig.a, 1e9, {2: 1e9, 255: 1e9})
    report(rig.c, 1, {2: 1})  # it is no borrower
    assert seen() == (2, 16, 16)
    report(rig.a, 1)
    assert seen() == (2, 16, 16)
    report(rig.a, 2)
    assert seen() == (3, 16, 16)
    (rig.a / ACTIVITY_FILE).write_bytes(b"short")
    assert seen() == (3, 16, 16)


def test_a_pods_own_busy_time_goes_on_from_the_estimate_and_outlasts_a_neighbours_arrival(rig):
    neighbours, rig.card.utilization = [rig.ledger.pop(), rig.ledger.pop()], 50
    rig.look()
    assert rig.totals()["a", "busy"] == 1
    report(rig.a, 0.5)
    assert rig.totals()["a", "busy"] == 1.5
    rig.ledger += neighbours
    assert rig.totals()["a", "busy"] == 1.5


def test_borrowers_that_cannot_move_are_published_and_kept_from_an_earlier_plugin(rig):
    report(rig.c, 1, pinned=True)
    assert rig.look().pinned is None
    report(rig.a, 1, pinned=True)
    early = Assignment.of(rig.gpu, holder(rig.gpu, "d", [4, 5]), "uid-d")
    write_assignment(Slot(rig.gpu.uuid, 7).folder(rig.state), early)
    rig.ledger.append(borrower(rig.gpu, "d", [4, 5], id="d").wire())
    assert rig.look().pinned == ["a", "d"]
    assert "pinned" not in rig.state.inventory().gpus[0].wire()


@pytest.mark.parametrize("broken", [None, web.Response(status=404), web.Response(text="<html>")])
def test_the_page_has_a_probers_figures_and_is_whole_without_them(rig, broken):
    rig.card.utilization, rig.card.power_mw = 80, 410_000
    report(rig.a, 2, {2: 2})
    rig.look(4)
    lists = []

    async def list_pods(resource, namespace, labels):
        lists.append(namespace)
        return [{"spec": {"nodeName": "n"}, "status": {"podIP": "127.0.0.1"}}, {"spec": {}, "status": {}}]

    async def answer(request):
        return web.json_response(node_figures(rig.survey.reports).wire()) if broken is None else broken

    async def ask():
        app = web.Application()
        app.router.add_get("/figures", answer)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        probers = Probers(SimpleNamespace(list=list_pods), "system", runner.addresses[0][1])
        try:
            assert await probers.figures({"elsewhere"}) == {}
            return await probers.figures({"n"})
        finally:
            await runner.cleanup()

    figures, gpu = asyncio.run(ask()), topology("n-gpu0", rig.gpu)
    gpu.status.assignments.extend(rig.entries)
    page = render_page([gpu], [], figures_of=lambda nodes: figures)
    assert lists == ["system"]
    assert "up to 120 SMs" in page
    for text in ("80% utilisation, 410 W", "<td>2 s of 4</td><td>16 SM-s</td><td></td>"):
        assert (text in page) == (broken is None)
