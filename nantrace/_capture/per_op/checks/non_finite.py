"""Did this op make its infs and NaNs, or pass them on? The answer is an Event."""

from torch import Tensor

from ...._data.kinds import NAN, kinds_among
from ...._data.record import Event, Evidence, Link, Stats
from ...._measure import Asking, Reading
from ..invocation import Invocation, Operand
from ..recompute import Part, in_parts
from ..values import Flag, pass_on
from .cause import gather_evidence
from .lineage import Lineage
from .mixture import add_by_origin, events_in
from .passage import Passage, Routes, coarse_routes, only_passes_on, trace_through, without_infinities

_DESCRIBED = 4  # operands
_MOST_SPANS = 64  # of one storage, each with events of its own


def read_what_explains(lineage: Lineage, invocations: list[Invocation]) -> Asking[None]:
    """In one fetch, the readings that `explain` would otherwise ask for op after op."""
    wanted = []
    for invocation in invocations:
        for output in () if invocation.incoming & Flag.SPREAD else invocation.outputs:
            if output.reading is not None and output.reading.counts:
                all_of_them = not (invocation.incoming & Flag.DIRTY and output.reading.kinds & NAN)
                wanted += [
                    output,
                    *(o for o in invocation.feeding(output) if all_of_them or o.value.flags & Flag.DIRTY),
                ]
    yield from lineage.read(wanted)


def explain(lineage: Lineage, invocation: Invocation, output: Operand) -> Asking[None]:
    value, reading = output.value, output.reading
    if reading is not None and reading.counts:
        feeding = invocation.feeding(output)
        if any(o.value.flags & Flag.SPREAD for o in feeding) and (reading.kinds & NAN or invocation.op.moves):
            pass_on([operand.value for operand in feeding], value, output.span)
        else:
            yield from lineage.read([output])
            events = yield from _add_events(lineage, invocation, output, reading.freeze())
            value.dirt = tuple((event, output.span) for event in events)
            value.flags |= Flag.SPREAD * lineage.spread_if_old(invocation, events)
    if output.span is not None and output.replaces is not None:  # the rest of the storage stays as it was
        replaced = output.span if output.view.is_contiguous() else ()
        kept = tuple(entry for entry in output.replaces.value.dirt if entry[1] != replaced)
        value.dirt = kept[-_MOST_SPANS:] + value.dirt


def _add_events(lineage: Lineage, invocation: Invocation, output: Operand, stats: Stats) -> Asking[list[int]]:
    value, spot, literal = output.value, invocation.spot, kinds_among(invocation.numbers)
    dirty = yield from _dirty_operands(lineage, invocation, output, bool(stats.kinds & ~literal))
    event = Event(
        *(spot.order, spot.phase, spot.site(), stats, invocation.op.name),
        inner=spot.inner and spot.inner.site(),
        backward=invocation.backward if value.flags & Flag.SCALED else None,
        flow=value.flow,
        target=value.label(output.span),
    )
    if not any(reading.kinds & NAN for reading in dirty.values()):
        event = yield from _with_operands(lineage, invocation, output, event)
    routes, fresh = coarse_routes(invocation, dirty), None
    if not only_passes_on(invocation, stats, dirty, literal) if dirty else literal & NAN or not literal:
        event, routes, fresh = yield from _look_closely(lineage, invocation, output, event, dirty, literal)
    links = []
    for operand, reading in dirty.items():
        if any(routes[operand]):
            behind = lineage.events_behind(operand.value, reading, operand.span)
            links += [Link(event, routes[operand]) for event in (yield from events_in(lineage, operand, behind))]
    indices = yield from add_by_origin(lineage, invocation, output, event._replace(links=tuple(links)), fresh)
    if stats.size > 1:
        lineage.by_stats[stats] = indices[0]
    return indices


def _with_operands(lineage: Lineage, invocation: Invocation, output: Operand, event: Event) -> Asking[Event]:
    operands = invocation.feeding(output)[:_DESCRIBED]
    yield from lineage.read(operands)
    known = ((operand.value.label(operand.span), operand.known() or operand.value.reading) for operand in operands)
    return event._replace(operands=tuple((label, reading.freeze()) for label, reading in known if reading))


def _look_closely(
    lineage: Lineage, invocation: Invocation, output: Operand, event: Event, dirty: dict[Operand, Reading], literal: int
) -> Asking[tuple[Event, Routes, Tensor | None]]:
    """The event with what the op made and why; the routes; and where it made that, if one look covered it all."""
    change = without_infinities(invocation) if dirty and not invocation.op.pointwise else None

    def look(part: Part) -> Asking[tuple[Passage, Event]]:
        passage, seen = Passage({}, None, literal & NAN or event.stats.kinds), event
        if dirty:
            passage = yield from trace_through(part, event.stats, dirty, literal)
        if passage.made:
            seen = yield from _with_operands(lineage, invocation, output, event._replace(made=passage.made))
            seen = yield from gather_evidence(part.invocation, part.output, seen, passage.fresh, change)
        return passage._replace(fresh=passage.fresh if part.invocation is invocation else None), seen

    found = yield from in_parts(lineage.context.meter, invocation, output, look, output)
    routes: Routes = dict.fromkeys(dirty, (0, 0, 0)) if found else coarse_routes(invocation, dirty)
    for passage, seen in found:
        routes = {o: tuple(a | b for a, b in zip(routes[o], passage.routes[o])) for o in dirty}
        event = event._replace(
            made=event.made | seen.made,
            operands=seen.operands or event.operands,
            nan_evidence=_worse(event.nan_evidence, seen.nan_evidence),
            inf_evidence=_worse(event.inf_evidence, seen.inf_evidence),
        )
    return event, routes, found[0][0].fresh if len(found) == 1 else None


def _worse(*both: Evidence | None) -> Evidence | None:
    """A fault that no wider dtype cures; else the larger overflow."""
    return max(filter(None, both), key=lambda each: (each.wider != "finite", each.magnitude or 0.0), default=None)


def _dirty_operands(
    lineage: Lineage, invocation: Invocation, output: Operand, to_blame: bool
) -> Asking[dict[Operand, Reading]]:
    feeding = invocation.feeding(output)
    suspects = [operand for operand in feeding if operand.value.flags & (Flag.DIRTY | Flag.UNKNOWN)]
    yield from lineage.read(suspects)
    for operand in suspects:
        if operand.known() is None and (events := operand.value.events(operand.span)):  # overwritten: go by its events
            operand.reading = Reading(1.0, 0.0, 1, operand.dtype)
            operand.reading.counts = lineage.events[events[-1]].stats[2:5]
    if to_blame and not any((reading := operand.known()) and reading.counts for operand in suspects):
        # First make sure that nothing wrote to its operands out of our sight.
        yield from lineage.read((operand for operand in feeding if operand not in suspects), again=True)
    return {operand: reading for operand in feeding if (reading := operand.known()) and reading.counts}
