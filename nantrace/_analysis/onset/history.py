"""Keeps the latest steps of one optimizer, and raises alarms from them.

An alarm comes only from the loss, the scaler or a non-finite value. Growth alone means nothing, since healthy runs grow
their weights and logits a hundredfold. It serves only to explain an alarm.
"""

import math
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from ..._data.metrics import Probe, StepMetrics, Trouble
from . import build_ups
from .band import LAG, WINDOW, Band, band_before, band_of, departure
from .events import LONGEST_RUN, Events
from .suspect import SuspectEvent

STEPS, _PROBES = 200, 32
_FATAL, _FATAL_STEPS = 1000, 5  # times the first losses, for so many steps
_FAR = 10  # times the first loss, or the usual one
_LEAST_START = 0.1  # some losses begin at 0
_LARGE_UPDATE = 0.1  # relative to the weights
_SHRUNK = 3  # a weight has shrunk by this factor
_LEAP = 100  # times the top of the band
_FED = 5  # a loss that is outside its band grows again by this factor
_CALM = 20  # steps in the band end an episode


class _Best(NamedTuple):
    """The lowest middle of a band so far."""

    loss: float
    step: int


class History:
    def __init__(self) -> None:
        self.steps: deque[StepMetrics] = deque(maxlen=STEPS)
        self.count = 0
        self.episode: Trouble | None = None  # that has begun, and not ended
        self._probes: list[Probe] = []
        self._events = Events()
        self._recent_events: deque[Trouble] = deque(maxlen=8)
        self._suspects: list[SuspectEvent] = []
        self._first_losses: list[float] = []
        self._last_near_start = 0  # the last step whose loss was of the size of the first
        self._best: _Best | None = None
        self._reported: tuple[int, str] | None = None  # the step and the cause of the last trouble
        self._largest_sizes: dict[Hashable, float] = {}
        self._ceiling = math.inf  # of the band before the episode
        self._calm = 0  # steps in a row under that

    def add(self, now: StepMetrics) -> None:
        last = self.steps[-1] if self.steps else None
        self._follow_suspects(now, list(self._events.find(now, last)))
        self.steps.append(now)
        self.count += 1
        for weight, size in now.sizes.items():
            self._largest_sizes[weight] = max(size, self._largest_sizes.get(weight, 0.0))
        if math.isfinite(now.loss) and len(self._first_losses) < 3:
            self._first_losses.append(now.loss)
        if abs(now.loss) <= 2 * self._first_size:
            self._last_near_start = now.step
        self._calm = self._calm + 1 if now.loss <= self._ceiling and not now.skipped else 0
        if self._calm >= _CALM:
            self.episode = None

    def take_in(self, earlier: list[StepMetrics]) -> None:
        """Adds steps from before a resume. What they showed has been reported then."""
        for step in earlier:
            self.add(step)
        self._suspects, self.count = [], 0
        self._recent_events.clear()

    def add_probe(self, probe: Probe) -> None:
        """Adds a probe. The first one is always kept, to measure growth against."""
        if len(self._probes) > 1 + _PROBES:
            del self._probes[1]
        self._probes.append(probe)

    @property
    def has_an_odd_batch(self) -> bool:
        """Returns whether the last step's batch was far outside the range of the earlier ones."""
        return self._events.odd_in_a_row > 0

    @property
    def takes_large_steps(self) -> bool:
        """Returns whether any of the latest updates has moved the weights by a visible share."""
        return any((each.update or 0.0) > _LARGE_UPDATE / 10 for each in list(self.steps)[-2 * WINDOW :])

    @property
    def _first_size(self) -> float:
        if not self._first_losses:
            return _LEAST_START
        return max(abs(self._first_losses[0]), _LEAST_START)

    def _follow_suspects(self, now: StepMetrics, events: list[Trouble]) -> None:
        self._recent_events += events
        before = list(self.steps)[-WINDOW:] if events else []
        if (band := band_of(before)) is not None:
            self._suspects = [suspect for suspect in self._suspects if not suspect.is_old]
            self._suspects += [SuspectEvent(each, band, before, now) for each in events]
        odd = self._events.odd_in_a_row
        if not odd:  # an odd batch has an odd loss, which shows no harm to the model
            for suspect in self._suspects:
                suspect.follow(self.steps[-1], now)
        elif odd > LONGEST_RUN:
            self._suspects = [suspect for suspect in self._suspects if suspect.event.cause != "bad_batch"]
        self._suspects = [suspect for suspect in self._suspects if not suspect.is_cleared]

    # Alarms. Each gives a trouble once, and begins an episode with it.

    def alarm(self) -> Trouble | None:
        """Returns a new problem, or None. Call it after a finite step."""
        if self.episode is not None:
            return None
        trouble = self._harmful_event() or self._run_away() or self._slow_decay() or self._spike_after_shrinking()
        if trouble is None:
            return None
        if (trouble.step, trouble.cause) == self._reported:  # the loss may go in and out of its band
            return None
        return self._begin(trouble)

    def at_a_failure(self, is_at_the_edge: bool, module: Hashable) -> Trouble | None:
        """Returns the onset of an inf or NaN in the last step.

        `is_at_the_edge` means that a value in `module` only just left its format's range.
        """
        if self.episode is not None:
            return self._with_losses(self.episode)
        if not self.steps:
            return None
        trouble = self._rise(least=_FAR) or self._event_just_before()
        if trouble is not None:
            return self._begin(trouble)
        return self._grown_activations(module) if is_at_the_edge else None

    def _event_just_before(self) -> Trouble | None:
        """Returns an event of the last few steps. A bad batch counts only while the batches are still unusual."""
        for event in self._events_since(self.steps[-1].step - LAG):
            if event.cause != "bad_batch" or self._events.odd_in_a_row:
                return event
        return None

    def _grown_activations(self, module: Hashable) -> Trouble | None:
        """Begins an episode if the activations have grown, with the event that caused it or else the growth itself."""
        growth = build_ups.of_activations(self._probes, module)
        if growth is None:
            return None
        events = self._events_since(self.steps[-1].step - 2 * WINDOW)
        event = next((event for event in events if event.cause != "bad_batch"), None)
        trouble = self._begin(event or self._stale() or growth)
        self._ceiling = -math.inf  # the values stay large, whatever the loss does
        return trouble

    def at_a_stall(self) -> Trouble | None:
        """Returns the onset when the scaler has skipped many steps in a row."""
        skipped: list[StepMetrics] = []
        for each in reversed(self.steps):
            if not each.skipped:
                break
            skipped.append(each)
        if self.episode is not None or not skipped or not all(math.isfinite(each.loss) for each in skipped):
            return None
        first, last = skipped[-1], skipped[0]
        return self._begin(Trouble(first.step, "scale_collapse", first.scale or 0.0, last.scale or 0.0))

    def at_an_overflow_error(self) -> Trouble | None:
        """Returns the onset when the script has failed with an OverflowError."""
        if self.episode is not None:
            return None
        trouble = self._rise(least=_FAR)
        return None if trouble is None else self._begin(trouble)

    def _begin(self, trouble: Trouble) -> Trouble:
        steps = list(self.steps)
        before = [each for each in steps if each.step < trouble.step]
        band = band_of(before[-WINDOW:] if before else [steps[0]])
        self.episode = trouble._replace(usual_loss=None if band is None else band.middle)
        self._ceiling = self._ceiling_after(trouble, band)
        self._calm = 0
        self._suspects = []
        self._recent_events.clear()
        self._reported = (trouble.step, trouble.cause)
        found = self._with_losses(self.episode)
        if trouble.cause == "bad_batch" and trouble.step == steps[-1].step:  # it has had no time to harm the model
            self.episode = None
        return found

    def _ceiling_after(self, trouble: Trouble, band: Band | None) -> float:
        """Returns the value that the loss must stay under for the episode to end."""
        if trouble.figure == "loss" and trouble.after < 0:
            return -math.inf
        if trouble.cause == "attention_logits" and self._best:  # the band before it holds the first, high losses
            return self._best.loss + (self._first_losses[0] - self._best.loss) / 4
        return math.inf if band is None else band.ceiling

    def _with_losses(self, trouble: Trouble) -> Trouble:
        since = [each for each in self.steps if each.step >= trouble.step and math.isfinite(each.loss)]
        worst = max(since, key=lambda each: abs(each.loss), default=None)
        return trouble._replace(
            worst_loss=(worst.step, worst.loss) if worst else None,
            series=trouble.series or build_ups.series_of(trouble, self.steps),
            rate=max(self.steps[-1].rates, default=None),
            changes=tuple(change for change in self._events.changes if change.step >= trouble.step - LAG),
        )

    def _harmful_event(self) -> Trouble | None:
        return next((suspect.event for suspect in self._suspects if suspect.has_harmed), None)

    def _run_away(self) -> Trouble | None:
        """Returns the onset of a loss far above its start, if the loss is fatal or a cause is known."""
        if not abs(self.steps[-1].loss) > _FAR * self._first_size or self._events.odd_in_a_row:
            return None
        latest = list(self.steps)[-2 * _FATAL_STEPS :]
        fatal = _FATAL * max([self._first_size, *map(abs, self._first_losses)])
        is_fatal = len(latest) > _FATAL_STEPS and all(abs(each.loss) > fatal for each in latest[-_FATAL_STEPS:])
        is_far = sum(each.loss > _FAR * self._first_size for each in latest) >= 2
        takes_large_steps = any((each.update or 0.0) > _LARGE_UPDATE for each in latest)
        if is_fatal or (is_far and (takes_large_steps or self._stale())):
            return self._rise(least=0) or Trouble(self.steps[-1].step, "unknown")
        return None

    def _slow_decay(self) -> Trouble | None:
        """Returns the cause if the loss has lost half of its improvement."""
        is_due = self.count % LAG == 0 and self.count >= 2 * WINDOW
        if not is_due or (band := band_of(list(self.steps)[-WINDOW:])) is None:
            return None
        if self._best is None or band.middle < self._best.loss:
            self._best = _Best(band.middle, self.steps[-1].step - WINDOW // 2)
        gain = self._first_losses[0] - self._best.loss
        if gain < abs(self._first_losses[0]) / 4 or band.middle < self._best.loss + gain / 2:
            return None
        return self._stale() or build_ups.of_attention(self._probes, self._best.step)

    def _spike_after_shrinking(self) -> Trouble | None:
        """Detects a spike after weight decay shrank a weight behind a norm, until its updates were too large for it."""
        now = self.steps[-1]
        shrunk = [weight for weight, size in now.sizes.items() if size < self._largest_sizes[weight] / _SHRUNK]
        is_high = now.loss > self._first_size / 4
        if not shrunk or not is_high or self._events.odd_in_a_row or self.count < WINDOW:
            return None
        steps = list(self.steps)
        band = band_before(steps, len(steps) - 1)
        if band is None or not all(0 < _FAR * band.ceiling <= each.loss for each in steps[-2:]):
            return None
        # An instability feeds on itself. Harder data raise the loss to its new height in one step.
        losses = [each.loss for each in steps[-3:]]
        if not any(2 * band.ceiling < first < second / _FED for first, second in zip(losses, losses[1:])):
            return None
        if events := self._events_before(now.step):
            return events[0]
        weight = shrunk[0]
        series = {each.step: each.sizes[weight] for each in steps if weight in each.sizes}
        before, after = self._largest_sizes[weight], now.sizes[weight]
        return Trouble(steps[-2].step, "diverging", before, after, "weight", series, (weight,))

    # Explanations

    def _rise(self, least: float) -> Trouble | None:
        """Returns the onset of a loss that has left its band, and has grown to `least` times its usual size."""
        steps = list(self.steps)
        while steps and not math.isfinite(steps[-1].loss):
            steps.pop()
        if len(steps) < 2:
            return None
        start = self._start_of_the_rise(steps)
        if start is None or (band := band_before(steps, start)) is None:
            return None
        first, last = steps[start], steps[-1]
        if abs(last.loss) < least * max(abs(band.middle), _LEAST_START):
            return None
        if events := self._events_before(first.step):
            return events[0]
        if stale := self._stale():
            return stale
        # A loss that leaps at once, after an ordinary update, was not driven there by the training itself.
        has_leapt = last.step == first.step or abs(first.loss) > _LEAP * max(abs(band.ceiling), _LEAST_START)
        is_gradual = not has_leapt or (steps[start - 1].update or 0.0) > _LARGE_UPDATE
        return Trouble(first.step, "diverging" if is_gradual else "unknown", band.middle, last.loss, "loss")

    def _start_of_the_rise(self, steps: list[StepMetrics]) -> int | None:
        """Returns the index at which the loss left its band, or permanently left its first size if that is earlier."""
        left_the_band = departure(steps)
        left_the_start = next((at for at, each in enumerate(steps) if each.step > self._last_near_start), None)
        return min((at for at in (left_the_band, left_the_start) if at is not None), default=None)

    def _events_since(self, step: int) -> list[Trouble]:
        return [event for event in self._recent_events if event.step >= step]

    def _events_before(self, step: int) -> list[Trouble]:
        """Returns the events that may explain why the loss left its band at that step. A batch's effect shows soon."""
        events = [event for event in self._events_since(step - WINDOW) if event.step <= step + LAG]
        return [event for event in events if event.cause != "bad_batch" or event.step >= step - LONGEST_RUN]

    def _stale(self) -> Trouble | None:
        since = self._events.stale_since
        if since is None or self.steps[-1].step - since < LAG:
            return None
        now = self.steps[-1]
        some = now.leftover if len(now.leftover) < len(now.sizes) else ()
        return Trouble(since, "stale_gradients", after=now.step - since + 1, subjects=some)
