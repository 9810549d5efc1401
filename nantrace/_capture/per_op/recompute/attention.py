"""What overflowed inside a fused attention kernel? It has no wider form, so its guilty heads are worked out by hand."""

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
    named, backward = invocation.named, invocation.op.base in ops.ATTENTION_BACKWARD
    wanted = [named["query"], named["key"], named["value"], output, mask_of(invocation), invocation.args[0]]
    tensors: list[Any] = [operand and operand.get() for operand in wanted]
    if any(o and (t is None or not invocation.ordinary) for o, t in zip(wanted, tensors)) or tensors[0].dim() != 4:
        return None
    query, key, value, result, mask, gradient = tensors
    batch, heads, length, width = query.shape
    groups, scale = key.size(1), named.get("scale") or width**-0.5
    wide = widest_float(query.device)

    by_group = result.unflatten(1, (groups, -1)) if result.size(1) % groups == 0 else result[:, None]
    guilt = ~(by_group.amax((2, 3, 4)).float() / 2 - by_group.amin((2, 3, 4)).float() / 2).isfinite()
    scores_each = heads // groups * length * key.size(2)
    count = min(batch * groups, _MOST_HEADS, max(1, _MOST_SCORES // scores_each))
    chosen = guilt.expand(batch, groups).flatten().float().topk(count).indices

    def pick(tensor: Tensor) -> Tensor:
        """(group, head in it, row, column)"""
        return tensor.unflatten(1, (groups, -1))[chosen // groups, chosen % groups]

    q, k, v, g = (pick(tensor).to(wide) for tensor in (query, key, value, gradient))
    results, slopes, scores_seen, empty_rows = [], [], [], []
    for_keys, for_values = torch.zeros_like(k), torch.zeros_like(v)
    rows = max(1, length * _MOST_SCORES // scores_each)
    for start in range(0, length, rows):
        these = slice(start, start + rows)
        scores = q[:, :, these] @ k.mT * scale
        scores_seen.append(scores.abs().amax())
        if mask is not None:
            bias = pick(mask.expand(batch, heads, length, key.size(2))[:, :, these])
            scores = scores.masked_fill(~bias, -inf) if bias.dtype is torch.bool else scores + bias
        if named.get("is_causal"):
            scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(start + 1), -inf)
        empty = scores.amax(3, keepdim=True) == -inf
        empty_rows.append(empty.any())
        weights = scores.softmax(3).masked_fill(empty, 0.0)
        if not backward:
            results.append((weights @ v).abs().amax())
            continue
        by_weight = g[:, :, these] @ v.mT
        slope = weights * (by_weight - (weights * by_weight).sum(3, keepdim=True))
        slopes.append(slope.abs().amax())
        results.append((slope @ k * scale).abs().amax())
        for_keys += (slope.mT @ q[:, :, these]).sum(1, keepdim=True) * scale
        for_values += (weights.mT @ g[:, :, these]).sum(1, keepdim=True)
    if backward and output.key:
        results = [(for_keys if output.key == 1 else for_values).abs().amax()] if output.key in (1, 2) else slopes
    asked = (results, slopes or results, scores_seen, empty_rows)
    peak, slope_peak, score_peak, masked_row = yield [torch.stack(each).amax() for each in asked]
    # The scores are kept in fp32, but their gradient is rounded to the operands' dtype.
    inner = ((score_peak, FP32.largest), (slope_peak, format_of(dtype_name(query.dtype)).largest))
    return Inside(max([peak, *(size for size, limit in inner if size > limit)]), bool(masked_row))
