"""The JSON description of an export: what it takes, what it gives, and how to prepare inputs.

It lets someone use the exported model without this package. An export is an ONNX model, or a
``.pt2`` program of ``torch.export``. The facts come from the ``Schema``, which is the model's
record of its inputs and outputs. For a table, a *field* is one of the table's own columns with the
rule that encodes it, and the *columns* are the numbers that result. The schema's ``outputs`` are
the names of the classes or of the predicted values.
"""

from dataclasses import asdict

from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import Task
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.dates import DATE_PARTS

#: The version of the description's layout.
FORMAT_VERSION = 1
#: An ONNX model takes a date as seconds since 1970, while the package counts days.
SECONDS_PER_DAY = 86400.0

#: How to prepare each kind of input.
_PREPROCESSING = {
    "images": (
        "Turn the image upright, lay it on white (on black or grey if white would hide what it "
        "shows), convert it to RGB (to grey for one channel), "
        "squash it to the input size with Pillow's bilinear filter, and divide by 255. "
        "The package decodes a very large JPEG at a reduced size, so its results differ a little. "
        "Normalisation is inside the model. A GeoTIFF's pixels with no data are black. "
        "With a 'pixel_range', first map those two values to 0 and 255, clip and round. "
        "An image of other than one or three bands keeps them all."
    ),
    "vectors": (
        "Pass the numbers as they stand in the file, with NaN for a missing one. "
        "Standardisation is inside the model."
    ),
    "signals": (
        "Pass (channels, time) as they were measured. "
        "Bridge drop-outs with straight lines, and repeat a short signal until it is long enough. "
        "Cut a long one into windows. Standardisation is inside the model."
    ),
    "texts": (
        "Normalise the text to NFC and strip it. Encode it with the tokenizers library and "
        "the file named in 'tokenizer', which cuts long texts. "
        "Pad each batch on the right with the id in 'padding'."
    ),
    "tensors": "Prepare the inputs as the training dataset did.",
}
#: How to pass a table to an ONNX model, which encodes the fields itself.
_ONNX_TABLE_INPUTS = (
    "In place of 'input', the ONNX model takes each of the 'fields' by its name, with the shape "
    "(batch,). "
    "A number is a float64, with NaN or one of the 'missing_values' for a missing one, and "
    "0.5 for 50%. "
    "A category is a stripped string, and is empty if it is missing. "
    "A date is a float64 of seconds since 1970, in UTC if that is its 'unit' and otherwise by its "
    "own clock."
)
#: How to encode a table's fields, where the export does not do so itself. ``_table_entries`` puts
#: the start of the first sentence in front of it.
_TABLE_ENCODING = (
    "make the 'columns' from the 'fields', in order. "
    "A number: use 'fill' if it is missing or one of the 'missing_values', and subtract 'offset' "
    "in double precision. If its 'unit' is %, 50% is 0.5. "
    "A category: strip it, write a whole number without decimals, and put it in lower case unless "
    "it is listed as it stands; then give one column for each of its 'categories', 1 where it "
    "matches and else 0. A missing cell is the empty text. "
    "A date: take its days since 1970, in UTC if that is its 'unit' and otherwise by its own "
    "clock, or 'fill', and give the 'parts' as 'date_parts' says. "
    "If 'flagged', add a column that is 1 for a missing cell. Standardisation is inside the model."
)


def describe(predictor: Predictor, tokenizer_name: str) -> dict[str, object]:
    """Return the description of a predictor's export, as plain data for JSON.

    Args:
        predictor: The trained model.
        tokenizer_name: The name of the tokenizer's file, which only a model of texts mentions.
    """
    schema = predictor.schema
    outputs_key = "classes" if schema.task.is_classification else "outputs"
    description: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "task": schema.task.name,
        "input": _describe_input("inputs", "float32", ["batch", *schema.shape]),
        "output": {"name": first_output_name(schema.task)},
        outputs_key: schema.outputs,
        "columns": schema.columns,
        "preprocessing": _PREPROCESSING[schema.kind],
    }

    if schema.unknown:  # The name of the output for rows that fit no class.
        description["unknown"] = schema.unknown
    if schema.pixel_range:
        # Images of over 8 bits have such a range. It starts with the values of black and of white.
        description["pixel_range"] = schema.pixel_range[:2]
    missing_values = schema.reading.get("missing_values")  # The user's own marks, such as "-999".
    if missing_values is not None:
        description["missing_values"] = missing_values
    # A model with a threshold predicts its positive class wherever that class's probability
    # reaches the threshold.
    if predictor.decision.threshold is not None and predictor.positive_index is not None:
        description["positive_class"] = schema.outputs[predictor.positive_index]
        description["threshold"] = predictor.decision.threshold

    # Tables and texts replace some of the general entries above.
    description |= _table_entries(schema)
    description |= _text_entries(predictor, tokenizer_name)
    return description


def first_output_name(task: Task) -> str:
    """Return what an export calls its main output."""
    if task.is_classification:
        return "probabilities"
    return "values"


def _table_entries(schema: Schema) -> dict[str, object]:
    """Return a table's fields, with instructions if its cells need encoding for the network."""
    if not schema.fields:
        return {}

    entries: dict[str, object] = {"fields": [asdict(field) for field in schema.fields]}
    if schema.kind == "texts" and schema.columns:  # A table has further columns beside its texts.
        entries["second_preprocessing"] = f"For the second input, {_TABLE_ENCODING}"
        entries["date_parts"] = DATE_PARTS
    elif schema.is_encoded:  # The table has categories, dates, flags or offsets.
        entries["preprocessing"] = f"For the .pt2 program alone, {_TABLE_ENCODING}"
        entries["date_parts"] = DATE_PARTS
        entries["onnx_inputs"] = _ONNX_TABLE_INPUTS
    return entries


def _text_entries(predictor: Predictor, tokenizer_name: str) -> dict[str, object]:
    """Return the inputs of a model of texts: token ids, and any other columns of their table."""
    backbone = predictor.network.backbone.description  # A dict of plain data.
    if backbone.get("takes") != "texts":
        return {}

    entries: dict[str, object] = {
        "input": _describe_input("inputs", "int64", ["batch", "tokens"]),
        "tokenizer": tokenizer_name,
        "padding": backbone["padding"],  # The id of the token that pads a text.
    }
    n_columns = len(predictor.schema.columns)
    if n_columns:
        entries["second_input"] = _describe_input("columns", "float32", ["batch", n_columns])
    return entries


def _describe_input(name: str, dtype: str, shape: list[str | int]) -> dict[str, object]:
    """Return the entry for one input. An axis that has a name may have any length."""
    return {"name": name, "type": dtype, "shape": shape}
