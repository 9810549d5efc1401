"""Names the origins of a step's harm, the earliest first."""

import dataclasses
import math

from .._data.diagnosis import Origin
from .._data.findings import Culprit
from .._data.formats import format_of
from .._data.kinds import NAN
from .._data.record import STORED, Event, Label, Pass, Record, Sighting, Site
from .blame import Blame, Suspect, batch_name, fed_by, only_moves
from .cause import find_cause

_MOST = 50


def find_culprits(record: Record, blame: Blame) -> list[Culprit]:
    reached: dict[int, tuple[Suspect, list[Sighting]]] = {}
    for sighting, suspects in blame.harms:
        for suspect in sorted(suspects):
            reached.setdefault(suspect.event, (suspect, []))[1].append(sighting)
    # A rank's own fault outranks the copy of it that came back from the others.
    ranked = sorted(reached.values(), key=lambda entry: (_is_remote(record.events[entry[0].event]), entry[0]))
    return [_describe(record, blame, suspect, harms) for suspect, harms in ranked[:_MOST]]


def _is_remote(event: Event) -> bool:
    return event.source is not None and event.source.role == "remote"


def _describe(record: Record, blame: Blame, suspect: Suspect, harms: list[Sighting]) -> Culprit:
    event = record.events[suspect.event]
    cause, magnitude = find_cause(suspect, blame)
    phase, site, tensor = _place(record, suspect, harms)
    scale = _scale_carried(record, suspect, harms, magnitude)
    if cause == "overflow" and scale is not None and scale > 1:
        if magnitude is None or magnitude / scale <= format_of(event.stats.dtype).largest:
            cause = "loss_scale"
    origin = Origin(phase, site.module, site.op, cause, tensor, site.call, site.file, site.line, magnitude)
    samples = None if phase in ("parameter", "optimizer") or cause == "loss_scale" else event.samples
    origin = dataclasses.replace(origin, samples=samples, stack=site.stack)
    return Culprit(origin, event, suspect.kind, event.evidence(suspect.kind), scale)


def _place(record: Record, suspect: Suspect, harms: list[Sighting]) -> tuple[str, Site, str | None]:
    event = record.events[suspect.event]
    source, site, phase = event.source, event.site, event.phase
    if source is not None:
        if source.role in STORED:
            return "parameter", Site(source.module), source.name
        name = source.name or batch_name(record, suspect.event)
        if source.role in ("input", "outside") or (source.role == "python" and name):
            return "input", Site(""), name
        if source.role == "remote":
            return phase, Site(), None
        site, phase = site._replace(op=None), "optimizer" if source.role == "setting" else phase
    if phase == "optimizer":
        written = _first_written(record, suspect.event) or harms[0].label
        if written.role not in STORED:  # code after one backward pass that was preparing the next loss
            return "forward", site, None
        return phase, site._replace(module=written.module, call=None), written.name
    named = (h.label.name for h in harms if h.label.role in STORED and _holds_only(record, h, suspect.event))
    return phase, site, next(named, None)


def _first_written(record: Record, start: int) -> Label | None:
    targets = (record.events[index].target for index in fed_by(record, start, "optimizer"))
    return next((target for target in targets if target and target.role in STORED), None)


def _holds_only(record: Record, sighting: Sighting, origin: int) -> bool:
    """Whether the named tensor is the origin's own output, or a copy of it."""
    index = sighting.events[-1]
    while index != origin and only_moves(record.events[index]) and record.events[index].links:
        index = record.events[index].links[0].event
    return index == origin


def _scale_carried(record: Record, suspect: Suspect, harms: list[Sighting], magnitude: float | None) -> float | None:
    event = record.events[suspect.event]
    backward: Pass | None = None
    if event.backward is not None:
        backward = record.passes[event.backward]
    elif suspect.kind != NAN and event.base == "mul":  # perhaps the multiplication by the scale itself
        if any(harm.label.role == "loss" and harm.events == (suspect.event,) for harm in harms):
            backward = next((candidate for candidate in record.passes if candidate.order >= event.order), None)
            if backward is None or backward.scale is None:
                return None
    if backward is None:
        return None
    if backward.scale == math.inf:  # the scale itself did not fit the loss's dtype
        return magnitude
    return 1.0 if backward.scale is None else backward.scale
