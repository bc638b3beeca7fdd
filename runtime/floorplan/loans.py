"""A slot's loans file, which tells a borrower's preload library where else it may run.

It is `key=value` lines, like the assignment. `groups` lists what may be borrowed, as indices into the
tenant's own split. Each `lenderN` lists those of them that are to be left alone while that lender is busy,
which the library reads in `lenderN.activity`, a hard link to the lender's activity file. `bursts` lists
those that a burst of kernels may use all the same. The last line is a CRC-32 of all before it. With the file
missing or damaged, the tenant runs on its own SMs.
"""

import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from floorplan.activity import ACTIVITY_FILE

LOANS_FILE = "loans"
MAX_LENDERS = 64
_LINKS = "lender*.activity"


def write_loans(
    slot: Path,
    owner: str,
    groups: Iterable[int],
    lenders: Mapping[Path, Iterable[int]],
    bursts: Iterable[int] = (),
) -> None:
    """`lenders` has, for the slot of each neighbour that lends less while busy, the groups that it touches.

    A slot that says all this already is left alone, since a rewrite briefly sends the borrower home.
    """
    lines = ["version=1", f"owner={owner}", f"groups={_listed(groups)}", f"lenders={len(lenders)}"]
    lines += [f"lender{number}={_listed(touched)}" for number, touched in enumerate(lenders.values())]
    lines.append(f"bursts={_listed(bursts)}")
    text = "".join(f"{line}\n" for line in lines).encode()
    text += b"check=%d\n" % zlib.crc32(text)
    # A lender whose file cannot be linked counts as always busy.
    files = [(number, lender / ACTIVITY_FILE) for number, lender in enumerate(lenders)]
    links = {slot / f"lender{n}.activity": file for n, file in files if os.access(file, os.R_OK | os.W_OK)}
    linked = {link: _inode(link) for link in slot.glob(_LINKS)}
    if _content(slot) == text and linked == {link: _inode(file) for link, file in links.items()}:
        return
    # The numbers are about to mean other lenders.
    remove_loans(slot)
    for link, file in links.items():
        with suppress(FileNotFoundError, PermissionError):
            os.link(file, link)
    draft = slot / f".{LOANS_FILE}.{os.getpid()}"
    draft.write_bytes(text)
    draft.chmod(0o644)
    draft.replace(slot / LOANS_FILE)


def remove_loans(slot: Path) -> None:
    (slot / LOANS_FILE).unlink(missing_ok=True)
    for link in slot.glob(_LINKS):
        link.unlink()


def borrowed_groups(slot: Path) -> tuple[int, ...]:
    """What the slot's tenant may borrow now. Nothing if the file is missing or damaged."""
    text, _, check = _content(slot).rpartition(b"check=")
    if check != b"%d\n" % zlib.crc32(text):
        return ()
    fields = dict(line.split("=", 1) for line in text.decode().splitlines())
    return tuple(int(group) for group in fields.get("groups", "").split(",") if group)


def _content(slot: Path) -> bytes:
    try:
        return (slot / LOANS_FILE).read_bytes()
    except OSError:
        return b""


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _listed(groups: Iterable[int]) -> str:
    return ",".join(map(str, groups))
