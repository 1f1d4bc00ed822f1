"""Runs the ``sh`` and ``python`` examples of a page in order, and checks any ``output``."""

import contextlib
import io
import logging
import re
import shlex
import shutil
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest

import ckb_lightning.model_adaptation  # noqa: F401  It must see the real Trainer class.
from ckb_lightning import from_config
from tests.helpers import TINY_IMAGES, blobs, ckb, forget_module

#: The length of a fit on a page that shows no output.
SHORT_STEPS = 4
#: The length of a fit on a page that shows its output. Further steps change little there.
LONG_STEPS = 100
#: The rows of each domain in a permutation test. No distance that a page shows depends on it.
PERMUTATION_TEST_SIZE = 100

_BLOCK = re.compile(r"```(sh|python|yaml|output)\n(.*?)```", re.DOTALL)
#: A block whose first line is such a comment is a file for the reader to save.
_FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")
_NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?%?"


def examples(page):
    """Return the language and text of each ``sh``, ``python``, ``yaml`` or ``output`` block."""
    return _BLOCK.findall(page.read_text(encoding="utf-8"))


def shows_output(page):
    """Return whether a page has an ``output`` block, which its examples must reproduce."""
    return any(language == "output" for language, _ in examples(page))


def page_parameter(page):
    """Return a page as a test's parameter, which trains in full if the page shows figures."""
    if shows_output(page):
        return pytest.param(page, marks=pytest.mark.full_training)
    return page


def write_inputs(vectors, images):
    """Write a tiny version of every file that the examples name, into the working folder."""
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
    """Run a page's examples with shortened fits, check their output, and return how many ran."""
    checks_output = shows_output(page)
    namespace = {"__name__": "example"}
    printed = io.StringIO()
    count = 0
    for language, code in examples(page):
        if language == "output":
            check_output(code, printed.getvalue())
            continue
        if file_name := _FILE_NAME.match(code):
            Path(file_name[1]).write_text(code, "utf-8")
            forget_module(Path(file_name[1]).stem)  # Another test may have had one of that name.
            continue
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed):
            if language == "python":
                _run_python(code, namespace, monkeypatch)
                count += 1
            else:
                for args in _ckb_commands(code):
                    _run_command(args, checks_output)
                    count += 1
    return count


def check_output(shown, printed):
    """Assert that each line of an ``output`` block was printed, with its numbers near.

    Runs of spaces count as one, and ``...`` stands for any text.
    """
    single_spaced = re.sub(" +", " ", printed)
    for line in map(str.strip, shown.splitlines()):
        if line in ("", "..."):
            continue
        numbers = re.findall(_NUMBER, line)
        matches = re.finditer(_line_pattern(line), single_spaced, re.MULTILINE)
        is_printed = any(all(map(_is_near, numbers, match.groups())) for match in matches)
        assert is_printed, f"{line}\n{printed}"


def shorten_trainers(patch):
    """Make every ``lightning.Trainer`` that an example builds take ten steps, on one device."""
    trainer_class = lightning.Trainer

    def short_trainer(**settings):
        return trainer_class(**settings | {"max_steps": 10, "devices": 1})

    patch.setattr(lightning, "Trainer", short_trainer)


@contextlib.contextmanager
def restored_lightning_log_level():
    """Undo any change that an example makes to the level of Lightning's logger."""
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    try:
        yield
    finally:
        logger.setLevel(level)


def _line_pattern(line):
    """Return a regular expression for a line of output, with a group for each of its numbers."""
    texts = re.split(_NUMBER, re.sub(" +", " ", line))
    pattern = f"({_NUMBER})".join(map(re.escape, texts))
    return "^ ?" + pattern.replace(re.escape("..."), ".*")


def _is_near(shown, printed):
    """Return whether a printed number is within a tenth of the shown one, or five points of %."""
    expected = _as_float(shown)
    difference = abs(_as_float(printed) - expected)
    if "%" in shown:
        return difference <= 5
    return difference <= 0.1 * abs(expected)


def _as_float(number):
    return float(number.strip("%").replace(",", ""))


def _run_python(code, namespace, monkeypatch):
    """Run a ``python`` block, in which a ``Trainer`` and ``from_config`` take only a few steps."""

    def short_run(*configs, **settings):
        return from_config(*configs, **settings | {"trainer": {"max_steps": SHORT_STEPS}})

    with monkeypatch.context() as patch:
        shorten_trainers(patch)
        patch.setattr("ckb_lightning.from_config", short_run)
        exec(code, namespace)


def _ckb_commands(script):
    """Yield the arguments of each ``ckb`` command in an ``sh`` block."""
    for line in script.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["ckb"]:
            yield words[1:]


def _run_command(args, checks_output):
    ckb(*args, *_flags_for_speed(args, checks_output))
    if args[0] == "suggest" and not checks_output:
        _fill_in_labels(args[-1])


def _flags_for_speed(args, checks_output):
    """Return the flags that make a page's command quick, to go after its own."""
    command = args[0]
    if command == "compare":
        return ["--test_size", PERMUTATION_TEST_SIZE]
    if command not in ("fit", "benchmark"):
        return []
    flags = ["--pictures", "false", "--trainer.accelerator", "cpu"]
    if "labelled" in args or "labelled:unlabelled" in args:  # The folders of images.
        flags += TINY_IMAGES
    if "study.yaml" in args:  # Its epochs would be longer than the shortened fit.
        flags += ["--data.steps_per_epoch", SHORT_STEPS]
    if "labelled:unlabelled" in args:
        flags += ["--seeds", 0]
    if "open_set" in args and checks_output:  # Its unknown rows take the whole run to learn.
        return flags
    if checks_output and command == "fit":
        return [*flags, "--trainer.max_steps", LONG_STEPS]
    return [*flags, "--trainer.max_steps", SHORT_STEPS]


def _fill_in_labels(path):
    """Label the rows that ``ckb suggest`` wrote, as the page's reader would."""
    target = np.load("target.npz")
    table = pd.read_csv(path)
    class_indices = target["labels"][table["item"]]
    table["label"] = target["classes"][class_indices]
    table.to_csv(path, index=False)
