"""Finds updates that are too small to change a half-precision weight, buffer or optimizer state."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data.comparison import LOST, OFF, OVERSHOOT, STALL, VISIBLE, WRONG, LostUpdate
from .._data.formats import format_of
from .._data.record import Label, Site
from .._rerun import Rerunnable
from .._torch import private
from .._torch.model import ModelIndex
from .._torch.tensors import dtype_name, local
from .step import Recording, parameters_in
from .tape import HALF, Plan, Rounding, TapePlayer, View

_PARTS, _SMALLEST_PART = 8, 1 << 20  # the optimizer steps a part at a time, to spare memory
_PERTURBATION = 1.25


class Move(NamedTuple):
    """The L1 sizes of one tensor's true update, of the part that was lost, and of the actual update."""

    whole: float
    lost: float
    made: float
    stuck: float  # the share of its values that should have moved and did not
    update: LostUpdate


def pooled(moves: list[Move]) -> tuple[LostUpdate, ...]:
    """Pools the moves by module: its weights together, its buffers together, and each kind of optimizer state alone."""
    groups: dict[Any, list[Move]] = {}
    for move in moves:
        role, module, name = move.update.label
        groups.setdefault((role, module, role == "state" and (name or "").rpartition(".")[2]), []).append(move)
    found = []
    for group in groups.values():
        lost = sum(move.lost for move in group)
        if harmful := [move for move in group if move.update.overshoot]:
            worst = max(harmful, key=lambda move: move.update.overshoot or 0.0)
            found.append((worst.whole, worst.update._replace(share=worst.stuck)))
        elif wrong := [move for move in group if move.update.is_miscomputed]:
            found.append((lost, max(wrong, key=lambda move: move.lost).update))
        elif lost > LOST * (whole := sum(move.whole for move in group)):
            found.append((lost, max(group, key=lambda move: move.lost).update._replace(share=lost / whole)))
    found.sort(key=lambda entry: (entry[1].label.role == "state", -round(entry[1].share, 1), -entry[0]))
    return tuple(update for _, update in found)


def moves_in(recording: Recording, in_forward: bool) -> list[Move]:
    wanted = {label: taped.view for label, taped in recording.after.items() if taped.view.dtype.is_floating_point}
    plan, truth = Plan(recording.recorder.tape, wanted), dict[Label, Tensor]()
    TapePlayer(Rounding()).play(plan, truth.__setitem__)
    moves: dict[Label, Move] = {}
    miscomputed: list[Move] = []
    for label, true in truth.items():
        view, actual = recording.after[label]
        if view.dtype in HALF and (before := _start_of(recording, label, true)) is not None:
            site = _last_write(plan, view) if in_forward else None
            moves[label] = _move(label, before, actual.float(), true, view.dtype, site)
        elif in_forward and label.role == "buffer" and (before := _start_of(recording, label, true)) is not None:
            miscomputed += _miscomputed(label, before, actual.float(), true, _last_write(plan, view))
    rates = _rates_of_forgetting(recording, [move.update.label for move in miscomputed], truth)
    # What replaces a buffer's values is always rounded once, so only a larger error in it counts.
    miscomputed = [
        move for move in miscomputed if move.lost > OFF * rates[label := move.update.label] * _size_of(truth[label])
    ]
    _blame_overshoot(moves)
    new = moves.keys() - recording.before.keys()
    suspects = [label for label, move in moves.items() if move.lost and label not in new]
    excused = _soon_forgotten(recording, suspects, truth) | {
        each for each in suspects if _is_made_up_for(recording, each, truth)
    }
    excused |= new
    return [move._replace(lost=0.0) if label in excused else move for label, move in moves.items()] + miscomputed


def _miscomputed(label: Label, before: Tensor, actual: Tensor, true: Tensor, site: Site | None) -> list[Move]:
    """Returns the move of an fp32 buffer if its update is far from the fp32 run's."""
    whole, error, size = map(_size_of, (true - before, actual - true, true))
    if not whole or error <= max(WRONG * whole, VISIBLE * size):
        return []
    return [Move(whole, error, whole, 0.0, LostUpdate(label, error / whole, "float32", 0, 0, 0, site, None, True))]


def _size_of(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().sum())


def _start_of(recording: Recording, label: Label, true: Tensor) -> Tensor | None:
    """Returns the tensor's starting values, or None if it was replaced by one of another shape or dtype."""
    old, new = recording.before.get(label), recording.after[label].view
    if old is None:
        return torch.zeros_like(true) if label.role == "state" else None
    return _content(old) if (old.shape, old.dtype) == (new.shape, new.dtype) else None


def _last_write(plan: Plan, view: View) -> Site | None:
    return next((op.site for op in reversed(plan.ops) if view.memory in [w.memory for w in op.outputs]), None)


def _blame_overshoot(moves: dict[Label, Move]) -> None:
    """Blames an overshoot on a second moment that stays at 0.

    Its own error is small, but the update is divided by it.
    """
    for label, move in list(moves.items()):
        own = [other for other in moves if _is_state_of(other, label) and moves[other].stuck]
        if own and move.made > OVERSHOOT * move.whole > 0:
            worst = moves[culprit := max(own, key=lambda other: moves[other].stuck)]
            moves[culprit] = worst._replace(update=worst.update._replace(overshoot=move.made / move.whole))


def _is_state_of(state: Label, weight: Label) -> bool:
    return state[:2] == ("state", weight.module) and (state.name or "").startswith(f"{weight.name}.")


def _content(view: View) -> Tensor:
    assert view.memory.start is not None and view.strides is not None
    return view.memory.start.as_strided(view.shape, view.strides, view.offset).float()


def _move(label: Label, before: Tensor, actual: Tensor, true: Tensor, dtype: torch.dtype, site: Any) -> Move:
    meant, made = (true - before).nan_to_num(0, 0, 0), (actual - before).nan_to_num(0, 0, 0)
    whole, stuck = float(meant.abs().sum()), (made == 0) & (meant != 0)
    # Stochastic rounding leaves most values where they were, and moves the others further.
    lost = max(min(float(meant.abs()[stuck].sum()), whole - float((made * meant.sign()).sum())), 0.0)
    size, move = (float(values[stuck].abs().median()) if stuck.any() else 0.0 for values in (before, meant))
    name = dtype_name(dtype)
    update = LostUpdate(label, 0.0, name, size, move, format_of(name).step_at(size), site)
    return Move(whole, lost, float(made.abs().sum()), int(stuck.sum()) / max(int((meant != 0).sum()), 1), update)


def _soon_forgotten(recording: Recording, suspects: list[Label], truth: dict[Label, Tensor]) -> set[Label]:
    """Returns the tensors whose lost updates do not matter.

    A fast average stalls only when it is nearly there, and a copy of fp32 master weights does not stall at all.
    """
    rates = _rates_of_forgetting(recording, suspects, truth)
    return {label for label, rate in rates.items() if rate * STALL > torch.finfo(recording.before[label].dtype).eps / 2}


def _rates_of_forgetting(recording: Recording, labels: list[Label], truth: dict[Label, Tensor]) -> dict[Label, float]:
    """Returns, for each tensor, the share of a change to its earlier values that is gone after one step."""
    altered = {recording.before[label].memory: partial(Tensor.mul_, other=_PERTURBATION) for label in labels}
    rates = {}

    def judge(label: Label, perturbed: Tensor) -> None:
        push = _size_of(_content(recording.before[label])) * (_PERTURBATION - 1)
        rates[label] = 1 - _size_of(perturbed - truth[label]) / push if push else 0.0

    plan = Plan(recording.recorder.tape, {label: recording.after[label].view for label in labels})
    TapePlayer(Rounding(), altered).play(plan, judge)
    return rates


def _is_made_up_for(recording: Recording, label: Label, truth: dict[Label, Tensor]) -> bool:
    """Returns whether the optimizer's state holds what the weight lost (Kahan summation), or the true weight itself."""
    missed = recording.after[label].value - truth[label]
    own = [other for other in truth if _is_state_of(other, label)]
    for other in (other for other in own if truth[other].shape == missed.shape):
        value = recording.after[other].value
        rests = value - truth[other] + missed, value - truth[other] - missed, value - truth[label]
        if any(rest.norm() < missed.norm() / 2 for rest in rests):
            return True
    return False


class UpdateTrial:
    """Tries the optimizer's own step on the step's gradients. It is skipped if everything is in fp32."""

    def __init__(
        self, step: Rerunnable, optimizer: torch.optim.Optimizer, gradients: dict[Label, Tensor], scale: float | None
    ) -> None:
        self.step, self.optimizer, self.scale = step, optimizer, scale or 1.0
        self.members = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
        named = {id(weight): (label, weight) for label, weight in reversed(parameters_in(ModelIndex(step.model)))}
        if not self.members.keys() & named.keys():
            raise ValueError("The optimizer holds none of the model's parameters. Pass the one that trains this model.")
        self.weights = [
            (label, weight, gradients[label])
            for label, weight in reversed(named.values())
            if id(weight) in self.members and label in gradients
            if any(tensor.dtype in HALF for _, tensor in self._stored([(label, weight, weight)]))
        ]

    def recordings(self, tick: Callable[[], None]) -> Iterator[Recording]:
        limit = max(sum(weight.numel() for _, weight, _ in self.weights) // _PARTS, _SMALLEST_PART)
        part: list[Any] = []
        for entry in self.weights:
            # With no gradient, as in a LoRA's first step, there is only weight decay to lose.
            part += [entry] if entry[2].is_sparse or entry[2].any() else []
            if part and (entry is self.weights[-1] or sum(weight.numel() for _, weight, _ in part) >= limit):
                tick()
                yield self._record(part)
                part = []

    def _record(self, part: list[Any]) -> Recording:
        recording = Recording()
        with self.step.rerun(more=[self.optimizer]) as rerun:
            for weight in self.members.values():
                rerun.set_gradient_aside(weight)
            for _, weight, gradient in part:
                weight.grad = gradient / self.scale
            trace = partial(rerun.trace, lambda capture: private.step_without_hooks(self.optimizer))
            recording.record(rerun, trace, lambda index: self._stored(part))
        return recording

    def _stored(self, part: list[Any]) -> Iterator[tuple[Label, Tensor]]:
        for label, weight, _ in part:
            yield label, weight
            for key, value in self.optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor) and local(value) is value:
                    yield Label("state", label.module, f"{label.name}.{key}"), value


def lost_updates(step: Rerunnable, optimizer: torch.optim.Optimizer, weights: list[Tensor]) -> tuple[LostUpdate, ...]:
    """Returns what is lost from the update that the optimizer is about to make to these weights."""
    wanted, named = set(map(id, weights)), parameters_in(ModelIndex(step.model))
    gradients = {label: weight.grad for label, weight in named if id(weight) in wanted and weight.grad is not None}
    if not gradients:
        return ()
    recordings = UpdateTrial(step, optimizer, gradients, None).recordings(lambda: None)
    return pooled([move for each in recordings if not each.found.origin for move in moves_in(each, in_forward=False)])
