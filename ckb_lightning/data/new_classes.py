"""Classes that a fit adds to a model: from the ``target_labels``, or from a new source."""

from typing import Any

from ckb_lightning.core.errors import InputError, listing, warn
from ckb_lightning.core.schema import Schema
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_key, natural_key
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.target_labels import Answers, new_classes


def extended(
    schema: Schema, source: Domain | None, target_labels: Any, options: ReadOptions
) -> Schema:
    """``source`` is a trained model's new one, which must have a class in common with it."""
    if source is not None:
        known, classes = set(map(class_key, schema.outputs)), _classes(source)
        if (further := [name for name in classes if class_key(name) not in known]) == classes:
            raise InputError(
                f"The source has the classes {listing(classes)}, and the trained model "
                f"{listing(schema.outputs)}. They are matched by name: name them alike."
            )
        schema = _with(schema, further, "The source adds")
    if target_labels is not None:
        schema = _with(schema, new_classes(target_labels, schema, options), "The target_labels add")
    return schema


def check_none_is_forgotten(schema: Schema, source: Domain, answers: Answers | None) -> None:
    answered = [schema.outputs[n] for n in answers.labels[answers.rows]] if answers else []
    taught = set(map(class_key, _classes(source) + answered))
    counts = zip(schema.outputs, schema.counts or [1] * len(schema.outputs), strict=True)
    learnt = [name for name, count in counts if count or name in schema.added]
    if lost := [x for x in learnt if class_key(x) not in taught and x != schema.unknown]:
        raise InputError(
            f"The trained model knows {listing(lost)}, which the source lacks, and a fit on it "
            "would forget that. Add such rows as a source or as target_labels, or give no source."
        )


def _classes(source: Domain) -> list[str]:
    return sorted(set(source.labels), key=natural_key)  # type: ignore[arg-type]


def _with(schema: Schema, names: list[str], cause: str) -> Schema:
    if names:
        warn(f"{cause} {len(names)} new class(es): {listing(names)}.")
    return schema.extended(names, False)
