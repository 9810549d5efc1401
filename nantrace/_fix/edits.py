"""Writes guards into the text of the user's source. It never changes a file."""

import ast
import linecache
from collections import defaultdict

from torch import Tensor

from .._data.diagnosis import Edit
from .._data.formats import LONGEST_CODE
from .calls import OperandGuard, SourceCall, op_named

_OPERATORS = {ast.Div: "div", ast.Pow: "pow", ast.Mult: "mul", ast.Sub: "sub"}
_Insertion = tuple[int, int, str]  # a line, an offset in its UTF-8 bytes, and the text to put there


class _CannotWrite(Exception):
    pass


def edits_for(guards: list[OperandGuard]) -> tuple[Edit, ...]:
    """Returns an edit for each line that changes, or none unless each guard has exactly one place in the source."""
    by_file: dict[str, list[OperandGuard]] = defaultdict(list)
    for guard in guards:
        by_file[guard.place.file].append(guard)
    try:
        return tuple(edit for file, own in by_file.items() for edit in _edits_in(file, own))
    except (_CannotWrite, SyntaxError):  # the file may have changed since it was imported
        return ()


def _edits_in(file: str, guards: list[OperandGuard]) -> list[Edit]:
    lines = linecache.getlines(file)
    tree, changed = ast.parse("".join(lines)), dict[int, bytes]()
    insertions = [insertion for guard in guards for insertion in _insertions(guard, tree, lines)]
    for line, offset, text in sorted(insertions, key=lambda each: each[:2])[::-1]:
        old = changed.get(line, lines[line - 1].encode())
        changed[line] = old[:offset] + text.encode() + old[offset:]
    edits = [Edit(file, line, lines[line - 1].strip(), new.decode().strip()) for line, new in sorted(changed.items())]
    if any(len(edit.old) > LONGEST_CODE for edit in edits):
        raise _CannotWrite
    return [edit for edit in edits if edit.new != edit.old]


def _insertions(guard: OperandGuard, tree: ast.AST, lines: list[str]) -> list[_Insertion]:
    nodes = [node for node in ast.walk(tree) if _is_at(node, guard.place)]
    operands = _operands_of(nodes[0]) if len(nodes) == 1 else []
    if guard.operand >= len(operands) or (operand := operands[guard.operand]) is None:
        raise _CannotWrite
    before, after = guard.template.split("{0}", 1)
    if "{0}" in after and not _can_be_repeated(operand):
        raise _CannotWrite
    start, end = (operand.lineno, operand.col_offset), (operand.end_lineno or 0, operand.end_col_offset or 0)
    needs_brackets = not before and not isinstance(operand, (ast.Name, ast.Attribute, ast.Call, ast.Subscript))
    again = f"({ast.unparse(operand)})" if needs_brackets else ast.unparse(operand)
    is_an_argument = operand in getattr(nodes[0], "args", ())
    if needs_brackets and not is_an_argument and (closing := _closing_bracket(lines, start, end)):
        return [(*closing, after.format(again))]
    return [(*start, before + "(" * needs_brackets), (*end, ")" * needs_brackets + after.format(again))]


def _is_at(node: ast.AST, place: SourceCall) -> bool:
    if isinstance(node, (ast.BinOp, ast.AugAssign)):
        op = _OPERATORS.get(type(node.op))
    elif isinstance(node, ast.Call):
        op = op_named(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))
    else:
        return False
    if op != place.op:
        return False
    if place.end is None:
        return node.lineno <= place.line <= (node.end_lineno or 0)
    return (node.end_lineno, node.end_col_offset) == place.end


def _operands_of(node: ast.AST) -> list[ast.expr | None]:
    """Returns the call's operands.

    None stands for one that the call writes to, which a guard would turn into a copy.
    """
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.AugAssign):
        return [None, node.value]
    assert isinstance(node, ast.Call)
    if any(isinstance(argument, ast.Starred) for argument in node.args):
        return []
    function = node.func
    if isinstance(function, ast.Attribute) and not _is_a_module(function.value):
        return [None if function.attr.endswith("_") else function.value, *node.args]
    return list(node.args)


def _is_a_module(owner: ast.expr) -> bool:
    """Returns whether the expression names one of torch's Python modules, as in `torch.log` or `F.softmax`."""
    return set(ast.unparse(owner).split(".")) <= {"torch", "th", "F", "nn", "functional", "special", "linalg"}


def _can_be_repeated(operand: ast.expr) -> bool:
    """Returns whether the operand can be evaluated twice: it calls only tensor methods with no side effects."""
    for node in ast.walk(operand):
        if isinstance(node, ast.Call):
            name = getattr(node.func, "attr", "_")
            if name.endswith("_") or not hasattr(Tensor, name) or name in ("bernoulli", "multinomial"):
                return False
        elif isinstance(node, (ast.NamedExpr, ast.Await, ast.Yield)):
            return False
    return True


def _closing_bracket(lines: list[str], start: tuple[int, int], end: tuple[int, int]) -> tuple[int, int] | None:
    """Returns where an expression's own brackets end, if it has any."""
    above = "".join(lines[: start[0] - 1]).encode() + lines[start[0] - 1].encode()[: start[1]]
    line, offset = end
    while line <= len(lines) and not (rest := lines[line - 1].encode()[offset:]).strip():
        line, offset = line + 1, 0
    if line > len(lines) or not (above.rstrip().endswith(b"(") and rest.lstrip().startswith(b")")):
        return None
    return line, offset + rest.index(b")") + 1
