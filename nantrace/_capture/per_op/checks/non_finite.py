"""Finds whether an op made its infs and NaNs or passed them on, and records the answer as an Event."""

from contextlib import suppress
from math import inf, nan

import torch
from torch import Tensor

from ...._data import ops
from ...._data.kinds import INF, NAN, kinds_among
from ...._data.record import Argument, Event, Evidence, Link, Stats
from ...._measure import Asking, Reading
from ...._torch import private
from ...state import Location
from ..inherit import rows_of
from ..invocation import Invocation, Operand
from ..recompute import OpPart, in_parts
from ..rows import rows_of_input
from ..values import Flag, ObservedValue, pass_on
from .cause import gather_evidence, is_finite_when_run_again
from .details import describe_weight, with_ignored_labels, with_parameters
from .entry import enter_number
from .lineage import Lineage
from .mixture import add_by_origin, events_in
from .propagation import Propagation, Routes, coarse_routes, only_passes_on, trace_through, without_infinities
from .samples import find_samples

_DESCRIBED = 4  # operands
_MOST_SPANS = 64  # of one storage, each with events of its own


def read_what_explains(lineage: Lineage, invocations: list[Invocation]) -> Asking[None]:
    """Reads in one fetch what `explain` would otherwise ask for op by op."""
    wanted = []
    for invocation in invocations:
        if invocation.incoming & Flag.SPREAD:
            continue
        for output in invocation.outputs:
            if output.reading is None or not output.reading.counts:
                continue
            feeding = invocation.feeding(output)
            if invocation.incoming & Flag.MAY_BE_BAD and output.reading.kinds & NAN:  # it may only have passed one on
                feeding = [operand for operand in feeding if operand.value.flags & Flag.MAY_BE_BAD]
            wanted += [output, *feeding]
    yield from lineage.read(wanted)


def explain(lineage: Lineage, invocation: Invocation, output: Operand) -> Asking[None]:
    value, reading = output.value, output.reading
    if reading is not None and reading.counts:
        feeding, of_siblings = invocation.feeding(output), value.bad_parts if output.is_sibling else ()
        if any(o.value.flags & Flag.SPREAD for o in feeding) and (reading.kinds & NAN or invocation.op.moves):
            pass_on([operand.value for operand in feeding], value, output.span)
        else:
            yield from lineage.read([output])
            events = yield from _add_events(lineage, invocation, output, reading.freeze())
            value.bad_parts = tuple((event, output.span) for event in events)
            if lineage.spread_if_old(invocation, events):
                value.flags |= Flag.SPREAD
        value.bad_parts = of_siblings + value.bad_parts
    if output.span is not None and output.replaces is not None:  # the rest of the storage stays as it was
        replaced = output.span if output.view.is_contiguous() else ()
        kept = tuple(entry for entry in output.replaces.value.bad_parts if entry[1] != replaced)
        value.bad_parts = kept[-_MOST_SPANS:] + value.bad_parts


def _add_events(lineage: Lineage, invocation: Invocation, output: Operand, stats: Stats) -> Asking[list[int]]:
    value, location, literal = output.value, invocation.location, kinds_among(invocation.numbers)
    bad_operands = yield from _bad_operands(lineage, invocation, output, not literal)
    event = Event(
        *(location.order, location.phase, location.site(), stats, invocation.op.name),
        inner=location.inner and location.inner.site(),
        backward=invocation.backward if value.flags & Flag.SCALED else None,
        flow=value.flow,
        target=value.label(output.span),
        opaque=invocation.op.opaque,
        argument=invocation.argument_of(output),
    )
    first_nan = not any(reading.kinds & NAN for reading in bad_operands.values())
    if first_nan:
        event = yield from _with_operands(lineage, invocation, output, event)
    routes, fresh = coarse_routes(invocation, bad_operands), None
    is_plain = only_passes_on(invocation, stats, bad_operands, literal) if bad_operands else bool(literal)
    if not is_plain:
        event, routes, fresh = yield from _look_closely(lineage, invocation, output, event, bad_operands, literal)
    if not bad_operands and (yield from _was_measured_too_late(lineage, invocation, output, event)):
        return [lineage.add_measured_too_late(location, event, (yield from find_samples(output, False)))]
    if literal:
        event = _with_number(lineage, invocation, event, literal)
    event = yield from _with_links(lineage, event, bad_operands, routes, location)
    if (event.made and (fresh is not None or not bad_operands)) or (first_nan and stats.nans):
        event = yield from _with_samples(invocation, output, event, fresh)
    return (yield from add_by_origin(lineage, invocation, output, event, fresh))


def _was_measured_too_late(lineage: Lineage, invocation: Invocation, output: Operand, event: Event) -> Asking[bool]:
    if not lineage.context.meter.may_measure_late(output.view) or any(map(_moved, invocation.inputs)):
        return False
    return (yield from is_finite_when_run_again(invocation, output, event))


def _with_links(
    lineage: Lineage, event: Event, bad_operands: dict[Operand, Reading], routes: Routes, location: Location
) -> Asking[Event]:
    """Links the event to the events of the operands whose infs and NaNs reached the output."""
    links = list(event.links)
    for operand, reading in bad_operands.items():
        if any(routes[operand]):
            behind = yield from _events_behind(lineage, operand, reading, location)
            links += [Link(index, routes[operand]) for index in (yield from events_in(lineage, operand, behind))]
    return event._replace(links=tuple(links), drops_unsorted=_drops_unsorted(lineage, event, bad_operands))


def _with_samples(invocation: Invocation, output: Operand, event: Event, fresh: Tensor | None) -> Asking[Event]:
    if not output.value.rows and invocation.phase == "backward":
        output.value.rows = rows_of(invocation, output)
    if event.base in ops.CTC and output.view.dim() == 1:  # it has one loss for each sample
        output.value.rows = rows_of_input(output.view)
    samples = yield from find_samples(output, only_nans=not event.made, fresh=fresh if event.made else None)
    return event._replace(samples=samples)


def _drops_unsorted(lineage: Lineage, event: Event, bad_operands: dict[Operand, Reading]) -> bool:
    if not lineage.unsorted:
        return False
    for operand, reading in bad_operands.items():
        kept = event.stats.bad if event.base in ops.SELECTS else sum(reading.counts or ())
        for index in lineage.unsorted.intersection(operand.value.events(operand.span)):
            if (event.base in ops.SELECTS or operand.span is not None) and kept < lineage.events[index].stats.bad:
                return True
    return False


def _moved(operand: Operand) -> bool:
    """Returns whether the operand changed between two readings, so that a rerun would not see what the op saw."""
    first, second = operand.value.reading, operand.reading
    if first is None or second is None or first.missing or second.missing or first.dtype is not second.dtype:
        return False
    if operand.span is None:
        return (first.low, first.high) != (second.low, second.high)
    return second.low < first.low or second.high > first.high


def _events_behind(lineage: Lineage, operand: Operand, reading: Reading, location: Location) -> Asking[tuple[int, ...]]:
    is_new = not operand.value.events(operand.span)
    events = lineage.events_behind(operand.value, reading, operand.span, location)
    if is_new and operand.value.rows:
        samples = yield from find_samples(operand, bool(reading.kinds & NAN))
        lineage.events[events[0]] = lineage.events[events[0]]._replace(samples=samples)
    if is_new:
        with suppress(torch.OutOfMemoryError):
            lineage.events[events[0]] = yield from describe_weight(lineage, operand, lineage.events[events[0]])
    return events


def _with_number(lineage: Lineage, invocation: Invocation, event: Event, kinds: int) -> Event:
    """Explains an event in which one of the op's scalar arguments is an inf or NaN."""
    entry = enter_number(lineage.context.log, invocation, kinds)
    if entry.left_at:
        return lineage.coming_back(event, entry.left_at)
    if entry.cause is None:
        return event
    evidence, site = Evidence(entry.cause, name=entry.name), event.site
    if entry.cause == "domain":
        site = site._replace(op=entry.name)
    made = event.stats.kinds & (kinds if invocation.op.moves else NAN | INF)
    return event._replace(site=site, made=made, nan_evidence=evidence, inf_evidence=evidence)


def _with_operands(lineage: Lineage, invocation: Invocation, output: Operand, event: Event) -> Asking[Event]:
    operands = invocation.feeding(output)[:_DESCRIBED]
    yield from lineage.read(operands)
    known = ((operand, operand.known() or operand.value.reading) for operand in operands)
    return event._replace(operands=tuple(_described(invocation, o, seen) for o, seen in known if seen))


def _described(invocation: Invocation, operand: Operand, reading: Reading) -> Argument:
    value, names, view = operand.value, invocation.op.argument_names, operand.view
    label = value.label(operand.span)
    name = operand.key
    if value.flags & Flag.SCALED:
        name = "gradient"
    elif type(name) is int:  # a higher-order op has no schema to name its arguments
        name = names[name] if name < len(names) else f"args[{name}]"
    base = private.base_of(view) if (label or value.cast_from) and operand.span is None else None
    shape = tuple((view if base is None else base).shape)  # a weight as it is stored, not transposed
    was_made_in_backward = value.writer is not None and value.writer.phase == "backward"
    is_of_the_derivative = was_made_in_backward and not (label or value.cast_from or value.flags & Flag.SCALED)
    return Argument(label or value.cast_from, reading.freeze(), shape, str(name), label is None, is_of_the_derivative)


def record_taint(lineage: Lineage, invocation: Invocation, output: Operand) -> Asking[None]:
    """Records the non-finite floats behind a discrete output, so that they are blamed if a check of it raises."""
    bad_operands = [
        operand for operand in invocation.inputs if operand.floating and operand.value.flags & Flag.MAY_BE_BAD
    ]
    if not invocation.incoming & Flag.SPREAD:
        yield from lineage.read(bad_operands)
    known = ((operand, operand.known() or operand.value.reading) for operand in bad_operands)
    tested = [ObservedValue(o.value, seen or _some_nan(o), o.span, o.value.flow) for o, seen in known]
    output.value.tested = (*tested, *(seen for o in invocation.inputs for seen in o.value.tested))[:_DESCRIBED]


def _some_nan(operand: Operand) -> Reading:
    reading = Reading(inf, -inf, operand.view.numel(), operand.dtype)
    reading.set_ends([nan])
    return reading


def _look_closely(
    lineage: Lineage,
    invocation: Invocation,
    output: Operand,
    event: Event,
    bad_operands: dict[Operand, Reading],
    literal: int,
) -> Asking[tuple[Event, Routes, Tensor | None]]:
    """Returns the event with what the op made and why, the routes, and the new positions if they are all known."""
    change = without_infinities(invocation) if bad_operands and not invocation.op.pointwise else None

    def look(part: OpPart) -> Asking[tuple[Propagation, Event]]:
        propagation, seen = Propagation({}, None, event.stats.kinds), event
        if bad_operands:
            propagation = yield from trace_through(part, event.stats, bad_operands, literal)
        propagation = propagation._replace(made=propagation.made & ~invocation.op.masks)
        if propagation.made:
            seen = yield from _with_operands(lineage, invocation, output, event._replace(made=propagation.made))
            seen = yield from gather_evidence(part.invocation, part.output, seen, propagation.fresh, change)
            seen = yield from with_ignored_labels(lineage, invocation, seen)
        return propagation._replace(fresh=propagation.fresh if part.invocation is invocation else None), seen

    found = yield from in_parts(lineage.context.meter, invocation, output, look, output)
    routes: Routes = dict.fromkeys(bad_operands, (0, 0, 0)) if found else coarse_routes(invocation, bad_operands)
    for propagation, seen in found:
        routes = {o: tuple(a | b for a, b in zip(routes[o], propagation.routes[o])) for o in bad_operands}
        event = event._replace(
            made=event.made | seen.made,
            operands=seen.operands or event.operands,
            nan_evidence=_worse(event.nan_evidence, seen.nan_evidence),
            inf_evidence=_worse(event.inf_evidence, seen.inf_evidence),
        )
    if event.made:
        event = yield from with_parameters(lineage, invocation, event)
    return event, routes, found[0][0].fresh if len(found) == 1 else None


def _worse(*both: Evidence | None) -> Evidence | None:
    """Returns the worse evidence: a fault that no wider dtype fixes, or else the larger overflow."""
    return max(filter(None, both), key=lambda each: (each.wider != "finite", each.magnitude or 0.0), default=None)


def _bad_operands(
    lineage: Lineage, invocation: Invocation, output: Operand, to_blame: bool
) -> Asking[dict[Operand, Reading]]:
    feeding = invocation.feeding(output)
    suspects = [operand for operand in feeding if operand.value.flags & (Flag.MAY_BE_BAD | Flag.UNKNOWN)]
    yield from lineage.read(suspects)
    for operand in suspects:
        if operand.known() is None and (events := operand.value.events(operand.span)):  # overwritten: go by its events
            operand.reading = Reading(1.0, 0.0, 1, operand.dtype)
            operand.reading.counts = lineage.events[events[-1]].stats[2:5]
    if to_blame and not any((reading := operand.known()) and reading.counts for operand in suspects):
        # First make sure that nothing wrote to its operands in untraced code.
        yield from lineage.read((operand for operand in feeding if operand not in suspects), again=True)
    return {operand: reading for operand in feeding if (reading := operand.known()) and reading.counts}
