"""Heat maps of where in an image a model looks."""

import copy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from ckb_lightning import PairedDataModule
from ckb_lightning.advice.heat_maps import _last_spatial_layer, heat_maps
from ckb_lightning.networks import build_backbone
from tests.helpers import ckb, fit_command, fitted, refusal, small_model


def spots(count):
    """Return images, their classes and the quarter with a spot in the class's colour."""
    pixels = np.full((count, 32, 32, 3), 60, np.uint8)
    places = np.arange(count) // 2 % 4
    for number, (image, place) in enumerate(zip(pixels, places, strict=True)):
        row, column = 16 * np.array(divmod(place, 2))
        image[row : row + 16, column : column + 16, number % 2] = 255
    return pixels, np.arange(count) % 2, places


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["convolutions", "tokens"])
def test_a_heat_map_points_at_what_decides(kind):
    backbone = {
        "convolutions": nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.AdaptiveMaxPool2d(1)),
        "tokens": timm.create_model("test_vit", img_size=32, patch_size=8, depth=1, num_classes=0),
    }[kind]
    pixels, labels, places = spots(32)
    data = PairedDataModule((as_files(pixels), labels), as_files(pixels), 16, image_size=32)
    model = fitted(small_model(backbone=backbone, losses={}), data, 30)
    before = copy.deepcopy(model.state_dict())
    maps = heat_maps(model.predictor, torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    quarters = nn.functional.avg_pool2d(maps, 16).flatten(1).argmax(1)
    assert (quarters.numpy() == places).mean() > 0.9
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("family", ["Swin", "Swinv2", "FocalNet"])
def test_a_pooled_output_is_not_taken_for_tokens(family):
    sizes = {"image_size": 32, "patch_size": 8, "embed_dim": 16, "depths": [1]}
    config = getattr(transformers, f"{family}Config")(**sizes, num_heads=[1], window_size=4)
    config.hidden_sizes = [16]
    transformers.AutoModel.from_config(config).save_pretrained("model")
    backbone = build_backbone("model", pretrained=True).eval()
    layer = _last_spatial_layer(backbone, lambda: backbone(torch.rand(1, 3, 32, 32))[:, 0])
    assert layer is backbone.module.model.layernorm


def as_files(pixels):
    """Save each image as a PNG file, and return the files' names."""
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"{number}.png")
    return [f"{number}.png" for number in range(len(pixels))]


@pytest.mark.slow
def test_heat_maps_in_the_report_and_from_predict(images, vector_run, capsys):
    flags = "--config", "images", "--config", "method/ckb", "--data.image_size", 64
    run = fit_command(images / "source", images / "target", *flags, "--pictures", "true")
    assert "frozen, on the CPU" in capsys.readouterr().out
    assert (run / "report.html").read_text().count("Where the model looks") == 12
    predict = "predict", "--ckpt_path", run / "last.ckpt", "--heat_maps"
    ckb(*predict, "maps")
    assert len(list(Path("maps").iterdir())) == 18
    assert Image.open("maps/17_red_5.png").size == (64, 64)
    assert "not an empty folder" in refusal(capsys, *predict, "maps")
    assert "part of the target" in refusal(capsys, *predict, images / "target/maps")
    other = "predict", "--ckpt_path", vector_run / "last.ckpt", "--heat_maps", "more"
    assert "trained on images" in refusal(capsys, *other)
