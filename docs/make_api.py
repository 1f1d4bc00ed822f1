"""Writes api.md from the docstrings of the public modules. Run it as ``make docs``.

A docstring marks a formula as GitHub does: ``$...$`` in a line, or ``$$`` above and below it. So
that it reads well in ``help()``, the formula may have plain symbols and words in place of TeX's
commands, as in ``$‖K_ts‖² / √(nm)$``. ``as_tex`` has the rules.
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import ckb_lightning
from ckb_lightning.losses import LossTerm
from ckb_lightning.prediction.predictions import Predictions
from ckb_lightning.runs.run import Run

#: The modules that follow the package's own names.
SUBMODULES = [
    "losses",
    "functional",
    "kernels",
    "metrics",
    "comparison",
    "callbacks",
    "export",
    "advice",
    "labelling",
]

#: The package's own names come in the order of the introduction. Any others follow them.
FIRST_NAMES = [
    "CKBClassifier",
    "CKBRegressor",
    "PairedDataModule",
    "CKBLoss",
    "ConditionalKernelBures",
    "GaussianKernel",
    "LinearKernel",
    "adapt_model",
    "SelfTraining",
    "Teacher",
    "AdaptiveClassifier",
    "AdaptiveRegressor",
    "from_config",
    "Run",
    "Predictor",
    "Predictions",
    "monitor",
]

#: The members that users call or override. The rest are hooks, or serve the package itself.
MEMBERS = {
    "CKBClassifier": "predict compute_loss load_from_checkpoint start_from from_classifier "
    "predictor classes",
    "PairedDataModule": "schema",
    "CKBLoss": "forward",
    "ConditionalKernelBures": "update compute",
    "SelfTraining": "loss estimate",
    "Teacher": "batches loss estimate state_dict load_state_dict",
    "AdaptiveClassifier": "fit predict predict_proba unknown_score diagnose",
    "AdaptiveRegressor": "fit predict predict_interval diagnose",
    "Run": "fit validate test suggest predict monitor",
    "Predictor": "load save predict diagnose decide_by interval_rule classes "
    "load_pickled_estimator",
    "LossTerm": "setup forward",
    "Labeller": "assign",
    "Kernel": "__call__",
    "Learner": "vote",
}

#: The members of ``CKBClassifier`` that ``CKBRegressor`` has too.
REGRESSOR_MEMBERS = ["predict", "compute_loss", "load_from_checkpoint", "start_from", "predictor"]

#: Users do not construct these classes, so they are shown with no signature.
NOT_CONSTRUCTED = ("Run", "Learner", "Predictions", "Predictor")

INTRODUCTION = """These are the public names. Most programs need only a few:

| Way in | To | Use |
| --- | --- | --- |
| [The paper's module](module.md) | Train it with your own Trainer | [CKBClassifier](#ckbclassifier), [CKBRegressor](#ckbregressor), [PairedDataModule](#paireddatamodule) |
| | Use the distance alone | [CKBLoss](#ckbloss), [ConditionalKernelBures](#conditionalkernelbures), [the functions](#ckb_lightningfunctional) |
| | Write a method | [LossTerm](#lossterm), [Labeller](#labeller), [Kernel](#kernel) |
| [Your own model](own-network.md) | Adapt it in one call | [adapt_model](#adapt_model) |
| | Adapt it in your own loop | [SelfTraining](#selftraining), [Teacher](#teacher) |
| [Your own files](python.md) | Fit like scikit-learn | [AdaptiveClassifier](#adaptiveclassifier), [AdaptiveRegressor](#adaptiveregressor) |
| | Do what the command line does | [from_config](#from_config), [Run](#run), [monitor](#monitor), [export](#export) |
| | Store a model, and predict with it | [Predictor](#predictor) |
| | Add a learner to the ensemble | [Learner](#learner) |"""  # noqa: E501

#: The label of each kind of section in a docstring, in the order in which they are shown.
LABELS = {
    "Args": "Arguments",
    "Attributes": "Attributes",
    "Returns": "Returns",
    "Yields": "Yields",
    "Raises": "Raises",
    "Example": "Example",
}

#: A docstring's section, such as "Args:", with the indented and blank lines below it.
SECTION = re.compile(rf"^({'|'.join(LABELS)}):\n((?: {{4}}.*\n|\n)+)", re.MULTILINE)
#: A prompt of ``doctest``, with every line up to the next blank one.
DOCTEST = re.compile(r"^>>> .*\n(?:.+\n)*", re.MULTILINE)
#: Code or a formula. Code comes first, so that a dollar sign in it stays text.
CODE_OR_FORMULA = re.compile(r"``(?P<code>.+?)``|(?P<mark>\$\$?)(?P<formula>.+?)(?P=mark)", re.S)

#: TeX for the symbols that it lacks, or that GitHub would take for Markdown.
TEX_SYMBOLS = {
    "ᵀ": r"^\top ",
    "⁻¹": "^{-1}",
    "²": "^2",
    "½": "{1/2}",
    "‖": r"\Vert ",
    "⟨": r"\langle ",
    "⟩": r"\rangle ",
    "·": r"\cdot ",
    "*": r"\ast ",
    "ε": r"\varepsilon ",
    "μ": r"\mu ",
    "Σ": r"\Sigma ",
}

#: A longer signature gets a line for each argument.
SIGNATURE_WIDTH = 80


def reference() -> str:
    """Return the text of ``api.md``."""
    parts = ["# API reference", INTRODUCTION]
    listed: set[str] = set()
    submodules = [import_module(f"ckb_lightning.{name}") for name in SUBMODULES]
    for module in (ckb_lightning, *submodules):
        parts.append(f"## {module.__name__}")
        parts.extend(docstring_as_markdown(inspect.getdoc(module) or ""))

        values = public_values(module)
        parts.append("**Contents:** " + ", ".join(link(name) for name in values))
        for name, value in values.items():
            if name not in listed:
                parts.extend(entry(name, value))
        listed.update(values)
    return link_names("\n\n".join(parts)) + "\n"


def public_values(module: ModuleType) -> dict[str, Any]:
    """Return a module's public classes and functions by name, in the order to show them in."""
    values = {name: getattr(module, name) for name in module.__all__}
    if module is ckb_lightning:
        values |= {"Run": Run, "Predictions": Predictions}
        values = {name: values[name] for name in FIRST_NAMES} | values
    return {name: value for name, value in values.items() if is_ours(value)}


def is_ours(value: Any) -> bool:
    """Return whether this package defines a class or a function."""
    return getattr(value, "__module__", "").startswith("ckb_lightning")


def entry(name: str, value: Any) -> Iterator[str]:
    """Yield the paragraphs about a class with its members, a function or a property."""
    level = "####" if "." in name else "###"
    title = name.replace("__", r"\_\_")
    yield f"{level} {title}"

    if isinstance(value, property):
        yield "*A property.*"
    elif name not in NOT_CONSTRUCTED and not is_exception(value):
        yield f"```py\n{signature(name, value)}\n```"

    yield from docstring_as_markdown(full_docstring(name, value))
    for member in MEMBERS.get(name, "").split():
        yield from entry(f"{name}.{member}", getattr(value, member))


def is_exception(value: Any) -> bool:
    """Return whether a value is a class of errors."""
    return inspect.isclass(value) and issubclass(value, Exception)


def full_docstring(name: str, value: Any) -> str:
    """Return a value's docstring, with what a class's constructor and bases add to it."""
    parts = [inspect.cleandoc(value.__doc__ or "")]
    if not inspect.isclass(value):
        return parts[0]

    if name == "CKBRegressor":
        links = [link(f"CKBClassifier.{member}", member) for member in REGRESSOR_MEMBERS]
        parts.append(f"It shares these members with ``CKBClassifier``: {', '.join(links)}.")
    elif value.__init__ is LossTerm.__init__ and "Args:" not in parts[0]:
        parts.append("Args:\n    weight: As in ``LossTerm``.\n    start: As in ``LossTerm``.")

    if is_ours(value.__init__):
        constructor = inspect.cleandoc(value.__init__.__doc__ or "")
        _summary, _, details = constructor.partition("\n\n")
        parts.append(details)
    return "\n\n".join(parts)


def signature(name: str, value: Any) -> str:
    """Return how a class or a function is called, with its defaults and without its types."""
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.name != "self":
            default = shown_default(value, parameter)
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    if [parameter.name for parameter in parameters] == ["args", "kwargs"]:
        return f"{name}()"  # This is the constructor of nn.Module, which refuses any argument.

    arguments = str(inspect.Signature(parameters)).replace("'", '"')
    if len(name + arguments) <= SIGNATURE_WIDTH:
        return name + arguments
    # The commas within a default, such as (1024, 512), are followed by no name.
    lines = re.split(r", (?=[A-Za-z_*])", arguments[1:-1])
    return "\n".join([f"{name}(", *(f"    {line}," for line in lines), ")"])


class Ratio(Fraction):
    """A fraction that is shown as it would be typed, such as ``1 / 30``."""

    def __repr__(self) -> str:
        return f"{self.numerator} / {self.denominator}"


def shown_default(owner: Any, parameter: inspect.Parameter) -> Any:
    """Return a parameter's default, in a form that a reader could type."""
    default = parameter.default
    if isinstance(default, float) and default != round(default, 10):
        return Ratio(Fraction(default).limit_denominator())
    if dataclasses.is_dataclass(owner):
        for field in dataclasses.fields(owner):
            if field.name == parameter.name and callable(field.default_factory):
                return field.default_factory()
    return default


def docstring_as_markdown(docstring: str) -> Iterator[str]:
    """Yield a Google-style docstring's prose, and then each of its sections under a label."""
    text = CODE_OR_FORMULA.sub(code_or_formula_as_markdown, docstring) + "\n"
    prose = SECTION.sub("", text).strip()
    yield re.sub(r"\n{3,}", "\n\n", prose)

    bodies = dict(SECTION.findall(text))
    for title, label in LABELS.items():
        if title in bodies:
            yield f"**{label}**"
            yield section_as_markdown(title, textwrap.dedent(bodies[title]))


def section_as_markdown(title: str, body: str) -> str:
    """Return a section's body as an example, as a paragraph, or as a list of names."""
    if title == "Example":
        return DOCTEST.sub(r"```pycon\n\g<0>```\n", body).strip()
    if title in ("Returns", "Yields"):
        return " ".join(body.split())
    one_line_each = re.sub(r"\n +", " ", body.strip())
    return re.sub(r"^(\*{0,2}\w+):", r"- `\1`:", one_line_each, flags=re.MULTILINE)


def code_or_formula_as_markdown(match: re.Match[str]) -> str:
    """Return a match of ``CODE_OR_FORMULA`` as GitHub reads it."""
    if match["code"]:
        return f"`{match['code']}`"
    tex = as_tex(match["formula"])
    if match["mark"] == "$$":
        return f"$$\n{tex}\n$$"
    return f"${tex}$"


def as_tex(formula: str) -> str:
    """Return a docstring's formula as one line of TeX. Any TeX that it already has is kept."""
    # A name, which is "tr" or any three letters or more, is set upright.
    tex = re.sub(r"(?<![\\{\w])(tr|[a-z]{3,})\b", r"\\mathop{\\mathrm{\1}}", formula)
    # A subscript or a superscript takes all the letters that follow it.
    tex = re.sub(r"([_^])([a-z]{2,})", r"\1{\2}", tex)
    # A root covers the brackets that follow it, which may hold one further pair.
    tex = re.sub(r"√\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}", tex)
    for symbol, command in TEX_SYMBOLS.items():
        tex = tex.replace(symbol, command)
    # GitHub may take an underscore that follows a space for the start of italics.
    return " ".join(tex.split()).replace(" _", "_")


def link(name: str, text: str | None = None) -> str:
    """Return a link to the entry of that name."""
    anchor = name.replace(".", "").lower()
    return f"[`{text or name}`](#{anchor})"


def link_names(page: str) -> str:
    """Link each mention of a class, or of a dotted name such as ``functional.mmd``, to its entry.

    A bare name in lower case stays as it is, since ``label`` or ``loss`` may be an argument.
    """
    entries = re.findall(r"^###+ ([\w.]+)$", page, re.MULTILINE)
    for name in entries:
        if name[0].isupper():
            page = re.sub(rf"(?<!\[)`{re.escape(name)}`", link(name), page)
        for module in SUBMODULES:
            page = page.replace(f" `{module}.{name}`", " " + link(name, f"{module}.{name}"))
    return page


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
