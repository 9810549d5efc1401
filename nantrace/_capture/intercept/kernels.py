"""A kernel that bypasses the dispatcher, as the op that the tracker is shown in its place."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.opinfo import OpInfo, info_for

Launch = Callable[..., Any]


class Kernel(NamedTuple):
    """`maker` is "triton" or "inductor". `masks` are the kinds of infinity that its source spells out."""

    name: str
    maker: str
    masks: int = 0


@functools.lru_cache(maxsize=4096)
def op_for(kernel: Kernel) -> OpInfo:
    """Its arguments are three lists of tensors: those it reads, those it overwrites, and those it does both to."""
    op = copy.copy(info_for(torch.ops.aten.block_diag.default))  # one that no family knows
    op.name, op.base, op.aten, op.simple = kernel.name, "", False, False
    op.opaque, op.masks = kernel.maker, kernel.masks
    op.argument_names = ["input", "output", "buffer"]
    op.writes, op.ignored = {1, "output", 2, "buffer"}, {1, "output"}
    return op


def relauncher(launch: Launch, args: Sequence[Any], positions: list[int]) -> Callable[[list[Tensor]], Any]:
    """It takes other tensors for these positions."""
    others = [None if isinstance(arg, Tensor) else arg for arg in args]

    def again(tensors: list[Tensor]) -> Any:
        given = dict(zip(positions, tensors))
        return launch(*(given.get(at, other) for at, other in enumerate(others)))

    return again
