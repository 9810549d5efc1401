"""Where the step is right now, and what has been gathered so far. All the parts of a capture share one State."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from .._formats import NEAR, format_of
from .._record import Absorption, Event, Label
from .meter import Meter, Reading
from .model import ModelIndex
from .sites import Call
from .values import FlowGraph

MAX_OPS = 1_000_000
MAX_EVENTS = 200_000


class Look(Protocol):
    """A tensor as it was at one moment. Its questions can be answered once the meter has fetched."""

    reading: Reading

    @property
    def flow(self) -> int | None: ...

    def counts_for_risk(self) -> bool: ...

    def was_flushed(self) -> bool: ...


class Tracker(Protocol):
    """Follows values through the step: op by op, or from one module boundary to the next."""

    def introduce(self, named: list[tuple[Tensor, Label]]) -> None:
        """These tensors were there before the step touched them."""

    def doubtful(self, named: list[tuple[Tensor, Label]]) -> list[tuple[Tensor, Label]]:
        """Leave out those that are cheaply known to be finite."""

    def enter(self, call: Call, args: Any, kwargs: Any) -> None: ...

    def leave(self, call: Call, outputs: list[Tensor]) -> list[Look | None]: ...

    def look(self, tensor: Tensor, label: Label | None = None) -> Look | None: ...

    def look_at_gradient(self, gradient: Tensor, output: Look) -> Look | None: ...

    def start_backward(self, roots: Any, gradients: Any) -> None: ...

    def end_backward(self) -> None: ...

    def settle(self) -> None:
        """Fetch whatever is still on a device, and let go of every tensor."""

    def events(self, look: Any) -> tuple[int, ...]: ...


@dataclass
class Backward:
    """One backward pass that the user started."""

    order: int
    in_autocast: bool
    creates_graph: bool
    loss: Reading | None = None
    scales: list[Reading | float | None] = field(default_factory=list)  # one for each term of the loss
    seed: Reading | None = None  # the gradient that it began with, if there is no scaler
    narrow_gradients: list[Reading] = field(default_factory=list)


class LayerLog:
    __slots__ = ("starts", "activations", "gradients", "tallies", "inner_peak", "matmul_peak", "any_peak")

    def __init__(self) -> None:
        self.starts: list[int] = []  # the sequence number at which each call began
        self.activations: list[Look] = []
        self.gradients: list[Reading] = []
        self.tallies: list[Any] = []
        self.inner_peak = self.matmul_peak = self.any_peak = 0.0


class State:
    def __init__(self, index: ModelIndex, dtype: str, floor: float | None = None) -> None:
        """Values inside a module are followed once they pass `floor`; by default, once they are near the limit."""
        self.index = index
        self.dtype = dtype
        self.near = format_of(dtype).largest / NEAR
        self.floor = floor or self.near
        self.meter = Meter()
        self.flow = FlowGraph()

        self.order = 0
        self.call: Call | None = None
        self.backward: Backward | None = None
        self.creates_graph = False
        self.after_backward = False
        self.in_optimizer = 0
        self.other_threads = False  # part of the model ran on a thread that is not traced
        self.stopped: str | None = None

        self.layers: dict[str, LayerLog] = {}
        self.parameter_gradients: dict[str, list[Reading]] = {}
        self.parameter_tallies: dict[str, list[Any]] = {}
        self.parameters: dict[str, list[tuple[Any, Any]]] = {}  # names, and whatever holds their first reading
        self.passes: list[Backward] = []
        self.events: list[Event] = []
        self.watched: list[tuple[Label, Look, bool]] = []  # tensors where an inf or NaN would be harm
        self.absorptions: list[Absorption] = []
        self.clipped_while_scaled: float | None = None  # the threshold, or 0 if that was not seen
        self.clip_threshold = 0.0
        self.unseen: dict[str, None] = {}
        self.handles: list[Any] = []  # hooks to remove

    def add_event(self, event: Event) -> int:
        self.events.append(event)
        if len(self.events) >= MAX_EVENTS:
            self.stop(f"{MAX_EVENTS:,} non-finite tensors")
        return len(self.events) - 1

    def all_finite(self) -> bool:
        """If so there is no origin, and that is known without any analysis."""
        return not any(look.reading.counts for _, look, _ in self.watched)

    def stop(self, limit: str) -> None:
        self.stopped = self.stopped or f"recording stopped at the limit of {limit}; trace fewer steps in one block"

    def could_not(self, what: str, error: BaseException) -> None:
        """A failure of ours costs a note in the report, never the user's step."""
        reason = str(error).partition("\n")[0][:80]
        if len(self.unseen) < 20:
            self.unseen[f"could not {what} ({type(error).__name__}: {reason})"] = None
