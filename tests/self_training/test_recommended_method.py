"""The recommended recipe within a fit: one network learns the panel's consensus."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckb_lightning import CKBRegressor, PairedDataModule
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.labelling import ensemble
from tests.helpers import (
    PAPER,
    RECOMMENDED,
    accuracy,
    assert_same_weights,
    clusters,
    column,
    fit_command,
    fitted,
    messages,
    save,
    small_model,
    summary,
    trainer,
)

SOURCE = clusters([50] * 10, 0)


def recipe(**settings):
    """Return a small model of the recommended method."""
    return small_model(**RECOMMENDED, batch_norm="target", schedule="decay", **settings)


def learning():
    """Return a small model of the recommended method, with a backbone that learns."""
    torch.manual_seed(0)
    return recipe(backbone=nn.Linear(24, 24))


def module(source, target):
    """Return a DataModule for two pairs of inputs and labels, which holds out no rows."""
    pair = TensorDataset(*source), TensorDataset(*target)
    return PairedDataModule(*pair, 64, val_fraction=0, steps_per_epoch=100)


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("distance", [0.5, 1, 2])
@pytest.mark.accuracy
def test_an_offset_towards_one_class_is_not_label_shift(classes, distance):
    source = clusters([70] * classes, 0)
    inputs, labels = clusters([60] * classes, 1)
    towards = source[0][source[1] == 0].mean(0) - source[0][source[1] == 1].mean(0)
    data = module(source, (inputs + distance * towards, labels))
    assert accuracy(fitted(recipe(), data, 40), data) > 0.9


CASES = {
    "an offset": (SOURCE, clusters([50] * 10, 1, offset=3), 0.1),
    "3 of 10 classes": (SOURCE, clusters([60] * 3, 1, offset=1), -0.01),
    "one class": (SOURCE, clusters([90], 1, offset=0.5), -0.01),
    "the source itself": (SOURCE, SOURCE, 0),
    "duplicates": (SOURCE, [x.repeat_interleave(9, 0) for x in clusters([4] * 10, 1, 1)], 0),
    "no shift": (clusters([50] * 10, 0, spread=1.5), clusters([50] * 10, 1, spread=1.5), -0.01),
    "shifted shares": (clusters([600] * 2, 0, spread=7), clusters([900, 150], 1, spread=7), 0.02),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.accuracy
def test_against_source_only(case):
    source, target, gain = CASES[case]
    data = module(source, target)
    classes_overlap = case in ("no shift", "shifted shares")
    steps = 200 if classes_overlap else 100
    adapted = fitted(recipe(), data, steps)
    source_only = fitted(small_model(losses={}), data, steps)
    assert accuracy(adapted, data) >= accuracy(source_only, data) + gain


@pytest.mark.accuracy
def test_weak_signal_in_very_wide_rows_is_kept():
    centres = torch.randn(5, 8000)
    labels = torch.arange(600) % 5
    source, target = centres[labels] + 12 * torch.randn(2, 600, 8000)
    data = module((source, labels), (target, labels))
    models = recipe(lr=1e-3), small_model(losses={}, lr=1e-3)
    adapted, source_only = (accuracy(fitted(model, data, 100), data) for model in models)
    assert adapted >= source_only - 0.01 > 0.8


def test_a_tiny_target_is_not_adapted_to():
    data = module(SOURCE, clusters([3, 2], 1))
    with pytest.warns(InputWarning, match="too few to adapt"):
        assert accuracy(fitted(recipe(), data, 100), data) == 1


@pytest.mark.accuracy
def test_rows_that_the_panel_never_saw_are_labelled_too(monkeypatch):
    monkeypatch.setattr(ensemble, "SAMPLE_ROWS", 200)
    data = module(SOURCE, clusters([300] * 10, 1, offset=3))
    model = fitted(recipe(), data, 100)
    assert accuracy(model, data) > 0.95


@pytest.mark.slow
def test_own_loaders_and_a_second_target():
    model = recipe(num_classes=10)
    for offset in (3, -3):
        inputs, labels = clusters([30] * 10, 1, offset)
        parts = {"source": TensorDataset(*SOURCE), "target": inputs}
        loaders = {name: DataLoader(part, 64, shuffle=True) for name, part in parts.items()}
        trainer(100).fit(model, loaders)
        assert (model.eval()(inputs).argmax(1) == labels).float().mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("make", [recipe, learning])
def test_resume_around_the_votes_is_exact(make):
    def run(*callbacks, path=None):
        model = make()
        data = module(clusters([20] * 4, 0), clusters([20] * 3, 1, 1))
        runner = trainer(20, callbacks=list(callbacks), enable_checkpointing=bool(callbacks))
        runner.fit(model, data, ckpt_path=path)
        return model

    uninterrupted = run(ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1))
    for step in (3, 10, 19):
        assert_same_weights(run(path=f"step={step}.ckpt"), uninterrupted)


@pytest.mark.accuracy
def test_regression_keeps_a_mean_that_moved_with_the_inputs():
    source = torch.randn(300, 4)
    target = torch.randn(300, 4) + 0.7
    data = module((source, source.sum(1)), (target, target.sum(1)))
    model = fitted(recipe(cls=CKBRegressor), data, 100)
    assert (model.eval()(target)[:, 0] - target.sum(1)).abs().mean() < 0.8  # Centring costs 2.8.


@pytest.mark.slow
@pytest.mark.parametrize("method", ["recommended", "ckb_mmd", "source_only"])
@pytest.mark.parametrize(("suffix", "named"), [(".npz", "7"), (".csv", "x7")])
def test_wild_values_are_named_and_spare_the_other_rows(method, suffix, named, capsys):
    source = clusters([40] * 4, 0)
    target = clusters([40] * 4, 1, offset=0.3)
    source[0][5, 7], target[0][11] = 1e5, -9999
    files = save("s" + suffix, *source), save("t" + suffix, *target)
    run = fit_command(*files, "--config", f"method/{method}", steps=60)
    wrong = np.array(column(run / "predictions.csv"), int) != target[1].numpy()
    assert set(np.flatnonzero(wrong)) <= {11}
    message = capsys.readouterr().err
    assert f"item 5 (column {named})" in message
    assert any("item 11 (column" in text for text in messages(summary(run)))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_features_scale_does_not_matter(scale):
    source = clusters([40] * 4, 0)
    target = clusters([40] * 4, 1, offset=1)
    files = (save(n, scale * x, y) for n, (x, y) in (("s.npz", source), ("t.npz", target)))
    run = fit_command(*files, "--config", "method/recommended", steps=60)
    assert summary(run)["scores"]["test/accuracy"] == 1


@pytest.mark.slow
def test_no_default_mixes_the_statistics_of_domains_that_lie_far_apart(capsys):
    source = clusters([100] * 4, 0)
    target = clusters([40] * 4, 1, offset=12)
    files = save("s.npz", *source), save("t.npz", *target)
    assert summary(fit_command(*files, steps=60))["scores"]["test/accuracy"] > 0.95
    data = module(source, target)
    assert accuracy(fitted(small_model(), data, 60), data) > 0.9
    paper = summary(fit_command(*files, *PAPER, steps=60))
    assert paper["scores"]["test/accuracy"] > 0.9
    assert "batch_norm" not in str(paper["issues"])
    run = fit_command(*files, *PAPER, "--model.batch_norm", "mixed", steps=60)
    assert summary(run)["scores"]["val/source_accuracy"] < 0.7
    assert "--model.batch_norm target" in capsys.readouterr().out
