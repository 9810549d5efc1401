"""Makes linalg ops use the same routines under a dispatch mode as without one.

Under any dispatch mode, torch computes singular vectors and eigenvectors even if only the values are wanted. That takes
another routine, whose values differ in their last bits.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import private
from .patching import Shared
from .tensors import PLAIN


def keep_linalg_exact(undo: ExitStack) -> None:
    _kernels.use(undo)


def _install(undo: ExitStack) -> None:
    library = undo.enter_context(private.scoped_library("aten", "IMPL"))
    for name, values_only in private.VALUES_ONLY.items():
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(name, partial(_kernel, getattr(torch.ops.aten, name).default, values_only), key)


_kernels = Shared(_install)


def _kernel(op: Any, values_only: Callable[..., Tensor], matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
    has_a_gradient = matrix.requires_grad and torch.is_grad_enabled()
    if has_a_gradient or type(matrix) not in PLAIN or forward_ad.unpack_dual(matrix).tangent is not None:
        return op.decompose(matrix, *args, **kwargs)
    if private.is_functorch_wrapper(matrix) or matrix.is_meta:
        return op.decompose(matrix, *args, **kwargs)
    return values_only(matrix, *args, **kwargs)
