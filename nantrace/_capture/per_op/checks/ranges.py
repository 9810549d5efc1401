"""Checks whether an output is non-finite or near the limit, and whether a large one is deliberate."""

from math import inf

import torch

from ...._data import ops
from ...._data.formats import is_narrow
from ...._measure import Asking, Reading
from ...._torch.tensors import dtype_name
from ..invocation import Invocation, Operand
from ..values import OUTSIDE, PYTHON, Flag, Value, flags_among
from .lineage import Lineage


def take_in(value: Value, reading: Reading, floor: float) -> None:
    """Sets a value's peak and flags from the first reading of its whole storage."""
    value.peak = inf if reading.missing else reading.peak
    if reading.peak >= floor:
        value.flags |= Flag.LARGE
        if value.source in (OUTSIDE, PYTHON) and reading.high <= 0 and reading.high in (0, reading.low):
            value.flags |= Flag.EXTREME
    if reading.counts:
        value.peak, value.flags = inf, value.flags | Flag.MAY_BE_BAD


def record_ranges(lineage: Lineage, invocation: Invocation) -> None:
    """Sets the flags that the other checks go by. It asks nothing, so that many ops can be flagged at once."""
    for value, sent in invocation.handovers:
        value.flags |= flags_among(sent) & Flag.MAY_BE_BAD
    incoming = 0 if invocation.op.collective else _flags_of_operands(invocation, lineage.context.floor)
    invocation.incoming = incoming if invocation.phase == "forward" else incoming & ~Flag.LARGE
    for output in invocation.outputs:
        value = output.value
        if output.floating:
            _record_range(lineage, invocation, output)
        else:
            value.flags |= _flags_of_discrete(invocation, output)
        if output.span is not None and output.replaces is not None:  # the rest of the storage stays as it was
            value.peak = max(value.peak, output.replaces.value.peak)
            value.flags |= output.replaces.value.flags & (Flag.MAY_BE_BAD | Flag.LARGE | Flag.TESTED | Flag.EXTREME)


def _flags_of_operands(invocation: Invocation, floor: float) -> int:
    flags = 0
    for operand in invocation.inputs:
        flags |= operand.value.flags
        if operand.reading is None:
            continue
        if operand.reading.counts:
            flags |= Flag.MAY_BE_BAD
        elif operand.reading.peak >= floor:
            flags |= Flag.LARGE
    return flags


def _flags_of_discrete(invocation: Invocation, output: Operand) -> int:
    """Returns the flags of an integer or boolean output."""
    incoming, flags = invocation.incoming, 0
    if incoming & (Flag.MAY_BE_BAD | Flag.TAINTED):
        flags |= Flag.TAINTED
    is_a_test = incoming & Flag.MAY_BE_BAD and invocation.op.base in ops.FINITENESS_TESTS
    if output.dtype is torch.bool and (is_a_test or incoming & Flag.TESTED):
        flags |= Flag.TESTED
    return flags


def _record_range(lineage: Lineage, invocation: Invocation, output: Operand) -> None:
    value = output.value
    reading = lineage.read_if_free(output) if invocation.incoming & (Flag.MAY_BE_BAD | Flag.LARGE) else output.reading
    if reading is None:
        return
    if reading.missing:
        value.flags |= Flag.UNKNOWN
        return
    value.peak = max(value.peak, reading.peak) if output.is_sibling else reading.peak
    if output.span is None:
        value.reading = reading
    if reading.peak >= lineage.context.floor and invocation.phase == "forward":
        value.flags |= Flag.LARGE
        if _is_deliberate(lineage, invocation):
            value.flags |= Flag.EXTREME
        else:
            narrow = is_narrow(dtype_name(output.dtype)) and not invocation.op.moves
            _record_peak(lineage, invocation, reading.peak, narrow or value.flags & Flag.WIDTH == Flag.NARROW)
    if reading.counts:
        value.peak, value.flags = inf, value.flags | Flag.MAY_BE_BAD


def _is_deliberate(lineage: Lineage, invocation: Invocation) -> bool:
    """Returns whether a large output is a mask, or something that a mask went into."""
    op, inputs, numbers = invocation.op, invocation.inputs, invocation.numbers
    if op.base in ops.CLAMPS and inputs:
        return bool(inputs[0].value.flags & (Flag.EXTREME | Flag.MAY_BE_BAD))
    if invocation.incoming & Flag.EXTREME or (op.moves and any(abs(n) >= lineage.context.floor for n in numbers)):
        return True
    if op.base != "mul" or not len(inputs) == len(numbers) == 1:
        return False
    if not inputs[0].floating:
        return inputs[0].dtype is torch.bool or numbers[0] < 0
    mask = lineage.read_if_free(inputs[0]) or inputs[0].value.reading
    return bool(mask and mask.high == 1 and (mask.low == 0 or (mask.low == 1 and numbers[0] < 0)))


def record_operand_peaks(lineage: Lineage, invocation: Invocation) -> Asking[None]:
    """Records the operands' peaks. Autocast would cast the operands of some ops down, so they have to fit too."""
    operands = [o for o in invocation.inputs if o.floating and not o.value.flags & Flag.EXTREME]
    yield from lineage.read(operands)
    for reading in filter(None, (operand.known() for operand in operands)):
        _record_peak(lineage, invocation, reading.peak, invocation.op.width == Flag.NARROW)


def _record_peak(lineage: Lineage, invocation: Invocation, peak: float, narrow: bool) -> None:
    if (call := invocation.location.call) and (layer := lineage.context.log.layers.get(call.name)):
        layer.any_peak = max(layer.any_peak, peak)
        if invocation.op.width == Flag.NARROW:
            layer.matmul_peak = max(layer.matmul_peak, peak)
        if narrow:
            layer.inner_peak = max(layer.inner_peak, peak)
