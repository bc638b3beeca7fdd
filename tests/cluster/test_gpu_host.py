"""The testbed's GPU node keeps off a host whose GPU another node is using."""

import os
import shutil
import subprocess

import pytest

from floorplan_node.mps import CONTROL_PROGRAM, PIPE_VARIABLE
from testbed.gpu.cluster import DRIVER_PROGRAMS, TOOLKIT, obstacle


@pytest.mark.parametrize(
    ("pipe", "refused"), [("/var/lib/floorplan/mps/GPU-second/pipe", True), ("/tmp/nvidia-mps", False)]
)
def test_only_another_nodes_mps_daemon_is_an_obstacle(tmp_path, monkeypatch, pipe, refused):
    for name in (*DRIVER_PROGRAMS, *TOOLKIT):
        (tmp_path / name).write_text("#!/bin/sh\necho GPU-first\necho GPU-second\n")
        (tmp_path / name).chmod(0o755)
    daemon = shutil.copy(shutil.which("cat"), tmp_path / CONTROL_PROGRAM)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with subprocess.Popen([daemon], env={PIPE_VARIABLE: pipe}, stdin=subprocess.PIPE):
        found = obstacle()
    assert "another Floorplan node runs MPS for GPU-second" in found if refused else found is None
