"""Runs the ``sh`` and ``python`` examples of a page in order, with tiny data and short runs."""

import re
import shlex
import shutil

import lightning
import numpy as np
import pandas as pd

from ckb_lightning import from_config
from tests.helpers import TINY_IMAGES, blobs, ckb

SHORT = ["--trainer.max_steps", "4", "--pictures", "false", "--trainer.accelerator", "cpu"]


def examples(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def short_run(*configs, **settings):
    return from_config(*configs, **settings | {"trainer": {"max_steps": 4}})


def write_inputs(vectors, images):
    shutil.copytree(vectors, ".", dirs_exist_ok=True)
    shutil.copy("source.npz", "other.npz")
    shutil.copytree(images / "source", "labelled")
    shutil.copytree(images / "target/red", "unlabelled")
    features, labels = blobs(40)
    for name in ("source.csv", "target.csv"):
        pd.DataFrame(features).assign(kind=labels).to_csv(name, index_label="id")
    with pd.ExcelWriter("shop.xlsx") as book:
        for sheet in ("2023", "2024"):
            pd.read_csv("source.csv").to_excel(book, sheet_name=sheet, index=False)
    for name in ("person1", "person2"):
        np.savez(name, features=features.reshape(-1, 2, 3), labels=labels)


def run_examples(page, monkeypatch):
    """Returns how many ran."""
    trainer, names, ran = lightning.Trainer, {"__name__": "example"}, 0

    def short_trainer(**settings):
        return trainer(**settings | {"max_steps": 10, "devices": 1})

    for language, code in examples(page):
        if language == "python":
            with monkeypatch.context() as patch:
                patch.setattr(lightning, "Trainer", short_trainer)
                patch.setattr("ckb_lightning.from_config", short_run)
                exec(code, names)
            ran += 1
            continue
        for line in code.replace("\\\n", "").splitlines():
            if (args := shlex.split(line, comments=True))[:1] == ["ckb"]:
                trains = args[1] in ("fit", "benchmark")
                ckb(*args[1:], *SHORT * trains, *TINY_IMAGES * (trains and "labelled" in args))
                ran += 1
                if args[1] == "suggest":  # As the reader would.
                    truth, table = np.load("target.npz"), pd.read_csv(args[-1])
                    table["label"] = truth["classes"][truth["labels"][table["item"]]]
                    table.to_csv(args[-1], index=False)
    return ran
