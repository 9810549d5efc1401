"""Intercepts every call of the model's modules."""

import bisect
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ..._data.record import Label
from ..._torch import private
from ..._torch.containers import tensors_in, tensors_in_objects
from ..._torch.frames import runs_foreign_code, user_stack
from ..state import Call, Context, LayerLog, Tracker
from . import dispatch
from .gradients import GradientInterceptor


class ModuleInterceptor:
    """Wraps the call of every module, which unlike a hook leaves no mark on any module and turns off no fast path."""

    def __init__(self, context: Context, tracker: Tracker, supervisor: dispatch.Supervisor | None) -> None:
        self.context, self.tracker, self.supervisor = context, tracker, supervisor
        self.position, self.log, self.names = context.position, context.log, context.index.names
        self.gradients, self.ran_compiled = GradientInterceptor(context, tracker), False
        self.adopt: Callable[[nn.Module, bool], None] | None = None  # if the model is still to be found
        self.before_the_model: Callable[[], None] = lambda: None
        self.sees_wrappers = False  # the module inside a compiled one is called in untraced code
        self._outsiders: dict[int, str] = {}
        self._alive: list[weakref.ref[nn.Module]] = []
        self._repeats: tuple[int, dict[str, int]] = (-1, {})

    def call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        position, name = self.position, self.names.get(id(module))
        if threading.get_ident() != position.thread and not position.in_backward_node():
            position.other_threads |= name is not None
            return original(module, *args, **kwargs)
        current = position.current
        outer, entry, outsider, call = current.call, current.entry, current.outsider, None
        try:
            current.entry = (sys._getframe(), user_stack(sys._getframe(1), *entry))
            if name is None and self.adopt and not self.log.stopped:
                self.adopt(module, outer is None)
                name = self.names.get(id(module))
            if name is None and self.sees_wrappers:
                name = self.names.get(id(private.inside_compiled(module)))
            if outer is None:
                self.before_the_model()
            if self.supervisor:
                self.supervisor.before_module()
            if name is None or (self.log.stopped if outer else self.context.stands_aside()):
                if self.supervisor:
                    self.supervisor.before_foreign_module(module)
                if outer is None and not self.log.stopped:
                    current.outsider = self._meet(module)
                return original(module, *args, **kwargs)
            current.call = call = self._begin(name, module, outer)
            call.arguments = (args, kwargs)
            try:
                self.tracker.enter(call, module, args, kwargs)
            except Exception as error:
                self.context.guard(f"read the inputs of {name or 'the model'}").caught(error)
            result = original(module, *args, **kwargs)
            self._leave(call, result)
            return result
        finally:
            if call:
                call.arguments = ()
            current.call, current.entry, current.outsider = outer, entry, outsider

    def _meet(self, module: nn.Module) -> Call | None:
        """Returns a Call for a module outside the model, such as a teacher.

        It is named after the outermost one's class.
        """
        if id(module) not in self._outsiders and not isinstance(module, private.wrapper_types()):
            with self.context.guard(f"read the weights of a {type(module).__name__}"), private.Quiet():
                root = type(module).__name__
                for name, inner in module.named_modules(prefix=root):
                    self._outsiders[id(inner)] = name
                    self._forget_with(inner, self._outsiders)
                named = [(t, Label("parameter", None, name)) for name, t in module.named_parameters(root)]
                self.tracker.meet_outsider(
                    named + [(t, Label("buffer", None, n)) for n, t in module.named_buffers(root)]
                )
        return Call(None, outsider=self._outsiders[id(module)]) if id(module) in self._outsiders else None

    def apply_replicas(
        self, original: Callable[..., Any], wrapper: Any, replicas: Any, inputs: Any, kwargs: Any
    ) -> Any:
        """Runs the replicas of `nn.DataParallel` one after another, because their own threads would not be traced."""
        if threading.get_ident() != self.position.thread or len(replicas) < 2:
            return original(wrapper, replicas, inputs, kwargs)
        for replica in replicas:
            for module, twin in zip(wrapper.module.modules(), replica.modules()):
                if id(module) in self.names:
                    self.names[id(twin)] = self.names[id(module)]
                    self._forget_with(twin, self.names)
        self.log.rows_are_samples = False  # each replica has only a part of the batch
        each = zip(replicas, inputs, kwargs, wrapper.device_ids)
        with private.autocast_as_on_a_new_thread():
            return [nn.parallel.parallel_apply([r], [i], [k], [device])[0] for r, i, k, device in each]

    def _forget_with(self, module: nn.Module, table: dict[int, str]) -> None:
        """Removes the module from the table when it is freed, because its id may be reused.

        The callback runs no Python code, in which a signal handler's error would be lost.
        """
        key = id(module)
        self._alive.append(weakref.ref(module, partial(table.pop, key)))

    def _begin(self, name: str, module: nn.Module, parent: Call | None) -> Call:
        position = self.position
        layer = self.log.layers.get(name) or self.log.layers.setdefault(name, LayerLog())
        start = private.sequence_nr()
        if position.backward is not None and layer.starts:
            call = Call(name, self._repeated_call(name, layer), parent, start, True)
        else:
            call = Call(name, len(layer.starts), parent, start, False)
            layer.starts.append(start)
        call.foreign = runs_foreign_code(module)
        if parent is None:
            position.after_backward = False
            self.ran_compiled = self.ran_compiled or private.in_compiled_function(sys._getframe())
        elif parent.leaf and not isinstance(module, ParametrizationList):  # that only computes the parent's weight
            parent.leaf = False
        position.order += 1
        if position.order > dispatch.MAX_OPS:
            self.log.stop(f"{dispatch.MAX_OPS:,} ops")
        return call

    def _repeated_call(self, name: str, layer: LayerLog) -> int:
        """Returns which earlier call a checkpoint is recomputing, judged by the position of its autograd node."""
        node = private.current_node()
        if node is None:
            return len(layer.starts) - 1
        number = private.node_number(node)
        if private.function_class(node) is None:  # the node is at the end of the recomputed region
            return max(bisect.bisect_right(layer.starts, number) - 1, 0)
        if self._repeats[0] != number:
            self._repeats = (number, {})
        seen = self._repeats[1][name] = self._repeats[1].get(name, -1) + 1
        return min(bisect.bisect_right(layer.starts, number) + seen, len(layer.starts) - 1)

    def _leave(self, call: Call, result: Any) -> None:
        try:
            with self.context.guard.lock, private.quiet_for(result):
                outputs = (
                    [result] if type(result) is Tensor else tensors_in(result) or list(tensors_in_objects(result, 2))
                )
                for output, seen in zip(outputs, self.tracker.leave(call, outputs)):
                    if seen is not None and not call.repeat:
                        self.log.layers[call.name].activations.append(seen)
                        if call.parent is None:
                            self.log.watched.append((Label("output", call.name), seen, False))
                    if output.requires_grad:
                        self.gradients.expect(call, output, seen)
                if call.parent is None and not call.repeat:
                    self.tracker.leave_model(call, result, outputs)
        except Exception as error:
            self.context.guard(f"read the outputs of {call.name or 'the model'}").caught(error)
