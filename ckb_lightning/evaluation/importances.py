"""How much each input column matters to a model's predictions, by shuffling it (Breiman, 2001).

The importances need no labels. They say what the model goes by, and not what causes the label. One
column of a table may be encoded as several numbers, as a category is, so each column is given as a
slice of the numbers that the network takes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.tasks import Task

#: The model is run on about this many shuffled rows of a domain in all.
_TOTAL_SHUFFLED_ROWS = 10_000
#: Each column is shuffled in at least this many rows.
_MIN_SHUFFLED_ROWS = 8
#: Each column is shuffled in at most this many rows.
_MAX_SHUFFLED_ROWS = 256
#: The model is given up to this many shuffled rows at once.
_SHUFFLED_BATCH_ROWS = 1024


def rows_to_shuffle(n_columns: int) -> int:
    """Return how many rows of each domain ``permutation_importance`` needs."""
    n_rows = _TOTAL_SHUFFLED_ROWS // n_columns
    return min(max(n_rows, _MIN_SHUFFLED_ROWS), _MAX_SHUFFLED_ROWS)


def permutation_importance(
    samples: list[Tensor], column_slices: list[slice], score: Callable[[Tensor], Tensor], task: Task
) -> list[float]:
    """Return how much the predictions change when each input column is shuffled.

    Each column gets the higher of its importances in the two domains. Either alone could miss it:
    the column may be blank in the target, and an adapted model may not suit the source.

    Args:
        samples: Some inputs of each domain as the network takes them, each (n, width).
        column_slices: Where each column lies in those inputs.
        score: A function that returns the model's logits or values for such inputs.
        task: Which of the two it returns.

    Returns:
        A fraction for each input column. They sum to 1.
    """

    def predict(copies: Tensor) -> Tensor:
        """Map (copies, n, width) inputs to probabilities or values, (copies, n, outputs)."""
        scores = score(copies.flatten(0, 1)).unflatten(0, (len(copies), -1))
        return task.to_predictions(scores)

    importances = torch.zeros(len(column_slices))
    for rows in samples:
        changes = _changes_when_shuffled(rows, column_slices, predict)
        changes = changes + torch.finfo(changes.dtype).tiny  # Their sum is then never 0.
        importances = importances.maximum(changes / changes.sum())
    return (importances / importances.sum()).tolist()


def _changes_when_shuffled(
    rows: Tensor, column_slices: list[slice], predict: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the mean absolute change in the predictions that shuffling each column causes."""
    # ``repeat`` makes one unshuffled copy of the rows, (1, n, width), as ``predict`` takes copies.
    baseline = predict(rows.repeat(1, 1, 1))
    # The quotient is never 0, as ``rows_to_shuffle`` asks for fewer rows than a batch holds.
    columns_per_batch = _SHUFFLED_BATCH_ROWS // len(rows)

    changes = []
    for start in range(0, len(column_slices), columns_per_batch):
        batch_slices = column_slices[start : start + columns_per_batch]
        predictions = predict(_shuffled_copies(rows, batch_slices))
        # A row whose prediction is NaN counts as unchanged.
        differences = (predictions - baseline).abs().nan_to_num()
        changes.append(differences.mean((1, 2)))
    return torch.cat(changes).float().cpu()


def _shuffled_copies(rows: Tensor, column_slices: list[slice]) -> Tensor:
    """Return a copy of the rows for each slice, with that slice shuffled, (slices, n, width)."""
    shuffled_rows = rows[np.random.default_rng(0).permutation(len(rows))]
    copies = rows.repeat(len(column_slices), 1, 1)
    for copy, column_slice in zip(copies, column_slices, strict=True):
        copy[:, column_slice] = shuffled_rows[:, column_slice]
    return copies
