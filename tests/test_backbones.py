"""Named backbones, and the cache of a frozen one's features."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.data.cache import Entry, FeatureCache, digest
from ckb_lightning.export import export
from ckb_lightning.networks import Backbone, build_backbone
from tests.helpers import assert_same_weights, ckb, column, fit_command, small_model, trainer


@pytest.fixture
def tiny_dinov2():
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained("models/dino")
    Path("models/dino/preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3]}')
    return "models/dino"


@pytest.mark.parametrize("name", ["test_vit", "mobilenetv3_small_050", "lenet", "huggingface"])
def test_backbones_train_and_reload_without_their_origin(name, images, request):
    hub = name == "huggingface"
    model = small_model(
        backbone=request.getfixturevalue("tiny_dinov2") if hub else name, pretrained=hub
    )
    runner = trainer(2)
    runner.fit(model, PairedDataModule(images / "source", images / "target", 4, image_size=32))
    runner.save_checkpoint("model.ckpt")
    shutil.rmtree("models", ignore_errors=True)
    loaded = CKBClassifier.load_from_checkpoint("model.ckpt")
    torch.testing.assert_close(
        *(m.predict(images / "target").probabilities for m in (model, loaded))
    )
    if hub:
        assert loaded.network.inputs.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
        program = torch.export.load(export(loaded, "model.pt2")[0]).module()
        inputs = torch.rand(3, 3, 32, 32)
        torch.testing.assert_close(program(inputs), loaded(inputs).softmax(1).detach())


def local_timm():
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
    original, images = local_timm(), torch.rand(2, 3, 32, 32)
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
    (model := transformers.AutoModel.from_config(config).eval()).save_pretrained("folder")
    backbone, images = build_backbone("folder", pretrained=True).eval(), torch.rand(2, 3, 32, 32)
    again = build_backbone("folder", pretrained=True, saved=backbone.description).eval()
    again.load_state_dict(backbone.state_dict())
    expected = pool(model(images)) if pool else backbone(images)
    torch.testing.assert_close(again(images), expected)
    assert expected.shape == (2, backbone.description["width"])


def test_a_frozen_backbone_embeds_each_image_once(images, monkeypatch):
    embedded, forward = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda s, x: embedded.append(len(x)) or forward(s, x))
    shutil.copytree(images / "target", "target")

    def fit(*extra):
        embedded.clear()
        run = fit_command(
            images / "source", "target", "--config", "frozen", "--trainer.max_steps", 20, *extra
        )
        return run, sum(embedded)

    (first, cold), (second, warm) = fit(), fit()
    assert (cold, warm) == (42, 0)
    assert_same_weights(first, second)
    ckb("predict", "--ckpt_path", second / "last.ckpt")
    assert column("predictions.csv") == column(second / "predictions.csv")
    Image.new("RGB", (9, 9), "red").save("target/red/red_0.png")
    assert fit()[1] == 1
    assert fit("--data.image_size", 40)[1] == fit("--seed_everything", 1)[1] == 42
    for shard in Path(".cache").rglob("*.npz"):
        shard.write_bytes(shard.read_bytes()[:100])
    assert fit()[1] == 42


def test_concurrent_runs_share_the_work():
    files, computed = [digest(bytes([number])) for number in range(5)], []

    def compute(positions):
        computed.extend(positions)
        return {i: Entry(np.full(2, i, np.float32), files[i]) for i in positions}

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: FeatureCache({}, "").fill(files, compute), range(3)))
    assert sorted(computed) == list(range(5))
    assert all(result[files[3]].embedding.tolist() == [3, 3] for result in results)


def test_alexnet_ends_at_fc7():
    with torch.device("meta"):
        backbone = build_backbone("alexnet", pretrained=False)
        assert backbone(torch.zeros(2, 3, 227, 227)).shape == (2, backbone.description["width"])
