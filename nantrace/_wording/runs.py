"""What is said of a step as part of a run."""

import dataclasses

from .._data.diagnosis import Diagnosis, Origin
from .._data.findings import Items
from .._data.formats import FP16, format_of, number, power, printable
from .._data.record import Label
from .arithmetic import raise_the_optimizers_eps
from .phrases import counted, in_rows, listed, module_name, tensor_name
from .sources import bad_setting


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
    text = f"The script has skipped {counted(skipped, 'step')} in a row."
    if scale is not None:
        text = f"The scaler has skipped {counted(skipped, 'step')} in a row; its scale is {power(scale)}."
    return with_line(dataclasses.replace(diagnosis, verdict=kept), "run", text)


def summarise_run(
    checked: int,
    failed: int,
    reported: list[int],
    nearest: tuple[float, str] | None,
    is_whole: bool,
    only_predicted: bool,
) -> str:
    """`reported` are the steps that have reports. `nearest` is from the steps that were traced live."""
    if not checked and only_predicted:
        text = "The model's outputs were checked, and no backward pass ran."
    elif not checked:
        text = "No training step was checked: no backward pass reached an update."
    elif failed:
        text = f"{counted(checked, 'step')} checked, and {failed:,} failed."
    elif reported or not is_whole:
        text = f"{counted(checked, 'step')} checked."
    else:
        text = f"{counted(checked, 'step')} checked, and none failed."
    if reported and only_predicted:
        text += " An inf or NaN was reported."
    elif reported:
        steps = [str(step) for step in dict.fromkeys(reported)]
        text += f" An inf or NaN was reported at {'step' if len(steps) == 1 else 'steps'} {listed(steps, 8)}."
    if nearest is None:
        return text
    peak, name = nearest
    ratio, side = (FP16.largest / peak, "below") if peak <= FP16.largest else (peak / FP16.largest, "beyond")
    reached = f"{printable(module_name(name))} reached {number(peak)}"
    return f"{text} Nearest the limit in the traced steps: {reached}, {number(ratio)}x {side} fp16's."


def summarise_children(count: int, reported: int) -> str:
    text = f"Training was followed in {count:,} other {'process' if count == 1 else 'processes'}"
    return f"{text}, and {reported:,} reported an inf or NaN." if reported else f"{text}, with no report."


def with_micro_batch(diagnosis: Diagnosis, guilty: int, count: int | None) -> Diagnosis:
    """`count` is None if the step was not over."""
    of = "of this step" if count is None else f"of this step's {count}"
    return with_line(diagnosis, "batch", f"Micro-batch {guilty} {of}, counting from 0.")


def with_items(diagnosis: Diagnosis, rows: tuple[int, ...], items: Items) -> Diagnosis:
    """Say which items of the data set those rows of the batch are."""
    noun, verb = ("item", "That is") if len(rows) == 1 else ("items", "Those are")
    text = f"{verb} {noun} {listed([str(items.indices[row]) for row in rows], 8)} of the data set"
    if items.in_the_whole is not None:
        text += f", a Subset ({listed([str(items.in_the_whole[row]) for row in rows], 8)} of the whole)"
    text += "." if items.in_order or len(items.indices) == 1 else ", if the collate function keeps their order."
    lines = [line for line in diagnosis.verdict if line[0] != "samples"]
    at = next((at for at, line in enumerate(lines) if line[0] in ("damage", "fix")), len(lines))
    lines.insert(at, ("samples", f"{in_rows(rows)} {text}"))
    return dataclasses.replace(diagnosis, verdict=tuple(lines))


def with_replay_line(diagnosis: Diagnosis, path: str, by_a_trainer: bool) -> Diagnosis:
    line = f"step = nantrace.replay({path!r}, model{'' if by_a_trainer else ', compute_loss'})"
    return dataclasses.replace(diagnosis, verdict=(*diagnosis.verdict, ("replay", line)))


def unexplained(reason: str, in_training: bool, step: int, command: str | None) -> Diagnosis:
    what = "The loss, a gradient or a buffer" if in_training else "An output, or a number that the script read,"
    fix = "Wrap the step in nantrace.trace. With snapshot=True, nantrace.replay gives it back."
    if command is not None:
        fix = f"Trace that step as it runs: {_from_step(step, command)}"
    lines = (("why", f"{reason[0].upper()}{reason[1:]}."), ("fix", fix))
    return Diagnosis("non_finite", f"{what} was inf/NaN, and no op can be blamed for certain.", lines)


def _from_step(step: int, command: str) -> str:
    return f"`nantrace run --from-step {step} {command}`"


def from_another_rank(phase: str) -> Diagnosis:
    lines = (("why", "This rank's own values were finite."), ("fix", "Run `nantrace show` on the folder of reports."))
    origin = Origin(phase, None, None, "other_rank")
    return Diagnosis("non_finite", "inf/NaN came from another rank.", lines, origin=origin)


def left_in_gradients(gradient: Label) -> Diagnosis:
    why = "The gradients of an earlier bad step were never cleared, so every later step fails at any loss scale."
    lines = (("why", why), ("fix", "Call `model.zero_grad()` before each step, after skipped steps too."))
    origin = Origin("parameter", gradient.module, None, "already_non_finite", gradient.name)
    headline = f"inf/NaN was already in {tensor_name(gradient)} before the step"
    return Diagnosis("non_finite", headline, lines, origin=origin)


def describe_state_damage(origin: Origin, count: int, since: int, step: int, command: str | None) -> Diagnosis:
    why = f"{counted(count, 'tensor')} of its state went non-finite between steps {since} and {step}. "
    why += "The weights are finite, but one whose update is divided by an infinity never moves again."
    restart = f"Go back to a checkpoint from step {since} or earlier" if since else "Start again"
    fix = f"{restart}, and clip the gradients."
    if command is not None:
        fix += f" To find the op: {_from_step(since, command)}"
    headline = f"inf/NaN in the optimizer's state: {'.'.join(filter(None, (origin.module, origin.tensor)))}"
    return Diagnosis("non_finite", headline, (("why", why), ("fix", fix)), origin=origin)


def describe_optimizer_damage(
    origin: Origin, ruined: int, dtype: str, eps: float | None, setting: str | None, step: int, command: str | None
) -> Diagnosis:
    why = ""
    fix = "Restore a checkpoint, and wrap that optimizer step in nantrace.trace to find the op."
    if origin.cause == "division_by_zero":
        why = f"Its eps of {eps:g} is 0 in {format_of(dtype).short}, so nothing keeps its divisor off zero."
        fix = raise_the_optimizers_eps(dtype)
    elif origin.cause == "hyperparameter":
        why, fix, _ = bad_setting(setting)
    if command is not None:
        to_trace = f"To find the op, trace that step as it runs: {_from_step(step, command)}"
        fix = to_trace if origin.cause == "unknown" else f"{fix} {to_trace}"
    why = f"The loss and gradients were finite, but after the update {ruined} of the parameters were not. {why}".strip()
    headline = f"inf/NaN born in the optimizer's update of {'.'.join(filter(None, (origin.module, origin.tensor)))}"
    return Diagnosis("non_finite", headline, (("why", why), ("fix", fix)), origin=origin)
