"""A slot's loans file, which tells a borrower's preload library where else it may run.

It is `key=value` lines, like the assignment. `groups` lists what may be borrowed, as indices into the
tenant's own split. Each `lenderN` lists those of them that are to be left alone while that lender is busy,
which the library reads in `lenderN.activity`, a hard link to the lender's activity file. The last line is
a CRC-32 of all before it. With the file missing or damaged, the tenant runs on its own SMs.
"""

import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from floorplan.activity import ACTIVITY_FILE

LOANS_FILE = "loans"
MAX_LENDERS = 64


def write_loans(slot: Path, owner: str, groups: Iterable[int], lenders: Mapping[Path, Iterable[int]]) -> None:
    """`lenders` has, for the slot of each neighbour that lends only when idle, the groups that it touches."""
    lines = ["version=1", f"owner={owner}", f"groups={_listed(groups)}", f"lenders={len(lenders)}"]
    # The numbers are about to mean other lenders.
    (slot / LOANS_FILE).unlink(missing_ok=True)
    for link in slot.glob("lender*.activity"):
        link.unlink()
    for number, (lender, touched) in enumerate(lenders.items()):
        lines.append(f"lender{number}={_listed(touched)}")
        with suppress(FileNotFoundError):  # such a lender counts as always busy
            os.link(lender / ACTIVITY_FILE, slot / f"lender{number}.activity")
    text = "".join(f"{line}\n" for line in lines).encode()
    draft = slot / f".{LOANS_FILE}.{os.getpid()}"
    draft.write_bytes(text + b"check=%d\n" % zlib.crc32(text))
    draft.chmod(0o644)
    draft.replace(slot / LOANS_FILE)


def _listed(groups: Iterable[int]) -> str:
    return ",".join(map(str, groups))
