"""Defines the context that each part of a capture gets, and the interface of a tracker."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._data.failures import Guard
from ..._data.record import Label
from ..._measure import Meter, Reading, Tallier
from ..._torch.devices import is_capturing, is_device_failure
from ..._torch.model import ModelIndex
from .log import Log
from .position import Position
from .sites import Call


class _DeviceGuard(Guard):
    """A guard that does not count a full or failed device as an internal error."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log

    def is_ours(self, error: Exception) -> bool:
        if is_device_failure(error):
            self.log.device_failed = True
            self.log.stopped = self.log.stopped or "the device failed, and the last ops' statistics were lost with it"
            return False
        return not isinstance(error, torch.OutOfMemoryError)


class Context:
    """The shared state of a capture.

    Only interceptors move `position`. `log` only grows. Values are tracked closely once they pass `floor`.
    """

    def __init__(self, index: ModelIndex, floor: float) -> None:
        self.index, self.floor = index, floor
        self.position, self.log = Position(index), Log()
        self.meter, self.guard = Meter(), _DeviceGuard(self.log)
        self.tallier = Tallier(self.meter)
        self.hooks: list[Any] = []  # handles to remove

    def stands_aside(self) -> bool:
        if not self.log.stopped and is_capturing():
            self.log.stopped = "recording stopped where a CUDA graph was captured; trace a step before that"
        return bool(self.log.stopped)

    def fetch(self) -> None:
        self.tallier.launch()
        self.meter.fetch()


class Observation(Protocol):
    """A tensor as it was at one moment. Its questions can be answered once the meter has fetched."""

    reading: Reading
    flow: int | None

    def counts_for_risk(self) -> bool:
        return False

    def was_flushed(self) -> bool:
        return False


class Tracker(Protocol):
    """Tracks values through the step: op by op, or from one module boundary to the next."""

    def introduce(self, named: list[tuple[Tensor, Label]]) -> None:
        """Registers tensors that existed before the step used them."""

    def knows_finite(self, tensor: Tensor) -> bool:
        """Returns whether the tensor is known to be finite, without reading it."""
        return False

    def doubtful(self, named: list[tuple[Tensor, Label]]) -> list[tuple[Tensor, Label]]:
        """Returns the tensors, except those that one cheap check of them all shows to be finite."""
        return named

    def enter(self, call: Call, module: Any, args: Any, kwargs: Any) -> None: ...

    def leave(self, call: Call, outputs: list[Tensor]) -> list[Observation | None]: ...

    def leave_model(self, call: Call, result: Any, outputs: list[Tensor]) -> None:
        """Called after `leave`, for an outermost call."""
        return

    def meet_outsider(self, named: list[tuple[Tensor, Label]]) -> None:
        """Registers the weights of a module that is not part of the model."""
        return

    def observe(self, tensor: Tensor, label: Label | None = None) -> Observation | None: ...

    def observe_all(self, named: list[tuple[Tensor, Label]], again: bool = False) -> list[Observation | None]:
        """Observes the tensors, with shared kernels on a device.

        `again` means that an untraced kernel may have written.
        """

    def observe_gradient(self, gradient: Tensor, output: Observation | None) -> Observation | None: ...

    def start_backward(self, gradients: list[Tensor]) -> None:
        """Called with the gradients that the backward pass begins with."""
        return

    def end_backward(self) -> None:
        """Called when the backward pass ends. The optimizer may now overwrite the gradients and the weights."""
        return

    def settle(self) -> None:
        """Fetches whatever is still on a device, and releases every tensor."""

    def events(self, observation: Any) -> tuple[int, ...]: ...


class Leaving(NamedTuple):
    """A tensor that Python is reading."""

    seen: Observation | None  # if it is a float that may not be finite
    doubtful: bool  # it may be that, or have been worked out from one
    from_outputs: bool
    evidence: Callable[[], list[Any]]  # after a fetch, the non-finite observations behind it


class ValueTracker(Tracker, Protocol):
    """A tracker that also knows each tensor between the module boundaries."""

    def leave_torch(self, tensor: Tensor, shared: bool) -> Leaving:
        """Called when Python reads a tensor. `shared` means that NumPy has its memory now, and may write to it."""

    def is_doubtful(self, tensor: Tensor) -> bool: ...

    def unused_losses(self) -> list[Observation]:
        """Returns the non-finite scalars that come from the model's outputs and have had no backward pass."""

    def catch_up(self) -> None:
        """Examines every op so far."""
