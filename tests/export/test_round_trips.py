"""An exported model predicts what the original does."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from ckb_lightning import AdaptiveRegressor, CKBClassifier
from ckb_lightning.export import export
from tests.helpers import blobs, ckb, column, fit_command
from tests.samples import town_table

pytestmark = pytest.mark.slow


def test_exports_reproduce_the_predictions(image_run, images):
    ckb("export", "--ckpt_path", image_run / "last.ckpt", "--output", "out")
    paths = sorted((images / "target").rglob("*.png"))
    resized = [Image.open(path).resize((32, 32), Image.Resampling.BILINEAR) for path in paths]
    inputs = np.stack(resized).transpose(0, 3, 1, 2).astype(np.float32) / 255
    expected = CKBClassifier.load_from_checkpoint(image_run / "last.ckpt").predict(paths)
    session = onnxruntime.InferenceSession("out/model.onnx")
    program = torch.export.load("out/model.pt2").module()
    for count in (1, 18):
        for exported in (
            session.run(None, {"inputs": inputs[:count]})[0],
            program(torch.tensor(inputs[:count])),
        ):
            np.testing.assert_allclose(exported, expected.probabilities[:count], atol=1e-5)
    description = json.loads(session.get_modelmeta().custom_metadata_map["ckb"])
    assert description == json.loads(Path("out/model.json").read_text())
    assert description["classes"] == ["blue", "green", "red"]


def test_regression_export_takes_raw_columns():
    values = np.random.default_rng(0).normal(500, 100, (60, 4))
    np.savetxt("table.csv", values, delimiter=",", header="a,b,y,z", comments="")
    flags = "--config", "regression", "--data.label_column", "[y,z]"
    run = fit_command("table.csv", "table.csv", *flags)
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    outputs = session.run(None, {"inputs": values[:, :2].astype("float32")})
    written = [column(run / "predictions.csv", name) for name in ("prediction", "prediction_z")]
    np.testing.assert_allclose(outputs[0].T, np.array(written, float), rtol=1e-5)


def run_onnx(path, rows):
    """Return the probabilities that an ONNX file gives for the rows of a ``town_table``."""
    inputs = {
        name: cells.to_numpy(str if name == "town" else float) for name, cells in rows.items()
    }
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def test_an_estimators_export_knows_its_categories_in_any_case(town_estimator):
    export(town_estimator, "model.onnx")
    rows = town_table(120, 1)[0]
    for towns in (rows.town, rows.town.str.upper(), rows.town.map(str.swapcase)):
        expected = town_estimator.predictor_.predict(rows.assign(town=towns)).probabilities
        exported = run_onnx("model.onnx", rows.assign(town=towns))
        np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_an_export_of_plain_numbers_fills_gaps_as_its_model_does():
    features = blobs(150)[0]
    model = AdaptiveRegressor(steps=30, random_state=0, missing_values=[-999])
    model.fit(features, np.abs(features).sum(1))
    features[::2, 0] = np.nan
    features[::3, 1] = -999
    program = torch.export.load(export(model, "model.pt2")[0]).module()
    np.testing.assert_allclose(program(torch.tensor(features))[:, 0], model.predict(features), 1e-4)
