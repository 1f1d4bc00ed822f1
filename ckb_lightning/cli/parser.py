"""The settings of ``fit``, ``validate``, ``test`` and ``predict``."""

import re
from argparse import ArgumentError
from typing import Any

import yaml
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ckb_lightning.cli.request import CONFIG_VERSION, Request
from ckb_lightning.data import PairedDataModule
from ckb_lightning.errors import InputError, suggestion
from ckb_lightning.inputs.domain import ReadOptions
from ckb_lightning.inputs.read import holds_vectors
from ckb_lightning.modules import MODULES
from ckb_lightning.modules.checkpoints import read_checkpoint

_PATHS = {
    "source": "The labelled data: a folder, a list, a table or a feature file.",
    "target": "The data to adapt to, or to predict.",
    "image_root": "The folder that holds the images of a list file on this computer.",
    "root": "The benchmark's folder.",
}


def add_settings(parser: LightningArgumentParser, model: Any, command: str) -> None:
    """Classes are built by the program, as a checkpoint may supply their settings."""
    text = str | None
    parser.add_argument("--ckpt_path", type=text, help="The checkpoint to use, or to resume.")
    if command == "predict":
        parser.add_argument("--output", type=text, help="The CSV file. By default a new name.")
        for name in ("probabilities", "embeddings"):
            parser.add_argument(f"--{name}", type=bool, default=False, help=f"Add the {name}.")
    # Every command takes these, so that any of them can read a run's config.yaml.
    parser.add_argument("--pictures", type=bool, default=True, help="Draw them after a fit.")
    parser.add_argument("--save_every_n_steps", type=int | None, help="Besides every epoch.")
    parser.add_argument("--format_version", type=int, default=CONFIG_VERSION, help="Of the config.")
    options: dict[str, Any] = {"instantiate": False, "fail_untyped": False}
    parser.add_class_arguments(PairedDataModule, "data", skip=set(_PATHS), **options)
    for name, purpose in _PATHS.items():  # As plain text, or the parser would open them.
        parser.add_argument(f"--data.{name}", type=text, help=purpose)
    parser.add_class_arguments(model, "model", **options)
    parser.add_class_arguments(Trainer, "trainer", **options)
    parser.set_defaults(
        {
            "trainer.num_sanity_val_steps": 0,
            "trainer.enable_model_summary": False,
            "trainer.log_every_n_steps": 10,
        }
    )


def complete(command: str, args: list[str]) -> tuple[Request, dict[str, Any] | None, str]:
    """The request, its checkpoint and its task. A source of vectors implies ``features``."""
    request = Request.read(args)
    given = request.given
    task, path = given.get("data.task"), given.get("ckpt_path")
    if task is not None and task not in MODULES:
        raise InputError(f"data.task must be classification or regression, got '{task}'.")
    if path is not None:
        checkpoint = read_checkpoint(path)
        if task not in (None, saved := checkpoint["ckb"]["task"]):
            raise InputError(f"The checkpoint is for {saved}, not {task}. Leave data.task out.")
        return request, checkpoint, saved
    asks_for_help = "-h" in args or any(key.endswith(("help", "print_config")) for key in given)
    if command != "fit" and not asks_for_help:
        raise InputError(
            f"'ckb {command}' needs a trained model. Add --ckpt_path with the last.ckpt of a fit."
        )
    source = given.get("data.source")
    if source and "model.backbone" not in given and not given.get("data.benchmark"):
        labels, excluded = (
            _names(given.get(f"data.{n}")) for n in ("label_column", "exclude_columns")
        )
        if holds_vectors(str(source), ReadOptions(label_columns=labels, exclude_columns=excluded)):
            request = Request.read(["--config", "features", *args])
    return request, None, task or "classification"


def parse_error(error: ArgumentError, request: Request, parser: Any) -> InputError:
    """The parser's complaint in a few lines, with the nearest setting to a misspelt one."""
    known = [a.dest for a in parser._actions if a.dest not in ("model", "data", "trainer")]
    for key in request.given:
        if not any(f"{key}.".startswith(f"{name}.") for name in known):
            close = [name for name in known if name.endswith(f".{key}")]
            hint = f" (did you mean '{close[0]}'?)" if close else suggestion(key, known)
            return InputError(f"There is no setting '{key}'{hint}. --help lists them all.")
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()]
    noise = ("Does not validate", "Subtypes:", "Errors:", "Expected a <class 'None", "Given value")
    text = re.sub(r"\s+", " ", " ".join(line for line in lines if not line.startswith(noise)))
    return InputError(f"{text[:500]}. Correct it; --help describes each setting.")


def _names(value: Any) -> list[str]:
    if isinstance(value, str) and value.startswith("["):
        value = yaml.safe_load(value)
    return (
        []
        if value is None
        else [str(v) for v in value]
        if isinstance(value, list)
        else [str(value)]
    )
