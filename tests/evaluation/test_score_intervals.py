"""The 95% intervals of scores, against how often they hold in repeated samples."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Profile
from ckb_lightning.evaluation.score_intervals import score_intervals

#: The true scores of the two models below.
TRUTHS = {"accuracy": norm.cdf(1), "auroc": norm.cdf(2**0.5), "mae": (2 / np.pi) ** 0.5}


@pytest.mark.parametrize("n_rows", [8, 200])
@pytest.mark.parametrize("name", TRUTHS)
def test_an_interval_holds_the_true_score(name, n_rows):
    rng = np.random.default_rng(0)
    profile = Profile.from_values([Column("x", "input")], np.zeros((n_rows, 1)))
    intervals = []
    for _ in range(200):
        noise = rng.normal(size=(n_rows, 1))
        if name == "mae":
            outcomes = Outcomes(Schema(REGRESSION, "vectors", [1], ["y"]))
            outcomes.add(noise, None, np.zeros((n_rows, 1)))
        else:
            labels = np.arange(n_rows) % 2
            chances = expit(noise + 2 * labels[:, None] - 1)
            outcomes = Outcomes(Schema(CLASSIFICATION, "vectors", [1], ["a", "b"]), positive=1)
            outcomes.add(chances[:, 0] > 0.5, np.hstack([1 - chances, chances]), labels)
        intervals.append(score_intervals(outcomes, profile)[name])

    low, high = np.array(intervals).T
    assert np.mean((low <= TRUTHS[name]) & (TRUTHS[name] <= high)) > 0.92
    assert np.mean(high - low) < 3.5 / n_rows**0.5
