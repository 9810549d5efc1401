"""Holds the phrases that the verdict and the warnings share."""

from collections.abc import Sequence
from typing import NamedTuple

from .._data import ops
from .._data.findings import Culprit, Findings
from .._data.formats import format_of, is_narrow, number
from .._data.record import Label, Stats
from .._data.verdict import Code, Samples, Text, Words, text_of

FIND_FIX = Code("nantrace.find_fix")
ASK_FIND_FIX = (FIND_FIX, " shows whether this is a precision problem or a bug, and tries a fix.")
UNTRIED = "Not tested:"
DROPPED = "The loss is finite, but the backward pass uses this value too, so it reaches the gradients."


class Advice(NamedTuple):
    why: Words
    fix: Words
    further: Words = ""  # another of our tools to turn to. What that tool prints leaves it out.
    paste: tuple[str, ...] = ()  # the fix as lines of code


def sentences(*parts: Words | bool | None) -> Text:
    """Joins sentences. Each may be written as `fact and "sentence"`, and is then omitted if the fact is absent."""
    said: list[Words] = []
    for part in parts:
        if part and not isinstance(part, bool):
            said += [" ", part]
    return text_of(tuple(said[1:]))


def keep_fp32_call(modules: Sequence[str], variable: str = "model") -> str:
    return f"nantrace.keep_fp32({variable}, {list(modules)!r})"


def was_dropped(found: Findings, culprit: Culprit) -> bool:
    """Returns whether the value reached the gradients although it did not reach the loss."""
    is_forward = culprit.origin.phase == "forward" and not culprit.is_recomputed
    return is_forward and found.reached("gradient") and not (found.reached("loss") or found.reached("checked"))


def mask_the_argument(harmless: float) -> str:
    return f"Mask this op's argument, not its result: at the positions that are dropped, give it {harmless:g}."


def kernel_name(culprit: Culprit) -> str:
    origin, kernel = culprit.origin, culprit.event.kernel or "it"
    if origin.phase == "backward" and (origin.op not in (kernel, None) or kernel == "pow"):  # its exponent differs
        derivative = "second derivative" if culprit.event.site.is_second_derivative else "gradient"
        return f"{kernel}, in the {derivative} of {origin.op},"
    return "The cast" if culprit.event.base in ops.CASTS and culprit.origin.magnitude else kernel


def module_name(name: str | None) -> str:
    if name and name.isdigit():
        return f"module {name}"
    if name is None:
        return "code outside the model"
    return name or "the model's own forward"


def dotted(*parts: str | None) -> str:
    """Joins names with dots. It skips the root module, which has no name."""
    return ".".join(part for part in parts if part)


def tensor_name(label: Label) -> str:
    return dotted(label.module, label.name)


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_rows(rows: tuple[int, ...]) -> Text:
    noun = "row" if len(rows) == 1 else "rows"
    return f"It is only in {noun} ", Samples(rows, listed(list(map(str, rows)), 8)), " of the batch, counting from 0."


def bad_values(stats: Stats) -> str:
    counts = ((stats.nans, "NaN"), (stats.positive_infs, "inf"), (stats.negative_infs, "-inf"))
    return ", ".join(f"{count:,} {kind}" for count, kind in counts if count)


def bad_among_all(stats: Stats) -> str:
    """Describes how many of the values are non-finite. The two parts of a complex number are counted separately."""
    size = 2 * stats.size if stats.dtype.startswith("complex") else stats.size
    return f"{bad_values(stats)} of {counted(size, 'value')}"


def span(stats: Stats) -> str:
    finite = "" if stats.low is None else number(stats.low)
    if stats.high != stats.low:
        finite += f" to {number(stats.high)}"
    both = " with ".join(filter(None, (finite, bad_values(stats)))) or "empty"
    return f"{both} ({format_of(stats.dtype).short})"


def place_name(culprit: Culprit) -> str:
    outsider, between = culprit.event.site.outsider, culprit.event.between
    if between and culprit.origin.module is None and (culprit.origin.phase == "backward" or set(between) != {None}):
        return "an unknown place"
    return (
        f"{outsider}, outside the model"
        if outsider and culprit.origin.module is None
        else module_name(culprit.origin.module)
    )


def has_half_precision(found: Findings, culprit: Culprit | None = None) -> bool:
    formats = found.formats
    if culprit is not None:
        formats |= {culprit.event.stats.dtype, *(operand.stats.dtype for operand in culprit.event.operands)}
    return any(dtype == "bfloat16" or is_narrow(dtype) for dtype in formats)
