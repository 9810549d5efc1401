"""What the recorder needs to know about an op, worked out once from its schema."""

from typing import Any

import torch

from .._data import ops
from . import private
from .bounds import BOUNDS

NARROW, WIDE = 1, 2  # what CUDA autocast does with an op
# Kernels built from other ops that autocast applies to, by the op that the user calls to reach them.
_AUTOCAST_INSIDE = {"_trilinear": "aten::bilinear", "_euclidean_dist": "aten::cdist"}
_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_reshape_alias"})
_POINTWISE_KERNELS = frozenset({"_to_copy", "copy", "where", "masked_fill", "addcdiv", "addcmul", "lerp"})
# Their backward formulas take another path while any mode is active; see `intercept/dispatch.py`.
_MODE_SENSITIVE = frozenset({"prod", "cumprod", "masked_fill", "max", "min", "median", "nanmedian"})


class OpInfo:
    def __init__(self, func: Any) -> None:
        schema = private.schema_of(func)
        self.func = func
        self.call = private.kernel_of(func)
        qualified: str = schema.name if schema else f"higher_order::{func.name()}"
        namespace, _, self.name = qualified.partition("::")
        self.base = base = ops.base_name(self.name)
        self.aten = aten = namespace == "aten"
        self.higher_order = schema is None
        self.collective = "c10d" in namespace
        arguments = schema.arguments if schema else []
        self.argument_names = [argument.name for argument in arguments]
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
        if aten and base in ops.IGNORES_SELF and (self.writes or "like" in base or base.startswith("new_")):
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
        self.batch_norm = aten and base.removesuffix("_backward") in ops.BATCH_NORMS
        self.per_tensor = (
            aten
            and self.name.startswith(("_foreach_", "_fused_", "_amp_foreach"))
            and any(str(argument.type) == "List[Tensor]" for argument in arguments)
        )
        # Their other outputs are scratch for the backward pass, and full of infinities.
        self.first_output_only = base in ops.CTC or (ops.is_attention(base) and "backward" not in base)
        self.moves = aten and base in ops.MOVES
        self.pointwise = aten and (
            torch.Tag.pointwise in tags
            or base in _POINTWISE_KERNELS
            or (self.name.startswith("_foreach_") and base not in ("norm", "max", "powsum"))
        )
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.bound = BOUNDS.get(base) if aten else None
        narrow = base in ops.AUTOCAST_NARROW or (ops.is_attention(base) and "backward" not in base)
        self.width = 0 if not aten else NARROW if narrow else WIDE if base in ops.AUTOCAST_WIDE else 0
        self.cast = aten and base in ("_to_copy", "to")
        self.positive = aten and base in ops.POSITIVE
        self.keeps_zero = aten and (base in ops.KEEPS_ZERO or base in ("div", "mul"))

        # Ops inside such a kernel need the dispatch keys that a mode turns off.
        self.autocast_by: str | None = None
        if aten and base in _AUTOCAST_INSIDE:
            self.autocast_by = _AUTOCAST_INSIDE[base]
        elif schema and not self.collective and (not aten or composite or "linalg" in base or "affine_grid" in base):
            self.autocast_by = func.name()
        self.complex_inside = aten and base in ("_fft_r2c", "_fft_c2c", "_fft_c2r")
        self.joins = aten and base in ("cat", "stack")
        self.mode_sensitive = aten and base in _MODE_SENSITIVE
        # One result, which is new or is the first argument, and no special treatment.
        self.simple = (
            aten
            and [str(result.type) for result in schema.returns] == ["Tensor"]
            and self.writes in (set(), {0, "self"})
            and (not self.autocast_by or (self.pointwise and private.has_kernel(func.name(), "CPU")))
            and not (self.uninitialised or self.literal or self.per_tensor or self.batch_norm)
            and not (self.cast or self.positive or 0 in self.ignored or self.complex_inside)
            and base != "_efficientzerotensor"
        )


# By the op's id, since hashing an op runs Python code. An OpInfo keeps its op alive, so the id stays valid.
KNOWN: dict[int, OpInfo] = {}


def info_for(func: Any) -> OpInfo:
    if id(func) not in KNOWN:
        KNOWN[id(func)] = OpInfo(func)
    return KNOWN[id(func)]
