"""Holds what is known about the contents of each storage."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..._data.formats import is_narrow
from ..._data.record import Label, RoundedZero
from ..._data.signals import reraise_if_from_a_handler
from ..._measure import Reading
from ..._torch import opinfo
from ..._torch.tensors import PLAIN, Span, dtype_name, is_readable, overlap, span_of
from ..state import Location, Observation
from .rows import Rows

OUTSIDE, LITERAL, PYTHON, REMOTE, UNSEEN = map(Label, ("outside", "literal", "python", "remote", "unseen"))
_MOST_SHARED = 16  # events, the earliest


class Flag:
    """The flags of a Value. They are plain ints, because an enum's operators are too slow for every op."""

    # Passed on by every op. The first three say which dtype CUDA autocast would give the value.
    NARROW = opinfo.NARROW  # comes from an op that runs in the low-precision format
    WIDE = opinfo.WIDE  # comes from an op that is kept in fp32
    NEUTRAL = 4  # comes from an fp32 input or parameter
    SCALED = 8  # descends from the loss that backward was called on
    FLUSHED = 16  # a gradient that was seen to underflow upstream
    WIDTH = NARROW | WIDE | NEUTRAL
    # Facts about one value.
    UNKNOWN = 32  # not all of the storage has been measured since something we cannot follow wrote to it
    MAY_BE_BAD = 64  # may hold an inf or NaN
    LARGE = 128  # near or over the risk format's limit
    EXTREME = 256  # large on purpose, as a mask is
    TESTED = 512  # booleans that say where another tensor is non-finite
    CLIPPED = 1024  # a gradient that was clipped while it was still scaled
    SPREAD = 2048  # holds a NaN that has been followed far enough, and now goes on by flags alone
    FROM_FLOAT = 4096  # integers that were cast from floats, and so may be any index at all
    SUMMED = opinfo.SUMMED  # a total, which may be divided by a count
    SQUARED = opinfo.SQUARED  # a size, such as a square, or a total of sizes. That is no count.
    FROM_OUTPUTS = 1 << 14  # worked out from what the model returned
    TAINTED = 1 << 15  # integers or booleans worked out from a value that is not finite


class Value(weakref.ref):
    """One version of one storage, and a weak reference to that storage. A write makes a new Value."""

    __slots__ = ("flags", "peak", "flow", "reading", "writer", "rows", "__dict__")
    flags: int
    peak: float  # bounds every element from above
    flow: int | None
    reading: Reading | None  # covers the whole storage
    writer: Location | None
    rows: Rows | None  # None if it does not come from the batch

    # Most values keep these defaults.
    bad_parts: tuple[tuple[int, Span | None], ...] = ()  # the events behind its infs and NaNs, and the bytes of each
    source = UNSEEN  # explains an inf or NaN that no event does
    labels: tuple[tuple[Span | None, Label], ...] = ()
    cast_from: Label | None = None
    tested: tuple[Any, ...] = ()  # if it is tainted, observations of the values that were not finite
    rounding: RoundedZero | None = None
    after_step: Reading | None = None  # how an optimizer left it
    allocation: Location | None = None  # while parts of it may never have been written
    is_blank = False  # allocated, and nothing has written to it
    is_arriving = False  # on its way from a device, so that it cannot be read before the next fetch
    is_partly_older = False  # than the block, although an op has written to other parts
    met = 0  # for a storage older than the block, when it was first read
    # Only while ops that used it wait to be examined.
    of_views: tuple[Reading, ...] = ()  # readings whose kernels may not have been launched
    overwritten: tuple[Span | None, Value] | None = None  # where, and what it became
    saved: tuple[int, Tensor] | None = None  # a copy of its bytes from that offset on

    def label(self, span: Span | None) -> Label | None:
        return next((label for where, label in self.labels if overlap(span, where)), None)

    def events(self, span: Span | None) -> tuple[int, ...]:
        return tuple([event for event, where in self.bad_parts if span is None or overlap(span, where)])

    def mark_non_finite(self, reading: Reading, span: Span | None) -> None:
        """Marks a value that was assumed to be finite, after this reading showed that it is not."""
        self.flags, self.peak = self.flags | Flag.MAY_BE_BAD, inf
        self.reading = reading if span is None else None

    def readings(self) -> tuple[Reading, ...]:
        return (self.reading, *self.of_views) if self.reading else self.of_views

    def save(self, tensor: Tensor, span: Span | None) -> int:
        """Copies those bytes of the storage, and returns their number."""
        start, end = span or (0, None)
        self.saved = (start, tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[start:end].clone())
        return self.saved[1].nbytes

    def recover(self, view: Tensor) -> Tensor | None:
        """Returns that view of the storage with this version's contents, if they are still available."""
        value, span = self, span_of(view)
        if not view.numel():
            return view
        if self() is not view.untyped_storage() or not is_readable(view):
            return None
        while value.overwritten is not None and not overlap(span, value.overwritten[0]):
            value = value.overwritten[1]
        if value.overwritten is None:
            return view
        first, last = span or (0, view.nbytes)
        if value.saved is None or not value.saved[0] <= first <= last <= value.saved[0] + value.saved[1].nbytes:
            return None
        offset = (first - value.saved[0]) // view.element_size()
        return view.new_empty(0).set_(value.saved[1].untyped_storage(), offset, view.shape, view.stride())


@dataclass(slots=True)
class ObservedValue(Observation):
    value: Value
    reading: Reading
    span: Span | None
    flow: int | None

    def counts_for_risk(self) -> bool:
        flags = self.value.flags
        # Type promotion makes fp32 of anything that an fp32 tensor went into.
        kept_wide = flags & Flag.WIDE or flags & Flag.WIDTH == Flag.NARROW | Flag.NEUTRAL
        return not flags & Flag.EXTREME and (not kept_wide or is_narrow(dtype_name(self.reading.dtype)))

    def was_flushed(self) -> bool:
        return bool(self.value.flags & Flag.FLUSHED)


def flags_among(values: Iterable[Value]) -> int:
    """Returns the union of the values' flags."""
    flags = 0
    for value in values:
        flags |= value.flags
    return flags


def pass_on(operands: list[Value], output: Value, span: Span | None = None) -> None:
    """Gives an op's output the events of an operand whose NaN has spread.

    It ignores another operand's NaN. That may be harmless, while one that has spread is sure to do harm.
    """
    bad_parts: tuple[tuple[int, Span | None], ...] = ()
    for value in operands:
        if value.flags & Flag.SPREAD and value.bad_parts and value.bad_parts is not bad_parts:
            if not bad_parts and span is None and value.bad_parts[-1][1] is value.bad_parts[0][1] is None:
                bad_parts = value.bad_parts
            elif value.bad_parts != bad_parts:
                bad_parts = tuple(
                    (event, span) for event in sorted({e for e, _ in bad_parts + value.bad_parts})[:_MOST_SHARED]
                )
    output.flags, output.peak, output.bad_parts = output.flags | Flag.MAY_BE_BAD | Flag.SPREAD, inf, bad_parts


class ValueTable(dict[int, Value]):
    """Maps each storage to its Value. The key is an `id`, which is reused, so each lookup checks the weak reference."""

    def known(self, tensor: Tensor) -> Value | None:
        """Returns the Value of an ordinary tensor that has been seen before, without the cost of `local`."""
        try:
            storage = tensor.untyped_storage() if type(tensor) in PLAIN and not tensor.is_nested else None
        except RuntimeError as error:  # it is sparse, or wrapped by functorch
            reraise_if_from_a_handler(error)
            return None
        value = self.get(id(storage))
        return value if value is not None and storage is not None and value() is storage else None

    def find(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        value = self.get(id(storage))
        if value is None or value() is not storage:
            value = self.replace(tensor)
            value.source, value.flags = OUTSIDE, Flag.UNKNOWN
            if tensor.is_floating_point() and tensor.dim():
                value.flags |= Flag.NEUTRAL if tensor.element_size() > 2 else Flag.NARROW
        return value

    def replace(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        value = self[id(storage)] = Value(storage)
        value.flags, value.peak, value.flow, value.reading, value.writer, value.rows = 0, inf, None, None, None, None
        return value
