"""InferenceWorkload: replicas of a pod, each with a partition of one GPU."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictInt,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from floorplan_core.api.model import Metadata, Model, cel
from floorplan_core.api.overlay import overlay
from floorplan_core.api.partition import Partition, Policy, int_or_string
from floorplan_core.api.selector import LabelSelector
from floorplan_core.api.template import check_template

MAX_REPLICAS = 10_000
# A workload's name is the value of a label on its pods.
MAX_NAME_LENGTH = 63

# The fields of `spec` that a revision keeps, and that a rollback puts back.
REVISED_FIELDS = ("partition", "gpuSelector", "template", "model")

SERVER_CONTAINER = "server"
COMPACTION_CONTAINER = "compaction"
SERVICE_NAME_PATTERN = "[a-z][-a-z0-9]*"
SERVICE_NAME_RULE = (
    "with model.server the name is a Service's too: it must start with a letter, and have no dot"
)

_STORAGE_RULE = "compaction needs storage for its result"
_BORROWING_RULE = "a compaction does not borrow SMs, so leave partition.maxSMs out"
_BUDGET_RULE = "targetSpeedup takes the place of targetFMA, so leave that out"
_COUNT_RULE = f"should be a whole number from 0 to {MAX_REPLICAS}, or a percentage from 0% to 100%"
_PERCENT_PATTERN = "(100|[1-9]?[0-9])%"
_STRATEGY_RULE = "maxSurge and maxUnavailable may not both be 0, or no rollout could start"
_DEADLINE_RULE = "progressDeadlineSeconds must be greater than minReadySeconds"


def _check_count(value: object) -> object:
    if type(value) is int and 0 <= value <= MAX_REPLICAS:
        return value
    if isinstance(value, str) and re.fullmatch(_PERCENT_PATTERN, value):
        return value
    raise ValueError(f"{_COUNT_RULE}, not {value!r:.40}")


ReplicaCount = Annotated[
    int | str,
    BeforeValidator(_check_count),
    int_or_string(0, MAX_REPLICAS, f"self.matches('^{_PERCENT_PATTERN}$')", _COUNT_RULE),
]


class RollingUpdate(Model):
    max_surge: ReplicaCount | None = None
    """Takes the place of `strategy.maxSurge`."""
    max_unavailable: ReplicaCount | None = None
    """Takes the place of `strategy.maxUnavailable`."""


class Strategy(Model):
    """How replicas are replaced when `partition`, `gpuSelector`, `template` or the model changes."""

    model_config = cel(
        (
            "self.type == 'Recreate'"
            + "".join(
                f" || !(has(self.rollingUpdate) && has(self.rollingUpdate.{name})"
                f" ? string(self.rollingUpdate.{name}) in ['0', '0%'] : string(self.{name}) in ['0', '0%'])"
                for name in ("maxSurge", "maxUnavailable")
            ),
            _STRATEGY_RULE,
        )
    )

    type: Literal["RollingUpdate", "Recreate"] = "RollingUpdate"
    """RollingUpdate replaces a few replicas at a time. Recreate stops all the old ones first."""
    max_surge: ReplicaCount = 1
    """How many replicas may exist beyond `replicas` in a rolling update; each needs a free partition. A
    percentage of `replicas` rounds up."""
    max_unavailable: ReplicaCount = 0
    """How many of `replicas` may be unready in a rolling update. A percentage rounds down."""
    rolling_update: RollingUpdate | None = None
    """The same two limits, where a Deployment has them."""

    @model_validator(mode="after")
    def _a_rollout_can_start(self) -> Self:
        if self.type == "RollingUpdate" and set(self._written_limits()) <= {0, "0%"}:
            raise ValueError(_STRATEGY_RULE)
        return self

    def _written_limits(self) -> tuple[int | str, int | str]:
        nested = self.rolling_update or RollingUpdate()
        return (
            self.max_surge if nested.max_surge is None else nested.max_surge,
            self.max_unavailable if nested.max_unavailable is None else nested.max_unavailable,
        )

    def limits(self, replicas: int) -> tuple[int, int]:
        """maxSurge and maxUnavailable as counts, never both 0."""
        surge, unavailable = self._written_limits()
        if isinstance(surge, str):
            surge = -(-replicas * int(surge[:-1]) // 100)
        if isinstance(unavailable, str):
            unavailable = replicas * int(unavailable[:-1]) // 100
        return surge, unavailable if surge or unavailable else 1


def _check_overlay(template: dict[str, Any] | None, container: str, partition: Partition | None) -> None:
    if partition and partition.container not in (None, container):
        raise ValueError(f"partition.container must be absent, or {container}")
    check_template(overlay({"spec": {"containers": [{"name": container}]}}, template or {}), container)


class _Location(NamedTuple):
    """Text that both the models and the API server hold to a pattern, with no `..` in its path."""

    pattern: str
    form: str

    def check(self, value: str) -> str:
        if len(value) > 1024 or not re.fullmatch(self.pattern, value) or ".." in value.split("/"):
            raise ValueError(f"should look like {self.form}, not {value!r:.80}")
        return value

    def schema(self) -> WithJsonSchema:
        test = f"self.matches('^({self.pattern})$') && !('..' in self.split('/'))"
        rule = {"rule": test, "message": f"should look like {self.form}"}
        return WithJsonSchema({"type": "string", "maxLength": 1024, "x-kubernetes-validations": [rule]})


_OBJECT_NAME = "[a-z0-9]([-.a-z0-9]*[a-z0-9])?"
_HUB_NAME = "[A-Za-z0-9_][-.A-Za-z0-9_]*"
_MODEL = _Location(
    f"hf://{_HUB_NAME}(/{_HUB_NAME})?|pvc://{_OBJECT_NAME}(/.*)?", "hf://owner/name or pvc://claim/path"
)
_DATA = _Location(f"pvc://{_OBJECT_NAME}/.+", "pvc://claim/path")

ObjectName = Annotated[str, Field(pattern=f"^{_OBJECT_NAME}$", max_length=253)]
ModelLocation = Annotated[str, AfterValidator(_MODEL.check), _MODEL.schema()]
DataLocation = Annotated[str, AfterValidator(_DATA.check), _DATA.schema()]


def claim_and_path(location: str) -> tuple[str, str] | None:
    """The parts of a `pvc://` location. None for one on the hub."""
    claim, _, path = location.removeprefix("pvc://").partition("/")
    return (claim, path.strip("/")) if location.startswith("pvc://") else None


class SecretKey(Model):
    name: ObjectName
    """A Secret in the workload's namespace."""
    key: str = Field(min_length=1, max_length=253)
    """The key that holds the token."""


class Storage(Model):
    claim_name: ObjectName
    """A PersistentVolumeClaim in the workload's namespace. Replicas on several nodes need ReadWriteMany."""


class Server(Model):
    args: list[Annotated[str, Field(max_length=4096)]] = Field(default_factory=list, max_length=64)
    """More options for `floorplan serve`."""


class Compaction(Model):
    model_config = cel(
        ("!has(self.targetSpeedup) || self.targetFMA == 0.5", _BUDGET_RULE),
        # The API server rounds a minimum down before it compares a whole number with it.
        ("!has(self.targetSpeedup) || self.targetSpeedup > 1.0", "targetSpeedup must be more than 1"),
        ("self.targetFMA > 0.0", "targetFMA must be more than 0"),
        ("!has(self.partition) || !has(self.partition.maxSMs)", _BORROWING_RULE),
    )

    target_fma: float = Field(default=0.5, ge=0.01, le=0.99, strict=True, alias="targetFMA")
    """The share of the model's multiply-adds that is kept."""
    target_speedup: float | None = Field(default=None, ge=1.01, le=100, strict=True)
    """In place of `targetFMA`: how many times as fast as the original the model should run. It is timed where
    the compaction runs, so give that a `partition` with as many SMs as the replicas have."""
    data: DataLocation
    """Text like that which the model will see in service: a file or a folder, as `pvc://claim/path`."""
    max_loss_increase: float | None = Field(default=None, ge=0, le=1000, strict=True)
    """Nothing is deployed if the held-out loss rises by more: nats a token, or for an embedder 1 - cosine
    with the mean vector taken out."""
    steps: StrictInt = Field(default=4000, ge=1, le=10_000_000)
    """Training steps in all."""
    partition: Partition | None = None
    """What the compaction gets of one GPU, with no `maxSMs`. Absent: it runs on CPUs."""
    template: dict[str, Any] | None = None
    """Merged over the compaction's pod, whose container is named `compaction`."""

    @model_validator(mode="after")
    def _the_template_is_allowed(self) -> Self:
        _check_overlay(self.template, COMPACTION_CONTAINER, self.partition)
        return self

    @model_validator(mode="after")
    def _it_does_not_borrow(self) -> Self:
        if self.partition and self.partition.max_sms:
            raise ValueError(_BORROWING_RULE)
        return self

    @model_validator(mode="after")
    def _there_is_one_budget(self) -> Self:
        # The API server fills the default in, so that value cannot be told from none.
        if self.target_speedup and self.target_fma != 0.5:
            raise ValueError(_BUDGET_RULE)
        return self


class ModelSpec(Model):
    model_config = cel(("!has(self.compaction) || has(self.storage)", _STORAGE_RULE))

    source: ModelLocation
    """`hf://owner/name` for a model on the Hugging Face hub, or `pvc://claim/path` for a folder."""
    revision: str = Field(default="main", min_length=1, max_length=255)
    """A branch, tag or commit of a hub model. A branch that moves later is not followed."""
    token_secret_ref: SecretKey | None = None
    """The hub token, for a private or gated model. Only the container that downloads gets it."""
    storage: Storage | None = None
    """Where downloads and compacted models are kept. Without it, each replica downloads its own copy."""
    server: Server | None = None
    """Selects the built-in OpenAI-compatible server, behind the Service `<name>:8000`. `template` is then
    merged over its pod, whose container is named `server`."""
    compaction: Compaction | None = None
    """Shrinks the model before any replica gets it."""

    @model_validator(mode="after")
    def _a_result_has_a_home(self) -> Self:
        if self.compaction and not self.storage:
            raise ValueError(_STORAGE_RULE)
        return self

    @property
    def needs_preparing(self) -> bool:
        """Whether a pod must put the model on `storage` before replicas can start."""
        return bool(self.compaction or (self.storage and not claim_and_path(self.source)))


class WorkloadSpec(Model):
    """What to run. Every field may change at any time."""

    model_config = cel(("self.progressDeadlineSeconds > self.minReadySeconds", _DEADLINE_RULE))

    replicas: StrictInt = Field(default=1, ge=0, le=MAX_REPLICAS)
    """How many pods to run."""
    partition: Partition
    """What each replica gets: a part of one GPU, or whole ones."""
    gpu_selector: LabelSelector = LabelSelector()
    """Limits replicas to the GPUTopology objects with matching labels, such as floorplan.dev/product."""
    placement: Policy = "Spread"
    """Spread puts replicas on as many GPUs as it can, short of the last empty ones and the largest. Pack
    fills the GPUs in use first. A change moves no replica."""
    strategy: Strategy = Strategy()
    """How replicas are replaced when the spec changes."""
    min_ready_seconds: StrictInt = Field(default=0, ge=0, le=2**31 - 1)
    """How long a new replica must have been ready before it counts as available, and an old one may stop."""
    progress_deadline_seconds: StrictInt = Field(default=1800, ge=1, le=2**31 - 1)
    """A rollout in which no further replica becomes available for this long is reported as
    ProgressDeadlineExceeded. It is not undone. The time to download to `storage` or compact is left out."""
    revision_history_limit: StrictInt = Field(default=10, ge=0, le=1000)
    """How many earlier revisions are kept for `floorplan rollout undo`. The last that served is kept too."""
    template: dict[str, Any] | None = None
    """A pod template with an unmodified CUDA image. It may not ask for `nvidia.com/gpu` or
    `floorplan.dev/*`, or set `nodeName`, `CUDA_MPS_*` or `NVIDIA_VISIBLE_DEVICES`. A cluster requires it
    unless `model.server` is set; `floorplan plan` does not."""
    model: ModelSpec | None = None
    """A model to fetch, and perhaps compact. Replicas find its folder in FLOORPLAN_MODEL_PATH."""

    @property
    def built_in_server(self) -> bool:
        return self.model is not None and self.model.server is not None

    @model_validator(mode="after")
    def _the_template_is_allowed(self) -> Self:
        if self.built_in_server:
            _check_overlay(self.template, SERVER_CONTAINER, self.partition)
        elif self.template:
            check_template(self.template, self.partition.container)
        return self

    @model_validator(mode="after")
    def _a_replica_can_meet_the_deadline(self) -> Self:
        if self.progress_deadline_seconds <= self.min_ready_seconds:
            raise ValueError(_DEADLINE_RULE)
        return self


class InferenceWorkload(Model):
    """Replicas of a pod, each held to its own SMs and memory on one GPU."""

    api_version: Literal["floorplan.dev/v1alpha1"] = "floorplan.dev/v1alpha1"
    kind: Literal["InferenceWorkload"] = "InferenceWorkload"
    metadata: Metadata
    spec: WorkloadSpec
    # Left unparsed, so that no status can make a valid spec unreadable.
    status: dict[str, Any] | None = None

    @field_validator("metadata")
    @classmethod
    def _the_name_fits_a_label(cls, metadata: dict[str, Any]) -> dict[str, Any]:
        if len(metadata["name"]) > MAX_NAME_LENGTH:
            raise ValueError(f"name may have at most {MAX_NAME_LENGTH} characters")
        return metadata

    @model_validator(mode="after")
    def _the_name_suits_a_service(self) -> Self:
        if self.spec.built_in_server and not re.fullmatch(SERVICE_NAME_PATTERN, self.name):
            raise ValueError(SERVICE_NAME_RULE)
        return self

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def namespace(self) -> str:
        return str(self.metadata.get("namespace") or "default")
