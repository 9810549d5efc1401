"""Each layer's ranges and risk."""

from .._data.diagnosis import Layer, Module, Range
from .._data.findings import Culprit
from .._data.formats import NEAR, format_of
from .._data.record import LayerRecord, Record, Stats
from .blame import Blame


def judge_layers(record: Record, blame: Blame, culprits: list[Culprit]) -> tuple[Module, ...]:
    harmed = dict.fromkeys(_downstream(record, blame), "downstream") | _origins(record, culprits)
    hidden, largest = _hidden_overflows(record, blame), format_of(record.dtype).largest

    def judge(layer: LayerRecord) -> Module:
        peak = hidden.get(layer.name, layer.peak)
        risk = harmed.get(layer.name) or _risk_of(peak, largest)
        ranges = map(_range, (layer.activation, layer.gradient, layer.parameter_gradient))
        return Module(layer.name, layer.type, layer.parent, peak, Layer(layer.calls, risk, *ranges))

    return tuple(map(judge, record.layers))


def _risk_of(peak: float | None, largest: float) -> str:
    if peak is None or peak < largest / NEAR:
        return "ok"
    return "near" if peak <= largest else "over"


def _origins(record: Record, culprits: list[Culprit]) -> dict[str | None, str]:
    """The risk of each layer in which something was born."""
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
    """By layer, the value that did not fit, where a later op made it finite again."""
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
    """A parameter's owner may never be called, as the output projection of `MultiheadAttention` is not."""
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
