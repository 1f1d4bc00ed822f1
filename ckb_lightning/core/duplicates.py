"""Finding the rows of a table that are copies of each other.

A split has to keep copies together, or a model would be scored on rows that it was trained on.
"""

import numpy as np

from ckb_lightning.core.groups import first_members

#: Equal rows that fill more than this fraction of a table are a common case, and not copies.
_COMMON_FRACTION = 0.02
#: Up to this many equal rows count as copies, however small the table is.
_ALWAYS_COPIES = 5
#: Keys are computed for this many cells at a time, which bounds the memory.
_CELLS_PER_CHUNK = 2**22


def row_keys(rows: np.ndarray) -> np.ndarray:
    """Return a random weighted sum of each row, which in practice only its copies share.

    The exception is that all rows with a NaN get the key NaN, and so count as equal.
    """
    flat_rows = rows.reshape(len(rows), -1)
    # The seed is fixed, so a row has the same key in every call.
    weights = np.random.default_rng(0).random(flat_rows.shape[1])
    chunks = np.array_split(flat_rows, flat_rows.size // _CELLS_PER_CHUNK + 1)
    return np.concatenate([(chunk * weights).sum(1) for chunk in chunks])


def first_copies(keys: np.ndarray) -> np.ndarray:
    """Return for each row the index of the first row with its key.

    If more than five rows, and over 2% of all, have one key, they are a common case and not copies.
    Each of them then gets its own index.

    Example:
        >>> first_copies(np.array([7.0, 3.0, 7.0, 5.0])).tolist()
        [0, 1, 0, 3]
    """
    return np.where(is_common_case(keys), np.arange(len(keys)), first_members(keys))


def is_common_case(keys: np.ndarray) -> np.ndarray:
    """Return whether each row's key is too frequent for a copy, as an idle sensor's reading is."""
    first_copy = first_members(keys)
    n_copies = np.bincount(first_copy)[first_copy]
    return n_copies > max(_COMMON_FRACTION * len(keys), _ALWAYS_COPIES)
