"""A predictor as the plain function of tensors that an export computes, and the tracing of it.

A ``Predictor`` is a fitted model, and its ``Schema`` records its inputs and outputs. A predictor
also reads files and names classes, which no export can do. A ``Program`` keeps only the part from
tensors to tensors. The ``.pt2`` file is its trace, and ONNX is converted from that.
"""

import copy
from typing import TypeAlias

import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.core.schema import Schema
from ckb_lightning.prediction.decision import choose_classes
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.numbers import missing_codes

#: Values or probabilities, or for a classifier with a threshold (probabilities, class indices).
Outputs: TypeAlias = Tensor | tuple[Tensor, Tensor]
#: For each input of a program, the axes that may have any length, by their indices.
DynamicShapes: TypeAlias = tuple[dict[int, "torch.export.Dim"], ...]

#: Older versions of torch need a bound on the size of a batch.
_MAX_BATCH_SIZE = 2**31


class Program(nn.Module):
    """A frozen float32 copy of a predictor's network, from its inputs to its final outputs.

    It gives class probabilities, or a regression's values. A classifier may have a threshold, and
    then predicts its positive class wherever that class's probability reaches it. Such a classifier
    also gives the index of each row's class, as that need not be the likeliest.

    Attributes:
        fills: What stands in for a missing number in each column. It is empty unless the inputs are
            vectors that need no encoding, as ``fill_values`` explains.
        codes: The numbers, such as -999, that mark a missing one as NaN does.
    """

    fills: Tensor
    codes: Tensor

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        network: nn.Module = predictor.network
        if predictor.custom_model is not None:  # The user's subclass has a ``forward`` of its own.
            network = predictor.custom_model
        self.network = copy.deepcopy(network).cpu().float().requires_grad_(False)

        schema = predictor.schema
        self.task = schema.task
        self.positive_class = predictor.positive_index
        self.threshold = predictor.decision.threshold

        # ``schema.reading`` holds the settings by which the training data was read. Of the user's
        # marks for a missing cell, ``missing_codes`` keeps those that are numbers.
        codes = missing_codes(schema.reading.get("missing_values"))
        self.register_buffer("fills", torch.tensor(fill_values(schema), dtype=torch.float32))
        self.register_buffer("codes", torch.tensor(codes, dtype=torch.float32))
        self.eval()

    def forward(self, inputs: Tensor) -> Outputs:
        if len(self.fills):
            inputs = self._fill_missing(inputs)
        return self._to_outputs(self.network(inputs))

    def _fill_missing(self, inputs: Tensor) -> Tensor:
        is_missing = inputs.isnan()
        for index in range(len(self.codes)):
            is_missing = is_missing | (inputs == self.codes[index])
        return torch.where(is_missing, self.fills, inputs)

    def _to_outputs(self, scores: Tensor) -> Outputs:
        """Turn the network's logits or values into the export's outputs."""
        if self.task.is_classification:
            return self._classify(scores)
        return scores

    def _classify(self, logits: Tensor) -> Outputs:
        probabilities = logits.softmax(1)
        if self.threshold is None:
            return probabilities
        classes = choose_classes(probabilities, self.positive_class, self.threshold)
        return probabilities, classes


class TextAndColumnsProgram(Program):
    """A program with two inputs: the token ids of a table's texts, and its other columns."""

    def forward(self, inputs: Tensor, columns: Tensor) -> Outputs:  # type: ignore[override]
        return self._to_outputs(self.network((inputs, columns)))


def build_program(predictor: Predictor) -> Program:
    """Return the program of a predictor, which has two inputs for texts with further columns."""
    if predictor.schema.kind == "texts" and predictor.schema.columns:
        return TextAndColumnsProgram(predictor)
    return Program(predictor)


def fill_values(schema: Schema) -> list[float]:
    """Return what stands in for a missing number in each input, which is about the source's median.

    The source is the labelled training data. The result is empty unless the inputs are vectors that
    the network takes as the file has them. So it is empty for a table that ``is_encoded``, which is
    one with categories, dates, offsets or flags for missing cells. Such a table's missing numbers
    are filled as it is encoded, before it reaches the program.
    """
    if schema.kind != "vectors" or schema.is_encoded:
        return []
    if schema.fields:  # The source was read as a table, and not as a bare array.
        return [field.fill for field in schema.fields]
    return schema.fills


def dynamic_shapes(predictor: Predictor, n_inputs: int) -> DynamicShapes:
    """Return the axes that may have any length: every input's batch, and a text's tokens."""
    batch = torch.export.Dim("batch", max=_MAX_BATCH_SIZE)
    shapes = tuple({0: batch} for _ in range(n_inputs))

    backbone = predictor.network.backbone.description
    if predictor.network.backbone.takes_texts:
        axes_of_token_ids = shapes[0]
        # The entry "tokens" of the backbone's description is the most tokens that a text may have.
        axes_of_token_ids[1] = torch.export.Dim("tokens", max=backbone["tokens"])
    return shapes


def trace(
    program: Program, inputs: tuple[Tensor, ...], shapes: DynamicShapes
) -> torch.export.ExportedProgram:
    """Record a program as a graph with ``torch.export``.

    Args:
        program: What to record.
        inputs: Example inputs. Two rows are used, as ``torch.export`` would take a batch size of 1
            to be fixed.
        shapes: The axes of the inputs that may have any length.

    Raises:
        InputError: If the program cannot be traced, as when a user's ``forward`` branches on data.
    """
    # The export keeps its example. A slice is a view, and would bring all the rows along with it.
    example = tuple(tensor[:2].clone() for tensor in inputs)
    try:
        # ``strict=False`` traces by running the Python code, and not by analysing it with Dynamo.
        exported = torch.export.export(program, example, dynamic_shapes=shapes, strict=False)
    except Exception as error:  # Tracing the user's own code raises many kinds.
        raise InputError(
            f"The model cannot be exported ({first_line(error)}). Its forward must suit "
            "torch.export, with no branch on a tensor's values or on the batch size."
        ) from error
    _remove_stack_traces(exported)
    return exported


def _remove_stack_traces(exported: torch.export.ExportedProgram) -> None:
    """Drop each node's stack trace, which would put this computer's paths into the file."""
    for module in exported.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
