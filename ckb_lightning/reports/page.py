"""``report.html``: one file that opens offline, and in which the user can label rows."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ckb_lightning.advice.heat_maps import heat_maps, picture
from ckb_lightning.advice.suggestions import (
    answer,
    answered_rows,
    informative_rows,
    least_confident,
    random_rows,
)
from ckb_lightning.core.errors import InputError
from ckb_lightning.data.cache import digest
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.target_labels import fingerprints, label_headers, row_digests
from ckb_lightning.reports.cards import card, inline, render, thumbnail
from ckb_lightning.reports.findings import Findings
from ckb_lightning.storage.files import as_text

_SUGGESTED, _RANDOM, _SHOWN, _EARLIER = 30, 50, 12, 200
_TITLES = {
    "class_shares": "The classes' shares",
    "predicted_values": "The predicted values",
    "domains": "Both domains",
    "confusion": "Confusion, by the target's own labels",
    "curves": "Training",
}


def write_page(
    path: Path,
    predictor: Predictor,
    data: DomainPair,
    summary: Mapping[str, Any],
    pictures: Mapping[str, Path],
    findings: Findings,
) -> None:
    schema, target, test = data.schema, data.domain("target"), data.domain("test")
    classes = schema.outputs if schema.task.is_classification else []
    given, known = data.answers("target"), data.trained_rows("target")
    # The random rows come first, as they would be no random sample without the hard ones.
    random = random_rows(data, data.trained_rows(), min(_RANDOM, len(test) // 3))
    taken = {*known, *(random if test is target else ())}
    strange = [row for row in findings.strange.tolist() if row not in taken]
    strange = strange[:: len(strange) // _SHOWN + 1]
    suggested = informative_rows(predictor, data, known, _SUGGESTED, {*taken, *strange})

    def questions(domain: Domain, rows: Sequence[int], chosen: str) -> list[dict[str, Any]]:
        found = []
        for row, content, mark in zip(
            rows, row_digests(domain, rows), fingerprints(domain, rows), strict=True
        ):
            shown = card(domain, row)
            key = digest(json.dumps([shown, content, schema.outputs]).encode()).hex()
            found.append(
                shown | {"key": key, "cell": as_text(shown["item"]), "mark": mark, "chosen": chosen}
            )
        return found

    answered = given.rows if given else []
    earlier = questions(target, answered[:_EARLIER], "")
    for question, row in zip(earlier, answered, strict=False):
        question["answer"] = answer(data, row)
    rest = answered[_EARLIER:]  # They go into the download too, so that it is all that a fit needs.
    asked = questions(target, suggested, "suggested")
    doubtful, rows, shown, domain = [], suggested, asked, target
    if findings.confidence is not None:
        rows, domain = list(least_confident(findings.confidence, _SHOWN)), test
        shown = doubtful = [card(test, row) for row in rows]
        for found, row in zip(doubtful, rows, strict=True):
            name = classes[int(findings.predictions[row])]
            found["note"] = f"{name}, confidence {findings.confidence[row]:.2f}"
    for found, heat in zip(shown, _heat(predictor, domain, rows), strict=False):
        found["heat"] = heat
    render(
        "report.html",
        path,
        summary=summary,
        name=Path(target.name).name,
        outputs=[] if classes else schema.outputs,
        pictures={
            _TITLES[n]: inline(pictures[n].read_bytes(), "png") for n in _TITLES if n in pictures
        },
        suggested=asked,
        strange=questions(target, strange, "suggested"),
        random=questions(test, random, "random"),
        earlier=earlier,
        doubtful=doubtful,
        unusual=[card(target, row) for row in _unusual(predictor, data)],
        state={
            "classes": [[name, as_text(name)] for name in classes],
            "headers": ["item", *label_headers(schema), "chosen", "fingerprint"],
            "rest": answered_rows(data, rest),
        },
    )


def _unusual(predictor: Predictor, data: DomainPair) -> list[int]:
    """Of a sample, the images, texts or signals that are most unlike the source."""
    reference = predictor.reference
    if (
        reference is None
        or reference.source is None
        or data.schema.kind not in ("images", "texts", "signals")
    ):
        return []
    split = data.split("target")
    split = split.sample(5000 if len(split.rows.shape) == 1 else 300)
    distances = reference.strangeness(predictor.outputs_of(split).embeddings.nan_to_num().numpy())
    return split.indices[np.argsort(-distances)[:_SHOWN]].tolist()


def _heat(predictor: Predictor, domain: Domain, rows: Sequence[int]) -> Iterator[str]:
    """None for other data than images, or for a backbone that shows no positions."""
    if len(rows) and domain.rows.kind == "images":
        images = domain.rows.take(np.array(rows)).nan_to_num()
        with suppress(InputError):
            yield from map(thumbnail, map(picture, images, heat_maps(predictor, images)))
