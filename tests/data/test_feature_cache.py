"""The cache of a frozen backbone's features."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ckb_lightning.data.cache import CacheEntry, FeatureCache, digest
from ckb_lightning.networks import embedding
from tests.helpers import assert_same_weights, ckb, column, fit_command


@pytest.mark.slow
def test_a_frozen_backbone_embeds_each_image_once(images, embedded):
    shutil.copytree(images / "target", "target")

    def fit(*extra):
        embedded.clear()
        flags = "--config", "frozen", "--trainer.max_steps", 20, *extra
        run = fit_command(images / "source", "target", *flags)
        return run, sum(embedded)

    first, cold = fit()
    second, warm = fit()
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


@pytest.mark.slow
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


def test_concurrent_runs_share_the_work():
    files = [digest(bytes([number])) for number in range(5)]
    computed = []

    def compute(positions):
        computed.extend(positions)
        return {i: CacheEntry(np.full(2, i, np.float32), files[i]) for i in positions}

    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(lambda _: FeatureCache({}, "").get_or_compute(files, compute), range(3))
        )
    assert sorted(computed) == list(range(5))
    assert all(result[files[3]].embedding.tolist() == [3, 3] for result in results)
