"""Holds the tensor ops behind a reading. None of them makes a temporary larger than its memory budget."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from .._torch.tensors import REDUCIBLE, in_storage_order, real

_EXACT = 1 << 24  # the largest count that fp32 holds exactly


def pieces(tensor: Tensor, spare_bytes: int) -> Iterator[Tensor]:
    """Yields views that cover the tensor, each small enough for a few fp32 temporaries to fit in `spare_bytes`."""
    most = max(1, min(_EXACT, spare_bytes // 16))
    if tensor.numel() <= most:
        yield tensor
        return
    tensor = in_storage_order(tensor)
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    for piece in tensor.split(max(1, most * tensor.size(dim) // tensor.numel()), dim):
        yield from pieces(piece, spare_bytes)


def ends(tensor: Tensor, spare_bytes: int) -> list[Tensor]:
    """Returns the minimum and the maximum, of the whole tensor or of each of its pieces in turn."""
    if tensor.dtype not in REDUCIBLE:
        return [end for piece in pieces(tensor, spare_bytes) for end in ends(real(piece), spare_bytes)]
    tensor = tensor if tensor.is_contiguous() else in_storage_order(tensor)
    return list(torch.aminmax(tensor)) if tensor.is_contiguous() else [tensor.amin(), tensor.amax()]  # no copy


def census(tensor: Tensor, dim: int | tuple[()] = ()) -> list[Tensor]:
    """Returns the finite minimum and maximum, and the count of each kind, using one temporary."""
    scratch = tensor.nan_to_num(inf, inf, inf)
    return [
        scratch.amin(dim),
        torch.nan_to_num(tensor, -inf, -inf, -inf, out=scratch).amax(dim),
        torch.ne(tensor, tensor, out=scratch).sum(dim, dtype=torch.float32),
        torch.eq(tensor, inf, out=scratch).sum(dim, dtype=torch.float32),
        torch.eq(tensor, -inf, out=scratch).sum(dim, dtype=torch.float32),
    ]


def census_on_host(tensor: Tensor, spare_bytes: int) -> list[float]:
    """Returns the census of each piece in turn. It needs no memory on the tensor's device."""
    figures: list[float] = []
    for piece in pieces(tensor, spare_bytes):
        piece = real(piece.cpu())
        scratch = torch.empty_like(piece)
        nans = torch.ne(piece, piece, out=scratch).sum(dtype=torch.float32).item()
        low, high = inf, -inf
        if nans < piece.numel():  # here a short cut costs no sync, and most of a failed step is only NaN
            low = torch.nan_to_num(piece, inf, inf, -inf, out=scratch).min().item()
            high = torch.nan_to_num(piece, -inf, inf, -inf, out=scratch).max().item()
        if low == -inf or high == inf:
            figures += [figure.item() for figure in census(piece)]
        else:
            figures += [low, high, nans, 0, 0]
    return figures


def count_true(mask: Tensor, dim: int | tuple[()] = ()) -> Tensor:
    """Counts the true values. A plain sum would first copy it to int64."""
    return mask.half().sum(dim, dtype=torch.float32)


def kind_masks(tensor: Tensor) -> Tensor:
    """Returns a mask for each of KINDS, stacked along a new first dimension."""
    if tensor.is_complex():
        return kind_masks(tensor.real) | kind_masks(tensor.imag)
    return torch.stack([tensor != tensor, tensor == inf, tensor == -inf])
