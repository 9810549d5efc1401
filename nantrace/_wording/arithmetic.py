"""Writes the advice for a result that is undefined in any format: a pole, a domain, a mask, or an empty mean."""

from math import inf

from .._data import ops
from .._data.findings import Culprit, Findings
from .._data.formats import format_of, is_narrow, number
from .._data.kinds import INF, NAN
from .._data.record import Evidence, RoundedZero
from .._data.verdict import Code
from .phrases import (
    ASK_FIND_FIX,
    DROPPED,
    Advice,
    has_half_precision,
    kernel_name,
    mask_the_argument,
    module_name,
    sentences,
    was_dropped,
)

_WIDE = ("float32", "float64")
_ROUNDING_ERROR = 0.01  # of the values' size. An argument that is further out of its domain was not rounded there.


def _at_the_sample(culprit: Culprit) -> str:
    sample = culprit.evidence.sample if culprit.evidence else ()
    known = [number(value) for value in sample if value is not None]
    return f": {culprit.event.base}({', '.join(known)})" if known else ""


def _inside_the_domain(culprit: Culprit) -> float:
    lowest, highest = ops.DOMAINS.get(culprit.event.base, (0.0, inf))
    return lowest + 1 if highest == inf else (lowest + highest) / 2


def division_by_zero(found: Findings, culprit: Culprit) -> Advice:
    origin, update = culprit.origin, culprit.update
    if origin.phase == "backward" and origin.op in ops.EIGEN:
        return Advice(
            f"The gradient of {origin.op} divides by the differences between its eigenvalues or singular values, and "
            "one difference is 0. The vectors of a repeated value have no gradient.",
            "Use only the values (eigvalsh, svdvals), or separate them by adding a different small number to each "
            "diagonal entry. Adding eps times the identity leaves them equal.",
        )
    why = _what_met_the_zero(culprit)
    if culprit.evidence and culprit.evidence.rounding:
        rounded = _rounded_to_zero(culprit.evidence.rounding)
        is_the_optimizers_eps = culprit.origin.phase == "optimizer" and culprit.evidence.rounding.constant is not None
        fix = raise_the_optimizers_eps(culprit.evidence.rounding.dtype) if is_the_optimizers_eps else rounded.fix
        return Advice(sentences(why, rounded.why), fix)
    limits = format_of(culprit.event.stats.dtype)
    if update is not None and update.eps is not None and update.eps <= limits.subnormal / 2:
        why += f" The optimizer's eps, {update.eps:g}, is 0 in {limits.short}."
        return Advice(why, raise_the_optimizers_eps(culprit.event.stats.dtype))
    if was_dropped(found, culprit):
        return Advice(f"{why} {DROPPED}", mask_the_argument(_inside_the_domain(culprit)))
    fix = _keep_off_the_zero(culprit)
    if _has_only_given_operands(culprit):
        return Advice(f"{why} The zero was already in an input or a weight, so this is not a precision problem.", fix)
    if has_half_precision(found, culprit):
        fix += " Do that in fp32, because half precision rounds small values to 0."
        return Advice(f"{why} The value may really be 0, or it may have been rounded to 0.", fix, ASK_FIND_FIX)
    return Advice(f"{why} No half precision is involved.", fix)


def _has_only_given_operands(culprit: Culprit) -> bool:
    """Returns whether all operands are inputs or weights in a wide format, which the step cannot have rounded."""
    operands = culprit.event.operands
    return bool(operands) and all(each.label and not each.copied and each.stats.dtype in _WIDE for each in operands)


def raise_the_optimizers_eps(dtype: str) -> str:
    if is_narrow(dtype):
        return (
            "Keep the weights in fp32 and use autocast. An eps of 1e-4 stops the NaN, but the updates may be too large."
        )
    return "Raise the optimizer's eps to 1e-8."


def _what_met_the_zero(culprit: Culprit) -> str:
    op = culprit.origin.op
    if culprit.origin.phase != "backward":
        return f"{culprit.event.kernel} got an exact zero{_at_the_sample(culprit)}."
    if culprit.event.site.is_second_derivative:
        return f"The second derivative of {op}, which create_graph=True asked for, divides by zero at this input."
    if ops.base_name(op or "") in ops.DIVIDES_BY_SIZE:
        return (
            f"The gradient of {op} divides by the magnitude of its input, which is 0 or so tiny that its square "
            "underflows."
        )
    if ops.base_name(op or "") in ops.STEEP:
        return f"The slope of {op} is infinite at this input: its gradient divides by an exact zero."
    return f"The gradient of {op} divides by zero at this input."


def _keep_off_the_zero(culprit: Culprit) -> str:
    event = culprit.event
    if ops.DOMAINS.get(ops.base_name(culprit.origin.op or ""), (0, inf))[1] < inf:
        return f"Clamp the input of {culprit.origin.op} to slightly inside its valid range."
    if culprit.origin.phase == "backward":
        return (
            f"Keep the input of {culprit.origin.op} away from that value: add an eps to it, or exclude those positions."
        )
    if event.base in ops.DIVISIONS and event.made & INF:
        return (
            "Find why the divisor is 0, and skip that case or handle it separately. The numerator is not 0, so an eps "
            "would only turn the inf into a huge value."
        )
    if event.base in ops.DIVISIONS:
        return "Add an eps to the divisor, which turns 0/0 into 0, or exclude those positions."
    if event.base in ("rsqrt", "pow"):
        return "Give the argument a lower bound, with an eps or a clamp. A smaller bound gives a larger result."
    return "Keep the argument away from that value: add an eps before the op."


def _rounded_to_zero(rounding: RoundedZero) -> Advice:
    short = format_of(rounding.dtype).short
    if rounding.constant is not None:
        return Advice(
            f"The zero came from rounding: an eps of {rounding.constant:g} rounds to 0 in {short}.",
            f"Raise that eps to {1e-4 if is_narrow(rounding.dtype) else 1e-12:g}, or do this step in a wider dtype.",
        )
    where = f"{rounding.op} in {module_name(rounding.module)}"
    fix = sentences(
        "Clamp it above 0." if rounding.dtype in _WIDE else ("Call ", Code(".float()"), f" before {where}."),
        ops.base_name(rounding.op) in ops.POSITIVE
        and "Or use a log-space form: log_softmax, logsigmoid, a loss on logits.",
    )
    to = "" if rounding.rounded_to is None else f" to {rounding.rounded_to}"
    return Advice(
        f"The zero came from rounding: {short} rounded the result of {rounding.op}{to}, in "
        f"{module_name(rounding.module)}.",
        fix,
    )


def outside_the_domain(found: Findings, culprit: Culprit) -> Advice:
    if culprit.evidence and culprit.evidence.name in ops.DETERMINANTS:
        return Advice(
            "logdet returns NaN for a negative determinant.", "Use slogdet, which returns the sign separately."
        )
    if culprit.evidence and culprit.evidence.name:
        why = "The function on this line returns NaN for an argument outside its domain."
        return Advice(why, "Find why its argument is out of range.")
    why = f"{kernel_name(culprit)} got an argument outside its domain{_at_the_sample(culprit)}."
    if was_dropped(found, culprit):
        return Advice(f"{why} {DROPPED}", mask_the_argument(_inside_the_domain(culprit)))
    further = ASK_FIND_FIX if has_half_precision(found, culprit) else ""
    worst = _furthest_outside(culprit)
    if worst is None:
        return Advice(why, "Find why the argument is out of range, and fix the code that computes it.", further)
    value, bound, size = worst
    if abs(value - bound) <= _ROUNDING_ERROR * max(size, 1.0):
        why += f" It is only {number(abs(value - bound))} outside, which may be a rounding error."
        return Advice(
            why,
            "Clamp the argument to an eps inside the domain: at the boundary, the gradient may be infinite.",
            further,
        )
    side = "below" if value < bound else "above"
    why += f" The argument reaches {number(value)}, but must not be {side} {number(bound)}."
    return Advice(why, "Fix the code that computes the argument. A clamp would only hide an error that large.", further)


def _furthest_outside(culprit: Culprit) -> tuple[float, float, float] | None:
    """Returns the worst argument, the bound of the domain that it exceeds, and the size of the largest argument."""
    domain, operands = ops.DOMAINS.get(culprit.event.base), culprit.event.operands
    if domain is None or not operands or operands[0].name != "self" or culprit.origin.phase == "backward":
        return None
    stats, (lowest, highest) = operands[0].stats, domain
    if stats.low is not None and stats.low < lowest:
        return stats.low, lowest, stats.peak
    if stats.high is not None and stats.high > highest:
        return stats.high, highest, stats.peak
    return None


def masked_row(found: Findings, culprit: Culprit) -> Advice:
    return Advice(
        "A softmax got a row in which every value is -inf, which gives 0/0. This is a masking bug, not a precision "
        "problem.",
        "Leave at least one position unmasked in every row, or mask with a large finite value and zero such rows.",
    )


def arithmetic_on_infinity(found: Findings, culprit: Culprit) -> Advice:
    what = "was combined with 0 or another infinity" if culprit.kind == NAN else "went into the result"
    return Advice(
        f"A deliberate infinity, such as a mask, {what}. This is a bug, not a precision problem.",
        (
            "Replace the infinite entries before this op (masked_fill, ",
            Code("torch.where", bare=True),
            "), or mask with a large finite value.",
        ),
    )


def empty_reduction(found: Findings, culprit: Culprit) -> Advice:
    evidence, base = culprit.evidence or Evidence(), culprit.event.base
    skip = "Skip this term when it has nothing to average, or sum and divide by the count clamped to at least 1."
    if evidence.ignore_index is not None:
        return Advice(
            f"Every label is {evidence.ignore_index}, the loss's ignore_index, so the loss has nothing to average.",
            "Drop the samples that have no label left, or fix the masking or truncation that removed the labels.",
        )
    if base in ops.PICKS_TARGET:
        return Advice("The class weights of the labels add up to 0, so the loss has nothing to average.", skip)
    if base in ops.DIVISIONS:
        return Advice("The op divides a total of 0 by a count of 0. The cause is the batch, not the precision.", skip)
    if any(not operand.stats.size for operand in culprit.event.operands) or base not in ops.VARIANCES:
        return Advice("The op averaged over an empty tensor. The cause is the batch, not the precision.", skip)
    return Advice(
        "The op computed a variance of too few values: with one value, the unbiased estimate is 0/0.",
        "Skip this term when it has a single value, or pass correction=0.",
    )


def infeasible_target(found: Findings, culprit: Culprit) -> Advice:
    if culprit.event.base in ops.CTC:
        return Advice(
            "CTC finds no alignment, so the loss is infinite. This happens when a label is too long for its input.",
            "Drop such samples, downsample less, or pass zero_infinity=True.",
        )
    return Advice(
        "The target is a class that is masked with -inf, so its loss is infinite.",
        "Correct the label or the mask, or drop such samples.",
    )
