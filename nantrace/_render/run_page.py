"""Makes the page of a whole run: its timeline, the model's graph at the picked step, and its events."""

from collections.abc import Sequence

from .._data.history import RunHistory
from .markup import run_heading_html
from .page_parts import TIMELINE_WIDTH, attempt, chart_html, data_attribute, document, graph_html
from .picture import RUN_RISKS, Peaks, Sheets, draw_timeline, link_to, marks_of, note_picture, run_timeline, span_text
from .style import RISKS, escape, legend
from .text import run_headline

_HELP = (
    "Point at a chart to read its values, and click to pick a step. On the keyboard, Left and Right go from step to "
    "step, Page Up and Page Down from sample to sample, and Up and Down from layer to layer."
)


def run_to_html(histories: Sequence[RunHistory]) -> str:
    """Returns one page for all the ranks of a run. It needs no other file."""
    body = run_heading_html(histories) + attempt("run", lambda: _views(histories))
    return document(run_headline(histories), body, ("run.js",))


def _views(histories: Sequence[RunHistory]) -> str:
    timeline = run_timeline(histories)
    chart = chart_html(draw_timeline(timeline, TIMELINE_WIDTH, for_script=True), "history", "The run, step by step")
    if not chart:
        return chart_html(
            note_picture("The charts appear here after the first step.", TIMELINE_WIDTH), "empty", "No charts"
        )
    graph = attempt("graph", lambda: _graph(timeline.peaks)) if timeline.peaks.modules else ""
    return f"""<div id="run">
<section><p class="hint">{_HELP}</p>{chart}</section>
<section id="at-step">
<p class="tools"><label>Step <input id="step" type="number" autocomplete="off"></label></p>
<div id="current"></div>
{graph}</section>
</div>
{_events(histories)}"""


def _graph(peaks: Peaks) -> str:
    model = peaks.at_last_sample()
    risk_in, meanings = legend(model, peaks.possible_risks)
    marks = data_attribute("risks", [(risk, RISKS[risk].mark) for risk in RUN_RISKS])
    title = f'The model at <span id="sample" {marks}>{span_text(peaks.samples[-1])}</span>, by {escape(risk_in)}'
    return graph_html(Sheets(model), title, meanings, "Click a folded box to open it.")


def _events(histories: Sequence[RunHistory]) -> str:
    marks, rows = marks_of(histories), []
    for mark in marks:
        text = f"<a {link_to(mark.page)}>{escape(mark.text)}</a>" if mark.page else escape(mark.text)
        step = f'<button type="button" value="{mark.step}">step {mark.step:,}</button>'
        rows.append(f"<tr><td>{step}</td><td>{escape(mark.kind)}</td><td>{text}</td></tr>")
    left_out = len({mark for history in histories for mark in history.marks}) - len(marks)
    note = f'<p class="hint">{left_out:,} more events from the middle of the run are not shown.</p>' if left_out else ""
    return f'<h2>Events</h2>{note}<table id="events">{"".join(rows)}</table>' if rows else ""
