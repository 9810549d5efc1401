"""Finds what overflowed inside a fused attention kernel. It has no wider form, so its bad heads are recomputed."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._data import ops
from ...._data.formats import FP32, format_of
from ...._measure import Asking
from ...._torch.devices import widest_float
from ...._torch.tensors import dtype_name
from ..invocation import Invocation, Operand

_MOST_SCORES = 1 << 22  # worked out at a time
_MOST_HEADS = 64


class Inside(NamedTuple):
    peak: float  # of the true result; or of a value on the way to it, if that does not fit where the kernel keeps it
    masked_row: bool


def mask_of(invocation: Invocation) -> Operand | None:
    return invocation.named.get("attn_bias") or invocation.named.get("attn_mask")


def look_inside(invocation: Invocation, output: Operand) -> Asking[Inside | None]:
    named = invocation.named
    wanted = [named["query"], named["key"], named["value"], invocation.args[0], mask_of(invocation), output]
    tensors = [operand.get() for operand in wanted if operand]
    if not invocation.is_rerunnable or any(tensor is None for tensor in tensors) or named["query"].view.dim() != 4:
        return None
    heads = _Heads(*(operand and operand.get() for operand in wanted))
    seen = heads.work_out(
        named.get("scale"), bool(named.get("is_causal")), invocation.op.base in ops.ATTENTION_BACKWARD
    )
    results = seen.results.get(output.key or 0, seen.slopes)
    asked = (results, seen.slopes or results, seen.scores, seen.empty_rows)
    peak, slope_peak, score_peak, masked_row = yield [torch.stack(each).amax() for each in asked]
    # The scores are kept in fp32, but their gradient is rounded to the operands' dtype.
    inner = ((score_peak, FP32.largest), (slope_peak, format_of(dtype_name(named["query"].dtype)).largest))
    return Inside(max([peak, *(size for size, limit in inner if size > limit)]), bool(masked_row))


class _AttentionPeaks(NamedTuple):
    """The peaks inside attention, one for each block of rows."""

    results: dict[int | str, list[Tensor]]  # by the position of the kernel's output
    slopes: list[Tensor]  # the gradient of the scores
    scores: list[Tensor]
    empty_rows: list[Tensor]


class _Heads:
    """The heads in which the result is not finite, as many as are cheap to recompute."""

    def __init__(self, query: Any, key: Any, value: Any, gradient: Any, mask: Any, result: Any) -> None:
        batch, heads, length, _ = query.shape
        self.groups = groups = key.size(1)
        self.mask = None if mask is None else mask.expand(batch, heads, length, key.size(2))
        by_group = result.unflatten(1, (groups, -1)) if result.size(1) % groups == 0 else result[:, None]
        guilt = ~(by_group.amax((2, 3, 4)).float() / 2 - by_group.amin((2, 3, 4)).float() / 2).isfinite()
        scores_each = heads // groups * length * key.size(2)
        count = min(batch * groups, _MOST_HEADS, max(1, _MOST_SCORES // scores_each))
        self.chosen = guilt.expand(batch, groups).flatten().float().topk(count).indices
        self.rows_at_a_time = max(1, length * _MOST_SCORES // scores_each)
        self.operands = [self._pick(each).to(widest_float(query.device)) for each in (query, key, value, gradient)]

    def _pick(self, tensor: Tensor) -> Tensor:
        """Returns the chosen heads, with the dimensions (group, head in the group, row, column)."""
        return tensor.unflatten(1, (self.groups, -1))[self.chosen // self.groups, self.chosen % self.groups]

    def _masked(self, scores: Tensor, rows: slice, is_causal: bool) -> Tensor:
        if self.mask is not None:
            bias = self._pick(self.mask[:, :, rows])
            scores = scores.masked_fill(~bias, -inf) if bias.dtype is torch.bool else scores + bias
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(rows.start + 1), -inf)
        return scores

    def work_out(self, scale: float | None, is_causal: bool, backward: bool) -> _AttentionPeaks:
        q, k, v, gradient = self.operands
        scale = scale or q.size(3) ** -0.5
        peaks = _AttentionPeaks({0: []}, [], [], [])
        for_keys, for_values = torch.zeros_like(k), torch.zeros_like(v)
        for start in range(0, q.size(2), self.rows_at_a_time):
            rows = slice(start, start + self.rows_at_a_time)
            scores = q[:, :, rows] @ k.mT * scale
            peaks.scores.append(scores.abs().amax())
            scores = self._masked(scores, rows, is_causal)
            empty = scores.amax(3, keepdim=True) == -inf
            peaks.empty_rows.append(empty.any())
            weights = scores.softmax(3).masked_fill(empty, 0.0)
            if not backward:
                peaks.results[0].append((weights @ v).abs().amax())
                continue
            by_weight = gradient[:, :, rows] @ v.mT
            slope = weights * (by_weight - (weights * by_weight).sum(3, keepdim=True))
            peaks.slopes.append(slope.abs().amax())
            peaks.results[0].append((slope @ k * scale).abs().amax())
            for_keys += (slope.mT @ q[:, :, rows]).sum(1, keepdim=True) * scale
            for_values += (weights.mT @ gradient[:, :, rows]).sum(1, keepdim=True)
        if backward:
            peaks.results.update({1: [for_keys.abs().amax()], 2: [for_values.abs().amax()]})
        return peaks
