"""The ``class_weights`` argument of a model, turned into one weight for each output."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema


def resolve_class_weights(argument: object, schema: Schema) -> Tensor | None:
    """Return each class's weight in the loss, (classes,), or None if the user asked for none.

    The weights are scaled so that the source's rows have a mean weight of 1.

    Args:
        argument: None, a dict of weights by class name, or "balanced" to give every class of the
            source the same total weight.
        schema: The description of the data, with the class names and how many source rows each has.

    Raises:
        InputError: If the task is a regression, or the argument does not suit the classes.
    """
    if argument is None:
        return None
    # In a regression this raises "A regression has no <lacks>. <remedy>".
    schema.task.require_classes(lacks="classes", remedy="Leave class_weights out.")

    # ``counts`` is empty unless a PairedDataModule counted the rows. If empty, a dict is scaled as
    # if all classes were equally large, and "balanced" is refused.
    row_counts = schema.counts or [1] * len(schema.outputs)
    counts = torch.tensor(row_counts, dtype=torch.float32)
    if argument == "balanced" and schema.counts:
        # An output that the source lacks, such as "unknown", is weighted as a class of mean size.
        nonzero_counts = counts.where(counts > 0, counts.mean())
        weights = 1 / nonzero_counts
    elif isinstance(argument, dict):
        weights = _weights_by_name(argument, schema.outputs)
    else:
        raise InputError("class_weights must be a dict, or 'balanced' with a PairedDataModule.")

    total_weight = (weights * counts).sum()
    return weights * counts.sum() / total_weight


def _weights_by_name(argument: Mapping[object, float], classes: list[str]) -> Tensor:
    """Return the user's weights in the order of the classes, with 1 for a class not named."""
    weights = {str(name): float(weight) for name, weight in argument.items()}
    stray_names = weights.keys() - set(classes)
    if stray_names or min(weights.values(), default=1) <= 0:
        raise InputError(
            "class_weights needs weights above 0 for classes among "
            f"{short_list(classes)}, got {short_list(stray_names) or argument}."
        )
    return torch.tensor([weights.get(name, 1.0) for name in classes])
