import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs only on Linux")
def test_the_kernels_pass_their_checks_in_tritons_interpreter():
    """In a process of its own, since Triton chooses between compiler and interpreter when it is imported."""
    names = "local/interpreted.py", "server/kernel_checks.py", "gaugelasso/divergence_checks.py"
    files = [Path(__file__).parents[1] / name for name in names]
    command = [sys.executable, "-m", "pytest", "-q", *files]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
