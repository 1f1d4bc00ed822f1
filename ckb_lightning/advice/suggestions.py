"""The target's rows that are worth labelling, and the file in which to label them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from ckb_lightning.advice.model_comparison import paired
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.randomness import plain_float32
from ckb_lightning.data.pair import DomainPair, Role
from ckb_lightning.labelling.target_labels import most_informative
from ckb_lightning.prediction.predictor import Predictor, as_predictor
from ckb_lightning.readers.target_labels import check_replaceable, fingerprints, label_headers
from ckb_lightning.storage.files import StrPath, as_text, csv_writer, replacing

#: Suggestions come from a random sample of so many rows, which also limits their number.
CANDIDATES = 1000


def suggest(
    model: Any,
    data: DomainPair | DataLoader[Any],
    count: int = 30,
    random: bool = False,
    against: Any = None,
) -> list[str]:
    """The items most worth labelling, best first. Those that have a label already are skipped.

    Args:
        model: A ``Predictor``, a checkpoint's path, or a fitted estimator or module.
        data: A ``PairedDataModule``, whose target and ``target_labels`` are used. For a loader of
            your own, the items are the indices of its dataset.
        count: Up to 1,000, unless they are random.
        random: Draw a plain sample, on which to check the model.
        against: Another model. The sample is then of the rows on which two classifiers disagree.
    """
    if count < 1 or (count > CANDIDATES and not (random or against)):
        raise InputError(f"count is {count}. Ask for 1 to {CANDIDATES:,} rows at a time.")
    predictor = as_predictor(model)
    if isinstance(data, DataLoader):
        data = DomainPair(target=data.dataset)
    predictor.attach(data)
    role: Role = "test" if random or against else "target"
    given = data.answers(role)
    known = {*data.trained_rows(role), *(given.rows if given else ())}
    if against is not None:
        pair = paired(predictor, as_predictor(against), data)
        if not pair.differ.any():
            raise InputError("The two models agree on every row, so no label can tell them apart.")
        idle = ~pair.unseen | (~pair.differ & (predictor.is_classifier))
        known |= set(pair.rows[idle].tolist())
    if random or against:
        rows = random_rows(data, known, count)
    else:
        rows = informative_rows(predictor, data, known, count)
    if len(rows) < count:
        warn(f"Only {len(rows)} row(s) of the target are left to label.")
    return list(map(data.domain(role).item, rows))


def random_rows(data: DomainPair, known: Collection[int], count: int) -> list[int]:
    rows = np.random.default_rng([data.settings["seed"], 1]).permutation(data.split("test").indices)
    return rows[~np.isin(rows, list(known))][:count].tolist()


def informative_rows(
    predictor: Predictor,
    data: DomainPair,
    known: Collection[int],
    count: int,
    skipped: Collection[int] = (),
) -> list[int]:
    """Unlike the ``known`` rows, and none of the ``skipped`` ones."""
    target = data.unlabelled()
    answered = np.isin(target.indices, list(known))
    free = ~answered & ~np.isin(target.indices, list(skipped))
    first, rest = (
        replace(target, indices=target.indices[x]).sample(CANDIDATES) for x in (answered, free)
    )
    rows = np.concatenate([first.indices, rest.indices])
    if len(rest) < 2:
        return rest.indices.tolist()
    embeddings, _, scores = (
        x.nan_to_num() for x in predictor.outputs_of(replace(target, indices=rows))
    )
    with plain_float32(0):
        # Under an ambiguous shift, the model is as likely to be wrong where it is sure.
        disputed = predictor.estimates.estimate and predictor.estimates.estimate.disputed
        probabilities = scores.softmax(1) if predictor.is_classifier and not disputed else None
        return rows[most_informative(embeddings, probabilities, len(first), count).numpy()].tolist()


def least_confident(confidence: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(confidence)[: min(count, np.isfinite(confidence).sum())]


def write_questions(path: StrPath, items: Sequence[str], data: DomainPair, chosen: str) -> None:
    """With no predictions, which would sway whoever labels them.

    Suggested rows are followed by the labels given so far, so that the next fit needs one file.
    """
    check_replaceable(Path(path))
    headers = label_headers(data.schema)
    target = data.domain("target" if chosen == "suggested" else "test")
    marks = (
        fingerprints(target, list(map(int, items))) if target.items is None else [""] * len(items)
    )
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv_writer(file)
        writer.writerow(["item", *headers, "chosen", "fingerprint"])
        for item, mark in zip(items, marks, strict=True):
            writer.writerow([as_text(item), *[""] * len(headers), chosen, mark])
        if chosen == "suggested" and (given := data.answers("target", strict=True)):
            writer.writerows(answered_rows(data, given.rows))


def answer(data: DomainPair, row: int) -> list[str]:
    """One of the ``target_labels``, as a file would have it."""
    value: Any = data.answers("target").labels[row].tolist()  # type: ignore[union-attr]
    if data.schema.task.is_classification:
        return [data.schema.outputs[value]]
    return [str(np.float32(x)) for x in value]


def answered_rows(data: DomainPair, rows: Sequence[int]) -> list[list[str]]:
    """Some of them, as rows of a file of labels."""
    target = data.domain("target")
    return [
        [*map(as_text, [target.item(row), *answer(data, row)]), "", mark]
        for row, mark in zip(rows, fingerprints(target, rows), strict=True)
    ]
