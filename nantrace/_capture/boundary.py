"""The tracker behind `ops=False`: measures only at module boundaries, and takes the dataflow from autograd."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .._record import Label
from . import finite, private
from .gradients import Receiver
from .meter import Reading
from .model import world_size
from .points import Point, PointEvents, Stored
from .sites import Call
from .state import State
from .tensors import is_float, local, named_tensors, plain_storage, tensors_in

_MASKS = ("MaskedFill", "Where", "ConstantPad", "IndexPut", "CopySlices", "Fill")
# These hand a gradient on unchanged.
_HARMLESS = ("AddBackward", "View", "UnsafeView", "Transpose", "Permute", "Clone", "Cat", "Slice", "Select", "Alias")
_MASK, _ADD, _PASSES, _ACCUMULATES = 1, 2, 4, 8
_traits: dict[type, int] = {}


def _traits_of(node: Any) -> int:
    name = type(node).__name__
    traits = _MASK * name.startswith(_MASKS) | _ADD * name.startswith(("AddBackward", "SubBackward"))
    _traits[type(node)] = traits | _PASSES * name.startswith(_HARMLESS) | _ACCUMULATES * hasattr(node, "variable")
    return _traits[type(node)]


class BoundaryTracker:
    def __init__(self, state: State) -> None:
        self.state = state
        self.history = PointEvents(state)
        self._by_node: dict[tuple[int, int], Point] = {}
        self._by_tensor: dict[int, tuple[weakref.ref[Any], int, Point]] = {}
        self._measured: dict[int, tuple[weakref.ref[Any], Any, Reading]] = {}
        self._gradients: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # as last read
        self._outside: list[Point] = []
        self._has_leaves = False  # a point is a leaf of the autograd graph
        self._distributed = world_size() > 1

    def _read(self, tensor: Tensor, reuse: bool = True) -> Reading | None:
        """One reading for each version of a storage, however many modules and views pass it on."""
        inner: Tensor | None = tensor
        if (storage := plain_storage(tensor)) is None:
            inner = local(tensor)
            if inner is None or not is_float(inner):
                return None
            storage = inner.untyped_storage()
        assert inner is not None
        size = inner.nbytes
        if storage.nbytes() != size:
            return self.state.meter.take(inner) if storage.nbytes() or not size else None
        version = private.version_of(inner)
        known = self._measured.get(id(storage))
        if reuse and known and known[0]() is storage and known[1] == version and known[2].dtype is inner.dtype:
            return known[2]
        reading = self.state.meter.take(inner)
        self._measured[id(storage)] = (weakref.ref(storage), version, reading)
        return reading

    def _find(self, tensor: Tensor) -> Point | None:
        node = tensor.grad_fn
        if node is not None:
            return self._by_node.get((private.node_number(node), tensor.output_nr))
        known = self._by_tensor.get(id(tensor))
        return known[2] if known and known[0]() is tensor and known[1] == private.version_of(tensor) else None

    def _file(self, tensor: Tensor, point: Point, call: Call | None) -> None:
        node = tensor.grad_fn
        if node is None:
            if not isinstance(tensor, torch.nn.Parameter):
                self._has_leaves = self._has_leaves or tensor.requires_grad
                self._by_tensor[id(tensor)] = (weakref.ref(tensor), private.version_of(tensor), point)
            return
        self._by_node[private.node_number(node), tensor.output_nr] = point
        base = private.base_of(tensor)
        if call and base is not None and base.grad_fn is not None:  # the way round a view that is changed in place
            number = private.node_number(base.grad_fn)
            if number >= call.start:
                self._by_node[number, base.output_nr] = point

    def _make(self, tensor: Tensor, call: Call | None, before: Point | None = None) -> Point:
        """A point for a tensor that was computed in `call`'s own code, or outside the model."""
        scope = call.scope if call else self._outside
        reading = before.reading if before is not None else self._read(tensor, not tensor.is_inference())
        point = Point(self.state.order, call, reading, scope)
        if before is not None:
            point.parents[before] = True
            point.masked, point.first = before.masked, before.first
        elif tensor.grad_fn is not None:
            self._walk(tensor.grad_fn, point)
        else:
            point.masked = torch.is_grad_enabled() and not tensor.requires_grad and not scope
        self.history.points.append(point)
        return point

    def _walk(self, start: Any, point: Point) -> None:
        """Back through the autograd graph to the nearest points. True for one that gets the gradient unchanged."""
        by_node, parents, number_of = self._by_node, point.parents, private.node_number
        skips_leaves = not (self._distributed or self._has_leaves)
        stack, seen = [(start, True)], {start}
        while stack:
            node, direct = stack.pop()
            traits = _traits.get(type(node))
            if traits is None:
                traits = _traits_of(node)
            if traits & _ACCUMULATES:
                if self._distributed:
                    self._await_local_gradient(node, point)
                if self._has_leaves and (leaf := self._find(node.variable)) is not None:
                    parents[leaf] = False
                continue
            point.masked = point.masked or bool(traits & _MASK)
            direct = direct and bool(traits & _PASSES)
            for following, position in node.next_functions:
                if following is None:
                    point.masked = point.masked or bool(traits & _ADD)
                elif skips_leaves and type(following) is private.AccumulateGrad:
                    continue
                elif (found := by_node.get((number_of(following), position))) is not None:
                    parents[found] = parents.get(found, True) and direct
                elif following not in seen:
                    seen.add(following)
                    stack.append((following, direct))

    def _await_local_gradient(self, node: Any, point: Point) -> None:
        """This rank's own gradient, before a collective mixes in the others'."""
        owner = point.call.name if point.call else None

        def arrived(gradients: Any) -> None:
            with private.Quiet():
                if gradients[0] is not None and (reading := self._read(gradients[0], False)) is not None:
                    self.history.local_gradients.append((owner, reading))

        self.history.distributed = True
        self.state.handles.append(node.register_prehook(arrived))

    def introduce(self, named: list[tuple[Tensor, Label]]) -> None:
        for tensor, label in self.doubtful([entry for entry in named if entry[1] not in self.history.stored]):
            if (reading := self._read(tensor, False)) is not None:
                self.history.remember(Stored(0, label, reading, None, -1))

    def doubtful(self, named: list[tuple[Tensor, Label]]) -> list[tuple[Tensor, Label]]:
        """One pass over them all, where reading its result is free."""
        if self.state.meter.defer_all or self.history.tainted or not all(tensor.is_cpu for tensor, _ in named):
            return named
        unread = [entry for entry in named if entry[1].role != "gradient" or not self._is_unchanged(entry[0])]
        return [] if finite.is_finite([tensor for tensor, _ in unread]) else unread

    def _is_unchanged(self, gradient: Tensor) -> bool:
        known = self._gradients.get(id(gradient))
        return known is not None and known[0]() is gradient and known[1] == private.version_of(gradient)

    def enter(self, call: Call, args: Any, kwargs: Any) -> None:
        call.scope = scope = []
        if call.parent is None:
            inputs = [*named_tensors(args, "args"), *named_tensors(kwargs, "kwargs")]
        elif len(args) == 1 and not kwargs and type(args[0]) is Tensor:
            inputs = [("", args[0])]
        else:
            inputs = [("", tensor) for tensor in tensors_in([*args, *kwargs.values()])]
        for path, tensor in inputs:
            point = self._find(tensor)
            if point is None:
                with private.quiet_for(tensor):
                    point = self._make(tensor, call.parent)
                point.flow = self._join(point.parents)
                if call.parent is None and not call.repeat and not point.parents:
                    point.label = Label("input", "", path)
                self._file(tensor, point, None)
                if tensor.grad_fn is not None and call.parent is not None:
                    receiver = Receiver(self.state, self, None, False, point, tensor.output_nr)
                    self.state.handles.append(tensor.grad_fn.register_prehook(receiver))
            scope.append(point)
        call.inputs = len(scope)

    def _join(self, points: Any) -> int | None:
        if len(points) == 1:
            for point in points:
                return point.flow
        return self.state.flow.join([point.flow for point in points])

    def leave(self, call: Call, outputs: list[Tensor]) -> list[Any]:
        points = [self._make(output, call, self._find(output)) for output in outputs]
        if call.leaf:
            inputs = call.scope[: call.inputs]
            # Inputs that need no gradient are invisible to autograd, yet they flowed in too.
            parent = self._join(set(inputs).union(*[point.parents for point in points]))
            flow = self.state.flow.add(call.name, () if parent is None else (parent,))
        for output, point in zip(outputs, points):
            if call.leaf and not point.parents:
                point.parents.update(dict.fromkeys(inputs, False))
            point.flow = flow if call.leaf else self._join(point.parents)
            point.tracked = output.requires_grad
            self._file(output, point, call)
        (call.parent.scope if call.parent else self._outside).extend(points)
        return [point if point.reading is not None else None for point in points]

    def look(self, tensor: Tensor, label: Label | None = None) -> Any:
        if label is not None and label.role == "loss":
            point = self._find(tensor) or self._make(tensor, None)
            return point if point.reading is not None else None
        # The version counter misses batch norm's and a fused optimizer's writes, and those through `.data`.
        reading = self._read(tensor, False)
        if reading is None:
            return None
        if label is not None and label.role == "gradient":
            self._gradients[id(tensor)] = (weakref.ref(tensor), private.version_of(tensor))
        self.state.order += 1
        if label is None:
            return Stored(self.state.order, Label("gradient"), reading, None, -1)
        phase = "backward" if self.state.backward else "optimizer" if self.state.after_backward else "forward"
        stored = Stored(self.state.order, label, reading, phase, len(self.state.passes) - 1)
        # While all that is stored has been finite, there is no history worth keeping.
        clean = not self.history.tainted and reading.counts is None and reading.low <= reading.high
        return stored if clean else self.history.remember(stored)

    def look_at_gradient(self, gradient: Tensor, output: Any) -> Any:
        reading = self._read(gradient)
        if reading is None:
            return None
        state = self.state
        state.order += 1
        look = Stored(state.order, _GRADIENT, reading, "backward", len(state.passes) - 1)
        if output is not None:
            output.gradients.append(look)
        if state.backward is not None and gradient.dtype is torch.float16:
            state.backward.narrow_gradients.append(reading)
        return look

    def start_backward(self, roots: Any, gradients: Any) -> None:
        """Every gradient that is measured here descends from the loss, so there is nothing to mark."""

    def end_backward(self) -> None:
        """Nothing is held, so nothing needs fetching before the block ends."""

    def settle(self) -> None:
        self._by_tensor.clear()
        self._gradients.clear()
        self.state.meter.fetch()

    def events(self, look: Any) -> tuple[int, ...]:
        return self.history.events(look)


_GRADIENT = Label("gradient")
