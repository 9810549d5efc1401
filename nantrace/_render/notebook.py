"""The report in Jupyter: no script and no stylesheet, so it survives a notebook that is not trusted."""

import base64

from .markup import verdict_html
from .picture import Drawing, riskiest, to_svg
from .style import escape
from .table import columns_of
from .text import headline, to_text

_LAYERS = 6
_CELL = 'style="text-align:left"'


def to_mimebundle(drawing: Drawing) -> dict[str, str]:
    diagnosis = drawing.diagnosis
    columns = columns_of(diagnosis)
    # JupyterLab strips inline SVG from untrusted HTML, but keeps an image.
    picture = base64.b64encode(to_svg(drawing, with_verdict=False).encode()).decode()
    head = "".join(f"<th {_CELL}>{column.name}</th>" for column in columns)
    rows = "".join(
        f"<tr>{''.join(f'<td {_CELL}>{column.cell(module)}</td>' for column in columns)}</tr>"
        for module in riskiest(diagnosis)[:_LAYERS]
    )
    html = verdict_html(diagnosis)
    if diagnosis.modules:
        html += (
            f'<p><img src="data:image/svg+xml;base64,{picture}" alt="{escape(headline(diagnosis))}" '
            'style="max-width:100%"></p>'
            "<p><b>Riskiest layers</b></p>"
            '<table class="tex2jax_ignore mathjax_ignore" style="table-layout:auto;margin:0">'
            f"<thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"
        )
    return {"text/plain": to_text(diagnosis), "text/html": f"<div>{html}</div>", "image/svg+xml": to_svg(drawing)}
