"""The answer in words: a headline, then a few labelled lines."""

import os
from collections.abc import Iterator

from .._data.diagnosis import Diagnosis
from .._data.findings import Culprit, Damage, Findings
from .._data.formats import NEAR, format_of, number, power
from .._data.kinds import NAN
from .._data.record import Record, Site
from .advice import about_the_scale, explain
from .phrases import bad_values, counted, listed, module_name, span, tensor_name
from .warnings import warning_for

Line = tuple[str, str]
_CAUSES = {
    "loss_scale": "loss scale too high",
    "division_by_zero": "division by zero",
    "domain": "argument out of domain",
    "masked_row": "fully masked row",
    "inf_arithmetic": "arithmetic on infinity",
    "empty_reduction": "empty reduction",
    "infeasible_target": "infeasible target",
    "unknown": "cause unknown",
}
_GAPS = {
    "never ran": "the model never ran inside the block. Call the module that you passed to trace there, as model(x), "
    "on the thread that entered the block",
    "unseen": "not all of the step could be checked",
}


def describe(found: Findings) -> Diagnosis:
    record, first = found.record, found.culprits[0] if found.culprits else None
    lines = _failure(found, first) if first else _outlook(found)
    headline, flow = (_blame(first), first.event.flow) if first else (_reassure(found), None)
    verdict, warnings = (*lines, *_notes(found)), tuple(map(warning_for, found.hazards))
    model = (found.origin, found.modules, record.flow, flow)
    scale = found.safe_scale.largest if found.safe_scale else None
    return Diagnosis(found.status, headline, verdict, record.dtype, *model, warnings, scale, record.rank)


def _reassure(found: Findings) -> str:
    record = found.record
    if found.gap:
        return f"Incomplete: no harmful inf/NaN was seen, but {_GAPS.get(found.gap, record.cut_short)}."
    over = sum(module.layer.risk == "over" for module in found.modules)
    more = f", but {counted(over, 'layer')} would not fit {format_of(record.dtype).short}" if over else ""
    if any(layer.activation and layer.activation.dtype == record.dtype for layer in record.layers):
        more = ""  # the step ran in that format, so those layers are wider on purpose, or get a warning
    return f"Healthy: no inf/NaN reached the loss, the gradients or the weights{more}."


def _blame(culprit: Culprit) -> str:
    origin, what = culprit.origin, "NaN" if culprit.kind == NAN else "inf"
    victim = ".".join(filter(None, (origin.module, origin.tensor)))
    if origin.cause == "other_rank":
        return f"{what} came from another rank."
    if origin.phase == "input":
        return f"{what} came in with the data{f': {origin.tensor}' if origin.tensor else ''}"
    if origin.phase == "parameter":
        return f"{what} was already in {victim} before the step"
    cause = _CAUSES.get(origin.cause) or f"{format_of(culprit.event.stats.dtype).short} overflow"
    cause += f" in {origin.op}" if origin.op else ""
    if origin.phase == "optimizer":
        return f"{what} born in the optimizer's update of {victim}: {cause}"
    return f"{what} born in {module_name(origin.module)} ({origin.phase}): {cause}"


def _code(record: Record, site: Site | None, label: str) -> Iterator[Line]:
    if site and site.file and site.line:
        source = record.sources.get((site.file, site.line), "")
        yield label, f"{os.path.basename(site.file)}:{site.line}  {source}".rstrip()


def _failure(found: Findings, culprit: Culprit) -> Iterator[Line]:
    record, origin = found.record, culprit.origin
    why, fix = explain(record, culprit, found.safe_scale)
    yield from _code(record, Site(file=origin.file, line=origin.line), "where")
    yield from _code(record, culprit.event.inner, "inside")
    calls = next((module.layer.calls for module in found.modules if module.name == origin.module), 1)
    if origin.call is not None and calls > 1:
        why += f" This was call {origin.call} of that module's {calls}, counting from 0."
    yield "why", why
    if values := _values(record, culprit):
        yield "values", values
    if found.damage:
        yield "damage", _damage(found, culprit, found.damage)
    if scale := about_the_scale(record, found.culprits, found.safe_scale):
        yield "scale", scale
    yield "fix", fix


def _values(record: Record, culprit: Culprit) -> str:
    operands = culprit.event.operands
    parts = [f"{tensor_name(label) if label else 'operand'} {span(stats)}" for label, stats in operands[:3]]
    named = {label.name for label, _ in operands if label}
    for layer in record.layers:
        if layer.name == culprit.origin.module and culprit.origin.phase in ("forward", "backward"):
            parts += [f"{name} {span(stats)}" for name, stats in layer.parameters[:2] if name not in named]
    return "; ".join(parts)


def _damage(found: Findings, culprit: Culprit, damage: Damage) -> str:
    origin, stats, outputs = culprit.origin, culprit.event.stats, found.record.outputs
    parts = ["the loss"] if "loss" in damage.harmed else []
    if damage.bad_outputs and origin.phase != "backward":
        parts.insert(0, f"{damage.bad_outputs} of {outputs} outputs" if outputs > 1 else "the output")
    nouns = {"gradient": "gradient", "parameter": "parameter", "buffer": "buffer", "state": "optimizer tensor"}
    parts += [counted(damage.harmed[role], noun) for role, noun in nouns.items() if role in damage.harmed]
    text = f"{bad_values(stats)} of {stats.size:,} values, " if culprit.event.source is None else ""
    text += f"{'reaching' if text else 'It reached'} {', '.join(parts)}."
    if origin.phase not in ("forward", "backward") or origin.cause == "other_rank":
        return text
    if damage.first_victim is not None:
        text += f" The next layer, {damage.first_victim}, only passed it on."
    if 0 < damage.bad_outputs < outputs and origin.phase == "forward":
        text += " The other outputs are finite because it does not feed them."
    if elsewhere := dict.fromkeys(c.origin.module for c in found.culprits if c.origin.module != origin.module):
        text += f" More was born later, in {listed(list(map(module_name, elsewhere)), 1)}."
    return text


def _outlook(found: Findings) -> Iterator[Line]:
    limits, safe, parents = format_of(found.record.dtype), found.safe_scale, {m.parent for m in found.modules}
    by_peak = sorted((m for m in found.modules if m.peak), key=lambda m: (-(m.peak or 0), m.name in parents))
    for risk, text in (
        ("over", f"Would not fit {limits.short}"),
        ("near", f"Within {NEAR}x of {limits.short}'s limit"),
    ):
        # A parent or a dropout that only hands a value on adds nothing.
        distinct = {m.peak: m for m in reversed(by_peak) if m.layer.risk == risk}
        if names := [f"{module_name(m.name)} ({number(m.peak)})" for m in reversed(distinct.values())]:
            yield risk, f"{text}: {listed(names)}."
    if by_peak and (top := by_peak[0]).layer.risk == "ok":
        room = number(limits.largest / (top.peak or 1))
        yield "peak", f"{number(top.peak)} in {module_name(top.name)}, {room}x below {limits.short}'s limit."
    if safe is not None:
        fit = f"The gradients {'would fit' if safe.predicted else 'fit'} {limits.short}"
        yield "scale", f"{fit} up to a loss scale of {power(safe.largest)}; this step used {power(safe.used)}."
    elif found.modules and not found.record.passes:
        yield "note", "No backward pass ran, so the model's outputs stood for the loss."


def _notes(found: Findings) -> Iterator[Line]:
    record = found.record
    if record.eager:
        yield "note", "Seen in eager mode: compiled code ran uncompiled, and fused kernels can round differently."
    if found.culprits and record.cut_short:
        yield "note", f"This is only part of the step: {record.cut_short}."
    if record.unseen:
        yield "unseen", f"{listed(record.unseen, 2)}."
