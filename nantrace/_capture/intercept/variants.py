"""The dispatch mode as `compare` needs it, and as compiled code does."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._torch import private
from ..._torch.opinfo import info_for
from ..state import Call
from .kernels import OpsAndKernels


class ObservedOps(OpsAndKernels):
    """For a rerun that must show every op to an observer, even at the cost of other bits."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(super().__torch_dispatch__, func, types)
        if types and all(map(private.is_wrapper_subclass, types)):
            return run(args, kwargs)
        return self.observer.observe(info_for(func), args, kwargs or {}, run, self.position.spot)

    def step_aside_where_needed(self, roots: Any) -> None:
        pass


class CompiledOps(OpsAndKernels):
    """Lets compiled code stay compiled. It sees the library calls in that code, and the eager parts between."""

    running_call: Callable[[], Call | None] | None = None
    before_op: Callable[[], None] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.running_call is None:
            return super().__torch_dispatch__(func, types, args, kwargs)
        if private.is_being_traced():
            return func(*args, **(kwargs or {}))
        return self._in_its_module(super().__torch_dispatch__, func, types, args, kwargs)

    def run_kernel(self, *args: Any) -> Any:
        return self._in_its_module(super().run_kernel, *args)

    def _in_its_module(self, run: Callable[..., Any], *args: Any) -> Any:
        current = self.position.current
        outer = current.call
        if self.before_op:
            self.before_op()
        if self.running_call and not self.position.in_backward_node():
            current.call = self.running_call()
        try:
            return run(*args)
        finally:
            current.call = outer
