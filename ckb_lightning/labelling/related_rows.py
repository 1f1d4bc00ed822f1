"""Finding the rows of the source that belong together, where the user has named no groups.

A person's several visits look alike and share a label. If cross-validation holds some of them out
and trains on the others, a model that has only learnt to recognise people scores well, and then
fails on new ones. The sign of that is that held-out rows lie nearer to the training rows than the
target's rows do. The nearest rows are then joined into small groups, which are held out whole, much
as in nearest neighbour distance matching (Linnenbrink et al., 2024). If the target has the source's
people, its rows lie just as near, and nothing is joined.

Nearness is the mass-based similarity of Aryal et al. (2020): in each column, the fewer rows lie
between two cells, the more it says. So it does not depend on units, and a few columns that agree
exactly outweigh several that differ.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

#: Rows are compared on at most this many columns, which are those whose values differ most often.
_MAX_COLUMNS = 64
#: About this many rows decide which columns those are.
_ROWS_TO_CHOOSE_COLUMNS = 1000

#: Up to this many rows of each domain are *probes*, which are compared with the whole source.
_MAX_PROBES = 200
#: A long source gets fewer probes, down to this many.
_MIN_PROBES = 32
#: The probes of a domain make about this many comparisons in all.
_PROBED_PAIRS = 2**21
#: To link the source's rows, about this many pairs are compared, which is all up to 4,096 rows.
_LINKED_PAIRS = 2**24
#: Each row is still compared with at least this many others.
_MIN_BLOCK_ROWS = 64
#: This many pairs are compared at a time, which fits the processor's cache.
_PAIRS_PER_CHUNK = 2**16

#: Rows are joined if a source probe's nearest neighbour is nearer than a target probe's in this
#: fraction of the comparisons. Two samples of one distribution give a half.
_MIN_NEARER_FRACTION = 0.6
#: Each row may be joined to this many of its nearest neighbours.
_NEIGHBOURS = 10
#: A group may have this fraction of the source, within the limits below. Without a limit, a target
#: that lies far away would have the whole source joined into one group.
_MAX_GROUP_FRACTION = 0.02
#: The least and the most rows that a group is limited to.
_GROUP_LIMITS = (12, 50)
#: A source with fewer rows would be left with too few groups to cross-validate on.
_MIN_ROWS = 100


class _Ranks(NamedTuple):
    """Where some rows' cells lie among the source's, as fractions of it, (columns, rows).

    Attributes:
        below: The fraction of the source that is lower than each cell.
        up_to: The fraction that is not higher. It is above ``below`` by at least one row's worth.
    """

    below: Tensor
    up_to: Tensor

    def select(self, rows: np.ndarray | slice) -> "_Ranks":
        return _Ranks(self.below[:, rows], self.up_to[:, rows])


def find_groups(source: Tensor, target: Tensor) -> np.ndarray | None:
    """Return a group's number for each source row, or None if its rows may be held out singly.

    Args:
        source: The source's vectors, (n, width).
        target: The target's vectors, (m, width). With no rows, there is nothing to compare with.
    """
    if len(source) < _MIN_ROWS or not len(target):
        return None
    columns = _varied_columns(source)
    sorted_cells = _sorted_columns(source[:, columns])
    ranks = _rank(source[:, columns], sorted_cells)

    probes = _choose_probes(len(source), len(source))
    source_nearness, nearest = _similarities_to_others(ranks, probes).max(1)

    target_probes = target[_choose_probes(len(target), len(source))]
    target_ranks = _rank(target_probes[:, columns], sorted_cells)
    target_nearness = _similarities(target_ranks, ranks).amax(1)

    is_nearer = source_nearness[:, None] > target_nearness
    if is_nearer.float().mean() < _MIN_NEARER_FRACTION:
        return None

    order = _order_by_shared_columns(ranks, probes, nearest.numpy())
    pairs = _near_pairs(ranks, order, threshold=float(target_nearness.median()))
    return _join(pairs, len(source))


def similarities_within(rows: Tensor, probes: np.ndarray) -> Tensor:
    """Return how similar some of the ``rows`` are to each of them, (probes, rows).

    A probe's similarity to itself is given as 0, which is the lowest possible.
    """
    cells = rows[:, _varied_columns(rows)]
    ranks = _rank(cells, _sorted_columns(cells))
    return _similarities_to_others(ranks, probes)


def _similarities_to_others(ranks: _Ranks, probes: np.ndarray) -> Tensor:
    """Return the similarity of the rows at ``probes`` to all the rows, (probes, rows)."""
    similarities = _similarities(ranks.select(probes), ranks)
    similarities[np.arange(len(probes)), probes] = 0  # A row is not its own neighbour.
    return similarities


def _varied_columns(source: Tensor) -> Tensor:
    """Return the indices of the columns in which two rows are least often equal."""
    sample = source[:: len(source) // _ROWS_TO_CHOOSE_COLUMNS + 1]
    ranks = _rank(sample, _sorted_columns(sample))
    chance_of_equality = (ranks.up_to - ranks.below).mean(1)
    return chance_of_equality.argsort(stable=True)[:_MAX_COLUMNS]


def _rank(rows: Tensor, sorted_cells: Tensor) -> _Ranks:
    """Place the cells of ``rows`` (n, columns) among the source's, (columns, source rows)."""
    n_source_rows = sorted_cells.shape[1]
    ranks = _Ranks(torch.empty(rows.T.shape), torch.empty(rows.T.shape))
    for column, source_cells in enumerate(sorted_cells):  # One at a time bounds the memory.
        cells = rows[:, column].contiguous()
        below = torch.searchsorted(source_cells, cells)
        up_to = torch.searchsorted(source_cells, cells, right=True).maximum(below + 1)
        ranks.below[column] = below / n_source_rows
        ranks.up_to[column] = up_to / n_source_rows
    return ranks


def _sorted_columns(rows: Tensor) -> Tensor:
    """Return each column's cells in order, (columns, rows). NumPy's sort keeps no indices."""
    return torch.from_numpy(np.sort(np.ascontiguousarray(rows.numpy().T)))


def _choose_probes(n_rows: int, n_source_rows: int) -> np.ndarray:
    """Return the indices of a fixed random sample of a domain."""
    n_probes = min(max(_PROBED_PAIRS // n_source_rows, _MIN_PROBES), _MAX_PROBES)
    return np.random.default_rng(0).permutation(n_rows)[:n_probes]


def _similarities(first: _Ranks, second: _Ranks) -> Tensor:
    """Return the similarity of each pair of rows, (first rows, second rows).

    It is the sum over the columns of -log p, where p is the fraction of the source that lies
    between the two cells, with both ends included.
    """
    similarities = torch.zeros(first.below.shape[1], second.below.shape[1])
    rows_per_chunk = max(_PAIRS_PER_CHUNK // similarities.shape[1], 1)
    for start in range(0, len(similarities), rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        for column in range(len(first.below)):
            upper = torch.maximum(first.up_to[column, rows, None], second.up_to[column])
            lower = torch.minimum(first.below[column, rows, None], second.below[column])
            similarities[rows] -= (upper - lower).log()
    return similarities


def _order_by_shared_columns(ranks: _Ranks, rows: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Sort the source, first by the column in which some ``rows`` and their neighbours agree best.

    Related rows then lie near each other, so that a long source need not be compared in all pairs.
    """
    upper = torch.maximum(ranks.up_to[:, rows], ranks.up_to[:, neighbours])
    lower = torch.minimum(ranks.below[:, rows], ranks.below[:, neighbours])
    agreement = -(upper - lower).log().mean(1)
    return np.lexsort(ranks.below[agreement.argsort(stable=True)].numpy())  # The last key leads.


def _near_pairs(ranks: _Ranks, order: np.ndarray, threshold: float) -> np.ndarray:
    """Return the pairs of neighbours that are more similar than a threshold, the nearest first.

    Each row is compared with those that follow it closely in ``order``. The result is (pairs, 2).
    """
    window = max(_LINKED_PAIRS // len(order), _MIN_BLOCK_ROWS)
    pairs = []
    strengths = []
    for start in range(0, len(order), _MIN_BLOCK_ROWS):
        block = order[start : start + _MIN_BLOCK_ROWS]
        following = order[start : start + _MIN_BLOCK_ROWS + window]
        similarities = _similarities(ranks.select(block), ranks.select(following))
        # The upper triangle has each pair once, and no row with itself.
        nearest = similarities.triu(1).topk(min(_NEIGHBOURS, len(following)))

        is_near = (nearest.values > threshold).numpy()
        rows = block[is_near.nonzero()[0]]
        neighbours = following[nearest.indices.numpy()[is_near]]
        pairs.append(np.stack([rows, neighbours], axis=1))
        strengths.append(nearest.values.numpy()[is_near])

    nearest_first = np.argsort(-np.concatenate(strengths), kind="stable")
    return np.concatenate(pairs)[nearest_first]


def _join(pairs: np.ndarray, n_rows: int) -> np.ndarray:
    """Join each pair's groups in turn, unless the result is too large, and return each row's."""
    max_size = np.clip(_MAX_GROUP_FRACTION * n_rows, *_GROUP_LIMITS)
    groups = DisjointSet(range(n_rows))
    for first, second in pairs.tolist():
        if groups.subset_size(first) + groups.subset_size(second) <= max_size:
            groups.merge(first, second)
    return np.array([groups[row] for row in range(n_rows)])
