"""The statistical test for drift."""

import numpy as np
import pytest

from ckb_lightning.evaluation.column_tally import ColumnTally
from ckb_lightning.evaluation.columns import Column
from ckb_lightning.evaluation.drift import detect_drift
from ckb_lightning.evaluation.reference import Profile
from ckb_lightning.evaluation.relatedness import Grouping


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


def subjects(rng, n_rows, visits, noise, width=8):
    """Return several rows of each subject, side by side, and each row's subject."""
    groups = np.arange(n_rows) // visits
    values = rng.normal(size=(n_rows, width))[groups] + noise * rng.normal(size=(n_rows, width))
    return values, groups


def tally_against(old_values, values, columns, old_groups=None, groups=None):
    old = ColumnTally(columns, Profile.from_values(columns, old_values))
    old.add(old_values, Grouping(old_groups))
    tally = ColumnTally(columns, old.profile)
    tally.add(values, Grouping(groups))
    return tally


NUMBERS = [Column(str(n), "input", edges=[-2, -1, -0.5, 0, 0.5, 1, 2]) for n in range(8)]


@pytest.mark.parametrize("visits", [5, 10])
@pytest.mark.parametrize(
    ("sign", "noise"), [("named", 0.5), ("side by side", 0.5), ("shuffled", 0.1)]
)
def test_repeated_subjects_raise_few_false_alarms_and_a_shift_is_still_found(sign, noise, visits):
    rng = np.random.default_rng(visits)

    def draw(n_rows):
        values, groups = subjects(rng, n_rows, visits, noise)
        order = np.arange(n_rows) if sign == "side by side" else rng.permutation(n_rows)
        return values[order], groups[order] if sign == "named" else None

    old, old_groups = draw(1000)
    alarms = []
    for shift in [0] * 30 + [1.5]:
        values, groups = draw(300)
        tally = tally_against(old, values + shift, NUMBERS, old_groups, groups)
        alarms.append(tally.drift().kind != "none")
    assert sum(alarms[:-1]) <= 1
    assert alarms[-1]


@pytest.mark.parametrize("visits", [1, 4])
def test_named_groups_give_the_variance_that_repeated_draws_show(visits):
    rng = np.random.default_rng(0)
    columns = [Column("x", "input", edges=[0])]
    shares = [(subjects(rng, 400, visits, 0.7, 1)[0] <= 0).mean() for _ in range(2000)]
    values, groups = subjects(rng, 400, visits, 0.7, 1)
    profile = tally_against(values, values, columns, groups=groups).profile
    assert 0.25 / profile.independent_rows()[0] == pytest.approx(np.var(shares), rel=0.2)


@pytest.mark.parametrize("kind", ["plain", "sorted", "few categories", "half damaged"])
def test_independent_rows_keep_their_weight(kind):
    values, _ = subjects(np.random.default_rng(0), 600, visits=1, noise=0)
    if kind == "sorted":
        values = values[values[:, 0].argsort()]
    elif kind == "few categories":
        values = 1.0 * (values > 0) * (np.arange(8) < 6)
    elif kind == "half damaged":
        values[:300, 0] = np.nan
    assert np.median(tally_against(values, values, NUMBERS).profile.independent_rows()) > 500


@pytest.mark.parametrize(
    ("n_rows", "n_shops", "has_drifted"),
    [(20_000, 80, False), (60, 80, False), (20_000, 20, True), (500, 40, True)],
)
def test_a_change_that_is_spread_over_many_categories_is_found(n_rows, n_shops, has_drifted):
    rng = np.random.default_rng(0)
    old, new = (rng.integers(0, k, (n, 1)) * 1.0 for k, n in [(80, 2000), (n_shops, n_rows)])
    drift = tally_against(old, new, [Column("shop", "input", 81)]).drift()
    assert list(drift.columns) == ["shop"] * has_drifted


@pytest.mark.parametrize(
    ("spoil", "fraction", "expected"),
    [
        (lambda cells: -9999, 0.02, "wild_values"),
        (lambda cells: cells + 1e4, 0.05, "wild_values"),
        (lambda cells: cells * 100, 0.4, "other_units"),
        (lambda cells: cells / 1000, 0.4, "other_units"),
        (lambda cells: cells * 1.5, 1, None),
        (lambda cells: cells, 1, None),
    ],
)
def test_damage_in_a_part_of_a_column_is_told_from_a_shift(spoil, fraction, expected):
    old, new = np.exp(np.random.default_rng(0).normal(3, 0.3, (2, 600, 1)))
    is_hit = np.arange(600)[:, None] >= (1 - fraction) * 600
    columns = [Column("x", "input", edges=np.quantile(old, [0.02, 0.5, 0.98]).tolist())]
    drift = tally_against(old, np.where(is_hit, spoil(new), new), columns).drift()
    assert [issue.code for issue in drift.issues] == [expected] * bool(expected)
