"""Columns of a source table that a model should not see: ids, and those that leak the label."""

import re

import numpy as np
import pandas as pd

from ckb_lightning.errors import InputError, listing, warn
from ckb_lightning.readers.domain import Domain, ReadOptions

_ID_NAME = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")
_MOST_COLUMNS = 500
#: With fewer rows, a pattern may be chance.
_FEWEST_ROWS = 30


def id_columns(frame: pd.DataFrame) -> list[str]:
    """Those of whole numbers that all differ, and that either rise or are named as an id."""
    found = []
    for name, dtype in frame.dtypes.items():
        may_count = len(frame) >= _FEWEST_ROWS or name in ("index", "level_0")
        rises = dtype.kind in "iu" and may_count and frame[name].is_monotonic_increasing
        named = _ID_NAME.search(name) and dtype.kind in "fiu" and (frame[name] % 1 == 0).all()
        if (rises or named) and frame[name].is_unique:
            found.append(name)
    return found


def check_leaks(domain: Domain, options: ReadOptions) -> None:
    """Refuse a column that restates the label, and warn of one that only predicts it perfectly."""
    values = domain.rows.numbers()
    searched = len(values) >= _FEWEST_ROWS and 0 < values.shape[1] <= _MOST_COLUMNS
    if domain.labels is None or options.allow_leakage or not searched:
        return
    rows = np.random.default_rng(0).choice(len(values), min(len(values), 2000), replace=False)
    sample, labels = values[rows].astype(float), domain.labels[rows]
    search = _leaks_of_values if options.regression else _leaks_of_classes
    leaks, perfect = search(domain, sample, labels)
    if leaks:
        refuse_leak(domain, leaks)
    if perfect:
        warn(
            f"The label of {domain.name} can be read off from {listing(perfect)}. Unless that is "
            "also known when you predict, drop it with --data.exclude_columns."
        )


def refuse_leak(domain: Domain, columns: list[str]) -> None:
    raise InputError(
        f"The label of {domain.name} can be read off from {listing(columns)}, so a model would "
        "learn nothing else. Drop that with --data.exclude_columns. If it is also known when you "
        "predict, add --data.allow_leakage true."
    )


def _leaks_of_classes(
    domain: Domain, sample: np.ndarray, labels: np.ndarray
) -> tuple[list[str], list[str]]:
    """The columns that are codes for the classes, and those in which each has its own range."""
    classes = pd.factorize(labels, use_na_sentinel=False)[0]
    count = classes.max() + 1
    if len(classes) - np.bincount(classes).max() < 10 or 5 * count > len(classes):
        return [], []

    def decides(column: np.ndarray, most_values: float) -> bool:
        values = len(set(column))
        return values <= most_values and len(set(zip(column, classes, strict=True))) == values

    leaks, perfect, start = [], [], 0
    for field in (field for field in domain.fields if field.columns):
        block = sample[:, start : (start := start + len(field.columns))]
        column = block[:, 0]
        if field.kind == "category":
            leak = decides(block @ np.arange(1, block.shape[1] + 1), len(sample) / 5)
        else:  # It may also be missing, or zero, for exactly one of two classes.
            marks = [column, column == 0, *([block[:, -1]] if field.flagged else [])]
            leak = any(decides(mark, count) for mark in marks)
        changes = np.count_nonzero(np.diff(classes[np.argsort(column, kind="stable")]))
        if leak:
            leaks.append(field.name)
        elif changes == count - 1 and decides(column, len(column)):
            perfect.append(field.name)
    return leaks, perfect


def _leaks_of_values(
    domain: Domain, sample: np.ndarray, labels: np.ndarray
) -> tuple[list[str], list[str]]:
    """The few columns that are a label or add up to it, and those of another exact formula."""
    if len(sample) < 3 * sample.shape[1]:
        return [], []
    spreads, label_spreads = (np.maximum(x.std(0), 1e-30) for x in (sample, labels))
    inputs, labels = (sample - sample.mean(0)) / spreads, (labels - labels.mean(0)) / label_spreads
    for label, spread in zip(labels.T, label_spreads, strict=True):
        weights = np.linalg.lstsq(inputs, label, rcond=1e-6)[0]
        used = np.flatnonzero(np.abs(weights) > 0.02)
        if np.square(inputs @ weights - label).mean() < 1e-4 and 0 < len(used) <= 3:
            names = [domain.columns[place] for place in used]
            is_sum = np.allclose(np.abs(weights[used]) * spread / spreads[used], 1, atol=0.01)
            return (names, []) if len(used) == 1 or is_sum else ([], names)
    return [], []
