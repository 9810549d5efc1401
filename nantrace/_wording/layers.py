"""Writes the note on a layer whose risk is not what the ranges beside it suggest."""

import dataclasses

from .._data.diagnosis import Module, is_bad, peak_of
from .._data.findings import Findings
from .._data.formats import FP16, NEAR, format_of, number


def annotated(found: Findings, module: Module) -> Module:
    if module.layer.risk in ("origin", "later_origin", "downstream"):
        note = _note_on_harm(found, module)
    else:
        note = _note_on_risk(found, module)
    return dataclasses.replace(module, note=note) if note else module


def _note_on_harm(found: Findings, module: Module) -> str | None:
    if module.layer.risk == "origin" and found.origin and found.origin.magnitude:
        return f"The value that did not fit is {number(found.origin.magnitude)}."
    if module.harmed_from is not None:
        return "Its first call was finite. A later call, after the origin, passed the inf or NaN on."
    return _note_on_the_inside(module)


def _note_on_the_inside(module: Module) -> str | None:
    if (module.peak or 0.0) > (peak_of(module.layer.activation) or 0.0):
        return f"An operand, or a value inside it, reaches {number(module.peak)}."
    return None


def _note_on_risk(found: Findings, module: Module) -> str | None:
    limits = format_of(found.record.dtype)
    near = limits.largest / NEAR
    layer, peak = module.layer, module.peak or 0.0
    shown, gradients = peak_of(layer.activation) or 0.0, (layer.gradient, layer.parameter_gradient)
    if layer.risk == "near" and (module.gradient_peak or 0.0) > peak:
        return f"With the loss scale, its gradient reaches {number(module.gradient_peak)}."
    if inside := _note_on_the_inside(module):
        return inside
    if is_bad(layer.activation):
        return "Its inf or NaN is harmless: it is a mask, or is dropped later."
    if shown >= near and shown > peak:
        held = _largest_value_at_risk(found, module)
        rest = f" The values in it that {limits.short} has to hold reach {number(held)}." if held else ""
        return f"Its large values are a mask, or stay in fp32 under autocast.{rest}"
    if is_bad(*gradients):
        return "Its outputs are finite. The inf or NaN in its gradient comes from elsewhere."
    if _is_above_every_fp16_gradient(found, peak_of(*gradients) or 0.0):
        return "Its largest gradient is computed in fp32, so it does not limit the loss scale."
    if layer.risk == "ok" and (peak_of(*gradients) or 0.0) >= near:
        return "Its gradient is large, but that depends on the loss scale and not on this layer."
    return None


def _largest_value_at_risk(found: Findings, module: Module) -> float:
    """Returns the largest value that the narrow format has to hold, in this module or in any inside it."""
    names, peak = {module.name}, module.peak or 0.0
    for other in found.modules:  # a module comes after its parent
        if other.parent in names:
            names.add(other.name)
            if other.layer.risk != "safe_in_fp32":
                peak = max(peak, other.peak or 0.0)
    return peak


def _is_above_every_fp16_gradient(found: Findings, peak: float) -> bool:
    largest = max((FP16.largest / each.fits for each in found.record.passes if each.fits), default=0.0)
    return 0 < largest < peak / (1 + 1e-6) and any(module.gradient_peak for module in found.modules)
