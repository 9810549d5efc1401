"""The HTML report, in real Chromium: what a reader sees, and what happens when they explore."""

import math
import os
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import Apply, chain, half_autocast, hostile_report, linear, traced
from torch import nn

import nantrace

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None and not os.environ.get("CI"), reason="no Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    problems, contexts = [], []

    def visit(report, suffix=".html", width=1280, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 720}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(5000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        report.save(tmp_path / f"step{suffix}")
        page.goto((tmp_path / f"step{suffix}").as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture(scope="module")
def resnet():
    model, x, _ = zoo.faulty("resnet")
    return traced(model, x)


@pytest.fixture(scope="module")
def overflow():
    """Peaks of 4, 48,000 and 480, then an overflow, and two layers that pass it on."""
    layers = {"small": 1.0, "large": 3e3, "shrunk": 2.5e-3, "guilty": 100.0, "next": 1.0, "last": 1.0}
    model = chain(**{name: linear(weight) for name, weight in layers.items()})
    return traced(model, torch.ones(1, 4), autocast=True, scale=2.0**-14)


def listed(page):
    return page.locator("#layers tbody tr:visible td:first-child").all_text_contents()


def sort(page, column):
    page.locator("#layers th").get_by_role("button", name=re.compile(f"^{column}")).click()
    return listed(page)


def box(page, title):
    return page.locator("#graph button").filter(
        has=page.locator("b", has_text=re.compile(rf"^(\W )?{re.escape(title)}$"))
    )


def selection(page):
    """As the table, the graph and the panel beside the chart each show it."""
    picked = page.locator("#graph .picked > button b").inner_text().split(" ")[-1]
    return {page.locator("tr[aria-current] td").first.text_content(), picked, page.locator("#current > b").inner_text()}


def test_sorting_puts_the_origin_first_then_its_damage_in_order_then_the_largest(show, overflow):
    page = show(overflow)
    assert sort(page, "activation") == ["guilty", "next", "last", "(model)", "large", "shrunk", "small"]
    assert sort(page, "activation")[:3] == ["small", "shrunk", "large"]
    assert sort(page, "peak")[:4] == ["guilty", "large", "shrunk", "small"]
    assert sort(page, "peak")[:2] == ["small", "large"]  # and those with no finite value stay last
    assert sort(page, "layer")[:3] == ["(model)", "guilty", "large"]


def test_a_word_that_names_a_risk_finds_that_risk(show, overflow):
    page = show(overflow)
    for query, found in [("near", ["large", "shrunk"]), (" NEAR lar", ["large"]), ("origin", ["guilty"]), ("zzz", [])]:
        page.fill("#search", query)
        assert listed(page) == found
    page.fill("#search", "linear")
    assert len(listed(page)) == 6


def test_a_mark_of_the_chart_tells_its_layer_and_leads_to_its_row_and_box(show, overflow):
    page = show(overflow)
    assert selection(page) == {"guilty"}
    page.fill("#search", "small")
    mark = page.locator('#chart .mark[data-row="2"]').first
    mark.hover(force=True)
    assert page.locator("#tip > b").inner_text() == "large" and "48,000" in page.locator("#tip").inner_text()
    mark.click(force=True)
    assert selection(page) == {"large"} and page.input_value("#search") == ""
    page.get_by_role("button", name="Go to its row").click()
    playwright.expect(page.locator("tr:focus")).to_contain_text("large")
    playwright.expect(page.locator("tr:focus")).to_be_in_viewport()


def test_a_folded_box_opens_in_place_and_replaces_the_search(show, resnet):
    page = show(resnet)
    page.fill("#search", "maxpool")
    assert listed(page) == ["maxpool"] and not box(page, "layer3.2").count()
    box(page, "layer3.0–3").click()
    inside = {name for name in resnet.layers if name[:8] in [f"layer3.{at}" for at in range(4)]}
    assert set(listed(page)) == inside and page.input_value("#search") == ""
    assert page.locator("#count").inner_text().endswith("layers, in layer3.0–3")
    frame, child = box(page, "layer3.0–3").locator("..").bounding_box(), box(page, "layer3.2").bounding_box()
    assert frame["y"] < child["y"] < frame["y"] + frame["height"] and box(page, "layer4").is_visible()
    assert page.locator("#chart .mark.dim").count() > page.locator("#chart .mark:not(.dim)").count() > 0
    page.fill("#search", "maxpool")
    assert listed(page) == ["maxpool"]
    box(page, "layer3.0–3").click()
    assert not box(page, "layer3.2").is_visible()
    page.get_by_role("button", name="Show all").click()
    assert len(listed(page)) == len(resnet.layers)


def test_a_row_opens_the_way_to_its_box_and_the_graph_zooms(show, resnet):
    page = show(resnet)
    page.locator("#layers tr", has_text="layer1.1.conv3").click()
    picked, view = page.locator("#graph .picked"), page.locator("#viewport").bounding_box()
    assert "conv3" in picked.inner_text() and view["y"] < picked.bounding_box()["y"] < view["y"] + view["height"]
    width = picked.bounding_box()["width"]
    page.get_by_label("Zoom in").click()
    assert picked.bounding_box()["width"] == pytest.approx(1.25 * width, rel=0.05)
    page.get_by_label("Fit the whole graph").click()
    assert page.evaluate("(view => view.scrollHeight / view.clientHeight)(document.getElementById('viewport'))") < 1.1


def test_a_nan_left_in_a_gradient_draws_no_damage(show, overflow, tmp_path):
    model = chain(first=linear(1.0), second=linear(1.0), third=linear(1.0))
    for layer in (model.first, model.second):
        layer.weight.grad = torch.full((4, 4), math.nan)
    for report, arrows in ((traced(model, torch.ones(1, 4)), 0), (overflow, 2)):
        assert show(report).locator(".edge.forward, .edge.backward").count() == 2 * arrows  # a line and a head
        svg = show(report, ".svg")
        assert svg.locator('polygon[fill="#b83a00"]').count() == arrows
        assert ("the way the damage ran" in svg.content()) == bool(arrows)


def test_a_risk_that_its_values_do_not_explain_says_why(show):
    mask = Apply(lambda x: x.masked_fill(torch.arange(4) > 2, -math.inf))
    model = chain(large=linear(1e4), shrunk=linear(1e-5), mask=mask, soft=nn.Softmax(-1))
    page = show(traced(model, torch.ones(1, 4), autocast=True))
    assert re.search("near.*An operand.*40,000", page.locator("#layers tr", has_text="shrunk").inner_text(), re.S)
    assert re.search("ok.*does no harm.*1.inf", page.locator("#layers tr", has_text="Apply").inner_text(), re.S)


@pytest.mark.parametrize("width", [1280, 700])
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_readable_when_narrow_and_when_dark(show, resnet, width, scheme):
    page = show(resnet, width=width, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("(box => box.scrollWidth - box.clientWidth)(document.querySelector('.scroll'))") <= 0
    playwright.expect(page.locator("#graph .picked")).to_be_visible()

    def lightness(selector, colour):
        value = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{colour}")
        return sum(map(int, re.findall(r"\d+", value)[:3])) / 765

    panels = [
        lightness(selector, "backgroundColor") for selector in ("body", "#viewport", "#current", ".node.ok > button")
    ]
    inks = [lightness("body", "color"), lightness(".node.ok > button", "color"), lightness("#chart text", "fill")]
    light, dark = (inks, panels) if scheme == "dark" else (panels, inks)
    assert min(light) > 0.8 and max(dark) < 0.25


def test_the_keyboard_goes_through_it_in_reading_order(show, overflow):
    page, stops = show(overflow), []
    describe = """() => { const at = document.activeElement, style = getComputedStyle(at);
        return [at.querySelector("b")?.lastChild.textContent ?? (at.id || at.firstChild.textContent),
                style.outlineStyle]; }"""
    while not stops or stops[-1][0] != "calls":
        page.keyboard.press("Tab")
        stops.append(page.evaluate(describe))
        assert len(stops) < 40
    names = [name for name, _ in stops]
    boxes = ["(model)", "small", "large", "shrunk", "guilty", "next", "last"]
    assert names[0] == "Copy" and names[2:13] == ["zoom-out", "zoom-in", "zoom-fit", *boxes, "chart"]
    assert {outline for _, outline in stops} == {"solid"}
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowUp")
    assert selection(page) == {"shrunk"}
    page.focus("#chart")
    page.keyboard.press("ArrowLeft")
    assert selection(page) == {"large"}


def test_the_fix_is_copied_without_its_prose(show, overflow):
    page = show(overflow, permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    playwright.expect(page.locator(".paste button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "nantrace.keep_fp32(model, ['guilty'])"


def test_a_watched_run_shows_its_history_its_samples_and_its_stack(show):
    model, scaler = chain(first=linear(1.0), log=Apply(torch.log)), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    watched = nantrace.watch(lambda x: model(x).mean(), model, scaler=scaler)
    for step in range(21):
        x = torch.full((24, 4), step + 1.0)
        x[::2] *= -1 if step == 20 else 1
        optimizer.zero_grad()
        with half_autocast():
            loss = watched(x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    watched.close()
    page = show(watched.reports[0])
    labels = set(page.locator("#history text").all_text_contents())
    assert {"optimizer step", "0", "10", "20", "loss", "2", "4", "loss scale", "2^2"} <= labels
    assert page.locator("#samples .sample").all_text_contents() == [str(row) for row in range(0, 24, 2)]
    page.locator("#stack summary").click()
    assert any("test_page.py" in frame for frame in page.locator("#stack .own").all_inner_texts())
    assert page.locator("#stack .tag").count() == page.locator("#stack .own").count()
    assert "your code" not in page.locator("#stack .library").first.inner_text()


def test_a_comparison_shows_each_layers_error(show):
    model, x, labels = (
        chain(body=nn.Linear(8, 8), act=nn.Tanh(), head=nn.Linear(8, 8)),
        torch.randn(32, 8),
        torch.arange(32) % 8,
    )
    nn.init.constant_(model.head.bias, -200.0)
    report = nantrace.compare(torch.autocast("cpu", torch.bfloat16)(lambda: F.cross_entropy(model(x), labels)), model)
    page = show(report)
    assert sort(page, "error")[:2] == sorted(["body", "head"], key=lambda name: -report.layers[name].error)
    assert f"error {report.layers['body'].error:.0%}" in box(page, "body").inner_text()
    assert page.locator("#chart .mark").count() == 2 and "keep_fp32" in page.locator(".paste").inner_text()


def test_a_report_with_no_layers_is_a_page_too(show):
    with nantrace.trace(linear(1.0)) as report:
        pass
    assert "Incomplete" in show(report).get_by_role("heading").inner_text()


def test_users_text_stays_text(show):
    report, shown = hostile_report()
    page = show(report)
    page.locator("#chart .mark[data-row='2']").first.hover(force=True)
    assert listed(page)[-1] == shown and "</td><img src=x>" in page.locator(".verdict code").first.inner_text()
    assert shown in page.locator("#graph .picked b").text_content() and page.locator("#tip > b").text_content() == shown
    assert page.locator("script").count() == 1 and page.locator("img").count() == 0


def test_no_label_is_clipped(show):
    model, x, _ = zoo.faulty("unet")
    spills = """() => [...document.querySelectorAll("text")].filter((text) => {
        const frame = (text.closest(".node") ?? document.documentElement).querySelector("rect").getBoundingClientRect();
        const own = text.getBoundingClientRect();
        return own.left < frame.left - 4 || own.right > frame.right;
    }).map((text) => text.textContent)"""
    assert show(traced(model, x), ".svg").evaluate(spills) == []
