"""What the prober makes of a node's GPUs over time, through a fake NVML."""

import shutil
import time
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from floorplan_node import state as node_state
from floorplan_node.processes import Identity, identify
from floorplan_node.state import MpsReport
from floorplan_prober import nvlink, survey
from floorplan_prober.health import faults
from floorplan_prober.health.busytime import BusyTime
from floorplan_prober.measure import ProbeInconsistent
from floorplan_prober.metrics import gpu_metrics, tenant_metrics
from floorplan_prober.nvml import NvmlGpus
from floorplan_prober.survey import Survey
from floorplan_prober.view import View
from tests.node.fake_nvml import Card, FakeNvml

TENANT = {
    "id": "e1",
    "split": "fine",
    "groups": [0],
    "fingerprint": "f",
    "namespace": "ml",
    "pod": "chat-1",
    "workload": "chat",
    "podUID": "u1",
    "sms": [0, 1],
    "memoryBytes": 900,
}
PROCESSES = {
    10: Identity("nvidia-cuda-mps", "the-mps-pod"),
    11: Identity("python", "u1"),
    12: Identity("python", "u1"),
    20: Identity("miner", None),
    21: Identity("notebook", "u2"),
}


class Rig:
    """A node with two GPUs whose MPS daemons run."""

    def __init__(self, monkeypatch, state, clock):
        self.state, self.clock = state, clock
        self.nvml = FakeNvml(monkeypatch, [Card("GPU-a"), Card("GPU-b")])
        self.card = self.nvml.cards[0]
        self.node = {"metadata": {"annotations": {}}, "status": {"allocatable": {}}}
        self.topologies, self.ledger = {}, []
        for card in self.nvml.cards:
            state.write_mps_report(card.uuid, MpsReport(instance="first"))
        self.restart()

    def restart(self):
        self.survey = Survey(
            NvmlGpus(), "n", self.state, needs_mps=True, clock=self.clock, identify=PROCESSES.get
        )

    def view(self):
        return View(node=self.node, topologies=self.topologies)

    def look(self, after_s=0):
        """Survey and publish; returns the first GPU's spec."""
        self.clock.now += after_s
        for index, report in self.survey.run(self.view()).items():
            status = {"assignments": self.ledger if index == 0 else []}
            self.topologies[index] = {"spec": report.spec.wire(), "status": status}
        return self.survey.reports[0].spec

    def verdict(self, after_s=0):
        health = self.look(after_s).health
        return health.state, health.reason

    def offered(self):
        """The GPUs on which containers may start, and those that get an MPS daemon."""
        return self.state.inventory().in_service, self.state.mps_order().uuids


HEALTHY, FAULTY = ("Healthy", None), ("Unhealthy", "XidError")
BOTH, ONLY_B = ["GPU-a", "GPU-b"], ["GPU-b"]


@pytest.fixture
def rig(monkeypatch, state, clock):
    return Rig(monkeypatch, state, clock)


def test_a_restart_beside_tenants_changes_nothing_and_probes_nothing(rig):
    before = rig.look()
    rig.ledger.append(TENANT)
    rig.card.processes = {10: 1, 11: 1}
    rig.topologies.clear()
    rig.restart()
    rig.look()
    assert rig.look() == before
    assert (rig.card.probes, rig.offered()) == (1, (BOTH, BOTH))


def test_a_busy_gpu_is_probed_once_it_is_idle_and_gets_mps_only_then(rig):
    rig.card.processes = {20: 1}
    assert rig.verdict() == ("Unsupported", "GPUBusy")
    assert (rig.card.probes, rig.offered()) == (0, (ONLY_B, ONLY_B))
    rig.card.processes = {}
    assert rig.verdict() == HEALTHY
    assert rig.offered() == (BOTH, BOTH)


def test_an_inconsistent_probe_is_reported_and_tried_again_with_back_off(rig):
    rig.card.probe_failure = ProbeInconsistent("noise")
    for _ in range(20):
        assert rig.verdict(after_s=2) == ("Unhealthy", "ProbeInconsistent")
    assert rig.card.probes == 2
    rig.card.probe_failure = None
    assert rig.verdict(after_s=30) == HEALTHY


@pytest.mark.parametrize("code", [8, 13, 31, 43, 45, 94, 121])
def test_a_programs_own_xid_is_counted_and_leaves_the_gpu_healthy(rig, code):
    rig.look()
    rig.nvml.raise_xid(rig.card, code)
    assert rig.verdict() == HEALTHY
    assert rig.survey.xid_counts == {("GPU-a", code): 1}


def test_an_unknown_xid_outlasts_a_restart_and_the_gpu_recovers_after_a_test_while_idle(rig):
    rig.look()
    rig.card.processes = {11: 1}
    rig.nvml.raise_xid(rig.card, 61)
    assert rig.verdict() == FAULTY
    assert rig.offered() == (ONLY_B, ONLY_B)
    rig.restart()
    assert rig.verdict(after_s=600) == FAULTY
    assert rig.card.probes == 1
    rig.card.processes = {}
    assert rig.verdict() == HEALTHY
    assert (rig.card.probes, rig.offered()) == (2, (BOTH, BOTH))


def test_a_gpu_that_relapses_waits_longer(rig):
    rig.look()
    for wait_s in (60, 120, 240):
        rig.nvml.raise_xid(rig.card, 61)
        rig.look()
        assert rig.verdict(after_s=wait_s - 1) == FAULTY
        assert rig.verdict(after_s=1) == HEALTHY


@pytest.mark.parametrize(
    ("trouble", "value", "cause"),
    [
        ("remap_pending", True, "wait for a reset"),
        ("chip", "h100-b", "layout has changed"),
        ("probe_failure", ProbeInconsistent("noise"), "noise"),
    ],
)
def test_a_gpu_that_fails_its_test_stays_out_and_says_why(rig, trouble, value, cause):
    rig.look()
    rig.nvml.raise_xid(rig.card, 61)
    rig.look()
    setattr(rig.card, trouble, value)
    health = rig.look(after_s=60).health
    assert health.state == "Unhealthy"
    assert cause in health.message


def test_a_fatal_xid_keeps_the_gpu_out_until_a_reboot(rig, monkeypatch):
    rig.look()
    for code in (61, 48, 61):
        rig.nvml.raise_xid(rig.card, code)
    rig.look()
    rig.restart()
    assert (
        "Xid 48. The GPU is tested again after the node is rebooted" in rig.look(after_s=9999).health.message
    )
    monkeypatch.setattr(faults, "boot_id", lambda: "another")
    assert rig.verdict() == HEALTHY


@pytest.mark.parametrize("code", [62, 109, 136])
def test_a_gpu_that_needs_a_reset_does_not_return_by_itself(rig, code):
    rig.look()
    rig.nvml.raise_xid(rig.card, code)
    assert rig.verdict() == rig.verdict(after_s=9999) == FAULTY


def test_version_1_records_open_and_those_of_an_earlier_boot_count_only_for_faults(state, monkeypatch):
    shutil.copytree(Path(__file__).with_name("v1") / "state", state.root, dirs_exist_ok=True)
    assert (state.mps_order(), state.mps_report("GPU-a")) == (None, None)
    assert faults.Faults(state.faults).get("GPU-a").xid == 79
    monkeypatch.setattr(node_state, "boot_id", lambda: "earlier")
    assert (state.mps_order().uuids, state.mps_report("GPU-a").instance) == (["GPU-a"], "first")


@pytest.mark.parametrize(
    "report",
    [
        lambda: MpsReport(instance="first", problem="it does not answer"),
        lambda: MpsReport(instance="first", written_at=time.monotonic() - 61),
        lambda: MpsReport(instance="first", boot="earlier"),
    ],
    ids=["dead", "silent", "rebooted"],
)
def test_a_gpu_is_unhealthy_without_mps_and_has_a_new_epoch_afterwards(rig, report):
    epoch = rig.look().epoch
    rig.state.write_mps_report("GPU-a", report())
    assert rig.verdict() == ("Unhealthy", "MPSUnavailable")
    assert rig.offered() == (ONLY_B, BOTH)
    rig.state.write_mps_report("GPU-a", MpsReport(instance="second"))
    assert rig.verdict() == HEALTHY
    assert rig.look().epoch not in (None, epoch)


def test_a_new_driver_or_a_new_gpu_is_probed_afresh_and_has_a_new_epoch(rig):
    first = rig.look()
    rig.nvml.driver = "590.2"
    second = rig.look()
    assert (rig.card.probes, second.driver_version) == (2, "590.2")
    rig.nvml.raise_xid(rig.card, 79)
    rig.look()
    rig.nvml.cards[0] = Card("GPU-new", "h100-b")
    rig.state.write_mps_report("GPU-new", MpsReport(instance="first"))
    third = rig.look()
    assert (third.uuid, third.health.state) == ("GPU-new", "Healthy")
    assert third.fingerprint != first.fingerprint
    assert len({first.epoch, second.epoch, third.epoch}) == 3


def test_a_gpu_is_called_missing_only_after_several_failed_queries(rig):
    rig.look()
    rig.card.lost = True
    assert [rig.verdict() for _ in range(3)] == [HEALTHY, HEALTHY, ("Unhealthy", "GPUMissing")]
    assert rig.offered() == (ONLY_B, ONLY_B)
    rig.card.lost = False
    assert rig.verdict() == HEALTHY


def test_a_gpu_that_moves_to_a_lower_index_is_never_offered_twice(rig):
    rig.look()
    del rig.nvml.cards[0]
    for _ in range(4):
        rig.look()
        assert [(gpu.index, gpu.uuid) for gpu in rig.state.inventory().gpus] == [(0, "GPU-b")]
        healthy = [r.spec.index for r in rig.survey.reports.values() if r.spec.health.state == "Healthy"]
        assert healthy == [0]


@pytest.mark.parametrize("listed", ["0", "7, 0", "gpu-A", "GPU-x GPU-a\n"])
def test_an_excluded_gpu_is_never_touched(rig, listed):
    rig.node["metadata"]["annotations"]["floorplan.dev/exclude-gpus"] = listed
    assert rig.verdict() == ("Unsupported", "Excluded")
    assert (rig.card.probes, rig.offered()) == (0, (ONLY_B, ONLY_B))


def test_an_excluded_gpu_keeps_serving_until_its_last_tenant_has_left(rig):
    rig.ledger.append(TENANT)
    epoch = rig.look().epoch
    rig.node["metadata"]["annotations"]["floorplan.dev/exclude-gpus"] = "0"
    assert rig.verdict() == ("Unsupported", "Excluded")
    assert (rig.look().epoch, rig.offered()) == (epoch, (BOTH, BOTH))
    rig.ledger.clear()
    rig.look()
    assert rig.offered() == (ONLY_B, ONLY_B)


def test_a_node_with_nvidias_plugin_is_left_alone_even_while_its_kubelet_restarts(rig):
    rig.node["status"]["allocatable"]["nvidia.com/gpu"] = "2"
    assert "offers nvidia.com/gpu on this node" in rig.look().health.message
    rig.node["status"]["allocatable"]["nvidia.com/gpu"] = "0"
    assert rig.verdict(after_s=12) == ("Unsupported", "RivalPlugin")
    assert (rig.card.probes, rig.offered()) == (0, ([], []))
    assert rig.verdict(after_s=30) == HEALTHY


def test_foreign_processes_are_named_and_every_tenant_has_metrics(rig):
    rig.ledger.append(TENANT)
    rig.look()
    rig.card.processes = {10: 1, 11: 100, 12: 200, 20: 1, 21: 1, 99: 1}
    rig.nvml.raise_xid(rig.card, 31)
    health = rig.look().health
    assert (health.state, health.reason) == ("Healthy", "ForeignProcesses")
    assert health.message.endswith(": 'miner' (PID 20), 'notebook' (PID 21 in the pod with UID u2).")

    class Collector:
        def collect(self):
            yield from gpu_metrics(rig.survey.reports, rig.survey.xid_counts)
            yield from tenant_metrics(rig.survey.reports, rig.view())

    gpu = 'gpu="n-gpu0",index="0",node="n",uuid="GPU-a"'
    pod = gpu.replace("uuid=", 'tenant_namespace="ml",tenant_pod="chat-1",uuid=') + ',workload="chat"'
    assert {
        f"floorplan_gpu_foreign_processes{{{gpu}}} 2.0",
        f"floorplan_gpu_memory_used_bytes{{{gpu}}} 304.0",
        f"floorplan_gpu_mps_up{{{gpu}}} 1.0",
        f'floorplan_gpu_xids_total{{class="harmless",{gpu},xid="31"}} 1.0',
        f"floorplan_tenant_sms{{{pod}}} 2.0",
        f"floorplan_tenant_memory_limit_bytes{{{pod}}} 900.0",
        f"floorplan_tenant_memory_used_bytes{{{pod}}} 300.0",
    } <= set(generate_latest(Collector()).decode().splitlines())


def test_links_and_numa_nodes_are_published_and_change_neither_fingerprint_epoch_nor_cache(
    rig, monkeypatch, tmp_path
):
    def connections():
        rig.look(after_s=60)
        specs = [report.spec for report in rig.survey.reports.values()]
        return [(spec.numa_node, {link.gpu: link.lanes for link in spec.links or []}) for spec in specs]

    before = rig.look()
    monkeypatch.setattr(nvlink, "PCI_DEVICES", tmp_path)
    for address, node in (("0f00:1a:00.0", 1), ("0f00:1b:00.0", -1)):
        (tmp_path / address).mkdir()
        (tmp_path / address / "numa_node").write_text(f"{node}\n")
    rig.nvml.cards.append(Card("GPU-c"))
    a, b, c = rig.nvml.cards
    a.links, b.links = [b, None, b], [a, None, a]
    assert connections() == [(1, {1: 2}), (None, {0: 2}), (None, {})]
    a.links, b.links, c.links = ["switch"] * 18, ["switch"] * 18, [None] + ["switch"] * 17
    assert connections() == [(1, {1: 18, 2: 17}), (None, {0: 18, 2: 17}), (None, {0: 17, 1: 17})]
    assert rig.look().model_copy(update={"numa_node": None, "links": None}) == before
    assert (a.probes, rig.state.probes.load("GPU-a", "580.1").links) == (1, None)
    assert not {"links", "numaNode"} & rig.state.inventory().gpus[0].wire().keys()


def test_a_pod_that_reports_nothing_has_a_busy_time_only_while_all_work_on_its_gpu_is_its_own(
    rig, monkeypatch, clock
):
    def figures(after_s=2):
        rig.look(after_s)
        families = [*gpu_metrics(rig.survey.reports, {}), *tenant_metrics(rig.survey.reports, rig.view())]
        found = {sample.name: sample.value for family in families for sample in family.samples}
        names = ("gpu_utilization_ratio", "gpu_power_watts", "tenant_busy_seconds_total")
        return [found.get(f"floorplan_{name}") for name in names]

    monkeypatch.setattr(survey, "BusyTime", lambda: BusyTime(clock))
    rig.restart()
    rig.ledger.append(TENANT)
    assert figures() == figures() == [None, None, None]
    rig.card.utilization, rig.card.power_mw, rig.card.processes = 25, 310_500, {10: 1, 11: 1}
    assert [figures(), figures(), figures(4)] == [[0.25, 310.5, seconds] for seconds in (0, 0.5, 1.5)]
    rig.card.processes[20] = 1
    assert figures() == [0.25, 310.5, None]
    del rig.card.processes[20]
    assert figures() == [0.25, 310.5, 0]
    rig.ledger.append(TENANT | {"id": "e2", "pod": "other", "podUID": "u2"})
    assert figures() == [0.25, 310.5, None]


UID = "0f1e2d3c-4b5a-4978-8796-a5b4c3d2e1f0"


@pytest.mark.parametrize(
    ("cgroup", "uid"),
    [
        (f"4:memory:/kubepods/burstable/pod{UID}/abc", UID),
        (f"0::/../../kubepods-burstable-pod{UID.replace('-', '_')}.slice/cri-containerd-abc.scope", UID),
        ("0::/system.slice/podman.service", None),
    ],
)
def test_a_process_is_traced_to_its_pod_under_either_cgroup_driver(tmp_path, cgroup, uid):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/comm").write_text("python\n")
    (tmp_path / "7/cgroup").write_text(cgroup)
    (tmp_path / "7/mountinfo").write_text("1 0 8:1 / / rw - ext4 /dev/sda1 rw\n")
    assert identify(7, tmp_path) == Identity("python", uid)
    assert identify(8, tmp_path) is None
