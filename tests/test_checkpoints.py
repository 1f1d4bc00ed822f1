"""Saving, loading, resuming and exporting."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from ckb_lightning import CKBClassifier, CKBRegressor, GaussianKernel, InputError, PairedDataModule
from ckb_lightning.callbacks import LastCheckpoint
from ckb_lightning.data import preparation
from ckb_lightning.losses import CKBTerm, DANNTerm, LossTerm
from ckb_lightning.storage.files import replacing
from tests.helpers import (
    assert_same_weights,
    ckb,
    column,
    dataset,
    fit_args,
    fit_command,
    refusal,
    small_model,
    trainer,
)
from tests.processes import ckb_in_child_process, wait_for_file


class Shrink(LossTerm):
    def forward(self, source, target):
        return target.features.square().mean()


def saved(model):
    runner = trainer(3)
    runner.fit(model, PairedDataModule(dataset(60), dataset(40), 16))
    runner.save_checkpoint("model.ckpt")
    return "model.ckpt"


def test_terms_and_kernels_come_back_as_they_were():
    losses = {"ckb": CKBTerm(0.3, solver="iterative"), "dann": DANNTerm(), "own": Shrink(start=2)}
    model = small_model(losses=losses, feature_kernel=GaussianKernel(2.0))
    loaded = CKBClassifier.load_from_checkpoint(saved(model))
    terms = loaded.objective.terms
    assert (terms["ckb"].weight, terms["ckb"].solver, terms["own"].start) == (0.3, "iterative", 2)
    assert loaded.objective.context.feature_kernel == GaussianKernel(2.0)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_loading_refuses_what_it_cannot_honour():
    path = saved(small_model(backbone=nn.Linear(6, 4)))
    with pytest.raises(InputError, match="Pass it again"):
        CKBClassifier.load_from_checkpoint(path)
    with pytest.raises(InputError, match="Load it with CKBClassifier"):
        CKBRegressor.load_from_checkpoint(path, backbone=nn.Linear(6, 4))
    with pytest.raises(InputError, match="do not fit"):
        CKBClassifier.load_from_checkpoint(path, backbone=nn.Linear(6, 4), bottleneck=[5])
    torch.save(torch.load(path) | {"ckb": {"format_version": 99}}, path)
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        CKBClassifier.load_from_checkpoint(path)


def test_a_checkpoint_cannot_choose_an_import(vector_run, capsys, monkeypatch):
    Path("planted.py").write_text("class Term: pass")
    monkeypatch.syspath_prepend(".")
    checkpoint = torch.load(vector_run / "last.ckpt")
    checkpoint["hyper_parameters"]["losses"]["ckb"]["class_path"] = "planted.Term"
    torch.save(checkpoint, "changed.ckpt")
    assert "not a known loss term" in refusal(capsys, "validate", "--ckpt_path", "changed.ckpt")
    checkpoint["ckb"]["custom_forward"] = "planted.Term"
    torch.save(checkpoint, "changed.ckpt")
    assert "planted.Term" in refusal(capsys, "predict", "--ckpt_path", "changed.ckpt")
    assert "planted" not in sys.modules


def test_a_failed_write_keeps_the_old_file():
    Path("file").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing("file") as temporary:
        temporary.write_text(f"half {1 / 0}")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


AUGMENTED = (
    "--config",
    "method/recommended",
    "--data.steps_per_epoch",
    4,
    "--model.schedule",
    "decay",
)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_resume_from_any_step_is_exact(images, monkeypatch, accumulate):
    save = LastCheckpoint._save

    def keep_each(self, trainer):
        save(self, trainer)
        shutil.copy(self.path, f"step{trainer.global_step}.ckpt")

    monkeypatch.setattr(LastCheckpoint, "_save", keep_each)
    extra = *AUGMENTED, "--save_every_n_steps", 1, "--trainer.accumulate_grad_batches", accumulate
    whole = fit_command(images / "source", images / "target", *extra, steps=10)
    monkeypatch.setattr(LastCheckpoint, "_save", save)
    for step in (1, 4, 7, 10):
        ckb(
            "fit",
            "--ckpt_path",
            f"step{step}.ckpt",
            "--trainer.default_root_dir",
            f"r{step}",
            "--pictures",
            "false",
            "--trainer.accelerator",
            "cpu",
        )
        assert_same_weights(Path(f"r{step}/version_0"), whole)


def keep_no_images_in_memory():
    """Make the DataLoader's workers load every image from its file."""
    preparation._KEPT_BYTES = 0


def test_a_killed_run_with_workers_resumes_exactly(images):
    extra = *AUGMENTED, "--save_every_n_steps", 1
    args = fit_args(images / "source", images / "target", *extra, "--data.num_workers", 1, steps=40)
    with ckb_in_child_process(*args, prepare=keep_no_images_in_memory) as child:
        wait_for_file("runs/version_0/last.ckpt", child)
        time.sleep(0.3)
        os.killpg(child.pid, signal.SIGKILL)
    assert torch.load("runs/version_0/last.ckpt")["global_step"] < 40
    ckb(
        "fit",
        "--ckpt_path",
        "runs/version_0/last.ckpt",
        "--pictures",
        "false",
        "--trainer.accelerator",
        "cpu",
    )
    whole = fit_command(images / "source", images / "target", *extra, root="whole", steps=40)
    assert_same_weights(Path("runs/version_1"), whole)


def test_python_predicts_on_paths_and_tensors(image_run, images):
    model = CKBClassifier.load_from_checkpoint(image_run / "last.ckpt")
    paths = sorted((images / "target").rglob("*.png"))
    tensors = torch.tensor(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2)
    expected = column(image_run / "predictions.csv")
    for data in (images / "target", paths, tensors, tensors / 255):
        assert model.predict(data).predictions == expected
    assert model.predict(paths[0]).predictions == expected[:1]
    with pytest.raises(InputError, match=r"floats in \[0, 1\]"):
        model.predict(tensors.float())


def test_exports_reproduce_the_predictions(image_run, images):
    ckb("export", "--ckpt_path", image_run / "last.ckpt", "--output", "out")
    paths = sorted((images / "target").rglob("*.png"))
    resized = [Image.open(path).resize((32, 32), Image.Resampling.BILINEAR) for path in paths]
    inputs = np.stack(resized).transpose(0, 3, 1, 2).astype(np.float32) / 255
    expected = CKBClassifier.load_from_checkpoint(image_run / "last.ckpt").predict(paths)
    session = onnxruntime.InferenceSession("out/model.onnx")
    program = torch.export.load("out/model.pt2").module()
    for count in (1, 18):
        for found in (
            session.run(None, {"inputs": inputs[:count]})[0],
            program(torch.tensor(inputs[:count])),
        ):
            np.testing.assert_allclose(found, expected.probabilities[:count], atol=1e-5)
    description = json.loads(session.get_modelmeta().custom_metadata_map["ckb"])
    assert description == json.loads(Path("out/model.json").read_text())
    assert description["classes"] == ["blue", "green", "red"]


def test_regression_export_takes_raw_columns():
    values = np.random.default_rng(0).normal(500, 100, (60, 4))
    np.savetxt("table.csv", values, delimiter=",", header="a,b,y,z", comments="")
    run = fit_command(
        "table.csv", "table.csv", "--config", "regression", "--data.label_column", "[y,z]"
    )
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "model.onnx")
    found = onnxruntime.InferenceSession("model.onnx").run(
        None, {"inputs": values[:, :2].astype("f")}
    )
    written = [column(run / "predictions.csv", name) for name in ("prediction", "prediction_z")]
    np.testing.assert_allclose(found[0].T, np.array(written, float), rtol=1e-5)
