"""The verdict as plain text."""

import textwrap

from .._data.diagnosis import Diagnosis
from .._data.formats import printable

MAX_LINES, WIDTH = 25, 116
_LABEL = 9
CODE_ROWS = ("where", "from", "inside", "used", "replay")


def headline(diagnosis: Diagnosis) -> str:
    parts = (("Step", diagnosis.step), ("Rank", diagnosis.rank))
    prefix = ", ".join(f"{word} {value}" for word, value in parts if value is not None).capitalize()
    return printable(f"{prefix}: {diagnosis.headline}" if prefix else diagnosis.headline)


def verdict_rows(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    rows = [*diagnosis.verdict, *(("warning", warning.message) for warning in diagnosis.warnings)]
    return [(printable(label), printable(text)) for label, text in rows]


def to_text(diagnosis: Diagnosis) -> str:
    lines = [headline(diagnosis)]
    rows = verdict_rows(diagnosis)
    for index, (label, text) in enumerate(rows):
        wrapped = textwrap.wrap(
            text,
            WIDTH,
            initial_indent=f"  {label:<{_LABEL - 1}} ",
            subsequent_indent=" " * (_LABEL + 2),
            break_long_words=False,
            break_on_hyphens=False,
            max_lines=4,
        )
        if len(lines) + len(wrapped) > MAX_LINES - (index < len(rows) - 1):
            lines.append(f"  ... and {len(rows) - index} more: see report.warnings, or save the report as .html")
            break
        lines += wrapped
    return "\n".join(lines)
