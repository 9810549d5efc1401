"""Writes the advice for a value that did not fit its format, and explains the role of the loss scale."""

from .._data import ops
from .._data.findings import Culprit, Findings
from .._data.formats import FP32, format_of, is_fp8, is_narrow, number, power
from .._data.verdict import Code, Row, Text, Words, row
from .phrases import (
    ASK_FIND_FIX,
    DROPPED,
    FIND_FIX,
    Advice,
    has_half_precision,
    keep_fp32_call,
    kernel_name,
    mask_the_argument,
    place_name,
    sentences,
    was_dropped,
)

_SHORT_INTERVAL = 500  # steps between a GradScaler's attempts to grow
_ALMOST_ZERO = 1e-12


def too_large_for_its_format(found: Findings, culprit: Culprit) -> Advice:
    why, magnitude, dtype = _too_large(culprit), culprit.origin.magnitude, culprit.event.stats.dtype
    if culprit.event.base in ops.MOVES and magnitude == FP32.largest:
        why += " That is the largest fp32 value, which masks often use, and the cast rounds it to infinity."
        lowest = Code("torch.finfo(dtype).min")
        return Advice(
            why, ("Mask with ", lowest, " of the lower-precision dtype, or with a smaller value such as -1e4.")
        )
    if is_fp8(dtype):
        return Advice(why, scale_for_fp8(dtype))
    if magnitude is None:
        return _in_half_precision(found, culprit, why) if is_narrow(dtype) else _beyond_fp32(found, culprit, why)
    if magnitude > FP32.largest:
        return _beyond_fp32(found, culprit, why)
    return _in_half_precision(found, culprit, f"{why} The value fits fp32, so this is a precision problem.")


def scale_for_fp8(dtype: str) -> str:
    limit = number(format_of(dtype).largest)
    return (
        f"Scale the values before they go into fp8: divide them by (largest absolute value / {limit}), and multiply by "
        "that afterwards."
    )


def _too_large(culprit: Culprit) -> str:
    limits, magnitude = format_of(culprit.event.stats.dtype), culprit.origin.magnitude
    limit = f"{limits.short}'s largest value, {number(limits.largest)}"
    if magnitude is None:
        return f"A value in {kernel_name(culprit)} exceeded {limit}."
    ratio = magnitude / limits.largest
    if ratio >= 2:
        excess = f"{number(ratio)} times"
    elif ratio >= 1.01:
        excess = f"{ratio - 1:.0%} over"
    else:
        excess = "just over"
    return f"{kernel_name(culprit)} needed {number(magnitude)}, which is {excess} {limit}."


def _beyond_fp32(found: Findings, culprit: Culprit, why: str) -> Advice:
    if was_dropped(found, culprit):
        return Advice(f"{why} {DROPPED}", mask_the_argument(0))
    divisor = _divisor(culprit)
    fix: Words
    if divisor is not None and abs(divisor) < _ALMOST_ZERO:
        why += f" It divides by {number(divisor)}, which is almost zero."
        what = f"the input of {culprit.origin.op}" if culprit.origin.phase == "backward" else "the divisor"
        fix = f"Find why {what} is so close to zero, and exclude those positions before the op."
    elif culprit.scale is not None:
        fix = (
            "Stop the gradient from growing through this op: use smaller initial weights, normalize, or truncate the "
            "recurrence. Gradient clipping runs too late to help."
        )
    else:
        fix = _bound_the_operands(found, culprit)
    if has_half_precision(found, culprit):  # which may have rounded what feeds it
        return Advice(f"{why} The value does not fit fp32 either.", fix, ASK_FIND_FIX)
    return Advice(f"{why} No half precision is involved.", fix)


def _divisor(culprit: Culprit) -> float | None:
    sample = culprit.evidence.sample if culprit.evidence else ()
    return sample[ops.divisor_position(culprit.event.base)] if sample and culprit.event.base in ops.DIVISIONS else None


def _bound_the_operands(found: Findings, culprit: Culprit) -> Text:
    follows_an_update = any(update.end <= culprit.event.order for update in found.record.updates)
    return sentences(
        "Limit the inputs of this op: clamp or normalize them.",
        culprit.event.base in ops.HAS_A_LOG_FORM and "Or work with their logarithms.",
        follows_an_update and "If the previous update made them so large, lower the learning rate.",
    )


def _in_half_precision(found: Findings, culprit: Culprit, why: str) -> Advice:
    origin, is_cast = culprit.origin, culprit.event.base in ops.CASTS
    if culprit.update is not None:
        return Advice(why, "Keep the weights and the optimizer's state in fp32, and use autocast for speed.")
    if "bfloat16" in found.formats and culprit.event.stats.dtype == "float16":
        why += " Other parts of this step are in bf16, which has enough range."
        return Advice(why, "Find the cast or the autocast block that puts this op in fp16, and make it bf16 too.")
    if culprit.event.inner is not None:
        return Advice(why, (f"Compute {origin.op}.backward in fp32: call ", Code(".float()"), " on its saved tensors."))
    if is_cast and (origin.phase == "optimizer" or not origin.module):
        return Advice(why, "Leave that tensor in fp32, with autocast off where it is used, or use bfloat16.")
    if origin.phase == "optimizer" or not origin.module:
        how = " on that op's inputs, with autocast off around it, or use bfloat16."
        return Advice(why, ("Call ", Code(".float()"), how))
    call = keep_fp32_call([origin.module])
    fix = sentences(
        (Code(call), ", or use bfloat16."),
        is_cast and origin.phase == "forward" and "If that line casts to fp16 explicitly, remove the cast too.",
    )
    further = (
        "This fix is not tested, and later layers may overflow too: ",
        FIND_FIX,
        " or ",
        Code("nantrace run"),
        " finds all the layers and verifies the fix.",
    )
    return Advice(why, fix, further, paste=(call,))


def too_large_at_this_scale(found: Findings, culprit: Culprit) -> Advice:
    why, scaler = _too_large(culprit), found.record.scaler
    if any(other.origin.cause != "loss_scale" for other in found.culprits):
        return Advice(why, "Fix the other origin first. A smaller loss scale fixes only this one.")
    exact = (FIND_FIX, " finds the largest scale that works.")
    if scaler is None:
        return Advice(why, ("Lower the loss scale, or let ", Code("torch.amp.GradScaler"), " choose it."), exact)
    interval = scaler.growth_interval
    fix = sentences(
        "No fix is needed if the skips stop. To avoid them, start with a lower loss scale.",
        interval < _SHORT_INTERVAL
        and f"With growth_interval={interval}, the scaler often tries a scale that is too large. Raise it to 2000.",
    )
    return Advice(why, fix, exact)


def about_the_scale(found: Findings, in_a_run: bool) -> Row | None:
    """Returns the row about a routine back-off or a collapse of the scale, or None if the step has no loss scale."""
    record, first = found.record, found.culprits[0]
    if first.origin.phase == "optimizer" or first.origin.cause in ("other_rank", "unknown"):
        return None
    if found.safe_scale is not None:
        return _back_off(found.safe_scale.used, found.safe_scale.largest, record.scaler is not None)
    unfixed = next((culprit for culprit in found.culprits if culprit.origin.cause != "loss_scale"), None)
    text = _no_scale_helps(found, unfixed, in_a_run) if unfixed else None
    return row("scale", text) if text else None


def _no_scale_helps(found: Findings, unfixed: Culprit, in_a_run: bool) -> Words | None:
    """Explains why a smaller loss scale cannot help. `unfixed` is the first origin that it does not fix."""
    record, first = found.record, found.culprits[0]
    overflows_in_backward = unfixed is first and first.scale is not None and first.origin.cause == "overflow"
    if record.scaler is None and (record.scale_used or 0) <= 1:
        if overflows_in_backward and record.scale_used is None and is_narrow(first.event.stats.dtype):
            unless = not in_a_run and "If the loss is scaled, pass scaler= to trace."
            return sentences("No loss scale was seen, so lowering one cannot help.", unless)
        return None
    if unfixed is not first:
        text = f"A smaller loss scale fixes that, but not the inf or NaN born in {place_name(unfixed)}."
    elif overflows_in_backward:
        text = "Lowering the loss scale cannot help: this gradient overflows even at scale 1."
    else:
        text = "Lowering the loss scale cannot help: this value does not depend on it."
    return sentences(text, _what_the_scaler_does(found))


def _back_off(used: float, largest: float, has_a_scaler: bool) -> Row:
    bound = f"{power(largest)} or lower, perhaps much lower"
    opening = f"The loss scale, {power(used)}, is too large. It has to be"
    if has_a_scaler:
        opening = (
            f"This is a routine GradScaler back-off from {power(used)}. The scaler skips steps until the scale fits, "
            "so the loss stays flat. The scale has to be"
        )
    text = f"{opening} {bound}, because this overflow hides the gradients of the earlier layers."
    return row("scale", text, caption=f"The loss scale has to be {bound}.")


def _what_the_scaler_does(found: Findings) -> str | None:
    if found.record.scaler is None or not found.record.passes:
        return None
    if not found.reached("gradient"):
        return "The gradients are finite, so the scaler does not skip this step."
    return "As long as this keeps happening, the scaler skips each step and the scale falls towards 0."
