"""The outline of a segment of a run: its entries, and which tensor each slot stands for.

A segment is usually one step. A long one is cut into several, so that memory stays bounded.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._hooks.events import in_rerun
from .._measure import Streams
from .._rerun import Modes
from .._torch import private
from .._torch.frames import CallStack, user_stack
from .._torch.model import is_parallel
from .._torch.randomness import RandomSources
from .._torch.tensors import plain_storage
from .entries import UNITS, Entry, Outside, Role, Slot, behind, preparing_data
from .state import ModuleState, survey
from .templates import template_of, tensors_within

# Past these it is cut where a loop comes round.
MAX_SIZE = 20_000  # entries and module calls
MAX_BYTES = 256 << 20  # of data
_OVERDUE = 4  # at so many times those, it is cut anywhere
CHEAP_BYTES = 256 << 10  # data that is copied wherever it is used
_MAX_COPY_ON_A_DEVICE = 16 << 20
_RANDOM_STATE_BYTES = 5 << 10
_SEGMENTS_SPANNED = 3
_BETWEEN = (Role.COMPUTES, Role.WRITES, Role.WRITES_A_WEIGHT, Role.COLLECTIVE)
_COMPUTED = Slot()  # in the table: the script made this tensor, but no entry that we still have tells how


class Outline:
    def __init__(self, model_around: Callable[[nn.Module], nn.Module]) -> None:
        self.number = 0
        self.earlier: list[Entry] = []  # of earlier segments: what went into tensors that are still in use
        self.random = RandomSources()
        self.model_around = model_around
        self.streams = Streams()  # on which `output_peaks` were taken
        self.clock: Callable[[], int] | None = None  # of a live trace
        self._slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._begin()

    def _begin(self) -> None:
        self.entries: list[Entry] = []
        self.state = ModuleState()
        self.called: dict[int, tuple[int, bool]] = {}  # by unit: its size, and whether it has code of the user's
        self.loose_weights: dict[int, Tensor] = {}  # those that calls were given as operands
        self.size = self.nbytes = 0
        self.bad_reads: list[CallStack] = []  # where the script met a unit's number that is not finite
        self.raised_at: list[CallStack] = []  # and an exception that may have come of one
        self.output_peaks: list[Tensor] = []  # of modules that ran with no gradient
        self.gap: str | None = None  # something that the script computed out of our sight
        self.obstacle: str | None = None  # why it must not be played
        self.changed_by_a_hook = False
        self.has_written_an_infinity = False  # into a weight, as a number: so it is a mask
        self._graph: Callable[[], Any] | None = None

    @property
    def is_full(self) -> bool:
        return self.size > MAX_SIZE or self.nbytes > MAX_BYTES

    @property
    def is_overdue(self) -> bool:
        return self.size > MAX_SIZE * _OVERDUE or self.nbytes > MAX_BYTES * _OVERDUE

    @property
    def awaits_backward(self) -> bool:
        """Whether the latest graph is still there, and no backward pass has run since it was made."""
        return self._graph is not None and self._graph() is not None

    @property
    def holds_a_model(self) -> bool:
        return bool(self.called) or len(preparing_data(self.earlier)) < len(self.earlier)

    def note_backward(self) -> None:
        self._graph = None

    def weights(self) -> list[Tensor]:
        found = {id(weight): weight for weight in self.state.parameters if weight is not None}
        return list((found | self.loose_weights).values())

    def trained_weights(self) -> list[Tensor]:
        return [weight for weight in self.weights() if weight.requires_grad]

    def slot_of(self, tensor: Tensor) -> Slot | None:
        """If an entry made it, or it has been given to one."""
        known = self._slots.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor and known[1] is not _COMPUTED else None

    def was_made_here(self, tensor: Any) -> bool:
        return type(self.slot_of(tensor)) is Slot

    def is_weight(self, tensor: Tensor) -> bool:
        """One that an optimizer may hold. A replay uses the tensor itself."""
        if isinstance(tensor, nn.Parameter):
            return True
        return tensor.requires_grad and tensor.is_leaf and self.slot_of(tensor) is None

    def alive(self) -> list[Tensor]:
        """The tensors that entries made, and that the script still holds."""
        made = (tensor() for tensor, slot in self._slots.values() if type(slot) is Slot and slot is not _COMPUTED)
        return [tensor for tensor in made if tensor is not None]

    def forget(self, tensor: Tensor, computed: bool) -> None:
        """It is about to change, or has, in a way that no entry tells."""
        if computed and not isinstance(tensor, nn.Parameter):  # a weak reference to one would break `swap_tensors`
            self._slots[id(tensor)] = (weakref.ref(tensor), _COMPUTED)
        else:
            self._slots.pop(id(tensor), None)

    def add(self, role: Role, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Entry:
        operands: list[Any] = []
        # A unit may change its data in place unseen. Between units, a large tensor's version tells of a change.
        copy_limit = MAX_BYTES if role in (*UNITS, Role.ARGUMENTS) else CHEAP_BYTES

        def replace(value: Any) -> Any:
            operands.append(self._stand_in(value, copy_limit))
            return operands[-1]

        held = self.nbytes
        arguments = (template_of(args, replace), template_of(kwargs, replace) if kwargs else {})
        entry = Entry(role, function, arguments, operands, Modes.now(), user_stack(sys._getframe(1)), self.number)
        entry.nbytes = self.nbytes - held
        if self.clock:
            entry.order = self.clock()
        self.entries.append(entry)
        self.size += 1
        return entry

    def _stand_in(self, value: Any, copy_limit: int) -> Any:
        if not isinstance(value, Tensor):
            return self._array(value) if _is_array(value) else value
        known = self._slots.get(id(value))
        slot = known[1] if known is not None and known[0]() is value else None
        if type(slot) is Slot and slot is not _COMPUTED:
            return slot
        if type(slot) is Outside and _still_serves(slot, value, copy_limit):
            return slot
        if slot is None and self.is_weight(value):
            self.loose_weights[id(value)] = value
            return value
        computed = slot is _COMPUTED or value.grad_fn is not None or (type(slot) is Outside and slot.is_computed)
        return self._from_outside(value, copy_limit, computed)

    def _from_outside(self, tensor: Tensor, copy_limit: int, computed: bool) -> Outside:
        nbytes, from_numpy = nbytes_of(tensor), _is_shared_with_numpy(tensor)
        if nbytes > MAX_BYTES:
            value, nbytes = None, 0
        elif _is_copied(tensor, copy_limit) or from_numpy:  # NumPy writes without raising the version
            value = _copy_of(tensor)
        else:
            value = tensor
        slot = Outside(value, tensor, computed)
        slot.from_numpy = from_numpy
        self.nbytes += nbytes
        self._slots[id(tensor)] = (weakref.ref(tensor), slot)
        return slot

    def _array(self, array: Any) -> Outside:
        if array.nbytes > MAX_BYTES:
            return Outside(None)
        self.nbytes += array.nbytes
        return Outside(array.copy())

    def follow_write(self, tensor: Tensor) -> None:
        """An entry has written to it, and will do the same to its copy."""
        slot = self.slot_of(tensor)
        if type(slot) is Outside and slot.is_copy:
            slot.version = private.version_of(tensor)

    def name_results(self, entry: Entry, tensors: list[Tensor], weight: Tensor | None = None) -> None:
        """Some may be views of that `weight`."""
        if entry.segment != self.number:  # it held an update
            return
        storage = None if weight is None else plain_storage(weight)
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                entry.results.append(None)
                continue
            slot = Slot(storage is not None and plain_storage(tensor) is storage)
            entry.results.append(slot)
            self._slots[id(tensor)] = (weakref.ref(tensor), slot)
            if tensor.requires_grad and (entry.unit is not None or not self.awaits_backward):
                self._graph = _while_graph_lives(tensor)

    def enter_unit(self, entry: Entry, unit: object, modules: list[nn.Module]) -> None:
        """Note what the unit begins with."""
        if id(unit) not in self.called:
            self.called[id(unit)] = survey(modules) if entry.role is Role.MODULE else (survey(modules)[0], True)
            with private.unobserved():
                for module in modules:
                    self.state.save(self.model_around(module))
        entry.unit, entry.modules = unit, modules
        size, is_foreign = self.called[id(unit)]
        entry.size += size
        self.size += size
        entry.random = self.random.save(of_python=is_foreign)
        self.nbytes += _RANDOM_STATE_BYTES

    def start_afresh(self) -> None:
        """Data from outside may have been changed by now, in ways that its version does not show."""
        if self.entries:
            self._slots = {key: known for key, known in self._slots.items() if type(known[1]) is not Outside}

    def cut(self, keep: Callable[[Tensor], bool] | None) -> None:
        """Begin a new segment. Of the tensors still in use, those that `keep` accepts can go on being played."""
        kept = {id(tensor): tensor for tensor in self.alive() if keep(tensor)} if keep else {}
        slots = {key: self._slots[key] for key in kept}
        wanted = [slot for _, slot in slots.values()]
        self.earlier = _playable(self._latest(behind([*self.earlier, *self.entries], wanted)))
        made = {slot for entry in self.earlier for slot in entry.results}
        self._slots = {key: (tensor, slot if slot in made else _COMPUTED) for key, (tensor, slot) in slots.items()}
        self.number += 1
        graph = self._graph
        self._begin()
        self._graph = graph if keep else None

    def _latest(self, entries: list[Entry]) -> list[Entry]:
        """As many as fit in half of the bounds."""
        size = nbytes = count = 0
        for entry in reversed(entries):
            size, nbytes = size + entry.size, nbytes + entry.nbytes
            if size > MAX_SIZE // 2 or nbytes > MAX_BYTES // 2 or entry.segment <= self.number - _SEGMENTS_SPANNED:
                break
            count += 1
        return entries[len(entries) - count :]

    def to_play(self) -> list[Entry]:
        """This segment's entries, after those of earlier ones that its units, backward passes and reads need."""
        needed = (slot for entry in self.entries if entry.role not in _BETWEEN for slot in entry.slots())
        earlier = [entry for entry in behind([*self.earlier, *self.entries], needed) if entry.segment != self.number]
        return _playable([*earlier, *self.entries])

    def evaluation(self) -> list[Entry]:
        """Less the backward passes, and the units that lead to them."""
        entries = self.to_play()
        passes = [entry for entry in entries if entry.role is Role.BACKWARD]
        trained = {e for e in behind(entries, (slot for each in passes for slot in each.slots())) if e.role in UNITS}
        return _playable([entry for entry in entries if entry not in trained and entry.role is not Role.BACKWARD])

    def has_lost_a_unit(self) -> bool:
        """Whether one cannot be played, since its data is gone."""
        playable = set(self.to_play())
        return any(entry not in playable for entry in self.entries if entry.role in (*UNITS, Role.BACKWARD))

    def comes_from_a_unit(self, entry: Entry) -> bool:
        """Or may do. The best score so far begins as an inf, and that is nothing to look into."""
        entries = [*behind([*self.earlier, *self.entries], entry.slots()), entry]
        from_outside = (slot for each in entries for slot in each.slots() if isinstance(slot, Outside))
        return any(each.role in UNITS for each in entries) or any(slot.is_computed for slot in from_outside)

    def take_back(self, entry: Entry) -> None:
        if self.entries and self.entries[-1] is entry:
            self.entries.pop()

    def let_go_of(self, tensor: Tensor) -> None:
        """Of every weak reference to it. The entries hold those too, so all of them go."""
        if id(tensor) in self._slots:
            self.cut(None)
            self.gap = "it swapped two tensors"

    def forget_earlier(self) -> None:
        """Releases the model, just after a cut. Entries that only prepare data are kept, for the next model."""
        self.earlier = list(preparing_data(self.earlier))
        made = {slot for entry in (*self.earlier, *self.entries) for slot in entry.results}
        lost = {key: tensor for key, (tensor, slot) in self._slots.items() if type(slot) is Slot and slot not in made}
        self._slots.update({key: (tensor, _COMPUTED) for key, tensor in lost.items()})

    def is_distributed(self) -> bool:
        return any(map(is_parallel, self.state.modules.values()))

    def has_a_collective(self) -> bool:
        return any(entry.role is Role.COLLECTIVE for entry in self.entries)

    def holds_tensors(self, value: Any) -> bool:
        return any(map(self.was_made_here, tensors_within(value)))


def _playable(entries: list[Entry]) -> list[Entry]:
    """Less those that need a tensor which none of them makes, or data that is gone."""
    made: set[Slot | None] = set()
    playable = []
    for entry in entries:
        if all(slot.held() is not None if isinstance(slot, Outside) else slot in made for slot in entry.slots()):
            made.update(entry.results)
            playable.append(entry)
    return playable


class ExpectedBackward:
    """A loss whose backward pass is started out of the recorder's sight. That is noted when it reaches the loss."""

    def __init__(self, outline: Outline, loss: Tensor, on_arrival: Callable[[], None]) -> None:
        self.entry = outline.add(Role.LOSS, _nothing, (loss,), {})
        self.value = self.entry.expected = _copy_of(loss)  # `loss /= n` would change it
        self.backward: Entry | None = None
        self._outline, self._on_arrival = outline, on_arrival
        this = weakref.ref(self)  # the user's graph must keep nothing of ours alive

        def hook(gradient: Tensor) -> None:
            if (expected := this()) is not None:
                expected._arrive(gradient)

        self._hook = weakref.ref(hook)
        if loss.requires_grad:
            loss.register_hook(hook)

    @property
    def has_arrived(self) -> bool:
        return self.backward is not None

    @property
    def is_awaited(self) -> bool:
        return self.backward is None and self._hook() is not None

    @property
    def is_dropped(self) -> bool:
        """No backward pass can reach it any more."""
        return self.backward is None and self._hook() is None

    def _arrive(self, gradient: Tensor) -> None:
        if in_rerun():
            return
        operands, modes = [self.entry.operands[0], Outside(_copy_of(gradient))], Modes(False, False, {}, None)
        arguments: Any = (tuple(operands), {})
        outline = self._outline
        entry = Entry(Role.BACKWARD, backward_from, arguments, operands, modes, self.entry.call_stack, outline.number)
        entry.order = outline.clock() if outline.clock else 0
        outline.entries.append(entry)
        self.backward = entry
        self._on_arrival()


def backward_from(loss: Tensor, gradient: Tensor, retain_graph: bool = False) -> None:
    torch.autograd.backward(loss, gradient, retain_graph)


def _nothing(*args: Any) -> None:
    pass


class _Token:
    """Lives as long as the autograd node that holds it."""


def _while_graph_lives(tensor: Tensor) -> Callable[[], Any] | None:
    node: Any = tensor.grad_fn
    return None if node is None else weakref.ref(node.metadata.setdefault("nantrace", _Token()))


def _is_copied(tensor: Tensor, copy_limit: int) -> bool:
    """A device may be all but full, and our copy must not be what the step runs out of memory for."""
    return nbytes_of(tensor) <= (copy_limit if tensor.is_cpu else min(copy_limit, _MAX_COPY_ON_A_DEVICE))


def _still_serves(slot: Outside, tensor: Tensor, copy_limit: int) -> bool:
    if slot.from_numpy or slot.version != private.version_of(tensor):
        return False
    return slot.is_copy or not _is_copied(tensor, copy_limit)


def _copy_of(tensor: Tensor) -> Tensor:
    with private.unobserved(tensor):
        return tensor.detach().clone()


def nbytes_of(value: Any) -> int:
    """Of a tensor or an array. A sparse tensor counts as small."""
    if not isinstance(value, Tensor):
        return int(value.nbytes) if _is_array(value) else 0
    return value.numel() * value.element_size() if value.layout is torch.strided else 0


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is getattr(numpy, "ndarray", None)


def _is_shared_with_numpy(tensor: Tensor) -> bool:
    """Torch then marks its memory as of fixed size, as it does a loader's shared memory."""
    storage = plain_storage(tensor) if tensor.is_cpu else None
    return storage is not None and not storage.resizable() and not storage.is_shared()
