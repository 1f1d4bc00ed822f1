"""A headless Chromium, as fixtures for the tests of the pages."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

needs_chromium = pytest.mark.skipif(
    not shutil.which("chromium"), reason="needs chromium on the PATH"
)

HOSTILE = "<img src=x onerror=document.title=1>"

#: This script gives the lowest contrast, as WCAG defines it, of any text with its background.
LOWEST_CONTRAST = """() => {
  const luminance = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ground = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? ground(element.parentElement) : colour;
  };
  const contrasts = [...document.querySelectorAll("h1, h2, p, a, td, pre, button, text")].map(e => {
    const style = getComputedStyle(e);
    const ratio = luminance(e.tagName === "text" ? style.fill : style.color) / luminance(ground(e));
    return Math.max(ratio, 1 / ratio);
  });
  return Math.min(...contrasts);
}"""


@pytest.fixture(scope="module")
def browser():
    """Return a headless Chromium."""
    with sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=shutil.which("chromium"))
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """Return a tab with empty storage. A script's error or a request to a server fails the test."""
    problems = []

    def note_remote_request(request):
        if not request.url.startswith(("file:", "data:")):
            problems.append(request.url)

    with browser.new_context() as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("request", note_remote_request)
        yield tab
    assert not problems


def assert_readable_on_a_phone(page):
    """Check that a page fits 390 pixels, and has enough contrast in the light and in the dark."""
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for picture in page.locator("img, svg[role], svg text:not(.wide-only)").all():
        box = picture.bounding_box()
        assert box is None or 0 <= box["x"] <= 390 - box["width"]

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
