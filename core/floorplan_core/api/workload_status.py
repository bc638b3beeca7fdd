"""An InferenceWorkload's status, which the operator alone writes."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from floorplan_core.api.model import Model
from floorplan_core.api.topology import LedgerEntry

READY = "Ready"
PROGRESSING = "Progressing"
ROLLED_OUT = "RolledOut"
PLACED = "Placed"
COMPACTED = "Compacted"
CONFINED = "Confined"

# The API server decodes, validates and stores the whole status at every change of a count.
MOST_LISTED_REPLICAS = 100


class Reason(StrEnum):
    """Reasons in conditions and events. `Placed` also carries those of placement, such as InsufficientSMs."""

    ALL_READY = "AllReplicasReady"
    NOT_READY = "ReplicasNotReady"
    ALL_PLACED = "AllReplicasPlaced"
    COMPLETE = "Complete"
    ROLLING_OUT = "RollingOut"
    SCALING = "Scaling"
    DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"
    NO_HISTORY = "RevisionNotRecorded"
    NO_ROOM_TO_SURGE = "NoRoomToSurge"
    INVALID_SPEC = "InvalidSpec"
    NO_USABLE_GPU = "NoUsableGPU"
    QUOTA_EXCEEDED = "QuotaExceeded"
    POD_REFUSED = "PodRefused"
    POD_FAILED = "PodFailed"
    POD_COMPLETED = "PodCompleted"
    UNSCHEDULABLE = "Unschedulable"
    NOT_SCHEDULED = "NotScheduled"
    PREEMPTING = "Preempting"
    PREEMPTED = "Preempted"
    GPU_UNHEALTHY = "GPUUnhealthy"
    GPU_CHANGED = "GPUChanged"
    GPU_GONE = "GPUGone"
    GPU_RESTARTED = "GPURestarted"
    NODE_GONE = "NodeGone"
    DRIVER_UPGRADE = "DriverUpgrade"
    NO_ASSIGNMENT = "NoAssignment"
    COMPACTING = "Compacting"
    COMPACTED = "Compacted"
    DOWNLOADING = "Downloading"
    DOWNLOADED = "Downloaded"
    QUALITY_GATE_MISSED = "QualityGateMissed"
    PREPARATION_FAILED = "PreparationFailed"
    CLAIM_MISSING = "ClaimMissing"
    CLAIM_NOT_SHARED = "ClaimNotShared"
    SERVICE_REFUSED = "ServiceRefused"
    NO_FINDING = "NoFinding"
    HELD = "Held"
    ASSIGNED = "Assigned"
    RESIZED = "Resized"
    NOT_RESIZED = "NotResized"
    MOVED = "Moved"
    RETIRED = "Retired"


class Condition(Model):
    type: str
    """Ready, Progressing, RolledOut, Placed, Confined or Compacted."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """One CamelCase word for the cause."""
    message: str
    """The cause in full."""
    observed_generation: int
    """The generation of the spec that this was decided for."""
    last_transition_time: str
    """When `status` last changed."""


class ReplicaStatus(LedgerEntry):
    """A copy of a ledger entry."""

    node: str
    """The node of the replica's GPU."""
    gpu: str
    """The name of the GPU's GPUTopology."""


class PreparedModel(Model):
    """What a compaction pod reports in its termination message."""

    path: str = Field(pattern="^floorplan/[0-9a-f]{32}$")
    """The model's folder on the claim. A compacted one has `report.json` and `report.png` in it."""
    commit: str | None = Field(default=None, max_length=64)
    """The hub commit that `revision` stood for."""
    fma_kept: float | None = Field(default=None, allow_inf_nan=False)
    """The share of the multiply-adds that is left."""
    loss_increase: float | None = Field(default=None, allow_inf_nan=False)
    """The rise in held-out loss."""
    speedup: float | None = Field(default=None, allow_inf_nan=False)
    """Of one pass over a large batch, on the hardware that the compaction ran on."""


class ModelStatus(PreparedModel):
    request: str
    """A hash of the `spec.model` that this was made for."""
    claim_name: str
    """The claim that holds it."""
    export: Literal["native", "stock", "original"]
    """`native` is for the built-in server, `stock` for other images, and `original` is not compacted."""


class CompactionProgress(Model):
    phase: str = Field(max_length=32)
    """preparing, learn, pressure, recover or exporting."""
    step: int = Field(ge=0, le=10**9)
    """Training steps done."""
    steps: int = Field(ge=0, le=10**9)
    """Training steps in all."""


class RolloutStatus(Model):
    revision: str | None = None
    """The hash of the current spec, which its pods have as the label floorplan.dev/revision. Absent while the
    spec is invalid or its model is being prepared."""
    number: int | None = None
    """The number of that revision in the workload's history."""
    stable_revision: str | None = None
    """The last revision that served alone. Its replicas are made again while a rollout relies on them."""
    stable_replicas: int = 0
    """How many of those are kept up."""
    most_replicas_done: int | None = None
    """The most replicas that have been up to date and available at once in this rollout."""
    last_progress_time: str | None = None
    """When that last rose, or the rollout began. Both are absent once it is complete."""


class WorkloadStatus(Model):
    """Written by the operator alone."""

    observed_generation: int = 0
    """The generation of the spec that the operator last acted on."""
    replicas: int = 0
    """Replicas that hold a partition and are not being removed."""
    ready_replicas: int = 0
    """Those of `replicas` whose pod is ready."""
    available_replicas: int = 0
    """Those that have been ready for `minReadySeconds`."""
    updated_replicas: int = 0
    """Those of `replicas` that were made from the current spec."""
    selector: str = ""
    """The label selector of the replicas' pods, for the scale subresource."""
    assignments: list[ReplicaStatus] = Field(default_factory=list)
    """Each replica's pod, node, GPU and SM ids, for up to 100 replicas. A terminating replica is listed
    until its SMs are free. Every pod has its own entry in the annotation floorplan.dev/allocation."""
    partitions: list[str] | None = None
    """The same for people, a line each. With the chart value operator.briefStatus it takes the place of
    `assignments`."""
    model: ModelStatus | None = None
    """The last model that was prepared and passed its gate, which is the one that replicas get."""
    compaction: CompactionProgress | None = None
    """How far a running compaction has come."""
    rollout: RolloutStatus | None = None
    """The revisions in use, and how the change from one to the other goes."""
    conditions: list[Condition] = Field(default_factory=list)
    """Ready: all replicas are. Placed: all have a GPU, or why not. Progressing: False when stuck.
    RolledOut: all are up to date and available, which is what a pipeline waits for.
    Confined: no node has seen a pod refused, outside its partition or without its GPU.
    Compacted: the model of the current spec is on its claim."""

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)
