"""What a checkpoint restores, and what loading one refuses."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ckb_lightning import CKBClassifier, CKBRegressor, GaussianKernel, InputError, PairedDataModule
from ckb_lightning.losses import CKBTerm, DANNTerm, LossTerm
from tests.helpers import dataset, refusal, small_model, trainer


class Shrink(LossTerm):
    """A loss term that the package does not ship."""

    def forward(self, source, target):
        return target.features.square().mean()


def saved(model):
    """Train a model for three steps, and return the path of its checkpoint."""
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


@pytest.mark.slow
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
