"""Keeps a run learning: applies a proven precision fix to the live model, and counts the steps that are dropped."""

from typing import Any

from torch import Tensor

from .._rerun import keep_fp32, names_to_paste
from .._torch import private
from .._torch.model import Model, ModelIndex
from .._wording import rescue

_STEPS_LISTED = 8


class Rescue:
    def __init__(self) -> None:
        self._pasted: dict[str, list[str]] = {}
        self._first_dropped: list[int] = []
        self._dropped = 0

    def apply(self, model: Model, modules: list[str], scaler: Any, scale: float | None) -> float | None:
        """For good. Returns the scaler's new scale, if that had to come down."""
        known = ModelIndex(model).modules
        modules = [name for name in modules if name in known]
        keep_fp32(model, modules)
        for variable, names in names_to_paste(model, modules).items():
            self._pasted[variable] = list(dict.fromkeys(self._pasted.get(variable, []) + names))
        current = private.scale_of(scaler) if scaler else None
        if scale is None or not isinstance(current, Tensor) or scale >= float(current):
            return None
        current.fill_(scale)
        return scale

    def note_dropped(self, step: int) -> None:
        self._dropped += 1
        if len(self._first_dropped) < _STEPS_LISTED:
            self._first_dropped.append(step)

    def summary(self) -> str | None:
        if not self._pasted and not self._dropped:
            return None
        return rescue.summary(self._pasted, self._first_dropped, self._dropped)
