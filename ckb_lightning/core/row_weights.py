"""Weights of the source's rows, which take effect by repeating the rows.

A row of weight 3 is trained on as three copies of it would be. Every method then honours the
weights, with no code of its own for them. Only their ratios matter.
"""

import numpy as np

from ckb_lightning.core.errors import InputError

#: The copies may be this many times as many as the rows. More would resolve the weights more
#: finely, and take longer to learn.
_COPIES_PER_ROW = 4
#: A long table gets no more copies than this, or than it has rows.
_MAX_COPIES = 40_000


def check_row_weights(weights: np.ndarray, name: str) -> None:
    """Refuse weights that are negative or all zero. ``name`` says where they come from."""
    if (weights < 0).any():
        raise InputError(f"{name} has a negative weight. Give each row a number of 0 or more.")
    if not weights.any():
        raise InputError(f"{name} has only weights of zero. Give some rows a weight above zero.")


def count_copies(weights: np.ndarray) -> np.ndarray:
    """Return how often to repeat each row, so that it counts in proportion to its weight.

    The counts are exact if the weights are small multiples of the smallest one. Otherwise each is
    rounded up or down at random, so that it is right on average (systematic resampling).

    Example:
        >>> count_copies(np.array([0.5, 0.0, 1.5, 1.0])).tolist()
        [1, 0, 3, 2]
    """
    if not weights.any():
        return np.zeros(len(weights), dtype=int)

    n_rows = np.count_nonzero(weights)
    max_copies = min(_COPIES_PER_ROW * n_rows, max(_MAX_COPIES, n_rows))
    multiples = weights / weights[weights > 0].min()
    if multiples.sum() <= max_copies and np.allclose(multiples, multiples.round()):
        return multiples.round().astype(int)

    # The shuffle keeps a pattern in the order of the rows from deciding which are rounded up.
    order = np.random.default_rng(0).permutation(len(weights))
    running_totals = np.cumsum(weights[order] / weights.sum() * max_copies).round()
    copies = np.empty(len(weights), dtype=int)
    copies[order] = np.diff(running_totals, prepend=0)
    return copies
