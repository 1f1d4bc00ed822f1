"""A predictor as the plain function of tensors that an export computes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError, first_line
from ckb_lightning.core.schema import Schema
from ckb_lightning.prediction.decision import decided
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.numbers import code_numbers

#: So many made-up rows of a table or of vectors check an export, and so many larger inputs.
TRIAL_VECTORS, _TRIAL_OTHERS = 64, 3


class Program(nn.Module):
    """Gives class probabilities, with the predicted classes if there is a threshold, or values."""

    fills: Tensor
    codes: Tensor

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        model = predictor.network if predictor.custom_model is None else predictor.custom_model
        self.network = copy.deepcopy(model).cpu().float().requires_grad_(False)
        self.is_classifier = predictor.is_classifier
        self.positive, self.threshold = predictor.positive, predictor.decision.threshold
        codes = code_numbers(predictor.schema.reading.get("missing_values"))
        self.register_buffer("fills", torch.tensor(_fills(predictor.schema), dtype=torch.float32))
        self.register_buffer("codes", torch.tensor(codes, dtype=torch.float32))
        self.eval()

    def forward(self, inputs: Tensor) -> Any:
        if len(self.fills):
            is_missing = inputs.isnan()
            for place in range(len(self.codes)):
                is_missing = is_missing | (inputs == self.codes[place])
            inputs = torch.where(is_missing, self.fills, inputs)
        return self._results(inputs)

    def _results(self, inputs: Any) -> Any:
        scores = self.network(inputs)
        if not self.is_classifier:
            return scores
        probabilities = scores.softmax(1)
        if self.threshold is None:
            return probabilities
        return probabilities, decided(probabilities, self.positive, self.threshold)


class TextAndColumnsProgram(Program):
    """Takes a table's encoded columns beside the tokens of its texts."""

    def forward(self, inputs: Tensor, columns: Tensor) -> Any:  # type: ignore[override]
        return self._results((inputs, columns))


def program_of(predictor: Predictor) -> Program:
    has_two_inputs = predictor.schema.kind == "texts" and predictor.schema.columns
    return TextAndColumnsProgram(predictor) if has_two_inputs else Program(predictor)


def trial_inputs(predictor: Predictor) -> tuple[Tensor, ...]:
    """Return made-up inputs of the program, of about the size of real ones."""
    schema, facts = predictor.schema, predictor.network.backbone.description
    generator = torch.Generator().manual_seed(0)
    if facts.get("takes") == "texts":
        tokens = facts["padding"] + torch.randint(1, 4, (_TRIAL_OTHERS, 5), generator=generator)
        columns = torch.randn(_TRIAL_OTHERS, len(schema.columns), generator=generator)
        return (tokens, columns) if schema.columns else (tokens,)
    if schema.kind != "vectors":
        return (torch.rand(_TRIAL_OTHERS, *schema.shape, generator=generator),)
    return (trial_vectors(schema, TRIAL_VECTORS),)


def trial_vectors(schema: Schema, count: int) -> Tensor:
    """Return made-up rows that the schema's scaling turns into standard normal noise."""
    width = len(schema.columns) or schema.shape[0]
    noise = torch.randn(count, width, generator=torch.Generator().manual_seed(0))
    if not schema.own_units:
        return noise * schema.scale + torch.tensor(_fills(schema) or 0.0)
    values = noise * torch.tensor(schema.std) + torch.tensor(schema.mean)
    if not schema.knees:
        return values
    knees = torch.tensor(schema.knees)
    return torch.where(knees > 0, knees * values.abs().expm1(), values)


def free_axes(predictor: Predictor, inputs: tuple[Tensor, ...]) -> tuple[dict[int, Any], ...]:
    """Return the axes of each input that may have any length."""
    batch = torch.export.Dim("batch", max=2**31)  # Older torch needs a bound.
    axes: tuple[dict[int, Any], ...] = tuple({0: batch} for _ in inputs)
    facts = predictor.network.backbone.description
    if facts.get("takes") == "texts":
        axes[0][1] = torch.export.Dim("tokens", max=facts["tokens"])
    return axes


def trace(program: Program, inputs: tuple[Tensor, ...], axes: Any) -> torch.export.ExportedProgram:
    example = tuple(part[:2].clone() for part in inputs)
    try:
        exported = torch.export.export(program, example, dynamic_shapes=axes, strict=False)
    except Exception as error:  # Tracing the user's own code raises many kinds.
        raise InputError(
            f"The model cannot be exported ({first_line(error)}). Its forward must suit "
            "torch.export, with no branch on a tensor's values or on the batch size."
        ) from error
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It has this computer's paths.
    return exported


def _fills(schema: Schema) -> list[float]:
    """Return what stands in for a gap in each input, if the inputs are a file's own numbers."""
    if schema.kind != "vectors" or schema.is_encoded:
        return []
    return [field.fill for field in schema.fields] or schema.fills
