"""Delimited text, as spreadsheets and people write it."""

from pathlib import Path

import pandas as pd
import pytest

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions
from tests.readers.helpers import read_source

CLEAN = "größe,fixed acid,kind\n1.5,-0.25,rosé\n1200.75,3,red\n0.5,1e-3,rosé\n"
VALUES = [[1.5, -0.25], [1200.75, 3], [0.5, 1e-3]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN.encode(),
    "bom, crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "windows": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "decimal commas": GERMAN.encode(),
    "thousands": GERMAN.replace("1200", "1.200").encode(),
    "quoted decimal commas": "".join(
        '"' + line.replace(";", '","') + '"\n' for line in GERMAN.splitlines()
    ).encode(),
    "sep line": f"sep=;\n{GERMAN}".encode(),
    "title": f"Wines, 2024\n\n{CLEAN}".encode(),
    "padded title": f"Wines;;\n;;\n{GERMAN};;\n;;\n".encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n").encode(),
    "trailing delimiter": CLEAN.replace("\n", ",\n").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "comments": f"# Made by hand, twice, today\n{CLEAN}# The end, at last\n".encode(),
    "tabs and thousands": GERMAN.replace(";", "\t").replace("1200", "1.200").encode(),
    "saved index": "".join(f"{i or ''},{x}\n" for i, x in enumerate(CLEAN.splitlines())).encode(),
}


OPTIONS = ReadOptions(label_columns=["kind"])


def table(text, name="table.csv"):
    """Write a text to a file, and return the file's name."""
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize("form", SAVED)
def test_spreadsheet_forms_give_the_same_table(form):
    Path("saved.csv").write_bytes(SAVED[form])
    data = PairedDataModule(table(CLEAN), "saved.csv", label_column="kind")
    for domain in (read("saved.csv", OPTIONS), data.domain("target")):
        assert domain.columns == ["größe", "fixed acid"]
        assert domain.rows.array.tolist() == VALUES
        assert list(domain.labels) == ["rosé", "red", "rosé"]


def test_parquet_gives_the_same_table():
    pd.read_csv(table(CLEAN)).set_axis([5, 3, 9]).to_parquet("table.parquet")
    domain = read("table.parquet", OPTIONS)
    assert domain.rows.array.tolist() == VALUES
    assert list(domain.labels) == ["rosé", "red", "rosé"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n" + CLEAN.replace(",3,", ",3o,"), "row 4, column 'fixed acid': '3o' is not"),
        (CLEAN.replace("red", "#N/A"), "row 3, column 'kind'.*If '#N/A' is a class"),
        ('a,kind\n1,"x\n2,y\n3,x"\n4,y\n', "row 2: a quote opens"),
        ("a,kind\n1/2/24,x\n3/4/24,y\n", "'1/2/24' could have the day.*dayfirst=True"),
        ("a,kind\n2024-01-02,x\n2024-01-03,x\n2024-13-45,y\n", "row 4.*not a usable date"),
        (CLEAN.replace("red", ""), "row 3, column 'kind': the label is missing"),
        (CLEAN.replace("3,", "3,4,"), "row 3 has a value in column 4"),
        (CLEAN.replace("kind", "kinds"), r"no column 'kind' \(did you mean 'kinds'"),
        (CLEAN.replace("größe", "fixed acid"), "two columns named 'fixed acid'"),
        ("a;b;kind\n1,234;2;x\n3;4;y\n", "'1,234' could be a decimal.*mark with decimal"),
        ("kind,a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "row 4 is a 'Total' row"),
        ("a,b,kind\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_bad_tables_name_the_place(text, message):
    with pytest.raises(InputError, match=message):
        read(table(text), OPTIONS)


@pytest.mark.parametrize(("mark", "value"), [(",", 1.234), (".", 1234)])
def test_decimal_mark_settles_a_doubt(mark, value):
    options = ReadOptions(label_columns=["kind"], decimal=mark)
    assert read(table("a;b;kind\n1,234;2;x\n3;4;y\n"), options).rows.array[0, 0] == value


def test_columns_match_by_name_and_scaling_comes_from_the_source():
    source = table("id,a,b,y\nA1,1,500,10\nA2,3,500,2\n", "s.csv")
    target = table("B,note,a,y\n7,hello,6,2.0\n", "t.csv")
    data = PairedDataModule(source, target, label_column="y", exclude_columns="id")
    with pytest.warns(InputWarning, match="source lacks: note"):
        data.setup()
    assert data.schema.mean == [2, 500]
    assert data.schema.std == [1, 1]
    assert data.schema.outputs == ["2", "10"]
    inputs, labels = next(iter(data.test_dataloader()))
    assert inputs.tolist() == [[6, 7]]
    assert labels.tolist() == [0]
    with pytest.raises(InputError, match="has no column 'b'"):
        PairedDataModule(
            source, table("a,c\n1,2\n"), label_column="y", exclude_columns="id"
        ).setup()


@pytest.mark.usefixtures("tiny_tables")
def test_rows_that_start_with_a_hash_are_kept_and_comments_are_not():
    rows = '# Made today\nname,label\nu,a\n# 3 rush,b\n# A comment\n"v\n# w",a\n###,b\n'
    Path("table.csv").write_text(rows)
    domain = read_source("table.csv")
    assert domain.fields[0].categories == ["# 3 rush", "###", "u", "v\n# w"]
    assert [domain.item_name(row) for row in range(len(domain))] == list("0123")
