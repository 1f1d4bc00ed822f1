"""The recommended method as scikit-learn estimators."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import torch
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor, InputError
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.labelling import ensemble
from tests.helpers import clusters

NAMES = np.array(["ant", "bee", "cat", "dog", "eel"])


def arrays(counts, seed, offset=0.0):
    """Return the inputs and labels of ``clusters`` as NumPy arrays."""
    return [x.numpy() for x in clusters(counts, seed, offset)]


X, Y = arrays([40] * 4, 0)
TARGET, TARGET_LABELS = arrays([30] * 4, 1, offset=4)
NEW = arrays([30] * 4, 2, offset=4)[0]


def quick(cls=AdaptiveClassifier, **settings):
    """Return a seeded estimator that trains for few steps."""
    return cls(**{"steps": 60, "random_state": 0} | settings)


@pytest.mark.slow
@parametrize_with_checks([quick(steps=30), quick(AdaptiveRegressor, steps=30)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, pd.DataFrame])
def test_it_adapts_and_predicts_new_rows_after_pickling(form):
    model = quick().fit(form(X), NAMES[Y], X_target=form(TARGET))
    again = pickle.loads(pickle.dumps(model))
    assert again.score(form(NEW), NAMES[TARGET_LABELS]) > 0.95
    assert LogisticRegression().fit(X, Y).score(NEW, TARGET_LABELS) < 0.8
    np.testing.assert_array_equal(again.predict_proba(form(NEW)), model.predict_proba(form(NEW)))
    assert model.diagnosis_.estimate.low < 0.95 < model.diagnosis_.estimate.high
    assert model.score(form(X), NAMES[Y]) > 0.9


@pytest.mark.parametrize("labels", [NAMES[Y], 10 * Y + 3, Y > 1, Y.astype("u1"), Y + 0.0])
def test_labels_come_back_in_their_own_type(labels):
    predictions = quick(steps=30).fit(X, labels).predict(X)
    assert predictions.dtype == labels.dtype
    assert (predictions == labels).mean() > 0.95


@pytest.mark.slow
@pytest.mark.full_training
def test_a_seed_repeats_a_fit_and_leaves_the_global_generators_alone():
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, second = (quick(steps=5).fit(X, Y, X_target=TARGET).predict_proba(NEW) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert torch.equal(states[0], torch.get_rng_state())
    np.testing.assert_array_equal(states[1], np.random.get_state()[1])


def test_a_table_with_categories_and_gaps_is_matched_by_name():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(1e5, 1e4, 400), "kind": rng.choice(list("abc"), 400)})
    labels = (table["size"] > 1e5) & (table["kind"] != "c")
    table.loc[::20, "size"] = np.nan
    model = quick(steps=200).fit(table[:300], labels[:300])
    assert model.score(table[300:][["kind", "size"]], labels[300:]) > 0.9
    with pytest.raises(InputError, match="has no column 'kind'"):
        model.predict(table[["size"]])


@pytest.mark.accuracy
def test_with_no_target_it_copes_with_columns_in_other_units():
    inputs, new, labels, true_labels = train_test_split(*load_wine(return_X_y=True), random_state=0)
    assert AdaptiveClassifier(random_state=0).fit(inputs, labels).score(new, true_labels) > 0.95


def test_a_pipeline_can_transform_the_target_too():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), quick(), transform_input=["X_target"])
        pipeline.fit(100 * X, Y, X_target=100 * TARGET)
        assert pipeline.score(100 * NEW, TARGET_LABELS) > 0.95
    forgetful = make_pipeline(StandardScaler(), quick())
    with pytest.raises(InputError, match="transform_input"):
        forgetful.fit(pd.DataFrame(X), Y, adaptiveclassifier__X_target=pd.DataFrame(TARGET))


@pytest.mark.slow
def test_domains_larger_than_the_sample(monkeypatch):
    monkeypatch.setattr(ensemble, "SAMPLE_ROWS", 100)
    target, true_labels = arrays([3000] * 4, 3, offset=4)
    assert quick().fit(*arrays([500] * 4, 0), X_target=target).score(target, true_labels) > 0.95


@pytest.mark.parametrize("form", ["dict", "series", "minus one", "none"])
def test_target_labels_in_any_form_mend_swapped_classes(form):
    target = arrays([40] * 4, 1)[0]
    true_labels = np.array([1, 0, 2, 3])[Y]
    frames = pd.DataFrame(X), pd.DataFrame(target, np.arange(160)[::-1])
    series = pd.Series(true_labels, frames[1].index)
    known = np.arange(160) % 10 == 0
    given = {
        "dict": series[known].to_dict(),
        "series": series[known].sort_index(),
        "minus one": np.where(known, true_labels, -1),
        "none": np.where(known, true_labels, None),
    }[form]
    model = quick().fit(frames[0], Y, X_target=frames[1], y_target=given)
    assert model.score(frames[1], true_labels) > 0.95
    assert model.classes_.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("names", "unknown"), [(NAMES, "unknown"), (np.arange(5), -1)])
def test_unknown_rows_get_a_class_of_their_own(names, unknown):
    inputs, labels = arrays([40] * 3, 0)
    target, true_labels = arrays([30] * 5, 1, 0.3)
    model = quick(open_set=True).fit(inputs, names[labels], X_target=target)
    assert model.score(target, np.where(true_labels < 3, names[true_labels], unknown)) > 0.95
    assert unknown in model.classes_
    assert model.diagnosis_.estimate is None


@pytest.mark.slow
def test_a_source_with_shuffled_labels_is_left_out_and_named():
    other = arrays([40] * 4, 5, offset=1)[0]
    noise = np.random.default_rng(0).permutation(Y)
    ids = np.repeat(["good", "good too", "bad"], 160)
    inputs = np.vstack([X, other, X + 0.1])
    labels = np.concatenate([Y, Y, noise])
    model = quick().fit(inputs, labels, X_target=TARGET, source_ids=ids)
    assert model.source_weights_[0] == 0
    assert model.score(NEW, TARGET_LABELS) > 0.95
    assert "unused_source" in [issue.code for issue in model.diagnosis_.issues]


def test_a_tiny_target_is_not_adapted_to():
    with pytest.warns(InputWarning, match="too few"):
        model = quick().fit(X, Y, X_target=np.repeat(TARGET[:5], 10, 0))
    assert [issue.code for issue in model.diagnosis_.issues] == ["small_target"]
    assert model.score(X, Y) > 0.95


@pytest.mark.accuracy
def test_a_regression_takes_out_an_instruments_offset_and_keeps_its_units():
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(3, 200, 3))
    inputs = causes @ rng.normal(size=(3, 12)) + 0.02 * rng.normal(size=(3, 200, 12))
    inputs[1:] += 3 * rng.normal(size=12)
    values = np.stack([1e9 + 50 * causes[..., 0], causes.sum(2)], -1)
    model = quick(AdaptiveRegressor, steps=200).fit(inputs[0], values[0], X_target=inputs[1])
    assert model.score(inputs[2], values[2]) > 0.9
    assert model.deviation_.shape == (2,)


@pytest.mark.accuracy
def test_a_weak_signal_in_very_wide_sparse_rows_is_kept():
    rng = np.random.default_rng(0)
    labels = np.arange(1200) % 2
    rates = np.full((2, 20_000), 0.002)
    rates[0, :2000] = 0.005
    rates[1, 2000:4000] = 0.005
    inputs = scipy.sparse.csr_array(rng.random((1200, 20_000)) < rates[labels], dtype=float)
    model = quick().fit(inputs[:600], labels[:600], X_target=inputs[600:])
    linear = LogisticRegression().fit(inputs[:600], labels[:600])
    baseline = linear.score(inputs[600:], labels[600:])
    assert model.score(inputs[600:], labels[600:]) > baseline - 0.03 > 0.6


@pytest.mark.accuracy
def test_hundreds_of_classes_keep_the_learners_accuracy():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 300
    source, target = rng.normal(size=(300, 64))[labels] + rng.normal(size=(2, 3000, 64))
    target += 0.5 * rng.normal(size=64)
    baseline = NearestCentroid().fit(source, labels).score(target, labels)
    model = AdaptiveClassifier(random_state=0).fit(source, labels, X_target=target)
    assert model.score(target, labels) > baseline - 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_target": TARGET[:, :5]}, "5 features"),
        ({"y_target": TARGET_LABELS}, "Pass that too"),
        ({"X_target": TARGET, "y_target": {500: 1}}, "X_target lacks: 500"),
        ({"X_target": TARGET, "y_target": {0: "ant", 1: "ant"}}, "all as text, or all as numbers"),
        ({"X_target": TARGET, "y_target": TARGET_LABELS[:9]}, "inconsistent numbers"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(X, Y, **arguments)


def test_labels_that_could_be_read_in_two_ways_are_refused():
    inputs, labels = (x.numpy() for x in clusters([30] * 2, 0))
    names = np.array(["ant", "bee"])[labels]
    marked = np.where(np.arange(60) < 50, -1, 1)
    for X, y, given_, message in [
        (pd.DataFrame(inputs)[::-1], pd.Series(labels), None, "index of X differs"),
        (inputs, 2 * labels - 1, marked, "mostly -1"),
        (inputs, names, {7: "antt"}, "y_target, row 7: the source has no class 'antt'"),
        (inputs, 3 * np.arange(60), None, "AdaptiveRegressor"),
    ]:
        with pytest.raises(InputError, match=message):
            AdaptiveClassifier().fit(X, y, X_target=X, y_target=given_)


def test_boolean_labels_take_an_unknown_class():
    inputs, labels = clusters([40] * 2, 0)
    target, true_labels = clusters([40] * 3, 1)
    model = AdaptiveClassifier(open_set=True, steps=40, random_state=0)
    predictions = model.fit(inputs, labels.bool(), X_target=target).predict(target)
    assert (predictions == true_labels.numpy())[true_labels < 2].mean() > 0.9


def houses(seed, rows=600):
    """Return a table of houses, and prices that depend on their area and roof."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "noise": random.normal(size=rows),
            "area": random.normal(100, 15, rows),
            "roof": random.choice(["flat", "tiled"], rows),
        }
    )
    return frame, frame.area + 5 * (frame.roof == "flat") + random.normal(0, 5, rows)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [AdaptiveClassifier, AdaptiveRegressor])
def test_the_diagnosis_names_what_moved_in_the_fit_and_in_later_rows(cls):
    source, price = houses(0)
    target = houses(1)[0]
    later = houses(2)[0]
    labels = price if cls is AdaptiveRegressor else price > 100
    model = quick(cls).fit(source, labels, X_target=target)
    assert (model.diagnosis_.shift, model.diagnosis_.issues) == ("none", [])
    assert ("mae" if cls is AdaptiveRegressor else "auroc") in model.diagnosis_.expected
    model = pickle.loads(pickle.dumps(model))
    assert model.diagnose(later).shift == "none"

    broken = later.assign(area=later.area * 10.76, noise=later.noise + 1)
    for diagnosis in (
        model.diagnose(broken),
        quick(cls).fit(source, labels, X_target=broken).diagnosis_,
    ):
        assert diagnosis.shift == "inputs"
        assert list(diagnosis.columns) == ["area", "noise"]
        assert diagnosis.issues[-1].code == "other_units"
        assert "'area'" in diagnosis.issues[-1].message
    diagnosis = model.diagnose(later.assign(area=0.0))
    assert [issue.code for issue in diagnosis.issues] == ["drift", "new_gaps"]
    if cls is AdaptiveClassifier:
        assert diagnosis.estimate.accuracy < model.diagnosis_.estimate.accuracy


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("copies", [1, 20])
def test_arrays_of_any_width_are_diagnosed(form, copies):
    source, target, new = (form(np.tile(x, copies)) for x in (X, TARGET, NEW))
    model = quick().fit(source, Y, X_target=target)
    assert model.diagnosis_.shift == "inputs"
    assert (model.diagnose(new).shift, model.diagnose(source).shift) == ("none", "inputs")
    with pytest.raises(InputError, match="no target to compare with"):
        quick().fit(source, Y).diagnose(new)


def test_a_column_that_only_names_the_domain_raises_no_issue():
    source, price = houses(0)
    target = houses(1)[0]
    source = source.assign(site="EWR", wave=1)
    target = target.assign(site="JFK", wave=7)
    with warnings.catch_warnings(action="error", category=InputWarning):
        model = quick().fit(source, price > 100, X_target=target)
    assert model.diagnosis_.issues == []
