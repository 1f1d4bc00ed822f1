"""Comparing an export with its model, before it is written.

A checkpoint holds no row, so the rows are made up: every category in several spellings, gaps, and
numbers of about the source's size.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, InputWarning, listing, require
from ckb_lightning.core.schema import Field, Schema
from ckb_lightning.export.program import TRIAL_VECTORS, trial_vectors
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers import fields
from ckb_lightning.readers.numbers import code_numbers
from ckb_lightning.readers.options import ReadOptions

#: A probability may differ by so much, and a value by this share of the labels' deviation.
_TOLERANCE = 0.01
#: Rounding can send a row down another branch of a tree, so this share of the rows may differ.
_ROUNDED_ROWS = 0.1


def check_same_results(predictor: Predictor, expected: Any, exported: Any, kind: str) -> None:
    """Raise an ``InputError`` if an export's first output is not the model's."""
    ours, theirs = (_first_output(outputs) for outputs in (expected, exported))
    allowed = _TOLERANCE * np.array(predictor.schema.label_std or 1) + 1e-5 * np.abs(ours)
    is_close = (np.abs(ours - theirs) <= allowed) | (np.isnan(ours) & np.isnan(theirs))
    has_failed = np.isfinite(ours) & ~np.isfinite(theirs)
    if has_failed.any() or 1 - is_close.all(1).mean() > _ROUNDED_ROWS:
        raise InputError(
            f"The {kind} export predicts otherwise than the model, by up to "
            f"{np.abs(ours - theirs).max():.3g}, so nothing was written. Check that the model's "
            "forward draws no random numbers, or try the other format."
        )


def run_onnx(model: bytes | Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    runtime = require("onnxruntime", "export", "Checking an ONNX export")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    source = model if isinstance(model, bytes) else str(model)
    session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def trial_table(schema: Schema) -> tuple[list[np.ndarray], Tensor]:
    """Return a made-up table as an ONNX model takes it, and as this package encodes it."""
    count = max(TRIAL_VECTORS, *(len(_spellings(field)) for field in schema.fields))
    random = np.random.default_rng(0)
    missing_values = schema.reading.get("missing_values")
    numbers = dict(zip(schema.columns, trial_vectors(schema, count).numpy().T, strict=True))
    given, cells = [], {}
    for field in schema.fields:
        if field.kind == "category":
            column = np.resize(np.array(_spellings(field), object), count)
            cells[field.name] = pd.Series(column, dtype=object).replace("", None)
            given.append(column)
            continue
        column = field.offset + numbers[field.columns[0]].astype(float)
        gaps = [np.nan, *code_numbers(missing_values)] if field.kind == "number" else [np.nan]
        column[random.choice(count, min(len(gaps), count), replace=False)] = gaps[:count]
        if field.kind == "date":
            column = np.round(column * 86400)
            cells[field.name] = pd.Series(pd.to_datetime(column, unit="s"))
        else:
            cells[field.name] = pd.Series(column)
        given.append(column)

    unitless = [replace(field, unit=None) for field in schema.fields]
    options = ReadOptions(fields=unitless, missing_values=missing_values)
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        encoded, _ = fields.encode(Path("the trial table"), pd.DataFrame(cells), options)
    return given, torch.tensor(encoded, dtype=torch.float32)


def check_same_encoding(schema: Schema, expected: Tensor, encoded: np.ndarray) -> None:
    """Raise an ``InputError`` if an ONNX model encodes a table otherwise than this package."""
    differs = ~np.isclose(encoded, expected.numpy(), rtol=1e-4, atol=1e-3).all(0)
    if differs.any():
        raise InputError(
            f"ONNX cannot encode {listing(np.array(schema.columns)[differs])} as the model does, "
            "so nothing was written. Export a .pt2 file, which takes the encoded columns."
        )


def _spellings(field: Field) -> list[str]:
    """Return each category in three cases, a blank, and a category that is new."""
    names = field.categories
    return [
        *names,
        *(name.upper() for name in names),
        *(name.title() for name in names),
        "",
        "(new)",
    ]


def _first_output(outputs: Any) -> np.ndarray:
    first = outputs[0] if isinstance(outputs, list | tuple) else outputs
    return np.asarray(first, dtype=float)
