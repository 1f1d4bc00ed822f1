"""Two things that real tables have: rows that repeat, and columns with long tails."""

import numpy as np
import pandas as pd

from ckb_lightning.core.privacy import shared_quantiles

#: A column is skewed if its 98th percentile is so many interquartile ranges above its median.
_LONG_TAIL = 5


def row_keys(rows: np.ndarray) -> np.ndarray:
    """A number for each row, which its copies share."""
    flat = rows.reshape(len(rows), -1)
    weights = np.random.default_rng(0).random(flat.shape[1])
    parts = np.array_split(flat, flat.size // 2**22 + 1)
    return np.concatenate([(part * weights).sum(1) for part in parts])


def originals(keys: np.ndarray) -> np.ndarray:
    """For each row, the first with its key. A split keeps those together.

    What fills over 2% of the rows is a common case and no copy, so each of its rows stands alone.
    """
    codes = pd.factorize(keys, use_na_sentinel=False)[0]
    _, first, counts = np.unique(codes, return_index=True, return_counts=True)
    return np.where(counts[codes] > max(0.02 * len(keys), 2), np.arange(len(keys)), first[codes])


def log_scales(rows: np.ndarray) -> np.ndarray:
    """For a skewed column such as an amount, the size from which it is best read as a logarithm.

    It is 0 for the other columns.
    """
    found = np.zeros(rows.shape[1])
    for place, column in enumerate(rows[:: len(rows) // 20_000 + 1].T):
        if len(positive := column[column > 0]) >= 50 and column.min() >= 0:
            levels = 0.1, 0.25, 0.5, 0.75, 0.98
            knee, low, middle, high, top = shared_quantiles(positive, levels)
            found[place] = knee if top - middle > _LONG_TAIL * (high - low) > 0 else 0
    return found


def signed_log1p(rows: np.ndarray, knee: np.ndarray) -> np.ndarray:
    """With sign(x) log(1 + |x| / knee) in the columns that have a knee."""
    if not len(skewed := np.flatnonzero(knee)):
        return rows
    rows = rows.astype(np.result_type(rows, np.float32))
    rows[:, skewed] = np.sign(rows[:, skewed]) * np.log1p(np.abs(rows[:, skewed]) / knee[skewed])
    return rows
