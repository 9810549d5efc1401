"""Counts the discrete choices that flip, such as top-k routing, because pinning hides them from the gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._data import ops
from ..._data.comparison import TIE
from ..._torch.opinfo import OpInfo
from .stand_ins import named_arguments

_THRESHOLDS, _RAREST = ("gt", "ge", "lt", "le"), 100


def is_choice(op: OpInfo) -> bool:
    return op.aten and (op.cast or op.base in ops.RANKS | ops.STAIRS | ops.DECIDES)


class Choice(NamedTuple):
    """What an op was given, and what it chose."""

    op: OpInfo
    args: Any
    kwargs: dict[str, Any]
    chosen: Tensor

    def flips_in(self, other: Tensor) -> tuple[int, int]:
        """Returns how many of the other choices differ from these without being a near tie, and out of how many."""
        size = self.chosen.numel()
        if self.op.base in _THRESHOLDS:  # a mask that keeps few is judged by those few
            kept = int(self.chosen.sum())
            size = max(min(kept, size - kept), size // _RAREST, 1)
        return min(int(self._differs_from(other).sum()), size), size

    def _differs_from(self, other: Tensor) -> Tensor:
        if self.op.base in _THRESHOLDS:
            margin = (self.args[0] - self.args[1]).float().nan_to_num(0.0, 0.0, 0.0)
            return (self.chosen != other) & (margin.abs() > TIE * margin.std(correction=0))
        if self.op.base in ops.RANKS:
            scores, dim = self._scores()
            best, taken = self._picked(self.chosen), self._picked(other)
            if self.op.base == "topk":  # the order among those chosen is no choice
                best, taken = best.sort(dim).values, taken.sort(dim).values
            finite = scores.where(scores.isfinite(), torch.nan) if scores.is_floating_point() else scores.float()
            spread = (finite - finite.nanmean(dim, keepdim=True)).square().nanmean(dim, keepdim=True).sqrt()
            return (best - taken).abs() > TIE * spread
        if self.op.base in ops.STAIRS:
            return (self.chosen - other).abs() > TIE * self.chosen.float().std(correction=0)
        return self.chosen != other

    def values_at(self, indices: Tensor) -> Tensor:
        """Returns the values that a ranking op would have returned with these indices."""
        return self._picked(indices).reshape(indices.shape)

    def _scores(self) -> tuple[Tensor, int]:
        scores, dim = self.args[0], named_arguments(self.op, self.args, self.kwargs)["dim"]
        return (scores.flatten(), 0) if dim is None or not scores.dim() else (scores, dim)

    def _picked(self, indices: Tensor) -> Tensor:
        scores, dim = self._scores()
        shape = list(scores.shape)
        shape[dim] = -1
        return scores.gather(dim, indices.reshape(shape))
