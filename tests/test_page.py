"""The HTML report, in real Chromium."""

import os
import shutil

import pytest
import zoo
from helpers import hostile_report, traced

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None and not os.environ.get("CI"), reason="no Chromium on PATH")


@pytest.fixture
def show(tmp_path):
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

        def visit(report, suffix=".html"):
            report.save(tmp_path / f"step{suffix}")
            page.goto((tmp_path / f"step{suffix}").as_uri())
            return page

        yield visit
        assert problems == []


def listed(page):
    return page.locator("#layers tbody tr:not([hidden]) td:first-child").all_text_contents()


def test_search_sort_and_explore(show):
    model, x, name = zoo.faulty("resnet")
    report = traced(model, x)
    page = show(report)
    assert name in page.locator(".verdict p").inner_text() and "self.conv2(y)" in page.locator("code").inner_text()
    assert len(listed(page)) == len(report.layers)
    page.get_by_role("button", name="risk").click()
    assert listed(page)[0] == name
    page.get_by_role("button", name="layer", exact=True).click()
    page.fill("#search", "MAXPOOL")
    assert listed(page) == ["maxpool"]
    page.locator('#picture [data-first="layer3.0"]').click()
    assert set(listed(page)) == {layer for layer in report.layers if layer[:8] in [f"layer3.{i}" for i in range(4)]}
    assert page.locator('#tree [data-name="layer3.2.conv1"]').is_visible()
    assert not page.locator('#tree [data-name="layer2.0.conv1"]').is_visible()


def test_users_text_stays_text(show):
    report, shown = hostile_report()
    page = show(report)
    assert listed(page)[-1] == shown and "</td><img src=x>" in page.locator("code").inner_text()
    assert page.locator("script").count() == 1 and page.locator("img").count() == 0


def test_no_label_is_clipped(show):
    model, x, _ = zoo.faulty("unet")
    spills = """() => [...document.querySelectorAll("text")].filter((text) => {
        const frame = (text.closest(".node") ?? document.documentElement).querySelector("rect").getBoundingClientRect();
        const own = text.getBoundingClientRect();
        return own.left < frame.left - 4 || own.right > frame.right;
    }).map((text) => text.textContent)"""
    assert show(traced(model, x), ".svg").evaluate(spills) == []
