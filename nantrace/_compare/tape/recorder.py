"""Writes each op of a running step onto a tape. It keeps no intermediate value, only what must be pinned."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._capture import Location
from ..._data import ops
from ..._data.failures import Guard
from ..._data.record import Site
from ..._torch import private
from ..._torch.opinfo import OpInfo, written_by
from ..._torch.tensors import is_float, local
from .choices import is_choice
from .ops import HALF, Memory, Op, Tape, View, leaves, map_leaves
from .stand_ins import is_fused_dropout, stand_in_for, without_dropout

_CONSTANTS = ops.UNINITIALISED | {"zeros", "ones", "zeros_like", "ones_like", "new_zeros", "new_ones", "zero"}
_KEEPS_DIGITS = frozenset({"neg", "abs", "relu", "threshold_backward", "amax", "amin", "max", "min", "topk", "sort"})


class TapeRecorder:
    def __init__(self) -> None:
        self.tape: Tape = []
        self.guard, self.dropped_dropout = Guard(), False
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()
        self._whole: dict[int, tuple[Tensor, Memory]] = {}
        self._sites: dict[Any, Site] = {}

    def observe(
        self,
        op: OpInfo,
        args: Any,
        kwargs: dict[str, Any],
        run: Callable[..., Any],
        location: Callable[[OpInfo], Location],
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
            self._after(op, args, kwargs, written, result, location(op), gap)
        return result

    def view(self, tensor: Tensor) -> View:
        """Returns the tensor's View. A storage that is seen here for the first time is older than the step."""
        if not _has_storage(tensor):
            start = Memory(tensor.dtype, tensor.device, 0, tensor.detach())
            return View(self._whole.setdefault(id(tensor), (tensor, start))[1], tensor.dtype)
        storage = tensor.untyped_storage()
        memory = self._memories.get(storage)
        if memory is None:
            memory = self._memories[storage] = Memory(tensor.dtype, tensor.device, 0, _flat(tensor))
        memory.size = max(memory.size, storage.nbytes() // memory.dtype.itemsize)
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return View(memory, tensor.dtype, *place, tensor.is_conj(), tensor.is_neg())

    def _new(self, tensor: Tensor) -> View | None:
        memory = Memory(tensor.dtype, tensor.device, 0)
        if _has_storage(tensor):
            known = self._memories.setdefault(tensor.untyped_storage(), memory)
        else:
            known = self._whole.setdefault(id(tensor), (tensor, memory))[1]
        return self.view(tensor) if known is memory else None

    def _before(self, op: OpInfo, args: Any, written: list[Tensor]) -> str | None:
        for tensor in written:
            memory = self.view(tensor).memory
            if memory.start is not None and not memory.written:
                memory.start = memory.start.clone()
            memory.written, memory.blank = True, False
        gap = None
        for tensor in filter(_has_storage, _tensors([arg for at, arg in enumerate(args) if at not in op.ignored])):
            if tensor.numel() and self.view(tensor).memory.blank:
                content = Memory(tensor.dtype, tensor.device, 0, _flat(tensor).clone(), written=True)
                self._memories[tensor.untyped_storage()] = content
                gap = f"a kernel outside torch made the operand of {op.name}, and could not be run in fp32"
        return gap

    def _after(
        self,
        op: OpInfo,
        args: Any,
        kwargs: Any,
        written: list[Tensor],
        result: Any,
        location: Location,
        gap: str | None,
    ) -> None:
        operands = _tensors((args, tuple(kwargs.values())))
        for tensor in operands:
            self.view(tensor)
        returned = list(leaves(result))
        results = self._results(returned)
        targets = list(map(self.view, written))
        made = {view: tensor for view, tensor in zip([*results, *targets], [*returned, *written]) if view}
        floats = [tensor for tensor in operands if is_float(tensor)]
        for view in made:
            view.memory.blank = op.uninitialised
            view.memory.workspace |= view.dtype is torch.uint8 and op.several and bool(floats)
        pins = _pins_of(op, made, bool(floats))
        chooses = bool(pins) and location.phase != "backward" and bool(floats) and is_choice(op)
        call, args, kwargs = stand_in_for(op, args, kwargs, result)
        if len(pins) == len(made) and not chooses:
            call, args, kwargs = None, (), {}
        if any(view.dtype.is_floating_point and view.dtype.itemsize == 1 for view in made):
            gap = "values in fp8 were used unchanged"
        args, values = map_leaves((args, list(kwargs.values())), lambda x: self.view(x) if _is_tensor(x) else x)
        rounds = _rounds(op, floats, [view for view in made if view not in pins], chooses)
        where = self._site(location), location.phase == "backward"
        self.tape.append(
            Op(op, call, args, dict(zip(kwargs, values)), results, targets, pins, *where, rounds, chooses, gap)
        )

    def _results(self, returned: list[Any]) -> list[View | None]:
        """Returns the Views of an op's new results. Several may be parts of one new storage."""
        results: list[View | None] = []
        for item in returned:
            view = self._new(item) if _is_tensor(item) else None
            if view is None and _is_tensor(item) and any(w and w.memory is self.view(item).memory for w in results):
                view = self.view(item)
            results.append(view)
        return results

    def _site(self, location: Location) -> Site:
        """Returns the location's Site. The first call of a module stands for all."""
        key = (
            location.module,
            location.call and location.call.outsider,
            location.op,
            location.call_stack and location.call_stack[:2],
        )
        if key not in self._sites:
            site = location.site()
            self._sites[key] = self._sites.setdefault((*key[:3], site.file, site.line), site)
        return self._sites[key]


def _pins_of(op: OpInfo, made: dict[View, Tensor], reads_floats: bool) -> dict[View, Tensor]:
    """Returns copies of the outputs that must be pinned. They are kept on the host, because the device may be full."""
    pins = {}
    for view, tensor in made.items():
        if _is_pinned(op, view, reads_floats):
            pins[view] = (tensor.bool() if op.base == "bernoulli" else tensor).to("cpu", copy=True)
    return pins


def _rounds(op: OpInfo, floats: list[Tensor], computed: list[View], chooses: bool) -> bool:
    """Returns whether the op makes half-precision values that its operands did not already hold."""
    if chooses and op.base in ops.DECIDES and len(floats) == 1 and floats[0].dtype in HALF:
        return True  # the number that it compares with is rounded
    halves = {view.dtype for view in computed if view.dtype in HALF}
    if not halves or op.base in _CONSTANTS:
        return False
    only_picks = (op.moves or op.base in _KEEPS_DIGITS) and all(tensor.dtype in HALF for tensor in floats)
    return not (only_picks and floats and halves == {floats[0].dtype})


def _is_pinned(op: OpInfo, view: View, reads_floats: bool) -> bool:
    """Returns whether the output is random or discrete.

    It is then played as recorded, so that only rounding differs.
    """
    if op.attention or op.base in ops.RECURRENT or op.uninitialised or view.memory.workspace:
        return False
    if (op.random and op.base != "native_dropout") or op.base in ops.STAIRS | ops.UNIQUES:
        return True
    discrete = not (view.dtype.is_floating_point or view.dtype.is_complex) or view.dtype.itemsize == 1
    return discrete and reads_floats


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _tensors(value: Any) -> list[Tensor]:
    return list(filter(_is_tensor, leaves(value)))


def _has_storage(tensor: Tensor) -> bool:
    return local(tensor) is tensor


def _flat(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())
