"""Holds what is tracked of one optimizer from step to step."""

import math
import weakref
from typing import Any

from torch import Tensor, nn

from .._analysis import History
from .samples import WeightSamples, choose_among, readable_among

_EARLY = 100  # steps
_GROWN = 2  # a peak is this many times the last one
_PROBE_EARLY, PROBE_LATER = 10, 50  # steps from one probe to the next


class Track:
    """The history of one optimizer, or of its successor on the same weights."""

    def __init__(self, optimizer: Any, owner: nn.Module | None, number: int = 0) -> None:
        self.history, self.samples, self.number = History(), WeightSamples(), number
        self._optimizer = weakref.ref(optimizer) if optimizer is not None else None
        self._owner = weakref.ref(owner) if owner is not None else None  # it outlives the weights, whose ids may recur
        self.positions: list[tuple[int, int]] = []  # of the followed weights, in the optimizer's groups
        self._alert_until, self._peak = _EARLY, math.inf
        self.last_step = 0  # of the monitor's, which counts the steps of all optimizers
        # For each backward pass, whether each weight had a gradient before it. None once one began clean.
        self.leftovers: list[tuple[list[int], Tensor]] | None = []

    @property
    def optimizer(self) -> Any:
        return None if self._optimizer is None else self._optimizer()

    @property
    def has_lost_its_owner(self) -> bool:
        return self._owner is not None and self._owner() is None

    @property
    def is_due_for_a_probe(self) -> bool:
        count = self.history.count
        is_alert = count < self._alert_until or self.history.episode is not None
        return count % (_PROBE_EARLY if is_alert else PROBE_LATER) == 1

    def look_more_often(self) -> None:
        """Samples more often for a while, after an event that the run's chart should show in detail."""
        self._alert_until = self.history.count + _EARLY

    def record_peak(self, peak: float) -> None:
        """Records the highest peak of any layer in the latest probe, and samples more often if it has grown."""
        if peak > _GROWN * self._peak:
            self.look_more_often()
        self._peak = peak

    def hand_to(self, successor: Any) -> None:
        self._optimizer = weakref.ref(successor)

    def followed(self) -> list[Tensor]:
        return readable_among(self.chosen())

    def chosen(self) -> list[Tensor]:
        groups = _groups_of(self.optimizer)
        weights = []
        for group, at in self.positions:
            if group < len(groups) and at < len(groups[group]):
                weights.append(groups[group][at])
        return weights

    def choose_weights(self, optimizer: Any) -> None:
        groups = _groups_of(optimizer)
        places = {id(weight): (number, at) for number, group in enumerate(groups) for at, weight in enumerate(group)}
        chosen = choose_among([weight for group in groups for weight in group])
        self.positions = [places[id(weight)] for weight in chosen]


def _groups_of(optimizer: Any) -> list[list[Tensor]]:
    return [group["params"] for group in getattr(optimizer, "param_groups", ())]
