"""Measure how time and memory grow with ten times the data, on generated inputs.

Usage: python benchmarks/scale.py

It covers the streaming metric, the scan of an image folder, ckb fit and ckb predict. Peak memory
belongs to a whole process, so the script starts itself again, with a number of samples as its
argument, to measure the metric.
"""

import io
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common.markdown import print_table
from common.timing import CKB_COMMAND, median_times, process_cost
from PIL import Image

from ckb_lightning import ConditionalKernelBures
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions

#: The samples a domain that are streamed through the metric.
METRIC_SIZES = (10_000, 100_000)
#: The files in the image folders that are scanned, which lists them and their classes.
SCAN_SIZES = (10_000, 100_000)
#: The vectors a domain that are fitted.
FIT_SIZES = (3_000, 30_000)
#: The images that are predicted.
PREDICT_SIZES = (2_000, 20_000)

#: The classes of the random vectors.
N_CLASSES = 31
#: The samples a domain in each update of the metric.
METRIC_BATCH_SIZE = 1000
#: The width of the metric's vectors.
METRIC_WIDTH = 512
#: The width of the fits' vectors.
FIT_WIDTH = 2048
#: The classes in an image folder.
N_IMAGE_CLASSES = 10
#: The images on which the model for ``ckb predict`` is trained.
N_TRAINING_IMAGES = 100

FIT_COMMAND = (*CKB_COMMAND, "fit", "--pictures=false", "--trainer.enable_progress_bar=false")


def main() -> None:
    if len(sys.argv) > 1:
        stream_through_metric(int(sys.argv[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        print_table(["work", "seconds", "peak MB"], all_rows(Path(folder)))


def all_rows(root: Path) -> Iterator[list[str]]:
    """Yield each row of the table as it is measured. The inputs are written under ``root``."""
    help_cost = process_cost([*CKB_COMMAND, "--help"])
    yield ["`ckb --help`", f"{help_cost.seconds:.1f}", ""]
    yield from metric_rows()
    yield from scan_rows(root)
    yield from fit_rows(root)
    yield from predict_rows(root)


def metric_rows() -> Iterator[list[str]]:
    for n_samples in METRIC_SIZES:
        command = [sys.executable, __file__, n_samples]
        yield command_row(f"metric, {n_samples:,} samples a domain", *command)


def scan_rows(root: Path) -> Iterator[list[str]]:
    for n_files in SCAN_SIZES:
        scan = partial(read, write_image_folder(root, n_files), ReadOptions())
        seconds = median_times({"scan": scan}, rounds=1)["scan"]
        yield [f"scanning {n_files:,} files", f"{seconds:.2f}", ""]


def fit_rows(root: Path) -> Iterator[list[str]]:
    """Yield the cost of a default fit, with one file of random vectors as both domains."""
    path = root / "features.npz"
    for n_vectors in FIT_SIZES:
        features = np.random.rand(n_vectors, FIT_WIDTH).astype(np.float16)
        np.savez(path, features=features, labels=np.arange(n_vectors) % N_CLASSES)
        yield command_row(
            f"`ckb fit`, {n_vectors:,} vectors a domain",
            *FIT_COMMAND,
            f"--data.source={path}",
            f"--data.target={path}",
            f"--trainer.default_root_dir={root}",
        )


def predict_rows(root: Path) -> Iterator[list[str]]:
    """Yield the cost of predicting folders of images, with a LeNet that has had a few steps."""
    training_images = write_image_folder(root, N_TRAINING_IMAGES)
    fit_flags = [
        "--model.backbone=lenet",
        "--trainer.max_steps=9",
        f"--trainer.default_root_dir={root}/run",
        f"--data.source={training_images}",
        f"--data.target={training_images}",
    ]
    process_cost([*FIT_COMMAND, *fit_flags])  # This only makes the checkpoint. Its cost is unused.

    for n_images in PREDICT_SIZES:
        images = write_image_folder(root, n_images)
        yield command_row(
            f"`ckb predict`, {n_images:,} images",
            *CKB_COMMAND,
            "predict",
            f"--ckpt_path={root}/run/version_0/last.ckpt",
            f"--output={root}/out.csv",
            f"--data.target={images}",
        )


def command_row(name: str, *command: object) -> list[str]:
    """Run a command, and return a row with its time and its peak memory."""
    cost = process_cost(command)
    return [name, f"{cost.seconds:.1f}", f"{cost.megabytes:,.0f}"]


def stream_through_metric(n_samples: int) -> None:
    """Update the metric with ``n_samples`` random samples of each domain, and compute it."""
    metric = ConditionalKernelBures(num_classes=N_CLASSES)
    for _ in range(n_samples // METRIC_BATCH_SIZE):
        source, target = torch.randn(2, METRIC_BATCH_SIZE, METRIC_WIDTH)
        source_labels, target_labels = torch.randint(N_CLASSES, (2, METRIC_BATCH_SIZE))
        metric.update(source, target, source_labels, target_labels)
    metric.compute()


def write_image_folder(root: Path, n_images: int) -> Path:
    """Write copies of one small JPEG of noise into class folders, and return their parent."""
    jpeg = io.BytesIO()
    Image.effect_noise(size=(48, 48), sigma=40).save(jpeg, "JPEG")

    folder = root / str(n_images)
    for number in range(n_images):
        class_folder = folder / f"class_{number % N_IMAGE_CLASSES}"
        class_folder.mkdir(parents=True, exist_ok=True)
        (class_folder / f"{number}.jpg").write_bytes(jpeg.getvalue())
    return folder


if __name__ == "__main__":
    main()
