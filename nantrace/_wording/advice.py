"""Writes the advice for each cause: why it happened, and the fix for that cause only.

Each clause comes from a fact in the findings, and is omitted if that fact is absent.
"""

from collections.abc import Callable

from .._data.findings import Culprit, Findings
from . import arithmetic, overflow, sources
from .phrases import Advice

_ADVISERS: dict[str, Callable[[Findings, Culprit], Advice]] = {
    "overflow": overflow.too_large_for_its_format,
    "loss_scale": overflow.too_large_at_this_scale,
    "division_by_zero": arithmetic.division_by_zero,
    "domain": arithmetic.outside_the_domain,
    "masked_row": arithmetic.masked_row,
    "inf_arithmetic": arithmetic.arithmetic_on_infinity,
    "empty_reduction": arithmetic.empty_reduction,
    "infeasible_target": arithmetic.infeasible_target,
    "already_non_finite": sources.already_non_finite,
    "hyperparameter": sources.hyperparameter,
    "outside_torch": sources.outside_torch,
    "other_rank": sources.other_rank,
    "unknown": sources.unknown,
}


def advise(found: Findings, culprit: Culprit) -> Advice:
    return _ADVISERS[culprit.origin.cause](found, culprit)
