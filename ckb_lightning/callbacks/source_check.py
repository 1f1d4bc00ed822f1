"""What the saved model scores on the source, which batch statistics can set apart from training."""

import copy
from typing import Any

import numpy as np
import torch

from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.batches import like

_MOST_ROWS = 5000


@torch.no_grad()
def source_scores(model: AdaptationModule, held_out: Any, batch_size: int) -> dict[str, float]:
    """On held-out source rows: as ``predict`` sees them, and normalised as training saw them."""
    split = held_out.sample(_MOST_ROWS)
    if len(split) < 2:
        return {}
    training = copy.deepcopy(model.network).eval()
    for layer in training.modules():
        learns = all(parameter.requires_grad for parameter in layer.parameters())
        layer.training = learns and hasattr(layer, "running_mean")
    order, batches = np.random.default_rng(0).permutation(len(split)), []
    for positions in np.array_split(order, max(len(split) // max(batch_size, 2), 1)):
        inputs, labels = split.fetch(positions, seed=0)
        with model.evaluating():
            predictions = model.predict_step(inputs)["predictions"].cpu()
        classes = model.task == "classification"
        trained = training(like(training.head.weight, inputs)).argmax(1) if classes else labels
        batches.append((predictions, trained.cpu(), labels))
    saved, trained, truth = map(torch.cat, zip(*batches, strict=True))
    if model.task == "regression":
        return {"checkpoint/source_mae": float((saved - truth).abs().mean())}
    return {
        "checkpoint/source_accuracy": float((saved == truth).float().mean()),
        "train/source_accuracy": float((trained == truth).float().mean()),
    }
