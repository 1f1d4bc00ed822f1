"""Signals, through random convolution kernels."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from ckb_lightning import InputError, PairedDataModule, from_config
from tests.helpers import ckb, confidences, fit_command, fitted, refusal, small_model, summary


def waves(name, channels=2, gain=1.0, last=False):
    """Write and return signals whose class is their frequency, which no single step tells."""
    rng = np.random.default_rng(len(name))
    labels = np.arange(90) % 3
    frequencies = 0.3 + 0.4 * labels[:, None, None]
    phases = np.arange(48) * frequencies + rng.uniform(0, 7, (90, channels, 1))
    signals = (gain * np.sin(phases) + 0.1 * rng.normal(size=phases.shape)).astype("float32")
    np.savez(name, X=signals.transpose(0, 2, 1) if last else signals, y=labels)
    return signals


@pytest.mark.slow
def test_signals_from_fit_to_export(capsys):
    waves("s.npz")
    signals = waves("tt.npz", gain=2)
    flags = "--config", "method/recommended", "--pictures", "true", "--seed_everything", 1
    run = fit_command("s.npz", "tt.npz", *flags, steps=40)
    assert "signals of 2 channel(s) and 48 steps" in capsys.readouterr().out
    assert summary(run)["scores"]["test/accuracy"] == 1
    assert "<polyline" in (run / "report.html").read_text()
    ckb("compare", "--data.source", "s.npz", "--data.target", "tt.npz", "--permutations", 9)
    Path("s.npz").unlink()
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "model.onnx")
    exported = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": signals})[0]
    waves("tt.npz", gain=2, last=True)
    saved = "predict", "--ckpt_path", run / "last.ckpt"
    assert "shape [48, 2]" in refusal(capsys, *saved)
    ckb(*saved, "--data.channels_last", "true")
    for again in (exported.max(1), confidences("predictions.csv")):
        np.testing.assert_allclose(again, confidences(run / "predictions.csv"), atol=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_custom_backbone_gets_signals_in_their_own_shape(channels):
    signals = waves("s.npz", channels)
    backbone = torch.nn.Conv1d(channels, 4, 3)
    model = fitted(small_model(backbone=backbone), PairedDataModule("s.npz", signals))
    assert model.schema.shape == [channels, 48]
    assert len(model.predict(signals).items) == 90


@pytest.mark.slow
@pytest.mark.parametrize("form", ["list", "pairs", "padded"])
def test_signals_of_different_lengths_and_with_drop_outs(form):
    signals = waves("s.npz")
    labels = np.arange(90) % 3
    signals[::2, 0, 10:14] = signals[5, 1] = np.nan
    rows = [signal[:, : 24 + number // 4] for number, signal in enumerate(signals)]
    padded = np.stack(
        [np.pad(x, ((0, 0), (0, 48 - x.shape[1])), constant_values=np.nan) for x in rows]
    )
    source = {
        "list": (rows, labels),
        "pairs": list(zip(rows, labels, strict=True)),
        "padded": (padded, labels),
    }
    settings = {"max_steps": 40, "accelerator": "cpu"}
    run = from_config(
        "method/source_only",
        source=source[form],
        target=rows[::-1],
        trainer=settings,
        pictures=False,
    )
    result = run.fit().model.predict(rows)
    assert (np.array(result.predictions, int) == labels).mean() > 0.95
    alone = run.model.predict(rows[5]).embeddings[0]
    torch.testing.assert_close(alone, result.embeddings[5], atol=1e-4, rtol=0)
    beside_a_long_one = run.model.predict([*rows, np.tile(rows[0], 9)]).embeddings
    torch.testing.assert_close(beside_a_long_one[:-1], result.embeddings, atol=1e-4, rtol=0)
    bridged = run.data.domain("source").rows.array[0, 0, 9:15]
    np.testing.assert_allclose(bridged, np.linspace(*signals[0, 0, [9, 14]], 6), atol=1e-6)


def test_doubtful_axes_are_not_guessed():
    waves("s.npz", last=True)
    with pytest.raises(InputError, match="channels_last=True"):
        PairedDataModule("s.npz", "s.npz").setup("fit")
    assert PairedDataModule("s.npz", channels_last=False).schema.shape == [48, 2]
