"""The variants that a benchmark compares, as its command line names them.

A *method* is a YAML config that says how to adapt. A *variant* is one row of the benchmark's table:
a method, with any flags of its own and one value of each *varied* setting. These flags make four
variants, as ``--vary`` gives each of the two methods both rates::

    --methods ckb "hard=ckb --model.hard_labels true" --vary model.lr=0.001,0.01
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ckb_lightning.core.errors import InputError
from ckb_lightning.runs.lightning_forms import translate_flags
from ckb_lightning.runs.setting_keys import keys_of_flags
from ckb_lightning.storage.shipped_configs import find_config

#: The key of λ, the weight of the terms that align the domains. ``--lambdas`` varies it.
LAMBDA_KEY = "model.alignment_weight"
#: The key of ε, the CKB distance's regulariser. ``--epsilons`` varies it.
EPSILON_KEY = "model.epsilon"
#: The settings that go by a symbol in a variant's label.
_SYMBOLS = {LAMBDA_KEY: "λ", EPSILON_KEY: "ε"}
#: A variant with a name, which is written as NAME=METHOD and any flags.
_NAMED_VARIANT_PATTERN = r"(?P<name>[^=/\\]+)=(?P<definition>.*)"


@dataclass(frozen=True)
class Variant:
    """One row of a benchmark's table. Two variants are equal if they are the same row.

    Attributes:
        method: The name of a shipped method, such as ``"ckb"``, or the path of a config.
        name: What the user calls the variant, or "" if it goes by its method.
        varied: The key and the value, as text, of each varied setting. They are sorted by key.
        flags: The variant's own flags, which override those of the whole benchmark.
    """

    method: str
    name: str = ""
    varied: tuple[tuple[str, str], ...] = ()
    flags: tuple[str, ...] = field(default=(), compare=False)

    @property
    def config_file(self) -> Path:
        """The method's config, which is the user's file or else a shipped one."""
        if os.path.isfile(self.method):
            return find_config(self.method)
        return find_config(f"method/{self.method}")

    @property
    def all_flags(self) -> list[str]:
        """A flag for each varied setting, and then the variant's own, which override those."""
        varied_flags = [f"--{key}={value}" for key, value in self.varied]
        return [*varied_flags, *self.flags]

    @property
    def without_varied(self) -> "Variant":
        """The variant as ``--methods`` names it, before any setting is varied."""
        return Variant(self.method, self.name, flags=self.flags)


@dataclass(frozen=True)
class PlannedVariant:
    """A variant as it is defined now.

    Attributes:
        variant: The row of the table.
        args: The command line of its fits, without a task or a seed.
        settings: What that command line sets, by dotted names.
        key: The digest of those settings.
        files: The ``content_digest`` of each of the user's files that define it, by absolute path.
    """

    variant: Variant
    args: list[str]
    settings: dict[str, Any]
    key: str
    files: dict[str, str]


def parse_variants(texts: Sequence[str]) -> list[Variant]:
    """Return the variants that ``--methods`` names, each once.

    Raises:
        InputError: If a named variant has no method, or one name stands for two variants.

    Example:
        >>> parse_variants(["method/ckb", "slow=ckb --model.lr 1e-5"])[1]
        Variant(method='ckb', name='slow', varied=(), flags=('--model.lr', '1e-5'))
    """
    variants: list[Variant] = []
    for text in dict.fromkeys(texts):
        variant = _parse_variant(text)
        if variant.name and any(variant.name == earlier.name for earlier in variants):
            raise InputError(f"Two variants are called '{variant.name}'. Rename one.")
        if variant not in variants:
            variants.append(variant)
    return variants


def parse_grid(
    vary: Sequence[str], lambdas: Sequence[float], epsilons: Sequence[float]
) -> dict[str, list[str]]:
    """Return the values of each varied setting as text, by its key.

    Args:
        vary: Each setting as KEY=VALUE,VALUE.
        lambdas: The values of λ, if it is varied by its own flag.
        epsilons: The values of ε, if it is varied by its own flag.

    Raises:
        InputError: If a setting is not written that way, or is varied twice.

    Example:
        >>> parse_grid(["model.bottleneck=[64],[64,32]"], lambdas=[1.0], epsilons=[])
        {'model.bottleneck': ['[64]', '[64, 32]'], 'model.alignment_weight': ['1']}
    """
    entries = [_parse_varied_setting(text) for text in vary]
    for key, numbers in ((LAMBDA_KEY, lambdas), (EPSILON_KEY, epsilons)):
        if numbers:
            entries.append((key, [str(number) for number in numbers]))

    grid: dict[str, list[str]] = {}
    for key, values in entries:
        if key in grid:
            raise InputError(f"{key} is varied twice. Give all its values at once.")
        if key in _SYMBOLS:  # Both flags must spell a number alike, as it names a row.
            values = [number_text(value) for value in values]
        grid[key] = list(dict.fromkeys(values))
    return grid


def number_text(number: float | str) -> str:
    """Return the shortest text of a number, such as "1" for 1.0. Other text stays as it is."""
    try:
        return f"{float(number):.15g}"
    except ValueError:  # The parser will refuse it.
        return str(number)


def labels_of(variants: Iterable[Variant]) -> dict[Variant, str]:
    """Return a different label for each variant, such as "ckb, λ 0.1".

    A variant goes by its name, or else by its method's file without folder and suffix. If that
    would give two different ones the same label, their methods are spelt out.
    """
    variants = list(variants)
    bases = {variant.without_varied for variant in variants}
    short_names = [base.name or Path(base.method).stem for base in bases]

    labels = {}
    for variant in variants:
        name = variant.name or Path(variant.method).stem
        if short_names.count(name) > 1:
            name = f"{name} ({variant.method})" if variant.name else variant.method
        settings = [f"{_short_key(key)} {value}" for key, value in variant.varied]
        labels[variant] = ", ".join([name, *settings])
    return labels


def _parse_variant(text: str) -> Variant:
    match = re.fullmatch(_NAMED_VARIANT_PATTERN, text, re.DOTALL)
    if match is None or os.path.isfile(text):
        if " --" in text and not os.path.isfile(text):
            raise _malformed_variant_error(text)
        return Variant(_method_name(text))

    try:
        # Doubling the backslashes keeps those of a Windows path.
        words = shlex.split(match["definition"].replace("\\", "\\\\"))
    except ValueError as error:  # A quote is not closed.
        raise _malformed_variant_error(text) from error
    if not words or words[0].startswith("-") or " --" in match["name"]:
        raise _malformed_variant_error(text)

    method, *flags = words
    return Variant(_method_name(method), match["name"].strip(), flags=tuple(translate_flags(flags)))


def _method_name(text: str) -> str:
    """Return a file's path as it is, and "ckb" for the shipped config "method/ckb"."""
    if os.path.isfile(text):
        return text
    return text.removeprefix("method/")


def _malformed_variant_error(text: str) -> InputError:
    return InputError(
        f"'{text}' is no variant. Give a name, a method and its flags within one pair of quotes, "
        'as in --methods "hard=ckb --model.hard_labels true".'
    )


def _parse_varied_setting(text: str) -> tuple[str, list[str]]:
    """Return the key and the values in a text such as ``model.lr=0.1,0.01``."""
    name, _, listed = text.partition("=")
    try:
        # The first loader leaves every scalar as it was typed, and the second reads its type.
        as_typed = yaml.load(f"[{listed}]", yaml.BaseLoader)
        as_read = yaml.safe_load(f"[{listed}]")
    except yaml.YAMLError:
        as_typed = as_read = []
    if not name or not as_typed:
        raise InputError(
            f"'{text}' does not vary a setting. Write it with no spaces, as in --vary "
            "model.lr=0.001,0.01."
        )

    values = []
    for typed, value in zip(as_typed, as_read, strict=True):
        values.append(typed if isinstance(typed, str) else json.dumps(value))
    (key,) = keys_of_flags(translate_flags([f"--{name}"]))
    return key, values


def _short_key(key: str) -> str:
    """Return a setting's symbol, or its key without the parts that say little."""
    if key in _SYMBOLS:
        return _SYMBOLS[key]
    return re.sub(r"^(model|data|trainer)\.(losses\.)?|init_args\.", "", key)
