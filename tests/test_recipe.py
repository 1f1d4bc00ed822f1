"""The recommended recipe: its survey of the target, and what it does under label shift."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import normalize, one_hot
from torch.utils.data import TensorDataset

from ckb_lightning import PairedDataModule
from ckb_lightning.losses._source import SourceMemory
from ckb_lightning.losses._space import Graph
from ckb_lightning.losses._survey import survey
from ckb_lightning.losses.term import CleanView
from tests.helpers import RECOMMENDED, accuracy, assert_same_weights, fitted, small_model, trainer


def clusters(counts, seed, offset=0.0, spread=0.5):
    """Gaussian classes in 24 dimensions. ``offset`` moves them all, as a new sensor would."""
    centres, direction = torch.randn(11, 24, generator=torch.Generator().manual_seed(0)).split(10)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), 24, generator=torch.Generator().manual_seed(seed + 1))
    return centres[labels] + spread * noise + offset * direction, labels


def surveyed(source, target):
    shares = normalize(source[1].bincount().float(), p=1, dim=0)
    return survey(*source, target[0], shares)


def recipe(**settings):
    return small_model(losses=RECOMMENDED, batch_norm="target", **settings)


def module(source, target):
    pair = TensorDataset(*source), TensorDataset(*target)
    return PairedDataModule(*pair, 64, val_fraction=0, steps_per_epoch=100)


@pytest.mark.parametrize("seed", range(3))
def test_the_graph_matches_a_dense_adjacency_matrix(seed):
    rng = np.random.default_rng(seed)
    points, values = rng.normal(size=(40, 5)), rng.dirichlet(np.ones(4), 40)
    similarity = points @ points.T
    np.fill_diagonal(similarity, -99)
    ranked = similarity - 0.75 * np.sort(similarity)[:, -8:].mean(1)
    edges = (ranked >= np.sort(ranked)[:, [-8]]).astype(float)
    walk = (edges + edges.T) / (edges + edges.T).sum(1, keepdims=True)
    graph, same = Graph(torch.tensor(similarity)), np.equal.outer(*[values.argmax(1)] * 2)
    np.testing.assert_allclose(graph.mean(torch.tensor(values)), walk @ values)
    assert graph.agreement(torch.tensor(values)) == pytest.approx((walk * same).sum(1).mean())


def test_the_source_memory_keeps_a_rare_class_and_each_sample_once():
    def view(keys):
        return CleanView(keys, one_hot(keys, 700).float(), keys[:, None], torch.zeros(1, 2))

    memory = SourceMemory(SourceMemory.initial(view(torch.arange(2))))
    memory.write(view(torch.tensor([0, 0, 1])), torch.ones(3, dtype=torch.long))
    for keys in torch.arange(100, 700).split(50):
        memory.write(view(keys), torch.zeros(50, dtype=torch.long))
    rows, classes = memory.read()
    assert rows[classes == 1].argmax(1).tolist() == [0, 1]
    assert rows[classes == 0].argmax(1).tolist() == list(range(700 - 256, 700))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("counts", "shifted"),
    [([40] * 10, False), ([60] * 3, True), ([100, 70, 50, 30] + [14] * 6, True)],
)
def test_the_survey_tells_label_shift_from_an_offset(counts, shifted, seed):
    target = clusters(counts, seed + 9, offset=1)
    found = surveyed(clusters([50] * 10, seed), target)
    assert (found.shift > 0.4) == shifted and found.apart == 1 and not found.alike
    assert (found.labels.argmax(1) == target[1]).float().mean() > 0.97


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("distance", [0.5, 1, 2])
def test_an_offset_towards_one_class_is_not_label_shift(classes, distance):
    source, (inputs, labels) = clusters([70] * classes, 0), clusters([60] * classes, 1)
    towards = source[0][source[1] == 0].mean(0) - source[0][source[1] == 1].mean(0)
    data = module(source, (inputs + distance * towards, labels))
    assert accuracy(fitted(recipe(), data, 100), data) > 0.9


def test_the_survey_finds_the_shares_of_overlapping_classes():
    found = surveyed(clusters([900, 900], 0, spread=4), clusters([1600, 400], 1, spread=4))
    assert found.alike
    assert found.matched_shares.tolist() == pytest.approx([0.8, 0.2], abs=0.08)


@pytest.mark.parametrize("seed", range(24))
def test_the_survey_gives_probabilities_for_degenerate_data(seed):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    sources, targets, width = (int(rng.choice([1, 2, 9, 300])) for _ in range(3))
    count, distinct = int(rng.choice([2, 5, 40])), int(rng.choice([1, 3, 500]))
    pool = torch.randn(distinct, width) * (seed % 8 > 0)
    source, target = (pool[torch.randint(distinct, (size,))] for size in (sources, targets))
    found = survey(source, torch.randint(count, (sources,)), target, torch.ones(count) / count)
    for shares in (found.labels, found.matched_shares):
        assert (shares >= 0).all() and (shares.sum(-1) - 1).abs().max() < 1e-3
    assert all(0 <= value <= 1 for value in found[2:])


@pytest.mark.parametrize(
    ("source", "target", "gain"),
    [
        (clusters([50] * 10, 0), clusters([50] * 10, 1, offset=3), 0.1),
        (clusters([50] * 10, 0), clusters([60] * 3, 1, offset=1), -0.01),
        (clusters([50] * 10, 0, spread=1.5), clusters([50] * 10, 1, spread=1.5), -0.01),
        (clusters([600, 600], 0, spread=7), clusters([900, 150], 1, spread=7), 0.02),
    ],
    ids=["an offset", "3 of 10 classes", "no shift", "shifted shares of overlapping classes"],
)
def test_against_source_only(source, target, gain):
    data = module(source, target)
    adapted, plain = fitted(recipe(), data, 200), fitted(small_model(losses={}), data, 200)
    assert accuracy(adapted, data) >= accuracy(plain, data) + gain


def learning(**settings):
    torch.manual_seed(0)
    return recipe(backbone=nn.Linear(24, 24), **settings)


@pytest.mark.parametrize(("counts", "steps"), [([40] * 10, 20), ([60] * 3, 50)])
def test_label_shift_holds_a_learning_backbone_back_for_half_the_run(counts, steps):
    data, losses = module(clusters([50] * 10, 0), clusters(counts, 1, offset=1)), []
    model = learning()
    model.on_fit_start = lambda: model.objective.register_forward_hook(
        lambda _, inputs, outputs: losses.append(bool(outputs[0]))
    )
    fitted(model, data, 100)
    assert np.flatnonzero(losses).tolist() == list(range(steps, 100))
    assert "source_rows" not in model.objective.terms["neighbours"].get_extra_state()


@pytest.mark.parametrize(("offset", "count"), [(1, 3), (0, 10)], ids=["waiting", "alike"])
def test_resume_around_the_surveys_is_exact(offset, count):
    def run(*callbacks, path=None):
        model = learning()
        data = module(clusters([50] * 10, 0), clusters([50] * count, 1, offset))
        runner = trainer(90, callbacks=list(callbacks), enable_checkpointing=bool(callbacks))
        runner.fit(model, data, ckpt_path=path)
        return model

    whole = run(ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=15))
    for step in (15, 30, 60):
        assert_same_weights(run(path=f"step={step}.ckpt"), whole)


def test_a_target_like_the_source_gives_the_source_only_model():
    data = module(clusters([50] * 10, 0), clusters([50] * 10, 1))
    adapted, plain = fitted(recipe(), data, 100), fitted(small_model(losses={}), data, 100)
    inputs = clusters([5] * 10, 2)[0]
    torch.testing.assert_close(adapted.eval()(inputs), plain.eval()(inputs))
