"""Checks each step in one host sync: the loss, the gradients, the model's state and the last update."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from .._data.health import Health
from .._data.weak import WeakMap
from .._measure import FetchQueue, is_finite, non_finite, probe, seconds_to_read
from .._policy import Budget
from .._replay import Outline, SmallCopies
from .._rerun import Saved
from .._torch import private
from .._torch.model import gradient_of, gradients_among
from .._torch.tensors import local_float
from .step import Step
from .updaters import Updater, with_nan, written_by_an_update

_SUSPECTS = 4  # bad gradients that are looked at again, to see whether they were cleared


class Subject(NamedTuple):
    """The things to check, besides the step and its outline."""

    updated: list[Tensor]  # the weights whose update is due. There are none in the middle of a step.
    others: list[Tensor]
    scaler: Any
    last_update: list[Tensor]  # probes of the weights
    optimizer_state: list[Tensor]  # and of that, now and then


class _Masks(NamedTuple):
    """An optimizer's weights that were not finite before its update."""

    ids: set[int]
    among: tuple[int, int]  # which weights it had then


class Checker:
    """Finds what is not finite, and remembers enough of earlier steps to tell what has changed."""

    def __init__(self) -> None:
        self.keeps_gradients = True  # they stay in `.grad`, which under DeepSpeed they do not
        self.uncleared: list[Tensor] = []  # weights whose gradients were still bad as a backward pass began
        self.changed: list[Saved] = []  # the state that the last check found to be no longer finite
        self._suspects: list[Tensor] = []
        self._finite_state: list[SmallCopies] = []  # as the last step that left it finite found it
        self._mask_state: set[tuple[int, str]] = set()
        self._budgets: WeakMap[Any, Budget] = WeakMap()  # for the checks of all of an optimizer's weights
        self._mask_weights: WeakMap[Any, _Masks] = WeakMap()

    def check(self, step: Step, outline: Outline, subject: Subject, queue: FetchQueue) -> Health:
        """Fetches the queue, with whatever else is in it."""
        for copy in outline.state.copies:
            step.start.setdefault(id(copy.root), copy)
        outline.streams.wait()
        with private.Quiet():
            scale = private.scale_of(subject.scaler) if subject.scaler else None
            plain_losses = [loss for loss in map(local_float, step.new_losses) if loss is not None and not loss.is_meta]
            losses = queue.add([loss.float().mean() if loss.dim() else loss for loss in plain_losses])
            gradients = queue.add(self._probe_gradients(step, subject.updated))
            untouched = queue.add(step.untouched or [])
            others = queue.add(probe(gradients_among(subject.others))) if subject.others else []
            current_state = queue.add(probe(self._state_of(step, everything=False))) if step.start else []
            last_update = queue.add(subject.last_update)
            optimizer_state = queue.add(subject.optimizer_state)
            outputs = queue.add(outline.output_peaks)
            scales = queue.add([scale] if isinstance(scale, Tensor) else [])
            queue.fetch()
        step.losses += losses
        step.new_losses, step.untouched = [], None

        bad_earlier, bad_elsewhere = _is_bad(untouched), _is_bad(others)
        if not subject.updated:  # the step goes on, so all of its gradients may yet be repaired
            bad_earlier, bad_elsewhere = bad_earlier or bad_elsewhere, False
        uncleared = (_is_bad(gradients) or bad_earlier) and self._were_bad_before(subject.updated or subject.others)
        bad_output = not all(peak < math.inf for peak in outputs)
        has_failed = bad_earlier or bad_output or _is_bad(losses + gradients + others + current_state)
        self.changed = self._no_longer_finite(step) if has_failed else []
        if not has_failed:
            _sweep_if_due(outline)
        return Health(
            scale=scales[0] if isinstance(scale, Tensor) else scale,
            bad_loss=_is_bad(losses),
            bad_gradients=_is_bad(gradients),
            bad_earlier=bad_earlier,
            bad_elsewhere=bad_elsewhere and not self.uncleared,
            uncleared=uncleared,
            bad_state=bool(self.changed),
            bad_saved_state=any(each.is_in_state_dict for each in self.changed),
            bad_update=_is_bad(last_update),
            bad_optimizer_state=_is_bad(optimizer_state),
            bad_number=bool(outline.bad_reads or outline.raised_at),
            bad_output=bad_output,
        )

    # Gradients

    def _probe_gradients(self, step: Step, weights: list[Tensor]) -> list[Tensor]:
        if not weights:
            return []
        return probe([*step.arrived, *gradients_among(weights)] if self.keeps_gradients else step.arrived)

    def before_backward(self) -> None:
        """Looks for bad gradients that were never cleared. A replay starts from clean ones, so it would miss them."""
        if self._suspects:
            self._suspects = self.uncleared = _with_bad_gradients(self._suspects)

    def _were_bad_before(self, weights: list[Tensor]) -> bool:
        """Returns whether these are the same gradients that were bad at an earlier check."""
        if not self.keeps_gradients:
            return False
        uncleared = not set(map(id, self.uncleared)).isdisjoint(map(id, weights))
        if not uncleared:
            self._suspects = _with_bad_gradients(weights)
        return uncleared

    # Buffers and frozen parameters

    def _state_of(self, step: Step, everything: bool) -> list[Tensor]:
        places = [place for copy in step.start.values() for place in copy.floats(everything)]
        if self._mask_state:
            places = [place for place in places if place.key not in self._mask_state]
        return [place.tensor for place in places]

    def _no_longer_finite(self, step: Step) -> list[Saved]:
        """Returns the state that has become non-finite, including tensors that the step did not use.

        Tensors that were never finite are masks, and are excluded from now on.
        """
        if not (bad_ids := set(map(id, non_finite(list(filter(_is_a_tensor, self._state_of(step, everything=True))))))):
            return []
        bad = [each for each in step.saved() if each.name in each.table and id(each.table[each.name]) in bad_ids]
        earlier = self._earlier()
        with private.Quiet():
            changed = [each for each in bad if _was_finite(each, each.key in earlier)]
        self._mask_state.update({each.key for each in bad} - {each.key for each in changed})
        return changed

    def _earlier(self) -> dict[tuple[int, str], Saved]:
        return {saved.key: saved for copies in self._finite_state for saved in copies.saved}

    def accept_masks(self) -> None:
        """Marks the non-finite state that the last check found as intended, so that later checks ignore it."""
        self._mask_state.update(each.key for each in self.changed)
        self.changed = []

    def remember_state(self, step: Step) -> None:
        """Records the finite state at the end of a step, so that the next step does not report old corruption again."""
        if self.changed:
            self._finite_state = []
        elif step.start:
            self._finite_state = [copy.small for copy in step.start.values()]  # large ones would be held twice over

    def restore(self, state: Iterable[Saved]) -> None:
        last_step = self._earlier()
        with private.Quiet():
            for saved in state:
                # The script may have corrupted it before this step had saved it.
                earlier = last_step.get(saved.key, saved)
                (earlier if earlier.tensor is saved.tensor and not is_finite([saved.before]) else saved).restore()
        self.changed = []

    # Weights

    def finite_weights(self, updater: Updater) -> list[Tensor]:
        """Returns the finite weights, which excludes masks. Call it before an update."""
        weights = updater.weights
        if (masks := self._masks_among(updater)) is None:
            masks = set(map(id, non_finite(weights)))
            self._mask_weights[self._owner_of(updater)] = _Masks(masks, _key_of(weights))
        return [weight for weight in weights if id(weight) not in masks] if masks else weights

    def weights_to_check(self, updater: Updater, weights: list[Tensor]) -> list[tuple[Tensor, Tensor | None]] | None:
        """Returns the weights that the update will write, or from time to time None, which means check them all."""
        budget = self._budgets.get(updater.optimizer) or Budget()
        self._budgets[updater.optimizer] = budget
        if budget.is_due():
            budget.spend(seconds_to_read(weights))
            return None
        with private.Quiet():
            return written_by_an_update(weights) or None  # some optimizers need no gradients

    def corrupted_weights(self, updater: Updater) -> list[Tensor]:
        """Returns the weights that contain a NaN and are not masks.

        Before the first update it ignores unused weights, because their memory may be uninitialized.
        """
        if (masks := self._masks_among(updater)) is None:
            used = [weight for weight in updater.weights if updater.has_run or gradient_of(weight) is not None]
            return with_nan(used)
        return with_nan([weight for weight in updater.weights if weight.requires_grad and id(weight) not in masks])

    def _owner_of(self, updater: Updater) -> object:
        return self if updater.optimizer is None else updater.optimizer

    def _masks_among(self, updater: Updater) -> set[int] | None:
        masks = self._mask_weights.get(self._owner_of(updater))
        return masks.ids if masks is not None and masks.among == _key_of(updater.weights) else None

    def look_for_masks_again(self) -> None:
        self._mask_weights.clear()

    def release_the_model(self) -> None:
        """Forgets the model's state, because the ids of its tables may be reused."""
        self._finite_state, self._mask_state = [], set()
        self._mask_weights.discard(self)  # those of a hand-written update


def _is_a_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _was_finite(saved: Saved, was_finite_earlier: bool) -> bool:
    """Returns whether the tensor counts as finite before the step.

    A script may reset a running minimum to inf between steps, but it has no reason to set a NaN.
    """
    if saved.is_stale or (saved.before is not None and is_finite([saved.before])):
        return True
    return was_finite_earlier and bool(saved.table[saved.name].isnan().any())


def _sweep_if_due(outline: Outline) -> None:
    for copy in outline.state.copies:
        if copy.large is not None and copy.large.is_swept:
            with private.Quiet():
                copy.large.sweep()


def _key_of(weights: list[Tensor]) -> tuple[int, int]:
    return len(weights), id(weights[0]) if weights else 0


def _is_bad(values: list[float]) -> bool:
    return not all(map(math.isfinite, values))


def _with_bad_gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    found: list[Tensor] = []
    with private.Quiet():
        for weight in weights:
            if len(found) < _SUSPECTS and not is_finite([gradient_of(weight)]):
                found.append(weight)
    return found
