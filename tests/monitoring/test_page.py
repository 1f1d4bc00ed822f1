"""``monitor.html`` in a headless Chromium."""

from pathlib import Path

import numpy as np
import pytest

from ckb_lightning import monitor
from tests.browser import HOSTILE, assert_readable_on_a_phone, needs_chromium
from tests.monitoring.helpers import customers, mended_and_live_faults, predictor, year

pytestmark = [
    needs_chromium,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::ckb_lightning.core.errors.InputWarning"),
]


def open_page(page, table, by, label="label"):
    predictor(label).save("model.ckpt")
    table.to_csv("later.csv", index=False)
    result = monitor("model.ckpt", "later.csv", by=by, output="m")
    page.goto(Path("m/monitor.html").resolve().as_uri())
    return result


def test_the_first_screen_has_the_live_fault_and_a_command_that_one_click_selects(page):
    result = open_page(page, year(mended_and_live_faults, labels=False), by="day")
    assert_readable_on_a_phone(page)
    top = page.inner_text("#status")
    assert "damaged since 2024-09" in top
    assert "'income'" in top
    assert "2024-02" not in top
    assert page.locator("#next pre").bounding_box()["y"] < 700

    page.click("#next pre")
    assert page.evaluate("getSelection().toString()") == result["status"]["command"]
    assert "ckb fit" not in page.content()

    last_bin = page.locator(".histograms table").first.locator("tr").last
    assert last_bin.locator("td").all_inner_texts() == ["2%", "41%"]
    # Only the seven sound months have an estimate.
    assert page.locator(".chart").first.locator(".by_model circle").count() == 7


def test_a_fall_leads_the_page_and_both_scores_share_a_chart(page):
    open_page(page, year(flipped_from=10), by="day")
    assert "worse since 2024-10" in page.inner_text("#status")
    assert "Keep using" not in page.content()
    assert_readable_on_a_phone(page)

    chart = page.locator(".chart").first
    for series in ("by_model", "by_labels"):
        assert chart.locator(f".{series} .interval").count() == 12
        assert chart.locator(f".{series} .trend").count() == 11
    assert chart.locator(".slanted:visible").all_text_contents() == [
        f"2024-{n:02}" for n in range(1, 13)
    ]


def test_a_batch_is_opened_by_mouse_and_by_keyboard(page):
    open_page(page, year(mended_and_live_faults, labels=False), by="day")
    february, march = page.locator("#batch-1"), page.locator("#batch-2")
    assert not february.is_visible()
    page.get_by_role("link", name="2024-02").click()
    assert "'age' (100% of rows" in february.inner_text()
    page.locator("summary", has_text="2024-03").press("Enter")
    assert march.is_visible()


def test_regions_are_not_joined_and_a_tiny_one_sets_no_peak(page):
    table = customers(1500, 2).drop(columns="label")
    table["site"] = np.where(table.income > 36_000, HOSTILE, "town")
    table.loc[:4, ["site", "value"]] = "island", 2000
    open_page(page, table, by="site", label="value")
    assert_readable_on_a_phone(page)

    chart = page.locator(".chart").first
    assert page.locator(".trend").count() == 0
    assert chart.locator(".by_labels.weak").count() == 1
    assert max(map(float, chart.locator("text:not(.name)").all_text_contents())) <= 150
    assert len({mark.get_attribute("cx") for mark in chart.locator(".by_model circle").all()}) == 3
    assert chart.locator(".baseline:not(.weak) rect").count() == 2
    assert "On average, the predictions of value are" in page.inner_text("body")
    assert HOSTILE in page.inner_text("#batches")
    assert page.title() == "Monitoring later.csv"
