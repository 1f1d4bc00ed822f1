"""New data against a model's ``Reference``, batch by batch. Only sums are kept of the rows."""

import heapq
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from ckb_lightning.advice import messages
from ckb_lightning.advice.cards import card
from ckb_lightning.data import PairedDataModule
from ckb_lightning.data.loaders import Split
from ckb_lightning.errors import InputError, listing, suggestion, warn
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.outputs import outputs
from ckb_lightning.modules.tasks import decided
from ckb_lightning.monitoring.columns import watched
from ckb_lightning.monitoring.diagnosing import diagnose_batch
from ckb_lightning.monitoring.outcomes import Outcomes
from ckb_lightning.monitoring.reference import Profile, Reference
from ckb_lightning.readers import dates
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_labels, natural_key
from ckb_lightning.readers.numbers import is_missing
from ckb_lightning.readers.text import tidy

Period = Literal["day", "week", "month", "quarter", "year"]
MOST_BATCHES = 1000
_FORMATS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
_UNUSUAL, _BLANK = 6, "(blank)"


@dataclass
class _Batch:
    outcomes: Outcomes
    rows: int = 0
    profile: Profile | None = None
    #: The distance and the card of the images or texts that are most unlike the source.
    unusual: list[tuple[float, dict[str, Any]]] = field(default_factory=list)


def watch(
    model: AdaptationModule,
    data: PairedDataModule,
    name: str,
    by: str | None,
    period: Period | None,
) -> list[dict[str, Any]]:
    """The batches of ``monitor.json``, with their ``cards``. The ``name`` is the data's."""
    reference, schema, batches = model.reference, data.schema, dict[str, _Batch]()
    assert reference is not None
    splitter = _Splitter(by, period, data)
    for domain, labels in data.pieces(by):
        names = splitter.names(domain) if by else np.full(len(domain), name, object)
        for key in pd.unique(names):
            batches.setdefault(key, _Batch(Outcomes(model.positive, reference.class_weights)))
        if len(batches) > MOST_BATCHES:
            raise InputError(
                f"'{by}' gives over {MOST_BATCHES:,} batches, which is the limit. Split by a "
                "column with fewer values, or by a longer --period."
            )
        for key, rows, embeddings, scores in _predicted(model, domain, names):
            batch, made = batches[key], scores.isfinite().all(1).numpy()
            batch.rows += len(rows)
            rows, embeddings, scores = rows[made], embeddings.numpy()[made], scores[made]
            if not len(rows):
                continue
            chances = scores.softmax(1) if model.task == "classification" else None
            said = scores if chances is None else decided(chances, model.positive, model.threshold)
            truth = None if labels is None else labels[rows].numpy()
            batch.outcomes.add(said.numpy(), None if chances is None else chances.numpy(), truth)
            part = Profile.of(
                reference.columns, watched(schema, domain, rows, embeddings, scores.numpy())
            )
            batch.profile = part if batch.profile is None else batch.profile + part
            if schema.kind in ("images", "texts", "signals"):
                far = heapq.nlargest(
                    _UNUSUAL, zip(reference.strangeness(embeddings), rows, strict=True)
                )
                least = batch.unusual[-1][0] if len(batch.unusual) == _UNUSUAL else -1
                batch.unusual += [(x, card(domain, row)) for x, row in far if x > least]
                batch.unusual = heapq.nlargest(_UNUSUAL, batch.unusual, key=lambda x: x[0])
    if not any(batch.outcomes.rows for batch in batches.values()):
        raise InputError(f"No row of {name} gave a prediction. Check the data.")
    if failed := sum(batch.rows - batch.outcomes.rows for batch in batches.values()):
        warn(f"{failed:,} row(s) of {name} gave no prediction. 'ckb predict' names them.")
    # Within a batch, the column that defines it has nearly one value.
    skip = [
        n
        for n, x in enumerate(reference.columns)
        if x.role == "input" and x.name.casefold() == str(by).casefold()
    ]
    order = sorted(batches, key=batch_order)
    return [_described(key, batches[key], model, reference, skip) for key in order]


def batch_order(name: str) -> tuple[bool, list[Any]]:
    return name == _BLANK, natural_key(name)


def _predicted(model: AdaptationModule, domain: Domain, names: np.ndarray) -> Iterator[Any]:
    """Each batch's name, with some of its rows and their embeddings and scores."""
    size = 8192 if len(domain.rows.shape) == 1 and domain.rows.in_memory else 256
    for key, rows in pd.Series(names).groupby(names, sort=False).indices.items():
        for part in np.array_split(rows, len(rows) // size + 1):
            embeddings, _, scores = outputs(model, Split(domain.rows, part))
            yield key, part, embeddings, scores


def _described(
    name: str, batch: _Batch, model: Any, reference: Reference, skip: list[int]
) -> dict[str, Any]:
    outcomes = batch.outcomes
    profile = batch.profile or Profile.of(reference.columns, np.empty((0, len(reference.columns))))
    found = diagnose_batch(outcomes, profile, reference, skip)
    drift, scores = found.shift != "none", outcomes.scores()
    means = (outcomes.predicted / max(outcomes.rows, 1)).tolist()
    return {
        "name": name,
        "rows": batch.rows,
        "drift": drift,
        "shift": found.shift,
        "columns": list(found.columns),
        "estimate": found.estimates(),
        "labelled": outcomes.labelled,
        "scores": scores,
        "predicted": dict(zip(model.schema.outputs, means, strict=False)),
        "unusual": [x["item"] for _, x in batch.unusual],
        "issues": list(map(asdict, found.issues)),
        "verdict": messages.measured(scores, outcomes.labelled, model.rare_class)
        + messages.estimated(found, model.rare_class, bool(scores)),
        "next_step": messages.batch_step(
            found, outcomes.labelled >= FEWEST_ROWS, bool(batch.unusual)
        ),
        "cards": [x for _, x in batch.unusual],
    }


class _Splitter:
    """Names each row's batch. The first cells settle whether they are dates, and in which order."""

    def __init__(self, by: str | None, period: Period | None, data: PairedDataModule) -> None:
        if period and not by:
            raise InputError("--period splits by a date. Name its column with --by.")
        self.by, self.period, self.dated = tidy(by or ""), period, True if period else None
        learnt = (x.dayfirst for x in data.schema.fields if x.name.casefold() == self.by.casefold())
        given = data.hparams["dayfirst"]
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
