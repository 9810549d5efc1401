"""Runs a step once, without side effects, under a trace and onto a tape."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._data.findings import Findings
from .._data.record import Label
from .._rerun import Rerun, Rerunnable, trial_of
from .._torch import private
from .._torch.containers import tensors_in
from .._torch.model import ModelIndex, gradient_of
from .._torch.tensors import local
from .tape import HALF, TapeRecorder, View

_MOST_CALLS = 64
Stored = Callable[[ModelIndex], Iterable[tuple[Label, Tensor]]]


class Taped(NamedTuple):
    """A tensor that the step made: where it is on the tape, and what it held."""

    view: View
    value: Tensor


@dataclass
class Recording:
    """One recording. `before` and `after` hold the stored tensors that it wrote or replaced."""

    recorder: TapeRecorder = field(default_factory=TapeRecorder)
    found: Findings = field(init=False)
    before: dict[Label, View] = field(default_factory=dict)
    after: dict[Label, Taped] = field(default_factory=dict)
    losses: list[Taped] = field(default_factory=list)  # each multiplied by `factor`
    factor: float = 1.0
    outputs: list[Taped] = field(default_factory=list)  # if there is no loss
    gradients: dict[Label, Taped] = field(default_factory=dict)  # a tied parameter has one Taped for all its labels
    weights: list[View] = field(default_factory=list)

    def record(self, rerun: Rerun, trace: Callable[..., Findings], stored: Stored) -> None:
        with private.Quiet():
            self.before = {label: self.recorder.view(t) for label, t in stored(rerun.index) if local(t) is t}
        self.found = trace(observer=self.recorder)
        with private.Quiet():
            for label, tensor in stored(rerun.index):
                view = self.recorder.view(tensor)
                if local(tensor) is tensor and (view.memory.written or view.memory.start is None):
                    self.after[label] = Taped(view, tensor.detach().clone())

    def taped(self, tensor: Tensor) -> Taped:
        inner = tensor if tensor.is_sparse else local(tensor)
        if inner is None:
            raise TypeError(f"compare cannot read a {type(tensor).__name__}. Use a model with ordinary tensors.")
        with private.Quiet():
            return Taped(self.recorder.view(inner), inner.detach())


def parameters_in(index: ModelIndex) -> list[tuple[Label, Tensor]]:
    return [(Label("parameter", owner, name), parameter) for owner, name, parameter in index.parameters()]


def _half_weights_and_buffers(index: ModelIndex) -> list[tuple[Label, Tensor]]:
    weights = [(label, weight) for label, weight in parameters_in(index) if weight.dtype in HALF]
    return weights + [(label, buffer) for label, buffer in index.buffers() if buffer.is_floating_point()]


def record_step(step: Rerunnable, fp32_modules: list[str], scale: float | None, scaler: Any = None) -> Recording:
    """Records the forward and backward passes."""
    recording = Recording()
    with trial_of(step, fp32_modules, scale) as trial, _collecting_outputs(trial.rerun.index) as of_the_model:
        recording.record(trial.rerun, partial(trial.trace, scaler=scaler), _half_weights_and_buffers)
        if recording.found.origin is not None:
            return recording
        results = trial.results
        if not results.losses:  # tokens and the like have no error to measure, but the scores behind them do
            floats = [output for output in results.outputs if output.is_floating_point()]
            recording.outputs = [recording.taped(output) for output in floats[:1] or of_the_model]
        recording.losses, recording.factor = list(map(recording.taped, results.losses)), results.factor
        _tape_gradients(recording, trial.rerun.index)
    if not recording.gradients and not recording.outputs:
        raise ValueError(
            "compare measures the gradient, and no parameter of the model got one. Return a loss that depends on "
            "trainable parameters, without torch.no_grad(), detach() or a backward pass of your own. Or return the "
            "model's outputs, to have those measured."
        )
    return recording


def _tape_gradients(recording: Recording, index: ModelIndex) -> None:
    known: dict[int, Taped] = {}
    for label, parameter in parameters_in(index):
        if (gradient := gradient_of(parameter)) is not None:
            if id(parameter) not in known:
                known[id(parameter)] = recording.taped(gradient)
                recording.weights.append(recording.taped(parameter).view)
            recording.gradients[label] = known[id(parameter)]


@contextmanager
def _collecting_outputs(index: ModelIndex) -> Iterator[list[Tensor]]:
    """Collects the first float output of each of the model's first calls."""
    outputs: list[Tensor] = []

    def record(module: nn.Module, args: Any, result: Any) -> None:
        if len(outputs) < _MOST_CALLS:
            outputs.extend([tensor for tensor in tensors_in(result) if tensor.is_floating_point()][:1])

    with ExitStack() as undo:
        for root in index.roots().values():
            if not isinstance(root, torch.jit.ScriptModule):
                undo.enter_context(root.register_forward_hook(record))
        yield outputs
