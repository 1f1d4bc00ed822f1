"""Find up to three columns of which a regression's label is an exact linear formula.

Trying every three columns of a wide table would take too long, and a least-squares fit by all of
them says nothing once they outnumber the rows. So a few dozen columns are shortlisted, and every
formula of those is tried.

*Forward selection* shortlists one column after another, each time the one that explains most of
what is left of the label. By itself it misses terms that cancel, as in ``end - start``, where
neither resembles the label. So it is also started from the results of two searches for such terms.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree

from ckb_lightning.readers.sparse import SparseMatrix

#: The most columns in a formula.
_MAX_TERMS = 3
#: A formula is exact if it leaves less than this fraction of the label's variance unexplained.
_MAX_UNEXPLAINED_VARIANCE = 1e-4
#: A formula is a sum if each weight, in the columns' own units, is this close to 1 or -1.
_SUM_WEIGHT_TOLERANCE = 0.01
#: A few rows may hold nearly all of a label's variance, and some rare column fits those by chance.
#: So a formula must also hold without this many of the most extreme labels.
_EXTREME_ROWS = 10
#: Without those rows, a formula may leave this fraction of the variance unexplained.
_MAX_UNEXPLAINED_ORDINARY_VARIANCE = 1e-2

#: How many columns forward selection adds. It is more than a formula has, as it may begin wrongly.
_FORWARD_STEPS = 8
#: A column with less than this fraction of its variance left repeats those chosen before it. It is
#: also the ridge penalty that lets least squares cope with such columns.
_NEGLIGIBLE_VARIANCE = 1e-12
#: At most this many columns are fitted together, as the time grows with their square.
_MAX_JOINT_COLUMNS = 500
#: A joint fit has at least this many rows for each column, or its weights would be mostly chance.
_MIN_ROWS_PER_JOINT_COLUMN = 2
#: How many of a joint fit's columns are shortlisted.
_JOINT_SHORTLIST = 8
#: A column's *sketch* is this many random projections of it. A k-d tree is quick with so few.
_SKETCH_SIZE = 8
#: Two columns are shortlisted if their sum's sketch is within this fraction of the label's.
_SKETCH_TOLERANCE = 0.1


@dataclass
class Formula:
    """The columns from which a label follows exactly.

    Attributes:
        columns: Their indices.
        restates_label: Whether each is the label in other units, or the label is their plain sum
            or difference.
    """

    columns: list[int]
    restates_label: bool


def find_formulas(sample: np.ndarray | SparseMatrix, labels: np.ndarray) -> Iterator[Formula]:
    """Yield the simplest formula of each output that has one.

    Args:
        sample: The inputs, dense or sparse, (rows, columns).
        labels: Their labels (rows, outputs).

    Example:
        >>> inputs = np.random.default_rng(0).normal(size=(60, 200))
        >>> list(find_formulas(inputs, inputs[:, [3]] - inputs[:, [150]]))
        [Formula(columns=[3, 150], restates_label=True)]
    """
    columns = _StandardisedColumns(sample)
    if not len(columns.indices):
        return
    outputs = (labels - labels.mean(axis=0)).astype(float)
    joint_shortlists = _heaviest_in_joint_fit(columns, outputs)

    for output, joint_shortlist in zip(outputs.T, joint_shortlists, strict=True):
        if not output.any():
            continue
        shortlist = _select_forward(columns, output, start=[])
        pair = _closest_sum(columns, output, third_terms=shortlist[:_MAX_TERMS])
        shortlist += _select_forward(columns, output, start=pair)
        shortlist += _select_forward(columns, output, start=joint_shortlist)
        formula = _simplest_formula(columns, output, np.unique(shortlist))
        if formula is not None:
            yield formula


class _StandardisedColumns:
    """A matrix's varying columns, each with mean 0 and length 1. A sparse one stays sparse.

    Attributes:
        indices: Each column's index in the matrix. The methods go by positions in this array.
        lengths: Each column's length in its own units, after its mean is subtracted.
    """

    def __init__(self, matrix: np.ndarray | SparseMatrix) -> None:
        if isinstance(matrix, np.ndarray):
            matrix = matrix.astype(float)
            matrix -= matrix[0].copy()  # A constant column becomes exactly 0.
            squares = np.einsum("ij,ij->j", matrix, matrix)
        else:
            matrix = matrix.astype(float).tocsc()
            squares = np.asarray(matrix.power(2).sum(axis=0)).ravel()
        means = np.asarray(matrix.mean(axis=0)).ravel()
        centred_squares = squares - matrix.shape[0] * means**2

        self.indices = np.flatnonzero(centred_squares > _NEGLIGIBLE_VARIANCE * squares)
        self.lengths = np.sqrt(centred_squares[self.indices])
        self._means = means[self.indices]
        self._matrix = matrix
        if len(self.indices) < matrix.shape[1]:
            self._matrix = matrix[:, self.indices]

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Return some of the columns as a dense array (rows, positions)."""
        block = self._matrix[:, positions]
        if not isinstance(block, np.ndarray):
            block = block.toarray()
        return (block - self._means[positions]) / self.lengths[positions]

    def products(self, vectors: np.ndarray) -> np.ndarray:
        """Return each column's inner product with vectors (..., rows) whose means are 0."""
        return (vectors @ self._matrix) / self.lengths


def _select_forward(
    columns: _StandardisedColumns, output: np.ndarray, start: list[int]
) -> list[int]:
    """Return the positions in ``start``, followed by those that forward selection adds to them."""
    chosen: list[int] = []
    basis = np.empty((0, len(output)))  # Orthonormal vectors that span the chosen columns.
    # These describe the part of each column that the chosen ones do not explain.
    covariances = columns.products(output)
    variances = np.ones(len(covariances))

    for step in range(len(start) + _FORWARD_STEPS):
        is_new = variances > _NEGLIGIBLE_VARIANCE
        if step < len(start):
            position = start[step]
        else:
            gains = covariances**2 / np.where(is_new, variances, np.inf)
            position = int(gains.argmax())
        chosen.append(position)
        if not is_new[position]:
            continue

        direction = columns.take(np.array([position]))[:, 0]
        direction -= (basis @ direction) @ basis
        direction /= max(np.linalg.norm(direction), _NEGLIGIBLE_VARIANCE)
        basis = np.vstack([basis, direction])
        overlaps = columns.products(direction)
        covariances -= overlaps * (direction @ output)
        variances -= overlaps**2
    return chosen


def _heaviest_in_joint_fit(columns: _StandardisedColumns, outputs: np.ndarray) -> list[list[int]]:
    """Return for each output the positions with the largest weights in a least-squares fit.

    If there are too many columns, the fit takes those that vary most, as terms that cancel vary
    more than their sum.
    """
    n_columns = min(_MAX_JOINT_COLUMNS, len(outputs) // _MIN_ROWS_PER_JOINT_COLUMN)
    positions = np.argsort(-columns.lengths)[:n_columns]
    inputs = columns.take(positions)
    gram = inputs.T @ inputs + _NEGLIGIBLE_VARIANCE * np.eye(len(positions))
    weights = np.linalg.solve(gram, inputs.T @ outputs)
    heaviest = np.argsort(-np.abs(weights), axis=0)[:_JOINT_SHORTLIST]
    return positions[heaviest].T.tolist()


def _closest_sum(
    columns: _StandardisedColumns, output: np.ndarray, third_terms: list[int]
) -> list[int]:
    """Return the positions of two columns whose sum or difference is nearly the output, if any.

    One of the ``third_terms`` may be added or subtracted too. The sketch of a sum is the sum of the
    sketches, so one look-up for each column covers all the pairs.
    """
    projections = np.random.default_rng(0).normal(size=(_SKETCH_SIZE, len(output)))
    projections -= projections.mean(axis=1, keepdims=True)
    sketches = (columns.products(projections) * columns.lengths).T
    output_sketch = projections @ output
    tolerance = _SKETCH_TOLERANCE * np.linalg.norm(output_sketch)

    # Equal columns, which sparse data has many of, would slow the tree down.
    distinct_sketches, positions = np.unique(sketches, axis=0, return_index=True)
    signed_sketches = np.vstack([distinct_sketches, -distinct_sketches])
    positions = np.tile(positions, 2)
    tree = KDTree(signed_sketches)

    third_sketches = sketches[third_terms]
    third_sketches = np.vstack([np.zeros(_SKETCH_SIZE), third_sketches, -third_sketches])
    pair = []
    for wanted in output_sketch - third_sketches:
        distances, partners = tree.query(wanted - signed_sketches, distance_upper_bound=tolerance)
        closest = distances.argmin()
        if distances[closest] < tolerance:
            tolerance = distances[closest]
            pair = positions[[closest, partners[closest]]].tolist()
    return pair


def _simplest_formula(
    columns: _StandardisedColumns, output: np.ndarray, shortlist: np.ndarray
) -> Formula | None:
    """Return the exact formula with the fewest of the shortlisted columns, and a sum if one is."""
    inputs = columns.take(shortlist)
    gram = inputs.T @ inputs + _NEGLIGIBLE_VARIANCE * np.eye(len(shortlist))
    covariances = inputs.T @ output

    for n_terms in range(1, min(_MAX_TERMS, len(shortlist)) + 1):
        subsets = np.array(list(combinations(range(len(shortlist)), n_terms)))
        subset_grams = gram[subsets[:, :, None], subsets[:, None, :]]
        weights = np.linalg.solve(subset_grams, covariances[subsets][:, :, None])[:, :, 0]
        explained = (weights * covariances[subsets]).sum(axis=1) / (output @ output)

        formulas = []
        for index in np.flatnonzero(explained > 1 - _MAX_UNEXPLAINED_VARIANCE):
            errors = inputs[:, subsets[index]] @ weights[index] - output
            if not _holds_for_ordinary_rows(errors, output):
                continue
            positions = shortlist[subsets[index]]
            unscaled_weights = np.abs(weights[index]) / columns.lengths[positions]
            is_sum = np.allclose(unscaled_weights, 1, atol=_SUM_WEIGHT_TOLERANCE)
            formulas.append(Formula(columns.indices[positions].tolist(), is_sum))

        if formulas and n_terms == 1:  # Every copy is named, so that all can be dropped at once.
            return Formula([formula.columns[0] for formula in formulas], restates_label=True)
        if formulas:
            return max(formulas, key=lambda formula: formula.restates_label)
    return None


def _holds_for_ordinary_rows(errors: np.ndarray, output: np.ndarray) -> bool:
    """Return whether a formula's errors are small even beside the less extreme labels."""
    distances = np.abs(output - np.median(output))
    ordinary = np.argsort(distances)[:-_EXTREME_ROWS]
    if not distances[ordinary].any():
        return False
    return errors[ordinary].var() < _MAX_UNEXPLAINED_ORDINARY_VARIANCE * output[ordinary].var()
