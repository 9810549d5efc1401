"""What is said of a step as part of a run."""

import dataclasses
from typing import NamedTuple

from .._data.diagnosis import Diagnosis, Origin
from .._data.findings import Items
from .._data.formats import FP16, format_of, number, power, printable
from .._data.record import Label
from .._data.verdict import Code, Words, plain, row
from .arithmetic import raise_the_optimizers_eps
from .phrases import counted, dotted, in_rows, listed, module_name, sentences, tensor_name
from .sources import bad_setting

_ROUTINE_SKIPS, _ROUTINE_SHARE = 8, 0.05
_TRACE = Code("nantrace.trace", bare=True)


def with_line(diagnosis: Diagnosis, label: str, text: Words) -> Diagnosis:
    return dataclasses.replace(diagnosis, verdict=(row(label, text), *diagnosis.verdict))


def _with_other_fix(diagnosis: Diagnosis, *fix: Words) -> Diagnosis:
    rows = tuple(row("fix", *fix) if each.label == "fix" else each for each in diagnosis.verdict)
    return dataclasses.replace(diagnosis, verdict=rows)


def _without(diagnosis: Diagnosis, label: str) -> Diagnosis:
    return dataclasses.replace(diagnosis, verdict=tuple(each for each in diagnosis.verdict if each.label != label))


def only_when_compiled(diagnosis: Diagnosis, drew: bool) -> Diagnosis:
    text = "The step fails only when compiled: its eager replay is finite."
    if drew:
        text += " That replay had other dropout masks, which may be the reason."
    if diagnosis.origin is not None and diagnosis.origin.cause == "unknown":
        fix = "Keep those lines out of the compiler: move them to a function under "
        diagnosis = _with_other_fix(diagnosis, fix, Code("@torch.compiler.disable"), ".")
    return with_line(diagnosis, "run", text)


def with_collapse(diagnosis: Diagnosis, scale: float | None, skipped: int) -> Diagnosis:
    """In place of any talk of a routine back-off."""
    if diagnosis.origin is not None and diagnosis.origin.cause == "loss_scale":
        fix = "The scale is not recovering. Check that nothing resets it, and that update() follows each step."
        diagnosis = _with_other_fix(_without(diagnosis, "scale"), fix)
    if scale is None:
        text = f"The script has skipped {counted(skipped, 'step')} in a row."
    else:
        text = f"The scaler has skipped {counted(skipped, 'step')} in a row; its scale is {power(scale)}."
    return with_line(diagnosis, "run", text)


class Tally(NamedTuple):
    """Of a whole run."""

    checked: int
    failed: int
    skipped: int  # by a scaler
    back_offs: int  # those among them that had no fault
    late_back_offs: int  # and that came after its first applied step
    has_stalled: bool
    reported: list[int]  # the steps that have reports of an inf or NaN
    onsets: list[int]  # the steps at which the run began to diverge
    remarks: list[str]
    nearest: tuple[float, str] | None  # the largest value in the steps that were traced live, and its module
    is_whole: bool
    only_predicted: bool


def summarise_run(tally: Tally) -> str:
    reported = onsets = remarks = ""
    if tally.reported and tally.only_predicted:
        reported = "An inf or NaN was reported."
    elif tally.reported:
        reported = f"An inf or NaN was reported at {_steps(tally.reported)}."
    if tally.onsets:
        onsets = f"The run diverged from {_steps(tally.onsets)}."
    if tally.remarks:
        remarks = f"As warned above, {' and '.join(tally.remarks)}."
    nearest = "" if reported or onsets or remarks else _nearest(tally.nearest)
    return plain(sentences(_checked(tally), reported, onsets, remarks, _skipped(tally), nearest))


def _steps(steps: list[int]) -> str:
    distinct = [str(step) for step in dict.fromkeys(steps)]
    return f"{'step' if len(distinct) == 1 else 'steps'} {listed(distinct, 8)}"


def _checked(tally: Tally) -> str:
    if not tally.checked and tally.only_predicted:
        return "The model's outputs were checked, and no backward pass ran."
    if not tally.checked:
        return "No training step was checked: no backward pass reached an update."
    checked = f"{counted(tally.checked, 'step')} checked"
    if tally.failed:
        return f"{checked}, and {tally.failed:,} failed."
    has_doubts = tally.reported or tally.onsets or tally.remarks or not _is_routine(tally)
    return f"{checked}." if has_doubts or not tally.is_whole else f"{checked}, and none failed."


def _is_routine(tally: Tally) -> bool:
    """A scaler skips some steps to find its scale, and after that about one each time that the scale grows."""
    has_applied_one = tally.back_offs < tally.checked
    return has_applied_one and tally.late_back_offs <= _ROUTINE_SKIPS + tally.checked * _ROUTINE_SHARE


def _skipped(tally: Tally) -> str:
    if not tally.skipped:
        return ""
    skipped = f"The scaler skipped {counted(tally.skipped, 'step')}"
    if tally.has_stalled:
        return f"{skipped} and stalled, which is not routine."
    if not tally.back_offs:
        return f"{skipped} for a fault, which is not routine."
    if tally.back_offs == tally.checked:
        return f"{skipped} while it looked for a scale that fits, so the model was never updated."
    if not _is_routine(tally):
        return f"{skipped}, which is more than routine. Raise its growth_interval, or clip the gradients."
    if faults := tally.skipped - tally.back_offs:
        skipped += f": {faults:,} for a fault, and {tally.back_offs:,}"
    return f"{skipped} to find a scale that fits, which is routine."


def as_part_of_its_run(diagnosis: Diagnosis, remarks: list[str], optimizers: int, step: int) -> Diagnosis:
    """Of a step that was compared. It cannot vouch for a run in which something else has been seen."""
    if optimizers > 1:
        which = f"The script has {optimizers} optimizers, and only this step's was compared. For the next one, give "
        note = row("note", which, Code(f"--step {step + 1}"), ".")
        diagnosis = dataclasses.replace(diagnosis, verdict=(*diagnosis.verdict, note))
    if diagnosis.status != "healthy" or not remarks:
        return diagnosis
    headline = f"Incomplete: nothing is off in this step, but as warned above, {' and '.join(remarks)}."
    return dataclasses.replace(diagnosis, status="incomplete", headline=headline)


def ended_before(steps: int, wanted: int) -> str:
    ended = f"The script ended after {counted(steps, 'step')}"
    return f"{ended}, with no update at step {wanted} or later to compare. Give an earlier --step."


def _nearest(nearest: tuple[float, str] | None) -> str:
    if nearest is None:
        return ""
    peak, name = nearest
    if peak <= FP16.largest:
        distance = f"{number(FP16.largest / peak)}x below"
    else:
        distance = f"{number(peak / FP16.largest)}x beyond"
    reached = f"{printable(module_name(name))} reached {number(peak)}"
    return f"Nearest the limit in the traced steps: {reached}, {distance} fp16's."


def summarise_children(count: int, reported: int) -> str:
    text = f"Training was followed in {count:,} other {'process' if count == 1 else 'processes'}"
    return f"{text}, and {reported:,} reported trouble." if reported else f"{text}, with no report."


def with_micro_batch(diagnosis: Diagnosis, guilty: int, count: int | None) -> Diagnosis:
    """`count` is None if the step was not over."""
    of = "of this step" if count is None else f"of this step's {count}"
    return with_line(diagnosis, "batch", f"Micro-batch {guilty} {of}, counting from 0.")


def with_items(diagnosis: Diagnosis, rows: tuple[int, ...], items: Items) -> Diagnosis:
    """Say which items of the data set those rows of the batch are."""
    noun, verb = ("item", "That is") if len(rows) == 1 else ("items", "Those are")
    text = f"{verb} {noun} {listed([str(items.indices[at]) for at in rows], 8)} of the data set"
    if items.in_the_whole is not None:
        text += f", a Subset ({listed([str(items.in_the_whole[at]) for at in rows], 8)} of the whole)"
    is_certain = items.in_order or len(items.indices) == 1
    text += "." if is_certain else ", if the collate function keeps their order."
    lines = list(_without(diagnosis, "samples").verdict)
    at = next((at for at, line in enumerate(lines) if line.label in ("damage", "fix")), len(lines))
    lines.insert(at, row("samples", in_rows(rows), " ", text))
    return dataclasses.replace(diagnosis, verdict=tuple(lines))


def with_replay_line(diagnosis: Diagnosis, path: str, by_a_trainer: bool) -> Diagnosis:
    line = f"step = nantrace.replay({path!r}, model{'' if by_a_trainer else ', compute_loss'})"
    replay = row("replay", Code(line, bare=True), paste=(line,))
    return dataclasses.replace(diagnosis, verdict=(*diagnosis.verdict, replay))


def unexplained(reason: str, in_training: bool, step: int, command: str | None) -> Diagnosis:
    what = "The loss, a gradient or a buffer" if in_training else "An output, or a number that the script read,"
    replay = Code("nantrace.replay", bare=True)
    fix: Words = ("Wrap the step in ", _TRACE, ". With snapshot=True, ", replay, " gives it back.")
    if command is not None:
        fix = ("Trace that step as it runs: ", _from_step(step, command))
    lines = (row("why", f"{reason[0].upper()}{reason[1:]}."), row("fix", fix))
    return Diagnosis("non_finite", f"{what} was inf/NaN, and no op can be blamed for certain.", lines)


def _from_step(step: int, command: str) -> Code:
    return Code(f"nantrace run --from-step {step} {command}")


def from_another_rank(phase: str) -> Diagnosis:
    lines = (
        row("why", "This rank's own values were finite."),
        row("fix", "Run ", Code("nantrace show"), " on the folder of reports."),
    )
    origin = Origin(phase, None, None, "other_rank")
    return Diagnosis("non_finite", "inf/NaN came from another rank.", lines, origin=origin)


def left_in_gradients(gradient: Label) -> Diagnosis:
    why = "The gradients of an earlier bad step were never cleared, so every later step fails at any loss scale."
    lines = (
        row("why", why),
        row("fix", "Call ", Code("model.zero_grad()"), " before each step, after skipped steps too."),
    )
    origin = Origin("parameter", gradient.module, None, "already_non_finite", gradient.name)
    headline = f"inf/NaN was already in {tensor_name(gradient)} before the step"
    return Diagnosis("non_finite", headline, lines, origin=origin)


def describe_state_damage(origin: Origin, count: int, since: int, step: int, command: str | None) -> Diagnosis:
    why = f"{counted(count, 'tensor')} of its state went non-finite between steps {since} and {step}. "
    why += "The weights are finite, but one whose update is divided by an infinity never moves again."
    restart = f"Go back to a checkpoint from step {since} or earlier" if since else "Start again"
    fix: Words = f"{restart}, and clip the gradients."
    if command is not None:
        fix = (fix, " To find the op: ", _from_step(since, command))
    headline = f"inf/NaN in the optimizer's state: {dotted(origin.module, origin.tensor)}"
    return Diagnosis("non_finite", headline, (row("why", why), row("fix", fix)), origin=origin)


def describe_optimizer_damage(
    origin: Origin, ruined: int, dtype: str, eps: float | None, setting: str | None, step: int, command: str | None
) -> Diagnosis:
    why: Words = ""
    fix: Words = ("Restore a checkpoint, and wrap that optimizer step in ", _TRACE, " to find the op.")
    if origin.cause == "division_by_zero":
        why = f"Its eps of {eps:g} is 0 in {format_of(dtype).short}, so nothing keeps its divisor off zero."
        fix = raise_the_optimizers_eps(dtype)
    elif origin.cause == "hyperparameter":
        advice = bad_setting(setting)
        why, fix = advice.why, advice.fix
    if command is not None:
        to_trace = ("To find the op, trace that step as it runs: ", _from_step(step, command))
        fix = to_trace if origin.cause == "unknown" else sentences(fix, to_trace)
    what = f"The loss and gradients were finite, but after the update {ruined} of the parameters were not."
    why = sentences(what, why)
    headline = f"inf/NaN born in the optimizer's update of {dotted(origin.module, origin.tensor)}"
    return Diagnosis("non_finite", headline, (row("why", why), row("fix", fix)), origin=origin)
