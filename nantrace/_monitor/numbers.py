"""Finds an inf or NaN outside a training step: in a number that the script reads, an output, or the script's end."""

from collections.abc import Hashable

import torch
from torch import Tensor

from .._data.health import Health
from .._data.incident import Incident
from .._measure import is_finite
from .._replay import Outline, Role
from .._store import Attachments
from .._torch import private
from .._torch.tensors import plain_storage
from .diagnosis import Explanation, Request
from .failures import Investigator
from .meeting import Meeting
from .search import is_fixed_by
from .session import Session
from .step import Step

_HELD = 4  # tensors that are followed up


class Numbers:
    def __init__(self, session: Session, investigator: Investigator) -> None:
        self._session, self._investigator = session, investigator
        # Where a NaN was born that the script still holds, as in a running total. It is harm only once that is read.
        self._suspected: tuple[Incident, Attachments] | None = None

    def look_at_what_is_held(self, outline: Outline) -> None:
        """Checks the tensors that the script still holds. Call it before the entries that made them are dropped."""
        if self._suspected is not None or not outline.called:
            return
        with private.Quiet():
            held = [tensor for tensor in outline.alive() if plain_storage(tensor) is not None and tensor.numel()]
            bad = [] if is_finite(held) else [t for t in held if not t.is_meta and not t.amax() < torch.inf]
            if bad:
                outline.output_peaks.append(bad[0].amax())
        for tensor in bad[:_HELD]:
            outline.add(Role.READS, _read_total, (tensor,), {})
            _read_total(tensor)  # for a live trace

    def judge(self, step: Step, request: Request, health: Health) -> Incident | None:
        """Returns the incident, if there is harm to report."""
        policy, outline = self._session.policy, request.outline
        request = request._replace(in_training=False, scale=None, only_evaluation=not health.bad_number)
        tally = self._session.tally
        if health.bad_output:
            tally.bad_calls += sum(entry.has_a_bad_output() for entry in outline.entries)
        gathered = self._session.fixes.gathered if tally.only_predicts else None
        places: set[Hashable] = _places_in(outline) if gathered is None else {("fix", tally.calls)}
        if not request.meeting.any("number", policy.spend_on_numbers(places)):
            return None
        if gathered is not None and is_fixed_by(gathered, self._session.names.model_of(request.entries()), request):
            return None
        explanation = self._investigator.explain(request)
        if explanation.origin is None:
            return self._judge_unexplained(step, request, explanation, health.bad_output)
        if explanation.blames_the_scale:
            return None
        incident, attachments = self._investigator.incident_in_its_batch(step, request, explanation)
        if not outline.bad_reads and _harmed(explanation) == {"metric"}:
            self._suspected = incident, attachments._replace(snapshot=None)  # which would keep the model alive
            return None
        policy.record_failure()  # the script may be skipping each step whose loss it has read
        return self._investigator.publish_and_prove(
            incident, attachments, explanation, request._replace(meeting=Meeting())
        )

    def _judge_unexplained(
        self, step: Step, request: Request, explanation: Explanation, bad_output: bool
    ) -> Incident | None:
        was_read = bool(request.outline.bad_reads)
        if explanation.is_the_step or not (was_read or bad_output):
            return None
        if self._suspected is not None:
            if not was_read:
                return None
            (incident, attachments), self._suspected = self._suspected, None
            incident.step = request.step
            return self._investigator.publish(incident, attachments)
        if self._session.reports.failures or self._session.policy.lost_in_a_row:  # it is left from that step
            return None
        return self._investigator.publish(*self._investigator.incident_in_its_batch(step, request, explanation))


def _places_in(outline: Outline) -> set[Hashable]:
    """Returns the places where the script read an inf or NaN or raised. None stands for any other place."""
    places: set[Hashable] = {place[:2] if place else None for place in (*outline.bad_reads, *outline.raised_at)}
    return places or {None}


def _read_total(tensor: Tensor) -> float:
    return tensor.detach().sum().item()


def _harmed(explanation: Explanation) -> set[str]:
    damage = explanation.found.damage if explanation.found else None
    return set(damage.harmed) if damage else set()
