"""Detects values that leave torch, and whether one of them caused the exception that ended the block."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._data.failures import Attempt
from ..._data.record import Label
from ..._torch import private
from ..._torch.containers import map_tensors, tensors_in
from ..._torch.devices import is_device_failure
from ..._torch.frames import Frames, frames_of
from ..._torch.opinfo import OpInfo
from ..._torch.randomness import undrawn
from ..._torch.tensors import local
from ..state import Context, Exit, ValueTracker
from .raising import Read, was_raised_on

_RECENT = 12  # reads. Those that come after a failed check only serve its message.
_CHAINED = 4  # exceptions, each raised while handling the next
_CHECKED, _SKIPPED = Label("checked"), Label("skipped")


class ExitInterceptor:
    def __init__(self, context: Context, tracker: ValueTracker) -> None:
        self.context, self.tracker, self.log = context, tracker, context.log
        self._recent: deque[tuple[Read, Callable[[], list[Any]]] | None] = deque(maxlen=_RECENT)
        self._refused: tuple[type, str, list[Any]] | None = None  # an op's error, and the operands that caused it
        self._asserted: list[Any] = []
        self._tests: list[tuple[int, Callable[[], list[Any]]]] = []  # flags read about the model's outputs
        self.frames: Frames | None = None  # in a replay, those from which the script made this read

    def convert(self, original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Handles `numpy` and `tolist`, which no dispatch mode sees."""
        result = original(tensor, *args, **kwargs)
        if self.context.position.on_our_thread() and not private.is_quiet():
            self.read(tensor, result, tensor.dim() == 0 or (isinstance(result, list) and tensor.numel() == 1))
        return result

    def read(self, tensor: Tensor, result: Any, single: bool) -> None:
        if self.log.stopped or (type(result) is float and result - result == 0):
            return
        position = self.context.position
        with self.context.guard("track a value that left torch"), private.Quiet():
            left = self.tracker.leave_torch(tensor, shared=hasattr(result, "__array_interface__"))
            is_a_result = left.from_outputs or not self.context.index.modules  # a script may have no module
            if left.seen is not None:
                self.log.exits.append(Exit(position.order, left.seen, single, position.here()))
                if single and is_a_result:
                    self.log.watched.append((Label("metric"), left.seen, False))
            if left.doubtful and left.seen is None and is_a_result and type(result) is bool:
                self._tests.append((position.order if torch.is_grad_enabled() else -1, left.evidence))
            if left.doubtful:
                read = Read(self.frames or frames_of(sys._getframe()), position.order, not single)
                self._recent.append((read, left.evidence))
            else:
                self._recent.append(None)

    def before_assert(self, args: Any) -> bool:
        """Returns whether this op, which checks its operands on the device, is given a NaN."""
        with self.context.guard("read what an op asserts on"), private.Quiet():
            found = self._behind(args)
            self._asserted += found
            return any(seen.reading.counts[0] for seen in found)
        return False

    def _behind(self, args: Any) -> list[Any]:
        left = [self.tracker.leave_torch(tensor, shared=False) for tensor in tensors_in(args)]
        self.tracker.catch_up()
        return [seen for each in left for seen in each.evidence()]

    def op_failed(self, op: OpInfo, args: Any, kwargs: dict[str, Any], error: Exception) -> None:
        if self.log.stopped or isinstance(error, torch.OutOfMemoryError) or is_device_failure(error):
            return
        with self.context.guard(f"read the operands of {op.name}"), private.Quiet():
            found = self._behind((args, kwargs))
            if found and (op.asserts or _fails_only_with(op, args, kwargs, self.tracker.is_doubtful)):
                self._refused = (type(error), str(error), found)

    def close(self, error: BaseException | None) -> None:
        """Marks the values that the failing check read as harmful. Call it after the last fetch."""
        found: list[Any] = []
        for each in _chain(error):
            if self._refused and isinstance(each, self._refused[0]) and self._refused[1] in str(each):
                found += self._refused[2]
            elif is_device_failure(each):
                found += self._asserted
            for read, evidence in filter(None, reversed(self._recent)):
                if not found and was_raised_on(each, read, self.context.position.order):
                    found += evidence()
        if self.log.device_failed and not found:
            found = self._asserted
        self.log.watched += [(_CHECKED, seen, False) for seen in found]
        self._recent.clear()

    def record_skipped_losses(self) -> None:
        """Marks a loss that failed the loop's own test as harmful, and a larger tensor if the step was then skipped."""
        last_pass = self.log.passes[-1].order if self.log.passes else -1
        skipped = self.tracker.unused_losses()
        for order, evidence in self._tests:
            skipped += [seen for seen in evidence() if seen.reading.size == 1 or order > last_pass]
        read_out = {
            id(seen.reading) for label, seen, _ in self.log.watched if label.role in ("metric", "output", "loss")
        }
        self.log.watched += [(_SKIPPED, seen, False) for seen in skipped if id(seen.reading) not in read_out]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_CHAINED):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _fails_only_with(op: OpInfo, args: Any, kwargs: dict[str, Any], is_doubtful: Callable[[Tensor], bool]) -> bool:
    """Returns whether the op's error changes when its suspect operands get ordinary values. A shape error does not."""
    if op.collective or op.higher_order or any(local(t) is not t for t in tensors_in((args, kwargs))):
        return False

    def reason(tame: bool) -> str:
        def copied(tensor: Tensor) -> Tensor:
            copy = tensor.to("cpu", copy=True)
            if not (tame and is_doubtful(tensor)):
                return copy
            return copy.nan_to_num(0.5, 0.5, 0.5) if copy.is_floating_point() else torch.zeros_like(copy)

        with Attempt() as attempt, undrawn([]):
            op.func(
                *map_tensors(args, copied),
                **map_tensors(kwargs | ({"generator": None} if "generator" in kwargs else {}), copied),
            )
        return attempt.reason

    return reason(False) != reason(True)
