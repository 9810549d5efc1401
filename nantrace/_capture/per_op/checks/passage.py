"""Which operand's infs and NaNs led to which in the output, and did the op make any beside them?"""

from typing import NamedTuple

from torch import Tensor

from ...._data import ops
from ...._data.formats import format_of
from ...._data.kinds import INF, KINDS, NAN, NEG, kinds_present
from ...._data.record import Stats
from ...._measure import Asking, Reading, kind_masks
from ..invocation import Invocation, Operand
from ..recompute import Change, Part, aligned, comparable, look_inside, mask_of, relaunch, rerun, wider_dtypes

_HARMLESS_MASK = -1e4
Routes = dict[Operand, tuple[int, ...]]  # for each kind in the output, the operand's kinds that led to it


class Passage(NamedTuple):
    routes: Routes
    fresh: Tensor | None = None  # where the op made something new, if not everywhere
    made: int = 0


def coarse_routes(invocation: Invocation, dirty: dict[Operand, Reading]) -> Routes:
    """What each operand may have caused, without looking at positions."""
    op, only_masks = invocation.op, all(reading.kinds == NEG for reading in dirty.values())

    def routes(kinds: int) -> tuple[int, ...]:
        if op.moves:
            return tuple(kinds & kind for kind in KINDS)
        if op.base in ops.TAKES_MASK:
            blamed = kinds if only_masks else kinds & ~NEG  # beside a NaN or +inf, a mask's -inf explains nothing
            return blamed, blamed, kinds & INF
        return kinds, kinds & INF or kinds, kinds & INF or kinds

    return {operand: routes(reading.kinds) for operand, reading in dirty.items()}


def only_passes_on(invocation: Invocation, stats: Stats, dirty: dict[Operand, Reading], literal: int) -> bool:
    """Whether the counts alone show that the op made nothing new, or no closer look could show that it did."""
    op, present = invocation.op, {reading.kinds for reading in dirty.values()}
    if op.opaque and set(dirty) <= {target for target, _ in invocation.targets}:
        return False  # they may be garbage in its destination
    if op.base in ("where", "masked_fill") and (len(dirty) > 1 or literal):
        return False
    if op.copies or (not op.pointwise and (op.base in ops.SOFTMAXES or any(kinds & NAN for kinds in present))):
        return True
    same_share = any(sum(seen.counts or ()) * stats.size == stats.bad * seen.size for seen in dirty.values())
    one_kind = present == {NAN} or (len(dirty) == 1 and present <= set(KINDS))
    return same_share and one_kind and not op.attention and not (op.opaque and stats.kinds not in present)


def trace_through(part: Part, stats: Stats, dirty: dict[Operand, Reading], literal: int) -> Asking[Passage]:
    invocation, output, twins, _ = part
    routes, op = coarse_routes(invocation, dirty), invocation.op
    if op.attention:
        only_the_mask = all(twins[o] is mask_of(invocation) and seen.kinds == NEG for o, seen in dirty.items())
        inside = (yield from look_inside(invocation, output)) if only_the_mask else None
        if inside and (inside.peak > format_of(stats.dtype).largest or not inside.masked_row):
            return Passage(dict.fromkeys(dirty, (0, 0, 0)), None, stats.kinds)
        return Passage(routes)
    if op.opaque:  # did it need those values?
        tame = relaunch(invocation, output, without_infinities(invocation))
        made = 0 if tame is None else kinds_present((yield [kind_masks(tame).reshape(len(KINDS), -1).any(1)]))
        made &= stats.kinds & ~op.masks
        return Passage(dict.fromkeys(dirty, (0, 0, 0)), None, made) if made else Passage(routes)
    if (result := comparable(output)) is None:
        return Passage(routes)
    kinds, fresh, asked = kind_masks(result).reshape(len(KINDS), -1), None, []
    if (operands := aligned(invocation, output)) is not None:
        masks = [kind_masks(operands[twins[operand]]).reshape(len(KINDS), -1) for operand in dirty]
        asked = [(kinds[:, None] & mask).any(2).flatten() for mask in masks]
        fresh = None if literal else kinds.any(0) & ~sum(masks[1:], masks[0]).any(0)
    elif not any(reading.kinds & NAN for reading in dirty.values()):
        # Would it overflow even if its infinite operands were tame?
        wider = rerun(invocation, output, wider_dtypes(output.dtype)[0], without_infinities(invocation))
        if wider is not None:
            fresh = (wider.isfinite() & (wider.abs() > format_of(stats.dtype).largest)).flatten() & kinds.any(0)
    asked += [] if fresh is None else [(kinds & fresh).any(1)]
    answers = (yield asked) if asked else []
    triples = [kinds_present(answers[at : at + len(KINDS)]) for at in range(0, len(answers), len(KINDS))]
    if operands is not None:
        routes = {operand: tuple(triples[3 * at : 3 * at + 3]) for at, operand in enumerate(dirty)}
    made = 0 if fresh is None else triples[-1]
    if made and op.base in ops.TAKES_MASK:  # then the mask was not the trouble
        routes = {operand: (nan & ~NEG, pos & ~NEG, neg) for operand, (nan, pos, neg) in routes.items()}
    return Passage(routes, None if fresh is None else fresh.view(result.shape), made)


def without_infinities(invocation: Invocation) -> Change:
    masked = _HARMLESS_MASK if invocation.op.base in ops.TAKES_MASK else 0.0
    if invocation.op.opaque:  # it may take a root or a logarithm of them, so they become values that it already has
        return lambda operand, tensor: tensor.where(tensor.isfinite(), tensor.nan_to_num(0.0, 0.0, 0.0).amax())
    return lambda operand, tensor: tensor.nan_to_num(0.0, 0.0, masked)
