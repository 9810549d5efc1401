"""Phrases that the verdict and the warnings share."""

from collections.abc import Sequence

from .._data.findings import Culprit, Findings
from .._data.formats import format_of, is_narrow, number
from .._data.record import Label, Stats


def module_name(name: str | None) -> str:
    if name and name.isdigit():
        return f"module {name}"
    return "code outside the model" if name is None else name or "the model's own forward"


def tensor_name(label: Label) -> str:
    return ".".join(part for part in (label.module, label.name) if part)


def listed(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_rows(rows: Sequence[int]) -> str:
    noun = "row" if len(rows) == 1 else "rows"
    return f"Only in {noun} {listed(list(map(str, rows)), 8)} of the batch, counting from 0."


def bad_values(stats: Stats) -> str:
    counts = ((stats.nans, "NaN"), (stats.positive_infs, "inf"), (stats.negative_infs, "-inf"))
    return ", ".join(f"{count:,} {kind}" for count, kind in counts if count)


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
    seen = [layer.activation for layer in found.record.layers]
    seen += [culprit.event.stats, *(operand.stats for operand in culprit.event.operands)] if culprit else []
    return any(stats.dtype == "bfloat16" or is_narrow(stats.dtype) for stats in seen if stats)
