"""The parser of the commands that take a Trainer's and a model's settings. It is LightningCLI's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ckb_lightning.data.pair import DomainPair
from ckb_lightning.modules import CKBClassifier
from ckb_lightning.runs import options
from ckb_lightning.runs.options import Flag
from ckb_lightning.storage.shipped_configs import FOLDER, find_config

BENCHMARK_FLAGS = {
    "tasks": Flag([str], None, "Each as SOURCE:TARGET. By default all of a benchmark's."),
    "methods": Flag([str], ["source_only", "ckb", "ckb_mmd"], "Names or files."),
    "seeds": Flag([int], [0, 1, 2], "One run for each."),
    "lambdas": Flag([float], None, "A grid of alignment weights."),
    "epsilons": Flag([float], None, "A grid of regularisers."),
    "output": Flag(str, "runs/benchmark", "The folder. Run it again to resume or to add runs."),
    "keep_checkpoints": Flag(bool, False, "Of finished runs too."),
}
_QUIET_TRAINER = {"num_sanity_val_steps": 0, "enable_model_summary": False, "log_every_n_steps": 10}


@dataclass
class Parsed:
    """Settings, with the config files that gave them, and the run lengths that shipped ones set."""

    config: Namespace
    files: list[Path]
    shipped_lengths: list[tuple[str, int]]


def build_parser(command: str) -> LightningArgumentParser:
    """Return the parser of ``fit``, ``validate`` or ``benchmark``.

    The model, the data and the Trainer are left for ``Run`` to build, as a checkpoint may supply
    their settings.
    """
    parser = LightningArgumentParser(
        prog=f"ckb {command}", description="", exit_on_error=False, allow_abbrev=False
    )
    if command == "benchmark":
        options.add_flags(parser, BENCHMARK_FLAGS)
    options.add_data_flags(parser, DomainPair.setting_names())
    parser.add_argument(
        "-c", "--config", action="config", help="A YAML file, or a shipped config's name."
    )
    options.add_flags(parser, options.FIT_FLAGS)
    for name, kind in (("model", CKBClassifier), ("trainer", Trainer)):
        parser.add_class_arguments(kind, name, instantiate=False, fail_untyped=False)
    parser.set_defaults({f"trainer.{name}": value for name, value in _QUIET_TRAINER.items()})
    return parser


def parse(parser: LightningArgumentParser, args: Sequence[str], defaults: bool = True) -> Parsed:
    """Parse flags and configs. Without ``defaults``, the result has only what was given."""
    args, parsed = list(args), Parsed(Namespace(), [], [])
    for place in options.config_places(args):
        prefix = "--config=" if args[place].startswith("--config=") else ""
        path = find_config(args[place].removeprefix(prefix))
        settings = options.load_config(path)
        parsed.files.append(path)
        if FOLDER in path.parents:
            trainer = settings.get("trainer", {})
            lengths = trainer.keys() & {"max_epochs", "max_steps"}
            parsed.shipped_lengths += [(name, trainer[name]) for name in lengths]
        # As text, because the file may be of an older format, or in another encoding.
        args[place] = prefix + yaml.safe_dump(settings, sort_keys=False)
    parsed.config = options.parse_flags(parser, args, defaults)
    for name, term in (parsed.config.get("model.losses") or {}).items():
        if term.get("class_path", ".LossTerm").endswith(".LossTerm"):  # The parser made it up.
            raise options.no_such_term(name)
    return parsed
