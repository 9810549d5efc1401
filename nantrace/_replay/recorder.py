"""Records one thread's outline.

A unit is an outermost module call, a custom Function or a compiled function. It is one entry, and nothing is
intercepted inside it. Between units, a torch function mode records each call. The mode must be off inside them, where
it would turn attention's fast paths off and make the compiler start again.
"""

import math
import threading
import weakref
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._data.failures import Guard, is_out_of_memory
from .._data.weak import WeakMap
from .._hooks import compiler
from .._hooks.events import in_rerun
from .._rerun import modules_within_reach
from .._torch import private
from .._torch.patching import lifting
from .._torch.randomness import RandomState
from .._torch.tensors import PLAIN, REDUCIBLE
from .._torch.unwritten import mark_as_unwritten
from .entries import Entry, Role
from .functions import Traits, traits_of
from .outline import CHEAP_BYTES, ExpectedBackward, Outline, nbytes_of
from .templates import CONSTANTS, tensors_within

_OUTPUTS = 4  # of a unit, that are looked at. Further ones are mostly a cache.
_NO_KWARGS: dict[str, Any] = {}
_ITEM = methodcaller("item")
_ABOUT_VALUES = (ValueError, ArithmeticError, AssertionError, torch.linalg.LinAlgError)
_modules_of_function: WeakMap[Any, list[weakref.ref[nn.Module]]] = WeakMap()


class SegmentListener(Protocol):
    """Receives the events that may end a segment. Recording is suspended during these calls."""

    marks_allocations: bool

    def before_unit(self, unit: object, args: Any, kwargs: Any) -> None: ...

    def after_compiled_function(self) -> None: ...

    def when_overdue(self) -> None: ...

    def before_gradients_change(self) -> bool:
        """Returns whether a backward pass of this step has added to them."""


class _Suspended:
    """A block in which recording is suspended."""

    __slots__ = ("recorder", "was_inside")

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder

    def __enter__(self) -> None:
        self.was_inside = self.recorder.inside
        if not self.was_inside:
            self.recorder.step_in()

    def __exit__(self, *error: object) -> None:
        if not self.was_inside:
            self.recorder.step_out()


class Recorder(TorchFunctionMode):
    """Records calls.

    Its mode is on the thread's stack while it is `on`, and not `inside` a unit or a suspended block.
    """

    def __init__(self, outline: Outline, listener: SegmentListener, guard: Guard) -> None:
        super().__init__()
        self.outline, self.listener, self.guard = outline, listener, guard
        self.on = self.inside = self._stacked = False
        self.unit: Entry | None = None  # the one that is running
        self._state_of_unit: object = None
        self._thread: int | None = None
        self._tested: Tensor | None = None
        self._may_be_building = True  # no unit has run since a module was last given a part

    def resume(self) -> None:
        self.on, self._thread = True, threading.get_ident()
        if not self.inside:
            self.step_out()

    def pause(self) -> None:
        self.on = False
        if not self.inside:
            self._unstack()

    def step_in(self) -> None:
        self.inside = True
        self._unstack()

    def step_out(self) -> None:
        self.inside, self.unit, self._state_of_unit = False, None, None
        if self.on and not self._stacked:
            self._stacked = True
            private.insert_function_mode(self)

    def _unstack(self) -> None:
        if self._stacked:
            self._stacked = False
            private.remove_function_mode(self)

    def suspended(self) -> _Suspended:
        return _Suspended(self)

    def caught(self, error: Exception) -> None:
        self.outline.gap = "a call could not be recorded"
        self.guard("record a call").caught(error)

    def _is_out_of_reach(self) -> bool:
        """Returns whether calls cannot be recorded now.

        The tensors of a tracer or a transform cannot be kept, and a CUDA graph must not capture nantrace's copies.
        """
        if private.is_transforming():
            self.outline.gap = "part of it ran under torch.func"
            return True
        if lifting.is_in_use and compiler.region_frame() is None:
            self.outline.obstacle = "compiled code ran on another thread meanwhile, which hid this thread's modules"
        return private.is_recording_a_graph()

    # Units

    def begin_unit(
        self, role: Role, unit: object, modules: list[nn.Module], function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        """Records the start of a unit. Call it after `step_in`.

        `unit` identifies later calls of the same unit, and `modules` hold its state.
        """
        if self._is_out_of_reach():
            return
        self._may_be_building = False
        self.listener.before_unit(unit, args, kwargs)
        try:
            entry = self.outline.add(role, function, args, kwargs)
            self.outline.enter_unit(entry, unit, modules)
            self.unit, self._state_of_unit = entry, self.outline.state
        except Exception as error:
            self.caught(error)

    def end_unit(self, result: Any) -> None:
        if self.unit is None or self.outline.state is not self._state_of_unit:  # then it has held an update
            return
        try:
            tensors = tensors_within(result)
            self.outline.name_results(self.unit, tensors)
            if not self.unit.modes.grad:
                self.unit.peaks = self._peaks_of(tensors)
                self.outline.output_peaks += [peak for _, peak in self.unit.peaks]
        except Exception as error:
            self.caught(error)

    def _mark_as_raised(self, entry: Entry, error: Exception) -> None:
        entry.raised = True
        if is_out_of_memory(error):  # the script may try again with a smaller batch
            self.outline.log.take_back(entry)
        elif isinstance(error, _ABOUT_VALUES):
            self.outline.raised_at.append(entry.call_stack)

    def _peaks_of(self, outputs: list[Tensor]) -> list[tuple[int, Tensor]]:
        """Returns each output's maximum, which ignores -inf because that is usually a mask.

        If no backward pass comes, a NaN among these may be the only sign of a failure.
        """
        peaks = []
        for at, tensor in enumerate(outputs[:_OUTPUTS]):
            is_plain = type(tensor) is Tensor and not (tensor.is_nested or tensor.is_meta)
            if is_plain and tensor.dtype in REDUCIBLE and nbytes_of(tensor):
                with private.Quiet():
                    peaks.append((at, tensor.amax()))
                    self.outline.streams.record(tensor.device)
        return peaks

    def call_module(self, run: Any, play: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.on = True  # it is still paused if an optimizer's step has raised
        run, play = partial(run, module, *args, **kwargs), partial(play, module)
        return self._call_unit(run, Role.MODULE, module, [module], play, args, kwargs)

    def before_inner_call(self, module: nn.Module) -> None:
        """Saves the state of a module that a unit calls but does not own, such as a layer in a plain list."""
        if self.unit is not None and id(module) not in self.outline.state.modules and not private.is_transforming():
            with self.guard("save a module's state"), private.unobserved():
                self.outline.state.save(module)

    def call_function(self, run: Callable[[], Any], unit: object, play: Any, args: Any, kwargs: Any) -> Any:
        return self._call_unit(run, Role.UNIT, unit, [], play, args, kwargs)

    def enter_region(self, frame: FrameType) -> None:
        self.step_in()
        with self.guard("record a compiled function"):
            function, compile, args, kwargs = compiler.call_in(frame)
            modules = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, nn.Module)] + _modules_of(function)
            self.begin_unit(Role.UNIT, function, modules, partial(_play_compiled, function, compile), args, kwargs)

    def leave_region(self, frame: FrameType) -> None:
        try:
            self.end_unit(compiler.result_in(frame))
            self.listener.after_compiled_function()
        finally:
            self.step_out()

    def _call_unit(
        self,
        run: Callable[[], Any],
        role: Role,
        unit: object,
        modules: list[nn.Module],
        play: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Returns `run()`. A replay calls `play(*args, **kwargs)` in its place."""
        try:
            self.step_in()
            self.begin_unit(role, unit, modules, play, args, kwargs)
            result = run()
            self.end_unit(result)
            return result
        except Exception as error:
            if self.unit is not None:
                self._mark_as_raised(self.unit, error)
            raise
        finally:
            self.step_out()

    def call_helper(self, run: Callable[[], Any], play: Callable[[], Any]) -> Any:
        """Runs a helper and records it as one entry, so that there is no cost for each gradient."""
        with self.suspended():
            if not self.on or self._is_out_of_reach():
                return run()
            entry = self.outline.add(Role.WRITES, play, (), {})
            entry.is_helper = entry.raised = True
            result = run()
            entry.raised = False
            self.outline.name_results(entry, tensors_within(result))
            return result

    def clear_gradients(self, run: Callable[[], Any], play: Callable[[], Any]) -> Any:
        with self.suspended():
            if not (self.on and self.listener.before_gradients_change()):  # a replay starts from clean gradients anyway
                return run()
        return self.call_helper(run, play)

    def call_backward(self, loss: Tensor, run: Callable[[], Any]) -> Any:
        with self.suspended():
            _expected = ExpectedBackward(self.outline, loss, lambda: None)  # for as long as the pass lasts
            return run()

    def before_receiving(self, tensors: list[Tensor]) -> None:
        with self.suspended(), self.guard("record a receive"):
            for tensor in tensors if self.unit is None else ():
                self.outline.before_receiving(tensor)

    def before_registering(self, module: nn.Module) -> None:
        self.outline.layouts.expire_around(module)
        self._may_be_building = self.unit is None

    def on_allocation(self, tensor: Tensor) -> None:
        """Marks a new tensor as uninitialized, because it may become a weight or a buffer."""
        if self._may_be_building and self.listener.marks_allocations and not self._is_out_of_reach():
            mark_as_unwritten(tensor)

    def before_swapping(self, tensor: Tensor) -> None:
        self.outline.release(tensor)

    def before_next_batch(self) -> None:
        if self.unit is not None:
            self.outline.obstacle = "a module drew a batch from a loader"

    def before_setting(self, module: nn.Module, name: str, value: Any) -> None:
        """Saves an attribute before a unit or the script sets it."""
        outline = self.outline
        is_saved = id(module) in outline.state.modules
        if is_saved:
            outline.state.before_setting(module, name)
        outline.layouts.before_setting(module, name, value)
        if self.inside or self._thread != threading.get_ident() or private.current_node():
            return
        if is_saved or outline.was_made_here(value):
            with self.suspended(), self.guard("record an attribute"):
                outline.add(Role.SETS, setattr, (module, name, value), {})

    # Calls between units

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = _NO_KWARGS) -> Any:
        if self.inside or not self.on:
            return function(*args, **(kwargs or _NO_KWARGS))
        try:
            self.inside = True  # torch takes the mode off the stack meanwhile
            traits, kwargs, random = traits_of(function), kwargs or _NO_KWARGS, None
            if self.outline.log.count > self.outline.most_entries and not self._is_out_of_reach():
                self.listener.when_overdue()
            if not traits.only_computes or (kwargs and (kwargs.get("out") is not None or kwargs.get("inplace"))):
                return self._call_with_effects(traits, function, args, kwargs)
            if traits.draws and not self._is_out_of_reach():
                random = self.outline.random.save(kwargs.get("generator"))

            # It leaves its operands alone, so it is recorded afterwards, and only if it has made a tensor.
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                self._record_raised(function, args, kwargs, error)
                raise
            if type(result) in CONSTANTS or (args and result is args[0]):
                return result
            try:
                if not (type(result) is Tensor and self.outline.add_plain(function, args, kwargs, result, random)):
                    self._record_result(traits, function, args, kwargs, result, random)
                if traits.allocates:
                    self.on_allocation(result)
                if traits.tests and args and _is_one_float(args[0]):
                    self._tested = args[0]
            except Exception as error:
                self.caught(error)
            return result
        finally:
            self.inside = False

    def _record_raised(self, function: Any, args: Any, kwargs: dict[str, Any], error: Exception) -> None:
        if not self._is_out_of_reach():
            with self.guard("record a call"):
                self._mark_as_raised(self.outline.add(Role.COMPUTES, function, args, kwargs), error)

    def _record_result(
        self, traits: Traits, function: Any, args: Any, kwargs: dict[str, Any], result: Any, random: RandomState | None
    ) -> None:
        outline, first, tensors = self.outline, args[0] if args else None, tensors_within(result)
        if not tensors or self._is_out_of_reach() or (traits.moves and self._only_fetches_data(first, tensors[0])):
            return
        entry = outline.add(Role.COMPUTES, function, args, kwargs)
        entry.random = random
        outline.name_results(entry, tensors, first if outline.is_or_views_a_weight(first) else None)

    def _call_with_effects(self, traits: Traits, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.role is None or self._is_out_of_reach():
            return function(*args, **kwargs)
        if traits.touches_gradient:
            self.listener.before_gradients_change()
        if traits.adds_hook:
            return function(args[0], self._watching(args[1], args[0].is_leaf))
        if traits.makes_a_leaf and args and self.outline.is_a_new_weight(args[0]):
            self.outline.forget(args[0], computed=False)
            return function(*args, **kwargs)
        if traits.role is Role.READS:
            return self._read(function, args, kwargs)
        if traits.role is not Role.COMPUTES or not traits.touches_gradient:
            return self._change(traits, function, args, kwargs)
        gradient = function(*args)
        with self.guard("record a call"):
            self._record_result(traits, function, args, kwargs, gradient, None)
        return gradient

    def _only_fetches_data(self, source: Any, result: Tensor) -> bool:
        """Returns whether the call only takes a batch from a large table, or moves it between devices.

        The result is then the data to keep.
        """
        parts = source if type(source) in (list, tuple) else [source]
        leaves_a_device = isinstance(source, Tensor) and result.is_cpu and not source.is_cpu
        if (sum(map(nbytes_of, parts)) <= CHEAP_BYTES and not leaves_a_device) or result.requires_grad:
            return False
        if any(isinstance(part, nn.Parameter) or self.outline.was_made_here(part) for part in parts):
            return False
        return result.element_size() >= parts[0].itemsize or not result.is_floating_point()

    def _change(self, traits: Traits, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a write, a backward pass or a collective. It records the call first, before the operands change."""
        outline, role, entry = self.outline, traits.role, None
        targets: list[Tensor] = []
        if role is Role.COLLECTIVE:
            targets = tensors_within((args, kwargs))
        elif role is not Role.BACKWARD:
            out = kwargs.get("out")
            targets = tensors_within(next(iter(args or kwargs.values())) if out is None else out)
            is_weight = not traits.touches_gradient and any(map(outline.is_or_views_a_weight, targets))
            role = Role.WRITES_A_WEIGHT if is_weight else Role.WRITES
            if is_weight and any(type(arg) is float and math.isinf(arg) for arg in (*args, *kwargs.values())):
                outline.has_written_an_infinity = True
        try:
            entry = self._record_change(role, traits, targets, function, args, kwargs)
        except Exception as error:
            self.caught(error)
        result = function(*args, **kwargs)
        if entry is not None:
            for tensor in targets:
                outline.follow_write(tensor)
            is_its_target = bool(targets) and result is targets[0]
            if result is not None and not is_its_target and role is not Role.COLLECTIVE:
                outline.name_results(entry, tensors_within(result))
        return result

    def _record_change(
        self, role: Role, traits: Traits, targets: list[Tensor], function: Any, args: Any, kwargs: dict[str, Any]
    ) -> Entry | None:
        outline = self.outline
        if role is Role.WRITES and not traits.touches_gradient and any(map(self._is_large_data, targets)):
            # An average of the weights, or a staging buffer. It is copied if the step goes on to use it.
            computed = function is not Tensor.copy_ or outline.holds_tensors(args[1:])
            for tensor in targets:
                outline.before_writing(tensor)
                outline.forget(tensor, computed)
            return None
        if role is Role.COLLECTIVE:
            entry = outline.add(role, function, [tensor for tensor in targets if outline.was_made_here(tensor)], {})
            for tensor in targets:
                outline.forget(tensor, computed=True)
            return entry
        entry = outline.add(role, function, args, kwargs)
        if traits.draws and role is not Role.BACKWARD:
            entry.random = outline.random.save(kwargs.get("generator"))
        if role is Role.BACKWARD:
            loss = tensors_within(args[:1])[:1]
            entry.expected = loss[0].detach() if loss and _is_one_float(loss[0]) else None
        return entry

    def _is_large_data(self, tensor: Tensor) -> bool:
        return nbytes_of(tensor) > CHEAP_BYTES and not self.outline.was_made_here(tensor)

    def _read(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a call that reads a number, and checks the number. The script already pays for the sync."""
        result, tensor = function(*args, **kwargs), args[0]
        tested, self._tested = self._tested, None
        try:
            if tested is not None and tensor.dtype is torch.bool:
                self.record_number(tested, tested.item())
            if _is_one_float(tensor) and (tensor.dim() == 0 or not hasattr(result, "__array_interface__")):
                self.record_number(tensor, result if type(result) is float else tensor.item())
            elif self.outline.slot_of(tensor) is not None and type(result) is not str:
                self._record_read(methodcaller(function.__name__, *args[1:], **kwargs), tensor)
            if hasattr(result, "__array_interface__"):  # NumPy may write to it from now on
                self.outline.forget(tensor, computed=False)
        except Exception as error:
            self.caught(error)
        return result

    def record_number(self, tensor: Tensor, number: float) -> None:
        if math.isfinite(number):
            return
        entry = self._record_read(_ITEM, tensor)
        entry.expected = number
        if not self.outline.bad_reads and self.outline.comes_from_a_model(entry):
            self.outline.bad_reads.append(entry.call_stack)

    def _record_read(self, function: Callable[..., Any], tensor: Tensor) -> Entry:
        frame_ids: list[int] = []
        entry = self.outline.add(Role.READS, function, (tensor,), {}, frame_ids)
        entry.frame_ids = frame_ids
        return entry

    def _watching(self, hook: Callable[[Tensor], Any], is_on_a_leaf: bool) -> Callable[[Tensor], Any]:
        """Wraps a gradient hook, to detect whether it changes the gradient.

        A replay skips the script's hooks, which matters only for such a hook. A leaf is the same tensor in a replay, so
        there the hook can run.
        """
        outline, changes = self.outline, False

        def watched(gradient: Tensor) -> Any:
            nonlocal changes
            if in_rerun():
                return hook(gradient) if changes else None
            changed = hook(gradient)
            if changed is not None and changed is not gradient:
                changes = True
                outline.changed_by_a_hook = outline.changed_by_a_hook or not is_on_a_leaf
            return changed

        return watched


def _is_one_float(value: Any) -> bool:
    return type(value) in PLAIN and value.dtype in REDUCIBLE and value.numel() == 1 and not value.is_meta


def _play_compiled(function: Any, compile: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    return compile(function)(*args, **kwargs)


def _modules_of(function: Callable[..., Any]) -> list[nn.Module]:
    """Returns the modules that a function can reach. It searches once, because compiled code hides their calls."""
    if (found := _modules_of_function.get(function)) is None:
        found = _modules_of_function[function] = [weakref.ref(module) for module in modules_within_reach(function)]
    return [module for reference in found if (module := reference()) is not None]
