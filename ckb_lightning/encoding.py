"""What the estimators make of their inputs: arrays, sparse matrices and DataFrames as vectors."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn.linear_model import Ridge
from sklearn.utils import gen_batches
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from ckb_lightning.errors import InputError, listing
from ckb_lightning.labelling import Problem
from ckb_lightning.labelling.sources import held_out_score
from ckb_lightning.readers import fields
from ckb_lightning.readers.domain import ArrayRows, Domain, ReadOptions
from ckb_lightning.readers.sheets import plain_frame
from ckb_lightning.readers.sparse import SparseRows
from ckb_lightning.robust import compressed, knees
from ckb_lightning.schema import Field, Schema, Task

#: Wider rows are projected first, as their principal axes miss what tells the labels apart.
MOST_COLUMNS = 4096
_NAME = Path("the DataFrame")


@dataclass
class Encoder:
    """It is learnt from the source, and holds no row.

    Attributes:
        fields: How a DataFrame's columns become numbers, as for a table in a file.
        fill: What stands in for a NaN in an array.
        knees: Of a DataFrame's skewed columns.
        scale: Each column is divided by it.
        projection: For very wide rows, (width, axes).
    """

    fields: list[Field] = field(default_factory=list)
    fill: Any = 0.0
    knees: np.ndarray = field(default_factory=lambda: np.empty(0))
    scale: Any = 1.0
    projection: np.ndarray | None = None

    @classmethod
    def fit(cls, inputs: Any, labels: Tensor, sample: np.ndarray, classes: bool) -> Self:
        """``labels`` are one-hot or values, for the rows in ``sample``."""
        encoder = cls()
        if isinstance(inputs, pd.DataFrame):
            frame = plain_frame(_NAME, inputs.reset_index(drop=True))
            encoder.fields, numbers = fields.learn(_NAME, frame, ReadOptions())
            encoder.knees = knees(numbers[sample])
            numbers = compressed(numbers[sample], encoder.knees)
            encoder.scale = np.where(fields.unscaled(encoder.fields), 1, _spread(numbers))
        elif scipy.sparse.issparse(numbers := inputs[sample]):
            numbers = encoder._numbers(numbers)
        else:
            if np.isnan(numbers).any():
                encoder.fill = pd.DataFrame(numbers).median().fillna(0).to_numpy()
            numbers = encoder._numbers(numbers)
            if numbers.shape[1] <= MOST_COLUMNS and _has_own_units(numbers, labels, classes):
                encoder.scale = _spread(numbers)
        if numbers.shape[1] > MOST_COLUMNS:
            encoder.projection = _projection(numbers / encoder.scale, labels.numpy())
        return encoder

    def leave_out_markers(self, source: Tensor, target: Tensor) -> None:
        """Zero, here and from now on, the columns that only say which domain a row is from.

        They have one value in the source, and mostly another in the target: a site, or a year.
        """
        markers = (source == source[0]).all(0) & ((target == source[0]).float().mean(0) < 0.5)
        if self.projection is None and markers.any():
            self.scale = np.where(markers, np.inf, self.scale)
            source[:, markers], target[:, markers] = 0, 0

    def transform(self, inputs: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        parts = []
        for rows in gen_batches(inputs.shape[0], max(2**24 // inputs.shape[1], 1)):
            numbers = self._numbers(take(inputs, rows)) / self.scale
            if self.projection is not None:
                numbers = numbers @ self.projection
            dense = numbers.toarray() if scipy.sparse.issparse(numbers) else numbers
            parts.append(torch.tensor(dense, dtype=dtype))
        return torch.cat(parts)

    def schema(self, inputs: Any, task: Task, outputs: list[str]) -> Schema:
        columns = fields.column_names(self.fields)
        width = len(columns) or inputs.shape[1]
        return Schema(task, "vectors", [width], outputs, columns, fields=self.fields)

    def domain(self, inputs: Any) -> Domain:
        """The rows as a file's reader would give them, before any scaling."""
        if not self.fields:
            is_sparse = scipy.sparse.issparse(inputs)
            return Domain("the array", SparseRows(inputs) if is_sparse else ArrayRows(inputs))
        frame = plain_frame(_NAME, inputs.reset_index(drop=True))
        names = [field.name for field in self.fields]
        if missing := [name for name in names if name not in frame]:
            raise InputError(
                f"The rows to adapt to or to predict lack the column(s) {listing(missing)}. "
                "Add them, or drop them from X."
            )
        numbers, gaps = fields.encode(_NAME, frame[names], ReadOptions(fields=self.fields))
        return Domain(str(_NAME), ArrayRows(numbers), gaps=gaps)

    def _numbers(self, inputs: Any) -> Any:
        if self.fields:
            return compressed(self.domain(inputs).rows.numbers(), self.knees)
        if not scipy.sparse.issparse(inputs):
            return np.where(np.isnan(inputs), self.fill, inputs)
        if np.isnan(inputs.data).any():
            raise InputError("A sparse matrix holds NaN. Replace it, or pass a dense array.")
        return inputs


def take(inputs: Any, rows: np.ndarray | slice) -> Any:
    return inputs.iloc[rows] if isinstance(inputs, pd.DataFrame) else inputs[rows]


def _spread(numbers: np.ndarray) -> np.ndarray:
    """Each column's deviation. One that is constant, but for rounding, keeps its scale."""
    spread = numbers.std(0, dtype=float)
    return np.where(spread > 1e-7 * np.abs(numbers).max(0), spread, 1)


def _has_own_units(numbers: np.ndarray, labels: Tensor, classes: bool) -> bool:
    """Whether standardising the columns clearly helps. It harms a network's features."""
    scores = []
    for inputs in (torch.tensor(numbers[:2000] / scale) for scale in (1, _spread(numbers))):
        with torch.random.fork_rng([]):
            scores.append(held_out_score(Problem.scaled(inputs, labels[:2000], inputs), classes))
    plain, scaled = scores
    return plain is None or scaled is None or scaled - plain > max(0.15 * (1 - plain), 0.02)


def _projection(numbers: Any, labels: np.ndarray) -> np.ndarray:
    """The principal axes, and the directions in which a ridge regression finds the labels."""
    penalty = float((numbers[:100] @ numbers[:100].T).diagonal().mean()) or 1.0
    directions = np.atleast_2d(Ridge(penalty).fit(numbers, labels).coef_)
    axes = randomized_svd(numbers, min(128, *numbers.shape), n_iter=2, random_state=0)[2]
    return np.linalg.qr(np.vstack([directions, axes]).T)[0]
