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
from ..intercept import Kernel, OpsAndKernels

_ATOMICS = {f"atomic_{name}" for name in ("add", "max", "min", "and", "or", "xor", "xchg", "cas")}


class Uses(NamedTuple):
    """Which of a kernel's parameters it may load from and store to, and whether it writes a mask of -inf."""

    loads: set[str]
    stores: set[str]
    masks: bool


def follow_triton(mode: OpsAndKernels, undo: ExitStack) -> None:
    def index(original: Callable[..., Any], wrapped: Any, grid: Any) -> Any:
        return functools.partial(_launch, mode, wrapped, original(wrapped, grid))

    def run(original: Callable[..., Any], wrapped: Any, *args: Any, **kwargs: Any) -> Any:
        return _launch(mode, wrapped, functools.partial(original, wrapped), *args, **kwargs)

    interface = sys.modules["triton.runtime.jit"].KernelInterface
    # In older releases the interpreter's kernels are not of that class.
    interpreted = getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", interface)
    for kind in {interface, interpreted, *interface.__subclasses__()}:
        for name, replacement in (("__getitem__", index), ("run", run)):
            if name in vars(kind) and kind.__module__.startswith("triton."):
                patch(undo, kind, name, replacement)


def _launch(mode: OpsAndKernels, wrapped: Any, launcher: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Inside a custom op, that op stands for it; and a launch that we are already following is quiet.
    if not private.has_mode(mode) or private.is_being_traced() or private.is_quiet() or kwargs.get("warmup"):
        return launcher(*args, **kwargs)
    with Attempt() as attempt:
        function = _function_of(wrapped)
        uses, names = _uses(function), [*list(inspect.signature(function).parameters)[: len(args)], *kwargs]
    if attempt.kind:
        mode.context.guard.note(f"a Triton kernel was not seen ({attempt.reason})")
        return launcher(*args, **kwargs)

    def launch(*given: Any) -> Any:
        return launcher(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))

    loads, stores = ({at for at, name in enumerate(names) if name in used} for used in uses[:2])
    kernel = Kernel(function.__name__, "triton", NEG * uses.masks)
    return mode.run_kernel(kernel, launch, (*args, *kwargs.values()), loads, stores)


def _function_of(wrapped: Any) -> Any:
    """Autotuning and heuristics each wrap it once more."""
    while not inspect.isfunction(wrapped):
        wrapped = wrapped.fn
    return wrapped


@functools.lru_cache(maxsize=512)
def _uses(function: Any) -> Uses:
    """A kernel raises no tensor's version, so its source is read."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    pointers = {name: {name} for name in inspect.signature(function).parameters}

    def behind(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Call) and _called(node) == "load":
            return set()
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
            return set()
        return (
            set(pointers.get(node.id, ())) if isinstance(node, ast.Name) else _all(behind, ast.iter_child_nodes(node))
        )

    assignments = [node for node in ast.walk(tree) if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign))]
    for node in assignments * 3:  # a loop may use a name before the line that gives it its pointer
        for target in ast.walk(node.targets[0] if isinstance(node, ast.Assign) else node.target):
            if isinstance(target, ast.Name) and node.value:
                pointers[target.id] = pointers.get(target.id, set()) | behind(node.value)
    loads, stores, masks = set[str](), set[str](), False
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for call in calls:
        name, given = _called(call), [*call.args, *(keyword.value for keyword in call.keywords)]
        if name in _ATOMICS | {"load", "store"} and given:
            first = next((keyword.value for keyword in call.keywords if keyword.arg == "pointer"), given[0])
            pointer = behind(first) | (behind(call.func.value) if isinstance(call.func, ast.Attribute) else set())
            loads |= pointer if name != "store" else set()
            stores |= pointer if name != "load" else set()
        elif helper := _helper(function, call):
            inner, parameters = _uses(helper), list(inspect.signature(helper).parameters)
            for parameter, argument in zip([*parameters[: len(call.args)], *(k.arg for k in call.keywords)], given):
                loads |= behind(argument) if parameter in inner.loads else set()
                stores |= behind(argument) if parameter in inner.stores else set()
        masks = masks or (name == "where" and "'-inf'" in ast.unparse(call).replace("-float('inf')", "'-inf'"))
    # Beside a logarithm, a -inf may as well be a fault.
    return Uses(loads, stores, masks and not any(_called(call) in ops.LOGS for call in calls))


def _all(find: Callable[[ast.AST], set[str]], nodes: Any) -> set[str]:
    return set().union(*map(find, nodes))


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _helper(function: Any, call: ast.Call) -> Any:
    """Another of the user's jitted functions."""
    first, *rest = ast.unparse(call.func).split(".")
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), rest, function.__globals__.get(first))
    inner = getattr(found, "fn", None)
    return inner if inspect.isfunction(inner) and not inner.__module__.startswith("triton.") else None
