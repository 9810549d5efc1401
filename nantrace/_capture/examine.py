"""Turns an op with a notable operand or output into events, once its statistics are on the host."""

from __future__ import annotations

import dataclasses
import math
from math import inf

import torch
from torch import Tensor

from .. import _ops
from .._formats import format_of, is_narrow
from .._record import INF, KINDS, NAN, NEG, POS, Absorption, Event, Label, Link, Rounding, Site, Stats
from . import probe
from .meter import Reading
from .state import State
from .steps import Operand, Step
from .strands import Strands
from .tensors import Span, dtype_name
from .values import (
    DIRTY,
    EXTREME,
    FLUSHED,
    LARGE,
    LITERAL,
    NARROW,
    NOTABLE,
    OUTSIDE,
    SCALED,
    TESTED,
    UNKNOWN,
    UNSEEN,
    WIDTH,
    Value,
)

_FP16_NORMAL = format_of("float16").normal


def _kind_of(number: float) -> int:
    return NAN if math.isnan(number) else POS if number == inf else NEG if number == -inf else 0


class Examiner:
    def __init__(self, state: State) -> None:
        self.state = state
        self.strands = Strands(state)
        self._by_stats: dict[Stats, int] = {}
        # Events that descend from a forward overflow: its magnitude, and whether it was an exponential's.
        self._overflows: dict[int, tuple[float, bool]] = {}

    def adopt(self, value: Value, reading: Reading) -> None:
        """Take in the first reading of a whole storage."""
        value.peak = reading.peak
        if value.peak >= self.state.floor:
            value.flags |= LARGE
            if value.source in (OUTSIDE, LITERAL) and reading.high <= 0 and reading.high in (0, reading.low):
                value.flags |= EXTREME
        if reading.counts:
            value.peak = inf
            value.flags |= DIRTY

    def events_behind(self, value: Value, reading: Reading, span: Span | None) -> tuple[int, ...]:
        """The events that explain a non-finite view of `value`. If none does, the view is a source."""
        events = value.events(span)
        if events:
            return events
        label = (value.label(span) if value.source is OUTSIDE else None) or value.source
        phase, site, order = value.writer or ("input", Site, value.met)
        stats = reading.freeze()
        if label.module is not None and label.role != "input":
            order = 0  # it was there before the step began
        elif label is OUTSIDE and self.state.other_threads:
            label, phase = UNSEEN, "forward"
        # The same figures as an earlier tensor's: it has been to NumPy or Python and back.
        index = self._by_stats.get(stats) if label in (OUTSIDE, LITERAL, UNSEEN) else None
        if index is None:
            index = self.state.add_event(Event(order, phase, site(), stats, source=label))
        value.dirt += ((index, span),)
        return (index,)

    def examine(self, step: Step) -> None:
        incoming = 0
        for operand in step.inputs:
            incoming |= operand.value.flags
            if operand.reading is not None:
                incoming |= DIRTY if operand.reading.counts else LARGE * (operand.reading.peak >= self.state.floor)
        if step.phase != "forward":
            incoming &= ~LARGE
        elif incoming & LARGE:
            for operand in step.inputs:
                if operand.floating and not operand.value.flags & EXTREME and (reading := self._read(operand)):
                    self._note_peak(step, reading.peak, step.op.width == NARROW)  # autocast would cast it down
        for output in step.outputs:
            if output.floating:
                self._examine_output(step, output, incoming)
            elif incoming & TESTED or (incoming & DIRTY and step.op.base in _ops.FINITENESS_TESTS):
                output.value.flags |= TESTED * (output.dtype is torch.bool)
            if output.span is not None and output.replaces is not None:
                self._keep_the_rest(output, output.replaces.value)

    def _examine_output(self, step: Step, output: Operand, incoming: int) -> None:
        value = output.value
        unbounded = value.peak == inf and not all(abs(number) < self.state.floor for number in step.numbers)
        reading = self._read(output) if incoming & (DIRTY | LARGE) or unbounded else output.reading
        if reading is None:
            value.flags |= UNKNOWN * bool(incoming & DIRTY)
            return
        value.peak = reading.peak
        if output.span is None:
            value.reading = reading
        if value.peak >= self.state.floor and step.phase == "forward":
            value.flags |= LARGE
            if self._is_deliberate(step, incoming):
                value.flags |= EXTREME
            else:
                narrow = value.flags & WIDTH == NARROW or (is_narrow(dtype_name(output.dtype)) and not step.op.moves)
                self._note_peak(step, value.peak, narrow)
        if value.rounding and value.rounding.constant is None and incoming & (DIRTY | EXTREME):
            value.rounding = None  # a mask makes true zeros
        if reading.counts:
            value.peak = inf
            value.flags |= DIRTY
            value.dirt = tuple((event, output.span) for event in self._explain(step, output, reading.freeze()))
        elif output.dtype is torch.float16:
            self._look_for_underflow(step, output, reading)
        if incoming & DIRTY and step.phase == "forward" and self._overflows:
            self._look_for_absorption(step, output, reading, incoming)

    def _read(self, operand: Operand, again: bool = False) -> Reading | None:
        if (again or operand.known() is None) and (tensor := operand.get()) is not None:
            operand.reading = self.state.meter.take(tensor, now=True)
        return operand.known()

    def _note_peak(self, step: Step, peak: float, narrow: bool) -> None:
        log = self.state.layers.get(step.site().module)  # type: ignore[arg-type]
        if log is not None:
            log.matmul_peak = max(log.matmul_peak, peak * (step.op.width == NARROW))
            log.any_peak = max(log.any_peak, peak)
            log.inner_peak = max(log.inner_peak, peak * narrow)

    def _is_deliberate(self, step: Step, incoming: int) -> bool:
        """Whether a large output is a mask, or something that a mask went into."""
        base, floor = step.op.base, self.state.floor
        if base in _ops.CLAMPS and step.inputs:
            return bool(step.inputs[0].value.flags & (EXTREME | DIRTY))
        if incoming & EXTREME or (step.op.moves and any(abs(number) >= floor for number in step.numbers)):
            return True
        if base == "mul" and len(step.inputs) == len(step.numbers) == 1:
            if not step.inputs[0].floating:
                return step.inputs[0].dtype is torch.bool or step.numbers[0] < 0
            mask = self._read(step.inputs[0])
            return bool(mask and mask.high == 1 and (mask.low == 0 or (mask.low == 1 and step.numbers[0] < 0)))
        return False

    def _keep_the_rest(self, output: Operand, before: Value) -> None:
        """A write to part of a storage leaves the other parts as they were."""
        value = output.value
        value.peak = max(value.peak, before.peak)
        value.flags |= before.flags & (NOTABLE | EXTREME)
        tensor = output.get()
        replaced = output.span if tensor is not None and tensor.is_contiguous() else ()
        value.dirt = tuple(entry for entry in before.dirt if entry[1] != replaced)[-64:] + value.dirt

    def _dirty_operands(self, step: Step, output: Operand) -> dict[Operand, Reading]:
        def check(operands: list[Operand], again: bool) -> dict[Operand, Reading]:
            found = {}
            for operand in operands:
                reading = self._read(operand, again)
                if reading is None and operand.value.events(operand.span):  # overwritten: go by its events
                    reading = Reading(inf, -inf, 1, operand.dtype)
                    stats = self.state.events[operand.value.events(operand.span)[-1]].stats
                    reading.counts = (stats.nans, stats.positive_infs, stats.negative_infs)
                if reading is not None and reading.counts:
                    found[operand] = reading
            return found

        feeding = step.feeding(output)
        suspects = [operand for operand in feeding if operand.value.flags & (DIRTY | UNKNOWN)]
        # Before blaming this op, make sure that nothing wrote to its operands out of our sight.
        return check(suspects, False) or check([operand for operand in feeding if operand not in suspects], True)

    def _explain(self, step: Step, output: Operand, stats: Stats) -> list[int]:
        dirty = self._dirty_operands(step, output)
        literal = sum({_kind_of(number) for number in step.numbers})
        ways, fresh, made = self._trace_through(step, output, stats, dirty, literal)
        links = tuple(
            Link(event, ways[operand])
            for operand, reading in dirty.items()
            if any(ways[operand])
            for event in self.strands.present(operand, self.events_behind(operand.value, reading, operand.span))
        )
        value = output.value
        event = Event(
            step.order,
            step.phase,
            step.site(),
            stats,
            step.op.name,
            links=links,
            made=made,
            inner=step.inner and step.inner(),
            backward=step.backward if value.flags & SCALED else None,
            flow=value.flow,
            target=value.label(output.span),
        )
        if made or not any(reading.counts and reading.counts[0] for reading in dirty.values()):
            event = dataclasses.replace(event, operands=self._describe(step, output))
        if made:
            change = probe.without_infinities(step) if dirty and not step.op.pointwise else None
            of_nan, of_inf = probe.gather_evidence(step, output, fresh, change)
            of_nan, of_inf = (
                e and dataclasses.replace(e, rounding=_rounding(step, e.sample)) for e in (of_nan, of_inf)
            )
            event = dataclasses.replace(event, nan_evidence=of_nan, inf_evidence=of_inf)
        indices = self.strands.add(step, output, event, fresh)
        if stats.size > 1:
            self._by_stats[stats] = indices[0]
        if step.phase == "forward" and not (made and any(operand.value.flags & EXTREME for operand in step.inputs)):
            for index in indices:
                self._note_overflow(index, self.state.events[index])
        return indices

    def _note_overflow(self, index: int, event: Event) -> None:
        found = [self._overflows[link.event] for link in event.links if link.event in self._overflows]
        if event.inf_evidence and event.inf_evidence.magnitude:
            found.append((event.inf_evidence.magnitude, _ops.base_name(event.kernel or "") in _ops.EXPONENTIALS))
        if found:
            self._overflows[index] = max(found)

    def _trace_through(
        self, step: Step, output: Operand, stats: Stats, dirty: dict[Operand, Reading], literal: int
    ) -> tuple[dict[Operand, tuple[int, int, int]], Tensor | None, int]:
        """How each dirty operand led to the output; and where, and of which kinds, the op made something new."""
        op, result = step.op, output.get()
        if not dirty:
            if literal & NAN:
                return {}, None, NAN
            return {}, None, 0 if literal else stats.kinds
        frozen = {operand: reading.freeze() for operand, reading in dirty.items()}
        ways = {operand: _coarse_routes(step, seen.kinds) for operand, seen in frozen.items()}
        present = {seen.kinds for seen in frozen.values()}
        one_kind = len(present) == 1 and present <= set(KINDS)
        selects = op.base in ("where", "masked_fill") and (len(dirty) > 1 or bool(literal))
        same_share = any(seen.bad * stats.size == stats.bad * seen.size for seen in frozen.values())
        if op.moves and not (op.cast or op.base == "copy" or selects):
            return ways, None, 0
        if not selects and one_kind and same_share and (len(dirty) == 1 or present == {NAN}):
            return ways, None, 0
        fresh = None
        if result is not None and (operands := probe.aligned(step, output)) is not None:
            ways = {operand: probe.routes(result, operands[operand]) for operand in dirty}
            fresh = None if literal else probe.fresh_positions(result, [operands[operand] for operand in dirty])
        elif not any(seen.nans for seen in frozen.values()) and op.base not in _ops.SOFTMAXES:
            fresh = probe.overflows_beside_infinity(step, output)
        made = 0 if fresh is None or result is None else probe.kinds_at(result, fresh)
        if made and _ops.takes_mask(op.base):  # then the mask was not the trouble
            ways = {operand: (nan & ~NEG, pos & ~NEG, neg) for operand, (nan, pos, neg) in ways.items()}
        return ways, fresh, made

    def _describe(self, step: Step, output: Operand) -> tuple[tuple[Label | None, Stats], ...]:
        described = []
        for operand in step.feeding(output)[:4]:
            reading = self._read(operand) or operand.value.reading
            if reading is not None:
                described.append((operand.value.label(operand.span), reading.freeze()))
        return tuple(described)

    def _look_for_underflow(self, step: Step, output: Operand, reading: Reading) -> None:
        """Count the zeros that rounding made, where the range hints at some."""
        value, result = output.value, output.get()
        sunk = step.phase == "backward" and reading.peak < _FP16_NORMAL and value.flags & (SCALED | FLUSHED) == SCALED
        shrank = step.phase != "backward" and reading.low == 0 and (step.op.cast or step.op.base in ("pow", "mul"))
        if result is None or value.rounding or not (sunk or shrank):
            return
        wider = probe.rerun(step, output, torch.float32)
        if wider is not None:
            true, kept = int(torch.count_nonzero(wider)), int(torch.count_nonzero(result))
            if sunk and kept < true / 2:
                value.flags |= FLUSHED
            elif shrank and kept < true:
                value.rounding = Rounding(step.op.name, step.site().module, "float16")

    def _look_for_absorption(self, step: Step, output: Operand, reading: Reading, incoming: int) -> None:
        if reading.counts and sum(reading.counts[1:]):
            return
        for operand in step.feeding(output):
            for event in operand.value.events(operand.span):
                if event not in self._overflows or not self.state.events[event].stats.kinds & INF:
                    continue
                if step.op.base in ("where", "masked_fill", "index_put"):
                    changed = bool(incoming & TESTED)
                else:
                    changed = probe.absorbing_changed_result(step, output, operand, *self._overflows[event])
                if changed:
                    self.state.absorptions.append(Absorption(event, step.site(), output.value.flow))
                    return


def _coarse_routes(step: Step, kinds: int) -> tuple[int, int, int]:
    """What an operand with these kinds may have caused, without looking at positions."""
    if step.op.moves:
        return kinds & NAN, kinds & POS, kinds & NEG
    if _ops.takes_mask(step.op.base):
        # Beside a NaN or +inf, a mask's -inf explains nothing.
        others = any((seen := o.known()) and seen.counts and sum(seen.counts[:2]) for o in step.inputs if o.floating)
        blamed = kinds & ~NEG if others else kinds
        return blamed, blamed, kinds & INF
    return kinds, kinds & INF or kinds, kinds & INF or kinds


def _rounding(step: Step, sample: tuple[float | None, ...]) -> Rounding | None:
    """Why an operand that is 0 at the failing position should not have been. A divisor comes last."""
    for operand in reversed(step.inputs):
        if isinstance(operand.key, int) and operand.key < len(sample) and sample[operand.key] == 0:
            return operand.value.rounding
    return None
