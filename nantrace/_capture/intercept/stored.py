"""Checks the weights, gradients, buffers and optimizer state on entry, at updates and on exit."""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import islice
from math import inf
from typing import Any

from torch import Tensor

from ..._data.record import Label, OptimizerStep
from ..._measure import Reading
from ..._torch import private
from ..._torch.deepspeed import on_each_gradient, own_part
from ..._torch.model import ModelIndex, bad_setting, gradient_of, least_eps
from ..._torch.tensors import local
from ..state import Context, Observation, Tracker

_LEFTOVER_SAMPLE = 4  # gradients checked for each optimizer
Named = list[tuple[Tensor, Label]]
Owned = list[tuple[str | None, str, Tensor]]  # each with the owner and the name of its parameter


class StoredState:
    def __init__(self, context: Context, tracker: Tracker) -> None:
        self.context, self.tracker, self.position, self.log = context, tracker, context.position, context.log
        self.takes_on_arrival = False
        self._stepped_at = -1  # the order at the last optimizer step
        self._just_seen: set[int] = set()
        self._old_gradients: dict[int, weakref.ref[Tensor]] = {}
        # For each optimizer, gradients that it has applied, and how each looked when a later backward pass began.
        self._applied: dict[int, list[tuple[Label, Tensor, weakref.ref[Tensor], list[Reading]]]] = {}

    def watch(self, named: Named, final: bool = False, again: bool = False) -> list[Observation | None]:
        observations = self.tracker.observe_all(named, again)
        for (_, label), seen in zip(named, observations):
            if seen is not None and (seen.reading.counts or seen.reading.missing):  # bad, or not yet known
                self.log.watched.append((label, seen, final))
        return observations

    def watch_sent(self, gradients: list[Tensor]) -> None:
        """Watches gradients that are sent to other ranks. An inf or NaN in them may end up only in another shard."""
        self.watch([(gradient, Label("gradient", None, "a gradient for other ranks")) for gradient in gradients])

    def _look_again(self, named: Named, final: bool = False) -> None:
        """Measures the tensors again, whatever is known of them, because an extension's kernel writes without an op."""
        self.watch(self.tracker.doubtful(named), final, again=True)

    def _of_the_model(self, index: ModelIndex, skips: Callable[[Tensor], bool] = lambda tensor: False) -> Named:
        named = []
        for owner, name, parameter in index.parameters():
            if not skips(part := own_part(parameter)):
                named.append((part, Label("parameter", owner, name)))
            if (gradient := gradient_of(parameter)) is not None and not skips(gradient):
                named.append((gradient, Label("gradient", owner, f"{name}.grad")))
        return named + [(buffer, label) for label, buffer in index.buffers() if not skips(buffer)]

    def open(self, index: ModelIndex) -> None:
        named = self._of_the_model(index)
        self.tracker.introduce(named)
        self._old_gradients |= {id(tensor): weakref.ref(tensor) for tensor, label in named if label.role == "gradient"}

    def take_on_arrival(self, index: ModelIndex) -> None:
        """Reads each gradient as it arrives, for gradients that are gone by the end of the backward pass."""

        def take(owner: str, name: str, gradient: Tensor) -> None:
            if not self.log.stopped:
                with self.context.guard("read a gradient"), private.Quiet():
                    self.take_gradients([(owner, name, gradient)])

        self.takes_on_arrival = True
        trained = (entry for entry in index.parameters() if entry[2].requires_grad)
        self.context.hooks += [on_each_gradient(weight, partial(take, owner, name)) for owner, name, weight in trained]

    def close(self) -> None:
        self._applied.clear()
        skipped: set[int] = set()
        if not self.log.passes:  # with no backward pass, only a gradient made in untraced code is this step's
            skipped.update(key for key, gradient in self._old_gradients.items() if gradient() is not None)
        if self.position.after_backward and self._stepped_at == self.position.order:  # nothing has run since
            skipped |= self._just_seen
        if not self.log.stopped:
            self._look_again(self._of_the_model(self.context.index, lambda tensor: id(tensor) in skipped), final=True)

    def take_gradients(self, gradients: Owned) -> None:
        in_fp16, tallied = bool(self.log.passes and self.log.passes[-1].narrow_gradients), set()
        for (owner, _, gradient), seen in zip(gradients, self.watch(_as_gradients(gradients))):
            if seen is None or owner is None:
                continue
            self.log.parameter_gradients[owner].append(seen.reading)
            if in_fp16 and owner in self.log.layers and id(gradient) not in tallied:
                tallied.add(id(gradient))  # a tied parameter counts once
                self.context.tallier.add(local(gradient), self.log.parameter_tallies[owner], True, seen)  # type: ignore[arg-type]
        self.context.tallier.launch()  # before they are unscaled

    def record_leftover_gradients(self) -> None:
        for entries in self._applied.values():
            entries[:] = [entry for entry in entries if entry[2]() is entry[1].grad is not None]
            for _, parameter, _, readings in entries:
                if (seen := self.tracker.observe(parameter.grad)) is not None:  # type: ignore[arg-type]
                    readings.append(seen.reading)

    def _parameters_of(self, optimizer: Any) -> Owned:
        owner_of = self.context.index.owner_of
        return [
            (*(owner_of(parameter) or (None, f"param_groups[{number}]['params'][{at}]")), parameter)
            for number, group in enumerate(optimizer.param_groups)
            for at, parameter in enumerate(group["params"])
        ]

    def before_step(self, optimizer: Any, *call: Any) -> None:
        position = self.position
        # It may be a subclass's `step` that calls its parent's.
        if not position.on_our_thread() or self.context.stands_aside() or id(optimizer) in position.optimizers:
            return
        position.after_backward = True
        if not position.optimizers:  # one may step others
            self.log.updates.append(OptimizerStep(position.order, inf, least_eps(optimizer)))
        position.optimizers.append(id(optimizer))
        with self.context.guard("read the optimizer's state"), private.Quiet():
            parameters = self._parameters_of(optimizer)
            position.bad_setting = bad_setting(optimizer.param_groups)
            self._record_reapplied(optimizer, parameters)
            self._introduce_optimizer(optimizer, parameters)
            gradients = [(owner, name, grad) for owner, name, weight in parameters if (grad := weight.grad) is not None]
            if position.backward is not None:
                self.take_gradients(gradients)  # it steps inside backward, and then drops them
            else:
                unknown = [each for each in gradients if not self.tracker.knows_finite(each[2])]
                self.watch(self.tracker.doubtful(_as_gradients(unknown)))

    def _record_reapplied(self, optimizer: Any, parameters: Owned) -> None:
        held = {id(weight) for _, _, weight in parameters}
        for label, parameter, applied, readings in self._applied.pop(id(optimizer), ()):
            if readings and applied() is parameter.grad and id(parameter) in held:
                self.log.reapplied.append((label, readings))

    def _introduce_optimizer(self, optimizer: Any, parameters: Owned) -> None:
        """Tells the tracker about the optimizer's tensors that are not part of the model."""
        older = [(weight, Label("parameter", None, name)) for owner, name, weight in parameters if owner is None]
        older += _state_of(optimizer, parameters)
        for group in optimizer.param_groups:
            older += [(v, Label("setting", None, name)) for name, v in group.items() if isinstance(v, Tensor)]
        self.tracker.introduce(older)

    def after_step(self, optimizer: Any, *call: Any) -> None:
        if self.log.stopped or not self.position.on_our_thread() or id(optimizer) not in self.position.optimizers:
            return
        with self.context.guard("read the optimizer's update"), private.Quiet():
            parameters = self._parameters_of(optimizer)
            sample = islice((each for each in parameters if each[2].grad is not None), _LEFTOVER_SAMPLE)
            self._applied[id(optimizer)] = [
                (Label("gradient", owner, f"{name}.grad"), weight, weakref.ref(weight.grad), [])  # type: ignore[arg-type]
                for owner, name, weight in sample
            ]
            self._look_again([(weight, Label("parameter", owner, name)) for owner, name, weight in parameters])
            self._look_again(_state_of(optimizer, parameters), final=True)
            self._stepped_at = self.position.order
            self._just_seen = {id(tensor) for _, _, weight in parameters for tensor in (weight, weight.grad)}
        self.position.optimizers.remove(id(optimizer))
        if not self.position.optimizers:
            self.log.updates[-1] = self.log.updates[-1]._replace(end=self.position.order)
        self.position.bad_setting = None


def _as_gradients(gradients: Owned) -> Named:
    return [(gradient, Label("gradient", owner, f"{name}.grad")) for owner, name, gradient in gradients]


def _state_of(optimizer: Any, parameters: Owned) -> Named:
    return [
        (value, Label("state", owner, f"{name}.{key}"))
        for owner, name, parameter in parameters
        for key, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor) and key != "step"
    ]
