"""What the saved model scores on the source, which batch statistics can set apart from training."""

import copy
from typing import Any

import numpy as np
import torch

from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.batches import like
from ckb_lightning.networks import Network

_MOST_ROWS = 5000


@torch.no_grad()
def source_scores(model: AdaptationModule, held_out: Any, batch_size: int) -> dict[str, float]:
    """On held-out source rows: as ``predict`` sees them, and normalised as training saw them."""
    split = held_out.sample(_MOST_ROWS)
    if len(split) < 2:
        return {}
    order = np.random.default_rng(0).permutation(len(split))
    parts = np.array_split(order, max(len(split) // max(batch_size, 2), 1))
    training = _as_in_training(model.network) if model.task == "classification" else None
    saved, trained = [], []
    for positions in parts:
        inputs, _ = split.fetch(positions, seed=0)
        with model.evaluating():
            saved.append(model.predict_step(inputs)["predictions"].cpu())
        if training is not None:
            trained.append(training(like(training.head.weight, inputs)).argmax(1).cpu())
    truth = split.labels[split.indices[order]]
    if training is None:
        return {"checkpoint/source_mae": float((torch.cat(saved) - truth).abs().mean())}
    return {
        "checkpoint/source_accuracy": float((torch.cat(saved) == truth).float().mean()),
        "train/source_accuracy": float((torch.cat(trained) == truth).float().mean()),
    }


def _as_in_training(network: Network) -> Network:
    """A copy whose norm layers use each batch's own statistics, unless they are frozen."""
    training = copy.deepcopy(network).eval()
    for layer in training.modules():
        learns = all(parameter.requires_grad for parameter in layer.parameters())
        layer.training = learns and hasattr(layer, "running_mean")
    return training
