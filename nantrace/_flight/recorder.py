"""Takes each step's figures as it runs, and files them under the optimizer that it ends with."""

import math
import weakref
from collections.abc import Hashable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .._analysis import History
from .._data.diagnosis import Moment
from .._data.failures import Guard
from .._data.vitals import Attention, Probe, Spread, Vitals
from .._torch import private
from .._torch.tensors import is_packed, is_readable, local
from .probe import ForwardProbe
from .weights import WeightSamples, choose_among, readable_among, sample_gradients

_TRACKS = 8  # optimizers that are followed at a time
_MICRO_BATCHES = 8  # of a step, that are looked at
_BATCH_TENSORS = 4  # of each of those
_FEWEST_VALUES = 16  # in a tensor that counts as data
_MOST_VALUES = 1 << 16  # from which a deviation is taken
_EARLY = 100  # steps
_PROBE_EARLY, _PROBE_LATER = 10, 50  # steps from one probe to the next


class Track:
    """One optimizer's, or its successor's on the same weights."""

    def __init__(self, optimizer: Any, owner: nn.Module | None) -> None:
        self.history, self.samples = History(), WeightSamples()
        self._optimizer = weakref.ref(optimizer) if optimizer is not None else None
        self._owner = weakref.ref(owner) if owner is not None else None  # it outlives the weights, whose ids may recur
        self.positions: list[tuple[int, int]] = []  # of the followed weights, in the optimizer's groups
        self.leftovers: list[Tensor] | None = []  # one flag for each backward pass; None once one began clean

    @property
    def optimizer(self) -> Any:
        return None if self._optimizer is None else self._optimizer()

    @property
    def has_lost_its_owner(self) -> bool:
        return self._owner is not None and self._owner() is None

    def hand_to(self, successor: Any) -> None:
        self._optimizer = weakref.ref(successor)

    def followed(self) -> list[Tensor]:
        groups = _groups_of(self.optimizer)
        weights = []
        for group, at in self.positions:
            if group < len(groups) and at < len(groups[group]):
                weights.append(groups[group][at])
        return readable_among(weights)

    def choose_weights(self, optimizer: Any) -> None:
        groups = _groups_of(optimizer)
        places = {id(weight): (number, at) for number, group in enumerate(groups) for at, weight in enumerate(group)}
        chosen = choose_among([weight for group in groups for weight in group])
        self.positions = [places[id(weight)] for weight in chosen]


class FlightRecorder:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.track = Track(None, None)  # the latest
        self.probe: ForwardProbe | None = None
        self._tracks: dict[Hashable, Track] = {}
        self._batch: list[tuple[Hashable, Tensor]] = []
        self._micro_batches = self._steps = 0
        self._figures: dict[str, Tensor] = {}
        self._has_a_successor = False

    def note_batch(self, tensors: list[Tensor]) -> None:
        """Those that a training pass is given."""
        self._micro_batches += 1
        if self._micro_batches > _MICRO_BATCHES:
            return
        with self.guard("measure a batch"), private.Quiet():
            data = [tensor for tensor in tensors if _is_data(tensor)]
            for position, tensor in enumerate(data[:_BATCH_TENSORS]):
                self._batch.append(((position, tensor.dtype, tensor.dim()), _spread_of(tensor)))

    def before_backward(self) -> None:
        with self.guard("look for leftover gradients"), private.Quiet():
            for track in self._tracks.values():
                if track.leftovers is not None and len(track.leftovers) < _MICRO_BATCHES:
                    gradients = sample_gradients(track.followed())
                    track.leftovers = None if gradients is None else [*track.leftovers, gradients.any()]

    def figures_before_update(self, optimizer: Any, weights: list[Tensor], owner: nn.Module | None) -> list[Tensor]:
        """To be fetched, and then given to `file`."""
        self._figures = {}
        with self.guard("sample the weights"), private.Quiet():
            track = self.track = self._track_of(optimizer, weights, owner)
            self._figures = track.samples.before_update(track.followed())
            if track.leftovers:
                self._figures["has_leftover"] = torch.stack(track.leftovers).all()
            track.leftovers = []
        figures = [*self._figures.values(), *(spread for _, spread in self._batch)]
        if self.probe:
            figures += [peak for _, peak in self.probe.peaks]
            figures += [figure for _, *both in self.probe.attention for figure in both]
        return figures

    def _track_of(self, optimizer: Any, weights: list[Tensor], owner: nn.Module | None) -> Track:
        key = id(weights[0]) if weights else None
        track = self._tracks.pop(key, None)
        if track is None or track.has_lost_its_owner:
            track = Track(optimizer, owner)
        self._has_a_successor = optimizer is not None and track.optimizer is not optimizer
        if self._has_a_successor:
            track.hand_to(optimizer)
        if self._has_a_successor or track.history.count % _PROBE_LATER == 0:
            track.choose_weights(optimizer)
        self._tracks[key] = track
        if len(self._tracks) > _TRACKS:
            del self._tracks[next(iter(self._tracks))]
        return track

    def file(self, vitals: Vitals, optimizer: Any, fetched: list[list[float]]) -> None:
        """Fills in the rest of `vitals`, and adds it to the latest track."""
        track, values = self.track, iter(fetched)  # in the order of `figures_before_update`
        figures = {name: next(values) for name in self._figures}
        vitals.replaced = dict(zip(track.samples.ids, figures.pop("replaced", ())))
        vitals.sizes = dict(zip(track.samples.ids, figures.pop("sizes", ())))
        single = {name: value for name, (value,) in figures.items()}
        vitals.has_leftover = bool(single.get("has_leftover", False))
        vitals.has_gradient = bool(single.get("has_gradient", True))
        vitals.rates = _rates_of(optimizer)
        vitals.with_state = len(getattr(optimizer, "state", ()))
        for key, _ in self._batch:
            spread = Spread(*next(values))
            if (earlier := vitals.batch.get(key)) is not None:  # of another micro-batch
                spread = Spread(max(spread.peak, earlier.peak), min(spread.deviation, earlier.deviation))
            vitals.batch[key] = spread

        if self._has_a_successor and any(vitals.replaced.values()):
            track.history = History()  # fresh weights and a fresh optimizer: another training
        if track.history.steps:
            last = track.history.steps[-1]
            last.update = single.get("update")
            last.stuck = single.get("stuck")
            last.largest_move = single.get("largest_move")
        track.history.add(vitals)
        if self.probe and self.probe.peaks:
            track.history.add_probe(_read(self.probe, vitals.step, [value for (value,) in values]))
        self._begin_step()

    def _begin_step(self) -> None:
        self._batch, self._micro_batches, self._figures = [], 0, {}
        self._steps += 1
        interval = _PROBE_EARLY if self._steps < _EARLY else _PROBE_LATER
        is_due = self._steps % interval == 1
        self.probe = ForwardProbe(self.guard) if is_due else None

    def moments(self, evidence: dict[int, float]) -> tuple[Moment, ...]:
        """The latest steps, for a report's chart."""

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

    def note_dropped(self) -> None:
        if self.track.history.steps:
            self.track.history.steps[-1].skipped = True

    def after_update(self) -> None:
        with self.guard("sample the weights"), private.Quiet():
            self.track.samples.after_update(self.track.followed())


def _groups_of(optimizer: Any) -> list[list[Tensor]]:
    return [group["params"] for group in getattr(optimizer, "param_groups", ())]


def _is_data(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or local(tensor) is not tensor or tensor.numel() < _FEWEST_VALUES:
        return False
    return is_readable(tensor) and not tensor.is_complex() and not is_packed(tensor.dtype)


def _spread_of(tensor: Tensor) -> Tensor:
    """The peak of it all, and the deviation of an even sample. Nothing of its size is made."""
    values = tensor
    while values.numel() > _MOST_VALUES:
        longest = max(range(values.dim()), key=values.size)
        whole_dims = [slice(None)] * longest
        values = values[(*whole_dims, slice(None, None, 2))]
    values = values.float()
    whole = tensor if tensor.is_floating_point() and tensor.element_size() > 1 else values
    return torch.stack([torch.linalg.vector_norm(whole, torch.inf).float(), values.std()])


def _rates_of(optimizer: Any) -> tuple[float, ...]:
    """One that is a tensor on a device would cost a sync, and is left out."""
    rates = (group.get("lr") for group in getattr(optimizer, "param_groups", ()))
    return tuple(float(rate) for rate in rates if isinstance(rate, Real) or (isinstance(rate, Tensor) and rate.is_cpu))


def _read(probe: ForwardProbe, step: int, values: list[float]) -> Probe:
    found = Probe(step, {}, {})
    rest = values[len(probe.peaks) :]
    for (module, _), peak in zip(probe.peaks, values):
        found.peaks[module] = max(peak, found.peaks.get(module, 0.0))
    for (module, _, _), logit, sharpness in zip(probe.attention, rest[::2], rest[1::2]):
        found.attention[module] = max(Attention(logit, sharpness), found.attention.get(module, Attention(0.0, 0.0)))
    return found
