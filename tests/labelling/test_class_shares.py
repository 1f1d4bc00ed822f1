"""Targets whose class shares have moved, and those that only look so."""

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score

from ckb_lightning import AdaptiveClassifier
from ckb_lightning.labelling import Problem, default_panel, label, relabel
from ckb_lightning.labelling.evidence import class_skew, cluster_support
from tests.helpers import clusters

QUICK = default_panel(steps=60)


@pytest.mark.parametrize("seed", range(3))
def test_support_and_skew_match_their_definitions(seed):
    torch.manual_seed(seed)
    target, true_labels = clusters([40] * 4, seed)
    problem = Problem(target, torch.eye(4)[true_labels], target)
    votes = {
        name: (4 * torch.eye(4)[true_labels] + 2 * torch.randn(160, 4)).softmax(1) for name in "abc"
    }
    a, b, c = (vote.argmax(1) for vote in votes.values())
    stability = (np.mean([accuracy_score(*x) for x in ((a, b), (a, c), (b, c))]) - 0.25) / 0.75
    expected = stability * problem.graph.modularity(sum(votes.values())) / 0.75
    assert cluster_support(problem, votes) == pytest.approx(expected)
    noise = {name: torch.randn(160, 4).softmax(1) for name in "abc"}
    assert cluster_support(problem, noise) < 0.02
    leaning = {"a": torch.tensor([[0.9, 0.1]]), "b": torch.tensor([[0.7, 0.3]])}
    assert class_skew(leaning, torch.tensor([0.4, 0.6])) == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.accuracy
def test_a_target_of_one_class_is_not_cut_into_pieces(seed):
    """It has also moved far along columns that say nothing of the class."""
    source, labels = clusters([40] * 8, seed, spread=2)
    target, _ = clusters([120], 9, spread=2)
    source = torch.cat([source, 0.02 * torch.randn(320, 2)], 1)
    target = torch.cat([target, 0.02 * torch.randn(120, 2) + 2], 1)
    labelling = label(source, labels, target, QUICK, seed)
    assert (labelling.labels.argmax(1) == 0).sum() >= (labelling.unadapted_classes == 0).sum() > 70
    assert (labelling.votes["columns"].argmax(1) == 0).float().mean() < 0.5


def test_without_a_source_such_a_target_keeps_its_predictions():
    source, labels = clusters([40] * 8, 0, spread=1.5)
    target, _ = clusters([150], 9, spread=1.5)
    means = torch.stack([source[labels == number].mean(0) for number in range(8)])
    logits = -torch.cdist(target, means)
    assert torch.equal(relabel(target, logits).labels.argmax(1), logits.argmax(1))


def moved_along_the_classes(gap, shift):
    """Return a source, labels, and a target that is shifted along the axis between two classes."""
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    source, target = rng.normal(size=(2, 400, 30))
    source[:, :4] += gap * labels[:, None]
    target[:, :4] += gap * labels[:, None] + shift
    return source, labels, target


@pytest.mark.parametrize(("gap", "min_accuracy"), [(3, 0.98), (1.5, 0.85)])
@pytest.mark.accuracy
def test_an_offset_along_the_classes_is_mended_if_the_target_is_spread_like_them(gap, min_accuracy):
    source, labels, target = moved_along_the_classes(gap, 2.5)
    model = AdaptiveClassifier(steps=50, random_state=0).fit(source, labels, X_target=target)
    assert model.score(target, labels) > min_accuracy
    assert "ambiguous_shift" not in [issue.code for issue in model.diagnosis_.issues]


@pytest.mark.accuracy
def test_an_ambiguous_shift_is_named_and_ten_labels_settle_it():
    source, labels, target = moved_along_the_classes(1, 5)
    target /= 2  # A sensor with less contrast, so that it is spread like one class.
    model = AdaptiveClassifier(steps=100, random_state=0).fit(source, labels, X_target=target)
    assert [issue.code for issue in model.diagnosis_.issues] == ["ambiguous_shift"]
    assert model.diagnosis_.estimate.low < model.score(target, labels) < 0.6
    model.fit(source, labels, X_target=target, y_target=dict(enumerate(labels[:10])))
    assert model.score(target, labels) >= 0.75
    assert not model.diagnosis_.estimate.disputed
