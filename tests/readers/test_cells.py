"""Amounts, dates and categories that are easy to misread give the right value or an error."""

import warnings

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import InputError
from ckb_lightning.core.schema import Field
from tests.readers.helpers import first_column, read_source, read_target, small_table, write_column


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["(12.50)", "3.25", "$(1,000.5)"], [-12.5, 3.25, -1000.5]),
        (["12.50-", "−3", "1 200.5"], [-12.5, -3, 1200.5]),
        (["50%", "0.5", "12.5 %"], [0.5, 0.5, 0.125]),
        (["$5", "7", "-$2"], [5, 7, -2]),
        (pd.to_timedelta([1, 90, 2000], "min"), [60, 5400, 120_000]),
    ],
)
def test_amounts_and_durations(cells, expected):
    assert first_column(read_source(write_column(cells))) == expected


@pytest.mark.parametrize(
    ("in_source", "in_target", "message"),
    [
        (["$5", "$6"], ["€5", "€6"], "'€5' is in another unit than \\$"),
        (["50%", "60%"], [50, 60], "'50' lacks the % sign"),
        ([50, 60], ["50%", "60%"], "'50%' has a % sign"),
        (["2024-01-02 09:00+09:00"] * 2, ["2024-01-02 09:00"], "not in the time zone"),
        (["2024-01-02 09:00 EST", "2024-07-02 09:00 EDT"], ["2024-01-02 06:00 PST"], "time zone"),
    ],
)
@pytest.mark.usefixtures("tiny_tables")
def test_a_target_in_other_units_is_refused(in_source, in_target, message):
    known = read_source(write_column(in_source))
    with pytest.raises(InputError, match=message):
        read_target(write_column(in_target), known)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1/31/55", "31 Jan 29"], {}, ["1955-01-31", "2029-01-31"]),
        (["2024-01-02 6:00 PM", "3/1/24"], {"dayfirst": True}, ["2024-01-02 18:00", "2024-01-03"]),
        (["2024-01-02T09:00+09:00", "2024-01-02T00:00Z"], {}, ["2024-01-02"] * 2),
        (["2024-01-02", "9999-12-31"], {}, ["2024-01-02"] * 2),
        (["2024-01-02", "1900-01-01"], {"missing_values": ["1900-01-01"]}, ["2024-01-02"] * 2),
    ],
)
@pytest.mark.usefixtures("tiny_tables")
def test_dates(cells, options, expected):
    days = [pd.Timestamp(date).timestamp() / 86400 for date in expected]
    assert first_column(read_source(write_column(cells), **options)) == days


@pytest.mark.parametrize(
    ("field", "cells", "expected"),
    [
        (Field("v", "number"), ["50%", "$5", "€6"], [50, 5, 6]),
        (Field("v", "date", parts=["days"]), ["1970-01-02 06:00+09:00", "1970-01-03"], [1.25, 2]),
        (Field("v", "category", categories=["aa"]), ["AA", "Aa", "b"], [1, 1, 0]),
    ],
)
def test_a_field_without_a_unit_ignores_signs_zones_and_case(field, cells, expected):
    domain = read_source(write_column(cells), fields=[field], is_source=False)
    assert first_column(domain) == expected


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (["1", "1", "1", "2-10", "11-100"] * 6, ["1", "11-100", "2-10"]),
        (["250", "250", "401"] * 9 + ["V57", "E888"], ["250", "401", "e888", "v57"]),
        (["AA", "Aa", "aa", "B"] * 6 + ["b"], ["AA", "Aa", "aa", "b"]),
        (["Oslo"] * 20 + ["OSLO", "Rome"], ["oslo", "rome"]),
    ],
)
@pytest.mark.usefixtures("tiny_tables")
def test_levels_and_codes_are_categories(cells, categories):
    domain = read_source(write_column(cells))
    assert domain.fields[0].categories == categories
    assert (domain.rows.array[:, : len(categories)].sum(1) == 1).all()


def test_a_huge_number_is_refused_without_a_warning():
    with warnings.catch_warnings(action="error"), pytest.raises(InputError, match="row 3"):
        read_source(write_column([1, 1e300, 2]))


def test_categories_with_special_lower_cases_match_themselves():
    table = small_table(town=np.resize(["İzmir", "ΑΘΗΝΑΣ", "Oslo"], 60))
    assert (read_source(table).rows.array[:, :3].sum(0) == 20).all()
