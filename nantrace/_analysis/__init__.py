"""Pure functions of a record: blame, cause, loss scale, risk, warnings, and the sentences that tell them."""

from __future__ import annotations

from .._diagnosis import Diagnosis
from .._record import Record
from .blame import Blame
from .origin import find_culprits
from .risk import judge_layers
from .scale import find_safe_scale
from .verdict import Verdict
from .warnings import find_warnings


def diagnose(record: Record) -> Diagnosis:
    blame = Blame(record)
    culprits = find_culprits(record, blame)
    first = culprits[0] if culprits else None
    modules = judge_layers(record, blame, first)
    scale = find_safe_scale(record, culprits)
    warnings = find_warnings(record, blame, scale)
    verdict = Verdict(record, blame, culprits, modules, scale)
    return Diagnosis(
        verdict.status,
        verdict.headline(),
        verdict.lines(),
        record.dtype,
        first.origin if first else None,
        modules,
        record.flow,
        first.event.flow if first else None,
        warnings,
        scale.largest if scale else None,
        record.rank,
    )
