"""Tenants that are not PyTorch, that go round the library, or that get no GPU, on a real node."""

import pytest

from testbed.gpu.node import driver_library
from testbed.shell import CommandError, wait_for
from tests.gpu.chart_on_node.pods import IDLE, PROGRAMS, confined, create, inside, ready_pod
from tests.gpu.support import build_escapes, need_module

pytestmark = pytest.mark.gpu

SMS_AFTER_A_STEP = """
import ctypes, sys
sys.path.insert(0, sys.argv[1])
import onnx_block
onnx_block.step()
cuda, context, resource = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), (ctypes.c_uint * 64)()
assert not cuda.cuCtxGetCurrent(ctypes.byref(context)) and not cuda.cuCtxGetDevResource(context, resource, 1)
print(resource[24])
"""


@pytest.fixture(scope="module")
def tenants(cluster):
    """A pod for each test, with the escaping programs at the same path as on the host."""
    folder = cluster.state / "escapes"
    folder.mkdir()
    routes = build_escapes(folder, driver_library())
    container = {"volumeMounts": [{"name": "escapes", "mountPath": str(folder)}]}
    pod = {"volumes": [{"name": "escapes", "hostPath": {"path": str(folder)}}]}
    for name in ("onnx", "deepbind", "dlmopen", "bare"):
        create(cluster, name, IDLE, container, pod, sms=16)
    create(cluster, "driverless", IDLE, pod={"runtimeClassName": "plain"})
    return routes


def test_onnx_runtime_is_right_on_its_partition(cluster, tenants):
    need_module("onnxruntime")
    printed = inside(cluster, ready_pod(cluster, "onnx"), "python", "-c", SMS_AFTER_A_STEP, PROGRAMS)
    assert printed.split()[-1] == "16"


def test_a_deeply_bound_library_is_held_and_reported_by_pod(cluster, tenants):
    pod = ready_pod(cluster, "deepbind")
    assert inside(cluster, pod, *tenants["deepbind"]) == "16\n"
    assert pod["metadata"]["name"] in confined(cluster, "deepbind", "Held")["message"]


def test_a_process_without_the_library_is_refused_and_reported_by_pod(cluster, tenants):
    pod = ready_pod(cluster, "dlmopen")
    with pytest.raises(CommandError, match="exited with 78"):
        inside(cluster, pod, *tenants["dlmopen"])
    condition = confined(cluster, "dlmopen", "Refused")
    assert (condition["status"], pod["metadata"]["name"] in condition["message"]) == ("False", True)


def test_one_that_also_drops_its_variables_is_ended_and_reported_by_pod(cluster, tenants):
    pod = ready_pod(cluster, "bare")
    script = '(sleep 120 | (env -i "$@"; echo "status $?")) >/tmp/said 2>&1 &'
    inside(cluster, pod, "sh", "-c", script, "-", *tenants["dlmopen"])
    assert pod["metadata"]["name"] in confined(cluster, "bare", "Unconfined")["message"]
    wait_for(lambda: "status 137" in inside(cluster, pod, "cat", "/tmp/said"), "its end", timeout=30)


def test_a_tenant_that_the_runtime_gave_no_gpu_is_reported_by_pod(cluster, tenants):
    pod = ready_pod(cluster, "driverless")
    assert pod["metadata"]["name"] in confined(cluster, "driverless", "NoGPU")["message"]
    findings = cluster.healthy_gpu()["spec"]["findings"]
    assert [f["podUID"] for f in findings if f["reason"] == "NoGPU"] == [pod["metadata"]["uid"]]
