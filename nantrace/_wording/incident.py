"""Describes an incident: first what the evidence shows, then each other known fact."""

import dataclasses
from functools import singledispatch

from .._data import incident as facts
from .._data.diagnosis import Diagnosis, Fix
from .._data.experiments import Refuted
from .._data.findings import NoFix
from .._data.formats import format_of, power
from .._data.incident import Incident
from .._data.verdict import Code, Row, Words, row
from . import experiments, onset, rescue
from .arithmetic import raise_the_optimizers_eps
from .fixes import describe_search_in_a_run
from .phrases import counted, dotted, in_rows, listed, sentences, tensor_name
from .sources import bad_setting
from .verdict import describe

_TRACE = Code("nantrace.trace", bare=True)


def describe_incident(incident: Incident, command: str | None, replay_line: str | None = None) -> Diagnosis:
    """Describes the incident.

    `command` is how the script was started, under `nantrace run`. `replay_line` loads the saved step.
    """
    diagnosis = _describe(incident.evidence, incident, command)
    if incident.samples is not None:
        diagnosis = _with_samples(diagnosis, incident.samples)
    if incident.micro_batch is not None:
        diagnosis = _with_first_row(diagnosis, _micro_batch(incident.micro_batch))
    if incident.stage is not None:
        diagnosis = _with_first_row(
            diagnosis, row("stage", f"This is stage {incident.stage} of the pipeline, counting from 0.")
        )
    if incident.stall is not None:
        diagnosis = _with_stall(diagnosis, incident.stall)
    if incident.began is not None and not isinstance(incident.evidence, facts.Diverging):
        diagnosis = onset.with_onset(diagnosis, incident.began, incident.step)
    fix = None
    if incident.search is not None:
        diagnosis, fix = _with_search(diagnosis, incident.search)
    if rescue.has_gone_on(incident.rescue):
        diagnosis = _as_rescued(diagnosis)
    last_rows = [] if replay_line is None else [row("replay", Code(replay_line, bare=True), paste=(replay_line,))]
    last_rows += map(rescue.describe_action, incident.rescue)
    warnings = [
        each for each in diagnosis.warnings if not (incident.is_state_restored and each.kind == "poisoned_state")
    ]
    return dataclasses.replace(
        diagnosis,
        verdict=(*diagnosis.verdict, *last_rows),
        step=incident.step,
        rank=incident.rank,
        stage=incident.stage,
        history=incident.history,
        layer_history=incident.layer_history,
        call=incident.call,
        warnings=(*warnings, *incident.warnings),
        fix=fix or diagnosis.fix,
        environment=incident.environment or diagnosis.environment,
    )


def _as_rescued(diagnosis: Diagnosis) -> Diagnosis:
    """Marks the report as rescued, and drops its "scale" row, because the scaler does not count a dropped step."""
    rows = tuple(each for each in diagnosis.verdict if each.label != "scale")
    return dataclasses.replace(diagnosis, headline=f"{diagnosis.headline} (rescued)", verdict=rows)


def _with_search(diagnosis: Diagnosis, search: facts.Search) -> tuple[Diagnosis, Fix]:
    """Adds the search's results, which replace any advice that was not tested."""
    result, tried = search.result, search.experiments
    proven = experiments.proven_fix(tried, result.fails_in_fp32) if isinstance(result, NoFix) else None
    is_settled = proven is not None or (isinstance(tried.guard, Refuted) and tried.guard.why != "unwritten")
    rows = [each for each in diagnosis.verdict if not (is_settled and each.is_unproven)]
    if tried.operand is not None and diagnosis.origin is not None and diagnosis.origin.phase == "backward":
        at = next((at + 1 for at, each in enumerate(rows) if each.label == "why"), len(rows))
        rows = [
            *rows[:at],
            experiments.values_of(tried.operand),
            *(each for each in rows[at:] if each.label != "values"),
        ]
    diagnosis = dataclasses.replace(diagnosis, verdict=(*rows, *experiments.rows_of(tried, proven)))
    return diagnosis, proven or describe_search_in_a_run(result, search.pasted, diagnosis.onset)


def replay_line(path: str, function: str | None, models: tuple[str, ...] = ()) -> str:
    """Returns the line that replays a saved step. `models` are the names of the step's models, if it has several."""
    model = f"{{{', '.join(f'{name!r}: ...' for name in models)}}}" if models else "model"
    return f"step = nantrace.replay({path!r}, {model}{f', {function}' if function else ''})"


def _with_first_row(diagnosis: Diagnosis, first: Row) -> Diagnosis:
    return dataclasses.replace(diagnosis, verdict=(first, *diagnosis.verdict))


def _with_other_fix(diagnosis: Diagnosis, *fix: Words) -> Diagnosis:
    rows = tuple(row("fix", *fix) if each.label == "fix" else each for each in diagnosis.verdict)
    return dataclasses.replace(diagnosis, verdict=rows)


def _without(diagnosis: Diagnosis, label: str) -> Diagnosis:
    return dataclasses.replace(diagnosis, verdict=tuple(each for each in diagnosis.verdict if each.label != label))


def _micro_batch(failing: facts.MicroBatch) -> Row:
    of = "of this step" if failing.total is None else f"of this step's {failing.total}"
    return row("batch", f"This is micro-batch {failing.number} {of}, counting from 0.")


def _with_samples(diagnosis: Diagnosis, samples: facts.FailingSamples) -> Diagnosis:
    """Adds the dataset items that the bad rows of the batch came from."""
    rows, items = samples
    noun, verb = ("item", "That is") if len(rows) == 1 else ("items", "Those are")
    text = f"{verb} {noun} {listed([str(items.indices[at]) for at in rows], 8)} of the dataset"
    if items.in_the_whole is not None:
        text += f", a Subset ({listed([str(items.in_the_whole[at]) for at in rows], 8)} of the full dataset)"
    is_certain = items.in_order or len(items.indices) == 1
    text += "." if is_certain else ", if the collate function keeps their order."
    lines = list(_without(diagnosis, "samples").verdict)
    at = next((at for at, line in enumerate(lines) if line.label in ("damage", "fix")), len(lines))
    lines.insert(at, row("samples", in_rows(rows), " ", text))
    return dataclasses.replace(diagnosis, verdict=tuple(lines))


def _with_stall(diagnosis: Diagnosis, stall: facts.Stall) -> Diagnosis:
    """Takes the place of any talk of a routine back-off."""
    if diagnosis.origin is not None and diagnosis.origin.cause == "loss_scale":
        fix = "The scale is not recovering. Check that nothing resets it, and that update() follows each step."
        diagnosis = _with_other_fix(_without(diagnosis, "scale"), fix)
    if stall.scale is None:
        text = f"The script has skipped {counted(stall.skipped, 'step')} in a row."
    else:
        text = f"The scaler has skipped {counted(stall.skipped, 'step')} in a row; its scale is {power(stall.scale)}."
    return _with_first_row(diagnosis, row("run", text))


def _from_step(step: int, command: str) -> Code:
    return Code(f"nantrace run --from-step {step} {command}")


@singledispatch
def _describe(evidence: facts.IncidentEvidence, incident: Incident, command: str | None) -> Diagnosis:
    raise NotImplementedError(type(evidence))


@_describe.register
def _(evidence: facts.Traced, incident: Incident, command: str | None) -> Diagnosis:
    diagnosis = describe(evidence.found, in_a_run=True)
    if not evidence.only_when_compiled:
        return diagnosis
    text = "The step fails only when compiled: its eager replay is finite."
    if evidence.eager_had_other_masks:
        text += " That replay had different dropout masks, which may be the reason."
    if diagnosis.origin is not None and diagnosis.origin.cause == "unknown":
        fix = "Keep those lines out of the compiler: move them to a function under "
        diagnosis = _with_other_fix(diagnosis, fix, Code("@torch.compiler.disable"), ".")
    return _with_first_row(diagnosis, row("run", text))


@_describe.register
def _(evidence: facts.Unexplained, incident: Incident, command: str | None) -> Diagnosis:
    what = (
        "The loss, a gradient or a buffer" if evidence.in_training else "An output, or a number that the script read,"
    )
    replay = Code("nantrace.replay", bare=True)
    fix: Words = ("Wrap the step in ", _TRACE, ". With snapshot=True, ", replay, " can run it again.")
    if command is not None:
        fix = ("Trace that step as it runs: ", _from_step(incident.step, command))
    rows = [row("why", f"{evidence.reason[0].upper()}{evidence.reason[1:]}."), row("fix", fix)]
    if evidence.repeats is not None:
        told = list(experiments.about_repeats(evidence.repeats))
        rows = [*told, *rows[len(told) :]]
    diagnosis = Diagnosis(
        "non_finite", f"{what} was inf/NaN, and nantrace could not identify the op that made it.", tuple(rows)
    )
    if evidence.found is None:
        return diagnosis
    seen = describe(evidence.found, in_a_run=True)
    return dataclasses.replace(diagnosis, modules=seen.modules, flow=seen.flow)


@_describe.register
def _(evidence: facts.FromAnotherRank, incident: Incident, command: str | None) -> Diagnosis:
    rows = (
        row("why", "This rank's own values were finite."),
        row("fix", "Run ", Code("nantrace show"), " on the folder of reports."),
    )
    return Diagnosis("non_finite", "inf/NaN came from another rank.", rows, origin=evidence.origin)


@_describe.register
def _(evidence: facts.UnclearedGradients, incident: Incident, command: str | None) -> Diagnosis:
    rows = (
        row(
            "why",
            "The gradients of an earlier bad step were never cleared, so every later step fails at any loss scale.",
        ),
        row("fix", "Call ", Code("model.zero_grad()"), " before each step, after skipped steps too."),
    )
    headline = f"inf/NaN was already in {tensor_name(evidence.gradient)} before the step"
    return Diagnosis("non_finite", headline, rows, origin=evidence.origin)


@_describe.register
def _(evidence: facts.BadOptimizerState, incident: Incident, command: str | None) -> Diagnosis:
    origin, tensors, since = evidence
    why = (
        f"{counted(tensors, 'tensor')} of the optimizer's state became non-finite between steps {since} and "
        f"{incident.step}. "
    )
    why += "The weights are finite, but a weight whose update is divided by inf never changes again."
    restart = f"Go back to a checkpoint from step {since} or earlier" if since else "Start again"
    fix: Words = f"{restart}, and clip the gradients."
    if command is not None:
        fix = (fix, " To find the op: ", _from_step(since, command))
    headline = f"inf/NaN in the optimizer's state: {dotted(origin.module, origin.tensor)}"
    return Diagnosis("non_finite", headline, (row("why", why), row("fix", fix)), origin=origin)


@_describe.register
def _(evidence: facts.BadUpdate, incident: Incident, command: str | None) -> Diagnosis:
    origin = evidence.origin
    why: Words = ""
    fix: Words = ("Restore a checkpoint, and wrap that optimizer step in ", _TRACE, " to find the op.")
    if origin.cause == "division_by_zero":
        short = format_of(evidence.dtype).short
        why = f"The optimizer's eps of {evidence.eps:g} is 0 in {short}, so its divisor can be zero."
        fix = raise_the_optimizers_eps(evidence.dtype)
    elif origin.cause == "hyperparameter":
        advice = bad_setting(evidence.setting)
        why, fix = advice.why, advice.fix
    if command is not None:
        to_trace = ("To find the op, trace that step as it runs: ", _from_step(incident.step, command))
        fix = to_trace if origin.cause == "unknown" else sentences(fix, to_trace)
    what = f"The loss and gradients were finite, but after the update {evidence.weights} of the parameters were not."
    headline = f"inf/NaN born in the optimizer's update of {dotted(origin.module, origin.tensor)}"
    return Diagnosis("non_finite", headline, (row("why", sentences(what, why)), row("fix", fix)), origin=origin)


@_describe.register
def _(evidence: facts.BadWeights, incident: Incident, command: str | None) -> Diagnosis:
    origin = evidence.origin
    why = sentences(
        f"NaN was found in {counted(evidence.tensors, 'tensor')} of a model that the script trains or saves.",
        evidence.was_finite and "The model was finite when it was last checked.",
        "No checked step made the NaN.",
    )
    fix = "Look at the code that writes to that tensor: a hand-written update, an average of the weights, or loading."
    headline = f"NaN was written to {dotted(origin.module, origin.tensor)} outside the checked steps"
    return Diagnosis("non_finite", headline, (row("why", why), row("fix", fix)), origin=origin)


@_describe.register
def _(evidence: facts.Diverging, incident: Incident, command: str | None) -> Diagnosis:
    assert incident.began is not None
    return onset.diverging(incident.began)


@_describe.register
def _(evidence: facts.Compared, incident: Incident, command: str | None) -> Diagnosis:
    return evidence.diagnosis
