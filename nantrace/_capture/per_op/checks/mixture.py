"""Finds which elements belong to which origin, when unrelated non-finite values share one tensor.

A target's harmless log(0) and a prediction's overflow meet in their difference, and a mask then drops the first. Flags
on the whole tensor could not tell which of the two went on to the loss.
"""

import torch
from torch import Tensor

from ...._data.record import Event, Link, Stats
from ...._measure import Asking, count_true, kind_masks
from ..invocation import Invocation, Operand
from ..recompute import comparable, rerun, wider_dtypes
from ..values import Flag
from .lineage import Lineage

_MOST = 24  # origins in one tensor
_LARGEST = 1 << 24  # elements
_BUDGET = 1 << 28  # elements in all masks together,
_LEAST = 1 << 18  # each counted as at least this many, for the rerun that it costs


def _mask_in(lineage: Lineage, operand: Operand, event: int) -> Tensor | None:
    mask, view = lineage.masks.get(event), operand.view
    if mask is None or view.is_complex() or operand.value() is not view.untyped_storage():
        return None
    return mask.as_strided(view.shape, view.stride(), view.storage_offset())


def events_in(lineage: Lineage, operand: Operand, events: tuple[int, ...]) -> Asking[tuple[int, ...]]:
    """Returns the events of a storage that this view of it contains."""
    masks = {e: mask for e in events if operand.span and (mask := _mask_in(lineage, operand, e)) is not None}
    present = dict(zip(masks, (yield [mask.any() for mask in masks.values()]))) if masks else {}
    return tuple(event for event in events if present.get(event, True)) or events


def add_by_origin(
    lineage: Lineage, invocation: Invocation, output: Operand, event: Event, fresh: Tensor | None
) -> Asking[list[int]]:
    """Records an op's event, either whole or as one event for each origin that still shows in the output."""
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
    """Returns each origin's event and its elements: an empty list if there is only one, and None if it cannot tell."""
    groups = _links_by_origin(lineage, event)
    own = fresh if event.made else None  # where the op itself is an origin
    count = len(groups) if own is None else len(groups) + 1
    if count < 2:
        return []
    if not _can_afford(lineage, output, count) or (result := comparable(output)) is None:
        return None
    kinds = kind_masks(result)
    deliberate = tuple(link for link in event.links if not lineage.roots[link.event])
    passed_on = event._replace(made=0, nan_evidence=None, inf_evidence=None)
    parts, masks = [], []
    for links in groups:
        if (reached := _reach(lineage, invocation, output, {link.event for link in links}, event)) is None:
            return None
        parts.append(passed_on._replace(links=(*links, *deliberate)))
        masks.append(kinds.any(0) & reached)
    if own is not None:
        parts.append(event._replace(links=()))
        masks.append(own)
    stats = yield from _count_each(event, kinds, masks)
    return [(part._replace(stats=each), mask) for part, each, mask in zip(parts, stats, masks) if each.bad]


def _links_by_origin(lineage: Lineage, event: Event) -> list[list[Link]]:
    """Groups the links that have an origin in common. It omits those to a deliberate infinity."""
    groups: list[tuple[frozenset[int], list[Link]]] = []
    for link in event.links:
        roots, links, others = lineage.roots[link.event], [link], []
        if not roots:
            continue
        for group in groups:
            if group[0] & lineage.roots[link.event]:
                roots, links = roots | group[0], links + group[1]
            else:
                others.append(group)
        groups = [*others, (roots, links)]
    return [links for _, links in groups]


def _can_afford(lineage: Lineage, output: Operand, count: int) -> bool:
    """Returns whether `count` masks over this output fit in the step's budget, and charges them to it."""
    size = output.view.numel()
    if count > _MOST or size > min(_LARGEST, lineage.context.meter.spare_bytes // (16 * max(count, 4))):
        return False
    if output.dtype.is_complex or output.span is not None:
        return False
    lineage.masked_elements += count * max(size, _LEAST)
    return lineage.masked_elements <= _BUDGET


def _count_each(event: Event, kinds: Tensor, masks: list[Tensor]) -> Asking[list[Stats]]:
    """Returns the counts under each mask, or an empty list if the masks separate nothing."""
    counts = [count_true((kinds & mask).reshape(3, -1), 1) for mask in masks]
    covered, *flat = yield [count_true(torch.stack(masks).any(0)), *counts]
    stats = [
        Stats(None, None, int(nans), int(positive), int(negative), event.stats.size, event.stats.dtype)
        for nans, positive, negative in zip(flat[::3], flat[1::3], flat[2::3])
    ]
    takes_two_origins = covered < event.stats.bad
    are_all_alike = not event.made and all(each.bad == covered for each in stats)
    return [] if takes_two_origins or are_all_alike else stats


def _reach(lineage: Lineage, invocation: Invocation, output: Operand, mine: set[int], event: Event) -> Tensor | None:
    """Returns where the output would be non-finite if the other origins' values were ordinary numbers."""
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
