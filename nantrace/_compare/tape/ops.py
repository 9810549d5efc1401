"""Defines what a tape holds. A tensor is a view on a storage, so views and in-place ops need no special care."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._data.record import Site
from ..._torch.opinfo import OpInfo

HALF = (torch.float16, torch.bfloat16)


@dataclass(slots=True, eq=False)
class Memory:
    """One storage, of `size` elements. `start` is its content, if no op on the tape made it."""

    dtype: torch.dtype
    device: torch.device
    size: int
    start: Tensor | None = None
    written: bool = False
    blank: bool = False  # allocated, and not yet written by any op
    workspace: bool = False  # bytes that a kernel leaves for its own backward pass, of another size in fp32


@dataclass(slots=True, eq=False)
class View:
    """A view of a Memory. With no `strides` it is a whole tensor that has no storage, such as a sparse one."""

    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    offset: int = 0
    conjugate: bool = False
    negative: bool = False


@dataclass(slots=True, eq=False)
class Op:
    """One op on a tape.

    `results` has None for what is not a new tensor. `pins` are the recorded values of its discrete outputs.
    """

    info: OpInfo
    call: Callable[..., Any] | None  # None if all that it makes is pinned
    args: Any
    kwargs: dict[str, Any]
    results: list[View | None]
    written: list[View]
    pins: dict[View, Tensor]
    site: Site
    backward: bool
    rounds: bool  # it made half-precision values that its operands did not already hold
    chooses: bool  # its pins are choices that rounding may have flipped
    gap: str | None = None  # why it cannot be played truly

    @property
    def outputs(self) -> list[View]:
        return [view for view in (*self.results, *self.written) if view]

    @property
    def operands(self) -> list[View]:
        return [item for item in leaves((self.args, tuple(self.kwargs.values()))) if isinstance(item, View)]


Tape = list[Op]


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_leaves(item, change) for item in value)
    return change(value)


@dataclass
class PlannedOp:
    op: Op
    chooses: bool  # and something wanted depends on the choice
    finishes: list[tuple[Hashable, View]] = field(default_factory=list)
    frees: list[Memory] = field(default_factory=list)


class Plan:
    """The ops that lead to the wanted tensors, and the moment at which each storage can be freed."""

    def __init__(self, tape: Tape, wanted: Mapping[Any, View]) -> None:
        waiting: dict[Memory, list[tuple[Hashable, View]]] = {}
        for key, view in wanted.items():
            waiting.setdefault(view.memory, []).append((key, view))
        needed, freed = set(waiting), set[Memory]()
        self.steps: list[PlannedOp] = []
        for op in reversed(tape):
            made = {view.memory for view in op.outputs}
            if needed.isdisjoint(made):
                continue
            step = PlannedOp(op, op.chooses and any(view.memory in needed for view in op.pins))
            step.finishes = [entry for memory in made for entry in waiting.pop(memory, ())]
            read = {view.memory for view in op.operands}
            step.frees = list((made | read) - freed)
            needed |= read
            freed.update(step.frees)
            self.steps.append(step)
        self.steps.reverse()
        self.untouched = [entry for entries in waiting.values() for entry in entries]

    @property
    def ops(self) -> list[Op]:
        return [step.op for step in self.steps]
