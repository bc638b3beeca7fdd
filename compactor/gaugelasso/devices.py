"""What a device can run."""

import importlib.util
import os
import shutil

import torch


def is_ampere_or_later(device: torch.device) -> bool:
    """Such a GPU has bf16, flash attention and Triton."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def triton_runs_on(device: torch.device) -> bool:
    """Triton builds its launcher with a C compiler, which slim images lack."""
    if not is_ampere_or_later(device):
        return False
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler and importlib.util.find_spec("triton"))
