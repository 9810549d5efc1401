"""Which elements belong to which origin, where unrelated non-finite values share one tensor?

A target's harmless log(0) and a prediction's overflow meet in their difference, and a mask then drops the first.
Flags on the whole tensor could not tell which of the two went on to the loss.
"""

import torch
from torch import Tensor

from ...._data.record import Event, Link, Stats
from ...._measure import Asking, count_true, kind_masks
from ..invocation import Invocation, Operand
from ..recompute import comparable, rerun, wider_dtypes
from ..values import Flag
from .lineage import Lineage

_MOST = 4  # origins in one tensor
_LARGEST = 1 << 24  # elements
_BUDGET = 1 << 28  # elements in all masks together,
_LEAST = 1 << 18  # each counted as at least this many, for the rerun that it costs


def _mask_in(lineage: Lineage, operand: Operand, event: int) -> Tensor | None:
    mask, view = lineage.masks.get(event), operand.view
    if mask is None or view.is_complex() or operand.value() is not view.untyped_storage():
        return None
    return mask.as_strided(view.shape, view.stride(), view.storage_offset())


def events_in(lineage: Lineage, operand: Operand, events: tuple[int, ...]) -> Asking[tuple[int, ...]]:
    """Those of a storage's events that this view of it contains."""
    masks = {e: mask for e in events if operand.span and (mask := _mask_in(lineage, operand, e)) is not None}
    present = dict(zip(masks, (yield [mask.any() for mask in masks.values()]))) if masks else {}
    return tuple(event for event in events if present.get(event, True)) or events


def add_by_origin(
    lineage: Lineage, invocation: Invocation, output: Operand, event: Event, fresh: Tensor | None
) -> Asking[list[int]]:
    """Record an op's event: as it is, or as one event for each origin that still shows in the output."""
    is_mask = bool(event.made and invocation.incoming & Flag.EXTREME)
    try:
        parts = yield from _separate(lineage, invocation, output, event, fresh)
        stored = [mask.new_empty(mask.numel()) for _, mask in parts or ()]
    except torch.OutOfMemoryError:
        parts = None
    if not parts:
        index = lineage.add(event, is_mask)
        if parts is None:
            lineage.unsorted.add(index)
        return [index]
    indices = []
    for (part, mask), flat in zip(parts, stored):
        flat.as_strided(output.view.shape, output.view.stride()).copy_(mask)
        indices.append(lineage.add(part, is_mask))
        lineage.masks[indices[-1]] = flat
    return indices


def _separate(
    lineage: Lineage, invocation: Invocation, output: Operand, event: Event, fresh: Tensor | None
) -> Asking[list[tuple[Event, Tensor]] | None]:
    """Each origin's event and its elements. Empty if there is nothing to tell apart; None if that cannot be done."""
    groups: list[tuple[frozenset[int], list[Link]]] = []
    for link in event.links:
        if roots := lineage.roots[link.event]:
            kin = [group for group in groups if group[0] & roots]
            groups = [group for group in groups if not group[0] & roots]
            groups.append((roots.union(*(g[0] for g in kin)), [link, *(other for g in kin for other in g[1])]))
    count, size = len(groups) + (bool(event.made) and fresh is not None), event.stats.size
    if count < 2:
        return []
    is_too_much = count > _MOST or size > min(_LARGEST, lineage.context.meter.room // 64)
    if is_too_much or output.dtype.is_complex or output.span is not None:
        return None
    lineage.masked_elements += count * max(size, _LEAST)
    if lineage.masked_elements > _BUDGET or (result := comparable(output)) is None:
        return None
    kinds = kind_masks(result)
    bad = kinds.any(0)
    reached = [_reach(lineage, invocation, output, {link.event for link in links}, event) for _, links in groups]
    masks = [bad & mask for mask in reached if mask is not None]
    if len(masks) < len(groups):
        return None
    deliberate = tuple(link for link in event.links if not lineage.roots[link.event])
    passed_on = event._replace(made=0, nan_evidence=None, inf_evidence=None)
    parts = [passed_on._replace(links=(*links, *deliberate)) for _, links in groups]
    if event.made and fresh is not None:
        parts, masks = [*parts, event._replace(links=())], [*masks, fresh]
    covered, *flat = yield [
        count_true(torch.stack(masks).any(0)),
        *(count_true((kinds & m).reshape(3, -1), 1) for m in masks),
    ]
    stats = [Stats(None, None, *map(int, flat[3 * at : 3 * at + 3]), size, event.stats.dtype) for at in range(count)]  # type: ignore[call-arg,arg-type]
    # Some element may take two of them to go wrong; or they may all be in the same elements.
    if covered < event.stats.bad or (not event.made and all(each.bad == covered for each in stats)):
        return []
    return [(part._replace(stats=each), mask) for part, each, mask in zip(parts, stats, masks) if each.bad]


def _reach(lineage: Lineage, invocation: Invocation, output: Operand, mine: set[int], event: Event) -> Tensor | None:
    """Where the output would be non-finite if the other origins' values were ordinary numbers."""
    others = {link.event for link in event.links if link.event not in mine and lineage.roots[link.event]}

    def tame(operand: Operand, tensor: Tensor) -> Tensor:
        events = operand.value.events(operand.span)
        if others.isdisjoint(events):
            return tensor
        keep = tensor.isfinite()
        for own in mine.intersection(events):
            if (mask := _mask_in(lineage, operand, own)) is None:
                return tensor
            keep = keep | mask
        return torch.where(keep, tensor, 1.0)

    again = rerun(invocation, output, wider_dtypes(output.dtype)[0], tame)
    return None if again is None else ~again.isfinite()
