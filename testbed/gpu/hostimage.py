"""An image that borrows this host's programs, so that pods run its Python, PyTorch and vLLM with no registry.

The image has only links and empty folders, and containerd binds the rest into every container, read-only.
`/bin` and `/lib64` are the image's own, and the driver reaches them only through NVIDIA's runtime.
"""

import io
import os
import sys
import tarfile
import tomllib
from pathlib import Path

from testbed.api import Object
from testbed.images import image_name, one_layer_image
from testbed.shell import REPOSITORY

IMAGE = image_name("node")
CHECKOUT = Path("/host/checkout")
MODEL = Path("/host/model")
SCRATCH = Path("/host/scratch")
"""The one folder that containers share and that root in them may write to."""

_SYSTEM = [Path("/usr", name) for name in ("bin", "sbin", "lib", "libexec", "include", "share")]
_LINKS = {
    "lib": "usr/lib",
    "sbin": "usr/sbin",
    "bin/sh": "/usr/bin/sh",
    "bin/bash": "/usr/bin/bash",
    "lib64/ld-linux-x86-64.so.2": "/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2",
}
_FILES = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\n",
    "etc/group": "root:x:0:\n",
    "etc/ld.so.conf": "include /etc/ld.so.conf.d/*.conf\n",
}


def _python_path() -> dict[Path, Path]:
    """Where each folder of PYTHONPATH appears in a container."""
    folders = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {Path(f"/host/site{index}"): folder for index, folder in enumerate(folders)}


def mounts(model: Path, scratch: Path) -> list[Object]:
    """For the OCI spec from which containerd starts every container."""
    own = {Path(sys.prefix), Path(sys.base_prefix), Path("/etc/alternatives"), Path("/usr/local/cuda")}
    same = {path: path for path in sorted({*_SYSTEM, *own} - {Path("/usr")}) if path.exists()}
    borrowed = {**same, **_python_path(), CHECKOUT: REPOSITORY, MODEL: model}
    return [
        {"destination": str(inside), "source": str(outside), "type": "bind", "options": ["rbind", access]}
        for access, folders in (("ro", borrowed), ("rw", {SCRATCH: scratch}))
        for inside, outside in folders.items()
    ]


def write(archive: Path) -> None:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for name in ("bin", "etc", "etc/ld.so.conf.d", "lib64", "root", "tmp", "usr", "var", "var/cache"):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777 if name == "tmp" else 0o755
            tar.addfile(entry)
        for name, target in _LINKS.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
        for name, text in _FILES.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    built = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    components = [CHECKOUT / Path(package).parent for package in built["targets"]["wheel"]["packages"]]
    variables = {
        "PATH": f"/bin:{Path(sys.executable).parent}:/usr/bin:/usr/sbin",
        "PYTHONPATH": os.pathsep.join(map(str, [*components, *_python_path()])),
        "PYTHONUNBUFFERED": "1",
        "HOME": "/tmp",
        "USER": "tenant",
        # The node has no route out, and transformers would ask the hub for kernels.
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "NO",
        # As CUDA's own images have it.
        "NVIDIA_VISIBLE_DEVICES": "all",
        **{name: value for name, value in os.environ.items() if name.startswith("VLLM_")},
    }
    one_layer_image(archive, IMAGE, layer.getvalue(), ["sh"], [f"{k}={v}" for k, v in variables.items()])
