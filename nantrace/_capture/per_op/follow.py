"""The general path: notes an op's operands before it runs, and gives each output a Value after it."""

import weakref
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..._measure import Reading
from ..._torch import private
from ..._torch.containers import tensors_in
from ..._torch.opinfo import OpInfo, info_for
from ..._torch.tensors import local, local_float
from ..state import Context
from .inherit import SAFE_IN, Clipping, bound_of, flags_of
from .invocation import Invocation, Operand, returned, split
from .shortcut import make_shortcut
from .values import LITERAL, OUTSIDE, REMOTE, UNSEEN, Flag, Table, Value
from .window import Window

_COPY_LIMIT = 1 << 22  # elements of an operand that are worth saving before an in-place op destroys them
_WHOLE_NODE = info_for(torch.ops.aten.block_diag.default)  # any op that takes a list


class OpFollower:
    def __init__(self, context: Context) -> None:
        self.context, self.position, self.log = context, context.position, context.log
        self.table, self.window, self.clipping = Table(), Window(context), Clipping(context.log)
        # A module that returns a view of its input shares that storage, yet is a step in the dataflow.
        self.aliases: dict[int, tuple[weakref.ref[Tensor], Value, int]] = {}
        self.shortcut = make_shortcut(self)

    def before(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Invocation]:
        spot = self.position.spot(op)
        invocations = [Invocation(op, *part, self.table, spot) for part in split(op, args, kwargs)]
        for invocation in invocations:
            if spot.phase == "backward":
                invocation.backward = len(self.log.passes) - 1
            else:
                invocation.flow = self.log.flow.join(self.flow_of(o.view, o.value) for o in invocation.inputs)
            if op.collective or op.literal:
                continue
            if op.base == "copy" and invocation.targets and invocation.targets[0][0].value.source is REMOTE:
                self._finish_collective(invocation)
            for operand in invocation.inputs:
                if operand.floating and operand.value.flags & Flag.UNKNOWN:
                    self.read(operand)
                if self.window.active:
                    self.window.hold(operand)
            for target, _ in invocation.targets:
                if self._is_worth_saving(invocation, target):
                    self.window.save(target)
        return invocations

    def read(self, operand: Operand) -> Reading:
        """Measure something that no op of ours has measured."""
        value = operand.value
        self.window.notice(operand.view)
        value.met = value.met or self.position.order
        operand.reading = self.context.meter.take(operand.view, operand.get)
        if self.window.active:
            self.window.hold(operand)
        if operand.span is None:
            value.reading = operand.reading
            value.flags &= ~Flag.UNKNOWN
            self.window.add_first_reading(value, operand.reading)
        return operand.reading

    def _is_worth_saving(self, invocation: Invocation, target: Operand) -> bool:
        """An in-place operand is copied if this op, or one that waits to be examined, could have gone wrong."""
        size, wide_update = target.view.numel(), invocation.phase == "optimizer" and target.dtype.itemsize > 2
        if self.window.active:
            return target.value.held and not wide_update
        if not target.floating or target not in invocation.inputs or size > _COPY_LIMIT:
            return False
        risky = not bound_of(invocation) < SAFE_IN.get(target.dtype, 0.0)
        return bool(target.value.flags & Flag.DIRTY) or (risky and not (wide_update and size > _COPY_LIMIT >> 8))

    def after(self, invocations: list[Invocation], result: Any) -> None:
        for index, invocation in enumerate(invocations):
            results = returned(invocation.op, result, index)
            if invocation.op.collective:
                self._after_collective(invocation, results)
                continue
            for before, written in invocation.targets:
                self._add_output(invocation, written, before, None)
            for position, tensor in enumerate(results):
                if not any(tensor is written for _, written in invocation.targets):
                    self._add_output(invocation, tensor, None, position)
        self.window.add(invocations)

    def _replace(self, before: Operand) -> Value:
        value = self.table.replace(before.view)
        self.window.hold(before)
        before.value.overwritten, value.labels = (before.span, value), before.value.labels
        return value

    def _add_output(self, invocation: Invocation, result: Tensor, before: Operand | None, key: int | None) -> None:
        op, tensor = invocation.op, local(result)
        if tensor is None:
            return
        if before is None and not op.literal and any(o.value() is tensor.untyped_storage() for o in invocation.inputs):
            return  # a view, though the schema did not promise one
        invocation.ordinary = invocation.ordinary and tensor is result
        in_place = before is not None and before.value() is tensor.untyped_storage()
        value = self._replace(before) if before and in_place else self.table.replace(tensor)
        output = Operand(tensor, value, key)
        output.replaces = before
        value.flags = flags_of(invocation, output, bool(self.position.optimizers))
        value.flow, value.writer = invocation.flow, invocation.spot
        if op.uninitialised or op.literal:
            value.flags, value.source = Flag.UNKNOWN * output.floating, LITERAL if op.literal else UNSEEN
            return
        if before is not None and output.span is not None:
            value.flags |= before.value.flags & (Flag.UNKNOWN | Flag.SCALED)
            value.source, value.flow = before.value.source, self.log.flow.join((value.flow, before.value.flow))
        if invocation.phase == "optimizer" and not self.position.optimizers:
            self.clipping.note(invocation, output)
        if key and op.first_output_only:
            value.peak, value.reading, value.source = 0.0, Reading(0.0, 0.0, tensor.numel(), tensor.dtype), LITERAL
            return
        invocation.outputs.append(output)
        self.window.notice(tensor)
        if self.window.active:
            self.window.hold(output)
        if output.floating:
            self._bound_or_measure(invocation, output)

    def _bound_or_measure(self, invocation: Invocation, output: Operand) -> None:
        op, value, half = invocation.op, output.value, output.dtype is torch.float16
        limit = min(SAFE_IN.get(output.dtype, 0.0), self.context.floor if invocation.phase == "forward" else inf)
        copies = op.moves and not op.cast and op.base != "copy"
        if (copies or not half) and (bound := bound_of(invocation)) < limit:
            value.peak = bound
            return
        output.reading = self.context.meter.take(output.view, output.get)
        if output.span is None:
            value.reading = output.reading
        if half and not copies and invocation.phase == "backward" and value.flags & Flag.SCALED:
            self.log.passes[-1].narrow_gradients.append(output.reading)

    def _after_collective(self, invocation: Invocation, results: list[Tensor]) -> None:
        """The data may still be in flight, so it is read when it is next used."""
        sent = [operand.value for operand in invocation.inputs]
        for tensor in map(local_float, [*(operand.view for operand in invocation.inputs), *results]):
            if tensor is not None:
                value = self._replace(Operand(tensor, self.table.find(tensor)))
                value.flags = Flag.UNKNOWN | any(other.flags & Flag.SCALED for other in sent) * Flag.SCALED
                value.flow, value.source, value.writer = invocation.flow, REMOTE, invocation.spot
                invocation.handovers.append((value, sent))

    def _finish_collective(self, copy: Invocation) -> None:
        """A backend may receive into memory of its own, and copy from there when it is waited for."""
        destination = copy.targets[0][0].value
        for value in (source.value for source in copy.inputs):
            if value.source is OUTSIDE and value.flags & Flag.UNKNOWN and not value.labels:
                value.source, value.writer = REMOTE, destination.writer
                copy.handovers.append((value, [destination]))

    def follow_late(self, op: OpInfo, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """An op that the shortcut has run, and then found to be no simple one."""
        with private.Quiet():
            self.after(self.before(op, args, kwargs), result)

    def follow_whole_node(self, gradients: Any, results: Any) -> None:
        """A backward node that ran without the mode counts as one op."""
        invocations = self.before(_WHOLE_NODE, [tensors_in(gradients)], {})
        invocations[0].ordinary = False
        self.after(invocations, tensors_in(results))

    def flow_of(self, tensor: Tensor, value: Value) -> int | None:
        alias = self.aliases.get(id(tensor))
        return alias[2] if alias and alias[0]() is tensor and alias[1] is value else value.flow

    def follow_view(self, base: Any, result: Any) -> None:
        alias = self.aliases.get(id(base))
        if alias and alias[0]() is base:
            for view in tensors_in(result):
                self.aliases[id(view)] = (weakref.ref(view), *alias[1:])
