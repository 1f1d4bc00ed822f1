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
    ends = np.array([accuracy_interval(correct, count) for correct in range(count + 1)])
    for true_accuracy in np.linspace(0.01, 0.99, 50):
        covered = (ends[:, 0] <= true_accuracy) & (true_accuracy <= ends[:, 1])
        assert binom.pmf(np.flatnonzero(covered), count, true_accuracy).sum() >= 0.95
    assert np.ptp(ends, axis=1).max() < 2.2 / count**0.5


@pytest.mark.parametrize(("worst", "useful"), [(0.5, True), (None, False)])
def test_a_threshold_rarely_promises_too_much(worst, useful):
    rng = np.random.default_rng(0)
    confidence = np.linspace(0, 1, 5000)
    probability = np.full(5000, 0.89) if worst is None else np.minimum(worst + confidence, 0.99)
    thresholds = []
    for _ in range(300):
        sample = rng.choice(5000, 300)
        is_correct = rng.random(300) < probability[sample]
        thresholds.append(accept_above(confidence, confidence[sample], is_correct, 0.9))
    given = [threshold for threshold in thresholds if threshold is not None]
    assert sum(probability[confidence >= x].mean() < 0.9 for x in given) <= 0.05 * 300
    assert (len(given) > 270) == useful


@pytest.mark.accuracy
def test_a_regression_gets_intervals_that_cover(capsys, vector_run):
    inputs = torch.randn(2, 400, 4)
    values = 50 + 10 * (inputs.sum(2) + torch.randn(2, 400))
    files = save("s.csv", inputs[0], values[0]), save("t.csv", inputs[1], values[1])
    path = fit_command(*files, "--config", "regression", *RECIPE, steps=150) / "last.ckpt"
    checked = pd.DataFrame({"item": range(99), "label": values[1, :99].numpy()})
    checked.to_csv("check.csv", index=False)
    # The panel allows for a shift, of which there is none here.
    for extra, max_coverage in ((("--data.target_labels", "check.csv"), 0.9), ((), 0.97)):
        ckb("predict", "--ckpt_path", path, "--interval", 0.8, "--output", "p.csv", *extra)
        intervals = pd.read_csv("p.csv")
        is_covered = pd.Series(values[1].numpy()).between(intervals.low, intervals.high)
        assert 0.7 < is_covered.mean() < max_coverage
    assert list(rows("p.csv")[0]) == ["item", "prediction", "low", "high"]
    low = CKBRegressor.load_from_checkpoint(path).predict("t.csv", interval=0.8).low
    np.testing.assert_allclose(low[:, 0], intervals.low, atol=1e-3)
    assert "between 0 and 1" in refusal(capsys, "predict", "--ckpt_path", path, "--interval", 90)
    classifier = "--ckpt_path", vector_run / "last.ckpt", "--interval", 0.9
    assert "Only a regression" in refusal(capsys, "predict", *classifier)
