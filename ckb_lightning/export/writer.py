"""Writing a model as ONNX and as a ``torch.export`` program."""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, require
from ckb_lightning.export import verification
from ckb_lightning.export.description import describe
from ckb_lightning.export.program import Program, free_axes, program_of, trace, trial_inputs
from ckb_lightning.prediction.predictor import Predictor, as_predictor
from ckb_lightning.storage.files import StrPath, replacing

#: Larger weights go into a file of their own, as one ONNX file holds at most 2 GiB.
_MOST_ONNX_BYTES = 1536 * 2**20


def export(model: Any, output: StrPath) -> list[Path]:
    """Write a model with a free batch size, and return the files.

    The export gives class probabilities, or in regression values. With a threshold, a second
    output has the predicted classes' indices. The ONNX model of a table with categories, dates or
    gaps has an input for each of its columns. A JSON description, with the class names and the
    preprocessing, goes beside each file and inside it, under the name "ckb".

    Args:
        model: A ``Predictor``, a checkpoint's path, or a fitted estimator or module.
        output: A name that ends in ``.onnx`` or ``.pt2``, or a folder for both.

    Raises:
        InputError: If the export predicts otherwise than the model. Nothing is then written.
    """
    predictor = as_predictor(model)
    if not predictor.schema.shape:
        raise InputError("A sample has several inputs. Export model.network with torch.export.")
    output = Path(output).expanduser()
    paths = {output.suffix.lower(): output}
    if paths.keys().isdisjoint((".onnx", ".pt2")):
        paths = {".onnx": output / "model.onnx", ".pt2": output / "model.pt2"}
    if ".onnx" in paths:
        require("onnxscript", "export", "Writing ONNX (a name that ends in .pt2 does not)")
    first_path = next(iter(paths.values()))
    json_path, tokenizer_path = (first_path.with_suffix(x) for x in (".json", ".tokenizer.json"))
    _check_is_ours(json_path)
    description = describe(predictor, tokenizer_path.name)
    text = json.dumps(description, indent=2)

    further_files = []
    program, inputs = program_of(predictor), trial_inputs(predictor)
    with _quiet():
        exported = trace(program, inputs, free_axes(predictor, inputs))
        verification.check_same_results(
            predictor, program(*inputs), exported.module()(*inputs), "torch"
        )
        if ".onnx" in paths:
            converted = _to_onnx(predictor, exported, inputs, description)
            converted.model.metadata_props["ckb"] = text
            if sum(tensor.nbytes for tensor in exported.state_dict.values()) > _MOST_ONNX_BYTES:
                further_files.append(
                    _write_large_onnx(paths[".onnx"], converted, predictor, program)
                )
            else:
                _write_onnx(paths[".onnx"], converted.model_proto, predictor, program)
        if ".pt2" in paths:
            with replacing(paths[".pt2"]) as temporary, temporary.open("wb") as file:
                torch.export.save(exported, file, extra_files={"ckb": text})
    if "tokenizer" in description:
        further_files.insert(0, tokenizer_path)
        with replacing(tokenizer_path) as temporary:
            temporary.write_text(predictor.network.backbone.description["tokenizer"], "utf-8")
    with replacing(json_path) as temporary:
        temporary.write_text(text + "\n")
    return [*paths.values(), json_path, *further_files]


def _check_is_ours(path: Path) -> None:
    """The user did not name this file, so it may only replace an earlier export's."""
    keys = b'"format_version":', b'"preprocessing":'
    if path.exists() and not (path.is_file() and all(key in path.read_bytes() for key in keys)):
        raise InputError(f"The export's description would replace {path}. Choose another name.")


def _to_onnx(
    predictor: Predictor, exported: Any, inputs: tuple[Tensor, ...], description: dict[str, Any]
) -> Any:
    from onnxscript import ir

    output_names = [description["output"]["name"]]
    if "threshold" in description:
        output_names.append("predictions")
    converted: Any = torch.onnx.export(
        exported,
        dynamic_shapes=free_axes(predictor, inputs),
        input_names=["inputs", "columns"][: len(inputs)],
        output_names=output_names,
        verbose=False,
    )
    for node in ir.traversal.RecursiveGraphIterator(converted.model.graph):
        node.metadata_props.clear()  # Stack traces, with this computer's paths.
    return converted


def _write_onnx(path: Path, proto: Any, predictor: Predictor, program: Program) -> None:
    """Give the model a table's own columns as inputs if it needs them, check it, and write it."""
    from ckb_lightning.export import table_graph

    schema, inputs = predictor.schema, trial_inputs(predictor)
    given = [part.numpy() for part in inputs]
    if schema.is_encoded and schema.kind == "vectors":
        table_graph.take_columns(proto, schema)
        given, encoded = verification.trial_table(schema)
        inputs = (encoded,)
        encoder = table_graph.encoder_alone(schema, proto).SerializeToString()
        verification.check_same_encoding(schema, encoded, verification.run_onnx(encoder, given)[0])
    content = proto.SerializeToString()
    results = verification.run_onnx(content, given)
    verification.check_same_results(predictor, program(*inputs), results, "ONNX")
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def _write_large_onnx(path: Path, converted: Any, predictor: Predictor, program: Program) -> Path:
    """Check and write a model with its weights in a second file, and return that file."""
    inputs, weights_name = trial_inputs(predictor), f"{path.name}.data"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        converted.save(Path(folder, path.name), external_data=True)
        results = verification.run_onnx(Path(folder, path.name), [part.numpy() for part in inputs])
        verification.check_same_results(predictor, program(*inputs), results, "ONNX")
        for name in (weights_name, path.name):
            Path(folder, name).replace(path.with_name(name))
    return path.with_name(weights_name)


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
