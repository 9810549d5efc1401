"""Measures only at module boundaries, and takes the dataflow from autograd."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._data.record import Label
from ..._measure import Reading, is_finite
from ..._torch import private
from ..._torch.containers import named_tensors, tensors_in
from ..._torch.distributed import world_size
from ..._torch.tensors import local_float, plain_storage
from ..intercept import GradientHook
from ..state import Call, Context, Tracker
from .events import BoundaryHistory, Crossing, StoredTensor

_GRADIENT = Label("gradient")
_MASKS = ("MaskedFill", "Where", "ConstantPadNd", "IndexPut", "CopySlices", "Fill")
_ADDS = ("Add", "Sub")
# These hand a gradient on unchanged.
_HARMLESS = ("Add", "View", "UnsafeView", "Transpose", "Permute", "Clone", "Cat", "Slice", "Select", "Alias")
_MASK, _ADD, _PASSES, _ACCUMULATES = 1, 2, 4, 8
_traits: dict[type, int] = {}


def _traits_of(node: Any) -> int:
    name = type(node).__name__.rstrip("0123456789").removesuffix("Backward")
    traits = sum(trait for trait, names in ((_MASK, _MASKS), (_ADD, _ADDS), (_PASSES, _HARMLESS)) if name in names)
    if hasattr(node, "variable"):
        traits |= _ACCUMULATES
    _traits[type(node)] = traits
    return traits


class ModuleTracker(Tracker):
    def __init__(self, context: Context) -> None:
        self.context, self.position, self.log, self.meter = context, context.position, context.log, context.meter
        self.history = BoundaryHistory(self.log)
        self._by_node: dict[tuple[int, int], Crossing] = {}
        self._by_tensor: dict[int, tuple[weakref.ref[Any], int, Crossing]] = {}
        self._measured: dict[int, tuple[weakref.ref[Any], Any, Reading]] = {}
        self._gradients: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # as last read
        self._outside: list[Crossing] = []
        self._has_leaves = False  # a crossing is a leaf of the autograd graph
        self._measure = self.meter.take
        self._distributed = world_size() > 1

    def _read(self, tensor: Tensor, reuse: bool = True) -> Reading | None:
        """Returns one reading for each version of a storage, however many modules and views pass it on."""
        inner: Tensor | None = tensor
        if (storage := plain_storage(tensor)) is None:
            if (inner := local_float(tensor)) is None:
                return None
            storage = inner.untyped_storage()
        assert inner is not None
        size = inner.nbytes
        if storage.nbytes() != size:
            return self._measure(inner) if storage.nbytes() or not size else None
        version = private.version_of(inner)
        known = self._measured.get(id(storage))
        if reuse and known and known[0]() is storage and known[1] == version and known[2].dtype is inner.dtype:
            return known[2]
        reading = self._measure(inner)
        self._measured[id(storage)] = (weakref.ref(storage), version, reading)
        return reading

    def _find(self, tensor: Tensor) -> Crossing | None:
        node = tensor.grad_fn
        if node is not None:
            return self._by_node.get((private.node_number(node), tensor.output_nr))
        known = self._by_tensor.get(id(tensor))
        return known[2] if known and known[0]() is tensor and known[1] == private.version_of(tensor) else None

    def _file(self, tensor: Tensor, crossing: Crossing, call: Call | None) -> None:
        node = tensor.grad_fn
        if node is None:
            if not isinstance(tensor, torch.nn.Parameter):
                self._has_leaves = self._has_leaves or tensor.requires_grad
                self._by_tensor[id(tensor)] = (weakref.ref(tensor), private.version_of(tensor), crossing)
            return
        self._by_node[private.node_number(node), tensor.output_nr] = crossing
        base = private.base_of(tensor)
        if call and base is not None and base.grad_fn is not None:  # the way round a view that is changed in place
            number = private.node_number(base.grad_fn)
            if number >= call.start:
                self._by_node[number, base.output_nr] = crossing

    def _make(self, tensor: Tensor, call: Call | None, before: Crossing | None = None, again: bool = False) -> Crossing:
        """Returns a crossing for a tensor that was computed in `call`'s own code, or outside the model."""
        scope = call.scope if call else self._outside
        reading = before.reading if before and not again else self._read(tensor, not (again or tensor.is_inference()))
        crossing = Crossing(self.position.order, call, reading, scope, len(scope))
        crossing.first = crossing
        if before is not None:
            crossing.parents[before] = True
            crossing.masked, crossing.first = before.masked, before.first
        elif tensor.grad_fn is not None:
            self._walk(tensor.grad_fn, crossing)
        else:
            crossing.masked = torch.is_grad_enabled() and not tensor.requires_grad and not scope
        self.history.crossings.append(crossing)
        return crossing

    def _walk(self, start: Any, crossing: Crossing) -> None:
        """Walks the autograd graph back to the nearest crossings. True marks one that gets the gradient unchanged."""
        by_node, parents, number_of = self._by_node, crossing.parents, private.node_number
        skips_leaves = not (self._distributed or self._has_leaves)
        stack, seen = [(start, True)], {start}
        while stack:
            node, direct = stack.pop()
            traits = _traits.get(type(node))
            if traits is None:
                traits = _traits_of(node)
            if traits & _ACCUMULATES:
                if self._distributed:
                    self._await_local_gradient(node, crossing)
                if self._has_leaves and (leaf := self._find(node.variable)) is not None:
                    parents[leaf] = False
                continue
            crossing.masked = crossing.masked or bool(traits & _MASK)
            direct = direct and bool(traits & _PASSES)
            for following, position in node.next_functions:
                if following is None:
                    crossing.masked = crossing.masked or bool(traits & _ADD)
                elif skips_leaves and type(following) is private.AccumulateGrad:
                    continue
                elif (found := by_node.get((number_of(following), position))) is not None:
                    parents[found] = parents.get(found, True) and direct
                elif following not in seen:
                    seen.add(following)
                    stack.append((following, direct))

    def _await_local_gradient(self, node: Any, crossing: Crossing) -> None:
        """Reads this rank's own gradient, before a collective mixes in the others'."""
        owner = crossing.call.name if crossing.call else None

        def arrived(gradients: Any) -> None:
            with private.Quiet():
                if gradients[0] is not None and (reading := self._read(gradients[0], False)) is not None:
                    self.history.local_gradients.append((owner, reading))

        self.history.distributed = True
        self.context.hooks.append(node.register_prehook(arrived))

    def introduce(self, named: list[tuple[Tensor, Label]]) -> None:
        with self._in_one_batch():
            for tensor, label in self.doubtful([entry for entry in named if entry[1] not in self.history.stored]):
                if (reading := self._read(tensor, False)) is not None:
                    self.history.remember(StoredTensor(0, label, reading, None, -1))

    def doubtful(self, named: list[tuple[Tensor, Label]]) -> list[tuple[Tensor, Label]]:
        """Returns the tensors that may be non-finite. It checks them all in one pass if that needs no sync."""
        if self.meter.defer_all or self.history.tainted or not all(tensor.is_cpu for tensor, _ in named):
            return named
        unread = [entry for entry in named if entry[1].role != "gradient" or not self._is_unchanged(entry[0])]
        return [] if is_finite([tensor for tensor, _ in unread]) else unread

    def _is_unchanged(self, gradient: Tensor) -> bool:
        known = self._gradients.get(id(gradient))
        return known is not None and known[0]() is gradient and known[1] == private.version_of(gradient)

    def enter(self, call: Call, module: Any, args: Any, kwargs: Any) -> None:
        call.scope = scope = []
        if call.parent is None:
            inputs = [*named_tensors(args, "args"), *named_tensors(kwargs, "kwargs")]
        else:
            inputs = [("", tensor) for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args)]
        for path, tensor in inputs:
            crossing = self._find(tensor)
            if crossing is None:
                with self.context.guard.lock, private.quiet_for(tensor):
                    crossing = self._make(tensor, call.parent)
                crossing.flow = self._join(crossing.parents)
                if call.parent is None and not call.repeat and not crossing.parents:
                    crossing.label = Label("input", "", path)
                self._file(tensor, crossing, None)
                if tensor.grad_fn is not None and call.parent is not None:
                    hook = GradientHook(self.context, self, [(None, False, crossing)], tensor.output_nr)
                    self.context.hooks.append(tensor.grad_fn.register_prehook(hook))
            scope.append(crossing)
        call.inputs = len(scope)

    def _join(self, crossings: Any) -> int | None:
        return next(iter(crossings)).flow if len(crossings) == 1 else self.log.flow.join(c.flow for c in crossings)

    def leave(self, call: Call, outputs: list[Tensor]) -> list[Any]:
        crossings = [self._make(output, call, self._find(output), call.foreign) for output in outputs]
        if call.leaf:
            inputs = call.scope[: call.inputs]
            # Inputs that need no gradient are invisible to autograd, yet they flowed in too.
            parent = self._join(set(inputs).union(*[crossing.parents for crossing in crossings]))
            flow = self.log.flow.add(call.name, parent)
        for output, crossing in zip(outputs, crossings):
            if call.leaf and not crossing.parents:
                crossing.parents.update(dict.fromkeys(inputs, False))
            crossing.flow = flow if call.leaf else self._join(crossing.parents)
            crossing.tracked = output.requires_grad
            self._file(output, crossing, call)
        (call.parent.scope if call.parent else self._outside).extend(crossings)
        return [crossing if crossing.reading is not None else None for crossing in crossings]

    def observe(self, tensor: Tensor, label: Label | None = None) -> Any:
        if label is not None and label.role == "loss":
            crossing = self._find(tensor) or self._make(tensor, None)
            return crossing if crossing.reading is not None else None
        # The version counter misses batch norm's and a fused optimizer's writes, and those through `.data`.
        reading = self._read(tensor, False)
        if reading is None:
            return None
        if label is not None and label.role == "gradient":
            self._gradients[id(tensor)] = (weakref.ref(tensor), private.version_of(tensor))
        self.position.order += 1
        if label is None:
            return StoredTensor(self.position.order, Label("gradient"), reading, None, -1)
        phase = "backward" if self.position.backward else "optimizer" if self.position.after_backward else "forward"
        stored = StoredTensor(self.position.order, label, reading, phase, len(self.log.passes) - 1)
        # While all that is stored has been finite, there is no history worth keeping.
        clean = not self.history.tainted and reading.counts is None and reading.low <= reading.high
        return stored if clean else self.history.remember(stored)

    @contextmanager
    def _in_one_batch(self) -> Iterator[None]:
        self._measure = self.meter.queue
        try:
            yield
        finally:
            self._measure = self.meter.take
            self.meter.launch()

    def observe_all(self, named: list[tuple[Tensor, Label]], again: bool = False) -> list[Any]:
        with self._in_one_batch():
            return [self.observe(tensor, label) for tensor, label in named]

    def observe_gradient(self, gradient: Tensor, output: Any) -> Any:
        reading = self._read(gradient)
        if reading is None:
            return None
        self.position.order += 1
        observation = StoredTensor(self.position.order, _GRADIENT, reading, "backward", len(self.log.passes) - 1)
        if output is not None:
            output.gradients.append(observation)
        if self.position.backward is not None and gradient.dtype is torch.float16:
            self.position.backward.narrow_gradients.append(reading)
        return observation

    def settle(self) -> None:
        self._by_tensor.clear()
        self._gradients.clear()
        self.context.fetch()

    def events(self, observation: Any) -> tuple[int, ...]:
        return self.history.events(observation)
