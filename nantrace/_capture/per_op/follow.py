"""Implements the general path: records an op's operands before it runs, and gives each output a Value afterwards."""

import weakref
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..._data.record import Label
from ..._measure import Reading
from ..._torch import private
from ..._torch.containers import tensors_in
from ..._torch.opinfo import OpInfo, info_for
from ..._torch.tensors import local, local_float
from ..state import Context, Location
from .checks import Labels
from .inherit import SAFE_IN, GradientClipping, bound_of, flags_of, rows_of
from .invocation import Invocation, Operand, returned, split
from .pending import PendingOps
from .recompute import mask_of
from .shortcut import Shortcut
from .values import LITERAL, OUTSIDE, PYTHON, REMOTE, UNSEEN, Flag, Value, ValueTable, flags_among

_COPY_LIMIT = 1 << 22  # elements of an operand that are worth saving before an in-place op destroys them
_VIEWS_BETWEEN = 8  # two ops of one torch function
_WHOLE_NODE = info_for(torch.ops.aten.block_diag.default)  # any op that takes a list


class OpFollower:
    def __init__(self, context: Context) -> None:
        self.context, self.position, self.log, self.meter = context, context.position, context.log, context.meter
        self.table = ValueTable()
        self.pending, self.clipping = PendingOps(context, self.table), GradientClipping(context.log)
        # A module that returns a view of its input shares that storage, yet is a step in the dataflow.
        self.aliases: dict[int, tuple[weakref.ref[Tensor], Value, int]] = {}
        # The call stack and order of the last op, and the first op there.
        self._run: tuple[Any, int, OpInfo] | None = None
        self.shortcut: Callable[[OpInfo, Any, Any], Any] = Shortcut(self).run

    def before(self, op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Invocation]:
        location = self.position.location(op)
        invocations = [Invocation(op, *part, self.table.find, location) for part in split(op, args, kwargs)]
        first_readings, targets, began_with = [], [], self._first_of_this_call(op, location)
        for invocation in invocations:
            invocation.bad_setting, invocation.began_with = self.position.bad_setting, began_with
            if location.phase == "backward":
                invocation.backward = len(self.log.passes) - 1
            else:
                invocation.flow = self.log.flow.join(self.flow_of(o.view, o.value) for o in invocation.inputs)
            if op.collective:
                targets += [(operand, False) for operand in invocation.inputs]
            elif not op.literal:
                first_readings += self._read_operands(invocation)
                targets += [(target, self._is_worth_saving(invocation, target)) for target, _ in invocation.targets]
        if self.pending.active:
            self.meter.launch(first_readings)  # we would not see their owner overwrite them
        if targets:
            self.pending.before_overwriting(targets)
        return invocations

    def _read_operands(self, invocation: Invocation) -> list[Reading]:
        """Queues readings of the operands that have not been measured."""
        if invocation.op.picks_target:
            self.pending.lineage.last_labels = Labels.of(invocation)
        if invocation.op.base == "copy" and invocation.targets and invocation.targets[0][0].value.source is REMOTE:
            self._finish_collective(invocation)
        readings = []
        for operand in invocation.inputs:
            if operand.floating and operand.value.flags & Flag.UNKNOWN and not operand.value.is_arriving:
                readings.append(self.read(operand))
        return readings

    def _first_of_this_call(self, op: OpInfo, location: Location) -> str | None:
        """Returns the first op of this torch function call.

        One call may run several ops, with no Python between them.
        """
        call_stack = location.call_stack[:2] if location.call_stack else None
        first = op
        if self._run and call_stack:
            last_stack, last_order, first_there = self._run
            if last_stack == call_stack and location.order - last_order <= _VIEWS_BETWEEN:
                first = first_there
        self._run = (call_stack, location.order, first)
        return None if first.moves or first.literal or location.phase == "backward" else first.name

    def may_kill_the_device(self, op: OpInfo, args: Any) -> bool:
        """Returns whether the op may trigger a device-side assert, which would lose the statistics on the device."""
        indices = map(self.table.known, tensors_in(args)) if op.indexes else ()
        return op.asserts or any(value is not None and value.flags & Flag.FROM_FLOAT for value in indices)

    def read(self, operand: Operand) -> Reading:
        """Queues a reading of an operand that has not been measured."""
        self.pending.notice(operand.view)
        if operand.span is None:
            operand.reading = self.read_whole(operand.view, operand.value)
        else:
            operand.value.met = operand.value.met or self.position.order
            operand.reading = self.queue_view(operand, True)
        return operand.reading

    def read_whole(self, tensor: Tensor, value: Value) -> Reading:
        value.met = value.met or self.position.order
        value.reading = reading = self.meter.queue(
            tensor, partial(value.recover, tensor) if self.pending.active else None
        )
        value.flags &= ~Flag.UNKNOWN
        self.pending.add_first_reading(value, reading)
        return reading

    def queue_view(self, operand: Operand, wanted: bool) -> Reading:
        reading = self.meter.queue(operand.view, operand.get, wanted)
        if reading.tensor is not None:
            operand.value.of_views = (*(r for r in operand.value.of_views if r.tensor is not None), reading)
        return reading

    def _is_worth_saving(self, invocation: Invocation, target: Operand) -> bool:
        """Returns whether to copy an in-place operand, because this op or one not yet examined may have gone wrong."""
        value, size, is_read = target.value, target.view.numel(), target in invocation.inputs
        wide_update = target.dtype.itemsize > 2 and (invocation.phase == "optimizer" or target in invocation.side_state)
        if self.pending.active:
            recent = value.writer is not None and value.writer.order >= self.pending.start and value.reading is not None
            return not wide_update and (recent or (is_read and (target.floating or size > 1)))
        if not target.floating or not is_read or size > _COPY_LIMIT or value.flags & Flag.SPREAD:
            return False
        risky = not bound_of(invocation) < SAFE_IN.get(target.dtype, 0.0)
        return bool(value.flags & Flag.MAY_BE_BAD) or (risky and not (wide_update and size > _COPY_LIMIT >> 8))

    def is_older(self, tensor: Tensor) -> bool:
        """Returns whether its storage holds anything that no op in the block has made or written."""
        if (inner := local(tensor)) is None:
            return False
        value = self.table.known(inner)
        return value is None or value.writer is None or value.is_partly_older

    def has_content(self, tensor: Tensor, loaded: bool, partly_stored: bool) -> bool:
        """Returns whether what this destination holds may go into a kernel's result. Garbage does not."""
        value = self.table.known(tensor)
        if value is None or value.is_blank:
            return value is None and loaded
        may_hold_garbage = value.source is UNSEEN and value.flags & Flag.UNKNOWN
        return loaded or (partly_stored and not may_hold_garbage and bool(value.labels or value.writer))

    def record_blank(self, tensor: Tensor) -> None:
        value = self.table.replace(tensor)
        value.is_blank = True
        if tensor.is_floating_point():
            value.flags = Flag.UNKNOWN

    def holds_much(self) -> bool:
        return self.pending.bytes > self.meter.spare_bytes // 8

    def release(self) -> None:
        self.pending.close()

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
        if invocations and invocations[0].op.writes and invocations[0].op.ignored:
            # A destination may be a buffer whose owner frees it, as FSDP's are.
            self.meter.launch(o.reading for each in invocations for o in each.outputs if o.reading)
        self.pending.ops += invocations
        self.pending.close_if_full()

    def _replace(self, before: Operand) -> Value:
        value = self.table.replace(before.view)
        self.pending.overwrite(before, value)
        value.labels = before.value.labels
        return value

    def _add_output(self, invocation: Invocation, result: Tensor, before: Operand | None, key: int | None) -> None:
        """Records an output.

        `before` is the operand that it overwrites, or else `key` is its position among the results.
        """
        op = invocation.op
        if (output := self._output_for(invocation, result, before, key)) is None:
            return
        self._inherit(invocation, output)
        value = output.value
        if op.uninitialised or op.literal:
            value.flags = 0
            _leave_unread(output, PYTHON if op.literal else UNSEEN)
            if op.uninitialised:
                value.allocation, value.is_blank = invocation.location, True
            return
        if before is not None and output.span is not None:
            self._keep_the_rest(before.value, value)
        if invocation.phase == "optimizer" and not self.position.optimizers:
            self.clipping.record(invocation, output)
        if _is_still_arriving(invocation, output.view):
            self.pending.record_arriving(value)
        if (key and op.leaves_notes) or value.is_arriving:
            _leave_unread(output, LITERAL if key else UNSEEN)
            invocation.handovers.append((value, [o.value for o in invocation.inputs if o is not mask_of(invocation)]))
            return
        invocation.outputs.append(output)
        self.pending.notice(output.view)
        if output.floating:
            self._bound_or_measure(invocation, output)

    def _output_for(
        self, invocation: Invocation, result: Tensor, before: Operand | None, key: int | None
    ) -> Operand | None:
        """Returns an Operand with a new Value for the result's storage, or None if it has no new readable values."""
        if (tensor := local(result)) is None:
            return None
        storage, sibling = tensor.untyped_storage(), None
        if before is None:
            if not invocation.op.literal and any(operand.value() is storage for operand in invocation.inputs):
                return None  # a view, though the schema did not promise one
            sibling = next((output.value for output in invocation.outputs if output.value() is storage), None)
        if before is not None and before.value() is storage:
            value = self._replace(before)
        else:
            value = self.table.replace(tensor) if sibling is None else sibling
            self.pending.bytes += 0 if invocation.op.uninitialised else tensor.nbytes
        if tensor is not result:
            invocation.is_rerunnable = False
        # Autograd takes a gradient over, rather than copy it, only if nothing else refers to that very tensor.
        if self.pending.active and invocation.phase == "backward":
            tensor = tensor.detach()
        output = Operand(tensor, value, key)
        output.replaces, output.is_sibling = before, sibling is not None
        return output

    def _inherit(self, invocation: Invocation, output: Operand) -> None:
        value, is_stepping = output.value, bool(self.position.optimizers)
        value.flags = flags_of(invocation, output, is_stepping)
        value.flow, value.writer = invocation.flow, invocation.location
        if not is_stepping and not value.flags & Flag.SCALED:
            value.rows = rows_of(invocation, output)
        if invocation.op.cast and invocation.inputs and (source := invocation.inputs[0]).value.labels:
            value.cast_from = source.value.label(source.span)

    def _keep_the_rest(self, before: Value, value: Value) -> None:
        """Carries over what is known of the rest of a storage, after an op has written only a part of it."""
        value.flags |= before.flags & (Flag.UNKNOWN | Flag.SCALED)
        value.allocation, value.source = before.allocation, before.source
        value.is_partly_older = before.is_partly_older or before.writer is None
        value.flow = self.log.flow.join((value.flow, before.flow))

    def _bound_or_measure(self, invocation: Invocation, output: Operand) -> None:
        op, value, half = invocation.op, output.value, output.dtype is torch.float16
        limit = min(SAFE_IN.get(output.dtype, 0.0), self.context.floor if invocation.phase == "forward" else inf)
        if (op.copies or not half) and (bound := bound_of(invocation)) < limit:
            value.peak = max(bound, output.replaces.value.peak) if output.replaces and output.span else bound
            return
        wanted = not self.pending.active and not any(o.value.flags & Flag.SPREAD for o in invocation.inputs)
        if output.span is None:
            value.reading = output.reading = self.meter.queue(output.view, output.get, wanted)
        else:
            output.reading = self.queue_view(output, wanted)
        if half and not op.copies and invocation.phase == "backward" and value.flags & Flag.SCALED:
            self.log.passes[-1].narrow_gradients.append(output.reading)

    def _after_collective(self, invocation: Invocation, results: list[Tensor]) -> None:
        """Marks a collective's tensors. The data may still be in flight, so it is read when it is next used."""
        sent = [operand.value for operand in invocation.inputs]
        for tensor in map(local_float, [*(operand.view for operand in invocation.inputs), *results]):
            if tensor is not None:
                value = self._replace(Operand(tensor, self.table.find(tensor)))
                value.flags = Flag.UNKNOWN | flags_among(sent) & Flag.SCALED
                value.flow, value.source, value.writer = invocation.flow, REMOTE, invocation.location
                invocation.handovers.append((value, sent))

    def _finish_collective(self, copy: Invocation) -> None:
        """Finishes a collective whose backend receives into its own memory, and copies from there on a wait."""
        destination = copy.targets[0][0].value
        for value in (source.value for source in copy.inputs):
            if value.source is OUTSIDE and value.flags & Flag.UNKNOWN and not value.labels:
                value.source, value.writer = REMOTE, destination.writer
                copy.handovers.append((value, [destination]))

    def follow_late(self, op: OpInfo, args: Any, kwargs: Any, result: Any) -> Any:
        """Records an op that the shortcut has already run, and then found not to be simple."""
        with self.context.guard(f"follow {op.name}"), private.Quiet():
            self.after(self.before(op, args, kwargs or {}), result)
        return result

    def follow_whole_node(self, gradients: Any, results: Any) -> None:
        """Records a backward node that ran without the mode as one op."""
        invocations = self.before(_WHOLE_NODE, [tensors_in(gradients)], {})
        invocations[0].is_rerunnable = False
        self.after(invocations, tensors_in(results))

    def flow_of(self, tensor: Tensor, value: Value) -> int | None:
        alias = self.aliases.get(id(tensor))
        return alias[2] if alias and alias[0]() is tensor and alias[1] is value else value.flow

    def follow_view(self, base: Any, result: Any) -> None:
        alias = self.aliases.get(id(base))
        if alias and alias[0]() is base:
            for view in tensors_in(result):
                self.aliases[id(view)] = (weakref.ref(view), *alias[1:])


def _leave_unread(output: Operand, source: Label) -> None:
    """Leaves an output unmeasured until an op uses it. `source` then explains any inf or NaN in it."""
    output.value.source = source
    if output.floating:
        output.value.flags |= Flag.UNKNOWN


def _is_still_arriving(invocation: Invocation, result: Tensor) -> bool:
    from_a_device = result.is_cpu and any(not operand.view.is_cpu for operand in invocation.inputs)
    return from_a_device and bool(invocation.named.get("non_blocking"))
