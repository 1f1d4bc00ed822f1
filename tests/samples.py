"""Small synthetic data sets that tests in several folders share."""

import numpy as np
import pandas as pd
from scipy.special import expit

from tests.helpers import blobs, clusters

TOWNS = ["Ростов-на-Дону", "İzmir", "None", "NA"]


def town_table(rows, shift=0.0):
    """Return a table of ``blobs`` with a column of awkwardly spelt towns, and its labels."""
    features, labels = blobs(rows, shift)
    frame = pd.DataFrame(features.astype(float).round(3), columns=list("abcdef"))
    towns = np.where(labels == 0, TOWNS[0], np.resize(TOWNS[1:] * 2 + TOWNS[:1], rows))
    return frame.assign(town=towns), pd.Series(np.array(["ant", "bee", "cat"])[labels], name="kind")


def shop_table(count, seed=0):
    """Return a table whose label depends on a category, on the weekday and on a missing cell."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "größe": np.where(rng.random(count) < 0.3, np.nan, rng.normal(size=count).round(3)),
            "town": rng.choice(["Köln", "New York, NY", 'the "Bay"'], count),
            "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, count), "D"),
            "member": rng.random(count) < 0.5,
            "serial": 1e9 + rng.integers(0, 50, count) / 4,
        }
    )
    score = 1 * table["größe"].isna() + (table.town == "Köln") + (table.day.dt.weekday < 3)
    return table.assign(label=np.where(score > 1, "yes", "no"))


SOURCE = clusters([40] * 4, 0)
TARGET = clusters([30] * 4, 1, offset=1)


def rare_outcome(count, seed):
    """Return a table, labels of which about 8% are true, and each row's true probability."""
    rng = np.random.default_rng(seed)
    inputs = pd.DataFrame(rng.normal(size=(count, 6))).add_prefix("x")
    probabilities = expit(inputs.iloc[:, :3].sum(axis=1).to_numpy() * 0.7 - 3)
    return inputs, rng.random(count) < probabilities, probabilities
