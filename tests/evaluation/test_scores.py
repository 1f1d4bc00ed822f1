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
    scores = torch.randn(50, 5)
    labels = torch.arange(50) % 4 - 1
    true_labels = labels[labels >= 0]
    predicted = scores.argmax(1)[labels >= 0]
    outcomes = Outcomes(Schema(CLASSIFICATION, "vectors", [1], list("abcde")))
    for logits, part in zip(scores.split(7), labels.split(7), strict=True):
        outcomes.add(logits.argmax(1).numpy(), logits.softmax(1).numpy(), part.numpy())
    tallied = outcomes.scores()
    assert tallied["accuracy"] == pytest.approx(metrics.accuracy_score(true_labels, predicted))
    balanced = metrics.balanced_accuracy_score(true_labels, predicted)
    assert tallied["mean_class_accuracy"] == pytest.approx(balanced)
    values = torch.randn(50, 2) + 1000
    predicted_values = values + torch.randn(50, 2) / 2
    outcomes = Outcomes(Schema(REGRESSION, "vectors", [1], ["a", "b"], label_mean=[1000, 1000]))
    for predicted, part in zip(predicted_values.split(7), values.split(7), strict=True):
        outcomes.add(predicted.numpy(), None, part.numpy())
    tallied = outcomes.scores()
    mae = metrics.mean_absolute_error(values, predicted_values)
    assert tallied["mae"] == pytest.approx(mae, 1e-4)
    assert tallied["r2"] == pytest.approx(metrics.r2_score(values, predicted_values), 1e-4)


def test_streamed_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    probability = rng.beta(1, 6, 20_000)
    true_labels = rng.random(20_000) < probability
    flagged = probability > 0.3
    outcomes = Outcomes(Schema(CLASSIFICATION, "vectors", [1], ["no", "yes"]), positive=1)
    for part in np.array_split(np.arange(20_000), 7):
        probabilities = np.stack([1 - probability[part], probability[part]], 1)
        outcomes.add(flagged[part].astype(int), probabilities, true_labels[part].astype(int))
    expected = {
        "accuracy": np.mean(true_labels == flagged),
        "commonest_class_accuracy": 1 - true_labels.mean(),
        "auroc": roc_auc_score(true_labels, probability),
        "recall": recall_score(true_labels, flagged),
        "precision": precision_score(true_labels, flagged),
    }
    for scores, tolerance in ((outcomes.scores(), 1e-3), (outcomes.expected.scores(), 0.02)):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=tolerance)
