"""One look at the node's GPUs: each one's layout, health and occupants. It blocks, and needs no cluster."""

import hashlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from floorplan_core.api.topology import Finding, Health, TopologySpec
from floorplan_core.display.figures import TenantFigures
from floorplan_core.errors import FloorplanError
from floorplan_node.processes import PROC, identify
from floorplan_node.state import Inventory, MpsOrder, MpsReport, NodeState
from floorplan_node.tenancy import slots_by_owner
from floorplan_prober.gpus import Connections, Device, Gpus, Usage
from floorplan_prober.health.busytime import BusyTime
from floorplan_prober.health.claims import Claims
from floorplan_prober.health.faults import Fault, Faults
from floorplan_prober.health.findings import Inspector
from floorplan_prober.health.meter import Meter, entries_of, pinned
from floorplan_prober.health.occupants import Identify, Occupants
from floorplan_prober.probe import probe, unprobed
from floorplan_prober.view import EXCLUDE_ANNOTATION, View

MPS_UPDATING = "MPSUpdating"

# Calling a GPU Unhealthy moves its tenants, so one failed query is not enough.
_MISSES_UNTIL_LOST = 3
_FIRST_PROBE_RETRY_S, _LONGEST_PROBE_RETRY_S = 15.0, 600.0
# After a restart of the kubelet, every plugin's resources read 0 for about 10 s.
_RIVAL_GONE_S = 30.0
# Reading the links takes dozens of queries for each GPU.
_CONNECTIONS_LAST_S = 60.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Report:
    spec: TopologySpec
    wants_mps: bool = False
    in_service: bool = False
    mps_up: bool | None = None
    """None where no daemon is called for."""
    mps_contexts: int | None = None
    usage: Usage | None = None
    occupants: Occupants = field(default_factory=Occupants)
    figures: dict[str, TenantFigures] = field(default_factory=dict)
    """By ledger entry id."""


@dataclass(frozen=True)
class _Attempt:
    spec: TopologySpec
    wait_s: float
    at: float


class Survey:
    def __init__(
        self,
        gpus: Gpus,
        node: str,
        state: NodeState,
        *,
        needs_mps: bool,
        clock: Callable[[], float] = time.time,
        identify: Identify = identify,
        proc: Path = PROC,
    ) -> None:
        self.reports: dict[int, Report] = {}
        self.xid_counts: Counter[tuple[str, int]] = Counter()
        self._gpus, self._node, self._state = gpus, node, state
        self._needs_mps = needs_mps and gpus.source == "Probed"
        self._clock, self._identify, self._proc = clock, identify, proc
        self._inspectors: dict[str, Inspector] = {}
        self._faults = Faults(state.faults, clock)
        earlier = state.inventory()
        self._claims = Claims(earlier.claims if earlier else {}, identify, proc)
        self._attempts: dict[Device, _Attempt] = {}
        self._busy: defaultdict[str, BusyTime] = defaultdict(BusyTime)
        self._meters: defaultdict[str, Meter] = defaultdict(Meter)
        self._connections: dict[int, Connections] = {}
        self._connections_read: tuple[list[Device], float] = [], 0.0
        self._misses: Counter[int] = Counter()
        self._rival: tuple[str, float] | None = None

    def run(self, view: View) -> dict[int, Report]:
        """The reports by GPU index. The device plugin and the MPS supervisor are told as well."""
        for xid in self._gpus.xids():
            self.xid_counts += Counter([(xid.uuid, xid.code)])
            self._faults.record(xid.uuid, xid.code)
        self._note_rival(view)
        devices = {device.index: device for device in self._gpus.devices()}
        self._note_connections(list(devices.values()))
        indices = {device.uuid: index for index, device in devices.items()}
        # A GPU that has moved to another index must not linger at its old one.
        for index, earlier in self.reports.items():
            if index not in devices and earlier.spec.uuid in indices:
                self._misses[index] = _MISSES_UNTIL_LOST
        reports = {}
        for index in sorted({*devices, *view.topologies}):
            if report := self._report(index, devices.get(index), view):
                reports[index] = report
        self.reports = reports
        self._tell_node(list(reports.values()), list(devices.values()))
        return reports

    def _report(self, index: int, device: Device | None, view: View) -> Report | None:
        try:
            if device is None:
                raise FloorplanError("the driver no longer lists it")
            usage = Usage(0, ()) if device.mig_enabled else self._gpus.usage(device)
        except FloorplanError as error:
            return self._lost(index, device, view, str(error))
        del self._misses[index]
        tenants = {entry["podUID"] for entry in view.ledger(index) if entry.get("podUID")}
        assigned, whole = slots_by_owner(self._state.slots(device.uuid)), view.whole_owner(index)
        self._claims.follow(device.uuid, whole, {*tenants, *assigned}, usage)
        slots = {uid: slot for uid, slot in assigned.items() if uid in tenants}
        occupants = Occupants.of(usage, tenants, slots, self._identify, whole)
        report = self._examine(device, usage, occupants, view)
        if device.uuid not in self._inspectors:
            published = view.topologies.get(index, {}).get("spec", {}).get("findings", [])
            known = [Finding.parse(finding, stored=True) for finding in published]
            self._inspectors[device.uuid] = Inspector(known, self._identify, self._proc)
        real = self._gpus.source == "Probed"
        findings = self._inspectors[device.uuid].inspect(tenants, slots, occupants, real=real, whole=whole)
        place = self._connections.get(index, Connections())
        more = {"findings": findings or None, "numa_node": place.numa_node, "links": place.links or None}
        entries = entries_of(view.ledger(index))
        spec = report.spec.model_copy(update={**more, "pinned": pinned(entries, slots) or None})
        estimates = self._busy[device.uuid].sample(tenants, usage, occupants)
        figures = self._meters[device.uuid].sample(spec, entries, slots, estimates)
        return replace(report, spec=spec, figures=figures)

    def _lost(self, index: int, device: Device | None, view: View, cause: str) -> Report | None:
        self._misses[index] += 1
        if self._misses[index] < _MISSES_UNTIL_LOST:
            return self.reports.get(index)
        health = Health(state="Unhealthy", reason="GPUMissing", message=f"The GPU does not answer: {cause}.")
        if device and index not in view.topologies:
            return Report(spec=unprobed(self._gpus, device, self._node, health))
        return Report(spec=with_health(view.topologies[index]["spec"], health))

    def _examine(self, device: Device, usage: Usage, occupants: Occupants, view: View) -> Report:
        withheld = self._withheld(device, view)
        spec = self._layout(device, usage, withheld)
        ledger = view.ledger(device.index)
        if not spec.fingerprint:
            return Report(spec=spec, usage=usage, occupants=occupants)

        fault = self._faults.get(device.uuid)
        if fault and not withheld and not usage.processes and self._faults.is_due(fault):
            fault = self._test_again(device, spec, fault)
        # A withheld GPU is handed over only once its last tenant has left.
        usable = fault is None and (withheld is None or bool(ledger))
        mps = self._state.mps_report(device.uuid) or MpsReport(
            problem="the node's MPS pod has not started it"
        )
        # A pod that has the whole GPU is not moved for the sake of a daemon that it does not use.
        relies_on_mps = usable and self._needs_mps and not view.whole_owner(device.index)
        mps_trouble = mps.trouble() if relies_on_mps else None

        if fault:
            health = fault.health()
        elif usable and view.updating_mps and not ledger:
            health = _unsupported(MPS_UPDATING, "The node has no tenant, so its MPS pod is being replaced.")
        elif mps_trouble:
            health = Health(state="Unhealthy", reason="MPSUnavailable", message=f"No MPS: {mps_trouble}.")
        elif not withheld and (crowding := mps.crowding(device.driver_version)):
            health = Health(reason="MPSFull", message=f"{crowding}.")
        else:
            health = withheld or occupants.health()
        return Report(
            spec=spec.model_copy(update={"health": health, "epoch": self._epoch(device, mps)}),
            wants_mps=usable and self._needs_mps,
            in_service=usable and not mps_trouble,
            mps_up=not mps_trouble if relies_on_mps else None,
            mps_contexts=mps.contexts,
            usage=usage,
            occupants=occupants,
        )

    def _note_connections(self, devices: list[Device]) -> None:
        earlier, at = self._connections_read
        if devices != earlier or abs(self._clock() - at) >= _CONNECTIONS_LAST_S:
            self._connections, self._connections_read = (
                self._gpus.connections(devices),
                (devices, self._clock()),
            )

    def _note_rival(self, view: View) -> None:
        if resource := view.rival_resource():
            self._rival = resource, self._clock()
        elif self._rival and self._clock() - self._rival[1] > _RIVAL_GONE_S:
            self._rival = None

    def _withheld(self, device: Device, view: View) -> Health | None:
        if view.excludes(device):
            return _unsupported("Excluded", f"The node's annotation {EXCLUDE_ANNOTATION} names this GPU.")
        if view.deselected:
            return _unsupported(
                "Deselected",
                "The node does not match the chart's node.selector. Floorplan's pods leave it after its last "
                "tenant.",
            )
        if self._rival:
            return _unsupported(
                "RivalPlugin",
                f"Another device plugin offers {self._rival[0]} on this node, so Floorplan leaves its GPUs "
                "alone. Turn that plugin off here, or take the node out of Floorplan's selector.",
            )
        return None

    def _layout(self, device: Device, usage: Usage, withheld: Health | None) -> TopologySpec:
        """Measures only an idle GPU that Floorplan may use: anything else would spoil the timings."""
        last = self._attempts.get(device)
        if last and last.spec.fingerprint:
            return last.spec
        if not self._state.probes.load(device.uuid, device.driver_version):
            if withheld:
                return unprobed(self._gpus, device, self._node, withheld)
            if usage.processes:
                pids = ", ".join(str(process.pid) for process in usage.processes)
                busy = _unsupported("GPUBusy", f"The GPU is probed once these processes have ended: {pids}.")
                return unprobed(self._gpus, device, self._node, busy)
        if last and self._clock() < last.at + last.wait_s:
            return last.spec
        spec = probe(self._gpus, device, self._node, self._state.probes)
        wait_s = min(2 * last.wait_s, _LONGEST_PROBE_RETRY_S) if last else _FIRST_PROBE_RETRY_S
        self._attempts[device] = _Attempt(spec, wait_s, self._clock())
        return spec

    def _test_again(self, device: Device, known: TopologySpec, fault: Fault) -> Fault | None:
        """The probe runs kernels on every SM, so the same layout as before is a fair sign of life."""
        try:
            if self._gpus.needs_reset(device):
                raise FloorplanError("the GPU has memory rows that wait for a reset or cannot be remapped")
            spec = probe(self._gpus, device, self._node)
            if spec.fingerprint != known.fingerprint:
                raise FloorplanError(spec.health.message or f"the layout has changed to {spec.fingerprint}")
        except FloorplanError as error:
            self._faults.postpone(device.uuid, fault, str(error))
        else:
            self._faults.clear(device.uuid)
        return self._faults.get(device.uuid)

    def _epoch(self, device: Device, mps: MpsReport) -> str | None:
        if self._gpus.source == "Recorded":
            return None
        life = f"{device.uuid} {device.driver_version} {mps.instance}"
        return hashlib.sha256(life.encode()).hexdigest()[:12]

    def _tell_node(self, reports: list[Report], devices: list[Device]) -> None:
        in_service = [report.spec.uuid for report in reports if report.in_service]
        # When GPUs are renumbered, the report on a vacated index still has the UUID of one that moved.
        gpus = [r.spec for r in reports if r.in_service or r.spec.uuid not in in_service]
        # A device plugin of an earlier release refuses a spec that has these fields.
        later = dict.fromkeys(("findings", "numa_node", "links", "pinned"))
        gpus = [spec.model_copy(update=later) for spec in gpus]
        minors = {device.uuid: device.minor for device in devices if device.minor is not None}
        claims = self._claims.by_uuid
        self._state.write_inventory(Inventory(gpus=gpus, in_service=in_service, minors=minors, claims=claims))
        strays = {uuid: inspector.strays for uuid, inspector in self._inspectors.items() if inspector.strays}
        uuids = [report.spec.uuid for report in reports if report.wants_mps]
        exclusive = [report.spec.uuid for report in reports if report.usage and report.usage.exclusive]
        self._state.write_mps_order(
            MpsOrder(uuids=uuids, strays=strays, whole=sorted(claims), exclusive=exclusive)
        )


def with_health(published: dict[str, object], health: Health) -> TopologySpec:
    return TopologySpec.parse({**published, "health": health.wire()}, stored=True)


def _unsupported(reason: str, message: str) -> Health:
    return Health(state="Unsupported", reason=reason, message=message)
