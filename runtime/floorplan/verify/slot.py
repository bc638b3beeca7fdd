"""The files of this process's slot."""

from __future__ import annotations

import os
from pathlib import Path

SLOT_VARIABLE = "FLOORPLAN_SLOT"


def slot() -> Path:
    return Path(os.environ.get(SLOT_VARIABLE) or "/run/floorplan/slot")


def read_fields(path: Path) -> dict[str, str]:
    lines = path.read_text(errors="replace").split()
    return {key: value for key, _, value in (line.partition("=") for line in lines)}
