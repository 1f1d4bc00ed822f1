"""The JSON description of an export: what it takes, what it gives, and how to prepare inputs."""

from dataclasses import asdict
from typing import Any

from ckb_lightning.core.schema import Schema
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.dates import PARTS

FORMAT_VERSION = 1
_PREPROCESSING = {
    "images": "Turn the image upright, lay it on white, convert it to RGB (to grey for one "
    "channel), squash it to the input size with Pillow's bilinear filter, and divide by 255. "
    "The package decodes a very large JPEG at a reduced size, so its results differ a little. "
    "Normalisation is inside the model. With a 'pixel_range', first map those two values to 0 and "
    "255, clip and round. An image of other than one or three bands keeps them all.",
    "vectors": "Pass the numbers as they stand in the file, with NaN for a missing one. "
    "Standardisation is inside the model.",
    "signals": "Pass (channels, time) as they were measured. Bridge drop-outs with straight "
    "lines, and repeat a short signal until it is long enough. Cut a long one into windows. "
    "Standardisation is inside the model.",
    "texts": "Normalise the text to NFC and strip it. Encode it with the tokenizers library and "
    "the file named in 'tokenizer', which cuts long texts. Pad each batch on the right with the "
    "id in 'padding'.",
    "columns": "In place of 'input', the ONNX model takes each of the 'fields' by its name, with "
    "the shape (batch,). A "
    "number is a float64, with NaN or one of the 'missing_values' for a missing one, and "
    "0.5 for 50%. A category is a stripped "
    "string, and is empty if it is missing. A date is a float64 of seconds since 1970, in UTC if "
    "that is its 'unit' and otherwise by its own clock.",
    "table": "For the .pt2 program alone, make the 'columns' from the 'fields', in order. "
    "A number: use 'fill' if it is "
    "missing or one of the 'missing_values', "
    "and subtract 'offset' in double precision. If its 'unit' is %, 50% is 0.5. A "
    "category: strip it, write a whole number without decimals, and put it in lower case unless "
    "it is listed as it stands; then give one column for each of its "
    "'categories', 1 where it matches and else 0. A missing cell is the empty text. A date: take "
    "its days since 1970, in UTC if that is its 'unit' and otherwise by its own clock, or 'fill', "
    "and give the 'parts' as 'date_parts' says. "
    "If 'flagged', add a column that is 1 for a missing cell. Standardisation is inside the model.",
    "tensors": "Prepare the inputs as the training dataset did.",
}


def describe(predictor: Predictor, tokenizer_name: str) -> dict[str, Any]:
    """Return the description. For texts it names the tokenizer's file."""
    schema = predictor.schema
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "task": schema.task.name,
        "input": {"name": "inputs", "type": "float32", "shape": ["batch", *schema.shape]},
        "output": {"name": "probabilities" if predictor.is_classifier else "values"},
        "classes" if predictor.is_classifier else "outputs": schema.outputs,
        "columns": schema.columns,
        "preprocessing": _PREPROCESSING[schema.kind],
    }
    if schema.unknown:
        description["unknown"] = schema.unknown
    if schema.pixel_range:
        description["pixel_range"] = schema.pixel_range[:2]
    if (missing_values := schema.reading.get("missing_values")) is not None:
        description["missing_values"] = missing_values
    if predictor.decision.threshold is not None and predictor.positive is not None:
        description["positive_class"] = schema.outputs[predictor.positive]
        description["threshold"] = predictor.decision.threshold
    description |= _table_encoding(schema)

    facts = predictor.network.backbone.description
    if facts.get("takes") == "texts":
        description["input"] |= {"type": "int64", "shape": ["batch", "tokens"]}
        description |= {"tokenizer": tokenizer_name, "padding": facts["padding"]}
        if schema.columns:
            shape = ["batch", len(schema.columns)]
            description["second_input"] = {"name": "columns", "type": "float32", "shape": shape}
    return description


def _table_encoding(schema: Schema) -> dict[str, Any]:
    if not schema.fields:
        return {}
    encoding: dict[str, Any] = {"fields": [asdict(field) for field in schema.fields]}
    recipe = _PREPROCESSING["table"]
    if schema.kind == "texts" and schema.columns:
        recipe = recipe.replace("For the .pt2 program alone", "For the second input")
        encoding |= {"second_preprocessing": recipe, "date_parts": PARTS}
    elif schema.is_encoded:
        encoding |= {"preprocessing": recipe, "date_parts": PARTS}
        encoding["onnx_inputs"] = _PREPROCESSING["columns"]
    return encoding
