"""A slot's folder: the assignment file that the preload library obeys, and the files beside it.

The file is `key=value` lines, so that C can read it with no parser. Readers skip keys that they do
not know and refuse a `version` that they do not know. A tenant needs only to read the folder: both
`flock` and POSIX read locks work on a read-only mount.
"""

import fcntl
import os
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from floorplan_core.api.topology import Share, TopologySpec
from floorplan_core.errors import FloorplanError

FORMAT_VERSION = 1

# Where the library looks for its slot, unless SLOT_VARIABLE names another folder.
CONTAINER_SLOT = Path("/run/floorplan/slot")
SLOT_VARIABLE = "FLOORPLAN_SLOT"

ASSIGNMENT_FILE = "assignment"
# Every process that uses CUDA holds a shared flock on this file until it ends.
LOCK_FILE = "lock"
# The processes of one container publish their GPU memory use as record locks on this file.
MEMORY_FILE = "memory"
# Eight bytes that those processes map. One that sees them change starts no more GPU work.
HOLD_FILE = "hold"
# The one file that a tenant may write: lines of `Held` or `Refused`, a space, and a sentence.
NOTES_FILE = "notes"
CONTAINER_NOTES = CONTAINER_SLOT.parent / NOTES_FILE
_HOLD_BYTES = 8
_MEMORY_LANES = 64
_LANE_BYTES = 1 << 48


@dataclass(frozen=True, kw_only=True)
class Assignment:
    owner: str
    """The pod's UID. The library refuses the file unless FLOORPLAN_POD_UID is equal to it."""
    gpu_uuid: str
    fingerprint: str
    split: str
    groups: tuple[int, ...]
    split_groups: int
    """How many groups the split had when it was probed; the library checks that it still has."""
    sms: tuple[int, ...]
    sides: tuple[int, ...]
    """The side of each of `sms`."""
    memory_bytes: int
    max_sms: int | None = None
    """Only for a tenant that borrows, like the next two. They are those of its share's `borrowing`."""
    least_sms: int | None = None
    priority: str | None = None

    @classmethod
    def of(cls, gpu: TopologySpec, share: Share, owner: str) -> "Assignment":
        side = gpu.sides()
        split = {"aligned": gpu.splits.aligned, "fine": gpu.splits.fine, "whole": []}[share.split]
        return cls(
            owner=owner,
            gpu_uuid=gpu.uuid,
            fingerprint=gpu.fingerprint or "",
            split=share.split,
            groups=tuple(share.groups),
            split_groups=len(split),
            sms=tuple(share.sms),
            sides=tuple(side[sm] for sm in share.sms),
            memory_bytes=share.memory_bytes,
            **(vars(share.borrowing) if share.borrowing else {}),
        )


def write_assignment(slot: Path, assignment: Assignment) -> None:
    """Replace the slot's assignment atomically, readable by any user. The lock files keep their inodes."""
    fields = {"version": FORMAT_VERSION, **{k: v for k, v in vars(assignment).items() if v is not None}}
    lines = [f"{k}={','.join(map(str, v)) if isinstance(v, tuple) else v}" for k, v in fields.items()]
    if not all(line.isascii() and line.isprintable() for line in lines):
        raise FloorplanError(f"an assignment may hold only printable ASCII: {assignment!r}")
    slot.mkdir(parents=True, exist_ok=True)
    slot.chmod(0o755)
    draft = slot / f".{ASSIGNMENT_FILE}.{os.getpid()}"
    draft.write_text("\n".join(lines) + "\n")
    for path in (draft, slot / LOCK_FILE, slot / MEMORY_FILE, slot / HOLD_FILE):
        path.touch()
        path.chmod(0o644)
    os.truncate(slot / HOLD_FILE, _HOLD_BYTES)
    draft.replace(slot / ASSIGNMENT_FILE)


def read_assignment(slot: Path) -> Assignment | None:
    """The slot's assignment, or None if it has none."""
    path = slot / ASSIGNMENT_FILE
    try:
        fields = dict(line.split("=", 1) for line in path.read_text().splitlines())
        if fields["version"] != str(FORMAT_VERSION):
            raise FloorplanError(f"{path} has format version {fields['version']}, which is not known here")

        def numbers(key: str) -> tuple[int, ...]:
            return tuple(int(item) for item in fields[key].split(",") if item)

        return Assignment(
            owner=fields["owner"],
            gpu_uuid=fields["gpu_uuid"],
            fingerprint=fields["fingerprint"],
            split=fields["split"],
            groups=numbers("groups"),
            split_groups=int(fields["split_groups"]),
            sms=numbers("sms"),
            sides=numbers("sides"),
            memory_bytes=int(fields["memory_bytes"]),
            max_sms=int(fields["max_sms"]) if "max_sms" in fields else None,
            least_sms=int(fields["least_sms"]) if "least_sms" in fields else None,
            priority=fields.get("priority"),
        )
    except FileNotFoundError:
        return None
    except (KeyError, ValueError) as error:
        raise FloorplanError(f"{path} is damaged: {error!r}") from error


def in_use(slot: Path) -> bool:
    """Whether a live process still holds the slot, whatever the cluster believes."""
    try:
        with (slot / LOCK_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def hold(slot: Path) -> None:
    """Keep the processes that use CUDA now from starting more work. Those that start later are not held."""
    with (slot / HOLD_FILE).open("r+b") as file:
        file.write(os.urandom(_HOLD_BYTES))


def memory_by_process(slot: Path) -> dict[int, int]:
    """The GPU memory of each confined process, as they publish it (see preload/budget.c).

    The keys are PIDs in the caller's namespace. Processes outside it are counted together, under 0.
    """
    flock = struct.Struct("hhqqi4x")
    used: Counter[int] = Counter()
    with (slot / MEMORY_FILE).open("rb") as file:
        for lane in range(_MEMORY_LANES):
            query = flock.pack(fcntl.F_WRLCK, os.SEEK_SET, lane * _LANE_BYTES, 1, 0)
            kind, _, _, length, pid = flock.unpack(fcntl.fcntl(file, fcntl.F_GETLK, query))
            if kind != fcntl.F_UNLCK:
                used[pid] += length - 1
    return dict(used)


def memory_in_use(slot: Path) -> int:
    return sum(memory_by_process(slot).values())
