"""``ckb compare``, which measures how far apart two data sets are."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import blobs, ckb


@pytest.mark.slow
def test_compare_on_vectors_a_checkpoint_and_a_backbone(vector_files, vector_run, images, capsys):
    np.save("bare.npy", blobs(80, 1.5)[0])
    quick = "--permutations", 19, "--output", "out.json"
    ckb("compare", "--data.source", vector_files[0], "--data.target", vector_files[1], *quick)
    results = json.loads(Path("out.json").read_text())
    # The target is only moved, which MMD sees.
    assert results["mmd"]["p_value"] == 0.05
    assert "true labels" in capsys.readouterr().out
    bare = "--data.source", vector_files[0], "--data.target", "bare.npy"
    ckb("compare", *bare, *quick)
    assert "CKB needs labels" in capsys.readouterr().out
    ckb("compare", *bare, "--ckpt_path", vector_run / "last.ckpt", *quick)
    assert "predicted labels" in capsys.readouterr().out
    # Only the 15 held-out rows are tested, and as the network gets them: it has learnt the others.
    np.save("same.npy", blobs(400)[0])
    ckb("compare", *bare[:3], "same.npy", "--ckpt_path", vector_run / "last.ckpt", *quick)
    results = json.loads(Path("out.json").read_text())
    assert all(results[name]["p_value"] > 0.05 for name in ("mmd", "ckb"))
    same = "--data.source", images / "source", "--data.target", images / "source"
    ckb("compare", *same, "--model.backbone", "lenet", "--data.image_size", 28, *quick)
    results = json.loads(Path("out.json").read_text())
    assert results["ckb"] == pytest.approx({"value": 0, "p_value": 1}, abs=1e-4)
