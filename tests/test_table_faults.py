"""Tables that are easy to misread. Each gives the right value, or an error that names the cause."""

import struct
import warnings
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from sklearn.datasets import load_iris

from ckb_lightning import InputError, PairedDataModule, from_config
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.core.schema import Field
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, task_named
from ckb_lightning.readers import labels as labelling
from ckb_lightning.readers.formats import choose_config, read
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.outliers import find_outliers
from ckb_lightning.readers.schemas import infer_schema, input_schema
from tests.helpers import column


def frame(count=60, **columns):
    noise = np.random.default_rng(0).normal(size=count).round(3)
    return pd.DataFrame({**columns, "x": noise, "label": np.resize(["a", "b"], count)})


def saved(cells, name="table.csv"):
    """A file whose first column, 'v', has these cells."""
    frame(len(cells), v=cells).to_csv(name, index=False)
    return name


def source(data, **options):
    return read(data, ReadOptions(**options))


def target(data, of, **options):
    return read(data, ReadOptions(**options).for_model(input_schema(of, CLASSIFICATION)))


def first(domain):
    """The first column's numbers, or its dates as days."""
    return (domain.rows.array[:, 0].astype(float) + domain.fields[0].offset).tolist()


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
    assert first(source(saved(cells))) == expected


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
    known = source(saved(in_source))
    with pytest.raises(InputError, match=message):
        target(saved(in_target), known)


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
    assert first(source(saved(cells), **options)) == days


@pytest.mark.parametrize(
    ("field", "cells", "expected"),
    [
        (Field("v", "number"), ["50%", "$5", "€6"], [50, 5, 6]),
        (Field("v", "date", parts=["days"]), ["1970-01-02 06:00+09:00", "1970-01-03"], [1.25, 2]),
        (Field("v", "category", categories=["aa"]), ["AA", "Aa", "b"], [1, 1, 0]),
    ],
)
def test_a_field_without_a_unit_ignores_signs_zones_and_case(field, cells, expected):
    assert first(source(saved(cells), fields=[field], is_source=False)) == expected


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
    domain = source(saved(cells))
    assert domain.fields[0].categories == categories
    assert (domain.rows.array[:, : len(categories)].sum(1) == 1).all()


def test_a_column_of_very_many_rare_levels_is_dropped():
    with pytest.warns(InputWarning, match="'shop'.*too many different texts"):
        assert source(frame(12_000, shop=[f"s{n // 3}" for n in range(12_000)])).columns == ["x"]


def test_a_huge_number_is_refused_without_a_warning():
    with warnings.catch_warnings(action="error"), pytest.raises(InputError, match="row 3"):
        source(saved([1, 1e300, 2]))


@pytest.mark.usefixtures("tiny_tables")
def test_parquet_keeps_its_types_and_its_index():
    table = frame(
        4,
        wait=pd.to_timedelta([1, 2, 3, 4], "s"),
        price=[Decimal("1.125")] * 4,
        code=pd.Categorical([10115, 80331] * 2),
        meta=[{"size": 7}] * 4,
        vector=[None, *[[1.0]] * 3],
    ).set_index(pd.Index([9, 3, 5, 7], name="customer"))
    table.to_parquet("table.parquet")
    domain = source("table.parquet", decimal=",")
    assert dict(zip(domain.columns, domain.rows.array[0], strict=True)) == pytest.approx(
        {"wait": 1, "price": 1.125, "code=10115": 1, "code=80331": 0, "meta.size": 7}
        | {"vector_0": 1, "vector_0 missing": 1, "x": table.x.iloc[0]}
    )
    assert domain.items == ["9", "3", "5", "7"]
    learnt = [Field("customer", "number")]
    assert first(source("table.parquet", fields=learnt, is_source=False)) == [9, 3, 5, 7]


@pytest.mark.usefixtures("tiny_tables")
def test_a_folder_of_parquet_parts_is_one_table():
    frame(8, year=[2023] * 4 + [2024] * 4).to_parquet("parts", partition_cols=["year"])
    Path("parts/_SUCCESS").touch()
    assert source("parts").columns == ["x", "year=2023", "year=2024"]
    assert first(source("parts")) == pytest.approx(frame(8).x.tolist())
    assert choose_config("parts", ReadOptions()) == "features"


@pytest.mark.usefixtures("tiny_tables")
def test_a_workbook_keeps_its_numbers_and_merged_cells_and_skips_hidden_sheets():
    book = openpyxl.Workbook()
    for row in (["a", "b", "zone", "label"], [1.125, "0,5", "north", "x"], [2.5, "1,5", None, "y"]):
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.create_sheet("old", 0).sheet_state = "hidden"
    book.active = 1
    book.save("book.xlsx")
    for decimal in (None, ","):
        found = source("book.xlsx", decimal=decimal).rows.array
        assert found.tolist() == [[1.125, 0.5, 1], [2.5, 1.5, 1]]


@pytest.mark.usefixtures("tiny_tables")
def test_rows_that_start_with_a_hash_are_kept_and_comments_are_not():
    rows = '# Made today\nname,label\nu,a\n# 3 rush,b\n# A comment\n"v\n# w",a\n###,b\n'
    Path("table.csv").write_text(rows)
    domain = source("table.csv")
    assert domain.fields[0].categories == ["# 3 rush", "###", "u", "v\n# w"]
    assert [domain.item(row) for row in range(len(domain))] == list("0123")


def test_a_matlab_object_is_passed_over():
    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    scipy.io.savemat("a.mat", {"X": np.eye(3), "y": [0, 1, 1]})
    words = b"".join(element(1, word) for word in (b"note", b"MCOS", b"string"))
    with open("a.mat", "ab") as file:
        file.write(element(14, element(6, struct.pack("<II", 17, 0)) + words + element(14, b"")))
    assert source("a.mat").rows.array.tolist() == np.eye(3).tolist()


def test_ids_and_a_saved_index_are_left_out_and_other_whole_numbers_are_not():
    shuffled = np.random.default_rng(0).permutation(60)
    frame(instant=np.arange(60) * 3, user_id=shuffled, index=shuffled * 7).to_csv("table.csv")
    for data in ("table.csv", pd.read_csv("table.csv")):
        assert (domain := source(data)).columns == ["index", "x"] and domain.items is None
        with warnings.catch_warnings(action="error"):
            assert len(target(data, domain)) == 60


def test_the_id_column_names_the_rows():
    domain = source(saved(["007", "8", "a\nb"]), id_column="V")
    assert domain.items == ["007", "8", "a\nb"] and domain.columns == ["x"]
    assert target(saved([5, 4]), domain, id_column="v").items == ["5", "4"]
    for cells, message in (([1, 2, 1], "row 4.*earlier row"), ([1, None], "row 3.*is missing")):
        with pytest.raises(InputError, match=message):
            source(saved(cells), id_column="v")
    with pytest.raises(InputError, match=r"no column 'key'.*id_column"):
        source(frame(), id_column="key")


X, Z = frame().x, np.random.default_rng(1).normal(size=60)


@pytest.mark.parametrize(
    ("table", "regression"),
    [
        (frame(leak=["u", "v", "w", "v"] * 15), False),
        (frame(leak=[3, 8] * 30), False),
        (frame(leak=Z * ([0, 1] * 30)), False),
        (frame(leak=Z * ([np.nan, 1] * 30)), False),
        (frame(leak=Z).assign(label=100 * Z + 3), True),
        (frame(leak=Z).assign(label=Z + X), True),
    ],
)
def test_a_leak_is_refused_unless_it_is_allowed(table, regression):
    for data in (table, (table.drop(columns="label"), table.label.to_numpy())):
        with pytest.raises(InputError, match=r"from leak.*allow_leakage=True"):
            source(data, task=task_named("regression" if regression else None))
        assert (
            source(data, task=task_named("regression" if regression else None), allow_leakage=True)
            .fields[0]
            .name
            == "leak"
        )


def test_a_column_that_only_predicts_well_is_no_leak():
    iris = load_iris(as_frame=True).frame.rename(columns={"target": "label"})
    assert len(source(iris).columns) == 4
    for table in (iris[:100], frame(far=Z + np.resize([0, 50], 60))):
        with pytest.warns(InputWarning, match="read off"):
            assert len(source(table).columns) == table.shape[1] - 1


@pytest.mark.usefixtures("tiny_tables")
def test_a_label_that_is_left_among_the_inputs_is_refused():
    with pytest.raises(InputError, match="read off from label"):
        source((frame(6), frame(6).label))


@pytest.mark.parametrize("missing_values", [None, ["-999"]])
def test_a_code_for_missing_is_no_regression_label(missing_values):
    table = frame().assign(label=np.where(np.isin(range(60), [5, 50]), -999, Z))
    options = {"task": REGRESSION, "missing_values": missing_values}
    for data in (table, (table[["x"]].to_numpy(), table.label.to_numpy())):
        with pytest.raises(InputError, match=r"-999 of row\(s\) 5, 50"):
            source(data, **options)
        unscored = np.isnan(source(data, is_source=False, **options).labels)
        assert np.flatnonzero(unscored).tolist() == [5, 50]
    assert source(table, task=REGRESSION, missing_values=[]).labels.min() == -999


def test_minus_one_is_no_class_unless_it_is_said_to_be():
    inputs, marked = np.eye(4), np.array([0, 1, 2, -1])
    with pytest.raises(InputError, match=r"label -1 beside 0, 1, 2.*missing_values"):
        source((inputs, marked))
    assert source((inputs, marked), missing_values=[]).labels[3] == "-1"
    assert list(source((inputs, [-1, 1, 1, -1])).labels) == ["-1", "1", "1", "-1"]
    schema = infer_schema(source((inputs, marked % 3)), CLASSIFICATION).extended([], unknown=True)
    found = labelling.encode_labels(
        source((inputs, [0, 7, 2, -1]), is_source=False), schema, strict=False
    )
    assert found.tolist() == [0, schema.unknown_index, 2, labelling.UNLABELLED]


def test_labels_that_all_differ_ask_for_regression():
    with pytest.raises(InputError, match="AdaptiveRegressor or CKBRegressor"):
        infer_schema(source(frame().assign(label=np.arange(60))), CLASSIFICATION)
    assert (
        len(
            infer_schema(source(frame(90).assign(label=np.arange(90) % 30)), CLASSIFICATION).outputs
        )
        == 30
    )


def test_a_pair_needs_the_same_index():
    inputs, labels = frame()[["x"]].sort_values("x"), frame().label
    with pytest.raises(InputError, match=r"labels.loc\[inputs.index\]"):
        source((inputs, labels))
    domain = source((inputs, labels.loc[inputs.index]))
    assert domain.items == list(map(str, inputs.index))
    assert list(domain.labels) == list(labels[inputs.index])
    assert source((inputs.set_axis(range(100, 160)), labels)).labels[1] == "b"


def test_regression_outputs_are_matched_by_name():
    outputs = pd.DataFrame({"width": [1.0, 2] * 2, "height": [30.0, 40] * 2})
    usual, other = (np.eye(4), outputs), (np.eye(4), outputs[["height", "width"]])
    data = PairedDataModule([usual, other], other, task="regression")
    assert data.schema.outputs == ["width", "height"]
    assert data.domain("source").labels.tolist() == [[1, 30], [2, 40]] * 4
    assert data.split("target").labels.tolist() == [[1, 30], [2, 40]] * 2


@pytest.mark.usefixtures("tiny_tables")
def test_rows_of_a_table_in_every_form():
    known, row = source(frame(6, town=list("uvw") * 2)), {"x": 1.5, "town": "v"}
    for data in (row, [row], pd.Series(row), {"x": [1.5], "town": ["v"]}):
        assert target(data, known).rows.array.tolist() == [[0, 1, 0, 1.5]]
    assert target(pd.DataFrame([row] * 2, ["p", "q"]), known).items == ["p", "q"]
    assert target(pd.DataFrame([row] * 2, [7, 7]), known).items is None
    for data in (pd.DataFrame([row])[:0], pd.DataFrame(), []):
        assert target(data, known).rows.array.shape == (0, 4)
    with pytest.raises(InputError, match="has no rows"):
        source(frame()[:0])


def test_a_lone_column_of_free_text_is_read_as_texts():
    texts = [f"Review {number} says:\n# good, or bad" for number in range(40)]
    table = frame(40, id=range(40), review=texts).drop(columns="x")
    table.to_csv("table.csv", index=False)
    for data in ("table.csv", table):
        assert choose_config(data, ReadOptions()) == "texts" and source(data).rows.texts == texts
    assert target(pd.Series(["new"]), source(table)).rows.texts == ["new"]
    assert choose_config(table.assign(review="New York City"), ReadOptions()) == "features"


def test_an_item_with_a_line_break_stays_one_row():
    items = [f"a{mark}{row}" for row, mark in enumerate("\r\n" * 15)]
    table = frame()
    short = {"max_steps": 2}
    run = from_config(
        "method/source_only",
        source=table,
        target=frame(30).set_axis(items).assign(x=np.linspace(-1, 1, 30)),
        trainer=short,
        pictures=False,
    ).fit()
    assert column(run.folder / "predictions.csv", "item") == items


def test_categories_with_special_lower_cases_match_themselves():
    table = frame(town=np.resize(["İzmir", "ΑΘΗΝΑΣ", "Oslo"], 60))
    assert (source(table).rows.array[:, :3].sum(0) == 20).all()


def test_heavy_rain_is_not_wild_and_a_code_for_missing_is():
    rain = np.r_[np.zeros(930), np.geomspace(0.01, 0.4, 68), 0.65, 9999]
    domain = source(frame(1000, rain=rain))
    assert list(find_outliers(domain, input_schema(domain, CLASSIFICATION), is_source=True)) == [
        999
    ]
