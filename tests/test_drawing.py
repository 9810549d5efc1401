"""The printed verdict, the SVG and the notebook display."""

import base64
import html
import re
import xml.etree.ElementTree as ElementTree

import pytest
import torch
import zoo
from helpers import Apply, chain, hostile_report, linear, traced
from torch import nn

from nantrace._render.picture import graph, layout, svg


def draw(report, tmp_path):
    report.save(tmp_path / "step.svg")
    root = ElementTree.parse(tmp_path / "step.svg").getroot()
    texts = list(root.iter("{http://www.w3.org/2000/svg}text"))
    assert max(int(root.get("width")), int(root.get("height"))) <= 1600
    assert min(int(text.get("font-size")) for text in texts) >= 11
    return root, [text.text or "" for text in texts]


def boxes(root):
    return {"".join(node.itertext()): node for node in root.iter() if node.get("class", "").startswith("node")}


@pytest.mark.parametrize("kind", ["resnet", "unet", "lstm", "experts"])
def test_any_model_fits_one_screen_with_the_origins_whole_name(kind, tmp_path):
    model, x, name = zoo.faulty(kind)
    report = traced(model, x)
    root, texts = draw(report, tmp_path)
    assert report.origin.module == name and name in texts
    assert not any("No layout" in text or "could not be drawn" in text for text in texts)
    assert [node.get("class") for node in boxes(root).values()].count("node origin") == 1
    places = [[float(node[-4].get(key)) for key in ("x", "y", "width", "height")] for node in boxes(root).values()]
    for index, (x, y, w, h) in enumerate(places):
        assert not any(x < a + c and a < x + w and y < b + d and b < y + h for a, b, c, d in places[:index])
    assert len(str(report).splitlines()) <= 25 and name in str(report).splitlines()[0]


def test_a_very_deep_tree_and_a_very_long_chain_fit(tmp_path):
    model = chain(
        **{f"layer_{chr(97 + i % 26)}{i}x": nn.Tanh() for i in range(150)}, log=Apply(lambda x: (x * 0).log())
    )
    for _ in range(40):
        model = chain(before=nn.Tanh(), inner=model, after=nn.Identity())
    report = traced(model, torch.ones(2, requires_grad=True))
    assert any(report.origin.module in text for text in draw(report, tmp_path)[1])


def test_like_blocks_fold_and_carry_the_worst_risk_inside(tmp_path):
    blocks = nn.Sequential(*(chain(fc=linear(w), act=nn.Tanh()) for w in (0.1, 5e3, 0.1, 0.1, 3e4, 0.1)))
    blocks[0].act = Apply(torch.ones_like)
    root, texts = draw(traced(chain(block=blocks), torch.ones(1, 4)), tmp_path)
    found = {text: node.get("class") for text, node in boxes(root).items()}
    assert found["△ block.0–34 × Sequentialact 20,000 · grad 0"] == "node near"
    assert {"largest 65,504", "smallest normal 6.1e-5", "smallest subnormal 5.96e-8"} <= set(texts)


def test_code_outside_the_model_appears_when_it_is_the_origin(tmp_path):
    root, _ = draw(traced(chain(layer=linear(0.0)), torch.ones(1, 4), loss=lambda y: y.sqrt().sum()), tmp_path)
    assert [text for text, node in boxes(root).items() if node.get("class") == "node origin"] == [
        "loss, or code outside the model✖ backward sqrtdivision by zero"
    ]
    assert "the inf/NaN spread backward, in the gradients" in root.itertext()


def test_users_text_stays_text(tmp_path):
    report, shown = hostile_report()
    root, texts = draw(report, tmp_path)
    assert shown in texts and not any("script" in node.tag for node in root.iter())
    assert shown in str(report) and "\x1b" not in str(report)


def test_a_name_that_looks_like_code_is_not_taken_for_it(tmp_path):
    report = traced(chain(model=chain(**{"a`b`": linear(3e4)})), torch.ones(1, 4), autocast=True)
    call = "nantrace.keep_fp32(model, ['model.a`b`'])"
    assert f"<code>{call}</code>" in html.unescape(report._repr_mimebundle_()["text/html"])
    assert any(text.startswith(call) for text in draw(report, tmp_path)[1])


@pytest.mark.parametrize(
    ("module", "name", "value", "note"),
    [
        (layout, "_CHILD", "import os; os.abort()", "Graphviz failed"),
        (graph, "TIMEOUT", 0.0, "timed out"),
        (svg, "draw_graph", None, "could not draw the graph"),
    ],
)
@pytest.mark.usefixtures("lenient")
def test_a_failed_layout_keeps_the_verdict(module, name, value, note, tmp_path, monkeypatch):
    monkeypatch.setattr(module, name, value)
    monkeypatch.setenv("PATH", "")
    text = " ".join(draw(traced(chain(layer=linear(3e4)), torch.ones(1, 4), autocast=True), tmp_path)[1])
    assert "inf born in layer" in text and note in text


def test_the_notebook_display_needs_no_script_or_stylesheet():
    report, _ = hostile_report()
    bundle = report._repr_mimebundle_()
    assert set(bundle) == {"text/plain", "text/html", "image/svg+xml"} and bundle["text/plain"] == str(report)
    assert not re.search("<(script|style|svg)", bundle["text/html"]) and "Riskiest layers" in bundle["text/html"]
    picture = ElementTree.fromstring(base64.b64decode(re.search('base64,([^"]+)', bundle["text/html"])[1]))
    assert picture[1].get("fill") == "#ffffff"  # opaque, for dark themes


def test_many_warnings_still_print_in_25_lines():
    parts = nn.ModuleList(chain(large=linear(2e4), guard=Apply(torch.nan_to_num)) for _ in range(20)).half()
    report = traced(Apply(lambda m, x: sum(part(x).float() for part in m.parts), parts=parts), torch.ones(1, 4).half())
    assert len(report.warnings) > 20 and len(str(report).splitlines()) <= 25 and "report.warnings" in str(report)


def test_the_graph_is_laid_out_once_when_it_is_shown_and_saved(tmp_path, monkeypatch):
    report, runs, run = traced(chain(layer=linear(3e4)), torch.ones(1, 4), autocast=True), [], layout.subprocess.run
    monkeypatch.setattr(layout.subprocess, "run", lambda *args, **kwargs: runs.append(args) or run(*args, **kwargs))
    report._repr_mimebundle_()
    report.save(tmp_path / "step.svg")
    report.save(tmp_path / "step.html")
    assert len(runs) == 1
