"""``report.html`` and ``monitor.html`` in a headless Chromium."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from playwright.sync_api import sync_playwright

from tests.helpers import ckb, clusters, fit_command, save, summary, write_images

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


HOSTILE = "<img src=x onerror=document.title=1>"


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


QUICK = "--pictures", "true", "--config", "method/source_only", "--trainer.limit_val_batches", 0


def download(page, button="#download"):
    """Click a button, and return the CSV file that it downloads, with every cell as text."""
    with page.expect_download() as event:
        page.click(button)
    name = event.value.suggested_filename
    event.value.save_as(name)
    return pd.read_csv(name, dtype=str, keep_default_na=False)


def press(page, *keys):
    """Press the keys Enter, Delete and Tab by name, and type any other text."""
    for key in keys:
        if key in ("Enter", "Delete", "Tab"):
            page.keyboard.press(key)
        else:
            page.keyboard.type(key)


def animals(name, seed):
    """Write a table with awkward names and values, and return its name. Seed 0 is the source."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"</script>": rng.normal(size=90), "city": rng.choice(["a", "b"], 90)})
    frame = frame.assign(price=1648161.43 + seed, gap=np.nan if seed else rng.normal(size=90))
    frame = frame.assign(city="Rome") if seed else frame
    frame.assign(label=rng.choice(["cat", "cow", "dog"], 90)).to_csv(name, index=False)
    return name


@pytest.mark.slow
def test_labelling_images_by_mouse_and_keyboard(page, tmp_path):
    folders = tmp_path / "source", tmp_path / "target"
    for seed, folder in enumerate(folders):
        write_images(folder, 8, seed, classes=(HOSTILE, '=a,"b"', "plain"))
    run = fit_command(*folders, *QUICK)
    page.goto((run / "report.html").as_uri())
    assert page.locator(".big").inner_text() == f"{summary(run)['scores']['test/accuracy']:.1%}"
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.title() == "Adapting to target"
    assert HOSTILE in page.inner_text("body")
    assert page.locator("#unusual + .cards img").count() == 12
    page.get_by_role("button", name="plain (3)").first.click()
    press(page, "1", "Enter", "?", "2")
    page.reload()
    assert page.locator(".progress").first.inner_text() == "3 of 16 labelled."
    assert list(download(page).label) == ["plain", HOSTILE, '\'=a,"b"']

    again = fit_command(*folders, *QUICK, "--data.target_labels", "target_labels.csv")
    assert summary(again)["rows"]["labelled"] == 3
    page.evaluate("localStorage.clear()")
    page.goto((again / "report.html").as_uri())
    page.locator("#earlier ~ .cards input").first.focus()
    press(page, "1", "Delete")
    assert list(download(page).label) == [HOSTILE, '\'=a,"b"']


@pytest.mark.slow
def test_a_table_is_shown_and_labelled_as_it_is(page, capsys):
    run = fit_command(animals("s.csv", 0), animals("t.csv", 1), *QUICK)
    page.goto((run / "report.html").as_uri())
    first = page.locator(".question").first
    cells = first.locator("td").all_inner_texts()
    assert cells[0] == "</script>"
    assert cells[2:] == ["city", "Rome", "price", "1648162.43", "gap", ""]
    assert "has a category that the source lacks" in page.inner_text("body")
    first.locator("input").focus()
    press(page, "deer", "Enter")
    assert "No class is called" in first.inner_text()
    assert download(page).empty
    first.locator("input").focus()
    press(page, "Enter", "DEER", "Enter", "Cow", "Tab")
    other = page.context.new_page()
    other.goto(page.url)
    other.locator(".question input").nth(5).press("3")
    assert list(download(page).label) == ["new:deer", "new:deer", "cow", "dog"]

    page.locator("#random ~ .cards input").first.focus()
    press(page, *"123123")
    assert list(download(page, "#download-random").chosen) == ["random"] * 6
    ckb(*shlex.split(page.locator("#random ~ pre").first.inner_text())[1:])
    assert "its 95% interval" in capsys.readouterr().out

    page.goto((fit_command("s.csv", animals("t.csv", 2), *QUICK) / "report.html").as_uri())
    assert download(page).empty


@pytest.mark.slow
def test_a_digit_that_is_a_class_saves_and_moves_on(page):
    run = fit_command(*(save(f"{n}.npz", *clusters([20] * 3, n)) for n in range(2)), *QUICK)
    page.goto((run / "report.html").as_uri())
    page.locator(".question input").first.focus()
    press(page, "2", "0")
    assert list(download(page).label) == ["2", "0"]


@pytest.mark.slow
def test_a_value_is_saved_as_typed_or_refused(page):
    files = [save(f"{n}.csv", torch.randn(60, 3), torch.randn(60)) for n in range(2)]
    page.goto((fit_command(*files, "--config", "regression", *QUICK) / "report.html").as_uri())
    first = page.locator(".question").first
    for typed in ("450000,50", "1.250.000", "450k", "4-5"):
        first.locator("input").fill(typed)
        press(page, "Enter")
        assert "Not saved" in first.inner_text()
    first.locator("input").fill("2.5")
    page.mouse.wheel(0, 100)
    assert list(download(page).label) == ["2.5"]


@pytest.mark.slow
def test_both_pages_fit_a_phone(page):
    run = fit_command(animals("s.csv", 0), animals("t.csv", 1), *QUICK)
    pd.read_csv("s.csv").assign(site=[HOSTILE, "b", "c"] * 30).to_csv("new.csv", index=False)
    ckb("monitor", "--ckpt_path", run / "last.ckpt", "--data.target", "new.csv", "--by", "site")
    page.set_viewport_size({"width": 390, "height": 800})
    for path in (run / "report.html", Path("monitor/monitor.html").resolve()):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate("[...document.images].every(x => x.width == x.naturalWidth)")
    assert HOSTILE in page.inner_text("table")
    assert page.locator("circle").count() >= 6
