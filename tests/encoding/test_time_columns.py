"""Dates and counters of a source that was collected class by class."""

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import (
    AdaptiveClassifier,
    AdaptiveRegressor,
    InputError,
    PairedDataModule,
    Predictor,
)
from ckb_lightning.core.errors import InputWarning


def collected(times, seed):
    """Return a table whose first half is of one class, with a column ``batch`` of these times."""
    rng = np.random.default_rng(seed)
    labels = np.arange(400) >= 200
    table = pd.DataFrame(rng.normal(size=(400, 3)) + 1.5 * labels[:, None]).add_prefix("x")
    return table.assign(batch=times), labels


TIMES = {
    "days": pd.date_range("2022-01-01", periods=800, freq="D"),
    "hours": pd.date_range("2022-01-01", periods=800, freq="h"),
    "batches": np.arange(800) // 20,
}


@pytest.mark.parametrize("name", TIMES)
def test_a_time_that_the_target_lies_outside_of_does_not_decide_the_class(name):
    source = collected(TIMES[name][:400], seed=0)
    target, labels = collected(np.random.default_rng(0).permutation(TIMES[name][400:]), seed=1)
    with pytest.warns(InputWarning, match="how early or late 'batch' is"):
        model = AdaptiveClassifier(random_state=0).fit(*source, X_target=target)
    assert model.score(target, labels) > 0.86

    model.predictor_.save("model.ckpt")
    stored = Predictor.load("model.ckpt").predict(target).predictions
    assert stored == model.predict(target).astype(str).tolist()


def test_a_time_that_the_target_shares_is_used():
    source = collected(TIMES["batches"][:400] // 2, seed=0)
    target, labels = collected(TIMES["batches"][:400] // 2, seed=1)
    model = AdaptiveClassifier(random_state=0, allow_leakage=True).fit(*source, X_target=target)
    assert model.score(target, labels) > 0.97


def test_counts_that_have_all_moved_are_a_sensors_offset_and_are_kept():
    counts = np.random.default_rng(0).integers(0, 50, (200, 4)).astype(float)
    assert not PairedDataModule(
        (counts, counts[:, 0] + counts[:, 1] > 50), counts + 60
    ).schema.ignored


def test_a_regression_follows_a_trend_into_the_next_weeks():
    days = pd.date_range("2022-01-01", periods=240)
    noise = np.random.default_rng(0).normal(size=(2, 240))
    table = pd.DataFrame({"day": days, "x": noise[0]})
    labels = np.arange(240) / 10 + noise[0] + 0.3 * noise[1]
    model = AdaptiveRegressor(random_state=0).fit(table[:200], labels[:200], X_target=table[200:])
    # To stay at the last day's level would be wrong by 2 on average.
    assert abs(model.predict(table[200:]) - labels[200:]).mean() < 0.8


def patients(ages, noise):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 3))).add_prefix("x")
    table["age"] = rng.integers(*ages, 600)
    return table, table.age + rng.normal(0, noise, 600) > 48


def test_a_measurement_in_whole_numbers_is_kept_where_the_target_lies_beyond_it():
    target, labels = patients((60, 80), noise=8)
    model = AdaptiveClassifier(adapt=False).fit(*patients((20, 60), noise=8), X_target=target)
    assert model.score(target, labels) > 0.9


def test_the_user_is_asked_if_such_a_column_decides_the_class():
    source = patients((20, 60), noise=1)
    target, labels = patients((60, 80), noise=1)
    with pytest.raises(InputError, match=r"'age' nearly decides.*exclude_columns.*allow_leakage"):
        AdaptiveClassifier().fit(*source, X_target=target)
    model = AdaptiveClassifier(adapt=False, allow_leakage=True).fit(*source, X_target=target)
    assert model.score(target, labels) > 0.9
