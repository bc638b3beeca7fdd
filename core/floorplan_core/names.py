"""The names that components share through the cluster: API group, labels, resources and variables."""

GROUP = "floorplan.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
TOPOLOGIES = "gputopologies"
WORKLOADS = "inferenceworkloads"

FINGERPRINT_LABEL = f"{GROUP}/fingerprint"
PRODUCT_LABEL = f"{GROUP}/product"
NODE_LABEL = f"{GROUP}/node"
WORKLOAD_LABEL = f"{GROUP}/workload"
# On a replica and on a ControllerRevision: the hash of the spec that it was made from.
REVISION_LABEL = f"{GROUP}/revision"
CHANGE_CAUSE_ANNOTATION = "kubernetes.io/change-cause"
# Names the workload of a pod that prepares its model, which must stay outside that workload's selector.
COMPACTION_LABEL = f"{GROUP}/compaction-for"
# A pod's copy of its ledger entry, from which a lost or outdated ledger is rebuilt.
ALLOCATION_ANNOTATION = f"{GROUP}/allocation"
# The names of a pod's GPUTopologies, with commas between, where its resources do not say.
GPU_ANNOTATION = f"{GROUP}/gpu"
# The NVIDIA_VISIBLE_DEVICES of a pod that was made before its GPU was chosen.
DEVICES_ANNOTATION = f"{GROUP}/visible-devices"
# Any pod's `partition.maxSMs` and `partition.lend`.
MAX_SMS_ANNOTATION = f"{GROUP}/max-sms"
LEND_ANNOTATION = f"{GROUP}/lend"

# The limits that any pod may set. A node lists the first two in its status, and its plugin has the third.
SMS_RESOURCE = f"{GROUP}/sms"
MEMORY_RESOURCE = f"{GROUP}/memory"
GPUS_RESOURCE = f"{GROUP}/gpus"
# A slot on whichever GPU the ledger names. Admission adds one beside the first two.
PARTITION_RESOURCE = f"{GROUP}/partition"
FOR_A_PARTITION = (PARTITION_RESOURCE, SMS_RESOURCE, MEMORY_RESOURCE)
# Keeps such a pod from the scheduler until it has its allocation.
SCHEDULING_GATE = f"{GROUP}/allocation"

# Set from the downward API by the operator; the preload library compares it with its assignment file.
POD_UID_VARIABLE = "FLOORPLAN_POD_UID"
# The preload library reads `partition.memoryTraffic` from this.
MEMORY_TRAFFIC_VARIABLE = "FLOORPLAN_MEMORY_TRAFFIC"

# MPS serves at most this many clients on one GPU.
MAX_TENANTS_PER_GPU = 48


def topology_name(node: str, index: int) -> str:
    return f"{node}-gpu{index}"


def slot_resource(index: int) -> str:
    """The extended resource of which a replica's pod asks for one."""
    return f"{GROUP}/gpu-{index}"
