"""Categories, missing cells and dates, every format of a table, and tables from Python."""

import gzip
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

from ckb_lightning import CKBClassifier, InputError, PairedDataModule, from_config
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.readers.dates import to_days
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions
from tests.helpers import blobs, ckb, column, fit_command, fitted, small_model, summary


def shop(count, seed=0):
    """The label depends on a category, on the weekday and on a missing cell."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "größe": np.where(rng.random(count) < 0.3, np.nan, rng.normal(size=count).round(3)),
            "town": rng.choice(["Köln", "New York, NY", 'the "Bay"'], count),
            "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, count), "D"),
            "member": rng.random(count) < 0.5,
            "serial": 1e9 + rng.integers(0, 50, count) / 4,
        }
    )
    score = 1 * table["größe"].isna() + (table.town == "Köln") + (table.day.dt.weekday < 3)
    return table.assign(label=np.where(score > 1, "yes", "no"))


def values(domain):
    return domain.rows.take(np.arange(len(domain))).numpy()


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


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_rows(name):
    @given(st.integers(0, 999), st.integers(12, 60))
    def check(seed, count):
        SPELLINGS[name](table := shop(count, seed), name)
        found, clean = (read(data, ReadOptions()) for data in (name, table))
        assert found.columns == clean.columns and list(found.labels) == list(table.label)
        np.testing.assert_allclose(values(found), values(clean), atol=1e-6)

    check()


def by_the_description(about, table):
    """``model.json``'s recipe, written again from its words."""
    columns = []
    for field in about["fields"]:
        cells = table[field["name"]]
        if field["kind"] == "category":
            columns += [cells.fillna("").str.lower() == name for name in field["categories"]]
            continue
        if field["kind"] == "date":
            days = (cells - pd.Timestamp(0)).dt.days
            turns = {"year": days / 365.2425, "week": days / 7}
            waves = {
                f"{n} {f.__name__}": f(2 * np.pi * x)
                for n, x in turns.items()
                for f in (np.sin, np.cos)
            }
            columns += [(waves | {"days": days - field["offset"]})[part] for part in field["parts"]]
        else:
            columns.append(cells.astype(float).fillna(field["fill"]) - field["offset"])
        columns += [cells.isna()] * field["flagged"]
    return np.stack(columns, 1).astype("float32")


def test_a_real_table_from_fit_to_export(capsys):
    shop(400).to_csv("s.csv", index=False)
    (target := shop(200, 1)).loc[:2, "town"] = "Oslo"
    target.to_csv("t.csv", index=False)
    run, printed = (
        fit_command("s.csv", "t.csv", "--config", "method/source_only", steps=400),
        capsys.readouterr(),
    )
    assert summary(run)["scores"]["test/accuracy"] > 0.9
    assert "1 date column(s): day" in printed.out and "source lacks: 'Oslo'" in printed.err
    read_in = summary(run)["data"]["source"]
    assert (
        read_in["classes"] == dict(shop(400).label.value_counts())
        and "größe" in read_in["notes"][0]
    )
    Path("s.csv").unlink()
    ckb("predict", "--ckpt_path", run / "last.ckpt")
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "out")
    inputs = by_the_description(json.loads(Path("out/model.json").read_text()), target)
    feed = {name: target[name].to_numpy(float) for name in ("größe", "member", "serial")}
    feed["town"] = target.town.to_numpy(object)
    feed["day"] = (target.day - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    found = onnxruntime.InferenceSession("out/model.onnx").run(None, feed)[0]
    program = torch.export.load("out/model.pt2").module()
    expected = np.array(column(run / "predictions.csv", "confidence"), float)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    for confidence in (
        found.max(1),
        program(torch.tensor(inputs)).amax(1),
        model.predict(target).confidence,
        pd.read_csv("predictions.csv").confidence,
    ):
        np.testing.assert_allclose(confidence, expected, atol=1e-4)


def test_a_real_table_resumes_and_takes_target_labels(capsys):
    for name, seed in (("s.csv", 0), ("t.csv", 1)):
        shop(80, seed).assign(note=[f"n{row}" for row in range(80)]).to_csv(name, index=False)
    Path("few.csv").write_text("item,label\n3,yes\n")
    run = fit_command("s.csv", "t.csv", "--data.target_labels", "few.csv", "--pictures", "true")
    assert "New York, NY" in (run / "report.html").read_text()
    ckb("fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps", 9, "--pictures", "false")
    assert summary(Path("runs/version_1"))["rows"]["labelled"] == 1
    assert "Ignored column" not in capsys.readouterr().err


def table(text, name="table.csv", encoding="utf-8", **options):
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
    assert values(domain).tolist() == rows and list(domain.labels) == list(labels)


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
    found = read("a.csv", ReadOptions(is_source=False, text_column="text"))
    assert found.rows.texts == ["#fail", "nice; good", "# ok"]


@pytest.mark.usefixtures("tiny_tables")
def test_a_target_has_no_header_if_its_source_has_none():
    table("low,two,a\nlow,one,b\nhigh,two,a\n", label_column=-1)
    Path("one.csv").write_text("high,one\n")
    target = PairedDataModule("table.csv", "one.csv", label_column=-1).domain("target")
    assert values(target).tolist() == [[1, 0, 1, 0]]


def test_another_code_page_is_named_or_given():
    text = "a,label\n1,кот\n2,пёс\n"
    assert "cp1252 (encoding)" in table(text, encoding="cp1251").notes[0]
    Path("table.csv").write_bytes(text.encode("cp1251"))
    assert PairedDataModule("table.csv", encoding="cp1251").schema.outputs == ["кот", "пёс"]


def test_an_empty_row_keeps_its_number_and_a_blank_line_has_none():
    assert table("a,label\n1,x\n,\n\n2,y\n").items == ["0", "2"]


def test_rounding_is_not_scaled_up():
    frame = pd.DataFrame({"a": [0.3, 0.1 + 0.2] * 5, "b": [1e-9, 3e-9] * 5, "label": [0, 1] * 5})
    assert PairedDataModule(frame).schema.std == pytest.approx([1, 1e-9])


def test_a_column_of_texts_that_all_differ_is_dropped():
    table = shop(99).assign(ref=[f"r{row}" for row in range(99)])
    with pytest.warns(InputWarning, match="'ref' .* like an id, and is dropped"):
        assert PairedDataModule(table).schema.unused == ["ref"]


def test_a_column_that_scaling_blows_up_and_a_target_that_is_the_source():
    with pytest.warns(InputWarning, match="over five times as much.*größe"):
        PairedDataModule(shop(99), shop(99).eval("größe = größe * 50")).train_dataloader()
    with pytest.warns(InputWarning, match="are the same data"):
        PairedDataModule(shop(30), shop(30)).setup("fit")


def test_the_sheets_of_one_workbook():
    with pd.ExcelWriter("a.xlsx") as book:
        for name, count in (("notes", 3), ("old", 30), ("new", 20)):
            shop(count).to_excel(book, sheet_name=name, index=False)
    data = PairedDataModule("a.xlsx", "a.xlsx", sheet="old", target_sheet="new")
    assert (len(data.domain("source")), len(data.domain("target"))) == (30, 20)
    sheets = "--data.sheet", "old", "--data.target_sheet", "new", "--data.missing_values", "[-9,NA]"
    saved = "predict", "--ckpt_path", fit_command("a.xlsx", "a.xlsx", *sheets) / "last.ckpt"
    shop(7).to_excel("b.xlsx", index=False)
    for flags, count in ((("--data.sheet", "old"), 30), (("--data.target", "b.xlsx"), 7)):
        ckb(*saved, *flags, "--output", "p.csv")
        assert len(column("p.csv")) == count
    with pytest.raises(InputError, match="did you mean 'old'"):
        PairedDataModule("a.xlsx", sheet="olt").domain("source")


(X, Y), T = blobs(60), blobs(45, 1)[0] * [1, 1, 1, 1, 1, 0]


def libsvm():
    dump_svmlight_file(X, Y, "s.libsvm")
    dump_svmlight_file(T, np.zeros(45), "t.txt")
    Path("t.txt.gz").write_bytes(gzip.compress(Path("t.txt").read_bytes()))
    return "s.libsvm", "t.txt.gz", {}


def sparse_files():
    scipy.sparse.save_npz("s.npz", scipy.sparse.coo_array(np.c_[X, Y]))
    scipy.sparse.save_npz("t.npz", scipy.sparse.csc_array(T))
    return "s.npz", "t.npz", {"label_column": -1}


def one_matlab_file():
    scipy.io.savemat("both.mat", {"Xs": X, "Ys": Y, "Xt": T})
    return "both.mat", "both.mat", {}


def savetxt():
    np.savetxt("s.txt", np.c_[Y, X])
    np.savetxt("t.txt", T)
    return "s.txt", "t.txt", {"label_column": 0}


@pytest.mark.parametrize(
    "make",
    [
        *(libsvm, sparse_files, one_matlab_file, savetxt),
        lambda: ((X, Y), T, {}),
        lambda: ((X.tolist(), Y.tolist()), T.tolist(), {}),
        lambda: ((torch.tensor(X), torch.tensor(Y)), torch.tensor(T), {}),
        lambda: ((pd.DataFrame(X), pd.Series(Y)), T, {}),
        lambda: ((scipy.sparse.csr_array(X), list(Y)), scipy.sparse.csr_array(T), {}),
        lambda: (list(zip(X, Y, strict=True)), [(row, {"site": 1}) for row in T], {}),
    ],
)
def test_every_form_of_vectors(make):
    source, target, options = make()
    run = from_config(source=source, target=target, data=options)
    run.data.setup("fit")
    assert run.settings["model"]["backbone"] == "none"
    assert list(run.data.domain("source").labels) == list(map(str, Y))
    for role, expected in (("source", X), ("target", T)):
        np.testing.assert_allclose(values(run.data.domain(role)), expected, atol=1e-5)


def test_sparse_data_past_the_limit_is_refused():
    Path("wide.svm").write_text("1 5:1 2000000000:1\n0 3:1\n")
    with pytest.raises(InputError, match="limit of 4,194,304"):
        read("wide.svm", ReadOptions())


def test_a_target_counts_its_labels_as_the_source_does():
    for name, labels in (("s", [1, 2, 3]), ("t", [1, 2, 2])):
        np.savez(name, features=np.eye(3), labels=labels, classes=list("abc"))
    assert list(PairedDataModule("s.npz", "t.npz").domain("target").labels) == list("abb")


@pytest.mark.parametrize("method", ["source_only", "recommended"])
def test_class_weights_find_more_of_a_rare_class(method):
    labels = 1 * (np.arange(1200) % 12 == 0)
    inputs = np.random.default_rng(0).normal(size=(1200, 4)) + 0.6 * labels[:, None]

    def recall(weights):
        data = {"source": (inputs[:600], labels[:600]), "target": inputs[600:]}
        quick = {"trainer": {"max_steps": 150, "limit_val_batches": 0}, "pictures": False}
        run = from_config(f"method/{method}", data=data, model={"class_weights": weights}, **quick)
        return (np.array(run.fit().model.predict(inputs[600::12]).predictions) == "1").mean()

    assert recall("balanced") > recall(None) + 0.25
    with pytest.raises(InputError, match="among 0, 1, 2, got rare"):
        fitted(small_model(class_weights={"rare": 2}), PairedDataModule((X, Y), T))
