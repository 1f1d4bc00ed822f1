"""The estimate of the accuracy, and the confidence that is calibrated to it."""

import numpy as np
import pytest
import torch

from ckb_lightning import AdaptiveClassifier, CKBClassifier
from ckb_lightning.export import export
from ckb_lightning.labelling.diagnosis import (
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
        found = (inverse_temperature(logits, wanted) * logits).softmax(1).amax(1).mean()
        assert found == pytest.approx(wanted, abs=0.005)


def test_judging_counts_changes_and_marks_down_other_predictions():
    consensus = torch.tensor([[0.8, 0.2]]).expand(100, 2)
    unadapted = (torch.arange(100) < 30).long()
    own, other = (
        estimate_accuracy(consensus, unadapted),
        estimate_accuracy(consensus, unadapted, torch.ones(100).long()),
    )
    assert (own.changed, other.changed) == pytest.approx((0.3, 0.7))
    assert own.accuracy == pytest.approx(expected_accuracy(consensus), abs=0.005)
    assert other.accuracy == pytest.approx(1 - own.accuracy) and other.gain < 0 < own.gain
    assert other.suggests_negative_transfer and not own.suggests_negative_transfer


@pytest.mark.parametrize("spread", [1, 4])
@pytest.mark.accuracy
def test_confidence_is_the_chance_of_being_right_in_every_output(spread):
    source, target, new = (clusters([150] * 4, n, 0.5 * (n > 0), spread) for n in range(3))
    flags = *RECIPE, "--data.batch_size", 64
    run = fit_command(save("s.npz", *source), save("t.npz", *target), *flags, steps=200)
    found, truth = summary(run), summary(run)["scores"]["test/accuracy"]
    assert found["estimate"]["low"] <= truth <= found["estimate"]["high"]
    assert found["confidence_is_calibrated"] and "no guarantee" in found["verdict"][1]
    confidence = np.array(column(run / "predictions.csv", "confidence"), float)
    assert confidence.mean() == pytest.approx(found["estimate"]["accuracy"], abs=0.02)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    fresh = model.predict(new[0]).probabilities
    right = (fresh.argmax(1) == new[1]).float().mean()
    assert fresh.amax(1).mean() == pytest.approx(float(right), abs=0.1)
    program = torch.export.load(export(model, "model.pt2")[0]).module()
    np.testing.assert_allclose(program(target[0]).amax(1), confidence, atol=1e-4)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.accuracy
def test_the_estimate_on_noise_is_chance(seed):
    source, target = np.random.default_rng(seed).normal(size=(2, 200, 100))
    model = AdaptiveClassifier(steps=60, random_state=0)
    found = model.fit(source, np.arange(200) % 2, X_target=target + 0.5).diagnosis_
    assert found.estimate.accuracy <= 0.51 and [x.code for x in found.issues] == ["no_signal"]
