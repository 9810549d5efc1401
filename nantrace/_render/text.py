"""Writes a report's verdict, and a run's headline, as plain text."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from .._data.diagnosis import Diagnosis, Fix
from .._data.formats import printable
from .._data.history import RunHistory
from .._data.verdict import Row, plain

MAX_LINES, WIDTH = 25, 116
_LABEL, _CODE_LINES = 9, 9
_SUMMARY_LINES, _LONGEST_SUMMARY_LINE = 12, 1000
_INDENT = " " * (_LABEL + 2)


def headline(diagnosis: Diagnosis) -> str:
    when = ("Step", diagnosis.step) if diagnosis.call is None else ("Call", diagnosis.call)
    parts = (when, ("Rank", diagnosis.rank))
    prefix = ", ".join(f"{word} {value}" for word, value in parts if value is not None).capitalize()
    return printable(f"{prefix}: {diagnosis.headline}" if prefix else diagnosis.headline)


def run_headline(histories: Sequence[RunHistory]) -> str:
    """Says how long a run is, and counts its events."""
    last = max((history.steps[-1].step for history in histories if history.steps), default=None)
    if last is None:
        return "This run has recorded no steps"
    ranks = f" on {len(histories):,} ranks" if len(histories) > 1 else ""
    kinds = Counter(kind for kind, _ in {(mark.kind, mark.step) for history in histories for mark in history.marks})
    events = [_count(kinds[kind], kind) for kind in ("report", "rescue", "restart") if kinds[kind]]
    return f"A run of {_count(last + 1, 'step')}{ranks}, with {', '.join(events) or 'no reports'}"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def run_summary(histories: Sequence[RunHistory]) -> list[str]:
    """Returns the last lines that the ranks printed. A line that several ranks printed is given once."""
    lines = list(dict.fromkeys(line.strip() for history in histories for line in history.summary.splitlines()))
    lines = [printable(line[:_LONGEST_SUMMARY_LINE]) for line in lines if line]
    if len(lines) > _SUMMARY_LINES:
        lines[_SUMMARY_LINES - 1 :] = [f"... and {len(lines) - _SUMMARY_LINES + 1:,} more lines."]
    return lines


def verdict_rows(diagnosis: Diagnosis) -> list[Row]:
    """Returns the rows under the headline. The text, the SVG and the page all show these."""
    warnings = [Row("warning", warning._text or (warning.message,)) for warning in diagnosis.warnings]
    return [*_with_the_fix(diagnosis.verdict, diagnosis.fix), *warnings]


def _with_the_fix(rows: tuple[Row, ...], fix: Fix | None) -> list[Row]:
    """Replaces a guessed fix with the one that reruns found, unless a row already gives that."""
    if fix is None or any(row.paste == fix._lines for row in rows):
        return list(rows)
    at = next((at for at, row in enumerate(rows) if row.is_unproven or row.label == "rescue"), len(rows))
    has_a_remedy = fix.verified or bool(fix.fp32_modules)
    # Lines for keep_fp32 are of no use for a step that fails in fp32, but advice on the bug still is.
    later = [row for row in rows[at:] if not (row.is_unproven and (has_a_remedy or (fix.fails_in_fp32 and row.paste)))]
    return [*rows[:at], *_rows_of(fix), *later]


def _rows_of(fix: Fix) -> list[Row]:
    if not fix.fp32_modules and fix.loss_scale is None:  # its text then says why there is no remedy
        return [Row("rerun", (" ".join(fix._text.split()),))]
    if fix.verified:
        where = " after the line that builds the model" if fix.fp32_modules else ""
        return [Row("proven", (f"Paste these lines{where}.",)), Row("", (), paste=fix._lines)]
    heading = Row("unproven", ("No rerun has verified these lines.",))
    return [heading, Row("", (), paste=fix._lines, is_unproven=True)]


def first_lines_of_code(row: Row) -> list[str]:
    """Cuts a row's code for the text and the SVG, which have little space."""
    lines = list(map(printable, row.paste))
    if len(lines) > _CODE_LINES:
        lines[_CODE_LINES - 1 :] = ["# ... The page, `nantrace show` and print(report.fix) give all the lines."]
    return lines


def _wrapped(row: Row) -> list[str]:
    if not row.text:
        return [_INDENT + line for line in first_lines_of_code(row)]
    return textwrap.wrap(
        printable(plain(row.text)),
        WIDTH,
        initial_indent=f"  {printable(row.label):<{_LABEL - 1}} ",
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
        max_lines=4,
    )


def rows_as_text(rows: list[Row]) -> str:
    """Writes these rows, with every line of their code."""
    lines = []
    for row in rows:
        lines += _wrapped(row) if row.text else [_INDENT + printable(line) for line in row.paste]
    return "\n".join(lines)


def whole_text(diagnosis: Diagnosis, rows: list[Row] | None = None) -> str:
    """Writes the headline and all the rows, or the given `rows`, with nothing cut. Logs and commands use this."""
    rows = verdict_rows(diagnosis) if rows is None else rows
    return "\n".join(filter(None, [headline(diagnosis), rows_as_text(rows)]))


def to_text(diagnosis: Diagnosis) -> str:
    """Writes the verdict in at most `MAX_LINES` lines."""
    lines, rows = [headline(diagnosis)], verdict_rows(diagnosis)
    for index, row in enumerate(rows):
        wrapped = _wrapped(row)
        most = MAX_LINES if index == len(rows) - 1 else MAX_LINES - 1  # the last line may have to say what is left out
        if len(lines) + len(wrapped) > most:
            lines.append(f"  ... and {len(rows) - index} more: see report.warnings, or save the report as .html")
            break
        lines += wrapped
    return "\n".join(lines)
