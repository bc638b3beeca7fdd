"""The main job: the chart, a real kubelet, NVIDIA's runtime, and unmodified vLLM that keeps answering."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.vllm.server import SERVE
from testbed.api import is_ready
from testbed.controlplane import NAMESPACE
from testbed.gpu.hostimage import MODEL
from testbed.shell import run, wait_for
from tests.gpu.chart_on_node.pods import (
    PROGRAMS,
    START_S,
    create,
    inside,
    pods_of,
    ready_pod,
    remove,
    restarts,
)
from tests.gpu.support import FLOORPLAN, need_module

pytestmark = pytest.mark.gpu

LIMIT = 8 << 30
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 12345,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def answer(url):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 32}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60, trust_env=False)
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


@contextlib.contextmanager
def asked_all_along(cluster, pod):
    """Four clients ask without a pause, and every answer must be right."""
    url, done = cluster.url(pod, 8000), threading.Event()

    def ask():
        count = 0
        while not (count and done.is_set()):
            assert "Paris" in answer(url)
            count += 1
        return count

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(ask) for _ in range(4)]
        try:
            yield
        finally:
            done.set()
        print(sum(client.result() for client in clients), "right answers")
    assert restarts(cluster, pod) == 0


@pytest.fixture(scope="module")
def servers(cluster):
    need_module("vllm")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}}
    )
    wait_for(lambda: cluster.get("serviceaccounts", "default", "strict"), "the service account")
    container = {"readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1}}
    command = ["python", *SERVE, MODEL]
    create(
        cluster,
        "chat",
        command,
        container | {"securityContext": RESTRICTED},
        None,
        "strict",
        sms=32,
        memory="8Gi",
    )
    create(cluster, "other", command, container, sms=30, clusterSize=2, memory="8Gi")
    return {name: ready_pod(cluster, name, timeout=START_S) for name in ("chat", "other")}


@pytest.fixture
def under_load(cluster, servers):
    with asked_all_along(cluster, servers["chat"]):
        yield


def test_the_installed_chart_probes_the_gpu(cluster, install_s, gpu):
    print(f"{install_s:.1f} s from helm install to a healthy GPU")
    spec = cluster.healthy_gpu()["spec"]
    assert (spec["source"], spec["uuid"], spec["fingerprint"]) == ("Probed", gpu.uuid, gpu.fingerprint)


def test_two_servers_with_no_memory_flag_answer_and_one_is_not_root(cluster, servers):
    for name, pod in servers.items():
        assert "Paris" in answer(cluster.url(pod, 8000))
        namespace = pod["metadata"]["namespace"]
        wait_for(lambda n=name, ns=namespace: is_ready(cluster.get("inferenceworkloads", n, ns)), name)
    assert inside(cluster, servers["chat"], "id", "-u") == "12345\n"


def test_doctor_warns_of_nothing_and_no_process_is_foreign_or_reported(cluster, servers):
    printed = run(*FLOORPLAN, "doctor", env=cluster.env)
    print(printed)
    assert {line.split()[0] for line in printed.splitlines()} == {"ok"}
    spec = cluster.healthy_gpu()["spec"]
    assert (spec["health"].get("reason"), spec.get("findings")) == (None, None)


def test_each_pods_memory_is_in_the_metrics_and_in_its_own_nvidia_smi(cluster, servers):
    (prober,) = cluster.component("prober")
    metrics = httpx.get(f"{cluster.url(prober, 8080)}/metrics", trust_env=False).text
    used = dict(
        re.findall(r'^floorplan_tenant_memory_used_bytes{.*tenant_pod="(.*?)".*} (\S+)', metrics, re.M)
    )
    for pod in servers.values():
        shown = inside(
            cluster, pod, "nvidia-smi", "--query-gpu=memory.total,memory.used", "--format=csv,noheader"
        )
        print(float(used[pod["metadata"]["name"]]) / 2**20, shown)
        total, in_use = map(int, re.findall(r"\d+", shown))
        assert 0.75 * LIMIT < float(used[pod["metadata"]["name"]]) <= LIMIT
        assert 0.75 * total < in_use <= total == 7168
        assert "/   7168MiB" in inside(cluster, pod, "nvidia-smi")


def neighbour(cluster, name, *manner, replicas=1):
    container = {
        "readinessProbe": {"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 1},
        "livenessProbe": {
            "exec": {"command": ["test", "!", "-e", "/tmp/sick"]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 1,
        },
    }
    command = ["python", PROGRAMS / "neighbour.py", *manner]
    create(cluster, name, command, container, {"terminationGracePeriodSeconds": 6}, replicas=replicas)


def stopped_safely(cluster, pod, how):
    """After a forced deletion the kubelet may kill before MPS has answered, so the hold is what counts."""
    (mps,) = cluster.component("mps")
    done = "held the GPU work" if how == "force" else r"ended the GPU work of process \d+"
    line = re.compile(f"{done} of pod {pod['metadata']['uid']}")
    wait_for(
        lambda: line.search(cluster.kubectl("logs", "-n", NAMESPACE, mps["metadata"]["name"])),
        "a safe stop",
        20,
    )


def kill(cluster, pod, how):
    if how == "liveness":
        inside(cluster, pod, "touch", "/tmp/sick")
        wait_for(lambda: restarts(cluster, pod), "the restart")
    else:
        cluster.delete("pods", pod["metadata"]["name"], grace=0 if how == "force" else None)
    stopped_safely(cluster, pod, how)


@pytest.fixture(scope="module")
def safe_stop(cluster, servers):
    """Shown on idle neighbours first, since killing a busy one without it could fault the GPU."""
    neighbour(cluster, "idle", "idle", "stubborn", replicas=3)
    wait_for(lambda: sum(map(is_ready, pods_of(cluster, "idle"))) == 3, "the idle neighbours")
    for pod, how in zip(pods_of(cluster, "idle"), ("delete", "liveness", "force"), strict=True):
        kill(cluster, pod, how)
    remove(cluster, "idle")


@pytest.mark.usefixtures("safe_stop", "under_load")
def test_no_request_fails_while_a_busy_neighbour_is_deleted_ten_times(cluster, servers):
    neighbour(cluster, "polite", "busy", "polite", replicas=2)
    neighbour(cluster, "stubborn", "busy", "stubborn", replicas=2)
    for _ in range(5):
        cluster.delete("pods", ready_pod(cluster, "polite")["metadata"]["name"])
        kill(cluster, ready_pod(cluster, "stubborn"), "delete")
    cluster.delete("inferenceworkloads", "polite")


@pytest.mark.usefixtures("safe_stop", "under_load")
@pytest.mark.parametrize("how", ["liveness", "force"])
def test_no_request_fails_while_a_busy_neighbour_is_killed(cluster, how):
    neighbour(cluster, how, "busy", "stubborn")
    kill(cluster, ready_pod(cluster, how), how)
    ready_pod(cluster, how)
    cluster.delete("inferenceworkloads", how)


@pytest.mark.usefixtures("safe_stop", "under_load")
def test_no_request_fails_while_the_other_server_is_deleted_under_load(cluster, servers):
    url = cluster.url(servers["other"], 8000)

    def ask_until_it_goes():
        with contextlib.suppress(httpx.HTTPError):
            while answer(url):
                pass

    with ThreadPoolExecutor(1) as pool:
        answer(url)
        asking = pool.submit(ask_until_it_goes)
        remove(cluster, "other")
        asking.result()


@pytest.mark.usefixtures("under_load")
def test_no_request_fails_while_components_restart_the_chart_is_upgraded_and_the_kubelet_restarts(cluster):
    def uids(names):
        return {pod["metadata"]["uid"] for name in names for pod in cluster.component(name)}

    replaced = ("operator", "prober", "deviceplugin")
    mps, epoch = uids(["mps"]), cluster.healthy_gpu()["spec"]["epoch"]
    pods = [pod for name in replaced for pod in cluster.component(name)]
    for pod in pods:
        cluster.kill(pod)
    wait_for(lambda: all(restarts(cluster, pod) for pod in pods) and cluster.is_deployed(), "the restarts")

    before, more = uids(replaced), {"resources": {"requests": {"cpu": "150m"}}}
    cluster.install(cluster.values | {"operator": more, "node": more})
    wait_for(lambda: not before & uids(replaced) and cluster.is_deployed(), "the upgrade")

    cluster.nodes["node1"].kubelet.restart()
    neighbour(cluster, "newcomer", "idle", "polite")
    ready_pod(cluster, "newcomer")
    assert (uids(["mps"]), cluster.healthy_gpu()["spec"]["epoch"]) == (mps, epoch)
