"""The panel: each learner, the evidence, and the consensus."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis
from torch.nn.functional import one_hot

from ckb_lightning.core.errors import InputError
from ckb_lightning.labelling import Problem, default_panel, label
from ckb_lightning.labelling.classical_learners import LogisticLearner
from ckb_lightning.labelling.evidence import mean_offset, neighbour_overlap
from ckb_lightning.labelling.graph import NeighbourGraph
from tests.helpers import clusters

QUICK = default_panel(steps=40)


def problem(source, target):
    """Return the learners' ``Problem`` for two pairs of inputs and labels."""
    return Problem(source[0], one_hot(source[1]).float(), target[0])


def accuracy_of(probabilities, target):
    """Return the accuracy of probabilities, by a target's pair of inputs and labels."""
    return float((probabilities.argmax(1) == target[1]).float().mean())


@pytest.mark.parametrize("seed", range(3))
def test_the_graph_matches_a_dense_adjacency_matrix(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(40, 5))
    values = rng.dirichlet(np.ones(4), 40)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    similarity = points @ points.T
    np.fill_diagonal(similarity, -99)
    ranked = similarity - 0.75 * np.sort(similarity)[:, -8:].mean(1)
    edges = (ranked >= np.sort(ranked)[:, [-8]]).astype(float)
    walk = (edges + edges.T) / (edges + edges.T).sum(1, keepdims=True)
    graph = NeighbourGraph(torch.tensor(points))
    same = np.equal.outer(*[values.argmax(1)] * 2)
    np.testing.assert_allclose(graph.neighbour_mean(torch.tensor(values)), walk @ values)
    expected = (walk * same).sum(1).mean() - same.mean()
    assert graph.modularity(torch.tensor(values)) == pytest.approx(expected)


def test_the_evidence_matches_its_definitions():
    source, near, far = (clusters([99] * 3, seed, offset) for seed, offset in enumerate((0, 0, 3)))
    assert neighbour_overlap(problem(source, near)) == pytest.approx(0.5, abs=0.1)
    assert neighbour_overlap(problem(source, far)) < 0.02
    s = source[0].double().numpy()
    t = far[0].double().numpy()
    expected = mahalanobis(s.mean(0), t.mean(0), np.linalg.inv((np.cov(s.T) + np.cov(t.T)) / 2))
    assert mean_offset(problem(source, far)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.accuracy
def test_each_learner_is_right_where_its_assumption_holds(name):
    counts, offset = {
        "no shift": ([30] * 10, 0),
        "shift": ([30] * 10, 3),
        "absent classes": ([60] * 3, 0.5),
    }[QUICK[name].assumes]
    target = clusters(counts, 1, offset)
    vote = QUICK[name].vote(problem(clusters([40] * 10, 0), target))
    assert accuracy_of(vote, target) > 0.95
    assert (vote.sum(1) - 1).abs().max() < 1e-4


def test_the_linear_learner_finds_the_shares_of_overlapping_classes():
    pair = clusters([900, 900], 0, spread=4), clusters([1600, 400], 1, spread=4)
    assert LogisticLearner().vote(problem(*pair)).mean(0).tolist() == pytest.approx(
        [0.8, 0.2], abs=0.08
    )


@pytest.mark.parametrize("counts", [[40] * 10, [60] * 3, [100, 70, 50, 30] + [14] * 6])
@pytest.mark.accuracy
def test_the_consensus_holds_under_an_offset_and_label_shift(counts):
    target = clusters(counts, 9, offset=1)
    labelling = label(*clusters([50] * 10, 0), target[0], QUICK)
    assert accuracy_of(labelling.labels, target) > 0.97
    assert sum(labelling.weights.values()) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.full_training
def test_a_vote_depends_on_neither_the_scale_nor_the_other_learners():
    inputs, labels = clusters([30] * 3, 0, spread=2)
    target, _ = clusters([30] * 3, 1, 1, 2)
    unscaled = label(inputs, labels, target, QUICK)
    scaled = label(inputs / 2**20, labels, target / 2**20, QUICK)
    torch.testing.assert_close(scaled.labels, unscaled.labels)
    alone = label(inputs, labels, target, {"ckb": QUICK["ckb"]})
    assert torch.equal(alone.votes["ckb"], unscaled.votes["ckb"])
    assert not torch.allclose(unscaled.votes["ckb"], unscaled.votes["mcc"], atol=0.01)


@pytest.mark.slow
@pytest.mark.full_training
def test_hundreds_of_classes_get_learners_that_need_no_training():
    centres = torch.randn(300, 64)
    labels = torch.arange(1500) % 300
    source, target = centres[labels] + torch.randn(2, 1500, 64)
    labelling = label(source, labels, target + 0.3 * torch.randn(64))
    assert "ckb" not in labelling.votes
    assert labelling.labels.amax(1).mean() > 0.7
    assert accuracy_of(labelling.labels, (target, labels)) > 0.95


def test_a_learner_is_one_class():
    @dataclass
    class Nearest:
        assumes: str = "no shift"

        def vote(self, problem):
            return problem.labels[torch.cdist(problem.target, problem.source).argmin(1)]

    inputs, labels = clusters([20] * 3, 0)
    target = clusters([20] * 3, 1)
    labelling = label(inputs, 2 * labels, target[0], {"nearest": Nearest()})
    assert torch.equal(labelling.labels.argmax(1), 2 * target[1])


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.full_training
def test_degenerate_data_gives_probabilities(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    sources, targets = (int(rng.choice([2, 9, 150])) for _ in range(2))
    width, count, distinct = (int(rng.choice(x)) for x in ([1, 2, 300], [2, 5, 40], [1, 3, 500]))
    pool = torch.randn(distinct, width)
    if seed % 8 == 0:
        pool.zero_()
    source, target = (pool[torch.randint(distinct, (size,))] for size in (sources, targets))
    labels = torch.randint(count, (sources,))
    probabilities = label(source, labels, target, default_panel(steps=3)).labels
    assert (probabilities >= 0).all()
    assert (probabilities.sum(1) - 1).abs().max() < 1e-3


@pytest.mark.parametrize("moved", ["an instrument", "the inputs"])
@pytest.mark.accuracy
def test_regression_takes_out_only_an_offset_that_the_inputs_cannot_explain(moved):
    causes = torch.randn(2, 200, 3)
    mixing = torch.randn(3, 12)
    causes[1] += moved == "the inputs"
    source, target = causes @ mixing + 0.02 * torch.randn(2, 200, 12)
    target += (moved == "an instrument") * 3 * torch.randn(12)
    labelling = label(source, causes[0].sum(1), target, default_panel(False, steps=100))
    assert (labelling.labels[:, 0] - causes[1].sum(1)).abs().mean() < 1  # Centring would cost 3.
    assert (labelling.weights["centred"] > 0.9) == (moved == "an instrument")


@pytest.mark.parametrize(
    ("target", "message"),
    [(torch.ones(9, 5), "width"), (torch.ones(1, 24), "2 rows"), (torch.ones(9, 24) / 0, "NaN")],
)
def test_unusable_inputs_are_refused(target, message):
    with pytest.raises(InputError, match=message):
        label(*clusters([5, 5], 0), target)
