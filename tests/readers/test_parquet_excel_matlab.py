"""What is special to Parquet, Excel and MATLAB files."""

import struct
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from ckb_lightning import InputError
from ckb_lightning.core.schema import Field
from ckb_lightning.readers.formats import choose_config, read
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.storage import size_limits
from tests.readers.helpers import first_column, read_source, small_table


@pytest.mark.usefixtures("tiny_tables")
def test_parquet_keeps_its_types_and_its_index():
    table = small_table(
        4,
        wait=pd.to_timedelta([1, 2, 3, 4], "s"),
        price=[Decimal("1.125")] * 4,
        code=pd.Categorical([10115, 80331] * 2),
        meta=[{"size": 7}] * 4,
        vector=[None, *[[1.0]] * 3],
    ).set_index(pd.Index([9, 3, 5, 7], name="customer"))
    table.to_parquet("table.parquet")
    domain = read_source("table.parquet", decimal=",")
    assert dict(zip(domain.columns, domain.rows.array[0], strict=True)) == pytest.approx(
        {"wait": 1, "price": 1.125, "code=10115": 1, "code=80331": 0, "meta.size": 7}
        | {"vector_0": 1, "vector_0 missing": 1, "x": table.x.iloc[0]}
    )
    assert domain.items == ["9", "3", "5", "7"]
    learnt = [Field("customer", "number")]
    target = read_source("table.parquet", fields=learnt, is_source=False)
    assert first_column(target) == [9, 3, 5, 7]


@pytest.mark.usefixtures("tiny_tables")
def test_a_folder_of_parquet_parts_is_one_table():
    small_table(8, year=[2023] * 4 + [2024] * 4).to_parquet("parts", partition_cols=["year"])
    Path("parts/_SUCCESS").touch()
    assert read_source("parts").columns == ["x", "year=2023", "year=2024"]
    assert first_column(read_source("parts")) == pytest.approx(small_table(8).x.tolist())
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
        values = read_source("book.xlsx", decimal=decimal).rows.array
        assert values.tolist() == [[1.125, 0.5, 1], [2.5, 1.5, 1]]


def test_a_matlab_object_is_passed_over():
    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    scipy.io.savemat("a.mat", {"X": np.eye(3), "y": [0, 1, 1]})
    words = b"".join(element(1, word) for word in (b"note", b"MCOS", b"string"))
    with open("a.mat", "ab") as file:
        file.write(element(14, element(6, struct.pack("<II", 17, 0)) + words + element(14, b"")))
    assert read_source("a.mat").rows.array.tolist() == np.eye(3).tolist()


def test_one_hot_labels_in_a_matlab_file_may_lack_the_first_class():
    content = {
        "features": np.arange(12.0).reshape(4, 3),
        "labels": np.eye(3)[[1, 2, 1, 2]],
        "classes": np.array(["ant", "bee", "cat"]),
    }
    scipy.io.savemat("rows.mat", content)
    assert list(read("rows.mat", ReadOptions()).labels) == ["bee", "cat", "bee", "cat"]


def test_the_size_limit_holds_for_any_variable_of_an_old_matlab_file(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_EXPANDED_BYTES", 100_000)
    content = {"labels": np.arange(1000) % 2, "features": scipy.sparse.eye(1000, format="csc")}
    scipy.io.savemat("rows.mat", content, format="4")
    with pytest.raises(InputError, match="past the limit"):
        read("rows.mat", ReadOptions())
