"""Finds which events are to blame for which harm, along the dataflow, one kind of non-finite value at a time."""

import itertools
from collections.abc import Set
from typing import NamedTuple

from .._data import ops
from .._data.kinds import INF, KINDS, NAN, NEG
from .._data.record import BadTensor, Event, Record
from .graph import feeds_a_module

# An infinity that was stored before the step is a mask or a fault, and only its use tells which.
SURE, UNUSED, LIKE_A_MASK = 0, 1, 2
_KEPT = 24  # suspects for each tensor, the earliest


class Suspect(NamedTuple):
    order: int
    event: int
    kind: int
    doubt: int = SURE
    is_a_guess: bool = False  # its values may have been among those that an op dropped


def only_moves(event: Event) -> bool:
    return event.base in ops.MOVES and not event.made


class Blame:
    def __init__(self, record: Record) -> None:
        self.record, self.events = record, record.events
        self._known: dict[tuple[tuple[int, ...], int], frozenset[Suspect]] = {}
        self._suspects: list[list[frozenset[Suspect]]] = []
        for index, event in enumerate(self.events):  # an event only links to earlier ones
            self._suspects.append([self._suspects_of(index, event, slot) for slot in range(len(KINDS))])
        self.harms = [(bad_tensor, found) for bad_tensor in record.bad_tensors if (found := self._harm(bad_tensor))]

    def suspects(self, events: tuple[int, ...], kinds: int = NAN | INF) -> frozenset[Suspect]:
        """Returns the suspects behind these events. A NaN that has spread stands for all its results, of any kind."""
        if (events, kinds) not in self._known:
            slots = ((event, slot) for event in events for slot in range(len(KINDS)))
            wanted = ((event, slot) for event, slot in slots if KINDS[slot] & kinds or self.events[event].spread)
            self._known[events, kinds] = frozenset(s for event, slot in wanted for s in self._suspects[event][slot])
        return self._known[events, kinds]

    def _suspects_of(self, index: int, event: Event, slot: int) -> frozenset[Suspect]:
        kind, kinds = KINDS[slot], event.stats.kinds
        if not kinds & kind:
            return frozenset()
        if event.source is not None:
            role = event.source.role
            if kind != NAN and role == "literal":
                return frozenset()
            return frozenset({Suspect(event.order, index, kind, _doubt_about(event, role))})
        found = {Suspect(event.order, index, kind)} if event.made & kind else set()
        for link in event.links:
            for suspect in self.suspects((link.event,), link.routes[slot]):
                if (kept := self._passing(suspect, event, kind)) is not None:
                    found.add(kept._replace(is_a_guess=True) if event.drops_unsorted else kept)
        if kind == NAN and not found and not only_moves(event):
            found.add(Suspect(event.order, index, NAN))  # it made a NaN from a deliberate infinity
        return frozenset(sorted(found)[:_KEPT] if len(found) > _KEPT else found)

    def _passing(self, suspect: Suspect, event: Event, kind: int) -> Suspect | None:
        """Returns the suspect as it comes out of this op, or None if the op shows it to be a mask."""
        base, born = event.base, self.events[suspect.event]
        if kind == NAN and self._masks_a_whole_row(suspect, event):
            return None
        if suspect.doubt != UNUSED or only_moves(event):
            return suspect
        if base in ops.APPLIES_MASK or base in ops.TAKES_MASK or event.kernel is None:
            if _is_mask(born) and not _leaves_nothing(born, event):
                return None
            if born.stats.kinds == NEG and (event.stats.kinds == NEG or not _leaves_nothing(born, event)):
                return suspect._replace(doubt=LIKE_A_MASK)
        # It becomes a fault only here, so a true origin before this point comes first.
        return suspect._replace(doubt=SURE, order=max(suspect.order, event.order))

    def _masks_a_whole_row(self, suspect: Suspect, event: Event) -> bool:
        """Returns whether the suspect is a mask: a stored -inf, or the logarithm of zeros and ones."""
        if suspect.kind != NEG or event.base not in ops.TAKES_MASK or not self.is_masked_row(event):
            return False
        born = self.events[suspect.event]
        return bool(suspect.doubt) or (born.base in ops.LOGS and all(o.stats.high in (0, 1) for o in born.operands))

    def is_masked_row(self, event: Event) -> bool:
        incoming = {self.events[link.event].stats.kinds & link.routes[0] for link in event.links}
        return event.base in ops.NORMALISES_ROWS and incoming <= {NEG, 0} and not event.made & NAN

    def _harm(self, bad_tensor: BadTensor) -> Set[Suspect]:
        """Returns the suspects to blame for this tensor's values, or none if they do no harm there."""
        role, found = bad_tensor.label.role, self.suspects(bad_tensor.events, bad_tensor.stats.kinds)
        if role == "input" or (role == "output" and self._is_judged_further_on(bad_tensor)):
            return set()
        if role in ("output", "checked"):
            return self._harm_to_an_output(bad_tensor, found)
        if role in ("metric", "skipped"):
            return self._harm_to_an_output(bad_tensor, found) if found else self._harm_of_a_mask_to_a_number(bad_tensor)
        if role in ("parameter", "buffer", "state"):
            return self._harm_to_a_stored_tensor(bad_tensor, found)
        if not found and bad_tensor.events and (role == "gradient" or bad_tensor.stats.size == 1):
            return self._where_a_mask_did_harm(bad_tensor)
        return found

    def _is_judged_further_on(self, output: BadTensor) -> bool:
        """Returns whether the loss, a check that raised, or the next module's output decides the harm."""
        return bool(self.record.passes) or self.record.raised or feeds_a_module(self.record.flow, output.flow)

    def _harm_to_an_output(self, bad_tensor: BadTensor, found: Set[Suspect]) -> Set[Suspect]:
        return {suspect for suspect in found if not self._is_mask_in_output(suspect, bad_tensor)}

    def _harm_of_a_mask_to_a_number(self, bad_tensor: BadTensor) -> Set[Suspect]:
        """Returns the suspects for a number made from a mask.

        The minimum of masked scores is fine, but their mean is not.
        """
        path = {self.events[index].base for index in self.path_of_infinity(bad_tensor.events[0])}
        return self._where_a_mask_did_harm(bad_tensor) if path & (ops.SUMS | ops.AVERAGES) else set()

    def _harm_to_a_stored_tensor(self, bad_tensor: BadTensor, found: Set[Suspect]) -> Set[Suspect]:
        phases = {self.events[event].phase for event in bad_tensor.events}
        if not found and bad_tensor.label.role == "parameter" and "optimizer" in phases:
            return self._where_a_mask_did_harm(bad_tensor)
        return {suspect for suspect in found if not self._was_already_so(suspect, bad_tensor)}

    def _is_mask_in_output(self, suspect: Suspect, bad_tensor: BadTensor) -> bool:
        born = self.events[suspect.event]
        if suspect.doubt:
            return suspect.doubt == LIKE_A_MASK or _is_mask(born)
        of_zeros_and_ones = born.base in ops.LOGS and all(o.stats[:2] == (0, 1) for o in born.operands)
        added = any(self.events[index].base == "add" for index in self.path_of_infinity(bad_tensor.events[0]))
        return of_zeros_and_ones and added and bad_tensor.stats.kinds == NEG

    def _was_already_so(self, suspect: Suspect, bad_tensor: BadTensor) -> bool:
        born = self.events[suspect.event]
        was_stored = born.source == bad_tensor.label or suspect.event in bad_tensor.events
        return born.source is not None and ((was_stored and born.between is None) or bool(suspect.doubt))

    def path_of_infinity(self, start: int) -> list[int]:
        """Returns one chain of events behind `start`, the earliest first."""
        path = [start]
        while links := [link for link in self.events[path[-1]].links if link.routes[1] or link.routes[2]]:
            path.append(links[0].event)
        return path[::-1]

    def _where_a_mask_did_harm(self, bad_tensor: BadTensor) -> set[Suspect]:
        """Returns the op that let a deliberate infinity into a loss, gradient or weight."""
        if bad_tensor.stats.nans:
            return set()
        path = self.path_of_infinity(bad_tensor.events[0])
        if bad_tensor.label.role == "parameter" and self.events[path[0]].source is not None:
            return set()  # it was a mask all along
        phase = {"gradient": "backward", "parameter": "optimizer"}.get(bad_tensor.label.role)

        def lets_it_in(event: Event) -> bool:
            if phase:
                return event.phase == phase
            return event.base in ops.PICKS_TARGET or (event.stats.size == 1 and bool(event.links))

        index = next((index for index in path if lets_it_in(self.events[index])), path[-1])
        return {Suspect(self.events[index].order, index, self.events[index].stats.kinds & INF)}


def _doubt_about(source: Event, role: str) -> int:
    kinds = source.stats.kinds
    if source.between is not None and role != "buffer":  # a kernel may apply a mask
        return LIKE_A_MASK if kinds == NEG and source.phase == "forward" and not source.or_made_by else SURE
    return UNUSED if not kinds & NAN and role in ("input", "buffer", "parameter", "outside", "python") else SURE


def _is_mask(event: Event) -> bool:
    """Returns whether the values are only 0 and infinity. Only a buffer, such as a range observer's, may have +inf."""
    stats, role = event.stats, event.source.role if event.source else None
    return stats.peak == 0 and (stats.kinds == NEG or role == "buffer")


def _leaves_nothing(stored: Event, use: Event) -> bool:
    """Returns whether a stored infinity replaces every value, like an unused running minimum. A mask keeps some."""
    is_arithmetic = use.base in ops.APPLIES_MASK and use.base not in ops.CLAMPS | ops.RANKS
    return is_arithmetic and stored.stats.low is None and use.stats.bad == use.stats.size


def fed_by(record: Record, start: int, phase: str | None = None) -> list[int]:
    """Returns `start` and the events that descend from it, in order."""
    found = {start: None}
    for index in range(start + 1, len(record.events)):
        event = record.events[index]
        if phase in (None, event.phase) and any(link.event in found for link in event.links):
            found[index] = None
    return sorted(found, key=lambda index: record.events[index].order)


def batch_name(record: Record, start: int) -> str | None:
    """Returns the model input that this event was or became. A single number can only have been copied into it."""
    reached = fed_by(record, start)
    if record.events[start].stats.size == 1:
        reached = list(itertools.takewhile(lambda at: at == start or only_moves(record.events[at]), reached))
    inputs = (s for s in record.bad_tensors if s.label.role == "input" and not set(reached).isdisjoint(s.events))
    return next((bad_tensor.label.name for bad_tensor in inputs), None)
