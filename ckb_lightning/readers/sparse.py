"""SciPy's sparse files and libsvm's. Only a batch at a time is made dense."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, first_line, warn
from ckb_lightning.readers.domain import Rows
from ckb_lightning.readers.options import ReadOptions

#: Four times the default width of scikit-learn's ``HashingVectorizer``.
MOST_COLUMNS = 2**22
SUFFIXES = (".libsvm", ".svm", ".svmlight")
_LINE = re.compile(r"[-+.,\de]+(?: +qid:\d+)?(?:\s+\d+:[-+.\deE]+)+\s*(?:#.*)?")


class SparseRows(Rows):
    kind, in_memory = "vectors", True

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape = matrix.tocsr().astype(np.float32), [matrix.shape[1]]

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def take(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.matrix[indices].toarray())


def checked(name: object, matrix: Any) -> Any:
    """In the form that gives rows quickly."""
    if (columns := matrix.shape[1]) > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, past the limit of {MOST_COLUMNS:,} for sparse data. "
            "Reduce both domains together first, as with scikit-learn's TruncatedSVD."
        )
    if not np.isfinite((matrix := matrix.tocsr()).data.astype(np.float32)).all():
        raise InputError(f"{name} holds NaN, infinite or huge values. Replace them.")
    return matrix


def is_libsvm(text: str) -> bool:
    lines = (line for line in text[:20_000].split("\n") if ":" in line and line[0] != "#")
    line = next(lines, "")
    return _LINE.fullmatch(line[:200].rpartition(" ")[0] if len(line) > 200 else line) is not None


def read_libsvm(path: Path, text: str, options: ReadOptions) -> dict[str, Any]:
    """An index is its column's number from 0, so files that count from 1 have one empty column."""
    from sklearn.datasets import load_svmlight_file

    if re.search(r"^[-+.\d]+,", text, re.MULTILINE):
        raise InputError(f"{path} gives rows several labels. Multi-label data is not supported.")
    try:
        features, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{path} is not a libsvm file ({first_line(error)}). Write each row as its label, "
            "then index:value pairs in rising order."
        ) from error
    if options.width:  # The format does not say how many columns there are.
        if features.shape[1] > options.width:
            warn(f"{path} has indices from {options.width} up. They are new, and ignored.")
        features.resize(features.shape[0], options.width)
    return {"features": features, "labels": labels}
