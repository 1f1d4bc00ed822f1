"""Several rows for each person, with and without a named group."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from ckb_lightning import AdaptiveClassifier, InputError
from ckb_lightning.core.groups import design_effect
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.labelling.folds import make_folds
from ckb_lightning.labelling.related_rows import find_groups


def visits(n_people, seed, rows_each=8):
    """Return rows in which a person is easy to recognise, labels that are hard, and the people."""
    rng = np.random.default_rng(seed)
    traits = rng.normal(size=(n_people, 10))
    labels = traits[:, 0] + 2 * rng.normal(size=n_people) > 0
    people = np.repeat(np.arange(n_people), rows_each)
    rows = traits[people] + 0.05 * rng.normal(size=(len(people), 10))
    return pd.DataFrame(rows).add_prefix("x"), labels[people], people


def as_tensor(table):
    return torch.tensor(table.to_numpy()).float()


@pytest.mark.accuracy
@pytest.mark.parametrize(("is_named", "max_error"), [(True, 0.06), (False, 0.1)])
def test_the_estimate_is_that_of_new_people(is_named, max_error):
    errors = []
    for seed in range(2):
        source, labels, people = visits(300, seed)
        target, target_labels, _ = visits(300, seed + 10)
        model = AdaptiveClassifier(steps=60, random_state=seed)
        model.fit(source, labels, X_target=target, groups=people if is_named else None)
        assert model.predictor_.estimates.source_scores["accuracy"] < 0.72
        errors.append(model.diagnosis_.estimate.accuracy - model.score(target, target_labels))
    assert np.abs(errors).mean() < max_error


def test_new_people_alone_are_no_shift_once_the_group_is_named():
    source, labels, people = visits(150, 0)
    target, _, _ = visits(150, 1)
    assert AdaptiveClassifier().fit(source, labels, X_target=target, groups=people).adaptation_ == 0


def test_peoples_rows_are_found_if_the_target_has_other_people():
    source, _, people = visits(100, 0)
    groups = find_groups(as_tensor(source), as_tensor(visits(100, 1)[0]))
    assert (pd.Series(groups).groupby(people).nunique() == 1).all()
    assert adjusted_rand_score(people, groups) > 0.5


def test_nothing_is_joined_if_the_targets_rows_lie_as_near_as_the_sources():
    rows = as_tensor(visits(100, 0)[0])
    assert find_groups(rows[::2], rows[1::2]) is None
    independent = torch.randn(800, 10)
    assert find_groups(independent[:400], independent[400:]) is None


@pytest.mark.parametrize("seed", range(3))
def test_no_fold_divides_a_group(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 40, 300)
    labels = torch.eye(3)[rng.integers(0, 3, 300)]
    folds = make_folds(labels, groups, CLASSIFICATION, seed)
    assert len(folds) == 4
    for fold in folds:
        assert not set(groups[fold.training]) & set(groups[fold.held_out])


@pytest.mark.parametrize("correlation", [0.2, 0.5, 0.9])
def test_the_design_effect_is_kishs(correlation):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(4000), 6)
    shared, own = rng.normal(size=4000)[groups], rng.normal(size=len(groups))
    values = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    assert design_effect(values, groups) == pytest.approx(1 + 5 * correlation, rel=0.05)


def test_groups_may_be_an_array_a_column_or_its_name_and_are_no_input():
    table, labels, people = visits(30, 0)
    with_column = table.assign(patient=[f"p{number}" for number in people])
    expected = AdaptiveClassifier(random_state=0).fit(table, labels, groups=people)
    for groups in ("patient", with_column.patient):
        model = AdaptiveClassifier(random_state=0).fit(with_column, labels, groups=groups)
        assert model.feature_importances_[-1] == 0
        np.testing.assert_allclose(model.predict_proba(with_column), expected.predict_proba(table))


@pytest.mark.parametrize(
    ("groups", "message"),
    [([1, 2], "one entry for each row"), ("ward", "no column 'ward'"), ([None] * 240, "row 0")],
)
def test_bad_groups_are_refused(groups, message):
    table, labels, _ = visits(30, 0)
    with pytest.raises(InputError, match=message):
        AdaptiveClassifier().fit(table, labels, groups=groups)
