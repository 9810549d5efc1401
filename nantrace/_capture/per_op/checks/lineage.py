"""Holds what the checks remember about earlier events, and reads operands that have not been measured."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from torch import Tensor

from ...._data import ops
from ...._data.kinds import INF, NAN
from ...._data.record import STORED, Event, Label, Link, Stats
from ...._measure import Asking, Reading
from ...._torch.tensors import Span
from ...state import Call, Context, Exit, Location
from ..invocation import Invocation, Operand
from ..overwrites import blame, overwritten_input
from ..values import LITERAL, OUTSIDE, PYTHON, UNSEEN, Flag, Value, ValueTable
from .entry import enter_tensor

_MOST_ROOTS = 16
# A NaN is followed element by element until it is sure to do harm, and for at least so many ops. Or else, since it
# may stay in padding to the end, beside a true fault, until it has gone much further and fills its tensor.
PATIENCE, _PATIENCE_WHILE_HARMLESS = 24, 512


class Labels(NamedTuple):
    """The labels of a classification loss."""

    target: Operand
    ignore_index: int
    flow: int | None

    @staticmethod
    def of(loss: Invocation) -> "Labels | None":
        named = loss.op.defaults | loss.named
        return Labels(named["target"], named["ignore_index"], loss.flow) if named["target"] else None


class Lineage:
    def __init__(self, context: Context, table: ValueTable) -> None:
        self.context, self.table, self.events = context, table, context.log.events
        self.roots: dict[int, frozenset[int]] = {}  # for each event, the births and sources behind it
        # Events that descend from a forward overflow: its magnitude, and whether it was an exponential's.
        self.overflows: dict[int, tuple[float, bool]] = {}
        self.masks: dict[int, Tensor] = {}  # over the storage, for an event that shares its tensor with others
        self.masked_elements = 0
        self.ages: dict[int, int] = {}  # how many ops lie between each event and its oldest root
        self.unsorted: set[int] = set()  # events with several origins whose elements could not be told apart
        self.last_labels: Labels | None = None
        self._doomed: set[int] = set()  # events whose NaNs are sure to reach a gradient
        self._last_finite: dict[int, Location] = {}  # for each overwriting that nothing has run into yet

    def add(self, event: Event, is_mask: bool = False) -> int:
        index = self.context.log.add_event(event)
        roots = frozenset[int]().union(*(self.roots[link.event] for link in event.links))
        if event.made or (event.source and event.source.role != "literal") or (event.stats.nans and not roots):
            roots |= {index}
        self.roots[index] = roots if len(roots) <= _MOST_ROOTS else frozenset(sorted(roots)[:_MOST_ROOTS])
        self.ages[index] = max((self.ages[link.event] + 1 for link in event.links), default=0) if roots else 0
        for inherited in (self.unsorted, self._doomed):
            if any(link.event in inherited for link in event.links):
                inherited.add(index)
        if event.phase == "forward" and not is_mask:
            self._record_overflow(index, event)
        return index

    def _record_overflow(self, index: int, event: Event) -> None:
        overflows = [self.overflows[link.event] for link in event.links if link.event in self.overflows]
        if event.inf_evidence and event.inf_evidence.magnitude:
            overflows.append((event.inf_evidence.magnitude, event.base in ops.EXPONENTIALS))
        if overflows:
            self.overflows[index] = max(overflows)

    def events_behind(
        self, value: Value, reading: Reading, span: Span | None, found_at: Location | None = None
    ) -> tuple[int, ...]:
        """Returns the events that explain a non-finite view of `value`. If none does, the view is a source."""
        if events := value.events(span):
            if self._last_finite and found_at and found_at.call:
                self._narrow_down(events, found_at)
            return events
        label = (value.label(span) if value.source is OUTSIDE or value.after_step else None) or value.source
        if value.peak < inf and (label is UNSEEN or label.role in STORED):
            value.mark_non_finite(reading, span)
            index = self._add_overwritten(value, reading.freeze(), label, found_at)
        else:
            index = self._add_source(value, reading, label)
        value.bad_parts += ((index, span),)
        return (index,)

    def _add_overwritten(self, value: Value, stats: Stats, label: Label, found_at: Location | None) -> int:
        if label is not UNSEEN:  # any code may reach a stored tensor, so only an optimizer can be caught at it
            if value.after_step and value.after_step.counts:
                return self.add(_overwriting(Location("optimizer", value.met, Call(label.module)), stats, ()))
            location = Location("forward", (found_at or self.context.position).order)
            return self.add(_overwriting(location, stats, ())._replace(source=label))
        earlier = overwritten_input(self.table, self.context.meter, found_at and found_at.call)
        since = (earlier or value).writer or Location("forward", value.met)
        between = (since.module, found_at.module) if found_at else (since.module,)
        index = self.add(_overwriting(blame(self.context.log, since, found_at), stats, between))
        if earlier:
            earlier.bad_parts += ((index, None),)
        return index

    def add_measured_too_late(self, location: Location, seen: Event, samples: tuple[int, ...] | None) -> int:
        """Adds an event for a result that was overwritten before it was measured.

        Its first reader narrows down by what.
        """
        event = _overwriting(blame(self.context.log, location, None), seen.stats, (location.module,))
        self._last_finite[index := self.add(event._replace(samples=samples, or_made_by=seen.site.op))] = location
        return index

    def _narrow_down(self, events: tuple[int, ...], found_at: Location) -> None:
        for index in self._last_finite.keys() & events:
            since = self._last_finite.pop(index)
            location = blame(self.context.log, since, found_at)
            # The op is not cleared for certain.
            site = location._replace(call=Call.around([location.call, since.call])).site()
            self.events[index] = self.events[index]._replace(site=site, between=(since.module, found_at.module))

    def _add_source(self, value: Value, reading: Reading, label: Label) -> int:
        location, stats = value.allocation or value.writer or Location("input", value.met), reading.freeze()
        if label.module is not None and label.role != "input":
            location = location._replace(order=0)  # it was there before the step began
        elif label is OUTSIDE and self.context.position.other_threads:
            label, location = UNSEEN, location._replace(phase="forward")
        event = Event(location.order, location.phase, location.site(), stats, source=label)
        if label is PYTHON:
            entry = enter_tensor(self.context.log, location, stats.kinds, stats.size == 1)
            event = (
                self.coming_back(event, entry.left_at)
                if entry.left_at
                else event._replace(source=label if entry.cause else LITERAL)
            )
        return self.add(event)

    def coming_back(self, event: Event, left_at: Exit) -> Event:
        """Links the event to the value that left torch. Outside torch, any kind may have turned into any other."""
        seen = left_at.seen
        links = (Link(e, (NAN | INF,) * 3) for e in self.events_behind(seen.value, seen.reading, seen.span))
        where = Location("forward", left_at.order, call_stack=left_at.call_stack).site()
        return event._replace(source=None, kernel=event.kernel or "copy", links=(*event.links, *links), left_at=where)

    def spread_if_old(self, invocation: Invocation, events: list[int]) -> bool:
        """Returns whether these NaNs have spread so far that they will do harm, whatever else is born beside them."""
        with_nans = [index for index in events if self.events[index].stats.nans]
        if _corrupts_a_gradient(invocation):
            self._doomed.update(with_nans)
        if not with_nans or any(self.ages[index] < self._patience(invocation, index) for index in with_nans):
            return False
        for index in events:
            self.events[index] = self.events[index]._replace(spread=True)
        return True

    def _patience(self, invocation: Invocation, index: int) -> float:
        passes, stats = self.context.log.passes, self.events[index].stats
        if invocation.phase == "forward":
            has_a_graph = any(o.view.requires_grad for o in invocation.inputs if o.value.flags & Flag.MAY_BE_BAD)
            is_doomed = index in self._doomed and has_a_graph
        elif passes and passes[-1].loss and passes[-1].loss.counts:
            return 1
        else:
            is_doomed = index in self._doomed or invocation.phase == "optimizer"
        if is_doomed:
            return PATIENCE
        return _PATIENCE_WHILE_HARMLESS if stats.bad == stats.size else inf

    def release(self) -> None:
        self.masks.clear()
        self.last_labels = None

    def read_if_free(self, operand: Operand) -> Reading | None:
        meter = self.context.meter
        if operand.known() is None and not meter.defers(operand.view) and (tensor := operand.get()) is not None:
            operand.reading = meter.take(tensor)
        return operand.known()

    def read(self, operands: Iterable[Operand], again: bool = False) -> Asking[None]:
        """Gives each operand an exact reading, if its values are still there."""
        meter, doubtful, counted, needs_fetch = self.context.meter, [], set(), False
        for operand in operands:
            known = None if again else operand.known()
            if (known is not None and (known.exact or id(known) in counted)) or (tensor := operand.get()) is None:
                continue
            if known is None and not (operand.value.flags & Flag.MAY_BE_BAD and tensor.numel()):
                operand.reading = meter.queue(tensor, operand.get)
                needs_fetch |= operand.reading.missing
            else:
                operand.reading = known or Reading(inf, -inf, tensor.numel(), tensor.dtype)
                doubtful.append((operand.reading, tensor))
                counted.add(id(operand.reading))
        if meter.count(doubtful) or needs_fetch:
            yield ()


def _corrupts_a_gradient(invocation: Invocation) -> bool:
    if invocation.op.base not in ops.MULTIPLIES:
        return False
    if invocation.phase != "forward":
        return not invocation.op.pointwise
    return sum(operand.view.requires_grad for operand in invocation.inputs) > 1 or any(
        operand.view.requires_grad and not operand.value.flags & Flag.MAY_BE_BAD for operand in invocation.inputs
    )


def _overwriting(location: Location, stats: Stats, between: tuple[str | None, ...]) -> Event:
    return Event(location.order, location.phase, location.site(), stats, source=UNSEEN, between=between)
