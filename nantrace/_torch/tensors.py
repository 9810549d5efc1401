"""Finds the plain numbers inside unusual tensors, and where a tensor is in its storage."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._data.signals import reraise_if_from_a_handler
from . import private

PLAIN = (Tensor, torch.nn.Parameter)
REDUCIBLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})

Span = tuple[int, int]


def local(tensor: Tensor) -> Tensor | None:
    """Returns the strided tensor that holds this one's values in this process, or None if there is none to read."""
    if private.is_functorch_wrapper(tensor):
        tensor = private.unwrap_functorch(tensor)
    if type(tensor) not in PLAIN:
        if torch.nn.parameter.is_lazy(tensor) or holds_codes(tensor):
            return None
        if private.is_wrapper_subclass(type(tensor)):
            inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
            same = [part for part in inner if isinstance(part, Tensor) and part.dtype == tensor.dtype]
            return local(same[0]) if same else None
        if private.has_python_dispatch(tensor):
            return None
    if private.is_legacy_batched(tensor):
        return None
    if tensor.is_nested:
        return tensor.values()
    if tensor.layout is not torch.strided:
        return None if tensor.is_mkldnn else private.sparse_values(tensor)
    return None if tensor.is_quantized or is_packed(tensor.dtype) or private.is_zero_tensor(tensor) else tensor


def holds_codes(tensor: Tensor) -> bool:
    """Returns whether bitsandbytes stores 4-bit codes in this float tensor, for FSDP. Some would read as NaN."""
    return getattr(tensor, "bnb_quantized", False) is True


@functools.cache
def is_packed(dtype: torch.dtype) -> bool:
    """Returns whether this is a float format that cannot be cast, such as fp4. On a GPU, a cast fails an assert."""
    return dtype.is_floating_point and dtype not in REDUCIBLE and not dtype_name(dtype).startswith("float8")


def plain_storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """Returns the storage of an ordinary float tensor, without the cost of `local`."""
    if type(tensor) not in PLAIN or tensor.dtype not in REDUCIBLE or tensor.is_nested:
        return None
    try:
        odd = private.is_zero_tensor(tensor) or private.is_functorch_wrapper(tensor)
        return None if odd else tensor.untyped_storage()
    except RuntimeError as error:  # it is sparse
        reraise_if_from_a_handler(error)
        return None


def is_float(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating_point or dtype.is_complex


def local_float(tensor: Tensor) -> Tensor | None:
    inner = local(tensor)
    return inner if inner is not None and is_float(inner) else None


def real(tensor: Tensor) -> Tensor:
    """Returns the same numbers in a dtype that reductions accept. A complex value counts as its two parts."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.dtype in REDUCIBLE else tensor.float()


def in_storage_order(tensor: Tensor) -> Tensor:
    """Returns a view that reduces without being copied first, where the strides allow one."""
    strides = tensor.stride()
    if 0 not in strides and tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor.as_strided((tensor.numel(),), (1,))
    return tensor.permute(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def span_of(tensor: Tensor) -> Span | None:
    """Returns the bytes of its storage that a tensor can touch, or None for all of them."""
    if covers_storage(tensor):
        return None
    start, width = int(tensor.storage_offset()), tensor.element_size()
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start * width, (start + (length if tensor.numel() else 0)) * width


def overlap(a: Span | None, b: Span | None) -> bool:
    """Returns whether two spans overlap. None stands for the whole storage."""
    return a is None or b is None or (a[0] < b[1] and b[0] < a[1])


def covers_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and (tensor.is_contiguous() or 0 not in tensor.stride())


def is_readable(tensor: Tensor) -> bool:
    """Returns whether the tensor has memory. FSDP frees a storage by resizing it, and reading it then would crash."""
    return not tensor.is_meta and tensor.untyped_storage().nbytes() > 0


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autograd_nodes(roots: list[Any]) -> Iterator[Any]:
    """Yields each node that a backward pass from these tensors could run."""
    stack = [node for root in roots if (node := getattr(root, "grad_fn", None)) is not None]
    seen = set(stack)
    while stack:
        node = stack.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                stack.append(following)
