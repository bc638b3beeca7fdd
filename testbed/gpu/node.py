"""A node whose containers get the host's GPU from NVIDIA's toolkit, configured for this node alone."""

import ctypes
import json
import shutil
from pathlib import Path

from testbed.controlplane import SERVICE_ADDRESS
from testbed.gpu import hostimage
from testbed.node import Node
from testbed.tools import chat_model, node_tools

# Where the GPU Operator's driver container has it.
DRIVER_ROOT = "/run/nvidia/driver"
TOOLKIT = ("nvidia-container-runtime", "nvidia-container-runtime-hook", "nvidia-ctk", "nvidia-cdi-hook")
DRIVER_PROGRAMS = ("nvidia-smi", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")

_LIBRARIES = ("libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler", "libnvidia-nvvm", "libnvidia-gpucomp")
_RUNTIME = """
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{handler}]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{spec}"
options = {{BinaryName = "{program}"}}
"""
_PRIVATE_FOLDERS = f"""
mkdir -p /run/etc/upper /run/etc/work /run/cdi {DRIVER_ROOT}
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc
rm -rf /etc/cdi /etc/nvidia-container-runtime
mkdir /etc/cdi /etc/nvidia-container-runtime
mount --bind "$0" {DRIVER_ROOT}
mount --rbind /dev {DRIVER_ROOT}/dev
"""


def driver_library() -> Path:
    ctypes.CDLL("libcuda.so.1")
    return Path(next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word))


class GpuNode(Node):
    """NVIDIA's runtime is the default and the handler `nvidia`. The handler `plain` is runc alone."""

    def configure_toolkit(self, mode: str = "auto", default_kind: str = "nvidia.com/gpu") -> None:
        """The runtime reads this anew for each container. The defaults are the toolkit's."""
        settings = {
            "nvidia-container-cli.root": DRIVER_ROOT,
            "nvidia-container-runtime.mode": mode,
            "nvidia-container-runtime.runtimes": [str(node_tools() / "bin" / "runc")],
            "nvidia-container-runtime.modes.cdi.default-kind": default_kind,
            "nvidia-container-runtime-hook.path": shutil.which("nvidia-container-runtime-hook"),
            "nvidia-ctk.path": shutil.which("nvidia-ctk"),
        }
        text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        self.run("tee", "/etc/nvidia-container-runtime/config.toml", stdin=text)

    def write_cdi_spec(self, name: str, *options: str) -> None:
        hook = f"--nvidia-cdi-hook-path={shutil.which('nvidia-cdi-hook')}"
        output = f"--output=/run/cdi/{name}.yaml"
        self.run("nvidia-ctk", "cdi", "generate", f"--driver-root={DRIVER_ROOT}", hook, output, *options)

    def _connect(self) -> list[str]:
        self.address = SERVICE_ADDRESS
        return []

    def _furnish(self) -> None:
        self.run("sh", "-euc", _PRIVATE_FOLDERS, self._copy_driver())
        self.configure_toolkit()
        spec = json.loads(self.run("ctr", "oci", "spec"))
        del spec["process"]["rlimits"]
        spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
        (scratch := self.folder / "scratch").mkdir()
        spec["mounts"] += hostimage.mounts(chat_model(), scratch)
        (self.folder / "spec.json").write_text(json.dumps(spec))
        nvidia = shutil.which("nvidia-container-runtime")
        self.runtimes = "".join(
            _RUNTIME.format(handler=handler, spec=self.folder / "spec.json", program=program)
            for handler, program in {"runc": nvidia, "nvidia": nvidia, "plain": "runc"}.items()
        )

    def _copy_driver(self) -> Path:
        root = self.folder / "driver"
        for part in ("bin", "dev", "lib64"):
            (root / part).mkdir(parents=True)
        for name in _LIBRARIES:
            for library in driver_library().parent.glob(f"{name}*.so*"):
                if library.is_symlink():
                    (root / "lib64" / library.name).symlink_to(library.resolve().name)
                else:
                    shutil.copy(library, root / "lib64")
        for name in DRIVER_PROGRAMS:
            shutil.copy(shutil.which(name) or name, root / "bin")
        return root
