"""Keeps apart, element by element, the non-finite values of unrelated origins that share one tensor.

A target's harmless log(0) and a prediction's overflow meet in their difference, and a mask then drops the first.
Flags on the whole tensor could not tell which of the two went on to the loss.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from .._record import Event, Link
from . import probe
from .state import State
from .steps import Operand, Step

_MOST = 4  # strands in one tensor
_LARGEST = 1 << 24  # elements
_BUDGET = 1 << 28  # elements in all masks together, each counted as at least 2^18 for the rerun that it costs


class Strands:
    def __init__(self, state: State) -> None:
        self.state = state
        self._roots: list[frozenset[int]] = []  # for each event, the births and sources behind it
        self._masks: dict[int, Tensor] = {}  # over the storage, for an event that is one strand of several
        self._budget = _BUDGET

    def forget(self) -> None:
        self._masks.clear()

    def roots(self, index: int) -> frozenset[int]:
        events = self.state.events
        for at in range(len(self._roots), index + 1):
            event = events[at]
            found = frozenset[int]().union(*(self._roots[link.event] for link in event.links))
            if event.made or (event.source and event.source.role != "literal") or (event.stats.nans and not found):
                found |= {at}
            self._roots.append(found if len(found) <= 16 else frozenset(sorted(found)[:16]))
        return self._roots[index]

    def _mask_in(self, operand: Operand, event: int) -> Tensor | None:
        mask, tensor = self._masks.get(event), operand.get()
        if mask is None or tensor is None or tensor.is_complex():
            return None
        if operand.span is not None and tensor.untyped_storage() is not operand.value():
            return None  # a copy of a view, which has lost its place in the storage
        return mask.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def present(self, operand: Operand, events: tuple[int, ...]) -> tuple[int, ...]:
        """Those of a storage's events that this view of it contains."""
        found = tuple(e for e in events if (mask := self._mask_in(operand, e)) is None or mask.any())
        return found or events

    def add(self, step: Step, output: Operand, event: Event, fresh: Tensor | None) -> list[int]:
        """Record an op's event: as it is, or as one event for each origin that still shows in the output."""
        groups: list[tuple[frozenset[int], list[Link]]] = []
        for link in event.links:
            if roots := self.roots(link.event):
                kin = [group for group in groups if group[0] & roots]
                groups = [group for group in groups if not group[0] & roots]
                groups.append((roots.union(*(g[0] for g in kin)), [link, *(other for g in kin for other in g[1])]))
        count, result = len(groups) + (bool(event.made) and fresh is not None), output.get()
        if not 1 < count <= _MOST or result is None or result.is_complex() or output.span is not None:
            return [self.state.add_event(event)]
        cost = count * max(result.numel(), 1 << 18)
        if result.numel() > _LARGEST or cost > self._budget:
            return [self.state.add_event(event)]
        self._budget -= cost
        bad = ~probe.comparable(result).isfinite()
        reached = [self._reach(step, output, {link.event for link in links}, event) for _, links in groups]
        masks = [bad & mask for mask in reached if mask is not None]
        if len(masks) < len(groups) or all(mask.equal(bad) for mask in masks) and not event.made:
            return [self.state.add_event(event)]
        deliberate = tuple(link for link in event.links if not self.roots(link.event))
        passed_on = dataclasses.replace(event, made=0, nan_evidence=None, inf_evidence=None)
        strands = [dataclasses.replace(passed_on, links=(*links, *deliberate)) for _, links in groups]
        if event.made and fresh is not None:
            strands, masks = [*strands, dataclasses.replace(event, links=())], [*masks, fresh]
        if (bad & ~torch.stack(masks).any(0)).any():  # some element takes two of them to go wrong
            return [self.state.add_event(event)]
        indices = []
        for strand, mask in zip(strands, masks):
            if mask.any():
                stats = self.state.meter.take(result[mask], now=True).freeze()._replace(size=result.numel())
                indices.append(self.state.add_event(dataclasses.replace(strand, stats=stats)))
                self._masks[indices[-1]] = stored = mask.new_empty(result.numel())
                stored.as_strided(result.shape, result.stride()).copy_(mask)
        return indices

    def _reach(self, step: Step, output: Operand, mine: set[int], event: Event) -> Tensor | None:
        """Where the output would be non-finite if the other strands' values were ordinary numbers."""
        others = {link.event for link in event.links if link.event not in mine and self.roots(link.event)}

        def tame(operand: Operand, tensor: Tensor) -> Tensor:
            events = operand.value.events(operand.span)
            if others.isdisjoint(events):
                return tensor
            keep = tensor.isfinite()
            for own in mine.intersection(events):
                mask = self._mask_in(operand, own)
                if mask is None:
                    return tensor
                keep = keep | mask
            return torch.where(keep, tensor, 1.0)

        again = probe.rerun(step, output, probe.wider_dtypes(output.dtype)[0], tame)
        return None if again is None else ~again.isfinite()
