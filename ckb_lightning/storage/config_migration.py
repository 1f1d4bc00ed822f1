"""Every step from older settings to today's: a config file's, a model's and a benchmark's.

The default method is *self-training*, in which an ensemble of simple learners gives the target
pseudo-labels. Up to release 0.3.0, it was spelt as a loss term, ``NeighbourTerm``. Any ``CKBTerm``
or ``MCCTerm`` beside it was not added to the loss, but trained one learner of that ensemble. Today
it is the model's argument ``self_training``, and those terms are its ``penalties``.
"""

import ast
import json
from contextlib import suppress
from typing import Any

CONFIG_VERSION = 2
BENCHMARK_SETTINGS_VERSION = 3

#: Settings by name, as a YAML or JSON file holds them.
Settings = dict[str, Any]
#: A loss term in a config: its "class_path" and "init_args", or the class's path alone.
_Term = Settings | str

#: The terms that trained learners of the ensemble by default, with their default arguments.
_DEFAULT_PENALTIES: dict[str, Settings] = {
    "CKBTerm": {"weight": 1.0, "start": None, "solver": "exact"},
    "MCCTerm": {"weight": 1.0, "start": None, "temperature": 2.5},
}
#: The model's settings that ``_DEFAULT_PENALTIES`` depended on, with their defaults.
_DEFAULT_TERM_SETTINGS = {
    "alignment_weight": 1,
    "epsilon": 0.01,
    "feature_kernel": None,
    "label_kernel": None,
}


def migrate_config(config: Settings) -> None:
    """Bring a config file's content up to date, in place. One with no version counts as 1."""
    if config.get("format_version", 1) == 1 and isinstance(config.get("model"), dict):
        migrate_model_settings(config["model"])


def migrate_model_settings(settings: Settings) -> None:
    """Bring a model's arguments up to date, in place.

    In older settings, ``losses`` alone named the whole method. So if they are given and have no
    term for self-training, ``self_training`` is set to None.
    """
    rename_num_outputs(settings)
    if not isinstance(settings.get("losses"), dict) or "self_training" in settings:
        return

    settings["self_training"] = None
    # Terms are taken out of a copy, so the dict that was given as the losses stays whole.
    losses = dict(settings["losses"])
    self_training_names = [name for name in losses if _is_self_training(name, losses)]
    if not self_training_names:
        return

    settings["losses"] = losses
    self_training_terms = [losses.pop(name) for name in self_training_names]
    arguments = _init_args(self_training_terms[0])
    if arguments.get("weight") == 0:  # Self-training was off, so the other terms stay losses.
        return

    penalty_names = [name for name in losses if _class_name(losses[name]) in _DEFAULT_PENALTIES]
    penalties = {name: losses.pop(name) for name in penalty_names}
    if not _are_default_penalties(list(penalties.values()), settings):
        arguments["penalties"] = {
            name: _as_penalty(term, settings) for name, term in penalties.items()
        }
    settings["self_training"] = {"class_path": "ckb_lightning.SelfTraining", "init_args": arguments}


def rename_num_outputs(settings: Settings) -> None:
    """Replace ``num_outputs``, which was a second name of a classifier's ``num_classes``."""
    if "num_outputs" in settings:
        count = settings.pop("num_outputs")
        settings["num_classes"] = settings.get("num_classes") or count


def _class_name(term: _Term) -> str:
    """Return the name of a term's class, without its module."""
    class_path = term
    if isinstance(term, dict):
        class_path = term.get("class_path", "")
    return str(class_path).rpartition(".")[2]


def _init_args(term: _Term) -> Settings:
    """Return a copy of a term's arguments."""
    if isinstance(term, dict):
        return dict(term.get("init_args") or {})
    return {}


def _is_self_training(name: str, losses: dict[str, _Term]) -> bool:
    """Return whether the term of that name stood for self-training.

    A user's subclass of ``NeighbourTerm`` has another class name. It is recognised if the terms
    have exactly the three names that the shipped config gave them.
    """
    if _class_name(losses[name]) == "NeighbourTerm":
        return True
    return name == "neighbours" and losses.keys() == {"neighbours", "mcc", "ckb"}


def _are_default_penalties(terms: list[_Term], settings: Settings) -> bool:
    """Return whether these terms, under the model's settings, made the default ensemble."""
    if sorted(map(_class_name, terms)) != sorted(_DEFAULT_PENALTIES):
        return False
    for name, default in _DEFAULT_TERM_SETTINGS.items():
        if settings.get(name, default) != default:
            return False
    for term in terms:
        defaults = _DEFAULT_PENALTIES[_class_name(term)]
        has_only_defaults = _init_args(term).items() <= defaults.items()
        if not has_only_defaults:
            return False
    return True


def _as_penalty(term: _Term, settings: Settings) -> Settings:
    """Return a term as a penalty. CKB's weight is multiplied by the ``alignment_weight``."""
    class_name = _class_name(term)
    arguments = _init_args(term)
    if class_name == "CKBTerm":
        arguments["weight"] = arguments.get("weight", 1.0) * settings.get("alignment_weight", 1.0)
    return {"class_path": f"ckb_lightning.losses.{class_name}", "init_args": arguments}


def benchmark_flags(stored: Settings) -> list[str]:
    """Return the content of a benchmark's ``settings.json``, of any version, as today's flags."""
    settings = dict(stored["settings"])
    if stored["format_version"] == 1:  # It has each value as Python printed it.
        # A text that is no Python literal was a string, and stays as it is.
        for key, text in settings.items():
            with suppress(ValueError, SyntaxError):
                settings[key] = ast.literal_eval(text)

    if stored["format_version"] < 3:
        model_keys = [key for key in settings if key.startswith("model.")]
        model_settings = {key.removeprefix("model."): settings.pop(key) for key in model_keys}
        migrate_model_settings(model_settings)
        for name, value in model_settings.items():
            settings[f"model.{name}"] = value

    return [f"--{key}={flag_text(value)}" for key, value in settings.items()]


def flag_text(value: object) -> str:
    """Return a setting's value as a flag spells it: text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value)


def benchmark_defaults(stored: Settings) -> dict[str, str]:
    """Return the defaults that a stored benchmark's runs had, where today's differ.

    Further runs of that benchmark keep them. From version 3 on, ``settings.json`` lists them.
    """
    if stored["format_version"] < 3:
        return {"model.batch_norm": "mixed"}
    return stored["defaults"]
