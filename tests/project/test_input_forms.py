"""A file, a DataFrame and an array give the same model, predictions and errors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ckb_lightning import (
    AdaptiveClassifier,
    AdaptiveRegressor,
    CKBClassifier,
    InputError,
    Predictor,
    from_config,
    monitor,
)
from tests.helpers import blobs, ckb, refusal

STEPS = 20
QUIET = {"pictures": False, "trainer": {"max_steps": STEPS, "limit_val_batches": 0}}


def quick(cls=AdaptiveClassifier, **settings):
    """Return a seeded estimator that trains for as long as the fits of ``fit_files``."""
    return cls(steps=STEPS, random_state=0, **settings)


def numbers(rows, shift=0.0):
    """Return a table of six columns of numbers, and its labels."""
    features, labels = blobs(rows, shift)
    return pd.DataFrame(features.astype(float).round(4), columns=list("abcdef")), labels


def mixed(rows, shift=0.0):
    """Return a table with a category, a date and gaps, and its labels."""
    table, labels = numbers(rows, shift)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(rows) * 7 % 300, "D")
    table = table.assign(town=np.resize(["Köln", "Oslo", "Lima", "Oslo"], rows), day=days)
    return table.assign(a=table.a.mask(table.index % 9 == 0)), labels


def own_units(rows, shift=0.0):
    """Return a table whose columns have very different scales, and its labels."""
    table, labels = numbers(rows, shift)
    return table.assign(a=1000 * table.a, b=table.b / 100), labels


def seconds(rows, shift=0.0):
    """Return a table with a column of seconds since 1970, and its labels."""
    table, labels = numbers(rows, shift)
    return table.assign(a=1.7e9 + (10 * table.a).round()), labels


def gaps(rows, shift=0.0):
    """Return a table of numbers with gaps in one column, and its labels."""
    table, labels = numbers(rows, shift)
    return table.assign(c=table.c.mask(table.index % 7 == 0)), labels


def fit_files(source, labels, target, *flags):
    """Write two tables as CSV files, run ``ckb fit`` on them, and return the predictor."""
    source.assign(label=labels).to_csv("source.csv", index=False)
    target.to_csv("target.csv", index=False)
    files = "--data.source", "source.csv", "--data.target", "target.csv"
    ckb("fit", *files, "--trainer.max_steps", STEPS, "--pictures=false", *flags)
    return Predictor.load("runs/version_0/last.ckpt")


def assert_same_model(first, second, first_rows, second_rows):
    """Assert that two models predict the same, each from its own form of the same rows."""
    ours = first.predict(first_rows)
    theirs = second.predict(second_rows)
    assert ours.predictions == theirs.predictions
    torch.testing.assert_close(ours.probabilities, theirs.probabilities, rtol=0, atol=1e-6)
    torch.testing.assert_close(ours.embeddings, theirs.embeddings, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("table", [numbers, mixed, own_units, seconds, gaps])
def test_every_door_gives_the_same_model(table):
    source, labels = table(150)
    target, _ = table(101, 1.5)
    from_files = fit_files(source, labels, target)
    estimator = quick().fit(source, labels, X_target=target)
    assert_same_model(from_files, estimator.predictor_, "target.csv", target)
    run = from_config(source=(source, labels), target=target, **QUIET).fit()
    assert_same_model(from_files, run.model, "target.csv", target)
    if table is not mixed:
        of_arrays = quick().fit(source.to_numpy(), labels, X_target=target.to_numpy())
        assert_same_model(from_files, of_arrays.predictor_, "target.csv", target.to_numpy())


def test_a_regression_is_the_same_through_both_doors():
    source, _ = mixed(150)
    target, _ = mixed(101, 1.5)
    values = (5e4 + 100 * source.b + 30 * source.c.abs()).round(2)
    from_files = fit_files(source, values, target, "--config", "regression")
    expected = quick(AdaptiveRegressor).fit(source, values, X_target=target).predict(target)
    np.testing.assert_allclose(from_files.predict(target).predictions[:, 0], expected, rtol=1e-7)


@pytest.mark.slow
def test_target_labels_and_several_sources_are_the_same_through_both_doors():
    first, labels = numbers(90)
    second, more = numbers(60, 1)
    target, true_labels = numbers(80, 2)
    target_labels = dict(enumerate(true_labels[:6].tolist()))
    data = {
        "source": [(first, labels), (second, more)],
        "target": target,
        "target_labels": target_labels,
    }
    run = from_config(data=data, **QUIET).fit()
    estimator = quick().fit(
        pd.concat([first, second]),
        np.concatenate([labels, more]),
        X_target=target,
        y_target=target_labels,
        source_ids=np.repeat(["first", "second"], [90, 60]),
    )
    assert_same_model(run.model, estimator.predictor_, target, target)


@pytest.mark.slow
def test_the_fit_and_the_estimator_give_the_same_diagnosis():
    source, labels = mixed(150)
    target, _ = mixed(101, 1.5)
    run = from_config(
        source=(source, labels), target=target, trainer={"max_steps": STEPS}, pictures=False
    )
    summary = run.fit().summary
    diagnosis = quick().fit(source, labels, X_target=target).diagnosis_
    assert summary["estimate"] == pytest.approx(diagnosis.estimates())
    assert summary["shift"] == {"kind": diagnosis.shift, "columns": diagnosis.columns}


def test_seconds_since_1970_keep_their_signal_in_an_array():
    random = np.random.default_rng(0)
    offsets = random.integers(0, 100, 400)
    inputs = np.column_stack([1.7e9 + offsets, random.normal(size=400)])
    model = quick().fit(inputs[:300], offsets[:300] > 50)
    assert model.score(inputs[300:], offsets[300:] > 50) > 0.95


def test_a_gap_in_an_array_gets_the_median_though_the_source_had_none():
    source, labels = numbers(150)
    new, _ = numbers(30)
    source = source.to_numpy() + 100
    new = new.to_numpy() + 100
    model = quick().fit(source, labels)
    filled = new.copy()
    new[:, 3] = np.nan
    filled[:, 3] = np.median(source[:, 3])
    np.testing.assert_allclose(model.predict_proba(new), model.predict_proba(filled), atol=0.01)


@pytest.mark.parametrize("form", [pd.DataFrame.copy, pd.DataFrame.to_numpy])
def test_a_running_id_in_a_sorted_source_is_left_out(form):
    source, labels = numbers(150)
    target, true_labels = numbers(90)
    order = np.argsort(labels, kind="stable")
    source = source.iloc[order].reset_index(drop=True).assign(row=range(150))
    model = quick().fit(form(source), labels[order])
    assert len(model.predictor_.schema.fields) == 6
    assert model.score(form(target.assign(row=range(150, 240))), true_labels) > 0.95


@pytest.mark.parametrize("form", [pd.DataFrame.copy, pd.DataFrame.to_numpy])
def test_a_leak_is_refused_by_the_estimators_own_argument(form):
    source, labels = numbers(150)
    leaky = form(source.assign(code=labels))
    with pytest.raises(InputError, match=r"can be read off from .* add allow_leakage=True"):
        quick().fit(leaky, labels)
    assert quick(allow_leakage=True).fit(leaky, labels).score(leaky, labels) > 0.95


def test_an_ambiguous_date_names_the_setting_as_each_door_spells_it(capsys):
    source, labels = numbers(60)
    source["day"] = np.resize(["1/2/2024", "3/4/2024", "5/6/2024", "2/7/2024"], 60)
    with pytest.raises(InputError, match="dayfirst") as caught:
        quick().fit(source, labels)
    assert "--data" not in str(caught.value)
    assert quick(dayfirst=True).fit(source, labels).predictor_.schema.fields[-1].dayfirst
    source.assign(label=labels).to_csv("a.csv", index=False)
    files = "--data.source", "a.csv", "--data.target", "a.csv"
    assert "--data.dayfirst" in refusal(capsys, "fit", *files)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": np.arange(60) % 7, "a ": np.arange(60) % 5}, "two columns named 'a'"),
        ({"name": [f"person {number}" for number in range(60)]}, "no usable columns"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*too many different texts")
def test_a_dataframe_gets_the_files_messages(columns, message):
    with pytest.raises(InputError, match=message):
        quick().fit(pd.DataFrame(columns), np.arange(60) % 2)


def test_words_in_an_array_or_among_values_name_the_remedy():
    table, labels = mixed(60)
    with pytest.raises(InputError, match="in a DataFrame"):
        quick().fit(table.drop(columns="day").to_numpy(), labels)
    with pytest.raises(InputError, match="use AdaptiveClassifier"):
        quick(AdaptiveRegressor).fit(table.drop(columns="town"), table.town)


def test_tensors_in_bfloat16_or_with_gradients_are_taken():
    features, labels = map(torch.from_numpy, blobs(90))
    model = quick().fit(features.bfloat16(), labels, X_target=features.clone().requires_grad_())
    assert model.score(features.clone().requires_grad_(), labels) > 0.95


@pytest.mark.slow
def test_codes_for_a_gap_are_remembered_by_every_door():
    source, labels = numbers(150)
    target, _ = numbers(101)
    for table in (source, target):
        table.loc[::5, "a"] = -999
    predictor = fit_files(source, labels, target, "--data.missing_values", "[-999]")
    model = CKBClassifier.load_from_checkpoint("runs/version_0/last.ckpt")
    blank = target.replace(-999, np.nan)
    assert_same_model(predictor, model, blank, "target.csv")
    assert_same_model(predictor, predictor, blank, target.to_numpy())
    assert not monitor(model, "target.csv")["batches"][0]["drift"]
    ckb("export", "--ckpt_path", "runs/version_0/last.ckpt", "--output", "model.pt2")
    assert "-999" in Path("model.json").read_text()


@pytest.mark.parametrize("routing", [False, True])
def test_a_pipeline_that_would_leave_the_target_unscaled_is_refused(routing):
    source, labels = blobs(90)
    target, _ = blobs(60, 1.0)
    name = "X_target" if routing else "adaptiveclassifier__X_target"
    with (
        sklearn.config_context(enable_metadata_routing=routing),
        pytest.raises(InputError, match="transform_input"),
    ):
        make_pipeline(StandardScaler(), quick()).fit(source, labels, **{name: target})


def test_cross_validation_never_moves_the_targets_labels_to_other_rows():
    source, labels = blobs(90)
    target, true_labels = blobs(90, 1.0)
    settings = {"cv": 2, "error_score": "raise"}
    by_row = {"X_target": target, "y_target": dict(enumerate(true_labels[:6]))}
    with pytest.raises(InputError, match="has cut X_target"):
        cross_validate(quick(), source, labels, params=by_row, **settings)
    aligned = by_row | {"y_target": np.where(np.arange(90) % 10 == 0, true_labels, -1)}
    scores = cross_validate(quick(), source, labels, params=aligned, **settings)["test_score"]
    assert scores.min() > 0.9
