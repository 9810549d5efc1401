"""The note on a layer whose risk is not what the ranges beside it suggest."""

import dataclasses

from .._data.diagnosis import Module, is_bad, peak_of
from .._data.findings import Findings
from .._data.formats import NEAR, format_of, number


def annotated(found: Findings, module: Module) -> Module:
    if module.layer.risk in ("origin", "later_origin", "downstream"):
        note = _note_on_harm(found, module)
    else:
        note = _note_on_risk(module, format_of(found.record.dtype).largest / NEAR)
    return dataclasses.replace(module, note=note) if note else module


def _note_on_harm(found: Findings, module: Module) -> str | None:
    if module.layer.risk == "origin" and found.origin and found.origin.magnitude:
        return f"The value that did not fit is {number(found.origin.magnitude)}."
    if module.harmed_from is not None:
        return "Its first call was sound. A later one, after the origin, passed the inf or NaN on."
    return _note_on_the_inside(module)


def _note_on_the_inside(module: Module) -> str | None:
    if (module.peak or 0.0) > (peak_of(module.layer.activation) or 0.0):
        return f"An operand, or a value inside it, reaches {number(module.peak)}."
    return None


def _note_on_risk(module: Module, near: float) -> str | None:
    layer, peak = module.layer, module.peak or 0.0
    shown, gradients = peak_of(layer.activation) or 0.0, (layer.gradient, layer.parameter_gradient)
    if layer.risk == "near" and (module.gradient_peak or 0.0) > peak:
        return f"Its gradient, as scaled, reaches {number(module.gradient_peak)}."
    if inside := _note_on_the_inside(module):
        return inside
    if is_bad(layer.activation):
        return "Its inf or NaN does no harm: it is a mask, or is dropped later."
    if shown >= near and shown > peak:
        rest = f" The others reach {number(peak)}." if peak else ""
        return f"Its large values are a mask, or stay in fp32 under autocast.{rest}"
    if is_bad(*gradients):
        return "Its own values are finite; its gradient's inf or NaN comes from elsewhere."
    if layer.risk == "ok" and (peak_of(*gradients) or 0.0) >= near:
        return "Its gradient is large, which is the loss scale's business."
    return None
