"""The verdict as plain text."""

import textwrap

from .._data.diagnosis import Diagnosis
from .._data.formats import printable
from .._data.verdict import Row, plain

MAX_LINES, WIDTH = 25, 116
_LABEL = 9


def headline(diagnosis: Diagnosis) -> str:
    parts = (("Step", diagnosis.step), ("Rank", diagnosis.rank))
    prefix = ", ".join(f"{word} {value}" for word, value in parts if value is not None).capitalize()
    return printable(f"{prefix}: {diagnosis.headline}" if prefix else diagnosis.headline)


def verdict_rows(diagnosis: Diagnosis) -> list[Row]:
    """All that stands under the headline, in the text, the SVG and the page alike."""
    warnings = [Row("warning", warning._text or (warning.message,)) for warning in diagnosis.warnings]
    return [*diagnosis.verdict, *warnings]


def to_text(diagnosis: Diagnosis) -> str:
    lines = [headline(diagnosis)]
    rows = verdict_rows(diagnosis)
    for index, row in enumerate(rows):
        wrapped = textwrap.wrap(
            printable(plain(row.text)),
            WIDTH,
            initial_indent=f"  {printable(row.label):<{_LABEL - 1}} ",
            subsequent_indent=" " * (_LABEL + 2),
            break_long_words=False,
            break_on_hyphens=False,
            max_lines=4,
        )
        room = MAX_LINES if index == len(rows) - 1 else MAX_LINES - 1  # the last line may have to say what is left out
        if len(lines) + len(wrapped) > room:
            lines.append(f"  ... and {len(rows) - index} more: see report.warnings, or save the report as .html")
            break
        lines += wrapped
    return "\n".join(lines)
