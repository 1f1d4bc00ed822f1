"""The YAML configs that come with the package. ``--config method/ckb`` names one of them."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import did_you_mean

#: Loss terms by name, each as a config gives it: a "class_path", and any "init_args".
_LossTerms = Mapping[str, Mapping[str, Any]]


def _find_folder() -> Path:
    """Return the configs' folder: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    if (package / "configs").is_dir():
        return package / "configs"
    return package.parent / "configs"


CONFIG_FOLDER = _find_folder()


def shipped_names() -> list[str]:
    """Return the names that ``--config`` takes, with those at the top level first."""
    paths = sorted(CONFIG_FOLDER.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    names = [path.relative_to(CONFIG_FOLDER).with_suffix("").as_posix() for path in paths]
    return [name for name in names if name != "sweep"]  # That one is for 'wandb sweep'.


def is_shipped_config(path: Path) -> bool:
    """Return whether a path from ``find_config`` is the package's own, and not the user's."""
    return CONFIG_FOLDER in path.parents


def find_config(name: str) -> Path:
    """Return the user's file of that name, or else the shipped config.

    Raises:
        InputError: If there is neither.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return path

    bare_name = name.removesuffix(".yaml").removeprefix("configs/")
    known_names = shipped_names()
    if bare_name in known_names:
        return CONFIG_FOLDER / f"{bare_name}.yaml"

    # The user may have left out the folder, as in "ckb" for "method/ckb".
    in_subfolder = [known for known in known_names if known.endswith(f"/{bare_name}")]
    if in_subfolder:
        hint = f" (did you mean '{in_subfolder[0]}'?)"
    else:
        hint = did_you_mean(bare_name, known_names)  # It is "" if no name is similar.
    raise InputError(
        f"There is no config file or name '{name}'{hint}. 'ckb --help' lists the names."
    )


def name_of_method(losses: _LossTerms, self_trains: bool, unused: Collection[str]) -> str:
    """Return a name for a model's method, to label its run with.

    Args:
        losses: The model's loss terms, by name.
        self_trains: Whether the model has ``self_training``, which is the recommended method.
        unused: The names of the terms that the model leaves out. A list of names omits them too.

    Returns:
        With self-training, "recommended" and the names of any terms, joined by "+". With neither,
        "source_only". Otherwise it is the name of the first config in ``method/`` that has the same
        classes of terms, with the same ones at a weight of 0. Failing that, it is the names of the
        terms that have a weight, joined by "+".
    """
    used_names = [name for name in losses if name not in unused]
    if self_trains:
        return "+".join(["recommended", *used_names])
    if not losses:
        return "source_only"

    for path in sorted((CONFIG_FOLDER / "method").glob("*.yaml")):
        shipped_losses = yaml.safe_load(path.read_text("utf-8"))["model"]["losses"]
        if _signature(shipped_losses) == _signature(losses):
            return path.stem
    weighted_names = [name for name in used_names if _has_weight(losses[name])]
    return "+".join(weighted_names or used_names)


def _signature(losses: _LossTerms) -> list[tuple[str, bool]]:
    """Return the class of each term, and whether it has a weight."""
    return sorted((term["class_path"], _has_weight(term)) for term in losses.values())


def _has_weight(term: Mapping[str, Any]) -> bool:
    return term.get("init_args", {}).get("weight") != 0
