"""GPUTopology: one GPU's measured layout, and the ledger of who holds which of its SMs."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from floorplan_core.api.model import Metadata, Model, cel

# Bounds on input, far above any GPU made so far (a B200 has 148 SMs in 8 GPCs).
MAX_SMS = 1024
MAX_GPCS = 64
MAX_LEDGER_ENTRIES = 256
MAX_GPUS_PER_POD = 16

Index = Annotated[int, Field(ge=0, lt=MAX_SMS, strict=True)]
Sms = Annotated[list[Index], Field(min_length=1, max_length=MAX_SMS)]
Side = Annotated[int, Field(ge=0, le=1, strict=True)]
Name = Annotated[str, Field(min_length=1, max_length=253)]

Split = Literal["aligned", "fine", "whole"]
Profile = Literal["Balanced", "Compute", "Bandwidth"]
Lend = Literal["Never", "WhenIdle", "ForBursts", "Always"]
HealthState = Literal["Healthy", "Unhealthy", "Unsupported"]


class Gpc(Model):
    """A cluster of SMs."""

    side: Side
    """The L2 and HBM partition that this GPC is near. Side 0 holds SM 0."""
    sms: Sms
    """The SMs that thread-block clusters can use."""


class LonePair(Model):
    """A pair of SMs outside every large thread-block cluster."""

    sms: list[Index] = Field(min_length=2, max_length=2)
    """Two SMs that never join a cluster larger than 2."""
    side: Side
    """The side that the pair is near."""
    gpc: Index | None = None
    """Index into `gpcs`. Absent when the measurement was not clear."""


class Splits(Model):
    aligned: list[Sms] = Field(default_factory=list, max_length=MAX_SMS)
    """The driver's groups of 8 SMs of one GPC, in its order. Empty on a GPU with no clusters."""
    fine: list[Sms] = Field(default_factory=list, max_length=MAX_SMS)
    """The driver's smallest groups, in its order: pairs on Hopper."""


class SideHash(Model):
    granule_bytes: int = Field(ge=1)
    """The length of a run of addresses that is near one side."""
    bits: list[Annotated[int, Field(ge=0, lt=64)]] = Field(max_length=64)
    """Address bits whose parity gives the side within a 2 MiB page, up to one bit a page."""


class LatencyCycles(Model):
    l2_local: int = Field(alias="l2Local")
    """An atomic that hits the near L2."""
    l2_remote: int | None = Field(default=None, alias="l2Remote")
    """An atomic that hits the far L2. Absent on a GPU with one side."""
    hbm_local: int | None = None
    """A load from near memory."""
    hbm_remote: int | None = None
    """A load from far memory. Absent on a GPU with one side."""


class Link(Model):
    """An NVLink connection to another GPU of the node, direct or through a switch."""

    gpu: Index
    """The other GPU's index."""
    lanes: int = Field(ge=1, le=1024)
    """How many links carry it."""


class Health(Model):
    state: HealthState = "Healthy"
    """Only a Healthy GPU takes new replicas."""
    reason: str | None = None
    """One CamelCase word, such as MIGEnabled or ProbeInconsistent."""
    message: str | None = None
    """What was seen, and what to do about it."""


class Finding(Model):
    """Something that the node saw of one tenant's confinement."""

    pod_uid: str = Field(alias="podUID", max_length=253)
    """The tenant's pod."""
    reason: str = Field(max_length=63)
    """Held: a process went round the preload library and is confined all the same. Refused: one was stopped
    before it used the GPU. Unconfined: one used the GPU outside the partition. NoGPU: the container runtime
    gave the container no driver."""
    message: str = Field(max_length=1024)
    """Which process, and what to do about it."""


class TopologySpec(Model):
    """Written by the GPU's node. A GPU that could not be probed has no layout, and `health` says why."""

    model_config = cel(
        ("self.node == oldSelf.node && self.index == oldSelf.index", "node and index cannot change")
    )

    node: Name
    """The node that holds the GPU."""
    index: Index
    """The GPU's index on its node, as NVML counts."""
    uuid: Name
    """The GPU's UUID."""
    product: Name
    """The product name, as the driver gives it."""
    compute_capability: str
    """Such as 9.0."""
    driver_version: str
    """The driver under which the layout was measured."""
    memory_bytes: int = Field(ge=0, lt=2**53)
    """The GPU's total memory."""
    source: Literal["Probed", "Recorded"]
    """Recorded layouts are replayed from a file and say nothing of the node's hardware."""
    gpcs: list[Gpc] = Field(default_factory=list, max_length=MAX_GPCS)
    """The GPCs, ordered by their lowest SM. On a GPU with no clusters, one entry a side."""
    lone_pairs: list[LonePair] = Field(default_factory=list, max_length=MAX_SMS // 2)
    """Pairs that only clusters of 1 or 2 can use."""
    splits: Splits = Splits()
    """The groups from which the driver builds partitions."""
    side_hash: SideHash | None = None
    """How addresses map to sides. Absent on a GPU with one side, or when no parity fits."""
    latency_cycles: LatencyCycles | None = None
    """Median latencies in SM clock cycles."""
    numa_node: Index | None = None
    """The NUMA node of the GPU's PCIe slot. Absent if the host does not say."""
    links: list[Link] | None = Field(default=None, max_length=MAX_GPCS)
    """The GPUs that it reaches over NVLink. Absent when there is none."""
    fingerprint: str | None = None
    """A short hash of product and layout; equal for equal layouts."""
    epoch: str | None = None
    """Changes whenever running tenants lose the GPU: its MPS daemon restarted, or the GPU or its driver was
    replaced. Absent on recorded chips."""
    health: Health = Health()
    """Whether the GPU can be used."""
    findings: list[Finding] | None = Field(default=None, max_length=MAX_LEDGER_ENTRIES)
    """At most one for each tenant, kept while its pod lasts. Absent when there is none."""
    pinned: list[Name] | None = Field(default=None, max_length=MAX_LEDGER_ENTRIES)
    """The ids of the ledger entries whose tenants keep some work on the SMs that they started with, and so
    are never moved. Absent when there is none."""

    def sides(self) -> dict[int, int]:
        """The side of each SM."""
        parts: list[Gpc | LonePair] = [*self.gpcs, *self.lone_pairs]
        return {sm: part.side for part in parts for sm in part.sms}

    @model_validator(mode="after")
    def _the_layout_agrees_with_itself(self) -> Self:
        _refuse_repeats("gpcs and lonePairs", [g.sms for g in self.gpcs] + [p.sms for p in self.lone_pairs])
        known = self.sides()
        if not known and self.health.state == "Healthy":
            raise ValueError("gpcs lists no SM, which only a GPU that is not Healthy may do")
        for index, pair in enumerate(self.lone_pairs):
            if pair.gpc is not None and pair.gpc >= len(self.gpcs):
                raise ValueError(f"lonePairs[{index}].gpc is {pair.gpc}, but there are {len(self.gpcs)} GPCs")
        for name, split in (("splits.aligned", self.splits.aligned), ("splits.fine", self.splits.fine)):
            _refuse_repeats(name, split)
            if unknown := {sm for group in split for sm in group} - known.keys():
                raise ValueError(f"{name} lists SM {min(unknown)}, which is in neither gpcs nor lonePairs")
            if len({len(group) for group in split}) > 1:
                raise ValueError(f"{name} has groups of different sizes")
        self._check_aligned_groups()
        return self

    def _check_aligned_groups(self) -> None:
        gpc_of = {sm: index for index, gpc in enumerate(self.gpcs) for sm in gpc.sms}
        fine_of = {sm: group for group in self.splits.fine for sm in group}
        for index, group in enumerate(self.splits.aligned):
            if group[0] not in gpc_of or len({gpc_of.get(sm) for sm in group}) > 1:
                raise ValueError(f"splits.aligned[{index}] does not lie within one GPC")
            if fine_of and {part for sm in group for part in fine_of.get(sm, [-1])} != set(group):
                raise ValueError(f"splits.aligned[{index}] is not made of whole groups of splits.fine")


def _refuse_repeats(field: str, groups: Iterable[list[int]]) -> None:
    sms = [sm for group in groups for sm in group]
    if len(set(sms)) < len(sms):
        raise ValueError(f"SM {Counter(sms).most_common(1)[0][0]} is listed twice in {field}")


class Borrowing(Model):
    """What a tenant with `maxSMs` was started with. It stays the same for as long as the pod lives."""

    max_sms: int = Field(alias="maxSMs", ge=1, le=MAX_SMS)
    """The most SMs that it runs on, its own included. cuBLAS sizes its kernels for this many."""
    least_sms: int = Field(alias="leastSMs", ge=1, le=MAX_SMS)
    """The SMs that it started with. Other kernels are sized for this many, so it never has fewer."""
    priority: Literal["Normal", "Low"] = "Low"
    """On SMs that tenants share, the waiting blocks of a Normal one start before those of a Low one."""


class Share(Model):
    """A part of one GPU: what placement decides and the preload library enforces."""

    split: Split
    """The list in `spec.splits` that `groups` indexes, or `whole` for the entire GPU."""
    groups: list[Index] = Field(max_length=MAX_SMS)
    """Indices into that list. Those that a resize has added come last. Empty for `whole`."""
    sms: list[Index] = Field(max_length=MAX_SMS)
    """The SM ids of those groups, sorted."""
    memory_bytes: int = Field(ge=0, lt=2**53)
    """The limit for the whole container."""
    profile: Profile = "Balanced"
    """What the tenant is bound by."""
    borrowing: Borrowing | None = None
    """Absent for a tenant that runs on its own SMs only."""
    affinity: Literal["OneSide"] | None = None
    """Only beside `borrowing`, for a tenant that must stay on its side when it is moved."""
    lend: Lend | None = None
    """When neighbours may run on these SMs. Absent means never."""


class LedgerEntry(Share):
    """A share and the pod that holds it."""

    id: str
    """Random, and never reused."""
    namespace: str
    """The namespace of the workload and its pod."""
    workload: str
    """The InferenceWorkload's name. For other pods their controller, such as deployment/chat or pod/trial."""
    pod: str
    """The pod's name. A replica's is never reused."""
    pod_uid: str | None = Field(default=None, alias="podUID")
    """Added once the pod exists."""
    fingerprint: str
    """The layout for which the groups were chosen."""
    epoch: str | None = None
    """`spec.epoch` when the share was given."""
    revision: str | None = None
    """A hash of the workload's spec from which the pod is made."""
    purpose: Literal["Compaction"] | None = None
    """Absent for a replica."""
    gpus: list[Index] | None = Field(default=None, max_length=MAX_GPUS_PER_POD)
    """Only for whole GPUs outside MPS: the indices of all that the pod has on this node. Each of their
    ledgers has an entry with this id."""


class Outage(Model):
    """Why a GPU that its node last called Healthy is out of service all the same."""

    state: Literal["Unknown", "Cordoned"]
    """Unknown: nothing vouches for the GPU any more. Cordoned: its node takes no new pods."""
    reason: str
    """NodeNotReady, NodeMissing, Unwatched or NodeCordoned."""
    message: str
    """What was seen, and what to do about it."""


class TopologyStatus(Model):
    """Written by the operator alone."""

    assignments: list[LedgerEntry] = Field(default_factory=list, max_length=MAX_LEDGER_ENTRIES)
    """The ledger: every share of this GPU that is held."""
    health: Outage | None = None
    """Overrides `spec.health`, which a silent node cannot correct. Absent while that holds."""
    sms_per_gpc: str | None = Field(default=None, alias="smsPerGPC")
    """For display: the GPCs' sizes, with the lone pairs whose GPC is known, such as 16x6+18x2."""
    sms_per_side: str | None = None
    """For display: the sides' sizes, such as 66/66."""
    free_sms: int | None = Field(default=None, alias="freeSMs")
    """For display: the SMs that no entry holds."""
    free_memory: str | None = None
    """For display: the memory that replicas can still ask for, rounded down."""


class GPUTopology(Model):
    """One GPU: its measured layout, and the ledger of who holds which of its SMs."""

    api_version: Literal["floorplan.dev/v1alpha1"] = "floorplan.dev/v1alpha1"
    kind: Literal["GPUTopology"] = "GPUTopology"
    metadata: Metadata
    spec: TopologySpec
    status: TopologyStatus | None = None

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def health(self) -> Health | Outage:
        """What the node says, unless that is Healthy and the operator knows better."""
        outage = self.status.health if self.status and self.spec.health.state == "Healthy" else None
        return outage or self.spec.health

    @property
    def ledger(self) -> list[LedgerEntry]:
        return self.status.assignments if self.status else []
