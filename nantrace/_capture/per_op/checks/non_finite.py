"""Did this op make its infs and NaNs, or pass them on, and from which operand? The answer is an Event."""

from typing import NamedTuple

from torch import Tensor

from ...._data import ops
from ...._data.formats import format_of
from ...._data.kinds import INF, KINDS, NAN, NEG, kinds_among, kinds_present
from ...._data.record import Event, Link, Stats
from ...._measure import Asking, Reading, kind_masks
from ..invocation import Invocation, Operand
from ..values import Flag
from .cause import gather_evidence
from .lineage import Lineage
from .mixture import add_by_origin, events_in
from .wider import Change, aligned, comparable, rerun, wider_dtypes

_HARMLESS_MASK = -1e4
_DESCRIBED = 4  # operands
_MOST_PARTS = 64  # of one storage, each with events of its own


class Passage(NamedTuple):
    routes: dict[Operand, tuple[int, ...]]  # for each kind in the output, the operand's kinds that led to it
    fresh: Tensor | None = None  # where the op made something new, if not everywhere
    made: int = 0


def explain(lineage: Lineage, invocation: Invocation, output: Operand) -> Asking[None]:
    value, reading = output.value, output.reading
    if reading is not None and reading.counts:
        events = yield from _add_events(lineage, invocation, output, reading.freeze())
        value.dirt = tuple((event, output.span) for event in events)
    if output.span is not None and output.replaces is not None:  # the rest of the storage stays as it was
        replaced = output.span if output.view.is_contiguous() else ()
        kept = tuple(entry for entry in output.replaces.value.dirt if entry[1] != replaced)
        value.dirt = kept[-_MOST_PARTS:] + value.dirt


def _add_events(lineage: Lineage, invocation: Invocation, output: Operand, stats: Stats) -> Asking[list[int]]:
    value, spot, literal = output.value, invocation.spot, kinds_among(invocation.numbers)
    dirty = yield from _dirty_operands(lineage, invocation, output, bool(stats.kinds & ~literal))
    routes, fresh, made = yield from _trace_through(invocation, output, stats, dirty, literal)
    links = []
    for operand, reading in dirty.items():
        if any(routes[operand]):
            behind = lineage.events_behind(operand.value, reading, operand.span)
            links += [Link(event, routes[operand]) for event in (yield from events_in(lineage, operand, behind))]
    event = Event(
        *(spot.order, spot.phase, spot.site(), stats, invocation.op.name),
        links=tuple(links),
        made=made,
        inner=spot.inner and spot.inner.site(),
        backward=invocation.backward if value.flags & Flag.SCALED else None,
        flow=value.flow,
        target=value.label(output.span),
    )
    if made or not any(reading.kinds & NAN for reading in dirty.values()):
        operands = invocation.feeding(output)[:_DESCRIBED]
        yield from lineage.read(operands)
        known = ((o.value.label(o.span), o.known() or o.value.reading) for o in operands)
        event = event._replace(operands=tuple((label, reading.freeze()) for label, reading in known if reading))
    if made:
        change = _without_infinities(invocation) if dirty and not invocation.op.pointwise else None
        event = yield from gather_evidence(invocation, output, event, fresh, change)
    indices = yield from add_by_origin(lineage, invocation, output, event, fresh)
    if stats.size > 1:
        lineage.by_stats[stats] = indices[0]
    return indices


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


def _trace_through(
    invocation: Invocation, output: Operand, stats: Stats, dirty: dict[Operand, Reading], literal: int
) -> Asking[Passage]:
    op, present = invocation.op, {reading.kinds for reading in dirty.values()}
    if not dirty:
        return Passage({}, None, literal & NAN if literal else stats.kinds)
    routes = {operand: _coarse_routes(invocation, reading.kinds, present) for operand, reading in dirty.items()}
    selects = op.base in ("where", "masked_fill") and (len(dirty) > 1 or bool(literal))
    if op.moves and not (op.cast or op.base == "copy" or selects):
        return Passage(routes)
    same_share = any(sum(seen.counts or ()) * stats.size == stats.bad * seen.size for seen in dirty.values())
    if not selects and same_share and (present == {NAN} or (len(dirty) == 1 and present <= set(KINDS))):
        return Passage(routes)
    if (result := comparable(output)) is None:
        return Passage(routes)
    kinds, fresh = kind_masks(result).reshape(len(KINDS), -1), None
    asked = []
    if (operands := aligned(invocation, output)) is not None:
        masks = [kind_masks(operands[operand]).reshape(len(KINDS), -1) for operand in dirty]
        asked = [(kinds[:, None] & mask).any(2).flatten() for mask in masks]
        fresh = None if literal else kinds.any(0) & ~sum(masks[1:], masks[0]).any(0)
    elif not any(kind & NAN for kind in present) and op.base not in ops.SOFTMAXES:
        # Would it overflow even if its infinite operands were tame?
        wider = rerun(invocation, output, wider_dtypes(output.dtype)[0], _without_infinities(invocation))
        if wider is not None:
            fresh = (wider.isfinite() & (wider.abs() > format_of(stats.dtype).largest)).flatten() & kinds.any(0)
    asked += [] if fresh is None else [(kinds & fresh).any(1)]
    answers = (yield asked) if asked else []
    triples = [kinds_present(answers[at : at + len(KINDS)]) for at in range(0, len(answers), len(KINDS))]
    if operands is not None:
        routes = {operand: tuple(triples[3 * at : 3 * at + 3]) for at, operand in enumerate(dirty)}
    made = 0 if fresh is None else triples[-1]
    if made and ops.takes_mask(op.base):  # then the mask was not the trouble
        routes = {operand: (nan & ~NEG, pos & ~NEG, neg) for operand, (nan, pos, neg) in routes.items()}
    return Passage(routes, None if fresh is None else fresh.view(result.shape), made)


def _coarse_routes(invocation: Invocation, kinds: int, present: set[int]) -> tuple[int, ...]:
    """What an operand with these kinds may have caused, without looking at positions."""
    if invocation.op.moves:
        return tuple(kinds & kind for kind in KINDS)
    if ops.takes_mask(invocation.op.base):
        blamed = kinds if present == {NEG} else kinds & ~NEG  # beside a NaN or +inf, a mask's -inf explains nothing
        return blamed, blamed, kinds & INF
    return kinds, kinds & INF or kinds, kinds & INF or kinds


def _without_infinities(invocation: Invocation) -> Change:
    masked = _HARMLESS_MASK if ops.takes_mask(invocation.op.base) else 0.0
    return lambda operand, tensor: tensor.nan_to_num(0.0, 0.0, masked)
