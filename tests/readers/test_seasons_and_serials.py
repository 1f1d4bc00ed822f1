"""Columns that resemble dates: seasons such as 2018-19, and a spreadsheet's counts of days."""

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import InputError
from tests.readers.helpers import read_source, read_target, small_table, write_column

DATES = pd.date_range("2024-01-01", periods=60)
SERIALS = 45292 + np.arange(60) * 7 % 30


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["2018-19", "2019-20"], "category"),
        (["2009-10", "2010-11", "2011-12", "2012-13"], "category"),
        (["2010-11", "2011-12"], "category"),
        (["1999-00"], "category"),
        (["2011-11", "2011-12", "2012-01"], "date"),
        (["2011-12"], "date"),
    ],
)
def test_seasons_are_a_category_and_months_are_dates(values, kind):
    cells = np.repeat(values, 250)
    assert read_source(write_column(cells)).fields[0].kind == kind


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(("source", "target"), [(DATES, SERIALS), (SERIALS, DATES)])
def test_serials_in_one_file_and_dates_in_the_next_are_explained(source, target, suffix):
    for name, cells in {"s": source, "t": target}.items():
        small_table(v=cells).to_csv(f"{name}.csv", index=False)
        small_table(v=cells).to_excel(f"{name}.xlsx", index=False)
    with pytest.raises(InputError, match=r"column 'v'.*serial number.*same format"):
        read_target(f"t.{suffix}", of=read_source(f"s.{suffix}"))


@pytest.mark.parametrize("n_dates", [20, 50])
def test_a_column_that_has_lost_part_of_its_format_is_explained(n_dates):
    cells = [*DATES[:n_dates].astype(str), *SERIALS[n_dates:]]
    with pytest.raises(InputError, match=r"column 'v'.*serial number"):
        read_source(write_column(cells))
