"""The verdict as HTML, with its code set apart from its prose."""

import re

from .._data.diagnosis import Diagnosis
from .style import accent, escape
from .text import CODE_ROWS, headline, verdict_rows

_CALL = r"\b(?:nantrace|torch|model|optimizer|numpy)\.[\w.]*\w(?:\((?:[^()]|\([^()]*\))*\))?"
_CODE = re.compile(rf"`([^`]+)`|({_CALL})")
_LEFT = "text-align:left;vertical-align:top"


def with_code(label: str, text: str) -> str:
    if label in CODE_ROWS:
        return f"<code>{escape(text)}</code>"
    if label not in ("fix", "next", "proof", "note", "warning", "why"):  # the others name the user's modules
        return escape(text)
    parts = _CODE.split(text)
    return "".join(f"<code>{escape(part)}</code>" if at % 3 else escape(part) for at, part in enumerate(parts) if part)


def lines_to_paste(diagnosis: Diagnosis) -> dict[str, str]:
    """By the label of the verdict's row that they belong under."""
    rows = dict(verdict_rows(diagnosis))
    calls = (match[1] or match[2] for match in _CODE.finditer(rows.get("fix", "")))
    fix = "\n".join(call for call in calls if call.startswith("nantrace.keep_fp32("))
    lines = {"fix": str(diagnosis.fix) if diagnosis.fix else fix, "replay": rows.get("replay", "")}
    return {label: text for label, text in lines.items() if text}


def verdict_html(diagnosis: Diagnosis, cells: dict[str, str] | None = None) -> str:
    """Text takes the page's colour, so that it suits light and dark themes alike. `cells` replace those rows' own."""
    rows = "".join(
        f'<tr style="background:none"><th style="{_LEFT};padding:2px 12px 2px 0">{escape(name)}</th>'
        f'<td style="{_LEFT};padding:2px 0">{(cells or {}).get(name) or with_code(name, text)}</td></tr>'
        for name, text in verdict_rows(diagnosis)
    )
    return (
        f'<div class="verdict tex2jax_ignore mathjax_ignore" '
        f'style="border-left:5px solid {accent(diagnosis)};padding-left:12px">'
        f'<p role="heading" aria-level="1" style="font-size:1.25em;font-weight:bold;margin:0 0 6px">'
        f'{escape(headline(diagnosis))}</p><table style="table-layout:auto;margin:0">{rows}</table></div>'
    )
