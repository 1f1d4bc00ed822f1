"""The estimate of the accuracy, and the confidence that is calibrated to it."""

import numpy as np
import pytest
import torch

from ckb_lightning import AdaptiveClassifier, CKBClassifier
from ckb_lightning.export import export
from ckb_lightning.labelling.estimate import (
    estimate_accuracy,
    expected_accuracy,
    inverse_temperature,
)
from tests.helpers import clusters, column, fit_command, save, summary

RECIPE = "--config", "method/recommended"


@pytest.mark.parametrize("seed", range(3))
def test_sharpness_reaches_the_wanted_confidence(seed):
    logits = 2 * torch.randn(200, 5, generator=torch.Generator().manual_seed(seed))
    for wanted in (0.4, 0.6, 0.9):
        confidence = (inverse_temperature(logits, wanted) * logits).softmax(1).amax(1).mean()
        assert confidence == pytest.approx(wanted, abs=0.005)


def test_judging_counts_changes_and_marks_down_other_predictions():
    consensus = torch.tensor([[0.8, 0.2]]).expand(100, 2)
    unadapted = (torch.arange(100) < 30).long()
    of_consensus = estimate_accuracy(consensus, unadapted)
    of_other_model = estimate_accuracy(consensus, unadapted, torch.ones(100).long())
    assert (of_consensus.changed, of_other_model.changed) == pytest.approx((0.3, 0.7))
    assert of_consensus.accuracy == pytest.approx(expected_accuracy(consensus), abs=0.005)
    assert of_other_model.accuracy == pytest.approx(1 - of_consensus.accuracy)
    assert of_other_model.gain < 0 < of_consensus.gain
    assert of_other_model.suggests_negative_transfer
    assert not of_consensus.suggests_negative_transfer


@pytest.mark.parametrize("spread", [1, 4])
@pytest.mark.accuracy
def test_confidence_is_the_chance_of_being_right_in_every_output(spread):
    source, target, new = (clusters([150] * 4, n, 0.5 * (n > 0), spread) for n in range(3))
    flags = *RECIPE, "--data.batch_size", 64
    run = fit_command(save("s.npz", *source), save("t.npz", *target), *flags, steps=100)
    run_summary = summary(run)
    accuracy = summary(run)["scores"]["test/accuracy"]
    assert run_summary["estimate"]["low"] <= accuracy <= run_summary["estimate"]["high"]
    assert run_summary["confidence_is_calibrated"]
    assert "no guarantee" in run_summary["verdict"][1]
    confidence = np.array(column(run / "predictions.csv", "confidence"), float)
    assert confidence.mean() == pytest.approx(run_summary["estimate"]["accuracy"], abs=0.02)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    fresh = model.predict(new[0]).probabilities
    fresh_accuracy = (fresh.argmax(1) == new[1]).float().mean()
    assert fresh.amax(1).mean() == pytest.approx(float(fresh_accuracy), abs=0.1)
    program = torch.export.load(export(model, "model.pt2")[0]).module()
    np.testing.assert_allclose(program(target[0]).amax(1), confidence, atol=1e-4)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.accuracy
def test_the_estimate_on_noise_is_chance(seed):
    source, target = np.random.default_rng(seed).normal(size=(2, 200, 100))
    model = AdaptiveClassifier(steps=60, random_state=0)
    diagnosis = model.fit(source, np.arange(200) % 2, X_target=target + 0.5).diagnosis_
    assert diagnosis.estimate.accuracy <= 0.51
    assert [x.code for x in diagnosis.issues] == ["no_signal"]
