"""``report.html`` in a headless Chromium."""

import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import blobs, fit_command, rows, summary, write_images

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
HOSTILE = "<img src=x onerror=document.title=1>"


@pytest.fixture
def page():
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, seen = browser.new_page(), []
        page.on("pageerror", lambda error: seen.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or seen.append(r.url))
        yield page
        browser.close()
    assert not seen


def download(page):
    with page.expect_download() as event:
        page.click("#download")
    event.value.save_as("labels.csv")
    return pd.read_csv("labels.csv", dtype=str)


def test_labelling_images_by_mouse_and_keyboard(page, tmp_path):
    folders = tmp_path / "source", tmp_path / "target"
    for folder in folders:
        write_images(folder, 4, classes=(HOSTILE, '=a,"b"', "plain"))
    run = fit_command(*folders, "--pictures", "true", "--config", "method/source_only")
    page.goto((run / "report.html").as_uri())
    assert page.locator(".big").inner_text() == f"{summary(run)['estimate']['accuracy']:.0%}"
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.title() == "Adapting to target" and HOSTILE in page.inner_text("body")
    fields = page.locator(".question select")
    fields.nth(0).select_option(label="plain (3)")
    fields.nth(1).focus()
    for key in ("1", "Enter", "2"):
        page.keyboard.press(key)
    page.reload()
    assert page.inner_text("#progress") == "3 of 12 labelled."
    assert list(download(page).label) == ["plain", HOSTILE, '\'=a,"b"']

    again = fit_command(*folders, "--pictures", "true", "--data.target_labels", "labels.csv")
    assert summary(again)["rows"]["labelled"] == 3
    page.goto((again / "report.html").as_uri())
    page.locator(".question select").first.select_option(label="plain (3)")
    assert len(download(page).item.unique()) == 4


def test_labelling_values(page):
    inputs, labels = blobs(60)
    table = pd.DataFrame(inputs, columns=["</script>", *"bcdef"])
    table.assign(label=labels).to_csv("data.csv", index=False)
    run = fit_command("data.csv", "data.csv", "--config", "regression", "--pictures", "true")
    page.goto((run / "report.html").as_uri())
    assert "</script>" in page.locator(".question").first.inner_text()
    page.locator(".question input").first.fill("2.5")
    page.reload()
    assert list(download(page).label) == ["2.5"] and len(rows(run / "predictions.csv")) == 60
