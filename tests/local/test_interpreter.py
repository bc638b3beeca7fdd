import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs only on Linux")
def test_the_kernels_pass_their_checks_in_tritons_interpreter():
    """In a process of its own, since Triton chooses between compiler and interpreter when it is imported."""
    files = Path(__file__).with_name("interpreted.py"), Path(__file__).parents[1] / "server/kernel_checks.py"
    command = [sys.executable, "-m", "pytest", "-q", *files]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
