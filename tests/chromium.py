"""Fixtures that open a page in real Chromium. A script error or a request for another file fails the test."""

import os
import shutil

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None and not os.environ.get("CI"):
        pytest.skip("no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, or the text of a page."""
    problems, contexts = [], []

    def visit(report, suffix=".html", width=1280, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 720}, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(5000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        path = tmp_path / f"step{suffix}"
        if isinstance(report, str):
            path.write_text(report, encoding="utf-8")
        else:
            report.save(path)
        page.goto(path.as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []
