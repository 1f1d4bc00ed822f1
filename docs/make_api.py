"""Writes api.md from the docstrings of the public modules. Run it as ``make docs``."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from ckb_lightning.prediction.predictions import Predictions
from ckb_lightning.runs.run import Run

MODULES = ("", ".callbacks", ".export", ".advice", ".labelling", ".comparison")
MODULES += (".functional", ".losses", ".metrics", ".kernels")
#: The members that users call. The rest are Lightning's hooks.
MEMBERS = {
    "AdaptiveClassifier": "fit predict predict_proba unknown_score diagnose",
    "AdaptiveRegressor": "fit predict diagnose",
    "Predictor": "load save predict diagnose classes decide_by load_pickled_estimator",
    "SelfTraining": "loss estimate",
    "Teacher": "batches loss estimate state_dict load_state_dict",
    "CKBClassifier": "classes predictor from_classifier start_from load_from_checkpoint predict "
    "compute_loss",
    "PairedDataModule": "schema",
    "Run": "fit validate test suggest predict monitor",
    "LossTerm": "setup forward",
    "Labeller": "assign",
    "Learner": "vote",
}


INTRODUCTION = """These are the public names. Most programs need only the first few:

| To | Use |
| --- | --- |
| Fit like scikit-learn | [AdaptiveClassifier](#adaptiveclassifier), [AdaptiveRegressor](#adaptiveregressor) |
| Store a model, and predict with it | [Predictor](#predictor) |
| Do what the command line does | [from_config](#from_config), [Run](#run), [monitor](#monitor), [export](#export) |
| Use your own Trainer | [CKBClassifier](#ckbclassifier), [CKBRegressor](#ckbregressor), [PairedDataModule](#paireddatamodule) |
| Adapt your own network | [adapt_model](#adapt_model), [SelfTraining](#selftraining), [Teacher](#teacher), [CKBLoss](#ckbloss) |
| Write a method | [LossTerm](#lossterm), [Labeller](#labeller), [Learner](#learner) |"""  # noqa: E501

#: A docstring's section, such as "Args:", with the indented lines below it.
SECTION = re.compile(r"(Args|Attributes|Raises|Returns|Yields):\n((?: {4}.*\n?)+)")


def signature(value: Any) -> str:
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def markdown(docstring: str) -> str:
    """Convert a Google-style docstring. Examples and formulas stay indented, as code."""
    text = SECTION.sub(section_as_markdown, docstring)
    text = text.replace("``", "`").replace("::\n", ":\n")
    return text.replace("Example:\n", "Example:\n\n")


def section_as_markdown(section: re.Match[str]) -> str:
    """Turn arguments and attributes into a list, and what is returned or raised into sentences."""
    title, body = section.groups()
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n"

    entries = re.sub(r"\n {8}", " ", body)
    if title == "Raises":
        return re.sub(r"^ {4}(\w+):", r"**Raises** `\1`:", entries, flags=re.MULTILINE)
    bullets = re.sub(r"^ {4}(\*{0,2}\w+):", r"- `\1`:", entries, flags=re.MULTILINE)
    if title == "Attributes":
        return f"Its attributes are:\n\n{bullets}"
    return bullets


def entry(name: str, value: Any, level: str) -> Iterator[str]:
    yield f"{level} {name}"
    if name not in ("Run", "Learner", "Predictions", "Predictor") and (call := signature(value)):
        yield f"`{name}{call}`"
    yield markdown(inspect.cleandoc(value.__doc__ or ""))
    if name in ("CKBClassifier", "PairedDataModule"):
        yield markdown(inspect.cleandoc(value.__init__.__doc__).partition("\n\n")[2])
    for member in MEMBERS.get(name, "").split():
        yield from entry(f"{name}.{member}", getattr(value, member), "####")


def reference() -> str:
    parts = ["# API reference", INTRODUCTION]
    seen: list[Any] = []
    for suffix in MODULES:
        module = import_module(f"ckb_lightning{suffix}")
        parts += [f"## {module.__name__}", markdown(inspect.cleandoc(module.__doc__ or ""))]
        values = {name: getattr(module, name) for name in module.__all__}
        values |= {} if suffix else {"Run": Run, "Predictions": Predictions}
        for name, value in values.items():
            if value not in seen and getattr(value, "__module__", "").startswith("ckb_lightning"):
                seen.append(value)
                parts += entry(name, value, "###")
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
