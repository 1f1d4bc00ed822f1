"""Embedding images with a frozen backbone on a CPU, against a plain float32 timm loop.

Usage: python benchmarks/embedding.py [BACKBONE [SOURCE TARGET]]
With two folders of classes, it also gives the recipe's accuracy at each precision.
"""

import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import timm
import torch
from measuring import median_times, print_table
from torch.nn.functional import cosine_similarity

from ckb_lightning import CKBClassifier, from_config
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.networks.embedding import FrozenBackbone

PRECISIONS = ("float32", "bfloat16")


@torch.no_grad()
def speed(name: str) -> None:
    images = torch.nn.functional.interpolate(torch.rand(32, 3, 28, 28), 224, mode="bilinear")
    plain = timm.create_model(name, pretrained=True, num_classes=0).eval()
    runs: dict[str, Callable] = {"plain loop": lambda: plain(network.inputs(images))}
    for precision in PRECISIONS:
        model = CKBClassifier(2, name, freeze_backbone=True, embedding_precision=precision)  # type: ignore[arg-type]
        (network := model.network).adopt(Schema(CLASSIFICATION, "images", [3, 224, 224], []))
        runs[FrozenBackbone(network).precision] = partial(FrozenBackbone(network), images)
    times, exact = median_times(runs, 3), runs["plain loop"]()
    rows = []
    for key, seconds in times.items():
        cosine = cosine_similarity(runs[key](), exact).mean()
        ratio = times["plain loop"] / seconds
        rows.append([key, f"{len(images) / seconds:.1f}", f"{ratio:.1f}x", f"{cosine:.4f}"])
    print_table([name, "images a second", "speed-up", "cosine to the plain loop"], rows)


def accuracy(name: str, precision: str, seed: int, source: str, target: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run = from_config(
            *("frozen", "method/recommended"),
            source=source,
            target=target,
            model={"backbone": name, "embedding_precision": precision},
            trainer={"default_root_dir": folder, "enable_progress_bar": False},
            seed_everything=seed,
            pictures=False,
        )
        return 100 * run.fit().summary["scores"]["test/accuracy"]


def main(name: str = "resnet50", *folders: str) -> None:
    logging.disable(logging.INFO)
    if not folders:
        return speed(name)
    rows = (
        [precision, *(f"{accuracy(name, precision, seed, *folders):.1f}" for seed in range(3))]
        for precision in PRECISIONS
    )
    print_table(["accuracy, %", "seed 0", "1", "2"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
