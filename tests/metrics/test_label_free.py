"""The scores that need no labels."""

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from sklearn import metrics

from ckb_lightning.metrics import BNM, ClassAMI, InformationMaximisation


def streamed(metric, parts, size=100):
    """Update a metric with tensors in batches of ``size`` rows, and return it."""
    for batch in zip(*(part.split(size) for part in parts), strict=True):
        metric.update(*batch)
    return metric


def test_label_free_scores_match_references_and_reject_collapse():
    labels = torch.arange(60) % 3
    features = 9 * torch.eye(3)[labels] + torch.randn(60, 3)
    p = (2 * torch.randn(60, 3) + features / 3).softmax(1)
    assert streamed(BNM(3), [p], 25).compute() == pytest.approx(np.linalg.norm(p, "nuc") / 180**0.5)
    information = (entropy(p.mean(0)) - entropy(p, axis=1).mean()) / np.log(3)
    metric = streamed(InformationMaximisation(3), [p], 25)
    assert metric.compute() == pytest.approx(information, 1e-5)
    agreement = metrics.adjusted_mutual_info_score(labels, p.argmax(1))
    assert streamed(ClassAMI(3), [p, features], 25).compute() == pytest.approx(agreement)
    collapsed = torch.eye(3)[[0] * 60]
    assert ClassAMI(3)(collapsed, features) == InformationMaximisation(3)(collapsed) == 0
