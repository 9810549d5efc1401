"""The tracker behind `ops=True`: follows every value from op to op."""

from __future__ import annotations

import sys
import weakref
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from .._formats import is_narrow
from .._record import Label, Site
from . import derive, private
from .examine import Examiner
from .locate import Locator
from .meter import Held, Reading
from .opinfo import OpInfo, info_for
from .sites import Call
from .state import State
from .steps import Operand, Step, returned, split
from .tensors import (
    Span,
    covers_storage,
    dtype_name,
    is_float,
    is_readable,
    local,
    named_tensors,
    plain_storage,
    span_of,
    tensors_in,
)
from .values import (
    DIRTY,
    EXTREME,
    FLUSHED,
    LITERAL,
    OUTSIDE,
    REMOTE,
    SCALED,
    UNKNOWN,
    UNSEEN,
    Table,
    Value,
    is_kept_wide,
)
from .window import Window

_COPY_LIMIT = 1 << 22  # elements of an operand that are worth saving before an in-place op destroys them


class ValueLook:
    __slots__ = ("value", "reading", "span", "flow")

    def __init__(self, value: Value, reading: Reading, span: Span | None) -> None:
        self.value, self.reading, self.span, self.flow = value, reading, span, value.flow

    def counts_for_risk(self) -> bool:
        flags = self.value.flags
        return not flags & EXTREME and (not is_kept_wide(flags) or is_narrow(dtype_name(self.reading.dtype)))

    def was_flushed(self) -> bool:
        return bool(self.value.flags & FLUSHED)


class OpTracker:
    def __init__(self, state: State) -> None:
        self.state = state
        self.table = Table()
        self.locator = Locator(state)
        self.marks, self.mark = self.locator.marks, self.locator.mark
        self.examiner = Examiner(state)
        self.window = Window(state, self.examiner)
        # A module that returns a view of its input shares that storage, yet is a step in the dataflow.
        self.aliases: dict[int, tuple[weakref.ref[Tensor], Value, int]] = {}

    # Ops

    def before(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Step]:
        phase = self.locator.phase()
        site, inner = self.locator.site(op, phase)
        backward = len(self.state.passes) - 1 if phase == "backward" else None
        steps = [Step(op, *part, self.table) for part in split(op, args, kwargs)]
        for step in steps:
            step.phase, step.order, step.site, step.inner = phase, self.state.order, site, inner
            step.backward = backward
            step.flow = self.state.flow.join(map(self._flow, step.inputs)) if phase != "backward" else None
            if op.collective or op.literal:
                continue
            if op.base == "copy" and step.targets and step.targets[0][0].value.source is REMOTE:
                self._finish_collective(step.inputs, step.targets[0][0].value)
            for operand in step.inputs:
                if operand.floating and operand.value.flags & UNKNOWN:
                    operand.reading = self.read(operand, operand.value, operand.span)
                self.window.hold(operand, operand.value)
            for target, _ in step.targets:
                self._save_from_overwriting(step, target)
        return steps

    def read(self, held: Held, value: Value, span: Span | None) -> Reading:
        assert held.tensor is not None
        self.window.notice(held.tensor)
        value.met = value.met or self.state.order
        reading = self.state.meter.take(held.tensor, held)
        if span is None:
            value.reading = reading
            value.flags &= ~UNKNOWN
            self.window.adopt(value, reading)
        return reading

    def _save_from_overwriting(self, step: Step, target: Operand) -> None:
        """Keep a copy of an in-place operand if the op could go wrong and a copy is cheap."""
        tensor = target.tensor
        assert tensor is not None
        risky = target.floating and target in step.inputs and tensor.numel() <= _COPY_LIMIT
        if risky and not target.value.flags & DIRTY:
            risky = not derive.bound_of(step) < derive.SAFE.get(tensor.dtype, 0.0)
            if step.phase == "optimizer" and tensor.element_size() > 2:
                risky = risky and tensor.numel() <= _COPY_LIMIT >> 8 and not self.window.active
        self.window.release(target.value, keep=step.phase != "optimizer" or tensor.element_size() <= 2)
        target.tensor = tensor.clone() if risky else None

    def after(self, steps: list[Step], result: Any) -> None:
        for index, step in enumerate(steps):
            op = step.op
            results = returned(op, result, index)
            if op.collective:
                self._after_collective(step, results)
                continue
            for before, written in step.targets:
                self._add_output(step, written, before, None)
            for position, tensor in enumerate(results):
                if not any(tensor is written for _, written in step.targets):
                    self._add_output(step, tensor, None, position)
            self.window.add(step)

    def _add_output(self, step: Step, result: Tensor, before: Operand | None, position: int | None) -> None:
        op, state = step.op, self.state
        tensor = local(result)
        if tensor is None:
            return
        if before is None and not op.literal:
            storage = tensor.untyped_storage()
            if any(operand.value() is storage for operand in step.inputs):
                return  # a view, though the schema did not promise one
        step.ordinary = step.ordinary and tensor is result
        output = Operand(tensor, self.table.replace(tensor), position)
        output.replaces = before
        value = output.value
        value.flags = derive.flags_of(step, output, state)
        value.flow = step.flow
        value.writer = (step.phase, step.site, step.order)
        if op.uninitialised or op.literal:
            value.flags = UNKNOWN if output.floating else 0
            value.source = LITERAL if op.literal else UNSEEN
            return
        if before is not None:
            value.labels = before.value.labels
            if output.span is not None:
                value.flags |= before.value.flags & (UNKNOWN | SCALED)
                value.source = before.value.source
                value.flow = state.flow.join((step.flow, before.value.flow))
        if step.phase == "optimizer" and not state.in_optimizer:
            derive.note_clipping(step, output, state)
        if position and op.first_output_only:
            value.peak = 0.0
            value.reading = Reading(0.0, 0.0, tensor.numel(), tensor.dtype)
            value.source = LITERAL
            return
        step.outputs.append(output)
        if not output.floating:
            return
        if step.phase != "backward":
            value.rounding = derive.rounding_of(step, output)
        self.window.notice(tensor)
        self.window.hold(output, value)
        scaled_narrow = step.phase == "backward" and value.flags & SCALED and tensor.dtype is torch.float16
        limit = min(derive.SAFE.get(tensor.dtype, 0.0), state.floor if step.phase == "forward" else inf)
        bound = derive.bound_of(step)
        copies = op.moves and not op.cast and op.base != "copy"
        if bound < limit and (copies or tensor.dtype is not torch.float16):
            value.peak = bound
        elif not (copies and self.window.active):
            output.reading = state.meter.take(tensor, output)
            if output.span is None:
                value.reading = output.reading
            if scaled_narrow and state.backward is not None:
                state.backward.narrow_gradients.append(output.reading)

    def _after_collective(self, step: Step, results: list[Tensor]) -> None:
        """The data may still be in flight, so it is read when it is next used."""
        tensors = [operand.tensor for operand in step.inputs if operand.tensor is not None]
        tensors += [tensor for result in results if (tensor := local(result)) is not None]
        sent = [operand.value for operand in step.inputs]
        for tensor in filter(is_float, tensors):
            before = self.table.find(tensor)
            self.window.release(before, keep=False)
            value = self.table.replace(tensor)
            value.flags = UNKNOWN | any(other.flags & SCALED for other in sent) * SCALED
            value.flow, value.labels, value.source = step.flow, before.labels, REMOTE
            value.writer = (step.phase, step.site, step.order)
            self.window.later(partial(_carry_dirt, value, sent))

    def _finish_collective(self, sources: list[Operand], destination: Value) -> None:
        """A backend may receive into memory of its own, and copy from there when it is waited for."""
        for value in (source.value for source in sources):
            if value.source is OUTSIDE and value.flags & UNKNOWN and not value.labels:
                value.source, value.writer = REMOTE, destination.writer
                self.window.later(partial(_carry_dirt, value, [destination]))

    def catch_up(self, op: OpInfo, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """Follow an op that the shortcut has run, and then found to be no simple one."""
        try:
            with private.Quiet():
                self.after(self.before(op, args, kwargs), result)
        except Exception as error:
            self.state.could_not(f"follow {op.name}", error)
        return result

    def note_unseen_node(self, gradients: Any, results: Any) -> None:
        """A backward node that ran without the mode counts as one op."""
        steps = self.before(_WHOLE_NODE, [[g for g in gradients if g is not None]], {})
        steps[0].ordinary = False
        self.after(steps, [result for result in results if result is not None])

    def _flow(self, operand: Operand) -> int | None:
        return self.flow_of(operand.tensor, operand.value)

    def flow_of(self, tensor: Tensor | None, value: Value) -> int | None:
        alias = self.aliases.get(id(tensor))
        return alias[2] if alias and alias[0]() is tensor and alias[1] is value else value.flow

    def follow_view(self, base: Any, result: Any) -> None:
        alias = self.aliases.get(id(base))
        if alias and alias[0]() is base:
            for view in tensors_in(result):
                self.aliases[id(view)] = (weakref.ref(view), *alias[1:])

    # Modules, gradients and the training loop

    def introduce(self, named: list[tuple[Tensor, Label]]) -> None:
        for tensor, label in named:
            if (inner := local(tensor)) is not None:
                value = self.table.find(inner)
                span = None if covers_storage(inner) else span_of(inner)
                if not value.labels or (span is not None and value.label(span) is None):
                    value.labels += ((span, label),)
                if label.role == "parameter" and label.module is not None and span is None:
                    self.state.parameters.setdefault(label.module, []).append((label.name, value))

    def enter(self, call: Call, args: Any, kwargs: Any) -> None:
        number = private.sequence_nr()
        if number != self.marks.latest:  # a custom Function, such as a checkpoint, that begins with a module
            caller = call.parent or (self.locator.call_behind_node() if call.repeat else None)
            self.marks.add(number, None, caller, sys._getframe(1))
        if call.parent is None and not call.repeat:
            with private.Quiet():
                for path, tensor in (*named_tensors(args, "args"), *named_tensors(kwargs, "kwargs")):
                    if (inner := local(tensor)) is not None and is_float(inner):
                        self._take_input(inner, Label("input", "", path))
        call.scope = self.state.order

    def _take_input(self, tensor: Tensor, label: Label) -> None:
        value = self.table.find(tensor)
        if value.source is LITERAL and tensor.dim():
            value.source = OUTSIDE
        value.labels = tuple(entry for entry in value.labels if entry[1].role != "input")
        self.introduce([(tensor, label)])
        if value.source is not OUTSIDE and (look := self.look(tensor)) is not None:
            self.state.watched.append((label, look, False))

    def leave(self, call: Call, outputs: list[Tensor]) -> list[Any]:
        number = private.sequence_nr()
        if number != self.marks.latest:  # a custom Function whose kernels we cannot see
            self.marks.add(number, None, call, sys._getframe(1))
        if call.repeat:
            return [None] * len(outputs)
        if call.leaf:
            self._route_through(call, outputs)
        return [self.look(output) for output in outputs]

    def _route_through(self, call: Call, outputs: list[Tensor]) -> None:
        only = self._plain_value(outputs[0]) if len(outputs) == 1 and not self.aliases else None
        if only is not None and only.writer is not None and only.writer[2] > call.scope:
            only.flow = self.state.flow.add(call.name, () if only.flow is None else (only.flow,))
            return
        found = [(tensor, self.table.find(tensor)) for output in outputs if (tensor := local(output)) is not None]
        parent = self.state.flow.join(self.flow_of(tensor, value) for tensor, value in found)
        node = self.state.flow.add(call.name, () if parent is None else (parent,))
        for tensor, value in found:
            if value.writer is not None and value.writer[2] > call.scope:
                value.flow = node
            elif not isinstance(tensor, torch.nn.Parameter):  # a weak reference to one would break `swap_tensors`
                self.aliases[id(tensor)] = (weakref.ref(tensor), value, node)

    def _plain_value(self, tensor: Tensor) -> Value | None:
        storage = plain_storage(tensor)
        value = self.table.values.get(id(storage))
        return value if value is not None and value() is storage else None

    def look(self, tensor: Tensor, label: Label | None = None) -> ValueLook | None:
        value = None if self.aliases or self.window.active else self._plain_value(tensor)
        if value is None or not value.peak < inf or value.flags & UNKNOWN or not covers_storage(tensor):
            return self._look(tensor, label)
        if label is not None and label.role == "gradient" and not value.labels:
            if value.source is OUTSIDE:
                return self._look(tensor, label)
            value.labels = ((None, label),)
        reading = value.reading
        if reading is None or reading.dtype is not tensor.dtype:  # it had only a bound so far
            reading = value.reading = self.state.meter.take(tensor)
            self.examiner.adopt(value, reading)
        return ValueLook(value, reading, None)

    def _look(self, tensor: Tensor, label: Label | None) -> ValueLook | None:
        inner = local(tensor)
        if inner is None or not is_float(inner) or not (is_readable(inner) or inner.is_meta or not inner.numel()):
            return None
        value = self.table.find(inner)
        span = None if covers_storage(inner) else span_of(inner)
        if label is not None and label.role == "gradient" and not value.labels:
            value.labels = ((span, label),)
            if value.source is OUTSIDE:  # not there on entry, so made out of our sight
                value.source = UNSEEN
                value.writer = ("backward", Site, self.state.order)
        reading = value.reading
        if reading is None or span is not None or reading.dtype is not inner.dtype:
            held = Held(inner)
            reading = self.read(held, value, span)
            self.window.hold(held, value)
        look = ValueLook(value, reading, span)
        if self.aliases:
            look.flow = self.flow_of(inner, value)
        return look

    def doubtful(self, named: list[tuple[Tensor, Label]]) -> list[tuple[Tensor, Label]]:
        if self.window.active:
            return named

        def proven_finite(tensor: Tensor) -> bool:
            value = self._plain_value(tensor)
            if value is None and (inner := local(tensor)) is not None:
                value = self.table.find(inner)
            return value is not None and value.peak < inf and not value.flags & (UNKNOWN | DIRTY)

        return [entry for entry in named if not proven_finite(entry[0])]

    def look_at_gradient(self, gradient: Tensor, output: Any) -> ValueLook | None:
        return self.look(gradient)

    def start_backward(self, roots: Any, gradients: Any) -> None:
        for gradient in tensors_in(gradients):
            if not self.state.creates_graph and (inner := local(gradient)) is not None:
                self.table.find(inner).flags |= SCALED

    def end_backward(self) -> None:
        """The optimizer is about to overwrite the gradients and weights, which are too large to copy."""
        self.window.flush()

    def settle(self) -> None:
        self.window.flush()
        self.examiner.strands.forget()

    def events(self, look: ValueLook) -> tuple[int, ...]:
        return self.examiner.events_behind(look.value, look.reading, look.span)


def _carry_dirt(value: Value, sent: list[Value]) -> None:
    value.dirt = tuple((event, None) for other in sent for event, _ in other.dirt)
    value.flags |= DIRTY * bool(value.dirt)


_WHOLE_NODE = info_for(torch.ops.aten.block_diag.default)
