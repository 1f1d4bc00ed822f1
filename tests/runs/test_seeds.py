"""A run's seed, and the caller's state that a run leaves alone."""

import os

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from ckb_lightning.advice import suggest
from tests.helpers import quiet_run
from tests.samples import SOURCE, TARGET


def test_every_rank_has_the_first_ones_drawn_seed(cluster_files, monkeypatch):
    seeds = []
    for rank in "01":
        monkeypatch.setenv("LOCAL_RANK", rank)
        seeds.append(quiet_run(source=cluster_files[0], seed_everything=True).data.hparams["seed"])
    assert seeds[0] == seeds[1] == int(os.environ["PL_GLOBAL_SEED"]) != 0


@pytest.mark.slow
def test_a_fit_takes_a_precision_plugin_and_leaves_the_seed_and_the_backbone_alone():
    backbone = nn.Sequential(nn.Linear(24, 8), nn.BatchNorm1d(8))
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    state = torch.manual_seed(123).get_state()
    plugins = {"plugins": [MixedPrecision("bf16-mixed", "cpu")]}
    run = quiet_run(source=SOURCE, target=TARGET[0], model={"backbone": backbone}, trainer=plugins)
    assert run.fit().trainer.precision == "bf16-mixed"
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    backbone.load_state_dict(run.model.network.backbone.module.state_dict())
    assert not torch.equal(backbone[0].weight, before["0.weight"])
    assert len(set(suggest(run.model, DataLoader(TARGET[0], 64), 5))) == 5
