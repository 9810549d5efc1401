"""Lets fp32 and half-precision tensors meet in one op, as they do around a kept module of a `.half()` model."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch import private
from .._torch.containers import map_tensors

HALF = (torch.float16, torch.bfloat16)
# Functions that refuse a mixture of fp32 and half operands. Any other is given one more try if it does so.
_NORMS = frozenset({"layer_norm", "group_norm", "batch_norm", "instance_norm", "rms_norm"})
_STRICT = _NORMS | frozenset(
    """linear bilinear matmul __matmul__ mm bmm mv dot addmm baddbmm einsum conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d prelu
    scaled_dot_product_attention multi_head_attention_forward lstm_cell gru_cell""".split()
)
# The compiler cannot read a builtin's name.
_NAMES = {getattr(o, name): name for o in (torch, nn.functional, Tensor) for name in _STRICT if hasattr(o, name)}
_scope = threading.local()


@contextmanager
def one_mode(wide: bool) -> Iterator[None]:
    """Shares one mode among nested modules. A mode for each module would add overhead to every op."""
    with ExitStack() as stack:
        mode = getattr(_scope, "mode", None)
        if mode is None:
            stack.callback(setattr, _scope, "mode", None)
            mode = _scope.mode = stack.enter_context(MixedOperands(wide))
        stack.callback(setattr, mode, "wide", mode.wide)
        mode.wide = mode.wide or wide
        yield


class MixedOperands(TorchFunctionMode):
    """Casts mixed fp32 and half operands to one dtype: fp32 inside a kept module, and half outside."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _NAMES.get(func, "") if torch.compiler.is_compiling() else getattr(func, "__name__", "")
        if name not in _STRICT:
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                if _half_beside_fp32(args, kwargs) is None:
                    raise
        half = _half_beside_fp32(args, kwargs)
        if name in _NORMS and args and args[0].dtype is half and not self.wide:
            half = None  # fp32 weights with a half input are a mixture that norms support
        if half is not None:
            sources: tuple[torch.dtype, ...]
            sources, target = (HALF, torch.float32) if self.wide else ((torch.float32,), half)
            # An op that writes to its first argument must get that very tensor.
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                sources, target = (torch.float32, *HALF), args[0].dtype
            args, kwargs = cast((args, kwargs), sources, target)
        return func(*args, **kwargs)


def _half_beside_fp32(args: Any, kwargs: Any) -> torch.dtype | None:
    dtypes = [arg.dtype for arg in private.pytree_leaves((args, kwargs)) if isinstance(arg, Tensor)]
    halves = [dtype for dtype in HALF if dtype in dtypes]
    return halves[0] if halves and torch.float32 in dtypes else None


def cast(value: Any, sources: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    """Containers with nothing to cast stay the same objects, since the module may fill them in."""
    walk = private.pytree_map if torch.compiler.is_compiling() else map_tensors
    return walk(value, lambda tensor: tensor.to(target) if tensor.dtype in sources else tensor)
