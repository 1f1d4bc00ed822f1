"""When a regression adapts, the scale of its labels, and its intervals."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.stats import norm

from ckb_lightning import AdaptiveRegressor, Predictor
from ckb_lightning.export import export
from ckb_lightning.labelling.intervals import ErrorProfile


def prices(count, seed, shift=0.0):
    """Return inputs, and positive labels whose causes and noise multiply."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(count, 4)) + shift
    return inputs, np.exp(inputs[:, 0] + 0.5 * inputs[:, 1] + 0.3 * rng.normal(size=count))


def spectra(seed, offset=0.0):
    """Return spectra of two substances, and the first one's amount. The ``offset`` is a lamp's."""
    rng = np.random.default_rng(seed)
    waves = np.linspace(0, 3, 60)
    amounts = rng.normal(size=(120, 2))
    inputs = amounts @ [np.sin(waves), np.cos(2 * waves)] + 0.02 * rng.normal(size=(120, 60))
    return inputs + offset * (1 + waves**2), amounts[:, 0]


def fit(source, target=None, **settings):
    return AdaptiveRegressor(random_state=0, **settings).fit(*source, X_target=target)


def mean_error(model, domain):
    inputs, labels = domain
    return abs(model.predict(inputs) - labels).mean()


@pytest.mark.parametrize("shift", [0.7, [0, 0, 0, 30]], ids=["all a little", "one far"])
def test_a_shift_that_may_be_real_is_not_adapted_to(shift):
    target, _ = prices(300, 1, np.array(shift))
    model = fit(prices(600, 0), target)
    assert model.adaptation_ == 0
    unadapted = fit(prices(600, 0), target, adapt=False)
    np.testing.assert_array_equal(model.predict(target), unadapted.predict(target))


@pytest.mark.accuracy
def test_an_instruments_offset_is_taken_out():
    target = spectra(1, offset=0.5)
    model = fit(spectra(0), target[0], steps=100)
    unadapted = fit(spectra(0), target[0], steps=100, adapt=False)
    assert model.adaptation_ == 1
    assert mean_error(model, target) < 0.3 * mean_error(unadapted, target)
    estimate = model.predictor_.estimates.unadapted_error
    assert estimate == pytest.approx(mean_error(unadapted, target), rel=0.3)


@pytest.mark.accuracy
def test_skewed_positive_labels_are_learnt_and_never_predicted_below_zero():
    target = prices(1000, 1, shift=-0.5)
    model = fit(prices(1000, 0), target[0])
    best_possible = np.exp(target[0][:, 0] + 0.5 * target[0][:, 1])
    assert mean_error(model, target) < 1.15 * abs(best_possible - target[1]).mean()

    far_below = target[0] - 5
    low, _ = model.predict_interval(far_below)
    assert model.predict(far_below).min() >= 0
    assert low.min() >= 0


@pytest.mark.parametrize(("mean", "lowest"), [(25, -np.inf), (0, -np.inf), (None, 0)])
def test_only_labels_that_reach_down_to_zero_have_it_as_their_floor(mean, lowest):
    inputs, labels = prices(300, 0)
    if mean is not None:  # These are temperatures, of which none is negative in summer.
        labels = mean + np.log(labels)
    assert fit((inputs, labels)).predictor_.lowest_values == [lowest]


@pytest.mark.slow
def test_the_logarithm_and_the_floor_survive_saving_and_export():
    model = fit(prices(400, 0), prices(100, 1)[0])
    rows = np.float32(2 * prices(50, 2)[0] - 2)
    model.predictor_.save("model.ckpt")
    stored = Predictor.load("model.ckpt").predict(rows, interval=0.9)
    np.testing.assert_allclose(stored.predictions[:, 0], model.predict(rows), rtol=1e-6)
    np.testing.assert_allclose(stored.high[:, 0], model.predict_interval(rows)[1], rtol=1e-6)

    export(model, "model.onnx")
    exported = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": rows})[0]
    np.testing.assert_allclose(exported[:, 0], model.predict(rows), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_intervals_hold_in_each_quarter_of_the_predictions(seed):
    inputs, labels = prices(2000, seed + 10)
    model = fit(prices(2000, seed), inputs)
    low, high = model.predict_interval(inputs, 0.9)
    is_covered = pd.Series((low <= labels) & (labels <= high))
    by_quarter = is_covered.groupby(pd.qcut(model.predict(inputs), 4), observed=True).mean()
    assert by_quarter.between(0.85, 0.96).all()


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.99])
def test_a_profile_of_normal_errors_gives_the_normal_quantiles(coverage):
    rng = np.random.default_rng(0)
    predictions = rng.uniform(1, 5, 50_000)
    profile = ErrorProfile.from_errors(predictions, abs(rng.normal(0, predictions)))
    points = np.array([1.5, 3, 4.5, 6])  # The last lies beyond the rows.
    radii = profile.multiple(coverage) * profile.size_at(points)
    np.testing.assert_allclose(radii, norm.interval(coverage, scale=points)[1], rtol=0.05)


def test_predictions_that_the_floor_lifts_far_get_no_estimate_and_a_negative_label_lifts_it():
    inputs = np.random.default_rng(0).uniform(0, 10, (400, 2))
    labels = abs(inputs[:, 0] + 0.1 * np.sin(40 * inputs[:, 1]))
    target = inputs - [8, 0]
    with pytest.warns(UserWarning, match="well below zero"):
        unlabelled = fit((inputs, labels), target, allow_leakage=True)
    assert "mae" not in unlabelled.diagnosis_.expected
    model = AdaptiveRegressor(allow_leakage=True, random_state=0)
    model.fit(inputs, labels, X_target=target, y_target=dict(enumerate(target[:5, 0])))
    assert abs(model.predict(target) - target[:, 0]).mean() < 1
