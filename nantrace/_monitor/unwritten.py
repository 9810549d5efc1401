"""Names a weight or a buffer that is read although nothing has ever been written to it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from .._data.failures import Guard
from .._data.weak import WeakMap
from .._hooks import calls, compiler
from .._hooks.events import in_rerun
from .._torch import private
from .._torch.containers import tensors_in
from .._torch.model import ModelIndex
from .._torch.opinfo import OpInfo
from .._torch.tensors import local, plain_storage
from .._torch.unwritten import has_zeros_at_its_ends, take_unwritten
from .live import LiveTrace

_MOST_MODELS = 64  # Each costs a sync, and a script may build a loss with weights at every step.
_MOST_CALLS = 8  # in which a read is waited for. Most models have no such tensor, and then no call is observed.


class UnwrittenTensors:
    """Finds reads of uninitialized tensors. Only reads count, because a cache is written before it is read."""

    def __init__(self, undo: ExitStack, live: LiveTrace, guard: Guard, warn: Callable[[list[str]], None]) -> None:
        self._live, self._guard, self._warn = live, guard, warn
        self._names: WeakMap[Any, str] = WeakMap()  # by the storage of each tensor that has not been written
        self._read: list[str] = []
        self._observing = undo.enter_context(ExitStack())
        self._calls_left = self._models = 0
        self._is_inside, self._thread = False, threading.get_ident()

    def look_at(self, model: nn.Module) -> None:
        """Starts to watch the model's uninitialized tensors. Call it before the model's first call."""
        index = ModelIndex(model)
        named = [*index.parameters(), *((label.module, label.name, buffer) for label, buffer in index.buffers())]
        if not named or self._models >= _MOST_MODELS:
            return
        self._models += 1
        names = {id(tensor): ".".join(filter(None, parts)) for *parts, tensor in reversed(named)}
        unwritten = take_unwritten({id(tensor): tensor for *_, tensor in named}.values())
        for tensor in unwritten:
            self._names[_storage_of(tensor)] = names[id(tensor)]
        if unwritten:
            self._observing.close()
            self._calls_left = _MOST_CALLS
            calls.observe_modules(self._observing, self._call_module)

    def _call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or threading.get_ident() != self._thread or in_rerun():
            return original(module, *args, **kwargs)
        with ExitStack() as undo:
            undo.callback(self._after_a_call)
            self._is_inside = True
            with self._guard("look for uninitialized weights"):
                self._live.observe_ops(undo, self)
            return original(module, *args, **kwargs)

    def _after_a_call(self) -> None:
        read, self._read, self._is_inside = self._read, [], False
        self._calls_left -= 1
        if self._calls_left <= 0 or not self._names:
            self._observing.close()
        if read:
            self._warn(read)

    def observe(self, op: OpInfo, args: Any, kwargs: dict[str, Any], run: Callable[..., Any], location: Any) -> Any:
        if compiler.region_frame() is not None:  # there a write to a slice reads the whole tensor
            self._names.clear()
        if self._names and not op.view:
            with self._guard("look for uninitialized weights"), private.Quiet():
                for key, value in (*enumerate(args), *kwargs.items()):
                    for tensor in tensors_in(value):
                        self._on_use(tensor, is_written=key in op.writes, is_read=key not in op.ignored)
        return run(args, kwargs)

    def _on_use(self, tensor: Tensor, is_written: bool, is_read: bool) -> None:
        storage = _storage_of(tensor)
        if (name := self._names.get(storage)) is None or not (is_written or is_read):
            return
        self._names.discard(storage)
        whole = tensor.new_empty(0).set_(storage)
        if not is_written and has_zeros_at_its_ends(whole):  # or the script has filled it between two calls
            self._read.append(name)


def _storage_of(tensor: Tensor) -> Any:
    inner = local(tensor)
    return None if inner is None else plain_storage(inner)
