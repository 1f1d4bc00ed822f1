"""The files that an export writes, and when it refuses to."""

import zipfile
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

from ckb_lightning import CKBClassifier, InputError, PairedDataModule
from ckb_lightning import export as exporting
from ckb_lightning.export import export, table_graph
from tests.helpers import blobs, dataset, fitted, small_model
from tests.samples import SOURCE, TARGET


@pytest.mark.slow
def test_exports_hold_no_paths_and_split_large_weights(monkeypatch):
    model = fitted(small_model(bottleneck=[200]), PairedDataModule(dataset(60), dataset(50)))
    monkeypatch.setattr(exporting.writer, "_MAX_ONNX_BYTES", 100)
    assert Path("out/model.onnx.data") in exporting.export(model, "out")
    exported = onnxruntime.InferenceSession("out/model.onnx").run(None, {"inputs": blobs(5)[0]})[0]
    torch.testing.assert_close(torch.tensor(exported), model.predict(blobs(5)[0]).probabilities)
    with zipfile.ZipFile("out/model.pt2") as archive:
        descriptions = [archive.read(name) for name in archive.namelist() if "json" in name]
        assert not any(b".py" in content for content in descriptions)


def test_an_export_that_differs_from_its_model_is_not_written(town_estimator, monkeypatch):
    monkeypatch.setattr(table_graph, "_case_insensitive_pattern", lambda category: "never")
    with pytest.raises(InputError, match="ONNX cannot encode town="):
        export(town_estimator, "out")
    assert not Path("out").exists()


def test_an_export_of_a_random_forward_is_refused():
    class Noisy(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs + 5 * torch.randn_like(inputs))

    data = PairedDataModule(dataset(96), dataset(81), 16)
    model = fitted(small_model(backbone=Noisy(6, 6)), data)
    with pytest.raises(InputError, match="predicts otherwise"):
        export(model, "model.pt2")


@pytest.mark.slow
def test_an_export_has_a_subclasss_forward_and_spares_the_users_json():
    class Reversed(CKBClassifier):
        def forward(self, inputs):
            return super().forward(inputs).flip(1)

    model = fitted(small_model(Reversed), PairedDataModule(SOURCE, TARGET[0]))
    for _ in range(2):
        program = torch.export.load(export(model, "model.pt2")[0]).module()
    torch.testing.assert_close(program(TARGET[0]), model.predict(TARGET[0]).probabilities)
    Path("mine.json").write_text("{}")
    with pytest.raises(InputError, match=r"would replace mine\.json"):
        export(model, "mine.pt2")
    assert Path("mine.json").read_text() == "{}"
    assert not Path("mine.pt2").exists()
