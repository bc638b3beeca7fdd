"""The command line of a small job, and what it leaves behind."""

import json
import os
import sys
from pathlib import Path

ALONE = os.environ | {"OMP_NUM_THREADS": "1"}

_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TWO_RANKS = [*_TORCHRUN, "--nproc-per-node=2"]


def arguments(model, text, out, steps=20):
    return [
        "compact",
        model,
        f"--data={text}",
        f"--out={out}",
        f"--steps={steps}",
        "--batch-size=4",
        "--device=cpu",
    ]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def report_in(folder):
    return json.loads((folder / "report.json").read_text())
