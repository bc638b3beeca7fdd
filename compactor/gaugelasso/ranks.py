"""Data parallelism. Everything here does nothing in a single process."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch import distributed as dist


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def average(tensor: Tensor) -> Tensor:
    if count() > 1:
        dist.all_reduce(tensor)
        tensor /= count()
    return tensor


def broadcast(tensor: Tensor) -> Tensor:
    if count() > 1:
        dist.broadcast(tensor, 0)
    return tensor


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Joins the other processes that `torchrun` started, if there are any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    # Imported later, this module would keep the group in its default arguments. The group's threads would
    # then outlive it, and one that frees a tensor while Python exits aborts the process.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
