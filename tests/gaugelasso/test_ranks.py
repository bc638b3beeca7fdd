"""Joining and leaving the processes that `torchrun` started."""

import subprocess

from tests.gaugelasso.runs import TWO_RANKS

RANK = """
from pathlib import Path
import torch
from gaugelasso import ranks

def gloo_threads():
    return [name for path in Path("/proc/self/task").glob("*/comm") if "gloo" in (name := path.read_text())]

with ranks.joined(torch.device("cpu")):
    import torch.distributed.nn  # As loading a model does.
    assert ranks.average(torch.tensor(float(ranks.rank()))) == 0.5
    assert gloo_threads()
assert gloo_threads() == []
"""


def test_a_rank_that_leaves_keeps_no_thread_that_could_abort_its_exit(tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    done = subprocess.run([*TWO_RANKS, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
