"""How a fit on images augments them, and which parts of the backbone learn when."""

import numpy as np
import pytest
import timm
import torch
from lightning import Callback
from timm.models._hub import save_for_hf
from torch.utils.data import TensorDataset

from ckb_lightning import PairedDataModule, from_config
from tests.helpers import fitted, small_model

TINY = {"backbone": "test_vit", "pretrained": False}


@pytest.mark.slow
def test_the_backbone_waits_for_the_head_and_its_teacher(images):
    moved, taught = [], []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            moved.append(not torch.equal(model.network.backbone.module.pos_embed, first))
            taught.append(model.self_training.teacher.ensemble.model is not None)

    run = from_config(
        "images",
        source=images / "source",
        target=images / "target",
        model=TINY | {"freeze_backbone": False, "num_classes": 3},
        data={"batch_size": 4, "image_size": 160},
        trainer={"max_steps": 10, "accelerator": "cpu", "callbacks": [Watch()]},
        pictures=False,
    )
    first = run.model.network.backbone.module.pos_embed.clone()
    images = torch.rand(2, 3, 160, 160)
    run.model.use_data(run.data)
    before = run.model.eval().network.embed(images)
    model = run.fit().model.eval()
    assert (taught.index(True), moved.index(True)) == (2, 3)
    anchor = model.self_training.teacher.ensemble.model.anchor
    network = model.network
    anchored = torch.func.functional_call(network.backbone, anchor, (network.inputs(images),))
    torch.testing.assert_close(anchored, before)
    assert not torch.allclose(model.network.embed(images), before, atol=1e-3)
    stored = torch.load(run.folder / "last.ckpt")["callbacks"]["SelfTraining"]
    torch.testing.assert_close(stored["teacher"]["anchor"], anchor)


@pytest.mark.parametrize("case", ["classes", "values", "tensors", "paper's values"])
def test_no_default_augmentation_can_change_a_label(case):
    """The label is the side that is bright, or how bright it is."""
    pixels = np.zeros((16, 28, 28, 1), np.uint8)
    pixels[:, :, :14] = 200
    inputs = torch.tensor(pixels).permute(0, 3, 1, 2) / 255 if case == "tensors" else pixels
    configs = {
        "values": ["regression", "method/recommended"],
        "paper's values": ["regression", "method/ckb"],
    }
    run = from_config(
        *configs.get(case, ["method/recommended"]),
        source=(inputs, np.arange(16) % 2),
        target=inputs,
        model=TINY | {"warmup": 1},
        data={"batch_size": 16, "image_size": 32},
    )
    run.model.use_data(run.data)
    batch = run.data.train_dataloader()[0]["source"][0]
    augmented = run.model.train()._augment(batch)
    assert (augmented[..., :10].mean((1, 2, 3)) > augmented[..., -10:].mean((1, 2, 3)) + 0.3).all()
    assert torch.equal(augmented, batch) == (case != "classes")


def test_a_frozen_backbone_embeds_a_dataset_once(embedded):
    sets = (TensorDataset(torch.rand(20, 3, 32, 32), torch.arange(20) % 2) for _ in "st")
    fitted(small_model(**TINY, freeze_backbone=True), PairedDataModule(*sets, 8), 10)
    assert sum(embedded) == 40


@pytest.mark.parametrize("method", ["recommended", "ckb"])
def test_only_a_pretrained_transformers_last_blocks_learn_and_slowly(method, images):
    save_for_hf(timm.create_model("test_vit"), "vit", safe_serialization=True)
    model = {"backbone": "vit", "freeze_backbone": False, "num_classes": 3}
    model = from_config("images", f"method/{method}", source=images / "source", model=model).model
    blocks = model.network.backbone.module.blocks
    groups = model.configure_optimizers()["optimizer"].param_groups
    assert set(groups[0]["params"]) == set(blocks[4:].parameters())
    assert (groups[0]["initial_lr"], groups[0]["weight_decay"]) == (pytest.approx(1e-5), 0)
