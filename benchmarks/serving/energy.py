"""The card's energy counter and clock."""

from collections.abc import Callable
from functools import partial

import pynvml
import torch


def card_of(device: torch.device) -> object:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def clock(device: torch.device) -> Callable[[], float]:
    """The SMs' megahertz. On a CPU it stays at 0."""
    if device.type != "cuda":
        return float
    return partial(pynvml.nvmlDeviceGetClockInfo, card_of(device), pynvml.NVML_CLOCK_SM)


def meter(device: torch.device) -> Callable[[], float]:
    """Joules that the whole card has used, with any other tenant's. On a CPU it stays at 0."""
    if device.type != "cuda":
        return float
    card = card_of(device)
    return lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1000
