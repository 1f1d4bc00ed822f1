"""How time and memory grow with ten times the data.

Usage: python benchmarks/scale.py
"""

import io
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import median_times, print_table, process_cost
from PIL import Image

from ckb_lightning import ConditionalKernelBures
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions

CKB = [sys.executable, "-m", "ckb_lightning"]


def stream_metric(count: int) -> None:
    metric = ConditionalKernelBures(num_classes=31)
    for _ in range(count // 1000):
        metric.update(*torch.randn(2, 1000, 512), *torch.randint(31, (2, 1000)))
    metric.compute()


def image_folder(root: Path, count: int) -> Path:
    encoded = io.BytesIO()
    Image.effect_noise((48, 48), 40).save(encoded, "JPEG")
    for number in range(count):
        path = root / str(count) / f"class_{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded.getvalue())
    return root / str(count)


def rows(root: Path) -> Iterator[list[str]]:
    def row(name: str, command: list[object]) -> list[str]:
        seconds, megabytes = process_cost(command)
        return [name, f"{seconds:.1f}", f"{megabytes:,.0f}"]

    yield ["`ckb --help`", f"{process_cost([*CKB, '--help'])[0]:.1f}", ""]
    for count in (10_000, 100_000):
        yield row(f"metric, {count:,} samples a domain", [sys.executable, __file__, count])
    for count in (10_000, 100_000):
        scan = {"scan": partial(read, image_folder(root, count), ReadOptions())}
        yield [f"scanning {count:,} files", f"{median_times(scan, 1)['scan']:.2f}", ""]
    fit = [*CKB, "fit", "--pictures=false", "--trainer.enable_progress_bar=false"]
    for count in (3_000, 30_000):
        path, features = root / "features.npz", np.random.rand(count, 2048).astype(np.float16)
        np.savez(path, features=features, labels=np.arange(count) % 31)
        data = [
            f"--data.source={path}",
            f"--data.target={path}",
            f"--trainer.default_root_dir={root}",
        ]
        yield row(f"`ckb fit`, {count:,} vectors a domain", [*fit, *data])
    small = image_folder(root, 100)
    lenet = [
        "--model.backbone=lenet",
        "--trainer.max_steps=9",
        f"--trainer.default_root_dir={root}/run",
    ]
    process_cost([*fit, *lenet, f"--data.source={small}", f"--data.target={small}"])
    predict = [
        *CKB,
        "predict",
        f"--ckpt_path={root}/run/version_0/last.ckpt",
        f"--output={root}/out.csv",
    ]
    for count in (2_000, 20_000):
        yield row(
            f"`ckb predict`, {count:,} images",
            [*predict, f"--data.target={image_folder(root, count)}"],
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        stream_metric(int(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            print_table(["work", "seconds", "peak MB"], rows(Path(folder)))
