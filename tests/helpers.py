"""Small data sets and runs that several tests share."""

import csv
import importlib
import json
import shutil
import sys
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from ckb_lightning import CKBClassifier, SelfTraining, from_config
from ckb_lightning.cli import main

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/released"
PAPER = "--config", "method/ckb_mmd"
RECOMMENDED = {"losses": {}, "self_training": SelfTraining()}
TINY_IMAGES = [
    *("--model.backbone", "test_resnet", "--model.pretrained", "false"),
    *("--model.bottleneck", "[16]", "--model.lr", "0.003"),
    *("--data.image_size", "32", "--data.batch_size", "8"),
]


def blobs(count, shift=0.0, classes=3, width=6):
    """Return float32 features and labels of well separated classes, all moved by ``shift``."""
    labels = np.arange(count) % classes
    noise = np.random.default_rng(count).normal(size=(count, width))
    return (noise + 5 * np.eye(width)[labels] + shift).astype(np.float32), labels


def clusters(counts, seed, offset=0.0, spread=0.5):
    """Return tensors of 24 features and of labels, with ``counts`` rows of each Gaussian class.

    The ``offset`` moves every class in the same direction, as a new sensor would.
    """
    centres, direction = torch.randn(11, 24, generator=torch.Generator().manual_seed(0)).split(10)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), 24, generator=torch.Generator().manual_seed(seed + 1))
    return centres[labels] + spread * noise + offset * direction, labels


def dataset(count, shift=0.0, **options):
    """Return ``blobs`` as a ``TensorDataset``."""
    return TensorDataset(*map(torch.from_numpy, blobs(count, shift, **options)))


def save(name, inputs, labels):
    """Write inputs and labels as a CSV or an NPZ file, by its name, and return that name."""
    if name.endswith(".csv"):
        table = pd.DataFrame(np.asarray(inputs)).add_prefix("x")
        table.assign(label=np.asarray(labels)).to_csv(name, index=False)
    else:
        np.savez(name, features=inputs, labels=labels)
    return name


def write_images(folder, per_class, seed=0, classes=("blue", "green", "red"), size=20):
    """Write a folder of noisy images for each class. The first three classes differ in colour."""
    rng = np.random.default_rng(seed)
    for number, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = rng.integers(0, 100, (size, size, 3), dtype=np.uint8)
            pixels[..., 2 - number % 3] += 150
            Image.fromarray(pixels).save(folder / name / f"{name}_{index}.png")


def small_model(cls=CKBClassifier, **settings):
    """Return a seeded model with no backbone and one narrow layer, which learns in a few steps."""
    torch.manual_seed(0)
    return cls(**{"backbone": None, "bottleneck": [16], "lr": 0.01, "warmup": 0.2} | settings)


def trainer(steps=10, **settings):
    """Return a Trainer on the CPU that prints, logs and saves nothing."""
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    defaults = {"max_steps": steps, "accelerator": "cpu", "num_sanity_val_steps": 0}
    return lightning.Trainer(**dict.fromkeys(quiet, False) | defaults | settings)


def fitted(model, data, steps=10, **settings):
    """Train a model with ``trainer``, and return the model."""
    trainer(steps, **settings).fit(model, data)
    return model


def accuracy(model, data):
    """Return a model's accuracy on a DataModule's target."""
    return trainer().test(model, data, verbose=False)[0]["test/accuracy"]


def ckb(*args):
    """Run a ``ckb`` command in this process. Its arguments may be paths and numbers."""
    main([str(arg) for arg in args])


def fit_args(source, target, *extra, root="runs", steps=6):
    """Return the arguments of a short, quiet ``ckb fit`` of a tiny network. ``extra`` goes last."""
    vectors = ["--data.batch_size", "16"]
    if any("method/" in str(arg) and "recommended" not in str(arg) for arg in extra):
        vectors += ["--model.bottleneck", "[16]", "--model.lr", "0.01"]
    listed = Path(source).is_dir() or Path(source).suffix == ".txt"
    return [
        *("fit", "--data.source", source, "--data.target", target),
        *(TINY_IMAGES if listed else vectors),
        *("--trainer.max_steps", steps, "--trainer.default_root_dir", root, "--pictures", "false"),
        *("--trainer.accelerator", "cpu", "--trainer.enable_progress_bar", "false", *extra),
    ]


def fit_command(source, target, *extra, root="runs", steps=6):
    """Run ``ckb fit`` on a tiny network, and return the run's folder."""
    ckb(*fit_args(source, target, *extra, root=root, steps=steps))
    return max(Path(root).glob("version_*"), key=lambda path: int(path.name[8:])).resolve()


def refusal(capsys, *args):
    """Return the message with which the command line refuses ``args``."""
    capsys.readouterr()
    try:
        ckb(*args)
    except SystemExit as stop:
        message = capsys.readouterr().err
        assert stop.code not in (0, None)
        assert "Traceback" not in message
        return message
    raise AssertionError("The command was not refused.")


def forget_module(name):
    """Have the next import read a module's file afresh, as a new process would."""
    sys.modules.pop(name, None)
    shutil.rmtree("__pycache__", ignore_errors=True)
    importlib.invalidate_caches()


def rows(path):
    """Return a CSV file's rows as dicts of text."""
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary(run):
    """Return the contents of ``summary.json`` in a run's folder."""
    return json.loads((run / "summary.json").read_text())


def messages(run_summary):
    """Return the message of each of a summary's issues."""
    return [issue["message"] for issue in run_summary["issues"]]


def column(path, name="prediction"):
    """Return a CSV file's column as a list of text."""
    return [row[name] for row in rows(path)]


def weights(source):
    """Return the network's weights, from a model or from a run's folder."""
    is_run = isinstance(source, Path)
    state = torch.load(source / "last.ckpt")["state_dict"] if is_run else source.state_dict()
    return {name: value for name, value in state.items() if name.startswith("network.")}


def assert_same_weights(first, second, tolerance=0.0):
    """Assert that two models or runs have the same weights, by default to the last bit."""
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def quiet_run(*configs, trainer=(), **settings):
    """Return a short ``Run`` that prints no progress and draws nothing. It is not yet fitted."""
    trainer = {"max_steps": 10, "enable_progress_bar": False, "accelerator": "cpu"} | dict(trainer)
    return from_config(*configs, trainer=trainer, **{"pictures": False} | settings)


def quick_fit(source, target, *configs, **settings):
    """Return a ``quiet_run`` that has been fitted to two domains for 20 steps."""
    length = {"max_steps": 20} | settings.pop("trainer", {})
    run = quiet_run(*configs, source=source, target=target, trainer=length, **settings)
    return run.fit()


def confidences(path):
    """Return the confidence of each row in a file of predictions."""
    return np.array(column(path, "confidence"), float)
