"""Makes the parts that a report's page and a run's page share."""

import json
from collections.abc import Callable
from importlib.resources import files

from .._data.failures import Guard
from .picture import Picture, Sheets
from .style import FONT, RISKS, escape
from .table import badge

TIMELINE_WIDTH = 660  # It fits a window of 700 pixels. A wider window enlarges it, so its text is never small.


def document(title: str, body: str, scripts: tuple[str, ...]) -> str:
    """Wraps `body` into a page that needs no other file."""
    colours = "".join(f".{name}{{--fill:{k.fill};--stroke:{k.stroke};--ink:{k.ink}}}" for name, k in RISKS.items())
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>nantrace: {escape(title)}</title>
<style>{colours}{_asset("page.css")}</style>
</head>
<body>
{body}
<script>{"".join(map(_asset, ("elements.js", "graph.js", "timeline.js", *scripts)))}</script>
</body>
</html>
"""


def _asset(name: str) -> str:
    return (files("nantrace._render") / name).read_text("utf-8")


def attempt(what: str, make: Callable[[], str]) -> str:
    """Returns a note in place of a part that fails, so that the rest of the page is still shown."""
    guard = Guard()
    with guard(f"draw the {what}"):
        return make()
    return f'<p class="hint">nantrace {escape(guard.notes[-1])}.</p>'


def data_attribute(name: str, value: object) -> str:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace("'", "\\u0027")
    return f"data-{name}='{escape(text, quote=False)}'"


def graph_html(sheets: Sheets, title: str, meanings: dict[str, str], hint: str) -> str:
    """Returns the graph with its tools and its legend. `title` is HTML."""
    keys = [f"{badge(risk)} {escape(meaning)}" for risk, meaning in meanings.items()]
    if sheets.damage:
        keys.append(
            f'<b class="damage">{"↑" if sheets.damage == "backward" else "↓"}</b> the inf/NaN spread {sheets.damage}'
        )
    zooms = (("out", "Zoom out", "−"), ("in", "Zoom in", "+"), ("fit", "Fit the whole graph", "Fit"))
    buttons = "".join(f'<button id="zoom-{k}" type="button" aria-label="{n}">{text}</button>' for k, n, text in zooms)
    return (
        f'<p class="tools"><b>{title}</b><span>{buttons}</span></p>'
        f'<div id="viewport" tabindex="-1">'
        f'<div id="graph" data-focus="{sheets.focus_row}" {data_attribute("sheet", sheets.top)}></div></div>'
        f'<p class="legend">{"".join(f"<span>{key}</span> " for key in keys)}</p>'
        f'<p class="hint">{hint} Drag to move the graph. Hold Ctrl and turn the wheel to zoom.</p>'
    )


def chart_html(picture: Picture, name: str, title: str) -> str:
    """Returns an inline SVG. In a window that is too narrow for it, it scrolls and does not shrink."""
    if not picture.body:
        return ""
    size = f'viewBox="0 0 {picture.width} {picture.height}" style="min-width:{picture.width}px" font-family="{FONT}"'
    data = data_attribute("chart", picture.data) if picture.data else ""
    svg = f'<svg id="{name}" class="chart" {size} role="group" aria-label="{title}" {data}>{picture.body}</svg>'
    return f'<div class="chart-frame">{svg}</div>'
