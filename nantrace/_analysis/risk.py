"""Computes each layer's ranges and risk."""

from .._data.diagnosis import Layer, Module, Range
from .._data.findings import Culprit
from .._data.formats import FP16, NEAR, format_of
from .._data.record import Flow, LayerRecord, Record, Stats
from .blame import Blame
from .graph import descendants


def judge_layers(record: Record, blame: Blame, culprits: list[Culprit]) -> tuple[Module, ...]:
    harmed = dict.fromkeys(_downstream(record, blame), "downstream") | _origins(record, culprits)
    hidden, late = _hidden_overflows(record, blame), _first_calls_after_the_origin(record, culprits)
    overflowed = {event.site.module for event in record.events if event.phase == "forward" and event.inf_evidence}
    largest, ran_in_the_format = format_of(record.dtype).largest, record.dtype in record.formats

    def judge(layer: LayerRecord) -> Module:
        peak, gradient_peak = hidden.get(layer.name, layer.peak), _narrow_gradient_peak(record, layer)
        risk = harmed.get(layer.name) or _risk_of(max(peak or 0.0, gradient_peak or 0.0), largest)
        if risk == "over" and ran_in_the_format and _gives_fp32(layer) and layer.name not in overflowed:
            risk = "safe_in_fp32"
        ranges = map(_range, (layer.activation, layer.gradient, layer.parameter_gradient))
        return Module(
            name=layer.name,
            type=layer.type,
            parent=layer.parent,
            peak=peak,
            layer=Layer(layer.calls, risk, *ranges),
            gradient_peak=gradient_peak,
            harmed_from=late.get(layer.name) if risk == "downstream" else None,
        )

    return tuple(map(judge, record.layers))


def _risk_of(peak: float, largest: float) -> str:
    if peak < largest / NEAR:
        return "ok"
    return "near" if peak <= largest else "over"


def _gives_fp32(layer: LayerRecord) -> bool:
    return layer.activation is not None and layer.activation.dtype == "float32"


def _narrow_gradient_peak(record: Record, layer: LayerRecord) -> float | None:
    """Returns the layer's largest fp16 gradient. A weight's is stored in fp32, but computed in the output's format."""
    if record.dtype != "float16" or layer.gradient is None or layer.gradient.dtype != record.dtype:
        return None
    peak = layer.gradient.peak
    seen = max((FP16.largest / each.fits for each in record.passes if each.fits), default=0.0)
    # A weight's gradient that is larger than any that was seen in fp16 is a sum, made in fp32.
    if layer.parameter_gradient and layer.parameter_gradient.peak <= seen * (1 + 1e-9):
        peak = max(peak, layer.parameter_gradient.peak)
    return peak or None


def _first_calls_after_the_origin(record: Record, culprits: list[Culprit]) -> dict[str | None, int]:
    """Returns the first call after the origin, as a flow entry, of each module that was also called before it."""
    start = _entry_of(record.flow, culprits[0]) if culprits else None
    if start is None:
        return {}
    called_before = {module for module, _ in record.flow[: start + 1]}
    first_after: dict[str | None, int] = {}
    for index in sorted(descendants(record.flow, start) - {start}):
        first_after.setdefault(record.flow[index][0], index)
    return {module: index for module, index in first_after.items() if module in called_before}


def _entry_of(flow: Flow, culprit: Culprit) -> int | None:
    """Returns a forward origin's flow entry: its module's call if that is a leaf, or else the entry that fed its op."""
    module, fed = culprit.origin.module, culprit.event.flow
    if culprit.origin.phase != "forward" or culprit.is_recomputed:
        return None
    calls = (index for index in descendants(flow, fed) - {fed} if module is not None and flow[index][0] == module)
    return min(calls, default=fed)


def _origins(record: Record, culprits: list[Culprit]) -> dict[str | None, str]:
    """Returns the risk of each layer in which something was born."""
    later = [culprit.origin for culprit in culprits[1:] if culprit.origin.phase != "input"]
    risks = {_nearest_called(record, origin.module): "later_origin" for origin in later}
    if culprits:
        risks[_nearest_called(record, culprits[0].origin.module)] = "origin"
    return risks


def _downstream(record: Record, blame: Blame) -> list[str | None]:
    harmful = {suspect.event for _, suspects in blame.harms for suspect in suspects}
    reached: list[str | None] = [layer.name for layer in record.layers if _reaches(layer, blame, harmful)]
    # After a forward origin every gradient is NaN, which says nothing about the layer.
    if reached or not harmful or any(harm.label.role == "loss" for harm, _ in blame.harms):
        return reached
    return [layer.name for layer in record.layers if _is_bad(layer.gradient, layer.parameter_gradient)]


def _hidden_overflows(record: Record, blame: Blame) -> dict[str | None, float]:
    """Returns, by layer, the value that overflowed where a later op made it finite again."""
    absorbed = {
        record.events[suspect.event].site.module
        for absorption in record.absorptions
        for suspect in blame.suspects((absorption.event,))
    }
    return {
        event.site.module: event.inf_evidence.magnitude
        for event in record.events
        if event.phase == "forward" and event.site.module in absorbed
        if event.inf_evidence and event.inf_evidence.magnitude
    }


def _nearest_called(record: Record, name: str | None) -> str | None:
    """Returns the module or its nearest called parent.

    The output projection of `MultiheadAttention` is never called.
    """
    called = {layer.name for layer in record.layers}
    while name and name not in called:
        name = name.rpartition(".")[0]
    return name


def _reaches(layer: LayerRecord, blame: Blame, harmful: set[int]) -> bool:
    return any(suspect.event in harmful for suspect in blame.suspects(layer.activation_events))


def _is_bad(*stats: Stats | None) -> bool:
    return any(one.kinds for one in stats if one)


def _range(stats: Stats | None) -> Range | None:
    return stats and Range(stats.low, stats.high, stats.nans, stats.bad - stats.nans, stats.dtype)
