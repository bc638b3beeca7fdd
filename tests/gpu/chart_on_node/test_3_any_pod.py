"""Plain Deployments and Pods on the real GPU: a partition beside a replica, the whole GPU, and back."""

import json
import re

import httpx
import pytest

from benchmarks.vllm.server import SERVE
from floorplan_core.names import GPUS_RESOURCE, MEMORY_RESOURCE, SMS_RESOURCE
from floorplan_deviceplugin.share.edits import CONTAINER_VERIFY
from floorplan_prober.nvlink import PCI_DEVICES
from testbed.api import is_ready
from testbed.gpu import hostimage
from testbed.gpu.failures import wait_on_pods
from testbed.shell import run, wait_for
from tests.gpu.chart_on_node.pods import (
    COMPILED_ONCE,
    IDLE,
    PROGRAMS,
    START_S,
    create,
    inside,
    ready_pod,
    restarts,
)
from tests.gpu.chart_on_node.test_1_vllm import answer
from tests.gpu.support import need_module

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("vacated_after")]

WHAT_CUDA_GIVES = """
import ctypes, torch
cuda, under_mps = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert torch.ones(8, device="cuda").sum().item() == 8
assert not cuda.cuDeviceGetAttribute(ctypes.byref(under_mps), 133, 0)
sms = torch.cuda.get_device_properties(0).multi_processor_count
print(sms, under_mps.value, "libfloorplan" in open("/proc/self/maps").read())
"""
ONCE_READY = {"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 1}


@pytest.fixture(scope="module")
def epoch(cluster):
    return wait_for(cluster.healthy_gpu, "a healthy GPU")["spec"]["epoch"]


def deploy(cluster, name, command, limits, **container):
    """The ready pod of a Deployment that has nothing of Floorplan's but its limits."""
    main = {"name": "main", "image": hostimage.IMAGE, "imagePullPolicy": "Never", **container}
    main |= {"command": [str(word) for word in command], "resources": {"limits": limits}}
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [main]}}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    cluster.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})

    def ready():
        return next(filter(is_ready, cluster.items("pods", labels=f"app={name}")), None)

    return wait_on_pods(cluster, f"app={name}", ready, f"a ready pod of {name}", timeout=START_S)


def undeploy(cluster, pod):
    """It must have been its Deployment's only pod, and have started once."""
    name = pod["metadata"]["labels"]["app"]
    assert (len(cluster.items("pods", labels=f"app={name}")), restarts(cluster, pod)) == (1, 0)
    cluster.kubectl("delete", "deployment", name)
    wait_for(lambda: not cluster.items("pods", labels=f"app={name}"), f"the pods of {name} to go")


def is_confined(cluster, pod):
    report = json.loads(inside(cluster, pod, "python", CONTAINER_VERIFY, "--json", "--only=placement"))
    outcomes = {check["name"]: check["outcome"] for check in report["checks"]}
    return report["passed"] and {outcomes[name] for name in ("MPS", "memory", "SMs")} == {"passed"}


def figure(cluster, name, pod=None):
    (prober,) = cluster.component("prober")
    metrics = httpx.get(f"{cluster.url(prober, 8080)}/metrics", trust_env=False).text
    label = f'tenant_pod="{pod["metadata"]["name"]}"' if pod else ""
    found = re.search(rf"^floorplan_{name}{{.*{label}.*}} (\S+)", metrics, re.M)
    return float(found[1]) if found else None


def assert_undisturbed(cluster, epoch):
    spec = cluster.healthy_gpu()["spec"]
    assert (spec["health"].get("reason"), spec.get("findings"), spec["epoch"]) == (None, None, epoch)


def test_a_plain_deployment_of_vllm_answers_confined_beside_a_replica(cluster, epoch):
    need_module("vllm")
    create(
        cluster,
        "replica",
        ["python", PROGRAMS / "neighbour.py", "busy", "polite"],
        {"readinessProbe": ONCE_READY},
    )
    replica = ready_pod(cluster, "replica")
    limits = {SMS_RESOURCE: 32, MEMORY_RESOURCE: "16Gi"}
    probe = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1}
    command = ["python", *SERVE, hostimage.MODEL]
    pod = deploy(cluster, "vllm", command, limits, readinessProbe=probe, env=COMPILED_ONCE)
    assert "Paris" in answer(cluster.url(pod, 8000))
    assert inside(cluster, pod, "python", "-c", WHAT_CUDA_GIVES).split() == ["32", "1", "True"]
    first, second = (set(e["sms"]) for e in cluster.healthy_gpu()["status"]["assignments"])
    assert not first & second
    assert 8 << 30 < figure(cluster, "tenant_memory_used_bytes", pod) <= 16 << 30
    assert figure(cluster, "tenant_busy_seconds_total", pod) > 0
    assert_undisturbed(cluster, epoch)
    undeploy(cluster, pod)
    assert restarts(cluster, replica) == 0


def test_a_whole_gpu_pod_then_runs_outside_mps_and_its_load_is_in_the_metrics(cluster, epoch, gpu):
    idle_watts = wait_for(
        lambda: figure(cluster, "gpu_utilization_ratio") == 0 and figure(cluster, "gpu_power_watts"),
        "an idle GPU",
        timeout=20,
    )
    command = ["python", PROGRAMS / "neighbour.py", "busy", "polite"]
    pod = deploy(cluster, "whole", command, {GPUS_RESOURCE: 1}, readinessProbe=ONCE_READY)
    assert inside(cluster, pod, "printenv", "FLOORPLAN_GPUS").strip() == gpu.uuid
    seen = inside(cluster, pod, "python", "-c", WHAT_CUDA_GIVES).split()
    assert seen == [str(len(gpu.sides())), "0", "False"]
    wait_for(
        lambda: (figure(cluster, "tenant_busy_seconds_total", pod) or 0) > 5, "its busy time to grow", 30
    )
    assert 0.25 < figure(cluster, "gpu_utilization_ratio") <= 1
    assert idle_watts < figure(cluster, "gpu_power_watts") < 2000
    assert figure(cluster, "tenant_memory_used_bytes", pod) > 0
    assert_undisturbed(cluster, epoch)
    undeploy(cluster, pod)


def test_partitions_work_again_after_it(cluster, epoch):
    create(cluster, "again", IDLE, sms=24)
    pod = deploy(cluster, "plain", IDLE, {SMS_RESOURCE: 16, MEMORY_RESOURCE: "4Gi"})
    assert is_confined(cluster, pod)
    assert is_confined(cluster, ready_pod(cluster, "again"))
    assert_undisturbed(cluster, epoch)
    undeploy(cluster, pod)


def test_the_published_numa_node_is_that_of_the_gpus_bus_address(cluster, epoch, gpu):
    bus = run("nvidia-smi", f"--id={gpu.uuid}", "--query-gpu=pci.bus_id", "--format=csv,noheader")
    path = PCI_DEVICES / bus.strip().lower()[-12:] / "numa_node"
    node = int(path.read_text()) if path.exists() else -1
    assert cluster.healthy_gpu()["spec"].get("numaNode", -1) == node
