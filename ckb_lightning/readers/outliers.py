"""Rows so far from all the others that one of them would upset a whole batch's statistics."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse.linalg

from ckb_lightning.core.errors import listing
from ckb_lightning.core.robust import signed_log1p
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.sparse import SparseRows

#: A wild row is this many times further from the median than 95% of the rows are.
_FACTOR = 10
_MOST_CELLS = 2**25


def in_memory_vectors(domain: Domain) -> bool:
    return domain.rows.in_memory and len(domain.rows.shape) == 1


def sample(domain: Domain, schema: Schema, without: Sequence[int] = ()) -> np.ndarray:
    """Evenly spaced rows: up to 2,000 if their columns count one by one, or else 200."""
    rows, most = np.delete(np.arange(len(domain)), without), 2000 if schema.own_units else 200
    most = min(most, max(_MOST_CELLS // domain.rows.shape[0], 2))
    return domain.rows.take(rows[:: -(-len(rows) // most)]).numpy()


def wild_rows(domain: Domain, schema: Schema, is_source: bool) -> dict[int, int]:
    """Each wild row with its furthest column. Only vectors that are held in memory are searched.

    A long tail is not wild, and neither is a rare category.
    """
    if not in_memory_vectors(domain):
        return {}
    if isinstance(domain.rows, SparseRows) and not schema.own_units:
        return _wild_sparse_rows(domain, domain.rows, is_source)
    knee, spreads = np.array(schema.knees), [] if is_source else schema.std
    values = signed_log1p(sample(domain, schema), knee)
    centre, scale = np.median(values, 0), np.ones(1)
    if schema.own_units:
        low, high = np.quantile(values, 0.05, 0, method="higher"), _upper(values)
        stand_in = np.array(spreads) if len(spreads) else np.ptp(values, axis=0)
        scale = np.maximum(np.where(high > low, high - low, stand_in), 1e-30)
        for place in np.flatnonzero((values == centre).mean(0) > 0.5):  # As rain is mostly 0.
            others = np.abs(values[:, place] - centre[place])
            if len(others := others[others > 0]) >= 10:
                scale[place] = max(scale[place], _upper(others))
        if is_source and len(constant := np.flatnonzero(scale == 1e-30)):
            scale[constant] = np.inf  # The sample missed the few rows in which it is used.

    def gaps(rows: np.ndarray) -> np.ndarray:
        found = signed_log1p(domain.rows.take(rows).numpy(), knee) - centre
        return found / scale if schema.own_units else found

    distances = np.empty(len(domain))
    for rows in np.array_split(np.arange(len(domain)), len(domain) * len(centre) // 2**19 + 1):
        distances[rows] = np.linalg.norm(gaps(rows), axis=1)
    wild = _far_rows(domain, distances, is_source)
    return {int(row[0]): int(np.abs(gaps(row)).argmax()) for row in np.argwhere(wild)}


def _wild_sparse_rows(domain: Domain, rows: SparseRows, is_source: bool) -> dict[int, int]:
    """Return ``wild_rows`` by the distance from 0, which is where a sparse column's median is."""
    wild = _far_rows(domain, scipy.sparse.linalg.norm(rows.matrix, axis=1), is_source)
    return {row: int(abs(rows.matrix[[row]]).argmax()) for row in np.flatnonzero(wild).tolist()}


def _far_rows(domain: Domain, distances: np.ndarray, is_source: bool) -> np.ndarray:
    wild = distances > _FACTOR * (_upper(distances) or np.inf)
    if is_source and domain.labels is not None and domain.labels.dtype == object:
        for name in set(domain.labels[wild]):  # A rare class may rightly lie far out.
            members = domain.labels == name
            wild &= ~members if wild[members].mean() > 0.5 else True
    return wild


def doubts(domain: Domain, wild: dict[int, int], schema: Schema | None) -> list[str]:
    """Of its wild rows, and with the source's ``schema``, of columns that scaling blows up."""
    found, names = [], domain.columns or range(domain.rows.shape[0] if domain.rows.shape else 0)
    if wild:
        cells = listing(f"item {domain.item(r)} (column {names[c]})" for r, c in wild.items())
        found.append(
            f"{len(wild)} row(s) of {domain.name} have wild values: {cells}. Items count from 0, "
            "below any header. They are not trained on, and their predictions and confidence mean "
            "nothing. Check them for a wrong unit or a code for missing."
        )
    if schema is not None and schema.own_units and in_memory_vectors(domain):
        values = signed_log1p(sample(domain, schema, list(wild)), np.array(schema.knees))
        ratios = values.std(0, dtype=float) / schema.std
        ratios[schema.ignored] = 0
        if len(wide := [names[c] for c in np.argsort(-ratios) if ratios[c] > 5]):
            found.append(
                f"{len(wide)} column(s) vary over five times as much in {domain.name} as in the "
                f"source, and drown out the rest once they are scaled: {listing(wide)}. Check "
                f"their units, or drop them with {setting('exclude_columns')}."
            )
    return found


def _upper(values: np.ndarray) -> np.ndarray:
    return np.quantile(values, 0.95, 0, method="lower")
