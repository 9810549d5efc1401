"""For each cause: why it happened, and the remedy for that cause and no other."""

import math

from .._data.findings import Culprit, SafeScale
from .._data.formats import FP32, format_of, is_narrow, number, power
from .._data.kinds import NAN
from .._data.record import Record, Rounding
from .phrases import bad_values, module_name

_COLLAPSE = "while this recurs, each step is skipped and the scale collapses towards 0"
_SHORT_INTERVAL = 500  # steps between a GradScaler's attempts to grow
_FIXED = {
    "masked_row": (
        "A softmax met a row that is -inf throughout, which is 0/0. This is a masking bug, not precision.",
        "Leave at least one position unmasked in every row, or mask with a large finite value and zero such rows.",
    ),
    "inf_arithmetic": (
        "A deliberate infinity, such as a mask, met 0 or another infinity, or was summed into the result. "
        "This is a bug, not precision.",
        "Replace the infinite entries before this op (masked_fill, torch.where), or mask with a large finite value.",
    ),
    "empty_reduction": (
        "It averaged over nothing: an empty tensor, every label ignored, or the variance of a single value. "
        "This is the batch, not precision.",
        "Skip this term when it has nothing to average, or sum and divide by the count clamped to at least 1.",
    ),
    "infeasible_target": (
        "The target has probability 0, so its loss is infinite: a masked class, or a CTC label too long for its input.",
        "Drop or correct such samples. For CTC, downsample less or pass zero_infinity=True.",
    ),
    "other_rank": (
        "This rank's own values were finite; the inf/NaN arrived through a collective.",
        "Save every rank's report as JSON in one folder, and run `nantrace show FOLDER` to find the rank.",
    ),
}


def explain(record: Record, culprit: Culprit, safe: SafeScale | None) -> tuple[str, str]:
    """(why, fix)"""
    cause = culprit.origin.cause
    if cause in _FIXED:
        return _FIXED[cause]
    if cause == "loss_scale":
        return _too_large(culprit), _lower_the_scale(record, safe)
    explainers = {"overflow": _overflow, "division_by_zero": _pole, "domain": _domain, "already_non_finite": _stored}
    return explainers.get(cause, _unknown)(record, culprit)


def _kernel(culprit: Culprit) -> str:
    kernel = culprit.event.kernel or "it"
    backward = culprit.origin.phase == "backward" and kernel != culprit.origin.op
    return f"{kernel}, in the gradient of {culprit.origin.op}," if backward else kernel


def _too_large(culprit: Culprit) -> str:
    limits, magnitude = format_of(culprit.event.stats.dtype), culprit.origin.magnitude
    limit = f"{limits.short}'s largest value, {number(limits.largest)}"
    if magnitude is None:
        return f"A value in {_kernel(culprit)} went beyond {limit}."
    ratio = magnitude / limits.largest
    excess = f"{number(ratio)} times" if ratio >= 2 else f"{ratio - 1:.0%} over" if ratio >= 1.01 else "just over"
    return f"{_kernel(culprit)} needed {number(magnitude)}, which is {excess} {limit}."


def _overflow(record: Record, culprit: Culprit) -> tuple[str, str]:
    origin, why = culprit.origin, _too_large(culprit)
    if not is_narrow(culprit.event.stats.dtype) or (origin.magnitude or 0) > FP32.largest:
        fix = "Bound the values that feed it: clamp or normalise them, work in log space, or lower the learning rate."
        if culprit.scale is not None:
            fix = "Stop the gradient from growing through this op: initialise smaller, normalise, or truncate the "
            fix += "recurrence. Clipping comes too late."
        return f"{why} The values themselves have exploded; this is not mixed precision.", fix
    why += " It fits fp32, so this is precision." if origin.magnitude else ""
    if origin.phase == "optimizer":
        return why, "Keep the weights and the optimizer's state in fp32, and get the speed from autocast."
    if culprit.event.inner is not None:
        return why, f"Compute {origin.op}.backward in fp32 (call .float() on its saved tensors), or use a built-in op."
    if not origin.module:
        return why, "Call .float() on that op's inputs, with autocast off around it, or use bfloat16."
    return why, (
        f"nantrace.keep_fp32(model, [{origin.module!r}]), or use bfloat16. Later layers may overflow too: "
        "nantrace.find_fix finds the whole set and proves it."
    )


def _lower_the_scale(record: Record, safe: SafeScale | None) -> str:
    if safe is None:
        return "Mend the other origin first; a smaller loss scale cures only this one."
    if record.scaler is None:
        return f"Scale the loss by {power(safe.largest)} or less, or let torch.amp.GradScaler find the scale."
    fix = f"Use GradScaler(init_scale={power(safe.largest, '**')}) or lower; nantrace.find_fix finds the exact one."
    interval = record.scaler.growth_interval
    if interval < _SHORT_INTERVAL:
        fix += f" growth_interval={interval} tries too large a scale that often: raise it to 2000."
    return fix


def _rounded(rounding: Rounding) -> tuple[str, str]:
    limits = format_of(rounding.dtype)
    where = f"{rounding.op} in {module_name(rounding.module)}"
    if rounding.constant is not None:
        return (
            f" The zero came from {limits.short} itself: an eps of {rounding.constant:g} rounds to 0 there.",
            f"Raise that eps to {1e-4 if is_narrow(rounding.dtype) else 1e-12:g}, or do this step in a wider dtype.",
        )
    fused = "use the log-space form (log_softmax, logsigmoid, a loss on logits)"
    return (
        f" The zero came from {limits.short} itself: the result of {where} was rounded to the end of its range.",
        f"Call .float() before {where}, or {fused}." if is_narrow(rounding.dtype) else f"Clamp it above 0, or {fused}.",
    )


def _pole(record: Record, culprit: Culprit) -> tuple[str, str]:
    backward = culprit.origin.phase == "backward"
    why = f"{culprit.event.kernel} met an exact zero{_at(culprit)}."
    if backward:
        why = f"The slope of {culprit.origin.op} is infinite at this input: its gradient divides by an exact zero."
    if culprit.evidence and culprit.evidence.rounding:
        more, fix = _rounded(culprit.evidence.rounding)
        return why + more, fix
    fix = "Keep the argument off that point: add an eps before the op, or clamp it a little inside the range."
    operands = culprit.event.operands
    if operands and all(label and stats.dtype in ("float32", "float64") for label, stats in operands):
        return f"{why} It was given that zero, so this is not precision.", fix
    dtypes = [culprit.event.stats.dtype, *(layer.activation.dtype for layer in record.layers if layer.activation)]
    if any(dtype == "bfloat16" or is_narrow(dtype) for dtype in dtypes):
        why += " It may be a true zero or a rounded one: nantrace.find_fix tells whether fp32 cures it."
        return why, f"{fix} Do that in fp32, since half precision rounds a small eps or margin away."
    return f"{why} No half precision is involved.", fix


def _at(culprit: Culprit) -> str:
    sample = culprit.evidence.sample if culprit.evidence else ()
    known = [number(value) for value in sample if value is not None]
    return f": {culprit.event.base}({', '.join(known)})" if known else ""


def _domain(record: Record, culprit: Culprit) -> tuple[str, str]:
    return (
        f"{_kernel(culprit)} got an argument outside its domain{_at(culprit)}.",
        "Clamp the argument into the domain before the op. Discarding the result with torch.where is not enough, "
        "since the NaN comes back in the gradient.",
    )


def _stored(record: Record, culprit: Culprit) -> tuple[str, str]:
    stats, source = culprit.event.stats, culprit.event.source
    role = source.role if source else "input"
    name = culprit.origin.tensor or "A tensor from outside the step"
    held = f"{name} held {bad_values(stats)} of {stats.size:,} values"
    if role == "gradient":
        return (
            f"{held} before this step began. Backward adds to .grad, so one old overflow looks like a new one at "
            "every step and every loss scale, even 1.",
            "Call model.zero_grad() before each backward pass, after skipped steps too. optimizer.zero_grad() clears "
            "only the tensors that the optimizer holds, so not the model's if those are master copies.",
        )
    if role in ("parameter", "buffer", "state"):
        fix = "Go back to a good checkpoint, and use nantrace.watch to catch the step that spoils it."
        return f"{held} before this step began, so an earlier step or the checkpoint did the damage.", fix
    return f"{held} before any op touched it.", "Mend the data: drop the sample, or fill the values (torch.nan_to_num)."


def _unknown(record: Record, culprit: Culprit) -> tuple[str, str]:
    if not record.ops:
        return "Only module boundaries were measured, so the op and the cause are unknown.", "Trace it with ops=True."
    fix = "nantrace.find_fix tells whether it also fails in fp32, and so whether it is precision or a bug."
    if culprit.event.source is not None and culprit.event.source.role == "unseen":
        return "It was written by a kernel that bypasses PyTorch's dispatcher, or is uninitialised memory.", fix
    sample = culprit.evidence.sample if culprit.evidence else ()
    if culprit.event.source is not None or (culprit.kind == NAN and any(value != value for value in sample)):
        return "The code itself supplies a NaN constant here.", "Use a finite value in its place."
    finite = " It is finite in a wider dtype." if culprit.evidence and culprit.evidence.wider == "finite" else ""
    return f"{_kernel(culprit)} made it from finite operands, for a reason that could not be told.{finite}", fix


def about_the_scale(record: Record, culprits: list[Culprit], safe: SafeScale | None) -> str | None:
    """Routine back-off, or a collapse that no scale will stop."""
    first = culprits[0]
    if first.origin.phase == "optimizer" or first.origin.cause in ("other_rank", "unknown"):
        return None
    if safe is not None:
        bound = f"{power(safe.largest)} is an upper bound, since the overflow hides the layers behind it."
        if record.scaler is None:
            return f"The loss scale, {power(safe.used)}, is too large. {bound}"
        backoffs = max(1, math.ceil(round(math.log(safe.largest / safe.used, record.scaler.backoff_factor), 6)))
        return (
            f"A routine GradScaler back-off from {power(safe.used)}: this step is skipped, so the loss stays flat, and "
            f"the scale settles at {power(safe.largest)} after {backoffs} more "
            f"back-off{'s' * (backoffs > 1)}. {bound}"
        )
    if record.scale_used is None and not is_narrow(first.event.stats.dtype):
        return None
    stubborn = next((culprit for culprit in culprits if culprit.origin.cause != "loss_scale"), None)
    if stubborn is None:
        return None
    if stubborn is not first:
        other = stubborn.origin
        text = f"A smaller loss scale cures that, but not {other.op} in {module_name(other.module)}."
    elif first.scale is not None and first.origin.cause == "overflow":
        text = "Lowering the loss scale cannot help: this gradient overflows even at scale 1."
        if record.scale_used is None:
            text = "No loss scale was seen, so lowering one cannot help. If the loss is scaled, pass scaler= to trace."
    else:
        text = "Lowering the loss scale cannot help: this value does not depend on it."
    if record.scaler is not None:
        return f"{text} No GradScaler setting will: {_COLLAPSE}."
    return text
