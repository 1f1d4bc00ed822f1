"""Sums up a trained model's data as its ``Reference``."""

from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ckb_lightning.data import PairedDataModule
from ckb_lightning.modules.batches import Part
from ckb_lightning.modules.outputs import outputs
from ckb_lightning.monitoring import summing
from ckb_lightning.monitoring.reference import Reference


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
    splits: dict[Any, Any] = {"target": data.split("target")}
    splits |= {"source": data.split("train")} if data.source is not None else {}
    shape, samples = splits["target"].rows.shape, {}
    for role, whole in splits.items():
        split = whole.sample(summing.sample_size(shape[0]) if len(shape) == 1 else 500)
        embeddings, _, scores = outputs(model, split, source=role == "source")
        labels = split.labels[split.indices] if role == "source" else None
        samples[role] = summing.Sample(data.domain(role), split.indices, embeddings, scores, labels)

    def fetch(most: int) -> list[Tensor]:
        parts = (split.sample(most) for split in splits.values())
        return [part.fetch(np.arange(len(part)), seed=0)[0] for part in parts]

    importance = summing.permutation_importance(
        model.schema, fetch, lambda rows: model.infer(Part(rows)).scores
    )
    return summing.summed(model.schema, samples, importance, _claims(model))


def _claims(model: Any) -> summing.Claims:
    teacher, stack = model.teacher, model.network.stack
    if teacher and teacher.deviation:
        return summing.Claims(deviation=np.multiply(teacher.deviation, model.schema.label_std or 1))
    weights = model.objective.context.class_weights
    return summing.Claims(
        teacher and teacher.estimate,
        model.is_calibrated,
        None if weights is None else weights.cpu().numpy(),
        stack.share if stack else 0.0,
    )
