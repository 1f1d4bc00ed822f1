"""New runs from a trained model, with or without its source."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ckb_lightning import CKBClassifier, InputError, PairedDataModule
from ckb_lightning.export import export
from tests.helpers import (
    RECOMMENDED,
    ROOT,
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

QUIET = "--trainer.accelerator", "cpu", "--trainer.enable_progress_bar", "false"
SOURCE = clusters([40] * 4, 0, spread=1)
TARGET = clusters([40] * 4, 1, offset=4, spread=1)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Return the folder of a run that learnt ``SOURCE`` and did not adapt to ``TARGET``."""
    folder = tmp_path_factory.mktemp("start")
    files = save(f"{folder}/s.npz", *SOURCE), save(f"{folder}/t.npz", *TARGET)
    return fit_command(*files, "--config", "method/source_only", root=folder, steps=100)


def begin(checkpoint, target, *extra, root):
    """Run ``ckb fit --init_from`` a checkpoint, and return the new run's folder."""
    args = "--init_from", checkpoint, "--data.target", target, "--trainer.default_root_dir", root
    ckb("fit", *args, "--pictures", "false", *QUIET, *extra)
    return ROOT.cwd() / root / "version_0"


@pytest.mark.slow
def test_without_the_source(start):
    stored = (start / "last.ckpt").read_bytes()
    target = start.parent / "t.npz"
    every = ("--save_every_n_steps", 10)
    run = begin(start / "last.ckpt", target, "--pictures", "true", *every, root="a")
    run_summary = summary(run)
    before = summary(start)["scores"]["test/accuracy"]
    assert run_summary["scores"]["before/accuracy"] == before < 0.6
    assert run_summary["scores"]["test/accuracy"] > 0.85
    assert run_summary["steps"] == 100
    assert run_summary["estimate"] is None
    assert "with no source" in run_summary["verdict"][1]
    assert (start / "last.ckpt").read_bytes() == stored
    assert (run / "report.html").is_file()
    blind = begin(start / "last.ckpt", save("blind.npz", TARGET[0], TARGET[1].flip(0)), root="b")
    assert_same_weights(run, blind)
    config = "--config", run / "config.yaml"
    ckb("fit", *config, "--trainer.default_root_dir", "c", "--pictures=false")
    assert_same_weights(run, run.parents[1] / "c/version_0")
    ckb("fit", "--ckpt_path", run / "last.ckpt", "--trainer.max_steps", 102, "--pictures=false")
    assert summary(run.parent / "version_1")["scores"]["test/accuracy"] > 0.85


@pytest.mark.slow
def test_it_combines_with_sources_unknown_classes_and_labels(start):
    other = save("other.npz", *clusters([30] * 4, 5, offset=1))
    target = save("new.npz", *clusters([30] * 6, 2, offset=0.5))
    with open("labels.csv", "w") as file:
        file.write("item,label\n120,4\n121,4\n122,4\n150,unknown\n")
    flags = "--config", "open_set", "--data.target_labels", "labels.csv"
    flags += "--data.source", f"[{start.parent / 's.npz'},{other}]"
    run = begin(start / "last.ckpt", target, *flags, root="a")
    expected = np.repeat(["0", "1", "2", "3", "4", "unknown"], 30)
    assert (expected == column(run / "predictions.csv")).mean() > 0.95
    assert len(summary(run)["sources"]) == 2
    again = begin(run / "last.ckpt", target, root="b")
    assert (expected == column(again / "predictions.csv")).mean() > 0.95


@pytest.mark.parametrize(
    ("name", "target"), [("recommended", "target.npz"), ("lenet", "target_images")]
)
def test_released_checkpoints_can_be_started_from(name, target):
    folder = ROOT / "tests/released/0.1.0"
    run = begin(folder / name / "last.ckpt", folder / target, root="a")
    now, then = (np.array(column(x / "predictions.csv")) for x in (run, folder / name))
    assert (now == then).mean() > 0.9
    assert summary(run)["steps"] > 0


def test_a_target_that_is_too_small_leaves_the_model_as_it_was(start):
    model = CKBClassifier.start_from(start / "last.ckpt")
    first = CKBClassifier.load_from_checkpoint(start / "last.ckpt")
    with pytest.warns(UserWarning, match="too few to adapt"):
        fitted(model, PairedDataModule(target=TARGET[0][:10]), 20)
    torch.testing.assert_close(model.eval()(TARGET[0]), first(TARGET[0]), rtol=0, atol=0)


def test_what_needs_a_source_says_why(start, capsys):
    args = "fit", "--init_from", start / "last.ckpt", "--data.target", start.parent / "t.npz"
    assert "Only method/recommended" in refusal(capsys, *args, "--config", "method/ckb")
    assert "Unknown rows are found" in refusal(capsys, *args, "--config", "open_set")
    assert "Give one" in refusal(capsys, *args, "--ckpt_path", start / "last.ckpt")
    assert "cannot be changed" in refusal(capsys, *args, "--model.bottleneck", 7)
    folder = ROOT / "tests/released/0.1.0"
    args = "--init_from", folder / "regression/last.ckpt", "--data.target", folder / "target.csv"
    assert "A regression" in refusal(capsys, "fit", *args)
    with pytest.raises(InputError, match="not trained"):
        fitted(small_model(num_classes=4, **RECOMMENDED), {"target": DataLoader(TARGET[0], 9)})


def test_a_new_source_may_add_classes_but_none_is_forgotten(start, capsys):
    checkpoint = start / "last.ckpt"
    target = save("t.npz", *clusters([30] * 5, 2, offset=0.5))
    more, fewer = (save(f"{n}.npz", *clusters([30] * n, 3)) for n in (5, 3))
    scores = summary(begin(checkpoint, target, "--data.source", more, root="a"))["scores"]
    assert scores["test/accuracy"] > 0.95
    assert scores["before/accuracy"] > 0.95  # The model that did not adapt learns the new source.
    args = "fit", "--init_from", checkpoint, "--data.target", target, "--data.source", fewer
    assert "knows 3, which the source lacks" in refusal(capsys, *args)


def test_mistakes_with_an_own_classifier_are_explained():
    class Backwards(Own):
        def __init__(self):
            nn.Module.__init__(self)
            self.last = nn.Linear(32, 4)
            self.body = nn.Linear(24, 32)

    for classifier, data, cause in (
        (Backwards(), (None, TARGET[0]), "'body' is no head"),
        (Own(), (None, TARGET[0][:, :5]), r"trial batch of shape \[5\]"),
        (Own(), ((SOURCE[0], SOURCE[1] + 7), TARGET[0]), "matched by name"),
        (Own().state_dict(), (), "Pass the nn.Module"),
    ):
        with pytest.raises(InputError, match=cause):
            fitted(CKBClassifier.from_classifier(classifier), PairedDataModule(*data))


class Own(nn.Module):
    """A user's classifier, whose last layer is not called ``head``."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(24, 32), nn.ReLU())
        self.last = nn.Linear(32, 4)

    def forward(self, inputs):
        return self.last(self.body(inputs)).log_softmax(1)


@pytest.mark.slow
@pytest.mark.parametrize("loaders", [False, True])
def test_an_own_classifier_keeps_its_head_and_its_class_order(loaders):
    classifier = Own()
    names = ["z", "b", "y", "a"]
    inputs, true_labels = TARGET
    optimizer = torch.optim.Adam(classifier.parameters(), 0.003)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.nll_loss(classifier(SOURCE[0]), SOURCE[1]).backward()
        optimizer.step()
    before = classifier(inputs).detach()
    model = CKBClassifier.from_classifier(classifier, names, lr=0.01)
    torch.testing.assert_close(model.predict(inputs).probabilities, before.exp())
    data = PairedDataModule(target=inputs, batch_size=80)
    run = trainer(100)
    run.fit(model, {"target": DataLoader(inputs, 80, True)} if loaders else data)
    run.save_checkpoint("own.ckpt")
    model = CKBClassifier.load_from_checkpoint("own.ckpt", backbone=Own())
    is_correct = np.array(names)[true_labels] == model.predict(inputs).predictions
    assert model.classes == names
    assert is_correct.mean() > 0.95 > (before.argmax(1) == true_labels).float().mean()
    assert torch.equal(classifier(inputs), before)
    program = torch.export.load(export(model, "own.pt2")[0]).module()
    torch.testing.assert_close(program(inputs), model.predict(inputs).probabilities)
    with pytest.raises(InputError, match="a name for each"):
        CKBClassifier.from_classifier(classifier, names[:3])
