"""The paper's benchmarks on small trees with the real layouts, and ``ckb benchmark``."""

import bz2
import contextlib
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import wandb

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.cli.training_commands import run_command
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.runs.results import markdown_table
from tests.helpers import TINY_IMAGES, blobs, ckb, refusal, rows, write_images


def folders(count, *domains):
    for seed, domain in enumerate(domains):
        write_images(
            Path("data", domain), 1, seed, classes=[f"class_{n}" for n in range(count)], size=8
        )


def imageclef(pattern):
    for name in "ci":
        write_images(Path("data"), 12, ord(name), classes=[name], size=8)
        for path in Path("data", name).iterdir():
            path.rename(path.with_suffix(".JPEG"))
        Path("data", pattern.format(name)).parent.mkdir(exist_ok=True)
        lines = [f"/data/image-clef/{name}/{name}_{n}.JPEG {n}\r\n" for n in range(12)]
        Path("data", pattern.format(name)).write_text("".join(lines))


def surf():
    Path("data").mkdir()
    for name in ("Caltech10_SURF_L10", "webcam_decaf"):
        scipy.io.savemat(
            f"data/{name}.mat", {"fts": len(name) * np.eye(10), "labels": np.arange(1, 11)}
        )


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


@pytest.mark.parametrize(("name", "source", "target", "classes", "make"), LAYOUTS)
def test_configs_run_on_real_layouts(name, source, target, classes, make):
    make()
    args = ["--config", f"benchmark/{name}", "--data.root", "data", "--pictures", "false"]
    args += ["--data.source", source, "--data.target", target, "--trainer.max_steps", "3"]
    tiny = ["--config", "features", "--trainer.max_steps", "3"] if make is surf else TINY_IMAGES
    with pytest.warns(InputWarning, match="will not compare with published"):
        program = run_command("fit", [*args, *tiny])
    assert len(program.model.classes) == classes and "test/accuracy" in program.summary["scores"]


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


def test_benchmark_survives_a_failure_and_resumes(vectors, capsys):
    shutil.copy(vectors / "source.npz", "a.npz")
    shutil.copy(vectors / "target.npz", "b.npz")
    args = ["benchmark", "--tasks", "a.npz:c.npz", "a.npz:b.npz", "--methods", "ckb"]
    args += ["--seeds", 0, "--lambdas", 0.1, 1, "--trainer.max_steps", 8, "--output", "out"]
    assert "2 of 4 runs failed" in refusal(capsys, *args)
    assert sorted(row["status"] for row in rows("out/runs.csv")) == ["failed"] * 2 + ["ok"] * 2
    np.savez("c.npz", features=blobs(40)[0])
    ckb(*args)
    assert [row["status"] for row in rows("out/runs.csv")] == ["ok"] * 4
    assert len(list(Path("out").rglob("summary.json"))) == 4
    assert "ckb, label-free choice" in Path("out/table.md").read_text()
    assert "other settings (model.lr)" in refusal(capsys, *args, "--model.lr", 0.1)


def test_an_interrupted_run_continues_and_wandb_groups_runs(vectors, monkeypatch):
    groups, finish = [], wandb.Run.finish

    def interrupt_once(run, **options):
        groups.append(run.group)
        finish(run, **options)
        if len(groups) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(wandb.Run, "finish", interrupt_once)
    data = "--data.source", vectors / "source.npz", "--data.target", vectors / "target.npz"
    args = "benchmark", *data, "--methods", "mcc", "--seeds", 0, "--trainer.max_steps", 8
    for expected in ([], ["ok"]):
        with pytest.raises(SystemExit) if not expected else contextlib.nullcontext():
            ckb(*args, "--config", "wandb", "--output", "study")
        assert [
            json.loads(p.read_text())["status"] for p in Path().rglob("result.json")
        ] == expected
    assert groups == ["study", "study"]


def test_table_gives_mean_deviation_and_the_label_free_choice():
    runs = pd.DataFrame(
        [
            {"source": "a", "target": "b", "method": "ckb", "alignment_weight": weight}
            | {"epsilon": None, "seed": seed, "test/accuracy": accuracy, "val/score": score}
            for weight, seed, accuracy, score in [
                (1, 0, 0.9, 0.5),
                (1, 1, 0.8, 0.5),
                (9, 0, 0.5, 0.6),
                (9, 1, None, None),
            ]
        ]
    )
    assert markdown_table(runs).splitlines()[2:5] == [
        "| ckb, label-free choice | 65.0 ± 21.2 |",
        "| ckb, λ 1 | 85.0 ± 7.1 |",
        "| ckb, λ 9 | 50.0 (1 of 2 seeds) |",
    ]
