"""A real browser, and what every page must bear."""

import shutil

import pytest

from tests.support.needs import need

MARKUP = [
    '<img src=x onerror="document.title=1">',
    "</svg></table><script>document.title=1</script>",
    "{{ 7 * 7 }} &amp; {0}",
    "\u202eright to left " + "w" * 230,
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    need(path, "the report's tests need Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def assert_readable(page):
    assert not {"None", "nan", "inf", "nan%", "inf%"} & set(page.inner_text("body").split())
    for width in (1200, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    spilled = """[...document.querySelectorAll('figure svg :is(text, circle)')].filter(mark => {
        const box = mark.getBBox(), view = mark.ownerSVGElement.viewBox.baseVal;
        return box.x < 0 || box.y < 0 || box.x + box.width > view.width + 1
            || box.y + box.height > view.height + 1;
    }).map(mark => mark.outerHTML)"""
    assert page.evaluate(spilled) == []
