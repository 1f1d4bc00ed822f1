"""Texts through a tiny local encoder, and signals through random kernels."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.networks.texts import TextEncoder
from tests.helpers import ckb, column, fit_command, fitted, refusal, small_model, summary

WORDS = ["good", "bad", "the", "a", "film", "book", "was"]


def confidence(path):
    return np.array(column(path, "confidence"), float)


def reviews(name, noun):
    rng = np.random.default_rng(0)
    texts = [
        f'{" ".join(rng.choice(WORDS[2:4], n % 5))} "{noun}",\nwas {WORDS[n % 2]}'
        for n in range(60)
    ]
    texts[0] += " good" * 99
    pd.DataFrame({"stars": 3, "text": texts, "label": WORDS[:2] * 30}).to_csv(name, index=False)
    return texts


def test_texts_from_fit_to_export(capsys, monkeypatch):
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("local/bert")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=12, max_position_embeddings=42, intermediate_size=8, **sizes
    )
    (encoder := transformers.BertModel(config).eval()).save_pretrained("local/bert")
    reviews("s.csv", "film")
    texts = reviews("t.csv", "book")
    flags = "--data.text_column", "text", "--model.backbone", "local/bert"
    ckb("compare", "--data.source", "s.csv", "--data.target", "t.csv", *flags, "--permutations", 9)
    printed = capsys.readouterr()
    assert "true labels" in printed.out and "longer than 40 tokens" in printed.err
    with monkeypatch.context() as patch:
        patch.setattr(TextEncoder, "_tokens", lambda *_: pytest.fail("The cache was missed."))
        data = PairedDataModule("s.csv", "t.csv", text_column="text")
        fitted(small_model(backbone="local/bert"), data, 2)
    run = fit_command("s.csv", "t.csv", *flags, "--pictures", "true", steps=60)
    assert (
        summary(run)["scores"]["test/accuracy"] > 0.9
        and "was bad" in (run / "report.html").read_text()
    )

    shutil.rmtree("local")
    Path("s.csv").unlink()
    expected, model = (
        confidence(run / "predictions.csv"),
        CKBClassifier.load_from_checkpoint(run / "last.ckpt"),
    )
    np.testing.assert_allclose(model.predict(texts).confidence, expected, atol=1e-4)
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "out")
    about = json.loads(Path("out/model.json").read_text())
    tokenizer = Tokenizer.from_file(f"out/{about['tokenizer']}")
    tokenizer.enable_padding(pad_id=about["padding"])
    ids = np.array([text.ids for text in tokenizer.encode_batch(texts)])
    found = onnxruntime.InferenceSession("out/model.onnx").run(None, {"inputs": ids})[0]
    np.testing.assert_allclose(found.max(1), expected, atol=1e-4)
    plain = encoder(torch.tensor(ids[1:2][:, ids[1] > 0])).last_hidden_state.mean(1)
    assert torch.cosine_similarity(plain, model.network.embed(torch.tensor(ids[1:2]))) > 0.9999


def waves(name, channels=2, gain=1.0, last=False):
    """The class is the frequency, at any phase, so no single step tells it."""
    rng, labels = np.random.default_rng(len(name)), np.arange(90) % 3
    phases = np.arange(48) * (0.3 + 0.4 * labels[:, None, None]) + rng.uniform(
        0, 7, (90, channels, 1)
    )
    signals = (gain * np.sin(phases) + 0.1 * rng.normal(size=phases.shape)).astype("float32")
    np.savez(name, X=signals.transpose(0, 2, 1) if last else signals, y=labels)
    return signals


def test_signals_from_fit_to_export(capsys):
    waves("s.npz")
    signals = waves("tt.npz", gain=2)
    run = fit_command(
        "s.npz", "tt.npz", "--config", "method/recommended", "--pictures", "true", steps=40
    )
    assert "signals of 2 channel(s) and 48 steps" in capsys.readouterr().out
    assert (
        summary(run)["scores"]["test/accuracy"] == 1
        and "<polyline" in (run / "report.html").read_text()
    )
    ckb("compare", "--data.source", "s.npz", "--data.target", "tt.npz", "--permutations", 9)
    Path("s.npz").unlink()
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "model.onnx")
    found = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": signals})[0]
    waves("tt.npz", gain=2, last=True)
    saved = "predict", "--ckpt_path", run / "last.ckpt"
    assert "shape [48, 2]" in refusal(capsys, *saved)
    ckb(*saved, "--data.channels_last", "true")
    for again in (found.max(1), confidence("predictions.csv")):
        np.testing.assert_allclose(again, confidence(run / "predictions.csv"), atol=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_custom_backbone_gets_signals_in_their_own_shape(channels):
    signals = waves("s.npz", channels)
    backbone = torch.nn.Conv1d(channels, 4, 3)
    model = fitted(small_model(backbone=backbone), PairedDataModule("s.npz", signals))
    assert model.schema.shape == [channels, 48] and len(model.predict(signals).items) == 90
