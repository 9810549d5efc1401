"""Runs one trial of a step, with chosen fp32 modules, loss scale and random numbers.

`find_fix` and `compare` both consist of trials, whether the step is a user's function or an outline.
"""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from .._capture import Capture
from .._data import signals
from .._data.findings import Findings
from .._torch import private
from .._torch.containers import tensors_in
from .._torch.frames import CallStack
from .._torch.model import Model
from .cpu_matmuls import faster_cpu_matmuls
from .fp32 import keep_fp32
from .isolation import Rerun

QUIET_SECONDS, BETWEEN_LINES = 5.0, 2.0


@dataclass
class Results:
    """The results of one run of a step: its losses, each multiplied by `factor`, or its outputs if it has no loss."""

    losses: list[Tensor] = field(default_factory=list)
    factor: float = 1.0
    outputs: list[Tensor] = field(default_factory=list)

    def loss(self) -> float | None:
        return math.fsum(map(float, self.losses)) / self.factor if self.losses else None


class Rerunnable(Protocol):
    """Forward and backward passes that can be run again."""

    model: Model

    def rerun(self, draw: int = 0, more: Iterable[Any] = ()) -> Rerun:
        """Returns a rerun for this step. `more` are further objects whose state it restores."""

    def prepare(self, rerun: Rerun, scale: float | None, results: Results) -> Callable[[Capture], None]:
        """Returns a function that runs the step at that loss scale, and fills in `results`."""


def loss_in(result: Any) -> Tensor | None:
    """Returns the loss in a result: the result itself, its `loss` entry, or its first tensor, preferring scalars."""
    if isinstance(result, Tensor):
        return result
    named = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    if isinstance(named, Tensor):
        return named
    tensors = [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]
    return min(tensors, key=lambda tensor: (not tensor.requires_grad, tensor.numel() != 1), default=None)


class FunctionStep:
    """A step given as a user's function, which returns a loss or a model's outputs."""

    def __init__(self, function: Any, model: Model, caller: str) -> None:
        if not callable(function) or isinstance(function, nn.Module):
            raise TypeError(
                f"compute_loss must be a function of no arguments, not a {type(function).__name__}. "
                f"Write {caller}(lambda: criterion(model(x), y), model)."
            )
        self.function, self.model = function, model

    def rerun(self, draw: int = 0, more: Iterable[Any] = ()) -> Rerun:
        return Rerun(self.model, [self.function, *more], draw=draw)

    def prepare(self, rerun: Rerun, scale: float | None, results: Results) -> Callable[[Capture], None]:
        def run(capture: Capture) -> None:
            returned = self.function()
            loss = loss_in(returned)
            if loss is None or loss.numel() != 1 or not loss.is_floating_point():
                results.outputs = _outputs_in(returned)
                return
            results.losses.append(loss.detach())
            if loss.requires_grad:
                rerun.backward(loss if scale is None else loss.float() * scale)

        return run


def _outputs_in(returned: Any) -> list[Tensor]:
    if not (tensors := tensors_in(returned)):
        raise TypeError(
            "compute_loss must return a tensor: the loss, or the model's outputs. "
            f"It returned a {type(returned).__name__} with none in it."
        )
    return [tensor.detach() for tensor in tensors]


class Trial:
    def __init__(self, step: Rerunnable, rerun: Rerun, scale: float | None) -> None:
        self.rerun, self.results = rerun, Results()
        self._capture: Capture | None = None
        self._run = step.prepare(rerun, scale, self.results)

    def call_stack(self) -> CallStack:
        """Returns where the running step is in the user's code, also when an outline is replayed in its place."""
        return None if self._capture is None else self._capture.context.position.here()

    def trace(
        self,
        then: Callable[[], None] = lambda: None,
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
        **options: Any,
    ) -> Findings:
        """Traces the step inside `around()`, followed by `then`. The options are those of Capture."""

        def run(capture: Capture) -> None:
            self._capture = capture
            try:
                with around():
                    self._run(capture)
            finally:
                self._capture = None
            then()

        found = self.rerun.trace(run, **options)
        if not found.record.layers and not found.culprits and not self.rerun.hosted:
            raise ValueError("compute_loss never called the model. Pass the model that it runs, as model(x).")
        return found


@contextmanager
def trial_of(
    step: Rerunnable, fp32_modules: list[str] | None, scale: float | None, draw: int = 0, more: Iterable[Any] = ()
) -> Iterator[Trial]:
    """Sets up a trial, and restores everything at the end. If `fp32_modules` is None, everything is in fp32."""
    with step.rerun(draw, more) as rerun, ExitStack() as undo:
        trial = Trial(step, rerun, scale)
        if fp32_modules is None:
            fp32_modules = list(rerun.index.roots())
            undo.enter_context(private.no_autocast_at_all())
        undo.enter_context(keep_fp32(step.model, fp32_modules))
        if draw:  # the step's own draw, from which a proof quotes its loss, keeps the real kernels
            undo.enter_context(faster_cpu_matmuls(rerun.index))
        yield trial


class OutOfTime(Exception):
    """Raised when a search has reached its deadline."""


class Progress:
    """Counts the trials of a search, and prints progress lines once the search has taken a while."""

    def __init__(self, tool: str, is_shown: bool = True) -> None:
        self.tool, self.is_shown, self.count = tool, is_shown, 0
        self.deadline = math.inf  # on the clock of `time.monotonic`
        self._next_line = time.monotonic() + QUIET_SECONDS

    def tick(self, what: str) -> None:
        """Counts a trial that is about to start. It raises if the deadline has passed or a signal is waiting."""
        now = time.monotonic()
        if now > self.deadline:
            raise OutOfTime
        if signals.is_one_waiting():
            raise signals.SignalArrived
        self.count += 1
        if self.is_shown and now > self._next_line:
            self._next_line = now + BETWEEN_LINES
            print(f"{self.tool}: rerun {self.count} ({what})", file=sys.stderr)
