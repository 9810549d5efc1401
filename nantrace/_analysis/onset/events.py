"""Detects changes to a run at one step. A change that the run has survived before is not an event."""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..._data.metrics import Change, Spread, StepMetrics, Trouble

_JUMP, _BEYOND_THE_HIGHEST = 2.5, 2.0  # of a rate: over the last step's, and over any so far
_MOVED = 0.1  # of a weight, relative to its size
_ODD, _KNOWN_AFTER = 5.0, 10  # a batch is odd by this factor, once so many have been seen
_STEADY, _CHANGES = 5, 32  # a change counts after so many steps; so many are kept
_CAUSES = {"group": "group_added", "eval": "mode_changed"}
LONGEST_RUN = 16  # of odd batches. More are a new kind of data.


@dataclass
class _Extremes:
    """The extremes of one tensor of the batches so far."""

    peak: float
    deviation: float
    count: int = 0

    def oddness_of(self, new: Spread) -> tuple[str, float, float] | None:
        """Returns the metric that is unusual, its extreme so far, and its value, or None."""
        if self.count < _KNOWN_AFTER or not math.isfinite(self.peak):
            return None
        if self.peak > 0 and not new.peak <= _ODD * self.peak:
            return "peak", self.peak, new.peak
        if new.deviation < self.deviation / _ODD:
            return "deviation", self.deviation, new.deviation
        return None

    def take_in(self, new: Spread) -> None:
        if not math.isnan(new.peak):
            self.peak, self.deviation = max(self.peak, new.peak), min(self.deviation, new.deviation)
            self.count += 1


class Events:
    def __init__(self) -> None:
        self.odd_in_a_row = self._steps = 0
        self.stale_since: int | None = None  # from this step on, the gradients have never been cleared
        self.changes: deque[Change] = deque(maxlen=_CHANGES)
        self._seen: set[tuple[str, int | None]] = set()  # what has changed before
        self._highest_rates: dict[int, float] = {}
        self._extremes: dict[Hashable, _Extremes] = {}
        self._waiting_batches: list[dict[Hashable, Spread]] = []  # until a run of odd ones has ended
        self._has_been_reset = False
        self._largest_move = 0.0

    def find(self, now: StepMetrics, last: StepMetrics | None) -> Iterator[Trouble]:
        self._steps += 1
        if not now.leftover:
            self.stale_since = None
        elif self.stale_since is None:
            self.stale_since = now.step
        for change in self._changes(now, last) if last is not None else ():
            self.changes.append(change)
            yield Trouble(now.step, _CAUSES.get(change.what, "setting_changed"))
        yield from self._rate_jump(now, last)
        yield from self._reset(now, last)
        yield from self._replacement(now)
        yield from self._odd_batch(now)

    def _changes(self, now: StepMetrics, last: StepMetrics) -> Iterator[Change]:
        """Yields only the first change of each kind, because schedules and mode switches repeat theirs."""
        found = []
        if now.settings != last.settings:
            has_several = len(now.settings) > 1
            for group, (before, after) in enumerate(zip(last.settings, now.settings)):
                names = (name for name in after if name in before and before[name] != after[name])
                found += [
                    Change(now.step, name, before[name], after[name], group if has_several else None) for name in names
                ]
            for group in range(len(last.settings), len(now.settings)):
                found.append(
                    Change(now.step, "group", None, now.rates[group] if group < len(now.rates) else None, group)
                )
        if now.in_eval != last.in_eval:
            found.append(Change(now.step, "eval", last.in_eval, now.in_eval))
        for change in found:
            if (key := (change.what, change.group)) not in self._seen:
                self._seen.add(key)
                if self._steps > _STEADY:
                    yield change

    def _rate_jump(self, now: StepMetrics, last: StepMetrics | None) -> Iterator[Trouble]:
        last_rates = () if last is None else last.rates
        for group, (before, after) in enumerate(zip(last_rates, now.rates)):
            highest = self._highest_rates.get(group, 0.0)
            if highest > 0 and after >= _JUMP * before and after >= _BEYOND_THE_HIGHEST * highest:
                yield Trouble(now.step, "rate_jump", before, after)
                break
        for group, rate in enumerate(now.rates):
            self._highest_rates[group] = max(rate, self._highest_rates.get(group, 0.0))

    def _reset(self, now: StepMetrics, last: StepMetrics | None) -> Iterator[Trouble]:
        if last is not None and now.with_state < last.with_state / 2 and not self._has_been_reset:
            self._has_been_reset = True
            yield Trouble(now.step, "optimizer_reset", last.with_state, now.with_state)

    def _replacement(self, now: StepMetrics) -> Iterator[Trouble]:
        """Yields an unusual change of the weights between updates. Clipping or averaging changes them at every step."""
        largest = max(now.replaced.values(), default=0.0)
        if largest > max(_MOVED, _ODD * self._largest_move):
            moved = tuple(weight for weight, move in now.replaced.items() if move > 0)
            have_all_moved = len(moved) == len(now.replaced)
            yield Trouble(now.step, "weights_replaced", 0.0, largest, subjects=() if have_all_moved else moved)
        self._largest_move = max(largest, self._largest_move)

    def _odd_batch(self, now: StepMetrics) -> Iterator[Trouble]:
        known = [(key, self._extremes[key].oddness_of(new)) for key, new in now.batch.items() if key in self._extremes]
        odd = [(key, oddness) for key, oddness in known if oddness]
        self.odd_in_a_row = self.odd_in_a_row + 1 if odd else 0
        if self.odd_in_a_row == 1:
            key, (figure, before, after) = odd[0]
            yield Trouble(now.step, "bad_batch", before, after, figure, subjects=(key,))
        self._waiting_batches.append(now.batch)
        if not odd or self.odd_in_a_row > LONGEST_RUN:
            self._take_in_batches()

    def _take_in_batches(self) -> None:
        """Adds the waiting batches to the extremes, so that similar ones are no longer unusual."""
        while self._waiting_batches:
            for key, spread in self._waiting_batches.pop().items():
                self._extremes.setdefault(key, _Extremes(0.0, math.inf)).take_in(spread)
