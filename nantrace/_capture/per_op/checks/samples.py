"""Finds the rows of the batch in which the values are not finite."""

from contextlib import suppress

import torch
from torch import Tensor

from ...._measure import Asking
from ..invocation import Operand
from ..rows import find_rows


def find_samples(operand: Operand, only_nans: bool, fresh: Tensor | None = None) -> Asking[tuple[int, ...] | None]:
    """Returns the bad rows, or None if all are bad or it cannot tell. With `fresh`, it uses that mask instead."""
    rows, tensor = operand.value.rows, operand.get()
    place = find_rows(operand.view, rows)
    if rows is None or place is None or tensor is None or tensor.is_complex() or tensor.element_size() == 1:
        return None
    others = [dim for dim in range(tensor.dim()) if dim != place[0]]
    with suppress(torch.OutOfMemoryError):
        if fresh is not None:
            bad = fresh.amax(others) if others else fresh
        else:
            low, high = (tensor.amin(others), tensor.amax(others)) if others else (tensor, tensor)
            bad = high.isnan() if only_nans else ~(low.isfinite() & high.isfinite())
        is_bad = yield [bad.reshape(-1, rows.count, place[1]).amax((0, 2))]
        return tuple(row for row, flag in enumerate(is_bad) if flag) if 0 < sum(is_bad) < rows.count else None
    return None
