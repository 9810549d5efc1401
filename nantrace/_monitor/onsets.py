"""Puts what the flight recorder's history shows into reports, with the modules' names."""

import dataclasses
import os
from collections.abc import Hashable

from .._data.diagnosis import Diagnosis
from .._data.findings import Findings
from .._data.formats import format_of
from .._data.vitals import Trouble
from .._flight import FlightRecorder
from .._outline import Outline
from .._torch.model import ModelIndex
from .._wording import onset
from .explainer import Explainer

_EDGE = 100  # a value that has grown step by step passes its format's limit by less than this factor
_CAUSES_IN_THE_BATCH = ("empty_reduction", "infeasible_target")


class Onsets:
    def __init__(self, flight: FlightRecorder, explainer: Explainer, outline: Outline) -> None:
        self.flight, self.explainer, self.outline = flight, explainer, outline

    def alarm(self) -> Diagnosis | None:
        """After a step with no inf or NaN."""
        return self._diverging(self.flight.track.history.alarm())

    def at_an_overflow_error(self) -> Diagnosis | None:
        return self._diverging(self.flight.track.history.at_an_overflow_error())

    def add_to_failure(self, diagnosis: Diagnosis, found: Findings | None, step: int) -> Diagnosis:
        origin = diagnosis.origin
        if origin is not None and origin.cause in ("other_rank", "hyperparameter"):
            return diagnosis
        module = None
        if origin is not None and origin.module is not None:
            module = self._index().modules.get(origin.module)
        trouble = self.flight.track.history.at_a_failure(_is_at_the_edge(found), id(module))
        if trouble is None or not _may_explain(trouble, diagnosis, step):
            return diagnosis
        return self._with_chart(onset.with_onset(diagnosis, trouble, self._name_of(trouble), step), trouble)

    def add_a_stall(self, diagnosis: Diagnosis, step: int) -> Diagnosis:
        if diagnosis.onset is not None:
            return diagnosis
        trouble = self.flight.track.history.at_a_stall()
        if trouble is None:
            return diagnosis
        return self._with_chart(onset.with_onset(diagnosis, trouble, None, step), trouble)

    def _diverging(self, trouble: Trouble | None) -> Diagnosis | None:
        if trouble is None:
            return None
        return self._with_chart(onset.diverging(trouble, self._name_of(trouble)), trouble)

    def _with_chart(self, diagnosis: Diagnosis, trouble: Trouble) -> Diagnosis:
        return dataclasses.replace(diagnosis, history=self.flight.moments(trouble.series))

    def _index(self) -> ModelIndex:
        return ModelIndex(self.explainer.model_of(self.outline.entries))

    def _name_of(self, trouble: Trouble) -> str | None:
        """Of the innermost module that holds all that the evidence is about."""
        if not trouble.subjects:
            return None
        index = self._index()
        names: dict[Hashable, str] = {id(weight): owner for owner, _, weight in index.parameters()}
        names.update(index.names.items())
        paths = [names[subject].split(".") for subject in trouble.subjects if subject in names]
        return ".".join(os.path.commonprefix(paths)) if paths else None


def _is_at_the_edge(found: Findings | None) -> bool:
    """Whether a value of the model's has only just overflowed, or underflowed to 0."""
    if found is None or not found.culprits:
        return False
    culprit = found.culprits[0]
    origin, evidence = culprit.origin, culprit.evidence
    if origin.cause == "overflow":
        largest = format_of(culprit.event.stats.dtype).largest
        return origin.magnitude is not None and origin.magnitude < _EDGE * largest
    return evidence is not None and evidence.rounding is not None and evidence.rounding.constant is None


def _may_explain(trouble: Trouble, diagnosis: Diagnosis, step: int) -> bool:
    """Nothing that befell the model earlier puts a NaN into the data, or empties a batch."""
    origin = diagnosis.origin
    if origin is not None and (origin.phase == "input" or origin.cause in _CAUSES_IN_THE_BATCH):
        return trouble.cause == "bad_batch" and trouble.step == step
    return True
