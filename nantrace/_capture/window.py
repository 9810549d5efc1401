"""The ops whose statistics have not reached the host yet. On a CPU there are none."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .derive import rounding_of
from .examine import Examiner
from .meter import Held, Reading
from .state import State
from .steps import Step
from .values import FLUSHED, Value

MAX_STEPS = 256
MAX_BYTES = 256 << 20


class Window:
    """Holds operands until one host sync has shown which ops need a closer look."""

    def __init__(self, state: State, examiner: Examiner) -> None:
        self.state, self.examiner = state, examiner
        self.active = state.meter.defer_all
        self._work: list[Callable[[], None]] = []
        self._holding: list[Value] = []
        self._steps = self._bytes = 0

    def notice(self, tensor: Tensor) -> None:
        self.active = self.active or not (tensor.is_cpu or tensor.is_meta)

    def hold(self, held: Held, value: Value) -> None:
        if self.active and held.tensor is not None:
            if value.held is None:
                value.held = []
                self._holding.append(value)
                self._bytes += 0 if value.labels else held.tensor.nbytes  # the model keeps its own alive anyway
            value.held.append(held)

    def release(self, value: Value, keep: bool) -> None:
        """The storage is about to be overwritten: copy what is held of it, or let it go."""
        copies: dict[Any, Tensor] = {}
        for held in value.held or ():
            tensor = held.get()
            held.tensor = None
            if keep and tensor is not None and self._bytes + tensor.nbytes <= 2 * MAX_BYTES:
                view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
                if view not in copies:
                    copies[view] = tensor.clone()
                    self._bytes += tensor.nbytes
                held.tensor = copies[view]

    def later(self, work: Callable[[], None]) -> None:
        """Do it once everything before it is known."""
        if self.active:
            self._work.append(work)
        else:
            work()

    def adopt(self, value: Value, reading: Reading) -> None:
        self.later(partial(self.examiner.adopt, value, reading))

    def add(self, step: Step) -> None:
        step.targets = []
        if not self.active:
            self.examiner.examine(step)
            return
        self._work.append(partial(self._catch_up, step))
        self._steps += 1
        if self._steps >= MAX_STEPS or self._bytes >= MAX_BYTES:
            self.flush()

    def _catch_up(self, step: Step) -> None:
        """Pass on what was learnt about the operands only after the op had run."""
        flushed = step.phase == "backward" and any(operand.value.flags & FLUSHED for operand in step.inputs)
        for output in step.outputs:
            output.value.flags |= FLUSHED * flushed
            if step.phase != "backward" and output.floating:
                output.value.rounding = rounding_of(step, output)
        self.examiner.examine(step)

    def flush(self) -> None:
        work, holding = self._work, self._holding
        self._work, self._holding, self._steps, self._bytes = [], [], 0, 0
        try:
            self.state.meter.fetch()
            for task in work:
                try:
                    task()
                except Exception as error:
                    self.state.could_not("examine an op", error)
        finally:
            for value in holding:
                value.held = None
