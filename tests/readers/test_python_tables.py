"""Tables and single rows that come as Python objects."""

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import InputError, from_config
from ckb_lightning.readers.formats import choose_config
from ckb_lightning.readers.options import ReadOptions
from tests.helpers import column
from tests.readers.helpers import read_source, read_target, small_table


@pytest.mark.usefixtures("tiny_tables")
def test_rows_of_a_table_in_every_form():
    known = read_source(small_table(6, town=list("uvw") * 2))
    row = {"x": 1.5, "town": "v"}
    for data in (row, [row], pd.Series(row), {"x": [1.5], "town": ["v"]}):
        assert read_target(data, known).rows.array.tolist() == [[0, 1, 0, 1.5]]
    assert read_target(pd.DataFrame([row] * 2, ["p", "q"]), known).items == ["p", "q"]
    assert read_target(pd.DataFrame([row] * 2, [7, 7]), known).items is None
    for data in (pd.DataFrame([row])[:0], pd.DataFrame(), []):
        assert read_target(data, known).rows.array.shape == (0, 4)
    with pytest.raises(InputError, match="has no rows"):
        read_source(small_table()[:0])


def test_a_lone_column_of_free_text_is_read_as_texts():
    texts = [f"Review {number} says:\n# good, or bad" for number in range(40)]
    table = small_table(40, id=range(40), review=texts).drop(columns="x")
    table.to_csv("table.csv", index=False)
    for data in ("table.csv", table):
        assert choose_config(data, ReadOptions()) == "texts"
        assert read_source(data).rows.texts == texts
    assert read_target(pd.Series(["new"]), read_source(table)).rows.texts == ["new"]
    assert choose_config(table.assign(review="New York City"), ReadOptions()) == "features"


def test_an_item_with_a_line_break_stays_one_row():
    items = [f"a{mark}{row}" for row, mark in enumerate("\r\n" * 15)]
    table = small_table()
    short = {"max_steps": 2}
    run = from_config(
        "method/source_only",
        source=table,
        target=small_table(30).set_axis(items).assign(x=np.linspace(-1, 1, 30)),
        trainer=short,
        pictures=False,
    ).fit()
    assert column(run.folder / "predictions.csv", "item") == items
