"""A closer look at an op whose output is not finite: element by element, and run again in a wider dtype."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._formats import format_of
from .._record import KINDS, Evidence
from .steps import Operand, Step, returned
from .tensors import dtype_name, is_float

Change = Callable[[Operand, Tensor], Tensor]
_HARMLESS_MASK = -1e4


def rerun(step: Step, output: Operand, dtype: torch.dtype, change: Change | None = None) -> Tensor | None:
    """That output of the op, from copies of its operands in `dtype`. None if it cannot safely be run again."""
    op = step.op
    tensors = [operand.get() for operand in step.inputs]
    if not step.ordinary or op.higher_order or any(t is None for t in tensors):
        return None
    devices = {t.device for t in tensors if t is not None and not t.is_cpu}
    # A custom device kernel may not check its dtypes, and a fault in it would take the process down.
    if not op.aten and (devices or op.writes):
        return None
    copies: dict[Operand, Tensor] = {}

    def widen(arg: Any) -> Any:
        if isinstance(arg, torch.dtype):
            return torch.promote_types(dtype, arg) if arg.is_complex else dtype if arg.is_floating_point else arg
        if isinstance(arg, torch.Generator):
            return arg.clone_state()
        if not isinstance(arg, Operand):
            return arg
        tensor = arg.get()
        if tensor is None:  # only a destination can be missing here
            tensor = output.get()
        assert tensor is not None
        wide = torch.promote_types(dtype, tensor.dtype) if tensor.is_complex() else dtype
        tensor = tensor.to(wide if is_float(tensor) else tensor.dtype, copy=arg.key in op.writes or op.batch_norm)
        copies[arg] = change(arg, tensor) if change and arg.floating else tensor
        return copies[arg]

    kind = next((device.type for device in devices), "cuda")
    try:
        args = [list(map(widen, arg)) if isinstance(arg, list) else widen(arg) for arg in step.args]
        kwargs = {name: widen(arg) for name, arg in step.kwargs.items()}
        if op.base in _ops.SOFTMAXES and args[-1] is True:
            args[-1] = False  # half_to_float
        with torch.random.fork_rng(devices, enabled=op.random or not op.aten, device_type=kind):
            result = op.func(*args, **kwargs)
        wider = copies[output.replaces] if output.replaces else returned(op, result)[int(output.key or 0)]
    except Exception:  # no kernel for that dtype, or no memory for it: the cause stays unknown
        return None
    actual = output.get()
    return wider if actual is not None and wider.shape == actual.shape else None


def wider_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (torch.float32, torch.float64) if format_of(dtype_name(dtype)).largest < 1e6 else (torch.float64,)


def comparable(tensor: Tensor) -> Tensor:
    """fp8 has few kernels."""
    return tensor.float() if tensor.element_size() == 1 and tensor.is_floating_point() else tensor


def aligned(step: Step, output: Operand) -> dict[Operand, Tensor] | None:
    """Each float operand of a pointwise op at the output's shape, with 0 where the op does not select it."""
    result = output.get()
    if not step.op.pointwise or not step.ordinary or result is None:
        return None
    tensors = {}
    for operand in step.feeding(output):
        tensor = operand.get()
        if tensor is None:
            return None
        tensor = comparable(tensor).to(result.device)
        if step.op.base in ("where", "masked_fill"):
            selector = step.args[0 if step.op.base == "where" else 1].get()
            if selector is None:
                return None
            chosen = operand.key == (1 if step.op.base == "where" else 2)
            tensor = torch.where(selector if chosen else ~selector, tensor, 0.0)
        try:
            tensors[operand] = tensor.expand(result.shape)
        except RuntimeError:  # tagged pointwise, yet it reduces
            return None
    return tensors


def _codes(tensor: Tensor) -> Tensor:
    """0 for a finite element, else 1 + its index in KINDS."""
    if tensor.is_complex():
        return torch.maximum(_codes(tensor.real), _codes(tensor.imag))
    return tensor.isnan().to(torch.uint8) + (tensor == inf).to(torch.uint8) * 2 + (tensor == -inf).to(torch.uint8) * 3


def routes(result: Tensor, operand: Tensor) -> tuple[int, int, int]:
    """For each kind in the result, the kinds that this operand has at the same positions."""
    pairs = torch.bincount((_codes(comparable(result)) * 4 + _codes(operand)).flatten(), minlength=16).tolist()
    nan, positive, negative = (
        sum(kind for column, kind in enumerate(KINDS, 1) if pairs[4 * row + column]) for row in (1, 2, 3)
    )
    return nan, positive, negative


def fresh_positions(result: Tensor, operands: list[Tensor]) -> Tensor:
    """Where the result is non-finite although every operand is finite."""
    fresh = ~comparable(result).isfinite()
    for operand in operands:
        fresh &= operand.isfinite()
    return fresh


def kinds_at(result: Tensor, positions: Tensor) -> int:
    counts = torch.bincount((_codes(comparable(result)) * positions).flatten(), minlength=4).tolist()
    return sum(kind for kind, count in zip(KINDS, counts[1:]) if count)


def without_infinities(step: Step) -> Change:
    masked = _HARMLESS_MASK if _ops.takes_mask(step.op.base) else 0.0
    return lambda operand, tensor: tensor.nan_to_num(0.0, 0.0, masked)


def overflows_beside_infinity(step: Step, output: Operand) -> Tensor | None:
    """For an op that is not pointwise, where it would overflow even if its infinite operands were tame."""
    result = output.get()
    wider = rerun(step, output, wider_dtypes(output.dtype)[0], without_infinities(step))
    if result is None or wider is None:
        return None
    too_large = wider.isfinite() & (wider.abs() > format_of(dtype_name(output.dtype)).largest)
    return too_large & ~comparable(result).isfinite()


def gather_evidence(
    step: Step, output: Operand, fresh: Tensor | None, change: Change | None
) -> tuple[Evidence | None, Evidence | None]:
    """For the NaNs and for the infinities that the op made; at `fresh`, or wherever they are."""
    result = output.get()
    if result is None:
        return Evidence(), Evidence()
    result = comparable(result)
    reruns: dict[torch.dtype, Tensor | None] = {}

    def evidence(positions: Tensor) -> Evidence | None:
        positions = positions if fresh is None else positions & fresh
        if not positions.any():
            return None
        wider, magnitude, stubborn = None, None, positions
        for dtype in wider_dtypes(output.dtype):
            if dtype not in reruns:
                reruns[dtype] = rerun(step, output, dtype, change)
            if (again := reruns[dtype]) is None:
                break
            values = again[positions]
            if values.isfinite().all():
                wider, magnitude, stubborn = "finite", values.abs().max().item(), positions
                break
            wider, stubborn = "nan" if values.isnan().any() else "inf", positions & ~again.isfinite()
        unexplained = wider in ("nan", "inf") and not step.op.pointwise
        return Evidence(
            wider,
            magnitude,
            _sample(step, stubborn) if step.op.pointwise and step.ordinary else (),
            _nothing_to_average(step, result),
            unexplained and _needs_zeros(step, output, stubborn),
        )

    return evidence(result.isnan()), evidence(result.isinf())


def _sample(step: Step, positions: Tensor) -> tuple[float | None, ...]:
    at = tuple(torch.unravel_index(positions.flatten().to(torch.uint8).argmax(), positions.shape or (1,)))

    def pick(arg: Any) -> float | None:
        arg = arg[0] if isinstance(arg, list) and len(arg) == 1 else arg
        if not isinstance(arg, Operand):
            return float(arg) if type(arg) in (int, float) else None
        tensor = arg.get()
        if tensor is None:
            return None
        try:
            number = comparable(tensor).to(positions.device).expand(positions.shape or (1,))[at].item()
        except RuntimeError:
            return None
        return abs(number) if isinstance(number, complex) else float(number)

    return tuple(pick(arg) for arg in step.args)


def _nothing_to_average(step: Step, result: Tensor) -> bool:
    base = step.op.base
    if base in _ops.PICKS_TARGET:
        weight = step.outputs[1].get() if len(step.outputs) > 1 else None  # the total weight of the labels
        return weight is not None and not weight.any()
    if any(tensor is not None and not tensor.numel() for tensor in (o.get() for o in step.inputs if o.floating)):
        return result.numel() == 1 or base in _ops.AVERAGES
    data = step.inputs[0].get() if base in _ops.AVERAGES else None
    if data is None:
        return False
    correction = step.kwargs.get("correction") if base.startswith(("var", "std")) else 0
    return bool(data.numel() <= result.numel() * (1 if correction is None else correction))


def _needs_zeros(step: Step, output: Operand, positions: Tensor) -> bool:
    """Whether the result is finite once the operands' exact zeros are moved a little: a hidden division by zero."""

    def nudge(operand: Operand, tensor: Tensor) -> Tensor:
        ramp = torch.linspace(1e-3, 2e-3, tensor.numel(), dtype=tensor.dtype, device=tensor.device)
        return torch.where(tensor == 0, ramp.view(tensor.shape), tensor)

    nudged = rerun(step, output, torch.float64, nudge)
    return nudged is not None and bool(nudged[positions].isfinite().all())


def absorbing_changed_result(
    step: Step, output: Operand, overflowed: Operand, magnitude: float, exponential: bool
) -> bool:
    """Whether a finite output is wrong where `overflowed` is infinite, rather than the limit it saturates to."""
    result, operand = output.get(), overflowed.get()
    if result is None or operand is None or not step.op.pointwise or not step.ordinary:
        return False
    result = comparable(result)
    positions = comparable(operand).isinf().expand(result.shape) & result.isfinite()
    if not positions.any():
        return False
    if step.op.base in _ops.CLAMPS:
        # A bound near the format's limit is a guard against overflow, not a part of the function.
        return bool(result[positions].abs().max() > format_of(dtype_name(overflowed.dtype)).largest / 8)
    if step.op.base in ("rsqrt", "pow"):  # a normalisation: the tiny factor would have met a large value
        return True
    if step.op.base == "div" and not exponential:  # by a sum or a count, unlike a hand-written sigmoid
        return True

    def restore(which: Operand, tensor: Tensor) -> Tensor:
        return tensor.clamp(-magnitude, magnitude) if which is overflowed else tensor

    true = rerun(step, output, torch.float64, restore)
    if true is None:
        return False
    return bool(((true - result)[positions].abs() > 1e-3 + 1e-2 * true[positions].abs()).any())
