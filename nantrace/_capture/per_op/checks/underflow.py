"""Is a zero the dtype's doing?"""

import torch

from ...._data.formats import FP16, format_of
from ...._data.record import Rounding
from ...._measure import Asking
from ...._torch.tensors import dtype_name
from ..invocation import Invocation, Operand
from ..values import Flag
from .wider import rerun


def inherit_underflow(invocation: Invocation) -> None:
    """What follows from the op and from its operands' own zeros, with no look at the values."""
    for output in invocation.outputs:
        value = output.value
        if invocation.phase == "backward":
            value.flags |= Flag.FLUSHED * any(operand.value.flags & Flag.FLUSHED for operand in invocation.inputs)
        elif output.floating and (rounding := _rounding_of(invocation, output)):
            if rounding.constant or not invocation.incoming & (Flag.DIRTY | Flag.EXTREME):  # a mask makes true zeros
                value.rounding = rounding


def _rounding_of(invocation: Invocation, output: Operand) -> Rounding | None:
    op, numbers, inputs, dtype = invocation.op, invocation.numbers, invocation.inputs, dtype_name(output.dtype)
    if op.base in ("add", "clamp", "clamp_min") and numbers and 0 < numbers[0] <= format_of(dtype).subnormal / 2:
        return Rounding(op.name, invocation.spot.module, dtype, numbers[0])
    if op.positive:
        return Rounding(op.name, invocation.spot.module, dtype)
    if op.keeps_zero and inputs and (op.base != "mul" or len(inputs) == 1) and 0 not in numbers:
        return inputs[0].value.rounding
    return None


def may_underflow(invocation: Invocation, output: Operand) -> bool:
    """Whether the range hints at zeros that rounding made."""
    value, reading, op = output.value, output.reading, invocation.op
    if output.dtype is not torch.float16 or reading is None or reading.counts or value.rounding:
        return False
    if invocation.phase == "backward":
        return reading.peak < FP16.normal and value.flags & (Flag.SCALED | Flag.FLUSHED) == Flag.SCALED
    return reading.low == 0 and (op.cast or op.base in ("pow", "mul"))


def find_underflow(invocation: Invocation, output: Operand) -> Asking[None]:
    result, wider = output.get(), rerun(invocation, output, torch.float32)
    if result is None or wider is None:
        return
    true, kept = yield torch.count_nonzero(wider), torch.count_nonzero(result)
    if invocation.phase == "backward":
        output.value.flags |= Flag.FLUSHED * (kept < true / 2)
    elif kept < true:
        output.value.rounding = Rounding(invocation.op.name, invocation.spot.module, "float16")
