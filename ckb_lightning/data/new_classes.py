"""Adds classes to a model's schema, which is the record of its inputs and outputs.

New classes have two origins. A trained model may be fitted again on a new *source*, or labelled
data set, that has further classes. The ``target_labels``, which the user gives for a few rows of
the data to predict, may also name new classes.

A source's classes are matched by the ``class_key`` of their names, which makes 5 and 5.0 one class.
"""

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.schema import Schema
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_key, natural_key
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.target_labels import TargetLabels, find_new_classes


def add_new_classes(
    schema: Schema, new_source: Domain | None, target_labels: object, options: ReadOptions
) -> Schema:
    """Return the schema with the classes that it lacks, and tell the user which they are.

    Args:
        schema: The classifier's schema so far.
        new_source: The source that a trained model is fitted on again, or None.
        target_labels: A file or a dict with the labels of some target rows, or None.
        options: How to read that file.

    Raises:
        InputError: If the new source has no class in common with the model.
    """
    if new_source is not None:
        names = _new_classes_of_source(schema, new_source)
        schema = _append_classes(schema, names, subject="The source adds")
    if target_labels is not None:
        # This passes over a name that may be a typing slip: one that is given only once, or that
        # resembles a known class. Writing "new:" before such a name makes it count.
        names = find_new_classes(target_labels, schema, options)
        schema = _append_classes(schema, names, subject="The target_labels add")
    return schema


def check_no_class_is_forgotten(
    schema: Schema, new_source: Domain, target_labels: TargetLabels | None
) -> None:
    """Refuse to fit a trained model on data that lacks one of the classes that it has learnt.

    Args:
        schema: The trained model's schema.
        new_source: The source that it is to be fitted on.
        target_labels: The labels of some target rows, which also keep a class in training.

    Raises:
        InputError: If a learnt class has no row in either.
    """
    present = _class_names(new_source)
    if target_labels is not None:
        class_indices = target_labels.labels[target_labels.rows]  # Only those rows have a label.
        present += [schema.outputs[index] for index in class_indices]
    present_keys = {class_key(name) for name in present}

    forgotten = [name for name in _learnt_classes(schema) if class_key(name) not in present_keys]
    if forgotten:
        raise InputError(
            f"The trained model knows {short_list(forgotten)}, which the source lacks, and a fit "
            "on it would forget that. Add such rows as a source or as target_labels, or give no "
            "source."
        )


def _new_classes_of_source(schema: Schema, source: Domain) -> list[str]:
    """Return the source's classes that the schema lacks, or raise if the schema lacks them all."""
    known_keys = {class_key(name) for name in schema.outputs}
    source_classes = _class_names(source)
    new_names = [name for name in source_classes if class_key(name) not in known_keys]
    if new_names == source_classes:
        raise InputError(
            f"The source has the classes {short_list(source_classes)}, and the trained model "
            f"{short_list(schema.outputs)}. They are matched by name: name them alike."
        )
    return new_names


def _learnt_classes(schema: Schema) -> list[str]:
    """Return the classes that had rows in training, without any output for rows of no class."""
    # ``counts`` has the number of rows in each class, in the source of the model's first fit. If
    # it is empty, every class is taken to have had rows. A class that was ``added`` later
    # had rows too, though its count is 0.
    counts = schema.counts or [1] * len(schema.outputs)
    learnt = []
    for name, count in zip(schema.outputs, counts, strict=True):
        had_rows = count > 0 or name in schema.added
        if had_rows and name != schema.unknown:
            learnt.append(name)
    return learnt


def _class_names(source: Domain) -> list[str]:
    """Return the source's distinct class names, with "a2" before "a10"."""
    assert source.labels is not None
    return sorted(set(source.labels), key=natural_key)


def _append_classes(schema: Schema, names: list[str], subject: str) -> Schema:
    """Return the schema with further classes, after a warning that starts with ``subject``."""
    if names:
        warn(f"{subject} {len(names)} new class(es): {short_list(names)}.")
    return schema.extended(names, unknown=False)  # A copy, with no new output for unknown rows.
