"""What is known about the contents of each storage, and the graph of which module fed which."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from .._record import Flow, Label, Rounding, Site
from .meter import Held, Reading
from .tensors import Span, overlap

# Passed on by every op. The first three say which dtype CUDA autocast would give the value.
NARROW = 1  # comes from an op that runs in the low-precision format
WIDE = 2  # comes from an op that is kept in fp32
NEUTRAL = 4  # comes from an fp32 input or parameter
SCALED = 8  # descends from the loss that backward was called on
FLUSHED = 16  # a gradient that was seen to underflow upstream
WIDTH = NARROW | WIDE | NEUTRAL
INHERITED = WIDTH | SCALED | FLUSHED
# Facts about one value.
UNKNOWN = 32  # not all of the storage has been measured since something we cannot follow wrote to it
DIRTY = 64  # may hold an inf or NaN
LARGE = 128  # near or over the risk format's limit
EXTREME = 256  # large on purpose, as a mask is
TESTED = 512  # booleans that say where another tensor is non-finite
CLIPPED = 1024  # a gradient that was clipped while it was still scaled
NOTABLE = DIRTY | LARGE | TESTED

OUTSIDE, LITERAL, REMOTE, UNSEEN = (Label(role) for role in ("outside", "literal", "remote", "unseen"))


class Value(weakref.ref):
    """One version of one storage, and a weak reference to that storage. A write makes a new Value.

    `peak` bounds every element from above, and `reading`, if there is one, covers the whole storage. `dirt` lists
    the events behind any inf or NaN in it, each with the bytes that it may occupy. `source` explains an inf or
    NaN that no event does; for a storage older than the block, `labels` say more.
    """

    __slots__ = ("flags", "peak", "flow", "reading", "dirt", "source", "labels", "rounding", "held", "writer", "met")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.flags = 0
        self.peak = inf
        self.met = 0  # for a storage older than the block, when it was first read
        self.flow: int | None = None
        self.reading: Reading | None = None
        self.dirt: tuple[tuple[int, Span | None], ...] = ()
        self.source = UNSEEN
        self.labels: tuple[tuple[Span | None, Label], ...] = ()
        self.rounding: Rounding | None = None
        self.held: list[Held] | None = None
        self.writer: tuple[str, Callable[[], Site], int] | None = None  # phase, site and order of its op

    def label(self, span: Span | None) -> Label | None:
        return next((label for where, label in self.labels if _meet(span, where)), None)

    def events(self, span: Span | None) -> tuple[int, ...]:
        return tuple(event for event, where in self.dirt if _meet(span, where))


def _meet(a: Span | None, b: Span | None) -> bool:
    return a is None or b is None or overlap(a, b)


def is_kept_wide(flags: int) -> bool:
    """Type promotion makes fp32 of anything that an fp32 tensor went into."""
    return bool(flags & WIDE) or flags & WIDTH == NARROW | NEUTRAL


class Table:
    """Storage to Value. Keyed by `id`, which is reused, so each lookup checks the weak reference."""

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}

    def find(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        value = self.values.get(id(storage))
        if value is None or value() is not storage:
            value = self.values[id(storage)] = Value(storage)
            value.source = OUTSIDE
            value.flags = UNKNOWN
            if tensor.is_floating_point() and tensor.dim():
                value.flags |= NEUTRAL if tensor.element_size() > 2 else NARROW
        return value

    def replace(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        value = self.values[id(storage)] = Value(storage)
        return value


class FlowGraph:
    def __init__(self) -> None:
        self.nodes: list[tuple[str | None, tuple[int, ...]]] = []

    def add(self, module: str | None, parents: tuple[int, ...]) -> int:
        self.nodes.append((module, parents))
        return len(self.nodes) - 1

    def join(self, flows: Any) -> int | None:
        """One node that stands for all of these."""
        distinct = set(flows)
        distinct.discard(None)
        return self.add(None, tuple(sorted(distinct))) if len(distinct) > 1 else next(iter(distinct), None)

    def freeze(self) -> Flow:
        return tuple(self.nodes)
