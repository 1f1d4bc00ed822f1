"""Writing a trained model as ONNX and as a ``torch.export`` program, with a JSON description.

The model is first reduced to a ``Program``, a plain function of tensors. Its trace is the ``.pt2``
file, and is converted for the ``.onnx`` file. Each is run beside the program on made-up rows before
it is written.

A ``Predictor`` is a fitted model, and its ``Schema`` records its inputs and outputs. To *encode* a
table is to turn its cells, such as categories and dates, into the numbers that the network takes.
"""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.export import ExportedProgram

from ckb_lightning.core.errors import InputError, import_optional
from ckb_lightning.export.description import describe, first_output_name
from ckb_lightning.export.program import Program, build_program, dynamic_shapes, trace
from ckb_lightning.export.trial_data import trial_inputs, trial_table
from ckb_lightning.export.verification import check_same_encoding, check_same_outputs, run_onnx
from ckb_lightning.prediction.predictor import Predictor, as_predictor
from ckb_lightning.storage.files import StrPath, atomic_write

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.onnx import ONNXProgram

#: Larger weights go into a file of their own, as one ONNX file holds at most 2 GiB.
_MAX_ONNX_BYTES = 1536 * 2**20
#: The name under which the description is stored inside each exported file.
_DESCRIPTION_KEY = "ckb"
#: Every export's description has these keys, by which it is told from a user's own JSON file.
_DESCRIPTION_MARKS = (b'"format_version":', b'"preprocessing":')


def export(model: object, output: StrPath) -> list[Path]:
    """Write a trained model as ONNX, as a ``torch.export`` program, or as both.

    The export takes any batch size, and gives class probabilities, or in regression values. With a
    threshold, a second output has the predicted classes' indices. The ONNX model of a table with
    categories, dates or missing cells has an input for each of its columns, unless the table has a
    column of texts or the weights need a file of their own. A JSON description, with the class
    names and the preprocessing, goes beside each file and inside it, under the name "ckb".

    Args:
        model: A ``Predictor``, a checkpoint's path, or a fitted estimator or module.
        output: A file's name that ends in ``.onnx`` or ``.pt2``, or a folder that gets
            ``model.onnx`` and ``model.pt2``. ONNX needs the ``export`` extra.

    Returns:
        The paths that were written: the models, the description, then for texts the tokenizer, and
        last any separate file of a very large ONNX model's weights.

    Raises:
        InputError: If the model cannot be traced, if the export predicts otherwise than the model,
            or if the description would replace a file of your own. Nothing is then written.
    """
    predictor = as_predictor(model)
    if not predictor.schema.shape:  # It is empty if a sample is a list or a dict of tensors.
        raise InputError("A sample has several inputs. Export model.network with torch.export.")
    path_of_format = _model_paths(Path(output).expanduser())
    if ".onnx" in path_of_format:
        # This raises now, before any work, if the extra is not installed.
        import_optional(
            "onnxscript", extra="export", purpose="Writing ONNX (a name that ends in .pt2 does not)"
        )

    model_paths = list(path_of_format.values())
    description_path = model_paths[0].with_suffix(".json")
    tokenizer_path = model_paths[0].with_suffix(".tokenizer.json")
    _check_may_replace(description_path)
    description = describe(predictor, tokenizer_path.name)

    weight_paths = _write_models(predictor, path_of_format, description)
    tokenizer_paths = []
    if "tokenizer" in description:  # Only a model of texts has one.
        with atomic_write(tokenizer_path) as temporary:
            # The backbone's description holds the whole tokenizer, as the text of its JSON file.
            temporary.write_text(predictor.network.backbone.description["tokenizer"], "utf-8")
        tokenizer_paths.append(tokenizer_path)
    with atomic_write(description_path) as temporary:
        temporary.write_text(_as_json(description) + "\n")
    return [*model_paths, description_path, *tokenizer_paths, *weight_paths]


def _model_paths(output: Path) -> dict[str, Path]:
    """Return the file to write for each format that ``output`` asks for, by the format's suffix."""
    suffix = output.suffix.lower()
    if suffix in (".onnx", ".pt2"):
        return {suffix: output}
    return {".onnx": output / "model.onnx", ".pt2": output / "model.pt2"}


def _check_may_replace(description_path: Path) -> None:
    """Refuse to replace anything but an earlier description, as the user did not name this file."""
    if not description_path.exists():
        return
    if description_path.is_file():
        content = description_path.read_bytes()
        if all(mark in content for mark in _DESCRIPTION_MARKS):
            return
    raise InputError(
        f"The export's description would replace {description_path}. Choose another name."
    )


def _as_json(description: Mapping[str, object]) -> str:
    return json.dumps(description, indent=2)


def _write_models(
    predictor: Predictor, path_of_format: Mapping[str, Path], description: Mapping[str, object]
) -> list[Path]:
    """Trace the model, check it, and write it in each format. Return any separate weight files."""
    description_text = _as_json(description)
    program = build_program(predictor)
    inputs = trial_inputs(predictor)
    weight_paths = []
    with _silenced_exporters():
        traced = trace(program, inputs, dynamic_shapes(predictor, len(inputs)))
        check_same_outputs(
            predictor.schema, program(*inputs), traced.module()(*inputs), format_name="torch"
        )

        # ONNX goes first, so that nothing has been written if its own check fails.
        if ".onnx" in path_of_format:
            onnx_path = path_of_format[".onnx"]
            has_threshold = "threshold" in description
            converted = _convert_to_onnx(traced, predictor, len(inputs), has_threshold)
            converted.model.metadata_props[_DESCRIPTION_KEY] = description_text
            weight_bytes = sum(tensor.nbytes for tensor in traced.state_dict.values())
            if weight_bytes > _MAX_ONNX_BYTES:
                weight_paths.append(_write_large_onnx(onnx_path, converted, predictor, program))
            else:
                _write_onnx(onnx_path, converted.model_proto, predictor, program)

        if ".pt2" in path_of_format:
            with atomic_write(path_of_format[".pt2"]) as temporary, temporary.open("wb") as file:
                torch.export.save(traced, file, extra_files={_DESCRIPTION_KEY: description_text})
    return weight_paths


def _convert_to_onnx(
    traced: ExportedProgram, predictor: Predictor, n_inputs: int, has_threshold: bool
) -> "ONNXProgram":
    """Convert a traced program to ONNX, with the documented names of its inputs and outputs."""
    from onnxscript import ir

    input_names = ["inputs", "columns"][:n_inputs]
    output_names = [first_output_name(predictor.schema.task)]
    if has_threshold:
        output_names.append("predictions")
    # The trace has its dynamic axes already. They are passed again to give ONNX their names.
    converted = torch.onnx.export(
        traced,
        dynamic_shapes=dynamic_shapes(predictor, n_inputs),
        input_names=input_names,
        output_names=output_names,
        verbose=False,
    )
    assert converted is not None  # For the type checker: torch declares the result optional.

    for node in ir.traversal.RecursiveGraphIterator(converted.model.graph):
        node.metadata_props.clear()  # It holds stack traces, with this computer's paths.
    return converted


def _write_onnx(path: Path, model: "ModelProto", predictor: Predictor, program: Program) -> None:
    """Check an ONNX model against the program, and write it as one file.

    If a table has to be encoded for the network, the model first gets nodes that do so. It then
    takes the table's own columns, while the program still takes the encoded ones.
    """
    from ckb_lightning.export import table_graph  # It imports onnx, which is optional.

    schema = predictor.schema
    # The columns beside a table's texts are left for the user to encode, as the description says.
    if schema.is_encoded and schema.kind == "vectors":
        table_graph.prepend_encoder(model, schema)  # It changes the model in place.
        onnx_inputs, encoded = trial_table(schema)
        program_inputs: tuple[torch.Tensor, ...] = (encoded,)

        # The encoding is first checked alone, so that an error can name the columns that differ.
        encoder = table_graph.build_encoder_model(schema, like=model)
        (encoded_by_onnx,) = run_onnx(encoder.SerializeToString(), onnx_inputs)
        check_same_encoding(schema, encoded, encoded_by_onnx)
    else:
        program_inputs = trial_inputs(predictor)
        onnx_inputs = [tensor.numpy() for tensor in program_inputs]

    content = model.SerializeToString()
    onnx_outputs = run_onnx(content, onnx_inputs)
    check_same_outputs(schema, program(*program_inputs), onnx_outputs, format_name="ONNX")
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def _write_large_onnx(
    path: Path, converted: "ONNXProgram", predictor: Predictor, program: Program
) -> Path:
    """Check and write an ONNX model with its weights in a second file, and return that file.

    Such a model can only be run from disk. So both files are written to a temporary folder, and
    are moved into place once they have passed the check. It gets no nodes that encode a table.
    """
    inputs = trial_inputs(predictor)
    weights_path = path.with_name(f"{path.name}.data")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        temporary_path = Path(folder, path.name)
        converted.save(temporary_path, external_data=True)
        onnx_outputs = run_onnx(temporary_path, [tensor.numpy() for tensor in inputs])
        check_same_outputs(predictor.schema, program(*inputs), onnx_outputs, format_name="ONNX")

        Path(folder, weights_path.name).replace(weights_path)
        temporary_path.replace(path)
    return weights_path


@contextlib.contextmanager
def _silenced_exporters() -> Iterator[None]:
    """Hide the warnings that torch's exporters give about their own internals."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            # Weights in the channels-last memory format cause this one.
            warnings.filterwarnings("ignore", "No complete tensor found")
            yield
    finally:
        logger.setLevel(previous_level)
