"""Scores that are tallied a batch at a time, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION
from ckb_lightning.evaluation.outcomes import Outcomes


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_match_scikit_learn_when_classes_are_absent():
    scores, labels = torch.randn(50, 5), torch.arange(50) % 4 - 1
    truth, predicted = labels[labels >= 0], scores.argmax(1)[labels >= 0]
    outcomes = Outcomes(Schema(CLASSIFICATION, "vectors", [1], list("abcde")))
    for logits, part in zip(scores.split(7), labels.split(7), strict=True):
        outcomes.add(logits.argmax(1).numpy(), logits.softmax(1).numpy(), part.numpy())
    found = outcomes.scores()
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    balanced = metrics.balanced_accuracy_score(truth, predicted)
    assert found["mean_class_accuracy"] == pytest.approx(balanced)
    values = torch.randn(50, 2) + 1000
    guesses = values + torch.randn(50, 2) / 2
    outcomes = Outcomes(Schema(REGRESSION, "vectors", [1], ["a", "b"], label_mean=[1000, 1000]))
    for predicted, part in zip(guesses.split(7), values.split(7), strict=True):
        outcomes.add(predicted.numpy(), None, part.numpy())
    found = outcomes.scores()
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(values, guesses), 1e-4)
    assert found["r2"] == pytest.approx(metrics.r2_score(values, guesses), 1e-4)


def test_streamed_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    chance = rng.beta(1, 6, 20_000)
    truth, flagged = rng.random(20_000) < chance, chance > 0.3
    found = Outcomes(Schema(CLASSIFICATION, "vectors", [1], ["no", "yes"]), positive=1)
    for part in np.array_split(np.arange(20_000), 7):
        found.add(1 * flagged[part], np.stack([1 - chance, chance], 1)[part], 1 * truth[part])
    expected = {
        "accuracy": np.mean(truth == flagged),
        "commonest_class_accuracy": 1 - truth.mean(),
        "auroc": roc_auc_score(truth, chance),
        "recall": recall_score(truth, flagged),
        "precision": precision_score(truth, flagged),
    }
    for scores, tolerance in ((found.scores(), 1e-3), (found.expected.scores(), 0.02)):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=tolerance)
