"""Reading only some rows of a target's table."""

import pytest

from ckb_lightning import InputError, PairedDataModule
from tests.monitoring.helpers import customers


def items(target, column, values):
    source = customers(100, 0).drop(columns="value")
    data = PairedDataModule(source, target, filter_column=column, filter_values=values)
    assert len(data.domain("source")) == 100
    domain = data.domain("target")
    return [int(domain.item_name(row)) for row in range(len(domain))]


@pytest.mark.parametrize(
    ("column", "values", "query"),
    [
        ("Region", ["north", "east"], "region != 'south'"),
        ("age", 30, "age == 30"),
        ("day", ["2023-02", "2023-Q4"], "day.dt.month in [2, 10, 11, 12]"),
    ],
)
def test_the_kept_rows_keep_their_numbers_in_the_file(column, values, query):
    target = customers(300, 1).drop(columns="value")
    target.to_csv("t.csv", index=False)
    assert items("t.csv", column, values) == target.query(query).index.tolist()


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("region", "west", "No row .* has west .* east, north, south"),
        ("regoin", "north", "did you mean 'region'"),
        ("region", None, "Give both"),
    ],
)
def test_a_filter_that_cannot_be_met_is_refused(column, values, message):
    with pytest.raises(InputError, match=message):
        items(customers(300, 1).drop(columns="value"), column, values)
