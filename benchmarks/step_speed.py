"""Training on vectors, against a bare loop with the same maths and against the peers.

Usage: python benchmarks/step_speed.py
The peers are timed if they are installed; see peers.py.
"""

import logging
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import peers
import torch
from lightning import Trainer
from measuring import median_times, print_table
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset

from ckb_lightning import CKBClassifier, PairedDataModule, functional
from ckb_lightning.losses import LossTerm, MCCTerm

STEPS = 100
X, Y, T = torch.randn(2817, 2048), torch.arange(2817) % 31, torch.randn(795, 2048)


def ours(losses: dict[str, LossTerm] | None) -> None:
    model = CKBClassifier(backbone=None, bottleneck=[256], losses=losses, warmup=0)
    data = PairedDataModule(TensorDataset(X, Y), TensorDataset(T), 128, steps_per_epoch=STEPS)
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    settings: dict = dict.fromkeys(quiet, False) | {"limit_val_batches": 0, "accelerator": "cpu"}
    Trainer(max_steps=STEPS, **settings).fit(model, data)


def bare(paper: bool) -> None:
    body, head = model = peers.network(2048)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4, weight_decay=0.01, fused=True)
    for _ in range(STEPS):
        i, j = torch.randperm(len(X))[:128], torch.randperm(len(T))[:128]
        source, target = body(X[i]), body(T[j])
        loss, logits = cross_entropy(head(source), Y[i]), head(target)
        if paper:
            labels, p = one_hot(Y[i], 31).float(), logits.softmax(1)
            loss += functional.conditional_kernel_bures(source, target, labels, p)
            loss += 0.05 * functional.entropy(logits) + functional.mmd(labels, p)
        else:
            loss += functional.class_confusion(logits)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    runs: dict[str, Callable[[], object]] = {
        "CKB+MMD, ours": partial(ours, None),
        "CKB+MMD, bare loop": partial(bare, paper=True),
        "MCC, ours": partial(ours, {"mcc": MCCTerm()}),
        "MCC, bare loop": partial(bare, paper=False),
    }
    for peer in (peers.pytorch_adapt, peers.skada):
        if find_spec(peer.__name__):
            runs[f"MCC, {peer.__name__}"] = partial(peer, X, Y, T, "mcc", 1, STEPS)
    times = median_times(runs, 3)
    rows = [
        [name, f"{1000 * t / STEPS:.1f}", f"{times[name.split(',')[0] + ', ours'] / t:.2f}"]
        for name, t in times.items()
    ]
    print_table(["", "ms a step", "our time over this"], rows)


if __name__ == "__main__":
    main()
