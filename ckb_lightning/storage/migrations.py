"""Every step from an older stored format to today's.

Checkpoints of version 1 are from release 0.1.0, of version 2 from 0.2.0, and of version 3 from
0.3.0. Beside this file, only ``prediction/pickles.py`` knows of an older format.
"""

import ast
import json
from contextlib import suppress
from typing import Any

CHECKPOINT_VERSION = 4
CONFIG_VERSION = 2
BENCHMARK_SETTINGS_VERSION = 3
#: What a checkpoint's "custom_forward" says if it has a subclass's layers, and names no class.
UNNAMED_SUBCLASS = "?"

#: The arguments that checkpoints of version 1 or 2 lacked, with values that describe what they did.
_LATER_SETTINGS: dict[str, Any] = {
    "class_weights": None,
    "embedding_precision": "float32",
    "open_set": False,
    "unfreeze": 0.0,
    "false_unknown_rate": 0.1,
}
#: All the arguments that version 1 had. Any others among its hyperparameters are a subclass's.
_FIRST_SETTINGS = {
    *("num_outputs", "backbone", "pretrained", "freeze_backbone", "in_features", "bottleneck"),
    *("layer_order", "batch_norm", "losses", "alignment_weight", "epsilon", "feature_kernel"),
    *("label_kernel", "hard_labels", "warmup", "flip", "augmentation", "optimizer", "lr"),
    *("backbone_lr_scale", "head_lr_scale", "weight_decay", "schedule"),
}
#: The DataModule's settings that are a ``Schema.reading`` from version 4 on, under the same names.
_READING = (
    *("exclude_columns", "id_column", "text_column", "decimal", "missing_values", "encoding"),
    *("delimiter", "header", "dayfirst", "channels_last"),
)
#: The terms that trained members of the ensemble by default, with their default arguments.
_USUAL_PENALTIES: dict[str, dict[str, Any]] = {
    "CKBTerm": {"weight": 1.0, "start": None, "solver": "exact"},
    "MCCTerm": {"weight": 1.0, "start": None, "temperature": 2.5},
}


# Checkpoints


def checkpoint(stored: dict[str, Any]) -> None:
    """Bring a checkpoint up to date, in place."""
    saved = stored["ckb"]
    if saved["format_version"] == CHECKPOINT_VERSION:
        return
    stored.setdefault("hyper_parameters", {})
    if saved["format_version"] < 3:
        _settings_to_version_3(stored)
    teacher = description(saved, stored["state_dict"], "")
    _settings_to_version_4(stored)
    if teacher is not None:
        stored.setdefault("callbacks", {})["SelfTraining"] = {"teacher": teacher}
    if any(not name.startswith(("network.", "objective.")) for name in stored["state_dict"]):
        saved["custom_forward"] = UNNAMED_SUBCLASS


def description(
    saved: dict[str, Any], weights: dict[str, Any], prefix: str
) -> dict[str, Any] | None:
    """Bring a checkpoint's entry "ckb", or a wrapped model's description, up to date in place.

    Args:
        saved: That description.
        weights: The ``state_dict`` that goes with it.
        prefix: What the names of the model's weights start with.

    Returns:
        The state of the teacher that the description held, if it held one.
    """
    if saved["format_version"] == CHECKPOINT_VERSION:
        return None
    if saved["format_version"] < 3:
        _description_to_version_3(saved, weights, prefix)
    teacher = saved.pop("teacher")
    stack_weight = float(weights.get(f"{prefix}network.stack.share", 0))
    positive_class, threshold = saved.get("decision", (None, None))
    reference = saved.setdefault("reference", None)
    class_weights = reference and reference.pop("class_weights", None)
    if schema := saved["schema"]:
        schema["own_units"] = bool(schema["columns"])
    saved["estimates"] = _estimates(teacher, schema or {}, stack_weight)
    if class_weights is not None:
        saved["estimates"]["class_weights"] = class_weights.tolist()
    saved["decision"] = {"positive_class": positive_class, "threshold": threshold}
    saved["network"] = {"outputs": saved.pop("outputs")}
    saved |= {"format_version": CHECKPOINT_VERSION, "custom_forward": None, "class_offsets": None}
    return teacher


def optimizer(stored: dict[str, Any], head_parameters: int) -> None:
    """Add a subclass's own layers to the optimiser of version 1, which left them out."""
    if not stored.pop("ckb_optimizer_is_partial", False):
        return
    for state in stored.get("optimizer_states", ()):
        head = state["param_groups"][-1]
        if head.get("name") == "head":
            first = head["params"][0]
            head["params"] = list(range(first, first + head_parameters))


def same_digest(stored: str, now: str) -> bool:
    """Compare two digests of a domain. Up to version 2, those of image files were shorter."""
    return now.startswith(stored)


def _settings_to_version_3(stored: dict[str, Any]) -> None:
    saved, arguments = stored["ckb"], stored["hyper_parameters"]
    if "settings" not in saved:
        names = _FIRST_SETTINGS & arguments.keys()
        saved["settings"] = {name: arguments.pop(name) for name in names}
        stored["ckb_optimizer_is_partial"] = True
    saved["settings"] = _LATER_SETTINGS | saved["settings"]
    forms = saved.setdefault("forms", {})
    whole = stored.get("hparams_name")  # A subclass called save_hyperparameters(config).
    if forms.get(whole) == "withheld":
        arguments[whole] = dict(arguments)
        del forms[whole]
    for state in stored.get("callbacks", {}).values():
        if isinstance(state, dict) and "history" in state:
            state.pop("before", None)  # The features of 400 rows of each domain.


def _description_to_version_3(saved: dict[str, Any], weights: dict[str, Any], prefix: str) -> None:
    schema = saved["schema"]
    if schema and schema["mean"] and schema["columns"] and not schema.get("fields"):
        pairs = zip(schema["columns"], schema["mean"], strict=True)  # Version 1 took numbers only.
        schema["fields"] = [{"name": name, "kind": "number", "fill": mean} for name, mean in pairs]
    saved["trained_on"] = saved.pop("answered", {})
    saved |= {"temperature": 1.0, "teacher": None}  # The head itself was scaled.
    for key in [key for key in weights if key.startswith(f"{prefix}objective.terms.")]:
        if key.endswith("._extra_state") and _is_memory(weights[key]):
            saved["teacher"] = _teacher(weights.pop(key), saved["task"] == "classification")


def _is_memory(state: Any) -> bool:
    """Return whether a term's state is that of self-training, which held rows of both domains."""
    return isinstance(state, dict) and (not state or bool(state.keys() & {"voted_at", "written"}))


def _teacher(memory: dict[str, Any], is_classification: bool) -> dict[str, Any] | None:
    """Return what the last vote found. It has no network, so a run that goes on fits a new one."""
    if not (vote := memory.get("verdict")):
        return None
    labels, deviation = vote["labels"], vote["deviation"]
    return {
        "progress": memory["voted_at"],
        "classes": is_classification,
        "estimate": vote["trust"] or None,
        "deviation": [] if deviation is None else deviation.tolist(),
        "source_weights": vote["usage"],
        "source_moments": vote["source_moments"].tolist(),
        "target_moments": [labels.mean(0).tolist(), labels.std(0).tolist()],
    }


def _estimates(
    teacher: dict[str, Any] | None, schema: dict[str, Any], stack_weight: float
) -> dict[str, Any]:
    """Return the ``FitEstimates`` that a teacher of version 3 stood for."""
    if teacher is None or not teacher["target_moments"]:
        return {}
    deviation = teacher["deviation"]
    if schema.get("label_std") and deviation:
        deviation = [size * std for size, std in zip(deviation, schema["label_std"], strict=True)]
    estimates = {
        "estimate": teacher["estimate"],
        "has_temperature": bool(teacher["estimate"]),
        "deviation": deviation,
        "adaptation": 1 - stack_weight,
        "source_weights": teacher["source_weights"],
    }
    if not teacher["classes"] and not stack_weight:
        estimates["label_moments"] = [teacher["source_moments"], teacher["target_moments"]]
    return estimates


def _settings_to_version_4(stored: dict[str, Any]) -> None:
    saved, arguments = stored["ckb"], stored["hyper_parameters"]
    settings = saved["settings"]
    saved["network"] |= {
        "widths": settings["bottleneck"],
        "layer_order": settings["layer_order"],
        "frozen": settings["freeze_backbone"],
        "target_statistics": settings["batch_norm"] == "target" and bool(settings["losses"]),
    }
    if settings["class_weights"]:
        saved["estimates"]["has_temperature"] = False
    model_settings(settings)
    if "losses" in arguments and "losses" not in saved["forms"]:
        arguments |= {name: settings[name] for name in ("losses", "self_training")}
    if saved["task"] == "regression":
        arguments.pop("num_classes", None)
    elif "num_outputs" in arguments and "num_outputs" not in saved["forms"]:
        _rename_num_outputs(arguments)

    data = stored.get("datamodule_hyper_parameters", {})
    if saved["schema"]:
        reading = {name: data.get(name) for name in _READING}
        reading["label_columns"] = data.get("label_column")
        saved["schema"]["reading"] = {name: x for name, x in reading.items() if x is not None}


# Configs


def config(settings: dict[str, Any]) -> None:
    """Bring a config file's content up to date, in place. One with no version counts as 1."""
    if settings.get("format_version", 1) == 1 and isinstance(settings.get("model"), dict):
        model_settings(settings["model"])


def model_settings(settings: dict[str, Any]) -> None:
    """Bring a model's arguments up to date, in place.

    Self-training used to be a term under ``losses``, beside which CKB and MCC were not added to the
    loss, and trained members of the ensemble. So ``losses`` alone still names a whole method.
    """
    _rename_num_outputs(settings)
    losses = settings.get("losses")
    if not isinstance(losses, dict) or "self_training" in settings:
        return
    settings["self_training"] = None
    switches = [name for name in losses if _is_self_training(name, losses)]
    if not switches:
        return
    settings["losses"] = losses = dict(losses)
    arguments, *_ = [_arguments(losses.pop(name)) for name in switches]
    if arguments.get("weight") == 0:
        return
    members = [name for name, term in losses.items() if _class_name(term) in _USUAL_PENALTIES]
    penalties = {name: losses.pop(name) for name in members}
    if not _are_usual(penalties, settings):
        arguments["penalties"] = {name: _scaled(term, settings) for name, term in penalties.items()}
    settings["self_training"] = {"class_path": "ckb_lightning.SelfTraining", "init_args": arguments}


def _rename_num_outputs(settings: dict[str, Any]) -> None:
    if "num_outputs" in settings:
        count = settings.pop("num_outputs")
        settings["num_classes"] = settings.get("num_classes") or count


def _class_name(term: Any) -> str:
    path = term.get("class_path", "") if isinstance(term, dict) else term
    return str(path).rpartition(".")[2]


def _arguments(term: Any) -> dict[str, Any]:
    return dict(term.get("init_args") or {}) if isinstance(term, dict) else {}


def _is_self_training(name: str, losses: dict[str, Any]) -> bool:
    """Return whether the term of that name stood for self-training.

    A user's subclass, which added a learner, is known by the three names of the method's terms.
    """
    if _class_name(losses[name]) == "NeighbourTerm":
        return True
    has_methods_names = losses.keys() == {"neighbours", "mcc", "ckb"}
    return name == "neighbours" and has_methods_names


def _are_usual(penalties: dict[str, Any], settings: dict[str, Any]) -> bool:
    """Return whether these terms, under the model's settings, made the default ensemble."""
    if sorted(map(_class_name, penalties.values())) != sorted(_USUAL_PENALTIES):
        return False
    shared = {"alignment_weight": 1, "epsilon": 0.01, "feature_kernel": None, "label_kernel": None}
    if any(settings.get(name, usual) != usual for name, usual in shared.items()):
        return False
    usual = _USUAL_PENALTIES
    return all(_arguments(x).items() <= usual[_class_name(x)].items() for x in penalties.values())


def _scaled(term: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a term with the model's ``alignment_weight`` in its own weight, where that applied."""
    arguments = _arguments(term)
    if _class_name(term) == "CKBTerm":
        arguments["weight"] = arguments.get("weight", 1.0) * settings.get("alignment_weight", 1.0)
    return {"class_path": f"ckb_lightning.losses.{_class_name(term)}", "init_args": arguments}


# Benchmarks


def benchmark_flags(stored: dict[str, Any]) -> list[str]:
    """Return a benchmark's ``settings.json`` as today's flags."""
    settings = dict(stored["settings"])
    if stored["format_version"] == 1:  # It has each value as Python printed it.
        for key, value in settings.items():
            with suppress(ValueError, SyntaxError):
                settings[key] = ast.literal_eval(value)
    if stored["format_version"] < 3:
        keys = [key for key in settings if key.startswith("model.")]
        model = {key.removeprefix("model."): settings.pop(key) for key in keys}
        model_settings(model)
        settings |= {f"model.{name}": value for name, value in model.items()}
    as_text = {key: x if isinstance(x, str) else json.dumps(x) for key, x in settings.items()}
    return [f"--{key}={text}" for key, text in as_text.items()]


def benchmark_defaults(stored: dict[str, Any]) -> dict[str, str]:
    """Return the settings that a benchmark's runs had by default, and that they no longer have."""
    if stored["format_version"] < 3:
        return {"model.batch_norm": "mixed"}
    return stored["defaults"]
