"""What is said of a watched step that no replay explained."""

import dataclasses

from .._data.diagnosis import Diagnosis, Origin
from .._data.formats import FP16, format_of, number, power, printable
from .._data.record import Label
from .advice import bad_setting
from .phrases import counted, module_name, tensor_name


def with_line(diagnosis: Diagnosis, label: str, text: str) -> Diagnosis:
    return dataclasses.replace(diagnosis, verdict=((label, text), *diagnosis.verdict))


def only_when_compiled(diagnosis: Diagnosis, drew: bool) -> Diagnosis:
    text = "The step fails only when compiled: its eager replay is finite."
    text += " That replay had other dropout masks, which may be the reason." * drew
    fix = "Keep those lines out of the compiler: move them to a function under `@torch.compiler.disable`."
    unknown = diagnosis.origin is not None and diagnosis.origin.cause == "unknown"
    lines = tuple(("fix", fix) if unknown and line[0] == "fix" else line for line in diagnosis.verdict)
    return with_line(dataclasses.replace(diagnosis, verdict=lines), "run", text)


def with_collapse(diagnosis: Diagnosis, scale: float | None, skipped: int) -> Diagnosis:
    """In place of any talk of a routine back-off."""
    routine = diagnosis.origin is not None and diagnosis.origin.cause == "loss_scale"
    fix = "The scale is not recovering. Check that nothing resets it, and that update() follows each step."
    lines = [("fix", fix) if routine and line[0] == "fix" else line for line in diagnosis.verdict]
    kept = tuple(line for line in lines if not (routine and line[0] == "scale"))
    text = f"The scaler has skipped {counted(skipped, 'step')} in a row; its scale is {power(scale or 0)}."
    return with_line(dataclasses.replace(diagnosis, verdict=kept), "run", text)


def ended_early(steps: int, first: int) -> str:
    return f"Nothing was checked: the script ended after {counted(steps, 'step')}, before --from-step {first}."


def summarise_run(checked: int, failed: int, partial: int, nearest: tuple[float, str] | None) -> str:
    if not checked:
        text = "No training step was checked: no backward pass ran on the main thread."
    else:
        text = f"{counted(checked, 'step')} checked, and {f'{failed:,}' if failed else 'none'} failed."
        text += f" {partial:,} could be seen only in part." * bool(partial)
    if nearest is None:
        return text
    peak, name = nearest
    ratio, side = (FP16.largest / peak, "below") if peak <= FP16.largest else (peak / FP16.largest, "beyond")
    reached = f"{printable(module_name(name))} reached {number(peak)}"
    return f"{text} Nearest the limit: {reached}, {number(ratio)}x {side} fp16's."


def with_replay_line(diagnosis: Diagnosis, path: str, by_a_trainer: bool) -> Diagnosis:
    line = f"step = nantrace.replay({path!r}, model{'' if by_a_trainer else ', compute_loss'})"
    return dataclasses.replace(diagnosis, verdict=(*diagnosis.verdict, ("replay", line)))


def unexplained(reason: str) -> Diagnosis:
    fix = "Wrap the step in nantrace.trace. With snapshot=True, nantrace.replay gives it back."
    return Diagnosis("non_finite", f"The loss or a gradient was inf/NaN, but {reason}.", (("fix", fix),))


def from_another_rank(phase: str) -> Diagnosis:
    lines = (("why", "This rank's own values were finite."), ("fix", "Run `nantrace show` on the folder of reports."))
    origin = Origin(phase, None, None, "other_rank")
    return Diagnosis("non_finite", "inf/NaN came from another rank.", lines, origin=origin)


def left_in_gradients(gradient: Label) -> Diagnosis:
    why = "The gradients of an earlier bad step were never cleared, so every later step fails at any loss scale."
    lines = (("why", why), ("fix", "Call model.zero_grad() before each step, after skipped steps too."))
    origin = Origin("parameter", gradient.module, None, "already_non_finite", gradient.name)
    headline = f"inf/NaN was already in {tensor_name(gradient)} before the step"
    return Diagnosis("non_finite", headline, lines, origin=origin)


def describe_optimizer_damage(
    origin: Origin, ruined: int, dtype: str, eps: float | None, setting: str | None
) -> Diagnosis:
    why = ""
    fix = "Restore a checkpoint, and wrap that optimizer step in nantrace.trace to find the op."
    if origin.cause == "division_by_zero":
        why = f"Its eps of {eps:g} is 0 in {format_of(dtype).short}, so it divides by zero."
        fix = "Keep the weights in fp32 and use autocast, or raise eps to 1e-4."
    elif origin.cause == "hyperparameter":
        why, fix = bad_setting(setting)
    why = f"The loss and gradients were finite, but after the update {ruined} of the parameters were not. {why}".strip()
    headline = f"inf/NaN born in the optimizer's update of {'.'.join(filter(None, (origin.module, origin.tensor)))}"
    return Diagnosis("non_finite", headline, (("why", why), ("fix", fix)), origin=origin)
