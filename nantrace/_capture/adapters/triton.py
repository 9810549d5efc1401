"""Shows each launch of a hand-written Triton kernel to the tracker as one op."""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..._data import ops
from ..._data.failures import Attempt
from ..._data.kinds import NEG
from ..._torch import private
from ..._torch.patching import patch
from ..intercept import Kernel, Kernels

_ATOMICS = {f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "xchg", "cas")}


class Uses(NamedTuple):
    """The parameters that a kernel may load from and store to, and whether it writes a mask of -inf."""

    loads: set[str]
    stores: set[str]
    masks: bool


def follow_triton(kernels: Kernels, undo: ExitStack) -> None:
    def index(original: Callable[..., Any], wrapped: Any, grid: Any) -> Any:
        return functools.partial(_launch, kernels, wrapped, original(wrapped, grid))

    def run(original: Callable[..., Any], wrapped: Any, *args: Any, **kwargs: Any) -> Any:
        return _launch(kernels, wrapped, functools.partial(original, wrapped), *args, **kwargs)

    interface = sys.modules["triton.runtime.jit"].KernelInterface
    # In older releases the interpreter's kernels are not of that class.
    interpreted = getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", interface)
    for kind in {interface, interpreted, *interface.__subclasses__()}:
        for name, replacement in (("__getitem__", index), ("run", run)):
            if name in vars(kind) and kind.__module__.startswith("triton."):
                patch(undo, kind, name, replacement)


def _launch(kernels: Kernels, wrapped: Any, launcher: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Inside a custom op, that op stands for it; and a launch that we are already following is quiet.
    if not private.has_mode(kernels.mode) or private.is_being_traced() or private.is_quiet() or kwargs.get("warmup"):
        return launcher(*args, **kwargs)
    with Attempt() as attempt:
        function = _function_of(wrapped)
        uses, names = _uses(function), [*list(inspect.signature(function).parameters)[: len(args)], *kwargs]
    if attempt.kind:
        kernels.context.guard.add_note(f"a Triton kernel was not traced ({attempt.reason})")
        return launcher(*args, **kwargs)

    def launch(*given: Any) -> Any:
        return launcher(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))

    loads, stores = ({at for at, name in enumerate(names) if name in used} for used in uses[:2])
    kernel = Kernel(function.__name__, "triton", NEG if uses.masks else 0)
    return kernels.run_kernel(kernel, launch, (*args, *kwargs.values()), loads, stores)


def _function_of(wrapped: Any) -> Any:
    """Returns the plain function inside the wrappers that autotuning and heuristics add."""
    while not inspect.isfunction(wrapped):
        wrapped = wrapped.fn
    return wrapped


class _Pointers:
    """Maps each name in a kernel to the parameters that it may point into."""

    def __init__(self, function: Any, tree: ast.AST) -> None:
        self._parameters = {name: {name} for name in inspect.signature(function).parameters}
        assignments = [node for node in ast.walk(tree) if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign))]
        for node in assignments * 3:  # a loop may use a name before the line that gives it its pointer
            for target in ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target):
                if isinstance(target, ast.Name) and node.value:
                    self._parameters[target.id] = self.behind(target) | self.behind(node.value)

    def behind(self, node: ast.AST) -> set[str]:
        if isinstance(node, ast.Call) and _called(node) == "load":
            return set()
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
            return set()
        if isinstance(node, ast.Name):
            return set(self._parameters.get(node.id, ()))
        return set().union(*map(self.behind, ast.iter_child_nodes(node)))

    def accessed_by(self, call: ast.Call) -> set[str]:
        """Returns the parameters that a load, a store or an atomic accesses. It may be a method of its pointer."""
        given = [keyword.value for keyword in call.keywords if keyword.arg == "pointer"] or _arguments_of(call)[:1]
        if given and isinstance(call.func, ast.Attribute):
            given.append(call.func.value)
        return set().union(*map(self.behind, given))


@functools.lru_cache(maxsize=512)
def _uses(function: Any) -> Uses:
    """Reads the kernel's source to find what it loads and stores, because a kernel raises no tensor's version."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    pointers, loads, stores = _Pointers(function, tree), set[str](), set[str]()
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for call in calls:
        if _called(call) in _ATOMICS | {"load"}:
            loads |= pointers.accessed_by(call)
        if _called(call) in _ATOMICS | {"store"}:
            stores |= pointers.accessed_by(call)
        if helper := _helper(function, call):
            positional = list(inspect.signature(helper).parameters)[: len(call.args)]
            for parameter, argument in zip([*positional, *(k.arg for k in call.keywords)], _arguments_of(call)):
                if parameter in _uses(helper).loads:
                    loads |= pointers.behind(argument)
                if parameter in _uses(helper).stores:
                    stores |= pointers.behind(argument)
    return Uses(loads, stores, _writes_a_mask(calls))


def _writes_a_mask(calls: list[ast.Call]) -> bool:
    """Returns whether the calls write a -inf mask. Next to a logarithm, a -inf may be a fault instead."""
    choices = (ast.unparse(call).replace("-float('inf')", "'-inf'") for call in calls if _called(call) == "where")
    return any("'-inf'" in text for text in choices) and not any(_called(call) in ops.LOGS for call in calls)


def _arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _helper(function: Any, call: ast.Call) -> Any:
    """Returns the user's jitted function that this call refers to, or None."""
    first, *rest = ast.unparse(call.func).split(".")
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), rest, function.__globals__.get(first))
    inner = getattr(found, "fn", None)
    return inner if inspect.isfunction(inner) and not inner.__module__.startswith("triton.") else None
