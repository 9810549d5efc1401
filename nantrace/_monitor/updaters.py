"""Describes the ways in which gradients become an update: how each treats inf or NaN, and how to skip it."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._data.failures import Attempt
from .._hooks.updates import hide_step_from
from .._measure import non_finite
from .._policy import Update
from .._torch import private
from .._torch.deepspeed import Engine, own_part
from .._torch.model import gradient_of, state_of
from .._torch.tensors import PLAIN, is_readable, local

MAX_BACKUP_BYTES = 2 << 30
# A line search may reject a point whose gradient is not finite, and the sign of a NaN is 0.
_SURVIVE_A_NAN = (torch.optim.LBFGS, torch.optim.Rprop)


@dataclass(eq=False, slots=True)
class Updater:
    """The code that applies the gradients. With no optimizer, the update is hand-written or there is none."""

    weights: list[Tensor]
    optimizer: Any = None
    scaler: Any = None
    engine: Engine | None = None  # DeepSpeed's, which then also stands for the optimizer
    has_run: bool = False  # the update was made before the step could be checked
    _hidden: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # weights, and the gradients taken from them

    def effect(self) -> Update:
        """Returns what the update does with non-finite gradients. It may sync."""
        if self.engine is not None:
            if self.scaler is not None:
                return Update.SKIPS
            return Update.UNKNOWN if self.engine.may_skip else Update.APPLIES
        if self.scaler is not None and self.optimizer is not None:
            if not private.has_found_no_inf(self.scaler, self.optimizer):
                return Update.SKIPS
        return Update.APPLIES if _is_torchs_own(self.optimizer) else Update.UNKNOWN

    @property
    def can_be_bypassed(self) -> bool:
        """Returns whether the update is known to ignore a weight with no gradient. Other code may expect one."""
        return self.optimizer is not None and (self.scaler is not None or _is_torchs_own(self.optimizer))

    @property
    def has_its_own_step(self) -> bool:
        """Returns whether the optimizer's step is not torch's code."""
        return isinstance(self.optimizer, torch.optim.Optimizer) and not _has_torchs_step(self.optimizer)

    def drop(self, others: list[Tensor]) -> None:
        """Zeroes the gradients, also of the `others`. If it can be bypassed, its own are hidden until `end`."""
        with torch.no_grad():
            for weight in (*self.weights, *others):
                if (gradient := gradient_of(weight)) is not None:
                    gradient.zero_()
        if self.can_be_bypassed:
            self._hidden = [(weight, weight.grad) for weight in self.weights if weight.grad is not None]
            for weight, _ in self._hidden:
                weight.grad = None
            if self.scaler is not None:
                hide_step_from(self.scaler)

    def end(self) -> None:
        """Gives hidden gradients back, since the script may read them after the update."""
        while self._hidden:
            weight, gradient = self._hidden.pop()
            weight.grad = gradient


def _is_torchs_own(optimizer: Any) -> bool:
    """Returns whether the unmodified step of one of torch's optimizers is sure to apply whatever gradients it finds."""
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, _SURVIVE_A_NAN):
        return False
    if private.has_hooks_before_step(optimizer) or getattr(optimizer, "found_inf", None) is not None:
        return False
    return _has_torchs_step(optimizer)


def _has_torchs_step(optimizer: Any) -> bool:
    return inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim.")


class Backup:
    """A copy, on the host, of finite weights and of their optimizer's state."""

    def __init__(self, weights: list[Tensor], optimizer: Any) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._optimizer = optimizer
        self._state = {weight: _shallow_copy(state) for weight, state in _state_by_weight(optimizer).items()}
        self.is_whole = self._copy(weights)
        if not (self.is_whole and self._copy([tensor for _, _, tensor in state_of(optimizer)])):
            self._optimizer = None

    def _copy(self, tensors: list[Tensor]) -> bool:
        """Copies all of them, or none if they do not fit."""
        with Attempt(), private.Quiet():
            parts = [(tensor, part) for tensor in tensors if (part := local(tensor)) is not None and is_readable(part)]
            held = sum(copy.nbytes for _, copy in self._copies)
            if held + sum(part.nbytes for _, part in parts) <= MAX_BACKUP_BYTES:
                self._copies += [(tensor, part.to("cpu", copy=True)) for tensor, part in parts]
                return True
        return False

    def restore(self) -> bool:
        """Puts it all back. Returns whether the weights are as they were."""
        with Attempt() as attempt, private.Quiet():
            for tensor, copy in self._copies:
                if (part := local(tensor)) is not None:
                    part.copy_(copy)
            state = _state_by_weight(self._optimizer)
            for weight in list(state):
                state[weight].clear()
                state[weight].update(self._state.get(weight, {}))
        return self.is_whole and not attempt.kind


def _shallow_copy(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value[:] if type(value) is list else value for name, value in state.items()}


def _state_by_weight(optimizer: Any) -> dict[Any, dict[str, Any]]:
    return {key: state for key, state in getattr(optimizer, "state", {}).items() if isinstance(state, dict)}


def with_nan(tensors: list[Tensor]) -> list[Tensor]:
    """Returns the tensors that contain a NaN. Unlike an infinity, a NaN is never a mask."""
    with private.Quiet():
        parts = ((tensor, local(own_part(tensor))) for tensor in non_finite(tensors))
        return [tensor for tensor, part in parts if part is None or part.isnan().any()]


def written_by_an_update(weights: list[Tensor]) -> list[tuple[Tensor, Tensor | None]]:
    """Returns each weight that has a gradient, with the gradient's rows if it is sparse."""
    found = []
    for weight in weights:
        if weight.is_leaf and (gradient := weight.grad) is not None:
            has_rows = gradient.is_sparse and type(weight) in PLAIN and not weight.is_sparse and gradient.sparse_dim()
            found.append((weight, private.sparse_rows(gradient) if has_rows else None))
    return found
