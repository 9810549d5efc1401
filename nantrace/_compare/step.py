"""Runs a step once, harmlessly, under a trace and onto a tape."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._data.findings import Findings
from .._data.record import Label
from .._rerun import Rerun, Step, trial_of
from .._torch import private
from .._torch.containers import tensors_in
from .._torch.model import ModelIndex, gradient_of
from .._torch.tensors import local
from .tape import HALF, Recorder, Window

_MOST_CALLS = 64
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
    losses: list[Taped] = field(default_factory=list)  # each multiplied by `factor`
    factor: float = 1.0
    outputs: list[Taped] = field(default_factory=list)  # if there is no loss
    gradients: dict[Label, Taped] = field(default_factory=dict)  # a tied parameter has one Taped for all its labels
    weights: list[Window] = field(default_factory=list)

    def record(self, rerun: Rerun, trace: Callable[..., Findings], stored: Stored) -> None:
        with private.Quiet():
            self.before = {label: self.recorder.window(t) for label, t in stored(rerun.index) if local(t) is t}
        self.found = trace(observer=self.recorder)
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


def take_step(step: Step, fp32_modules: list[str], scale: float | None, scaler: Any = None) -> Take:
    """The forward and backward passes."""
    take = Take()
    with trial_of(step, fp32_modules, scale) as trial, _noting_outputs(trial.rerun.index) as of_the_model:
        take.record(trial.rerun, partial(trial.trace, scaler=scaler), _half_weights_and_buffers)
        if take.found.origin is not None:
            return take
        results = trial.results
        if not results.losses:  # tokens and the like have no error to measure, but the scores behind them do
            floats = [output for output in results.outputs if output.is_floating_point()]
            take.outputs = [take.taped(output) for output in floats[:1] or of_the_model]
        take.losses, take.factor = list(map(take.taped, results.losses)), results.factor
        _tape_gradients(take, trial.rerun.index)
    if not take.gradients and not take.outputs:
        raise ValueError(
            "compare measures the gradient, and no parameter of the model got one. Return a loss that depends on "
            "trainable parameters, without torch.no_grad(), detach() or a backward pass of your own. Or return the "
            "model's outputs, to have those measured."
        )
    return take


def _tape_gradients(take: Take, index: ModelIndex) -> None:
    known: dict[int, Taped] = {}
    for label, parameter in parameters_in(index):
        if (gradient := gradient_of(parameter)) is not None:
            if id(parameter) not in known:
                known[id(parameter)] = take.taped(gradient)
                take.weights.append(take.taped(parameter).window)
            take.gradients[label] = known[id(parameter)]


@contextmanager
def _noting_outputs(index: ModelIndex) -> Iterator[list[Tensor]]:
    """The first float output of each of the model's first calls."""
    outputs: list[Tensor] = []

    def note(module: nn.Module, args: Any, result: Any) -> None:
        if len(outputs) < _MOST_CALLS:
            outputs.extend([tensor for tensor in tensors_in(result) if tensor.is_floating_point()][:1])

    with ExitStack() as undo:
        for root in index.roots().values():
            if not isinstance(root, torch.jit.ScriptModule):
                undo.enter_context(root.register_forward_hook(note))
        yield outputs
