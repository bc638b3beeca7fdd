"""One manifest on the real GPU's node: a real model goes through its Job and its gate to stock vLLM."""

import shutil
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.vllm.server import MODEL_NAME, SERVE
from floorplan_core.names import API_VERSION, WORKLOAD_LABEL, WORKLOADS
from testbed.api import Object, is_ready
from testbed.cluster import Cluster
from testbed.gpu import hostimage
from testbed.gpu.failures import TENANTS, wait_on_pods
from testbed.shell import wait_for
from testbed.tools import chat_model

# As the node sees it.
FOLDER = "/var/lib/models"
# Training keeps a batch's activations and several copies of its logits.
PARTITION = {"sms": 32, "memory": "40Gi"}

_FAILURES = ("QualityGateMissed", "PreparationFailed", "PodRefused", "InvalidSpec")


def fill_claim(cluster: Cluster, text: Path | None = None) -> Path:
    """Make the claim `models`, with the original model and some text. By default that is Python's manual."""
    folder = cluster.nodes["node1"].path(FOLDER)
    shutil.copytree(chat_model(), folder / "original")
    folder.chmod(0o777)
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    manual = "\n".join(dict.fromkeys(paragraph for paragraph in paragraphs if len(paragraph) > 100))
    (folder / "text.txt").write_text(text.read_text() if text else manual)
    size, modes = {"storage": "10Gi"}, {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    for kind, spec in (
        ("PersistentVolume", {"capacity": size, "hostPath": {"path": FOLDER}, **modes}),
        ("PersistentVolumeClaim", {"resources": {"requests": size}, **modes}),
    ):
        cluster.create({"apiVersion": "v1", "kind": kind, "metadata": {"name": "models"}, "spec": spec})
        # A claim that comes before its volume is available waits for the controller's next round.
        wait_for(lambda: cluster.items("persistentvolumes")[0]["status"]["phase"] != "Pending", "the volume")
    return folder


def manifest(name: str, compaction: Object) -> Object:
    model = {
        "source": "pvc://models/original",
        "storage": {"claimName": "models"},
        "compaction": {"data": "pvc://models/text.txt", "partition": PARTITION, **compaction},
    }
    container = {
        "name": "vllm",
        "image": hostimage.IMAGE,
        "imagePullPolicy": "Never",
        "command": ["python", *SERVE, "$(FLOORPLAN_MODEL_PATH)", f"--served-model-name={MODEL_NAME}"],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1},
    }
    spec = {"partition": PARTITION, "model": model, "template": {"spec": {"containers": [container]}}}
    return {"apiVersion": API_VERSION, "kind": "InferenceWorkload", "metadata": {"name": name}, "spec": spec}


def serving(cluster: Cluster, name: str, timeout: float = 900) -> tuple[Object, Object]:
    """The workload's status and its one pod, once that is ready."""

    def ready() -> Object | None:
        workload = cluster.get(WORKLOADS, name) or {}
        for condition in workload.get("status", {}).get("conditions", []):
            # For up to 30 s after an install, the API server cannot look up a pod's owner. That passes.
            if condition["reason"] in _FAILURES and "RESTMapping" not in condition["message"]:
                raise RuntimeError(f"{name}: {condition['reason']}: {condition['message']}")
        return workload["status"] if is_ready(workload) else None

    status = wait_on_pods(cluster, TENANTS, ready, f"{name} to serve", timeout)
    (pod,) = cluster.items("pods", "default", f"{WORKLOAD_LABEL}={name}")
    return status, pod
