"""A trained model, given back as the timm model, Hugging Face model or module that it began as."""

import json

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.linear_model import Ridge
from timm.models.deit import VisionTransformerDistilled
from torch import nn

from ckb_lightning import CKBClassifier, CKBRegressor, InputError, PairedDataModule, Predictor
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION
from ckb_lightning.export import export_original, to_original
from ckb_lightning.export.linear_head import fit_linear_head
from tests.helpers import blobs, ckb, fit_command, fitted, refusal, small_model, write_images
from tests.networks.test_texts import local_encoder, reviews

COLOURS = ["blue", "green", "red"]
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def tiny_vit(**settings):
    config = transformers.ViTConfig(image_size=32, patch_size=16, **TINY, **settings)
    return transformers.ViTForImageClassification(config)


def pictures(folder):
    return [Image.open(path) for path in sorted(folder.glob("*/*.png"))]


def timm_probabilities(folder, images):
    """Predict as a user of timm alone would, and return the class names too."""
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = model(torch.stack([transform(image) for image in images]))
    return logits.softmax(1), model.pretrained_cfg["label_names"]


def test_a_users_classifier_comes_back_with_its_calibration(vector_files):
    classifier = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    model = CKBClassifier.from_classifier(classifier, ["ant", "bee", "cat"])
    fitted(model, PairedDataModule(*vector_files), steps=20)
    model.network.calibration.temperature = 0.4
    rows = torch.from_numpy(blobs(20, 1.5)[0])

    original = to_original(model)
    assert original.state_dict().keys() == classifier.state_dict().keys()
    torch.testing.assert_close(original(rows).softmax(1), model.predict(rows).probabilities)

    classes, path = export_original(model, "out")
    assert json.loads(classes.read_text()) == ["ant", "bee", "cat"]
    classifier.load_state_dict(torch.load(path))
    torch.testing.assert_close(classifier.eval()(rows), original(rows))
    with pytest.raises(InputError, match="in use"):
        export_original(model, "out")


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_librarys_classifier_needs_no_class_at_the_command_line(library, images):
    if library == "timm":
        model = CKBClassifier.from_classifier(
            timm.create_model("test_vit", num_classes=3, img_size=32), COLOURS
        )
    else:
        model = CKBClassifier.from_classifier(tiny_vit(id2label=dict(enumerate(COLOURS))))
    assert model.network.backbone.description["classes"] == COLOURS
    data = PairedDataModule(images / "source", images / "target", image_size=32, batch_size=8)
    fitted(model, data, steps=5).predictor.save("model.ckpt")

    ckb("export", "--ckpt_path", "model.ckpt", "--original", "true")
    batch = torch.rand(4, 3, 32, 32)
    normalised = model.network.inputs(batch)
    if library == "timm":
        logits = timm.create_model("local-dir:original", pretrained=True).eval()(normalised)
    else:
        loaded = transformers.AutoModelForImageClassification.from_pretrained("original")
        assert list(loaded.config.id2label.values()) == COLOURS
        logits = loaded(normalised).logits
    torch.testing.assert_close(logits.softmax(1), model.predict(batch).probabilities)
    assert CKBClassifier.load_from_checkpoint("model.ckpt").classes == COLOURS


def test_a_changed_timm_model_is_not_rebuilt_from_its_name():
    classifier = timm.create_model("test_vit", num_classes=3, img_size=32)
    classifier.blocks[0].mlp.act = nn.Tanh()
    model = CKBClassifier.from_classifier(classifier)
    assert "library_model" not in model.network.backbone.description


@pytest.mark.parametrize(
    ("id2label", "expected"),
    [
        (["LABEL_0", "LABEL_1"], ["0", "1"]),
        (["crane", "owl", "crane"], ["crane (0)", "owl", "crane (2)"]),
    ],
)
def test_placeholders_and_repeats_in_id2label(id2label, expected):
    model = CKBClassifier.from_classifier(tiny_vit(id2label=dict(enumerate(id2label))))
    assert model.network.backbone.description["classes"] == expected


def test_a_classifier_that_averages_two_heads_is_refused():
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
    model = CKBClassifier.from_classifier(VisionTransformerDistilled(**sizes, num_classes=5))
    with pytest.raises(InputError, match=r"two heads.*adapt_model"):
        model(torch.randn(4, 3, 16, 16))


@pytest.mark.parametrize("kind", [CKBClassifier, CKBRegressor])
def test_a_named_backbone_with_no_bottleneck_comes_back_exactly(kind, images):
    paths = sorted((images / "source").glob("*/*.png"))
    pd.DataFrame({"path": paths, "label": np.arange(24) // 8 * 100}).to_csv("s.csv", index=False)
    model = small_model(kind, backbone="test_resnet", pretrained=False, bottleneck=[])
    fitted(model, PairedDataModule("s.csv", images / "target", image_size=32, batch_size=8), 3)
    batch = torch.rand(4, 3, 32, 32)
    original = to_original(model)
    assert type(original) is timm.models.ResNet
    torch.testing.assert_close(original(model.network.inputs(batch)), model.predictor(batch))


@pytest.mark.slow
def test_a_head_is_fitted_in_place_of_a_bottleneck(image_run, tmp_path, capsys):
    checkpoint = image_run / "last.ckpt"
    with pytest.raises(InputError, match="target's rows as data"):
        to_original(checkpoint)
    export = "export", "--ckpt_path", checkpoint, "--original", "true", "--output", "out"
    assert "50 rows or more" in refusal(capsys, *export)

    write_images(tmp_path / "more", per_class=20, seed=2)
    ckb(*export, "--data.target", "more")
    assert "% of held-out rows" in capsys.readouterr().err

    write_images(tmp_path / "unseen", per_class=5, seed=3)
    probabilities, names = timm_probabilities("out", pictures(tmp_path / "unseen"))
    expected = Predictor.load(checkpoint).predict("unseen")
    assert [names[index] for index in probabilities.argmax(1)] == expected.predictions
    assert set(expected.predictions) == set(COLOURS)


@pytest.mark.slow
def test_a_named_image_transformer_comes_with_its_processor(tmp_path):
    tiny_vit().vit.save_pretrained("vit")
    write_images(tmp_path / "images", per_class=20)
    flags = "--model.backbone", "vit", "--model.pretrained", "true", "--model.bottleneck", "[256]"
    run = fit_command("images", "images", "--config", "method/source_only", *flags, steps=30)
    with pytest.warns(InputWarning, match="held-out rows"):
        export_original(run / "last.ckpt", "out", "images")

    classify = transformers.pipeline("image-classification", "out", device="cpu")
    labels = [result[0]["label"] for result in classify(pictures(tmp_path / "images"))]
    assert labels == Predictor.load(run / "last.ckpt").predict("images").predictions


@pytest.mark.slow
def test_a_named_text_encoder_comes_with_its_tokeniser():
    local_encoder()
    reviews("s.csv", "film")
    texts = reviews("t.csv", "book")[1:]
    flags = "--data.text_column", "text", "--data.exclude_columns", "[stars]"
    run = fit_command("s.csv", "t.csv", *flags, "--model.backbone", "local/bert", steps=40)
    ckb("export", "--ckpt_path", run / "last.ckpt", "--original", "true", "--output", "out")

    classify = transformers.pipeline("text-classification", "out", device="cpu")
    labels = [result["label"] for result in classify(texts)]
    expected = Predictor.load(run / "last.ckpt").predict(texts).predictions
    assert np.mean(np.array(labels) == expected) > 0.95


def test_a_model_of_a_table_has_no_original(vector_run):
    with pytest.raises(InputError, match="ONNX"):
        to_original(vector_run / "last.ckpt")


def test_a_fitted_head_is_the_ridge_regression():
    features = 3 * torch.randn(80, 5) + 7
    values = features @ torch.randn(5, 1) * 100 + torch.randn(80, 1)
    head, _ = fit_linear_head(features, values, REGRESSION)
    mean_square = float((features - features.mean(0)).square().mean())
    reference = Ridge(alpha=0.5 * mean_square).fit(features, values)
    np.testing.assert_allclose(head.weight.ravel(), reference.coef_.ravel(), rtol=1e-2)


def test_a_head_that_cannot_follow_the_model_is_refused():
    features = torch.randn(200, 2)
    exclusive_or = features.prod(1, keepdim=True) * torch.tensor([5.0, -5.0])
    with pytest.raises(InputError, match="adapt_model"):
        fit_linear_head(features, exclusive_or, CLASSIFICATION)
