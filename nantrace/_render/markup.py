"""Writes the text at the top of a page or a notebook cell as HTML."""

from collections.abc import Callable, Sequence

from .._data.diagnosis import Diagnosis
from .._data.history import RunHistory
from .._data.verdict import Code, Part, Row, plain
from .style import accent, escape, run_accent
from .text import headline, run_headline, run_summary, verdict_rows

_LEFT = "text-align:left;vertical-align:top"


def part_html(part: Part) -> str:
    return f"<code>{escape(part.code)}</code>" if isinstance(part, Code) else escape(plain(part))


def _cell(row: Row) -> str:
    if not row.text:
        return "<br>".join(part_html(Code(line)) for line in row.paste)
    return "".join(map(part_html, row.text))


def verdict_html(diagnosis: Diagnosis, cell: Callable[[Row], str] = _cell) -> str:
    """Returns the verdict as a table. Its text takes the page's colour, so it suits both light and dark themes."""
    rows = "".join(
        f'<tr style="background:none"><th style="{_LEFT};padding:2px 12px 2px 0">{escape(row.label)}</th>'
        f'<td style="{_LEFT};padding:2px 0">{cell(row)}</td></tr>'
        for row in verdict_rows(diagnosis)
    )
    table = f'<table style="table-layout:auto;margin:0">{rows}</table>'
    return _heading(headline(diagnosis), accent(diagnosis), table)


def run_heading_html(histories: Sequence[RunHistory]) -> str:
    lines = "".join(f'<p style="margin:2px 0">{escape(line)}</p>' for line in run_summary(histories))
    return _heading(run_headline(histories), run_accent(histories), lines)


def _heading(title: str, colour: str, body: str) -> str:
    return (
        f'<div class="verdict tex2jax_ignore mathjax_ignore" style="border-left:5px solid {colour};padding-left:12px">'
        f'<p role="heading" aria-level="1" style="font-size:1.25em;font-weight:bold;margin:0 0 6px">'
        f"{escape(title)}</p>{body}</div>"
    )
