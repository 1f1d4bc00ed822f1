"""Columns that would mislead a model: ids, leaks of the label, and outliers."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from ckb_lightning import InputError
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.core.tasks import CLASSIFICATION, task_named
from ckb_lightning.readers.outliers import find_outliers
from ckb_lightning.readers.schemas import input_schema
from tests.readers.helpers import NOISE, read_source, read_target, small_table, write_column


def test_a_column_of_very_many_rare_levels_is_dropped():
    with pytest.warns(InputWarning, match="'shop'.*too many different texts"):
        shops = [f"s{row // 3}" for row in range(12_000)]
        assert read_source(small_table(12_000, shop=shops)).columns == ["x"]


def test_ids_and_a_saved_index_are_left_out_and_other_whole_numbers_are_not():
    shuffled = np.random.default_rng(0).permutation(60)
    small_table(instant=np.arange(60) * 3, user_id=shuffled, area=shuffled**2).to_csv("table.csv")
    for data in ("table.csv", pd.read_csv("table.csv")):
        domain = read_source(data)
        assert domain.columns == ["area", "x"]
        assert domain.items is None
        with warnings.catch_warnings(action="error"):
            assert len(read_target(data, domain)) == 60


def test_the_id_column_names_the_rows():
    domain = read_source(write_column(["007", "8", "a\nb"]), id_column="V")
    assert domain.items == ["007", "8", "a\nb"]
    assert domain.columns == ["x"]
    assert read_target(write_column([5, 4]), domain, id_column="v").items == ["5", "4"]
    for cells, message in (([1, 2, 1], "row 4.*earlier row"), ([1, None], "row 3.*is missing")):
        with pytest.raises(InputError, match=message):
            read_source(write_column(cells), id_column="v")
    with pytest.raises(InputError, match=r"no column 'key'.*id_column"):
        read_source(small_table(), id_column="key")


@pytest.mark.parametrize(
    ("table", "regression"),
    [
        (small_table(leak=["u", "v", "w", "v"] * 15), False),
        (small_table(leak=[3, 8] * 30), False),
        (small_table(leak=NOISE * ([0, 1] * 30)), False),
        (small_table(leak=NOISE * ([np.nan, 1] * 30)), False),
        (small_table(leak=NOISE).assign(label=100 * NOISE + 3), True),
        (small_table(leak=NOISE).assign(label=NOISE + small_table().x), True),
    ],
)
def test_a_leak_is_refused_unless_it_is_allowed(table, regression):
    task = task_named("regression" if regression else None)
    for data in (table, (table.drop(columns="label"), table.label.to_numpy())):
        with pytest.raises(InputError, match=r"from leak.*allow_leakage=True"):
            read_source(data, task=task)
        assert read_source(data, task=task, allow_leakage=True).fields[0].name == "leak"


def test_a_column_that_only_predicts_well_is_no_leak():
    iris = load_iris(as_frame=True).frame.rename(columns={"target": "label"})
    assert len(read_source(iris).columns) == 4
    for table in (iris[:100], small_table(far=NOISE + np.resize([0, 50], 60))):
        with pytest.warns(InputWarning, match="read off"):
            assert len(read_source(table).columns) == table.shape[1] - 1


@pytest.mark.usefixtures("tiny_tables")
def test_a_label_that_is_left_among_the_inputs_is_refused():
    with pytest.raises(InputError, match="read off from label"):
        read_source((small_table(6), small_table(6).label))


def test_heavy_rain_is_not_wild_and_a_code_for_missing_is():
    rain = np.r_[np.zeros(930), np.geomspace(0.01, 0.4, 68), 0.65, 9999]
    domain = read_source(small_table(1000, rain=rain))
    assert list(find_outliers(domain, input_schema(domain, CLASSIFICATION), is_source=True)) == [
        999
    ]
