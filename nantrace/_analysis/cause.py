"""Finds an origin's cause from the evidence of the checks, or else from where its value came from."""

from .._data import ops
from .._data.formats import format_of
from .._data.kinds import NAN
from .._data.record import Evidence
from .blame import Blame, Suspect, batch_name

_SOURCE_CAUSES = {"remote": "other_rank", "unseen": "unknown", "literal": "unknown"}
_SOURCE_CAUSES |= {"python": "outside_torch", "setting": "hyperparameter"}


def find_cause(suspect: Suspect, blame: Blame) -> tuple[str, float | None]:
    """Returns the cause, and for an overflow the value that did not fit. It ignores the loss scale."""
    event = blame.events[suspect.event]
    if event.between is not None:
        return "unknown", None
    if event.source is not None:
        if event.source.role == "python" and batch_name(blame.record, suspect.event):
            return "already_non_finite", None
        return _SOURCE_CAUSES.get(event.source.role, "already_non_finite"), None
    if event.kernel is None:
        return "unknown", None
    if not event.made & suspect.kind:
        return _cause_from_a_mask(suspect, blame), None
    evidence = event.evidence(suspect.kind) or Evidence()
    too_large = evidence.cause == "overflow" and (evidence.magnitude or 0.0) > format_of(event.stats.dtype).largest
    return evidence.cause, evidence.magnitude if too_large else None


def _cause_from_a_mask(suspect: Suspect, blame: Blame) -> str:
    event = blame.events[suspect.event]
    if suspect.kind == NAN:
        return "masked_row" if blame.is_masked_row(event) else "inf_arithmetic"
    path = [blame.events[index].base for index in blame.path_of_infinity(suspect.event)]
    picked = any(base in ("gather", "index", "index_select") for base in path) and "_log_softmax" in path
    return "infeasible_target" if path[-1] in ops.PICKS_TARGET or picked else "inf_arithmetic"
