"""A property of generated tables: what ordinary work does to them leaves the accuracy as it was.

Each change either ends in the clean table's accuracy on the clean rows, within the noise of a seed,
or in an error that names the changed column.
"""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor, InputError

pytestmark = pytest.mark.filterwarnings("ignore::ckb_lightning.core.errors.InputWarning")

#: Each seed generates another pair of tables.
SEEDS = range(3)
ROWS = 500
#: Two seeds' accuracies on a generated table differ by up to about this much.
ACCURACY_NOISE = 0.03
#: Their errors differ by up to about this fraction.
ERROR_NOISE = 0.08


class Tables(NamedTuple):
    """A source and a target, both with a column ``label``.

    ``column`` is the one that a change has touched. Only the target's ``clean`` rows are scored.
    """

    source: pd.DataFrame
    target: pd.DataFrame
    column: str = ""
    clean: slice = slice(None)
    label_unit: float = 1.0


def generate(seed, is_regression):
    """Return tables whose label depends on an income, an age and a town. Two columns have moved."""
    rng = np.random.default_rng(seed)
    age_effect, town_effect = rng.uniform(0.3, 1, 2)

    def table(shift):
        income, age, noise, luck = rng.normal(size=(4, ROWS))
        town = rng.choice(["Ayr", "Bude", "Cork"], ROWS)
        score = 2 * income + age_effect * age + town_effect * (town == "Ayr") + 0.4 * luck
        return pd.DataFrame(
            {
                "income": (50_000 + 9000 * income).round(),
                "age": (45 + 10 * age + shift).round(1),
                "height": (170 + 8 * noise + 3 * shift).round(1),
                "town": town,
                "label": 20 + score if is_regression else np.where(score > 0, "yes", "no"),
            }
        )

    return Tables(table(shift=0), table(shift=1))


# The changes. Each takes the tables and a generator.


def sort_by(column):
    def change(tables, _):
        source, target = (table.sort_values(column, ignore_index=True) for table in tables[:2])
        return Tables(source, target, column)

    return change


def repeat_people(tables, rng):
    def visits(table):
        rows = table.loc[table.index.repeat(rng.integers(2, 5, ROWS))].reset_index(drop=True)
        return rows.assign(height=rows.height + rng.normal(0, 0.5, len(rows)))

    return Tables(visits(tables.source), visits(tables.target))


def add_in_order_of_label(column, cells):
    """Return the change that adds a column, as if the source had been collected class by class."""

    def change(tables, _):
        source = tables.source.sort_values("label", ignore_index=True)
        source[column] = cells[:ROWS]
        return Tables(source, tables.target.assign(**{column: cells[ROWS:]}), column)

    return change


def add_in_any_order(column, cells):
    def change(tables, rng):
        source = tables.source.assign(**{column: rng.permutation(cells[:ROWS])})
        return Tables(source, tables.target.assign(**{column: cells[ROWS:]}), column)

    return change


def rescale(column, factor):
    def change(tables, _):
        source, target = (table.assign(**{column: table[column] * factor}) for table in tables[:2])
        return Tables(source, target, column, label_unit=factor if column == "label" else 1)

    return change


def damage(spoil, source_rows=0, target_rows=0):
    """Return the change that spoils the income in each domain's first rows."""

    def change(tables, _):
        source, target = tables.source.copy(), tables.target.copy()
        for table, n_rows in [(source, source_rows), (target, target_rows)]:
            table["income"] = table.income.mask(table.index < n_rows, spoil(table.income))
        return Tables(source, target, "income", clean=slice(target_rows, None))

    return change


NUMBERS = np.arange(1000, 1000 + 2 * ROWS)
DAYS = pd.date_range("2021-01-01", periods=2 * ROWS, freq="8h").date

CHANGES = {
    "sorted by a column": sort_by("income"),
    "sorted by the label": sort_by("label"),
    "repeated people": repeat_people,
    "an id": add_in_any_order("customer", NUMBERS),
    "an id in the label's order": add_in_order_of_label("customer", NUMBERS),
    "a date": add_in_any_order("day", DAYS),
    "a date in the label's order": add_in_order_of_label("day", DAYS),
    "a batch in the label's order": add_in_order_of_label("batch", NUMBERS // 25),
    "a small unit": rescale("income", 1e-9),
    "a large unit": rescale("age", 1e9),
    "a gap code in the target": damage(lambda _: -9999, target_rows=40),
    "a spike in the target": damage(lambda cells: cells + 200_000, target_rows=5),
    "another unit in a fifth of the target": damage(lambda cells: cells * 100, target_rows=100),
    "a gap code in the source": damage(lambda _: -999_999, source_rows=10),
    "a gap code in both": damage(lambda _: -999_999, source_rows=40, target_rows=40),
    "another unit in the source": damage(lambda cells: cells * 1000, source_rows=20),
}
CHANGES_TO_VALUES = {"tiny labels": rescale("label", 1e-9), "huge labels": rescale("label", 1e9)}


def fit(tables, is_regression):
    model = (AdaptiveRegressor if is_regression else AdaptiveClassifier)(random_state=0)
    source, target = (table.drop(columns="label") for table in tables[:2])
    return model.fit(source, tables.source.label, X_target=target)


@functools.cache
def clean_model(seed, is_regression):
    return fit(generate(seed, is_regression), is_regression)


def error(model, tables):
    """Return the error rate or the mean absolute error on the clean rows, in the first units."""
    rows = tables.target[tables.clean]
    predictions = model.predict(rows.drop(columns="label"))
    if isinstance(model, AdaptiveRegressor):
        return abs(predictions - rows.label).mean() / tables.label_unit
    return (predictions != rows.label).mean()


def errors_after_and_before(change, seed, is_regression):
    """Return a changed table's error, and the clean table's. A refusal must name the column."""
    clean = generate(seed, is_regression)
    changed = change(clean, np.random.default_rng(seed))
    before = error(clean_model(seed, is_regression), clean._replace(clean=changed.clean))
    try:
        return error(fit(changed, is_regression), changed), before
    except InputError as refusal:
        if f"'{changed.column}'" not in str(refusal):
            raise
        return before, before


def mean_errors_after_and_before(change, is_regression):
    return np.mean([errors_after_and_before(change, seed, is_regression) for seed in SEEDS], axis=0)


@pytest.mark.parametrize("name", CHANGES)
def test_a_classifier_keeps_its_accuracy(name):
    after, before = mean_errors_after_and_before(CHANGES[name], is_regression=False)
    assert before < 0.12
    assert after == pytest.approx(before, abs=ACCURACY_NOISE)


@pytest.mark.parametrize("name", CHANGES | CHANGES_TO_VALUES)
def test_a_regressor_keeps_its_error(name):
    change = (CHANGES | CHANGES_TO_VALUES)[name]
    after, before = mean_errors_after_and_before(change, is_regression=True)
    assert before < 0.45
    assert after == pytest.approx(before, rel=ERROR_NOISE)


def test_the_order_of_the_sources_rows_changes_no_prediction():
    clean = generate(0, is_regression=False)
    shuffled = clean._replace(source=clean.source.sample(frac=1, random_state=0))
    rows = clean.target.drop(columns="label")
    np.testing.assert_allclose(
        fit(shuffled, is_regression=False).predict_proba(rows),
        clean_model(0, is_regression=False).predict_proba(rows),
        atol=1e-3,
    )
