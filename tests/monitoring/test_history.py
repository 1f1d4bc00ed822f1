"""Appending to a history: nothing is lost, and the batches keep their order."""

import calendar
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from ckb_lightning import InputError, Predictor, monitor
from ckb_lightning.monitoring import report
from tests.monitoring.helpers import customers, in_cents, inputs, predictor

pytestmark = pytest.mark.filterwarnings("ignore::ckb_lightning.core.errors.InputWarning")


def rows(seed, month=None, count=300):
    return customers(count, seed, month).drop(columns="value")


def append(table, name="today.csv", model=None, **arguments):
    table.to_csv(name, index=False)
    return monitor(model or predictor(), name, output="m", append=True, **arguments)["batches"]


def names(batches):
    return [batch["name"] for batch in batches]


def test_two_appends_at_once_are_both_kept(monkeypatch):
    predictor()
    both_have_read = threading.Barrier(2)
    make_entries = report._make_entries

    def wait_for_the_other(*arguments):
        both_have_read.wait(timeout=60)
        return make_entries(*arguments)

    monkeypatch.setattr(report, "_make_entries", wait_for_the_other)
    with ThreadPoolExecutor() as pool:
        list(pool.map(append, [rows(2), rows(3)], ["north.csv", "south.csv"]))
    batches = json.loads(Path("m/monitor.json").read_text())["batches"]
    assert sorted(names(batches)) == ["north.csv", "south.csv"]


def test_late_labels_join_their_batch_and_outlast_a_call_without_them():
    append(inputs(rows(2)))
    (labelled,) = append(rows(2).iloc[::-1])
    (again,) = append(inputs(rows(2)))
    assert labelled["labelled"] == 300
    assert again == labelled
    with pytest.raises(InputError, match="Add --append"):
        monitor(predictor(), "today.csv", output="m")


def test_fewer_other_labels_are_kept_beside_the_many():
    append(rows(2))
    (batch,) = append(rows(2).assign(label=lambda x: x.label.where(x.index < 50)))
    assert [batch["labelled"], batch["replaced"][0]["labelled"]] == [300, 50]


@pytest.mark.parametrize("by", [None, "day"])
def test_a_corrected_batch_replaces_the_first_which_is_kept_within_it(by):
    (first,) = append(in_cents(rows(2, month=3)), by=by)
    (batch,) = append(inputs(rows(2, month=3)), by=by)
    assert not batch["damaged"]
    assert batch["replaced"] == [first | {"new": False}]


def test_a_month_replaces_its_first_days():
    month = rows(2, month=3)
    append(month[month.day < "2024-03-10"], by="day")
    (batch,) = append(month, by="day")
    assert batch["rows"] == 300


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        (None, ["today.csv", "today.csv (2)"]),
        ("day", ["2024-03", "2024-03 (2)"]),
        ("shop", ["high street", "high street (2)"]),
    ],
)
def test_other_rows_under_the_same_name_are_added(by, expected):
    for day in (1, 2):
        table = rows(day).assign(day=pd.Timestamp(2024, 3, day), shop="high street")
        batches = append(table, by=by)
    assert names(batches) == expected


def test_another_model_or_threshold_cannot_join_a_history():
    append(rows(2))
    predictor().save("model.ckpt")
    assert len(append(rows(3), model="model.ckpt")) == 2

    other = Predictor.load("model.ckpt")
    other.decide_by(threshold=0.8)
    for model in (other, predictor("value")):
        with pytest.raises(InputError, match="another model"):
            append(inputs(rows(4)), model=model)


@pytest.mark.parametrize(
    "in_order",
    [
        ["january.csv", "february.csv", "march.csv"],
        ["nov.csv", "dec.csv", "jan.csv"],
        ["sales_2023-12-31.csv", "sales_2024-01-02.csv", "sales_2024-01-10.csv"],
        ["Dec 2023.csv", "April 2024.csv", "March 2025.csv"],
    ],
)
def test_files_that_name_their_times_are_sorted_by_them(in_order):
    for seed in (2, 0, 1):
        batches = append(rows(seed, count=30), in_order[seed])
    assert names(batches) == in_order


def test_other_files_stay_in_the_order_of_the_calls():
    for seed, name in enumerate(["zulu.csv", "alpha.csv"]):
        batches = append(rows(seed, count=30), name)
    assert names(batches) == ["zulu.csv", "alpha.csv"]


@pytest.mark.parametrize(
    ("column", "values", "is_in_time"),
    [
        ("sold", ["January", "February", "March", "April"], True),
        ("week", ["8", "9", "10", "11"], True),
        ("shop", ["8", "9", "10", "11"], False),
        ("manager", ["Ann", "April", "Bo", "June"], False),
    ],
)
def test_a_columns_values_are_in_time_only_if_they_name_times(column, values, is_in_time):
    result = monitor(predictor(), rows(2).assign(**{column: values[::-1] * 75}), by=column)
    assert names(result["batches"]) == values
    assert (result["status"]["since"] is not None) == is_in_time


def status():
    return json.loads(Path("m/monitor.json").read_text())["status"]


def test_a_late_row_does_not_replace_its_month():
    append(rows(2, month=3), by="day")
    batches = append(pd.concat([rows(3, month=3, count=1), rows(4, month=4)]), by="day")
    assert [batch["rows"] for batch in batches] == [300, 1, 300]


def test_earlier_days_that_come_late_are_not_the_present():
    append(in_cents(inputs(rows(2))).assign(day=pd.Timestamp(2024, 3, 25)), by="day")
    append(rows(3).assign(day=pd.Timestamp(2024, 3, 5)), by="day")
    assert status()["state"] == "damaged"


@pytest.mark.parametrize("months", [[11, 12, 1], [*calendar.month_name[1:], "January"]])
def test_months_with_no_year_go_on_into_the_next(months):
    for seed, month in enumerate(months, 2):
        batches = append(rows(seed, count=40).assign(month=month), by="month")
    assert [batch["origin"]["value"] for batch in batches] == list(map(str, months))
    assert batches[-1]["new"]


def test_tiny_batches_are_not_taken_for_each_other():
    for seed in range(2, 10):
        batches = append(inputs(rows(seed, count=4)))
    assert len(batches) == 8


def test_a_call_whose_dates_are_all_blank_is_judged_and_kept():
    append(rows(2, month=3), by="day")
    for seed in (3, 4):
        batches = append(in_cents(rows(seed)).assign(day=None), by="day")
    assert status()["state"] == "damaged"
    assert len(batches) == 3


def test_a_call_by_region_does_not_hide_a_later_fall():
    for seed in (2, 3):
        append(rows(seed, count=2000))
    append(rows(4), by="region")
    append(customers(2000, 5, flipped=0.1).drop(columns="value"))
    assert "accuracy fell" in status()["cause"][0]


def test_a_history_that_lacks_a_key_is_refused_and_left_alone():
    append(rows(2))
    stored = json.loads(Path("m/monitor.json").read_text())
    del stored["batches"][0]["issues"]
    Path("m/monitor.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="is damaged"):
        append(rows(3))
    assert json.loads(Path("m/monitor.json").read_text()) == stored


def test_a_month_that_came_in_parts_is_counted_once_when_it_comes_whole():
    month = rows(2, month=1, count=900)
    for _, part in month.groupby(month.day.dt.day // 10):
        append(part, by="day")
    (batch,) = append(month, by="day")
    assert batch["labelled"] == sum(part["labelled"] for part in batch["replaced"]) == 900


def test_an_unlabelled_extract_does_not_erase_a_fall():
    april = customers(400, 3, month=4, flipped=0.3).drop(columns="value")
    append(pd.concat([rows(2, month=3), april]), by="day")
    append(inputs(april[april.day >= "2024-04-10"]), by="day")
    assert (status()["state"], status()["since"]) == ("fallen", "2024-04")


def test_snapshots_of_the_same_customers_build_a_history():
    for seed in (3, 4, 5):
        snapshot = rows(2).assign(temperature=rows(seed).temperature)
        batches = append(in_cents(snapshot) if seed == 4 else snapshot)
    assert [bool(batch["damaged"]) for batch in batches] == [False, True, False]
