"""Which columns count as ids, whatever the order of the rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import AdaptiveRegressor, InputError, PairedDataModule
from ckb_lightning.readers.formats import choose_config
from ckb_lightning.readers.options import ReadOptions
from tests.readers.helpers import read_source, small_table


def distinct(low, high, count):
    """Return sorted whole numbers that all differ."""
    return np.sort(np.random.default_rng(0).choice(np.arange(low, high), count, replace=False))


def widths_in_every_form(cells):
    """Return how many columns are kept of a table and an array with these cells, in any order."""
    table = small_table(len(cells), v=cells)
    widths = set()
    for rows in (table, table[::-1], table.sample(frac=1, random_state=0)):
        array = rows[["v", "x"]].to_numpy(), rows.label.to_numpy()
        widths |= {read_source(data).rows.shape[0] for data in (rows, array)}
    return widths


@pytest.mark.parametrize("count", [30, 300, 3000])
def test_incomes_that_all_differ_are_kept(count):
    assert widths_in_every_form(distinct(15_000, 150_000, count)) == {2}


@pytest.mark.parametrize(
    "cells",
    [
        np.arange(30),
        np.arange(-100, 100, dtype=np.int8),
        np.arange(100) * 50 + 7,
        distinct(0, 3000, 300),
        np.r_[2_023_000:2_023_100, 2_024_000:2_024_100],
    ],
    ids=["short", "bytes", "in steps", "with gaps", "with a leap"],
)
def test_a_running_number_is_left_out(cells):
    assert widths_in_every_form(cells) == {1}


@pytest.mark.parametrize("start", [0, 10**12])
def test_sparse_whole_numbers_that_separate_the_classes_are_asked_about(start):
    table = small_table(200, case=start + distinct(0, 10**6, 200), shop=["u", "v"] * 100)
    table = table.assign(label=np.repeat(["a", "b"], 100)).sample(frac=1, random_state=0)
    with pytest.raises(InputError, match=r"from case.*exclude_columns.*measurement.*allow_leakage"):
        read_source(table)
    assert "case" in read_source(table, allow_leakage=True).columns


def test_a_whole_measurement_that_repeats_and_separates_the_classes_is_kept():
    table = small_table(200, age=np.arange(200) // 4).assign(label=np.repeat(["a", "b"], 100))
    with pytest.warns(UserWarning, match="read off from age"):
        assert "age" in read_source(table).columns


def test_a_text_beside_a_shuffled_running_number_is_read_as_a_text():
    numbers = np.random.default_rng(0).permutation(5000)
    texts = [f"this is what reader {number} had to say of the book" for number in numbers]
    small_table(5000, no=numbers, review=texts).drop(columns="x").to_csv("table.csv", index=False)
    assert read_source("table.csv").rows.kind == "texts"
    assert choose_config("table.csv", ReadOptions()) == "texts"


def test_a_column_that_may_be_a_rank_is_left_out_with_a_warning():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"rank": rng.permutation(300), "x": rng.normal(size=300)})
    with pytest.warns(UserWarning, match=r"'rank' .* is left out.*numeric_columns"):
        PairedDataModule((table, table.x > 0), table + 1).setup()


def dose_table(doses):
    rng = np.random.default_rng(0)
    response = np.sin(np.arange(len(doses)) / 30) + 0.1 * rng.normal(size=len(doses))
    return pd.DataFrame({"dose": doses, "x": rng.normal(size=len(doses))}), response


@pytest.mark.parametrize("doses", [5 * np.arange(200), np.arange(1800, 2000)])
def test_a_running_number_that_a_value_follows_is_asked_about_and_can_be_kept(doses):
    table, response = dose_table(doses)
    with pytest.raises(InputError, match=r"'dose'.*numeric_columns.*exclude_columns"):
        AdaptiveRegressor().fit(table, response)
    model = AdaptiveRegressor(numeric_columns=["dose"], random_state=0).fit(table, response)
    assert model.score(table, response) > 0.9


def test_plain_row_numbers_are_left_out_though_the_values_follow_them():
    model = AdaptiveRegressor().fit(*dose_table(np.arange(200)))
    assert model.predictor_.schema.columns == ["x"]


@pytest.mark.parametrize(
    ("style", "second_line"),
    [({}, "   \n"), ({"sep": ";"}, ""), ({"sep": ";", "decimal": ","}, "")],
)
def test_an_id_is_left_out_however_the_file_was_saved(style, second_line):
    table = small_table(60, no=np.arange(60))[["no", "x", "label"]]
    header, first, *rest = table.to_csv(index=False, **style).splitlines(keepends=True)
    Path("table.csv").write_text("".join([header, first, second_line, *rest]))
    assert read_source("table.csv").columns == ["x"]
