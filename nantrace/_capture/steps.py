"""One op's operands and outputs, kept until they have been examined."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._record import Site
from .meter import Held, Reading
from .opinfo import OpInfo
from .tensors import Span, covers_storage, is_float, local, span_of
from .values import Table, Value

_RUNNING_STATS = ("running_mean", "running_var")


class Operand(Held):
    """A view of a Value. `span` is None if it is the whole storage; `reading` covers exactly this view."""

    __slots__ = ("value", "reading", "span", "floating", "dtype", "key", "replaces")

    def __init__(self, tensor: Tensor, value: Value, key: int | str | None = None) -> None:
        self.tensor, self.value, self.key = tensor, value, key
        self.dtype = tensor.dtype
        self.floating = is_float(tensor)
        self.span: Span | None = None if covers_storage(tensor) else span_of(tensor)
        self.reading: Reading | None = None
        self.replaces: Operand | None = None  # for a write, the same view before it

    def known(self) -> Reading | None:
        whole = self.value.reading
        return self.reading or (whole if self.span is None and whole and whole.dtype is self.dtype else None)


class Step:
    """`args` and `kwargs` are the op's own, with an Operand in place of each tensor."""

    __slots__ = (
        *("op", "args", "kwargs", "inputs", "targets", "outputs", "side_state", "numbers", "ordinary"),
        *("phase", "order", "site", "inner", "backward", "flow"),
    )
    phase: str
    order: int
    site: Callable[[], Site]
    inner: Callable[[], Site] | None
    backward: int | None
    flow: int | None

    def __init__(self, op: OpInfo, args: Any, kwargs: dict[str, Any], table: Table) -> None:
        self.op = op
        self.inputs: list[Operand] = []
        self.targets: list[tuple[Operand, Tensor]] = []
        self.outputs: list[Operand] = []
        self.numbers: list[float] = []
        self.ordinary = True  # no sparse, nested or unreadable operand, so the op can be run again
        self.args = [self._wrap(position, arg, table) for position, arg in enumerate(args)]
        self.kwargs = {name: self._wrap(name, arg, table) for name, arg in kwargs.items()}
        self.side_state = self._running_stats(args) if op.batch_norm else ()

    def _wrap(self, key: int | str, arg: Any, table: Table, listed: bool = False) -> Any:
        op = self.op
        if isinstance(arg, Tensor):
            tensor = local(arg)
            self.ordinary = self.ordinary and tensor is arg
            if tensor is None:
                return None
            operand = Operand(tensor, table.find(tensor), key)
            if key not in op.ignored:
                self.inputs.append(operand)
            if key in op.writes and (listed or not op.per_tensor):
                self.targets.append((operand, arg))
            return operand
        if isinstance(arg, (list, tuple)):
            return [self._wrap(key, item, table, True) for item in arg]
        if type(arg) in (float, int) and key in op.numbers:
            self.numbers.append(arg)
        return arg

    def _running_stats(self, args: Any) -> tuple[Operand, ...]:
        """In training, batch norm writes its running statistics without declaring it, and does not use them."""
        names = self.op.argument_names
        given = dict(zip(names, zip(self.args, args)))
        flag = given.get("training") or given.get("train")
        training = flag[0] if flag else "with_update" in self.op.name or "backward" in self.op.name
        stats = [given[name] for name in _RUNNING_STATS if training and given.get(name, (None,))[0] is not None]
        if not self.op.writes and "backward" not in self.op.name:
            self.targets.extend(stats)
        return tuple(operand for operand, _ in stats)

    def feeding(self, output: Operand) -> list[Operand]:
        return [o for o in self.inputs if o.floating and (o not in self.side_state or o is output.replaces)]


def split(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """A foreach or fused op is one independent op for each tensor in its lists."""
    if not op.per_tensor:
        return [(args, kwargs)]
    count = len(args[0])

    def part(arg: Any, index: int) -> Any:
        return [arg[index]] if isinstance(arg, (list, tuple)) and len(arg) == count else arg

    return [
        ([part(arg, index) for arg in args], {name: part(arg, index) for name, arg in kwargs.items()})
        for index in range(count)
    ]


def returned(op: OpInfo, result: Any, index: int = 0) -> list[Tensor]:
    """The tensors in an op's result; of a foreach op, only those of part `index`."""
    if isinstance(result, Tensor):
        return [result]
    if not isinstance(result, (list, tuple)):
        return []
    if op.per_tensor and result and isinstance(result[0], torch.Tensor):
        return [result[index]]
    return [tensor for item in result for tensor in returned(op, item, index)]
