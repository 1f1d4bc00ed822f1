"""A trained network in formats that need neither Lightning nor this package."""

import contextlib
import copy
import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.errors import InputError, first_line, require
from ckb_lightning.files import StrPath, replacing
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.tasks import decided
from ckb_lightning.readers.dates import PARTS
from ckb_lightning.schema import Field, Schema

__all__ = ["export"]

FORMAT_VERSION = 1
_MOST_ONNX_BYTES = 1536 * 2**20
_PREPROCESSING = {
    "images": "Turn the image upright, lay it on white, convert it to RGB (to grey for one "
    "channel), squash it to the input size with Pillow's bilinear filter, and divide by 255. "
    "The package decodes a very large JPEG at a reduced size, so its results differ a little. "
    "Normalisation is inside the model. With a 'pixel_range', first map those two values to 0 and "
    "255, clip and round. An image of other than one or three bands keeps them all.",
    "vectors": "Pass the numbers as they stand in the file. Standardisation is inside the model.",
    "signals": "Pass (channels, time) as they were measured. Bridge drop-outs with straight "
    "lines, and repeat a short signal until it is long enough. Cut a long one into windows. "
    "Standardisation is inside the model.",
    "texts": "Normalise the text to NFC and strip it. Encode it with the tokenizers library and "
    "the file named in 'tokenizer', which cuts long texts. Pad each batch on the right with the "
    "id in 'padding'.",
    "columns": "In place of 'input', the ONNX model takes each of the 'fields' by its name, with "
    "the shape (batch,). A "
    "number is a float64, with NaN for a missing one, and 0.5 for 50%. A category is a stripped "
    "string, and is empty if it is missing. A date is a float64 of seconds since 1970, in UTC if "
    "that is its 'unit' and otherwise by its own clock.",
    "table": "For the .pt2 program alone, make the 'columns' from the 'fields', in order. "
    "A number: use 'fill' if it is "
    "missing, and subtract 'offset' in double precision. If its 'unit' is %, 50% is 0.5. A "
    "category: strip it, write a whole number without decimals, and put it in lower case unless "
    "it is listed as it stands; then give one column for each of its "
    "'categories', 1 where it matches and else 0. A missing cell is the empty text. A date: take "
    "its days since 1970, in UTC if that is its 'unit' and otherwise by its own clock, or 'fill', "
    "and give the 'parts' as 'date_parts' says. "
    "If 'flagged', add a column that is 1 for a missing cell. Standardisation is inside the model.",
    "tensors": "Prepare the inputs as the training dataset did.",
}


def export(model: AdaptationModule, output: StrPath) -> list[Path]:
    """Write the network with a free batch size, and return the files.

    The network gives class probabilities, or in regression values. With a threshold, a second
    output has the predicted classes' indices. The ONNX model of a table with categories, dates or
    gaps has an input for each of its columns. A JSON description, with the
    class names and the preprocessing, goes beside each file and inside it, under the name "ckb".

    Args:
        model: A trained model.
        output: A name that ends in ``.onnx`` or ``.pt2``, or a folder for both.
    """
    if model.schema is None:
        raise InputError("The model is not trained. Fit it, or use load_from_checkpoint.")
    if not model.schema.shape:
        raise InputError("A sample has several inputs. Export model.network with torch.export.")
    output = Path(output).expanduser()
    single = output.suffix.lower() in (".onnx", ".pt2")
    paths = [output] if single else [output / "model.onnx", output / "model.pt2"]
    if paths[0].suffix.lower() == ".onnx":
        require("onnxscript", "export", "Writing ONNX (a name that ends in .pt2 does not)")
    _check_ours(paths[0].with_suffix(".json"))
    description, fields = _describe(model.schema), model.schema.fields * model.schema.is_encoded
    if model.threshold is not None:
        name = model.schema.outputs[model.positive]  # type: ignore[index]
        description |= {"positive_class": name, "threshold": model.threshold}
    example: Any = (torch.zeros(2, *model.schema.shape),)
    batch: Any = ({0: torch.export.Dim("batch", max=2**31)},)  # Older torch needs a bound.
    extra, inputs = [], ["inputs"]
    if (facts := model.network.backbone.description).get("takes") == "texts":
        extra = [paths[0].with_suffix(".tokenizer.json")]
        with replacing(extra[0]) as temporary:
            temporary.write_text(facts["tokenizer"], "utf-8")
        description["input"] |= {"type": "int64", "shape": ["batch", "tokens"]}
        description |= {"tokenizer": extra[0].name, "padding": facts["padding"]}
        example = (torch.full((2, 5), facts["padding"] + 1),)
        batch[0][1] = torch.export.Dim("tokens", max=facts["tokens"])
        fields = []
        if count := len(model.schema.columns):
            example, batch = (*example, torch.zeros(2, count)), (*batch, {0: batch[0][0]})
            inputs.append("columns")
            description["second_input"] = {
                "name": "columns",
                "type": "float32",
                "shape": ["batch", count],
            }
    text = json.dumps(description, indent=2)
    network = copy.deepcopy(model if model.overrides_forward else model.network).cpu().float()
    names = [description["output"]["name"], *["predictions"] * (model.threshold is not None)]
    with _quiet():
        try:
            program = torch.export.export(
                (_TwoInputs if len(inputs) > 1 else _Program)(network, model).eval(),
                example,
                dynamic_shapes=batch,
                strict=False,
            )
        except Exception as error:  # Tracing the user's own code raises many kinds.
            raise InputError(
                f"The model cannot be exported ({first_line(error)}). Its forward must suit "
                "torch.export, with no branch on a tensor's values or on the batch size."
            ) from error
        for module in program.graph_module.modules():
            for node in module.graph.nodes if hasattr(module, "graph") else ():
                node.meta.pop("stack_trace", None)  # It has this computer's paths.
        for path in paths:
            if path.suffix.lower() == ".pt2":
                with replacing(path) as temporary, temporary.open("wb") as file:
                    torch.export.save(program, file, extra_files={"ckb": text})
            else:
                extra += _write_onnx(path, program, batch, inputs, names, text, fields)
    with replacing(paths[0].with_suffix(".json")) as temporary:
        temporary.write_text(text + "\n")
    return [*paths, paths[0].with_suffix(".json"), *extra]


def _check_ours(path: Path) -> None:
    """The user did not name this file, so it may only replace an earlier export's."""
    keys = b'"format_version":', b'"preprocessing":'
    if path.exists() and not (path.is_file() and all(key in path.read_bytes() for key in keys)):
        raise InputError(f"The export's description would replace {path}. Choose another name.")


class _Program(nn.Module):
    def __init__(self, network: nn.Module, model: AdaptationModule) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        self.task, self.decision = model.task, (model.positive, model.threshold)

    def forward(self, inputs: Tensor) -> Any:
        if self.task == "regression":
            return self.network(inputs)
        found = self.network(inputs).softmax(1)
        return found if self.decision[1] is None else (found, decided(found, *self.decision))


class _TwoInputs(_Program):
    def forward(self, inputs: Tensor, columns: Tensor) -> Any:  # type: ignore[override]
        return super().forward((inputs, columns))  # type: ignore[arg-type]


def _describe(schema: Schema) -> dict[str, Any]:
    classes = schema.task == "classification"
    return {
        "format_version": FORMAT_VERSION,
        "task": schema.task,
        "input": {"name": "inputs", "type": "float32", "shape": ["batch", *schema.shape]},
        "output": {"name": "probabilities" if classes else "values"},
        "classes" if classes else "outputs": schema.outputs,
        **({"unknown": schema.unknown} if schema.unknown else {}),
        "columns": schema.columns,
        **({"pixel_range": schema.pixel_range[:2]} if schema.pixel_range else {}),
        "preprocessing": _PREPROCESSING[schema.kind],
    } | _encoding(schema)


def _encoding(schema: Schema) -> dict[str, Any]:
    fields = {"fields": list(map(asdict, schema.fields))} if schema.fields else {}
    if schema.kind == "texts" and schema.columns:
        recipe = _PREPROCESSING["table"].replace(
            "For the .pt2 program alone", "For the second input"
        )
        return fields | {"second_preprocessing": recipe, "date_parts": PARTS}
    if schema.is_encoded:
        table = {"preprocessing": _PREPROCESSING["table"], "date_parts": PARTS}
        return fields | table | {"onnx_inputs": _PREPROCESSING["columns"]}
    return fields


def _write_onnx(
    path: Path,
    program: Any,
    shapes: Any,
    inputs: list[str],
    outputs: list[str],
    description: str,
    fields: list[Field],
) -> list[Path]:
    """Returns the file beside it that holds the weights, if they are too large for one."""
    from onnxscript import ir

    from ckb_lightning.table_graph import take_columns

    converted: Any = torch.onnx.export(
        program, dynamic_shapes=shapes, input_names=inputs, output_names=outputs, verbose=False
    )
    converted.model.metadata_props["ckb"] = description
    for node in ir.traversal.RecursiveGraphIterator(converted.model.graph):
        node.metadata_props.clear()  # Stack traces, with this computer's paths.
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > _MOST_ONNX_BYTES:
        path.parent.mkdir(parents=True, exist_ok=True)
        converted.save(path, external_data=True)
        return [path.with_name(f"{path.name}.data")]
    proto = converted.model_proto
    if fields:
        take_columns(proto, fields)
    with replacing(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())
    return []


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", "No complete tensor found")  # Channels last.
            yield
    finally:
        logger.setLevel(level)
