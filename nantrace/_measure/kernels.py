"""The tensor ops behind a reading. None of them makes a temporary larger than the room that it is given."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from .._torch.tensors import REDUCIBLE, in_storage_order, real

_EXACT = 1 << 24  # the largest count that fp32 holds exactly


def pieces(tensor: Tensor, room: int) -> Iterator[Tensor]:
    """Views that cover it, each small enough for a few fp32 temporaries of its size to fit in `room` bytes."""
    most = max(1, min(_EXACT, room // 16))
    if tensor.numel() <= most:
        yield tensor
        return
    tensor = in_storage_order(tensor)
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    for piece in tensor.split(max(1, most * tensor.size(dim) // tensor.numel()), dim):
        yield from pieces(piece, room)


def ends(tensor: Tensor, room: int) -> list[Tensor]:
    """The minimum and the maximum, of the whole or of each of its pieces in turn."""
    if tensor.dtype not in REDUCIBLE:
        return [end for piece in pieces(tensor, room) for end in ends(real(piece), room)]
    tensor = tensor if tensor.is_contiguous() else in_storage_order(tensor)
    return list(torch.aminmax(tensor)) if tensor.is_contiguous() else [tensor.amin(), tensor.amax()]  # no copy


def census(tensor: Tensor, dim: int | tuple[()] = ()) -> list[Tensor]:
    """The finite minimum and maximum, and the count of each kind, through one temporary."""
    scratch = tensor.nan_to_num(inf, inf, inf)
    return [
        scratch.amin(dim),
        torch.nan_to_num(tensor, -inf, -inf, -inf, out=scratch).amax(dim),
        torch.ne(tensor, tensor, out=scratch).sum(dim, dtype=torch.float32),
        torch.eq(tensor, inf, out=scratch).sum(dim, dtype=torch.float32),
        torch.eq(tensor, -inf, out=scratch).sum(dim, dtype=torch.float32),
    ]


def census_on_host(tensor: Tensor, room: int) -> list[float]:
    """The census of each piece in turn. It needs no memory on the tensor's device."""
    figures: list[float] = []
    for piece in pieces(tensor, room):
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
    """A plain sum would first copy it to int64."""
    return mask.half().sum(dim, dtype=torch.float32)


def kind_masks(tensor: Tensor) -> Tensor:
    """Where each of KINDS is, along a new first dimension."""
    if tensor.is_complex():
        return kind_masks(tensor.real) | kind_masks(tensor.imag)
    return torch.stack([tensor != tensor, tensor == inf, tensor == -inf])
