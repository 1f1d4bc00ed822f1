"""The shipped configs, by name."""

from pathlib import Path
from typing import Any

import yaml

from ckb_lightning.core.errors import InputError, suggestion

_PACKAGE = Path(__file__).parents[1]
# A wheel holds them inside the package, and a checkout beside it.
FOLDER = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


def shipped_names() -> list[str]:
    paths = sorted(FOLDER.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    names = [path.relative_to(FOLDER).with_suffix("").as_posix() for path in paths]
    return [name for name in names if name != "sweep"]  # That one is for 'wandb sweep'.


def find_config(name: str) -> Path:
    """A file of that name, or else the shipped config."""
    if (path := Path(name).expanduser()).is_file():
        return path
    bare = name.removesuffix(".yaml").removeprefix("configs/")
    if bare in shipped_names():
        return FOLDER / f"{bare}.yaml"
    within = [known for known in shipped_names() if known.endswith(f"/{bare}")]
    hint = f" (did you mean '{within[0]}'?)" if within else suggestion(bare, shipped_names())
    raise InputError(
        f"There is no config file or name '{name}'{hint}. 'ckb --help' lists the names."
    )


def method_name(losses: dict[str, Any], self_trains: bool) -> str:
    """Return the name of the shipped method with these terms, given as in a config."""
    if self_trains:
        return "+".join(["recommended", *losses])
    if not losses:
        return "source_only"
    for path in sorted((FOLDER / "method").glob("*.yaml")):
        terms = yaml.safe_load(path.read_text("utf-8"))["model"]["losses"]
        if _classes(terms) == _classes(losses):
            return path.stem
    return "+".join(losses)


def _classes(losses: dict[str, Any]) -> list[str]:
    return sorted(term["class_path"] for term in losses.values())
