"""The paper's benchmarks, on small trees of files with the real layouts."""

import bz2
import struct
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.cli.training_commands import run_command
from ckb_lightning.core.errors import InputWarning
from tests.helpers import TINY_IMAGES, ckb, refusal, rows, write_images


def folders(count, *domains):
    """Write each domain below ``data``, as ``count`` class folders of one image."""
    for seed, domain in enumerate(domains):
        classes = [f"class_{number}" for number in range(count)]
        write_images(Path("data", domain), 1, seed, classes=classes, size=8)


def imageclef(pattern):
    """Write two domains as ImageCLEF has them, with list files that are named by ``pattern``."""
    for name in "ci":
        write_images(Path("data"), 12, ord(name), classes=[name], size=8)
        for path in Path("data", name).iterdir():
            path.rename(path.with_suffix(".JPEG"))
        Path("data", pattern.format(name)).parent.mkdir(exist_ok=True)
        lines = [f"/data/image-clef/{name}/{name}_{n}.JPEG {n}\r\n" for n in range(12)]
        Path("data", pattern.format(name)).write_text("".join(lines))


def surf():
    """Write two domains of Office-Caltech as MATLAB files of features."""
    Path("data").mkdir()
    for name in ("Caltech10_SURF_L10", "webcam_decaf"):
        arrays = {"fts": len(name) * np.eye(10), "labels": np.arange(1, 11)}
        scipy.io.savemat(f"data/{name}.mat", arrays)


LAYOUTS = [
    ("office31", "amazon", "webcam", 31, lambda: folders(31, "amazon/images", "webcam/images")),
    (
        "office31_refurbished",
        "a",
        "d",
        31,
        lambda: folders(31, "Modern-Office-31/amazon", "Modern-Office-31/dslr"),
    ),
    ("office_home", "Art", "real_world", 65, lambda: folders(65, "x/Art", "x/Real World")),
    ("office_home", "Real World", "clipart", 65, lambda: folders(65, "RealWorld", "Clipart")),
    ("imageclef", "c", "i", 12, lambda: imageclef("{}_list.txt")),
    ("imageclef", "i", "c", 12, lambda: imageclef("list/{}List.txt")),
    ("imageclef", "p", "c", 12, lambda: folders(12, "p", "c")),
    ("office10", "caltech", "dslr", 10, lambda: folders(10, "Caltech", "DSLR/images")),
    ("office10", "caltech", "webcam", 10, surf),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "source", "target", "classes", "make"), LAYOUTS)
def test_configs_run_on_real_layouts(name, source, target, classes, make):
    make()
    args = ["--config", f"benchmark/{name}", "--data.root", "data", "--pictures", "false"]
    args += ["--data.source", source, "--data.target", target, "--trainer.max_steps", "3"]
    tiny = ["--config", "features", "--trainer.max_steps", "3"] if make is surf else TINY_IMAGES
    with pytest.warns(InputWarning, match="will not compare with published"):
        program = run_command("fit", [*args, *tiny])
    assert len(program.model.classes) == classes
    assert "test/accuracy" in program.summary["scores"]


def test_digits_train_on_training_sets_and_score_the_test_set():
    Path("data/MNIST/raw").mkdir(parents=True)
    for prefix, usps, count in (("train", "usps.bz2", 30), ("t10k", "usps.t.bz2", 20)):
        images = struct.pack(">4I", 2051, count, 28, 28) + bytes(range(196)) * 4 * count
        Path(f"data/MNIST/raw/{prefix}-images-idx3-ubyte").write_bytes(images)
        labels = struct.pack(">2I", 2049, count) + bytes(n % 10 for n in range(count))
        Path(f"data/MNIST/raw/{prefix}-labels-idx1-ubyte").write_bytes(labels)
        pixels = " ".join(f"{n + 1}:{n / 128 - 1}" for n in range(256))
        text = "".join(f"{n % 10 + 1} {pixels}\n" for n in range(count))
        Path("data", usps).write_bytes(bz2.compress(text.encode()))
    task = "--tasks", "mnist:usps", "--methods", "ckb", "--seeds", 0, "--trainer.max_steps", 3
    ckb("benchmark", "--config", "benchmark/digits", "--data.root", "data", *task)
    assert len(rows(next(Path().rglob("predictions.csv")))) == 20
    assert "| ckb, published | 96.3 |" in Path("runs/benchmark/table.md").read_text()


def test_missing_and_wrong_data_are_explained(capsys):
    assert "hemanthdv.org" in refusal(capsys, "benchmark", "--config", "benchmark/office_home")
    with pytest.raises(InputError, match="download=True"):
        PairedDataModule("mnist", "usps", benchmark="digits", root="nothing").setup()
    folders(30, "amazon")
    with pytest.raises(InputError, match="30 classes, but Office-31 has 31"):
        PairedDataModule("amazon", "dslr", benchmark="office31", root="data").setup()
