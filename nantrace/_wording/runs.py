"""What is said of a watched step that no replay explained."""

import dataclasses

from .._data.diagnosis import Diagnosis, Origin
from .._data.formats import format_of
from .._data.record import Label
from .advice import bad_setting
from .phrases import tensor_name


def with_line(diagnosis: Diagnosis, label: str, text: str) -> Diagnosis:
    return dataclasses.replace(diagnosis, verdict=((label, text), *diagnosis.verdict))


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
