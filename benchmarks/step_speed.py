"""Time a training step on vectors, against a bare loop with the same maths and other libraries.

Usage: python benchmarks/step_speed.py

Two objectives are timed: the paper's, CKB+MMD, and minimum class confusion, MCC. Our times include
the Trainer and its setup. pytorch-adapt and skada are timed if they are installed; see peers.py.
"""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from common.fits import TRAINING_ONLY
from common.markdown import print_table
from common.peer_libraries import (
    BATCH_SIZE,
    BOTTLENECK_WIDTH,
    N_CLASSES,
    WEIGHT_DECAY,
    TrainingData,
    build_network,
    train_with_pytorch_adapt,
    train_with_skada,
)
from common.timing import median_times
from lightning import Trainer
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.functional import class_confusion, conditional_kernel_bures, entropy, mmd
from ckb_lightning.losses import LossTerm, MCCTerm

#: The optimiser steps of each timed fit.
STEPS = 100
#: How many fits of each kind are timed.
ROUNDS = 3
#: The source has as many rows as Office-31's domain amazon.
N_SOURCE_ROWS = 2817
#: The target has as many rows as Office-31's domain webcam.
N_TARGET_ROWS = 795
#: The width of a ResNet-50's features.
FEATURE_WIDTH = 2048
#: The bare loop's learning rate.
LEARNING_RATE = 3e-4
#: The factor on the target's entropy in the paper's objective.
ENTROPY_WEIGHT = 0.05

#: The function that trains with each other library, by the library's import name.
PEER_TRAINERS = {"pytorch_adapt": train_with_pytorch_adapt, "skada": train_with_skada}


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    data = TrainingData(
        source_features=torch.randn(N_SOURCE_ROWS, FEATURE_WIDTH),
        source_labels=torch.arange(N_SOURCE_ROWS) % N_CLASSES,
        target_features=torch.randn(N_TARGET_ROWS, FEATURE_WIDTH),
    )

    fits: dict[str, Callable[[], object]] = {
        "CKB+MMD, ours": partial(train_with_trainer, data, losses=None),
        "CKB+MMD, bare loop": partial(train_in_bare_loop, data, use_ckb=True),
        "MCC, ours": partial(train_with_trainer, data, losses={"mcc": MCCTerm()}),
        "MCC, bare loop": partial(train_in_bare_loop, data, use_ckb=False),
    }
    for library, train in PEER_TRAINERS.items():
        if find_spec(library):
            fits[f"MCC, {library}"] = partial(train, data, method="mcc", weight=1, steps=STEPS)
    times = median_times(fits, ROUNDS)

    rows = []
    for name, seconds in times.items():
        objective = name.split(",")[0]
        our_seconds = times[f"{objective}, ours"]
        rows.append([name, f"{1000 * seconds / STEPS:.1f}", f"{our_seconds / seconds:.2f}"])
    print_table(["", "ms a step", "our time over this"], rows)


def train_with_trainer(data: TrainingData, losses: dict[str, LossTerm] | None) -> None:
    """Train our module under Lightning. With no ``losses``, it has the paper's objective."""
    model = CKBClassifier(backbone=None, bottleneck=[BOTTLENECK_WIDTH], losses=losses, warmup=0)
    source = TensorDataset(data.source_features, data.source_labels)
    target = TensorDataset(data.target_features)
    data_module = PairedDataModule(source, target, BATCH_SIZE, steps_per_epoch=STEPS)
    trainer = Trainer(max_steps=STEPS, accelerator="cpu", **TRAINING_ONLY)
    trainer.fit(model, data_module)


def train_in_bare_loop(data: TrainingData, use_ckb: bool) -> None:
    """Train the same network in plain PyTorch, with the paper's objective or else with MCC."""
    network = build_network(data.width)
    body, head = network
    optimizer = torch.optim.Adam(
        network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    for _ in range(STEPS):
        batch = data.draw_batch()
        source = body(batch.source_features)
        target = body(batch.target_features)
        loss = cross_entropy(head(source), batch.source_labels)
        target_logits = head(target)

        if use_ckb:
            source_labels = one_hot(batch.source_labels, N_CLASSES).float()
            soft_labels = target_logits.softmax(1)
            loss += conditional_kernel_bures(source, target, source_labels, soft_labels)
            loss += ENTROPY_WEIGHT * entropy(target_logits) + mmd(source_labels, soft_labels)
        else:
            loss += class_confusion(target_logits)  # MCC's loss.

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
