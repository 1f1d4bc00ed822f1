"""Writes this version's folder in ``released``. Run it once, as ``python -m tests.pin``."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning_utilities import apply_to_collection

from ckb_lightning import AdaptiveRegressor, __version__
from tests import surface
from tests.examples import examples, shows_output
from tests.helpers import ROOT, blobs, ckb, fit_command

RUNS = {"recommended": [], "rsda": ["--config", "method/rsda"]}
#: The command of the stored benchmark, without its seeds.
BENCHMARK = (
    *("benchmark", "--tasks", "source.csv:target.csv", "--output", "benchmark"),
    *("--methods", "hard=ckb --model.hard_labels true", "--trainer.max_steps", 10),
)


def pin_examples(folder):
    """Store each page's examples, after the steps of ``start-table.md`` if it continues those."""
    first = examples(ROOT / "docs/start-table.md")
    folder.mkdir()
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        blocks = examples(page)
        blocks = first[:2] + blocks if shows_output(page) and blocks != first else blocks
        if blocks:
            text = "\n".join(f"```{language}\n{code}```\n" for language, code in blocks)
            (folder / f"{page.name}.txt").write_text(text, encoding="utf-8")


def relative(text):
    """Return a text without the working folder in its paths."""
    return text.replace(f"{Path.cwd()}/", "")


def pin_formats(folder):
    """Fit each of ``RUNS`` to a small table, and store a file of every format in ``folder``."""
    for name, count, shift in (("source", 150, 0.0), ("target", 120, 1.0), ("later", 90, 4.0)):
        features, labels = blobs(count, shift)
        table = pd.DataFrame(features.round(3)).add_prefix("x").assign(label=labels)
        table["town"] = np.random.default_rng(count).choice(["Oslo", "Köln"], count)
        table["day"] = pd.date_range("2024-01-01", periods=count)
        table.loc[::9, "x0"] = np.nan
        table.to_csv(f"{name}.csv", index=False)
        shutil.copy(f"{name}.csv", folder)
    saving = "{class_path: ModelCheckpoint, init_args: {every_n_train_steps: 27, filename: middle}}"
    for name, flags in RUNS.items():
        run = fit_command(
            "source.csv", "target.csv", *flags, "--trainer.callbacks+", saving, steps=40
        )
        ckb("export", "--ckpt_path", run / "last.ckpt", "--output", run / "model.onnx")
        later = "--data.target", "later.csv"
        ckb("monitor", "--ckpt_path", run / "last.ckpt", *later, "--output", run)
        (folder / name).mkdir()
        kept = ["last.ckpt", "predictions.csv", "model.onnx", "model.json"]
        if name != "recommended":  # On a table, that method adapts in one pass, with no middle.
            kept.append("checkpoints/middle.ckpt")
        for file in kept:
            shutil.copy(run / file, folder / name)
        for path in (folder / name).glob("*.ckpt"):
            torch.save(apply_to_collection(torch.load(path), str, relative), path)
        for file in ("config.yaml", "summary.json", "monitor.json"):
            text = relative((run / file).read_text("utf-8"))
            (folder / name / file).write_text(text, encoding="utf-8")


def pin_benchmark(folder):
    """Store a benchmark's folder, with one run on the table of ``pin_formats``."""
    ckb(*BENCHMARK, "--seeds", 0)
    for path in Path("benchmark").rglob("*.*"):
        if path.is_file():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(relative(path.read_text("utf-8")), encoding="utf-8")


def pin_estimator(folder):
    """Store what ``Predictor.save`` writes of a regressor, and its predictions with intervals."""
    source, target = pd.read_csv("source.csv"), pd.read_csv("target.csv")
    labels = source.pop("x1")
    model = AdaptiveRegressor(random_state=0).fit(source, labels, X_target=target[source.columns])
    model.predictor_.save(folder / "estimator.ckpt")
    data = "--data.target", "target.csv", "--data.exclude_columns", "x1", "--interval", 0.9
    ckb("predict", "--ckpt_path", folder / "estimator.ckpt", *data, "--output", "estimator.csv")
    shutil.copy("estimator.csv", folder)


if __name__ == "__main__":
    release = ROOT / "tests/released" / __version__
    release.mkdir()
    (release / "surface.json").write_text(json.dumps(surface.surface(), indent=0) + "\n")
    pin_examples(release / "examples")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        pin_formats(release)
        pin_benchmark(release)
        pin_estimator(release)
