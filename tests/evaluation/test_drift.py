"""The statistical test for drift."""

import numpy as np
import pytest

from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.drift import detect_drift
from ckb_lightning.evaluation.reference import Profile


@pytest.mark.parametrize("size", [5, 200, 2000])
def test_false_alarms_are_rare(size):
    rng = np.random.default_rng(size)
    columns = [Column(str(n), "input", edges=[-2, -1, 0, 1, 2]) for n in range(10)]
    columns.append(Column("rare", "input", 3))

    def profile(count):
        values = rng.normal(size=(count, 10)), rng.choice(3, count, p=[0.97, 0.029, 0.001])
        return Profile.from_values(columns, np.column_stack(values))

    kinds = [detect_drift(columns, profile(500), profile(size), "").kind for _ in range(100)]
    assert kinds.count("none") >= 96
