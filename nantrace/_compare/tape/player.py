"""Plays a tape in fp32, and rounds the results of chosen ops as the step did."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._data import ops
from ..._data.failures import is_out_of_memory
from ..._torch import private
from .choices import Choice
from .ops import HALF, Memory, Op, Plan, View, leaves, map_leaves


class Rounding(NamedTuple):
    """Which ops round, and how."""

    applies: Callable[[Op], bool] = lambda op: False
    unbounded: Callable[[Op], bool] = lambda op: False  # as if the exponent had no limit
    in_kernels: bool = False  # ops that add many values up run their own half-precision kernels
    witness: Callable[[Op, Tensor, torch.dtype], None] | None = None  # is shown each result before it is rounded


class TapePlayer:
    """Plays a tape once. `altered` changes the starting values of some storages, and is given a flat fp32 copy."""

    def __init__(self, rounding: Rounding, altered: Mapping[Memory, Callable[[Tensor], Any]] | None = None) -> None:
        self.rounding, self.altered = rounding, altered or {}
        self.kept_narrow: set[str] = set()  # ops that have no fp32 kernel
        self._buffers: dict[Memory, Tensor] = {}
        self.on_choice: Callable[[Op, Choice, Tensor], None] = lambda op, choice, recorded: None

    def play(self, plan: Plan, take: Callable[[Any, Tensor], None]) -> None:
        """Plays the plan, and passes each wanted tensor to `take` as soon as it is final."""
        # Nothing here requires grad, but a kernel may skip the notes for its backward pass while grad is off.
        with torch.enable_grad(), private.no_autocast(), _no_tf32():
            for key, view in plan.untouched:
                take(key, self._read(view))
            for step in plan.steps:
                self._run(step.op, step.chooses)
                for key, view in step.finishes:
                    take(key, self._read(view))
                for memory in step.frees:
                    self._buffers.pop(memory, None)

    def _run(self, op: Op, chooses: bool) -> None:
        rounds = op.rounds and self.rounding.applies(op)
        args, values = map_leaves((op.args, list(op.kwargs.values())), self._widened)
        kwargs = dict(zip(op.kwargs, values))
        results = list(leaves(self._call(op, args, kwargs, rounds))) if op.call else []
        results += [None] * (len(op.results) - len(results))
        self._pin(op, args, kwargs, results, chooses)
        for place, result in zip(op.results, results):
            if place and result is not None:
                self._keep(place, result)
        for view in op.outputs:
            if rounds and view.dtype in HALF and view not in op.pins and view.memory in self._buffers:
                self._round(op, self._read(view), view.dtype)

    def _pin(self, op: Op, args: Any, kwargs: dict[str, Any], results: list[Any], chooses: bool) -> None:
        """Puts the recorded draws and choices in place of those just made."""
        for view, pin in op.pins.items():
            pin = pin.to(view.memory.device, _wide(view.dtype), copy=view.memory.written)
            at = next((at for at, other in enumerate(op.results) if other is view), None)
            if at is None:
                self._read(view).copy_(pin)
                continue
            if chooses and pin.numel():
                choice = Choice(op.info, args, kwargs, results[at])
                self.on_choice(op, choice, pin)
                if at and op.info.base in ops.RANKS:
                    results[0] = choice.values_at(pin)
            results[at] = pin

    def _call(self, op: Op, args: Any, kwargs: dict[str, Any], rounds: bool) -> Any:
        assert op.call is not None
        if op.info.cast and not rounds and _changes_nothing(op):
            return args[0]
        if rounds and op.info.base in ops.DECIDES:  # the number that it compares with is rounded too
            args = [float(torch.tensor(x).to(op.operands[0].dtype)) if type(x) in (int, float) else x for x in args]
        if rounds and self.rounding.in_kernels and not (op.info.pointwise or op.info.moves):
            return self._as_recorded(op, args, kwargs)
        try:
            return op.call(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error) or not any(view.dtype in HALF for view in op.operands):
                raise
        self.kept_narrow.add(op.info.name)
        return self._as_recorded(op, args, kwargs)

    def _as_recorded(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        assert op.call is not None
        wide = dict(zip(op.operands, (item for item in leaves((args, list(kwargs.values()))) if torch.is_tensor(item))))
        narrow = {view: tensor.to(view.dtype) for view, tensor in wide.items()}
        given = map_leaves((op.args, list(op.kwargs.values())), lambda x: narrow[x] if isinstance(x, View) else x)
        result = op.call(*given[0], **dict(zip(op.kwargs, given[1])))
        for view, tensor in narrow.items():
            if any(view.memory is target.memory for target in op.written):
                wide[view].copy_(tensor)
        return map_leaves(result, lambda item: item.to(_wide(item.dtype)) if torch.is_tensor(item) else item)

    def _round(self, op: Op, values: Tensor, dtype: torch.dtype) -> None:
        if self.rounding.witness:
            self.rounding.witness(op, values, dtype)
        if self.rounding.unbounded(op) and dtype is torch.float16 and not values.is_sparse:
            fractions, exponents = torch.frexp(values)
            values.copy_(torch.ldexp(fractions.to(dtype).float(), exponents))
        else:
            values.copy_(values.to(dtype))

    def _widened(self, item: Any) -> Any:
        if isinstance(item, View):
            return self._read(item)
        return _wide(item) if isinstance(item, torch.dtype) else item

    def _read(self, view: View) -> Tensor:
        memory, buffer = view.memory, self._buffers.get(view.memory)
        if buffer is None and memory.start is None:  # a kernel's note to itself, which its stand-in does not make
            buffer = torch.zeros(memory.size, dtype=_wide(memory.dtype), device=memory.device)
        elif buffer is None and memory.start is not None:
            buffer = memory.start  # one that is only read is widened at each use, so that no second model is held
            if memory.written or memory in self.altered:
                buffer = self._buffers[memory] = buffer.to(_wide(memory.dtype), copy=True)
                self.altered.get(memory, id)(buffer)
        assert buffer is not None
        if view.strides is not None and not memory.workspace:
            if view.dtype != memory.dtype:  # the same bytes read as another type
                buffer = buffer.as_strided((memory.size,), (1,)).to(memory.dtype)
                buffer = buffer[: buffer.nbytes // view.dtype.itemsize * view.dtype.itemsize // buffer.itemsize]
                buffer = buffer.view(view.dtype)
            buffer = buffer.as_strided(view.shape, view.strides, buffer.storage_offset() + view.offset)
        buffer = buffer.conj() if view.conjugate else buffer
        return (private.negated_view(buffer) if view.negative else buffer).to(_wide(view.dtype))

    def _keep(self, view: View, result: Tensor) -> None:
        """Stores a result in the layout that the recorded kernel chose, because later views depend on it."""
        memory = view.memory
        if (
            view.strides is None
            or memory.workspace
            or (result.stride() == view.strides and result.numel() == memory.size)
        ):
            self._buffers[memory] = result
            return
        if memory not in self._buffers:
            self._buffers[memory] = torch.zeros(memory.size, dtype=_wide(memory.dtype), device=memory.device)
        self._read(view).copy_(result)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def _changes_nothing(cast: Op) -> bool:
    """Returns whether a cast can be skipped. In fp32 most casts are only copies."""
    source, target = cast.args[0], cast.results[0]
    if target is None or source.memory.written or target.memory.written:
        return False
    return _wide(source.dtype) == _wide(target.dtype) and source.memory.device == target.memory.device


@contextmanager
def _no_tf32() -> Iterator[None]:
    """Turns TF32 off, because it has no more digits than fp16."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    switches: list[tuple[Any, str, Any, Any]] = [(owner, "allow_tf32", True, False) for owner in (matmul, cudnn)]
    if hasattr(cudnn, "conv"):
        switches = [(owner, "fp32_precision", "tf32", "ieee") for owner in (matmul, cudnn.conv, cudnn.rnn)]
    with ExitStack() as undo:
        for owner, name, on, off in switches:
            if torch.cuda.is_initialized() and getattr(owner, name) == on:
                undo.callback(setattr, owner, name, on)
                setattr(owner, name, off)
        yield
