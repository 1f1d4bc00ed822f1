"""Let a trained model learn afresh how to encode its input columns, from a new source.

The *encoding* turns a table's cells or a matrix's numbers into the network's inputs: it lists the
categories, fills and marks the gaps, and scales the columns. A fit that replaces every layer above
a fixed backbone has no use for the earlier encoding, which would only hide what is new in its
*source*, the labelled data. The model keeps its outputs in their order, and its decision rule.

Rows are recognised by hashes of their encoded numbers: a *digest* in the model's record of the rows
that it was trained on, and a *fingerprint* in a file of labels. Both are carried over.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from ckb_lightning.core.errors import InputWarning
from ckb_lightning.core.schema import Schema
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.trained_rows import record_rows
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.networks import Backbone
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.fingerprints import fingerprints
from ckb_lightning.readers.options import ReadOptions


@dataclass
class _EarlierTarget:
    """What a model made of the target under its earlier encoding.

    Attributes:
        trained_rows: The indices of the rows whose labels the model has learnt.
        fingerprints: Each row's fingerprint. It is empty if the fit has no ``target_labels``.
    """

    trained_rows: list[int]
    fingerprints: list[str]


def can_relearn_encoding(model: NetworkModule, data: DomainPair) -> bool:
    """Return whether a trained model gets a source, and has columns that no backbone takes."""
    if not model.warm_start or model.schema is None or data.source is None:
        return False
    if model.schema.kind == "texts":
        return bool(model.schema.columns)
    return model.schema.kind == "vectors" and not model.network.has_backbone


def relearn_encoding(model: NetworkModule, data: DomainPair) -> None:
    """Give a model the encoding that a new one would learn, and have the data read by it.

    The model cannot predict again until its layers above the backbone are replaced.
    """
    predictor = model.predictor
    earlier_schema = predictor.schema
    earlier_target = _read_target_as_before(predictor, data)

    data.forget_model()
    reading = _reading_options(earlier_schema, data.read_options("source"))
    # With no backbone given, a matrix is read as vectors. The columns beside texts need none.
    schema = data.infer_schema(model.task, reading=reading)
    _resize_embeddings(predictor.network.backbone, schema)
    model.adopt(_with_earlier_outputs(schema, earlier_schema))
    predictor.attach(data)

    target = data.domain("target")
    target.earlier_fingerprints = earlier_target.fingerprints
    # Rows that this target lacks drop out of the record. The new layers never learn their labels.
    predictor.trained_on = record_rows(target, earlier_target.trained_rows)


def _read_target_as_before(predictor: Predictor, data: DomainPair) -> _EarlierTarget:
    # The target is read again by the new encoding, which gives the warnings that still hold.
    n_warnings = len(data.warnings)
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        data.forget_model()
        predictor.attach(data)
        target = data.domain("target")
    del data.warnings[n_warnings:]

    row_fingerprints = []
    if data.target_labels is not None:
        row_fingerprints = fingerprints(target, range(len(target)))
    earlier_target = _EarlierTarget(data.trained_rows("target"), row_fingerprints)
    data.forget_domains()
    return earlier_target


def _reading_options(schema: Schema, given: ReadOptions) -> dict[str, Any]:
    """Return the options by which a source's columns keep the roles that a model knows them in.

    A model that was saved without its run's settings has only its schema to say so.
    """
    reading = schema.reading | given.remembered_settings()
    if given.first_label is None:
        reading["first_label"] = schema.first_label

    category_columns = [field.name for field in schema.fields if field.kind == "category"]
    reading["categorical_columns"] = [*given.categorical_columns, *category_columns]
    return reading


def _resize_embeddings(backbone: Backbone, schema: Schema) -> None:
    """Record in a backbone's description how many columns now pass through it."""
    description = dict(backbone.description)  # The earlier model's checkpoint shares the original.
    if schema.kind == "texts":
        description["width"] += len(schema.columns) - description["columns"]
        description["columns"] = len(schema.columns)
    else:
        description["width"] = schema.shape[0]
    backbone.description = description


def _with_earlier_outputs(schema: Schema, earlier: Schema) -> Schema:
    """Return a schema with the outputs of an earlier one, and all that is listed by output."""
    if schema.outputs != earlier.outputs:  # A regression's labels may come in another order.
        schema = replace(
            schema,
            label_mean=earlier.label_mean,
            label_std=earlier.label_std,
            label_median=earlier.label_median,
        )
    return replace(
        schema,
        outputs=earlier.outputs,
        counts=earlier.counts,  # The default positive class goes by these.
        added=earlier.added,
        unknown=earlier.unknown,
    )
