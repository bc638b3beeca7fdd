"""What a container is given: its GPUs and, with a slot, the MPS pipes, its folder and the library."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from floorplan import payload
from floorplan.activity import ACTIVITY_FILE, CONTAINER_ACTIVITY, reset_activity
from floorplan.assignment import ASSIGNMENT_FILE, CONTAINER_NOTES, CONTAINER_SLOT, NOTES_FILE
from floorplan_core.api.topology import TopologySpec
from floorplan_core.errors import FloorplanError
from floorplan_deviceplugin.share.handover import VARIABLE, Handover
from floorplan_deviceplugin.share.slots import Slot
from floorplan_node.files import write_atomically
from floorplan_node.mps import PIPE_VARIABLE
from floorplan_node.state import NodeState
from floorplan_node.tenancy import CONTAINER_WHOLE, make_notes

CONTAINER_LIBRARY = CONTAINER_SLOT.parent / "libfloorplan.so"
CONTAINER_GUARD = CONTAINER_SLOT.parent / "libfloorplan-guard.so"
CONTAINER_VERIFY = CONTAINER_SLOT.parent / payload.VERIFY_SCRIPT.name
CONTAINER_PIPE = CONTAINER_SLOT.parent / "mps"
CONTAINER_PRELOAD_LIST = Path("/etc/ld.so.preload")
GPUS_VARIABLE = "FLOORPLAN_GPUS"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mount:
    host: Path
    container: Path
    read_only: bool = True


@dataclass(frozen=True)
class Edits:
    environment: dict[str, str]
    mounts: list[Mount]
    cdi_devices: list[str] = field(default_factory=list)
    device_nodes: dict[Path, Path] = field(default_factory=dict)
    """The host's path, by the container's."""


class Editor:
    def __init__(self, state: NodeState, handover: Handover | None = None) -> None:
        self._state = state
        self._handover = handover or Handover()
        try:
            files = {
                CONTAINER_LIBRARY: payload.PRELOAD_LIBRARY.read_bytes(),
                CONTAINER_GUARD: payload.GUARD_LIBRARY.read_bytes(),
                CONTAINER_VERIFY: payload.VERIFY_SCRIPT.read_bytes(),
                CONTAINER_PRELOAD_LIST: f"{CONTAINER_LIBRARY}\n".encode(),
            }
        except OSError as error:
            raise FloorplanError(f"this installation of Floorplan is incomplete: {error}") from error
        self._payload = [Mount(self._install(path.name, content), path) for path, content in files.items()]
        mark = self._install(CONTAINER_WHOLE.name, b"This container has whole GPUs, outside MPS.\n")
        self._whole_mark = Mount(mark, CONTAINER_WHOLE)
        if os.statvfs(state.payload).f_flag & os.ST_NOEXEC:
            raise FloorplanError(
                f"{state.root} is mounted noexec, so no tenant could load the library; change node.stateDir"
            )

    def make_folders(self, gpu: TopologySpec) -> None:
        """Before the GPU is advertised, so that `edits` has nothing to write."""
        for slot in Slot.all_of(gpu.uuid):
            folder = slot.folder(self._state)
            folder.mkdir(parents=True, exist_ok=True)
            make_notes(folder)
            # A tenant of an earlier release gets none: an empty file would tell borrowers that it is idle.
            if not any((folder / name).exists() for name in (ACTIVITY_FILE, ASSIGNMENT_FILE)):
                reset_activity(folder)
        if gpu.source == "Probed":
            self._state.mps(gpu.uuid).pipe.mkdir(parents=True, exist_ok=True)

    def edits(self, slot: Slot, *, recorded: bool) -> Edits:
        """Never fails, since the kubelet would reject the pod for good."""
        folder = slot.folder(self._state)
        mounts = [
            Mount(folder, CONTAINER_SLOT),
            Mount(folder / NOTES_FILE, CONTAINER_NOTES, read_only=False),
            Mount(folder / ACTIVITY_FILE, CONTAINER_ACTIVITY, read_only=False),
            *self._payload,
        ]
        environment = {payload.GUARD_VARIABLE: str(CONTAINER_GUARD)}
        if not recorded:
            mounts.append(Mount(self._state.mps(slot.uuid).pipe, CONTAINER_PIPE, read_only=False))
            environment[PIPE_VARIABLE] = str(CONTAINER_PIPE)
        return self._with_gpus([slot.uuid], environment, mounts, recorded)

    def whole_edits(self, uuids: Sequence[str], *, recorded: bool) -> Edits:
        return self._with_gpus(uuids, {GPUS_VARIABLE: ",".join(uuids)}, [self._whole_mark], recorded)

    def _with_gpus(
        self, uuids: Sequence[str], environment: dict[str, str], mounts: list[Mount], recorded: bool
    ) -> Edits:
        if recorded:
            # CUDA images set the variable to `all`.
            return Edits(environment | {VARIABLE: "void", "FLOORPLAN_GPU_SOURCE": "Recorded"}, mounts)
        inventory = self._state.inventory()
        request = self._handover.request({u: inventory.minors.get(u) if inventory else None for u in uuids})
        log.info("a container of %s asks the runtime for %s", ", ".join(uuids), request)
        files = [Mount(host, container) for container, host in request.files.items()]
        return Edits(
            environment | {VARIABLE: request.variable},
            mounts + files,
            request.cdi_devices,
            request.device_nodes,
        )

    def _install(self, name: str, content: bytes) -> Path:
        """Named by content and never removed: a tenant's container restarts with the path it was given."""
        path = self._state.payload / f"{hashlib.sha256(content).hexdigest()[:16]}-{name}"
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
        return path
