"""Checks whether a zero came from rounding."""

import torch

from ...._data import ops
from ...._data.formats import FP16, format_of
from ...._data.record import RoundedZero
from ...._measure import Asking, Reading, count_true
from ...._torch.opinfo import OpInfo
from ...._torch.tensors import dtype_name
from ..invocation import Invocation, Operand
from ..recompute import OpPart, in_parts, rerun
from ..values import Flag, flags_among
from .lineage import Lineage


def inherit_underflow(invocation: Invocation) -> None:
    """Marks possible underflow from the op and its operands' own zeros, without reading the values."""
    for output in invocation.outputs:
        value = output.value
        if invocation.phase == "backward":
            value.flags |= flags_among(operand.value for operand in invocation.inputs) & Flag.FLUSHED
        elif output.floating and (rounding := _rounding_of(invocation, output)):
            may_be_masked = invocation.incoming & (Flag.MAY_BE_BAD | Flag.EXTREME)  # a mask makes true zeros
            if rounding.constant or not may_be_masked:
                value.rounding = rounding


def _rounding_of(invocation: Invocation, output: Operand) -> RoundedZero | None:
    op, numbers, inputs, dtype = invocation.op, invocation.numbers, invocation.inputs, dtype_name(output.dtype)
    if op.base in ops.ADDS_EPS and numbers and 0 < numbers[0] <= format_of(dtype).subnormal / 2:
        return RoundedZero(op.name, invocation.location.module, dtype, numbers[0])
    if op.positive:
        return RoundedZero(op.name, invocation.location.module, dtype)
    if op.keeps_zero and inputs and (op.base != "mul" or len(inputs) == 1) and 0 not in numbers:
        rounding = inputs[0].value.rounding
        if rounding and op.base == "rsub":
            is_one_minus = rounding.rounded_to == 0 and list(numbers) == [1]
            return rounding._replace(rounded_to=1 if is_one_minus else None)
        return rounding
    return None


def is_near_zero(op: OpInfo, phase: str, reading: Reading) -> bool:
    """Returns whether the range hints at zeros that rounding made."""
    if reading.dtype is not torch.float16 or reading.counts or op.copies:
        return False
    if phase == "backward":
        return reading.peak < FP16.normal
    return reading.low == 0 and (op.cast or op.base in ("pow", "mul"))


def may_underflow(invocation: Invocation, output: Operand) -> bool:
    value, reading, phase = output.value, output.reading, invocation.phase
    news = value.flags & (Flag.SCALED | Flag.FLUSHED) == Flag.SCALED if phase == "backward" else not value.rounding
    return news and reading is not None and is_near_zero(invocation.op, phase, reading)


def find_underflow(lineage: Lineage, invocation: Invocation, output: Operand) -> Asking[None]:
    for true, kept in (yield from in_parts(lineage.context.meter, invocation, output, _count_non_zeros, None)):
        if invocation.phase == "backward" and kept < true / 2:
            output.value.flags |= Flag.FLUSHED
        elif invocation.phase != "backward" and kept < true:
            output.value.rounding = RoundedZero(invocation.op.name, invocation.location.module, "float16")


def _count_non_zeros(part: OpPart) -> Asking[list[float]]:
    """Counts the non-zero results in fp32, and as the op left them."""
    result, wider = part.output.get(), rerun(part.invocation, part.output, torch.float32)
    if result is None or wider is None:
        return [0, 0]
    return (yield [count_true(wider != 0), count_true(result != 0)])
