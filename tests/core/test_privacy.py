"""A stored quantile gives away no single value."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckb_lightning.core.privacy import shared_quantiles


@given(st.lists(st.integers(0, 10**6), min_size=5, max_size=40, unique=True), st.floats(0, 1))
def test_a_quantile_of_distinct_values_is_none_of_them(values, level):
    (quantile,) = shared_quantiles(np.array(values, float), [level])
    assert min(values) < quantile < max(values)
    assert quantile not in values


@pytest.mark.parametrize("others", [[0] * 59 + [100] * 60, [1, 2, 90, 100]])
def test_a_median_does_not_follow_the_one_row_that_has_it(others):
    medians = {shared_quantiles(np.array([*others, x]), [0.5])[0] for x in (37.25, 41.5)}
    assert len(medians) == 1
