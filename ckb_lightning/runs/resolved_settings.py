"""A run's settings once they are merged, with a record of which of them the user chose.

``resolve_run_settings`` makes them, and ``Run`` builds the model, the data and the Trainer from
them. Those three are the *groups* of settings. A *key* is a setting's dotted name, such as
``model.lr``.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from ckb_lightning.modules import AdaptationModule
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.runs.setting_keys import select_group


@dataclass
class ResolvedSettings:
    """The merged settings of one run.

    The model settings of a checkpoint are not merged into ``config``. They stay in the checkpoint,
    so that the parser never imports a class that a checkpoint names.

    Attributes:
        config: Every setting, as parsed. Classes are still named by their import paths.
        python_values: The values that were passed from Python, by key. They override ``config``,
            and may be objects, such as a dataset for ``data.source``.
        given_keys: The keys that the user gave in any way: in a config, as a flag or from Python.
        typed_keys: The keys that the user gave as a flag or from Python, and not just in a config.
        config_files: The configs that the user named.
        checkpoint: The content of ``ckpt_path``, which is a fit to resume or a model to use. It is
            None without that setting.
        initial_checkpoint: The content of ``init_from``, whose weights a new fit starts from. It is
            None without that setting, and whenever there is a ``checkpoint``.
        parser: The parser that made ``config``, and that can build the classes which it names.
        subclass: The user's subclass of the model, if the settings name one.
    """

    config: Namespace
    python_values: dict[str, Any]
    given_keys: set[str]
    typed_keys: set[str]
    config_files: list[Path]
    checkpoint: Checkpoint | None
    initial_checkpoint: Checkpoint | None
    parser: LightningArgumentParser
    subclass: type[AdaptationModule] | None

    def instantiate_arguments(self, group: str) -> dict[str, Any]:
        """Return the constructor arguments of ``"model"``, ``"data"`` or ``"trainer"``.

        Each call builds anew the classes that the config names, such as loss terms and loggers.
        """
        # The parser is given a copy of this group alone, so it builds nothing of the other groups.
        group_config = Namespace({group: self.config[group].clone()})
        instantiated = self.parser.instantiate(group_config)
        return vars(instantiated[group]) | self.python_values_in(group)

    def python_values_in(self, group: str) -> dict[str, Any]:
        """Return the ``python_values`` of one group, by their names within it."""
        return select_group(self.python_values, group)

    def names_given_in(self, group: str) -> set[str]:
        """Return the arguments that the user gave for one group, such as ``{"lr"}`` for a model."""
        return {key.split(".")[1] for key in self.given_keys if key.startswith(f"{group}.")}

    def config_as_dict(self) -> dict[str, Any]:
        """Return the whole ``config`` as numbers, text, lists and nested dicts."""
        # The round trip through YAML turns the parser's own objects into plain ones. Settings that
        # are None are kept, and no value is checked again.
        text = self.parser.dump(self.config, skip_unset=False, skip_validation=True)
        return yaml.safe_load(text)
