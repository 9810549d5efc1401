"""Intercepts the torch calls at some lines of the user's code during a trial, and puts guards on their operands."""

import linecache
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._data import ops
from .._data.experiments import Maker
from .._data.weak import WeakMap
from .._hooks import calls
from .._rerun import Trial
from .._torch import private
from .._torch.tensors import PLAIN

Line = tuple[str, int]
_MOST_CALLS = 64  # that are kept of one place, besides those with a result that is not finite
# The names by which Python and torch call one op. Those in _REVERSED have their operands the other way round.
_ALIASES = {
    "div": "div_ divide divide_ true_divide true_divide_ __truediv__ __itruediv__ __rtruediv__ __div__ __rdiv__",
    "pow": "__pow__ __rpow__",
    "mul": "multiply __mul__ __rmul__",
    "sub": "subtract __sub__ __rsub__ rsub",
    "add": "__add__ __radd__",
    "acos": "arccos",
    "asin": "arcsin",
    "atanh": "arctanh",
    "acosh": "arccosh",
    "logit": "special_logit",
    "erfinv": "special_erfinv",
    "log1p": "special_log1p",
}
_OPS = {alias: op for op, aliases in _ALIASES.items() for alias in aliases.split()}
MEET_A_MASK = ("softmax", "log_softmax", "logsumexp", "logaddexp", "mul", "sub")
_CAN_BE_GUARDED = {*ops.DOMAINS, *MEET_A_MASK, "div", "reciprocal"}
_REVERSED = {"__rtruediv__", "__rdiv__", "__rpow__", "__rsub__"}
# These give back their first operand's values, so a bad value among their results was made earlier.
_PASS_ON = frozenset(
    """__getitem__ __get__ view view_as reshape flatten squeeze unsqueeze expand expand_as repeat transpose permute t
    stack cat concat contiguous clone detach to float half bfloat16 double type_as cpu cuda index_select
    gather narrow select""".split()
)


def op_named(name: str) -> str:
    return _OPS.get(name, name)


class SourceCall(NamedTuple):
    """One call in the source. `end` is its last line and end column in bytes, which Python 3.10 does not give."""

    file: str
    line: int
    end: tuple[int, int] | None
    op: str


class OperandGuard(NamedTuple):
    """An eps or a clamp on one operand of a call.

    The same `template` is evaluated in the trial and written into the source, so the trial verifies the edit itself.
    `tighter` is the same template with a constant 100 times nearer to the bad point.
    """

    place: SourceCall
    operand: int
    template: str  # "{0}" stands for the operand
    tighter: str

    def apply(self, value: Any) -> Any:
        return eval(self.template.format("operand"), {"operand": value})


class ObservedCall(NamedTuple):
    """One execution of a call in the source."""

    operands: list[Any]  # before any guard
    plain: Tensor  # its result with no guard
    result: Tensor
    makers: list[Maker | None]  # of each operand


class CallWatcher(TorchFunctionMode):
    """Records the calls at `line`, and those that have a guard."""

    def __init__(self, guards: list[OperandGuard], line: Line | None) -> None:
        super().__init__()
        self.calls: dict[SourceCall, list[ObservedCall]] = {}
        self._guards = {guard.place: guard for guard in guards}
        self._lines = {line, *((place.file, place.line) for place in self._guards)}
        self._positions: dict[tuple[CodeType, int], tuple[int, tuple[int, int] | None]] = {}
        self._makers: WeakMap[Tensor, SourceCall] = WeakMap()
        self._trial: Trial | None = None

    @contextmanager
    def during(self, trial: Trial) -> Iterator[None]:
        with ExitStack() as undo:
            self._trial = trial
            undo.callback(setattr, self, "_trial", None)
            calls.observe_backward(undo, self._run_backward)
            undo.enter_context(self)
            yield

    def _run_backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the backward pass with this mode on.

        Torch has removed it, but a checkpoint reruns forward code there.
        """
        if private.has_function_mode(self):
            return original(*args, **kwargs)
        with self:
            return original(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        place = None if private.is_quiet() else self._place_of(op_named(name))
        if place is None:
            return function(*args, **kwargs)
        if (place.file, place.line) in self._lines and place.op in _CAN_BE_GUARDED:
            result = self._call_and_keep(place, function, args, kwargs, name in _REVERSED)
        else:
            result = function(*args, **kwargs)
        if type(result) is Tensor:
            maker = self._maker_of(args[0]) if name in _PASS_ON and args else place
            if maker is not None:
                self._makers[result] = maker
        return result

    def _maker_of(self, value: Any) -> SourceCall | None:
        """Returns the call that made a tensor, or that made all of several tensors."""
        makers = set(map(self._makers.get, value if isinstance(value, (list, tuple)) else [value]))
        return makers.pop() if len(makers) == 1 else None

    def _place_of(self, op: str) -> SourceCall | None:
        stack = None if self._trial is None else self._trial.call_stack()
        if stack is None:
            return None
        code, offset, _ = stack
        if (code, offset) not in self._positions:
            self._positions[code, offset] = _position_of(code, offset)
        return SourceCall(code.co_filename, *self._positions[code, offset], op)

    def _call_and_keep(self, place: SourceCall, function: Any, args: Any, kwargs: Any, is_reversed: bool) -> Any:
        def call(operands: list[Any]) -> Any:
            return function(*(operands[::-1] if is_reversed else operands), **kwargs)

        operands, guard = list(args[::-1] if is_reversed else args), self._guards.get(place)
        makers = [_as_maker(self._makers.get(each)) for each in operands]
        before = list(map(_copy_of, operands))
        if guard is not None:
            operands[guard.operand] = guard.apply(operands[guard.operand])
        result = call(operands)
        if type(result) is Tensor and result.is_floating_point() and not result.is_meta:
            with private.Quiet():
                kept = self.calls.setdefault(place, [])
                plain = result if guard is None else call(list(map(_copy_of, before)))
                if len(kept) < _MOST_CALLS or (len(kept) < 2 * _MOST_CALLS and not plain.isfinite().all()):
                    kept.append(ObservedCall(before, _copy_of(plain), _copy_of(result), makers))
        return result


def _position_of(code: CodeType, offset: int) -> tuple[int, tuple[int, int] | None]:
    line = next(number for start, end, number in code.co_lines() if start <= offset < end) or 0
    if not hasattr(code, "co_positions"):
        return line, None
    _, last, _, column = next(islice(code.co_positions(), offset // 2, None))
    return line, None if last is None or column is None else (last, column)


def _copy_of(value: Any) -> Any:
    if type(value) not in PLAIN:
        return value
    with private.Quiet():
        return value.detach().clone()


def _as_maker(place: SourceCall | None) -> Maker | None:
    if place is None:
        return None
    return Maker(place.op.strip("_"), place.file, place.line, linecache.getline(place.file, place.line).strip())
