"""New data against a model's ``Reference``, batch by batch. Only sums are kept of the rows."""

import heapq
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from ckb_lightning.core.errors import InputError, listing, suggestion, warn
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.evaluation.batch_summary import BatchSummary
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers import dates
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_labels, natural_key
from ckb_lightning.readers.numbers import is_missing
from ckb_lightning.readers.text_files import tidy
from ckb_lightning.reports import messages
from ckb_lightning.reports.cards import card

Period = Literal["day", "week", "month", "quarter", "year"]
MOST_BATCHES = 1000
_FORMATS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
_UNUSUAL, _BLANK = 6, "(blank)"
#: The scores that ``monitor.json`` keeps of a batch.
_SCORES = ("accuracy", "commonest_class_accuracy", "auroc", "recall", "precision", "mae")


@dataclass
class _Batch:
    """A batch's sums, and the distance and the card of its rows that are most unlike the source."""

    summary: BatchSummary
    unusual: list[tuple[float, dict[str, Any]]] = field(default_factory=list)

    def note_unusual(self, piece: Domain, rows: np.ndarray, embeddings: np.ndarray) -> None:
        distances = self.summary.reference.strangeness(embeddings)
        furthest = heapq.nlargest(_UNUSUAL, zip(distances, rows, strict=True))
        least = self.unusual[-1][0] if len(self.unusual) == _UNUSUAL else -1
        self.unusual += [(x, card(piece, row)) for x, row in furthest if x > least]
        self.unusual = heapq.nlargest(_UNUSUAL, self.unusual, key=lambda pair: pair[0])


def watch(
    predictor: Predictor, data: DomainPair, name: str, by: str | None, period: Period | None
) -> list[dict[str, Any]]:
    """Return the batches of ``monitor.json``, with their ``cards``. The ``name`` is the data's."""
    batches: dict[str, _Batch] = {}
    splitter = _Splitter(by, period, data)
    has_cards = predictor.schema.kind in ("images", "texts", "signals")
    for piece in data.pieces(by):
        labels = data.scorable_labels(piece)
        names = splitter.names(piece) if by else np.full(len(piece), name, object)
        members = pd.Series(names).groupby(names, sort=False).indices
        if len(batches.keys() | members.keys()) > MOST_BATCHES:
            raise InputError(
                f"'{by}' gives over {MOST_BATCHES:,} batches, which is the limit. Split by a "
                "column with fewer values, or by a longer --period."
            )
        for key, rows in members.items():
            if key not in batches:
                batches[key] = _Batch(predictor.new_summary())
            for part, embeddings in predictor.summarise_in_parts(
                batches[key].summary, piece, rows, labels
            ):
                if has_cards:
                    batches[key].note_unusual(piece, part, embeddings)

    summaries = [batch.summary for batch in batches.values()]
    if not any(summary.outcomes.rows for summary in summaries):
        raise InputError(f"No row of {name} gave a prediction. Check the data.")
    if failed := sum(summary.rows - summary.outcomes.rows for summary in summaries):
        warn(f"{failed:,} row(s) of {name} gave no prediction. 'ckb predict' names them.")
    return [
        _described(key, batches[key], predictor, by) for key in sorted(batches, key=batch_order)
    ]


def batch_order(name: str) -> tuple[bool, list[Any]]:
    return name == _BLANK, natural_key(name)


def _described(name: str, batch: _Batch, predictor: Predictor, by: str | None) -> dict[str, Any]:
    # Within a batch, the column that defines it has nearly one value.
    defining = [
        place
        for place, column in enumerate(batch.summary.reference.columns)
        if column.role == "input" and column.name.casefold() == str(by).casefold()
    ]
    diagnosis, outcomes = batch.summary.diagnose(defining), batch.summary.outcomes
    scores = {name: value for name, value in outcomes.scores().items() if name in _SCORES}
    means = (outcomes.predicted / max(outcomes.rows, 1)).tolist()
    verdict = messages.measured(scores, outcomes.labelled, predictor.rare_class)
    verdict += messages.estimated(diagnosis, predictor.rare_class, bool(scores))
    is_labelled = outcomes.labelled >= FEWEST_ROWS
    return {
        "name": name,
        "rows": batch.summary.rows,
        "drift": diagnosis.shift != "none",
        "shift": diagnosis.shift,
        "columns": list(diagnosis.columns),
        "estimate": diagnosis.estimates(),
        "labelled": outcomes.labelled,
        "scores": scores,
        "predicted": dict(zip(predictor.classes, means, strict=True)),
        "unusual": [shown["item"] for _, shown in batch.unusual],
        "issues": [asdict(issue) for issue in diagnosis.issues],
        "verdict": verdict,
        "next_step": messages.batch_step(diagnosis, is_labelled, bool(batch.unusual)),
        "cards": [shown for _, shown in batch.unusual],
    }


class _Splitter:
    """Names each row's batch. The first cells settle whether they are dates, and in which order."""

    def __init__(self, by: str | None, period: Period | None, data: DomainPair) -> None:
        if period and not by:
            raise InputError("--period splits by a date. Name its column with --by.")
        self.by, self.period, self.dated = tidy(by or ""), period, True if period else None
        learnt = (x.dayfirst for x in data.schema.fields if x.name.casefold() == self.by.casefold())
        given = data.settings["dayfirst"]
        self.dayfirst = next(learnt, None) if given is None else given

    def names(self, domain: Domain) -> np.ndarray:
        cells = self._cells(domain)
        given = cells[~is_missing(cells, None)]
        if self.dated is None and len(given):
            self.dated = dates.looks_like_dates(given)
        if not self.dated:
            return pd.Series(class_labels(cells)).fillna(_BLANK).to_numpy(object)
        place = f"{domain.name}, column '{cells.name}'"
        self.dayfirst = dates.day_comes_first(place, given, self.dayfirst)
        days = dates.to_days(given, self.dayfirst, first_year=dates.FIRST_YEAR)
        if np.isnan(days).any():
            raise InputError(
                f"{place}, row {given.index[np.isnan(days)][0]}: '{given[np.isnan(days)].iloc[0]}' "
                "is not a date. Correct it or leave it blank."
            )
        codes, distinct = pd.factorize(np.floor(days))
        times = pd.to_datetime(distinct, unit="D")
        if self.period == "quarter":
            periods = times.to_period("Q").strftime("%Y-Q%q")
        else:
            periods = times.strftime(_FORMATS[self.period or "month"])
        names = pd.Series(periods.to_numpy(object)[codes], given.index)
        return names.reindex(cells.index, fill_value=_BLANK).to_numpy(object)

    def _cells(self, domain: Domain) -> pd.Series:
        if domain.cells is None:
            raise InputError(f"--by splits a table, and {domain.name} is none. Leave it out.")
        names = [x for x in domain.cells if x.casefold() == self.by.casefold()]
        if not names:
            raise InputError(
                f"{domain.name} has no column '{self.by}'{suggestion(self.by, domain.cells)} "
                f"beside its labels. Set --by to one of {listing(domain.cells, 15)}."
            )
        return domain.cells[self.by if self.by in names else names[0]]
