"""Workloads that the models and the API server must both refuse, and words that both must say."""

from tests.core.builders import template, workload


def valid(name="chat", **fields):
    return workload(name, **{"template": template(), **fields})


def with_variable(name):
    return valid(template=template({"env": [{"name": name, "value": "1"}]}))


def with_resource(kind, name):
    return valid(template=template({"resources": {kind: {name: 1}}}))


TWO_CONTAINERS = {"spec": {"containers": [{"name": "a", "image": "x"}, {"name": "b", "image": "x"}]}}
MODEL = {"source": "hf://org/model", "storage": {"claimName": "models"}}
BORROWER = {"sms": 32, "memory": "8Gi", "maxSMs": 32, "lend": "WhenIdle"}

REFUSED = {
    **{
        f"sms {v!r}": (valid(partition={"sms": v}), "partition.sms")
        for v in (0, -8, 1025, 1.5, "32", "All", True)
    },
    **{
        f"memory {v!r}": (valid(partition={"memory": v}), "partition.memory")
        for v in ("16GB", "16 Gi", "16gi", "16m", "-1Gi", "0", "", "2Pi", "1e99", 16, True)
    },
    **{f"clusterSize {v}": (valid(partition={"clusterSize": v}), "clusterSize") for v in (3, 16, True)},
    **{f"replicas {v!r}": (valid(replicas=v), "replicas") for v in (-1, 10_001, "2", 1.5, True)},
    "affinity": (valid(partition={"affinity": "Packed"}), "affinity"),
    "a misspelt field": (valid(partition={"clustersize": 2}), "unknown field"),
    "a field in snake_case": (valid(partition={"cluster_size": 2}), "unknown field"),
    "a long name": (valid("n" * 64), "at most 63"),
    "no way to roll": (valid(strategy={"maxSurge": "0%"}), "may not both be 0"),
    "no way to roll, as a Deployment says it": (
        valid(strategy={"maxSurge": 2, "rollingUpdate": {"maxSurge": 0}}),
        "may not both be 0",
    ),
    "a deadline that no replica can meet": (valid(minReadySeconds=1800), "must be greater than"),
    "a share": (with_resource("limits", "floorplan.dev/sms"), "may not ask for"),
    "a MIG slice": (with_resource("limits", "nvidia.com/mig-1g.10gb"), "may not ask for"),
    "a percentage": (valid(strategy={"maxSurge": "101%"}), "maxSurge"),
    "In with no values": (
        valid(gpuSelector={"matchExpressions": [{"key": "a", "operator": "In"}]}),
        "need values",
    ),
    "memoryTraffic Slow": (valid(partition={"memoryTraffic": "Slow"}), "memoryTraffic"),
    "maxSMs below sms": (valid(partition={"maxSMs": 31}), "partition.maxSMs"),
    "maxSMs 'All'": (valid(partition={"maxSMs": "All"}), "partition.maxSMs"),
    "lend Sometimes": (valid(partition={"lend": "Sometimes"}), "partition.lend"),
    **{
        f"{name} with {whole}": (valid(partition={"sms": "all", name: value, **more}), f"partition.{name}")
        for name, value in (("maxSMs", "all"), ("lend", "Always"))
        for whole, more in (("all SMs", {}), ("gpus", {"gpus": 1, "memory": "all"}))
    },
    "a compaction that borrows": (
        valid(model={**MODEL, "compaction": {"data": "pvc://data/text", "partition": BORROWER}}),
        "does not borrow",
    ),
    "nodeName": (valid(template=template(nodeName="a")), "nodeName may not be set"),
    "no container": (valid(template={"spec": {"containers": []}}), "containers"),
    "two containers": (valid(template=TWO_CONTAINERS), "partition.container must name"),
    "a missing container": (valid(partition={"container": "other"}), "partition.container must name"),
    "a whole GPU": (with_resource("limits", "nvidia.com/gpu"), "may not ask for"),
    "a slot": (with_resource("requests", "floorplan.dev/gpu-0"), "may not ask for"),
    **{
        name: (with_variable(name), "may not set")
        for name in (
            "NVIDIA_VISIBLE_DEVICES",
            "CUDA_MPS_PIPE_DIRECTORY",
            "FLOORPLAN_POD_UID",
            "FLOORPLAN_SLOT",
        )
    },
    "an init container": (
        valid(template=template(initContainers=[{"name": "i", "env": [{"name": "CUDA_MPS_X"}]}])),
        "may not set",
    ),
}

ACCEPTED = {
    **{
        f"memory {v!r}": valid(partition={"memory": v})
        for v in ("1.5Gi", "500M", "16e9", "1Mi", "all", 2**34)
    },
    "all SMs": valid(partition={"sms": "all"}),
    "a borrower": valid(partition=BORROWER),
    "all SMs, never lent": valid(partition={"sms": "all", "lend": "Never"}),
    "no replicas": valid(replicas=0),
    "a chosen container": valid(template=TWO_CONTAINERS, partition={"container": "b"}),
    "Recreate": valid(strategy={"type": "Recreate", "maxSurge": 0}),
    "percentages": valid(strategy={"maxSurge": 0, "maxUnavailable": "25%"}),
    "a Deployment's strategy": valid(strategy={"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "25%"}}),
    "half a CPU": valid(template=template({"resources": {"limits": {"cpu": 0.5}}})),
    "its own preload": with_variable("LD_PRELOAD"),
}
