"""Computes what a trace needs to know about an op, once, from its schema and from the families in `ops.py`."""

from typing import Any

import torch

from .._data import ops
from .._data.formats import FP16
from . import private
from .bounds import BOUNDS
from .containers import tensors_in

NARROW, WIDE = 1, 2  # what CUDA autocast does with an op
SUMMED, SQUARED = 1 << 13, 1 << 16

# Kernels built from other ops that autocast applies to, by the op that the user calls to reach them.
_AUTOCAST_INSIDE = {"_trilinear": "aten::bilinear", "_euclidean_dist": "aten::cdist"}
_GRIDS = ("affine_grid_generator", "affine_grid_generator_backward")
_COLLECTIVES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd")
_SLICEABLE = ops.MATMULS | ops.CONVOLUTIONS | ops.SOFTMAXES | ops.LAYER_NORMS | ops.VARIANCES
_SLICEABLE |= {"sum", "mean", "cumsum", "logsumexp", "linalg_vector_norm", "_softmax_backward_data"}
_SLICEABLE |= {"_log_softmax_backward_data"}
_UNDECLARED_VIEWS = {
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "_reshape_alias",
    "set",
    "record_stream",
}
_POINTWISE_KERNELS = {"_to_copy", "copy", "where", "masked_fill", "addcdiv", "addcmul", "lerp"}
_FOREACH_REDUCTIONS = {"norm", "max", "powsum"}
_MODE_SENSITIVE = {"prod", "cumprod", "masked_fill", "max", "min", "median", "nanmedian"}


class OpInfo:
    """The facts about one op. `name` is its own name, such as `add_`, and `base` is its name in the families, `add`."""

    opaque: str | None = None  # for a kernel that bypasses the dispatcher, what made it
    masks = 0  # the kinds of infinity that such a kernel writes on purpose

    def __init__(self, func: Any) -> None:
        self.func, self.call = func, private.kernel_of(func)
        self._signature, self._tags = private.schema_of(func), getattr(func, "tags", ())
        self.higher_order = self._signature is None
        qualified: str = f"higher_order::{func.name()}" if self.higher_order else self._signature.name
        namespace, _, self.name = qualified.partition("::")
        self.base = ops.base_name(self.name)
        self.aten, self.collective = namespace == "aten", namespace in _COLLECTIVES
        self._arguments = [] if self.higher_order else self._signature.arguments
        self._returns = [] if self.higher_order else self._signature.returns
        self._is_composite = not self.higher_order and private.has_kernel(func.name(), "CompositeImplicitAutograd")
        self._find_families()
        self._read_arguments()
        self._find_hidden_uses()
        self._find_shape_of_work()
        self._find_aliasing()
        self._find_inherited_flags()
        self.autocast_by = self._op_that_autocast_sees()
        self.simple = self._is_simple()

    def _is_in(self, family: Any) -> bool:
        """Returns whether the op is in the family. A custom op is in no family, whatever its name."""
        return self.aten and self.base in family

    def _find_families(self) -> None:
        is_in = self._is_in
        self.literal = is_in({"lift_fresh", "lift_fresh_copy"})  # a tensor comes in from Python or NumPy
        self.uninitialised = is_in(ops.UNINITIALISED)
        self.leaves_notes = is_in(ops.LEAVES_NOTES)
        self.attention = is_in(ops.ATTENTION | ops.ATTENTION_BACKWARD)
        self.moves = is_in(ops.MOVES)
        self.cast = is_in(ops.CASTS)
        self.copies = is_in(ops.MOVES - ops.CASTS - {"copy"})  # so that nothing can overflow
        self.indexes = is_in(ops.INDEXES)
        self.positive = is_in(ops.POSITIVE)
        self.keeps_zero = is_in(ops.KEEPS_ZERO | {"div", "mul"})
        self.keeps_nan = is_in(ops.KEEPS_NAN)
        self.complex_inside = is_in({"_fft_r2c", "_fft_c2c", "_fft_c2r"})
        self.joins = is_in({"cat", "stack"})
        self.picks_target = is_in(ops.PICKS_TARGET)
        self.reads = is_in(ops.READS)
        self.mode_sensitive = is_in(_MODE_SENSITIVE)  # see `intercept/sensitive_nodes.py`
        self.bound = BOUNDS[self.base] if is_in(BOUNDS) else None
        self.tiny = FP16.subnormal if is_in(ops.ADDS_EPS) else 0.0  # a number this small may be rounded away
        self.random = torch.Tag.nondeterministic_seeded in self._tags

    def _read_arguments(self) -> None:
        """Classifies the arguments from the schema. The sets hold both positions and keyword names."""
        self.argument_names = [argument.name for argument in self._arguments]
        self.defaults = {argument.name: argument.default_value for argument in self._arguments}
        self.writes: set[int | str] = set()
        self.ignored: set[int | str] = set()  # their values do not reach the result
        self.numbers: set[int | str] = set()  # they may hold floats
        count = 0  # of the positional arguments, less the dimensions, shapes and the like at the end
        for position, argument in enumerate(self._arguments):
            keys = {position, argument.name}
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written:
                self.writes |= keys
            if (is_written and argument.kwarg_only) or (self.aten and argument.name in ops.AUXILIARY_ARGUMENTS):
                self.ignored |= keys
            if any(word in str(argument.type) for word in ("Tensor", "number", "float")):
                self.numbers |= keys
                count = count if argument.kwarg_only else position + 1
        self.operands = 0 if self.joins else slice(count)  # as an index of the positional arguments

    def _find_hidden_uses(self) -> None:
        """Records the uses of arguments that the schema does not declare."""
        names = self.argument_names
        if self._is_in(ops.TAKES_SHAPE) or (self._is_in(ops.OVERWRITES) and self.writes):
            self.ignored.add(0)
        if self._is_in(ops.IGNORES_SECOND):
            self.ignored.add(1)
        self.batch_norm = self.aten and "running_var" in names
        hidden = [ops.HIDDEN_GENERATOR] if self.aten else []
        if self.batch_norm and not self.writes and not set(names).isdisjoint(ops.MOMENTUMS):
            hidden += ops.STATISTICS
        self.undeclared_writes = {position for position, name in enumerate(names) if name in hidden}
        # The variants of a random op that take a tensor of parameters check it.
        tensors = sum(str(argument.type) == "Tensor" for argument in self._arguments)
        self.asserts = self._is_in(ops.ASSERTS) and tensors > (1 if self.writes else 0)

    def _find_shape_of_work(self) -> None:
        is_foreach = self.aten and self.name.removesuffix("_") != self.base
        self.per_tensor = is_foreach or self._is_in(ops.FUSED_OPTIMIZERS | {ops.UNSCALE})
        self.pointwise = (
            (self.aten and torch.Tag.pointwise in self._tags)
            or self._is_in(_POINTWISE_KERNELS)
            or (is_foreach and self.base not in _FOREACH_REDUCTIONS)
        )
        self.sliceable = self.pointwise or self._is_in(_SLICEABLE)
        self.several = len(self._returns) > 1
        has_result = self.higher_order or any("Tensor" in str(result.type) for result in self._returns)
        self.silent = not (has_result or self.writes or self.collective)

    def _find_aliasing(self) -> None:
        changes_a_view = torch.Tag.inplace_view in self._tags
        returns_an_alias = any(result.alias_info is not None for result in self._returns)
        # A composite such as `reshape` arrives whole in inference mode, and may copy.
        is_declared_view = returns_an_alias and not (self.writes or self._is_composite or self.literal)
        self.view = self.aten and (is_declared_view or changes_a_view or self.base in _UNDECLARED_VIEWS)
        self.reshapes_in_place = changes_a_view and self.base not in ("detach", "squeeze", "unsqueeze")
        self.rebinds = (changes_a_view and self.base != "detach") or self._is_in({"set"})

    def _find_inherited_flags(self) -> None:
        """Computes the inherited flags as bits, which the hot path joins to a value's flags without a branch."""
        self.width = 0
        if self._is_in(ops.AUTOCAST_NARROW):
            self.width = NARROW
        elif self._is_in(ops.AUTOCAST_WIDE):
            self.width = WIDE
        self.sums = SUMMED if self._is_in(ops.SUMS) else SQUARED if self._is_in(ops.SIZES) else 0
        self.keeps_sum = SUMMED | SQUARED if self._is_in(ops.CASTS | {"neg", "clone", "mul", "add"}) else 0
        self.keeps_sum |= SQUARED if self._is_in(ops.SUMS | ops.AVERAGES) else 0

    def _op_that_autocast_sees(self) -> str | None:
        """Returns the op's name if its kernel has inner ops, which need the dispatch keys that a mode turns off."""
        if self._is_in(_AUTOCAST_INSIDE):
            return _AUTOCAST_INSIDE[self.base]
        if self.higher_order or self.collective:
            return None
        has_ops_inside = not self.aten or self._is_composite or private.is_linalg(self.base) or self.base in _GRIDS
        return self.func.name() if has_ops_inside else None

    def _is_simple(self) -> bool:
        """Returns whether the op's results are new tensors or its first argument, and need no special treatment."""
        if not self.aten or {str(result.type) for result in self._returns} != {"Tensor"}:
            return False
        if self.writes not in (set(), {0, "self"}) or self.undeclared_writes or 0 in self.ignored:
            return False
        if self.autocast_by and not (self.pointwise and private.has_kernel(self.func.name(), "CPU")):
            return False
        special = [self.uninitialised, self.literal, self.per_tensor, self.batch_norm, self.complex_inside]
        special += [self.asserts, self.picks_target, self.base == "_efficientzerotensor"]
        return not any(special)


# By the op's id, since hashing an op runs Python code. An OpInfo keeps its op alive, so the id stays valid.
KNOWN: dict[int, OpInfo] = {}


def info_for(func: Any) -> OpInfo:
    if id(func) not in KNOWN:
        KNOWN[id(func)] = OpInfo(func)
    return KNOWN[id(func)]


def written_by(op: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns all tensors that the op may write, including undeclared writes by collectives, batch norm and cuDNN."""
    named = dict(zip(op.argument_names, args), **kwargs)
    undeclared = [op.argument_names[position] for position in op.undeclared_writes]
    return tensors_in([arg for name, arg in named.items() if op.collective or name in op.writes or name in undeclared])
