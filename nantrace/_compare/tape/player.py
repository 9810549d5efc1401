"""Plays a tape in fp32, and rounds the results of chosen ops as the step did."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._data import ops
from ..._torch import private
from .choices import Choice
from .ops import HALF, Op, Plan, Slot, Window, leaves, map_leaves


class Rounding(NamedTuple):
    """Which ops round, and how."""

    applies: Callable[[Op], bool] = lambda op: False
    unbounded: Callable[[Op], bool] = lambda op: False  # as if the exponent had no limit
    in_kernels: bool = False  # ops that add many values up run their own half-precision kernels
    witness: Callable[[Op, Tensor, torch.dtype], None] | None = None  # is shown each result before it is rounded


class Player:
    """For one playing. `altered` changes the start of some storages: it is given a flat fp32 copy."""

    def __init__(self, rounding: Rounding, altered: Mapping[Slot, Callable[[Tensor], Any]] | None = None) -> None:
        self.rounding, self.altered = rounding, altered or {}
        self.kept_narrow: set[str] = set()  # ops that have no fp32 kernel
        self._buffers: dict[Slot, Tensor] = {}
        self.on_choice: Callable[[Op, Choice, Tensor], None] = lambda op, choice, recorded: None

    def play(self, plan: Plan, take: Callable[[Any, Tensor], None]) -> None:
        """Each wanted tensor is handed to `take` as soon as it is final."""
        # Nothing here requires grad, but a kernel may skip the notes for its backward pass while grad is off.
        with torch.enable_grad(), private.no_autocast(), _no_tf32():
            for key, window in plan.untouched:
                take(key, self._read(window))
            for step in plan.steps:
                self._run(step.op, step.chooses)
                for key, window in step.finishes:
                    take(key, self._read(window))
                for slot in step.frees:
                    self._buffers.pop(slot, None)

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
        for window in op.outputs:
            if rounds and window.dtype in HALF and window not in op.pins and window.slot in self._buffers:
                self._round(op, self._read(window), window.dtype)

    def _pin(self, op: Op, args: Any, kwargs: dict[str, Any], results: list[Any], chooses: bool) -> None:
        """Puts the recorded draws and choices in place of those just made."""
        for window, pin in op.pins.items():
            pin = pin.to(window.slot.device, _wide(window.dtype), copy=window.slot.written)
            at = next((at for at, other in enumerate(op.results) if other is window), None)
            if at is None:
                self._read(window).copy_(pin)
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
            if private.is_out_of_memory(error) or not any(window.dtype in HALF for window in op.operands):
                raise
        self.kept_narrow.add(op.info.name)
        return self._as_recorded(op, args, kwargs)

    def _as_recorded(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        assert op.call is not None
        wide = dict(zip(op.operands, (item for item in leaves((args, list(kwargs.values()))) if torch.is_tensor(item))))
        narrow = {window: tensor.to(window.dtype) for window, tensor in wide.items()}
        given = map_leaves((op.args, list(op.kwargs.values())), lambda x: narrow[x] if isinstance(x, Window) else x)
        result = op.call(*given[0], **dict(zip(op.kwargs, given[1])))
        for window, tensor in narrow.items():
            if any(window.slot is target.slot for target in op.written):
                wide[window].copy_(tensor)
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
        if isinstance(item, Window):
            return self._read(item)
        return _wide(item) if isinstance(item, torch.dtype) else item

    def _read(self, window: Window) -> Tensor:
        slot, buffer = window.slot, self._buffers.get(window.slot)
        if buffer is None and slot.start is None:  # a kernel's note to itself, which its stand-in does not make
            buffer = torch.zeros(slot.size, dtype=_wide(slot.dtype), device=slot.device)
        elif buffer is None and slot.start is not None:
            buffer = slot.start  # one that is only read is widened at each use, so that no second model is held
            if slot.written or slot in self.altered:
                buffer = self._buffers[slot] = buffer.to(_wide(slot.dtype), copy=True)
                self.altered.get(slot, id)(buffer)
        assert buffer is not None
        if window.strides is not None and not slot.workspace:
            if window.dtype != slot.dtype:  # the same bytes read as another type
                buffer = buffer.as_strided((slot.size,), (1,)).to(slot.dtype)
                buffer = buffer[: buffer.nbytes // window.dtype.itemsize * window.dtype.itemsize // buffer.itemsize]
                buffer = buffer.view(window.dtype)
            buffer = buffer.as_strided(window.shape, window.strides, buffer.storage_offset() + window.offset)
        buffer = buffer.conj() if window.conjugate else buffer
        return (private.negated_view(buffer) if window.negative else buffer).to(_wide(window.dtype))

    def _keep(self, window: Window, result: Tensor) -> None:
        """Later windows count on the layout that the recorded kernel chose."""
        slot = window.slot
        if (
            window.strides is None
            or slot.workspace
            or (result.stride() == window.strides and result.numel() == slot.size)
        ):
            self._buffers[slot] = result
            return
        if slot not in self._buffers:
            self._buffers[slot] = torch.zeros(slot.size, dtype=_wide(slot.dtype), device=slot.device)
        self._read(window).copy_(result)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def _changes_nothing(cast: Op) -> bool:
    """In fp32 most casts are copies, which need not be made."""
    source, target = cast.args[0], cast.results[0]
    if target is None or source.slot.written or target.slot.written:
        return False
    return _wide(source.dtype) == _wide(target.dtype) and source.slot.device == target.slot.device


@contextmanager
def _no_tf32() -> Iterator[None]:
    """TF32 has no more digits than fp16."""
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
