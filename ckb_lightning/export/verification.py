"""Comparing an export with the model that it was made from, before it is written.

The rows for the comparison are made up, in ``trial_data.py``. A ``Schema`` is the model's record of
its inputs and outputs. To *encode* a table is to turn its cells, such as categories and dates, into
the numbers that the network takes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from torch import Tensor

from ckb_lightning.core.errors import InputError, import_optional
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema

#: What a model returns: one tensor, or several outputs of which the first is the main one.
ModelOutputs: TypeAlias = Tensor | tuple[Tensor, ...] | list[np.ndarray]

#: A probability may differ by this much, and a regression's value by this fraction of the standard
#: deviation of the training labels.
_OUTPUT_TOLERANCE = 0.01
#: An output may also differ by this fraction of its own size.
_OUTPUT_RELATIVE_TOLERANCE = 1e-5
#: A model may include boosted trees, in which rounding can send a row down another branch. So this
#: fraction of the rows may differ by more than the tolerances for an output.
_MAX_DIFFERING_FRACTION = 0.1
#: An encoded cell of a table may differ by this much.
_ENCODING_TOLERANCE = 1e-3
#: An encoded cell may also differ by this fraction of its own size.
_ENCODING_RELATIVE_TOLERANCE = 1e-4
#: The level at which ONNX Runtime logs only errors.
_LOG_ERRORS_ONLY = 3


def check_same_outputs(
    schema: Schema, model_outputs: ModelOutputs, export_outputs: ModelOutputs, format_name: str
) -> None:
    """Refuse an export whose probabilities or values are not close to those of the model.

    Args:
        schema: The model's description. A regression's tolerance follows its ``label_std``.
        model_outputs: What the model gives for some rows.
        export_outputs: What the export gives for the same rows.
        format_name: The export's format, for the message.

    Raises:
        InputError: If too many rows differ, or if only the export gives NaN or infinity anywhere.
    """
    expected = _first_output(model_outputs)
    actual = _first_output(export_outputs)
    differences = np.abs(expected - actual)

    output_scale = np.array(schema.label_std or 1)  # A classifier's ``label_std`` is empty.
    tolerance = _OUTPUT_TOLERANCE * output_scale + _OUTPUT_RELATIVE_TOLERANCE * np.abs(expected)
    both_are_nan = np.isnan(expected) & np.isnan(actual)
    is_close = (differences <= tolerance) | both_are_nan
    differing_fraction = 1 - is_close.all(1).mean()

    only_export_failed = np.isfinite(expected) & ~np.isfinite(actual)
    if only_export_failed.any() or differing_fraction > _MAX_DIFFERING_FRACTION:
        raise InputError(
            f"The {format_name} export predicts otherwise than the model, by up to "
            f"{differences.max():.3g}, so nothing was written. Check that the model's "
            "forward draws no random numbers, or try the other format."
        )


def check_same_encoding(schema: Schema, expected: Tensor, actual: np.ndarray) -> None:
    """Refuse an ONNX model that turns a table into other numbers than this package does.

    Args:
        schema: The model's description, whose ``columns`` name the numbers.
        expected: This package's encoding of some rows, (rows, columns).
        actual: The ONNX model's encoding of the same rows.

    Raises:
        InputError: If any cell differs. The message names the columns.
    """
    is_close = np.isclose(
        actual, expected.numpy(), rtol=_ENCODING_RELATIVE_TOLERANCE, atol=_ENCODING_TOLERANCE
    )
    column_differs = ~is_close.all(0)
    if column_differs.any():
        differing_columns = np.array(schema.columns)[column_differs]
        raise InputError(
            f"ONNX cannot encode {short_list(differing_columns)} as the model does, "
            "so nothing was written. Export a .pt2 file, which takes the encoded columns."
        )


def run_onnx(model: bytes | Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run a serialised ONNX model, or its file, on the CPU. Inputs and outputs are in its order."""
    onnxruntime = import_optional("onnxruntime", extra="export", purpose="Checking an ONNX export")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS_ONLY
    bytes_or_path = model if isinstance(model, bytes) else str(model)
    session = onnxruntime.InferenceSession(
        bytes_or_path, options, providers=["CPUExecutionProvider"]
    )

    names = [model_input.name for model_input in session.get_inputs()]
    inputs_by_name = dict(zip(names, inputs, strict=True))
    return session.run(None, inputs_by_name)


def _first_output(outputs: ModelOutputs) -> np.ndarray:
    """Return a model's probabilities or values as float64 (rows, outputs)."""
    if isinstance(outputs, list | tuple):
        return np.asarray(outputs[0], dtype=float)
    return np.asarray(outputs, dtype=float)
