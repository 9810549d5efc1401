"""Implements the op-by-op tracker's work at module boundaries, and on the tensors that it is asked about."""

import weakref
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..._data.record import Label
from ..._measure import Reading
from ..._torch import private
from ..._torch.containers import named_tensors, tensors_in_objects
from ..._torch.tensors import (
    REDUCIBLE,
    Span,
    covers_storage,
    is_float,
    is_readable,
    local,
    local_float,
    span_of,
)
from ..state import Call, Context, Leaving, Location, Observation, ValueTracker
from .follow import OpFollower
from .invocation import Operand
from .rows import find_rows, rows_of_input
from .values import OUTSIDE, PYTHON, UNSEEN, Flag, ObservedValue, Value

_UNPROVEN = Flag.UNKNOWN | Flag.MAY_BE_BAD


class OpTracker(ValueTracker):
    def __init__(self, context: Context) -> None:
        self.context, self.position, self.log, self.meter = context, context.position, context.log, context.meter
        self.follower = OpFollower(context)
        self.table, self.pending, self.aliases = self.follower.table, self.follower.pending, self.follower.aliases

    def introduce(self, named: list[tuple[Tensor, Label]]) -> None:
        readings = []
        for tensor, label in named:
            if (inner := local(tensor)) is not None:
                value, span = self.table.find(inner), span_of(inner)
                if not value.labels or (span is not None and value.label(span) is None):
                    value.labels += ((span, label),)
                # On a device, one by one at their first use would cost a kernel each.
                unread = value.flags & Flag.UNKNOWN and label.role != "input" and self.meter.defers(inner)
                if unread and span is None and is_float(inner) and is_readable(inner):
                    readings.append(self.follower.read(Operand(inner, value)))
        self.meter.launch(readings)

    def meet_outsider(self, named: list[tuple[Tensor, Label]]) -> None:
        self.introduce(named)

    def enter(self, call: Call, module: Any, args: Any, kwargs: Any) -> None:
        position = self.position
        if call.start != position.marks.latest:  # a custom Function, such as a checkpoint, that begins with a module
            caller = call.parent or (position.call_behind_node() if call.repeat else None)
            position.marks.add(call.start, None, caller or position.current.outsider, position.current.entry[1])
        if call.parent is None and not call.repeat:
            with private.Quiet():
                self._take_inputs([*named_tensors(args, "args"), *named_tensors(kwargs, "kwargs")])
        if module.__dict__.get("batch_first") is False and args and (value := self.table.known(args[0])):
            if args[0].dim() == 3 and find_rows(args[0], value.rows) == (0, 1):
                self.log.rows_are_samples = False  # they are its time steps
        call.scope, call.location = position.order, Location("forward", position.order + 1, call)
        if call.foreign:
            self.log.foreign_calls.append(call)

    def _take_inputs(self, named: list[tuple[str, Tensor]]) -> None:
        count = next((len(tensor) for _, tensor in named if local(tensor) is tensor and tensor.dim() > 1), 0)
        for path, tensor in named:
            if (inner := local(tensor)) is None:
                continue
            value, label = self.table.find(inner), Label("input", "", path)
            if value.flow is None and count > 1 and inner is tensor and tensor.shape[:1] == (count,):
                value.rows = rows_of_input(tensor)
            if not is_float(inner):
                continue
            if value.source is PYTHON and inner.dim() and all(each.single for each in self.log.exits):
                value.source = OUTSIDE
            value.labels = tuple(entry for entry in value.labels if entry[1].role != "input")
            self.introduce([(inner, label)])
            if value.source is not OUTSIDE and (seen := self.observe(inner)) is not None:
                self.log.watched.append((label, seen, False))

    def leave_model(self, call: Call, result: Any, outputs: list[Tensor]) -> None:
        known = set(map(id, outputs))
        for tensor in (*outputs, *(t for t in tensors_in_objects(result) if id(t) not in known)):
            if (inner := local(tensor)) is None or (value := self.table.find(inner)).writer is None:
                continue
            value.flags |= Flag.FROM_OUTPUTS
            made_here = value.writer.order > call.scope and not value.flags & Flag.UNKNOWN
            if id(tensor) not in known and made_here and (seen := self.observe(tensor)) is not None:
                self.log.watched.append((Label("output", call.name, "attribute"), seen, False))

    def leave_torch(self, tensor: Tensor, shared: bool) -> Leaving:
        if shared and self.pending.active:
            self.pending.close()  # while it still has the values that its op gave it
        inner = local(tensor)
        if inner is None or (value := self.table.known(inner)) is None and not tensor.numel() == 1:
            return Leaving(None, False, False, list)
        value = self.table.find(inner)
        calm = not self.pending.active and not value.flags & (Flag.UNKNOWN | Flag.MAY_BE_BAD | Flag.TAINTED)
        blank = shared and value.source is UNSEEN and value.flags & Flag.UNKNOWN
        seen = None if blank else self.observe(inner, again=True)
        if seen is not None and not (seen.reading.counts or seen.reading.missing):
            seen = None
        if shared and is_float(inner) and value.writer is not None and not value.flags & Flag.UNKNOWN:
            later = self.table.replace(inner)  # so that it is read again before its next use
            later.flags, later.flow, later.rows = value.flags | Flag.UNKNOWN, value.flow, value.rows
            later.bad_parts, later.labels, later.source = value.bad_parts, value.labels, PYTHON
            later.writer = Location(
                self.position.phase(), self.position.order, self.position.current.call, None, self.position.here()
            )

        def evidence() -> list[Any]:
            return [each for each in (seen, *value.tested) if each and each.reading.counts]

        doubtful = seen is not None or not (calm or is_float(inner))
        return Leaving(seen, doubtful, bool(value.flags & Flag.FROM_OUTPUTS), evidence)

    def unused_losses(self) -> list[Observation]:
        """Returns non-finite losses with no backward pass.

        A loop may skip one after a test, or read it after the block.
        """
        if not self.log.events:
            return []
        since = self.log.passes[-1].order if self.log.passes else -1
        found: list[Observation] = []
        for value in self.table.values():
            reading, writer = value.reading, value.writer
            is_held = value.flags & Flag.FROM_OUTPUTS and value() is not None
            if is_held and reading and reading.counts and reading.size == 1 and writer and writer.order > since:
                found.append(ObservedValue(value, reading, None, value.flow))
        return found

    def is_doubtful(self, tensor: Tensor) -> bool:
        value = self.table.known(tensor)
        doubts = Flag.MAY_BE_BAD | Flag.TAINTED | (Flag.UNKNOWN if is_float(tensor) else 0)
        return value is not None and bool(value.flags & doubts)

    def catch_up(self) -> None:
        self.pending.close()

    def leave(self, call: Call, outputs: list[Tensor]) -> list[Observation | None]:
        number = private.sequence_nr()
        if number != self.position.marks.latest:  # a custom Function whose kernels we cannot see
            self.position.marks.add(number, None, call, self.position.maker())
        if call.repeat:
            return [None] * len(outputs)
        if call.leaf:
            self._route_through(call, outputs)
        # On a device a second look costs a kernel, so only the model's own outputs get one.
        again = call.parent is None or (call.foreign and not self.pending.active)
        return [self.observe(output, None, again) for output in outputs]

    def _route_through(self, call: Call, outputs: list[Tensor]) -> None:
        only = self.table.known(outputs[0]) if len(outputs) == 1 and not self.aliases else None
        if only is not None and only.writer is not None and only.writer.order > call.scope:
            only.flow = self.log.flow.add(call.name, only.flow)
            return
        found = [(tensor, self.table.find(tensor)) for output in outputs if (tensor := local(output)) is not None]
        node = self.log.flow.add(call.name, self.log.flow.join(self.follower.flow_of(*pair) for pair in found))
        for tensor, value in found:
            if value.writer is not None and value.writer.order > call.scope:
                value.flow = node
            elif not isinstance(tensor, torch.nn.Parameter):  # a weak reference to one would break `swap_tensors`
                self.aliases[id(tensor)] = (weakref.ref(tensor), value, node)

    def observe(self, tensor: Tensor, label: Label | None = None, again: bool = False) -> ObservedValue | None:
        value, span = self.table.known(tensor), None
        if value is None or tensor.dtype not in REDUCIBLE or not covers_storage(tensor):
            inner = local_float(tensor)
            if inner is None or not (is_readable(inner) or inner.is_meta or not inner.numel()):
                return None
            tensor, value, span = inner, self.table.find(inner), span_of(inner)
        if label is not None:
            self._name_gradient(value, span, label)
        if self.pending.active:
            reading = self._read_later(Operand(tensor, value), label, again)
        elif span is None and value.peak < inf and (again or value.reading is None):
            if not (reading := self.meter.take(tensor)).counts:
                value.reading, value.peak = reading, reading.peak
        else:
            reading = self._read_at_once(tensor, value, span)
        if again and self.position.optimizers:
            value.after_step = reading
        if reading.counts:
            self._record_if_overwritten(value, reading, span)
        return ObservedValue(value, reading, span, self.follower.flow_of(tensor, value) if self.aliases else value.flow)

    def _name_gradient(self, value: Value, span: Span | None, label: Label) -> None:
        if label.role == "gradient" and not value.labels:
            value.labels = ((span, label),)
            if value.source is OUTSIDE:  # not there on entry, so made in untraced code
                value.source, value.writer = UNSEEN, Location("backward", self.position.order)

    def _record_if_overwritten(self, value: Value, reading: Reading, span: Span | None) -> None:
        """Records an overwrite if the value was assumed to be finite, because untraced code must have written to it."""
        if value.peak < inf and not self.pending.active:
            here = Location(self.position.phase(), self.position.order, self.position.current.call)
            self.pending.lineage.events_behind(value, reading, span, here)

    def _read_at_once(self, tensor: Tensor, value: Value, span: Span | None) -> Reading:
        reading = value.reading
        if reading is None and span is None and value.flags & Flag.SPREAD:
            reading = value.reading = self.meter.take_census(tensor)
        elif reading is None or span is not None or reading.dtype is not tensor.dtype:
            reading = self.follower.read(Operand(tensor, value))
        elif not reading.exact:
            self.meter.count([(reading, tensor)])
        return reading

    def _read_later(self, operand: Operand, label: Label | None, again: bool) -> Reading:
        if operand.value.is_arriving:
            self.pending.close()
        value, reading = operand.value, operand.known()
        if again and (value.peak < inf if reading is None else reading.tensor is None and not reading.counts):
            reading = self.follower.queue_view(operand, True)  # what is known of it is from earlier
        elif reading is None:
            reading = self.follower.read(operand)
        elif reading.source is not None:
            reading.wanted = True
        elif not reading.exact:
            self.meter.count([(reading, operand.view)])
        if label is None and (again or value.source is not UNSEEN):  # we may miss its overwriting
            self.meter.launch([reading])
        return reading

    def observe_gradient(self, gradient: Tensor, output: Observation | None) -> Observation | None:
        return self.observe(gradient)

    def observe_all(self, named: list[tuple[Tensor, Label]], again: bool = False) -> list[Observation | None]:
        by_hand = self.position.has_custom_nodes
        seen: list[Observation | None] = [
            self.observe(tensor, label, again or (by_hand and self._is_hand_written(tensor))) for tensor, label in named
        ]
        if again and self.pending.active:
            self.meter.launch([each.reading for each in seen if each])
        return seen

    def _is_hand_written(self, gradient: Tensor) -> bool:
        value = self.table.known(gradient)
        return value is not None and value.writer is not None and value.writer.inner is not None

    def knows_finite(self, tensor: Tensor) -> bool:
        value = None if self.pending.active else self.table.known(tensor)
        return value is not None and value.peak < inf and not value.flags & _UNPROVEN

    def start_backward(self, gradients: list[Tensor]) -> None:
        for inner in map(local, gradients):
            if inner is not None:
                self.table.find(inner).flags |= Flag.SCALED

    def end_backward(self) -> None:
        self.pending.close()  # the gradients and weights are too large to copy

    def settle(self) -> None:
        self.pending.close()
        self.context.fetch()
        self.pending.lineage.release()

    def events(self, observation: ObservedValue) -> tuple[int, ...]:
        return self.pending.lineage.events_behind(observation.value, observation.reading, observation.span)
