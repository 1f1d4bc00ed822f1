"""A year of customers, and the models that the tests of monitoring share."""

import functools
import shlex

import numpy as np
import pandas as pd

from ckb_lightning import AdaptiveClassifier, AdaptiveRegressor
from tests.helpers import ckb


def customers(count, seed, month=None, flipped=0.0):
    """Return rows with a ``label`` and a ``value``, from a month of 2024 or from all of 2023.

    The temperature follows the season. A model gets about 81% of the labels right, or fewer if a
    fraction of them is ``flipped``. The value's noise grows with it.
    """
    rng = np.random.default_rng(seed)
    months = rng.integers(1, 13, count) if month is None else np.full(count, month)
    dates = {"year": 2023 + (month is not None), "month": months, "day": rng.integers(1, 29, count)}
    seasonal_mean = 12 - 10 * np.cos(months * np.pi / 6)
    table = pd.DataFrame(
        {
            "day": pd.to_datetime(pd.DataFrame(dates)),
            "income": np.exp(rng.normal(10.5, 0.5, count)).round(),
            "age": rng.integers(18, 80, count),
            "temperature": (seasonal_mean + rng.normal(0, 3, count)).round(1),
            "region": rng.choice(["north", "south", "east"], count),
        }
    )
    score = 2.2 * (np.log(table.income) - 10.5) + 0.03 * (table.age + table.temperature - 62)
    is_good = (score + rng.normal(0, 0.9, count) > 0) ^ (rng.random(count) < flipped)
    value = 200 + 60 * score + rng.normal(size=count) * 20 * np.exp(score / 2)
    return table.assign(label=np.where(is_good, "good", "bad"), value=value.round())


def inputs(table):
    return table.drop(columns=["label", "value"], errors="ignore")


def year(change=lambda table, month: table, flipped_from=13, labels=True):
    """Return 400 rows of each month of 2024, after a change that is given each month's rows."""
    months = []
    for month in range(1, 13):
        table = customers(400, 10 + month, month, flipped=0.2 * (month >= flipped_from))
        months.append(change(table.drop(columns="value"), month))
    table = pd.concat(months, ignore_index=True)
    return table if labels else inputs(table)


def in_cents(table):
    """Return the rows with 40% of the incomes in cents."""
    is_in_cents = table.index < 0.4 * len(table)
    return table.assign(income=table.income.mask(is_in_cents, 100 * table.income))


def mended_and_live_faults(table, month):
    if month == 2:
        return table.assign(age=np.nan)
    return in_cents(table) if month >= 9 else table


@functools.cache
def predictor(label="label"):
    """Return a model of the ``label`` or of the ``value``, whose domains both cover a year."""
    source = customers(2000, 0)
    target = customers(2000, 1)
    model_class = AdaptiveClassifier if label == "label" else AdaptiveRegressor
    model = model_class(random_state=0, steps=30)
    model.fit(inputs(source), source[label], X_target=inputs(target))
    return model.predictor_


def codes(report):
    """Return the code of each issue in a summary or a monitored batch."""
    return [issue["code"] for issue in report["issues"]]


def paste(command):
    """Run a command as a shell would split it."""
    program, *arguments = shlex.split(command)
    assert program == "ckb"
    ckb(*arguments)
