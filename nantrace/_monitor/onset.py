"""Asks the run's history when the problem began, and adds module names to the answer."""

import os
from collections.abc import Hashable

from .._analysis import History
from .._data.diagnosis import UNDEFINED, Moment, Origin
from .._data.findings import Findings
from .._data.formats import format_of
from .._data.incident import Began, Incident
from .._data.metrics import Trouble
from .._replay import Outline
from .._torch.model import ModelIndex
from .metrics import Metrics
from .names import Names

_EDGE = 100  # a value that has grown step by step passes its format's limit by less than this factor
_CAUSES_IN_THE_BATCH = ("empty_reduction", "infeasible_target")


class Onsets:
    def __init__(self, metrics: Metrics, names: Names, outline: Outline) -> None:
        self._metrics, self._names, self._outline = metrics, names, outline

    @property
    def _history(self) -> History:
        return self._metrics.track.history

    @property
    def has_an_odd_batch(self) -> bool:
        """Returns whether the last step's batch was far outside the range of the earlier ones."""
        return self._history.has_an_odd_batch

    def alarm(self) -> Began | None:
        """Returns the onset if the run is diverging. Call it after a step with no inf or NaN."""
        return self._named(self._history.alarm())

    def at_an_overflow_error(self) -> Began | None:
        return self._named(self._history.at_an_overflow_error())

    def at_a_stall(self) -> Began | None:
        return self._named(self._history.at_a_stall())

    def at_a_failure(self, incident: Incident, found: Findings | None) -> Began | None:
        origin = incident.origin
        if origin is not None and origin.cause in ("other_rank", "hyperparameter"):
            return None
        module = None
        if origin is not None and origin.module is not None:
            module = self._index().modules.get(origin.module)
        trouble = self._history.at_a_failure(_is_at_the_edge(found), id(module))
        is_told = trouble is not None and _may_explain(trouble, origin, incident.step, self._history.takes_large_steps)
        return self._named(trouble) if is_told else None

    def chart(self, began: Began | None) -> tuple[Moment, ...]:
        return self._metrics.moments({} if began is None else began.trouble.series)

    def _index(self) -> ModelIndex:
        return ModelIndex(self._names.model_of(self._outline.entries))

    def _named(self, trouble: Trouble | None) -> Began | None:
        """Names the innermost module that holds all that the evidence is about."""
        if trouble is None:
            return None
        if not trouble.subjects:
            return Began(trouble, None)
        index = self._index()
        names: dict[Hashable, str] = {id(weight): owner for owner, _, weight in index.parameters()}
        names.update(index.names.items())
        paths = [names[subject].split(".") for subject in trouble.subjects if subject in names]
        return Began(trouble, ".".join(os.path.commonprefix(paths)) if paths else None)


def _is_at_the_edge(found: Findings | None) -> bool:
    """Returns whether one of the model's values has only just overflowed, or underflowed to 0."""
    if found is None or not found.culprits:
        return False
    culprit = found.culprits[0]
    origin, evidence = culprit.origin, culprit.evidence
    if origin.cause == "overflow":
        largest = format_of(culprit.event.stats.dtype).largest
        return origin.magnitude is not None and origin.magnitude < _EDGE * largest
    return evidence is not None and evidence.rounding is not None and evidence.rounding.constant is None


def _may_explain(trouble: Trouble, origin: Origin | None, step: int, takes_large_steps: bool) -> bool:
    """Returns whether the onset can explain the origin. No earlier event puts a NaN in the data or empties a batch."""
    if origin is not None and (origin.phase == "input" or origin.cause in _CAUSES_IN_THE_BATCH):
        return trouble.cause == "bad_batch" and trouble.step == step
    # A model that only grows confident, or meets a hard batch, can reach a pole without having diverged.
    if origin is not None and origin.cause in UNDEFINED and trouble.cause == "diverging":
        return trouble.figure == "loss" and takes_large_steps
    return True
