"""Sums up a trained model's data as its ``Reference``."""

import math
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from ckb_lightning.data import PairedDataModule
from ckb_lightning.data.loaders import Split
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS
from ckb_lightning.modules.batches import Part
from ckb_lightning.modules.outputs import outputs
from ckb_lightning.monitoring.columns import columns_of, spans, watched
from ckb_lightning.monitoring.drift import since_source
from ckb_lightning.monitoring.outcomes import Outcomes
from ckb_lightning.monitoring.reference import FEWEST_IN_CLASS, Profile, Reference


class Referencing(Callback):
    """It comes after every callback that changes the ``model``."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.model.reference = None

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if isinstance(data := trainer.datamodule, PairedDataModule):  # type: ignore[attr-defined]
            self.model.reference = reference_of(self.model, data)


def reference_of(model: Any, data: PairedDataModule) -> Reference:
    """A domain that has too few rows to keep them private is left out."""
    schema, classes = model.schema, model.task == "classification"
    splits = {"target": data.split("target")}
    splits |= {"source": data.split("train")} if data.source is not None else {}
    shape = splits["target"].rows.shape
    most = min(max(2**23 // shape[0], 500), 5000) if len(shape) == 1 else 500
    values, groups, centres = {}, {}, np.empty(0)
    for role, whole in splits.items():
        split = whole.sample(most)
        embeddings, _, scores = outputs(model, split, source=role == "source")
        kept = scores.isfinite().all(1).numpy()
        rows, vectors, scores = split.indices[kept], embeddings.numpy()[kept], scores[kept]
        if len(rows) < FEWEST_ROWS:
            continue
        values[role] = watched(schema, data.domain(role), rows, vectors, scores.numpy())  # type: ignore[arg-type]
        if not classes:
            groups[role] = np.ones((len(rows), 1))
        elif role == "source":
            groups[role] = np.eye(scores.shape[1])[split.labels[rows]]  # type: ignore[index]
        else:
            groups[role] = scores.softmax(1).numpy()
        centres = _centres(vectors, groups[role])
    columns = columns_of(schema, list(values.values()))
    for column, x in zip(columns, _importance(model, [*splits.values()][-1]), strict=False):
        column.importance = x
    profiles = {
        n: Profile.of(columns, x, groups[n]).without_small_groups() for n, x in values.items()
    }
    found = Reference(columns, profiles.get("target"), profiles.get("source"), centres)
    teacher, weights = model.teacher, model.objective.context.class_weights
    if classes:
        found.class_weights = None if weights is None else weights.cpu().numpy()
        found.estimate, found.calibrated = teacher and teacher.estimate, model.is_calibrated
        if found.estimate and (stack := model.network.stack) and (drift := since_source(found)):
            # The network has adapted to any damaged columns, and the stack has not.
            found.estimate = found.estimate.doubted(stack.share * drift.spoilt(len(schema.outputs)))
        if "target" in groups:
            seen = Outcomes(class_weights=found.class_weights)
            seen.add(groups["target"].argmax(1), groups["target"], None)
            found.confidence = seen.confidence / seen.rows
    elif teacher and teacher.deviation:  # The mean size of normal errors, in the labels' units.
        deviations = np.multiply(teacher.deviation, schema.label_std or 1)
        found.error = float(math.sqrt(2 / math.pi) * deviations.mean())
    return found


def _centres(vectors: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Of the classes that have enough rows, or else of all rows."""
    enough = classes.sum(0) >= FEWEST_IN_CLASS
    weights = classes[:, enough] if enough.any() else np.ones((len(vectors), 1))
    return ((weights / weights.sum(0)).T @ vectors).astype(np.float32)


def _importance(model: Any, split: Split) -> list[float]:
    """Permutation importance (Breiman, 2001), by the change in the predictions themselves."""
    if not (places := spans(model.schema)):
        return []
    split = split.sample(min(max(10_000 // len(places), 8), 256))
    rows = split.fetch(np.arange(len(split)), seed=0)[0]
    if not rows.is_floating_point():  # Texts that are not embedded.
        return [1 / len(places)] * len(places)
    others = rows[np.random.default_rng(0).permutation(len(rows))]

    def said(spans: list[slice]) -> torch.Tensor:
        copies = rows.repeat(len(spans), 1, 1)
        for copy, span in zip(copies, spans, strict=True):
            copy[:, span] = others[:, span]
        scores = model.infer(Part(copies.flatten(0, 1))).scores.unflatten(0, (len(spans), -1))
        return scores.softmax(2) if model.task == "classification" else scores

    usual, step = said([slice(0)]), 1024 // len(rows)
    parts = (said(places[n : n + step]) for n in range(0, len(places), step))
    changes = torch.cat([(x - usual).abs().nan_to_num().mean((1, 2)) for x in parts]) + 1e-9
    return (changes / changes.sum()).tolist()
