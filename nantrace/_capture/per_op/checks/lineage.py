"""What the checks remember about earlier events, and how they read an operand that nobody has measured."""

from collections.abc import Iterable

from torch import Tensor

from ...._data import ops
from ...._data.record import Event, Stats
from ...._measure import Asking, Reading
from ...._torch.tensors import Span
from ...state import Context, Spot
from ..invocation import Operand
from ..values import LITERAL, OUTSIDE, UNSEEN, Value

_MOST_ROOTS = 16


class Lineage:
    def __init__(self, context: Context) -> None:
        self.context, self.events = context, context.log.events
        self.by_stats: dict[Stats, int] = {}
        self.roots: dict[int, frozenset[int]] = {}  # for each event, the births and sources behind it
        # Events that descend from a forward overflow: its magnitude, and whether it was an exponential's.
        self.overflows: dict[int, tuple[float, bool]] = {}
        self.masks: dict[int, Tensor] = {}  # over the storage, for an event that shares its tensor with others
        self.masked_elements = 0

    def add(self, event: Event, is_mask: bool = False) -> int:
        index = self.context.log.add_event(event)
        roots = frozenset[int]().union(*(self.roots[link.event] for link in event.links))
        if event.made or (event.source and event.source.role != "literal") or (event.stats.nans and not roots):
            roots |= {index}
        self.roots[index] = roots if len(roots) <= _MOST_ROOTS else frozenset(sorted(roots)[:_MOST_ROOTS])
        overflows = [self.overflows[link.event] for link in event.links if link.event in self.overflows]
        if event.inf_evidence and event.inf_evidence.magnitude:
            overflows.append((event.inf_evidence.magnitude, event.base in ops.EXPONENTIALS))
        if overflows and event.phase == "forward" and not is_mask:
            self.overflows[index] = max(overflows)
        return index

    def events_behind(self, value: Value, reading: Reading, span: Span | None) -> tuple[int, ...]:
        """The events that explain a non-finite view of `value`. If none does, the view is a source."""
        if events := value.events(span):
            return events
        label = (value.label(span) if value.source is OUTSIDE else None) or value.source
        spot, stats = value.writer or Spot("input", value.met), reading.freeze()
        if label.module is not None and label.role != "input":
            spot = spot._replace(order=0)  # it was there before the step began
        elif label is OUTSIDE and self.context.position.other_threads:
            label, spot = UNSEEN, spot._replace(phase="forward")
        # The same figures as an earlier tensor's: it has been to NumPy or Python and back.
        index = self.by_stats.get(stats) if label in (OUTSIDE, LITERAL, UNSEEN) else None
        if index is None:
            index = self.add(Event(spot.order, spot.phase, spot.site(), stats, source=label))
        value.dirt += ((index, span),)
        return (index,)

    def read_if_free(self, operand: Operand) -> Reading | None:
        if operand.known() is None and not self.context.meter.defers(operand.view):
            self._take(operand)
        return operand.known()

    def read(self, operands: Iterable[Operand], again: bool = False) -> Asking[None]:
        wanted = [operand for operand in operands if again or operand.known() is None]
        if sum(map(self._take, wanted)):
            yield ()

    def _take(self, operand: Operand) -> bool:
        """Whether the reading needs a fetch."""
        if (tensor := operand.get()) is not None:
            operand.reading = self.context.meter.take(tensor, operand.get)
        return tensor is not None and self.context.meter.defers(tensor)
