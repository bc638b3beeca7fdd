"""Partitions on one host with no cluster: the ledger is a folder of slots, each held by a file lock."""

import fcntl
import json
import os
import shutil
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from floorplan.activity import reset_activity
from floorplan.assignment import LOCK_FILE, SLOT_VARIABLE, Assignment, in_use, write_assignment
from floorplan.payload import GUARD_LIBRARY, GUARD_VARIABLE, PRELOAD_LIBRARY
from floorplan_cli.host.accounts import settle_slots
from floorplan_core.api.partition import Partition
from floorplan_core.api.topology import GPUTopology, LedgerEntry, Share, TopologySpec
from floorplan_core.display.figures import GpuFigures
from floorplan_core.display.summary import topology_status
from floorplan_core.errors import FloorplanError
from floorplan_core.names import MEMORY_TRAFFIC_VARIABLE, POD_UID_VARIABLE, topology_name
from floorplan_core.placement import Fleet, Shortfall, with_priority
from floorplan_core.placement.loans import Tenant
from floorplan_node.lending import update_loans
from floorplan_node.mps import PIPE_VARIABLE, Daemon
from floorplan_node.probecache import ProbeCache
from floorplan_prober.nvml import NvmlGpus
from floorplan_prober.probe import probe_all

STATE_VARIABLE = "FLOORPLAN_STATE_DIR"

_ENTRY_FILE = "entry.json"
_ENTRY_VERSION = 1
# Marks an MPS daemon that a reservation started, and that the last one may therefore stop.
_OURS = "started-by-floorplan-run"


class NoRoom(FloorplanError):
    """No GPU of this host has what was asked for."""


@dataclass(frozen=True)
class Reservation:
    gpu: TopologySpec
    share: Share
    slot: Path
    daemon: Daemon
    lock: int
    """A descriptor that holds the slot. Pass it on, so that the SMs stay taken if this process is killed."""
    memory_traffic: str = "Full"

    def environment(self) -> dict[str, str]:
        """This process's variables, with what confines a command and its children."""
        # Ours comes last, so that the user's own preload libraries see every call first.
        preload = [
            *os.environ.get("LD_PRELOAD", "").replace(":", " ").split(),
            str(self.slot / PRELOAD_LIBRARY.name),
        ]
        return {
            # A profiler's own value wins.
            GUARD_VARIABLE: str(self.slot / GUARD_LIBRARY.name),
            **os.environ,
            "LD_PRELOAD": ":".join(preload),
            SLOT_VARIABLE: str(self.slot),
            POD_UID_VARIABLE: self.slot.name,
            MEMORY_TRAFFIC_VARIABLE: self.memory_traffic,
            PIPE_VARIABLE: str(self.daemon.pipe),
            # An MPS client counts from its daemon's GPUs, and the daemon has one.
            "CUDA_VISIBLE_DEVICES": "0",
        }


class Host:
    def __init__(self) -> None:
        # Not TMPDIR or XDG_RUNTIME_DIR: calls that disagreed on the folder would be given the same SMs.
        self.root = Path(os.environ.get(STATE_VARIABLE) or f"/tmp/floorplan-{os.geteuid()}").absolute()
        if any(character in str(self.root) for character in " :"):
            raise FloorplanError(
                f"{STATE_VARIABLE} may hold no space or colon, which LD_PRELOAD cannot carry"
            )
        try:
            self.root.mkdir(mode=0o755, parents=True, exist_ok=True)
            if self.root.lstat().st_uid != os.geteuid():
                raise FloorplanError(f"{self.root} belongs to another user; set {STATE_VARIABLE}")
        except OSError as error:
            raise FloorplanError(f"cannot use {self.root} for reservations: {error.strerror}") from error

    def gpus(self) -> list[TopologySpec]:
        return probe_all(NvmlGpus(), node_name(), ProbeCache(self.root / "probes"))

    def daemon(self, gpu: TopologySpec) -> Daemon:
        folder = self.root / f"mps{gpu.index}"
        return Daemon(gpu.uuid, folder / "pipe", folder / "log")

    def topologies(self) -> list[GPUTopology]:
        gpus = self.gpus()
        with self._exclusive():
            return [self._topology(gpu) for gpu in gpus]

    def figures(self, gpus: Iterable[TopologySpec]) -> dict[str, GpuFigures]:
        """By GPU name."""
        nvml, figures = NvmlGpus(), {}
        devices = {device.uuid: device for device in nvml.devices()}
        for gpu in gpus:
            with self._exclusive():
                tenants = settle_slots(gpu, {slot: t.share for slot, t in self._tenants(gpu).items()})
            utilization = power_watts = None
            with suppress(FloorplanError):
                usage = nvml.usage(devices[gpu.uuid])
                utilization, power_watts = usage.utilization, usage.power_watts
            name = topology_name(gpu.node, gpu.index)
            figures[name] = GpuFigures(utilization=utilization, power_watts=power_watts, tenants=tenants)
        return figures

    @contextmanager
    def reserve(
        self, partition: Partition, name: str, index: int | None = None, priority: int = 0
    ) -> Iterator[Reservation]:
        """Hold a share of any GPU, or of the one with this index, with its MPS daemon running."""
        if not PRELOAD_LIBRARY.exists():
            raise FloorplanError("the preload library was not built; it needs x86-64 Linux")
        gpus = [gpu for gpu in self.gpus() if index in (None, gpu.index)]
        if not gpus:
            raise FloorplanError(f"this host has no GPU {index}")
        with self._exclusive():
            fleet = Fleet()
            for gpu in gpus:
                fleet.put(self._topology(gpu))
            placement = fleet.choose(partition, ("", ""))
            if isinstance(placement, Shortfall):
                raise NoRoom(placement.message)
            share = with_priority(placement.share, priority)
            reservation = self._occupy(placement.gpu.spec, share, name, partition)
        try:
            with self._exclusive():
                if reservation.daemon.start():
                    (reservation.daemon.log / _OURS).touch()
            yield reservation
        finally:
            os.close(reservation.lock)
            self._tidy(reservation.gpu)

    def _occupy(self, gpu: TopologySpec, share: Share, name: str, partition: Partition) -> Reservation:
        owner = uuid.uuid4().hex
        slot = self.root / "slots" / gpu.uuid / owner
        tenants = {**self._tenants(gpu), slot: Tenant(owner, share)}
        slot.mkdir(parents=True)
        reset_activity(slot)
        update_loans(gpu, tenants)
        settle_slots(gpu, {slot: share})
        write_assignment(slot, Assignment.of(gpu, share, owner))
        # Copies, which an upgrade or a space in the package's path cannot take from the command's children.
        shutil.copy(PRELOAD_LIBRARY, slot)
        shutil.copy(GUARD_LIBRARY, slot)
        entry = LedgerEntry(
            **dict(share),
            id=owner,
            namespace="",
            workload=name,
            pod=f"{os.getpid()} {name}",
            fingerprint=gpu.fingerprint or "",
        )
        stored = {"version": _ENTRY_VERSION, "entry": entry.wire()}
        (slot / _ENTRY_FILE).write_text(json.dumps(stored))
        lock = os.open(slot / LOCK_FILE, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_SH)
        return Reservation(gpu, share, slot, self.daemon(gpu), lock, partition.memory_traffic)

    def _tidy(self, gpu: TopologySpec) -> None:
        daemon = self.daemon(gpu)
        with self._exclusive():
            if not self._ledger(gpu) and (daemon.log / _OURS).exists():
                daemon.quit()
                (daemon.log / _OURS).unlink()

    def _topology(self, gpu: TopologySpec) -> GPUTopology:
        metadata = {"name": topology_name(gpu.node, gpu.index)}
        return GPUTopology(metadata=metadata, spec=gpu, status=topology_status(gpu, self._ledger(gpu)))

    def _ledger(self, gpu: TopologySpec) -> list[LedgerEntry]:
        """The entries of the live tenants. The SMs of those that have ended are lent again."""
        tenants = self._tenants(gpu)
        update_loans(gpu, tenants)
        return [tenant.share for tenant in tenants.values() if isinstance(tenant.share, LedgerEntry)]

    def _tenants(self, gpu: TopologySpec) -> dict[Path, Tenant]:
        """The slots that a live process holds, oldest first. The others are removed."""
        slots = sorted((self.root / "slots" / gpu.uuid).glob("*"))
        live = sorted(filter(in_use, slots), key=lambda slot: (slot / _ENTRY_FILE).stat().st_mtime_ns)
        tenants = {slot: _read_tenant(slot) for slot in live}
        shares = {slot: tenant.share for slot, tenant in tenants.items()}
        ended = [slot for slot in slots if slot not in tenants]
        for slot in ended:
            with suppress(OSError, ValueError, FloorplanError):  # its launcher died while it made the slot
                shares[slot] = _read_tenant(slot).share
        settle_slots(gpu, shares)
        for slot in ended:
            shutil.rmtree(slot)
        return tenants

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with (self.root / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _read_tenant(slot: Path) -> Tenant:
    stored = json.loads((slot / _ENTRY_FILE).read_text())
    if stored["version"] != _ENTRY_VERSION:
        raise FloorplanError(f"{slot} was reserved by a later version of Floorplan")
    return Tenant(slot.name, LedgerEntry.parse(stored["entry"]))


def node_name() -> str:
    """This host's name, in a form that Kubernetes accepts."""
    name = "".join(
        c if c.isascii() and c.isalnum() else "-" for c in socket.gethostname().lower().split(".")[0]
    )
    return name.strip("-") or "localhost"
