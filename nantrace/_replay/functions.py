"""Classifies a torch function, as far as that is possible before it runs."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data import ops
from .._torch import private
from .entries import Role

_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__format__", "__repr__"}
_TESTS = {"isnan", "isinf", "isfinite", "isposinf", "isneginf", "lt", "le", "gt", "ge", "eq", "ne"}
_TESTS |= {"__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"}
_WRITES = {"__set__", "__delete__", "__setitem__", "__setstate__", "retain_grad"}
_WRITES |= {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}
_COPIES = {"to", "cpu", "cuda", "xpu", "pin_memory", "contiguous", "clone", "detach", "tensor", "as_tensor", "asarray"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_PICKS = {"__getitem__", "index_select", "narrow", "select", "split", "chunk", "unbind", "stack", "cat"}
_CASTS = {"float", "half", "bfloat16", "double", "long", "int", "bool", "type", "type_as"}
_REDUCTIONS = {"amax", "amin", "max", "min", "mean", "norm", "normalize", "std", "sum", "var"}
_OPERATORS = {f"__{name}__" for name in "rsub rdiv rtruediv pow rpow".split()}
_NOT_RECORDED = {
    "share_memory_",
    "record_stream",
    "__deepcopy__",
    "__reduce_ex__",
    "register_post_accumulate_grad_hook",
}
_NOT_RECORDED |= {"_set_grad_enabled"}
_POINT_TO_POINT = {"send", "isend", "recv", "irecv"}  # A send changes nothing, and a patch tells of a receive.
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad, private.start_backward)


class Traits(NamedTuple):
    role: Role | None  # None if it is left out of the outline
    only_computes: bool  # as most do: and it has nothing to do with `.grad` or hooks
    draws: bool  # random numbers
    allocates: bool  # and leaves the values as the memory had them
    moves: bool  # every value of its result is one of its operands', unless it changes the dtype
    looks_up: bool  # rows of its first operand, by an index
    keeps_rows: bool  # if its result is as long as its operand, each row stays where it was
    is_pointwise: bool
    tests: bool  # it may be how a script tells a NaN
    touches_gradient: bool
    adds_hook: bool
    makes_a_leaf: bool  # it sets `requires_grad`


@functools.lru_cache(maxsize=4096)
def traits_of(function: Callable[..., Any]) -> Traits:
    name = getattr(function, "__name__", "")
    tags = private.tags_of(function)
    role = _role_of(function, name)
    draws = torch.Tag.nondeterministic_seeded in tags or _may_call_a_random_op(function)
    owner = getattr(function, "__self__", None)  # of a property's getter or setter
    touches_gradient, adds_hook = owner is Tensor.grad, function is Tensor.register_hook
    return Traits(
        role=role,
        only_computes=role is Role.COMPUTES and not (touches_gradient or adds_hook),
        draws=draws,
        allocates=name in ops.UNINITIALISED,
        moves=name in _COPIES | _RESHAPES | _PICKS,
        looks_up=name in ("__getitem__", "index_select"),
        keeps_rows=name in _COPIES | _RESHAPES | _CASTS | _OPERATORS | _REDUCTIONS or torch.Tag.pointwise in tags,
        is_pointwise=name in _OPERATORS or torch.Tag.pointwise in tags,
        tests=name in _TESTS,
        touches_gradient=touches_gradient,
        adds_hook=adds_hook,
        makes_a_leaf=name == "requires_grad_" or (name == "__set__" and owner is Tensor.requires_grad),
    )


def _may_call_a_random_op(function: Callable[..., Any]) -> bool:
    """Returns whether a Python function may use random numbers.

    Torch's own functions are judged by the names in their code. Any other function may.
    """
    if not isinstance(function, FunctionType):
        return False
    if function.__module__.partition(".")[0] != "torch":
        return True
    found = [function]
    for each in found:
        names = each.__code__.co_names
        if any(map(_is_a_random_op, names)):
            return True
        within_reach = (*map(each.__globals__.get, names), *inspect.getclosurevars(each).nonlocals.values())
        found += {other for other in within_reach if isinstance(other, FunctionType) and other not in found}
    return False


@functools.cache
def _is_a_random_op(name: str) -> bool:
    return torch.Tag.nondeterministic_seeded in private.tags_of_op(name)


def _role_of(function: Callable[..., Any], name: str) -> Role | None:
    if name in _NOT_RECORDED:
        return None
    if function in _BACKWARD:
        return Role.BACKWARD
    if private.is_collective(function):
        return None if name in _POINT_TO_POINT else Role.COLLECTIVE
    if name in _READS:
        return Role.READS
    in_place = name.endswith("_") and not name.endswith("__")  # torch's own convention
    if in_place or name in _WRITES or private.declares_a_write(function):
        return Role.WRITES
    return Role.COMPUTES
