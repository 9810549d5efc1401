"""Presents a kernel that bypasses the dispatcher to the tracker as one op."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import private
from ..._torch.opinfo import OpInfo, info_for
from .dispatch import OpMode

Launch = Callable[..., Any]
_ADDRESSES = (torch.int64, torch.uint64)


class Kernel(NamedTuple):
    """A kernel that bypasses the dispatcher.

    `maker` is "triton" or "inductor". `masks` are the kinds of infinity written in its source.
    """

    name: str
    maker: str
    masks: int = 0


@functools.lru_cache(maxsize=4096)
def op_for(kernel: Kernel) -> OpInfo:
    """Returns the op for a kernel. Its arguments are three lists of tensors: read, overwritten, and both."""
    op = copy.copy(info_for(torch.ops.aten.block_diag.default))  # one that no family knows
    op.name, op.base, op.aten, op.simple = kernel.name, "", False, False
    op.opaque, op.masks = kernel.maker, kernel.masks
    op.argument_names = ["input", "output", "buffer"]
    op.writes, op.ignored = {1, "output", 2, "buffer"}, {1, "output"}
    return op


def relauncher(launch: Launch, args: Sequence[Any], positions: list[int]) -> Callable[[list[Tensor]], Any]:
    """Returns a function that launches the kernel again with other tensors at these positions."""
    others = [None if isinstance(arg, Tensor) else arg for arg in args]

    def again(tensors: list[Tensor]) -> Any:
        given = dict(zip(positions, tensors))
        return launch(*(given.get(at, other) for at, other in enumerate(others)))

    return again


class Kernels:
    """Launches the adapters' kernels and passes them to the tracker."""

    def __init__(self, mode: OpMode) -> None:
        self.mode, self.context, self.follower = mode, mode.context, mode.follower

    def run_kernel(self, kernel: Kernel, launch: Launch, args: Any, loads: set[int], stores: set[int]) -> Any:
        """Runs a kernel that may load from and store to the tensors at these positions of `args`."""
        if self.mode.compiled_code:
            return self.mode.compiled_code.in_its_module(self._run, kernel, launch, args, loads, stores)
        return self._run(kernel, launch, args, loads, stores)

    def _run(self, kernel: Kernel, launch: Launch, args: Any, loads: set[int], stores: set[int]) -> Any:
        invocations, what = [], f"follow {kernel.name}"
        if self._begin(op := op_for(kernel)):
            with self.context.guard(what), private.Quiet():
                groups = self._sort_tensors(kernel, args, loads, stores)
                operands = [[args[at] for at in group] for group in groups]
                positions = [at for group in groups for at in group]
                # Integers may be addresses, through which a second launch would write to the user's own memory.
                is_safe = kernel.maker == "inductor" or not any(args[at].dtype in _ADDRESSES for at in positions)
                again = relauncher(launch, args, positions) if is_safe else None
                self.mode.show_supervisor(op, operands, {})
                invocations = self.follower.before(op, operands, {"again": again, "positions": positions})
        with private.Quiet():
            result = launch(*args)
        with self.context.guard(what), private.Quiet():
            self.follower.after(invocations, None)
        return result

    def _sort_tensors(self, kernel: Kernel, args: Any, loads: set[int], stores: set[int]) -> list[list[int]]:
        """Returns the tensors' positions in the three lists that `op_for` describes."""
        read, overwritten, both = [], [], []
        for at, arg in enumerate(args):
            if not isinstance(arg, Tensor):
                continue
            if at not in stores:
                read.append(at)
            # A hand-written kernel may fill only a part of a tensor, and leave what the rest held.
            elif self.follower.has_content(arg, loaded=at in loads, partly_stored=kernel.maker == "triton"):
                both.append(at)
            else:
                overwritten.append(at)
        return [read, overwritten, both]

    def run_whole(self, kernel: Kernel, inputs: list[Tensor], launch: Callable[[], Any]) -> Any:
        """Kernels that cannot be told apart count as one op."""
        invocations, what = [], f"follow {kernel.name}"
        if self._begin(op := op_for(kernel)):
            with self.context.guard(what), private.Quiet():
                invocations = self.follower.before(op, [inputs], {})
                self.follower.release()  # a CUDA graph's pool must hold nothing of ours
        popped = private.pop_mode(self.mode)
        try:
            result = launch()
        finally:
            if popped:
                private.push_mode(self.mode)
        with self.context.guard(what), private.Quiet():
            self.follower.after(invocations, result)
            self.follower.release()
        return result

    def _begin(self, op: OpInfo) -> bool:
        if self.context.stands_aside():
            return False
        if self.mode.observer:
            self.context.guard.add_note(f"the kernel {op.name} cannot be run in fp32")
        self.mode.record_new_node(op)
        self.context.position.order += 1
        return True

    def record_blank(self, tensor: Tensor) -> None:
        with self.context.guard("track an allocation"), private.Quiet():
            self.follower.record_blank(tensor)
