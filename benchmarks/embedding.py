"""Time the embedding of images by a frozen backbone on a CPU, against a float32 timm loop.

Usage: python benchmarks/embedding.py [BACKBONE [SOURCE TARGET]]

Given two folders of classes, it prints instead the recommended method's accuracy at each precision
of the embedding.

The package falls back to float32 on a CPU without bfloat16, and for a small backbone. The table of
speeds then has one row for both precisions, and both rows of accuracies are computed in float32.
"""

import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Literal

import timm
import torch
from common.fits import fit_quietly, target_accuracy
from common.markdown import print_table
from common.timing import median_times
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

from ckb_lightning import CKBClassifier
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.networks.network import Network

Precision = Literal["float32", "bfloat16"]

#: The precisions in which the package can embed.
PRECISIONS: tuple[Precision, ...] = ("float32", "bfloat16")
#: The number of random images that are embedded.
N_IMAGES = 32
#: The side of each random image in pixels.
IMAGE_SIZE = 224
#: The side of the noise that is enlarged to make an image.
NOISE_SIZE = 28
#: How many times each way of embedding is timed.
ROUNDS = 3
#: The seeds of the fits whose accuracy is printed.
SEEDS = (0, 1, 2)


def main(backbone: str = "resnet50", *folders: str) -> None:
    logging.disable(logging.INFO)
    if not folders:
        print_speed(backbone)
        return

    source, target = folders
    rows = (accuracy_row(backbone, precision, source, target) for precision in PRECISIONS)
    print_table(["accuracy, %", "seed 0", "1", "2"], rows)


@torch.no_grad()
def print_speed(backbone: str) -> None:
    """Print the speed at each precision, and how close its embeddings are to the timm loop's."""
    noise = torch.rand(N_IMAGES, 3, NOISE_SIZE, NOISE_SIZE)
    images = interpolate(noise, IMAGE_SIZE, mode="bilinear")
    timm_model = timm.create_model(backbone, pretrained=True, num_classes=0).eval()
    networks = [build_frozen_network(backbone, precision) for precision in PRECISIONS]

    def embed_with_timm() -> Tensor:
        # ``inputs`` prepares the pixels for the backbone, in the same way at either precision.
        preprocessed = networks[-1].inputs(images)
        return timm_model(preprocessed)

    embedders: dict[str, Callable[[], Tensor]] = {"plain loop": embed_with_timm}
    for network in networks:
        frozen_backbone = FrozenBackbone(network)
        # ``precision`` is the one really used, so after a fallback both networks share one key.
        embedders[frozen_backbone.precision] = partial(frozen_backbone, images)
    times = median_times(embedders, ROUNDS)

    timm_embeddings = embed_with_timm()
    rows = []
    for name, seconds in times.items():
        cosine = cosine_similarity(embedders[name](), timm_embeddings).mean()
        speed_up = times["plain loop"] / seconds
        rows.append([name, f"{N_IMAGES / seconds:.1f}", f"{speed_up:.1f}x", f"{cosine:.4f}"])
    print_table([backbone, "images a second", "speed-up", "cosine to the plain loop"], rows)


def build_frozen_network(backbone: str, precision: Precision) -> Network:
    """Return a network with a frozen backbone, set up for images as a fit would set it up."""
    # Only the backbone is run, so the number of classes does not matter.
    model = CKBClassifier(
        num_classes=2, backbone=backbone, freeze_backbone=True, embedding_precision=precision
    )
    schema = Schema(CLASSIFICATION, kind="images", shape=[3, IMAGE_SIZE, IMAGE_SIZE], outputs=[])
    model.network.adopt_schema(schema)
    return model.network


def accuracy_row(backbone: str, precision: Precision, source: str, target: str) -> list[str]:
    """Return the recommended method's target accuracy with each seed, in %."""
    configs = ("frozen", "method/recommended")  # Shipped configs. "frozen" freezes the backbone.
    row: list[str] = [precision]
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            run = fit_quietly(
                *configs,
                folder=folder,
                seed=seed,
                source=source,
                target=target,
                model={"backbone": backbone, "embedding_precision": precision},
            )
        row.append(f"{target_accuracy(run):.1f}")
    return row


if __name__ == "__main__":
    main(*sys.argv[1:])
