"""Shows each of inductor's fused kernels, C++ or Triton, to the tracker as one op."""

import functools
import importlib
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..._data import ops
from ..._data.failures import Attempt
from ..._data.kinds import NEG
from ..._torch import private
from ..._torch.containers import tensors_in
from ..._torch.frames import HIDDEN
from ..._torch.patching import patch
from ..intercept import Kernel, Kernels
from ..state import Context
from .provenance import GraphRun, Origins

_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\(.*?\bvoid\s+\w+\((.*?)\)(.*?)'''\)", re.M | re.S)
# A constant of -inf, in C++ or in Triton. A running maximum's name begins otherwise.
_MASK = re.compile(r"\btmp\d+ = (-std::numeric_limits<\w+>::infinity\(\)|(tl\.full\(\[[^\]]*\], )?float\(.-inf.\))")
_LOGARITHM = re.compile(rf"\b({'|'.join(sorted(ops.LOGS))})\(")
_ALLOCATORS = ("empty_strided_cpu", "empty_strided_cuda", "empty_strided_xpu")


class Inductor:
    def __init__(self, context: Context, kernels: Kernels, meet: Callable[[list[Tensor]], None]) -> None:
        """Sets up the adapter. `meet` is called with the inputs of each graph."""
        self.context, self.position, self.meet = context, context.position, meet
        self.kernels, self.mode = kernels, kernels.mode
        self.origins = Origins(context.index)
        self._running: GraphRun | None = None

    def install(self, undo: ExitStack) -> None:
        self._loaded = importlib.import_module("torch._inductor.codecache").PyCodeCache.modules
        graph = importlib.import_module("torch._inductor.output_code").CompiledFxGraph
        autotuner = importlib.import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
        patch(undo, graph, "__call__", self._run_graph)
        patch(undo, autotuner, "run", self._run_triton)

    def _run_graph(self, original: Callable[..., Any], graph: Any, inputs: Any) -> Any:
        if not private.has_mode(self.mode) or private.is_being_traced() or self.context.stands_aside():
            return original(graph, inputs)
        outer, given = self._running, tensors_in(list(inputs))
        self.meet(given)
        with ExitStack() as undo:
            with Attempt() as attempt:
                self._running = run = self._begin(graph, undo)
                undo.callback(setattr, self, "_running", outer)
                given = [] if self._is_visible(graph) else given  # the graph frees its inputs as it goes
            if attempt.kind:
                self.context.guard.add_note(
                    f"inductor's kernels were not traced in this version of torch ({attempt.reason})"
                )
            elif given:
                self.context.guard.add_note("kernels inside a CUDA graph or a C++ wrapper were not traced one by one")
            else:
                undo.callback(lambda: setattr(run, "end", self.position.order))
                return original(graph, inputs)
        return self.kernels.run_whole(Kernel("compiled_graph", "inductor"), given, lambda: original(graph, inputs))

    @staticmethod
    def _is_visible(graph: Any) -> bool:
        replayed = graph.cudagraph_info is not None and not graph.disabled_cudagraphs_reason
        return not (replayed or graph.fx_kwargs.get("cpp_wrapper"))

    def _begin(self, graph: Any, undo: ExitStack) -> GraphRun:
        modules = [module for module in self._loaded if module.key == graph.cache_key]
        for names in (module.__dict__ for module in modules):
            HIDDEN[names["__file__"]] = True
            for name, parameters, masks in _cpp_kernels(graph.source_code):
                _swap(undo, names, name, functools.partial(self._launch, Kernel(name, "inductor", masks), parameters))
            for name in filter(names.__contains__, _ALLOCATORS):
                _swap(undo, names, name, self._allocate)
        backward, node = bool(graph.fx_kwargs.get("is_backward")), private.current_node()
        number = private.node_number(node) if backward and node else private.sequence_nr() - 1
        return self.origins.begin(modules[0].__file__, graph.source_code, backward, number, self.position.order)

    def record_line(self) -> None:
        """Records the line of generated code for the op that is about to run."""
        frame: Any = sys._getframe(1) if self._running else None
        while frame is not None and frame.f_code.co_filename != self._running.file:  # type: ignore[union-attr]
            frame = frame.f_back
        if frame is not None and self._running:
            self._running.lines[self.position.order + 1] = frame.f_lineno

    def _allocate(self, allocate: Callable[..., Tensor], *args: Any) -> Tensor:
        tensor = allocate(*args)
        self.kernels.record_blank(tensor)
        return tensor

    def _launch(self, kernel: Kernel, parameters: Sequence[str], launch: Callable[..., Any], *args: Any) -> Any:
        """Launches a kernel. Inductor's name for each pointer shows whether it is read or written."""
        loads = {at for at, name in enumerate(parameters) if not name.startswith(("out_ptr", "ws_ptr"))}
        stores = {at for at, name in enumerate(parameters) if name.startswith(("out_ptr", "in_out_ptr"))}
        return self.kernels.run_kernel(kernel, launch, args, loads, stores)

    def _run_triton(self, original: Callable[..., Any], autotuner: Any, *args: Any, **options: Any) -> Any:
        def launch(*given: Any) -> Any:
            return original(autotuner, *given, **options)

        if not self._running or not private.has_mode(self.mode):
            return launch(*args)
        with Attempt() as attempt:
            signature, mutated = autotuner.triton_meta["signature"], autotuner.mutated_arg_names
            pointers = iter(name for name, kind in signature.items() if str(kind).startswith("*"))
            names = [next(pointers) if isinstance(arg, Tensor) else "" for arg in args]
            # A hand-written kernel has names of its own.
            if autotuner.inductor_meta.get("custom_kernel") or getattr(autotuner, "custom_kernel", False):
                names = ["in_out_ptr" if name in mutated else "in_ptr" for name in names]
            kernel = Kernel(autotuner.inductor_meta["kernel_name"], "inductor", _masks(autotuner.fn.src))
        if attempt.kind:
            self.context.guard.add_note(
                f"inductor's Triton kernels were not traced in this version of torch ({attempt.reason})"
            )
            return launch(*args)
        return self._launch(kernel, names, launch, *args)


def _swap(undo: ExitStack, names: dict[str, Any], name: str, around: Callable[..., Any]) -> None:
    undo.callback(names.__setitem__, name, names[name])
    names[name] = functools.partial(around, names[name])


def _masks(source: str) -> int:
    """Returns NEG if the source writes a -inf mask. Next to a logarithm, a -inf may be a fault instead."""
    return NEG if _MASK.search(source) and not _LOGARITHM.search(source) else 0


@functools.lru_cache(maxsize=256)
def _cpp_kernels(source: str) -> list[tuple[str, list[str], int]]:
    found = _CPP_KERNEL.findall(source)
    return [(name, [each.split()[-1] for each in listed.split(",")], _masks(body)) for name, listed, body in found]
