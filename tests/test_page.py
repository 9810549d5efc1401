"""The HTML report, in real Chromium: what a reader sees, and what happens when they explore."""

import json
import math
import re

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import Apply, chain, half_autocast, hostile_report, linear, traced, verdict
from torch import nn

import nantrace

playwright = pytest.importorskip("playwright.sync_api")
pytest_plugins = ["chromium"]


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


def cell(page, layer, column):
    at = page.locator("#layers th").all_text_contents().index(column)
    return page.locator("#layers tbody tr:visible").nth(listed(page).index(layer)).locator("td").nth(at).inner_text()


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
        assert ("the inf/NaN spread" in svg.content()) == bool(arrows)


def test_a_risk_that_its_values_do_not_explain_says_why(show):
    mask = Apply(lambda x: x.masked_fill(torch.arange(4) > 2, -math.inf))
    model = chain(large=linear(1e4), shrunk=linear(1e-5), mask=mask, soft=nn.Softmax(-1))
    page = show(traced(model, torch.ones(1, 4), autocast=True))
    assert re.search("near.*An operand.*40,000", page.locator("#layers tr", has_text="shrunk").inner_text(), re.S)
    assert re.search("ok.*is harmless.*1.inf", page.locator("#layers tr", has_text="Apply").inner_text(), re.S)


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
    playwright.expect(page.locator(".paste button")).to_have_text("Copy")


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
    assert "unproven" not in page.locator(".verdict").inner_text()
    for query in ("far off", "Far-off", "far_off"):
        page.fill("#search", query)
        assert listed(page) == ["body"]


def test_the_caption_hedges_the_loss_scale_as_the_verdict_does(show):
    model = chain(first=linear(1.0), second=linear(8.0))
    too_high = traced(model, torch.ones(1, 4), autocast=True, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**13))
    model.zero_grad()
    in_fp32 = traced(model, torch.ones(1, 4))
    for report, hedged in ((too_high, "2^10 or lower, perhaps much lower"), (in_fp32, "would fit fp16 up to a loss")):
        assert hedged in verdict(report)
        assert hedged in show(report).locator("#chart").text_content()
        assert hedged in show(report, ".svg").locator('text[font-size="11"]').last.text_content()
    model.zero_grad()
    in_bf16 = traced(model.bfloat16(), torch.ones(1, 4).bfloat16())
    assert "loss scale" not in verdict(in_bf16) + show(in_bf16).locator("#chart").text_content()


def test_a_scaled_gradient_near_the_limit_is_a_risk_and_ties_go_by_size(show):
    model = chain(small=linear(0.01), large=linear(25.0), head=linear(0.001))
    report = traced(model, torch.ones(1, 4), autocast=True, scaler=torch.amp.GradScaler("cpu", init_scale=2.0**13))
    assert "gradients reach 32,768, 2x below it, in head." in verdict(report)
    page = show(report)
    assert sort(page, "risk") == ["head", "(model)", "small", "large"]  # by 32,768, 8,192, 3,277 and 33
    page.fill("#search", "near")
    assert listed(page) == ["head"] and "32,768" in cell(page, "head", "risk")


def test_a_layer_in_fp32_has_a_peak_that_agrees_with_its_range_and_a_dot(show):
    stream = Apply(lambda self, x: (self.inner(x).float() * 1e5, self.inner(x)), inner=linear(1.0))
    model = chain(stream=stream, pick=Apply(lambda both: both[0] * torch.arange(4)), norm=nn.LayerNorm(4))
    page = show(traced(model, torch.ones(1, 4), autocast=True, loss=lambda y: y[0, 0]))
    assert (cell(page, "stream", "peak"), cell(page, "stream", "activation")) == ("400,000", "4 to 400,000")
    assert "act 400,000" in box(page, "stream").text_content()
    assert page.locator(f'#chart .mark[data-row="{listed(page).index("norm")}"] circle').count() == 1


@pytest.mark.parametrize("suffix", [".html", ".svg"])
def test_a_module_that_is_harmed_only_in_its_second_call_is_drawn_after_the_origin(show, suffix):
    parts = {"first": linear(1.0), "twice": nn.Identity(), "guilty": linear(1e4), "last": linear(1.0)}
    model = Apply(lambda m, x: m.twice(m.last(m.guilty(m.twice(m.first(x))))), **parts)
    page = show(traced(model, torch.ones(1, 4), autocast=True), suffix)
    origin = page.locator(".node.origin:not(.open)").bounding_box()
    harmed = page.locator(".node.downstream:not(.open)")
    assert [each.bounding_box()["y"] > origin["y"] for each in harmed.all()] == [True, True]
    assert "a later call of 2" in harmed.last.text_content()
    in_chart = [page.locator(f'.mark[data-row="{row}"]').first.bounding_box()["x"] for row in (3, 2)]
    assert in_chart[0] < in_chart[1]  # guilty, then twice


def test_a_guessed_fix_is_called_unproven(show, overflow):
    assert "unproven" in show(overflow).locator(".paste").inner_text()
    assert re.search("is not tested.*`nantrace.find_fix` or `nantrace run`", verdict(overflow))


@pytest.mark.parametrize("label", ["proven", "unproven"])
def test_a_fix_from_reruns_takes_the_place_of_the_guess(show, overflow, label, tmp_path):
    line = "nantrace.keep_fp32(model, ['guilty', 'next'])"
    fix = {"fp32_modules": ["guilty", "next"], "loss_scale": None, "fails_in_fp32": False, "_text": line}
    overflow.save(path := tmp_path / "step.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fix": fix | {"verified": label == "proven"}}))
    report = nantrace.load(path)
    page = show(report)
    assert page.locator(".paste pre").all_inner_texts() == [line]
    assert label in page.locator(".verdict th").all_inner_texts()
    picture = " ".join(show(report, ".svg").locator("text").all_text_contents())
    notebook = page.evaluate(
        "html => new Range().createContextualFragment(html).textContent", report._repr_mimebundle_()["text/html"]
    )
    for text in (str(report), page.locator(".verdict").inner_text(), picture, notebook):
        assert line in text and "['guilty']" not in text and ("unproven" in text) == (label == "unproven")


def test_a_layer_that_is_kept_in_fp32_is_safe_and_the_headroom_is_that_of_the_rest(show):
    model = chain(first=linear(100.0), kept=linear(100.0))
    nantrace.keep_fp32(model, ["kept"])
    report = traced(model, torch.ones(1, 4), autocast=True, scale=2.0**-10)
    assert "safe in fp32: kept (160,000)" in verdict(report) and "400 in first, 164x below" in verdict(report)
    page = show(report)
    for query, found in (("safe in fp32", ["(model)", "kept"]), ("over", [])):
        page.fill("#search", query)
        assert listed(page) == found
    assert "safe_in_fp32" in page.locator(".legend").inner_text()


def test_a_watched_run_keeps_its_warning_and_points_at_its_step(show):
    model, scaler = chain(growing=linear(1.0)), torch.amp.GradScaler("cpu", init_scale=2.0**-8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    watched = nantrace.watch(lambda x: model(x).float().mean(), model, scaler=scaler, sample_every=1)
    for step in range(28):
        optimizer.zero_grad()
        with half_autocast():
            loss = watched(torch.full((2, 4), 1.45**step))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    watched.close()
    (report,) = watched.reports
    assert watched.warnings and [each for each in report.warnings if each.kind == "climbing"] == watched.warnings
    page = show(report)
    assert "growing has grown" in page.locator(".verdict").inner_text()
    for view in (page, show(report, ".svg")):
        assert view.locator("#reported").text_content() == "this report: step 27"


def test_an_onset_a_proven_fix_and_a_rescue_are_shown(show):
    model = chain(first=linear(30.0), norm=nn.LayerNorm(4), last=nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    watched = nantrace.watch(half_autocast()(lambda x: model(x).float().square().mean()), model, on_failure="rescue")
    for step in range(34):
        optimizer.zero_grad()
        watched(torch.randn(8, 4) * (2000 if step >= 30 else 1)).backward()
        optimizer.step()
    watched.close()
    (report,) = watched.reports
    page = show(report)
    assert page.locator(".paste code").inner_text() == str(report.fix)
    assert "From now on first runs in fp32" in page.locator(".verdict").inner_text()
    for view in (page, show(report, ".svg")):
        onset, graph = view.locator("#onset"), view.get_by_text("smallest subnormal")
        assert onset.text_content() == "began: step 30" and onset.bounding_box()["y"] < graph.bounding_box()["y"]


def test_a_drag_pans_and_opens_no_box(show, resnet):
    page = show(resnet)
    folded = box(page, "layer3.0–3")
    folded.hover()
    place, top = folded.bounding_box(), page.locator("#viewport").evaluate("view => view.scrollTop")
    page.mouse.down()
    page.mouse.move(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2 - 20, steps=5)
    page.mouse.up()
    assert page.locator("#viewport").evaluate("view => view.scrollTop") > top
    assert folded.get_attribute("aria-expanded") == "false"
    folded.click()
    assert folded.get_attribute("aria-expanded") == "true"


def test_the_ring_goes_round_the_mark_that_was_clicked(show):
    page = show(traced(chain(first=linear(100.0), second=linear(1e-3)), torch.ones(1, 4)))
    for shape in ("path", "circle"):
        mark = page.locator(f'#chart .mark[data-row="1"] {shape}')
        mark.click(force=True)
        ring, place = page.locator("#ring").bounding_box(), mark.bounding_box()
        assert ring["y"] < place["y"] < ring["y"] + ring["height"]


def test_a_bad_input_leads_into_the_model(show):
    report = traced(chain(first=linear(1.0), second=linear(1.0)), torch.full((1, 4), math.nan))
    assert show(report).locator("#graph > .sheet > svg .edge.forward").count() == 2  # a line and a head
    assert show(report, ".svg").locator('polygon[fill="#b83a00"]').count() == 2


def test_the_riskiest_box_starts_in_view(show):
    model = chain(**{f"step_{letter}": nn.Identity() for letter in "abcdefgh"}, near=linear(1e4))
    page = show(traced(model, torch.ones(1, 4)))
    place, view = box(page, "near").bounding_box(), page.locator("#viewport").bounding_box()
    assert page.locator("#viewport").evaluate("view => view.scrollHeight > view.clientHeight + 50")
    assert view["y"] < place["y"] < view["y"] + view["height"] - place["height"]


def test_long_names_do_not_make_it_scroll_sideways(show):
    model = chain(a_rather_long_name_that_has_no_dot_to_break_at_and_goes_on=linear(3e4), next=linear(1.0))
    page = show(traced(model, torch.ones(1, 4), autocast=True), width=700)
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
    assert page.locator(".scroll").evaluate("box => box.scrollWidth - box.clientWidth") <= 0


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


def test_no_edge_runs_behind_a_box(show):
    def forward(model, x):
        outputs = []
        for stage, head in zip(model.stages, model.heads):
            outputs.append(head(x := stage(x)))
        return sum(outputs)

    stages = nn.ModuleList(chain(fc=linear(w), norm=nn.Identity(), act=nn.ReLU()) for w in (1.0, 1.0, 3e4, 1.0))
    model = Apply(forward, stages=stages, heads=nn.ModuleList(linear(1.0) for _ in stages))
    page = show(traced(model, torch.ones(1, 4), autocast=True))
    points_under_boxes = """() => [...document.querySelectorAll(".edge")].map((edge) => {
        const boxes = [...edge.closest(".sheet").querySelectorAll(":scope > .row > .node")];
        const along = (_, at) => edge.getPointAtLength((edge.getTotalLength() * at) / 50);
        return Array.from({ length: 50 }, along).filter(({ x, y }) => boxes.some((box) => (
            x > box.offsetLeft + 1 && x < box.offsetLeft + box.offsetWidth - 1
            && y > box.offsetTop + 1 && y < box.offsetTop + box.offsetHeight - 1))).length;
    })"""
    for opened in (None, "stages.1"):
        if opened:
            box(page, opened).click()
        counts = page.evaluate(points_under_boxes)
        assert len(counts) >= 18 and set(counts) == {0}


def test_the_ring_is_at_the_layers_own_value_when_layers_share_a_column(show):
    model = chain(**{f"layer{at}x": Apply(lambda x, at=at: x * (1 / 64 if at % 2 else 64)) for at in range(230)})
    page = show(traced(model, torch.ones(1, 4, requires_grad=True), loss=lambda y: y.sum() / 1e3))
    heights = []
    for row in range(101, 107):  # their peaks are 64, 1, 64 and so on
        page.locator("#layers tbody tr").nth(row).click()
        heights.append(float(page.locator("#ring").get_attribute("cy")))
    ticks = {text: float(page.locator("#chart").get_by_text(text).get_attribute("y")) - 4 for text in ("2^0", "2^8")}
    at_64 = ticks["2^0"] + (ticks["2^8"] - ticks["2^0"]) * 6 / 8
    assert heights == pytest.approx([at_64, ticks["2^0"]] * 3, abs=0.2)
    assert page.locator("#ring-dot").count() == 1  # the column's mark is that of a larger layer


def test_a_block_has_the_same_risk_in_its_box_and_its_row(show):
    parts = {"up": linear(500.0), "kept": linear(100.0)}
    block = Apply(lambda m, x: m.kept(m.up(x)) + x.float(), **parts)
    model = chain(block=block, norm=nn.LayerNorm(4))
    nantrace.keep_fp32(model, ["block.kept"])
    report = traced(model, torch.ones(1, 4), autocast=True, scale=2.0**-10)
    page = show(report)
    assert "2,000 in block.up" in verdict(report) and report.layers["block"].risk == "ok"
    assert "safe_in_fp32" in box(page, "block").locator("..").get_attribute("class")
    risk = cell(page, "block", "risk")
    assert risk.startswith("✓ safe_in_fp32 inside") and "block.kept" in risk and "has to hold reach 2,000" in risk
    page.fill("#search", "ok")
    assert listed(page) == ["block.up", "norm"]


def test_an_fp32_gradient_is_marked_as_not_counting(show):
    model = chain(norm=nn.LayerNorm(4), head=nn.Linear(4, 4))
    nn.init.constant_(model.norm.weight, 1e-3)
    x = torch.randn(1, 4).repeat(64, 1)
    page = show(traced(model, x, autocast=True, loss=lambda y: y.float().sum() + 1e3 * model.norm.weight.sum()))
    assert sort(page, "parameter gradient")[:2] == ["norm", "head"]
    assert "fp32" in cell(page, "norm", "parameter gradient") and "fp32" not in cell(page, "head", "parameter gradient")
    assert "does not limit the loss scale" in cell(page, "norm", "risk")
    assert "does not count" in page.locator("#layers caption").inner_text()


def test_a_comparison_agrees_between_a_folded_box_and_its_row_and_gives_the_origin_an_amount(show):
    body = chain(fc=nn.Linear(8, 8), act=nn.Tanh())
    model = chain(body=body, head=nn.Linear(8, 8), shift=Apply(lambda x: x - 200))
    x, labels = torch.randn(32, 8), torch.arange(32) % 8
    report = nantrace.compare(torch.autocast("cpu", torch.bfloat16)(lambda: F.cross_entropy(model(x), labels)), model)
    page, inner = show(report), report.layers["body.fc"]
    assert report.origin.module == "shift" and f"{report.error:.0%} off" in box(page, "shift").inner_text()
    box(page, "body").click()
    assert inner.risk != "ok" and f"{inner.risk} inside" in cell(page, "body", "risk")
    assert cell(page, "body", "error").endswith(f"{cell(page, 'body.fc', 'error')} inside")


def test_a_backward_origin_comes_first_though_its_own_gradient_is_finite(show):
    model = chain(first=linear(1.0), second=linear(1.0), steep=Apply(lambda x: (x - 16) * 1e3), last=linear(1.0))
    report = traced(model, torch.ones(1, 4), autocast=True, scale=2.0**8)
    page = show(report)
    assert (report.origin.module, report.layers["steep"].gradient.infs) == ("steep", 0)
    for word in ("inf", "NaN"):
        page.fill("#search", word)
        assert listed(page)[0] == "steep"
    page.fill("#search", "")
    assert listed(page) == ["(model)", "first", "second", "steep", "last"]
    assert sort(page, "gradient")[:3] == ["steep", "second", "first"] and sort(page, "parameter")[0] == "steep"


def test_part_of_a_risks_name_finds_it(show, overflow):
    page = show(overflow)
    for query, found in (("orig", ["guilty"]), ("stream", ["(model)", "next", "last"])):
        page.fill("#search", query)
        assert listed(page) == found


def test_the_table_keeps_still_on_a_click_and_starts_at_its_top_after_a_search(show):
    model = chain(**{f"layer{at}x": nn.Identity() for at in range(80)})
    page = show(traced(model, torch.ones(1, 4, requires_grad=True)), width=700)
    row, scroller = page.locator("#layers tbody tr").nth(60), page.locator(".scroll")
    row.scroll_into_view_if_needed()
    before = row.bounding_box()["y"]
    row.click()
    assert page.locator("#current").is_visible() and row.bounding_box()["y"] == pytest.approx(before, abs=1)
    assert scroller.evaluate("box => box.scrollTop") > 0
    page.fill("#search", "layer")
    assert scroller.evaluate("box => box.scrollTop") == 0


def test_the_search_box_and_the_table_agree_after_back(show, overflow):
    page = show(overflow)
    page.fill("#search", "small")
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#search"), len(listed(page))) in [("", 7), ("small", 1)]


def test_a_frame_with_no_source_has_no_empty_code(show):
    log = eval(compile("lambda x: (x - 2).log()", "<no source>", "eval"))
    page = show(traced(chain(log=Apply(log)), torch.ones(1, 4, requires_grad=True)))
    assert "<no source>" in page.locator("#stack").text_content()
    assert "" not in page.locator("#stack code").all_text_contents()


def test_the_legend_has_the_colours_of_the_boxes_in_the_dark(show, overflow):
    page = show(overflow, color_scheme="dark")
    for risk in ("ok", "near", "downstream", "origin"):
        badge, node = (page.locator(each).first for each in (f".legend .{risk}", f".node.{risk}:not(.open) > button"))
        colour = "element => getComputedStyle(element).backgroundColor"
        assert badge.evaluate(colour) == node.evaluate(colour)
    assert "log axis" in page.locator("#chart").text_content()
