"""An inf in a second moment freezes its weight for good, and makes no NaN. It stays, so a rare look will do."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .checker import non_finite, state_of

_EVERY = 32  # steps


class _Checks(NamedTuple):
    sound_at: int  # the last step at which the state was known to be finite
    probed_at: int


class SpoiltState(NamedTuple):
    tensors: list[tuple[Tensor, str]]  # each as its weight and its key
    sound_at: int


class OptimizerStates:
    def __init__(self) -> None:
        self._checks: weakref.WeakKeyDictionary[Any, _Checks] = weakref.WeakKeyDictionary()
        self._reported: weakref.WeakSet[Any] = weakref.WeakSet()

    def is_due(self, optimizer: Any, step: int) -> bool:
        """If it is, the caller probes it."""
        probed_at = self._checks.setdefault(optimizer, _Checks(step, step)).probed_at
        if step - probed_at < _EVERY:
            return False
        self._checks[optimizer] = _Checks(probed_at, step)
        return True

    def note_reported(self, optimizer: Any) -> None:
        self._reported.add(optimizer)

    def newly_spoilt(self) -> Iterator[SpoiltState]:
        """Where the weights are spoilt too, that has its own report."""
        for optimizer, checks in list(self._checks.items()):
            state = state_of(optimizer)
            bad = set(map(id, non_finite([tensor for _, _, tensor in state])))
            spoilt = [(weight, name) for weight, name, tensor in state if id(tensor) in bad]
            if not spoilt or optimizer in self._reported:
                continue
            first_weight, _ = spoilt[0]
            if not non_finite([first_weight]):
                self.note_reported(optimizer)
                yield SpoiltState(spoilt, checks.sound_at)
