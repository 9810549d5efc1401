"""Names the origins of a step's harm, the earliest first."""

import dataclasses
import math

from .._data.diagnosis import Origin
from .._data.findings import Culprit
from .._data.formats import format_of
from .._data.kinds import NAN
from .._data.record import STORED, BadTensor, Event, Label, Pass, Record, Site
from .blame import Blame, Suspect, batch_name, fed_by, only_moves
from .cause import find_cause

_MOST = 50


def find_culprits(record: Record, blame: Blame) -> list[Culprit]:
    reached: dict[int, tuple[Suspect, list[BadTensor]]] = {}
    for bad_tensor, suspects in blame.harms:
        for suspect in sorted(suspects):
            known, harms = reached.get(suspect.event, (suspect, []))
            reached[suspect.event] = (known._replace(is_a_guess=known.is_a_guess and suspect.is_a_guess), harms)
            harms.append(bad_tensor)
    # A rank's own fault outranks the copy of it that came back from the others.
    ranked = sorted(reached.values(), key=lambda entry: (_is_remote(record.events[entry[0].event]), entry[0]))
    culprits = [_describe(record, blame, suspect, harms) for suspect, harms in ranked[:_MOST]]
    # An overflow is a fault even where it is dropped, but a log(0) in padding is not.
    guesses = [each for each, (suspect, _) in zip(culprits, ranked) if suspect.is_a_guess]
    if not guesses or guesses[0] is not culprits[0] or culprits[0].origin.cause in ("overflow", "loss_scale"):
        return culprits
    certain = [each for each, (suspect, _) in zip(culprits, ranked) if not suspect.is_a_guess]
    return certain or [_one_of(guesses)]


def _one_of(guesses: list[Culprit]) -> Culprit:
    first, sites = guesses[0], tuple(each.event.site for each in guesses)
    if len(guesses) == 1:
        return first
    return Culprit(Origin(first.origin.phase, None, None, "unknown"), first.event, first.kind, None, None, rivals=sites)


def _is_remote(event: Event) -> bool:
    return event.source is not None and event.source.role == "remote"


def _describe(record: Record, blame: Blame, suspect: Suspect, harms: list[BadTensor]) -> Culprit:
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
    updates = (each for each in record.updates if phase == "optimizer" and each.start <= event.order <= each.end)
    is_recomputed = phase == "forward" and any(each.order < event.order <= each.end for each in record.passes)
    return Culprit(origin, event, suspect.kind, event.evidence(suspect.kind), scale, next(updates, None), is_recomputed)


def _place(record: Record, suspect: Suspect, harms: list[BadTensor]) -> tuple[str, Site, str | None]:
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


def _holds_only(record: Record, bad_tensor: BadTensor, origin: int) -> bool:
    """Returns whether the named tensor is the origin's own output, or a copy of it."""
    index = bad_tensor.events[-1]
    while index != origin and only_moves(record.events[index]) and record.events[index].links:
        index = record.events[index].links[0].event
    return index == origin


def _scale_carried(record: Record, suspect: Suspect, harms: list[BadTensor], magnitude: float | None) -> float | None:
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
