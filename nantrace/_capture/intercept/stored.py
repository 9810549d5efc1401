"""Looks at what outlasts the step (weights, gradients, buffers, optimizer state) on entry, at updates and on exit."""

import weakref
from collections.abc import Container, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from ..._data.record import Label
from ..._measure import Reading
from ..._torch import private
from ..._torch.deepspeed import on_each_gradient, own_part
from ..._torch.model import ModelIndex, bad_setting, gradient_of
from ..._torch.tensors import local
from ..state import Context, Observation, Tracker

_LEFTOVER_SAMPLE = 4  # gradients checked for each optimizer
Named = list[tuple[Tensor, Label]]


class StoredState:
    def __init__(self, context: Context, tracker: Tracker) -> None:
        self.context, self.tracker, self.position, self.log = context, tracker, context.position, context.log
        self.takes_on_arrival = False
        self._stepped_at = -1  # the order at the last optimizer step
        self._just_seen: set[int] = set()
        self._old_gradients: dict[int, weakref.ref[Tensor]] = {}
        # For each optimizer, gradients that it has applied, and how each looked when a later backward pass began.
        self._applied: dict[int, list[tuple[Label, Tensor, weakref.ref[Tensor], list[Reading]]]] = {}

    def watch(self, named: Named, final: bool = False) -> list[Observation | None]:
        observations = self.tracker.observe_all(named)
        for (_, label), seen in zip(named, observations):
            if seen is not None and (seen.reading.counts or seen.reading.missing):  # bad, or not yet known
                self.log.watched.append((label, seen, final))
        return observations

    def _watch_all(self, named: Named, final: bool = False) -> None:
        self.watch(self.tracker.doubtful(named), final)

    def _of_the_model(self, index: ModelIndex, skipped: Container[int] = ()) -> Named:
        named = []
        for owner, name, parameter in index.parameters():
            if id(parameter) not in skipped:
                named.append((own_part(parameter), Label("parameter", owner, name)))
            if (gradient := gradient_of(parameter)) is not None and id(gradient) not in skipped:
                named.append((gradient, Label("gradient", owner, f"{name}.grad")))
        return named + [(buffer, label) for label, buffer in index.buffers()]

    def open(self, index: ModelIndex) -> None:
        named = self._of_the_model(index)
        self.tracker.introduce(named)
        self._old_gradients |= {id(tensor): weakref.ref(tensor) for tensor, label in named if label.role == "gradient"}

    def take_on_arrival(self, index: ModelIndex) -> None:
        """For gradients that are gone by the end of the backward pass."""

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
        if not self.log.passes:  # with no backward pass, only a gradient made out of our sight is this step's
            skipped.update(key for key, gradient in self._old_gradients.items() if gradient() is not None)
        if self.position.after_backward and self._stepped_at == self.position.order:  # nothing has run since
            skipped |= self._just_seen
        if not self.log.stopped:
            self._watch_all(self._of_the_model(self.context.index, skipped), final=True)

    def take_gradients(self, gradients: list[tuple[str | None, str, Tensor]]) -> None:
        in_fp16, tallied = bool(self.log.passes and self.log.passes[-1].narrow_gradients), set()
        named = [(gradient, Label("gradient", owner, f"{name}.grad")) for owner, name, gradient in gradients]
        for (owner, _, gradient), seen in zip(gradients, self.watch(named)):
            if seen is None or owner is None:
                continue
            self.log.parameter_gradients[owner].append(seen.reading)
            if in_fp16 and owner in self.log.layers and id(gradient) not in tallied:
                tallied.add(id(gradient))  # a tied parameter counts once
                self.context.tallier.add(local(gradient), self.log.parameter_tallies[owner], True, seen)  # type: ignore[arg-type]
        self.context.tallier.launch()  # before they are unscaled

    def note_leftover_gradients(self) -> None:
        for entries in self._applied.values():
            entries[:] = [entry for entry in entries if entry[2]() is entry[1].grad is not None]
            for _, parameter, _, readings in entries:
                if (seen := self.tracker.observe(parameter.grad)) is not None:  # type: ignore[arg-type]
                    readings.append(seen.reading)

    def _parameters_of(self, optimizer: Any) -> Iterator[tuple[str | None, str, Tensor, Named]]:
        """(owner, name, parameter, its state)"""
        for number, group in enumerate(optimizer.param_groups):
            for at, parameter in enumerate(group["params"]):
                owner, name = self.context.index.owner_of(parameter) or (
                    None,
                    f"param_groups[{number}]['params'][{at}]",
                )
                entries = optimizer.state.get(parameter, {}).items() if optimizer.state else ()
                kept = ((key, value) for key, value in entries if isinstance(value, Tensor) and key != "step")
                yield owner, name, parameter, [(value, Label("state", owner, f"{name}.{key}")) for key, value in kept]

    def before_step(self, optimizer: Any, *call: Any) -> None:
        position = self.position
        # It may be a subclass's `step` that calls its parent's.
        if not position.on_our_thread() or self.context.stands_aside() or id(optimizer) in position.optimizers:
            return
        position.after_backward = True
        position.optimizers.append(id(optimizer))
        with self.context.guard("read the optimizer's state"), private.Quiet():
            for label, parameter, applied, readings in self._applied.pop(id(optimizer), ()):
                if readings and applied() is parameter.grad:
                    self.log.reapplied.append((label, readings))
            older, gradients = [], []
            for owner, name, parameter, state in self._parameters_of(optimizer):
                older += [(parameter, Label("parameter", None, name)), *state] if owner is None else state
                if parameter.grad is not None:
                    gradients.append((owner, name, parameter.grad))
            position.bad_setting = bad_setting(optimizer)
            for group in optimizer.param_groups:
                older += [
                    (value, Label("setting", None, name)) for name, value in group.items() if isinstance(value, Tensor)
                ]
            self.tracker.introduce(older)
            if position.backward is not None:
                self.take_gradients(gradients)  # it steps inside backward, and then drops them
            else:
                self._watch_all([(grad, Label("gradient", owner, f"{name}.grad")) for owner, name, grad in gradients])

    def after_step(self, optimizer: Any, *call: Any) -> None:
        if self.log.stopped or not self.position.on_our_thread() or id(optimizer) not in self.position.optimizers:
            return
        self.position.optimizers.remove(id(optimizer))
        self.position.bad_setting = None
        with self.context.guard("read the optimizer's update"), private.Quiet():
            applied = self._applied[id(optimizer)] = []
            weights, states = [], []
            for owner, name, parameter, state in self._parameters_of(optimizer):
                weights.append((parameter, Label("parameter", owner, name)))
                states += state
                if len(applied) < _LEFTOVER_SAMPLE and parameter.grad is not None:
                    label = Label("gradient", owner, f"{name}.grad")
                    applied.append((label, parameter, weakref.ref(parameter.grad), []))
            self._watch_all(weights)
            self._watch_all(states, final=True)
            self._stepped_at = self.position.order
            self._just_seen = {id(tensor) for weight, _ in weights for tensor in (weight, weight.grad)}
