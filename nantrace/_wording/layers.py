"""The note on a layer whose risk is not what the ranges beside it suggest."""

import dataclasses

from .._data.diagnosis import Module, is_bad, peak_of
from .._data.formats import NEAR, format_of, number
from .._data.record import Record


def annotated(record: Record, module: Module) -> Module:
    note = _note(module, format_of(record.dtype).largest / NEAR)
    return dataclasses.replace(module, note=note) if note else module


def _note(module: Module, near: float) -> str | None:
    layer, peak = module.layer, module.peak or 0.0
    shown, gradients = peak_of(layer.activation) or 0.0, (layer.gradient, layer.parameter_gradient)
    if layer.risk not in ("ok", "near", "over"):
        return None
    if layer.risk != "ok" and shown < peak:
        return f"An operand, or a value inside it, reaches {number(peak)}."
    if is_bad(layer.activation):
        return "Its inf or NaN does no harm: it is a mask, or is dropped later."
    if layer.risk != "over" and shown >= near and shown > peak:
        return "Its large values are a mask, or stay in fp32 under autocast."
    if is_bad(*gradients):
        return "Its own values are finite; its gradient's inf or NaN comes from elsewhere."
    if layer.risk == "ok" and (peak_of(*gradients) or 0.0) >= near:
        return "Its gradient is large, which is the loss scale's business."
    return None
