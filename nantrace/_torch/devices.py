"""What differs from one accelerator to another."""

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """MPS has no fp64, and nor have some of Intel's GPUs."""
    if device.type == "mps" or (device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64):
        return torch.float32
    return torch.float64


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton and extensions launch on the current device, wherever their operands are."""
    if device.type in ("cuda", "xpu"):
        context: AbstractContextManager[Any] = torch.get_device_module(device).device(device)
        return context
    return nullcontext()


def wait_for(devices: Iterable[torch.device]) -> None:
    """For all of their streams."""
    for device in devices:
        if device.type in ("cuda", "xpu"):
            torch.get_device_module(device).synchronize(device)
