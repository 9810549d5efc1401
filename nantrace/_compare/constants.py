"""Finds buffers that were rounded before the step, as `model.to(bfloat16)` rounds a rotary embedding's frequencies.

Their true values are gone. So each is moved within its rounding error, to see whether the gradient depends on that.
"""

import torch
from torch import Tensor

from .._data.comparison import FIX_FACTOR, WHOLE, RoundedBuffer
from .._data.record import Label
from .._torch.tensors import dtype_name
from .gradient import Gradient
from .step import Recording
from .tape import HALF, View


def find_rounded_buffer(recording: Recording, gradient: Gradient) -> RoundedBuffer | None:
    read = {view.memory for op in gradient.plan.ops for view in op.operands}
    suspects = [
        (label, view)
        for label, view in recording.before.items()
        if label.role == "buffer" and view.dtype in HALF and view.memory in read and _may_be_rounded(view)
    ]

    def effect_of(buffers: list[tuple[Label, View]]) -> float:
        return gradient.with_altered({view.memory: _Unrounder(view.dtype) for _, view in buffers})

    if not suspects or (effect := effect_of(suspects)) <= WHOLE:
        return None
    dtype = dtype_name(suspects[0][1].dtype)
    if effect < FIX_FACTOR * gradient.with_rounded_weights(dtype):  # a tiny true gradient is as sensitive to everything
        return None
    count = len(suspects)
    while len(suspects) > 1:
        suspects = max(suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :], key=effect_of)
    return RoundedBuffer(suspects[0][0], dtype, effect, is_alone=count == 1 or effect_of(suspects) > effect / 2)


def _inexact(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a mask of the values that may be rounded. Small whole numbers and powers of two count as exact."""
    is_small_and_whole = (values == values.round()) & (values.abs() <= 2 / torch.finfo(dtype).eps)
    return values.isfinite() & ~is_small_and_whole & (torch.frexp(values).mantissa.abs() != 0.5)


def _may_be_rounded(buffer: View) -> bool:
    """Returns whether the buffer uses its last digits. Rounded values do, while values such as 0.75 or 1,024 do not."""
    if buffer.memory.start is None or buffer.strides is None:
        return False
    values = buffer.memory.start.float()
    digits = torch.frexp(values).mantissa * (2 / torch.finfo(buffer.dtype).eps)
    return bool((_inexact(values, buffer.dtype) & (digits % 4 != 0)).any())


class _Unrounder:
    """Moves each value by a quarter of the format's step there, up or down at random: a typical rounding error."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __call__(self, flat: Tensor) -> None:
        signs = torch.randint(2, flat.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        steps = torch.ldexp(torch.full_like(flat, torch.finfo(self.dtype).eps / 2), torch.frexp(flat).exponent)
        is_a_mask = flat.abs() > torch.finfo(self.dtype).max / 2
        flat.add_(torch.where(_inexact(flat, self.dtype) & ~is_a_mask, signs.to(flat.device) * steps / 4, 0.0))
