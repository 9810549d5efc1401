"""Defines one run of one op, with its operands and outputs, kept until it has been examined."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._data import ops
from ..._measure import Reading
from ..._torch.axes import Axes, axes_of
from ..._torch.opinfo import OpInfo
from ..._torch.tensors import is_float, local, span_of
from ..state import Location
from .values import Value


class Operand:
    """A view of a Value. `span` is None if it is the whole storage; `reading` covers exactly this view."""

    __slots__ = ("view", "value", "reading", "span", "floating", "dtype", "key", "replaces", "fixed", "is_sibling")

    def __init__(self, view: Tensor, value: Value, key: int | str | None = None) -> None:
        self.view, self.value, self.key = view, value, key
        self.dtype, self.floating, self.span = view.dtype, is_float(view), span_of(view)
        self.reading: Reading | None = None
        self.replaces: Operand | None = None  # for a write, the same view before it
        self.is_sibling = False  # an earlier output of the same op lies in the same storage
        self.fixed: bool | None = None  # for a slice or a copy, whether `view` has the values

    def get(self) -> Tensor | None:
        """Returns the tensor with the values that the op saw, or None if they are gone."""
        return self.value.recover(self.view) if self.fixed is None else self.view if self.fixed else None

    def known(self) -> Reading | None:
        whole = self.value.reading
        return self.reading or (whole if self.span is None and whole and whole.dtype is self.dtype else None)


class Invocation:
    """One run of one op. `args` and `kwargs` are the op's own, with an Operand in place of each tensor."""

    def __init__(
        self, op: OpInfo, args: Any, kwargs: dict[str, Any], find: Callable[[Tensor], Value], location: Location
    ) -> None:
        self.op, self.location, self.phase = op, location, location.phase
        self.operands: list[Operand] = []
        self.inputs: list[Operand] = []
        self.targets: list[tuple[Operand, Tensor]] = []
        self.outputs: list[Operand] = []
        self.numbers: list[float] = []
        self.handovers: list[tuple[Value, list[Value]]] = []  # what a collective wrote, and what went into it
        self.is_rerunnable = True  # no sparse, nested or unreadable operand, so the op can be run again
        self.backward: int | None = None  # the number of its pass
        self.flow: int | None = None
        self.bad_setting: str | None = None  # of the optimizer that ran it
        self.began_with: str | None = None  # the op that computed something earlier in the same call from Python
        self.incoming = 0  # the operands' flags, once their ranges are known
        self.args = [self._wrap(position, arg, find) for position, arg in enumerate(args)]
        self.kwargs = {name: self._wrap(name, arg, find) for name, arg in kwargs.items()}
        self.side_state = self._running_stats(args) if op.batch_norm else ()

    def _wrap(self, key: int | str, arg: Any, find: Callable[[Tensor], Value], listed: bool = False) -> Any:
        op = self.op
        if isinstance(arg, Tensor):
            tensor = local(arg)
            self.is_rerunnable = self.is_rerunnable and tensor is arg
            if tensor is None:
                return None
            operand = Operand(tensor, find(tensor), key)
            self.operands.append(operand)
            # What a custom op's destination held before is garbage, which its schema cannot tell.
            is_destination = not op.aten and key in op.writes and operand.value.is_blank
            if key not in op.ignored and not is_destination:
                self.inputs.append(operand)
            if key in op.writes and (listed or not op.per_tensor):
                self.targets.append((operand, arg))
            return operand
        if isinstance(arg, (list, tuple)):
            return [self._wrap(key, item, find, True) for item in arg]
        if type(arg) in (float, int) and key in op.numbers:
            self.numbers.append(arg)
        return arg

    def _running_stats(self, args: Any) -> tuple[Operand, ...]:
        """Returns the running statistics that batch norm writes in training, without declaring it or using them."""
        op, named = self.op, self.named
        if not named.get("training", named.get("train", op.base not in ops.READS_STATISTICS)):
            return ()
        stats = [(named[name], args[op.argument_names.index(name)]) for name in ops.STATISTICS if named.get(name)]
        self.targets += [pair for pair in stats if pair[0].key in op.undeclared_writes]
        return tuple(operand for operand, _ in stats)

    def argument_of(self, output: Operand) -> int | None:
        """Returns the output's position in the arguments of a kernel that bypasses the dispatcher."""
        positions = self.kwargs.get("positions") if self.op.opaque and self.is_rerunnable else None
        return positions[self.operands.index(output.replaces)] if positions and output.replaces else None

    def feeding(self, output: Operand) -> list[Operand]:
        return [o for o in self.inputs if o.floating and (o not in self.side_state or o is output.replaces)]

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.op.argument_names, self.args), **self.kwargs)

    def raw(self) -> tuple[list[Any], dict[str, Any]]:
        """Returns the arguments with the original tensors, whose values may have changed since."""
        view = operator.attrgetter("view")
        return _map(self.args, view), {name: _map(arg, view) for name, arg in self.kwargs.items()}

    def axes(self, output: Operand) -> Axes:
        shapes = {name: _map(arg, lambda operand: operand.view.shape) for name, arg in self.named.items()}
        return axes_of(self.op, shapes, output.view.shape)

    def changed(self, change: Callable[[Operand, Tensor], Tensor]) -> tuple["Invocation", dict[Operand, Operand]]:
        """Returns the same op on other tensors, such as slices, and the counterpart of each operand and output."""
        twins, other = dict[Operand, Operand](), copy.copy(self)
        for operand in (*self.operands, *self.outputs):
            twin, tensor = twins.setdefault(operand, copy.copy(operand)), operand.get()
            twin.view, twin.fixed = change(operand, operand.view if tensor is None else tensor), tensor is not None
            twin.replaces = operand.replaces and twins[operand.replaces]
        for name in ("args", "operands", "inputs", "outputs", "side_state"):
            setattr(other, name, _map(list(getattr(self, name)), twins.__getitem__))
        other.kwargs = {name: _map(arg, twins.__getitem__) for name, arg in self.kwargs.items()}
        return other, twins


def _map(arg: Any, change: Callable[[Operand], Any]) -> Any:
    return change(arg) if isinstance(arg, Operand) else [_map(a, change) for a in arg] if isinstance(arg, list) else arg


class Deferred(NamedTuple):
    """A simple op on a device, which becomes an Invocation only if its reading turns out to be notable."""

    op: OpInfo
    args: Any
    kwargs: dict[str, Any]
    values: list[Value]
    result: Tensor
    value: Value
    backward: int

    def unpack(self) -> Invocation:
        values, location = iter(self.values), self.value.writer
        assert location is not None
        invocation = Invocation(self.op, self.args, self.kwargs, lambda tensor: next(values), location)
        invocation.backward = self.backward if location.phase == "backward" else None
        invocation.outputs.append(Operand(self.result, self.value, 0))
        invocation.outputs[0].reading = self.value.reading
        return invocation


def split(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Splits a foreach or fused op into one independent op for each tensor in its lists."""
    if not op.per_tensor:
        return [(args, kwargs)]

    def part(arg: Any, index: int) -> Any:
        return [arg[index]] if isinstance(arg, (list, tuple)) and len(arg) == len(args[0]) else arg

    return [
        ([part(arg, index) for arg in args], {name: part(arg, index) for name, arg in kwargs.items()})
        for index in range(len(args[0]))
    ]


def returned(op: OpInfo, result: Any, index: int = 0) -> list[Tensor]:
    """Returns the tensors in an op's result. For a foreach op, it returns only those of part `index`."""
    if not isinstance(result, (list, tuple)):
        return [result] if isinstance(result, Tensor) else []
    if op.per_tensor and result and isinstance(result[0], Tensor):
        return [result[index]]
    return [tensor for item in result for tensor in returned(op, item, index)]
