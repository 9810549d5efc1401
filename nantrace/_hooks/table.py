"""Lists every patch that lasts for a whole run, in one table. It imports no torch.

A row's target is a name for `pkgutil.resolve_name`. One that begins with a dot belongs to the object that `install` is
given. Each row names its handler, which is called as `handler(original, *args, **kwargs)`.
"""

import pkgutil
from contextlib import ExitStack
from typing import Any, NamedTuple

from .._data import debug
from .._torch.patching import patch, patch_unseen


class Patch(NamedTuple):
    target: str
    handler: str
    why: str
    is_hidden: bool = True  # from the compiler, which would trace it and guard on it
    is_optional: bool = False  # not every supported release or subclass has the target


_PRIVATE = "nantrace._torch.private:"  # for an owner that differs between releases of torch
_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_UNIT = "To know where a top-level call begins and ends"
_FAST_PATH = "A direct call is a top-level call too, or it would lose its fast path"
_READS_CODE = "It reads or traces a module's code, and must not meet a patch"
_DATA = "To exclude data loading from the recorded step"
_INDICES = "To know which items of the data set a batch holds"
_ONE_ENTRY = "It touches every gradient, and is recorded as one call"
_SKIPS = "No optimizer hook fires on a step that a scaler skips"
_FREES = "To release a model that the script has dropped"
_SAVES = "To check the weights before they are saved"
_UNWRITTEN = "To tell later whether a weight or a buffer was ever filled"
_ENDS = "To check the last step when it ends"
_BOOKKEEPING = "To exclude its bookkeeping from the recorded step"
_RECEIVES = "To know what a pipeline's stage was sent"
_REGION = "To know when a compiled function begins and ends"

TABLE: dict[str, list[Patch]] = {
    # In `watch` and `run`. The first two also serve a trace.
    "module calls": [Patch("torch.nn:Module.__call__", "call_module", _UNIT)],
    "backward": [Patch("torch:autograd._engine_run_backward", "run_backward", "To see each backward pass", False)],
    "units": [
        Patch("torch.nn:Module.__setattr__", "set_attribute", "To save an attribute before the step changes it"),
        Patch(_PRIVATE + "FUNCTION_APPLIER.apply", "apply_function", _UNIT),
        Patch("torch.nn.utils:stateless._functional_call", "call_method", _UNIT),
        Patch("torch.jit:ScriptFunction.__call__", "call_script_function", _UNIT),
        Patch("torch:ScriptMethod.__call__", "call_script_function", _UNIT),
        Patch("torch.nn:MultiheadAttention.forward", "call_method", _FAST_PATH),
        Patch("torch.nn:TransformerEncoder.forward", "call_method", _FAST_PATH),
        Patch("torch.nn:TransformerEncoderLayer.forward", "call_method", _FAST_PATH),
        Patch("torch:utils.swap_tensors", "swap_tensors", "It refuses a tensor that is referred to weakly", False),
        Patch("torch:jit._recursive.create_script_module", "call_unpatched", _READS_CODE, False, is_optional=True),
        Patch("torch:export.export", "call_unpatched", _READS_CODE, False),
        Patch("torch:distributed.ProcessGroup.recv", "receive", _RECEIVES, is_optional=True),
        Patch("torch:distributed.ProcessGroup.recv_anysource", "receive", _RECEIVES, is_optional=True),
        Patch("torch.utils.data:DataLoader._get_iterator", "call_unrecorded", _DATA),
        Patch("torch.utils.data:_utils.worker._worker_loop", "call_unrecorded", _DATA),
    ],
    "loaders": [
        Patch(_ITERATOR + "._next_index", "next_index", _INDICES),
        Patch(_ITERATOR + "._reset", "reset", _INDICES),
        Patch(_ITERATOR + ".__next__", "next_batch", _INDICES),
    ],
    "warnings": [Patch("warnings._showwarnmsg", "show_warning", "To keep the script's line in a warning", False)],
    "scalers": [Patch("torch.amp:GradScaler.__init__", "make_scaler", "To find a subclass with methods of its own")],
    "a scaler's class": [
        Patch(".scale", "scale", "To find the scaler of a backward pass", is_optional=True),
        Patch(".unscale_", "unscale", _ONE_ENTRY, is_optional=True),
        Patch(".step", "step_scaler", _SKIPS, is_optional=True),
        Patch(".update", "update_scaler", "It must not count a step that was dropped", is_optional=True),
    ],
    "compiler": [
        Patch("torch._dynamo:eval_frame._callback_from_stance", "enter", _REGION, False),
        Patch("torch._dynamo:eval_frame._maybe_set_eval_frame", "leave", _REGION, False),
        Patch("torch._dynamo:eval_frame.OptimizedModule._initialize", "initialize", "It would bind a patch", False),
    ],
    "a DeepSpeed engine": [
        Patch("._take_model_step", "step_engine", _SKIPS, False),
        Patch(".backward", "engine_backward", _BOOKKEEPING, False, is_optional=True),
        Patch(".step", "call_unrecorded", _BOOKKEEPING, False),
    ],
    "a Lightning strategy": [Patch(".training_step", "call", "It is the function to watch", False)],
    "a Trainer": [Patch(".compute_loss", "call", "It is the function to watch", False)],
    # Only in `run`
    "script": [
        Patch("torch.optim:Optimizer.add_param_group", "make_optimizer", "To find the script's optimizers"),
        Patch("torch.optim:Optimizer.__setstate__", "make_optimizer", "To find the script's optimizers"),
        Patch("torch.optim:Optimizer.zero_grad", "zero_grad", _ONE_ENTRY),
        Patch("torch.nn:Module.zero_grad", "zero_grad", _ONE_ENTRY),
        Patch("torch.nn:utils.clip_grad_norm_", "clip", _ONE_ENTRY),
        Patch("torch.nn:utils.clip_grad.clip_grad_norm_", "clip", _ONE_ENTRY),
        Patch("torch.nn:Module.__setstate__", "copy_module", "To find copies of models"),
        Patch("torch.nn:Module.__getstate__", "pickle_module", _SAVES),
        Patch("torch.nn:Module.state_dict", "state_dict", _SAVES),
        Patch("torch.save", "save", _SAVES),
        Patch("torch.nn:Module.load_state_dict", "load_state_dict", "To check a step before its weights are replaced"),
        Patch("torch.nn:Module._apply", "convert", "The same, and to see a cast that makes a buffer inf"),
        Patch("torch.nn:Module.to_empty", "to_empty", _UNWRITTEN),
        Patch("torch:Tensor.__init__", "make_tensor", _UNWRITTEN),
        Patch("gc.collect", "free_memory", _FREES),
        Patch("torch:cuda.empty_cache", "free_memory", _FREES),
        Patch("threading:Thread.start", "start_thread", "A thread that a top-level call starts is a part of that call"),
    ],
    "the autograd engine": [Patch(".run_backward", "run_engine", "To see a backward pass that is started there")],
    "process": [
        Patch(
            "subprocess:Popen.__init__", "start_command", "To check a Python process with its own environment", False
        ),
        Patch("threading:Thread._bootstrap_inner", "run_thread", _ENDS, False),
        Patch("multiprocessing.process:BaseProcess._bootstrap", "run_process", _ENDS, False),
    ],
    "a thread or process": [Patch(".run", "run", _ENDS, False)],
    "the main script": [Patch("sys.excepthook", "show", "To keep our frames out of its traceback", False)],
}


def install(undo: ExitStack, group: str, handlers: Any, owner: Any = None) -> None:
    """Applies a group of patches until `undo` closes. `handlers` has an attribute for each of their handlers."""
    for row in TABLE[group]:
        target, name = _find(row, owner)
        # A method that a class inherits is patched in its base.
        if row.is_optional and not (name in vars(target) if isinstance(target, type) else hasattr(target, name)):
            continue
        (patch_unseen if row.is_hidden else patch)(undo, target, name, getattr(handlers, row.handler))
        debug.hooks(f"patched {row.target if owner is None else repr(type(owner)) + row.target}: {row.why}")


def _find(row: Patch, owner: Any) -> tuple[Any, str]:
    path, _, name = row.target.rpartition(".")
    if not path:
        return owner, name
    try:
        return pkgutil.resolve_name(path), name
    except (ImportError, AttributeError):
        if row.is_optional:
            return None, name
        raise
