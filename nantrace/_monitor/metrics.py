"""Measures each step as it runs, and stores its metrics under the optimizer that ends it."""

import itertools
import math
import time
from collections.abc import Hashable
from contextlib import ExitStack
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._analysis import History
from .._data.diagnosis import Moment
from .._data.failures import Attempt, Guard
from .._data.metrics import Attention, LayerPeaks, Probe, Spread, StepMetrics
from .._data.weak import WeakMap
from .._hooks import calls
from .._measure import FetchQueue
from .._policy import Budget
from .._replay import ModuleState, Outside
from .._torch import private
from .._torch.model import ModelIndex
from .._torch.tensors import REDUCIBLE, dtype_name, is_packed, is_readable, local
from .probe import LayerProbe
from .resume import begin_history
from .samples import readable_among, sample_gradients
from .session import Session
from .track import PROBE_LATER, Track
from .updaters import Updater

_TRACKS = 8  # optimizers that are followed at a time
_MICRO_BATCHES = 8  # of a step, that are looked at
_BATCH_TENSORS = 16  # of each of those
_FEWEST_VALUES = 16  # in a tensor that counts as data
_MOST_VALUES = 1 << 16  # from which a deviation is taken
_LEAST_VARIANCE = 1e-5  # over the square of the mean
_SETTINGS = frozenset({bool, int, float, tuple})
_REPLACED = 0.5  # of each weight, relative to its size


class _Queued(NamedTuple):
    """The metrics of one step. The lists are filled when the queue is fetched."""

    optimizer: Any
    leftovers: list[tuple[list[int], list[float]]]
    in_eval: int
    batch: list[tuple[Hashable, int, list[float]]]
    peaks: list[float]
    gradients: list[float]
    attention: list[float]
    has_a_successor: bool


class Metrics:
    def __init__(self, guard: Guard, session: Session) -> None:
        self.guard, self._session, self._schedule = guard, session, session.schedule
        self._numbers = itertools.count()  # of the tracks
        self._saving = Budget()
        self.track = Track(None, None)  # the latest
        self._tracks: dict[Hashable, Track] = {}
        self._probe: LayerProbe | None = None
        self._probing = ExitStack()
        self._batch: list[tuple[Hashable, int, list[Tensor]]] = []
        self._large_inputs: WeakMap[Tensor, int] = WeakMap()  # with their versions
        self._measured: set[int] = set()  # the ids of the tensors of this step's batch
        self._followed: list[Tensor] = []  # during an update
        self._micro_batches = self._steps = 0
        self._queued: _Queued | None = None

    def close(self) -> None:
        self._probing.close()
        with self.guard("write the history"):
            self.record_a_checkpoint(is_the_end=True)

    def measure_batch(self, tensors: list[Tensor]) -> None:
        """Takes the range of the tensors that a training pass is given."""
        self._micro_batches += 1
        if self._micro_batches > _MICRO_BATCHES:
            return
        with self.guard("measure a batch"), private.Quiet():
            data = [tensor for tensor in tensors if _is_data(tensor)]
            for position, tensor in enumerate(data[:_BATCH_TENSORS]):
                self._measured.add(id(tensor))
                if tensor.numel() <= _MOST_VALUES or self._is_new(tensor):
                    self._batch.append(((position, tensor.dtype, tensor.dim()), *_sums_of(tensor)))

    def measure_other_data(self, data: list[Outside]) -> None:
        """Takes the range of the floats that went into the loss without passing through the model, as labels do."""
        others = [slot for slot in data if slot.is_copy and not slot.is_computed and id(slot()) not in self._measured]
        others = [slot for slot in others if slot.value.dtype in REDUCIBLE]
        if others and self._micro_batches <= _MICRO_BATCHES:
            with self.guard("measure a batch"), private.Quiet():
                for position, slot in enumerate(others):
                    if _is_data(tensor := slot.value) and (slot() is None or self._is_new(slot())):
                        self._batch.append(((-1 - position, tensor.dtype, tensor.dim()), *_sums_of(tensor)))

    def _is_new(self, tensor: Tensor) -> bool:
        """Returns whether the tensor is new or has changed, so that a constant input is measured only once."""
        is_new = self._large_inputs.get(tensor) != private.version_of(tensor)
        self._large_inputs[tensor] = private.version_of(tensor)
        return is_new

    def before_backward(self) -> None:
        for track in self._tracks.values():
            if track.leftovers is not None and len(track.leftovers) < _MICRO_BATCHES:
                with self.guard("look for leftover gradients"), private.Quiet():
                    weights = readable_among([each for each in track.chosen() if each.grad is not None])
                    if (gradients := sample_gradients(weights)) is None:
                        track.leftovers = None
                    else:
                        track.leftovers.append((list(map(id, weights)), gradients.view(len(weights), -1).any(1)))

    def before_update(self, queue: FetchQueue, updater: Updater, models: ModuleState) -> None:
        """Adds the step's figures to the queue. Call `file` once that has been fetched."""
        leftovers: list[tuple[list[int], Tensor]] = []
        has_a_successor = False
        with self.guard("sample the weights"), private.Quiet():
            track = self.track = self._track_of(updater, models.layouts[0].root if models.layouts else None)
            has_a_successor = updater.optimizer is not None and track.optimizer is not updater.optimizer
            if has_a_successor:
                track.hand_to(updater.optimizer)
            if has_a_successor or track.history.count % PROBE_LATER == 0:
                track.choose_weights(updater.optimizer)
            self._followed = track.followed()
            track.samples.before_update(self._followed, queue, track.history.count)
            leftovers, track.leftovers = track.leftovers or [], []
        probe = self._probe if self.track.is_due_for_a_probe else None
        self._queued = _Queued(
            updater.optimizer,
            [(ids, queue.add([flags])) for ids, flags in leftovers],
            sum(not module.training for module in models.modules.values()),
            [(key, count, queue.add(sums)) for key, count, sums in self._batch],
            queue.add([peak for _, peak in probe.peaks] if probe else []),
            queue.add([peak for _, peak in probe.gradients] if probe else []),
            queue.add([figure for _, *both in probe.attention for figure in both] if probe else []),
            has_a_successor,
        )

    def _track_of(self, updater: Updater, owner: nn.Module | None) -> Track:
        key = id(updater.weights[0]) if updater.weights else None
        track = self._tracks.pop(key, None)
        if track is None or track.has_lost_its_owner:
            track = Track(updater.optimizer, owner, next(self._numbers))
        self._tracks[key] = track
        if len(self._tracks) > _TRACKS:
            del self._tracks[next(iter(self._tracks))]
        return track

    def file(self, number: int, loss: float, scale: float | None, is_skipped: bool, models: ModuleState) -> None:
        """Adds the step to the latest track, and to the run's history."""
        track, queued, self._queued = self.track, self._queued, None
        assert queued is not None
        now = StepMetrics(number, loss, scale, is_skipped, optimizer=track.number)
        track.samples.describe(now, track.history.steps[-1] if track.history.steps else None)
        if queued.leftovers:
            left = [{weight for weight, flag in zip(*each) if flag} for each in queued.leftovers]
            now.leftover = tuple(set.intersection(*left))
        now.settings, now.in_eval = _settings_of(queued.optimizer), queued.in_eval
        now.rates = _rates_of(queued.optimizer)
        now.with_state = len(getattr(queued.optimizer, "state", ()))
        for key, count, sums in queued.batch:
            spread = _spread_from(count, *sums)
            if (earlier := now.batch.get(key)) is not None:  # of another micro-batch
                spread = Spread(max(spread.peak, earlier.peak), min(spread.deviation, earlier.deviation))
            now.batch[key] = spread
            self._schedule.record_peak(key, spread.peak)

        if _is_a_fresh_start(now, queued.has_a_successor):
            track.history, now.replaced = History(), {}
        session = self._session
        if not session.history.has_begun:
            track.history.take_in(begin_history(session, now, session.names.model_with(models.roots)))
        track.history.add(now)
        if is_skipped:
            track.look_more_often()
        session.history.add_step(now)
        if self._probe is not None and queued.peaks:
            track.history.add_probe(_read(self._probe, now.step, queued.peaks, queued.attention))
            track.record_peak(max(queued.peaks))
            self._schedule.record_peak("layers", max(queued.peaks))
            peaks = self._named_peaks(self._probe, queued)
            session.history.add_peaks(now.step, peaks)
            session.warnings.record_sampled_peaks(peaks)
        self._begin_step()

    def _named_peaks(self, probe: LayerProbe, queued: _Queued) -> list[LayerPeaks]:
        called = [module for reference in probe.outermost.values() if (module := reference()) is not None]
        index = ModelIndex(self._session.names.model_with(called))
        activations, gradients = _highest(probe.peaks, queued.peaks), _highest(probe.gradients, queued.gradients)
        dtypes = {key: dtype_name(peak.dtype) for key, peak in probe.peaks}
        names = {key: index.names[key] for key in probe.calls if key in activations and key in index.names}
        return [
            LayerPeaks(name, type(index.modules[name]).__name__, dtypes[key], activations[key], gradients.get(key))
            for key, name in names.items()
        ]

    def record_a_checkpoint(self, is_the_end: bool = False) -> None:
        """Writes the history so far, so that a job that resumes from the present weights finds its step in it."""
        if not self._session.history.is_open or not (is_the_end or self._saving.is_due()):
            return
        began = time.monotonic()
        checksums: dict[int, int] = {}
        with Attempt(), private.Quiet():  # the device may have failed
            for track in self._tracks.values():
                if (checksum := track.samples.checksum_after_the_update()) is not None:
                    checksums[track.number] = checksum
        self._session.history.add_checkpoint(self._session.tally.steps, checksums)
        self._saving.spend(time.monotonic() - began)

    def _begin_step(self) -> None:
        """Resets the metrics for a new step.

        The optimizer that will end the step is not known yet, so the step is probed if any active optimizer is due.
        """
        self._batch, self._micro_batches, self._probe, self._measured = [], 0, None, set()
        self._steps = self.track.last_step = self._steps + 1
        self._probing.close()
        if any(track.is_due_for_a_probe and track.last_step > self._steps - _TRACKS for track in self._tracks.values()):
            self._probe = LayerProbe(self.guard)
            calls.observe_modules(self._probing, self._probe.call_module)

    def moments(self, evidence: dict[int, float]) -> tuple[Moment, ...]:
        """Returns the latest steps, for a report's chart."""

        def finite(value: float | None) -> float | None:
            return value if value is not None and math.isfinite(value) else None

        return tuple(
            Moment(
                each.step,
                finite(each.loss),
                each.scale,
                each.skipped,
                rate=finite(max(each.rates, default=None)),
                evidence=finite(evidence.get(each.step)),
            )
            for each in self.track.history.steps
        )

    def mark_dropped(self) -> None:
        if self.track.history.steps:
            self.track.history.steps[-1].skipped = True

    def after_update(self) -> None:
        with self.guard("sample the weights"), private.Quiet():
            followed, self._followed = self._followed, []
            self.track.samples.after_update(list(filter(is_readable, followed)))


def _is_a_fresh_start(now: StepMetrics, has_a_new_optimizer: bool) -> bool:
    """Returns whether a new training has begun, with new weights and a new optimizer, as in cross-validation."""
    if has_a_new_optimizer:
        return any(now.replaced.values())
    return not now.with_state and min(now.replaced.values(), default=0.0) > _REPLACED


def _settings_of(optimizer: Any) -> tuple[dict[str, Any], ...]:
    groups = getattr(optimizer, "param_groups", ())
    return tuple(
        {name: value for name, value in group.items() if type(value) in _SETTINGS and name != "lr"} for group in groups
    )


def _is_data(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or local(tensor) is not tensor or tensor.numel() < _FEWEST_VALUES:
        return False
    return is_readable(tensor) and not tensor.is_complex() and not is_packed(tensor.dtype)


def _sums_of(tensor: Tensor) -> tuple[int, list[Tensor]]:
    """Returns the size of an evenly spaced sample, the tensor's extremes, and the sample's sum and sum of squares.

    It allocates nothing of the tensor's size. On a CPU, these kernels are several times as fast as `std` and a norm.
    """
    values = tensor
    while values.numel() > _MOST_VALUES:
        longest = max(range(values.dim()), key=values.size)
        whole_dims = [slice(None)] * longest
        values = values[(*whole_dims, slice(None, None, 2))]
    values = values.float().flatten()
    whole = tensor if tensor.dtype in REDUCIBLE else values
    return values.numel(), [*torch.aminmax(whole), values.sum(), values.dot(values)]


def _spread_from(count: int, least: float, most: float, total: float, squares: float) -> Spread:
    mean = total / count
    # Below this floor, the difference is rounding error.
    variance = max(squares / count - mean * mean, _LEAST_VARIANCE * mean * mean) if least != most else 0.0
    return Spread(max(abs(least), abs(most)), math.sqrt(variance))


def _rates_of(optimizer: Any) -> tuple[float, ...]:
    """Returns the learning rates. It skips a rate that is a tensor on a device, because that would cost a sync."""
    rates = (group.get("lr") for group in getattr(optimizer, "param_groups", ()))
    return tuple(float(rate) for rate in rates if isinstance(rate, Real) or (isinstance(rate, Tensor) and rate.is_cpu))


def _highest(taken: list[tuple[int, Tensor]], values: list[float]) -> dict[int, float]:
    """Returns each module's highest value over all its calls. A NaN counts as inf."""
    highest: dict[int, float] = {}
    for (module, _), value in zip(taken, values):
        highest[module] = math.inf if math.isnan(value) else max(value, highest.get(module, 0.0))
    return highest


def _read(probe: LayerProbe, step: int, peaks: list[float], attention: list[float]) -> Probe:
    found = Probe(step, dict(_highest(probe.peaks, peaks).items()), {})
    for (module, _, _), logit, sharpness in zip(probe.attention, attention[::2], attention[1::2]):
        found.attention[module] = max(Attention(logit, sharpness), found.attention.get(module, Attention(0.0, 0.0)))
    return found
