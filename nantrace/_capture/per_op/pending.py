"""Holds the ops whose readings have not reached the host yet, with their operands. On a CPU there are none."""

from torch import Tensor

from ..._measure import Reading
from ..._torch.devices import wait_for
from ..state import Context
from .checks import Lineage, examine, take_in
from .invocation import Deferred, Invocation, Operand
from .values import Value, ValueTable

MAX_OPS = 1 << 14
_SAVED_WHOLE = 1 << 20  # bytes of a storage that is copied whole when a part of it is overwritten


class PendingOps:
    """The ops that wait to be examined.

    They are examined once they fill the meter's budget, which bounds the memory.
    """

    def __init__(self, context: Context, table: ValueTable) -> None:
        self.context, self.meter, self.lineage = context, context.meter, Lineage(context, table)
        self.active = context.meter.defer_all
        self.start = 0  # the order of its first op
        self.ops: list[Invocation | Deferred] = []
        self.bytes = 0
        self._first_readings: list[tuple[Value, Reading]] = []
        self._overwritten: list[Value] = []
        self._arriving: list[Value] = []

    def notice(self, tensor: Tensor) -> None:
        if not (tensor.is_cpu or tensor.is_meta):
            self.active = True
            self.meter.notice(tensor.device)

    def before_overwriting(self, targets: list[tuple[Operand, bool]]) -> None:
        """Copies the targets that are worth it and fit in the budget, and measures the others while it can."""
        hurried: list[Reading] = []
        for target, worth_saving in targets:
            value, view = target.value, target.view
            span = None if self.active and view.untyped_storage().nbytes() <= _SAVED_WHOLE else target.span
            if worth_saving and self.bytes + 2 * view.nbytes <= self.meter.spare_bytes:
                self.bytes += value.save(view, span)
            self._overwritten.append(value)
            if value.saved is None or span is not None:
                hurried += value.readings()
        self.meter.launch(hurried)

    def overwrite(self, before: Operand, after: Value) -> None:
        before.value.overwritten = (before.span, after)
        self._overwritten.append(before.value)
        for reading in before.value.readings():
            if reading.tensor is not None:
                reading.tensor = before.value.recover(reading.tensor)

    def record_arriving(self, value: Value) -> None:
        """Records a non-blocking copy to the host, which is complete only after the next sync."""
        value.is_arriving = True
        self._arriving.append(value)

    def add_first_reading(self, value: Value, reading: Reading) -> None:
        if self.active:
            self._first_readings.append((value, reading))
        else:
            take_in(value, reading, self.context.floor)

    def close_if_full(self) -> None:
        if not self.active or len(self.ops) >= MAX_OPS or self.bytes >= self.meter.spare_bytes:
            self.close()

    def close(self) -> None:
        """Fetches the readings, examines the ops, and releases their tensors."""
        ops, first_readings, self.ops, self._first_readings = self.ops, self._first_readings, [], []
        try:
            if self.active:
                self.meter.survey()
                self.context.fetch()
            if self._arriving:
                wait_for(self.meter.devices)
            while self._arriving:
                self._arriving.pop().is_arriving = False
            for value, reading in first_readings:
                take_in(value, reading, self.context.floor)
            examine(self.lineage, ops)
        finally:
            for value in self._overwritten:
                value.saved = value.overwritten = None
            self._overwritten, self.bytes, self.start = [], 0, self.context.position.order
            ops.clear()
            if self.active:
                self.meter.abandon()
        if self.active:
            self.meter.survey()
