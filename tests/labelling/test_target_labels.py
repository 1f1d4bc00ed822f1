"""A few true labels of the target: choosing the rows, training and testing."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch.nn.functional import one_hot
from torch.utils.data import TensorDataset

from ckb_lightning import CKBClassifier, CKBRegressor, PairedDataModule, from_config
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.labelling import Problem
from ckb_lightning.labelling.target_labels import apply_target_labels, most_informative
from ckb_lightning.losses import LossTerm
from tests.helpers import (
    RECOMMENDED,
    assert_same_weights,
    ckb,
    clusters,
    column,
    fit_command,
    fitted,
    refusal,
    save,
    small_model,
    summary,
    trainer,
)

SOURCE = clusters([50] * 4, 0)


#: Two classes have traded places, which nothing but a label can show.
TARGET = clusters([50] * 4, 1)[0], torch.tensor([1, 0, 2, 3])[SOURCE[1]]


def answer(path, label_of):
    """Fill in the labels of a file from ``ckb suggest``, and return its items."""
    table = pd.read_csv(path)
    table.assign(label=[label_of(item) for item in table.item]).to_csv(path, index=False)
    return list(table.item)


def test_answers_spread_as_a_gaussian_process_does():
    problem = Problem(SOURCE[0], one_hot(SOURCE[1]).float(), TARGET[0])
    target_labels = torch.full((200, 2), torch.nan)
    rows = torch.arange(0, 200, 25)
    target_labels[rows] = torch.tensor([[0.4, 0.6], [0.55, 0.45]]).repeat_interleave(4, 0)
    votes = {"even": torch.full((200, 2), 0.5)}
    corrected, *_ = apply_target_labels(problem, votes, {"even": 1}, target_labels, CLASSIFICATION)
    process = GaussianProcessRegressor(RBF(0.6**0.5), alpha=0.3, optimizer=None)
    process.fit(problem.smoothed_target[rows], target_labels[rows] - 0.5)
    expected = 0.5 + process.predict(problem.smoothed_target)
    others = target_labels[:, 0].isnan()
    np.testing.assert_allclose(corrected[others], expected[others], atol=1e-4)


def test_answers_favour_the_learner_that_foretold_them():
    problem = Problem(SOURCE[0], one_hot(SOURCE[1]).float(), TARGET[0])
    true_labels = one_hot(TARGET[1])
    target_labels = torch.where(torch.arange(200)[:, None] % 10 == 0, true_labels, torch.nan)
    votes = {"wrong": problem.labels, "right": true_labels.float()}
    _, weights, *_ = apply_target_labels(
        problem, votes, {"wrong": 0.8, "right": 0.2}, target_labels, CLASSIFICATION
    )
    assert weights["right"] > 0.95


def test_telling_rows_are_doubtful_and_unlike_each_other_and_the_known():
    inputs, groups = clusters([40] * 6, 0)
    sure = torch.where((groups >= 4)[:, None], torch.tensor([1.0, 0.0]), 0.5)
    assert sorted(groups[most_informative(inputs, sure, 0, 4)].tolist()) == [0, 1, 2, 3]
    assert sorted(groups[most_informative(inputs, sure, 5, 3)].tolist()) == [1, 2, 3]


@pytest.mark.slow
def test_the_whole_loop(capsys):
    files = save("s.csv", *SOURCE), save("t.csv", *TARGET)
    recipe = "--config", "method/recommended", "--data.batch_size", 64
    first = fit_command(*files, *recipe, steps=100)
    ckb("suggest", "--ckpt_path", first / "last.ckpt", "--count", 12, "--output", "few.csv")
    asked = answer("few.csv", lambda item: int(TARGET[1][item]))
    message = refusal(capsys, "suggest", "--ckpt_path", first / "last.ckpt", "--output", "few.csv")
    assert "would be lost" in message
    pd.read_csv("few.csv")[["item", "label"]].to_csv("bare.csv", index=False)
    for name in ("few.csv", "bare.csv"):
        ckb("test", "--ckpt_path", first / "last.ckpt", "--data.target_labels", name)
        assert "no random sample" in capsys.readouterr().err

    second = fit_command(*files, *recipe, "--data.target_labels", "few.csv", steps=100)
    assert summary(first)["scores"]["test/accuracy"] == 0.5
    assert summary(second)["scores"]["test/accuracy"] > 0.95
    assert summary(second)["rows"].items() > {"target": 200, "scored": 188, "labelled": 12}.items()
    Path("few.csv").unlink()  # The checkpoint knows those rows by itself.
    saved = "--ckpt_path", second / "last.ckpt"
    ckb("suggest", *saved, "--count", 500)
    assert sorted(map(int, column("suggested.csv", "item"))) == sorted({*range(200)} - {*asked})

    ckb("suggest", *saved, "--count", 80, "--random", "true")
    answer("check.csv", lambda item: int(TARGET[1][item]))
    pd.concat(map(pd.read_csv, ("check.csv", "bare.csv"))).to_csv("both.csv", index=False)
    capsys.readouterr()
    ckb("test", *saved, "--data.target_labels", "both.csv", "--wanted_accuracy", 0.8)
    printed = capsys.readouterr()
    assert "on 80 of 200 rows" in printed.out
    assert "accepts 100% of the target" in printed.out
    assert "trained on 12" in printed.err
    assert "no random sample" not in printed.err
    other = from_config(target=save("new.csv", *clusters([9] * 4, 5)), ckpt_path=saved[1])
    assert other.test()["test/rows"] == 36
    assert len(other.suggest(36)) == 36


class Watch(LossTerm):
    """A loss term of zero, which keeps the target's labels of the last batch in ``seen``."""

    def forward(self, source, target):
        self.seen = target.labels.argmax(1), target.answers
        return 0 * target.scores.sum()


@pytest.mark.slow
@pytest.mark.parametrize("losses", [{}, {"watch": Watch()}], ids=["source only", "any term"])
def test_every_method_trains_on_the_labels_and_on_no_others(losses):
    def run(hidden_labels):
        given = {row: int(TARGET[1][row]) for row in (0, 1, 2)}
        target = TensorDataset(TARGET[0] + 2, hidden_labels)
        data = PairedDataModule(TensorDataset(*SOURCE), target, 24, target_labels=given)
        return fitted(small_model(losses=losses), data, 120)

    model = run(TARGET[1])
    assert model.eval()(TARGET[0][:3] + 2).argmax(1).tolist() == [1, 1, 1]
    assert_same_weights(model, run(TARGET[1].flip(0)))
    for labels, target_labels in (term.seen for term in model.objective.terms.values()):
        assert labels[::8].tolist() == target_labels[::8].argmax(1).tolist() == [1, 1, 1]


@pytest.mark.slow
def test_labels_mend_a_regression():
    inputs = torch.randn(2, 300, 4)
    values = inputs.sum(2) + torch.tensor([[0], [3]])

    def error(given):
        data = PairedDataModule(*map(TensorDataset, inputs, values), 64, target_labels=given)
        model = small_model(CKBRegressor, **RECOMMENDED, batch_norm="target", schedule="decay")
        return trainer().test(fitted(model, data, 150), data, verbose=False)[0]["test/mae"]

    assert error({row: float(values[1, row]) for row in range(20)}) < 1 < 2.5 < error(None)


def test_images_are_named_by_their_paths(images):
    Path("few.csv").write_text("item,label\nred\\red_0.png,red\nblue/blue_1.png,blue\n")
    run = fit_command(images / "source", images / "target", "--data.target_labels", "few.csv")
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    names = [key for key, digest in model.predictor.trained_on.items() if key != digest]
    assert sorted(names) == ["blue/blue_1.png", "red/red_0.png"]
    assert summary(run)["rows"]["scored"] == 16
