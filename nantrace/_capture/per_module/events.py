"""Builds the events for `ops=False`, by finding the module between a finite boundary and a non-finite one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..._data.formats import FP16, NEAR
from ..._data.kinds import INF, NAN, NEG
from ..._data.record import Event, Label, Link, Site
from ..._measure import Reading
from ..._torch.model import is_within
from ..state import Call, Log, Observation

_MOST_CAUSES = 8
_LOPSIDED = 100  # a range that reaches this much further down than up may be a mask's


@dataclass(slots=True, eq=False)
class Crossing(Observation):
    """A tensor at a module boundary, computed in `call`'s own code from `parents`, or from something in `scope`."""

    order: int
    call: Call | None
    reading: Any
    scope: list[Crossing]
    seen: int  # how much of the scope came before it
    parents: dict[Crossing, bool] = field(default_factory=dict)  # True if the gradient goes back to it unchanged
    first: Any = None  # a module may hand on the very tensor that it was given
    masked: bool = False  # a -inf here may be a mask's
    tracked: bool = False  # autograd shows where it went
    label: Label | None = None
    flow: int | None = None
    gradients: list[StoredTensor] = field(default_factory=list)

    def counts_for_risk(self) -> bool:
        low, high = self.reading.low, self.reading.high
        return not (low <= -FP16.largest / NEAR and high < -low / _LOPSIDED and (self.masked or high == 0))


@dataclass(slots=True, eq=False)
class StoredTensor(Observation):
    """A gradient, parameter, buffer or optimizer state at one moment. With no `phase`, as the step found it."""

    order: int
    label: Label
    reading: Reading
    phase: str | None
    backward: int
    flow: int | None = None


def _is_bad(item: Crossing | StoredTensor) -> bool:
    return item.reading is not None and item.reading.counts is not None


def _site(call: Call | None) -> Site:
    return Site(call.name, call.index) if call else Site()


class BoundaryHistory:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.crossings: list[Crossing] = []
        self.stored: dict[Label, list[StoredTensor]] = {}
        self.local_gradients: list[tuple[str | None, Reading]] = []
        self.distributed = False
        self.tainted = False  # once something stored was non-finite, its turning finite again is news too
        self._events: dict[Crossing | StoredTensor, int] | None = None

    def remember(self, stored: StoredTensor) -> StoredTensor:
        self.tainted = self.tainted or stored.reading.counts is not None
        self.stored.setdefault(stored.label, []).append(stored)
        return stored

    def events(self, observation: Crossing | StoredTensor) -> tuple[int, ...]:
        if self._events is None:
            self._events = {}
            self._build(self._events)
        return (self._events[observation],) if observation in self._events else ()

    def _build(self, events: dict[Crossing | StoredTensor, int]) -> None:
        self._consumers: dict[Crossing, dict[Crossing, bool]] = {}
        self._by_module: dict[str | None, list[Crossing]] = {}
        self._state_of: dict[str | None, list[StoredTensor]] = {}
        self._earlier: dict[StoredTensor, StoredTensor] = {}
        for crossing in self.crossings:
            self._by_module.setdefault(crossing.call and crossing.call.name, []).append(crossing)  # type: ignore[arg-type]
            for parent, direct in crossing.parents.items():
                if parent.first is not crossing.first:
                    self._consumers.setdefault(parent.first, {})[crossing] = direct
        timeline: list[tuple[int, int, Any, Any]] = [(p.order, 1, p, None) for p in self.crossings if _is_bad(p)]
        timeline += [(g.order, 1, g, crossing) for crossing in self.crossings for g in crossing.gradients if _is_bad(g)]
        for history in self.stored.values():
            self._earlier.update(zip(history[1:], history))
            timeline += [(stored.order, 0, stored, None) for stored in history if _is_bad(stored)]
        for _, _, item, crossing in sorted(timeline, key=lambda entry: entry[:2]):
            if isinstance(item, Crossing):
                event = self._forward(item, events)
            elif crossing is not None:
                event = self._backward(item, crossing, events)
            else:
                event = self._stored(item, events)
                self._state_of.setdefault(item.label.module, []).append(item)
            events[item] = self.log.add_event(event)

    def _event(
        self, item: Any, phase: str, site: Site, causes: Iterable[Any], events: Any, masked: bool = False
    ) -> Event:
        stats = item.reading.freeze()
        links = tuple(Link(events[cause], (NAN | INF, NAN | INF, NAN | INF)) for cause in causes if cause in events)
        made = 0 if links else stats.kinds
        if masked:
            made &= ~NEG
        backward = getattr(item, "backward", None) if phase == "backward" and self.log.passes else None
        return Event(item.order, phase, site, stats, links=links, made=made, backward=backward, flow=item.flow)

    def _held_by(self, call: Call | None, roles: tuple[str, ...]) -> list[StoredTensor]:
        """Returns a module's non-finite tensors so far. A leaf may use those of children that it never calls."""
        if call is None:
            return []
        owners = [name for name in self._state_of if is_within(name, call.name)] if call.leaf else [call.name]
        return [stored for name in owners for stored in self._state_of.get(name, ()) if stored.label.role in roles]

    def _forward(self, crossing: Crossing, events: Any) -> Event:
        if crossing.label is not None:
            return Event(crossing.order, "input", Site(), crossing.reading.freeze(), source=crossing.label)
        causes: list[Any] = [parent for parent in crossing.parents if parent in events]
        causes += self._held_by(crossing.call, ("parameter",))
        if not causes:
            causes = [other for other in crossing.scope[: crossing.seen] if other in events and not other.tracked]
        return self._event(
            crossing,
            "forward",
            _site(crossing.call),
            causes or self._held_by(crossing.call, ("buffer",)),
            events,
            crossing.masked,
        )

    def _gradients(self, crossings: Iterable[Crossing], backward: int, events: Any) -> list[StoredTensor]:
        return [g for crossing in crossings for g in crossing.gradients if g.backward == backward and g in events]

    def _hidden_nans(self, crossings: Iterable[Crossing], events: Any) -> list[Crossing]:
        """Returns the nearby forward NaNs. A NaN that the loss ignored still comes back through the gradients."""
        near = [other for crossing in crossings for other in (crossing, *crossing.parents)]
        return [other for other in near if other in events and other.reading.counts[0]]

    def _backward(self, gradient: StoredTensor, crossing: Crossing, events: Any) -> Event:
        consumers = self._consumers.get(crossing.first, {})
        causes: list[Any] = self._gradients(consumers, gradient.backward, events)
        causes = causes or [
            *self._hidden_nans(consumers, events),
            *(c for c in consumers if c.call is None and c in events),
        ]
        suspects = [consumer for consumer in consumers if not consumers[consumer]] or list(consumers)
        calls = list({id(consumer.call): consumer.call for consumer in suspects}.values())
        return self._event(gradient, "backward", self._sure(_site(Call.around(calls))), causes, events)

    def _sure(self, site: Site) -> Site:
        """Returns the site, or an empty one after a second derivative, whose paths cross no module boundary."""
        return Site() if any(backward.creates_graph for backward in self.log.passes) else site

    def _stored(self, stored: StoredTensor, events: Any) -> Event:
        label, stats = stored.label, stored.reading.freeze()
        if stored.phase is None:
            return Event(0, "parameter", Site(), stats, source=label)
        causes: list[Any] = [earlier] if (earlier := self._earlier.get(stored)) in events else []
        if label.role == "gradient":
            return self._stored_gradient(stored, stored.phase, causes, events)
        if label.role == "buffer":
            _, crossings = self._user_of(label)
            causes = causes or [parent for crossing in crossings for parent in crossing.parents]
            return self._event(stored, "forward", Site(label.module), causes[:_MOST_CAUSES], events)
        causes += [other for other in self._state_of.get(label.module, ()) if other.label.role != "buffer"]
        return self._event(stored, "optimizer", Site(label.module), causes[:_MOST_CAUSES], events)

    def _user_of(self, label: Label) -> tuple[str | None, list[Crossing]]:
        """Returns the module that used the tensor, and its crossings.

        That is a parent if the owner was never called.
        """
        owner = label.module
        while owner and owner not in self._by_module:
            owner = owner.rpartition(".")[0]
        return owner, self._by_module.get(owner, [])

    def _stored_gradient(self, stored: StoredTensor, phase: str, causes: list[Any], events: Any) -> Event:
        if not self.log.passes:
            return Event(stored.order, "backward", Site(), stored.reading.freeze(), source=Label("unseen"))
        owner, crossings = self._user_of(stored.label)
        causes += self._gradients(crossings, stored.backward, events) or self._hidden_nans(crossings, events)
        if not any(cause in events for cause in causes):
            if phase == "optimizer" or self.distributed:
                # Clipping by norm, or a collective, spreads what another gradient holds.
                causes = [s for s in events if isinstance(s, StoredTensor) and s.label.role == "gradient"]
            if self.distributed and not any(r.counts for name, r in self.local_gradients if name == owner):
                return self._corrupted_by_a_collective(stored, phase, causes, events)
        site = Site(stored.label.module)
        return self._event(
            stored, phase, self._sure(site) if phase == "backward" else site, causes[:_MOST_CAUSES], events
        )

    def _corrupted_by_a_collective(self, stored: StoredTensor, phase: str, causes: list[Any], events: Any) -> Event:
        if causes:
            return self._event(stored, phase, Site(), causes[:1], events)
        if any(reading.counts for _, reading in self.local_gradients):  # a gradient further on gets the blame
            return Event(stored.order, phase, Site(), stored.reading.freeze(), "copy")
        return Event(stored.order, "backward", Site(), stored.reading.freeze(), source=Label("remote"))
