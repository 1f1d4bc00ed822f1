"""A table with categories, gaps and dates, from its file to an export."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from ckb_lightning import CKBClassifier
from tests.helpers import ckb, column, fit_command, summary
from tests.samples import shop_table


def by_the_description(description, table):
    """Encode a table as ``model.json`` says to, without using the package."""
    columns = []
    for field in description["fields"]:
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


@pytest.mark.slow
def test_a_real_table_from_fit_to_export(capsys):
    shop_table(400).to_csv("s.csv", index=False)
    target = shop_table(200, 1)
    target.loc[:2, "town"] = "Oslo"
    target.to_csv("t.csv", index=False)
    run = fit_command("s.csv", "t.csv", "--config", "method/source_only", steps=400)
    printed = capsys.readouterr()
    assert summary(run)["scores"]["test/accuracy"] > 0.9
    assert "1 date column(s): day" in printed.out
    assert "source lacks: 'Oslo'" in printed.err
    read_in = summary(run)["data"]["source"]
    assert read_in["classes"] == dict(shop_table(400).label.value_counts())
    assert "größe" in read_in["notes"][0]
    Path("s.csv").unlink()
    ckb("predict", "--ckpt_path", run / "last.ckpt")
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "out")
    inputs = by_the_description(json.loads(Path("out/model.json").read_text()), target)
    feed = {name: target[name].to_numpy(float) for name in ("größe", "member", "serial")}
    feed["town"] = target.town.to_numpy(object)
    feed["day"] = (target.day - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    exported = onnxruntime.InferenceSession("out/model.onnx").run(None, feed)[0]
    program = torch.export.load("out/model.pt2").module()
    expected = np.array(column(run / "predictions.csv", "confidence"), float)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    for confidence in (
        exported.max(1),
        program(torch.tensor(inputs)).amax(1),
        model.predict(target).confidence,
        pd.read_csv("predictions.csv").confidence,
    ):
        np.testing.assert_allclose(confidence, expected, atol=1e-4)


@pytest.mark.slow
def test_a_real_table_resumes_and_takes_target_labels(capsys):
    for name, seed in (("s.csv", 0), ("t.csv", 1)):
        shop_table(80, seed).assign(note=[f"n{row}" for row in range(80)]).to_csv(name, index=False)
    Path("few.csv").write_text("item,label\n3,yes\n")
    run = fit_command("s.csv", "t.csv", "--data.target_labels", "few.csv", "--pictures", "true")
    assert "New York, NY" in (run / "report.html").read_text()
    ckb("fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps", 9, "--pictures", "false")
    assert summary(Path("runs/version_1"))["rows"]["labelled"] == 1
    assert "Ignored column" not in capsys.readouterr().err
