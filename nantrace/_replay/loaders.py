"""Finds which items of a dataset a batch contains.

A batch may be prefetched, moved or cast before it is used, so it is recognized by a few of its values.
"""

import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate

from .._data.failures import Guard
from .._data.findings import Items
from .._data.weak import WeakMap
from .._hooks import table
from .._hooks.events import call_unrecorded, this_thread
from .._torch import private
from .._torch.devices import is_capturing
from .._torch.patching import Shared
from .templates import tensors_within

_BATCHES, _TENSORS = 512, 6  # how many are remembered, and how many tensors of each
_VALUES_ALONG = {2: 32, 3: 6}  # each dimension, by their number. With more, it is 3.


class _Delivery(NamedTuple):
    indices: Any
    fingerprints: list[tuple[torch.Size, Tensor]]
    subsets: list[Any]  # the indices of each Subset that the data set lies in, the outermost first
    by_default_collate: bool


_deliveries: deque[_Delivery] = deque(maxlen=_BATCHES)
_on_order: WeakMap[Any, deque[Any]] = WeakMap()  # workers prefetch
_guard = Guard()


def _install(undo: ExitStack) -> None:
    table.install(undo, "loaders", sys.modules[__name__])
    undo.callback(_deliveries.clear)


_patches = Shared(_install)


def hook_loaders(undo: ExitStack) -> None:
    _patches.use(undo)


def next_index(original: Callable[..., Any], iterator: Any, /) -> Any:
    indices = original(iterator)
    if private.loader_behind(iterator).workers:
        if (ordered := _on_order.get(iterator)) is not None:
            ordered.append(indices)
    else:
        _on_order[iterator] = deque([indices])
    return indices


def reset(original: Callable[..., Any], iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
    _on_order[iterator] = deque(maxlen=_BATCHES)
    return original(iterator, *args, **kwargs)


def next_batch(original: Callable[..., Any], iterator: Any, /) -> Any:
    if this_thread.recorder is not None:
        this_thread.recorder.before_next_batch()
    return call_unrecorded(_next_batch, original, iterator)


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    try:
        batch = original(iterator)
    finally:
        ordered = _on_order.get(iterator)
        indices = ordered.popleft() if ordered else None
    with _guard("record a batch's indices"):
        loader = private.loader_behind(iterator)
        if loader.is_indexed and isinstance(indices, (list, tuple)) and not is_capturing():
            rows = [t for t in tensors_within(batch) if _is_plain(t) and t.shape[:1] == (len(indices),)]
            with private.Quiet():
                fingerprints = [(tensor.shape, _fingerprint(tensor).clone()) for tensor in rows[:_TENSORS]]
            default = loader.collate is default_collate
            _deliveries.append(_Delivery(indices[:], fingerprints, _subsets_of(loader.dataset), default))
    return batch


def _subsets_of(dataset: Any) -> list[Any]:
    return [dataset.indices, *_subsets_of(dataset.dataset)] if isinstance(dataset, Subset) else []


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _fingerprint(tensor: Tensor) -> Tensor:
    count = _VALUES_ALONG.get(tensor.dim(), 3)
    spread = [slice(size // (2 * count), None, max(1, size // count)) for size in tensor.shape[1:]]
    return tensor.detach()[(slice(None), *spread)]


def _holding(tensor: Tensor) -> list[_Delivery]:
    if not _is_plain(tensor) or not tensor.dim():
        return []
    own = _fingerprint(tensor).cpu()

    def is_alike(shape: torch.Size, fingerprint: Tensor) -> bool:
        return shape == tensor.shape and torch.allclose(fingerprint.to(own), own, rtol=0, atol=0, equal_nan=True)

    return [each for each in list(_deliveries) if any(is_alike(*pair) for pair in each.fingerprints)]


def items_in(tensor: Tensor, beside: list[Tensor]) -> Items | None:
    """Returns the tensor's dataset items, if exactly one batch of a loader contained it.

    The tensors `beside` it help to distinguish two that look alike.
    """
    found = _holding(tensor)
    for other in beside:
        if len({repr(each.indices) for each in found}) > 1:
            also = set(map(id, _holding(other)))
            found = [each for each in found if id(each) in also] or found
    if len({repr(each.indices) for each in found}) != 1:
        return None
    indices, _, subsets, by_default_collate = found[-1]
    whole = indices
    for subset in subsets:
        whole = [subset[index] for index in whole]
    return Items(_plain(indices), _plain(whole) if subsets else None, by_default_collate)


def _plain(indices: Any) -> tuple[Any, ...]:
    return tuple(int(index) if hasattr(index, "__index__") else repr(index) for index in indices)
