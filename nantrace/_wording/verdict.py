"""Writes the verdict: a headline, then a few labelled rows."""

import os
from collections.abc import Iterator

from .._data.diagnosis import UNDEFINED, Diagnosis, Origin
from .._data.findings import AbsorbedOverflow, Culprit, Damage, Findings
from .._data.formats import LONGEST_CODE, format_of, is_library
from .._data.kinds import NAN
from .._data.record import Argument, Clipping
from .._data.verdict import Code, Row, row
from .advice import advise
from .layers import annotated
from .outlook import describe_outlook
from .overflow import about_the_scale
from .phrases import (
    UNTRIED,
    bad_among_all,
    counted,
    dotted,
    in_rows,
    listed,
    module_name,
    place_name,
    sentences,
    span,
    tensor_name,
)
from .warnings import warning_for

Sources = dict[tuple[str, int], str]
_CAUSES = {
    "loss_scale": "loss scale too high",
    "division_by_zero": "division by zero",
    "domain": "argument out of domain",
    "masked_row": "fully masked row",
    "inf_arithmetic": "arithmetic on infinity",
    "empty_reduction": "empty reduction",
    "infeasible_target": "infeasible target",
    "unknown": "cause unknown",
    "hyperparameter": "a setting that is not finite",
    "outside_torch": "a value from Python or NumPy",
}
_HARMS = {
    "loss": "the loss",
    "skipped": "a loss or metric that had no backward pass",
    "metric": "a number that the script read",
    "checked": "the check that raised the error",
}
_GAPS = {
    "never ran": "the model never ran inside the block. Call the module that you passed to trace there, as model(x), "
    "on the thread that entered the block",
    "unseen": "not all of the step could be checked",
    "eager": "compiled code ran uncompiled, so this is not the step that you run",
}


def describe(found: Findings, in_a_run: bool = False) -> Diagnosis:
    """Describes the findings. With `in_a_run` it recommends no other tool, because the search for a fix comes next."""
    record, first = found.record, found.culprits[0] if found.culprits else None
    rows = _failure(found, first, in_a_run) if first else describe_outlook(found)
    return Diagnosis(
        status=found.status,
        headline=_blame(first) if first else _reassure(found),
        verdict=(*rows, *notes_on(found)),
        dtype=record.dtype,
        origin=found.origin,
        modules=tuple(annotated(found, module) for module in found.modules),
        flow=record.flow,
        origin_flow=first.event.flow if first else None,
        warnings=tuple(map(warning_for, found.hazards)),
        max_loss_scale=found.safe_scale.largest if found.safe_scale else None,
        rank=record.rank,
        environment=record.environment,
        stack_lines=shown_in_the_stack(record.sources, first.origin) if first else (),
    )


def _reassure(found: Findings) -> str:
    record = found.record
    if found.gap == "never ran" and record.any_model:
        return "Incomplete: no module was called inside the block, and no backward pass ran."
    if found.gap:
        return f"Incomplete: no harmful inf/NaN was seen, but {_GAPS.get(found.gap, record.cut_short)}."
    over = sum(module.layer.risk == "over" for module in found.modules)
    more = f", but {counted(over, 'layer')} would not fit {format_of(record.dtype).short}" if over else ""
    if record.dtype in found.formats:
        more = ""  # the step ran in that format, so those layers are wider on purpose, or get a warning
    if any(isinstance(hazard, (AbsorbedOverflow, Clipping)) for hazard in found.hazards):
        more = ", but an overflow was hidden"
    checked = "the loss, the gradients or the weights" if record.passes else "the model's outputs"
    return f"Healthy: no inf/NaN reached {checked}{more}."


def _blame(culprit: Culprit) -> str:
    origin, what = culprit.origin, "NaN" if culprit.kind == NAN else "inf"
    victim = dotted(origin.module, origin.tensor)
    if origin.cause == "other_rank":
        return f"{what} came from another rank."
    if culprit.rivals:
        return f"{what} born in one of several places, which nantrace could not tell apart"
    if culprit.event.is_uninitialised:
        return f"{what} came from uninitialized memory, allocated in {place_name(culprit)}"
    if origin.phase == "input":
        return f"{what} came in with the data{f': {origin.tensor}' if origin.tensor else ''}"
    if origin.phase == "parameter" and culprit.event.between is not None:
        return f"{what} was written to {victim} during the step, but not by a torch op"
    if origin.phase == "parameter":
        return f"{what} was already in {victim} before the step"
    cause = _cause(culprit)
    if culprit.update is not None:
        return f"{what} born in the optimizer's update of {victim}: {cause}"
    if origin.phase == "optimizer":
        return f"{what} born after the backward pass, on its way into {victim}: {cause}"
    return f"{what} born in {place_name(culprit)} ({origin.phase}): {cause}"


def _cause(culprit: Culprit) -> str:
    origin = culprit.origin
    cause = _CAUSES.get(origin.cause) or f"{format_of(culprit.event.stats.dtype).short} overflow"
    if culprit.event.opaque and origin.cause == "unknown":
        cause = "made"
    is_the_ops_doing = origin.op and origin.cause not in ("hyperparameter", "outside_torch")
    return f"{cause} in {origin.op}" if is_the_ops_doing else cause


def _source_text(sources: Sources, file: str, line: int) -> str:
    text = sources.get((file, line), "")
    return text if len(text) <= LONGEST_CODE else f"{text[:LONGEST_CODE]} ..."


def _code(sources: Sources, file: str | None, line: int | None, label: str) -> Iterator[Row]:
    if file and line:
        text = f"{os.path.basename(file)}:{line}  {_source_text(sources, file, line)}"
        yield row(label, Code(text.rstrip(), bare=True))


def _places_shown(origin: Origin) -> dict[str, tuple[str, int]]:
    """Returns the origin's line, and the user's innermost line too if the origin is in a library."""
    if not (origin.file and origin.line):
        return {}
    own = [(file, line) for file, line, _ in origin.stack if not is_library(file)]
    if own and is_library(origin.file):
        return {"where": (origin.file, origin.line), "from": own[-1]}
    return {"where": (origin.file, origin.line)}


def where_in_the_code(sources: Sources, origin: Origin) -> Iterator[Row]:
    for label, (file, line) in _places_shown(origin).items():
        yield from _code(sources, file, line, label)


def shown_in_the_stack(sources: Sources, origin: Origin) -> tuple[str, ...]:
    """Returns the source text of the shown frames only: a caller's line can hold a secret, and reports get shared."""
    shown = _places_shown(origin).values()
    return tuple(_source_text(sources, file, line) if (file, line) in shown else "" for file, line, _ in origin.stack)


def _failure(found: Findings, culprit: Culprit, in_a_run: bool) -> Iterator[Row]:
    origin, advice = culprit.origin, advise(found, culprit)
    if not culprit.rivals:
        yield from _places(found, culprit)
    yield row("why", sentences(advice.why, _which_call(found, culprit)))
    if not culprit.rivals and (values := _values(culprit)):
        yield row("values", values)
    if origin.samples:
        yield row("samples", in_rows(origin.samples))
    if found.damage:
        yield row("damage", sentences(_reach(found, culprit, found.damage), *_on_the_way(found, culprit, found.damage)))
    if scale := about_the_scale(found, in_a_run):
        yield scale
    further = advice.further
    if in_a_run:
        further = "This fix is not tested, and later layers may overflow too." if advice.paste else ""
    fix = sentences(advice.fix, further) if advice.paste else sentences(UNTRIED, advice.fix, further)
    yield row("fix", fix, paste=advice.paste, is_unproven=bool(advice.paste) or origin.cause in UNDEFINED)


def _places(found: Findings, culprit: Culprit) -> Iterator[Row]:
    sources, origin, event = found.record.sources, culprit.origin, culprit.event
    yield from where_in_the_code(sources, origin)
    use = found.damage.first_use if found.damage else None
    if use and (event.is_uninitialised or (origin.file is None and origin.tensor is None)):
        yield from _code(sources, use.file, use.line, "used")
    if event.inner:
        yield from _code(sources, event.inner.file, event.inner.line, "inside")
    if event.fused:
        places: dict[str, list[str]] = {}
        for op, file, line in event.fused:
            places.setdefault(f"{os.path.basename(file)}:{line}", []).append(op)
        yield row("fused", listed([f"{place} ({', '.join(names)})" for place, names in places.items()], 6))


def _which_call(found: Findings, culprit: Culprit) -> str | None:
    origin = culprit.origin
    if culprit.is_recomputed:
        return "This happened when the op was run again, during the backward pass."
    calls = next((module.layer.calls for module in found.modules if module.name == origin.module), 1)
    if origin.call is None or calls < 2:
        return None
    return f"That module ran {calls} times, and this was its call {origin.call}, counting from 0."


def _values(culprit: Culprit) -> str:
    operands = [each for each in culprit.event.operands if not each.is_of_the_derivative][:3]
    parts = [f"{_operand_name(operand)} {_shape(operand.shape)} {span(operand.stats)}" for operand in operands]
    named = {operand.label.name for operand in operands if operand.label}
    parts += [f"{name} {span(stats)}" for name, stats in culprit.event.parameters if name not in named]
    return "; ".join(dict.fromkeys(parts))


def _operand_name(operand: Argument) -> str:
    if operand.label:
        return tensor_name(operand.label)
    return {"self": "input", "mat1": "input", "mat2": "other"}.get(operand.name, operand.name)


def _shape(shape: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]" if shape else "[scalar]"


def _reach(found: Findings, culprit: Culprit, damage: Damage) -> str:
    stats, outputs = culprit.event.stats, found.record.outputs
    parts = [text for role, text in _HARMS.items() if role in damage.harmed]
    if damage.bad_outputs and culprit.origin.phase != "backward":
        some = f"{damage.bad_outputs} of the {outputs} outputs of top-level modules"
        parts.insert(0, some if outputs > 1 else "the output")
    elif "output" in damage.harmed:
        parts.insert(0, "the output")
    nouns = {"gradient": "gradient", "parameter": "parameter", "buffer": "buffer", "state": "optimizer tensor"}
    parts += [counted(damage.harmed[role], noun) for role, noun in nouns.items() if role in damage.harmed]
    if culprit.event.source is not None or culprit.rivals:
        return f"It reached {', '.join(parts)}."
    return f"The result has {bad_among_all(stats)}. It reached {', '.join(parts)}."


def _on_the_way(found: Findings, culprit: Culprit, damage: Damage) -> Iterator[str]:
    origin, passes = culprit.origin, ("forward", "backward")
    if origin.phase not in passes or origin.cause == "other_rank" or culprit.rivals:
        return
    if damage.first_victim is not None:
        yield f"The next layer, {damage.first_victim}, only passed it on."
    later = [each for each in found.culprits if each.origin.phase in passes and each.origin.module != origin.module]
    if later:
        yield f"Another inf or NaN was born later, in {listed(list(dict.fromkeys(map(place_name, later))), 1)}."
    if damage.detour and damage.detour.file:
        yield (
            "The value passed through code outside torch, at "
            f"{os.path.basename(damage.detour.file)}:{damage.detour.line}."
        )


def notes_on(found: Findings) -> Iterator[Row]:
    record = found.record
    if record.eager:
        seen = "This was traced in eager mode: compiled code ran uncompiled, and fused kernels can round differently."
        instead = (Code("nantrace.trace(model, compiled=True)"), " leaves it compiled.")
        yield row("note", sentences(seen, not found.culprits and instead))
    if record.compiled and not found.culprits:
        yield row("note", "Compiled code stayed compiled, so the layers inside it have no ranges of their own.")
    if (origin := found.bystander) is not None:
        where = f"{origin.op} in {module_name(origin.module)}" if origin.op else origin.tensor or "before the step"
        held = f"The model's output held an inf or NaN, from {where}."
        yield row("note", held, " There is no evidence that it caused the error.")
    if found.culprits and record.cut_short and not found.raised_on_it:
        yield row("note", f"This is only part of the step: {record.cut_short}.")
    if record.unseen:
        yield row("unseen", f"{listed(record.unseen, 2)}.")
