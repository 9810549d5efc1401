"""Events for `ops=False`: which module's own code lies between a finite boundary and a non-finite one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._formats import format_of
from .._record import INF, NAN, NEG, Event, Label, Link, Site
from .meter import Reading
from .model import is_within
from .sites import Call
from .state import State


class Point:
    """A tensor at a module boundary, computed in `call`'s own code from `parents`, or from something in `scope`."""

    __slots__ = (
        "order",
        "call",
        "reading",
        "scope",
        "seen",
        "parents",
        "masked",
        "tracked",
        "label",
        "flow",
        "gradients",
        "first",
    )

    def __init__(self, order: int, call: Call | None, reading: Any, scope: list[Point]) -> None:
        self.order, self.call, self.reading, self.scope, self.seen = order, call, reading, scope, len(scope)
        self.parents: dict[Point, bool] = {}  # True if the gradient goes back to it unchanged
        self.first = self  # a module may hand on the very tensor that it was given
        self.masked = False  # a -inf here may be a mask's
        self.tracked = False  # autograd shows where it went
        self.label: Label | None = None
        self.flow: int | None = None
        self.gradients: list[Stored] = []

    def counts_for_risk(self) -> bool:
        reading = self.reading
        lopsided = reading.low <= -format_of("float16").largest / 4 and reading.high < -reading.low / 100
        return not (lopsided and (self.masked or reading.high == 0))

    def was_flushed(self) -> bool:
        return False


class Stored:
    """A gradient, parameter, buffer or optimizer state at one moment. With no `phase`, as the step found it."""

    __slots__ = ("order", "label", "reading", "phase", "backward")
    flow = None

    def __init__(self, order: int, label: Label, reading: Reading, phase: str | None, backward: int) -> None:
        self.order, self.label, self.reading, self.phase, self.backward = order, label, reading, phase, backward

    def counts_for_risk(self) -> bool:
        return False

    def was_flushed(self) -> bool:
        return False


def _dirty(item: Point | Stored) -> bool:
    return item.reading is not None and item.reading.counts is not None


def _site(call: Call | None) -> Site:
    return call.site() if call else Site()


class PointEvents:
    def __init__(self, state: State) -> None:
        self.state = state
        self.points: list[Point] = []
        self.stored: dict[Label, list[Stored]] = {}
        self.local_gradients: list[tuple[str | None, Reading]] = []
        self.distributed = False
        self.tainted = False  # once something stored was non-finite, its turning finite again is news too
        self._events: dict[Point | Stored, int] | None = None

    def remember(self, stored: Stored) -> Stored:
        self.tainted = self.tainted or stored.reading.counts is not None
        self.stored.setdefault(stored.label, []).append(stored)
        return stored

    def events(self, look: Point | Stored) -> tuple[int, ...]:
        if self._events is None:
            self._events = {}
            self._build(self._events)
        return (self._events[look],) if look in self._events else ()

    def _build(self, events: dict[Point | Stored, int]) -> None:
        self._consumers: dict[Point, dict[Point, bool]] = {}
        self._by_module: dict[str | None, list[Point]] = {}
        self._state_of: dict[str | None, list[Stored]] = {}
        self._earlier: dict[Stored, Stored] = {}
        for point in self.points:
            self._by_module.setdefault(point.call and point.call.name, []).append(point)  # type: ignore[arg-type]
            for parent, direct in point.parents.items():
                if parent.first is not point.first:
                    self._consumers.setdefault(parent.first, {})[point] = direct
        timeline: list[tuple[int, int, Any, Any]] = [(p.order, 1, p, None) for p in self.points if _dirty(p)]
        timeline += [(g.order, 1, g, point) for point in self.points for g in point.gradients if _dirty(g)]
        for history in self.stored.values():
            self._earlier.update(zip(history[1:], history))
            timeline += [(stored.order, 0, stored, None) for stored in history if _dirty(stored)]
        for _, _, item, point in sorted(timeline, key=lambda entry: entry[:2]):
            if isinstance(item, Point):
                event = self._forward(item, events)
            elif point is not None:
                event = self._backward(item, point, events)
            else:
                event = self._stored(item, events)
                self._state_of.setdefault(item.label.module, []).append(item)
            events[item] = self.state.add_event(event)

    def _event(
        self, item: Any, phase: str, site: Site, causes: Iterable[Any], events: Any, masked: bool = False
    ) -> Event:
        stats = item.reading.freeze()
        links = tuple(Link(events[cause], (NAN | INF, NAN | INF, NAN | INF)) for cause in causes if cause in events)
        made = 0 if links else stats.kinds & ~(NEG * masked)
        backward = getattr(item, "backward", None) if phase == "backward" and self.state.passes else None
        return Event(item.order, phase, site, stats, links=links, made=made, backward=backward, flow=item.flow)

    def _held_by(self, call: Call | None, roles: tuple[str, ...]) -> list[Stored]:
        """Non-finite tensors of a module so far. A leaf may use those of children that it never calls."""
        if call is None:
            return []
        owners = [name for name in self._state_of if is_within(name, call.name)] if call.leaf else [call.name]
        return [stored for name in owners for stored in self._state_of.get(name, ()) if stored.label.role in roles]

    def _forward(self, point: Point, events: Any) -> Event:
        if point.label is not None:
            return Event(point.order, "input", Site(), point.reading.freeze(), source=point.label)
        causes: list[Any] = [parent for parent in point.parents if parent in events]
        causes += self._held_by(point.call, ("parameter",))
        if not causes:
            causes = [other for other in point.scope[: point.seen] if other in events and not other.tracked]
        return self._event(
            point, "forward", _site(point.call), causes or self._held_by(point.call, ("buffer",)), events, point.masked
        )

    def _gradients(self, points: Iterable[Point], backward: int, events: Any) -> list[Stored]:
        return [g for point in points for g in point.gradients if g.backward == backward and g in events]

    def _hidden_nans(self, points: Iterable[Point], events: Any) -> list[Point]:
        """A forward NaN that the loss ignored still comes back through the gradients."""
        near = [other for point in points for other in (point, *point.parents)]
        return [other for other in near if other in events and other.reading.counts[0]]

    def _backward(self, gradient: Stored, point: Point, events: Any) -> Event:
        consumers = self._consumers.get(point.first, {})
        causes: list[Any] = self._gradients(consumers, gradient.backward, events)
        causes = causes or [
            *self._hidden_nans(consumers, events),
            *(c for c in consumers if c.call is None and c in events),
        ]
        suspects = [consumer for consumer in consumers if not consumers[consumer]] or list(consumers)
        calls = list({id(consumer.call): consumer.call for consumer in suspects}.values())
        return self._event(gradient, "backward", self._sure(_site(_common_caller(calls))), causes, events)

    def _sure(self, site: Site) -> Site:
        """A second derivative reaches the layers by paths that cross no module boundary."""
        return Site() if any(backward.creates_graph for backward in self.state.passes) else site

    def _stored(self, stored: Stored, events: Any) -> Event:
        label, stats = stored.label, stored.reading.freeze()
        if stored.phase is None:
            return Event(0, "parameter", Site(), stats, source=label)
        causes: list[Any] = [earlier] if (earlier := self._earlier.get(stored)) in events else []
        owner, phase = label.module, stored.phase
        while owner and owner not in self._by_module:  # never called: its parent used it
            owner = owner.rpartition(".")[0]
        points = self._by_module.get(owner, [])
        if label.role == "buffer":
            phase = "forward"
            causes = causes or [parent for point in points for parent in point.parents]
        elif label.role == "gradient" and not self.state.passes:
            return Event(stored.order, "backward", Site(), stats, source=Label("unseen"))
        elif label.role == "gradient":
            causes += self._gradients(points, stored.backward, events) or self._hidden_nans(points, events)
            if not any(cause in events for cause in causes):
                if phase == "optimizer" or self.distributed:
                    # Clipping by norm, or a collective, spreads what another gradient holds.
                    causes = [item for item in events if isinstance(item, Stored) and item.label.role == "gradient"]
                if self.distributed and not any(r.counts for name, r in self.local_gradients if name == owner):
                    if not causes and not any(reading.counts for _, reading in self.local_gradients):
                        return Event(stored.order, "backward", Site(), stats, source=Label("remote"))
                    return self._event(stored, phase, Site(), causes[:1], events) if causes else _inert(stored, phase)
        else:
            phase = "optimizer"
            causes += [other for other in self._state_of.get(label.module, ()) if other.label.role != "buffer"]
        site = self._sure(Site(label.module)) if phase == "backward" else Site(label.module)
        return self._event(stored, phase, site, causes[:8], events)


def _inert(stored: Stored, phase: str) -> Event:
    """Non-finite because of a gradient further on, which gets the blame."""
    return Event(stored.order, phase, Site(), stored.reading.freeze(), links=(), made=0, kernel="copy")


def _common_caller(calls: list[Call | None]) -> Call | None:
    """The innermost call that contains all of these: less precise than a guess among them, but never wrong."""

    def lineage(call: Call | None) -> list[Call]:
        return [] if call is None else [*lineage(call.parent), call]

    common = None
    for level in zip(*map(lineage, calls)):
        if any(call is not level[0] for call in level):
            break
        common = level[0]
    return common
