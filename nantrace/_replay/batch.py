"""Recomputes the data that one micro-batch of a bad step was given, without running any unit."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data.diagnosis import Origin
from .._data.failures import Attempt
from .._data.findings import Items
from .._rerun import drawing_from
from .._torch.randomness import RandomState
from .entries import UNITS, Entry, Outside, Role, Slot, behind, preparing_data
from .functions import traits_of
from .loaders import items_in
from .outline import Outline
from .player import Tensors
from .templates import tensors_within

_MAX_OTHERS = 64


class Batch(NamedTuple):
    """The data of one micro-batch.

    `args` and `kwargs` are those of the first unit. `others` is the rest of the data, such as the labels.
    """

    args: Any
    kwargs: Any
    others: list[Tensor]
    items: Items | None
    holds_the_origin: bool  # it was born while the data was being prepared
    bad_rows: tuple[int, ...]  # that were not finite before any unit had them, in data that came from the loader
    size: int  # how many rows it has
    slots: list[Slot]  # of all its tensors that have so many
    first: Entry | None  # the unit that was given `args` and `kwargs`

    def rows_of(self, origin: Origin) -> tuple[int, ...]:
        """Returns the rows that caused the failure. A trace tracks rows only from the model's input on."""
        count = len(self.items.indices) if self.items else 0
        if origin.samples:
            return origin.samples if max(origin.samples) < count else ()
        if origin.phase == "input" or (origin.phase == "forward" and self.holds_the_origin):
            return self.bad_rows if len(self.bad_rows) < count or count == 1 else ()
        return ()


def _micro_batches(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Splits the entries into micro-batches.

    Each ends with a backward pass, or where a module is called again after the script has read its result.
    """
    current: list[Entry] = []
    called: set[int] = set()
    is_over = False
    for entry in entries:
        if entry.role in UNITS and is_over and id(entry.unit) in called:
            yield current
            current, called, is_over = [], set(), False
        current.append(entry)
        if entry.role in UNITS:
            called.add(id(entry.unit))
        is_over = is_over or (bool(called) and entry.role in (Role.BACKWARD, Role.READS, Role.LOSS))
    yield current


def micro_batch_at(outline: Outline, order: int) -> int:
    """Returns how many backward passes of this segment had ended when a trace had reached `order`."""
    entries = outline.entries
    ends = (after.order for entry, after in zip(entries, entries[1:]) if entry.role is Role.BACKWARD)
    return sum(end < order for end in ends)


def batch_of(outline: Outline, order: int | None) -> Batch:
    """Returns the micro-batch that was running at `order` in a trace, or the last one if `order` is None."""
    entries = outline.to_play()
    preparing = preparing_data(entries)
    users = [e for e in _micro_batch(entries, order) if e not in preparing and e.role is not Role.BACKWARD]
    wanted = _data_used_by(users, preparing)
    first = _first_given_only_data(users, wanted)
    raw = _data_used_by(*_with_the_loss_code(entries, users, preparing, first))
    tensors = _prepare(behind(list(preparing), wanted), [*wanted, *raw])
    args, kwargs = (first and tensors.operands_of(first)) or ((), {})
    given = tensors_within((args, kwargs))
    data = {slot: value for slot in wanted if isinstance(value := tensors.values.get(slot), Tensor) and value.dim()}
    labels = (value for slot in dict.fromkeys(raw) if isinstance(value := tensors.values.get(slot), Tensor))
    others = [value for value in labels if value.dim() and id(value) not in set(map(id, given))][:_MAX_OTHERS]
    items, rows = _items_and_bad_rows(given, data, list(preparing))
    running = next((entry for entry in reversed(entries) if order is not None and entry.order < order), None)
    size = next((len(tensor) for tensor in given if tensor.dim() > 1), 0)
    slots = [slot for slot, value in data.items() if len(value) == size]
    return Batch(args, kwargs, others, items, running in preparing, rows, size, slots, first)


def _micro_batch(entries: list[Entry], order: int | None) -> list[Entry]:
    parts = list(_micro_batches(entries))
    begun = [part for part in parts if order is None or (part and part[0].order < order)]
    return begun[-1] if begun else parts[0]


def _data_used_by(users: list[Entry], preparing: dict[Entry, None]) -> list[Slot]:
    prepared = {slot for entry in preparing for slot in entry.results}
    used = (slot for entry in users for slot in entry.slots() if not _is_a_table(slot, entry))
    return [slot for slot in used if slot in prepared or type(slot) is Outside]


def _with_the_loss_code(
    entries: list[Entry], users: list[Entry], preparing: dict[Entry, None], first: Entry | None
) -> tuple[list[Entry], dict[Entry, None]]:
    """Counts pointwise calls on the labels, after the model's call, as a part of the loss and not of the data."""
    users, preparing = list(users), dict(preparing)
    used = {slot for entry in users for slot in entry.slots()}
    prepared_further: set[Slot | None] = set()
    for entry in reversed(entries[entries.index(first) :] if first else []):
        if entry not in preparing:
            continue
        is_last = not used.isdisjoint(entry.results) and prepared_further.isdisjoint(entry.results)
        if is_last and entry.role is Role.COMPUTES and traits_of(entry.function).is_pointwise:
            del preparing[entry]
            users.append(entry)
            used.update(entry.slots())
        else:
            prepared_further.update(entry.slots())
    order = {entry: at for at, entry in enumerate(entries)}
    return sorted(users, key=order.__getitem__), preparing


def _is_a_table(slot: Slot, entry: Entry) -> bool:
    """Returns whether the entry only looks up rows in the slot, by indices from the model.

    Such a slot may hold the whole dataset.
    """
    is_a_lookup = entry.role is Role.COMPUTES and traits_of(entry.function).looks_up
    return is_a_lookup and len(entry.slots()) > 1 and slot is entry.slots()[0]


def _first_given_only_data(users: list[Entry], data: list[Slot]) -> Entry | None:
    return next((entry for entry in users if entry.role in UNITS and set(entry.slots()) <= set(data)), None)


def _items_and_bad_rows(
    given: list[Tensor], data: dict[Slot, Tensor], preparing: list[Entry]
) -> tuple[Items | None, tuple[int, ...]]:
    lead = next((tensor for tensor in given if tensor.dim() > 1), None)  # whose rows a trace follows
    items = {id(value): _items_of(slot, value, preparing, data) for slot, value in data.items()}
    if (own := items.get(id(lead))) is None:
        return None, ()
    rows = {row for value in data.values() if items[id(value)] == own for row in _bad_rows(value)}
    return own, tuple(sorted(rows))


def _prepare(entries: list[Entry], wanted: list[Slot]) -> Tensors:
    tensors = Tensors(entries, wanted)
    for entry in entries:
        if (operands := tensors.operands_of(entry)) is None:
            continue
        before = RandomState(entry.random.sources if entry.random else {})
        with Attempt(), entry.modes.applied(), drawing_from(entry.random):  # it may have raised in the step too
            tensors.keep(entry, entry.function(*operands[0], **operands[1]))
        before.restore()
    for slot in wanted:
        if isinstance(slot, Outside) and slot.held() is not None:
            tensors.resolve(slot)
    return tensors


def _items_of(slot: Slot, value: Tensor, preparing: list[Entry], data: dict[Slot, Tensor]) -> Items | None:
    """Returns the value's dataset items, if it came from a loader's batch through calls that keep the row order."""
    entries = behind(preparing, [slot])
    sources = [each for each in (slot, *(s for entry in entries for s in entry.slots())) if isinstance(each, Outside)]
    for source in dict.fromkeys(sources):
        held = source.held()
        items = items_in(held, list(data.values())) if isinstance(held, Tensor) else None
        if items is not None:
            return items if len(value) == len(items.indices) and _keep_rows(entries, source) else None
    return None


def _keep_rows(entries: list[Entry], source: Slot) -> bool:
    descended: set[Slot | None] = {source}
    for entry in entries:
        if not descended.isdisjoint(entry.slots()):
            if not traits_of(entry.function).keeps_rows:
                return False
            descended.update(entry.results)
    return True


def _bad_rows(tensor: Tensor) -> list[int]:
    """Returns the rows that contain NaN or +inf. A -inf is usually a mask."""
    return torch.nonzero(~(tensor < torch.inf).reshape(len(tensor), -1).all(1)).flatten().tolist()
