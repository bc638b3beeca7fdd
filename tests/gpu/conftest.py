"""Fixtures for a real GPU that nothing else is using. Without one, the tests skip and say why."""

import os
import shutil
import subprocess
import tempfile
import uuid

import pytest

from floorplan.activity import reset_activity
from floorplan.assignment import SLOT_VARIABLE, Assignment, write_assignment
from floorplan.payload import GUARD_LIBRARY, GUARD_VARIABLE, PRELOAD_LIBRARY
from floorplan_cli.host.reservations import STATE_VARIABLE, Host
from floorplan_core.errors import FloorplanError
from floorplan_core.names import POD_UID_VARIABLE
from floorplan_node.mps import PIPE_VARIABLE
from testbed.gpu.node import driver_library
from tests.gpu.support import PROGRAMS, need


@pytest.fixture(scope="session")
def host():
    # A short path, since it holds Unix sockets.
    with (
        tempfile.TemporaryDirectory(prefix="fp", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        os.chmod(folder, 0o755)
        patch.setenv(STATE_VARIABLE, folder)
        yield Host()


@pytest.fixture(scope="session")
def gpu(host):
    try:
        spec = host.gpus()[0]
    except FloorplanError as error:
        need(False, str(error))
    assert spec.health.state == "Healthy", spec.health
    return spec


@pytest.fixture(scope="session")
def mps_pipe(host, gpu):
    daemon = host.daemon(gpu)
    daemon.start()
    yield daemon.pipe
    daemon.quit()


@pytest.fixture(scope="session")
def under_mps(mps_pipe):
    """The variables of a plain MPS client."""
    return {**os.environ, PIPE_VARIABLE: str(mps_pipe), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def confine(host, gpu, under_mps):
    """The variables that confine a process to a share. Nothing is reserved, so tests can overlap shares."""

    def environment(share):
        slot = host.root / uuid.uuid4().hex
        write_assignment(slot, Assignment.of(gpu, share, slot.name))
        reset_activity(slot)
        return under_mps | {
            "LD_PRELOAD": str(PRELOAD_LIBRARY),
            GUARD_VARIABLE: str(GUARD_LIBRARY),
            SLOT_VARIABLE: str(slot),
            POD_UID_VARIABLE: slot.name,
        }

    return environment


@pytest.fixture(scope="session")
def native(gpu, tmp_path_factory):
    """The folder of the compiled C++ and driver-API programs."""
    need(shutil.which("nvcc"), "nvcc is not on PATH")
    folder = tmp_path_factory.mktemp("native")
    nvcc = ["nvcc", f"-arch=sm_{gpu.compute_capability.replace('.', '')}", "-std=c++17"]
    builds = [
        [*nvcc, "-cudart=static", PROGRAMS / "runtime_api.cu", "-o", folder / "runtime_api"],
        [*nvcc, "--default-stream=per-thread", PROGRAMS / "runtime_api.cu", "-o", folder / "per_thread"],
        [*nvcc, "-cubin", PROGRAMS / "square.cu", "-o", folder / "square.cubin"],
        [
            *nvcc,
            "-cudart=none",
            PROGRAMS / "driver_api.c",
            "-L",
            folder,
            "-l:libcuda.so.1",
            "-o",
            folder / "driver_api",
        ],
    ]
    (folder / "libcuda.so.1").symlink_to(driver_library())
    assert [build.wait() for build in [subprocess.Popen(build) for build in builds]] == [0] * len(builds)
    return folder
