"""Predictions for paths or tensors, without a Trainer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ckb_lightning.errors import InputError, listing, warn
from ckb_lightning.monitoring.columns import inputs as input_columns
from ckb_lightning.monitoring.drift import compare
from ckb_lightning.monitoring.reference import Profile, Reference
from ckb_lightning.readers import pixel_ranges, read
from ckb_lightning.readers.domain import Domain, ReadOptions
from ckb_lightning.readers.images import ImageRows, channels_first
from ckb_lightning.schema import Schema


@dataclass
class Predictions:
    """One row per input, in input order. An unreadable image has None and NaN in its row.

    Attributes:
        items: Each input's path, or its row number from 0.
        predictions: A list of labels as the source wrote them. In regression, a tensor (n, k).
        confidence: The predicted class's probability, (n,). None in regression.
        probabilities: (n, classes), in the order of ``model.classes``. None in regression.
        embeddings: The bottleneck's features, (n, width).
        low: In regression, if an interval was asked for, its lower end, (n, k).
        high: Its upper end.
    """

    items: list[str]
    predictions: Any
    confidence: Tensor | None
    probabilities: Tensor | None
    embeddings: Tensor
    low: Tensor | None = None
    high: Tensor | None = None


def predict(
    step: Callable[[Tensor], dict[str, Tensor]],
    schema: Schema,
    data: Any,
    options: ReadOptions,
    reference: Reference | None,
) -> Predictions:
    """Run ``step`` over ``data``, prepared as ``schema`` says."""
    options = read.options_for(schema, options)
    batches: Iterator[Tensor]
    domain = None
    numbers = isinstance(data, Tensor) or (
        isinstance(data, np.ndarray) and data.dtype.kind in "fiub"
    )
    if numbers and not schema.is_encoded and schema.kind not in ("texts", "signals"):
        inputs = _as_batch(data if isinstance(data, Tensor) else torch.tensor(data), schema)
        items = [str(row) for row in range(len(inputs))]
        batches = (_prepared(batch, schema) for batch in inputs.split(64))
    else:
        domain = read.read(
            data[None] if numbers and data.ndim == len(schema.shape) else data, options
        )
        read.check_suits(domain, schema)
        pixel_ranges.apply(domain, schema.pixel_range, is_source=False)
        check_columns(domain, schema, reference)
        items = [domain.item(row) for row in range(len(domain))]
        batches = map(domain.rows.take, np.split(np.arange(len(items)), range(64, len(items), 64)))
    parts = [{key: value.cpu() for key, value in step(batch).items()} for batch in batches]
    joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    failed = joined["embeddings"].isnan().any(1).nonzero()[:, 0].tolist()
    if failed and domain is not None:
        report_failures(domain, failed)
    predictions: Any = joined["predictions"]
    if schema.task == "classification":
        predictions = [schema.outputs[i] if i >= 0 else None for i in predictions.tolist()]
    confidence, probabilities = joined.get("confidence"), joined.get("probabilities")
    return Predictions(items, predictions, confidence, probabilities, joined["embeddings"])


def check_columns(domain: Domain, schema: Schema, reference: Reference | None) -> None:
    """Warn of the columns that look damaged, in a sample of the rows."""
    if (
        not (reference and reference.target)
        or len(domain) < 10
        or reference.columns[0].role != "input"
    ):
        return
    columns = [column for column in reference.columns if column.role == "input"]
    values = input_columns(schema, domain, np.arange(0, len(domain), len(domain) // 2000 + 1))
    new, target = Profile.of(columns, values), reference.target
    old = Profile(
        target.rows, target.events[:, : new.events.shape[1]], target.moments[..., : len(columns)]
    )
    for issue in compare(columns, old, new, "the fit's target").issues:
        if issue.code != "new_categories":  # Reading has named them.
            warn(issue.message)


def report_failures(domain: Domain, failed: list[int]) -> None:
    name = domain.rows.problem if isinstance(domain.rows, ImageRows) else domain.item
    names = listing([*map(name, failed[:5]), *failed[5:]])
    if len(failed) == len(domain) > 1:
        raise InputError(f"No input of {domain.name} gave a prediction: {names}. Check them.")
    warn(f"{len(failed)} input(s) gave no prediction, and their rows are empty: {names}.")


def _as_batch(inputs: Tensor, schema: Schema) -> Tensor:
    batch = inputs[None] if inputs.ndim == len(schema.shape) else inputs
    if (
        schema.kind == "images"
        and inputs.ndim == 3
        and min(inputs.shape[::2]) > max(schema.shape[0], 4)
    ):
        batch = inputs[:, None]  # Several grey images.
    batch = channels_first(batch) if schema.kind == "images" and batch.ndim == 4 else batch
    plain = schema.kind == "images" and schema.shape[0] in (1, 3)
    widths = (1, 3) if plain else schema.shape[:1]
    if batch.ndim != len(schema.shape) + 1 or not len(batch) or batch.shape[1] not in widths:
        raise InputError(
            f"The model takes inputs of shape {('n', *schema.shape)}, got {tuple(inputs.shape)}."
        )
    if not batch.isfinite().all():
        raise InputError("The inputs hold NaN or infinite values. Replace them.")
    if schema.kind == "images" and batch.dtype != torch.uint8 and (batch - 0.5).abs().max() > 0.51:
        raise InputError("Images must be uint8, or floats in [0, 1]. The model normalises them.")
    return batch


def _prepared(batch: Tensor, schema: Schema) -> Tensor:
    if schema.kind != "images":
        return batch.float() if batch.is_floating_point() or schema.kind != "tensors" else batch
    images = batch / 255 if batch.dtype == torch.uint8 else batch.float()
    if list(images.shape[2:]) != schema.shape[1:]:
        images = interpolate(images, schema.shape[1:], mode="bilinear", antialias=True)
    return (
        images.mean(1, keepdim=True) if schema.shape[0] == 1 else images.expand(-1, *schema.shape)
    )
