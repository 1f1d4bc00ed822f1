"""SciPy's sparse matrices as a data set's inputs. Only a batch at a time is made dense."""

from typing import TypeAlias

import numpy as np
import torch
from scipy.sparse import sparray, spmatrix
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.readers.domain import Rows

SparseMatrix: TypeAlias = sparray | spmatrix

#: The widest sparse matrix that is read. It is four times the default width of scikit-learn's
#: ``HashingVectorizer``.
MAX_COLUMNS = 2**22


class SparseRows(Rows):
    """Vectors that are held in a sparse matrix.

    This implements ``Rows``, the inputs of one data set, from which loaders ``take`` dense batches.

    Attributes:
        matrix: All the vectors, (rows, width), as float32 in compressed sparse row (CSR) form.
        shape: The shape of one row, as ``Rows`` defines it.
    """

    kind = "vectors"
    in_memory = True

    def __init__(self, matrix: SparseMatrix) -> None:
        self.matrix = matrix.tocsr().astype(np.float32)
        self.shape = [matrix.shape[1]]

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def take(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.matrix[indices].toarray())


def validate_sparse(name: object, matrix: SparseMatrix) -> SparseMatrix:
    """Check a sparse matrix, and return it in CSR form, which gives rows quickly.

    Args:
        name: How messages refer to the matrix.
        matrix: The inputs, (rows, width).

    Raises:
        InputError: If it is wider than ``MAX_COLUMNS``, or if a value is not finite in float32.
    """
    width = matrix.shape[1]
    if width > MAX_COLUMNS:
        raise InputError(
            f"{name} has {width:,} columns, past the limit of {MAX_COLUMNS:,} for sparse data. "
            "Reduce both domains together first, as with scikit-learn's TruncatedSVD."
        )

    matrix = matrix.tocsr()
    if not np.isfinite(matrix.data.astype(np.float32)).all():
        raise InputError(f"{name} holds NaN, infinite or huge values. Replace them.")
    return matrix
