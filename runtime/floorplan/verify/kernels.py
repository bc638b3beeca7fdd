"""Compiles and launches CUDA source with the NVRTC that comes with PyTorch, and no other package."""

from __future__ import annotations

import ctypes
import glob
import os
import pkgutil
import sys
from ctypes import byref, c_char_p, c_int, c_longlong, c_size_t, c_uint, c_void_p
from typing import Any

import torch

from floorplan.verify.check import CannotCheck

# Values of the driver's enumerations.
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CLUSTER_LAUNCH = 120
MPS_ENABLED = 133
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_COOPERATIVE = 2
_CLUSTER_DIMENSION = 4


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_longlong), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def _call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    status = library[name](*arguments)
    if status:
        raise CannotCheck(f"{name} failed with error {status}")


def _find_nvrtc() -> ctypes.CDLL:
    name = f"libnvrtc.so.{str(torch.version.cuda).split('.')[0]}"
    wheels = [os.path.join(glob.escape(folder), "nvidia", "*", "lib", name) for folder in sys.path]
    for path in [name, *(path for pattern in wheels for path in glob.glob(pattern))]:
        try:
            return ctypes.CDLL(path)
        except OSError:
            continue
    raise CannotCheck(f"{name}, which comes with PyTorch, was not found")


def _compile(source: bytes) -> ctypes.Array[ctypes.c_char]:
    nvrtc, program, size = _find_nvrtc(), c_void_p(), c_size_t()
    option = "--gpu-architecture=sm_{}{}".format(*torch.cuda.get_device_capability())
    _call(nvrtc, "nvrtcCreateProgram", byref(program), source, b"kernels.cu", 0, None, None)
    _call(nvrtc, "nvrtcCompileProgram", program, 1, (c_char_p * 1)(option.encode()))
    _call(nvrtc, "nvrtcGetCUBINSize", program, byref(size))
    image = ctypes.create_string_buffer(size.value)
    _call(nvrtc, "nvrtcGetCUBIN", program, image)
    return image


class Kernels:
    """The kernels of one source file (survey.cu by default), whose arguments are all 64 bits wide."""

    def __init__(self, source: bytes | None = None) -> None:
        torch.zeros(1, device="cuda")  # makes a context current on this thread
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._module = c_void_p()
        image = _compile(source or pkgutil.get_data("floorplan", "kernels/survey.cu") or b"")
        _call(self._driver, "cuModuleLoadData", byref(self._module), image)

    def attribute(self, attribute: int) -> int:
        value = c_int()
        _call(self._driver, "cuDeviceGetAttribute", byref(value), attribute, 0)
        return value.value

    def launch(
        self,
        name: str,
        blocks: int,
        *arguments: torch.Tensor | int,
        cluster: int = 1,
        threads: int = 1,
        cooperative: bool = False,
    ) -> None:
        """Launch on PyTorch's current stream. A block gets all of an SM's shared memory, and so the SM."""
        function, shared_bytes = c_void_p(), self.attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        _call(self._driver, "cuModuleGetFunction", byref(function), self._module, name.encode())
        _call(self._driver, "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        attribute = (_COOPERATIVE, (1,)) if cooperative else (_CLUSTER_DIMENSION, (cluster, 1, 1))
        config = _LaunchConfig(
            (blocks, 1, 1),
            (threads, 1, 1),
            shared_bytes,
            torch.cuda.current_stream().cuda_stream,
            ctypes.pointer(_LaunchAttribute(*attribute)),
            cooperative or cluster > 1,
        )
        values = [
            c_longlong(item.data_ptr() if isinstance(item, torch.Tensor) else item) for item in arguments
        ]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        _call(self._driver, "cuLaunchKernelEx", byref(config), function, pointers, None)
