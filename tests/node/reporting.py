"""Writes a slot's activity file in place, as the preload library does."""

import struct

from floorplan.activity import ACTIVITY_FILE


def report(slot, busy_s, borrowed_s=None, *, pinned=False):
    by_group = [int((borrowed_s or {}).get(group, 0) * 1e9) for group in range(256)]
    with (slot / ACTIVITY_FILE).open("r+b") as file:
        file.seek(24)
        file.write(struct.pack("<258Q", int(busy_s * 1e9), pinned, *by_group))
