"""Finds which modules and source lines went into a fused kernel.

Inductor keeps no module names, and the lines in its disk cache are those of whichever source was compiled first. So
once a step has failed, its graph is lowered again with the caches off, and the two programs are matched.
"""

import ast
import bisect
import copy
import gc
import importlib
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..._data import ops
from ..._data.failures import Attempt
from ..._data.record import Event, Record, Site
from ..._torch import private
from ..._torch.frames import HIDDEN
from ..._torch.model import ModelIndex
from ..._torch.opinfo import info_for
from ..._torch.patching import patch

StackFrame = tuple[str, int, str]
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_PATH = re.compile(r"L\['(\w+)'\](.*)")
_MARK, _FX = "# nantrace ", "<eval_with_key>"
_HARM = ("loss", "gradient", "output", "parameter", "state", "metric", "checked", "buffer")
_RISKY = ops.POLES | ops.EXPONENTIALS | {"sqrt", "pow", "acos", "asin"}


class FusedOp(NamedTuple):
    """One op that went into a kernel. `modules` are those around it, outermost first, as (id, path, class)."""

    op: str
    stack: tuple[StackFrame, ...]
    modules: tuple[tuple[str, str, str], ...]


KernelSources = dict[str, list[FusedOp]]  # what went into each buffer that it writes; under "", into any
Program = dict[str, KernelSources]  # by the text of the statement that launches it
_programs: dict[tuple[str, tuple[Any, ...]], list[Program]] = {}


@dataclass(eq=False)
class GraphRun:
    """One run of one compiled graph. A backward graph shares the last three fields with its forward graph."""

    file: str
    source: str
    backward: bool
    start: int
    end: int = sys.maxsize
    lines: dict[int, int] = field(default_factory=dict)  # of the generated code, by the order of the op
    backend_id: str | None = None
    locals: dict[str, str] = field(default_factory=dict)  # the modules among the compiled frame's variables
    state: tuple[Any, ...] = ()


class Origins:
    def __init__(self, index: ModelIndex) -> None:
        self.index, self.runs = index, list[GraphRun]()
        self._forward: dict[int, GraphRun] = {}  # by the number of its autograd node
        self._classes: dict[str, str] = {}
        self.state: tuple[Any, ...] = ()

    def record_state(self) -> None:
        """Records grad mode and autocast when a compiled function is entered, because its graph runs with both off."""
        devices = filter(torch.is_autocast_enabled, private.AUTOCAST_DEVICES)
        self.state = torch.is_grad_enabled(), tuple((device, torch.get_autocast_dtype(device)) for device in devices)

    def begin(self, file: str, source: str, backward: bool, node: int, order: int) -> GraphRun:
        self.runs.append(run := GraphRun(file, source, backward, order))
        if backward and (forward := self._forward.get(node)):
            run.backend_id, run.locals, run.state = forward.backend_id, forward.locals, forward.state
        frame: Any = None if backward else sys._getframe()
        while frame is not None and run.backend_id is None:
            run.backend_id = next((name for name in frame.f_code.co_names if name.startswith("__compiled_fn")), None)
            if run.backend_id:
                names = self.index.names
                run.locals = {name: names[id(value)] for name, value in frame.f_locals.items() if id(value) in names}
                run.state, self._forward[node] = self.state, run
            frame = frame.f_back
        return run

    def record_model(self) -> None:
        """Records the modules' classes before the index releases the model."""
        self._classes = {name: type(module).__name__ for name, module in self.index.modules.items()}

    def relocated(self, record: Record) -> Record:
        if not any(bad_tensor.label.role in _HARM for bad_tensor in record.bad_tensors):
            return record
        if not self.runs:
            return _out_of_other_backends(record)
        starts, events, missed = [run.start for run in self.runs], list(record.events), []
        behind = _behind_harm(record)
        for at, event in enumerate(events):
            run = self.runs[max(bisect.bisect_left(starts, event.order) - 1, 0)]
            if event.order not in run.lines:
                continue
            events[at] = event = event._replace(inner=None, site=event.site._replace(op=event.kernel))
            is_first = event.made or not any(events[link.event].stats.nans for link in event.links)
            if at in behind and is_first:
                with Attempt() as attempt:
                    events[at] = self._placed(event, run)
                if attempt.kind:
                    missed.append(attempt.reason)
        notes = [f"a compiled kernel's own module and line could not be found ({reason})" for reason in missed[:1]]
        return record._replace(events=tuple(events), unseen=(*record.unseen, *notes))

    def _placed(self, event: Event, run: GraphRun) -> Event:
        sources = _suspects_in_kernel(event, run)
        paths = [self._path_of(source, run) for source in sources]
        shared = [name for name in paths[0] if all(name in path for path in paths)]
        stack = sources[0].stack
        if any(path != paths[0] for path in paths):  # it spans modules, so only the line that calls them is sure
            depth = min(_common_depth(stack, source.stack) for source in sources)
            stack = stack[: depth + 1]
        stack = _joined(event.site.stack, stack)
        module = shared[-1] if shared else event.site.module
        call = event.site.call if module == event.site.module else None
        file, line, _ = stack[-1] if stack else (None, None, None)
        site = Site(module, call, event.kernel, file, line, stack)
        fused = tuple(dict.fromkeys((source.op, *source.stack[-1][:2]) for source in sources if source.stack))
        return event._replace(site=site, fused=fused if event.opaque else ())

    def _path_of(self, source: FusedOp, run: GraphRun) -> list[str]:
        return [name for entry in source.modules if (name := self._name(run, *entry)) is not None]

    def _name(self, run: GraphRun, key: str, path: str, kind: str) -> str | None:
        """Blocks of one class share their kernels, so the frame that ran knows better than the one that compiled."""
        match, identity = _PATH.fullmatch(path), key.partition("@")[0]
        if match and match[1] in run.locals:
            parts = [part for part in re.findall(r"\w+", match[2]) if part not in ("_modules", "_orig_mod")]
            name: str | None = ".".join(filter(None, (run.locals[match[1]], *parts)))
            if self._classes.get(name or "") == kind:
                return name
        name = self.index.names.get(int(identity)) if identity.isdigit() else None
        return name if name is not None and self._classes.get(name) == kind else None


def _suspects_in_kernel(event: Event, run: GraphRun) -> list[FusedOp]:
    """Returns the ops that may have made the event's values, the most likely first."""

    def preferring(is_likely: Callable[[str], bool]) -> list[FusedOp]:
        return [source for source in sources if is_likely(ops.base_name(source.op))] or sources

    statement = run.source.splitlines()[run.lines[event.order] - 1].strip()
    programs = _programs_of(run.backend_id or "", run.state)
    kernel = next(program[statement] for program in programs if statement in program)
    sources = kernel.get(_buffer_in(statement, event.argument)) or kernel[""]
    sources = [source for source in sources if source.stack or source.modules]
    if not event.opaque:  # a library call, beside the views and casts that fed it
        sources = preferring(lambda base: base == event.base)
    sources = preferring(lambda base: base not in ops.SHRINKS)
    if run.backward and not (event.inf_evidence and event.inf_evidence.magnitude):
        sources = preferring(lambda base: base != "add")  # those only join gradients
    return sorted(sources, key=lambda source: ops.base_name(source.op) not in _RISKY)


def _joined(outer: tuple[StackFrame, ...], inner: tuple[StackFrame, ...]) -> tuple[StackFrame, ...]:
    """Joins two stacks. The compiled function itself may be in both."""
    if outer and inner and outer[-1][::2] == inner[0][::2]:
        return (*outer[:-1], *inner)
    return (*outer, *inner)


def _out_of_other_backends(record: Record) -> Record:
    """Removes other backends' generated Python from the record, because it is not the user's code."""
    events = list(record.events)
    for at, event in enumerate(events):
        if any((site.file or "").startswith(_FX) for site in (event.site, event.inner) if site):
            stack = tuple(frame for frame in event.site.stack if not frame[0].startswith(_FX))
            file, line, _ = stack[-1] if stack else (None, None, None)
            site = event.site._replace(op=event.kernel, file=file, line=line, stack=stack)
            events[at] = event._replace(site=site, inner=None)
    note = (
        "with a backend other than inductor, modules and lines inside compiled code are not visible: trace it eagerly"
    )
    if events == list(record.events):
        return record
    return record._replace(events=tuple(events), unseen=(*record.unseen, note))


def _behind_harm(record: Record) -> set[int]:
    found = {
        event for bad_tensor in record.bad_tensors if bad_tensor.label.role in _HARM for event in bad_tensor.events
    }
    for at in reversed(range(len(record.events))):
        if at in found:
            found.update(link.event for link in record.events[at].links)
    return found


def _common_depth(these: tuple[StackFrame, ...], those: tuple[StackFrame, ...]) -> int:
    return next((at for at, pair in enumerate(zip(these, those)) if pair[0] != pair[1]), min(len(these), len(those)))


def _programs_of(backend_id: str, state: tuple[Any, ...]) -> list[Program]:
    if (backend_id, state) not in _programs:
        _programs[backend_id, state] = []  # a failure is not tried again
        graphs = (each for each in gc.get_objects() if issubclass(type(each), torch.fx.GraphModule))
        graph = next(each for each in graphs if vars(each).get("meta", {}).get("backend_id") == backend_id)
        _programs[backend_id, state] = _lower(graph, *state)
    return _programs[backend_id, state]


def _lower(graph: Any, grad: bool, autocast: tuple[tuple[str, torch.dtype], ...]) -> list[Program]:
    def load(name: str) -> Any:
        return importlib.import_module(f"torch.{name}")

    marked: list[KernelSources] = []
    texts: list[str] = []

    def mark(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0], list):
            marked.append(_kernel_of([each for each in args[0] if getattr(each, "node", None)]))
        else:  # a library call
            marked.append({"": _sources_of(owner.origins)})
        load("_inductor.virtualized").V.graph.wrapper_code.writeline(f"{_MARK}{len(marked) - 1}")
        return original(owner, *args, **kwargs)

    def keep(original: Any, lowering: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        texts.append(code.value)
        return original(lowering, code, *args, **kwargs)

    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    fake_mode = next(each.fake_mode for each in inputs if hasattr(each, "fake_mode"))
    hooked = load("_inductor.codegen.cpp").CppScheduling, load("_inductor.codegen.triton").TritonScheduling
    with ExitStack() as undo:
        for owner in (*hooked, load("_inductor.ir").ExternKernel):
            patch(undo, owner, "codegen_comment", mark)
        patch(undo, load("_inductor.graph").GraphLowering, "_compile_to_module_lines", keep)
        undo.enter_context(load("_inductor.config").patch(fx_graph_cache=False, fx_graph_remote_cache=False))
        settings = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
        undo.enter_context(load("_functorch.config").patch(settings))
        undo.enter_context(load("_dynamo.utils").preserve_rng_state())
        undo.enter_context(private.no_autocast())
        for device, dtype in autocast:
            undo.enter_context(torch.autocast(device, dtype))
        undo.enter_context(torch.set_grad_enabled(grad))
        undo.enter_context(load("_guards").tracing(load("_guards").TracingContext(fake_mode)))
        undo.enter_context(load("_dynamo.utils").get_metrics_context())
        load("_inductor.compile_fx").compile_fx(copy.deepcopy(graph), inputs)
    return [_program(text, marked) for text in texts]


def _kernel_of(scheduled: list[Any]) -> KernelSources:
    """Returns the source ops of each of a kernel's buffers. A C++ kernel may hold several unrelated loops."""
    behind: dict[str, set[Any]] = {}
    for each in scheduled:
        nodes = set(each.node.origins).union(*(behind.get(read.name, ()) for read in each.read_writes.reads))
        behind |= dict.fromkeys(each.get_buffer_names(), nodes)
    behind[""] = set().union(*behind.values())
    return {name: _sources_of(nodes) for name, nodes in behind.items()}


def _sources_of(nodes: Any) -> list[FusedOp]:
    return [_source_of(node) for node in sorted(nodes) if _computes(node)]


def _buffer_in(statement: str, position: int | None) -> str:
    if position is None:
        return ""
    call = next(node for node in ast.walk(ast.parse(statement)) if isinstance(node, ast.Call))
    argument = call.args[position]
    return ast.unparse(argument.args[0] if isinstance(argument, ast.Call) else argument)  # it may be reinterpreted


def _computes(node: Any) -> bool:
    return node.op == "call_function" and bool(private.schema_of(node.target)) and not info_for(node.target).view


def _source_of(node: Any) -> FusedOp:
    frames = [(file, int(line), name) for file, line, name in _FRAME.findall(node.meta.get("stack_trace") or "")]
    around = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    modules = tuple((key, path, getattr(kind, "__name__", str(kind))) for key, (path, kind) in around.items())
    name = info_for(node.target).name
    name = "_to_copy" if name == "convert_element_type" else name
    return FusedOp(name, tuple(frame for frame in frames if not HIDDEN[frame[0]]), modules)


def _program(text: str, marked: list[KernelSources]) -> Program:
    program: Program = {}
    sources: KernelSources = {}
    for line in map(str.strip, text.splitlines()):
        if line.startswith(_MARK):
            sources = marked[int(line.removeprefix(_MARK))]
        elif sources:
            program.setdefault(line, sources)
    return program
