"""Speeds up the trials of a large half-precision model on a CPU, where its matmuls are often emulated."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from .._torch.model import ModelIndex

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_LARGE = 1 << 18  # elements of a weight. Below that, the mode costs more than it saves.


class _ThroughFp32(private.DispatchMode):
    """Computes matmuls in fp32.

    The half kernels also sum in fp32 and round once, so only the order of the sum differs.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_emulated = func in _MATMULS and all(map(_is_half_on_the_cpu, args))
        if not is_emulated or any(arg.dtype is not args[0].dtype for arg in args):
            return func(*args, **(kwargs or {}))
        return func(*(arg.float() for arg in args), **(kwargs or {})).to(args[0].dtype)


def _is_half_on_the_cpu(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and value.is_cpu and value.dtype in (torch.float16, torch.bfloat16)


def faster_cpu_matmuls(index: ModelIndex) -> AbstractContextManager[Any]:
    is_large = any(weight.is_cpu and weight.numel() >= _LARGE for _, _, weight in index.parameters())
    return _ThroughFp32() if is_large else nullcontext()
