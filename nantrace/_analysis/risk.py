"""Each layer's ranges and risk."""

from .._data.diagnosis import Layer, Module, Range
from .._data.findings import Culprit
from .._data.formats import NEAR, format_of
from .._data.record import LayerRecord, Record, Stats
from .blame import Blame


def judge_layers(record: Record, blame: Blame, culprits: list[Culprit]) -> tuple[Module, ...]:
    first = culprits[0] if culprits else None
    later = {_nearest_called(record, c.origin.module) for c in culprits[1:] if c.origin.phase != "input"}
    harmful = {suspect.event for _, suspects in blame.harms for suspect in suspects}
    largest = format_of(record.dtype).largest
    overflowed = {
        event.site.module: magnitude
        for event in record.events
        if event.phase == "forward" and event.inf_evidence and (magnitude := event.inf_evidence.magnitude)
    }
    absorbed = {
        record.events[suspect.event].site.module
        for absorption in record.absorptions
        for suspect in blame.suspects((absorption.event,))
    }
    blamed = _nearest_called(record, first.origin.module) if first else None
    # After a forward origin every gradient is NaN, which says nothing about the layer.
    by_gradients = first is not None and not any(_reaches(layer, blame, harmful) for layer in record.layers)
    by_gradients = by_gradients and not any(harm.label.role == "loss" for harm, _ in blame.harms)

    def judge(layer: LayerRecord) -> Module:
        peak = overflowed.get(layer.name, layer.peak) if layer.name in absorbed else layer.peak
        if layer.name == blamed:
            risk = "origin"
        elif layer.name in later:
            risk = "later_origin"
        elif _reaches(layer, blame, harmful) or (by_gradients and _is_bad(layer.gradient, layer.parameter_gradient)):
            risk = "downstream"
        else:
            risk = "ok" if peak is None or peak < largest / NEAR else "near" if peak <= largest else "over"
        ranges = map(_range, (layer.activation, layer.gradient, layer.parameter_gradient))
        return Module(layer.name, layer.type, layer.parent, peak, Layer(layer.calls, risk, *ranges))

    return tuple(map(judge, record.layers))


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
