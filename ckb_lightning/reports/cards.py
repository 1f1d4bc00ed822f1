"""How a page shows one row, and how pages are written."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, FileSystemLoader
from PIL import Image

from ckb_lightning.advice.heat_maps import picture
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.texts import TextRows
from ckb_lightning.storage.files import replacing

_MOST_CELLS, _LONGEST = 1000, 3000


def card(domain: Domain, row: int) -> dict[str, Any]:
    """Its ``item``, and an ``image``, a ``text``, a signal's ``lines``, or a table's ``cells``."""
    found: dict[str, Any] = {"item": domain.item(row)}
    if domain.cells is not None and domain.rows.kind != "images":
        texts = {x.name.casefold() for x in domain.fields if x.kind == "text"}
        cells = domain.cells.iloc[row : row + 1, :_MOST_CELLS].items()
        found["cells"] = [(n, _shown(x.iloc[0])) for n, x in cells if n.casefold() not in texts]
        found["hidden"] = max(domain.cells.shape[1] - _MOST_CELLS, 0)
    if isinstance(domain.rows, TextRows):
        return found | {"text": _shown(domain.rows.texts[row])}
    if "cells" in found:
        return found
    values = domain.rows.take(np.array([row]))[0]
    if domain.rows.kind == "signals":
        values = values[:, ~values[0].isnan()]
        lines = values[:9, :: -(-values.shape[1] // 150)]
        lines = 1 - (lines - lines.min()) / (lines.max() - lines.min()).clamp_min(1e-12)
        points = (enumerate(line.tolist()) for line in lines)
        drawn = [" ".join(f"{x / lines.shape[1]:.3f},{y:.3f}" for x, y in p) for p in points]
        return found | {"lines": drawn}
    if domain.rows.kind == "images":
        return found | {"image": thumbnail(picture(values))}
    first = enumerate(values.flatten()[:8].tolist())
    cells = [(f"column {number}", f"{value:.6g}") for number, value in first]
    return found | {"cells": cells, "hidden": values.numel() - len(cells)}


def _shown(cell: Any) -> str:
    if isinstance(cell, float | np.floating) and not np.isnan(cell):
        return str(cell).removesuffix(".0")
    text = "" if pd.isna(cell) else str(cell)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"


def thumbnail(image: Image.Image) -> str:
    image.thumbnail((224, 224))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return inline(file.getvalue(), "jpeg")


def inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def render(template: str, path: Path, **values: Any) -> None:
    loader = FileSystemLoader(Path(__file__).parent / "templates")
    text = Environment(loader=loader, autoescape=True).get_template(template).render(values)
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
