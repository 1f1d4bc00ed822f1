"""Time the embedding of images by a frozen backbone on a CPU, against a float32 timm loop.

Usage: python benchmarks/embedding.py [BACKBONE [SOURCE TARGET]]

The timm loop takes images of 224 pixels, and ours are also timed at 168. Given two folders of
classes, it prints instead the recommended method's accuracy at each precision of the embedding.
A CPU without bfloat16 has no rows for that precision.
"""

import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, Literal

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
from ckb_lightning.networks.embedding import FrozenBackbone, has_bfloat16
from ckb_lightning.networks.network import Network

Precision = Literal["float32", "bfloat16"]

#: The precisions in which the package can embed on this CPU.
PRECISIONS: tuple[Precision, ...] = ("float32", "bfloat16") if has_bfloat16() else ("float32",)
#: The number of random images that are embedded.
N_IMAGES = 32
#: The side of each random image in pixels.
IMAGE_SIZE = 224
#: A smaller side, at which a vision transformer has fewer tokens.
SMALL_IMAGE_SIZE = 168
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
    full_size_network = build_frozen_network(backbone, "float32", IMAGE_SIZE)
    # A vision transformer must be told the size, and other models refuse that argument.
    sizing: dict[str, Any] = {}
    if "size" in full_size_network.backbone.description:
        sizing["img_size"] = IMAGE_SIZE
    timm_model = timm.create_model(backbone, pretrained=True, num_classes=0, **sizing).eval()

    def embed_with_timm() -> Tensor:
        preprocessed = full_size_network.inputs(images)  # This layer normalises the pixels.
        return timm_model(preprocessed)

    embedders: dict[str, Callable[[], Tensor]] = {"plain loop": embed_with_timm}
    for size, precision in product((IMAGE_SIZE, SMALL_IMAGE_SIZE), PRECISIONS):
        frozen_backbone = FrozenBackbone(build_frozen_network(backbone, precision, size))
        resized = interpolate(noise, size, mode="bilinear")
        # ``precision`` is the one really used, which for a small backbone is always float32.
        name = f"{frozen_backbone.precision}, {size} pixels"
        embedders[name] = partial(frozen_backbone, resized)
    times = median_times(embedders, ROUNDS)

    timm_embeddings = embed_with_timm()
    rows = []
    for name, seconds in times.items():
        cosine = cosine_similarity(embedders[name](), timm_embeddings).mean()
        speed_up = times["plain loop"] / seconds
        rows.append([name, f"{N_IMAGES / seconds:.1f}", f"{speed_up:.1f}x", f"{cosine:.4f}"])
    print_table([backbone, "images a second", "speed-up", "cosine to the plain loop"], rows)


def build_frozen_network(backbone: str, precision: Precision, size: int) -> Network:
    """Return a network with a frozen backbone, set up for images as a fit would set it up."""
    model = CKBClassifier(backbone=backbone, freeze_backbone=True, embedding_precision=precision)
    # Only the backbone is run, so the classes do not matter.
    model.adopt(Schema(CLASSIFICATION, kind="images", shape=[3, size, size], outputs=["a", "b"]))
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
