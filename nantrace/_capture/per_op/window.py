"""The ops whose readings have not reached the host yet. On a CPU there are none."""

from torch import Tensor

from ..._measure import Reading
from ..state import Context
from .checks import Lineage, examine, take_in
from .invocation import Invocation, Operand
from .values import Value

MAX_OPS = 256
MAX_BYTES = 256 << 20


class Window:
    """Holds operands until one host sync has shown which ops need a closer look."""

    def __init__(self, context: Context) -> None:
        self.context, self.lineage = context, Lineage(context)
        self.active = context.meter.defer_all
        self._first_readings: list[tuple[Value, Reading]] = []
        self._invocations: list[Invocation] = []
        self._held: list[Value] = []
        self._bytes = 0

    def notice(self, tensor: Tensor) -> None:
        self.active = self.active or not (tensor.is_cpu or tensor.is_meta)

    def hold(self, operand: Operand) -> None:
        value = operand.value
        if not value.held:
            value.held = True
            self._held.append(value)
            self._bytes += 0 if value.labels else operand.view.nbytes  # the model keeps its own alive anyway

    def save(self, target: Operand) -> None:
        """Its bytes are about to be overwritten."""
        if self._bytes + target.view.nbytes <= 2 * MAX_BYTES:
            self.hold(target)
            small = self.active and target.view.untyped_storage().nbytes() <= MAX_BYTES >> 8
            self._bytes += target.value.save(target.view, None if small else target.span)

    def add_first_reading(self, value: Value, reading: Reading) -> None:
        if self.active:
            self._first_readings.append((value, reading))
        else:
            take_in(value, reading, self.context.floor)

    def add(self, invocations: list[Invocation]) -> None:
        self._invocations += invocations
        if not self.active or len(self._invocations) >= MAX_OPS or self._bytes >= MAX_BYTES:
            self.flush(self.active)

    def flush(self, fetch: bool = True) -> None:
        try:
            if fetch:
                self.context.meter.fetch()
            for value, reading in self._first_readings:
                take_in(value, reading, self.context.floor)
            examine(self.lineage, self._invocations)
        finally:
            for value in self._held:
                value.held, value.saved, value.overwritten, value.examination = False, None, None, None
            self._first_readings, self._invocations, self._held, self._bytes = [], [], [], 0
