"""Columns of a source table that a model should probably not see."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ckb_lightning.errors import listing, warn
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.fields import column_names
from ckb_lightning.schema import Field

_ID = re.compile(r"(?i:(^|[\W_])(id|index))$|[a-z]I[dD]$")
_MOST_COLUMNS = 500


def warn_of_suspects(domain: Domain, values: np.ndarray) -> None:
    """Ids, and columns that give the label away. A table of over 500 columns is not searched."""
    if values.shape[1] > _MOST_COLUMNS:
        return
    rows = np.random.default_rng(0).permutation(len(values))[:2000]
    sample, start, columns = values[rows].astype(float), 0, {}
    for field in domain.fields:
        block = sample[:, start : (start := start + len(column_names([field])))]
        columns[field.name] = block.argmax(1) if field.kind == "category" else block[:, 0]
        if field.kind == "number" and _is_id(field, block[np.argsort(rows), 0]):
            warn(
                f"'{field.name}' in {domain.name} looks like an id. Drop it with "
                "--data.exclude_columns."
            )
    if domain.labels is None or len(rows) < 30:
        return
    if domain.labels.dtype == object:
        classes = pd.factorize(domain.labels[rows])[0]
        leaks = [name for name, column in columns.items() if _decides(column, classes)]
    else:
        leaks = _add_up_to(sample, domain.columns, domain.labels[rows])
    if leaks:
        warn(
            f"The label of {domain.name} can be read off from {listing(leaks)}. Unless that is "
            "also known when you predict, drop it with --data.exclude_columns."
        )


def _is_id(field: Field, column: np.ndarray) -> bool:
    counts = len(column) >= 30 and not (column % 1).any() and (np.diff(column) > 0).all()
    return bool(counts or (_ID.search(field.name) and len(set(column)) == len(column)))


def _decides(column: np.ndarray, classes: np.ndarray) -> bool:
    """Whether each class has a range of the values to itself, or each of a few values one class."""
    changes = np.count_nonzero(np.diff(classes[np.argsort(column, kind="stable")]))
    groups = len(set(column))
    pure = 5 * groups <= len(column) and len(set(zip(column, classes, strict=True))) == groups
    return (
        classes.max() > 0 and 5 * classes.max() < len(column) and (pure or changes == classes.max())
    )


def _add_up_to(sample: np.ndarray, names: Sequence[str], labels: np.ndarray) -> list[str]:
    """The few columns, if there are any, of which a label is an exact linear function."""
    if len(sample) < 3 * sample.shape[1]:
        return []
    inputs, labels = ((x - x.mean(0)) / np.maximum(x.std(0), 1e-30) for x in (sample, labels))
    weights = np.linalg.lstsq(inputs, labels, rcond=1e-6)[0]
    exact = np.square(inputs @ weights - labels).mean(0) < 1e-4
    needed = np.flatnonzero((np.abs(weights[:, exact]) > 0.02).any(1))
    return [names[place] for place in needed.tolist()] if len(needed) <= 3 else []
