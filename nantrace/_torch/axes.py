"""Maps the dimensions of an op's operands to those of its output, where the op does not mix along them.

That says how an op can be run again on a slice, and where a batch's rows end up.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._data import ops
from .opinfo import OpInfo

Shape = Sequence[int]
Key = int | str
# For an operand, by its key and shape, the output's dimension for each of its own; None where it is mixed or lost.
Axes = Callable[[Key, Shape], list[int | None]]


def axes_of(op: OpInfo, named: dict[str, Any], out: Shape) -> Axes:
    """Returns the op's map of dimensions. `named` holds its arguments by name, with a shape in place of each tensor."""
    rule = next((rule for family, rule in _RULES if op.aten and op.base in family), None)
    if rule is None:
        rule = _broadcast if op.pointwise else _along_dims if op.aten and {"dim", "dims"} & set(op.defaults) else _lost

    def axes(key: Key, shape: Shape) -> list[int | None]:
        name = op.argument_names[key] if isinstance(key, int) and key < len(op.argument_names) else str(key)
        found = [*rule(op, {**op.defaults, **named}, name, shape, out), *[None] * len(shape)]
        return [to if to is not None and 0 <= to < len(out) and out[to] == n else None for to, n in zip(found, shape)]

    return axes


Found = Sequence[int | None]


def _lost(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    return ()


def _broadcast(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    return range(len(out) - len(shape), len(out))


def _along_dims(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    """Reductions, scans, softmaxes, sorts, gathers and joins leave their other dimensions alone."""
    given = named.get("dim", named.get("dims"))
    if given is None or given in ([], ()) or not shape:
        return ()
    dims = {dim % len(shape) for dim in ([given] if isinstance(given, int) else given)}
    if name == "index" and len(shape) == 1:
        return [given % len(out)] if op.base == "index_select" else ()
    if name == "index" and op.base == "gather":
        return range(len(shape))
    if op.base == "stack":
        return [dim + 1 if dim >= given % len(out) else dim for dim in range(len(shape))]
    return _without(dims, len(shape), len(out))


def _without(mixed: set[int], count: int, out_count: int) -> Found:
    """Maps the dimensions other than `mixed`, which either stay in the output or are dropped."""
    if out_count == count:
        return [None if dim in mixed else dim for dim in range(count)]
    kept = [dim for dim in range(count) if dim not in mixed]
    if out_count != len(kept):
        return ()
    return [kept.index(dim) if dim in kept else None for dim in range(count)]


def _matmul(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    factors = [each for each in op.argument_names if each not in ("beta", "alpha", "out", "bias", "out_dtype")]
    if name not in factors[-2:]:
        return _broadcast(op, named, name, shape, out)
    if len(shape) < 2 or op.base == "addbmm":
        return ()
    if name == factors[-2]:
        return range(len(shape) - 1) if len(shape) >= len(out) else ()
    if op.base == "linear":
        return [len(out) - 1]
    return [*range(len(out) - len(shape), len(out) - 2), None, len(out) - 1]


def _leading(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    batched = op.base not in ops.CONVOLUTIONS or len(shape) == len(named.get("weight", shape))
    return [0] if batched and name in ("input", "self", "grad_output", "target", "grid") else ()


def _layer_norm(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    return range(len(shape) - len(named["normalized_shape"])) if len(shape) == len(named["input"]) else ()


def _padded(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    pairs = list(zip(named["pad"][::2], named["pad"][1::2]))
    return [None if at < len(pairs) and any(pairs[at]) else len(shape) - 1 - at for at in range(len(shape))][::-1]


def _embedding(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    return range(len(shape)) if name == "indices" else ()


def _indexed(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    indices = named["indices"]
    used = [at for at, index in enumerate(indices) if index is not None]
    if used[-1] - used[0] >= len(used):  # then they all move to the front
        return ()
    width = max(len(indices[at]) for at in used)
    return range(used[0]) if name == "self" else range(used[0] + width - len(shape), used[0] + width)


def _attention(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    return [0, 1] if len(shape) == len(out) == 4 else ()


def _recurrent(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    batch_first = named.get("batch_first") and op.base != "mkldnn_rnn_layer"  # which is given its input transposed
    return ([0] if batch_first else [None, 1]) if name == "input" and len(shape) == 3 else ()


def _ctc(op: OpInfo, named: dict[str, Any], name: str, shape: Shape, out: Shape) -> Found:
    return [None, 0] if name == "log_probs" else ()


_RULES = (
    (ops.KEEPS_POSITIONS, _broadcast),
    (ops.MATMULS, _matmul),
    (ops.CONVOLUTIONS | ops.PER_SAMPLE | ops.BATCH_NORMS | ops.PICKS_TARGET, _leading),
    (ops.LAYER_NORMS, _layer_norm),
    ({"constant_pad_nd"}, _padded),
    ({"embedding"}, _embedding),
    ({"index"}, _indexed),
    (ops.ATTENTION | ops.ATTENTION_BACKWARD, _attention),
    (ops.RECURRENT, _recurrent),
    (ops.CTC, _ctc),
)
