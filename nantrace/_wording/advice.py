"""For each cause: why it happened, and the remedy for that cause and no other."""

import math
from collections.abc import Callable

from .._data import ops
from .._data.findings import Culprit, Findings
from .._data.formats import FP32, format_of, is_narrow, number, power
from .._data.kinds import NAN
from .._data.record import Rounding
from .phrases import bad_values, counted, has_half_precision, module_name, place_name

Advice = tuple[str, str]  # why, and the fix
_SHORT_INTERVAL = 500  # steps between a GradScaler's attempts to grow
_ASK_FIND_FIX = "nantrace.find_fix tells whether it also fails in fp32, and so whether it is precision or a bug."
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
        "It averaged over nothing: an empty tensor, a count of 0, every label ignored, or the variance of a single "
        "value. This is the batch, not precision.",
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
_EXPLAINERS: dict[str, Callable[[Findings, Culprit], Advice]] = {}


def _explains(cause: str) -> Callable[[Callable[[Findings, Culprit], Advice]], None]:
    return lambda explainer: _EXPLAINERS.update({cause: explainer})


def explain(found: Findings, culprit: Culprit) -> Advice:
    cause = culprit.origin.cause
    return _FIXED[cause] if cause in _FIXED else _EXPLAINERS[cause](found, culprit)


def _kernel(culprit: Culprit) -> str:
    kernel = culprit.event.kernel or "it"
    backward = culprit.origin.phase == "backward" and culprit.origin.op not in (kernel, None)
    return f"{kernel}, in the gradient of {culprit.origin.op}," if backward else kernel


def _too_large(culprit: Culprit) -> str:
    limits, magnitude = format_of(culprit.event.stats.dtype), culprit.origin.magnitude
    limit = f"{limits.short}'s largest value, {number(limits.largest)}"
    if magnitude is None:
        return f"A value in {_kernel(culprit)} went beyond {limit}."
    ratio = magnitude / limits.largest
    excess = f"{number(ratio)} times" if ratio >= 2 else f"{ratio - 1:.0%} over" if ratio >= 1.01 else "just over"
    return f"{_kernel(culprit)} needed {number(magnitude)}, which is {excess} {limit}."


def _was_dropped(found: Findings, culprit: Culprit) -> bool:
    """The loss did without it, and yet it reached the gradients."""
    harmed = found.damage.harmed if found.damage else {}
    return culprit.origin.phase == "forward" and "gradient" in harmed and not {"loss", "checked"} & set(harmed)


_DROPPED = " The loss is finite, because a later mask or clamp drops the value; it comes back in the gradient, times 0."
_MASK_FIRST = "Mask or clamp this op's argument, not its result: at padding, give it 0 or another harmless value."


@_explains("overflow")
def _(found: Findings, culprit: Culprit) -> Advice:
    origin, why, dtype = culprit.origin, _too_large(culprit), culprit.event.stats.dtype
    fits_fp32 = (origin.magnitude or math.inf) <= FP32.largest
    if culprit.event.base in ops.MOVES and origin.magnitude == FP32.largest:
        why += " That is fp32's own limit, as masks use it, and the cast rounds it to infinity."
        return why, "Mask with torch.finfo(dtype).min of the narrow dtype, or with a modest value such as -1e4."
    if not fits_fp32 and (origin.magnitude or not is_narrow(dtype)):
        if _was_dropped(found, culprit):
            return why + _DROPPED, _MASK_FIRST
        fix = "Bound the values that feed it: clamp or normalise them, or work in log space."
        if culprit.scale is not None:
            fix = "Stop the gradient from growing through this op: initialise smaller, normalise, or truncate the "
            fix += "recurrence. Clipping comes too late."
        if has_half_precision(found, culprit):  # which may have rounded what feeds it
            return f"{why} It does not fit fp32 either.", f"{fix} {_ASK_FIND_FIX}"
        return f"{why} The values themselves have exploded; this is not mixed precision.", fix
    why += " It fits fp32, so this is precision." * fits_fp32
    other = ", or use bfloat16" * is_narrow(dtype)
    if origin.phase == "optimizer":
        return why, "Keep the weights and the optimizer's state in fp32, and get the speed from autocast."
    if culprit.event.inner is not None:
        return why, f"Compute {origin.op}.backward in fp32 (call .float() on its saved tensors), or use a built-in op."
    if not origin.module:
        return why, f"Call .float() on that op's inputs, with autocast off around it{other}."
    later = "Later layers may overflow too: nantrace.find_fix finds the whole set and proves it."
    return why, f"nantrace.keep_fp32(model, [{origin.module!r}]){other}. {later}"


@_explains("loss_scale")
def _(found: Findings, culprit: Culprit) -> Advice:
    safe, scaler = found.safe_scale, found.record.scaler
    if safe is None:
        return _too_large(culprit), "Mend the other origin first; a smaller loss scale cures only this one."
    exact = "nantrace.find_fix finds the largest scale that works"
    if scaler is None:
        return _too_large(culprit), f"Lower the loss scale, or let torch.amp.GradScaler choose it. {exact}."
    fix = f"No fix is needed if the skips stop. To do without them, start lower: {exact}."
    if scaler.growth_interval < _SHORT_INTERVAL:
        fix += f" growth_interval={scaler.growth_interval} tries too large a scale that often: raise it to 2000."
    return _too_large(culprit), fix


def _rounded(rounding: Rounding) -> Advice:
    limits = format_of(rounding.dtype)
    where = f"{rounding.op} in {module_name(rounding.module)}"
    if rounding.constant is not None:
        return (
            f" The zero came from {limits.short} itself: an eps of {rounding.constant:g} rounds to 0 there.",
            f"Raise that eps to {1e-4 if is_narrow(rounding.dtype) else 1e-12:g}, or do this step in a wider dtype.",
        )
    fused = "use the log-space form (log_softmax, logsigmoid, a loss on logits)"
    half = rounding.dtype not in ("float32", "float64")
    return (
        f" The zero came from {limits.short} itself: the result of {where} was rounded to the end of its range.",
        f"Call .float() before {where}, or {fused}." if half else f"Clamp it above 0, or {fused}.",
    )


@_explains("division_by_zero")
def _(found: Findings, culprit: Culprit) -> Advice:
    origin, operands = culprit.origin, culprit.event.operands
    if origin.phase == "backward" and origin.op in ops.EIGEN:
        return (
            f"The gradient of {origin.op} divides by the gaps between its values, and two of them are equal. The "
            "vectors of a repeated value have no gradient.",
            "Use only the values (eigvalsh, svdvals), or part them with a different small shift on each diagonal "
            "entry. Adding eps times the identity leaves them equal.",
        )
    why = f"{culprit.event.kernel} met an exact zero{_at(culprit)}."
    if origin.phase == "backward":
        why = f"The slope of {origin.op} is infinite at this input: its gradient divides by an exact zero."
    if culprit.evidence and culprit.evidence.rounding:
        more, fix = _rounded(culprit.evidence.rounding)
        return why + more, fix
    if origin.phase == "optimizer" and not is_narrow(culprit.event.stats.dtype):
        return why, "Give the divisor an eps above 0, such as the optimizer's own eps=1e-8."
    fix = "Keep the argument off that point: add an eps before the op, or clamp it a little inside the range."
    if _was_dropped(found, culprit):
        return why + _DROPPED, _MASK_FIRST.replace("0 or another", "1 or another")
    if operands and all(o.label and not o.copied and o.stats.dtype in ("float32", "float64") for o in operands):
        return f"{why} It was given that zero, so this is not precision.", fix
    if has_half_precision(found, culprit):
        why += " It may be a true zero or a rounded one: nantrace.find_fix tells whether fp32 cures it."
        return why, f"{fix} Do that in fp32, since half precision rounds a small eps or margin away."
    return f"{why} No half precision is involved.", fix


def _at(culprit: Culprit) -> str:
    sample = culprit.evidence.sample if culprit.evidence else ()
    known = [number(value) for value in sample if value is not None]
    return f": {culprit.event.base}({', '.join(known)})" if known else ""


@_explains("domain")
def _(found: Findings, culprit: Culprit) -> Advice:
    if culprit.evidence and culprit.evidence.name:
        return (
            "The function on this line answers NaN for an argument outside its domain, as logdet does for a negative "
            "determinant.",
            "Keep the argument inside the domain, or use a form that is defined everywhere, such as slogdet.",
        )
    why = f"{_kernel(culprit)} got an argument outside its domain{_at(culprit)}."
    if has_half_precision(found, culprit):
        why += " Rounding may have pushed it there: nantrace.find_fix tells whether fp32 cures it."
    return why + _DROPPED * _was_dropped(found, culprit), (
        "Clamp the argument into the domain before the op, or mend what feeds it. Discarding the result with "
        "torch.where is not enough, since the NaN comes back in the gradient."
    )


@_explains("already_non_finite")
def _(found: Findings, culprit: Culprit) -> Advice:
    stats, source = culprit.event.stats, culprit.event.source
    role = source.role if source else "input"
    name = culprit.origin.tensor or "A tensor from outside the step"
    held = f"{name} held {bad_values(stats)} of {counted(stats.size, 'value')}"
    if role == "python" and stats.size == 1:  # one number, which may have filled many places
        held = f"{name} was given {'a NaN' if stats.nans else 'an inf'} from Python"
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


@_explains("hyperparameter")
def _(found: Findings, culprit: Culprit) -> Advice:
    source = culprit.event.source
    return bad_setting(f"{source.name}, a tensor" if source else culprit.evidence and culprit.evidence.name)


def bad_setting(setting: str | None) -> Advice:
    return (
        f"One of the optimizer's own settings is not finite: {setting}.",
        "Mend what sets it, such as a schedule that divides by a warm-up of 0 steps, and restore the weights.",
    )


@_explains("outside_torch")
def _(found: Findings, culprit: Culprit) -> Advice:
    return (
        "No torch op made it. It came in on this line, from Python or NumPy.",
        "Follow that value back: look for a mean of nothing, a division by zero, missing data or a NaN constant. "
        "numpy.seterr(all='raise') stops where NumPy makes one.",
    )


@_explains("unknown")
def _(found: Findings, culprit: Culprit) -> Advice:
    if not found.record.ops:
        return "Only module boundaries were measured, so the op and the cause are unknown.", "Trace it with ops=True."
    if culprit.event.opaque == "triton":
        return (
            f"The Triton kernel {culprit.event.kernel} made it, from operands that did not hold it.",
            "Look in that kernel for a division, root, log or exp of such values, for a store that does not fit the "
            "output's dtype, and for a masked load without `other=` or a part of the output that is never stored.",
        )
    if culprit.event.opaque:
        return (
            "A fused kernel made it, from operands that did not hold it. Which of its ops did so cannot be seen.",
            "Trace the step eagerly. If that fails too, it names the op and the cause. If it is finite, keep these "
            "lines out of the compiler: move them to a function under `@torch.compiler.disable`.",
        )
    if culprit.event.between is not None:
        return _overwritten(culprit, culprit.event.between)
    if culprit.event.source is not None:
        return (
            "It was written by a kernel that bypasses PyTorch's dispatcher, or is uninitialised memory.",
            _ASK_FIND_FIX,
        )
    finite = " It is finite in a wider dtype." if culprit.evidence and culprit.evidence.wider == "finite" else ""
    what = "it from finite operands" if culprit.event.made & culprit.kind else "a NaN" if culprit.kind == NAN else "it"
    return f"{_kernel(culprit)} made {what}, for a reason that could not be told.{finite}", _ASK_FIND_FIX


def _overwritten(culprit: Culprit, between: tuple[str | None, ...]) -> Advice:
    why = "Finite values were overwritten by a kernel that bypasses PyTorch's dispatcher, such as an extension's."
    if culprit.origin.phase == "parameter":
        return (
            f"{why} NumPy or another thread can do the same.",
            "Look for the code that holds this tensor or shares its memory, and writes to it in place.",
        )
    if culprit.origin.phase == "forward" and set(between) - {culprit.origin.module}:
        where = zip((" The tensor came from {}", ", and was found so in {}"), map(module_name, between))
        why += "".join(words.format(name) for words, name in where) + "."
    if op := culprit.event.or_made_by:
        why += f" Or else {op} made it, and it was that op's input that the kernel overwrote."
    return why, f"Check what each extension that is called there writes in place. {_ASK_FIND_FIX}"


def about_the_scale(found: Findings) -> str | None:
    """Routine back-off, or a collapse that no scale will stop."""
    record, first, safe = found.record, found.culprits[0], found.safe_scale
    if first.origin.phase == "optimizer" or first.origin.cause in ("other_rank", "unknown"):
        return None
    if safe is not None:
        bound = f"{power(safe.largest)} or lower; perhaps far lower, since this overflow hides the layers behind it."
        if record.scaler is None:
            return f"The loss scale, {power(safe.used)}, is too large. It has to be {bound}"
        return (
            f"A routine GradScaler back-off from {power(safe.used)}: this step is skipped, so the loss stays flat, "
            f"and so are the next until the scale fits. That is at {bound}"
        )
    stubborn = next((culprit for culprit in found.culprits if culprit.origin.cause != "loss_scale"), None)
    if stubborn is None or not (is_narrow(first.event.stats.dtype) or record.scaler or (record.scale_used or 0) > 1):
        return None
    if stubborn is not first:
        text = f"A smaller loss scale cures that, but not what is born in {place_name(stubborn)}."
    elif first.scale is not None and first.origin.cause == "overflow":
        text = "Lowering the loss scale cannot help: this gradient overflows even at scale 1."
        if record.scale_used is None:
            text = "No loss scale was seen, so lowering one cannot help. If the loss is scaled, pass scaler= to trace."
    else:
        text = "Lowering the loss scale cannot help: this value does not depend on it."
    if record.scaler is None or not record.passes:
        return text
    if found.damage and "gradient" not in found.damage.harmed:
        return f"{text} The gradients are finite, so the scaler does not skip this step."
    return f"{text} While this recurs, the scaler skips each step and the scale collapses towards 0."
