"""Runs a step again, and leaves tensors, gradients, Python's state and the random state as they were."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._analysis import analyse
from .._capture import Capture
from .._data import ops, signals
from .._data.failures import Refused
from .._data.findings import Findings
from .._hooks.events import in_rerun, running_reruns, this_thread
from .._torch import private
from .._torch.containers import map_tensors
from .._torch.devices import wait_for
from .._torch.distributed import Ranks, data_parallel_of, is_parallel, world_size
from .._torch.model import Model, ModelIndex, gradient_of
from .._torch.opinfo import OpInfo
from .._torch.patching import patch
from .._torch.randomness import RandomState, devices_of, global_sources, reseed_recurrent_layers, source_of
from .._torch.tensors import autograd_nodes, is_readable, local
from .gradients import offload_gradients
from .reachable import PythonState

SMALL = 1 << 16  # elements


class Rerun:
    """A context that undoes whatever running the model changes.

    `roots` lead to the Python state to restore. `together` is the ranks that are doing the same. A `draw` other than 0
    reseeds every generator, and `drew` says afterwards whether any was used. `hosted` means that a run's monitor
    started the rerun.
    """

    def __init__(
        self, model: Model, roots: Any, together: Ranks = frozenset(), draw: int = 0, hosted: bool = False
    ) -> None:
        self.model, self.index, self.roots, self.together = model, ModelIndex(model), roots, together
        self.draw, self.drew, self.hosted = draw, False, hosted
        self.gives_way = False  # it ends at the next module call if a signal arrives
        self.switches: dict[str, bool] = {}  # that an experiment sets, whatever the script had
        self._undo = ExitStack()
        self._kept: dict[tuple[str, int], Any] = {}  # what is already being looked after, and in which way
        self._bytes_copied: Counter[int] = Counter()  # by the id of their storage
        self._only: set[int] | None = None  # in a sharded model, the storages that are ours to look after

    def __enter__(self) -> Rerun:
        with self._undo as undo:
            undo.enter_context(signals.held_back())  # or what a handler does would be undone too
            undo.callback(setattr, this_thread, "rerun", this_thread.rerun)
            this_thread.rerun, self._first_node = self, private.sequence_nr()
            running_reruns.append(self)
            undo.callback(running_reruns.remove, self)
            weights = [parameter for _, _, parameter in self.index.parameters()]
            gradients = list(map(gradient_of, weights))
            for weight in weights:
                self.set_gradient_aside(weight)
            reused_gradients = offload_gradients(undo, gradients)
            for weight in weights:  # the rerun's own gradients go before the step's come back
                undo.callback(_drop_gradient, weight)
            modules, sharded = list(self.index.modules.values()), self.index.is_sharded()
            # The library that shards them swaps a module's parameters as it goes.
            state = PythonState([*modules, *self.roots], map(private.parameters_of, modules) if sharded else ())
            undo.callback(state.restore)
            self._older = {id(tensor): tensor for tensor in state.tensors}
            if sharded:
                self._only = {id(t.untyped_storage()) for t in map(local, state.tensors) if t is not None}
            else:
                undo.enter_context(private.before_data_is_rebound(self._before_rebinding_here))
            own = {f"own {at}": source for at, source in enumerate(state.generators)}
            self._devices = devices_of(self.index)
            wait_for(self._devices)  # the step's copies of its data may have been made on any stream
            self._keep_random(RandomState(global_sources(self._devices) | own))
            # Casts cached by an enclosing autocast block belong to a graph that is gone, and ours soon will.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            undo.enter_context(torch.enable_grad())
            for tensor in state.tensors:  # a kernel that bypasses the dispatcher may write these
                if not tensor.requires_grad and local(tensor) is tensor and tensor.numel() <= SMALL:
                    self.keep(tensor)
            for wrapper in self.index.wrappers:
                if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                    self._go_around(wrapper)
            for module in modules:
                if (ddp := data_parallel_of(module)) is not None and ddp is not module:
                    self._go_around_hooks(module, ddp)
            if engine := self.index.engine:
                engine.hide_backward(undo)
            for module in modules:
                _silence_logging(undo, module)
            for (_, _, parameter), reused in zip(self.index.parameters(), reused_gradients):
                self.set_gradient_aside(parameter)  # it may be a twin by now
                if reused is not None:
                    parameter.grad = reused
                for kept in vars(parameter).values():  # such as `main_grad`, to which an extension adds
                    if type(kept) is Tensor and kept.shape == parameter.shape:
                        self.keep(kept)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()
        self._kept.clear()
        self._bytes_copied.clear()
        self._older.clear()

    @property
    def uses_a_device(self) -> bool:
        return bool(self._devices)

    @property
    def is_on_cuda(self) -> bool:
        return any(device.type == "cuda" for device in devices_of(self.index))

    def gradients(self) -> list[Tensor]:
        """Returns the gradients that the rerun has made so far."""
        return [leaf.grad for (way, _), leaf in self._kept.items() if way == "gradient" and leaf.grad is not None]

    def was_within_reach(self, tensor: Tensor) -> bool:
        """Returns whether the tensor was reachable when the rerun began."""
        return id(tensor) in self._older

    def _is_new(self, way: str, thing: Any) -> bool:
        new = (way, id(thing)) not in self._kept
        self._kept[way, id(thing)] = thing
        return new

    def _keep_random(self, before: RandomState) -> None:
        self._undo.callback(before.restore)
        if self.draw:
            before.reseed(self.draw)
        start = RandomState(before.sources)
        self._undo.callback(lambda: setattr(self, "drew", self.drew or start.has_moved()))

    def _go_around(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        """Bypasses DDP, which would count the rerun's calls and gradients."""

        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if ddp.device_ids:
                args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to(ddp.device))
            return ddp.module(*args, **kwargs)

        self._is_new("bypassed", ddp)
        patch(self._undo, ddp, "forward", forward)
        self._use_twins(ddp)

    def _go_around_hooks(self, module: nn.Module, ddp: Any) -> None:
        """Bypasses the DDP hooks of a module that `replicate()` was applied to."""
        self._is_new("bypassed", module)
        private.bypass_hooks_of(ddp, self._undo)
        self._use_twins(module)

    def _use_twins(self, model: nn.Module) -> None:
        twins = {id(weight): private.twin_of(weight) for weight in model.parameters() if type(weight) is nn.Parameter}
        for table in map(private.parameters_of, model.modules()):
            for name, weight in list(table.items()):
                if id(weight) in twins:
                    self.put(table, name, twins[id(weight)])

    def on_exit(self, undo: Callable[..., Any], *args: Any) -> None:
        self._undo.callback(undo, *args)

    def put(self, table: Any, name: str, value: Any) -> None:
        self._undo.callback(table.__setitem__, name, table[name])
        table[name] = value

    def keep(self, tensor: Tensor, whole_storage: bool = False) -> None:
        """Saves a tensor that is about to be written. The copy is kept on the host, because the device may be full."""
        inner = local(tensor)
        if inner is None or not is_readable(inner):
            return
        storage = inner.untyped_storage()
        if self._only is not None and id(storage) not in self._only:
            return
        with private.Quiet():
            self._keep_bytes(inner, whole_storage)
            if self._is_new("history", tensor):
                self._undo.callback(private.history_keeper(tensor))

    def _keep_bytes(self, tensor: Tensor, whole_storage: bool) -> None:
        """Saves only the tensor's own bytes, perhaps a few rows of a dataset, until the whole storage is as cheap."""
        storage = tensor.untyped_storage()
        copied = self._bytes_copied[id(storage)]
        if copied >= storage.nbytes():
            return
        is_expanded = any(step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride()))
        if whole_storage or is_expanded or copied + tensor.nbytes >= storage.nbytes():
            part = _all_bytes_of(tensor)
        else:
            part = _own_bytes_of(tensor)
        if self._is_new(f"bytes {part.storage_offset(), part.shape, part.stride()}", storage):
            self._bytes_copied[id(storage)] += part.nbytes
            self._undo.callback(_put_bytes, part, storage.nbytes(), part.to("cpu", copy=True))

    def set_gradient_aside(self, leaf: Tensor) -> None:
        if leaf.is_leaf and self._is_new("gradient", leaf):
            self._undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
            hooks = private.post_accumulate_hooks(leaf)  # where an optimizer may step inside backward
            self._undo.callback(hooks.update, dict(hooks))
            hooks.clear()

    def spare_leaves(self, roots: list[Any]) -> bool:
        """Sets aside the gradients that a backward pass would add to. Returns whether it reaches an older graph."""
        older = False
        for node in autograd_nodes(roots):
            if not hasattr(node, "variable"):
                older = older or private.node_number(node) < self._first_node
            elif self._only is None:
                self.set_gradient_aside(node.variable)
        return older

    def backward(self, loss: Tensor, gradient: Tensor | None = None) -> None:
        with private.no_autocast():
            loss.backward(gradient, retain_graph=self.spare_leaves([loss]))

    def trace(self, run: Callable[[Capture], object], **options: Any) -> Findings:
        """Traces `run` and returns the findings.

        They include an exception caused by an inf or NaN. Any other is raised.
        """
        capture = Capture(self.model, supervisor=self, hosted=self.hosted, **options)
        capture.start()
        try:
            run(capture)
        except BaseException as error:
            found = analyse(capture.finish(error)())
            if found.raised_on_it and isinstance(error, Exception):
                return found
            raise
        return analyse(capture.finish()())

    def before_collective(self, name: str, ranks: Ranks) -> None:
        if not ranks <= self.together and not (self.index.engine and world_size() == 1):
            raise Refused(f"it calls the collective {name}, which the other ranks would not join")

    def before_op(self, op: OpInfo, older: list[Tensor], generator: Any) -> None:
        if op.name == ops.SEEDS_HIDDEN_GENERATOR:  # the script's next call would have done this
            self.on_exit(reseed_recurrent_layers, self._devices)
        if (source := source_of(generator)) and self._is_new("generator", generator):
            with private.Quiet():
                self._keep_random(RandomState({"": source}))
        for tensor in older:
            self._record_written(tensor)
            if op.view:
                self._before_rebinding(tensor)
            else:
                self.keep(tensor, whole_storage=bool(op.opaque))  # a kernel has only a pointer

    def _record_written(self, tensor: Tensor) -> None:
        with private.Quiet():
            if (inner := local(tensor)) is not None:
                self._is_new("written", inner.untyped_storage())

    def has_written(self, tensor: Tensor) -> bool:
        return (inner := local(tensor)) is not None and ("written", id(inner.untyped_storage())) in self._kept

    def _before_rebinding_here(self, tensor: Tensor) -> None:
        if in_rerun() and running_reruns[-1] is self and not torch.nn.parameter.is_lazy(tensor):
            self._record_written(tensor)
            self._before_rebinding(tensor)

    def _before_rebinding(self, tensor: Tensor) -> None:
        if self._only is None and self._is_new("data", tensor):
            with private.Quiet():
                self._undo.callback(setattr, tensor, "data", tensor.data)

    def before_module(self) -> None:
        if self.gives_way and signals.is_one_waiting():
            raise signals.SignalArrived

    def before_foreign_module(self, module: nn.Module) -> None:
        alone = not self.together and ("bypassed", id(module)) not in self._kept
        if alone and is_parallel(module) and world_size() > 1:
            raise Refused(f"it calls a {type(module).__name__} module, which needs every rank")


def _drop_gradient(weight: Tensor) -> None:
    if weight.is_leaf:
        weight.grad = None


def _silence_logging(undo: ExitStack, module: nn.Module) -> None:
    """Disables Lightning's logging. Under DDP, Lightning makes `training_step` part of the module's call."""
    if isinstance(module, private.lightning_types()):
        for name in ("log", "log_dict"):
            patch(undo, module, name, lambda *args, **kwargs: None)
        for logger in getattr(module, "loggers", ()):
            patch(undo, logger, "log_metrics", lambda *args, **kwargs: None)


def _all_bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _own_bytes_of(tensor: Tensor) -> Tensor:
    width = tensor.element_size()
    strides = [step * width for step in tensor.stride()]
    return _all_bytes_of(tensor).as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width)


def _put_bytes(part: Tensor, storage_size: int, saved: Tensor) -> None:
    with private.Quiet():
        was_freed = part.untyped_storage().nbytes() < storage_size
        if not was_freed and not (part.is_cpu and torch.equal(part, saved)):  # it may be a read-only map
            part.copy_(saved)
