"""Columns of a source table that a model should not see: ids, and those that leak the label."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, listing, warn
from ckb_lightning.core.schema import Field, positional_names
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.options import ReadOptions

_ID_NAME = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")
_MOST_COLUMNS = 500
#: With fewer rows, a pattern may be chance.
_FEWEST_ROWS = 30


def id_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns of whole numbers that all differ, and that count or are named as an id."""
    found = []
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "fiu":
            continue
        may_count = len(frame) >= _FEWEST_ROWS or name in ("index", "level_0")
        cells = frame[name]
        counts = may_count and not cells.hasnans and count_rows(cells.to_numpy()[:, None])[0]
        is_named = _ID_NAME.search(name) and (cells % 1 == 0).all() and cells.is_unique
        if counts or is_named:
            found.append(name)
    return found


def count_rows(values: np.ndarray) -> np.ndarray:
    """Return whether each column only counts the rows.

    Integers do if they rise in every row. Floats do if they are whole, and rise in equal steps.
    """
    rises = np.ones(values.shape[1], bool)
    for end in (_FEWEST_ROWS, None):  # The first rows rule out nearly every column, and quickly.
        candidates = values[:end, rises]
        rises[rises] = (candidates[1:] > candidates[:-1]).all(0)
    if values.dtype.kind == "f":
        candidates = values[:, rises]
        steps = np.diff(candidates, axis=0)
        rises[rises] = (candidates % 1 == 0).all(0) & (steps == steps[:1]).all(0)
    return rises


def has_id_column(values: np.ndarray) -> bool:
    """Return whether an array has a column that ``id_columns`` would find in a table."""
    return len(values) >= _FEWEST_ROWS and bool(count_rows(values).any())


def check_leaks(domain: Domain, options: ReadOptions) -> None:
    """Refuse a column that restates the label, and warn of one that only predicts it perfectly."""
    values = domain.rows.numbers()
    searched = (
        values.ndim == 2 and len(values) >= _FEWEST_ROWS and 0 < values.shape[1] <= _MOST_COLUMNS
    )
    if domain.labels is None or options.allow_leakage or not searched:
        return
    all_labels = domain.labels
    if not domain.fields:
        names = positional_names(values.shape[1])
        domain = replace(domain, columns=names, fields=[Field(name, "number") for name in names])
    rows = np.random.default_rng(0).choice(len(values), min(len(values), 2000), replace=False)
    sample, labels = values[rows].astype(float), all_labels[rows]
    search = _leaks_of_values if not options.task.is_classification else _leaks_of_classes
    leaks, perfect = search(domain, sample, labels)
    if leaks:
        refuse_leak(domain, leaks)
    if perfect:
        warn(
            f"The label of {domain.name} can be read off from {listing(perfect)}. Unless that is "
            f"also known when you predict, drop it with {setting('exclude_columns')}."
        )


def refuse_leak(domain: Domain, columns: list[str]) -> None:
    raise InputError(
        f"The label of {domain.name} can be read off from {listing(columns)}, so a model would "
        f"learn nothing else. Drop that with {setting('exclude_columns')}. If it is also known "
        f"when you predict, add {setting('allow_leakage', True)}."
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
