"""A target's damaged cells, which must not move the predictions of its other rows."""

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import AdaptiveClassifier, PairedDataModule
from ckb_lightning.core.errors import InputWarning
from tests.helpers import blobs


def table(count, shift=0.0):
    features, labels = blobs(count, shift)
    return pd.DataFrame(features.astype(float) + 20).add_prefix("x"), labels


@pytest.mark.parametrize("n_damaged", [3, 24, 60])
@pytest.mark.parametrize(
    "spoil", [lambda _: -9999, lambda cells: cells + 40, lambda cells: 2.54 * cells]
)
def test_damaged_rows_change_no_other_prediction(spoil, n_damaged):
    target, _ = table(300, shift=1.5)
    clean_rows = target[n_damaged:]
    damaged = target.assign(x1=target.x1.mask(target.index < n_damaged, spoil(target.x1)))

    with pytest.warns(InputWarning, match=rf"{n_damaged} row\(s\) .* wild values.*column x1"):
        model = AdaptiveClassifier(random_state=0).fit(*table(200), X_target=damaged)
    without_them = AdaptiveClassifier(random_state=0).fit(*table(200), X_target=clean_rows)
    assert model.adaptation_ > 0.5
    np.testing.assert_array_equal(model.predict(clean_rows), without_them.predict(clean_rows))


@pytest.mark.parametrize("moved_rows", [300, 150], ids=["the whole column", "half of it"])
def test_a_column_that_has_moved_is_a_shift_and_no_damage(moved_rows):
    target, _ = table(300)
    target.loc[: moved_rows - 1, "x1"] += 15
    assert len(PairedDataModule(table(200), target).split("target")) == 300


def test_labelled_rows_are_learnt_however_far_a_cell_lies():
    target, _ = table(200)
    target.loc[:39, "x4"] += 14
    with pytest.warns(InputWarning):
        model = AdaptiveClassifier(random_state=0)
        model.fit(*table(300), X_target=target, y_target=dict.fromkeys(range(20), 3))
    assert (model.predict(target[20:40]) == 3).mean() > 0.9


def test_the_end_of_a_tail_is_no_damage():
    rng = np.random.default_rng(0)
    source, target = (rng.standard_t(5, (count, 6)) for count in (150, 3000))
    assert abs(target).max() > 1.5 * abs(source).max()
    assert len(PairedDataModule((source, source[:, 0] > 0), target).split("target")) == 3000
