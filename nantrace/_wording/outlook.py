"""Describes a step with no origin: how far it is from overflow."""

import math
from collections.abc import Iterator

from .._data.diagnosis import Module
from .._data.findings import Findings
from .._data.formats import FP16, NEAR, Format, format_of, number, power
from .._data.verdict import Code, Row, Text, row
from .phrases import has_half_precision, listed, module_name, sentences


def describe_outlook(found: Findings) -> Iterator[Row]:
    limits, by_peak = format_of(found.record.dtype), _highest_first(found.modules)
    near = [module for module in _with_risk(by_peak, "near") if not _has_headroom(module, limits)]
    groups = (
        ("over", f"These layers would not fit {limits.short}", _with_risk(by_peak, "over")),
        (
            "fp32",
            f"These layers are too large for {limits.short}, but safe in fp32",
            _with_risk(by_peak, "safe_in_fp32"),
        ),
        ("near", f"These layers are within {NEAR}x of {limits.short}'s limit", near),
    )
    for label, opening, modules in groups:
        if modules:
            yield row(label, f"{opening}: {_with_their_peaks(modules)}")
    if headroom := _headroom(found, by_peak, limits):
        yield row("peak", headroom)
    yield from _headroom_of_the_scale(found, limits)
    if found.status == "healthy" and found.record.passes and has_half_precision(found):
        compare = Code("nantrace.compare(compute_loss, model)")
        yield row(
            "next", "A finite step can still be imprecise. If the model trains worse than in fp32, use ", compare, "."
        )


def _highest_first(modules: tuple[Module, ...]) -> list[Module]:
    """Sorts the modules by peak. Among those with the same peak, a leaf comes before its parents."""
    parents = {module.parent for module in modules}
    measured = [module for module in modules if module.peak]
    return sorted(measured, key=lambda module: (-(module.peak or 0), module.name in parents))


def _with_risk(modules: list[Module], risk: str) -> list[Module]:
    return [module for module in modules if module.layer.risk == risk]


def _has_headroom(module: Module, limits: Format) -> bool:
    """Returns whether the forward pass is far from the limit. The module may still be "near" for its gradient."""
    return (module.peak or 0.0) < limits.largest / NEAR


def _with_their_peaks(modules: list[Module]) -> str:
    """Lists the modules with their peaks. A parent or a dropout that only passes a value on is counted, not named."""
    makers: dict[float | None, str] = {}
    for module in modules:
        makers.setdefault(module.peak, module.name)
    text = listed([f"{module_name(name)} ({number(peak)})" for peak, name in makers.items()]) + "."
    if others := len(modules) - len(makers):
        text += (
            f" The same {'values pass' if len(makers) > 1 else 'value passes'} through {others:,} more "
            f"{'layers' if others > 1 else 'layer'}."
        )
    return text


def _headroom_of_the_scale(found: Findings, limits: Format) -> Iterator[Row]:
    safe = found.safe_scale
    if safe is None or (safe.predicted and "bfloat16" in found.formats):
        return
    fit = f"The gradients {'would fit' if safe.predicted else 'fit'} {limits.short}"
    fit += f" up to a loss scale of {power(safe.largest)}"
    yield row("scale", f"{fit}; this step used {power(safe.used)}.", caption=f"{fit}.")


def _headroom(found: Findings, by_peak: list[Module], limits: Format) -> Text:
    """Describes the headroom of the activations, unless another row does, and of the gradients if they have less."""
    top = next((module for module in by_peak if module.layer.risk != "safe_in_fp32"), None)
    limit = f"{limits.short}'s limit"
    if top is None or not top.peak:
        return sentences(_headroom_of_gradients(found, 0.0, limit))
    if not _has_headroom(top, limits):
        return sentences(_headroom_of_gradients(found, min(top.peak, limits.largest / NEAR), limit))
    are_others_larger = any((module.highest or 0.0) > top.peak for module in found.modules)
    subject = f"Activations that {limits.short} has to hold" if are_others_larger else "Activations"
    headroom = f"{number(top.peak)} in {module_name(top.name)}, {number(limits.largest / top.peak)}x below {limit}"
    return sentences(f"{subject} reach {headroom}.", _headroom_of_gradients(found, top.peak, "it"))


def _headroom_of_gradients(found: Findings, above: float, limit: str) -> str | None:
    """Describes the gradients' headroom, if they are in fp16 and exceed `above`."""
    fits = min((each.fits for each in found.record.passes if each.fits), default=math.inf)
    peak = FP16.largest / fits
    if found.record.dtype != "float16" or peak <= above:
        return None
    parents = {module.parent for module in found.modules}
    holders = [module.name for module in found.modules if math.isclose(module.gradient_peak or 0.0, peak)]
    where = f", in {module_name(min(holders, key=parents.__contains__))}" if holders else ""
    return f"The scaled gradients reach {number(peak)}, {number(fits)}x below {limit}{where}."
