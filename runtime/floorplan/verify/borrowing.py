"""Checks a borrower on each set of SMs that its present loans can give it.

The library reads its loans from the folder that a variable names. So the checks show it a copy of the slot in
which fewer groups are lent. It never gets more than the node allows, and still yields to a busy lender.
"""

from __future__ import annotations

import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import combinations
from pathlib import Path

from floorplan.verify.check import Check, judged
from floorplan.verify.kernels import Kernels
from floorplan.verify.numerics import check_numerics
from floorplan.verify.placement import hold
from floorplan.verify.slot import SLOT_VARIABLE, read_fields, slot

# Longer than the library keeps what it has read.
_REREAD_S = 0.02
# A neighbour can keep a shared SM for the whole of one launch.
_TRIES = 8
# With more, the choices are each lender alone and all of them.
_MOST_LENDERS_TO_COMBINE = 3


def on_own_sms() -> AbstractContextManager[None]:
    return _borrowing_only(set()) if "max_sms" in _fields("assignment") else nullcontext()


def check_loans(*, numerics: bool) -> list[Check]:
    mine = _fields("assignment")
    if "max_sms" not in mine:
        return []
    own = _groups(mine["groups"])
    sms_each = len(mine["sms"].split(",")) // len(own)
    kernels, checks = Kernels(), []
    for borrowed, needs_idle in borrowed_sets(own, _fields("loans")):
        sms = sms_each * len(own | borrowed)
        name = f"borrowing to {sms} SMs"
        with _borrowing_only(borrowed):
            reached = {_sms_used(kernels)}
            wrong = [check for check in (check_numerics() if numerics else []) if check.outcome == "failed"]
            reached.add(_sms_used(kernels))
        if wrong:
            checks.append(judged(name, False, "; ".join(f"{check.name}: {check.detail}" for check in wrong)))
        elif needs_idle and min(reached) < sms and max(reached) <= sms:
            checks.append(Check(name, "skipped", "a lender was busy"))
        else:
            detail = f"blocks ran on {max(reached, key=lambda count: abs(count - sms))} SMs"
            checks.append(judged(name, reached == {sms}, detail + ", and the results are right" * numerics))
    return checks


def borrowed_sets(own: set[int], loans: dict[str, str]) -> list[tuple[set[int], bool]]:
    """Each set of other groups, and whether it needs a lender to be idle."""
    widest = _groups(loans.get("groups", "")) - own
    lenders = [_groups(value) for key, value in loans.items() if key.removeprefix("lender").isdigit()]
    count = len(lenders)
    busy_counts = range(count + 1) if count <= _MOST_LENDERS_TO_COMBINE else (0, count - 1, count)
    found = {
        frozenset(widest.difference(*busy)) for size in busy_counts for busy in combinations(lenders, size)
    }
    standing = widest.difference(*lenders)
    return [(set(groups), groups != standing) for groups in sorted(found, key=len) if groups]


@contextmanager
def _borrowing_only(groups: set[int]) -> Iterator[None]:
    real, loans = slot(), _fields("loans")
    loans.pop("check", None)
    loans["groups"] = ",".join(map(str, sorted(groups)))
    text = "".join(f"{key}={value}\n" for key, value in loans.items()).encode()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "slot")
        copy.mkdir()
        for path in real.iterdir():
            if path.name != "loans":
                (copy / path.name).symlink_to(path.resolve())
        (copy / "loans").write_bytes(text + b"check=%d\n" % zlib.crc32(text))
        Kernels()  # the library opens its lasting files when the first context is made
        os.environ[SLOT_VARIABLE] = str(copy)
        time.sleep(_REREAD_S)
        try:
            yield
        finally:
            os.environ[SLOT_VARIABLE] = str(real)


def _sms_used(kernels: Kernels) -> int:
    """Neighbours take turns on shared SMs, so this counts SMs' labels, not blocks that ran at once."""
    return len({sm for _ in range(_TRIES) for sm in hold(kernels)[:, 0].tolist()})


def _fields(name: str) -> dict[str, str]:
    try:
        return read_fields(slot() / name)
    except OSError:
        return {}


def _groups(listed: str) -> set[int]:
    return {int(item) for item in listed.split(",") if item.isdigit()}
