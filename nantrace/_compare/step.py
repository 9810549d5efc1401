"""Runs a step once, harmlessly, under a trace and onto a tape."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .._data.findings import Findings
from .._data.record import Label
from .._rerun import Rerun, single_loss
from .._torch import private
from .._torch.model import Model, ModelIndex, gradient_of
from .._torch.tensors import local
from .tape import HALF, Recorder, Window

Stored = Callable[[ModelIndex], Iterable[tuple[Label, Tensor]]]


class Taped(NamedTuple):
    """A tensor that the step made: where it is on the tape, and what it held."""

    window: Window
    value: Tensor


@dataclass
class Take:
    """One recording. `before` and `after` hold the stored tensors that it wrote or replaced."""

    recorder: Recorder = field(default_factory=Recorder)
    found: Findings = field(init=False)
    before: dict[Label, Window] = field(default_factory=dict)
    after: dict[Label, Taped] = field(default_factory=dict)
    loss: Taped | None = None
    gradients: dict[Label, Taped] = field(default_factory=dict)  # a tied parameter has one Taped for all its labels
    weights: list[Window] = field(default_factory=list)

    def record(self, rerun: Rerun, run: Callable[[], object], stored: Stored, scaler: Any = None) -> None:
        with private.Quiet():
            self.before = {label: self.recorder.window(t) for label, t in stored(rerun.index) if local(t) is t}
        self.found = rerun.trace(run, scaler, observer=self.recorder)
        with private.Quiet():
            for label, tensor in stored(rerun.index):
                window = self.recorder.window(tensor)
                if local(tensor) is tensor and (window.slot.written or window.slot.start is None):
                    self.after[label] = Taped(window, tensor.detach().clone())

    def taped(self, tensor: Tensor) -> Taped:
        inner = tensor if tensor.is_sparse else local(tensor)
        if inner is None:
            raise TypeError(f"compare cannot read a {type(tensor).__name__}. Use a model with ordinary tensors.")
        with private.Quiet():
            return Taped(self.recorder.window(inner), inner.detach())


def parameters_in(index: ModelIndex) -> list[tuple[Label, Tensor]]:
    return [(Label("parameter", owner, name), parameter) for owner, name, parameter in index.parameters()]


def _half_weights_and_buffers(index: ModelIndex) -> list[tuple[Label, Tensor]]:
    weights = [(label, weight) for label, weight in parameters_in(index) if weight.dtype in HALF]
    return weights + [(label, buffer) for label, buffer in index.buffers() if buffer.is_floating_point()]


def take_step(compute_loss: Callable[[], Any], model: Model, scale: float | None, scaler: Any = None) -> Take:
    """The forward and backward passes."""
    take, losses = Take(), []
    with Rerun(model, [compute_loss]) as rerun:

        def step() -> None:
            losses.append(loss := single_loss(compute_loss()))
            if loss.requires_grad:
                rerun.backward(loss if scale is None else loss.float() * scale)

        take.record(rerun, step, _half_weights_and_buffers, scaler)
        if take.found.origin is not None:
            return take
        if not take.found.record.layers:
            raise ValueError("compute_loss never called the model. Pass the model that it runs, as model(x).")
        take.loss, known = take.taped(losses.pop()), {}
        for label, parameter in parameters_in(rerun.index):
            if (gradient := gradient_of(parameter)) is not None:
                if id(parameter) not in known:
                    known[id(parameter)] = take.taped(gradient)
                    take.weights.append(take.taped(parameter).window)
                take.gradients[label] = known[id(parameter)]
    if not take.gradients:
        raise ValueError(
            "compare measures the gradient, and no parameter of the model got one. Return a loss that depends on "
            "trainable parameters, without torch.no_grad(), detach() or a backward pass of your own."
        )
    return take
