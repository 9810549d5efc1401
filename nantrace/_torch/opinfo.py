"""What the recorder needs to know about an op, worked out once from its schema."""

from typing import Any

import torch

from .._data import ops
from .._data.formats import FP16
from . import private
from .bounds import BOUNDS
from .containers import tensors_in

NARROW, WIDE = 1, 2  # what CUDA autocast does with an op
SUMMED = 1 << 13
# Kernels built from other ops that autocast applies to, by the op that the user calls to reach them.
_AUTOCAST_INSIDE = {"_trilinear": "aten::bilinear", "_euclidean_dist": "aten::cdist"}
_GRIDS = ("affine_grid_generator", "affine_grid_generator_backward")
_COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")
_SLICEABLE = ops.MATMULS | ops.CONVOLUTIONS | ops.SOFTMAXES | ops.LAYER_NORMS | ops.VARIANCES
_SLICEABLE |= {"sum", "mean", "cumsum", "logsumexp", "linalg_vector_norm", "_softmax_backward_data"}
_SLICEABLE |= {"_log_softmax_backward_data"}
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_reshape_alias"})
_POINTWISE_KERNELS = frozenset({"_to_copy", "copy", "where", "masked_fill", "addcdiv", "addcmul", "lerp"})
# Their backward formulas take another path while any mode is active; see `intercept/dispatch.py`.
_MODE_SENSITIVE = frozenset({"prod", "cumprod", "masked_fill", "max", "min", "median", "nanmedian"})


class OpInfo:
    opaque: str | None = None  # for a kernel that bypasses the dispatcher, what made it
    masks = 0  # the kinds of infinity that such a kernel writes on purpose

    def __init__(self, func: Any) -> None:
        schema = private.schema_of(func)
        self.func = func
        self.call = private.kernel_of(func)
        qualified: str = schema.name if schema else f"higher_order::{func.name()}"
        namespace, _, self.name = qualified.partition("::")
        self.base = base = ops.base_name(self.name)
        self.aten = aten = namespace == "aten"
        self.higher_order = schema is None
        self.collective = namespace in _COLLECTIVES
        arguments = schema.arguments if schema else []
        self.argument_names = [argument.name for argument in arguments]
        self.defaults = {argument.name: argument.default_value for argument in arguments}
        tags = getattr(func, "tags", ())

        # Positions and keyword names alike.
        self.writes: set[int | str] = set()
        self.ignored: set[int | str] = set()
        self.numbers: set[int | str] = set()
        for position, argument in enumerate(arguments):
            keys = {position, argument.name}
            if argument.alias_info is not None and argument.alias_info.is_write:
                self.writes |= keys
                if argument.kwarg_only:
                    self.ignored |= keys
            if any(word in str(argument.type) for word in ("Tensor", "number", "float")):
                self.numbers |= keys
            if aten and argument.name in ops.NOTE_ARGUMENTS:
                self.ignored |= keys
        if aten and (base in ops.TAKES_SHAPE or (base in ops.OVERWRITES and self.writes)):
            self.ignored.add(0)
        if aten and base in ops.IGNORES_SECOND:
            self.ignored.add(1)

        composite = bool(schema) and private.has_kernel(func.name(), "CompositeImplicitAutograd")
        aliases = bool(schema) and any(r.alias_info is not None for r in schema.returns)
        self.literal = aten and base in ("lift_fresh", "lift_fresh_copy")
        self.view = aten and (
            # A composite such as `reshape` arrives whole in inference mode, and may copy.
            (aliases and not self.writes and not composite and not self.literal)
            or torch.Tag.inplace_view in tags
            or base in _UNDECLARED_VIEWS
            or base in ("set", "record_stream")
        )
        has_result = not schema or any("Tensor" in str(r.type) for r in schema.returns)
        self.silent = not (has_result or self.writes or self.collective)
        self.uninitialised = aten and base in ops.UNINITIALISED
        self.batch_norm = aten and "running_var" in self.argument_names
        hidden = [ops.HIDDEN_GENERATOR]
        if self.batch_norm and not self.writes and any(name in self.argument_names for name in ops.MOMENTUMS):
            hidden += ops.STATISTICS
        self.undeclared_writes = {at for at, name in enumerate(self.argument_names) if aten and name in hidden}
        foreach = self.name.removesuffix("_") != base
        self.per_tensor = aten and (foreach or base in ops.FUSED_OPTIMIZERS or base == ops.UNSCALE)
        self.leaves_notes = aten and base in ops.LEAVES_NOTES
        self.attention = aten and base in ops.ATTENTION | ops.ATTENTION_BACKWARD
        self.moves = aten and base in ops.MOVES
        self.cast = aten and base in ops.CASTS
        self.copies = self.moves and not self.cast and base != "copy"  # so that nothing can overflow
        reduces = base in ("norm", "max", "powsum")
        self.pointwise = aten and (
            torch.Tag.pointwise in tags or base in _POINTWISE_KERNELS or (foreach and not reduces)
        )
        self.sliceable = self.pointwise or (aten and base in _SLICEABLE)
        # The variants of a random op that take a tensor of parameters check it.
        parameters = sum(str(argument.type) == "Tensor" for argument in arguments) - bool(self.writes)
        self.asserts = aten and base in ops.ASSERTS and parameters > 0
        self.indexes = aten and base in ops.INDEXES
        self.reshapes_in_place = torch.Tag.inplace_view in tags and base not in ("detach", "squeeze", "unsqueeze")
        self.rebinds = torch.Tag.inplace_view in tags and base != "detach" or (aten and base == "set")
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.bound = BOUNDS.get(base) if aten else None
        self.width = NARROW * (base in ops.AUTOCAST_NARROW) | WIDE * (base in ops.AUTOCAST_WIDE) if aten else 0
        # A number this small may be an eps that the dtype rounds away.
        self.tiny = FP16.subnormal if base in ops.ADDS_EPS else 0.0
        self.positive = aten and base in ops.POSITIVE
        self.keeps_zero = aten and (base in ops.KEEPS_ZERO or base in ("div", "mul"))

        # Ops inside such a kernel need the dispatch keys that a mode turns off.
        self.autocast_by: str | None = None
        if aten and base in _AUTOCAST_INSIDE:
            self.autocast_by = _AUTOCAST_INSIDE[base]
        elif schema and not self.collective and (not aten or composite or private.is_linalg(base) or base in _GRIDS):
            self.autocast_by = func.name()
        self.complex_inside = aten and base in ("_fft_r2c", "_fft_c2c", "_fft_c2r")
        self.joins = aten and base in ("cat", "stack")
        # As an index of the arguments. Those after them are only dimensions, shapes and the like.
        positional = (key for key in self.numbers if isinstance(key, int) and not arguments[key].kwarg_only)
        self.operands = 0 if self.joins else slice(1 + max(positional, default=-1))
        self.picks_target = aten and base in ops.PICKS_TARGET
        self.reads = aten and base in ops.READS
        self.sums = SUMMED * (aten and base in ops.SUMS)
        self.keeps_sum = SUMMED * (self.cast or (aten and base in ("neg", "clone", "mul", "add")))
        self.keeps_nan = aten and base in ops.KEEPS_NAN
        self.mode_sensitive = aten and base in _MODE_SENSITIVE
        # Its results are new tensors or its first argument, and need no special treatment.
        results = [str(result.type) for result in schema.returns] if schema else []
        self.several = len(results) > 1
        self.simple = (
            aten
            and set(results) == {"Tensor"}
            and self.writes in (set(), {0, "self"})
            and (not self.autocast_by or (self.pointwise and private.has_kernel(func.name(), "CPU")))
            and not (self.uninitialised or self.literal or self.per_tensor or self.batch_norm)
            and not self.undeclared_writes
            and not (self.ignored & {0} or self.complex_inside or self.asserts or self.picks_target)
            and base != "_efficientzerotensor"
        )


# By the op's id, since hashing an op runs Python code. An OpInfo keeps its op alive, so the id stays valid.
KNOWN: dict[int, OpInfo] = {}


def info_for(func: Any) -> OpInfo:
    if id(func) not in KNOWN:
        KNOWN[id(func)] = OpInfo(func)
    return KNOWN[id(func)]


def written_by(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """All that the op may write, with what collectives, batch norm and cuDNN write without declaring it."""
    named = dict(zip(op.argument_names, args), **kwargs)
    undeclared = [op.argument_names[position] for position in op.undeclared_writes]
    return tensors_in([arg for name, arg in named.items() if op.collective or name in op.writes or name in undeclared])
