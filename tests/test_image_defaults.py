"""What a fit on images chooses, how it fine-tunes, and where it says that it looks."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from lightning import Callback
from lightning.pytorch.accelerators import CUDAAccelerator
from PIL import Image
from timm.models._hub import save_for_hf
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

from ckb_lightning import CKBClassifier, InputError, PairedDataModule, from_config
from ckb_lightning.advice.heat_maps import heat_maps
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.networks import Backbone, Network, build_backbone
from ckb_lightning.networks.backbones import DEFAULT_BACKBONES
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.runs.settings import resolve_run_settings
from tests.helpers import ckb, fit_command, fitted, refusal, small_model, write_images

DINO, TINY = DEFAULT_BACKBONES["images"], {"backbone": "test_vit", "pretrained": False}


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


def test_the_backbone_waits_for_the_head_and_its_teacher(images):
    moved, taught = [], []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            moved.append(not torch.equal(model.network.backbone.module.pos_embed, first))
            taught.append(model.self_training.teacher is not None)

    run = from_config(
        "images",
        source=images / "source",
        target=images / "target",
        model=TINY | {"freeze_backbone": False, "num_classes": 3},
        data={"batch_size": 4, "image_size": 160},
        trainer={"max_steps": 10, "accelerator": "cpu", "callbacks": [Watch()]},
        pictures=False,
    )
    first, images = run.model.network.backbone.module.pos_embed.clone(), torch.rand(2, 3, 160, 160)
    run.model.use_data(run.data)
    before = run.model.eval().network.embed(images)
    model = run.fit().model.eval()
    assert (taught.index(True), moved.index(True)) == (2, 3)
    anchor, network = model.self_training.teacher.anchor, model.network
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
    run = from_config(
        *["regression"] * ("values" in case),
        "method/ckb" if "paper" in case else "method/recommended",
        source=(inputs, np.arange(16) % 2),
        target=inputs,
        model=TINY | {"warmup": 1},
        data={"batch_size": 16, "image_size": 32},
    )
    run.model.use_data(run.data)
    batch = run.data.train_dataloader()[0]["source"][0]
    found = run.model.train()._augment(batch)
    assert (found[..., :10].mean((1, 2, 3)) > found[..., -10:].mean((1, 2, 3)) + 0.3).all()
    assert torch.equal(found, batch) == (case != "classes")


def test_a_frozen_backbone_embeds_a_dataset_once(monkeypatch):
    embedded, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda s, x: embedded.append(len(x)) or forward(s, x))
    sets = (TensorDataset(torch.rand(20, 3, 32, 32), torch.arange(20) % 2) for _ in "st")
    fitted(small_model(**TINY, freeze_backbone=True), PairedDataModule(*sets, 8), 10)
    assert sum(embedded) == 40


def test_a_dataset_is_named_by_its_class_to_idx():
    class Reversed(ImageFolder):
        def find_classes(self, root):
            return ["blue", "green", "red"], {"blue": 2, "green": 1, "red": 0}

    write_images(Path("s"), 1)
    assert list(read(Reversed("s"), ReadOptions()).labels) == ["blue", "green", "red"]


def test_a_folder_of_domains_is_refused_unless_they_are_the_classes(images):
    with pytest.raises(InputError, match=r"same subfolders.*label_column=0"):
        PairedDataModule(images, images / "target").setup("fit")
    assert PairedDataModule(images, label_column=0).schema.outputs == ["source", "target"]


def test_a_list_takes_the_folder_that_holds_its_images():
    write_images(Path("set"), 3)
    Path("set/lists/red").mkdir(parents=True)
    shutil.copy("set/blue/blue_0.png", "set/lists/red/red_0.png")
    text = "".join(f"{x.parent.name}/{x.name} 0\n" for x in sorted(Path("set").glob("*/*.png")))
    Path("set/lists/all.txt").write_text(text)
    assert not any("lists" in x for x in read("set/lists/all.txt", ReadOptions()).rows.paths)
    Path("set/lists/here.txt").write_text("set/red/red_0.png 0\n")
    with pytest.raises(InputError, match="image_root"):
        read("set/lists/here.txt", ReadOptions())


def test_a_resume_notices_another_image_of_the_same_size(images, capsys):
    shutil.copytree(images / "target", "t")
    Image.new("RGB", (8, 8), "red").save("t/red/plain.bmp")
    run = fit_command(images / "source", "t", "--config", "method/ckb")
    Image.new("RGB", (8, 8), "blue").save("t/red/plain.bmp")
    assert "has changed" in refusal(capsys, "fit", "--ckpt_path", run / "last.ckpt")


def test_a_timm_classifier_keeps_its_normalisation():
    model = CKBClassifier.from_classifier(timm.create_model("test_vit", num_classes=2))
    model.adopt(Schema(CLASSIFICATION, "images", [3, 160, 160], ["0", "1"]))
    assert model.network.inputs(torch.zeros(3, 1, 1)).flatten().tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("MobileViT", {"hidden_sizes": [16] * 3, "neck_hidden_sizes": [8] * 6 + [16]}),
        ("MobileNetV2", {"depth_multiplier": 0.35}),
        ("EfficientNet", {"width_coefficient": 0.25, "depth_coefficient": 0.2, "hidden_dim": 320}),
    ],
)
def test_a_transformers_model_gets_what_its_processor_would_give(kind, sizes):
    config = getattr(transformers, f"{kind}Config")(image_size=64, **sizes)
    getattr(transformers, f"{kind}Model")(config).save_pretrained("folder")
    (processor := getattr(transformers, f"{kind}ImageProcessor")()).save_pretrained("folder")
    network, given = Network(build_backbone("folder", pretrained=True), [4], 2).eval(), []
    network.adopt_schema(Schema(CLASSIFICATION, "images", [3, 64, 64], ["a", "b"]))
    network.backbone.module.register_forward_pre_hook(lambda _, x: given.append(x[0]))
    network(torch.tensor([1.0, 0.2, 0]).view(1, 3, 1, 1).expand(1, 3, 64, 64))
    expected = processor(Image.new("RGB", (64, 64), (255, 51, 0)), return_tensors="pt")
    torch.testing.assert_close(given[0][0, :, 32, 32], expected.pixel_values[0, :, 32, 32])


def test_weights_load_under_the_names_of_an_earlier_transformers():
    from safetensors.torch import load_file

    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained("dino")  # It writes the first names.
    first, images = build_backbone("dino", pretrained=True).eval(), torch.rand(1, 3, 28, 28)
    again = build_backbone("dino", pretrained=True, saved=first.description).eval()
    stored = load_file("dino/model.safetensors")
    again.load_state_dict({f"module.model.{name}": x for name, x in stored.items()})
    torch.testing.assert_close(again(images), first(images))


def spots(count):
    """The class is the colour of a spot in one of the four quarters."""
    pixels, places = np.full((count, 32, 32, 3), 60, np.uint8), np.arange(count) // 2 % 4
    for number, (image, place) in enumerate(zip(pixels, places, strict=True)):
        row, column = 16 * np.array(divmod(place, 2))
        image[row : row + 16, column : column + 16, number % 2] = 255
    return pixels, np.arange(count) % 2, places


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


def as_files(pixels):
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"{number}.png")
    return [f"{number}.png" for number in range(len(pixels))]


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


@pytest.mark.parametrize("method", ["recommended", "ckb"])
def test_only_a_pretrained_transformers_last_blocks_learn_and_slowly(method, images):
    save_for_hf(timm.create_model("test_vit"), "vit", safe_serialization=True)
    model = {"backbone": "vit", "freeze_backbone": False, "num_classes": 3}
    model = from_config("images", f"method/{method}", source=images / "source", model=model).model
    blocks, groups = (
        model.network.backbone.module.blocks,
        model.configure_optimizers()["optimizer"].param_groups,
    )
    assert set(groups[0]["params"]) == set(blocks[4:].parameters())
    assert (groups[0]["initial_lr"], groups[0]["weight_decay"]) == (pytest.approx(1e-5), 0)
