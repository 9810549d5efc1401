"""Classifies an inf or NaN from Python: a mask, a traced value that comes back, or one made outside torch."""

import dis
import functools
import math
from types import CodeType
from typing import NamedTuple

from ...._data import ops
from ...._data.kinds import INF, NAN
from ...state import Exit, Location, Log
from ..invocation import Invocation

_SPELLINGS = {"inf", "infty", "infinity", "ninf", "pinf"}


class Arrival(NamedTuple):
    """Where an inf or NaN from Python came from. If no field is set, it is deliberate."""

    left_at: Exit | None = None
    cause: str | None = None
    name: str | None = None  # of the optimizer's setting, or of the op whose answer it is


def enter_tensor(log: Log, location: Location, kinds: int, single: bool, filled: bool = False) -> Arrival:
    """Classifies a tensor from Python. `filled` means that an op wrote it as a constant, as masks are made."""
    on_the_line, in_the_function = _spells_infinity(*location.call_stack[:2]) if location.call_stack else (False, False)
    if not kinds & NAN and on_the_line:
        return Arrival()
    # An infinity can turn into a NaN out there, but not the other way round.
    wanted = NAN | INF if kinds & NAN else kinds if filled else INF
    gone = [each for each in log.exits if each.order <= location.order and each.seen.reading.kinds & wanted]
    if gone:
        return Arrival(
            max(reversed(gone), key=lambda each: (bool(each.seen.reading.kinds & kinds), each.single == single))
        )
    return Arrival() if not kinds & NAN and (filled or in_the_function) else Arrival(cause="outside_torch")


def enter_number(log: Log, invocation: Invocation, kinds: int) -> Arrival:
    """Classifies an inf or NaN among the op's scalar arguments."""
    op, location, began_with = invocation.op, invocation.location, invocation.began_with
    if invocation.bad_setting:
        return Arrival(cause="hyperparameter", name=invocation.bad_setting)
    if kinds & NAN and op.moves and began_with is not None:  # as `logdet` does for a negative determinant
        return Arrival(cause="domain", name=began_with)
    return enter_tensor(log, location, kinds, True, op.moves or op.base in ops.CLAMPS)


@functools.lru_cache(maxsize=256)
def _spells_infinity(code: CodeType, offset: int) -> tuple[bool, bool]:
    """Returns whether the instruction's line contains an infinity constant, and whether its function does."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    spelt = {lines.get(each.offset) for each in dis.get_instructions(code) if _is_infinity(each.argval)}
    return lines.get(offset) in spelt, bool(spelt)


def _is_infinity(constant: object) -> bool:
    """Returns whether the constant is an infinite number, or a string or name such as `math.inf` or `NEG_INF`."""
    if isinstance(constant, tuple):
        return any(map(_is_infinity, constant))
    if isinstance(constant, str):
        return constant.lower().strip("+- ").rpartition("_")[2] in _SPELLINGS
    return isinstance(constant, float) and math.isinf(constant)
