"""Time a training step against a bare PyTorch loop with the same maths, and other libraries.

Usage: python benchmarks/step_speed.py

On vectors, two objectives are timed: the paper's, CKB+MMD, and minimum class confusion, MCC. On
images, a ResNet-18 trains with CKB+MMD. Each fit is timed as a whole, which for ours includes
checking the data and summing it up for monitoring, and also from its first step to its last.
pytorch-adapt and skada are timed if they are installed; see peers.py.
"""

import logging
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec

import timm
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
from lightning import Callback, Trainer
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.functional import class_confusion, conditional_kernel_bures, entropy, mmd
from ckb_lightning.losses import LossTerm, MCCTerm

#: The optimiser steps of each timed fit.
STEPS = 100
#: The optimiser steps of each timed fit on images.
IMAGE_STEPS = 4
#: The side of an image in pixels.
IMAGE_SIZE = 48
#: The width of a ResNet-18's features.
RESNET_WIDTH = 512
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


class StepTimer(Callback):
    """Measures the time from the start of a fit's first step to the end of its last."""

    start: float | None = None
    seconds = 0.0

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self.start = self.start or time.perf_counter()

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        assert self.start is not None
        self.seconds = time.perf_counter() - self.start


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    vectors = TrainingData(
        source_features=torch.randn(N_SOURCE_ROWS, FEATURE_WIDTH),
        source_labels=torch.arange(N_SOURCE_ROWS) % N_CLASSES,
        target_features=torch.randn(N_TARGET_ROWS, FEATURE_WIDTH),
    )
    images = TrainingData(
        source_features=torch.randn(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE),
        source_labels=torch.arange(BATCH_SIZE) % N_CLASSES,
        target_features=torch.randn(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE),
    )

    rows = [
        compare("CKB+MMD", vectors, backbone=None, use_ckb=True, steps=STEPS),
        compare("MCC", vectors, backbone=None, use_ckb=False, steps=STEPS),
        compare("CKB+MMD, ResNet-18", images, "resnet18", use_ckb=True, steps=IMAGE_STEPS),
    ]
    header = ["", "our step, ms", "a bare step, ms", "ours over bare", "with the fit's setup"]
    print_table(header, rows)

    installed = {library: train for library, train in PEER_TRAINERS.items() if find_spec(library)}
    if installed:
        print_peers(vectors, installed)


def compare(
    name: str, data: TrainingData, backbone: str | None, use_ckb: bool, steps: int
) -> list[str]:
    """Return a row with our time and the bare loop's, for their steps and for their whole fits."""
    our_steps: list[float] = []
    bare_steps: list[float] = []
    fits = {
        "ours": lambda: our_steps.append(train_with_trainer(data, backbone, use_ckb, steps)),
        "bare": lambda: bare_steps.append(train_in_bare_loop(data, backbone, use_ckb, steps)),
    }
    whole_fits = median_times(fits, ROUNDS)

    # Each list's first entry is from the warm-up.
    our_step = statistics.median(our_steps[1:]) / steps
    bare_step = statistics.median(bare_steps[1:]) / steps
    step_ratio = our_step / bare_step
    fit_ratio = whole_fits["ours"] / whole_fits["bare"]
    milliseconds = [f"{1000 * our_step:.1f}", f"{1000 * bare_step:.1f}"]
    return [name, *milliseconds, f"{step_ratio:.2f}", f"{fit_ratio:.2f}"]


def print_peers(data: TrainingData, trainers: Mapping[str, Callable[..., object]]) -> None:
    """Print the time of each library's whole fit with MCC, for each of its steps."""
    fits: dict[str, Callable[[], object]] = {
        "ours": partial(train_with_trainer, data, backbone=None, use_ckb=False, steps=STEPS)
    }
    for library, train in trainers.items():
        fits[library] = partial(train, data, method="mcc", weight=1, steps=STEPS)
    times = median_times(fits, ROUNDS)
    rows = [[name, f"{1000 * seconds / STEPS:.1f}"] for name, seconds in times.items()]
    print_table(["MCC", "ms a step, with the fit's setup"], rows)


def train_with_trainer(
    data: TrainingData, backbone: str | None, use_ckb: bool, steps: int
) -> float:
    """Train our module under Lightning, and return the seconds that its steps took."""
    losses: dict[str, LossTerm] | None = None if use_ckb else {"mcc": MCCTerm()}
    model = CKBClassifier(
        backbone=backbone, pretrained=False, bottleneck=[BOTTLENECK_WIDTH], losses=losses, warmup=0
    )
    source = TensorDataset(data.source_features, data.source_labels)
    target = TensorDataset(data.target_features)
    data_module = PairedDataModule(source, target, BATCH_SIZE, steps_per_epoch=steps)
    timer = StepTimer()
    trainer = Trainer(max_steps=steps, accelerator="cpu", callbacks=[timer], **TRAINING_ONLY)
    trainer.fit(model, data_module)
    return timer.seconds


def train_in_bare_loop(
    data: TrainingData, backbone: str | None, use_ckb: bool, steps: int
) -> float:
    """Train the same network in plain PyTorch, and return the seconds that its steps took."""
    if backbone is None:
        body, head = build_network(data.width)
    else:
        extractor = timm.create_model(backbone, num_classes=0)
        # Our module uses this faster memory layout, so the bare loop gets it too.
        extractor.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        bottleneck, head = build_network(RESNET_WIDTH)
        body = nn.Sequential(extractor, bottleneck)
    parameters = [*body.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    start = time.perf_counter()
    for _ in range(steps):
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
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
