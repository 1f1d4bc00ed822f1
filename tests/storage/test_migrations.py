"""Settings that an earlier release stored mean today what they meant then."""

from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from ckb_lightning import CKBClassifier, PairedDataModule, from_config
from ckb_lightning.losses import CKBTerm, EntropyTerm
from ckb_lightning.prediction.checkpoints import read_checkpoint
from tests.helpers import RELEASED


def term(name, **arguments):
    """Return a loss term as a config file names it."""
    return {"class_path": f"ckb_lightning.losses.{name}", "init_args": arguments}


SELF_TRAINING = {
    "neighbours": term("NeighbourTerm"),
    "mcc": term("MCCTerm"),
    "ckb": term("CKBTerm"),
}


@pytest.fixture
def model_of(vectors):
    """Return a function that builds the model of a config in format 1."""

    def build(**settings):
        Path("old.yaml").write_text(yaml.safe_dump({"format_version": 1, "model": settings}))
        return from_config("old.yaml", source=vectors / "source.npz").model

    return build


def test_the_three_terms_of_the_recommended_method_become_self_training(model_of):
    model = model_of(losses=SELF_TRAINING)
    assert model.hparams.losses == {}
    assert model.self_training.penalties is None


def test_a_changed_member_of_the_ensemble_becomes_a_penalty(model_of):
    losses = {"neighbours": term("NeighbourTerm", weight=2.0), "ckb": term("CKBTerm", weight=0.5)}
    callback = model_of(losses=losses, alignment_weight=3.0).self_training
    ((name, penalty),) = callback.penalties.items()
    assert (callback.weight, name, type(penalty), penalty.weight) == (2, "ckb", CKBTerm, 1.5)


def test_another_term_beside_self_training_stays_in_the_loss(model_of):
    model = model_of(losses=SELF_TRAINING | {"entropy": term("EntropyTerm")}, num_outputs=3)
    assert [type(x) for x in model.objective.terms.values()] == [EntropyTerm]
    assert model.self_training is not None
    assert model.hparams.num_classes == 3


def test_terms_without_the_switch_do_not_self_train(model_of):
    assert model_of(losses={"ckb": term("CKBTerm")}).self_training is None


def test_a_users_own_term_may_be_called_neighbours(model_of):
    model = model_of(losses={"neighbours": term("EntropyTerm")})
    assert model.self_training is None
    assert list(model.hparams.losses) == ["neighbours"]


@pytest.mark.slow
def test_a_stock_cli_opens_an_old_checkpoint_after_the_changelogs_step():
    folder = RELEASED / "0.3.0"
    torch.save(read_checkpoint(folder / "rsda/last.ckpt"), "new.ckpt")
    data = f"--data.source={folder}/source.csv", f"--data.target={folder}/target.csv"
    args = ["test", "--ckpt_path=new.ckpt", *data, "--trainer.logger=false"]
    scores = LightningCLI(CKBClassifier, PairedDataModule, args=args).trainer.callback_metrics
    then = yaml.safe_load((folder / "rsda/summary.json").read_text())["scores"]
    assert scores["test/accuracy"] == pytest.approx(then["test/accuracy"])
    assert torch.load("new.ckpt")["optimizer_states"]
