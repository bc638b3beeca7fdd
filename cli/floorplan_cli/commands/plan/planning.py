"""Places a list of workloads on a list of GPUs, with the operator's allocator and no cluster."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from floorplan_cli.manifests.workloads import Workload
from floorplan_core.api.fingerprint import selectable_labels
from floorplan_core.api.topology import GPUTopology, Health, LedgerEntry, Share, TopologyStatus
from floorplan_core.placement import carve, resize
from floorplan_operator.allocation.allocator import Allocator
from floorplan_operator.allocation.request import Request, Shortfall
from floorplan_operator.cache.cluster import Cluster
from floorplan_operator.cache.gpus import Gpu

Part = tuple[GPUTopology, LedgerEntry]


@dataclass(frozen=True)
class Placed:
    workload: Workload
    replica: int
    parts: list[Part]
    """More than one only for several whole GPUs."""
    state: Literal["new", "running", "resized", "moved"]
    """All but the first were in the GPU's ledger already, and keep their pods."""


@dataclass(frozen=True)
class Waiting:
    workload: Workload
    replica: int
    shortfall: Shortfall


@dataclass(frozen=True)
class Plan:
    placed: list[Placed]
    waiting: list[Waiting]
    gpus: list[GPUTopology]
    """Their ledgers hold only the entries of workloads that the plan was not given."""


def make_plan(gpus: Sequence[GPUTopology], workloads: Sequence[Workload]) -> Plan:
    """The state once every workload is applied, in order, and has settled.

    A ledger entry of another workload stays. One of a listed workload stays as one of its replicas, unless
    the workload has shrunk or now asks for something else. Those that borrow are resized and moved.
    """
    gpus, owners = list(map(_with_own_ids, gpus)), {workload.owner for workload in workloads}
    others = {g.name: [e for e in g.ledger if (e.namespace, e.workload) not in owners] for g in gpus}
    running, ledgers = _running(gpus, workloads), {name: list(entries) for name, entries in others.items()}
    for gpu, entry in (part for replicas in running for parts in replicas for part in parts):
        ledgers[gpu.name].append(entry)
    staying = [_resized(*pair, ledgers) for pair in zip(workloads, running, strict=True)]
    cluster = Cluster()
    for gpu in gpus:
        cluster.gpus.set(("", gpu.name), _record(gpu, ledgers[gpu.name]))

    plan, by_name = Plan([], [], []), {gpu.name: gpu for gpu in gpus}
    allocator = Allocator(cluster, knows_nodes=False)
    for workload, kept in zip(workloads, staying, strict=True):
        request = Request(
            owner=workload.owner,
            partition=workload.partition,
            gpu_selector=workload.gpu_selector,
            placement=workload.placement,
        )
        plan.placed.extend(kept)
        for replica in range(len(kept), workload.replicas):
            found = allocator.assume(request, f"{workload.name}-{replica}")
            if isinstance(found, Shortfall):
                plan.waiting.extend(Waiting(workload, n, found) for n in range(replica, workload.replicas))
                break
            # In a file a GPU need not be named after its node and index, as `Cluster.parts` expects.
            names = cluster.gpus_on[found.node] if found.entry.gpus else [found.gpu]
            held = (cluster.allocations_on[name].get(found.entry.id) for name in names)
            parts = [(by_name[part.gpu], part.entry) for part in held if part]
            plan.placed.append(Placed(workload, replica, parts, "new"))

    def final(gpu: GPUTopology, entry: LedgerEntry) -> LedgerEntry:
        return cluster.expected(cluster.allocations_on[gpu.name][entry.id])

    for at, item in enumerate(plan.placed):
        if (parts := [(gpu, final(gpu, entry)) for gpu, entry in item.parts]) != item.parts:
            plan.placed[at] = replace(
                item, parts=parts, state="moved" if item.state == "running" else item.state
            )
    plan.gpus.extend(_with_ledger(gpu, [final(gpu, entry) for entry in others[gpu.name]]) for gpu in gpus)
    return plan


def _resized(
    workload: Workload, running: list[list[Part]], ledgers: dict[str, list[LedgerEntry]]
) -> list[Placed]:
    """Those that have the workload's size, or can be given it. `ledgers` is brought up to date."""
    kept: list[Placed] = []
    for parts in running:
        (gpu, entry), ledger = parts[0], ledgers[parts[0][0].name]
        sized = resize(gpu.spec, ledger, entry, workload.partition) if entry.borrowing else entry
        if sized == entry:
            kept.append(Placed(workload, len(kept), parts, "running"))
            continue
        ledger.remove(entry)
        if isinstance(sized, LedgerEntry):
            ledger.append(sized)
            kept.append(Placed(workload, len(kept), [(gpu, sized)], "resized"))
    return kept


def _with_own_ids(gpu: GPUTopology) -> GPUTopology:
    """Entries that were written by hand may share an id."""
    ids = [entry.id for entry in gpu.ledger]
    if len(set(ids)) == len(ids):
        return gpu
    return _with_ledger(gpu, [e.model_copy(update={"id": f"{e.id}-{n}"}) for n, e in enumerate(gpu.ledger)])


def _with_ledger(gpu: GPUTopology, ledger: list[LedgerEntry]) -> GPUTopology:
    return gpu.model_copy(
        update={"status": gpu.status and gpu.status.model_copy(update={"assignments": ledger})}
    )


def _running(gpus: Sequence[GPUTopology], workloads: Sequence[Workload]) -> list[list[list[Part]]]:
    """For each workload, the tenants that stay as its replicas."""
    tenants: dict[tuple[str, str], dict[object, list[Part]]] = defaultdict(dict)
    for gpu in gpus:
        for number, entry in enumerate(gpu.ledger):
            tenant = (gpu.spec.node, entry.id) if entry.gpus else (gpu.name, number)
            tenants[entry.namespace, entry.workload].setdefault(tenant, []).append((gpu, entry))
    running = []
    for workload in workloads:
        own = tenants[workload.owner]
        serving = [key for key, parts in own.items() if all(_still_serves(*part, workload) for part in parts)]
        running.append([own.pop(key) for key in serving[: workload.replicas]])
    return running


def _record(gpu: GPUTopology, ledger: list[LedgerEntry]) -> Gpu:
    return Gpu(
        name=gpu.name,
        uid="",
        generation=0,
        labels=selectable_labels(gpu),
        node=gpu.spec.node,
        # Placement reads the health from the spec.
        spec=gpu.spec.model_copy(update={"health": gpu.health}),
        fault=None,
        status=TopologyStatus(assignments=ledger),
        fingerprint=gpu.spec.fingerprint,
    )


def _size(share: Share) -> tuple[bool, int]:
    """What only a new pod can change. For one that borrows, that is not its own count."""
    return (True, share.borrowing.max_sms) if share.borrowing else (False, len(share.sms))


def _still_serves(gpu: GPUTopology, held: LedgerEntry, workload: Workload) -> bool:
    partition, side_of = workload.partition, gpu.spec.sides()
    # A GPU that is only closed to new replicas keeps those that it has.
    lost = gpu.health.state == "Unhealthy" or gpu.health.reason in ("NodeNotReady", "NodeMissing")
    if lost or not workload.gpu_selector.matches(selectable_labels(gpu)):
        return False
    if held.gpus or partition.gpus:
        return len(held.gpus or []) == partition.gpus
    fresh = carve(gpu.spec.model_copy(update={"health": Health()}), [], partition)
    return (
        isinstance(fresh, Share)
        and (held.split, held.lend, _size(held)) == (fresh.split, fresh.lend, _size(fresh))
        and (held.memory_bytes, held.profile, held.affinity)
        == (fresh.memory_bytes, fresh.profile, fresh.affinity)
        and (partition.affinity == "Spread" or len({side_of.get(sm) for sm in held.sms}) == 1)
    )
