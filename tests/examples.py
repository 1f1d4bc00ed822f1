"""Runs the ``sh`` and ``python`` examples of a page in order, and checks any ``output``."""

import contextlib
import io
import re
import shlex
import shutil

import lightning
import numpy as np
import pandas as pd

from ckb_lightning import from_config
from tests.helpers import TINY_IMAGES, blobs, ckb

SHORT = ["--trainer.max_steps", "4", "--pictures", "false", "--trainer.accelerator", "cpu"]
#: For pages that show their output. On their tables, further steps change little.
LONG = ["--trainer.max_steps", "100", "--pictures", "false", "--trainer.accelerator", "cpu"]
_NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?%?"


def examples(page):
    return re.findall(
        r"```(sh|python|output)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL
    )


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


def shows_output(page):
    return any(language == "output" for language, _ in examples(page))


def is_near(shown, found):
    """Within a tenth, or five points of a share."""
    is_share = "%" in shown
    shown, found = (float(x.strip("%").replace(",", "")) for x in (shown, found))
    return abs(shown - found) <= (5 if is_share else 0.1 * abs(shown))


def check_output(shown, printed):
    for line in (x.strip() for x in shown.splitlines() if x.strip() not in ("", "...")):
        words = [re.escape(" ".join(re.split(" +", x))) for x in re.split(_NUMBER, line)]
        pattern = f"({_NUMBER})".join(words).replace(re.escape("..."), ".*")
        matches = re.finditer(f"^ ?{pattern}", re.sub(" +", " ", printed), re.MULTILINE)
        numbers = re.findall(_NUMBER, line)
        assert any(all(map(is_near, numbers, x.groups())) for x in matches), f"{line}\n{printed}"


def run_examples(page, monkeypatch):
    """Returns how many ran. A page that shows no output gets tiny data and short runs."""
    trainer, names, ran, checked = lightning.Trainer, {"__name__": "example"}, 0, shows_output(page)

    def short_trainer(**settings):
        return trainer(**settings | {"max_steps": 10, "devices": 1})

    printed = io.StringIO()
    for language, code in examples(page):
        if language == "output":
            check_output(code, printed.getvalue())
            continue
        with contextlib.redirect_stdout(printed := io.StringIO()), monkeypatch.context() as patch:
            if language == "python":
                patch.setattr(lightning, "Trainer", short_trainer)
                patch.setattr("ckb_lightning.from_config", short_run)
                exec(code, names)
                ran += 1
                continue
            for line in code.replace("\\\n", "").splitlines():
                if (args := shlex.split(line, comments=True))[:1] == ["ckb"]:
                    run_command(args[1:], checked)
                    ran += 1
    return ran


def run_command(args, checked):
    flags = (LONG if checked and args[0] == "fit" else SHORT) + TINY_IMAGES * ("labelled" in args)
    flags = flags[2:] if "open_set" in args else flags  # Its rows take the whole run to learn.
    ckb(*args, *flags * (args[0] in ("fit", "benchmark")))
    if args[0] == "suggest" and not checked:  # As the reader would.
        truth, table = np.load("target.npz"), pd.read_csv(args[-1])
        table["label"] = truth["classes"][truth["labels"][table["item"]]]
        table.to_csv(args[-1], index=False)
