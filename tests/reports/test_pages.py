"""``report.html`` in a headless Chromium."""

import shlex

import numpy as np
import pandas as pd
import pytest
import torch

from tests.browser import HOSTILE, assert_readable_on_a_phone, needs_chromium
from tests.helpers import blobs, ckb, clusters, fit_command, save, summary, write_images

pytestmark = [needs_chromium, pytest.mark.slow]

QUICK = "--pictures", "true", "--config", "method/source_only", "--trainer.limit_val_batches", 0


def download(page, button="#download"):
    """Click a button, and return the CSV file that it downloads, with every cell as text."""
    with page.expect_download() as event:
        page.click(button)
    name = event.value.suggested_filename
    event.value.save_as(name)
    return pd.read_csv(name, dtype=str, keep_default_na=False)


def press(page, *keys):
    """Press the keys Enter, Delete, Tab and Backspace by name, and type any other text."""
    for key in keys:
        if key in ("Enter", "Delete", "Tab", "Backspace"):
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
    press(page, "Enter", "1", "Enter", "?", "2")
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


def open_report(page, source, target, *flags):
    """Fit, open the report, and return the run's folder and the page's questions."""
    run = fit_command(source, target, *QUICK, *flags)
    page.goto((run / "report.html").as_uri())
    return run, page.locator(".question")


def numbered_classes(count):
    return [
        save(f"{seed}.npz", *blobs(8 * count, seed, classes=count, width=count))
        for seed in range(2)
    ]


def labels_of_first(page, cards, count):
    """Return the downloaded label of each of the first cards, or None for one that has none."""
    labels = dict(download(page)[["item", "label"]].to_numpy())
    items = [cards.nth(index).get_attribute("data-cell") for index in range(count)]
    assert labels.keys() <= set(items)
    return [labels.get(item) for item in items]


def test_typed_digits_land_on_their_own_row_and_many_classes_have_buttons(page):
    _, cards = open_report(page, *numbered_classes(14))
    cards.first.locator("input").focus()
    press(page, "2", "Enter", "10", "Enter", "1", "Enter")
    cards.nth(4).get_by_role("button", name="13", exact=True).click()
    assert labels_of_first(page, cards, 5) == ["2", "10", "1", None, "13"]


def test_enter_after_a_hotkey_and_a_held_key_touch_no_other_row(page):
    _, cards = open_report(page, animals("s.csv", 0), animals("t.csv", 1))
    cards.first.locator("input").focus()
    press(page, "1", "Enter", "2", "Enter")
    for _ in range(3):
        page.keyboard.down("3")
    page.keyboard.up("3")
    assert labels_of_first(page, cards, 4) == ["cat", "cow", "dog", None]


@pytest.mark.parametrize("width", [390, 1200])
def test_a_click_moves_nothing_and_delete_clears_the_clicked_row(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    _, cards = open_report(page, animals("s.csv", 0), animals("t.csv", 1))
    for index in (2, 1, 0):
        button = cards.nth(index).get_by_role("button", name="cow")
        button.evaluate("button => button.scrollIntoView({block: 'center'})")
        place = button.bounding_box()
        button.dblclick()
        assert button.bounding_box() == place
    press(page, "Delete")
    cards.nth(2).get_by_role("button", name="Clear").click()
    assert labels_of_first(page, cards, 3) == [None, "cow", None]


def test_a_slip_makes_no_class_and_backspace_goes_back(page):
    _, cards = open_report(page, animals("s.csv", 0), animals("t.csv", 1))
    cards.first.locator("input").focus()
    press(page, "cta", "Enter", "Enter", "cat", "Enter", "Enter", "1", "Backspace", "2", "Tab", "3")
    assert labels_of_first(page, cards, 4) == ["cat", "cow", "dog", None]


def test_a_tab_that_is_left_open_clears_no_answer_of_another(page):
    _, cards = open_report(page, animals("s.csv", 0), animals("t.csv", 1))
    cards.first.locator("input").press("1")  # The focus is then in the second card.
    other = page.context.new_page()
    other.goto(page.url)
    other.locator(".question input").nth(1).press("2")
    page.bring_to_front()
    page.locator(".progress", has_text="2 of").wait_for()
    assert labels_of_first(page, cards, 2) == ["cat", "cow"]


def test_a_new_class_on_one_row_survives_a_second_round(page):
    files = animals("s.csv", 0), animals("t.csv", 1)
    _, cards = open_report(page, *files)
    cards.first.locator("input").focus()
    press(page, "new:deer", "Enter")
    for _ in range(2):
        assert list(download(page).label) == ["new:deer"]
        run, _ = open_report(page, *files, "--data.target_labels", "target_labels.csv")
    assert summary(run)["rows"]["labelled"] == 1


def test_an_old_answer_does_not_override_a_given_label(page):
    files = animals("s.csv", 0), animals("t.csv", 1)
    _, cards = open_report(page, *files)
    cards.first.get_by_role("button", name="cat").click()
    download(page).assign(label="dog").to_csv("corrected.csv", index=False)
    open_report(page, *files, "--data.target_labels", "corrected.csv")
    assert list(download(page).label) == ["dog"]


def test_a_postcode_keeps_its_zeros(page):
    for seed, name in enumerate(["s.csv", "t.csv"]):
        table = pd.read_csv(animals(name, seed))
        table["zip"] = ["00501", "00544"] * 45
        table.to_csv(name, index=False)
    _, cards = open_report(page, "s.csv", "t.csv")
    assert cards.first.locator("td").last.inner_text() in ("00501", "00544")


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

    first.locator("input").fill("2,6")
    page.locator(".question input").nth(1).fill("7")
    assert list(download(page).label) == ["2.5", "7"]
    assert "Still saved: 2.5" in first.inner_text()
    assert "Not saved" in page.locator(".progress").first.inner_text()


def test_a_regressions_report_names_its_error_and_explains_its_words(page):
    files = [save(f"{n}.csv", torch.randn(120, 3), torch.randn(120)) for n in range(2)]
    run = fit_command(*files, "--config", "regression", "--pictures", "true")
    page.goto((run / "report.html").as_uri())
    text = page.inner_text("body")
    assert "mean absolute error, by the target's own labels" in page.inner_text("p:has(.big)")
    assert "probably lies between" in text
    assert "the source's median would give" in text
    assert "The source is the labelled data" in text
    assert_readable_on_a_phone(page)


def test_a_wide_row_is_labelled_on_a_phone_with_its_top_in_view(page):
    files = [save(f"{n}.csv", *clusters([30] * 2, n)) for n in range(2)]
    _, cards = open_report(page, *files)
    assert_readable_on_a_phone(page)
    assert "ranked above one of the other class" in page.inner_text("dl")

    page.set_viewport_size({"width": 390, "height": 600})
    cards.first.locator("input").focus()
    press(page, "1", "Enter")
    bar = page.locator(".bar").first.bounding_box()
    assert cards.nth(1).bounding_box()["height"] > 600
    assert 0 <= cards.nth(1).bounding_box()["y"] - bar["height"] < 20
    assert cards.nth(1).locator("input").bounding_box()["y"] < 560

    page.goto(page.url + "#random")
    assert abs(page.locator("#random").bounding_box()["y"]) < 1
    above = page.locator("#download").bounding_box()
    assert above["y"] + above["height"] < 0
