"""Writes the warning for each hazard."""

from functools import singledispatch

from .._data.diagnosis import StepWarning
from .._data.findings import AbsorbedOverflow, Climb, LoopMistake, PoisonedState, Underflow
from .._data.formats import FP16, format_of, is_narrow, number, power
from .._data.record import Clipping
from .._data.verdict import Code, Words, plain, text_of
from .overflow import scale_for_fp8
from .phrases import FIND_FIX, listed, module_name, tensor_name


def _warning(kind: str, module: str | None, *words: Words) -> StepWarning:
    return StepWarning(kind, module, plain(words), _text=text_of(words))


@singledispatch
def warning_for(hazard: object) -> StepWarning:
    raise TypeError(f"{type(hazard).__name__} has no wording")


@warning_for.register
def _(found: AbsorbedOverflow) -> StepWarning:
    site, absorber = found.event.site, found.absorber
    needed = f"reached {number(found.magnitude)} and " if found.magnitude else ""
    later = f" So did {listed(list(map(module_name, found.later)), 1)} after it." if found.later else ""
    fix: Words = ("Keep it in fp32: ", FIND_FIX, " lists the modules.")
    if not is_narrow(found.event.stats.dtype):
        fix = "Limit the inputs of that op."
    message = (
        f"{site.op} in {module_name(site.module)} {needed}overflowed {format_of(found.event.stats.dtype).short}; "
        f"{absorber.op} in {module_name(absorber.module)} hid that, so the result is finite but wrong.{later} "
    )
    return _warning("absorbed_overflow", site.module, message, fix)


@warning_for.register
def _(found: Clipping) -> StepWarning:
    limits, module = format_of(found.dtype), found.site.module
    message = (
        f"A cast to {limits.short} in {module_name(module)} clipped values of up to {number(found.peak)} to "
        f"{number(limits.largest)}, so the result is finite but wrong. {scale_for_fp8(found.dtype)}"
    )
    return _warning("absorbed_overflow", module, message)


@warning_for.register
def _(found: Underflow) -> StepWarning:
    remedy = f"A loss scale up to {power(found.largest)} fits this step." if found.largest else "Use a larger scale."
    if found.largest and found.largest <= found.used:
        remedy = "No larger loss scale fits, so use bfloat16 or keep those layers in fp32."
    layers = listed([f"{module_name(name)} ({share:.0%})" for name, share in found.shares.items()], 2)
    message = f"At loss scale {power(found.used)}, about {found.total:.0%} of the gradient values underflow fp16"
    return _warning("underflow", next(iter(found.shares)), f"{message} and are lost, in {layers}. {remedy}")


@warning_for.register
def _(found: PoisonedState) -> StepWarning:
    noun, remedy = "This optimizer state was", "It corrupts later updates: restore it from a checkpoint, or clear it."
    if found.labels[0].role == "buffer":
        noun, remedy = (
            "These buffers were",
            "Skipping the step does not undo that: they have to be restored or reset.",
        )
    names = listed(list(map(tensor_name, found.labels)), 2)
    return _warning("poisoned_state", found.labels[0].module, f"{noun} left non-finite: {names}. {remedy}")


@warning_for.register
def _(found: LoopMistake) -> StepWarning:
    messages: dict[str, Words] = {
        "backward in autocast": "backward was called inside autocast, which can put fp32 gradient ops in low "
        "precision. End the autocast block after the loss.",
        "clipped while scaled": (
            f"Gradients were clipped while still scaled by {power(found.scale or 1)}, so the threshold was too low by "
            "that factor. Call ",
            Code("scaler.unscale_(optimizer)"),
            ", or divide by the scale, before clipping.",
        ),
        "no scaler": (
            "Gradients are fp16 with no loss scaler, so small ones round to zero. Use ",
            Code("torch.amp.GradScaler"),
            " with fp32 weights and autocast, or use bfloat16.",
        ),
        "partly fp16": "Some gradients of this bf16 step are fp16, with no loss scaler, so small ones round to zero. "
        "Make that part bf16 too.",
        "leftover gradients": (
            f"An optimizer step applied gradients left over from the previous step ({tensor_name(found.gradient)}). "
            "Call ",
            Code("zero_grad()"),
            " between steps.",
        ),
    }
    return _warning("loop", found.gradient.module, messages[found.mistake])


@warning_for.register
def _(found: Climb) -> StepWarning:
    (then, before), (step, now) = found.first, found.last
    message = (
        f"Step {step}: the largest value in {module_name(found.module)} has grown from {number(before)} to "
        f"{number(now)} in {step - then} steps. At that rate it passes fp16's limit, {number(FP16.largest)}, in about "
        f"{found.steps_left:,.0f} more steps. If the module runs in fp16, keep it in fp32, or slow its growth with a "
        "norm or weight decay."
    )
    return _warning("climbing", found.module, message)
