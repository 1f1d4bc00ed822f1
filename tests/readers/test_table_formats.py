"""Every format of a table gives the same rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.readers.dates import to_days
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions
from tests.helpers import ckb, column, fit_command
from tests.readers.helpers import all_rows
from tests.samples import shop_table

SPELLINGS = {
    "a.csv": lambda t, p: t.to_csv(p, index=False),
    "index.csv": lambda t, p: t.reset_index().to_csv(p, na_rep="NA", encoding="utf-8-sig"),
    "de.csv": lambda t, p: t.to_csv(
        p, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="cp1252"
    ),
    "us.tsv": lambda t, p: t.to_csv(p, sep="\t", date_format="%b %d, %Y", encoding="utf-16"),
    "a.csv.gz": lambda t, p: t.to_csv(p, index=False, na_rep="#N/A"),
    "a.xlsx": lambda t, p: t.to_excel(p, index=False, startrow=2),
    "a.parquet": lambda t, p: t.to_parquet(p),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_rows(name):
    @given(st.integers(0, 999), st.integers(12, 60))
    def check(seed, count):
        table = shop_table(count, seed)
        SPELLINGS[name](table, name)
        domain, clean = (read(data, ReadOptions()) for data in (name, table))
        assert domain.columns == clean.columns
        assert list(domain.labels) == list(table.label)
        np.testing.assert_allclose(all_rows(domain), all_rows(clean), atol=1e-6)

    check()


def table(text, name="table.csv", encoding="utf-8", **options):
    """Write a text to a file, and return it read as a source."""
    Path(name).write_bytes(text.encode(encoding))
    return PairedDataModule(name, name, **options).domain("source")


@pytest.mark.parametrize(
    ("text", "options", "rows", "labels"),
    [
        ("a\tb\tlabel\n1,5\t1.200\tx\n2,5\t950\ty\n", {}, [[1.5, 1200], [2.5, 950]], "xy"),
        ("400,410,label\n1,2,a\n3,4,b\n", {}, [[1, 2], [3, 4]], "ab"),
        ("0,1,a\n3,4,b\n5,6,a\n", {"label_column": -1}, [[0, 1], [3, 4], [5, 6]], "aba"),
        ("1.0e+00 2 0\n3  4 1\n", {"label_column": -1}, [[1, 2], [3, 4]], "01"),
        ("a b label\n1 2 0\n3 4 1\n", {}, [[1, 2], [3, 4]], "01"),
        ("# a b label\n1 2 0\n3 4 1\n", {}, [[1, 2], [3, 4]], "01"),
        ("7,8,9\n1,2,0\n3,4,1\n", {"label_column": -1, "header": True}, [[1, 2], [3, 4]], "01"),
        ("a,label\n1,NA\n2,EU\n", {"missing_values": []}, [[1], [2]], ["NA", "EU"]),
        ("a,label\n7,x\n9,y\n", {"categorical_columns": "a"}, [[1, 0], [0, 1]], "xy"),
        ("a,b,label\n-$5,50%,x\n$12,25%,y\n", {}, [[-5, 0.5], [12, 0.25]], "xy"),
        ("a,label\n-9,x\n4,y\n", {"missing_values": [-9]}, [[4, 1], [4, 0]], "xy"),
        ("Report, by me, 2024\n\na,b,label\n1,2,x\n3,4,y\n", {}, [[1, 2], [3, 4]], "xy"),
        ("#made today\n# a,label\n1,0\n3,1\n", {}, [[1], [3]], "01"),
    ],
)
@pytest.mark.usefixtures("tiny_tables")
def test_ordinary_files(text, options, rows, labels):
    domain = table(text, "table.txt", **options)
    assert all_rows(domain).tolist() == rows
    assert list(domain.labels) == list(labels)


@pytest.mark.parametrize(
    "cell",
    [
        "Fri, 02 Jan 1970 18:00:00 GMT",
        "1970-01-02 18:00 EST",
        "1970-01-02T18:00+02:00",
        "1/2/1970 6:00 PM",
        "6:00 PM",
    ],
)
def test_a_date_is_read_by_its_own_clock(cell):
    assert to_days(pd.Series([cell, None]), False)[0] == 0.75 + (len(cell) > 7)


def test_a_lone_column_of_texts_keeps_every_row():
    Path("a.csv").write_text("text\n#fail\nnice; good\n# ok\n")
    domain = read("a.csv", ReadOptions(is_source=False, text_column="text"))
    assert domain.rows.texts == ["#fail", "nice; good", "# ok"]


@pytest.mark.usefixtures("tiny_tables")
def test_a_target_has_no_header_if_its_source_has_none():
    table("low,two,a\nlow,one,b\nhigh,two,a\n", label_column=-1)
    Path("one.csv").write_text("high,one\n")
    target = PairedDataModule("table.csv", "one.csv", label_column=-1).domain("target")
    assert all_rows(target).tolist() == [[1, 0, 1, 0]]


def test_another_code_page_is_named_or_given():
    text = "a,label\n1,кот\n2,пёс\n"
    assert "cp1252 (encoding)" in table(text, encoding="cp1251").notes[0]
    Path("table.csv").write_bytes(text.encode("cp1251"))
    assert PairedDataModule("table.csv", encoding="cp1251").schema.outputs == ["кот", "пёс"]


def test_an_empty_row_keeps_its_number_and_a_blank_line_has_none():
    assert table("a,label\n1,x\n,\n\n2,y\n").items == ["0", "2"]


def test_a_column_of_texts_that_all_differ_is_dropped():
    table = shop_table(99).assign(ref=[f"r{row}" for row in range(99)])
    with pytest.warns(InputWarning, match="'ref' .* like an id, and is dropped"):
        assert PairedDataModule(table).schema.unused == ["ref"]


def test_the_sheets_of_one_workbook():
    with pd.ExcelWriter("a.xlsx") as book:
        for name, count in (("notes", 3), ("old", 30), ("new", 20)):
            shop_table(count).to_excel(book, sheet_name=name, index=False)
    data = PairedDataModule("a.xlsx", "a.xlsx", sheet="old", target_sheet="new")
    assert (len(data.domain("source")), len(data.domain("target"))) == (30, 20)
    sheets = "--data.sheet", "old", "--data.target_sheet", "new", "--data.missing_values", "[-9,NA]"
    saved = "predict", "--ckpt_path", fit_command("a.xlsx", "a.xlsx", *sheets) / "last.ckpt"
    shop_table(7).to_excel("b.xlsx", index=False)
    for flags, count in ((("--data.sheet", "old"), 30), (("--data.target", "b.xlsx"), 7)):
        ckb(*saved, *flags, "--output", "p.csv")
        assert len(column("p.csv")) == count
    with pytest.raises(InputError, match="did you mean 'old'"):
        PairedDataModule("a.xlsx", sheet="olt").domain("source")
