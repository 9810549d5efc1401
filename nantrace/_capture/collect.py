"""Freezes what a capture gathered into a Record."""

import linecache
import math
from collections.abc import Callable
from typing import Any

from .._data.formats import FP16
from .._data.record import BadTensor, LayerRecord, Pass, Record, Scaler, Stats, UnderflowCounts
from .._measure import Reading, merge
from .._torch.devices import environment
from .._torch.distributed import rank
from .state import BackwardPass, Context, Tracker


def collect(
    context: Context, tracker: Tracker, dtype: str, scaler: Any, ops: bool, eager: bool, error: BaseException | None
) -> Callable[[], Record]:
    """Returns a function that builds the Record.

    It reads the model now, so that an unread report does not keep it alive.
    """
    index, log, process = context.index, context.log, rank()
    types = {name: type(index.modules[name]).__name__ for name in log.layers}
    index.release()
    settings = None
    if hasattr(scaler, "get_backoff_factor"):
        settings = Scaler(scaler.get_backoff_factor(), scaler.get_growth_interval())
    raised, ran_on = error is not None, environment()
    cut_short = log.stopped or (f"the block raised {type(error).__name__}" if raised else None)
    readings = (seen.reading for layer in log.layers.values() for seen in layer.activations)
    if context.meter.blind and any(r.size and r.low > r.high and not r.counts for r in readings):
        context.guard.add_note("meta tensors hold no values to check")
    # Whatever that thread did to this step shows in its loss or its gradients.
    if context.position.other_threads and (not log.passes or any(seen.reading.counts for _, seen, _ in log.watched)):
        context.guard.add_note("the model also ran on another thread, which is not traced")

    def build() -> Record:
        bad_tensors = tuple(
            BadTensor(label, seen.reading.freeze(), tracker.events(seen), final, seen.flow)
            for label, seen, final in log.watched
            if seen.reading.counts
        )
        layers = tuple(_layer(context, tracker, name, kind) for name, kind in types.items())
        sites = (site for event in log.events for site in (event.site, event.inner, event.left_at) if site)
        places = {(file, line) for site in sites for file, line, _ in site.stack}
        return Record(
            dtype=dtype,
            ops=ops,
            rank=process,
            layers=layers,
            flow=tuple(log.flow),
            events=tuple(log.events if log.rows_are_samples else (e._replace(samples=None) for e in log.events)),
            bad_tensors=bad_tensors,
            outputs=sum(label.role == "output" and not label.name for label, _, _ in log.watched),
            absorptions=tuple(log.absorptions),
            passes=tuple(map(_pass, log.passes)),
            scaler=settings,
            clipped_while_scaled=log.clipped_while_scaled,
            reused_gradient=next((at for at, seen in log.reapplied if all(r.peak or r.counts for r in seen)), None),
            sources={place: linecache.getline(*place).strip() for place in places},
            eager=eager,
            cut_short=cut_short,
            raised=raised,
            unseen=tuple(context.guard.notes),
            updates=tuple(log.updates),
            clippings=tuple(log.clippings),
            environment=ran_on,
        )

    return build


def _layer(context: Context, tracker: Tracker, name: str, kind: str) -> LayerRecord:
    log, parents = context.log, context.index.parents
    layer, parent = log.layers[name], parents[name]
    while parent is not None and parent not in log.layers:
        parent = parents.get(parent)
    peaks = [seen.reading.peak for seen in layer.activations if seen.counts_for_risk()]
    groups = ([seen.reading for seen in layer.activations], layer.gradients, log.parameter_gradients.get(name))
    activation, gradient, parameter_gradient = (merge(readings) if readings else None for readings in groups)
    tallies = layer.tallies + log.parameter_tallies.get(name, [])
    return LayerRecord(
        *(name, kind, parent, len(layer.starts), activation, gradient, parameter_gradient),
        max(*peaks, layer.inner_peak) if peaks else layer.inner_peak or None,
        layer.matmul_peak,
        layer.any_peak,
        tuple(event for seen in layer.activations if seen.reading.counts for event in tracker.events(seen)),
        tuple(UnderflowCounts(*counts, seen.was_flushed()) for *counts, seen in tallies),  # type: ignore[call-arg]
    )


def _single(reading: Reading | None) -> float | None:
    if reading is None or reading.counts is None:
        return None if reading is None or reading.low > reading.high else reading.low
    return next(value for value, count in zip((math.nan, math.inf, -math.inf), reading.counts) if count)


def _pass(backward: BackwardPass) -> Pass:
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
    fits = FP16.largest / peak if peak else math.inf if backward.narrow_gradients else None
    return Pass(backward.order, loss, factor, fits, backward.in_autocast, backward.end)


def amended(build: Callable[[], Record], amend: Callable[[Record], Record]) -> Record:
    record = amend(build())
    places = {(file, line) for event in record.events for file, line, _ in event.site.stack}
    return record._replace(sources=record.sources | {place: linecache.getline(*place).strip() for place in places})


def with_final_names(build: Callable[[], Record], rename: Callable[[str], str]) -> Record:
    def renamed(value: Any) -> Any:
        if type(value) is str:
            return rename(value) if "\0" in value else value
        if not isinstance(value, tuple) or type(value) is Stats:
            return value
        return tuple.__new__(type(value), map(renamed, value))

    record: Record = renamed(build())
    return record._replace(any_model=True)
