"""Learning a ``Schema`` from the source, and checking that later data matches it.

A ``Schema`` is the stored description of what a model takes and gives. A ``Domain`` is one data set
as a reader returns it: its rows, their names and any labels. The *source* is the labelled domain
that the model learns from.
"""

from collections import Counter

import numpy as np

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.row_weights import count_copies
from ckb_lightning.core.schema import InputKind, Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_names


def infer_schema(source: Domain, task: Task) -> Schema:
    """Return the schema of a model of this source: its inputs, and its classes or outputs.

    The scaling of the inputs is not yet in it. ``encoding/scaling.py`` adds that.

    Raises:
        InputError: If any row of the source lacks its label, if it has only one class, or if its
            classes look like the values of a regression.
    """
    check_labelled(source)
    assert source.labels is not None  # ``check_labelled`` has made sure of it.
    schema = input_schema(source, task)

    if task.is_classification:
        schema.outputs = class_names(source)  # In any order that the data lists, or else sorted.
        # A file may list a class that none of its rows has. That class has a count of 0.
        rows_per_class = _count_classes(source)
        schema.counts = [rows_per_class[name] for name in schema.outputs]
    else:
        n_outputs = source.labels.shape[1]
        schema.outputs = source.label_names or [str(index) for index in range(n_outputs)]
    return schema


def _count_classes(source: Domain) -> Counter[str]:
    """Return how many rows each class has, where a weighted row counts as its copies in training.

    Raises:
        InputError: If the weights leave only one class.
    """
    assert source.labels is not None
    if source.weights is None:
        return Counter(source.labels)

    counts = Counter(np.repeat(source.labels, count_copies(source.weights)))
    if len(counts) == 1:
        raise InputError(
            f"The weights of {source.name} leave only one class, '{next(iter(counts))}'. Give "
            "rows of another class a weight that is not negligible."
        )
    return counts


def input_schema(source: Domain, task: Task) -> Schema:
    """Return a schema with no outputs, which says only how to read other data like this source.

    It takes from the source's ``rows`` their kind, such as "images", and the shape of one row.
    """
    return Schema(
        task,
        source.rows.kind,
        source.rows.shape,
        outputs=[],
        columns=source.columns,  # The names of the numbers that a table is encoded as.
        fields=source.fields,  # How each of a table's own columns becomes numbers.
        unused=source.unused,  # The table's columns that were dropped.
        reading=dict(source.reading),  # The channels and the step of a long table.
        first_label=source.first_label,  # Whether an array's labels count from 0 or from 1.
        folders=source.folders,  # The class that a list of images gives to each folder.
    )


def check_labelled(source: Domain) -> None:
    """Raise an ``InputError`` if a source has no labels, or if one of its rows has no class.

    A regression's missing values need no check here, as ``labels.value_labels`` has refused them.
    """
    if source.labels is None:
        raise InputError(
            f"No labels were found in {source.name}, and a source needs them. Give a folder with "
            f"one subfolder per class, a file with 'labels', or {setting('label_column')}."
        )
    if source.has_class_labels and None in source.labels:
        first_unlabelled = list(source.labels).index(None)
        raise InputError(
            f"{source.name}, row {source.item_name(first_unlabelled)} has no label. Fill it in, or "
            "remove the row."
        )


def check_matches_schema(domain: Domain, schema: Schema, image_size: int | None = None) -> None:
    """Refuse inputs of another kind or width than a model takes.

    A row must have as many axes as the model's input, but only the length of the first axis has to
    match: the width of vectors, or the number of channels. The length of a signal, or the height
    and width of an image, may differ.

    Args:
        domain: The data for the model.
        schema: What the model takes.
        image_size: The side in pixels that the user asked images to have, or None.

    Raises:
        InputError: If the inputs or ``image_size`` do not suit the model.
    """
    rows = domain.rows
    if image_size and schema.kind == "images" and image_size != schema.shape[-1]:
        raise InputError(
            f"image_size is {image_size}, but the model or the source has images of size "
            f"{schema.shape[-1]}. Leave image_size out."
        )
    if rows.kind == "images" and schema.kind == "tensors":
        raise InputError(
            f"{domain.name} holds images, but the source is a dataset of tensors, whose "
            "preprocessing is unknown. Pass tensors that are prepared in the same way."
        )

    same_number_of_axes = len(rows.shape) == len(schema.shape)
    same_first_axis = rows.shape[:1] == schema.shape[:1]
    # A text travels as a row of bytes, so its shape alone does not tell it from a vector.
    both_or_neither_are_texts = (rows.kind == "texts") == (schema.kind == "texts")
    if same_number_of_axes and same_first_axis and both_or_neither_are_texts:
        return

    remedy = "Prepare both domains in the same way"
    # If the last axis has the model's number of channels, time and channels may be swapped.
    if schema.kind == "signals" and rows.shape[-1] == schema.shape[0]:
        remedy += ", or set channels_last"
    raise InputError(
        f"{domain.name} holds {_describe_inputs(rows.kind, rows.shape)}, but the source has "
        f"{_describe_inputs(schema.kind, schema.shape)}. {remedy}."
    )


def _describe_inputs(kind: InputKind, shape: list[int]) -> str:
    """Return a phrase for a message, such as "vectors of width 6"."""
    if kind == "texts":
        return kind
    if len(shape) == 1:
        return f"vectors of width {shape[0]}"
    return f"{kind} of shape {shape}"
