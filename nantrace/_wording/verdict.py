"""The answer in words: a headline, then a few labelled lines."""

import dataclasses
import os
from collections.abc import Iterator

from .._data.diagnosis import Diagnosis, Module, Origin, is_bad, peak_of
from .._data.findings import Culprit, Damage, Findings
from .._data.formats import NEAR, Format, format_of, is_library, number, power
from .._data.kinds import NAN
from .._data.record import Argument, Record
from .advice import about_the_scale, explain
from .phrases import (
    bad_values,
    counted,
    has_half_precision,
    in_rows,
    listed,
    module_name,
    place_name,
    span,
    tensor_name,
)
from .warnings import warning_for

Line = tuple[str, str]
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
_GAPS = {
    "never ran": "the model never ran inside the block. Call the module that you passed to trace there, as model(x), "
    "on the thread that entered the block",
    "unseen": "not all of the step could be checked",
}


def describe(found: Findings) -> Diagnosis:
    record, first = found.record, found.culprits[0] if found.culprits else None
    lines = _failure(found, first) if first else _outlook(found)
    headline, flow = (_blame(first), first.event.flow) if first else (_reassure(found), None)
    verdict, warnings = (*lines, *notes_on(found)), tuple(map(warning_for, found.hazards))
    model = (found.origin, tuple(_annotated(record, module) for module in found.modules), record.flow, flow)
    scale = found.safe_scale.largest if found.safe_scale else None
    code = tuple(record.sources.get(frame[:2], "") for frame in first.origin.stack) if first else ()
    return Diagnosis(
        found.status, headline, verdict, record.dtype, *model, warnings, scale, record.rank, stack_lines=code
    )


def _reassure(found: Findings) -> str:
    record = found.record
    if found.gap == "never ran" and record.any_model:
        return "Incomplete: no module was called inside the block, and no backward pass ran."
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
    if origin.phase == "parameter" and culprit.event.between is not None:
        return f"{what} was written to {victim} during the step, by no op of torch's"
    if origin.phase == "parameter":
        return f"{what} was already in {victim} before the step"
    cause = _CAUSES.get(origin.cause) or f"{format_of(culprit.event.stats.dtype).short} overflow"
    if culprit.event.opaque and origin.cause == "unknown":
        cause = "made"
    cause += f" in {origin.op}" if origin.op and origin.cause not in ("hyperparameter", "outside_torch") else ""
    if origin.phase == "optimizer":
        return f"{what} born in the optimizer's update of {victim}: {cause}"
    return f"{what} born in {place_name(culprit)} ({origin.phase}): {cause}"


def _code(sources: Sources, file: str | None, line: int | None, label: str) -> Iterator[Line]:
    if file and line:
        yield label, f"{os.path.basename(file)}:{line}  {sources.get((file, line), '')}".rstrip()


def where_in_the_code(sources: Sources, origin: Origin) -> Iterator[Line]:
    yield from _code(sources, origin.file, origin.line, "where")
    own = [(file, line) for file, line, _ in origin.stack if not is_library(file)]
    if own and origin.file and is_library(origin.file):
        yield from _code(sources, *own[-1], "from")


def _failure(found: Findings, culprit: Culprit) -> Iterator[Line]:
    record, origin = found.record, culprit.origin
    why, fix = explain(found, culprit)
    yield from where_in_the_code(record.sources, origin)
    if origin.file is None and origin.tensor is None and found.damage and (use := found.damage.first_use):
        yield from _code(record.sources, use.file, use.line, "used")
    if inner := culprit.event.inner:
        yield from _code(record.sources, inner.file, inner.line, "inside")
    if fused := culprit.event.fused:
        places: dict[str, list[str]] = {}
        for op, file, line in fused:
            places.setdefault(f"{os.path.basename(file)}:{line}", []).append(op)
        yield "fused", listed([f"{place} ({', '.join(names)})" for place, names in places.items()], 6)
    calls = next((module.layer.calls for module in found.modules if module.name == origin.module), 1)
    if origin.call is not None and calls > 1:
        why += f" This was call {origin.call} of that module's {calls}, counting from 0."
    yield "why", why
    if values := _values(record, culprit):
        yield "values", values
    if origin.samples:
        yield "samples", in_rows(origin.samples)
    if found.damage:
        yield "damage", _damage(found, culprit, found.damage)
    if scale := about_the_scale(found):
        yield "scale", scale
    yield "fix", fix


def _values(record: Record, culprit: Culprit) -> str:
    operands, origin = culprit.event.operands[:3], culprit.origin
    parts = [f"{_operand_name(operand)} {_shape(operand.shape)} {span(operand.stats)}" for operand in operands]
    named = {operand.label.name for operand in operands if operand.label}
    for layer in record.layers:
        if layer.name == origin.module and origin.phase in ("forward", "backward"):
            parts += [f"{name} {span(stats)}" for name, stats in layer.parameters[:2] if name not in named]
    return "; ".join(dict.fromkeys(parts))


def _operand_name(operand: Argument) -> str:
    if operand.label:
        return tensor_name(operand.label)
    return "input" if operand.name in ("self", "mat1") else "other" if operand.name == "mat2" else operand.name


def _shape(shape: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]" if shape else "[scalar]"


def _damage(found: Findings, culprit: Culprit, damage: Damage) -> str:
    origin, stats, outputs = culprit.origin, culprit.event.stats, found.record.outputs
    singles = {"loss": "the loss", "metric": "a number that was read out", "checked": "the check that raised"}
    parts = [text for role, text in singles.items() if role in damage.harmed]
    if damage.bad_outputs and origin.phase != "backward":
        parts.insert(0, f"{damage.bad_outputs} of {outputs} outputs" if outputs > 1 else "the output")
    elif "output" in damage.harmed:
        parts.insert(0, "the output")
    nouns = {"gradient": "gradient", "parameter": "parameter", "buffer": "buffer", "state": "optimizer tensor"}
    parts += [counted(damage.harmed[role], noun) for role, noun in nouns.items() if role in damage.harmed]
    text = f"{bad_values(stats)} of {counted(stats.size, 'value')}, " if culprit.event.source is None else ""
    text += f"{'reaching' if text else 'It reached'} {', '.join(parts)}."
    if origin.phase not in ("forward", "backward") or origin.cause == "other_rank":
        return text
    if damage.first_victim is not None:
        text += f" The next layer, {damage.first_victim}, only passed it on."
    if 0 < damage.bad_outputs < outputs and origin.phase == "forward":
        text += " The other outputs are finite because it does not feed them."
    later = [each for each in found.culprits if each.origin.phase in ("forward", "backward")]
    if elsewhere := dict.fromkeys(place_name(c) for c in later if c.origin.module != origin.module):
        text += f" More was born later, in {listed(list(elsewhere), 1)}."
    if damage.detour and damage.detour.file:
        text += f" On the way it left torch, at {os.path.basename(damage.detour.file)}:{damage.detour.line}."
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
            others = sum(m.layer.risk == risk for m in by_peak) - len(names)
            more = f" The same {'values pass' if len(names) > 1 else 'value passes'} through {others:,} more."
            yield risk, f"{text}: {listed(names)}.{more * bool(others)}"
    if by_peak and (top := by_peak[0]).layer.risk == "ok":
        yield "peak", f"Activations reach {_room(top.peak or 1, top.name, limits)}.{_gradient_peak(found)}"
    in_bf16 = any(layer.activation and layer.activation.dtype == "bfloat16" for layer in found.record.layers)
    if safe is not None:
        fit = f"The gradients {'would fit' if safe.predicted else 'fit'} {limits.short}"
        if not (safe.predicted and in_bf16):
            yield "scale", f"{fit} up to a loss scale of {power(safe.largest)}; this step used {power(safe.used)}."
    elif found.modules and not found.record.passes and not found.record.raised:
        yield "note", "No backward pass ran, so the model's outputs stood for the loss."
    if found.status == "healthy" and has_half_precision(found):
        yield (
            "next",
            "Finite is not yet precise. If it trains worse than in fp32: `nantrace.compare(compute_loss, model)`.",
        )


def _room(peak: float, module: str, limits: Format) -> str:
    return f"{number(peak)} in {module_name(module)}, {number(limits.largest / peak)}x below {limits.short}'s limit"


def _gradient_peak(found: Findings) -> str:
    """Where the gradients are in the narrow format, and have less room than the activations."""
    limits, fits = format_of(found.record.dtype), [each.fits for each in found.record.passes if each.fits]
    peak = max((module.peak or 0.0 for module in found.modules), default=0.0)
    if not fits or found.record.dtype != "float16" or limits.largest / min(fits) <= peak:
        return ""
    return f" The scaled gradients reach {number(limits.largest / min(fits))}, {number(min(fits))}x below it."


def _annotated(record: Record, module: Module) -> Module:
    """With the reason, where the risk is not what the ranges beside it suggest."""
    layer, near, note = module.layer, format_of(record.dtype).largest / NEAR, None
    shown, gradients = peak_of(layer.activation) or 0.0, (layer.gradient, layer.parameter_gradient)
    if layer.risk in ("near", "over") and shown < (module.peak or 0.0):
        note = f"An operand, or a value inside it, reaches {number(module.peak)}."
    elif layer.risk in ("ok", "near", "over") and is_bad(layer.activation):
        note = "Its inf or NaN does no harm: it is a mask, or is dropped later."
    elif layer.risk in ("ok", "near") and shown >= near and shown > (module.peak or 0.0):
        note = "Its large values are a mask, or stay in fp32 under autocast."
    elif layer.risk in ("ok", "near", "over") and is_bad(*gradients):
        note = "Its own values are finite; its gradient's inf or NaN comes from elsewhere."
    elif layer.risk == "ok" and (peak_of(*gradients) or 0.0) >= near:
        note = "Its gradient is large, which is the loss scale's business."
    return dataclasses.replace(module, note=note) if note else module


def notes_on(found: Findings) -> Iterator[Line]:
    record = found.record
    if record.eager:
        more = " `nantrace.trace(model, compiled=True)` leaves it compiled." * (not found.culprits)
        yield (
            "note",
            f"Seen in eager mode: compiled code ran uncompiled, and fused kernels can round differently.{more}",
        )
    if record.compiled and not found.culprits:
        yield "note", "Compiled code stayed compiled, so the layers inside it have no ranges of their own."
    if (origin := found.bystander) is not None:
        where = f"{origin.op} in {module_name(origin.module)}" if origin.op else origin.tensor or "before the step"
        yield "note", f"The model's output held an inf or NaN, from {where}. Nothing shows that the error came of it."
    if found.culprits and record.cut_short and not found.raised_on_it:
        yield "note", f"This is only part of the step: {record.cut_short}."
    if record.unseen:
        yield "unseen", f"{listed(record.unseen, 2)}."
