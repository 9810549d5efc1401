"""Replaces an op that has no fp32 kernel, or whose discrete part must stay as it was recorded."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._data import ops
from ..._torch.opinfo import OpInfo

Replacement = tuple[Callable[..., Any] | None, Any, dict[str, Any]]


def named_arguments(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**op.defaults, **dict(zip(op.argument_names, args)), **kwargs}


def _replaced(op: OpInfo, args: Any, kwargs: dict[str, Any], name: str, value: Any) -> tuple[Any, dict[str, Any]]:
    at = op.argument_names.index(name)
    return ((*args[:at], value, *args[at + 1 :]), kwargs) if at < len(args) else (args, {**kwargs, name: value})


def _dropout_argument(op: OpInfo) -> str | None:
    if op.attention or op.base.removesuffix("_backward") in ops.RECURRENT:
        return next((name for name in ("dropout_p", "dropout") if name in op.argument_names), None)
    return None


def is_fused_dropout(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether the op has dropout inside it.

    Its mask never leaves the kernel, so no other kernel could use the same one.
    """
    name = _dropout_argument(op)
    return name is not None and bool(named_arguments(op, args, kwargs)[name])


def without_dropout(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return _replaced(op, args, kwargs, _dropout_argument(op) or "", 0.0)


def stand_in_for(op: OpInfo, args: Any, kwargs: dict[str, Any], result: Any) -> Replacement:
    if not op.aten:
        return op.func, args, kwargs
    if op.attention and not args[0].is_cpu:
        given = named_arguments(op, args, kwargs)
        mask = given.get("attn_mask", given.get("attn_bias"))
        operands = given["query"], given["key"], given["value"], mask, given["is_causal"], given["scale"]
        return (_attend, operands, {}) if op.base in ops.ATTENTION else (_attend_backward, (args[0], *operands), {})
    if op.base == "native_dropout":
        _, share, training = args
        scale = 1.0 if training is False else 1 / (1 - share) if share < 1 else 0.0
        return _masked, (args[0], result[1].clone(), scale), {}
    if op.name == "threshold_backward" and not kwargs:
        return _masked, (args[0], args[1] > args[2], 1.0), {}
    if op.base in ops.KINKS:
        return op.func, (args[0], args[1].clone(), *args[2:]), kwargs
    if "half_to_float" in op.argument_names:
        return op.func, *_replaced(op, args, kwargs, "half_to_float", False)
    return op.func, args, kwargs


def _masked(values: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (values * mask).mul_(scale)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    grouped = query.size(-3) != key.size(-3)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def _attend_backward(gradient: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    inputs = [None if tensor is None else tensor.detach().requires_grad_() for tensor in operands[:4]]
    with torch.enable_grad():
        output = _attend(*inputs, *operands[4:])  # type: ignore[arg-type]
    return torch.autograd.grad(output, [tensor for tensor in inputs if tensor is not None], gradient)
