"""Writes each op of a running step onto a tape. It keeps no intermediate value, only what must be pinned."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._capture import Spot
from ..._data import ops
from ..._data.failures import Guard
from ..._data.record import Site
from ..._torch import private
from ..._torch.opinfo import OpInfo, written_by
from ..._torch.tensors import is_float, local
from .choices import is_choice
from .ops import HALF, Op, Slot, Tape, Window, leaves, map_leaves
from .stand_ins import is_fused_dropout, stand_in_for, without_dropout

_CONSTANTS = ops.UNINITIALISED | {"zeros", "ones", "zeros_like", "ones_like", "new_zeros", "new_ones", "zero"}
_KEEPS_DIGITS = frozenset({"neg", "abs", "relu", "threshold_backward", "amax", "amin", "max", "min", "topk", "sort"})


class Recorder:
    def __init__(self) -> None:
        self.tape: Tape = []
        self.guard, self.dropped_dropout = Guard(), False
        self._slots: weakref.WeakKeyDictionary[Any, Slot] = weakref.WeakKeyDictionary()
        self._whole: dict[int, tuple[Tensor, Slot]] = {}
        self._sites: dict[Any, Site] = {}

    def observe(
        self, op: OpInfo, args: Any, kwargs: dict[str, Any], run: Callable[..., Any], spot: Callable[[OpInfo], Spot]
    ) -> Any:
        if op.silent or (op.view and all(map(_has_storage, _tensors(args)))):
            return run(args, kwargs)
        if is_fused_dropout(op, args, kwargs):
            (args, kwargs), self.dropped_dropout = without_dropout(op, args, kwargs), True
        written, gap = [], None
        with self.guard(f"record {op.name}"), private.Quiet():
            written = written_by(op, args, kwargs)
            gap = self._before(op, args, written)
        result = run(args, kwargs)
        with self.guard(f"record {op.name}"), private.Quiet():
            self._after(op, args, kwargs, written, result, spot(op), gap)
        return result

    def window(self, tensor: Tensor) -> Window:
        """A storage that is met here for the first time is older than the step."""
        if not _has_storage(tensor):
            start = Slot(tensor.dtype, tensor.device, 0, tensor.detach())
            return Window(self._whole.setdefault(id(tensor), (tensor, start))[1], tensor.dtype)
        storage = tensor.untyped_storage()
        slot = self._slots.get(storage)
        if slot is None:
            slot = self._slots[storage] = Slot(tensor.dtype, tensor.device, 0, _flat(tensor))
        slot.size = max(slot.size, storage.nbytes() // slot.dtype.itemsize)
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Window(slot, tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

    def _new(self, tensor: Tensor) -> Window | None:
        slot = Slot(tensor.dtype, tensor.device, 0)
        if _has_storage(tensor):
            known = self._slots.setdefault(tensor.untyped_storage(), slot)
        else:
            known = self._whole.setdefault(id(tensor), (tensor, slot))[1]
        return self.window(tensor) if known is slot else None

    def _before(self, op: OpInfo, args: Any, written: list[Tensor]) -> str | None:
        for tensor in written:
            slot = self.window(tensor).slot
            if slot.start is not None and not slot.written:
                slot.start = slot.start.clone()
            slot.written, slot.blank = True, False
        gap = None
        for tensor in filter(_has_storage, _tensors([arg for at, arg in enumerate(args) if at not in op.ignored])):
            if tensor.numel() and self.window(tensor).slot.blank:
                content = Slot(tensor.dtype, tensor.device, 0, _flat(tensor).clone(), written=True)
                self._slots[tensor.untyped_storage()] = content
                gap = f"a kernel outside torch made the operand of {op.name}, and could not be run in fp32"
        return gap

    def _after(
        self, op: OpInfo, args: Any, kwargs: Any, written: list[Tensor], result: Any, spot: Spot, gap: str | None
    ) -> None:
        operands = _tensors((args, tuple(kwargs.values())))
        for tensor in operands:
            self.window(tensor)
        returned = list(leaves(result))
        results = self._results(returned)
        targets = list(map(self.window, written))
        made = {window: tensor for window, tensor in zip([*results, *targets], [*returned, *written]) if window}
        floats = [tensor for tensor in operands if is_float(tensor)]
        for window in made:
            window.slot.blank = op.uninitialised
            window.slot.workspace |= window.dtype is torch.uint8 and op.several and bool(floats)
        pins = _pins_of(op, made, bool(floats))
        chooses = bool(pins) and spot.phase != "backward" and bool(floats) and is_choice(op)
        call, args, kwargs = stand_in_for(op, args, kwargs, result)
        if len(pins) == len(made) and not chooses:
            call, args, kwargs = None, (), {}
        if any(window.dtype.is_floating_point and window.dtype.itemsize == 1 for window in made):
            gap = "values in fp8 were taken as they are"
        args, values = map_leaves((args, list(kwargs.values())), lambda x: self.window(x) if _is_tensor(x) else x)
        rounds = _rounds(op, floats, [window for window in made if window not in pins], chooses)
        where = self._site(spot), spot.phase == "backward"
        self.tape.append(
            Op(op, call, args, dict(zip(kwargs, values)), results, targets, pins, *where, rounds, chooses, gap)
        )

    def _results(self, returned: list[Any]) -> list[Window | None]:
        """Several may be parts of one new storage."""
        results: list[Window | None] = []
        for item in returned:
            window = self._new(item) if _is_tensor(item) else None
            if window is None and _is_tensor(item) and any(w and w.slot is self.window(item).slot for w in results):
                window = self.window(item)
            results.append(window)
        return results

    def _site(self, spot: Spot) -> Site:
        """The first call of a module stands for all."""
        key = spot.module, spot.call and spot.call.outsider, spot.op, spot.place and spot.place[:2]
        if key not in self._sites:
            site = spot.site()
            self._sites[key] = self._sites.setdefault((*key[:3], site.file, site.line), site)
        return self._sites[key]


def _pins_of(op: OpInfo, made: dict[Window, Tensor], reads_floats: bool) -> dict[Window, Tensor]:
    """They wait on the host, since the device may be full."""
    pins = {}
    for window, tensor in made.items():
        if _is_pinned(op, window, reads_floats):
            pins[window] = (tensor.bool() if op.base == "bernoulli" else tensor).to("cpu", copy=True)
    return pins


def _rounds(op: OpInfo, floats: list[Tensor], computed: list[Window], chooses: bool) -> bool:
    """Whether it makes half-precision values that its operands did not already hold."""
    if chooses and op.base in ops.DECIDES and len(floats) == 1 and floats[0].dtype in HALF:
        return True  # the number that it compares with is rounded
    halves = {window.dtype for window in computed if window.dtype in HALF}
    if not halves or op.base in _CONSTANTS:
        return False
    only_picks = (op.moves or op.base in _KEEPS_DIGITS) and all(tensor.dtype in HALF for tensor in floats)
    return not (only_picks and floats and halves == {floats[0].dtype})


def _is_pinned(op: OpInfo, window: Window, reads_floats: bool) -> bool:
    """Random draws and discrete values are played as they were recorded, so that only rounding differs."""
    if op.attention or op.base in ops.RECURRENT or op.uninitialised or window.slot.workspace:
        return False
    if (op.random and op.base != "native_dropout") or op.base in ops.STAIRS | ops.UNIQUES:
        return True
    discrete = not (window.dtype.is_floating_point or window.dtype.is_complex) or window.dtype.itemsize == 1
    return discrete and reads_floats


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _tensors(value: Any) -> list[Tensor]:
    return list(filter(_is_tensor, leaves(value)))


def _has_storage(tensor: Tensor) -> bool:
    return local(tensor) is tensor


def _flat(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())
