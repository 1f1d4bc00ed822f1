"""A fit on one table, whose rows with a blank label are the target."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import InputError, PairedDataModule, from_config
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.runs.settings import resolve_run_settings
from tests.helpers import (
    PAPER,
    blobs,
    ckb,
    column,
    confidences,
    fitted,
    quick_fit,
    refusal,
    rows,
    small_model,
    trainer,
    write_images,
)

FEATURES, CLASSES = blobs(120)
FULL = pd.DataFrame(FEATURES.astype(float).round(3)).add_prefix("x").assign(y=CLASSES)
IS_BLANK = np.arange(120) % 4 == 1
TABLE = FULL.assign(y=FULL.y.mask(IS_BLANK))
ITEMS = [str(row) for row in np.flatnonzero(IS_BLANK)]
QUIET = "--trainer.max_steps", 10, "--trainer.enable_progress_bar", "false", "--pictures", "false"
CHECKPOINT = "--ckpt_path", "runs/version_0/last.ckpt"


def fit_table(*flags):
    """Write ``TABLE`` as ``all.csv``, fit on it alone, and return the run's folder."""
    TABLE.to_csv("all.csv", index=False)
    data = "--data.source", "all.csv", "--data.label_column", "y"
    ckb("fit", *data, *QUIET, "--trainer.default_root_dir", "runs", *flags)
    return Path("runs/version_0")


def fill_in(path):
    """Write the true labels into a file of suggested rows."""
    table = pd.read_csv(path)
    table.assign(label=CLASSES[table["item"]]).to_csv(path, index=False)


@pytest.mark.parametrize("configs", [(), ("regression",)])
def test_one_table_predicts_as_two_files_do(configs):
    table = TABLE
    if configs:
        table = TABLE.assign(y=TABLE.y + np.random.default_rng(0).normal(size=120).round(2))
    table.to_csv("all.csv", index=False)
    table[~IS_BLANK].to_csv("s.csv", index=False)
    table[IS_BLANK].drop(columns="y").to_csv("t.csv", index=False)

    settings = {"data": {"label_column": "y"}, "seed_everything": 0}
    one = rows(quick_fit("all.csv", None, *configs, **settings).folder / "predictions.csv")
    two = rows(quick_fit("s.csv", "t.csv", *configs, **settings).folder / "predictions.csv")
    assert one == [row | {"item": item} for row, item in zip(two, ITEMS, strict=True)]


@pytest.mark.parametrize("form", ["frame", "all.parquet", "all.xlsx"])
def test_every_form_of_table_has_the_same_parts(form):
    TABLE.to_parquet("all.parquet")
    TABLE.to_excel("all.xlsx", index=False)
    data = PairedDataModule(TABLE if form == "frame" else form, label_column="y")
    target = data.domain("target")
    assert [target.item_name(row) for row in range(len(target))] == ITEMS
    assert target.labels is None
    assert data.domain("source").labels.tolist() == list(map(str, CLASSES[~IS_BLANK]))


def test_an_id_column_names_the_targets_rows():
    table = TABLE.assign(name=[f"n{row}" for row in range(120)])
    data = PairedDataModule(table, label_column="y", id_column="name")
    assert data.domain("target").items == [f"n{item}" for item in ITEMS]


def test_a_table_of_images_has_its_unlabelled_paths_as_the_target():
    write_images(Path("photos"), per_class=12)
    paths = sorted(path.as_posix() for path in Path("photos").rglob("*.png"))
    labels = [path.split("/")[1] if row % 3 == 0 else None for row, path in enumerate(paths)]
    pd.DataFrame({"path": paths, "kind": labels}).to_csv("all.csv", index=False)
    data = PairedDataModule("all.csv")
    assert data.domain("source").items == paths[::3]
    assert len(data.domain("target")) == 24


def test_the_language_of_the_unlabelled_texts_counts():
    english = [f"This is one of the {number} best books that I have read" for number in range(30)]
    german = [f"Das ist für mich eines der {number} schönsten Bücher" for number in range(30)]
    labels = ["a", "b"] * 15 + [None] * 30
    pd.DataFrame({"text": english + german, "label": labels}).to_csv("all.csv", index=False)
    resolved = resolve_run_settings("fit", ["--data.source=all.csv"])
    assert "multilingual" in resolved.config.model.backbone


@pytest.mark.parametrize(
    ("labels", "target", "message"),
    [
        (FULL.y.mask(FULL.index < 3), None, "label is missing.* 20 or more, and this table has 3"),
        (TABLE.y, FULL, "label is missing"),
        (FULL.y, None, "No target was given.*blank label"),
        (np.nan, None, "Every label"),
        (TABLE.y.map({0: "EU", 1: "NA", 2: "AS"}), None, "both blank labels and 'NA'"),
    ],
)
def test_blanks_that_make_no_target_are_refused(labels, target, message):
    with pytest.raises(InputError, match=message):
        PairedDataModule(FULL.assign(y=labels), target, label_column="y").setup()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_named_code_counts_as_blank(task):
    table = TABLE.fillna(-1)
    data = PairedDataModule(table, label_column="y", missing_values=[-1], task=task)
    assert len(data.domain("target")) == len(ITEMS)


def test_a_fully_labelled_table_alone_still_validates():
    model = fitted(small_model(), PairedDataModule(TABLE, label_column="y"))
    scores = trainer().validate(model, PairedDataModule(FULL, label_column="y"), verbose=False)
    assert "val/source_accuracy" in scores[0]


def test_the_commands_after_a_fit_need_no_target(capsys):
    run = fit_table("--pictures", "true")
    assert "Target: 30 rows from the unlabelled part of" in capsys.readouterr().out
    assert (run / "report.html").exists()

    ckb("predict", *CHECKPOINT, "--config", run / "config.yaml", "--output", "again.csv")
    assert rows("again.csv") == rows(run / "predictions.csv")
    ckb("predict", *CHECKPOINT, "--data.target", "all.csv", "--output", "whole.csv")
    assert len(rows("whole.csv")) == 120
    ckb("monitor", *CHECKPOINT, "--output", "monitor")
    assert json.loads(Path("monitor/monitor.json").read_text())["batches"][0]["rows"] == 30

    ckb("suggest", *CHECKPOINT, "--random", "true", "--count", 12, "--output", "labels.csv")
    fill_in("labels.csv")
    ckb("test", *CHECKPOINT, "--data.target_labels", "labels.csv", "--against", CHECKPOINT[1])
    tested = from_config(ckpt_path=CHECKPOINT[1], data={"target_labels": "labels.csv"}).test()
    assert tested["test/accuracy"] == 1


@pytest.mark.parametrize("method", [(), PAPER])
def test_a_fit_is_repeated_and_resumed(method):
    run = fit_table(*method)
    expected = confidences(run / "predictions.csv")
    ckb("fit", "--config", run / "config.yaml")
    assert confidences("runs/version_1/predictions.csv") == pytest.approx(expected)
    ckb("fit", *CHECKPOINT, "--trainer.max_steps", 12)
    last_run = max(Path("runs").iterdir())
    assert column(last_run / "predictions.csv", "item") == ITEMS


@pytest.mark.parametrize("method", [(), PAPER])
def test_the_tables_own_labels_never_score_its_model(method, capsys):
    fit_table(*method)
    for target in ([], ["--data.target", "all.csv"]):
        assert "has learnt" in refusal(capsys, "test", *CHECKPOINT, *target)
    ckb("monitor", *CHECKPOINT, "--data.target", "all.csv", "--output", "monitor")
    assert json.loads(Path("monitor/monitor.json").read_text())["batches"][0]["labelled"] == 0


def test_suggested_labels_find_their_rows_after_a_sort():
    fit_table()
    ckb("suggest", *CHECKPOINT, "--count", 6, "--output", "labels.csv")
    fill_in("labels.csv")
    TABLE[::-1].to_csv("all.csv", index=False)

    data = PairedDataModule("all.csv", label_column="y", target_labels="labels.csv")
    matched = data.matched_target_labels()
    true_classes = CLASSES[IS_BLANK][::-1]
    assert matched.labels[matched.rows].tolist() == true_classes[matched.rows].tolist()
    assert len(matched.rows) == 6


def test_blanks_that_are_filled_later_leave_the_target(capsys):
    fit_table()
    FULL.assign(y=FULL.y.mask(IS_BLANK & (FULL.index > 8))).to_csv("all.csv", index=False)
    assert "all.csv has changed" in refusal(capsys, "fit", *CHECKPOINT)
    Path("labels.csv").write_text("item,label\n1,1\n")
    labels = "--data.target_labels", "labels.csv"
    assert "is in the source" in refusal(capsys, "test", *CHECKPOINT, *labels)
    ckb("test", *CHECKPOINT, *labels, "--data.target", "all.csv")

    FULL.assign(y=FULL.y.mask(IS_BLANK & (FULL.index > 100))).to_csv("all.csv", index=False)
    ckb("predict", *CHECKPOINT, "--output", "rest.csv")
    assert column("rest.csv", "item") == ITEMS[-5:]
    ckb("suggest", *CHECKPOINT, "--count", 2, "--output", "next.csv")

    FULL.to_csv("all.csv", index=False)
    assert "no label of" in refusal(capsys, "predict", *CHECKPOINT)


def test_a_configs_labels_do_not_follow_it_to_another_table():
    Path("labels.csv").write_text("item,label\n1,1\n5,2\n")
    run = fit_table("--data.target_labels", "labels.csv")
    TABLE.to_csv("other.csv", index=False)
    with pytest.warns(InputWarning, match="for another target"):
        resolve_run_settings("fit", [f"--config={run}/config.yaml", "--data.source=other.csv"])
