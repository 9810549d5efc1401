"""Replays an outline's entries. None of the script's own code runs, except for the code inside a unit."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from .._capture import Capture
from .._data.failures import Attempt, InternalError, Refused, is_out_of_memory
from .._data.kinds import kinds_among
from .._data.record import Label
from .._data.signals import SignalArrived
from .._hooks.events import in_rerun
from .._hooks.updates import UpdateReached
from .._measure import is_finite
from .._rerun import Modes, PythonState, Rerun, drawing_from
from .._torch import private
from .._torch.patching import patch
from .._torch.tensors import local_float, real
from .entries import UNITS, Entry, Outside, Role, Slot, preparing_data
from .outline import backward_from
from .state import ModuleState
from .templates import filled, tensors_within

_TOLERANCE = 1e-2  # of a loss, beyond which a replay is no longer the step
_RECENT, _MAX_SEARCHES = 8, 256


class _Missing(Exception):
    """Raised for a slot that no replayed entry has made."""


class Tensors:
    """The tensor that each slot holds in one replay. The `wanted` ones are kept to the end."""

    def __init__(self, entries: list[Entry], wanted: Iterable[Slot] = ()) -> None:
        self.values: dict[Slot, Any] = {}
        self._last_use: dict[Slot, Entry | None] = {slot: entry for entry in entries for slot in entry.slots()}
        self._last_use |= dict.fromkeys(wanted)

    def resolve(self, operand: Any) -> Any:
        if not isinstance(operand, Slot):
            return operand
        if operand not in self.values:
            if not isinstance(operand, Outside) or (held := operand.held()) is None:
                raise _Missing
            self.values[operand] = self.bring_in(operand, held)
        return self.values[operand]

    def bring_in(self, slot: Outside, held: Any) -> Any:
        """Returns a slot's data for the replay. It copies the saved copy, because the entries may change it."""
        if not isinstance(held, Tensor):
            return held.copy()
        with private.unobserved(held):
            tensor = held.detach().clone() if slot.is_copy else held.detach()
        return tensor.requires_grad_() if slot.requires_grad else tensor

    def operands_of(self, entry: Entry) -> tuple[Any, Any] | None:
        """Returns the entry's args and kwargs, or None if some are missing, such as an earlier step's gradient."""
        try:
            args, kwargs = filled((entry.args, entry.kwargs), self.resolve)
        except _Missing:
            return None
        return args, kwargs

    def keep(self, entry: Entry, result: Any) -> None:
        for slot, tensor in zip(entry.results, tensors_within(result) if entry.results else ()):
            if slot is not None and slot in self._last_use:
                self.values[slot] = tensor

    def release(self, entry: Entry) -> None:
        """Frees the tensors after their last use, as the script did. Otherwise every micro-batch's activations stay."""
        for slot in entry.slots():
            if self._last_use[slot] is entry:
                self.values.pop(slot, None)


class Player(Tensors):
    """Replays entries under a trace, inside a Rerun. `divisor` removes the loss scale.

    Writes to weights have already happened, so they are skipped, except for the weights in `rewritten`.
    """

    def __init__(self, entries: list[Entry], rerun: Rerun, divisor: float = 1.0, rewritten: Any = ()) -> None:
        super().__init__(entries)
        self.changes: dict[Slot, Callable[[Tensor], Tensor]] = {}  # to the data, for an experiment
        self.entries, self.rerun, self.divisor, self.rewritten = entries, rerun, divisor, rewritten
        self.error: Exception | None = None  # the last that an entry raised, as it had in the step
        self.writes_a_bad_weight = False
        self.losses: list[Tensor] = []
        self.in_data = self.in_the_unseen = self.in_received = 0  # the kinds of non-finite value that came from outside
        self.received_in = "backward"  # the earliest pass that another rank has sent one for
        self.cut_short_by: Attempt | None = None
        self._entry: Entry | None = None  # that is being played
        self._checks: list[tuple[Tensor | float, Tensor | float]] = []
        self._recent: deque[Any] = deque(maxlen=_RECENT if self._may_need_twins() else 0)
        self._within_reach: list[Tensor] | None = None
        self._searches = 0
        # What the script reads of gradients may hold other ranks' share, or an earlier segment's.
        self._trains = any(entry.role is Role.BACKWARD for entry in entries)

    def _outsides(self) -> list[Outside]:
        slots = (slot for entry in self.entries for slot in entry.slots() if isinstance(slot, Outside))
        return list(dict.fromkeys(slots))

    def _may_need_twins(self) -> bool:
        return any(slot.is_computed for slot in self._outsides())

    def prepare(self, state: ModuleState) -> None:
        """Restores what the step began with. Call it before the trace starts."""
        state.restore(self.rerun)
        for saved in state.tensors:
            self.in_data |= _kinds_in(saved.tensor)
        self._restore_buffers_used_directly(state)
        for entry in self.entries:
            for operand in entry.operands:
                if isinstance(operand, Tensor):
                    self.rerun.set_gradient_aside(operand)
        for weight in self.rewritten:
            self.rerun.keep(weight)
            weight.data.nan_to_num_(1.0, 1.0, 1.0)

    def _restore_buffers_used_directly(self, state: ModuleState) -> None:
        """Restores the buffers that the script itself used between units."""
        restored = {id(saved.tensor) for saved in state.buffers}
        before_any_unit = itertools.takewhile(lambda entry: entry.role not in UNITS, self.entries)
        older = {slot for entry in before_any_unit for slot in entry.slots()}  # than what the state has
        buffers = {id(buffer) for _, buffer in self.rerun.index.buffers()}
        for slot in reversed(self._outsides()):
            original = slot()
            if original is not None and id(original) in buffers:  # it goes by its name in the model
                self.values[slot] = original
                is_earliest = slot in older or id(original) not in restored
                if is_earliest and slot.is_copy and slot.value.shape == original.shape:
                    self.rerun.keep(original)
                    original.data.copy_(slot.value)

    def play(self, capture: Capture, may_end_early: bool = False) -> None:
        """Replays the entries.

        With `may_end_early`, it ends when it lacks memory or other ranks, so that the trace so far is not lost.
        """
        with private.Quiet():  # before a write through `.data` gives them other memory
            weights = [
                weight.detach() for _, _, weight in self.rerun.index.parameters() if type(weight) is nn.Parameter
            ]
            bad_weights = (
                [] if self.rewritten or is_finite(weights) else [each for each in weights if not is_finite([each])]
            )
        try:
            self._play_all(capture)
        except Exception as error:
            if not may_end_early or not (isinstance(error, Refused) or is_out_of_memory(error)):
                raise
            self.cut_short_by = Attempt()
            self.cut_short_by.caught(error)
        with private.Quiet():
            self.writes_a_bad_weight = any(map(self.rerun.has_written, bad_weights))

    def _play_all(self, capture: Capture) -> None:
        modes: Modes | None = None
        with ExitStack() as undo, ExitStack() as in_modes:
            patch(undo, *private.ENGINE, self._backward)
            for at, entry in enumerate(self.entries):
                if entry.modes != modes:  # autocast keeps its casts of the weights for as long as it lasts
                    in_modes.close()
                    in_modes.enter_context((modes := entry.modes).applied())
                self._entry, entry.order = entry, capture.context.position.order
                follows = self.entries[at + 1] if at + 1 < len(self.entries) else None
                try:
                    capture.call_from(entry.call_stack, entry.frames, partial(self._play, entry, follows, capture))
                except UpdateReached:
                    return
                self.release(entry)

    def _play(self, entry: Entry, follows: Entry | None, capture: Capture) -> None:
        if entry.role is Role.ARGUMENTS or (entry.role is Role.WRITES_A_WEIGHT and not self.rewritten):
            return
        if (operands := self.operands_of(entry)) is None:
            return
        args, kwargs = operands
        if entry.expected is not None and (entry.role is not Role.READS or not self._trains):
            with private.unobserved(tensor := tensors_within(args[0])[0]):
                self._checks.append((entry.expected, tensor.detach().clone()))
                if entry.role is not Role.READS:
                    self.losses.append(tensor.detach())
        if entry.role is Role.LOSS:
            with private.Quiet():
                capture.stored.watch([(args[0], Label("loss"))], again=True)
        elif entry.role is Role.COLLECTIVE:
            self._recent.append(args)
        elif entry.function is backward_from:  # the losses of several calls may share a graph
            backward_from(args[0], args[1], retain_graph=follows is not None and follows.role is Role.BACKWARD)
        else:
            self._call(entry, args, kwargs)

    def _call(self, entry: Entry, args: Any, kwargs: Any) -> None:
        try:
            with drawing_from(entry.random), self._as_the_script_had_it(entry):
                result = entry.function(*args, **kwargs)
        except Exception as error:
            if isinstance(error, (Refused, InternalError, SignalArrived, torch.OutOfMemoryError)):
                raise
            if entry.raised:
                self.error = error
                return
            if entry.role not in (*UNITS, Role.BACKWARD):
                return  # what needs its result is left out too
            raise
        self.keep(entry, result)
        if entry.peaks:
            self._expect_the_same_nans(entry, tensors_within(result))
        if entry.role in UNITS:
            self._recent.append((result, args, kwargs))
            self._within_reach = None

    @contextmanager
    def _as_the_script_had_it(self, entry: Entry) -> Iterator[None]:
        """Restores the backend switches and offloading that the entry ran with.

        The script's own hooks for saved tensors may have state, so torch's offloading replaces them.
        """
        with ExitStack() as undo:
            if entry.switches is not None:
                undo.callback(private.Switches.now().set)
                entry.switches.but(self.rerun.switches).set()
            if entry.offloads and entry.role is not Role.BACKWARD and self.rerun.uses_a_device:
                undo.enter_context(torch.autograd.graph.save_on_cpu())
            yield

    def _backward(
        self, original: Callable[..., Any], roots: Any, seeds: Any, keep: bool, *rest: Any, **more: Any
    ) -> Any:
        if not in_rerun():
            return original(roots, seeds, keep, *rest, **more)
        reaches_older_graph = self.rerun.spare_leaves(list(roots))
        if self.divisor != 1 and more.get("accumulate_grad") and not private.current_node():
            seeds = tuple(None if seed is None else seed / self.divisor for seed in seeds)
        return original(roots, seeds, keep or reaches_older_graph, *rest, **more)

    def resolve(self, operand: Any) -> Any:
        if isinstance(operand, Outside) and operand in self.changes and operand not in self.values:
            self.values[operand] = self.bring_in(operand, self.changes[operand](operand.held()))
        return super().resolve(operand)

    def operands_of(self, entry: Entry) -> Any:
        """Returns the entry's operands.

        Changes to data apply only now, because the script may write to it until then.
        """
        if self.changes and entry not in self._preparing:
            for slot in entry.slots():
                if slot in self.changes and slot in self.values:
                    self.values[slot] = self.changes.pop(slot)(self.values[slot])
        return super().operands_of(entry)

    @cached_property
    def _preparing(self) -> dict[Entry, None]:
        return preparing_data(self.entries)

    def bring_in(self, slot: Outside, held: Any) -> Any:
        kinds = _kinds_in(held)
        if isinstance(held, Tensor) and (slot.is_computed or kinds) and not slot.is_received:
            if (twin := self._twin_of(held, slot.requires_grad)) is not None:
                return twin
        if slot.is_received:
            self.in_received |= kinds
            if kinds and self._entry is not None and self._entry.role is not Role.BACKWARD:
                self.received_in = "forward"
        elif slot.is_computed:
            self.in_the_unseen |= kinds
        else:
            self.in_data |= kinds
        tensor = super().bring_in(slot, held)
        return private.as_from_numpy(tensor) if slot.from_numpy and not slot.requires_grad else tensor

    def _twin_of(self, held: Tensor, requires_grad: bool) -> Tensor | None:
        """Returns the replay's version of a tensor that a unit gave the script through an attribute or a hook."""
        if self._within_reach is None:
            self._searches += 1
            self._within_reach = self._made_by_units() if self._searches <= _MAX_SEARCHES else []
        form = (held.shape, held.dtype, held.device)
        alike = [t for t in self._within_reach if (t.shape, t.dtype, t.device) == form]
        alike = [t for t in alike if t.requires_grad or not requires_grad]
        with suppress(RuntimeError, TypeError), private.unobserved(held):  # not every kind of tensor can be compared
            for tolerance in (0.0, _TOLERANCE):
                for tensor in alike:
                    if torch.allclose(tensor.detach(), held, tolerance, tolerance**3, equal_nan=True):
                        return tensor
        return None

    def _made_by_units(self) -> list[Tensor]:
        state = PythonState([*self._recent, *self.rerun.index.modules.values(), *self.rerun.roots])
        state.restore()
        return [tensor for tensor in state.tensors if not self.rerun.was_within_reach(tensor)]

    def _expect_the_same_nans(self, entry: Entry, outputs: list[Tensor]) -> None:
        """Expects the same NaNs in the outputs. With no loss, only they show whether the replay matches the step."""
        with private.Quiet():
            for at, peak in entry.peaks:
                if peak.isnan() and at < len(outputs) and outputs[at].numel():
                    self._checks.append((math.nan, float(outputs[at].amax())))

    def differs(self, exactly: bool) -> bool:
        """Returns whether a loss, or a number that the script read, differs from the original step's."""
        for expected, found in self._checks:
            then, now = (float(each.float().mean()) if isinstance(each, Tensor) else each for each in (expected, found))
            if math.isfinite(then) != math.isfinite(now):
                return True
            if exactly and math.isfinite(then) and not math.isclose(then, now, rel_tol=_TOLERANCE, abs_tol=1e-4):
                return True
        return False


def _kinds_in(value: Any) -> int:
    """Returns the kinds of non-finite value in a tensor or an array. A NaN hides any infinity beside it."""
    if not isinstance(value, Tensor):
        return kinds_among([value.min(), value.max()]) if value.dtype.kind == "f" and value.size else 0
    with private.Quiet():
        if (inner := local_float(value)) is None or is_finite([inner]):
            return 0
        return kinds_among(map(float, torch.aminmax(real(inner))))
