"""The check that every step gets, in one host sync: the loss, the gradients, the buffers and the last update."""

import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from .._measure import is_finite, probe, to_host
from .._rerun import Saved, in_rerun
from .._torch import private
from .._torch.deepspeed import own_part
from .._torch.model import gradient_of
from .._torch.tensors import local_float
from .ranks import Ranks

_SUSPECTS = 4  # bad gradients that are looked at again, to see whether they were cleared


class Checkup(NamedTuple):
    """The flags hold for any rank. The losses and the scale are this rank's."""

    losses: list[float]
    scale: float | None
    figures: list[list[float]]  # the flight recorder's
    bad_loss: bool
    bad_gradients: bool  # of the update that is about to be made
    bad_earlier: bool  # gradients were bad, but may yet be repaired or cleared, or have been
    bad_elsewhere: bool  # another optimizer's
    bad_buffers: bool  # one that was finite when the step began no longer is
    bad_update: bool  # the step before this one spoilt the weights
    bad_state: bool  # an optimizer's
    bad_number: bool  # the script read one, or met an exception that may have come of one
    bad_output: bool  # of a module that ran with no gradient
    uncleared: bool  # the gradients were bad before the last backward pass

    @property
    def bad_step(self) -> bool:
        return self.bad_loss or self.bad_gradients or self.bad_earlier or self.bad_elsewhere or self.bad_buffers

    @property
    def is_skipped(self) -> bool:
        """By a loss scaler."""
        return self.bad_gradients and self.scale is not None

    @property
    def would_last(self) -> bool:
        return self.bad_gradients or self.bad_buffers or self.bad_update


class Subject(NamedTuple):
    """What there is to check."""

    losses: list[Tensor]
    scaler: Any
    updated: list[Tensor]  # the weights that are about to be
    others: list[Tensor]
    buffers: list[Saved]
    output_peaks: list[Tensor]
    read_a_bad_number: bool
    figures: list[Tensor]


class _Masks(NamedTuple):
    """An optimizer's weights that were not finite before its update."""

    ids: set[int]
    among: int  # how many weights it had then


class Checker:
    def __init__(self) -> None:
        self.update: list[Tensor] = []  # a probe of the weights, taken after the last update
        self.state: list[Tensor] = []  # and of the optimizer's state, now and then
        self.untouched: list[Tensor] | None = None  # of the gradients, taken before the script could change them
        self.arrived: list[Tensor] = []  # of gradients that do not stay in `.grad`
        self.has_an_engine = False  # DeepSpeed's, under which no gradient stays in `.grad`
        self.had_bad_buffers = False  # at the last step
        self.uncleared: list[Tensor] = []  # weights whose gradients were still bad as a backward pass began
        self.sound_buffers: dict[tuple[int, str], Saved] = {}  # as the last step that left them finite found them
        self._suspects: list[Tensor] = []
        self._mask_buffers: set[tuple[int, str]] = set()  # those that were not finite when a step began
        self._mask_weights: weakref.WeakKeyDictionary[Any, _Masks] = weakref.WeakKeyDictionary()

    def probe_on_arrival(self, gradient: Tensor) -> None:
        if not in_rerun():
            with private.Quiet():
                self.arrived += probe([gradient])

    def probe_gradients(self, weights: list[Tensor]) -> None:
        with private.Quiet():
            self.untouched = (self.untouched or []) + probe(map(gradient_of, weights))

    def note_masks(self, optimizer: Any, weights: list[Tensor]) -> None:
        """Before an update. A weight that is not finite already, as a mask is not, is none of that update's doing."""
        known = self._mask_weights.get(optimizer)
        if known is None or known.among != len(weights):
            self._mask_weights[optimizer] = _Masks(set(map(id, non_finite(weights))), among=len(weights))

    def forget_masks(self) -> None:
        self._mask_weights.clear()

    def sound_before(self, optimizer: Any, weights: list[Tensor]) -> list[Tensor]:
        masks = self._mask_weights.get(optimizer)
        if masks is None or not masks.ids:
            return weights
        return [weight for weight in weights if id(weight) not in masks.ids]

    def probe_update(self, weights: list[Tensor]) -> None:
        with private.Quiet():
            self.update += probe(map(own_part, weights))

    def probe_state(self, optimizer: Any) -> None:
        with private.Quiet():
            self.state += probe(tensor for _, _, tensor in state_of(optimizer))

    def before_backward(self) -> None:
        """A replay starts from clean gradients, so it would not see any that were never cleared."""
        if self._suspects:
            self._suspects = self.uncleared = _with_bad_gradients(self._suspects)

    def spoilt_the_weights(self, ranks: Ranks) -> bool:
        """Whether the last update did, on any rank."""
        probes, self.update = self.update, []
        with private.Quiet():
            return ranks.any(_is_bad([value for (value,) in to_host(probes)]))

    def check(self, subject: Subject, ranks: Ranks) -> Checkup:
        buffers = [each for each in subject.buffers if self._is_checked(each)]
        found, figures = self._fetch(subject, buffers)
        gradients = _is_bad(found["gradients"])
        earlier = _is_bad(found["untouched"])
        elsewhere = _is_bad(found["others"])
        if not subject.updated:  # the step goes on, so all of its gradients may yet be repaired
            earlier, elsewhere = earlier or elsewhere, False
        uncleared = (gradients or earlier) and self._follow_bad_gradients(subject.updated or subject.others)
        flags = {
            "bad_loss": _is_bad(found["losses"]),
            "bad_gradients": gradients,
            "bad_earlier": earlier,
            "bad_elsewhere": elsewhere and not self.uncleared,
            "bad_buffers": _is_bad(found["buffers"]) and self._are_spoilt(buffers),
            "bad_update": _is_bad(found["update"]),
            "bad_state": _is_bad(found["state"]),
            "bad_number": subject.read_a_bad_number,
            "bad_output": not all(peak < math.inf for peak in found["outputs"]),
            "uncleared": uncleared,
        }
        scale = found["scale"][0] if found["scale"] else None
        on_any_rank = dict(zip(flags, ranks.any_of_each(*flags.values())))
        return Checkup(found["losses"], scale, figures, **on_any_rank)

    def _fetch(self, subject: Subject, buffers: list[Saved]) -> tuple[dict[str, list[float]], list[list[float]]]:
        """The probes by group, and the flight recorder's figures."""
        with private.Quiet():
            scale = private.scale_of(subject.scaler) if subject.scaler else None
            losses = [loss for loss in map(local_float, subject.losses) if loss is not None and not loss.is_meta]
            groups = {
                "losses": [loss.float().mean() if loss.dim() else loss for loss in losses],
                "gradients": self._probe_step(subject.updated),
                "untouched": self.untouched or [],
                "others": probe(map(gradient_of, subject.others)),
                "buffers": probe(each.table[each.name] for each in buffers),
                "update": self.update if subject.updated else [],
                "state": self.state if subject.updated else [],
                "outputs": subject.output_peaks,
                "scale": [scale] if isinstance(scale, Tensor) else [],
            }
            fetched = iter(to_host([figure for group in groups.values() for figure in group] + subject.figures))
            found = {name: [next(fetched)[0] for _ in group] for name, group in groups.items()}
        self.untouched = None
        if subject.updated:
            self.update, self.state = [], []
        if isinstance(scale, float):
            found["scale"] = [scale]
        return found, list(fetched)

    def _probe_step(self, weights: list[Tensor]) -> list[Tensor]:
        if not weights:
            return []
        arrived, self.arrived = self.arrived, []
        return probe(arrived if self.has_an_engine else [*arrived, *map(gradient_of, weights)])

    def _follow_bad_gradients(self, weights: list[Tensor]) -> bool:
        """Whether they are the same that were bad at an earlier check."""
        if self.has_an_engine:
            return False
        uncleared = not set(map(id, self.uncleared)).isdisjoint(map(id, weights))
        if not uncleared:
            self._suspects = _with_bad_gradients(weights)
        return uncleared

    def _is_checked(self, buffer: Saved) -> bool:
        is_there = buffer.name in buffer.table
        return is_there and buffer.tensor.is_floating_point() and buffer.key not in self._mask_buffers

    def _are_spoilt(self, buffers: list[Saved]) -> bool:
        """Of those that are not finite. The ones that never were are masks, and are left out from now on."""
        with private.Quiet():
            bad = [each for each in buffers if not is_finite([each.table[each.name]])]
            masks = [each.key for each in bad if not self._was_finite(each)]
        self._mask_buffers.update(masks)
        return len(masks) < len(bad)

    def _was_finite(self, buffer: Saved) -> bool:
        """A script may reset a running minimum to inf between steps, but has no use for a NaN."""
        if buffer.before is not None and is_finite([buffer.before]):
            return True
        is_news = buffer.key in self.sound_buffers and not self.had_bad_buffers
        return is_news and bool(buffer.table[buffer.name].isnan().any())

    def restore(self, buffers: Iterable[Saved]) -> None:
        with private.Quiet():
            for buffer in buffers:
                self._last_sound(buffer).restore()

    def _last_sound(self, buffer: Saved) -> Saved:
        """The script may have spoilt it before this step had saved it."""
        earlier = self.sound_buffers.get(buffer.key, buffer)
        return earlier if earlier.tensor is buffer.tensor and not is_finite([buffer.before]) else buffer


def _is_bad(values: list[float]) -> bool:
    return not all(map(math.isfinite, values))


def state_of(optimizer: Any) -> list[tuple[Tensor, str, Tensor]]:
    """Each of its tensors, with the weight that it belongs to and its name."""
    tensors = []
    for weight, state in getattr(optimizer, "state", {}).items():
        if isinstance(state, dict):
            tensors += [(weight, name, value) for name, value in state.items() if isinstance(value, Tensor)]
    return tensors


def non_finite(weights: list[Tensor]) -> list[Tensor]:
    with private.Quiet():
        if is_finite(map(own_part, weights)):
            return []
        return [weight for weight in weights if not is_finite([own_part(weight)])]


def _with_bad_gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    found: list[Tensor] = []
    with private.Quiet():
        for weight in weights:
            if len(found) < _SUSPECTS and not is_finite([gradient_of(weight)]):
                found.append(weight)
    return found
