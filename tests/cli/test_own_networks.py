"""Checkpoints of the user's own networks at the command line."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from ckb_lightning import CKBClassifier, PairedDataModule
from tests.helpers import ckb, column, small_model, trainer
from tests.samples import TARGET


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_weight_normalised_classifier_adapts_and_opens_at_the_command_line(cluster_files, normed):
    classifier = nn.Sequential(
        nn.Linear(24, 8), nn.BatchNorm1d(8), nn.ReLU(), normed(nn.Linear(8, 4))
    )
    expected = classifier.eval()(TARGET[0])
    model = CKBClassifier.from_classifier(classifier)
    torch.testing.assert_close(model(TARGET[0]), expected)
    runner = trainer(5)
    runner.fit(model, PairedDataModule(target=cluster_files[1]))
    runner.save_checkpoint("own.ckpt")
    ckb("predict", "--ckpt_path", "own.ckpt")
    ckb("export", "--ckpt_path", "own.ckpt", "--output", "own.pt2")
    assert column("predictions.csv") == model.predict(cluster_files[1]).predictions
    assert json.loads(Path("own.json").read_text())["classes"] == list("0123")


def test_the_command_line_takes_a_custom_backbone_by_its_class(cluster_files):
    runner = trainer(5)
    model = small_model(backbone=nn.Linear(24, 8))
    runner.fit(model, PairedDataModule(*cluster_files))
    runner.save_checkpoint("own.ckpt")
    backbone = {
        "class_path": "torch.nn.Linear",
        "init_args": {"in_features": 24, "out_features": 8},
    }
    flags = "--ckpt_path", "own.ckpt", "--model.backbone", json.dumps(backbone)
    ckb("predict", *flags)
    ckb("export", *flags, "--output", "own.pt2")
    assert column("predictions.csv") == model.predict(cluster_files[1]).predictions
    assert Path("own.pt2").is_file()
