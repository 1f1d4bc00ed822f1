"""The CSV file of predictions, which a fit, ``ckb predict`` and ``PredictionWriter`` all write.

It has a line for each input row, in order. The first column is the row's *item*: its name, such as
an image's path or a row number. The prediction follows, and then any optional columns.

``escape_formula`` puts an apostrophe before any text that a spreadsheet would run as a formula.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from torch import Tensor

from ckb_lightning.core.distributed import gather_objects, rank_and_world_size
from ckb_lightning.labelling.intervals import IntervalRule
from ckb_lightning.prediction.predictions import Failures
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.domain import Domain
from ckb_lightning.storage.csv_files import csv_writer, escape_formula
from ckb_lightning.storage.files import StrPath, atomic_write
from ckb_lightning.storage.own_tables import check_replaceable


class PredictionFile:
    """A context manager that streams batches of predictions into a CSV file.

    The file appears only once the block ends without an error. A row that gave no prediction, such
    as an unreadable image, gets blank cells. If ``name_rows_by`` was called, a warning names such
    rows at the end.

    In a distributed run, every process must call ``write`` for each turn of the loader. Their
    batches are joined in the order of the ranks, and the first process writes them.

    Args:
        path: The file to write.
        predictor: The model whose predictions it takes.
        probabilities: Whether to add a column for each class.
        embeddings: Whether to add a column for each feature that the model's last layer takes.
            Despite the name, those are the output of its bottleneck, and not of its backbone.
        intervals: In regression, what gives each value its interval. It adds the columns ``low``
            and ``high``.

    Attributes:
        count: How many rows have been written.

    Raises:
        InputError: If probabilities are asked of a regression or, on entering, if the path holds
            labels or other data that would be lost. On leaving, if all of several rows have failed.
    """

    def __init__(
        self,
        path: StrPath,
        predictor: Predictor,
        probabilities: bool = False,
        embeddings: bool = False,
        intervals: IntervalRule | None = None,
    ) -> None:
        if probabilities:
            predictor.schema.task.require_probabilities()

        self.path = Path(path)
        self.predictor = predictor
        self.probabilities = probabilities
        self.embeddings = embeddings
        self.intervals = intervals
        self.count = 0

        #: The data that names the next rows. With None, they go by their numbers.
        self._piece: Domain | None = None
        self._rows_before_piece = 0
        self._failures = Failures()
        self._open_files = ExitStack()
        #: Appends lines to the file. It stays None on every process but the first.
        self._write_lines: Callable[[Iterable[list[str]]], object] | None = None

    def __enter__(self) -> Self:
        rank, _ = rank_and_world_size()
        if rank != 0:
            return self

        check_replaceable(self.path)
        temporary = self._open_files.enter_context(atomic_write(self.path))
        # An item from a file name with invalid bytes has no UTF-8 form, and gets escapes.
        file = temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="")
        self._open_files.enter_context(file)

        writer = csv_writer(file)
        writer.writerow([escape_formula(name) for name in self._header()])
        self._write_lines = writer.writerows
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open_files.__exit__(error_type, error, traceback)
        if error_type is None and self._piece is not None:
            self._failures.report(self._piece.name, self.count)

    def name_rows_by(self, piece: Domain) -> None:
        """Take the items of the next rows from a domain, or from a piece of a file that is read.

        Until this is called, the items are row numbers.
        """
        self._piece = piece
        self._rows_before_piece = self.count

    def write(self, outputs: dict[str, Tensor]) -> dict[str, np.ndarray]:
        """Add one batch from each process to the file.

        Args:
            outputs: This process's result of ``Predictor.predict_batch``. It has "predictions", the
                bottleneck's features as "embeddings", and for classes "confidence" and
                "probabilities".

        Returns:
            The same entries for the rows of all the processes together.
        """
        if self.intervals:
            low, high = self.intervals(outputs["predictions"])
            outputs = outputs | {"low": low, "high": high}

        local_batch = {name: values.cpu().numpy() for name, values in outputs.items()}
        rank_batches = gather_objects(local_batch)  # One batch from each process, by rank.
        batch = {}
        for name in outputs:
            batch[name] = np.concatenate([rank_batch[name] for rank_batch in rank_batches])

        if self._write_lines is not None:
            self._write_lines(self._lines(batch))
        self.count += len(batch["embeddings"])
        return batch

    def _header(self) -> list[str]:
        names = self.predictor.classes  # In regression, these are the names of the outputs.
        # A regression's further outputs add their names to their columns. The first does not.
        suffixes = [""] + [f"_{name}" for name in names[1:]]

        header = ["item"]
        if self.predictor.is_classifier:
            header += ["prediction", "confidence"]
        else:
            header += [f"prediction{suffix}" for suffix in suffixes]

        if self.intervals:
            for suffix in suffixes:
                header += [f"low{suffix}", f"high{suffix}"]
        if self.probabilities:
            header += [f"probability_{name}" for name in names]
        if self.embeddings:
            width = self.predictor.network.head.in_features
            header += [f"embedding_{index}" for index in range(width)]
        return header

    def _lines(self, batch: dict[str, np.ndarray]) -> Iterator[list[str]]:
        """Yield the cells of each row of a batch, and note the rows that gave no prediction."""
        first_row = self.count - self._rows_before_piece  # Its index within the piece.
        # A row that could not be read comes as NaN, which passes through the network.
        failed_flags = np.isnan(batch["embeddings"]).any(1).tolist()

        for index, has_failed in enumerate(failed_flags):
            row = first_row + index
            cells = self._cells(batch, index)
            if has_failed:
                cells = [""] * len(cells)
                if self._piece is not None:
                    self._failures.add(self._piece, [row])
            yield [self._item(row), *cells]

    def _item(self, row: int) -> str:
        if self._piece is None:
            return str(row)
        return escape_formula(self._piece.item_name(row))

    def _cells(self, batch: dict[str, np.ndarray], index: int) -> list[str]:
        """Return the cells that follow the item, for the row at ``index`` in a batch."""
        prediction = batch["predictions"][index]
        if self.predictor.is_classifier:
            class_name = self.predictor.classes[int(prediction)]
            confidence = batch["confidence"][index]
            cells = [escape_formula(class_name), f"{confidence:.6g}"]
        else:
            cells = [str(value) for value in prediction]  # Values keep all their digits.
            if self.intervals:
                for low, high in zip(batch["low"][index], batch["high"][index], strict=True):
                    cells += [str(low), str(high)]

        if self.probabilities:
            cells += _format_numbers(batch["probabilities"][index])
        if self.embeddings:
            cells += _format_numbers(batch["embeddings"][index])
        return cells


def _format_numbers(values: np.ndarray) -> list[str]:
    return [f"{value:.6g}" for value in values.tolist()]
