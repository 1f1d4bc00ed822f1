"""A code such as -9999 that no setting names."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor, InputError, PairedDataModule
from ckb_lightning.export import export


def readings(code, n_coded):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(20, 3, (400, 2)), columns=["heat", "damp"])
    labels = table.heat + table.damp + rng.normal(size=400)
    return table.assign(heat=table.heat.mask(table.index < n_coded, code)), labels


@pytest.mark.parametrize("code", [-9999, 999])
def test_a_common_code_is_refused_with_a_remedy_that_works(code):
    table, labels = readings(code, n_coded=60)
    with pytest.raises(InputError, match=rf"'heat'.* {code} in 15%.*\['NA', '{code}'\]"):
        AdaptiveRegressor().fit(table, labels)

    model = AdaptiveRegressor(missing_values=["NA", str(code)], random_state=0).fit(table, labels)
    assert abs(model.predict(table[60:]) - labels[60:]).mean() < 0.9


def test_an_array_is_refused_as_a_table_is():
    table, labels = readings(-9999, n_coded=60)
    with pytest.raises(InputError, match="-9999 in 15%"):
        AdaptiveRegressor().fit(table.to_numpy(), labels.to_numpy())


@pytest.mark.parametrize(
    ("code", "n_coded", "missing_values"),
    [(0, 60, None), (-9999, 300, None), (-9999, 60, [])],
    ids=["near the others", "the usual value", "said to be true"],
)
def test_a_true_value_is_kept(code, n_coded, missing_values):
    table, labels = readings(code, n_coded)
    data = PairedDataModule((table, labels > 40), table, missing_values=missing_values)
    assert data.domain("source").rows.array[0, 0] == code
    assert data.schema.columns == ["heat", "damp"]


def test_a_code_that_is_also_a_class_is_not_offered_as_a_missing_value():
    table, labels = readings(-200, n_coded=60)
    with pytest.raises(InputError, match="blank those cells"):
        PairedDataModule((table + 200, 1 * (labels > 40)), table).setup()


@pytest.mark.parametrize("role", ["source", "target"])
def test_a_code_in_a_signal_is_refused_and_once_named_is_bridged(role):
    clean = np.sin(np.arange(40 * 2 * 30).reshape(40, 2, 30) / 9)
    coded = clean.copy()
    coded[3, 1, 10] = -999
    source, target = (coded, clean + 1) if role == "source" else (clean + 1, coded)
    labels = np.arange(40) % 2
    with pytest.raises(InputError, match=r"Channel 1 .* -999 in 1 reading"):
        PairedDataModule((source, labels), target).domain(role)

    data = PairedDataModule((source, labels), target, missing_values=["NA", "-999"])
    np.testing.assert_allclose(data.domain(role).rows.array, clean, atol=0.01)


def test_a_label_that_is_the_only_negative_one_is_refused_however_wide_the_others_lie():
    table, labels = readings(0, n_coded=0)
    with pytest.raises(InputError, match="the label -999"):
        AdaptiveRegressor().fit(table, (1000 * labels).mask(labels.index < 9, -999))


def ratings(as_array):
    """Return a model of ratings from 1 to 5 and of prices up to 2,000, and some of its rows."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"rating": rng.integers(1, 6, 300), "price": rng.uniform(0, 2000, 300)})
    labels = table.rating + table.price / 500 + rng.normal(size=300) > 5
    rows = table.to_numpy(float) if as_array else table.astype(float)
    return AdaptiveClassifier(random_state=0).fit(rows, labels), table[:4].astype(float)


@pytest.mark.parametrize("as_array", [False, True])
def test_a_code_far_from_the_sources_values_is_predicted_as_a_gap(as_array):
    model, rows = ratings(as_array)

    def probabilities(**cells):
        changed = rows.assign(**cells)
        return model.predict_proba(changed.to_numpy() if as_array else changed)

    for code in (-99, 999, -9999):
        np.testing.assert_allclose(probabilities(rating=code), probabilities(rating=np.nan))
    np.testing.assert_allclose(probabilities(price=9999), probabilities(price=10_000), atol=1e-3)
    assert not np.allclose(probabilities(rating=-9998), probabilities(rating=np.nan), atol=0.05)


@pytest.mark.slow
def test_an_export_reads_a_far_code_as_a_gap_too():
    model, rows = ratings(as_array=False)
    export(model, "model.onnx")
    coded = rows.assign(rating=-9999).to_numpy("float32")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": coded})
    np.testing.assert_allclose(exported, model.predict_proba(rows.assign(rating=np.nan)), atol=1e-4)


def test_a_code_that_the_source_often_has_stays_a_value():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"price": rng.choice([9, 19, 49, 999], 400), "x": rng.normal(size=400)})
    revenue = table.price * (2 + 0.1 * rng.normal(size=400))
    assert AdaptiveRegressor(random_state=0).fit(table, revenue).score(table, revenue) > 0.95


def test_a_far_code_is_marked_as_the_sources_gaps_were():
    table, _ = readings(np.nan, n_coded=100)
    labels = table.heat.isna() ^ (table.index % 10 == 0)
    model = AdaptiveClassifier(random_state=0).fit(table, labels)
    coded, blank = (model.predict_proba(table.assign(heat=cell)) for cell in (-9999, np.nan))
    np.testing.assert_allclose(coded, blank)
