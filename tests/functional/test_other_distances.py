"""The distances and losses of other methods, against outside implementations."""

import numpy as np
import ot
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel

from ckb_lightning import GaussianKernel, functional


@pytest.fixture
def pair():
    """Return both domains' features, then their labels. The target lacks the last class."""
    s = torch.randn(12, 4, dtype=torch.float64)
    t = torch.randn(10, 4, dtype=torch.float64) + 1
    return s, t, torch.arange(12) % 3, torch.arange(10) % 2


def test_coral_matches_numpy(pair):
    s, t = (x.numpy() for x in pair[:2])
    expected = np.linalg.norm(np.cov(s.T) - np.cov(t.T)) ** 2 / (4 * 4**2)
    assert float(functional.coral(*pair[:2])) == pytest.approx(expected)


def test_classwise_mmd_matches_scikit_learn(pair):
    s, t, ys, yt = pair
    values = []
    for a, b in ((s[ys == c], t[yt == c]) for c in (0, 1)):  # The target lacks class 2.
        means = [rbf_kernel(x, y, gamma=1 / 5).mean() for x, y in ((a, a), (b, b), (a, b))]
        values.append(means[0] + means[1] - 2 * means[2])
    value = functional.classwise_mmd(*pair, kernel=GaussianKernel(5.0))
    assert float(value) == pytest.approx(np.mean(values))


def test_classwise_ot_matches_pot(pair):
    s, t, ys, yt = pair
    scale = euclidean_distances(torch.cat([s, t]), squared=True).mean()
    costs = [euclidean_distances(s[ys == c], t[yt == c], squared=True) / scale for c in (0, 1)]
    values = [ot.sinkhorn2(ot.unif(4), ot.unif(5), cost, 0.05, numItermax=9999) for cost in costs]
    assert float(functional.classwise_ot(*pair)) == pytest.approx(np.mean(values), rel=5e-3)


def test_entropy_and_class_confusion_match_their_definitions(pair):
    logits = 3 * pair[0]
    expected = entropy(softmax(logits.numpy(), 1), axis=1).mean()
    assert float(functional.entropy(logits)) == pytest.approx(expected)
    p = softmax(logits.numpy() / 2.5, 1)
    matrix = p.T @ np.diag(1 + np.exp(-entropy(p, axis=1))) @ p
    matrix /= matrix.sum(1, keepdims=True)
    assert float(functional.class_confusion(logits)) == pytest.approx((4 - matrix.trace()) / 4)
    only_first = functional.class_confusion(logits, class_weights=torch.eye(4)[0])
    assert float(only_first) == pytest.approx(1 - matrix[0, 0])


@pytest.mark.parametrize("seed", range(10))
def test_classwise_mmd_is_never_negative(seed):
    torch.manual_seed(seed)
    x = torch.randn(30, 4)
    y = torch.arange(30) % 3
    order = torch.randperm(30)
    assert 0 <= functional.classwise_mmd(x, x[order], y, y[order]) < 1e-5
