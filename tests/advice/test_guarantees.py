"""Intervals and thresholds that hold as often as they promise."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom

from ckb_lightning import CKBRegressor
from ckb_lightning.advice import accept_above, accuracy_interval
from tests.helpers import ckb, fit_command, refusal, rows, save

RECIPE = "--config", "method/recommended"


@pytest.mark.parametrize("count", [5, 30, 200])
def test_the_accuracys_interval_covers(count):
    ends = np.array([accuracy_interval(right, count) for right in range(count + 1)])
    for truth in np.linspace(0.01, 0.99, 50):
        covered = (ends[:, 0] <= truth) & (truth <= ends[:, 1])
        assert binom.pmf(np.flatnonzero(covered), count, truth).sum() >= 0.95
    assert np.ptp(ends, axis=1).max() < 2.2 / count**0.5


@pytest.mark.parametrize(("worst", "useful"), [(0.5, True), (None, False)])
def test_a_threshold_rarely_promises_too_much(worst, useful):
    rng, confidence = np.random.default_rng(0), np.linspace(0, 1, 5000)
    chance = np.full(5000, 0.89) if worst is None else np.minimum(worst + confidence, 0.99)
    found = []
    for _ in range(300):
        sample = rng.choice(5000, 300)
        right = rng.random(300) < chance[sample]
        found.append(accept_above(confidence, confidence[sample], right, 0.9))
    given = [threshold for threshold in found if threshold is not None]
    assert sum(chance[confidence >= x].mean() < 0.9 for x in given) <= 0.05 * 300
    assert (len(given) > 270) == useful


@pytest.mark.accuracy
def test_a_regression_gets_intervals_that_cover(capsys, vector_run):
    inputs = torch.randn(2, 400, 4)
    values = 50 + 10 * (inputs.sum(2) + torch.randn(2, 400))
    files = (
        save(name, x, y) for name, x, y in zip(("s.csv", "t.csv"), inputs, values, strict=True)
    )
    path = fit_command(*files, "--config", "regression", *RECIPE, steps=150) / "last.ckpt"
    pd.DataFrame({"item": range(99), "label": values[1, :99].numpy()}).to_csv(
        "check.csv", index=False
    )
    # The panel allows for a shift, of which there is none here.
    for extra, most in ((("--data.target_labels", "check.csv"), 0.9), ((), 0.97)):
        ckb("predict", "--ckpt_path", path, "--interval", 0.8, "--output", "p.csv", *extra)
        found = pd.read_csv("p.csv")
        assert 0.7 < pd.Series(values[1].numpy()).between(found.low, found.high).mean() < most
    assert list(rows("p.csv")[0]) == ["item", "prediction", "low", "high"]
    low = CKBRegressor.load_from_checkpoint(path).predict("t.csv", interval=0.8).low
    np.testing.assert_allclose(low[:, 0], found.low, atol=1e-3)
    assert "between 0 and 1" in refusal(capsys, "predict", "--ckpt_path", path, "--interval", 90)
    classifier = "--ckpt_path", vector_run / "last.ckpt", "--interval", 0.9
    assert "Only a regression" in refusal(capsys, "predict", *classifier)
