"""The parser of ``ckb fit``, ``ckb validate`` and ``ckb benchmark``.

These commands take every argument of the model, the data and the Trainer, as flags or from YAML
configs. The parser is the one that LightningCLI uses. A *shipped* config is one that comes with the
package, and goes by a name such as ``method/ckb``.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ckb_lightning.core.errors import InputError
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.modules import AdaptationModule, CKBClassifier
from ckb_lightning.runs import options
from ckb_lightning.runs.config_files import CONFIG_FLAGS, config_indices, load_config
from ckb_lightning.runs.lightning_forms import translate_flags
from ckb_lightning.runs.options import Flag
from ckb_lightning.runs.setting_errors import unknown_term_error
from ckb_lightning.runs.setting_keys import flags_with_values
from ckb_lightning.runs.user_classes import class_paths_in, import_class
from ckb_lightning.storage.shipped_configs import find_config, is_shipped_config

#: The flags that ``ckb benchmark`` has besides those of a fit.
BENCHMARK_FLAGS = {
    "tasks": Flag(
        str, None, "Each as SOURCE:TARGET. By default all of a benchmark's.", takes_several=True
    ),
    "methods": Flag(
        str,
        ["source_only", "ckb", "ckb_mmd"],
        'Names, files, or variants such as "hard=ckb --model.hard_labels true".',
        takes_several=True,
    ),
    "vary": Flag(
        str,
        None,
        "A grid of any settings, each as model.lr=0.001,0.01.",
        takes_several=True,
        accumulates=True,
    ),
    "baseline": Flag(
        str | None, None, "The row to compare with. By default source_only, or the first."
    ),
    "seeds": Flag(int, [0, 1, 2], "One run for each.", takes_several=True),
    "lambdas": Flag(float, None, "A grid of alignment weights.", takes_several=True),
    "epsilons": Flag(float, None, "A grid of regularisers.", takes_several=True),
    "output": Flag(str, "runs/benchmark", "The folder. Run it again to resume or to add runs."),
    "keep_checkpoints": Flag(bool, False, "Of finished runs too."),
}
#: The names of the arguments of this package's own model.
_MODEL_ARGUMENTS = set(inspect.signature(CKBClassifier).parameters)
#: The Trainer's two ways to set the length of a run.
LENGTH_SETTINGS = ("max_epochs", "max_steps")
#: The Trainer's defaults that differ from Lightning's.
_TRAINER_DEFAULTS = {
    "trainer.num_sanity_val_steps": 0,
    "trainer.enable_model_summary": False,
    "trainer.log_every_n_steps": 10,
}


@dataclass
class ParsedArgs:
    """A parsed command line.

    Attributes:
        config: The settings, with the configs and the flags merged from left to right.
        config_files: The configs that were read, in order.
        shipped_lengths: Each run length that a shipped config set, such as ``("max_steps", 400)``.
    """

    config: Namespace
    config_files: list[Path]
    shipped_lengths: list[tuple[str, int]]


class _FitParser(options.ShortHelpParser, LightningArgumentParser):
    """LightningCLI's parser, with the shorter help."""


def build_parser(
    command: str, model_class: type[AdaptationModule] = CKBClassifier
) -> LightningArgumentParser:
    """Return the parser of ``"fit"``, ``"validate"`` or ``"benchmark"``.

    The parser does not build the model, the data or the Trainer. That is left to ``Run``, as a
    checkpoint may supply their settings. The flags under ``--model`` are ``model_class``'s.
    """
    parser = _FitParser(
        prog=f"ckb {command}", description="", exit_on_error=False, allow_abbrev=False
    )
    if command == "benchmark":
        options.add_flags(parser, BENCHMARK_FLAGS)
    options.add_data_flags(parser, DomainPair.setting_names())
    parser.add_argument(
        "-c", "--config", action="config", help="A YAML file, or a shipped config's name."
    )
    options.add_flags(parser, options.FIT_FLAGS)
    # A regressor takes the same arguments, so the classifier's flags serve both. With
    # ``fail_untyped`` off, the parser accepts an argument that has no type annotation.
    parser.add_class_arguments(model_class, "model", instantiate=False, fail_untyped=False)
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False)
    parser.set_defaults(_TRAINER_DEFAULTS)
    return parser


def find_model_class(args: Sequence[str]) -> type[AdaptationModule]:
    """Return the subclass that a command line or its configs name last, or else ``CKBClassifier``.

    A parser can only be built once this is known, as the subclass may have arguments of its own.

    Raises:
        InputError: If the class cannot be imported, or is no subclass of this package's models.
    """
    class_path = None
    for flag, value in flags_with_values(translate_flags(args)):
        if flag in CONFIG_FLAGS:
            config = load_config(find_config(value))
            class_path = config.get("model_class") or class_path
        elif flag == "--model_class":
            class_path = value
    if class_path is None:
        return CKBClassifier

    model_class = import_class(str(class_path))
    if not issubclass(model_class, AdaptationModule):
        raise InputError(
            f"{class_path} is no subclass of CKBClassifier or CKBRegressor. Name one that is. Any "
            "other LightningModule can adapt by the callback SelfTraining, under its own Trainer."
        )
    return model_class


def parse(
    parser: LightningArgumentParser, args: Sequence[str], defaults: bool = True
) -> ParsedArgs:
    """Parse flags and configs. Without ``defaults``, the result has only what was given.

    Raises:
        InputError: If a config cannot be read, or a setting is unknown or invalid.
    """
    args = translate_flags(args)
    config_files = []
    shipped_lengths = []
    for index in config_indices(args):
        path = find_config(args[index].removeprefix("--config="))  # A file, or a shipped name.
        settings = load_config(path)  # It migrates an older format.
        config_files.append(path)
        for class_path in class_paths_in(settings):
            import_class(class_path)  # Its error names the cause, which the parser's would bury.

        # Shipped lengths are noted, so that the caller can drop a shipped max_steps for the user's
        # max_epochs, or the other way round.
        is_shipped = is_shipped_config(path)
        if is_shipped:
            trainer = settings.get("trainer", {})
            for name in LENGTH_SETTINGS:
                if name in trainer:
                    shipped_lengths.append((name, trainer[name]))
        _drop_arguments_that_model_lacks(settings, parser, is_shipped)

        # The parser gets the content in place of the name, because the file may be of an older
        # format, or in another encoding.
        content = yaml.safe_dump(settings, sort_keys=False)
        if args[index].startswith("--config="):
            args[index] = f"--config={content}"
        else:
            args[index] = content

    config = options.parse_flags(parser, args, defaults)
    _refuse_invented_terms(config)
    return ParsedArgs(config, config_files, shipped_lengths)


def _drop_arguments_that_model_lacks(
    settings: dict[str, Any], parser: LightningArgumentParser, is_shipped: bool
) -> None:
    """Suit a config to a subclass that does not take all of the model's arguments, in place.

    Such a subclass has settled those itself, so a shipped config's values for them are left out.
    A method's loss terms stay, so that the parser refuses a method which cannot be followed.
    """
    model = settings.get("model")
    if not isinstance(model, dict):
        return
    flags = {action.dest for action in parser._actions}
    for name in _MODEL_ARGUMENTS & model.keys():
        is_preset_value = is_shipped and name not in ("losses", "self_training")
        if f"model.{name}" not in flags and (is_preset_value or model[name] is None):
            del model[name]


def _refuse_invented_terms(config: Namespace) -> None:
    """Refuse a flag such as ``--model.losses.NAME.init_args.weight`` if there is no term NAME.

    The parser does not object. It makes up a term with no class, or of the base class ``LossTerm``.
    """
    terms = config.get("model.losses") or {}
    for name, term in terms.items():
        class_path = term.get("class_path", ".LossTerm")  # No class counts as the base class.
        if class_path.endswith(".LossTerm"):
            raise unknown_term_error(name)
