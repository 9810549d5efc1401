"""Wraps every private torch API that nantrace relies on. `tests/test_private.py` checks each of them."""

import functools
import importlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils import _device, _python_dispatch, _pytree

from .._data.signals import StateBlock, end_interrupted_blocks, reraise_if_from_a_handler
from .devices import is_capturing
from .patching import patch

_C: Any = torch._C
_Key = _C.DispatchKey

sequence_nr: Callable[[], int] = _C._autograd._get_sequence_nr
current_node: Callable[[], Any] = _C._current_autograd_node
is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
to_list: Callable[[torch.Tensor], Any] = torch.Tensor.tolist  # past the patch that sees the user's own reads
NoTorchFunction: Callable[[], Any] = _C.DisableTorchFunction
mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
function_mode_count: Callable[[], int] = _C._len_torch_function_stack
AccumulateGrad: type = _C._functions.AccumulateGrad
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
is_functorch_wrapper = _C._functorch.is_functorch_wrapped_tensor
push_mode: Callable[[Any], None] = _python_dispatch._push_mode
copy_all: Callable[[list[torch.Tensor], list[torch.Tensor]], Any] = torch._foreach_copy_
flatten: Callable[[list[torch.Tensor]], torch.Tensor] = torch._utils._flatten_dense_tensors
negated_view: Callable[[torch.Tensor], torch.Tensor] = torch._neg_view
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
COPY_SLICES = "torch::autograd::CopySlices"  # the node of an in-place op on a view
MappingKey: Any = _pytree.MappingKey
GetAttrKey: Any = _pytree.GetAttrKey


def pytree_node(value: Any) -> tuple[list[tuple[Any, Any]], Callable[[list[Any]], Any]] | None:
    """Returns the children of a container that is registered with keys, and a function that rebuilds it."""
    node = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))
    if node is None or node.flatten_with_keys_fn is None:
        return None
    children, context = node.flatten_with_keys_fn(value)
    return children, lambda others: node.unflatten_fn(others, context)


def is_wrapper_subclass(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def _keys(*names: str) -> Any:
    return functools.reduce(operator.or_, (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names))


_AUTOCAST = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
AUTOCAST_DEVICES = tuple(_AUTOCAST)
is_any_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled
if torch.backends.mps.is_built():  # which that leaves out

    def is_any_autocast_on() -> bool:
        return any(map(torch.is_autocast_enabled, AUTOCAST_DEVICES))


_LAZY_BITS = _keys("Conjugate", "Negative", "ZeroTensor")
_OBSERVERS = _keys("Python", "PythonTLSSnapshot", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode")
_OBSERVERS |= _keys("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_OBSERVERS |= _keys(*_AUTOCAST.values())
_UNOBSERVED = _C._ExcludeDispatchKeyGuard(_OBSERVERS)


class Quiet(StateBlock):
    """A context that hides nantrace's own tensor ops from modes, subclasses, autograd, autocast and functorch."""

    __slots__ = ("_keys", "_functions")

    def __init__(self) -> None:
        self._keys: Any = _C._ExcludeDispatchKeyGuard(_OBSERVERS)
        self._functions: Any = None

    def __enter__(self) -> None:
        self._keys.__enter__()
        self._functions = functions = NoTorchFunction()
        functions.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            end_interrupted_blocks(error)
        self._keys.__exit__(None, None, None)
        if self._functions is not None:
            self._functions.__exit__(None, None, None)
            self._functions = None


class ThreadState:
    """The thread state that nantrace's and torch's guards change. Ctrl-C can come between a guard's entry and block."""

    def __init__(self) -> None:
        self._included, self._excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
        self._grad, self._functions = torch.is_grad_enabled(), NoTorchFunction()
        with self._functions:  # it remembers what it found, and each exit brings that back
            pass

    def restore(self) -> None:
        self._functions.__exit__(None, None, None)
        torch.set_grad_enabled(self._grad)
        for key in _every_dispatch_key():
            _C._dispatch_tls_set_dispatch_key_included(key, self._included.has(key))
            _C._dispatch_tls_set_dispatch_key_excluded(key, self._excluded.has(key))


def _every_dispatch_key() -> Iterator[Any]:
    """Yields the dispatch keys that stand for a functionality, and not for one backend's part of it."""
    last = int(_C._dispatch_key_parse("PythonDispatcher"))
    return map(_Key, range(1, last + 1))


_NO_GUARD = nullcontext()


def unobserved(tensor: torch.Tensor | None = None) -> Any:
    """Returns Quiet if a dispatch mode is active, except for a tensor subclass, which needs its own dispatch."""
    return Quiet() if mode_count() and (tensor is None or not has_python_dispatch(tensor)) else _NO_GUARD


def quiet_for(value: object) -> Any:
    """Returns a Quiet that costs a quarter as much for a plain tensor. That one is shared, so enter it under a lock."""
    if type(value) is not torch.Tensor or _C._is_torch_function_mode_enabled():
        return Quiet()
    return _UNOBSERVED


class DispatchMode(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The wrapper that this removes costs more than recording an op, and dynamo is already off in the block.
        return False


@contextmanager
def higher_order_support(mode: DispatchMode) -> Iterator[None]:
    """Makes the mode see higher-order operators.

    Older releases ignore `supports_higher_order_operators` and want a rule for each operator.
    """
    tables = []
    if not hasattr(_python_dispatch.TorchDispatchMode, "supports_higher_order_operators"):
        for op in torch._ops._higher_order_ops.values():
            tables.append(op.python_key_table)
            tables[-1][type(mode)] = lambda mode, *args, _op=op, **kw: mode.__torch_dispatch__(_op, (), args, kw)
    try:
        yield
    finally:
        for table in tables:
            table.pop(type(mode), None)


def pop_mode(mode: DispatchMode) -> bool:
    """Pops `mode` if it is on top of this thread's stack. The autograd engine puts it back after each node."""
    if not is_top_mode(mode):
        return False
    _python_dispatch._pop_mode()
    return True


def schema_of(func: Any) -> Any:
    """Returns the op's schema, or None for a higher-order operator."""
    return getattr(func, "_schema", None)


# Ops whose Python binding takes the op's own arguments and can mean no other overload. It calls the op without
# boxing them, which for a small op is half the cost.
_METHODS = "t view detach unsqueeze expand permute transpose.int select.int add_.Tensor mul_.Tensor"
_FUNCTIONS = "mm bmm addmm neg rsqrt cat clone add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar"
_FUNCTIONS += " sum.dim_IntList mean.dim"
BINDINGS = {
    f"aten::{name}": getattr(owner, name.partition(".")[0])
    for owner, names in ((_C.TensorBase, _METHODS), (_C._VariableFunctions, _FUNCTIONS))
    for name in names.split()
}


def kernel_of(func: Any) -> Callable[..., Any]:
    """Returns the quickest call that runs exactly this op."""
    return BINDINGS.get(func.name(), func._op) if type(func) is torch._ops.OpOverload else func


def has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


def call_as_if_untraced(func: Any, args: Any, kwargs: Any, autocast_by: str | None) -> Any:
    """Runs a kernel with the dispatch keys restored that a mode turns off for the ops inside it.

    Autocast comes back unless `autocast_by`, the op that the user called, has a rule of its own, which turns it off.
    """
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_BITS
    if autocast_by is not None:
        with ExitStack() as stack:
            try:
                stack.enter_context(_C._RestorePythonTLSSnapshot())
                enabled = [key for device, key in _AUTOCAST.items() if torch.is_autocast_enabled(device)]
            except RuntimeError as error:  # no snapshot: the op was not entered through the dispatcher's top
                reraise_if_from_a_handler(error)
                enabled = []
        for key in enabled:
            if not has_kernel(autocast_by, key):
                excluded = excluded - _keys(key)
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
        return func(*args, **kwargs)


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unwrap_functorch(tensor: torch.Tensor) -> torch.Tensor:
    while is_functorch_wrapper(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a sparse tensor's values, even if it is uncoalesced, which `values()` refuses."""
    return tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()


def sparse_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the first index of each value of a COO tensor. `indices()` refuses an uncoalesced one."""
    return tensor._indices()[0]


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def function_class(node: Any) -> type | None:
    """Returns the user's `autograd.Function` behind a node, if there is one."""
    function: type | None = getattr(node, "_forward_cls", None)
    return None if function is None or function.__module__.startswith("torch._library") else function


# Both `backward` and `grad` end here, even when they were imported by name before the block began.
ENGINE = (torch.autograd, "_engine_run_backward")
ENGINE_ARGUMENTS = "tensors grad_tensors keep_graph create_graph inputs allow_unreachable accumulate_grad".split()
_TORCHS_CALL_OF_THE_ENGINE = inspect.unwrap(torch.autograd.graph._engine_run_backward).__code__


def open_the_engine(undo: ExitStack) -> Any:
    """Returns a handle on the autograd engine that can be patched. It stands for torch's own until `undo` closes."""
    variable: Any = torch.autograd.Variable
    undo.callback(setattr, variable, "_execution_engine", variable._execution_engine)
    variable._execution_engine = type("ImperativeEngine", (_C._ImperativeEngine,), {})()
    return variable._execution_engine


def is_torchs_call_of_the_engine(frame: FrameType) -> bool:
    return frame.f_code is _TORCHS_CALL_OF_THE_ENGINE


def start_backward(roots: Any, seeds: Any, keep_graph: bool, create_graph: bool, inputs: Any = (), **more: Any) -> Any:
    return getattr(ENGINE[0], ENGINE[1])(roots, seeds, keep_graph, create_graph, inputs, **more)


# Every call of a module ends here, even through a `__call__` that `torch.compile` bound before the block began.
MODULE_CALL = (torch.nn.Module, "_call_impl")
# Where `Function.apply` is in Python, it ends in its base's, even when it was bound to a name before our patch.
_APPLIES_IN_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
FUNCTION_APPLIER = torch.autograd.function._SingleLevelFunction if _APPLIES_IN_PYTHON else torch.autograd.Function
# The code of the wrapper that calls the hooks around each optimizer's `step`.
HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(lambda optimizer: None).__code__
CONVERT, REPLICATE = "_apply", "_replicate_for_data_parallel"  # behind `to` and `half`; and `nn.DataParallel`


def uncompile(module: torch.nn.Module, undo: ExitStack) -> None:
    """Undoes `module.compile()` until `undo` closes, because it binds MODULE_CALL itself."""
    if module._compiled_call_impl is not None:
        undo.callback(setattr, module, "_compiled_call_impl", module._compiled_call_impl)
        module._compiled_call_impl = None


# A module's live tables.
buffers_of: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
unsaved_buffers_of: Callable[[torch.nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")
children_of: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_modules")


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the module's own parameters. It is a plain function because the compiler has to trace it."""
    return module._parameters


def _loaded(module: str, *names: str) -> tuple[type, ...]:
    """Classes, as a tuple for `isinstance`. If their module was never imported, nothing can be an instance."""
    if (loaded := sys.modules.get(module)) is None:
        return ()
    return tuple(filter(None, (getattr(loaded, name, None) for name in names)))


def wrapper_types() -> tuple[type, ...]:
    """Returns the module types that wrap one child, whose name for that child is omitted from reports."""
    return (
        torch.nn.parallel.DistributedDataParallel,
        torch.nn.DataParallel,
        *_loaded("torch._dynamo.eval_frame", "OptimizedModule"),
        *_loaded("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"),
        *_loaded("torch.distributed.fsdp", "FullyShardedDataParallel"),
        *_loaded("lightning.fabric.wrappers", "_FabricModule"),
        *_loaded("lightning_fabric.wrappers", "_FabricModule"),
        *engine_types(),
    )


def wrapped_child(wrapper: torch.nn.Module) -> torch.nn.Module | None:
    """Returns the module that a wrapper calls, or None if it has several. Fabric's wrapper also lists the original."""
    children = [child for name, child in wrapper._modules.items() if child is not None and name != "_original_module"]
    return children[0] if len(children) == 1 else None


def engine_types() -> tuple[type, ...]:
    return _loaded("deepspeed.runtime.engine", "DeepSpeedEngine")


def lightning_types() -> tuple[type, ...]:
    return _loaded("lightning.pytorch", "LightningModule") + _loaded("pytorch_lightning", "LightningModule")


def sharded_types() -> tuple[type, ...]:
    return _loaded("torch.distributed.fsdp", "FSDPModule", "FullyShardedDataParallel")


def inside_compiled(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module that `torch.compile` was given, without any wrappers."""
    if not isinstance(module, _loaded("torch._dynamo.eval_frame", "OptimizedModule")):
        return module
    while isinstance(module, wrapper_types()) and (child := wrapped_child(module)) is not None:
        module = child
    return module


def is_compiled(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None or is_compiled_function(module.forward)


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def in_compiled_function(frame: FrameType | None) -> bool:
    while frame and not (frame.f_code.co_filename.endswith("eval_frame.py") and "callback" in frame.f_code.co_freevars):
        frame = frame.f_back
    return frame is not None


def is_being_traced() -> bool:
    """Returns whether the compiler is at work on this thread."""
    return torch._guards.TracingContext.try_get() is not None


def eager_stance() -> Any:
    return torch.compiler.set_stance("force_eager")


def is_autograd_compiled() -> bool:
    """Returns whether compiled autograd is switched on, by the compiler's setting or by its context manager."""
    config, autograd = sys.modules.get("torch._dynamo.config"), sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(config, "compiled_autograd", False) or getattr(autograd, "compiled_autograd_enabled", False))


def anything_was_compiled() -> bool:
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(utilities and utilities.counters["stats"]["unique_graphs"])


def scale_of(scaler: Any) -> torch.Tensor | float:
    """Returns the current scale, without the host sync of `get_scale`."""
    scale = getattr(scaler, "_scale", None)
    return scale if isinstance(scale, torch.Tensor) else float(scaler.get_scale())


def is_customised(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def has_children(module: torch.nn.Module) -> bool:
    return bool(module._modules)


def post_accumulate_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    return tensor._post_accumulate_grad_hooks or {}


@contextmanager
def no_autocast_at_all() -> Iterator[None]:
    """Turns autocast off and keeps autocast blocks from turning it on, on this thread and in a backward pass."""
    thread = threading.get_ident()

    def enter_disabled(enter: Any, context: Any) -> Any:
        if threading.get_ident() != thread and not (current_node() and mode_count()):
            return enter(context)
        enabled, context._enabled = context._enabled, False
        try:
            return enter(context)
        finally:
            context._enabled = enabled

    with no_autocast(), ExitStack() as undo:
        patch(undo, torch.autocast, "__enter__", enter_disabled)
        yield


@contextmanager
def autocast_as_on_a_new_thread() -> Iterator[None]:
    """Resets autocast's dtype to the default, which is what a new thread gets."""
    dtype = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.float16)
    try:
        yield
    finally:
        torch.set_autocast_dtype("cuda", dtype)


@contextmanager
def no_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


scoped_library: Callable[[str, str], Any] = torch.library._scoped_library
VALUES_ONLY: dict[str, Any] = {
    "linalg_svdvals": lambda matrix, driver=None: torch.ops.aten._linalg_svd(matrix, False, False, driver=driver)[1],
    "linalg_eigvalsh": lambda matrix, UPLO="L": torch.ops.aten._linalg_eigh(matrix, UPLO, False)[0],
    "linalg_eigvals": lambda matrix: torch.ops.aten._linalg_eigvals(matrix),
}


def operator_behind(function: Any) -> str | None:
    """Returns "cond", "scan", "flex_attention" or the like, if that operator compiles this function."""
    module = getattr(function, "__module__", None) or ""
    is_local_to_a_call = "<locals>" in getattr(function, "__qualname__", "")
    is_an_operators = module.startswith(("torch._higher_order_ops.", "torch.nn.attention.flex_attention"))
    return module.rpartition(".")[2] if is_an_operators and is_local_to_a_call else None


def is_linalg(name: str) -> bool:
    return hasattr(_C._linalg, name.removeprefix("_"))


def decomposition_of(func: Any) -> Callable[..., Any] | None:
    """Returns the op's decomposition into simpler ops, or None."""
    return importlib.import_module("torch._decomp").decomposition_table.get(func)


def free_memory(device: torch.device) -> int:
    """Returns the free bytes, including the allocator's cache. It guesses if the device does not report them."""
    if device.type != "cuda":
        return 1 << 30 if device.type != "cpu" else sys.maxsize
    (free, total), stats = torch.cuda.mem_get_info(device), torch.cuda.memory_stats(device)
    reserved, allocated = (stats.get(f"{kind}_bytes.all.current", 0) for kind in ("reserved", "allocated"))
    fraction = getattr(_C, "_cuda_getMemoryFraction", lambda index: 1.0)(device.index)
    return max(0, int(min(free + reserved, fraction * total)) - allocated)


def memory_beyond_now(device: torch.device) -> int:
    """Returns the peak allocated bytes minus the current ones, which is about what a step needs temporarily."""
    if device.type != "cuda":
        return 0
    return max(torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device), 0)


# The switches that decide which kernel an op gets. A script may set them around one call, as `sdpa_kernel` does.
_SWITCHES = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp", "cudnn", "mkldnn")
_SETTERS = (
    "sdp_use_flash",
    "sdp_use_mem_efficient",
    "sdp_use_math",
    "sdp_use_cudnn",
    "cudnn_enabled",
    "mkldnn_enabled",
)
_GET_SWITCHES = [getattr(_C, f"_get_{name}_enabled") for name in _SWITCHES] + [_C._get_sdp_priority_order]
_SET_SWITCHES = [getattr(_C, f"_set_{name}") for name in _SETTERS] + [_C._set_sdp_priority_order]


class Switches(NamedTuple):
    flash_attention: bool
    efficient_attention: bool
    math_attention: bool
    cudnn_attention: bool
    cudnn: bool
    mkldnn: bool
    attention_order: list[int]

    @staticmethod
    def now() -> "Switches":
        return Switches(*[get() for get in _GET_SWITCHES])

    def but(self, changes: dict[str, Any]) -> "Switches":
        return self._replace(**changes)

    def set(self) -> None:
        for put, value in zip(_SET_SWITCHES, self):
            put(value)


def has_saved_tensor_hooks() -> bool:
    top = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is not None and top(True) is not None


pytree_leaves = _pytree.tree_leaves


def pytree_map(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Maps over the tensors. It opens fewer containers than `map_tensors`, but the compiler can trace it."""
    return _pytree.tree_map_only(torch.Tensor, change, value)


def innermost_forward(module: torch.nn.Module) -> str:
    """Returns the name of the forward that runs with the weights loaded. Accelerate's offloading wraps `forward`."""
    return "_old_forward" if "_old_forward" in vars(module) and "_hf_hook" in vars(module) else "forward"


def is_quiet() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_Key.Python))


@contextmanager
def before_data_is_rebound(tell: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Calls `tell` before `tensor.data = other`, which is not an op, so no mode sees it."""
    data, earlier = inspect.getattr_static(torch.Tensor, "data"), vars(torch.Tensor).get("data")

    def rebind(tensor: torch.Tensor, other: torch.Tensor) -> None:
        tell(tensor)
        data.__set__(tensor, other)

    type.__setattr__(torch.Tensor, "data", property(data.__get__, rebind))
    try:
        yield
    finally:
        delattr(torch.Tensor, "data") if earlier is None else type.__setattr__(torch.Tensor, "data", earlier)


def history_keeper(tensor: torch.Tensor) -> Callable[[], None]:
    """Returns a function that restores the tensor's version, and detaches any graph that an in-place op added."""
    base = tensor if tensor._base is None else tensor._base
    version = None if tensor.is_inference() else torch.autograd._unsafe_preserve_version_counter(tensor)
    had_graph = base.requires_grad

    def restore() -> None:
        if base.requires_grad and not had_graph:
            base.detach_()
        if version is not None:
            version.__exit__()

    return restore


def twin_of(parameter: torch.nn.Parameter) -> torch.nn.Parameter:
    """Returns a parameter with the same memory and hooks, but another place in the autograd graph."""
    twin = torch.nn.Parameter(parameter.detach(), parameter.requires_grad)
    vars(twin).update(vars(parameter))
    for hook in (parameter._backward_hooks or {}).values():
        twin.register_hook(hook)
    return twin


def ddp_of_replicated(module: torch.nn.Module) -> Any:
    """Returns the DDP behind a module that `replicate()` was applied to, once the module has been called."""
    if not isinstance(module, _loaded("torch.distributed._composable.replicate", "DDP")):
        return None
    return getattr(sys.modules["torch.distributed._composable.replicate"].replicate.state(module), "_ddp", None)


def bypass_hooks_of(ddp: Any, undo: ExitStack) -> None:
    """Bypasses the hooks of `replicate()`, which call only these two methods."""
    patch(undo, ddp, "_pre_forward", lambda original, *args, **kwargs: (args, kwargs))
    patch(undo, ddp, "_post_forward", lambda original, output: output)


def meshes_of_fsdp(module: Any) -> list[Any]:
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group.mesh_info.mesh for group in groups if group is not None]


def groups_of_old_fsdp(module: Any) -> list[Any]:
    return [group for name in ("process_group", "_inter_node_pg") if (group := vars(module).get(name)) is not None]


def compute_dtype_of_fsdp(module: Any) -> torch.dtype | None:
    policy = module._get_fsdp_state()._mp_policy if hasattr(module, "_get_fsdp_state") else module.mixed_precision
    dtype: torch.dtype | None = policy.param_dtype
    return dtype


def group_named_by(argument: Any) -> Any:
    """Returns the process group that an argument of a collective op stands for, or None."""
    c10d = torch.distributed.distributed_c10d
    if isinstance(argument, torch.ScriptObject) and str(argument._type()).endswith(".ProcessGroup"):
        return c10d.ProcessGroup.unbox(argument)
    if isinstance(argument, str):
        return next((group for group, name in c10d._world.pg_names.items() if name == argument), None)
    return argument if isinstance(argument, c10d.ProcessGroup) else None


def timeouts_of_groups() -> list[float]:
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    backends = (group._get_backend(device) for group in groups for device in group._device_types)
    return [backend.options._timeout.total_seconds() for backend in backends if hasattr(backend, "options")]


def stage_types() -> tuple[type, ...]:
    return _loaded("torch.distributed.pipelining.stage", "_PipelineStageBase")


def has_uneven_inputs(ddp: Any) -> bool:
    """Returns whether DDP is under `join()`, where a rank that has finished answers only DDP's own collectives."""
    return bool(ddp._join_config.enable)


def optimizers_of(scaler: Any) -> dict[int, Any]:
    """Returns the state of each optimizer, by id, that the scaler has unscaled or stepped since its last update."""
    states: dict[int, Any] = scaler._per_optimizer_states
    return states


def has_found_no_inf(scaler: Any, optimizer: Any) -> bool:
    """Returns whether the scaler has already unscaled the optimizer's gradients and found them finite. It syncs."""
    flags = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer), {}).get("found_inf_per_device")
    return bool(flags) and not any(flag.item() for flag in flags.values())


def has_hooks_before_step(optimizer: Any) -> bool:
    """Returns whether the optimizer has step pre-hooks besides nantrace's own."""
    shared = importlib.import_module("torch.optim.optimizer")._global_optimizer_pre_hooks.values()
    return bool(optimizer._optimizer_step_pre_hooks) or any(not _is_ours(hook) for hook in shared)


def _is_ours(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("nantrace.")


def step_without_hooks(optimizer: Any) -> None:
    """Steps the optimizer without its hooks, or anything that a scheduler or a watcher has put on the instance."""
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def is_built(module: torch.nn.Module) -> bool:
    """Returns whether the module has been initialized. Its `__init__` may not have run, or may have failed."""
    return "_modules" in vars(module)


def default_store() -> Any:
    """Returns the job's key-value store, through which ranks can signal without a collective."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_mode(mode: Any) -> bool:
    return any(each is mode for each in _python_dispatch._get_current_dispatch_mode_stack())


def is_top_mode(mode: Any) -> bool:
    return _python_dispatch._get_current_dispatch_mode() is mode


def insert_function_mode(mode: Any) -> None:
    """Inserts the mode below the script's own, which are popped from the top, but above `set_default_device`'s."""
    if not function_mode_count():
        _C._push_on_torch_function_stack(mode)
        return
    others = [_C._pop_torch_function_stack() for _ in range(function_mode_count())][::-1]
    devices = [other for other in others[:1] if hasattr(other, "old_device")]
    for each in (*devices, mode, *others[len(devices) :]):
        _C._push_on_torch_function_stack(each)


def remove_function_mode(mode: Any) -> None:
    above = []
    while function_mode_count() and (top := _C._pop_torch_function_stack()) is not mode:
        above.append(top)
    while above:
        _C._push_on_torch_function_stack(above.pop())


def has_function_mode(mode: Any) -> bool:
    return any(_C._get_function_stack_at(at) is mode for at in range(function_mode_count()))


def default_device() -> torch.device | None:
    """Returns the device set by `torch.set_default_device` or `with torch.device(...)`."""
    for at in reversed(range(function_mode_count())):
        if isinstance(mode := _C._get_function_stack_at(at), _device.DeviceContext):
            return mode.device
    return None


is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active


def is_recording_a_graph() -> bool:
    """Returns whether the compiler, TorchScript or CUDA is recording a graph."""
    return _C._is_tracing() or is_being_traced() or is_capturing()


def tags_of(function: Any) -> set[torch.Tag]:
    """Returns the tags of a torch function's op, or of the ATen op that has its name."""
    if isinstance(function, torch._ops.OpOverload):
        return set(function.tags)
    if not isinstance(function, torch._ops.OpOverloadPacket):
        return tags_of_op(getattr(function, "__name__", ""))
    return {tag for overload in _overloads_of(function) for tag in overload.tags}


def tags_of_op(name: str) -> set[torch.Tag]:
    """Returns the tags of all overloads of the ATen op with this name, if there is one."""
    packet = getattr(torch.ops.aten, name.strip("_") or "_", None)
    return {tag for overload in _overloads_of(packet) for tag in overload.tags}


def _overloads_of(function: Any) -> list[Any]:
    if isinstance(function, torch._ops.OpOverloadPacket):
        return [getattr(function, name) for name in function.overloads()]
    return [function] if isinstance(function, torch._ops.OpOverload) else []


def declares_a_write(function: Any) -> bool:
    """Returns whether an op that is called through `torch.ops` declares a write."""
    overloads = _overloads_of(function)
    return bool(overloads) and all(overload._schema.is_mutable for overload in overloads)


def is_collective(function: Any) -> bool:
    if overloads := _overloads_of(function):
        return overloads[0].namespace in ("c10d", "_c10d_functional", "_c10d_functional_autograd")
    return getattr(function, "__module__", None) == "torch.distributed.distributed_c10d"


def is_replica(module: torch.nn.Module) -> bool:
    """Returns whether the module is an `nn.DataParallel` replica, which runs on its own thread."""
    return bool(module.__dict__.get("_is_replica"))


def as_from_numpy(tensor: torch.Tensor) -> torch.Tensor:
    """Runs the op by which a trace knows that a tensor came from Python or NumPy."""
    lifted: torch.Tensor = torch.ops.aten.lift_fresh.default(tensor)
    return lifted


class Loader(NamedTuple):
    dataset: Any
    collate: Any
    workers: int
    is_indexed: bool  # its batches come in the order of its sampler, each from a list of indices


def loader_behind(iterator: Any) -> Loader:
    indexed = iterator._auto_collation and not isinstance(iterator._dataset, torch.utils.data.IterableDataset)
    in_order = getattr(iterator, "_in_order", True)
    return Loader(iterator._dataset, iterator._collate_fn, iterator._num_workers, indexed and in_order)
