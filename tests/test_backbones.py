"""Named backbones, and the cache of a frozen one's features."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from lightning.pytorch.utilities import move_data_to_device
from PIL import Image
from timm.models._hub import save_for_hf

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.data.cache import CacheEntry, FeatureCache, digest
from ckb_lightning.export import export
from ckb_lightning.networks import Backbone, build_backbone, embedding
from ckb_lightning.networks.folding import fold_batch_norm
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


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit", "shared"])
def test_folding_batch_norm_keeps_the_features(name):
    class Shared(torch.nn.Sequential):
        def forward(self, images):
            return self[1](found := self[0](images)) + found

    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)
    model = Shared(*layers) if name == "shared" else timm.create_model(name, num_classes=0)
    images = torch.rand(4, 3, 160, 160)
    with torch.no_grad():
        model(images)  # So that the statistics are not the initial ones.
        folded = fold_batch_norm(model.eval(), torch.randn(1, 3, 160, 160))
        torch.testing.assert_close(folded(images), model(images), atol=1e-4, rtol=1e-4)
    assert any(hasattr(x, "running_mean") for x in folded.modules()) == (name == "shared")


def test_precisions_never_mix_and_predict_agrees_with_the_fit(images, monkeypatch, capsys):
    monkeypatch.setattr(embedding, "_MIN_PARAMETERS", 0)
    monkeypatch.setattr(embedding, "has_bfloat16", lambda: True)

    def fit(*extra):
        flags = "--config", "frozen", "--trainer.max_steps", 6, "--trainer.limit_val_batches", 0
        run = fit_command(images / "source", images / "target", *flags, *extra)
        ckb("predict", "--ckpt_path", run / "last.ckpt", "--output", "again.csv")
        pair = [np.float32(column(x, "confidence")) for x in (run / "predictions.csv", "again.csv")]
        np.testing.assert_allclose(*pair, atol=2e-3)
        caches = len(list(Path(".cache/features-v1").iterdir()))
        return "bfloat16" in capsys.readouterr().out, caches

    assert fit() == (True, 1)
    assert fit("--model.embedding_precision", "float32") == (False, 2)
    assert fit() == (True, 2)  # Whatever the cache holds.
    assert "embedding_precision: bfloat16" in Path("runs/version_2/config.yaml").read_text()


def test_images_can_travel_as_bytes(images):
    data = PairedDataModule(images / "source", images / "target", 8, image_size=16)
    for rows in (data.split("train").rows, data.domain("source").rows):
        loader = data.train_dataloader()
        loader.splits[0].rows, loader.keeps_images_as_bytes = rows, True
        small, loader.keeps_images_as_bytes = loader[3], False
        assert small["source"][0].values.dtype == small["target"].values.dtype == torch.uint8
        torch.testing.assert_close(move_data_to_device(small, torch.device("cpu")), loader[3])


def test_concurrent_runs_share_the_work():
    files, computed = [digest(bytes([number])) for number in range(5)], []

    def compute(positions):
        computed.extend(positions)
        return {i: CacheEntry(np.full(2, i, np.float32), files[i]) for i in positions}

    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(lambda _: FeatureCache({}, "").get_or_compute(files, compute), range(3))
        )
    assert sorted(computed) == list(range(5))
    assert all(result[files[3]].embedding.tolist() == [3, 3] for result in results)


def test_alexnet_ends_at_fc7():
    with torch.device("meta"):
        backbone = build_backbone("alexnet", pretrained=False)
        assert backbone(torch.zeros(2, 3, 227, 227)).shape == (2, backbone.description["width"])
