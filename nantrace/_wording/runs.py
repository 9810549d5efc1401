"""Describes a whole run, when it is stopped and in its last lines."""

import dataclasses
from typing import NamedTuple

from .._data.diagnosis import Diagnosis
from .._data.formats import FP16, number, printable
from .._data.tally import Tally
from .._data.verdict import Code, plain, row
from .phrases import counted, listed, module_name, sentences

_ROUTINE_SKIPS, _ROUTINE_SHARE = 8, 0.05
_MANY_UPDATES = 8


class Ending(NamedTuple):
    """What is known at the end of a run, besides its tally."""

    reported: list[int]  # the steps that have reports of an inf or NaN
    onsets: list[int]  # the steps at which the run began to diverge
    is_whole: bool  # nothing went unchecked for a reason that has been told already
    has_kept_tracing: bool  # for hidden overflows
    last_traced: int | None


def stopped(reason: str, is_finite: bool, keep_going: str | None, what: str) -> str:
    """Explains a stop. `is_finite` is about the model after any restore, and `keep_going` is that option's name."""
    model = (
        "The model has its values from before that step."
        if is_finite
        else "This prevents the script from saving that model."
    )
    hint = keep_going and f"With {keep_going} the {what} would have continued."
    return plain(sentences(f"nantrace stopped the {what}, because {reason}.", model, hint))


def snapshot_not_saved(nbytes: int) -> str:
    return f"The weights were not saved, because they take {nbytes / 2**30:.2g} GiB. Use --snapshot to save them."


def about_fixes(applied: list[str], unmatched: list[str], command: str | None) -> list[str]:
    """Returns the run's last lines about fixes. `command` applies the fixes that this run has verified."""
    lines = []
    if applied:
        lines.append(f"--fix kept {counted(len(applied), 'module')} in fp32.")
    if unmatched:
        names = listed([printable(module_name(name)) for name in unmatched], 8)
        lines.append(f"Warning: --fix names {names}, which no model in this run has. Is that fix for another model?")
    if command:
        lines.append(f"To apply the verified fix without editing the script: {printable(command)}")
    return lines


def with_its_page(summary: str, path: str) -> str:
    gap = "\nnantrace: " if "\n" in summary else " "
    return f"{summary}{gap}The run's page is {printable(path)}"


def resumed(step: int) -> str:
    return f"This job has the weights of step {step:,} of an earlier one, so it continues that run and its reports."


def summarise_run(tally: Tally, ending: Ending) -> str:
    reported = onsets = warned = ""
    if ending.reported and tally.only_predicts:
        reported = "" if tally.bad_calls else "An inf or NaN was reported."
    elif ending.reported:
        reported = f"An inf or NaN was reported at {_steps(ending.reported)}."
    if ending.onsets:
        onsets = f"The run diverged from {_steps(ending.onsets)}."
    if tally.warnings:
        warned = f"As warned above, {' and '.join(tally.warnings.values())}."
    unchecked = _unchecked(tally, ending)
    is_clean = not (ending.reported or onsets or warned)
    checked = _checked(tally, none_failed=is_clean and not unchecked and ending.is_whole and _is_routine(tally))
    largest = _largest(tally.largest) if is_clean else ""
    return plain(sentences(checked, reported, onsets, warned, unchecked, _skipped(tally), largest))


def _steps(steps: list[int]) -> str:
    distinct = [str(step) for step in dict.fromkeys(steps)]
    return f"{'step' if len(distinct) == 1 else 'steps'} {listed(distinct, 8)}"


def _checked(tally: Tally, none_failed: bool) -> str:
    if tally.only_predicts:
        calls = f"The outputs of {counted(tally.calls, 'model call')} were checked"
        return (
            f"{calls}, and {tally.bad_calls:,} held an inf or NaN."
            if tally.bad_calls
            else f"{calls}. No backward pass ran."
        )
    if not tally.steps:
        return "No training step was checked: no backward pass reached an update."
    checked = f"{counted(tally.checked, 'step')} checked"
    if tally.first_step:
        checked += f" from step {tally.first_step:,} on"
    if tally.failed:
        return f"{checked}, and {tally.failed:,} failed."
    return f"{checked}, and none failed." if none_failed else f"{checked}."


def _unchecked(tally: Tally, ending: Ending) -> str:
    if tally.unfinished_checks:
        return f"{counted(tally.unfinished_checks, 'check')} did not finish."
    if ending.has_kept_tracing or tally.failed:
        return ""
    after = "" if ending.last_traced is None else f" after step {ending.last_traced:,}"
    return f"No step{after} could be traced, so nantrace would have missed an overflow that a later op hides."


def _is_routine(tally: Tally) -> bool:
    """Returns whether the skips are routine: some to find the scale, then about one each time that the scale grows."""
    has_applied_one = tally.back_offs < tally.checked
    return has_applied_one and tally.late_back_offs <= _ROUTINE_SKIPS + tally.checked * _ROUTINE_SHARE


def _skipped(tally: Tally) -> str:
    if not tally.skipped:
        return ""
    skipped = f"The scaler skipped {counted(tally.skipped, 'step')}"
    if tally.has_stalled:
        return f"{skipped} and stalled, which is not routine."
    if not tally.back_offs:
        return f"{skipped} because of a failure, which is not routine."
    if tally.back_offs == tally.checked:
        return f"{skipped} while it looked for a scale that fits, so the model was never updated."
    if not _is_routine(tally):
        return f"{skipped}, which is more than usual. Raise its growth_interval, or clip the gradients."
    if faults := tally.skipped - tally.back_offs:
        skipped += f": {faults:,} because of a failure, and {tally.back_offs:,}"
    return f"{skipped} to find a scale that fits, which is routine."


def _largest(largest: tuple[float, str] | None) -> str:
    if largest is None:
        return ""
    peak, name = largest
    return (
        f"Largest value seen: {number(peak)}, in {printable(module_name(name))}. fp16 overflows at {FP16.largest:,.0f}."
    )


def summarise_children(count: int, reported: int) -> str:
    text = f"Training was checked in {count:,} other {'process' if count == 1 else 'processes'}"
    return f"{text}, and {reported:,} reported a problem." if reported else f"{text}, with no report."


def as_part_of_its_run(diagnosis: Diagnosis, warned: list[str], optimizers: int, step: int) -> Diagnosis:
    """Adds the run's context to a comparison. One healthy step cannot confirm a run that had a warning."""
    if optimizers > 1:
        which = f"The script has {optimizers} optimizers, and only this step's was compared. For the next one, give "
        note = row("note", which, Code(f"--step {step + 1}"), ".")
        diagnosis = dataclasses.replace(diagnosis, verdict=(*diagnosis.verdict, note))
    if diagnosis.status != "healthy" or not warned:
        return diagnosis
    headline = f"Incomplete: no precision problem was found in this step, but as warned above, {' and '.join(warned)}."
    return dataclasses.replace(diagnosis, status="incomplete", headline=headline)


def with_a_hint_for_loops(diagnosis: Diagnosis, updates: int) -> Diagnosis:
    """Recommends `nantrace.run` if a trace contained many optimizer steps. `updates` is their number."""
    if updates < _MANY_UPDATES:
        return diagnosis
    note = row(
        "note",
        f"This trace contains {updates:,} optimizer steps. Around a loop, use ",
        Code("with nantrace.run():"),
        ". It is far faster, names the step, and raises before the weights are corrupted.",
    )
    return dataclasses.replace(diagnosis, verdict=(*diagnosis.verdict, note))


def ended_before(steps: int, wanted: int) -> str:
    ended = f"The script ended after {counted(steps, 'step')}"
    return f"{ended}, with no update at step {wanted} or later to compare. Give an earlier --step."
