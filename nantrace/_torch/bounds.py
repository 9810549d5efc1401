"""Computes bounds on an op's result from the peaks of its operands. A result that is bounded needs no measuring."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from .._data import ops

SAFE = 1e37  # well inside fp32 and bf16
_SLACK = 2.0  # for rounding errors in a long sum

# From the arguments, and the peaks of the tensors and numbers among them.
Bound = Callable[[Sequence[Any], list[float]], float]


def _sum(args: Sequence[Any], peaks: list[float]) -> float:
    return peaks[0] * args[0].numel() * _SLACK


def _quotient(args: Sequence[Any], peaks: list[float]) -> float:
    return peaks[0] / abs(args[1]) if type(args[1]) in (int, float) and abs(args[1]) > 1 / SAFE else inf


def _power(args: Sequence[Any], peaks: list[float]) -> float:
    """Bounds a power with a small whole exponent. Any other exponent has a pole or a restricted domain."""
    whole = type(args[1]) in (int, float) and args[1] in (1, 2, 3)
    return max(peaks[0], 1.0) ** args[1] if whole and peaks[0] < SAFE else inf


def _plus_product(args: Sequence[Any], peaks: list[float]) -> float:
    return peaks[0] + peaks[1] * peaks[2] * max(peaks[3:], default=1.0) if peaks[1] * peaks[2] < SAFE else inf


# `mm` is left out: measuring it finds what an unseen kernel wrote to its operand, before its layer is blamed.
BOUNDS: dict[str, Bound] = {
    **dict.fromkeys(ops.SHRINKS, lambda args, peaks: max(peaks) if peaks else 1.0),
    **dict.fromkeys(
        ("sigmoid", "cos", "ones", "ones_like", "new_ones", "_softmax", "_safe_softmax"),
        lambda args, peaks: 1.0 if max(peaks, default=0.0) < inf else inf,
    ),
    **dict.fromkeys(("add", "sub"), lambda args, peaks: peaks[0] + peaks[1] * (peaks[2] if len(peaks) > 2 else 1.0)),
    **{"div": _quotient, "sum": _sum, "pow": _power, "addcmul": _plus_product},
    "mul": lambda args, peaks: peaks[0] * peaks[1],
    "bmm": lambda args, peaks: peaks[0] * peaks[1] * args[0].shape[-1] * _SLACK,
    "lerp": lambda args, peaks: (peaks[0] + peaks[1]) * (1 + peaks[2]),
    "mean": lambda args, peaks: peaks[0] if args[0].numel() and _sum(args, peaks) < SAFE else inf,
    "silu_backward": lambda args, peaks: 2 * peaks[0] if peaks[1] < inf else inf,
}
