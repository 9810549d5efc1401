"""Holds what a capture has gathered so far."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from ..._data.record import Absorption, Clipping, Event, Label, OptimizerStep
from ..._measure import Reading
from .sites import Call, Location

MAX_EVENTS = 200_000


@dataclass
class BackwardPass:
    """A backward pass that the user started."""

    order: int
    in_autocast: bool
    creates_graph: bool
    loss: Reading | None = None
    scales: list[Reading | float | None] = field(default_factory=list)  # one for each term of the loss
    seed: Reading | None = None  # the gradient that it began with, if there is no scaler
    narrow_gradients: list[Reading] = field(default_factory=list)
    end: float = inf  # the order of its last op

    def __post_init__(self) -> None:
        self.location = Location("backward", self.order + 1)  # stands for those of its ops, as a Call's does


class Exit(NamedTuple):
    """A value that may not be finite, and that was passed to Python or NumPy."""

    order: int
    seen: Any
    single: bool  # as one number
    call_stack: Any


class LayerLog:
    __slots__ = ("starts", "activations", "gradients", "tallies", "inner_peak", "matmul_peak", "any_peak")

    def __init__(self) -> None:
        self.starts: list[int] = []  # the sequence number at which each call began
        self.activations: list[Any] = []  # observations
        self.gradients: list[Reading] = []
        self.tallies: list[Any] = []
        self.inner_peak = self.matmul_peak = self.any_peak = 0.0


class FlowGraph(list[tuple[str | None, tuple[int, ...]]]):
    """A `record.Flow` that is still being built."""

    def add(self, module: str, parent: int | None) -> int:
        self.append((module, () if parent is None else (parent,)))
        return len(self) - 1

    def join_two(self, one: int, other: int) -> int:
        self.append((None, (one, other) if one < other else (other, one)))
        return len(self) - 1

    def join(self, flows: Iterable[int | None]) -> int | None:
        """Returns one node that stands for all of these nodes."""
        distinct = {flow for flow in flows if flow is not None}
        if len(distinct) < 2:
            return next(iter(distinct), None)
        self.append((None, tuple(sorted(distinct))))
        return len(self) - 1


class Log:
    def __init__(self) -> None:
        self.flow = FlowGraph()
        self.layers: dict[str, LayerLog] = {}
        # By owner, which need not have been called.
        self.parameter_gradients: defaultdict[str, list[Reading]] = defaultdict(list)
        self.parameter_tallies: defaultdict[str, list[Any]] = defaultdict(list)
        self.foreign_calls: list[Call] = []
        self.passes: list[BackwardPass] = []
        self.events: list[Event] = []
        self.watched: list[tuple[Label, Any, bool]] = []  # observations in which an inf or NaN would be harm
        self.exits: list[Exit] = []
        self.rows_are_samples = True  # until the first dimension of the input is seen to be something else
        self.updates: list[OptimizerStep] = []
        self.clippings: list[Clipping] = []
        self.absorptions: list[Absorption] = []
        self.reapplied: list[tuple[Label, list[Reading]]] = []  # gradients that an optimizer had applied before
        self.clipped_while_scaled: float | None = None  # the threshold, or 0 if that was not seen
        self.stopped: str | None = None
        self.device_failed = False  # one of our own calls met that, so the block itself may raise nothing

    def add_event(self, event: Event) -> int:
        self.events.append(event)
        if len(self.events) >= MAX_EVENTS:
            self.stop(f"{MAX_EVENTS:,} non-finite tensors")
        return len(self.events) - 1

    def stop(self, limit: str) -> None:
        self.stopped = self.stopped or f"recording stopped at the limit of {limit}; trace fewer steps in one block"
