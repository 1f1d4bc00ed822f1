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
    return [x.numpy() for x in clusters(counts, seed, offset)]


X, Y = arrays([40] * 4, 0)
TARGET, TRUTH = arrays([30] * 4, 1, offset=4)
NEW = arrays([30] * 4, 2, offset=4)[0]


def quick(cls=AdaptiveClassifier, **settings):
    return cls(**{"steps": 60, "random_state": 0} | settings)


@parametrize_with_checks([quick(steps=30), quick(AdaptiveRegressor, steps=30)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, pd.DataFrame])
def test_it_adapts_and_predicts_new_rows_after_pickling(form):
    model = quick().fit(form(X), NAMES[Y], X_target=form(TARGET))
    again = pickle.loads(pickle.dumps(model))
    assert again.score(form(NEW), NAMES[TRUTH]) > 0.95
    assert LogisticRegression().fit(X, Y).score(NEW, TRUTH) < 0.8
    np.testing.assert_array_equal(again.predict_proba(form(NEW)), model.predict_proba(form(NEW)))
    assert model.diagnosis_.estimate.low < 0.95 < model.diagnosis_.estimate.high
    assert model.score(form(X), NAMES[Y]) > 0.9


@pytest.mark.parametrize("labels", [NAMES[Y], 10 * Y + 3, Y > 1, Y.astype("u1"), Y + 0.0])
def test_labels_come_back_in_their_own_type(labels):
    found = quick(steps=30).fit(X, labels).predict(X)
    assert found.dtype == labels.dtype and (found == labels).mean() > 0.95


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
    inputs, new, labels, truth = train_test_split(*load_wine(return_X_y=True), random_state=0)
    assert AdaptiveClassifier(random_state=0).fit(inputs, labels).score(new, truth) > 0.95


def test_a_pipeline_can_transform_the_target_too():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), quick(), transform_input=["X_target"])
        assert pipeline.fit(100 * X, Y, X_target=100 * TARGET).score(100 * NEW, TRUTH) > 0.95
    forgetful = make_pipeline(StandardScaler(), quick())
    with pytest.raises(InputError, match="transform_input"):
        forgetful.fit(pd.DataFrame(X), Y, adaptiveclassifier__X_target=pd.DataFrame(TARGET))


def test_domains_larger_than_the_sample(monkeypatch):
    monkeypatch.setattr(ensemble, "MOST_ROWS", 100)
    target, truth = arrays([3000] * 4, 3, offset=4)
    assert quick().fit(*arrays([500] * 4, 0), X_target=target).score(target, truth) > 0.95


@pytest.mark.parametrize("form", ["dict", "series", "minus one", "none"])
def test_target_labels_in_any_form_mend_swapped_classes(form):
    target, truth = arrays([40] * 4, 1)[0], np.array([1, 0, 2, 3])[Y]
    frames = pd.DataFrame(X), pd.DataFrame(target, np.arange(160)[::-1])
    series, known = pd.Series(truth, frames[1].index), np.arange(160) % 10 == 0
    given = {
        "dict": series[known].to_dict(),
        "series": series[known].sort_index(),
        "minus one": np.where(known, truth, -1),
        "none": np.where(known, truth, None),
    }[form]
    model = quick().fit(frames[0], Y, X_target=frames[1], y_target=given)
    assert model.score(frames[1], truth) > 0.95 and model.classes_.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("names", "unknown"), [(NAMES, "unknown"), (np.arange(5), -1)])
def test_unknown_rows_get_a_class_of_their_own(names, unknown):
    (inputs, labels), (target, truth) = arrays([40] * 3, 0), arrays([30] * 5, 1, 0.3)
    model = quick(open_set=True).fit(inputs, names[labels], X_target=target)
    assert model.score(target, np.where(truth < 3, names[truth], unknown)) > 0.95
    assert unknown in model.classes_ and model.diagnosis_.estimate is None


def test_a_source_with_shuffled_labels_is_left_out_and_named():
    other, noise = arrays([40] * 4, 5, offset=1)[0], np.random.default_rng(0).permutation(Y)
    ids = np.repeat(["good", "good too", "bad"], 160)
    inputs, labels = np.vstack([X, other, X + 0.1]), np.concatenate([Y, Y, noise])
    model = quick().fit(inputs, labels, X_target=TARGET, source_ids=ids)
    assert model.source_weights_[0] == 0 and model.score(NEW, TRUTH) > 0.95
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
    assert model.score(inputs[2], values[2]) > 0.9 and model.deviation_.shape == (2,)


@pytest.mark.accuracy
def test_a_weak_signal_in_very_wide_sparse_rows_is_kept():
    rng, labels = np.random.default_rng(0), np.arange(1200) % 2
    rates = np.full((2, 20_000), 0.002)
    rates[0, :2000], rates[1, 2000:4000] = 0.005, 0.005
    inputs = scipy.sparse.csr_array(rng.random((1200, 20_000)) < rates[labels], dtype=float)
    model = quick().fit(inputs[:600], labels[:600], X_target=inputs[600:])
    plain = LogisticRegression().fit(inputs[:600], labels[:600]).score(inputs[600:], labels[600:])
    assert model.score(inputs[600:], labels[600:]) > plain - 0.03 > 0.6


@pytest.mark.accuracy
def test_hundreds_of_classes_keep_the_learners_accuracy():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 300
    source, target = rng.normal(size=(300, 64))[labels] + rng.normal(size=(2, 3000, 64))
    target += 0.5 * rng.normal(size=64)
    plain = NearestCentroid().fit(source, labels).score(target, labels)
    model = AdaptiveClassifier(random_state=0).fit(source, labels, X_target=target)
    assert model.score(target, labels) > plain - 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_target": TARGET[:, :5]}, "5 features"),
        ({"y_target": TRUTH}, "Pass that too"),
        ({"X_target": TARGET, "y_target": {500: 1}}, "X_target lacks: 500"),
        ({"X_target": TARGET, "y_target": {0: "ant", 1: "ant"}}, "all as text, or all as numbers"),
        ({"X_target": TARGET, "y_target": TRUTH[:9]}, "inconsistent numbers"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(X, Y, **arguments)


def test_labels_that_could_be_read_in_two_ways_are_refused():
    inputs, labels = (x.numpy() for x in clusters([30] * 2, 0))
    names, marked = np.array(["ant", "bee"])[labels], np.where(np.arange(60) < 50, -1, 1)
    for X, y, given_, message in [
        (pd.DataFrame(inputs)[::-1], pd.Series(labels), None, "index of X differs"),
        (inputs, 2 * labels - 1, marked, "mostly -1"),
        (inputs, names, {7: "antt"}, "y_target, row 7: the source has no class 'antt'"),
        (inputs, 3 * np.arange(60), None, "AdaptiveRegressor"),
    ]:
        with pytest.raises(InputError, match=message):
            AdaptiveClassifier().fit(X, y, X_target=X, y_target=given_)


def test_boolean_labels_take_an_unknown_class():
    (inputs, labels), (target, truth) = clusters([40] * 2, 0), clusters([40] * 3, 1)
    model = AdaptiveClassifier(open_set=True, steps=40, random_state=0)
    found = model.fit(inputs, labels.bool(), X_target=target).predict(target)
    assert (found == truth.numpy())[truth < 2].mean() > 0.9


def houses(seed, rows=600):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "noise": random.normal(size=rows),
            "area": random.normal(100, 15, rows),
            "roof": random.choice(["flat", "tiled"], rows),
        }
    )
    return frame, frame.area + 5 * (frame.roof == "flat") + random.normal(0, 5, rows)


@pytest.mark.parametrize("cls", [AdaptiveClassifier, AdaptiveRegressor])
def test_the_diagnosis_names_what_moved_in_the_fit_and_in_later_rows(cls):
    (source, price), target, later = houses(0), houses(1)[0], houses(2)[0]
    labels = price if cls is AdaptiveRegressor else price > 100
    model = quick(cls).fit(source, labels, X_target=target)
    assert (model.diagnosis_.shift, model.diagnosis_.issues) == ("none", [])
    assert ("mae" if cls is AdaptiveRegressor else "auroc") in model.diagnosis_.expected
    model = pickle.loads(pickle.dumps(model))
    assert model.diagnose(later).shift == "none"

    broken = later.assign(area=later.area * 10.76, noise=later.noise + 1)
    for found in (
        model.diagnose(broken),
        quick(cls).fit(source, labels, X_target=broken).diagnosis_,
    ):
        assert found.shift == "inputs" and list(found.columns) == ["area", "noise"]
        assert found.issues[-1].code == "other_units" and "'area'" in found.issues[-1].message
    found = model.diagnose(later.assign(area=0.0))
    assert [issue.code for issue in found.issues] == ["drift", "new_gaps"]
    assert cls is AdaptiveRegressor or found.estimate.accuracy < model.diagnosis_.estimate.accuracy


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
    (source, price), target = houses(0), houses(1)[0]
    source, target = source.assign(site="EWR", wave=1), target.assign(site="JFK", wave=7)
    with warnings.catch_warnings(action="error", category=InputWarning):
        model = quick().fit(source, price > 100, X_target=target)
    assert model.diagnosis_.issues == []
