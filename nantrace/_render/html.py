"""The report as one offline page. Its scripts make the graph, the chart and the table three views of one selection."""

import json
from collections.abc import Callable
from importlib.resources import files

from .._data.diagnosis import Diagnosis
from .._data.failures import Guard
from .._data.formats import is_library
from .markup import lines_to_paste, verdict_html, with_code
from .picture import Picture, Sheets, draw_history, draw_layers
from .style import FONT, RISKS, escape, legend
from .table import badge, table_html
from .text import headline, verdict_rows

_CHART = 460


def to_html(diagnosis: Diagnosis) -> str:
    def asset(name: str) -> str:
        return (files("nantrace._render") / name).read_text("utf-8")

    guard = Guard()  # the verdict is worth more than any picture

    def attempt(what: str, make: Callable[[Diagnosis], str]) -> str:
        with guard(f"draw the {what}"):
            return make(diagnosis)
        return f'<p class="hint">nantrace {escape(guard.notes[-1])}.</p>'

    colours = "".join(f".node.{r}{{--fill:{k.fill};--stroke:{k.stroke};--ink:{k.ink}}}" for r, k in RISKS.items())
    history = attempt("history", lambda d: _chart(draw_history(d.history, _CHART), "history", "The run so far"))
    views = f'<div id="history-alone">{history}</div>'
    if diagnosis.modules:
        views = f"""<div id="views">
<section>{attempt("graph", _graph)}</section>
<section>{attempt("chart", lambda d: _chart(draw_layers(d, _CHART, 360), "chart", "Chart of the layers"))}
<div id="current" role="status"></div>{history}</section>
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
{verdict_html(diagnosis, _richer_cells(diagnosis))}
{_stack(diagnosis)}
{views}
<script>{asset("graph.js")}{asset("page.js")}</script>
</body>
</html>
"""


def _richer_cells(diagnosis: Diagnosis) -> dict[str, str]:
    """The rows that the page can give more of than a terminal: code to copy, and every guilty sample."""
    rows, cells = dict(verdict_rows(diagnosis)), {}
    for label, lines in lines_to_paste(diagnosis).items():
        code = "\n".join(map(escape, lines.splitlines()))
        block = f'<div class="paste"><pre><code>{code}</code></pre><button type="button">Copy</button></div>'
        cells[label] = block if label == "replay" else with_code(label, rows.get(label, "")) + block
    if diagnosis.origin and diagnosis.origin.samples:
        chips = " ".join(f'<span class="sample">{row}</span>' for row in diagnosis.origin.samples)
        cells["samples"] = f'Only in these rows of the batch, counting from 0: <span id="samples">{chips}</span>'
    return cells


def _stack(diagnosis: Diagnosis) -> str:
    frames, items = diagnosis.origin.stack if diagnosis.origin else (), []
    for (file, line, function), text in zip(frames, diagnosis.stack_lines or [""] * len(frames)):
        kind, tag = ("library", "") if is_library(file) else ("own", ' <span class="tag">your code</span>')
        place = f"{escape(file)}:{line}, in {escape(function)}{tag}"
        items.append(f'<li class="{kind}">{place}<br><code>{escape(text)}</code></li>')
    summary = f"Stack: {len(frames)} frame{'s' * (len(frames) > 1)}, the innermost last"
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
        f'<div id="viewport" tabindex="-1"><div id="graph" data-sheet=\'{data}\'></div></div>'
        f'<p class="legend">{"".join(f"<span>{key}</span> " for key in keys)}</p>'
        '<p class="hint">Click a box to list its layers; a folded one opens. Drag to pan; Ctrl+wheel zooms.</p>'
    )


def _chart(picture: Picture, name: str, title: str) -> str:
    if not picture.body:
        return ""
    size = f'viewBox="0 0 {picture.width} {picture.height}" font-family="{FONT}"'
    return f'<svg id="{name}" class="chart" {size} role="img" aria-label="{title}">{picture.body}</svg>'
