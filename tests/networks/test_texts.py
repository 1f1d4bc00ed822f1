"""Texts, through a tiny local encoder."""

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

from ckb_lightning import CKBClassifier, InputError, PairedDataModule, Predictor
from ckb_lightning.networks import build_backbone
from ckb_lightning.networks.backbones import DEFAULT_BACKBONES
from ckb_lightning.networks.texts import TextEncoder
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.runs.settings import resolve_run_settings
from tests.helpers import ckb, confidences, fit_command, fitted, small_model, summary

WORDS = ["good", "bad", "the", "a", "film", "book", "was"]


def reviews(name, noun):
    """Write a table of reviews whose class is their last word, and return the texts."""
    rng = np.random.default_rng(0)
    texts = [
        f'{" ".join(rng.choice(WORDS[2:4], n % 5))} "{noun}",\nwas {WORDS[n % 2]}'
        for n in range(60)
    ]
    texts[0] += " good" * 99
    pd.DataFrame({"stars": 3, "text": texts, "label": WORDS[:2] * 30}).to_csv(name, index=False)
    return texts


def local_encoder():
    """Save a tiny untrained BERT with its tokeniser in ``local/bert``, and return the model."""
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("local/bert")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=12, max_position_embeddings=42, intermediate_size=8, **sizes
    )
    encoder = transformers.BertModel(config).eval()
    encoder.save_pretrained("local/bert")
    return encoder


@pytest.mark.slow
def test_texts_from_fit_to_export(capsys, monkeypatch):
    encoder = local_encoder()
    reviews("s.csv", "film")
    texts = reviews("t.csv", "book")
    flags = "--data.text_column", "text", "--model.backbone", "local/bert"
    ckb("compare", "--data.source", "s.csv", "--data.target", "t.csv", *flags, "--permutations", 9)
    printed = capsys.readouterr()
    assert "true labels" in printed.out
    assert "longer than 40 tokens" in printed.err
    with monkeypatch.context() as patch:
        patch.setattr(TextEncoder, "tokenize", lambda *_: pytest.fail("The cache was missed."))
        data = PairedDataModule("s.csv", "t.csv", text_column="text")
        fitted(small_model(backbone="local/bert"), data, 2)
    run = fit_command("s.csv", "t.csv", *flags, "--pictures", "true", steps=60)
    assert summary(run)["scores"]["test/accuracy"] > 0.9
    assert "was bad" in (run / "report.html").read_text()

    shutil.rmtree("local")
    Path("s.csv").unlink()
    expected = confidences(run / "predictions.csv")
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    np.testing.assert_allclose(model.predict(texts).confidence, expected, atol=1e-4)
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "out")
    description = json.loads(Path("out/model.json").read_text())
    tokenizer = Tokenizer.from_file(f"out/{description['tokenizer']}")
    tokenizer.enable_padding(pad_id=description["padding"])
    ids = np.array([text.ids for text in tokenizer.encode_batch(texts)])
    exported = onnxruntime.InferenceSession("out/model.onnx").run(None, {"inputs": ids})[0]
    np.testing.assert_allclose(exported.max(1), expected, atol=1e-4)
    mean_pooled = encoder(torch.tensor(ids[1:2][:, ids[1] > 0])).last_hidden_state.mean(1)
    embedding = model.network.embed(torch.tensor(ids[1:2]))
    assert torch.cosine_similarity(mean_pooled, embedding) > 0.9999


@pytest.mark.parametrize("mode", ["cls_token", "max_tokens", "lasttoken"])
def test_an_encoder_keeps_its_own_pooling_prompt_and_length(mode):
    encoder = local_encoder()
    Path("local/bert/1_Pooling").mkdir()
    for name, content in {
        "1_Pooling/config": {f"pooling_mode_{mode}": True},
        "sentence_bert_config": {"max_seq_length": 6},
        "config_sentence_transformers": {"prompts": {"q": "the "}, "default_prompt_name": "q"},
    }.items():
        Path(f"local/bert/{name}.json").write_text(json.dumps(content))
    backbone = build_backbone("local/bert", pretrained=True).eval()
    with pytest.warns(UserWarning, match="longer than 6 tokens"):
        embeddings = backbone(TextRows(["good", "a film was bad"]).take(np.arange(2)))
    for row, ids in zip(embeddings, ([2, 6, 4, 3], [2, 6, 7, 8, 10, 3]), strict=True):
        states = encoder(torch.tensor([ids])).last_hidden_state[0]
        pooled = {"cls_token": states[0], "max_tokens": states.amax(0), "lasttoken": states[-1]}
        assert torch.cosine_similarity(row, pooled[mode], 0) > 0.9999


def test_a_text_keeps_the_padding_token_that_closes_it():
    encoder = local_encoder()
    transformers.AutoTokenizer.from_pretrained("local/bert", pad_token="[SEP]").save_pretrained(
        "local/bert"
    )
    Path("local/bert/1_Pooling").mkdir()
    Path("local/bert/1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    backbone = build_backbone("local/bert", pretrained=True).eval()
    embeddings = backbone(TextRows(["good", "a [SEP] film"]).take(np.arange(2)))
    for row, ids in zip(embeddings, ([2, 4, 3], [2, 7, 3, 8, 3]), strict=True):
        last_state = encoder(torch.tensor([ids])).last_hidden_state[0, -1]
        torch.testing.assert_close(row, last_state, atol=1e-4, rtol=0)


def test_an_encoder_without_its_tokeniser_is_refused():
    local_encoder().save_pretrained("bare")
    with pytest.raises(InputError, match="has no tokeniser"):
        build_backbone("bare", pretrained=True)


SENTENCES = {
    "English": "It was the best pan that I have had in {} years, and it is still as good as new.",
    "German": "Es war die beste Pfanne, die ich in {} Jahren hatte, und sie ist noch wie neu.",
    "Chinese": "这是我{}年来用过的最好的锅",
}


@pytest.mark.parametrize("pair", ["English English", "English German", "Chinese Chinese"])
def test_the_default_encoder_knows_the_language_of_both_domains(pair):
    for name, language in zip("st", pair.split(), strict=True):
        texts = [SENTENCES[language].format(number) for number in range(20)]
        pd.DataFrame({"text": texts, "label": ["a", "b"] * 10}).to_csv(f"{name}.csv", index=False)
    name = resolve_run_settings(
        "fit", ["--data.source=s.csv", "--data.target=t.csv"]
    ).config.model.backbone
    assert (
        name == DEFAULT_BACKBONES["texts"] if pair == "English English" else "multilingual" in name
    )


@pytest.mark.slow
def test_other_columns_are_used_beside_the_texts():
    local_encoder()
    rng = np.random.default_rng(0)
    constant = {"text": "the film", "shop": ["a", "b"] * 60}
    source = pd.DataFrame({"price": rng.normal(5000, 900, 120), **constant})
    target = pd.DataFrame({"price": rng.normal(5000, 900, 120), **constant})
    for frame in (source, target):
        frame["label"] = np.where(frame.price + 900 * (frame.shop == "a") > 5450, "dear", "cheap")
    data = PairedDataModule(source, target, 32, text_column="text")
    fitted(small_model(backbone="local/bert"), data, 60).trainer.save_checkpoint("m.ckpt")
    result = CKBClassifier.load_from_checkpoint("m.ckpt").predict(target)
    assert (result.predictions == target.label).mean() > 0.9
    ckb("export", "--ckpt_path", "m.ckpt", "--output", "m.onnx")
    assert json.loads(Path("m.json").read_text())["columns"] == ["price", "shop=a", "shop=b"]
    columns = np.float32([target.price, target.shop == "a", target.shop == "b"]).T
    feed = {"inputs": np.tile([2, 6, 8, 3], (120, 1)), "columns": columns}
    exported = onnxruntime.InferenceSession("m.onnx").run(None, feed)[0]
    np.testing.assert_allclose(exported, result.probabilities, atol=1e-4)
    source["stars"] = np.where(source.label == "dear", 1, 5)
    with pytest.raises(InputError, match="read off from stars"):
        PairedDataModule(source, target, text_column="text").setup("fit")


def test_blank_texts_are_named_in_later_data():
    local_encoder()
    reviews("s.csv", "film")
    texts = reviews("t.csv", "book")
    flags = "--data.text_column", "text", "--model.backbone", "local/bert"
    predictor = Predictor.load(fit_command("s.csv", "t.csv", *flags) / "last.ckpt")
    assert not predictor.diagnose(texts).issues
    with pytest.warns(UserWarning, match=r"blank more often .* 'text' \(50% of rows, from 0%"):
        predictor.predict(texts + [" "] * 60)
