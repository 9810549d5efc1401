"""Describes when a run began to go wrong, the evidence, and the fix for that cause."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from .._data.diagnosis import UNDEFINED, Diagnosis, Onset
from .._data.formats import number, percent, power
from .._data.incident import Began
from .._data.metrics import Change, Trouble
from .._data.verdict import Code, Text, Words, row
from .phrases import UNTRIED, module_name, sentences

_MOST_CHANGES = 3
_GO_BACK = "Go back to a checkpoint from before that step."


class _Told(NamedTuple):
    headline: str
    evidence: str
    remedy: Words
    figure: str = "update / weight"  # the name of the series


def _rate_jump(trouble: Trouble, module: str | None) -> _Told:
    evidence = f"The learning rate went {_from_to(trouble)} at step {trouble.step:,}, far above any earlier value."
    remedy = "Check the schedule. On a resume, load the scheduler's state too. If the jump is intended, add a warmup."
    return _Told("the learning rate jumped", evidence, sentences(remedy, _GO_BACK))


def _optimizer_reset(trouble: Trouble, module: str | None) -> _Told:
    before, after = f"{trouble.before:,.0f}", f"{trouble.after:,.0f}"
    evidence = f"The optimizer had state for {before} parameters. At step {trouble.step:,} it had state for {after}."
    save = ("Save and load ", Code("optimizer.state_dict()"), " with the weights.")
    remedy = sentences(save, "If the state is lost, warm up the learning rate again.")
    return _Told("the optimizer lost its state", evidence, remedy, "with state")


def _after_a_change(headline: str, remedy: Words) -> Callable[[Trouble, str | None], _Told]:
    """Returns a describer with no evidence of its own, because the change is listed with all the others."""
    return lambda trouble, module: _Told(headline, "", remedy)


def _described(change: Change) -> str:
    step = f"at step {change.step:,}"
    if change.what == "group":
        rate = "" if change.after is None else f", with a learning rate of {change.after:.3g}"
        return f"Parameter group {change.group} was added {step}{rate}."
    if change.what == "eval":
        return f"The number of modules in eval mode went from {change.before} to {change.after} {step}."
    group = "" if change.group is None else f" of group {change.group}"
    return f"The optimizer's {change.what}{group} went from {change.before!r:.30} to {change.after!r:.30} {step}."


def _evidence(told: _Told, trouble: Trouble) -> Text:
    return sentences(told.evidence, *map(_described, trouble.changes[:_MOST_CHANGES]), _about_the_loss(trouble))


def _weights_replaced(trouble: Trouble, module: str | None) -> _Told:
    whose = f"A weight of {module}" if module else "A weight"
    evidence = f"{whose} changed by {percent(trouble.after)} between the last update and step {trouble.step:,}."
    remedy = (
        "Find what writes to the weights between steps: loading a checkpoint, swapping in averaged weights without "
        "swapping them back, or reinitializing a layer."
    )
    return _Told("something other than the optimizer changed the weights", evidence, remedy, "change")


def _stale_gradients(trouble: Trouble, module: str | None) -> _Told:
    evidence = f"For {trouble.after:,.0f} steps, every backward pass has added to the gradients of the previous update."
    remedy = ("Call ", Code("optimizer.zero_grad()"), " after each update.")
    return _Told(f"the gradients{f' of {module}' if module else ''} are never cleared", evidence, remedy)


def _bad_batch(trouble: Trouble, module: str | None) -> _Told:
    before, after = number(trouble.before), number(trouble.after)
    if not math.isfinite(trouble.after):
        evidence = "The batch contains an inf or NaN. No earlier batch did."
    elif trouble.figure == "peak":
        evidence = f"The batch contains a value of {after}. No earlier batch exceeded {before}."
    else:
        evidence = f"The values in the batch vary by {after}. In every earlier batch they varied by at least {before}."
    remedy = f"Look at the data of step {trouble.step:,}, and fix it or filter it out."
    return _Told("a batch was very different from the earlier ones", evidence, remedy, f"batch {trouble.figure}")


def _scale_collapse(trouble: Trouble, module: str | None) -> _Told:
    fall = f"The loss scale has since gone from {power(trouble.before)} to {power(trouble.after)}."
    evidence = f"{fall} The loss is finite, but the model is not being trained."
    return _Told("the scaler began to skip every step", evidence, "")


def _attention_logits(trouble: Trouble, module: str | None) -> _Told:
    growth = f"The largest logit in {module_name(module)} went {_from_to(trouble)}"
    evidence = f"{growth}, so each query now attends to one key."
    remedy = f"Normalize the queries and the keys (QK norm), or lower the learning rate{_now(trouble)}."
    return _Told("the attention logits grew too large", evidence, remedy, "largest logit")


def _diverging(trouble: Trouble, module: str | None) -> _Told:
    lower = f"Lower the learning rate{_now(trouble)}"
    if trouble.figure == "activation":
        evidence = f"The output of {module_name(module)} grew {_from_to(trouble)}."
        remedy = f"{lower}, add weight decay, normalize that output, or put a penalty on its size."
        return _Told("the activations began to grow too large", evidence, remedy, "activation")
    if trouble.figure == "weight":
        evidence = f"The weights of {module_name(module)} had shrunk {_from_to(trouble)}."
        remedy = (
            f"{lower}. If a norm follows that layer, exclude the layer from weight decay: its relative updates grow as "
            "its weights shrink."
        )
        return _Told("the loss spiked", evidence, remedy, "weight")
    if trouble.after < 0:
        remedy = (
            "A term of the loss may have no lower bound. Find the term that keeps falling as the model's values grow, "
            "and bound it."
        )
        return _Told("the loss began to fall without bound", _steady(trouble), remedy)
    remedy = f"{lower} or warm it up, and clip the gradients. If a target comes from the model itself, bound it."
    return _Told("the loss began to rise", _steady(trouble), remedy)


def _steady(trouble: Trouble) -> str:
    return (
        ""
        if trouble.changes
        else "Before that step, the optimizer's settings and the value ranges of the batches were stable."
    )


def _unknown(trouble: Trouble, module: str | None) -> _Told:
    return _Told("the loss jumped for an unknown reason", "", "Look at what the script does at that step.")


def _from_to(trouble: Trouble) -> str:
    return f"from {number(trouble.before)} to {number(trouble.after)}"


def _now(trouble: Trouble) -> str:
    return "" if trouble.rate is None else f" (it is {trouble.rate:.3g})"


_TELLERS: dict[str, Callable[[Trouble, str | None], _Told]] = {
    "rate_jump": _rate_jump,
    "optimizer_reset": _optimizer_reset,
    "setting_changed": _after_a_change("a setting of the optimizer changed", "Undo that change, or make it gradually."),
    "group_added": _after_a_change(
        "a parameter group was added", "Give that group a lower learning rate, or warm it up."
    ),
    "mode_changed": _after_a_change(
        "the model's mode changed", ("After an evaluation, call ", Code("model.train()"), " again.")
    ),
    "weights_replaced": _weights_replaced,
    "stale_gradients": _stale_gradients,
    "bad_batch": _bad_batch,
    "scale_collapse": _scale_collapse,
    "attention_logits": _attention_logits,
    "diverging": _diverging,
    "unknown": _unknown,
}


def _about_the_loss(trouble: Trouble) -> str:
    if trouble.usual_loss is None or trouble.worst_loss is None or trouble.cause == "scale_collapse":
        return ""
    (step, worst), usual = trouble.worst_loss, trouble.usual_loss
    if trouble.figure == "activation" and abs(worst) < 2 * abs(usual):
        return ""
    return f"The loss had been about {number(usual)}, and reached {number(worst)} at step {step:,}."


def diverging(began: Began) -> Diagnosis:
    """Describes a run that diverges with no inf or NaN."""
    trouble = began.trouble
    told = _TELLERS[trouble.cause](*began)
    rows = [row("began", _evidence(told, trouble))]
    if told.remedy:
        rows.append(row("fix", sentences(UNTRIED, told.remedy)))
    headline = f"The run has been diverging since step {trouble.step:,}, when {told.headline}"
    return Diagnosis("diverging", headline, tuple(rows), onset=began.onset, evidence_name=told.figure)


def with_onset(diagnosis: Diagnosis, start: Began, step: int) -> Diagnosis:
    """Adds the onset to a failure at `step`.

    An earlier onset comes first. If it explains the failure, its fix replaces the op's.
    """
    trouble = start.trouble
    told = _TELLERS[trouble.cause](*start)
    diagnosis = dataclasses.replace(diagnosis, onset=start.onset, evidence_name=told.figure)
    is_this_batch = trouble.cause == "bad_batch" and trouble.step == step
    if is_this_batch or trouble.cause in ("scale_collapse", "unknown"):
        began = row(
            "began",
            sentences(
                f"At step {trouble.step:,}, {told.headline}.",
                told.evidence,
                *map(_described, trouble.changes[:_MOST_CHANGES]),
            ),
        )
        return dataclasses.replace(diagnosis, verdict=(began, *diagnosis.verdict))
    began, remedy = row("began", _evidence(told, trouble)), row("fix", sentences(UNTRIED, told.remedy))
    ended = row("ended", diagnosis.headline)
    # Where no op could be blamed, the fix says how to find it.
    has_an_op = diagnosis.origin is not None and diagnosis.origin.cause != "unknown"
    superseded: tuple[str, ...] = ("fix", "scale", "values", "damage") if has_an_op else ()
    if diagnosis.origin is not None and diagnosis.origin.cause in UNDEFINED:  # that line can fail in any run
        superseded = ("scale", "damage")
    of_the_op = [each for each in diagnosis.verdict if each.label not in superseded]
    return dataclasses.replace(
        diagnosis,
        headline=f"The problem began at step {trouble.step:,}, when {told.headline}",
        verdict=(began, remedy, ended, *of_the_op),
    )


def is_runaway(onset: Onset | None) -> bool:
    """Returns whether more range would only delay the failure."""
    return onset is not None and onset.cause not in ("bad_batch", "scale_collapse", "unknown")
