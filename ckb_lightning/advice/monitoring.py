"""New data, judged batch by batch against the target that a model was adapted to.

A *batch* here is a part of the data that gets a diagnosis of its own: one value or period of the
column ``--by``, or else all of it. A *piece* is as much of a file as is read at a time, and may
have rows of many batches. Each batch keeps only a few unusual rows and a ``BatchSummary`` of
running sums, so memory does not grow with the rows. The summary's *reference* holds aggregates of
the fit's source and target, to compare with. ``reports.monitor`` writes the result.
"""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pandas as pd

from ckb_lightning.advice.batch_names import BatchNamer, Period, batch_sort_key
from ckb_lightning.advice.next_steps import BatchStep, choose_batch_step
from ckb_lightning.advice.notable_rows import KINDS_WITH_UNUSUAL_ROWS
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.evaluation.batch_summary import BatchSummary
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.labelling import Diagnosis
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.text_files import normalise_text

#: Data that would split into more batches than this is refused.
_MAX_BATCHES = 1000
#: Of each batch's images, texts or signals, this many of the most unusual are kept.
_UNUSUAL_ROWS_PER_BATCH = 6

#: Whatever the caller keeps of an unusual row, such as a thumbnail.
RowCopy = TypeVar("RowCopy")


@dataclass(frozen=True)
class MonitoredBatch(Generic[RowCopy]):
    """What was found in one batch.

    Attributes:
        name: The batch's value or period, or the name of the data if it was not split.
        rows: How many rows it has, with any that gave no prediction.
        outcomes: The sums over its predictions, and over any labels that score them.
        diagnosis: Its drift, its estimated accuracy or error, and its issues.
        unusual_rows: Copies of the rows that are most unlike the source, the furthest first. Only
            images, texts and signals have any.
        next_step: What the user should do about it.
    """

    name: str
    rows: int
    outcomes: Outcomes
    diagnosis: Diagnosis
    unusual_rows: list[RowCopy]
    next_step: BatchStep


def monitor_batches(
    predictor: Predictor,
    data: DomainPair,
    data_name: str,
    by: str | None,
    period: Period | None,
    copy_row: Callable[[Domain, int], RowCopy],
) -> list[MonitoredBatch[RowCopy]]:
    """Split new data into batches, predict them, and diagnose each.

    Args:
        predictor: A model that holds a summary of its fit's target.
        data: The new data as a target. ``predictor.attach(data)`` must have been called, so that
            it is read in the model's form.
        data_name: What messages call the data. Without ``by``, it names the only batch.
        by: The column of a table to split by.
        period: The length of a batch, if that column holds dates. By default it is a month.
        copy_row: Takes a piece and an index in it, and returns what to keep of that row. It is
            called for unusual rows while their piece is still in memory.

    Returns:
        The batches, sorted by name.

    Raises:
        InputError: If the data cannot be split so, gives too many batches, or gives no prediction.
    """
    if period and not by:
        raise InputError("--period splits by a date. Name its column with --by.")
    namer = BatchNamer(by, period, data) if by else None
    keeps_unusual_rows = predictor.schema.kind in KINDS_WITH_UNUSUAL_ROWS

    batches: dict[str, _RunningBatch[RowCopy]] = {}
    for piece in data.pieces(by):  # Each keeps the column ``by``, even if the model ignores it.
        # These are any ``target_labels``, or else the labels in the file, or None. They only score.
        labels = data.scorable_labels(piece)
        rows_by_batch = _group_rows(_name_rows(piece, namer, data_name))
        if len(batches.keys() | rows_by_batch.keys()) > _MAX_BATCHES:
            raise InputError(
                f"'{by}' gives over {_MAX_BATCHES:,} batches, which is the limit. Split by a "
                "column with fewer values, or by a longer --period."
            )

        for name, rows in rows_by_batch.items():
            if name not in batches:
                batches[name] = _RunningBatch(predictor.new_summary(), copy_row)
            batch = batches[name]

            # Each part is predicted and added to the summary as the loop asks for it.
            parts = predictor.summarise_in_parts(batch.summary, piece, rows, labels)
            for predicted_rows, embeddings in parts:
                if keeps_unusual_rows:
                    batch.keep_unusual_rows(piece, predicted_rows, embeddings)

    _report_failed_rows([batch.summary for batch in batches.values()], data_name)
    names = sorted(batches, key=batch_sort_key)
    return [batches[name].diagnose(name, by) for name in names]


@dataclass(frozen=True)
class _UnusualRow(Generic[RowCopy]):
    """A copy of a row, with its embedding's distance from the nearest class of the source.

    If the fit had no source, the classes that it predicted in its target stand in.
    """

    distance: float
    copy: RowCopy


class _RunningBatch(Generic[RowCopy]):
    """The sums over a batch's rows so far, and the most unusual of those rows."""

    def __init__(self, summary: BatchSummary, copy_row: Callable[[Domain, int], RowCopy]) -> None:
        self.summary = summary
        self._copy_row = copy_row
        self._unusual_rows: list[_UnusualRow[RowCopy]] = []

    def keep_unusual_rows(self, piece: Domain, rows: np.ndarray, embeddings: np.ndarray) -> None:
        """Copy those of a piece's ``rows`` that lie further from the source than the ones kept."""
        distance_to_beat = -1.0  # Any row beats this, while there is room for more.
        if len(self._unusual_rows) == _UNUSUAL_ROWS_PER_BATCH:
            distance_to_beat = self._unusual_rows[-1].distance

        distances = self.summary.reference.distance_to_centres(embeddings)
        furthest = heapq.nlargest(_UNUSUAL_ROWS_PER_BATCH, zip(distances, rows, strict=True))
        for distance, row in furthest:
            if distance > distance_to_beat:
                self._unusual_rows.append(_UnusualRow(distance, self._copy_row(piece, row)))

        # This also sorts them, so the last is the one to beat next time.
        self._unusual_rows = heapq.nlargest(
            _UNUSUAL_ROWS_PER_BATCH, self._unusual_rows, key=lambda unusual: unusual.distance
        )

    def diagnose(self, name: str, by: str | None) -> MonitoredBatch[RowCopy]:
        """Compare the finished batch with the fit's target, in every column but ``by``."""
        # Within a batch, the column that defines it has nearly one value, which is no drift. The
        # table's own columns are those of the reference that have the role "input".
        skipped_columns = []
        if by is not None:
            skipped_name = normalise_text(by).casefold()
            for index, column in enumerate(self.summary.reference.columns):
                if column.role == "input" and column.name.casefold() == skipped_name:
                    skipped_columns.append(index)

        diagnosis = self.summary.diagnose(skipped_columns)
        outcomes = self.summary.outcomes
        return MonitoredBatch(
            name=name,
            rows=self.summary.rows,
            outcomes=outcomes,
            diagnosis=diagnosis,
            unusual_rows=[unusual.copy for unusual in self._unusual_rows],
            next_step=choose_batch_step(diagnosis, outcomes.n_labelled),
        )


def _name_rows(piece: Domain, namer: BatchNamer | None, data_name: str) -> np.ndarray:
    """Return the name of each row's batch. Data that is not split is one batch."""
    if namer is None:
        return np.full(len(piece), data_name, object)
    return namer.name_rows(piece)


def _group_rows(batch_names: np.ndarray) -> Mapping[str, np.ndarray]:
    """Return the indices of the rows that have each name."""
    return pd.Series(batch_names).groupby(batch_names, sort=False).indices


def _report_failed_rows(summaries: list[BatchSummary], data_name: str) -> None:
    """Warn if some rows gave no prediction, and raise an ``InputError`` if none gave one."""
    total_rows = sum(summary.rows for summary in summaries)
    predicted_rows = sum(summary.outcomes.rows for summary in summaries)
    if not predicted_rows:
        raise InputError(f"No row of {data_name} gave a prediction. Check the data.")

    failed_rows = total_rows - predicted_rows
    if failed_rows:
        warn(f"{failed_rows:,} row(s) of {data_name} gave no prediction. 'ckb predict' names them.")
