"""Finds which operand's infs and NaNs led to which in the output, and whether the op made any new ones."""

from typing import NamedTuple

from torch import Tensor

from ...._data import ops
from ...._data.formats import format_of
from ...._data.kinds import INF, KINDS, NAN, NEG, kinds_present
from ...._data.record import Stats
from ...._measure import Asking, Reading, kind_masks
from ..invocation import Invocation, Operand
from ..recompute import OperandChange, OpPart, aligned, comparable, look_inside, mask_of, relaunch, rerun, wider_dtypes

_HARMLESS_MASK = -1e4
Routes = dict[Operand, tuple[int, ...]]  # for each kind in the output, the operand's kinds that led to it


class Propagation(NamedTuple):
    routes: Routes
    fresh: Tensor | None = None  # where the op made something new, if not everywhere
    made: int = 0


def coarse_routes(invocation: Invocation, bad_operands: dict[Operand, Reading]) -> Routes:
    """Returns what each operand may have caused, without looking at positions."""
    op, only_masks = invocation.op, all(reading.kinds == NEG for reading in bad_operands.values())

    def routes(kinds: int) -> tuple[int, ...]:
        if op.moves:
            return tuple(kinds & kind for kind in KINDS)
        if op.base in ops.TAKES_MASK:
            blamed = kinds if only_masks else kinds & ~NEG  # beside a NaN or +inf, a mask's -inf explains nothing
            return blamed, blamed, kinds & INF
        return kinds, kinds & INF or kinds, kinds & INF or kinds

    return {operand: routes(reading.kinds) for operand, reading in bad_operands.items()}


def only_passes_on(invocation: Invocation, stats: Stats, bad_operands: dict[Operand, Reading], literal: int) -> bool:
    """Returns whether the counts alone show that the op made nothing new, or no closer look could show that it did."""
    op, present = invocation.op, {reading.kinds for reading in bad_operands.values()}
    if op.opaque and set(bad_operands) <= {target for target, _ in invocation.targets}:
        return False  # they may be garbage in its destination
    if op.base in ("where", "masked_fill") and (len(bad_operands) > 1 or literal):
        return False
    if op.copies or (not op.pointwise and (op.base in ops.SOFTMAXES or any(kinds & NAN for kinds in present))):
        return True
    if op.attention or (op.opaque and stats.kinds not in present):
        return False
    return _has_the_same_share(stats, bad_operands)


def _has_the_same_share(stats: Stats, bad_operands: dict[Operand, Reading]) -> bool:
    """Returns whether the output has the same share of bad values as an operand, when those are all of one kind."""
    present = {reading.kinds for reading in bad_operands.values()}
    is_one_kind = present == {NAN} or (len(bad_operands) == 1 and present <= set(KINDS))
    return is_one_kind and any(
        sum(each.counts or ()) * stats.size == stats.bad * each.size for each in bad_operands.values()
    )


def trace_through(
    part: OpPart, stats: Stats, bad_operands: dict[Operand, Reading], literal: int
) -> Asking[Propagation]:
    invocation, output, op = part.invocation, part.output, part.invocation.op
    if op.attention:
        return (yield from _through_attention(part, stats, bad_operands))
    if op.opaque:
        return (yield from _through_a_kernel(part, stats, bad_operands))
    if (result := comparable(output)) is None:
        return Propagation(coarse_routes(invocation, bad_operands))
    kinds = kind_masks(result).reshape(len(KINDS), -1)
    if (operands := aligned(invocation, output)) is not None:
        routes, fresh, made = yield from _element_by_element(
            kinds, {o: operands[part.twins[o]] for o in bad_operands}, literal
        )
    else:
        routes, fresh, made = yield from _with_tame_operands(part, kinds, stats, bad_operands)
    if made and op.base in ops.TAKES_MASK:  # then the mask was not the trouble
        routes = {operand: (nan & ~NEG, pos & ~NEG, neg) for operand, (nan, pos, neg) in routes.items()}
    return Propagation(routes, None if fresh is None else fresh.view(result.shape), made)


def _all_its_own(bad_operands: dict[Operand, Reading], made: int) -> Propagation:
    return Propagation(dict.fromkeys(bad_operands, (0, 0, 0)), None, made)


def _through_attention(part: OpPart, stats: Stats, bad_operands: dict[Operand, Reading]) -> Asking[Propagation]:
    """Finds the routes through attention. A mask's -inf explains a NaN only where it fills a row."""
    mask = mask_of(part.invocation)
    if all(part.twins[operand] is mask and seen.kinds == NEG for operand, seen in bad_operands.items()):
        inside = yield from look_inside(part.invocation, part.output)
        if inside and (inside.peak > format_of(stats.dtype).largest or not inside.masked_row):
            return _all_its_own(bad_operands, stats.kinds)
    return Propagation(coarse_routes(part.invocation, bad_operands))


def _through_a_kernel(part: OpPart, stats: Stats, bad_operands: dict[Operand, Reading]) -> Asking[Propagation]:
    """Does it fail even without those values?"""
    invocation = part.invocation
    if (tame := relaunch(invocation, part.output, without_infinities(invocation))) is not None:
        made = kinds_present((yield [kind_masks(tame).reshape(len(KINDS), -1).any(1)]))
        if made := made & stats.kinds & ~invocation.op.masks:
            return _all_its_own(bad_operands, made)
    return Propagation(coarse_routes(invocation, bad_operands))


def _element_by_element(kinds: Tensor, operands: dict[Operand, Tensor], literal: int) -> Asking[Propagation]:
    """Compares the output and the operands element by element.

    `kinds` are the output's masks, and the operands have its shape.
    """
    masks = [kind_masks(tensor).reshape(len(KINDS), -1) for tensor in operands.values()]
    asked = [(kinds[:, None] & mask).any(2).flatten() for mask in masks]
    fresh = None
    if not literal:
        fresh = kinds.any(0) & ~sum(masks[1:], masks[0]).any(0)
        asked.append((kinds & fresh).any(1))
    answers = yield asked
    triples = [kinds_present(answers[at : at + len(KINDS)]) for at in range(0, len(answers), len(KINDS))]
    routes = {operand: tuple(triples[3 * at : 3 * at + 3]) for at, operand in enumerate(operands)}
    return Propagation(routes, fresh, 0 if fresh is None else triples[-1])


def _with_tame_operands(
    part: OpPart, kinds: Tensor, stats: Stats, bad_operands: dict[Operand, Reading]
) -> Asking[Propagation]:
    """Checks whether the op would overflow even if its infinite operands were ordinary numbers."""
    invocation, output = part.invocation, part.output
    routes = coarse_routes(invocation, bad_operands)
    if any(reading.kinds & NAN for reading in bad_operands.values()):
        return Propagation(routes)
    if (wider := rerun(invocation, output, wider_dtypes(output.dtype)[0], without_infinities(invocation))) is None:
        return Propagation(routes)
    fresh = (wider.isfinite() & (wider.abs() > format_of(stats.dtype).largest)).flatten() & kinds.any(0)
    return Propagation(routes, fresh, kinds_present((yield [(kinds & fresh).any(1)])))


def without_infinities(invocation: Invocation) -> OperandChange:
    masked = _HARMLESS_MASK if invocation.op.base in ops.TAKES_MASK else 0.0
    if invocation.op.opaque:  # it may take a root or a logarithm of them, so they become values that it already has
        return lambda operand, tensor: tensor.where(tensor.isfinite(), tensor.nan_to_num(0.0, 0.0, 0.0).amax())
    return lambda operand, tensor: tensor.nan_to_num(0.0, 0.0, masked)
