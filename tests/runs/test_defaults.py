"""The method, backbone and precision that a fit chooses when none is named."""

import subprocess

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from ckb_lightning.networks.backbones import DEFAULT_BACKBONES
from ckb_lightning.runs.precision import default_precision
from ckb_lightning.runs.settings import resolve_run_settings
from tests.helpers import PAPER, ROOT


def test_precision_follows_the_device(monkeypatch):
    monkeypatch.setattr(CUDAAccelerator, "is_available", lambda: True)
    for capabilities, expected in (("8.6\n9.0", "bf16-mixed"), ("8.6\n7.5", "16-mixed")):
        monkeypatch.setattr(subprocess, "check_output", lambda *_, text, x=capabilities: x)
        assert default_precision("auto") == expected
        assert not torch.cuda.is_initialized()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for supported, expected in ((True, "bf16-mixed"), (False, "16-mixed")):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda answer=supported, **_: answer)
        assert (default_precision("auto"), default_precision("cpu")) == (expected, "32-true")


DINO = DEFAULT_BACKBONES["images"]


@pytest.mark.parametrize(
    ("flags", "gpu", "expected"),
    [
        ("", False, (DINO, True, 0)),
        ("", True, (DINO, False, 0.25)),
        ("--trainer.accelerator cpu", True, (DINO, True, 0)),
        ("--model.freeze_backbone false", False, (DINO, False, 0.25)),
        ("--config frozen", True, (DINO, True, 0)),
        ("--config images --config method/ckb --model.backbone other", False, ("other", True, 0)),
        ("--config frozen --config method/recommended", False, ("resnet50", True, 0)),
        ("--config method/ckb", False, ("resnet50", False, 0)),
        ("--model.backbone lenet", False, ("lenet", False, 0)),
    ],
)
def test_images_get_what_the_machine_can_afford(flags, gpu, expected, images, monkeypatch):
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: gpu))
    model = resolve_run_settings(
        "fit", [f"--data.source={images / 'source'}", *flags.split()]
    ).config.model
    assert (model.backbone, model.freeze_backbone, model.unfreeze) == expected


@pytest.mark.parametrize(
    ("args", "terms", "batch_norm"),
    [
        ([], {}, "target"),
        (list(PAPER), {"entropy", "ckb", "label_mmd"}, "target"),
        ([*PAPER, "--config", "authors"], {"entropy", "ckb", "label_mmd"}, "mixed"),
        (["--config", "benchmark/office31"], None, "mixed"),
        (["--config", str(ROOT / "tests/released/0.1.0/lenet/config.yaml")], None, "mixed"),
    ],
)
def test_only_a_fit_that_names_no_method_gets_the_recommended_one(
    cluster_files, args, terms, batch_norm
):
    model = resolve_run_settings("fit", [*args, "--data.source", cluster_files[0]]).config.model
    assert (model.losses and set(model.losses), model.batch_norm) == (terms, batch_norm)
    assert (model.self_training is not None) == (not args)


def test_images_with_no_other_flag_get_a_frozen_backbone_on_a_cpu(images):
    flags = [f"--data.source={images / 'source'}", "--trainer.accelerator=cpu"]
    is_frozen = [
        resolve_run_settings("fit", flags + extra).config.model.freeze_backbone
        for extra in ([], [*PAPER])
    ]
    assert is_frozen == [True, False]
