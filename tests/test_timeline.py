"""The page and the picture of a run, and a report's chart of the run so far, in real Chromium."""

import base64
import dataclasses
import math
import random
import re
import xml.etree.ElementTree as ElementTree

import pytest
from runs import creeping_run

from nantrace._data.diagnosis import Diagnosis, Moment, Onset
from nantrace._data.history import LayerHistory, LayerRow, Mark, RunHistory, StepRow
from nantrace._render import Drawing, run_to_html, run_to_mimebundle, run_to_svg, to_html, to_mimebundle, to_svg

pytest_plugins = ["chromium"]
CREEPING = "blocks.1.attn.qkv"


@pytest.fixture(scope="module")
def run():
    return creeping_run(401)


@pytest.fixture(scope="module")
def diverging(run):
    """Its attention logits are sampled at every 20th step, and grow from 32 to 5,754."""
    logits = {step: 32 * (5754 / 32) ** max(step / 200 - 1, 0) for step in range(0, 401, 20)}
    history = [Moment(r.step, r.loss, r.scale, r.skipped, rate=r.rate, evidence=logits.get(r.step)) for r in run.steps]
    return Diagnosis(
        "diverging",
        "The run is diverging",
        (),
        step=400,
        history=tuple(history),
        onset=Onset(240, None, "attention_logits"),
        evidence_name="attention logits",
        layer_history=run.layers,
    )


def point_at(page, step, row=None):
    """Moves the mouse to a step, on the loss or on a row of the first heat map. Returns the tooltip's text."""
    row_label = page.locator("#history").get_by_text(row or "loss", exact=True).first
    row_label.scroll_into_view_if_needed()
    ticks = [page.locator("#history").get_by_text(text, exact=True).last.bounding_box() for text in ("200", "300")]
    at_200, at_300 = (tick["x"] + tick["width"] / 2 for tick in ticks)
    place = row_label.bounding_box()
    page.mouse.move(at_200 + (step - 200) * (at_300 - at_200) / 100, place["y"] + place["height"] / 2)
    return tooltip(page)


def tooltip(page):
    return " ".join(page.locator("#tip").inner_text().split())


def panel(page, name):
    return page.locator(".panel").filter(has=page.get_by_text(name, exact=True))


def heights(curve):
    return [float(y) for y in re.findall(r",([\d.]+)", curve.get_attribute("d"))]


def risk_of_box(page, title):
    return page.locator("#graph .node:not(.open)", has_text=title).get_attribute("class").split()[1]


def texts_of(svg):
    return [text.text or "" for text in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_the_mouse_reads_a_step_and_a_layer_and_a_click_colours_the_graph(show, run):
    page = show(run_to_html([run]))
    assert risk_of_box(page, "qkv") == "near"
    assert point_at(page, 100).startswith("step 100 update skipped no finite loss The step was dropped. inf born in")
    assert point_at(page, 200, CREEPING).startswith("step 200 loss 2.25 learning rate 0.2 loss scale 2^12")
    assert f"{CREEPING}, at step 200 largest activation 346 (fp16)" in tooltip(page)
    page.mouse.down()
    page.mouse.up()
    assert risk_of_box(page, "qkv") == "ok" and "act 346" in page.locator("#graph .picked").inner_text()
    assert (page.locator("#sample").inner_text(), page.input_value("#step")) == ("step 200", "200")


def test_the_keyboard_reaches_every_step_sample_and_layer(show, run):
    page = show(run_to_html([run]))
    page.keyboard.press("Tab")
    assert tooltip(page).startswith("step 400 ") and f"60,000 (fp16) in {CREEPING}" in tooltip(page)
    for key, step in (("ArrowLeft", 399), ("PageUp", 380), ("Home", 0), ("ArrowRight", 1), ("PageDown", 20)):
        page.keyboard.press(key)
        assert tooltip(page).startswith(f"step {step} ")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    assert "embed, at step 20" in tooltip(page) and "embed" in page.locator("#graph .picked").inner_text()
    page.fill("#step", "137")
    assert page.locator("#current > b").all_inner_texts() == ["step 137", "embed, at step 120"]
    page.get_by_role("button", name="step 250").click()
    assert "The run was resumed." in page.locator("#current").inner_text()


def test_a_reports_mark_leads_to_its_page_also_without_scripts(show, run, tmp_path):
    (tmp_path / "step 100.html").write_text("the report")
    for scripts in (True, False):
        page = show(run_to_html([run]), java_script_enabled=scripts)
        assert page.locator("#history .heat").count() == 2 and page.locator("#events a").count() == 1
        page.locator("#history a").click()
        page.wait_for_url("**/step%20100.html")
        assert page.locator("body").inner_text() == "the report"


def test_a_creeping_layer_gets_darker_long_before_it_overflows(run):
    def colours_of_the_row(history):
        layers = tuple(layer for layer in history.layers if layer.name == CREEPING)
        heat = re.search('class="heat activation">(.*?)</g>', run_to_svg([RunHistory(layers=layers)]))[1]
        cells = sorted((int(x), colour) for x, colour in re.findall(r'd="M(\d+),[^"]*" stroke="#(\w+)"', heat))
        return [sum(bytes.fromhex(colour)) for _, colour in cells]

    in_bf16 = creeping_run(401, dtype="bfloat16")
    for lightness in map(colours_of_the_row, (run, in_bf16)):
        assert len(lightness) == 21 and lightness == sorted(lightness, reverse=True)
    assert "size, not risk: bf16 overflows only at 3.39e38" in " ".join(texts_of(run_to_svg([in_bf16])))


def test_a_change_in_a_layer_does_not_show_before_the_step_that_saw_it(show):
    rows = (LayerRow(0, 1.0, None), LayerRow(200, None, None, "activation"), LayerRow(400, 1.0, None))
    name = "the_whole_model.with_a_long_name.blocks.17.mlp"
    page = show(run_to_svg([RunHistory(layers=(LayerHistory(name, "Linear", "float16", rows),))]), ".svg")
    tick = page.get_by_text("200", exact=True).bounding_box()
    cell = page.locator('.heat [stroke="#c000c0"]').evaluate("cell => cell.getBoundingClientRect().left")
    assert cell == pytest.approx(tick["x"] + tick["width"] / 2, abs=2)
    assert page.get_by_text("…blocks.17.mlp").count() == 1


def test_a_layer_with_an_inf_or_nan_is_shown_at_that_step_only(show):
    rows = (LayerRow(0, 1.0, 1.0), LayerRow(5, 1.0, None, "gradient"), LayerRow(9, 1e5, None))
    layers = (LayerHistory("first", "Linear", "float32", rows), LayerHistory("last", "ReLU", "float16", rows[:1]))
    page = show(run_to_html([RunHistory(layers=layers, flow=(("first", ()), ("gone", (0,)), ("last", (1,))))]))
    for step, risk, figures in ((9, "safe_in_fp32", "100,000 · grad –"), (5, "non_finite", "inf/NaN"), (0, "ok", "1")):
        page.fill("#step", str(step))
        assert risk_of_box(page, "first") == risk and figures in page.locator(".node", has_text="first").inner_text()
    assert page.locator(".edge").count() == 2  # a line and a head


def test_all_ranks_are_on_one_page(show):
    ranks = [creeping_run(401, rank=rank, marks=()) for rank in range(2)]
    stage = LayerHistory("late", "Linear", "float16", (LayerRow(400, 65_000.0, 1.0),))
    ranks[1] = dataclasses.replace(ranks[1], layers=(stage,), marks=(Mark(300, "report", "NaN born in late"),))
    page = show(run_to_html(ranks))
    assert page.get_by_role("heading").first.inner_text() == "A run of 401 steps on 2 ranks, with 1 report"
    assert "NaN born in late (rank 1) loss, rank 0 2.07 loss, rank 1 3.07" in point_at(page, 300)
    assert "65,000 (fp16)" in point_at(page, 400, "late") and "on rank 1" in tooltip(page)


def test_a_huge_run_is_small_and_keeps_its_spike(show):
    draw = random.Random(0).lognormvariate
    losses = {step: draw(0, 0.1) for step in range(0, 1_000_000, 200)} | {654_200: 5e3}
    steps = tuple(StepRow(step, loss, draw(-9, 1), 2.0**10, step % 400 == 0) for step, loss in losses.items())
    rows = [tuple(LayerRow(step, draw(0, 9), draw(-9, 3)) for step in range(0, 10**6, 25_000)) for _ in range(97)]
    names = [f"model.language_model.layers.{at // 20}.mixture.experts.{at % 20}.projection" for at in range(2000)]
    layers = tuple(LayerHistory(name, "Linear", "float16", rows[at % 97]) for at, name in enumerate(names))
    marks = tuple(Mark(at * 2000, kind, "long " * 99, "a.html") for at in range(500) for kind in ("report", "rescue"))
    ranks = [RunHistory(rank, steps, layers if rank == 0 else (), (), marks, "said\n" * 999) for rank in range(5)]
    text = run_to_html(ranks)
    assert len(text.encode()) < 2e6
    page = show(text)
    page.fill("#step", "654200")
    assert re.search(r"rank 0\s+[\d.]+ to 5,000", page.locator("#current").inner_text())
    assert "10,000" in panel(page, "loss").text_content() and "are left out" in page.locator("#history").text_content()
    assert page.locator("#history").bounding_box()["height"] < 1600


@pytest.mark.parametrize(
    "histories",
    [
        [],
        [RunHistory()],
        [creeping_run(1, samples=1)],
        [creeping_run(layers=())],
        [creeping_run(flow=())],
        [RunHistory(steps=(StepRow(0, None, None, None, False),))],
        [RunHistory(steps=(StepRow(0, -1.7e308, math.nan, 0.0, False), StepRow(1, 1.7e308, 5e-324, 1.0, False)))],
    ],
    ids=["no ranks", "no steps", "one step", "no layers", "no flow", "no values", "extreme values"],
)
def test_a_run_with_little_in_it_is_drawn(show, histories):
    page = show(run_to_html(histories))
    title = page.get_by_role("heading").first.inner_text()
    assert page.locator("svg").count() >= 1
    texts = texts_of(run_to_svg(histories))
    assert title in texts and not any("No layout" in text for text in texts)


def test_the_picture_and_the_notebook_view_have_no_script(run):
    bundle = run_to_mimebundle([dataclasses.replace(run, summary="The run has ended.")])
    assert set(bundle) == {"text/html", "image/svg+xml"} and not re.search("<(script|style|svg)", bundle["text/html"])
    svg = base64.b64decode(re.search('base64,([^"]+)', bundle["text/html"])[1]).decode()
    assert svg == bundle["image/svg+xml"] and "<script" not in svg
    assert {"The run has ended.", CREEPING, "The model at step 400", "△ qkv", "restart"} <= set(texts_of(svg))


def test_users_text_stays_text(show):
    text = "</script><img src=x>'\"&\x1b"
    shown = text.replace("\x1b", "\\x1b")
    layers = (LayerHistory(text, text, text, (LayerRow(0, 1.0, 1.0),)),)
    marks = (Mark(0, "report", text, "javascript:alert(1)"),)
    run = creeping_run(1, layers=layers, marks=marks, summary=text)
    page = show(run_to_html([run]))
    assert page.locator("script").count() == 1 and page.locator("img").count() == 0
    for part in (".verdict", "#events", "#graph", "#current"):
        assert shown in page.locator(part).text_content()
    assert page.locator("#events a").evaluate("link => link.protocol") == "file:"
    assert shown in texts_of(run_to_svg([run]))


def test_a_reports_chart_tells_the_values_at_a_step(show, diverging):
    page = show(to_html(diverging))
    assert re.match(r"step 4\d loss 3.\d+ learning rate 0.007 attention logits 32 at step 40", point_at(page, 45))
    page.keyboard.press("Tab")
    assert tooltip(page).startswith("step 400 this report: step 400 loss 2.02 learning rate 0.2 attention logits 5,754")


def test_growth_shows_at_the_onset_and_lost_losses_are_a_gap(show, diverging):
    page = show(to_html(diverging))
    logits = panel(page, "attention logits")
    dots = [float(dot.get_attribute("cy")) for dot in logits.locator("circle").all()]
    assert len(dots) == 21 and dots[10] - dots[12] > 10 and "log axis" in logits.text_content()
    assert panel(page, "loss").locator(".curve").get_attribute("d").count("M") == 2
    for each in page.locator(".panel").all():
        ticks = [float(tick.get_attribute("y1")) for tick in each.locator("line").all()]
        assert all(min(ticks) <= y <= max(ticks) for y in heights(each.locator(".curve")))


def test_the_marks_of_one_step_do_not_hide_each_other(show, diverging, run):
    for text in (to_html(dataclasses.replace(diverging, step=100)), run_to_html([run])):
        page = show(text)
        marks = [lane.locator("circle, path").first.bounding_box() for lane in page.locator(".lane").all()]
        assert len(marks) >= 2 and all(a["y"] + a["height"] < b["y"] for a, b in zip(marks, marks[1:]))


def test_a_diverging_report_has_the_heat_maps_in_every_view(show, diverging):
    assert "346 (fp16)" in point_at(show(to_html(diverging)), 200, CREEPING)
    image = re.search('base64,([^"]+)', to_mimebundle(Drawing(diverging))["text/html"])[1]
    for svg in (to_svg(Drawing(diverging)), base64.b64decode(image).decode()):
        assert CREEPING in texts_of(svg) and svg.count('class="heat') == 2


def test_chart_text_keeps_its_size_in_a_narrow_window(show, diverging, run):
    for text in (to_html(diverging), run_to_html([run])):
        page = show(text, width=700)
        assert page.locator("#history").evaluate("chart => chart.getScreenCTM().a") >= 1
        assert page.evaluate("document.documentElement.scrollWidth") <= 700
