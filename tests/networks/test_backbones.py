"""Backbones by name or from a folder: their weights, pooling and normalisation."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.export import export
from ckb_lightning.networks import Network, build_backbone
from ckb_lightning.networks.folding import fold_batch_norm
from tests.helpers import small_model, trainer


@pytest.fixture
def tiny_dinov2():
    """Save a tiny untrained DINOv2 with its own normalisation, and return its folder."""
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained("models/dino")
    Path("models/dino/preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3]}')
    return "models/dino"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_vit", "mobilenetv3_small_050", "lenet", "huggingface"])
def test_backbones_train_and_reload_without_their_origin(name, images, request):
    hub = name == "huggingface"
    backbone = request.getfixturevalue("tiny_dinov2") if hub else name
    model = small_model(backbone=backbone, pretrained=hub)
    runner = trainer(2)
    runner.fit(model, PairedDataModule(images / "source", images / "target", 4, image_size=32))
    runner.save_checkpoint("model.ckpt")
    shutil.rmtree("models", ignore_errors=True)
    loaded = CKBClassifier.load_from_checkpoint("model.ckpt")
    expected = model.predict(images / "target").probabilities
    torch.testing.assert_close(loaded.predict(images / "target").probabilities, expected)
    if hub:
        assert loaded.network.inputs.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
        program = torch.export.load(export(loaded, "model.pt2")[0]).module()
        inputs = torch.rand(3, 3, 32, 32)
        torch.testing.assert_close(program(inputs), loaded(inputs).softmax(1).detach())


def local_timm():
    """Save a timm model with an unusual argument in ``models``, and return it as timm loads it."""
    arguments = {"act_layer": "silu"}
    save_for_hf(
        timm.create_model("test_resnet", **arguments),
        "models",
        model_args=arguments,
        safe_serialization=True,
    )
    return timm.create_model("local-dir:models", pretrained=True, num_classes=0).eval()


@pytest.mark.parametrize("name", ["models", "local-dir:models", "./models/model.safetensors"])
def test_local_timm_weights_keep_their_arguments(name):
    original = local_timm()
    images = torch.rand(2, 3, 32, 32)
    first = build_backbone(name, pretrained=True)
    shutil.rmtree("models")
    again = build_backbone(name, pretrained=True, saved=first.description)
    again.load_state_dict(first.state_dict())
    torch.testing.assert_close(again.eval()(images), original(images))


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}


@pytest.mark.parametrize(
    ("kind", "sizes", "pool"),
    [
        ("vit_mae", TINY | {"patch_size": 8}, None),
        ("beit", TINY, lambda out: out.pooler_output),
        ("ijepa", TINY, lambda out: out.last_hidden_state.mean(1)),
        ("segformer", {"depths": [1] * 4}, lambda out: out.last_hidden_state.mean((2, 3))),
        ("mobilevit", {"hidden_sizes": [16] * 3}, lambda out: out.pooler_output),
    ],
)
def test_each_transformer_is_pooled_as_it_was_trained(kind, sizes, pool):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained("folder")
    backbone = build_backbone("folder", pretrained=True).eval()
    images = torch.rand(2, 3, 32, 32)
    again = build_backbone("folder", pretrained=True, saved=backbone.description).eval()
    again.load_state_dict(backbone.state_dict())
    expected = pool(model(images)) if pool else backbone(images)
    torch.testing.assert_close(again(images), expected)
    assert expected.shape == (2, backbone.description["width"])


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit", "shared"])
def test_folding_batch_norm_keeps_the_features(name):
    class Shared(torch.nn.Sequential):
        def forward(self, images):
            features = self[0](images)
            return self[1](features) + features

    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
    model = Shared(*layers) if name == "shared" else timm.create_model(name, num_classes=0)
    images = torch.rand(4, 3, 160, 160)
    with torch.no_grad():
        model(images)  # So that the statistics are not the initial ones.
        folded = fold_batch_norm(model.eval(), torch.randn(1, 3, 160, 160))
        torch.testing.assert_close(folded(images), model(images), atol=1e-4, rtol=1e-4)
    assert any(hasattr(x, "running_mean") for x in folded.modules()) == (name == "shared")


def test_alexnet_ends_at_fc7():
    with torch.device("meta"):
        backbone = build_backbone("alexnet", pretrained=False)
        assert backbone(torch.zeros(2, 3, 227, 227)).shape == (2, backbone.description["width"])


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
    processor = getattr(transformers, f"{kind}ImageProcessor")()
    processor.save_pretrained("folder")
    network = Network(build_backbone("folder", pretrained=True), [4], 2).eval()
    given = []
    network.adopt_schema(Schema(CLASSIFICATION, "images", [3, 64, 64], ["a", "b"]))
    network.backbone.module.register_forward_pre_hook(lambda _, x: given.append(x[0]))
    network(torch.tensor([1.0, 0.2, 0]).view(1, 3, 1, 1).expand(1, 3, 64, 64))
    expected = processor(Image.new("RGB", (64, 64), (255, 51, 0)), return_tensors="pt")
    torch.testing.assert_close(given[0][0, :, 32, 32], expected.pixel_values[0, :, 32, 32])


def test_weights_load_under_the_names_of_an_earlier_transformers():
    from safetensors.torch import load_file

    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained("dino")  # It writes the first names.
    first = build_backbone("dino", pretrained=True).eval()
    images = torch.rand(1, 3, 28, 28)
    again = build_backbone("dino", pretrained=True, saved=first.description).eval()
    stored = load_file("dino/model.safetensors")
    again.load_state_dict({f"module.model.{name}": x for name, x in stored.items()})
    torch.testing.assert_close(again(images), first(images))
