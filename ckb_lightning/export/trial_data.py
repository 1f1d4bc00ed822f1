"""Made-up inputs, on which an export is traced and then compared with its model.

A checkpoint holds no row of the user's data, so rows are made up from its ``Schema``, which is the
model's record of its inputs and outputs. They have numbers of about the size of those in the source
(the labelled training data), missing cells, and every category in several spellings. The seeds are
fixed, so an export is always checked on the same rows.

For a table, a *field* is one of its own columns with the rule that encodes it, and the schema's
``columns`` are the numbers that result.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputWarning
from ckb_lightning.core.schema import Field, Schema
from ckb_lightning.export.description import SECONDS_PER_DAY
from ckb_lightning.export.program import fill_values
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers import fields
from ckb_lightning.readers.numbers import missing_codes
from ckb_lightning.readers.options import ReadOptions

#: The number of made-up vectors, and the least number of rows of a made-up table.
_N_VECTORS = 64
#: The number of made-up images, signals or texts, which are larger inputs.
_N_LARGE_INPUTS = 3
#: The number of tokens in a made-up text.
_N_TOKENS = 5
#: A made-up text draws on this many token ids. They follow the padding's id, so none is padding.
_N_TOKEN_IDS = 3


def trial_inputs(predictor: Predictor) -> tuple[Tensor, ...]:
    """Return a batch for a predictor's network: one tensor, or two for texts with columns."""
    schema = predictor.schema
    generator = torch.Generator().manual_seed(0)

    backbone = predictor.network.backbone.description
    if predictor.network.backbone.takes_texts:
        shape = (_N_LARGE_INPUTS, _N_TOKENS)
        id_offsets = torch.randint(1, _N_TOKEN_IDS + 1, shape, generator=generator)
        tokens = backbone["padding"] + id_offsets
        if not schema.columns:
            return (tokens,)
        columns = torch.randn(_N_LARGE_INPUTS, len(schema.columns), generator=generator)
        return tokens, columns

    if schema.kind == "vectors":
        return (_trial_vectors(schema, _N_VECTORS),)
    return (torch.rand(_N_LARGE_INPUTS, *schema.shape, generator=generator),)


def trial_table(schema: Schema) -> tuple[list[np.ndarray], Tensor]:
    """Return a made-up table in two forms.

    Returns:
        One array (rows,) for each field, as an ONNX model takes them. And the same rows as this
        package encodes them, as float32 (rows, columns).
    """
    max_spellings = max(len(_spellings(field)) for field in schema.fields)
    n_rows = max(_N_VECTORS, max_spellings)
    vectors = _trial_vectors(schema, n_rows).numpy()
    values_of_column = dict(zip(schema.columns, vectors.T, strict=True))
    missing_values = schema.reading.get("missing_values")  # The user's own marks, or None.
    rng = np.random.default_rng(0)

    onnx_inputs = []
    cells = {}
    for field in schema.fields:
        if field.kind == "category":
            spellings = np.array(_spellings(field), object)
            column = np.resize(spellings, n_rows)  # This repeats them.
        else:
            # A field's first encoded column is the number itself, or the days of a date.
            encoded_values = values_of_column[field.columns[0]]
            column = _trial_numbers(field, encoded_values, missing_values, rng)
        onnx_inputs.append(column)
        cells[field.name] = _as_table_column(field, column)

    return onnx_inputs, _encode(pd.DataFrame(cells), schema)


def _trial_vectors(schema: Schema, n_rows: int) -> Tensor:
    """Return vectors of about the source's size, by undoing the model's scaling on normal noise."""
    width = len(schema.columns) or schema.shape[0]
    noise = torch.randn(n_rows, width, generator=torch.Generator().manual_seed(0))
    if not schema.own_units:
        # The model does not standardise each column, so all share one scale. The noise is centred
        # on the values that fill in for missing numbers, which are near the source's medians.
        centre = torch.tensor(fill_values(schema) or 0.0)
        return noise * schema.scale + centre

    values = noise * torch.tensor(schema.std) + torch.tensor(schema.mean)
    if not schema.log_scales:
        return values
    # A column with a long tail has a positive entry here, and was standardised after taking
    # log(1 + x / entry). ``expm1`` undoes that, and ``abs`` keeps x from being negative.
    log_scales = torch.tensor(schema.log_scales)
    return torch.where(log_scales > 0, log_scales * values.abs().expm1(), values)


def _spellings(field: Field) -> list[str]:
    """Return each of a field's categories in three cases, a blank, and a category that is new."""
    upper_case = [name.upper() for name in field.categories]
    title_case = [name.title() for name in field.categories]
    return [*field.categories, *upper_case, *title_case, "", "(new)"]


def _trial_numbers(
    field: Field,
    encoded_values: np.ndarray,
    missing_values: Sequence[str] | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a column of numbers, or of dates in seconds, with each mark of a missing cell once."""
    # Encoding subtracts the offset, so it is added back here.
    column = field.offset + encoded_values.astype(float)
    n_rows = len(column)

    missing_marks = [np.nan]
    if field.kind == "number":
        missing_marks += missing_codes(missing_values)  # The marks that are numbers, such as -999.
    missing_marks = missing_marks[:n_rows]
    missing_rows = rng.choice(n_rows, len(missing_marks), replace=False)
    column[missing_rows] = missing_marks

    if field.kind == "date":
        # In whole seconds, the ONNX input and the DataFrame's timestamp are the same instant.
        return np.round(column * SECONDS_PER_DAY)
    return column


def _as_table_column(field: Field, onnx_input: np.ndarray) -> pd.Series:
    """Return one input of an ONNX model as the column that a user's DataFrame would have."""
    if field.kind == "category":
        return pd.Series(onnx_input, dtype=object).replace("", None)
    if field.kind == "date":
        return pd.Series(pd.to_datetime(onnx_input, unit="s"))
    return pd.Series(onnx_input)


def _encode(table: pd.DataFrame, schema: Schema) -> Tensor:
    """Encode the made-up table with the package's own reader."""
    # The made-up cells have no unit such as "%", and ``unit=None`` keeps the reader from expecting
    # one. The reader's warnings are hidden, as the new categories are there on purpose.
    unitless_fields = [replace(field, unit=None) for field in schema.fields]
    options = ReadOptions(
        fields=unitless_fields, missing_values=schema.reading.get("missing_values")
    )
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        name_in_messages = Path("the trial table")
        encoded, _missing_cells = fields.encode_table(name_in_messages, table, options)
    return torch.tensor(encoded, dtype=torch.float32)
