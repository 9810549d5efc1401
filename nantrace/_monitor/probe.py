"""Samples the peaks of each module's output and gradient, and the largest attention logits."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._data.failures import Guard
from .._hooks.events import in_rerun, this_thread
from .._torch import private
from .._torch.patching import patch_unseen
from .._torch.tensors import plain_storage

_MOST_FIGURES = 4096
_CALLS_WITH_ATTENTION = 2  # of each outermost module. The patches for that cost more than a small module does.
_QUERIES, _KEYS = 32, 512  # of the first sample, from which a fused kernel's logits are worked out


class LayerProbe:
    """Measures the layers of one step. The results are tensors on the device, keyed by the module's id."""

    def __init__(self, guard: Guard) -> None:
        self.guard, self._thread = guard, threading.get_ident()
        self.peaks: list[tuple[int, Tensor]] = []
        self.gradients: list[tuple[int, Tensor]] = []
        self.attention: list[tuple[int, Tensor, Tensor]] = []  # the largest logit, and the sharpness
        self.outermost: dict[int, weakref.ref[nn.Module]] = {}
        self.calls: Counter[int] = Counter()  # in the order of the first calls
        self._running: list[int] = []
        self._takes_gradients = not private.is_autograd_compiled()  # which would trace the hooks

    def call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or not (self._running or self._is_a_training_pass()):
            return original(module, *args, **kwargs)
        if self._running:
            return self._observe(original, module, args, kwargs)
        with ExitStack() as undo:
            self.outermost[id(module)] = weakref.ref(module)
            if self.calls[id(module)] < _CALLS_WITH_ATTENTION:
                patch_unseen(undo, F, "scaled_dot_product_attention", self._fused_attention)
                for owner in (torch, Tensor):
                    patch_unseen(undo, owner, "softmax", self._softmax)
            return self._observe(original, module, args, kwargs)

    def _observe(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        key = id(module)
        self.calls[key] += 1
        try:
            self._running.append(key)
            result = original(module, *args, **kwargs)
        finally:
            self._running.pop()
        output = result[0] if type(result) is tuple and result else result
        try:
            with private.Quiet():
                if not self._can_read(output):
                    return result
                self.peaks.append((key, _peak_of(output)))
            with private.NoTorchFunction():  # with autograd on, since a view may have to make its node again
                if self._takes_gradients and (node := output.grad_fn) is not None:
                    # A hook on the tensor itself would raise a warning when the script saves that tensor.
                    node.register_prehook(partial(self._on_gradients, key, output.output_nr))
        except Exception as error:
            self.guard("measure a layer's largest value").caught(error)
        return result

    def _on_gradients(self, key: int, number: int, gradients: tuple[Tensor | None, ...]) -> None:
        if torch.compiler.is_compiling():  # compiled autograd was switched on after the forward pass
            return
        gradient = gradients[number]
        try:
            with private.Quiet():
                if gradient is not None and _is_plain(gradient) and len(self.gradients) < _MOST_FIGURES:
                    self.gradients.append((key, _peak_of(gradient)))
        except Exception as error:
            self.guard("measure a gradient's largest value").caught(error)

    def _is_a_training_pass(self) -> bool:
        is_out_of_reach = (
            this_thread.recorder is None or in_rerun() or private.current_node() or private.is_recording_a_graph()
        )
        return torch.is_grad_enabled() and not is_out_of_reach and len(self.peaks) < _MOST_FIGURES

    def _can_read(self, value: Any) -> bool:
        return threading.get_ident() == self._thread and _is_plain(value)

    def _softmax(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        weights = original(*args, **kwargs)
        scores: Any = args[0] if args else None
        if self._running and self._can_read(weights) and _looks_like_attention(weights) and self._can_read(scores):
            with self.guard("measure the attention logits"), private.Quiet():
                self._record_attention(scores[0], weights[0])
        return weights

    def _fused_attention(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        result = original(*args, **kwargs)
        given = dict(zip(("query", "key"), args), **kwargs)
        query, key = given["query"], given["key"]
        if self._running and self._can_read(query) and self._can_read(key) and query.dim() == key.dim() == 4:
            with self.guard("measure the attention logits"), private.Quiet():
                scores = _some_logits(query, key, given.get("scale"))
                self._record_attention(scores, torch.special.softmax(scores, -1))
        return result

    def _record_attention(self, scores: Tensor, weights: Tensor) -> None:
        self.attention.append((self._running[-1], scores.amax(), weights.amax(-1).float().mean()))


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor or private.is_recording_a_graph() or private.is_legacy_batched(value):
        return False
    storage = plain_storage(value)
    return storage is not None and storage.nbytes() > 0 and value.numel() > 0 and not value.is_meta


def _peak_of(tensor: Tensor) -> Tensor:
    """Returns the largest absolute value, without allocating anything of the tensor's size."""
    return torch.linalg.vector_norm(tensor, torch.inf)


def _some_logits(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    heads_to_a_key = max(query.size(1) // key.size(1), 1)  # more than one, in grouped-query attention
    queries = query[0, ::heads_to_a_key, -_QUERIES:].float()
    keys = key[0, :, -_KEYS:].float()
    return queries @ keys.mT * (scale or query.size(3) ** -0.5)


def _looks_like_attention(weights: Tensor) -> bool:
    """Returns whether the tensor has heads, or as many keys as queries. A softmax over classes has neither."""
    return weights.dim() == 4 or (weights.dim() == 3 and weights.size(1) == weights.size(2))
