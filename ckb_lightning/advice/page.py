"""``report.html``: one file that opens offline, and in which the user can label rows."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader
from PIL import Image

from ckb_lightning.advice.heat_maps import heat_maps, picture
from ckb_lightning.advice.suggesting import informative_rows, least_confident
from ckb_lightning.data import PairedDataModule
from ckb_lightning.data.cache import digest
from ckb_lightning.errors import InputError
from ckb_lightning.files import as_text, replacing
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.readers.answers import fingerprints, label_headers
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.fields import readable
from ckb_lightning.readers.texts import TextRows

_SUGGESTED, _DOUBTFUL, _MOST_VALUES = 30, 24, 200
_TITLES = {
    "class_shares": "The classes' shares",
    "predicted_values": "The predicted values",
    "domains": "Both domains",
    "confusion": "Confusion, by the target's own labels",
    "curves": "Training",
}


def write_page(
    path: Path,
    model: AdaptationModule,
    data: PairedDataModule,
    summary: Mapping[str, Any],
    pictures: Mapping[str, Path],
    predictions: np.ndarray,
    confidence: np.ndarray | None,
    strange: np.ndarray,
) -> None:
    """``predictions``, ``confidence`` and the rows that are ``strange`` are as in ``Findings``."""
    schema, target, given = data.schema, data.domain("target"), data.answers("target")
    classes = schema.outputs if schema.task == "classification" else []
    rows = informative_rows(model, data, data.trained_rows("target"), _SUGGESTED)
    suggested, doubtful = [_card(target, row) for row in rows], []
    if confidence is not None:
        for row in (rows := list(least_confident(confidence, _DOUBTFUL))):
            guess = {"prediction": classes[int(predictions[row])], "confidence": confidence[row]}
            doubtful.append(_card(data.domain("test"), row) | guess)
    shown, domain = (
        (doubtful, data.domain("test")) if confidence is not None else (suggested, target)
    )
    for card, heat in zip(shown, _heat(model, domain, rows), strict=False):
        card["heat"] = heat
    earlier = []  # They go into the download too, so that it is all that the next fit needs.
    for row in given.rows if given else ():
        label: Any = given.labels[row].tolist()  # type: ignore[union-attr]
        cells = [as_text(classes[label])] if classes else label
        earlier.append([as_text(target.item(row)), *cells, "", *fingerprints(target, [row])])
    state = {
        "key": "ckb " + digest(f"{target.name} {len(target)} {schema.outputs}".encode()).hex(),
        "classes": [[name, as_text(name)] for name in classes],
        "headers": ["item", *label_headers(schema), "chosen", "fingerprint"],
        "earlier": earlier,
    }
    drawn = {_TITLES[n]: _inline(pictures[n].read_bytes(), "png") for n in _TITLES if n in pictures}
    template = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    text = template.get_template("page.html").render(
        summary=summary,
        name=Path(target.name).name,
        outputs=[] if classes else schema.outputs,
        pictures=drawn,
        suggested=suggested,
        doubtful=doubtful,
        strange=[_card(target, row) for row in strange[:: len(strange) // _DOUBTFUL + 1]],
        state=state,
    )
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def _card(domain: Domain, row: int) -> dict[str, Any]:
    card: dict[str, Any] = {"item": domain.item(row), "cell": as_text(domain.item(row))}
    card["fingerprint"] = fingerprints(domain, [row])[0]
    if isinstance(domain.rows, TextRows):
        cells = readable(domain.fields, domain.rows.columns[row])
        return card | {
            "text": domain.rows.texts[row][:1500],
            "cells": list(islice(cells, _MOST_VALUES)),
        }
    values = domain.rows.take(np.array([row]))[0]
    if domain.rows.kind == "signals":
        values = values[:, ~values[0].isnan()]
        lines = values[:9, :: -(-values.shape[1] // 150)]
        lines = 1 - (lines - lines.min()) / (lines.max() - lines.min()).clamp_min(1e-12)
        points = (enumerate(line.tolist()) for line in lines)
        drawn = [" ".join(f"{x / lines.shape[1]:.3f},{y:.3f}" for x, y in p) for p in points]
        return card | {"lines": drawn}
    if domain.rows.kind == "images":
        return card | {"image": _thumbnail(picture(values))}
    if domain.fields:
        return card | {"cells": list(islice(readable(domain.fields, values.numpy()), _MOST_VALUES))}
    first = enumerate(values.flatten()[:3].tolist())
    return card | {"cells": [(f"[{number}]", f"{value:.6g}") for number, value in first]}


def _heat(model: AdaptationModule, domain: Domain, rows: Sequence[int]) -> Iterator[str]:
    """None for other data than images, or for a backbone that shows no positions."""
    if len(rows) and domain.rows.kind == "images":
        images = domain.rows.take(np.array(rows)).nan_to_num()
        with suppress(InputError):
            yield from map(_thumbnail, map(picture, images, heat_maps(model, images)))


def _thumbnail(image: Image.Image) -> str:
    image.thumbnail((224, 224))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return _inline(file.getvalue(), "jpeg")


def _inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
