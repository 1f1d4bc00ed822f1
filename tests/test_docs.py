"""Runs the ``sh`` and ``python`` examples of each page in order, with tiny data and short runs."""

import re
import runpy
import shlex
import shutil

import lightning
import numpy as np
import pandas as pd
import pytest

from ckb_lightning import from_config
from tests.helpers import ROOT, TINY_IMAGES, blobs, ckb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = ["--trainer.max_steps", "4", "--pictures", "false", "--trainer.accelerator", "cpu"]


def short_run(*configs, **settings):
    return from_config(*configs, **settings | {"trainer": {"max_steps": 4}, "pictures": False})


def examples(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, vectors, images, monkeypatch):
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
    trainer, names, ran = lightning.Trainer, {"__name__": "example"}, 0
    for language, code in examples(page):
        if language == "python":
            with monkeypatch.context() as patch:
                patch.setattr(lightning, "Trainer", lambda **_: trainer(max_steps=4, devices=1))
                patch.setattr("ckb_lightning.from_config", short_run)
                exec(code, names)
            ran += 1
            continue
        for args in (
            shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()
        ):
            if args[:1] == ["ckb"]:
                trains = args[1] in ("fit", "benchmark")
                ckb(*args[1:], *SHORT * trains, *TINY_IMAGES * (trains and "labelled" in args))
                ran += 1
                if args[1] == "suggest":  # As the reader would.
                    truth, table = np.load("target.npz"), pd.read_csv(args[-1])
                    table["label"] = truth["classes"][truth["labels"][table["item"]]]
                    table.to_csv(args[-1], index=False)
    assert ran


def test_the_api_reference_is_that_of_the_docstrings():
    written = runpy.run_path(str(ROOT / "docs/make_api.py"))["reference"]()
    assert written == (ROOT / "docs/api.md").read_text("utf-8"), "Run 'make docs'."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
