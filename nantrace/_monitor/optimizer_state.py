"""Checks optimizer state for inf and NaN.

An inf in a second moment freezes its weight permanently, and makes no NaN. The inf stays, so a rare check is enough.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .._data.diagnosis import Origin
from .._data.incident import BadOptimizerState
from .._data.weak import WeakMap, WeakSet
from .._measure import is_finite, non_finite, probe, seconds_to_read
from .._policy import Budget
from .._torch import private
from .._torch.model import state_of
from .names import Names

_EVERY = 32  # steps, or more if the state is large
_FREE_SECONDS = 1e-3  # of a look at it


class _Checks(NamedTuple):
    finite_at: int  # the last step at which the state was known to be finite
    probed_at: int
    budget: Budget


class OptimizerStates:
    def __init__(self) -> None:
        self._checks: WeakMap[Any, _Checks] = WeakMap()
        self._reported: WeakSet[Any] = WeakSet()
        self._probes: list[Tensor] = []

    def after_update(self, optimizer: Any, step: int) -> None:
        checks = self._checks.get(optimizer)
        if checks is None:
            self._checks[optimizer] = _Checks(step, step, Budget())
        elif step - checks.probed_at >= _EVERY and checks.budget.is_due() and optimizer not in self._reported:
            self._checks[optimizer] = _Checks(checks.probed_at, step, checks.budget)
            state = [tensor for _, _, tensor in state_of(optimizer)]
            with private.Quiet():
                self._probes += probe(state)
                checks.budget.spend(seconds_to_read(state) - _FREE_SECONDS)

    def is_bad(self, optimizer: Any) -> bool:
        """Returns whether the optimizer's state contains an unreported inf or NaN. It syncs."""
        with private.Quiet():
            return optimizer not in self._reported and not is_finite(tensor for _, _, tensor in state_of(optimizer))

    def take_probes(self) -> list[Tensor]:
        probes, self._probes = self._probes, []
        return probes

    def mark_reported(self, optimizer: Any) -> None:
        self._reported.add(optimizer)

    def newly_bad(self, names: Names) -> Iterator[BadOptimizerState]:
        """Yields the optimizer states that have become non-finite. Corrupted weights get their own report."""
        for optimizer, checks in self._checks.items():
            state = state_of(optimizer)
            bad = set(map(id, non_finite([tensor for _, _, tensor in state])))
            found = [(weight, key) for weight, key, tensor in state if id(tensor) in bad]
            if found and optimizer not in self._reported and not non_finite([found[0][0]]):
                self.mark_reported(optimizer)
                weight, key = found[0]
                owner, name = names.of_weight(weight)
                origin = Origin("optimizer", owner, None, "unknown", f"{name}.{key}")
                yield BadOptimizerState(origin, len(found), checks.finite_at)
