"""Defines the outline: the calls recorded in a segment of a run, and the tensor that each slot stands for.

A segment is usually one step. A long step is cut into several, so that memory stays bounded.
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
from .._torch.distributed import is_parallel
from .._torch.frames import CallStack, raw_stack, script_runner
from .._torch.randomness import RandomSources, RandomState
from .._torch.tensors import is_readable, plain_storage
from .entries import (
    UNITS,
    Entry,
    Made,
    Outside,
    Received,
    Role,
    Slot,
    Unseen,
    WeightView,
    behind,
    playable,
    preparing_data,
)
from .functions import traits_of
from .layout import Layouts
from .log import CallLog
from .state import ModuleState
from .templates import CONSTANTS, template_of, tensors_within

# Past these it is cut where a loop comes round.
MAX_SIZE = 20_000  # entries and module calls
MAX_BYTES = 256 << 20  # of data
_MAX_CALLS_WITHOUT_GRAPH = 1000  # so few are freed before the garbage collector counts them as long-lived
_OVERDUE = 4  # at so many times those, it is cut anywhere
CHEAP_BYTES = 256 << 10  # data that is copied wherever it is used
_MAX_COPY_ON_A_DEVICE = 16 << 20  # for all of a segment
_LARGER = 4  # than data that has been overwritten, and still its like
_RANDOM_STATE_BYTES = 5 << 10
_MOST_DATA = 16
_SEGMENTS_SPANNED = 3
_BETWEEN = (Role.COMPUTES, Role.WRITES, Role.WRITES_A_WEIGHT, Role.COLLECTIVE)
_CHOOSES_KERNELS = (*UNITS, Role.BACKWARD)
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_NO_KWARGS: dict[str, Any] = {}


class Outline:
    def __init__(self, model_around: Callable[[nn.Module], nn.Module]) -> None:
        self.random = RandomSources()
        self.layouts = Layouts()
        self.model_around = model_around
        self.streams = Streams()  # on which `output_peaks` were taken
        self.clock: Callable[[], int] | None = None  # of a live trace
        self.slots: dict[int, Slot] = {}  # by the tensor's id
        self.has_received = False  # tensors from another rank, in any segment
        self._last_frame = script_runner()
        self._earlier: list[CallLog] = []  # of the last segments: what went into tensors that are still in use
        self._inherited: dict[int, Slot] = {}  # those tensors, until one is used and `_earlier` is narrowed to them
        self._overwritten: dict[tuple[torch.dtype, int], int] = {}  # the most bytes, by dtype and dimensions
        self._begin()

    def _begin(self) -> None:
        self.log = CallLog()
        self.state = ModuleState(self.layouts)
        self.called: dict[int, tuple[int, bool]] = {}  # by unit: its size, and whether it has code of the user's
        self.trained: dict[int, tuple[object, list[nn.Module]]] = {}  # the units that ran with gradients
        self.loose_weights: dict[int, Tensor] = {}  # those that calls were given as operands
        self.inner_calls = self.nbytes = self._bytes_on_devices = 0
        self.most_entries = MAX_SIZE * _OVERDUE  # past which it is overdue
        self.bad_reads: list[CallStack] = []  # where the script met a unit's number that is not finite
        self.raised_at: list[CallStack] = []  # and an exception that may have come of one
        self.output_peaks: list[Tensor] = []  # of modules that ran with no gradient
        self.gap: str | None = None  # something that the script computed in untraced code
        self.obstacle: str | None = None  # why it must not be played
        self.changed_by_a_hook = False
        self.has_written_an_infinity = False  # into a weight, as a number: so it is a mask
        self.has_made_a_graph = False
        self.graph: Callable[[], Any] | None = None
        self.new_data: list[Outside] = []  # since the metrics last took them
        self._not_copied: list[Outside] = []

    @property
    def entries(self) -> list[Entry]:
        return self.log.entries()

    @property
    def is_full(self) -> bool:
        if self.log.count > _MAX_CALLS_WITHOUT_GRAPH and not self.has_made_a_graph:
            return True
        return self.log.count + self.inner_calls > MAX_SIZE or self.nbytes > MAX_BYTES

    @property
    def awaits_backward(self) -> bool:
        """Returns whether the latest graph is still there, and no backward pass has run since it was made."""
        return self.graph is not None and self.graph() is not None

    @property
    def holds_a_model(self) -> bool:
        return bool(self.called) or len(preparing_data(self.earlier)) < len(self.earlier)

    def weights(self) -> list[Tensor]:
        found = {id(weight): weight for weight in self.state.parameters()}
        return list((found | self.loose_weights).values())

    def trained_weights(self) -> list[Tensor]:
        return [weight for weight in self.weights() if weight.requires_grad]

    # Slots

    def _slot_in_the_table(self, tensor: Any) -> Slot | None:
        if (inherited := self._inherited.get(id(tensor))) is not None and inherited() is tensor:
            self._take_over_inherited()
        slot = self.slots.get(id(tensor))
        return slot if slot is not None and slot() is tensor else None

    def slot_of(self, tensor: Tensor) -> Slot | None:
        """Returns the tensor's slot, if an entry made the tensor or received it."""
        slot = self._slot_in_the_table(tensor)
        return None if isinstance(slot, Unseen) else slot

    def was_made_here(self, tensor: Any) -> bool:
        return isinstance(self._slot_in_the_table(tensor), Made)

    def is_or_views_a_weight(self, value: Any) -> bool:
        """Returns whether the value is a weight or a view of one.

        A weight is a tensor that an optimizer may hold. A replay uses that tensor itself.
        """
        if isinstance(value, nn.Parameter):
            return True
        if not isinstance(value, Tensor):
            return False
        slot = self.slot_of(value)
        return value.requires_grad and value.is_leaf if slot is None else type(slot) is WeightView

    def alive(self) -> list[Tensor]:
        """Returns the tensors that entries made, and that the script still holds."""
        return [tensor for tensor, _ in self._alive()]

    def _alive(self) -> list[tuple[Tensor, Slot]]:
        slots = (*self._inherited.values(), *self.slots.values())
        return [(tensor, slot) for slot in slots if (tensor := slot()) is not None and isinstance(slot, Made)]

    def forget(self, tensor: Tensor, computed: bool) -> None:
        """Drops the tensor's slot, because the tensor changes in a way that no entry records."""
        self._inherited.pop(id(tensor), None)
        if computed and not isinstance(tensor, nn.Parameter):  # a weak reference to one would break `swap_tensors`
            self.slots[id(tensor)] = Unseen(tensor)
        else:
            self.slots.pop(id(tensor), None)

    def before_receiving(self, tensor: Tensor) -> None:
        """Marks a tensor that another rank is about to fill."""
        self.before_writing(tensor)
        self.has_received = True
        if not isinstance(tensor, nn.Parameter):
            self._inherited.pop(id(tensor), None)
            self.slots[id(tensor)] = Received(tensor)

    def stand_in(self, value: Any) -> Any:
        """Returns what a template holds in place of a tensor, or of an object that is not opened."""
        if not isinstance(value, Tensor):
            return self._array(value) if _is_array(value) else value
        slot = self._slot_in_the_table(value)
        if slot is None:
            if isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf):
                self.loose_weights[id(value)] = value
                return value
        elif isinstance(slot, Made):
            return slot
        elif isinstance(slot, Outside) and not slot.from_numpy and slot.version == private.version_of(value):
            if slot.is_copy or not self._is_copied(value):
                return slot
        is_computed = type(slot) is Unseen or value.grad_fn is not None or (type(slot) is Outside and slot.is_computed)
        data = self._from_outside(value, is_computed)
        if len(self.new_data) < _MOST_DATA:
            self.new_data.append(data)
        data.is_received = type(slot) is Received or (type(slot) is Outside and slot.is_received)
        return data

    def _from_outside(self, tensor: Tensor, is_computed: bool) -> Outside:
        nbytes, from_numpy = nbytes_of(tensor), _is_shared_with_numpy(tensor)
        # NumPy writes without raising the version.
        if self._is_copied(tensor) or (from_numpy and nbytes <= _MAX_COPY_ON_A_DEVICE):
            slot = Outside(tensor, copy_of(tensor), is_computed, from_numpy)
            self._bytes_on_devices += 0 if tensor.is_cpu else nbytes
        else:
            slot = Outside(tensor, None if nbytes > MAX_BYTES else tensor, is_computed, from_numpy)
            self._not_copied.append(slot)
        self._count_bytes(0 if slot.value is None else nbytes)
        self.slots[id(tensor)] = slot
        return slot

    def _is_copied(self, tensor: Tensor) -> bool:
        """Returns whether to copy the tensor.

        Large data is copied only if a similar tensor has been overwritten before. A step may use just a few of its
        rows.
        """
        if private.is_recording_a_graph():  # our copy would become a part of it
            return False
        nbytes = nbytes_of(tensor)
        # A device may be all but full, and our copies must not be what the step runs out of memory for.
        if nbytes > (MAX_BYTES if tensor.is_cpu else _MAX_COPY_ON_A_DEVICE - self._bytes_on_devices):
            return False
        return nbytes <= max(CHEAP_BYTES, _LARGER * self._overwritten.get((tensor.dtype, tensor.dim()), 0))

    def _record_overwritten(self, tensor: Tensor) -> None:
        form = (tensor.dtype, tensor.dim())
        self._overwritten[form] = max(nbytes_of(tensor), self._overwritten.get(form, 0))

    def _array(self, array: Any) -> Any:
        if array.nbytes > _MAX_COPY_ON_A_DEVICE:
            return array
        self._count_bytes(array.nbytes)
        return Outside(array, array.copy())

    def _count_bytes(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > MAX_BYTES * _OVERDUE:
            self.most_entries = 0

    def before_writing(self, tensor: Tensor) -> None:
        """Copies data that an entry may have used, if possible, before the script overwrites it."""
        slot = self.slot_of(tensor)
        if type(slot) is Outside and slot.value is tensor and slot.held() is not None:
            self._record_overwritten(tensor)
            if self._is_copied(tensor):
                slot.value = copy_of(tensor)

    def follow_write(self, tensor: Tensor) -> None:
        """Keeps the tensor's copy valid after an entry wrote to the tensor. A replay repeats that write on the copy."""
        slot = self.slot_of(tensor)
        if type(slot) is Outside and slot.is_copy:
            slot.version = private.version_of(tensor)

    # Entries

    def add(
        self,
        role: Role,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        frame_ids: list[int] | None = None,
    ) -> Entry:
        held = self.nbytes
        operands = [template_of(arg, self.stand_in) for arg in args]
        kwargs = template_of(kwargs, self.stand_in) if kwargs else _NO_KWARGS
        stack = raw_stack(sys._getframe(2), self._last_frame, frame_ids)
        entry = Entry(role, function, operands, kwargs, Modes.now(), stack)
        if role in _CHOOSES_KERNELS or function is _ATTENTION:
            entry.switches, entry.offloads = private.Switches.now(), private.has_saved_tensor_hooks()
        if self.nbytes != held:
            entry.nbytes = self.nbytes - held
        if self.clock:
            entry.order = self.clock()
        self.log.append(entry)
        return entry

    def add_plain(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        result: Tensor,
        random: RandomState | None,
    ) -> bool:
        """Does what `add` and `name_results` do, at a third of the cost. Returns False if the call needs those.

        This runs for nearly every torch function between units, so it calls as little as it can.
        """
        slots, log = self.slots, self.log
        if self.clock or function is _ATTENTION:
            return False
        call: list[Any] = [0, len(args), function, _NO_KWARGS, Modes.now(), random, slot := Made(result)]
        for arg in args:
            if type(arg) in CONSTANTS:
                call.append(arg)
            elif type(known := slots.get(id(arg))) is Made and known() is arg:
                call.append(known)
            elif arg is args[0]:  # the result may be a view of a weight or of a large table
                return False
            else:
                call.append(template_of(arg, self.stand_in))
        if kwargs:
            call[3] = template_of(kwargs, self.stand_in)
        call += raw_stack(sys._getframe(2), self._last_frame)
        call[0], slots[id(result)] = len(call), slot
        log.items += call
        log.count += 1
        if result.requires_grad and (self.graph is None or self.graph() is None):
            self.graph, self.has_made_a_graph = while_graph_lives(result), True
        return True

    def name_results(self, entry: Entry, tensors: list[Tensor], weight: Tensor | None = None) -> None:
        """Gives a slot to each of the entry's results. Some may be views of `weight`."""
        storage = None if weight is None else plain_storage(weight)
        results: list[Slot | None] = []
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                results.append(None)
                continue
            is_a_view = storage is not None and plain_storage(tensor) is storage
            results.append(slot := (WeightView if is_a_view else Made)(tensor))
            self.slots[id(tensor)] = slot
            if tensor.requires_grad and (entry.unit is not None or not self.awaits_backward):
                self.graph, self.has_made_a_graph = while_graph_lives(tensor), True
        entry.results = results

    def enter_unit(self, entry: Entry, unit: object, modules: list[nn.Module]) -> None:
        """Saves what the unit begins with."""
        if (called := self.called.get(id(unit))) is None:
            size, is_foreign = 0, entry.role is not Role.MODULE
            for module in modules:
                inner, has_other_code = self.state.save(self.model_around(module)).survey(module)
                size, is_foreign = size + inner, is_foreign or has_other_code
            called = self.called[id(unit)] = (size, is_foreign)
        if entry.modes.grad:
            self.trained[id(unit)] = (unit, modules)
        entry.unit, entry.modules, entry.size = unit, modules, 1 + called[0]
        entry.random = self.random.save(of_python=called[1])
        self.inner_calls += called[0]
        self.nbytes += _RANDOM_STATE_BYTES

    def start_afresh(self) -> None:
        """Forgets the data from outside, which may have changed in ways that its version does not show."""
        if self.log:
            self.slots = {key: slot for key, slot in self.slots.items() if type(slot) is not Outside}

    # Cuts

    def cut(self, keep: Callable[[Tensor], bool] | None) -> None:
        """Begins a new segment. Of the tensors still in use, those that `keep` accepts can go on being played."""
        for data in self._not_copied:
            if data.value is not None and not data.is_copy and data.held() is None:
                self._record_overwritten(data.value)
        inherited = {id(tensor): slot for tensor, slot in self._alive() if keep(tensor)} if keep else {}
        # A receive may be posted long before its tensor is used.
        self.slots = (
            {key: slot for key, slot in self.slots.items() if type(slot) is Received} if self.has_received else {}
        )
        if self.is_full:  # in a long loop, to go on finding the calls behind each tensor would cost too much
            for key, slot in list(inherited.items()):
                if (tensor := slot()) is not None and not _needs_its_history(tensor):
                    self.slots[key] = Unseen(tensor)
                    del inherited[key]
        self._earlier = [*self._earlier, self.log][-_SEGMENTS_SPANNED:] if inherited else []
        self._inherited = inherited
        # To find the entries behind them takes time, and most steps never use the last one's tensors.
        if inherited and (self.nbytes > CHEAP_BYTES or self.is_full):
            self._take_over_inherited()
        graph = self.graph
        self.layouts.after_a_segment()
        self._begin()
        self.graph = graph if keep else None
        self.has_made_a_graph = self.awaits_backward

    def _take_over_inherited(self) -> None:
        inherited, self._inherited = self._inherited, {}
        needed = behind([entry for log in self._earlier for entry in log.entries()], inherited.values())
        kept = set(playable(_as_many_as_fit(needed)))
        self._earlier = [CallLog([entry for entry in log.entries() if entry in kept]) for log in self._earlier]
        made = {slot for entry in kept for slot in entry.results}
        for key, slot in inherited.items():
            if (tensor := slot()) is not None and self._slot_in_the_table(tensor) is None:
                self.slots[key] = slot if slot in made else Unseen(tensor)

    @property
    def earlier(self) -> list[Entry]:
        if self._inherited:
            self._take_over_inherited()
        return [entry for log in self._earlier for entry in log.entries()]

    def release(self, tensor: Tensor) -> None:
        """Drops every weak reference to it. The entries hold those too, so all of them go."""
        if id(tensor) in self.slots or self._earlier:
            was_used = id(tensor) in self.slots
            self.cut(None)
            self.gap = "it swapped two tensors" if was_used else None

    def forget_earlier(self) -> None:
        """Releases the model, just after a cut. Entries that only prepare data are kept, for the next model."""
        kept = list(preparing_data(self.earlier))
        made = {slot for entry in kept for slot in entry.results}
        self._earlier = [CallLog(kept)]
        for tensor in self.alive():
            if self.slots[id(tensor)] not in made:
                self.slots[id(tensor)] = Unseen(tensor)

    # What a replay needs

    def to_play(self) -> list[Entry]:
        """Returns this segment's entries, after the earlier entries that its units, backward passes and reads need."""
        earlier = self.earlier
        if earlier:
            needed = (slot for entry in self.entries if entry.role not in _BETWEEN for slot in entry.slots())
            wanted = set(behind([*earlier, *self.entries], needed))
            earlier = [entry for entry in earlier if entry in wanted]
        return playable([*earlier, *self.entries])

    def evaluation(self) -> list[Entry]:
        """Returns the entries to play, without the backward passes and the units that lead to them."""
        entries = self.to_play()
        passes = [entry for entry in entries if entry.role is Role.BACKWARD]
        trained = {e for e in behind(entries, (slot for each in passes for slot in each.slots())) if e.role in UNITS}
        return playable([entry for entry in entries if entry not in trained and entry.role is not Role.BACKWARD])

    def has_lost_a_unit(self) -> bool:
        """Returns whether a unit cannot be replayed because its data is gone."""
        played = set(self.to_play())
        return any(entry not in played for entry in self.entries if entry.role in (*UNITS, Role.BACKWARD))

    def comes_from_a_model(self, entry: Entry) -> bool:
        """Returns whether the entry's operands may come from a model.

        Other infinities need no report: a best score so far, for example, begins as inf.
        """
        entries = [*behind([*self.earlier, *self.entries], entry.slots()), entry]
        from_outside = (slot for each in entries for slot in each.slots() if isinstance(slot, Outside))
        uses_a_weight = any(isinstance(operand, Tensor) for each in entries for operand in each.operands)
        is_from_a_unit = any(each.role in UNITS for each in entries)
        return is_from_a_unit or uses_a_weight or any(slot.is_computed for slot in from_outside)

    def is_a_new_weight(self, tensor: Tensor) -> bool:
        """Returns whether the script computed the tensor from a gradient, as in `w = w - rate * w.grad`."""
        slot = self.slot_of(tensor)
        if not isinstance(slot, Made) or tensor.grad_fn is not None:
            return False
        return any(traits_of(entry.function).touches_gradient for entry in behind(self.entries, [slot]))

    def is_distributed(self) -> bool:
        return any(map(is_parallel, self.state.modules.values()))

    def has_a_collective(self) -> bool:
        return any(entry.role is Role.COLLECTIVE for entry in self.entries)

    def holds_tensors(self, value: Any) -> bool:
        return any(map(self.was_made_here, tensors_within(value)))


def _needs_its_history(tensor: Tensor) -> bool:
    """Returns whether a backward pass may go through the tensor, or it contains NaN or +inf.

    A -inf is usually a mask.
    """
    if tensor.grad_fn is not None:
        return True
    with private.Quiet():
        return (
            plain_storage(tensor) is not None
            and is_readable(tensor)
            and tensor.numel() > 0
            and not tensor.amax() < torch.inf
        )


def _as_many_as_fit(entries: list[Entry]) -> list[Entry]:
    """Returns the latest entries that fit in half of the limits."""
    size = nbytes = count = 0
    for entry in reversed(entries):
        size, nbytes = size + entry.size, nbytes + entry.nbytes
        if size > MAX_SIZE // 2 or nbytes > MAX_BYTES // 2:
            break
        count += 1
    return entries[len(entries) - count :]


class ExpectedBackward:
    """A loss whose backward pass starts where the recorder cannot see it. The pass is recorded on reaching the loss."""

    def __init__(self, outline: Outline, loss: Tensor, on_arrival: Callable[[], None]) -> None:
        self.entry = outline.add(Role.LOSS, _nothing, (loss,), {})
        self.value = self.entry.expected = copy_of(loss)  # `loss /= n` would change it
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
        """Returns whether no backward pass can reach the loss any more."""
        return self.backward is None and self._hook() is None

    def _arrive(self, gradient: Tensor) -> None:
        if in_rerun():
            return
        outline, args = self._outline, (self.entry.args[0], Outside(gradient, copy_of(gradient)))
        entry = Entry(Role.BACKWARD, backward_from, args, {}, Modes(False, False, {}, None), self.entry.stack)
        entry.order = outline.clock() if outline.clock else 0
        outline.log.append(entry)
        self.backward = entry
        self._on_arrival()


def backward_from(loss: Tensor, gradient: Tensor, retain_graph: bool = False) -> None:
    torch.autograd.backward(loss, gradient, retain_graph)


def _nothing(*args: Any) -> None:
    pass


class _Token:
    """Lives as long as the autograd node that holds it."""


def while_graph_lives(tensor: Tensor) -> Callable[[], Any] | None:
    node: Any = tensor.grad_fn
    return None if node is None else weakref.ref(node.metadata.setdefault("nantrace", _Token()))


def copy_of(tensor: Tensor) -> Tensor:
    if not private.mode_count():
        return (tensor.detach() if tensor.requires_grad else tensor).clone()
    with private.unobserved(tensor):
        return tensor.detach().clone()


def nbytes_of(value: Any) -> int:
    """Returns the size of a tensor or an array in bytes. A sparse tensor counts as small."""
    if not isinstance(value, Tensor):
        return int(value.nbytes) if _is_array(value) else 0
    return value.nbytes if value.layout is torch.strided else 0


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is getattr(numpy, "ndarray", None)


def _is_shared_with_numpy(tensor: Tensor) -> bool:
    """Returns whether NumPy shares the tensor's memory.

    Torch marks such memory as not resizable, as it does shared memory and pinned memory.
    """
    storage = plain_storage(tensor) if tensor.is_cpu else None
    if storage is None or storage.resizable() or storage.is_shared():
        return False
    return not tensor.is_pinned()
