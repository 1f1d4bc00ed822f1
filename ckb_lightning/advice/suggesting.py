"""The target's rows that are worth labelling, and the file in which to label them."""

import csv
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ckb_lightning.advice.outputs import outputs
from ckb_lightning.data import PairedDataModule
from ckb_lightning.errors import InputError, warn
from ckb_lightning.files import StrPath, as_text, replacing
from ckb_lightning.labelling.answers import most_telling
from ckb_lightning.labelling.panel import plain_float32
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.readers.answers import has_labels, label_headers
from ckb_lightning.schema import Schema

#: Suggestions come from a random sample of so many rows, which also limits their number.
CANDIDATES = 1000


def suggest(
    model: AdaptationModule, data: PairedDataModule, count: int = 30, random: bool = False
) -> list[str]:
    """The items most worth labelling, best first. Those that have a label already are skipped.

    Args:
        model: A trained one.
        data: Its target is used, and its ``target_labels``.
        count: Up to 1,000, unless they are random.
        random: Draw a plain sample, on which to check the model.
    """
    if count < 1 or (count > CANDIDATES and not random):
        raise InputError(f"count is {count}. Ask for 1 to {CANDIDATES:,} rows at a time.")
    if model.schema is None:
        raise InputError("The model is not trained. Fit it, or use load_from_checkpoint.")
    data.serve(model.needs())
    role = "test" if random else "target"
    given = data.answers(role)  # type: ignore[arg-type]
    known = {*data.trained_rows(role), *(given.rows if given else ())}  # type: ignore[arg-type]
    if random:
        shuffled = np.random.default_rng([data.hparams["seed"], 1]).permutation(
            data.split("test").indices
        )
        rows = [int(row) for row in shuffled if row not in known][:count]
    else:
        rows = telling_rows(model, data, known, count)
    if len(rows) < count:
        warn(f"Only {len(rows)} row(s) of the target are left to label.")
    return list(map(data.domain(role).item, rows))  # type: ignore[arg-type]


def telling_rows(
    model: AdaptationModule, data: PairedDataModule, known: Collection[int], count: int
) -> list[int]:
    target = data.unlabelled()
    answered = np.isin(target.indices, list(known))
    first, rest = (
        replace(target, indices=target.indices[x]).sample(CANDIDATES) for x in (answered, ~answered)
    )
    rows = np.concatenate([first.indices, rest.indices])
    if len(rest) < 2:
        return rest.indices.tolist()
    embeddings, _, scores = (x.nan_to_num() for x in outputs(model, replace(target, indices=rows)))
    with plain_float32(0):
        probabilities = scores.softmax(1) if model.task == "classification" else None
        return rows[most_telling(embeddings, probabilities, len(first), count).numpy()].tolist()


def least_confident(confidence: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(confidence)[: min(count, np.isfinite(confidence).sum())]


def write_questions(path: StrPath, items: Sequence[str], schema: Schema, random: bool) -> None:
    """With no predictions, which would sway whoever labels them."""
    if has_labels(Path(path).expanduser()):
        raise InputError(f"{path} holds labels, which would be lost. Give --output another name.")
    headers, chosen = label_headers(schema), "random" if random else "suggested"
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["item", *headers, "chosen"])
        writer.writerows([as_text(item), *[""] * len(headers), chosen] for item in items)
