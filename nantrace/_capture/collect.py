"""Freezes what a capture gathered into a Record."""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable
from typing import Any

from .._formats import format_of
from .._record import Label, LayerRecord, Pass, Record, Scaler, Sighting, Stats, Tally
from .loop import LoopWatcher
from .meter import Reading, merge
from .model import rank
from .state import Backward, LayerLog, State, Tracker


def collect(
    state: State, tracker: Tracker, loop: LoopWatcher, scaler: Any, ops: bool, eager: bool, error: BaseException | None
) -> Callable[[], Record]:
    """Take what is needed of the model now, so that a report which is never read keeps nothing of it alive."""
    index = state.index
    types = {name: type(index.modules[name]).__name__ for name in state.layers}
    parents = index.parents
    index.release()
    reused, process = loop.reused, rank()
    settings = None
    if hasattr(scaler, "get_backoff_factor"):
        settings = Scaler(scaler.get_backoff_factor(), scaler.get_growth_interval())
    cut_short = state.stopped or (f"the block raised {type(error).__name__}" if error is not None else None)
    readings = (look.reading for log in state.layers.values() for look in log.activations)
    if state.meter.blind and any(r.size and r.low > r.high and not r.counts for r in readings):
        state.unseen["meta tensors hold no values to check"] = None

    if state.other_threads:
        state.unseen["part of the step ran on another thread, which is not traced"] = None

    def build() -> Record:
        sightings = tuple(
            Sighting(label, look.reading.freeze(), tracker.events(look), final, look.flow)
            for label, look, final in state.watched
            if look.reading.counts
        )
        layers = tuple(
            _layer(state, tracker, name, log, types[name], _called_ancestor(name, parents, state))
            for name, log in state.layers.items()
        )
        places = {
            (site.file, site.line)
            for event in state.events
            for site in (event.site, event.inner)
            if site and site.file and site.line
        }
        stale: Label | None = next((label for label, seen in reused if all(r.peak or r.counts for r in seen)), None)
        return Record(
            state.dtype,
            ops,
            process,
            layers,
            state.flow.freeze(),
            tuple(state.events),
            sightings,
            sum(label.role == "output" for label, _, _ in state.watched),
            tuple(state.absorptions),
            tuple(map(_pass, state.passes)),
            settings,
            state.clipped_while_scaled,
            stale,
            {place: linecache.getline(*place).strip() for place in places},
            eager,
            cut_short,
            tuple(state.unseen),
        )

    return build


def _called_ancestor(name: str, parents: dict[str, str | None], state: State) -> str | None:
    parent = parents[name]
    while parent is not None and parent not in state.layers:
        parent = parents.get(parent)
    return parent


def _merged(readings: list[Reading] | None) -> Stats | None:
    return merge(readings) if readings else None


def _layer(state: State, tracker: Tracker, name: str, log: LayerLog, kind: str, parent: str | None) -> LayerRecord:
    tallies = log.tallies + state.parameter_tallies.get(name, [])
    peaks = [look.reading.peak for look in log.activations if look.counts_for_risk()]
    return LayerRecord(
        name,
        kind,
        parent,
        len(log.starts),
        _merged([look.reading for look in log.activations]),
        _merged(log.gradients),
        _merged(state.parameter_gradients.get(name)),
        max(*peaks, log.inner_peak) if peaks else log.inner_peak or None,
        log.matmul_peak,
        log.any_peak,
        tuple(event for look in log.activations if look.reading.counts for event in tracker.events(look)),
        tuple(Tally(*counts, look.was_flushed()) for *counts, look in tallies),  # type: ignore[call-arg]
        tuple((key, reading.freeze()) for key, value in state.parameters.get(name, ()) if (reading := value.reading)),
    )


def _single(reading: Reading | None) -> float | None:
    if reading is None or reading.counts is None:
        return None if reading is None or reading.low > reading.high else reading.low
    return math.nan if reading.counts[0] else math.inf if reading.counts[1] else -math.inf


def _pass(backward: Backward) -> Pass:
    loss = _single(backward.loss)
    factors = [_single(one) if isinstance(one, Reading) else one for one in backward.scales]
    factor = min((one for one in factors if one is not None), default=None)
    seed = _single(backward.seed)
    if seed is not None and seed > 1:  # loss.backward(scale): the loss itself was not multiplied
        factor = factor or seed
    elif loss is not None and factor is not None and 0 < factor < math.inf and (backward.seed is None or factor >= 1):
        loss /= factor
    if backward.seed is not None and factor is not None and factor < 1:
        factor = None  # a weight on the loss, not a scale
    peak = max((reading.peak for reading in backward.narrow_gradients), default=0.0)
    fits = format_of("float16").largest / peak if peak else math.inf if backward.narrow_gradients else None
    return Pass(backward.order, loss, factor, fits, backward.in_autocast)
