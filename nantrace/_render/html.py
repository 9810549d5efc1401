"""The report as one offline page. Its scripts make the graph, the chart and the table three views of one selection."""

import json
from collections.abc import Callable
from importlib.resources import files

from .._data.diagnosis import Diagnosis
from .._data.failures import Guard
from .._data.formats import is_library
from .._data.verdict import Part, Row, Samples, plain
from .markup import part_html, verdict_html
from .picture import Picture, Sheets, draw_history, draw_layers
from .style import FONT, RISKS, escape, legend
from .table import badge, table_html
from .text import headline

_CHART, _WIDE_CHART = 460, 900


def to_html(diagnosis: Diagnosis) -> str:
    def asset(name: str) -> str:
        return (files("nantrace._render") / name).read_text("utf-8")

    guard = Guard()  # the verdict is worth more than any picture

    def attempt(what: str, make: Callable[[Diagnosis], str]) -> str:
        with guard(f"draw the {what}"):
            return make(diagnosis)
        return f'<p class="hint">nantrace {escape(guard.notes[-1])}.</p>'

    colours = "".join(f".node.{r}{{--fill:{k.fill};--stroke:{k.stroke};--ink:{k.ink}}}" for r, k in RISKS.items())
    history_leads = diagnosis.onset is not None or not diagnosis.modules
    width = _WIDE_CHART if history_leads else _CHART
    history = attempt("history", lambda d: _chart(draw_history(d, width), "history", "The run so far"))
    views = f'<div id="leading">{history}</div>' if history_leads else ""
    if diagnosis.modules:
        views += f"""<div id="views">
<section>{attempt("graph", _graph)}</section>
<section>{attempt("chart", lambda d: _chart(draw_layers(d, _CHART, 360), "chart", "Chart of the layers"))}
<div id="current" role="status"></div>{"" if history_leads else history}</section>
</div>
<h2>Layers</h2>
<p class="tools">
<input id="search" type="search" placeholder="Search by name, class or risk" aria-label="Search the layers">
<button id="all" type="button">Show all</button> <span id="count" role="status"></span></p>
<div class="scroll">{attempt("table", table_html)}</div>"""
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>nantrace: {escape(headline(diagnosis))}</title>
<style>{colours}{asset("page.css")}</style>
</head>
<body>
{verdict_html(diagnosis, _richer_cell)}
{_stack(diagnosis)}
{views}
<script>{asset("graph.js")}{asset("page.js")}</script>
</body>
</html>
"""


def _richer_cell(row: Row) -> str:
    """The page has room for more than a terminal has: code to copy, and every guilty sample."""
    text = "".join(map(_richer_part, row.text))
    if not row.paste:
        return text
    code = "\n".join(map(escape, row.paste))
    tag = '<span class="tag unproven">unproven</span>' if row.is_unproven else ""
    block = f'<div class="paste"><pre><code>{code}</code></pre>{tag}<button type="button">Copy</button></div>'
    is_only_the_code = row.paste == (plain(row.text),)
    return block if is_only_the_code else text + block


def _richer_part(part: Part) -> str:
    if not isinstance(part, Samples):
        return part_html(part)
    chips = " ".join(f'<span class="sample">{sample}</span>' for sample in part.samples)
    return f'<span id="samples">{chips}</span>'


def _stack(diagnosis: Diagnosis) -> str:
    frames, items = diagnosis.origin.stack if diagnosis.origin else (), []
    for (file, line, function), text in zip(frames, diagnosis.stack_lines or [""] * len(frames)):
        kind, tag = ("library", "") if is_library(file) else ("own", ' <span class="tag">your code</span>')
        place = f"{escape(file)}:{line}, in {escape(function)}{tag}"
        items.append(f'<li class="{kind}">{place}<br><code>{escape(text)}</code></li>')
    summary = f"Stack: {len(frames)} {'frame' if len(frames) == 1 else 'frames'}, the innermost last"
    return f'<details id="stack"><summary>{summary}</summary><ol>{"".join(items)}</ol></details>' if items else ""


def _graph(diagnosis: Diagnosis) -> str:
    sheets, (title, meanings) = Sheets(diagnosis), legend(diagnosis)
    keys = [f"{badge(risk)} {escape(meaning)}" for risk, meaning in meanings.items()]
    if sheets.damage:
        keys.append(f'<b class="damage">{"↑" if sheets.damage == "backward" else "↓"}</b> damage, {sheets.damage}')
    data = escape(json.dumps(sheets.top, separators=(",", ":")).replace("'", "\\u0027"), quote=False)
    zooms = (("out", "Zoom out", "−"), ("in", "Zoom in", "+"), ("fit", "Fit the whole graph", "Fit"))
    buttons = "".join(f'<button id="zoom-{k}" type="button" aria-label="{n}">{text}</button>' for k, n, text in zooms)
    return (
        f'<p class="tools"><b>The model, by {escape(title)}</b><span>{buttons}</span></p>'
        f'<div id="viewport" tabindex="-1">'
        f'<div id="graph" data-focus="{sheets.focus_row}" data-sheet=\'{data}\'></div></div>'
        f'<p class="legend">{"".join(f"<span>{key}</span> " for key in keys)}</p>'
        '<p class="hint">Click a box to list its layers; a folded one opens. Drag to pan; Ctrl+wheel zooms.</p>'
    )


def _chart(picture: Picture, name: str, title: str) -> str:
    if not picture.body:
        return ""
    size = f'viewBox="0 0 {picture.width} {picture.height}" font-family="{FONT}"'
    return f'<svg id="{name}" class="chart" {size} role="img" aria-label="{title}">{picture.body}</svg>'
