"""Each way in which a runtime hands over the GPU. The other tests use the toolkit's variable and defaults."""

import json

import pytest
import yaml

from floorplan_deviceplugin.share.edits import CONTAINER_VERIFY
from testbed.controlplane import CHART
from testbed.shell import wait_for
from tests.gpu.chart_on_node.pods import IDLE, create, inside, ready_pod

pytestmark = pytest.mark.gpu


def verify_a_tenant(cluster, name, **pod):
    create(cluster, name, IDLE, pod=pod, sms=24)
    printed = inside(
        cluster, ready_pod(cluster, name), "python", CONTAINER_VERIFY, "--json", "--only=placement"
    )
    outcomes = {check["name"]: check["outcome"] for check in json.loads(printed)["checks"]}
    assert json.loads(printed)["passed"]
    assert {outcomes[name] for name in ("MPS", "memory", "SMs")} == {"passed"}


@pytest.fixture
def node(cluster):
    node = cluster.nodes["node1"]
    yield node
    cluster.remove_workloads()
    node.run("sh", "-c", "rm -f /run/cdi/*")
    node.configure_toolkit()


def test_containerd_alone_gives_the_gpu_from_a_cdi_spec(cluster, node):
    node.write_cdi_spec("nvidia")
    verify_a_tenant(cluster, "by-cdi", runtimeClassName="plain")


def test_cdi_and_nvidias_runtime_together_give_it_once(cluster, node):
    node.write_cdi_spec("nvidia")
    verify_a_tenant(cluster, "by-both")


def test_the_variable_gives_it_where_there_is_a_spec_and_containerd_has_cdi_off(cluster, node):
    node.write_cdi_spec("nvidia")
    node.start_containerd(cdi=False)
    try:
        verify_a_tenant(cluster, "by-variable")
    finally:
        node.start_containerd()


def test_the_gpu_operators_toolkit_configuration_works_with_the_guides_values(cluster, node):
    """From its release 25.10: CDI mode, and bare names are those of a spec for management containers."""
    node.write_cdi_spec("management", "--mode=management", "--vendor=management.nvidia.com", "--class=gpu")
    node.configure_toolkit(mode="cdi", default_kind="management.nvidia.com/gpu")
    values = yaml.safe_load((CHART / "integrations" / "floorplan.values.yaml").read_text())
    cluster.install(cluster.values | values)

    def replaced():
        pods = [pod for name in ("mps", "prober", "deviceplugin") for pod in cluster.component(name)]
        return all(pod["spec"].get("runtimeClassName") == "nvidia" for pod in pods) and cluster.is_deployed()

    wait_for(lambda: replaced() and cluster.healthy_gpu(), "the node's pods to be replaced", timeout=120)
    verify_a_tenant(cluster, "beside-the-operator")
