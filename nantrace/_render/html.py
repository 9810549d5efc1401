"""Makes the page of a report. Its script shows the selected layer in the graph, the chart and the table."""

from .._data.diagnosis import Diagnosis
from .._data.formats import is_library
from .._data.verdict import Part, Row, Samples, plain
from .markup import part_html, verdict_html
from .page_parts import TIMELINE_WIDTH, attempt, chart_html, document, graph_html
from .picture import Sheets, draw_layers, draw_timeline, report_timeline
from .style import escape, legend
from .table import table_html
from .text import headline

_CHART_WIDTH = 460


def to_html(diagnosis: Diagnosis) -> str:
    """Returns a page that needs no other file."""
    history_leads = diagnosis.onset is not None or bool(diagnosis.layer_history) or not diagnosis.modules
    history = attempt("history", lambda: _history(diagnosis, TIMELINE_WIDTH if history_leads else _CHART_WIDTH))
    views = f'<div id="leading">{history}</div>' if history_leads else ""
    if diagnosis.modules:
        views += f"""<div id="views">
<section>{attempt("graph", lambda: _graph(diagnosis))}</section>
<section>{attempt("chart", lambda: _layers(diagnosis))}
<div id="current" role="status"></div>{"" if history_leads else history}</section>
</div>
<h2>Layers</h2>
<p class="tools">
<input id="search" type="search" autocomplete="off" placeholder="Search by name, class or risk"
aria-label="Search the layers">
<button id="all" type="button">Show all</button> <span id="count" role="status"></span></p>
<div class="scroll">{attempt("table", lambda: table_html(diagnosis))}</div>"""
    body = f"{verdict_html(diagnosis, _full_cell)}\n{_stack(diagnosis)}\n{views}"
    return document(headline(diagnosis), body, ("page.js",))


def _full_cell(row: Row) -> str:
    """Adds what a terminal has no space for: code to copy, and every bad sample."""
    text = "".join(map(_full_part, row.text))
    if not row.paste:
        return text
    code = "\n".join(map(escape, row.paste))
    tag = '<span class="tag unproven">unproven</span>' if row.is_unproven else ""
    block = f'<div class="paste"><pre><code>{code}</code></pre>{tag}<button type="button">Copy</button></div>'
    is_only_the_code = row.paste == (plain(row.text),)
    return block if is_only_the_code else text + block


def _full_part(part: Part) -> str:
    if not isinstance(part, Samples):
        return part_html(part)
    chips = " ".join(f'<span class="sample">{sample}</span>' for sample in part.samples)
    return f'<span id="samples">{chips}</span>'


def _stack(diagnosis: Diagnosis) -> str:
    frames, items = diagnosis.origin.stack if diagnosis.origin else (), []
    for (file, line, function), text in zip(frames, diagnosis.stack_lines or [""] * len(frames)):
        kind, tag = ("library", "") if is_library(file) else ("own", ' <span class="tag">your code</span>')
        place = f"{escape(file)}:{line}, in {escape(function)}{tag}"
        code = f"<br><code>{escape(text)}</code>" if text.strip() else ""
        items.append(f'<li class="{kind}">{place}{code}</li>')
    summary = f"Stack: {len(frames)} {'frame' if len(frames) == 1 else 'frames'}, with the most recent call last"
    return f'<details id="stack"><summary>{summary}</summary><ol>{"".join(items)}</ol></details>' if items else ""


def _graph(diagnosis: Diagnosis) -> str:
    title, meanings = legend(diagnosis)
    hint = "Click a box to list its layers, or to open it if it is folded."
    return graph_html(Sheets(diagnosis), f"The model, by {escape(title)}", meanings, hint)


def _layers(diagnosis: Diagnosis) -> str:
    return chart_html(draw_layers(diagnosis, _CHART_WIDTH, 360), "chart", "Chart of the layers")


def _history(diagnosis: Diagnosis, width: float) -> str:
    return chart_html(draw_timeline(report_timeline(diagnosis), width, for_script=True), "history", "The run so far")
