"""The report in Jupyter: no script and no stylesheet, so it survives a notebook that is not trusted."""

import base64

from .._data.diagnosis import Diagnosis
from .html import COLUMNS, cells, verdict_html
from .picture import riskiest, to_svg
from .style import escape
from .text import headline, to_text

_LAYERS = 6
_CELL = 'style="text-align:left"'


def to_mimebundle(diagnosis: Diagnosis) -> dict[str, str]:
    # JupyterLab strips inline SVG from untrusted HTML, but keeps an image.
    picture = base64.b64encode(to_svg(diagnosis, with_verdict=False).encode()).decode()
    head = "".join(f"<th {_CELL}>{name}</th>" for name in COLUMNS)
    rows = "".join(
        f"<tr>{''.join(f'<td {_CELL}>{text}</td>' for text, _ in cells(module))}</tr>"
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
    return {"text/plain": to_text(diagnosis), "text/html": f"<div>{html}</div>", "image/svg+xml": to_svg(diagnosis)}
