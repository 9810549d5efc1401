"""Finds problems in a step that may be finite. It keeps them few: only certain ones, and one for each root cause."""

from collections.abc import Iterator

from .._data.findings import AbsorbedOverflow, Hazard, LoopMistake, PoisonedState, SafeScale
from .._data.kinds import POS
from .._data.record import Record
from .blame import Blame
from .cause import find_cause
from .graph import descendants
from .underflow import find_underflow


def find_hazards(record: Record, blame: Blame, scale: SafeScale | None) -> tuple[Hazard, ...]:
    failed = any(harm.label.role in ("loss", "gradient") for harm, _ in blame.harms)
    underflow = () if failed else find_underflow(record, scale)
    clipped = {each.site.module: each for each in reversed(record.clippings)}
    hidden: tuple[Hazard, ...] = (*_absorbed(record, blame), *reversed(clipped.values()))
    return (*hidden, *underflow, *_poisoned(record, blame), *_loop_mistakes(record))


def _absorbed(record: Record, blame: Blame) -> list[AbsorbedOverflow]:
    roots: list[tuple[AbsorbedOverflow, set[int]]] = []
    seen = {suspect.event for _, suspects in blame.harms for suspect in suspects}
    for absorption in sorted(record.absorptions, key=lambda each: record.events[each.event].order):
        for suspect in sorted(blame.suspects((absorption.event,))):
            cause, magnitude = find_cause(suspect, blame)
            if cause != "overflow" or suspect.event in seen:
                continue
            seen.add(suspect.event)
            event = record.events[suspect.event]
            # Once a value is wrong, what overflows after it may do so only for that reason.
            root = next((r for r, fed in roots if event.flow in fed or event.site.module == r.event.site.module), None)
            if root is None:
                found = AbsorbedOverflow(event, magnitude, absorption.site, [])
                roots.append((found, descendants(record.flow, absorption.flow)))
            elif event.site.module not in (*root.later, root.event.site.module):
                root.later.append(event.site.module)
    return [root for root, _ in roots]


def _poisoned(record: Record, blame: Blame) -> Iterator[PoisonedState]:
    for role in ("buffer", "state"):
        left = [
            bad_tensor.label
            for bad_tensor in record.bad_tensors
            if bad_tensor.final and bad_tensor.label.role == role
            for suspect in blame.suspects(bad_tensor.events)
            # A stored -inf is a mask, and so is +inf among zeros; a lone +inf is an observer that has seen nothing yet.
            if not suspect.doubt or (suspect.kind == POS and bad_tensor.stats.size > 1 and bad_tensor.stats.high != 0)
        ]
        if left:
            yield PoisonedState(list(dict.fromkeys(left)))


def _loop_mistakes(record: Record) -> Iterator[LoopMistake]:
    scale, threshold = record.scale_used, record.clipped_while_scaled
    if any(each.in_autocast for each in record.passes):
        yield LoopMistake("backward in autocast")
    # A threshold of the scale's own order was multiplied by it on purpose.
    if threshold is not None and scale is not None and threshold < min(2 * scale**0.5, scale) and scale > 1:
        yield LoopMistake("clipped while scaled", scale)
    if scale is None and any(each.fits for each in record.passes):
        yield LoopMistake("partly fp16" if "bfloat16" in record.formats else "no scaler")
    if record.reused_gradient is not None:
        yield LoopMistake("leftover gradients", gradient=record.reused_gradient)
