"""The default fit, which adapts once and trains no backbone."""

import numpy as np
import pytest

from ckb_lightning import CKBClassifier, PairedDataModule, Predictor, from_config
from ckb_lightning.core.errors import InputWarning
from tests.helpers import fit_command, summary, trainer


@pytest.mark.slow
@pytest.mark.full_training
def test_a_default_fit_is_validated_by_cross_validation_and_never_on_rows_it_learnt():
    random = np.random.default_rng(0)
    np.savez("noise.npz", features=random.normal(size=(200, 40)), labels=random.integers(0, 2, 200))
    np.save("target.npy", random.normal(size=(50, 40)))
    run = fit_command("noise.npz", "target.npy", steps=200)
    run_summary = summary(run)
    assert run_summary["rows"]["held_out"] > 150
    assert run_summary["scores"]["val/source_accuracy"] < 0.65
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    data = PairedDataModule("noise.npz", "target.npy", val_fraction=0.5)
    scores = trainer().validate(model, data, verbose=False)[0]
    cross_validated = run_summary["scores"]["val/source_accuracy"]
    assert scores["val/source_accuracy"] == pytest.approx(cross_validated)


def test_a_setting_that_the_default_fit_cannot_use_is_named(vectors):
    data = {"source": vectors / "source.npz", "target": vectors / "target.npz"}
    run = from_config(data=data, model={"lr": 0.1}, trainer={"max_steps": 5}, pictures=False)
    with pytest.warns(InputWarning, match="no effect: model.lr"):
        run.fit()


def test_a_failure_of_the_report_loses_no_fit(vectors, monkeypatch):
    monkeypatch.setattr("ckb_lightning.runs.run.write_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit_command(vectors / "source.npz", vectors / "target.npz")
    assert Predictor.load("runs/version_0/last.ckpt").classes == ["ant", "bee", "cat"]
