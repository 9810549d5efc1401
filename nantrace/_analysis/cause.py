"""Why an op made an inf or NaN, from the evidence about its real operands."""

from __future__ import annotations

from .. import _ops
from .._formats import format_of
from .._record import NAN, Event, Evidence
from .blame import Blame, Suspect, base_of

_GROWS = frozenset("exp exp2 expm1 cosh sinh pow mul add sub addcmul lerp ldexp sum prod cumsum cumprod".split())
_SOURCE_CAUSES = {"remote": "other_rank", "unseen": "unknown"}


def evidence_for(event: Event, kind: int) -> Evidence | None:
    return event.nan_evidence if kind == NAN else event.inf_evidence


def find_cause(suspect: Suspect, blame: Blame) -> tuple[str, float | None]:
    """The cause, and for an overflow the value that did not fit. The loss scale is not considered here."""
    event = blame.events[suspect.event]
    if event.source is not None:
        if event.source.role == "literal" and event.site.module is not None:
            return "unknown", None
        return _SOURCE_CAUSES.get(event.source.role, "already_non_finite"), None
    if event.kernel is None:
        return "unknown", None
    if not event.made & suspect.kind:
        return _cause_from_a_mask(suspect, blame), None
    evidence = evidence_for(event, suspect.kind) or Evidence()
    base = base_of(event)
    if evidence.nothing_to_average:
        return "empty_reduction", None
    if evidence.wider == "finite":
        return _cause_from_precision(event, evidence)
    if base in _ops.CTC and suspect.kind != NAN:
        return "infeasible_target", None
    if evidence.needs_zeros or _divides_by_zero(event, evidence, suspect.kind):
        return "division_by_zero", None
    if suspect.kind == NAN:
        negative_variance = base in _ops.BATCH_NORMS and evidence.wider == "nan"
        pointwise = bool(evidence.sample) and all(value == value for value in evidence.sample)
        return "domain" if (pointwise and base not in _ops.MOVES) or negative_variance else "unknown", None
    if base in _GROWS or base in _ops.MATMULS or base in _ops.DIVISIONS:
        return "overflow", None
    return "unknown", None


def _cause_from_precision(event: Event, evidence: Evidence) -> tuple[str, float | None]:
    """It is finite in a wider dtype, so either the result overflowed or something inside the kernel did."""
    limits = format_of(event.stats.dtype)
    magnitude = max((e.magnitude or 0.0 for e in (event.nan_evidence, event.inf_evidence) if e), default=0.0)
    if magnitude > limits.largest:
        return "overflow", magnitude
    # A kernel that sums squares or products can overflow on the way to a result that fits.
    if any(stats.peak > (limits.largest / stats.size) ** 0.5 for _, stats in event.operands if stats.size):
        return "overflow", None
    return "unknown", None


def _divides_by_zero(event: Event, evidence: Evidence, kind: int) -> bool:
    base, sample = base_of(event), evidence.sample
    if not sample:
        return False
    if base in _ops.DIVISIONS:
        divisor = sample[0] if base == "reciprocal" else sample[2 if base == "addcdiv" else 1]
        return divisor == 0 or (divisor is None and kind != NAN)
    if base == "pow":
        return kind != NAN and (sample[0] == 0 or (sample[0] is None and (sample[1] or 0) < 0))
    return kind != NAN and base in _ops.POLES


def _cause_from_a_mask(suspect: Suspect, blame: Blame) -> str:
    event = blame.events[suspect.event]
    if suspect.kind == NAN:
        return "masked_row" if blame.is_masked_row(event) else "inf_arithmetic"
    path = [base_of(blame.events[index]) for index in blame.path_of_infinity(suspect.event)]
    picked = any(base in ("gather", "index", "index_select") for base in path) and "_log_softmax" in path
    return "infeasible_target" if path[-1] in _ops.PICKS_TARGET or picked else "inf_arithmetic"
