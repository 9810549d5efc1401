"""Hides the differences between accelerators."""

import functools
import platform
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .._data.diagnosis import Environment


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """Returns the device's widest float dtype. MPS and some Intel GPUs have no fp64."""
    if device.type == "mps" or (device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64):
        return torch.float32
    return torch.float64


def environment() -> Environment:
    """Returns the versions and the device, which a bug report about a kernel or a GPU needs."""
    device = f"cpu ({platform.machine()})"
    if torch.cuda.is_initialized():
        in_use = (number for number in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(number))
        device = ", ".join(dict.fromkeys(torch.cuda.get_device_properties(number).name for number in in_use)) or device
    return Environment(str(torch.__version__), platform.python_version(), device)


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Makes the device current, because Triton and extensions launch on the current device whatever the operands."""
    if device.type in ("cuda", "xpu"):
        context: AbstractContextManager[Any] = torch.get_device_module(device).device(device)
        return context
    return nullcontext()


def wait_for(devices: Iterable[torch.device]) -> None:
    """Waits for all streams of the devices."""
    for device in devices:
        if device.type in ("cuda", "xpu"):
            torch.get_device_module(device).synchronize(device)


def current_stream(device: torch.device) -> Any:
    return torch.accelerator.current_stream(device) if device.type in ("cuda", "xpu") else None


def is_capturing() -> bool:
    """Returns whether a CUDA graph is being recorded, during which a sync is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_device_failure(error: BaseException) -> bool:
    """Returns whether the error is one after which every use of the device fails."""
    return isinstance(error, getattr(torch, "AcceleratorError", ())) or str(error).startswith("CUDA error:")


def default_generator(args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the generator that a random op on a CUDA device draws from."""
    device = kwargs.get("device") or next((arg.device for arg in args if isinstance(arg, torch.Tensor)), None)
    if device is None or device.type != "cuda":
        return None
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
