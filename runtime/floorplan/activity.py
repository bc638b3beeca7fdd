"""A slot's activity file, in which the preload library says when its tenant has work on the GPU.

It is an array of little-endian 64-bit words, which preload/activity.c describes. The tenant writes it, so
readers trust nothing in it and never map it. The tenant does map it, so nobody else may shorten it.
"""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

from floorplan.assignment import CONTAINER_SLOT

ACTIVITY_FILE = "activity"
# A container's slot is read-only, so the file is mounted beside it too.
CONTAINER_ACTIVITY = CONTAINER_SLOT.parent / ACTIVITY_FILE

_MAGIC = b"fpactiv1"
_LAYOUT = struct.Struct("<8s4Q256Q")


@dataclass(frozen=True, kw_only=True)
class Activity:
    busy_seconds: float
    pinned: bool
    """Some of its work can run only on the SMs that its process started with."""
    borrowed_seconds: dict[int, float]
    """For each group of its split, how long it was busy while it could run there as a borrower."""


def reset_activity(slot: Path) -> None:
    """Start a new file for a new tenant. Links to the last tenant's file do not lead to it."""
    draft = slot / f".{ACTIVITY_FILE}.{os.getpid()}"
    draft.write_bytes(_MAGIC.ljust(_LAYOUT.size, b"\0"))
    draft.chmod(0o666)
    draft.replace(slot / ACTIVITY_FILE)


def read_activity(slot: Path) -> Activity | None:
    """None if the file is missing or damaged."""
    try:
        with (slot / ACTIVITY_FILE).open("rb") as file:
            magic, _, _, busy_ns, pinned, *borrowed_ns = _LAYOUT.unpack(file.read(_LAYOUT.size))
    except (OSError, struct.error):
        return None
    borrowed = {group: ns / 1e9 for group, ns in enumerate(borrowed_ns) if ns}
    activity = Activity(busy_seconds=busy_ns / 1e9, pinned=bool(pinned), borrowed_seconds=borrowed)
    return activity if magic == _MAGIC else None
