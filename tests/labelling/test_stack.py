"""The model that does not adapt, and how far the recommended method moves from it."""

from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, roc_auc_score

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor, CKBClassifier, PairedDataModule
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.labelling import default_panel, stack_trees
from ckb_lightning.labelling.stack_calibration import logit_offset
from ckb_lightning.labelling.stack_fit import fit_stack
from ckb_lightning.labelling.stack_members import Trees
from tests.helpers import clusters, fitted, quick_fit
from tests.samples import rare_outcome


def xor_data(count, seed):
    """Return inputs, and labels that say whether the first two columns have the same sign."""
    inputs = np.random.default_rng(seed).normal(size=(count, 4)).astype("float32")
    return inputs, (inputs[:, 0] * inputs[:, 1] > 0).astype(int)


@pytest.mark.parametrize("objective", ["binary", "multiclass", "regression"])
@pytest.mark.full_training
def test_stored_trees_say_what_lightgbm_says(objective):
    @given(st.integers(0, 999))
    def check(seed):
        rng = np.random.default_rng(seed)
        rows, fresh = rng.normal(size=(2, 200, 3)).astype("float32")
        count = 3 if objective == "multiclass" else 1
        settings = {"objective": objective, "num_class": count, "verbose": -1, "num_threads": 1}
        labels = rng.integers(0, max(count, 2), (2, 200))[: 1 + (objective == "regression")]
        boosters = [
            lightgbm.train(settings, lightgbm.Dataset(rows, y), 2 + 3 * number)
            for number, y in enumerate(labels)
        ]
        expected = np.column_stack([one.predict(fresh, raw_score=True) for one in boosters])
        np.testing.assert_allclose(
            Trees.from_lightgbm(boosters)(torch.tensor(fresh)), expected, atol=1e-5
        )

    check()


def test_the_offset_is_the_most_probable_one():
    @given(st.integers(0, 999))
    def check(seed):
        rng = np.random.default_rng(seed)
        odds = 3 * rng.normal(size=40)
        true_labels = rng.random(40) < rng.random()

        def cost(x):
            signs = np.where(true_labels, -1, 1)
            negative_log_likelihood = np.logaddexp(0, signs * (odds + x)).sum()
            negative_log_prior = 2 * np.log1p(x**2 / 4)
            return negative_log_likelihood + negative_log_prior

        scores = torch.tensor(np.c_[0 * odds, odds]).float()
        offsets = logit_offset(scores, torch.eye(2)[true_labels.astype(int)])
        assert float(offsets[1] - offsets[0]) == pytest.approx(minimize_scalar(cost).x, abs=1e-3)

    check()


@pytest.mark.parametrize(("platform", "threads"), [("darwin", 1), ("linux", 3)])
def test_the_trees_use_one_thread_on_macos(platform, threads, monkeypatch):
    used = set()
    train = lightgbm.train

    def record(settings, *args, **options):
        used.add(settings["num_threads"])
        return train(settings | {"num_threads": 1}, *args, **options)

    monkeypatch.setattr(lightgbm, "train", record)
    monkeypatch.setattr(stack_trees, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    inputs, labels = xor_data(300, 0)
    fit_stack(torch.tensor(inputs), torch.eye(2)[labels], CLASSIFICATION, 0, groups=np.arange(300))
    assert used == {threads}


@pytest.mark.accuracy
def test_an_interaction_is_learnt_as_well_as_by_boosted_trees_and_delivered():
    source = xor_data(12_000, 0)
    inputs, labels = xor_data(500, 1)
    peer = HistGradientBoostingClassifier(random_state=0).fit(*source).score(inputs, labels)
    run = quick_fit(source, (inputs + np.float32([0, 0, 1, 0]), labels))
    assert run.summary["scores"]["test/accuracy"] > peer - 0.02 > 0.9
    assert run.summary["adaptation"] == 0

    loaded = CKBClassifier.load_from_checkpoint(run.folder / "last.ckpt")
    expected = run.model.predict(inputs).probabilities
    torch.testing.assert_close(loaded.predict(inputs).probabilities, expected)
    torch.testing.assert_close(loaded(torch.tensor(inputs)).softmax(1), expected)

    # With no source it keeps what it knew, and the paper's objective starts without it.
    again = CKBClassifier.start_from(run.folder / "last.ckpt")
    fitted(again, PairedDataModule(None, inputs))
    assert (again.predict(inputs).probabilities.argmax(1).numpy() == labels).mean() > 0.9
    paper = CKBClassifier.start_from(run.folder / "last.ckpt", losses={})
    assert fitted(paper, PairedDataModule(source, inputs)).network.calibration.stack is None


@pytest.mark.accuracy
def test_values_that_depend_on_an_interaction_are_learnt_for_each_output():
    source, _ = xor_data(2000, 0)
    target, _ = xor_data(300, 1)

    def values(rows):
        return np.c_[rows[:, 0] * rows[:, 1], 1000 + 50 * np.abs(rows[:, 2])]

    model = AdaptiveRegressor(steps=20, random_state=0).fit(source, values(source), X_target=target)
    errors = np.abs(model.predict(target) - values(target)).mean(0)
    assert model.adaptation_ == 0
    assert (errors < 0.25 * values(target).std(0)).all()
    run = quick_fit((source, values(source)), target, "regression")
    errors = np.abs(run.model.predict(target).predictions.numpy() - values(target)).mean(0)
    assert (errors < 0.25 * values(target).std(0)).all()


@pytest.mark.accuracy
def test_a_rare_outcome_has_its_true_chances_and_labels_move_only_their_level():
    source, labels, source_probabilities = rare_outcome(3000, 0)
    target, true_labels, probabilities = rare_outcome(1500, 1)
    model = AdaptiveClassifier(steps=20, random_state=0)
    predicted = model.fit(source, labels, X_target=target).predict_proba(target)[:, 1]
    luck = labels.mean() - source_probabilities.mean()  # No model can know this part.
    assert abs(predicted.mean() - luck - probabilities.mean()) < 0.005
    assert log_loss(true_labels, predicted) < 1.03 * log_loss(true_labels, probabilities)
    assert model.diagnosis_.estimate.accuracy == pytest.approx(1 - true_labels.mean(), abs=0.02)

    log_odds = np.log(probabilities / (1 - probabilities))
    commoner = np.random.default_rng(2).random(1500) < expit(log_odds + 1.5)
    model.fit(source, labels, X_target=target, y_target=dict(enumerate(commoner[:150])))
    moved = model.predict_proba(target)[:, 1]
    assert abs(moved.mean() - commoner.mean()) < 0.05 < abs(predicted.mean() - commoner.mean())
    assert roc_auc_score(commoner, moved) >= roc_auc_score(commoner, predicted) - 1e-6


@pytest.mark.parametrize(("moved", "expected"), [(0, 0), (4, 1)])
@pytest.mark.accuracy
def test_it_adapts_only_to_a_shift(moved, expected):
    source = clusters([60] * 4, 0)
    target, labels = clusters([50] * 4, 1, offset=moved)
    model = AdaptiveClassifier(steps=40, random_state=0).fit(*source, X_target=target)
    assert model.adaptation_ == expected
    assert model.score(target, labels) > 0.95


@pytest.mark.slow
@pytest.mark.full_training
def test_leaving_out_networks_that_could_have_no_say_changes_no_result():
    source, labels, _ = rare_outcome(1500, 0)
    target, _, _ = rare_outcome(500, 1)
    quick = AdaptiveClassifier(steps=20, random_state=0)
    full = AdaptiveClassifier(default_panel(steps=20), steps=20, random_state=0)
    for model in (quick, full):
        model.fit(source, labels, X_target=target + 1)
    assert "ckb" in full.learner_weights_.keys() - quick.learner_weights_.keys()
    np.testing.assert_array_equal(quick.predict_proba(target), full.predict_proba(target))
    assert quick.diagnosis_ == full.diagnosis_


@pytest.mark.full_training
def test_copies_do_not_make_noise_look_learnable():
    rng = np.random.default_rng(0)
    rows = np.tile(rng.normal(size=(200, 10)), (5, 1))
    labels = np.tile(np.arange(200) % 2, 5)
    estimates = AdaptiveClassifier(random_state=0).fit(rows, labels).predictor_.estimates
    assert estimates.source_scores["accuracy"] < 0.65

    rows[:, 0] *= 100  # Columns in different units are standardised.
    data = PairedDataModule((pd.DataFrame(rows).add_prefix("x"), labels), rows[:50] + 1)
    seen, unseen = (data.split(name).indices for name in ("train", "val"))
    assert len(unseen) == 100
    assert not set(seen % 200) & set(unseen % 200)
    np.testing.assert_allclose(data.schema.mean, rows[seen].mean(0), atol=1e-5)


@pytest.mark.accuracy
def test_long_tails_and_rare_categories_are_kept_and_learnt():
    def table(count, seed):
        rng = np.random.default_rng(seed)
        labels = np.arange(count) % 3
        logs = rng.normal(size=(count, 3)) + 3 * np.eye(3)[labels]
        shops = np.where(np.arange(count) == 1, "rare", "usual")
        return pd.DataFrame(np.exp(2 * logs)).add_prefix("x").assign(shop=shops), labels

    run = quick_fit(table(4500, 0), table(300, 1), "method/source_only", trainer={"max_steps": 60})
    assert len(run.data.split("train")) + len(run.data.split("val")) == 4500
    assert run.summary["scores"]["test/accuracy"] > 0.93
    assert not run.data.warnings


def test_a_column_that_only_names_the_domain_changes_nothing():
    source, _ = xor_data(90, 0)
    target, _ = xor_data(60, 1)
    source = pd.DataFrame(source).add_prefix("x")
    target = pd.DataFrame(target + 1).add_prefix("x")
    model = AdaptiveRegressor(steps=40, random_state=0, allow_leakage=True)
    home = {"site": "coast", "year": 2023.0}
    away = {"site": "inland", "year": 2024.0}
    predictions = [
        model.fit(source.assign(**home), 3 * source.x0, X_target=rows).predict(rows)
        for rows in (target.assign(**home), target.assign(**away))
    ]
    np.testing.assert_allclose(*predictions, atol=0.05)


@pytest.mark.parametrize("open_set", [False, True])
@pytest.mark.accuracy
def test_a_class_that_the_source_lacks_does_not_cost_the_trees(open_set):
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(2, 1500, 6))
    known, true_labels = (1 * (x[:, 0] * x[:, 1] * x[:, 2] > 0) for x in (source, target))
    model = AdaptiveClassifier(open_set=open_set, steps=30, random_state=0)
    model.fit(source, known, X_target=target, y_target=None if open_set else {0: "new:2"})
    predictions = model.predict(target)
    kept = np.isin(predictions, [0, 1])
    assert len(model.classes_) == 3
    assert kept.mean() > 0.7
    assert (predictions == true_labels)[kept].mean() > 0.75
    np.testing.assert_allclose(model.predict_proba(target).sum(1), 1)
