"""Finds from the traceback and the bytecode whether a value that Python read caused an exception."""

import dis
import re
import traceback
from types import CodeType
from typing import NamedTuple

from ..._torch.frames import Frames

_OPS_BETWEEN = 64  # slices and the like, between handing out an array and the error
_ABOUT_VALUES = (ValueError, ArithmeticError, AssertionError)
_ENDS = ("RAISE_VARARGS", "RETURN_VALUE", "RETURN_CONST", "RERAISE")
_TESTS = {"isnan", "isinf", "isfinite"}
_MENTION = re.compile(r"\bnans?\b|\binfs?\b|finit", re.IGNORECASE)


class Read(NamedTuple):
    frames: Frames
    order: int
    is_array: bool


def was_raised_on(error: BaseException, read: Read, order: int) -> bool:
    steps, entry = {}, error.__traceback__
    while entry is not None:
        steps[id(entry.tb_frame), entry.tb_frame.f_code] = last = entry
        entry = entry.tb_next
    shared = next((frame for frame in read.frames if frame[:2] in steps), None)
    if shared is None or order - read.order > _OPS_BETWEEN:
        return False
    _, code, read_at = shared
    failed_at, raiser = steps[shared[:2]].tb_lasti, last.tb_frame.f_code
    explicit = dis.opname[raiser.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if explicit and not read.is_array and _decides(code, read_at, failed_at):
        return True
    if not isinstance(error, _ABOUT_VALUES):
        return False
    own = steps[shared[:2]] is last
    if _line(code, read_at) == _line(code, failed_at) and (own or read.is_array):
        return True
    said = "".join(traceback.format_exception_only(type(error), error))
    return bool(_MENTION.search(said)) or (read.is_array and (not explicit or bool(_TESTS & set(raiser.co_names))))


def _line(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)


def _decides(code: CodeType, read_at: int, failed_at: int) -> bool:
    """Returns whether the first branch after the read led straight to the failure, and its other side to no error."""
    instructions = list(dis.get_instructions(code))
    index = {each.offset: at for at, each in enumerate(instructions)}
    failed = max(at for offset, at in index.items() if offset <= failed_at)

    def is_branch(at: int) -> bool:
        return instructions[at].opcode in dis.hasjrel + dis.hasjabs and "_IF_" in instructions[at].opname

    def straight(at: int) -> list[int]:
        path: list[int] = []
        while at < len(instructions) and at not in path:
            path.append(at)
            if is_branch(at) or instructions[at].opname in _ENDS:
                break
            at = index[instructions[at].argval] if instructions[at].opcode in dis.hasjrel + dis.hasjabs else at + 1
        return path

    branch = straight(max(at for offset, at in index.items() if offset <= read_at))[-1]
    if not is_branch(branch):
        return False
    ways = sorted((straight(branch + 1), straight(index[instructions[branch].argval])), key=lambda way: failed in way)
    return failed in ways[1] and failed not in ways[0] and instructions[ways[0][-1]].opname != "RAISE_VARARGS"
