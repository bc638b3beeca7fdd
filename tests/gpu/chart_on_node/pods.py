"""Workloads for the real GPU's node, and ways to look at them."""

from floorplan_core.names import API_VERSION, WORKLOAD_LABEL, WORKLOADS
from testbed.api import is_ready
from testbed.gpu import hostimage
from testbed.gpu.failures import wait_on_pods
from testbed.shell import wait_for

PROGRAMS = hostimage.CHECKOUT / "tests" / "gpu" / "programs"
IDLE = ["sh", "-c", "trap exit TERM; sleep 86400 & wait"]
# Only for vLLM on 32 SMs, since what it compiles depends on their number.
COMPILED_ONCE = [{"name": "VLLM_CACHE_ROOT", "value": str(hostimage.SCRATCH / "vllm-32")}]
# For a cold start of vLLM on a busy host. A pod that fails ends the wait at once.
START_S = 420


def create(cluster, name, command, container=None, pod=None, namespace="default", replicas=1, **partition):
    main = {"name": "main", "image": hostimage.IMAGE, "imagePullPolicy": "Never", **(container or {})}
    main["command"] = [str(word) for word in command]
    spec = {
        "replicas": replicas,
        "partition": {"sms": 8, "memory": "4Gi", **partition},
        "template": {"spec": {"containers": [main], **(pod or {})}},
    }
    body = {"apiVersion": API_VERSION, "kind": "InferenceWorkload", "metadata": {"name": name}, "spec": spec}
    cluster.create(body, namespace)


def pods_of(cluster, name):
    return cluster.items("pods", labels=f"{WORKLOAD_LABEL}={name}")


def ready_pod(cluster, name, timeout=90):
    """The oldest ready replica that is not being deleted."""

    def find():
        pods = [
            p for p in pods_of(cluster, name) if is_ready(p) and not p["metadata"].get("deletionTimestamp")
        ]
        return min(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)

    return wait_on_pods(cluster, f"{WORKLOAD_LABEL}={name}", find, f"a ready replica of {name}", timeout)


def remove(cluster, name, namespace="default"):
    cluster.delete(WORKLOADS, name, namespace)
    wait_for(lambda: not pods_of(cluster, name), f"the pods of {name} to go")


def inside(cluster, pod, *command):
    return cluster.kubectl(
        "exec", "-n", pod["metadata"]["namespace"], pod["metadata"]["name"], "--", *command
    )


def restarts(cluster, pod):
    now = cluster.get("pods", pod["metadata"]["name"], pod["metadata"]["namespace"])
    return now["status"]["containerStatuses"][0]["restartCount"]


def confined(cluster, name, reason):
    """Waits for the workload's Confined condition to have this reason."""

    def find():
        conditions = cluster.get(WORKLOADS, name).get("status", {}).get("conditions", [])
        return next((c for c in conditions if (c["type"], c.get("reason")) == ("Confined", reason)), None)

    return wait_for(find, f"{name} to be reported as {reason}", timeout=40)
