"""Tracks where the rows of the batch are in each storage. Views need no tracking, because they share the storage."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..._torch.axes import axes_of
from ..._torch.opinfo import OpInfo


class Rows(NamedTuple):
    """The layout of the rows: the element at `at` in the storage belongs to row `(at - start) // stride % count`."""

    stride: int
    count: int  # type: ignore[assignment]
    start: int = 0


MIXED = Rows(0, 0)  # it comes from the batch, but its rows cannot be told


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    rows: Rows | None


def rows_of_input(tensor: Tensor) -> Rows:
    return Rows(tensor.stride(0), tensor.size(0), int(tensor.storage_offset())) if tensor.stride(0) else MIXED


def find_rows(view: Tensor, rows: Rows | None) -> tuple[int, int] | None:
    """Returns the view's dimension that runs through the rows, and how many consecutive indices belong to one row."""
    return _find(_Form(view.shape, view.stride(), int(view.storage_offset()), rows))


def _find(form: _Form) -> tuple[int, int] | None:
    if form.rows is None or form.rows is MIXED:
        return None
    stride, count, start = form.rows
    period = stride * count
    moving = [
        (step, size, dim)
        for dim, (size, step) in enumerate(zip(form.shape, form.strides))
        if size > 1 and step % period
    ]
    if not moving:
        return None
    *inner, (step, size, dim) = sorted(moving)
    reach = (form.offset - start) % period + sum(each * (length - 1) for each, length, _ in inner)
    whole = stride % step == 0 and size * step % period == 0 and reach < step
    return (dim, stride // step) if whole else None


def rows_after(op: OpInfo, args: Any, kwargs: Any, values: list[Any], result: Tensor) -> Rows:
    """Returns where the rows are in an op's result.

    `values` has an entry for each tensor among the arguments, of which at least one comes from the batch.
    """
    each = iter(values)
    key: list[Any] = []
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, Tensor):
            key.append(_form_of(arg, each))
        elif type(arg) is list:
            key.append(_List([_form_of(a, each) if isinstance(a, Tensor) else a for a in arg]))
        else:
            key.append(arg if type(arg) in (int, bool) and not op.pointwise else None)
    return _rows_after(op, tuple(key), tuple(kwargs) if kwargs else (), result.shape, result.stride())


def _form_of(tensor: Tensor, values: Iterator[Any]) -> tuple[Any, ...]:
    """Returns the fields of a _Form as a plain tuple, which is quicker to make."""
    rows = getattr(next(values, None), "rows", MIXED)
    return (tensor.shape, tensor.stride(), tensor.storage_offset(), rows) if rows else (tensor.shape, (), 0, None)


class _List(tuple[Any, ...]):
    """An argument that was a list."""


@functools.lru_cache(maxsize=4096)
def _rows_after(op: OpInfo, args: Any, keywords: tuple[str, ...], shape: Any, strides: tuple[int, ...]) -> Rows:
    named = dict(zip((*op.argument_names[: len(args) - len(keywords)], *keywords), args))
    shapes = {name: [_shape(a) for a in arg] if type(arg) is _List else _shape(arg) for name, arg in named.items()}
    axes, found, mixed = axes_of(op, shapes, shape), set(), set[int | None]()
    for name, arg in named.items():
        for form in (_Form(*each) for each in (arg if type(arg) is _List else [arg]) if type(each) is tuple):
            if form.rows is not None and name not in op.ignored:
                through, place = axes(name, form.shape), _find(form)
                if place is None:
                    mixed.update(dim for dim, step in zip(through, form.strides) if step)
                else:
                    found.add((through[place[0]], place[1], form.rows.count))
    if len(found) != 1:
        return MIXED
    ((dim, repeat, count),) = found
    return MIXED if dim is None or dim in mixed or not strides[dim] else Rows(strides[dim] * repeat, count)


def _shape(arg: Any) -> Any:
    return arg[0] if type(arg) is tuple else arg
