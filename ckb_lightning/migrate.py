"""Every step from an older stored format to today's. No other file knows of older formats.

Checkpoints of version 1 are from release 0.1.0, and of version 2 from 0.2.0.
"""

import ast
import json
from contextlib import suppress
from typing import Any

CHECKPOINT_VERSION, BENCHMARK_SETTINGS_VERSION = 3, 2
#: The arguments that version 1 lacked, with the values that describe what it did.
_LATER_SETTINGS: dict[str, Any] = {
    "class_weights": None,
    "embedding_precision": "float32",
    "open_set": False,
}
_LATER_SETTINGS |= {"unfreeze": 0.0, "false_unknown_rate": 0.1}  # Version 2 lacked these too.
#: All the arguments that version 1 had. Any others among its hyperparameters are a subclass's.
_FIRST_SETTINGS = {
    *("num_outputs", "backbone", "pretrained", "freeze_backbone", "in_features", "bottleneck"),
    *("layer_order", "batch_norm", "losses", "alignment_weight", "epsilon", "feature_kernel"),
    *("label_kernel", "hard_labels", "warmup", "flip", "augmentation", "optimizer", "lr"),
    *("backbone_lr_scale", "head_lr_scale", "weight_decay", "schedule"),
}


def checkpoint(stored: dict[str, Any]) -> None:
    """Bring a checkpoint up to date, in place."""
    saved, arguments = stored["ckb"], stored.setdefault("hyper_parameters", {})
    if saved["format_version"] == CHECKPOINT_VERSION:
        return
    if "settings" not in saved:
        ours = {name: arguments.pop(name) for name in _FIRST_SETTINGS & arguments.keys()}
        saved["settings"] = _LATER_SETTINGS | ours
        # Its optimiser left out a subclass's own layers. ``optimizer`` adds them.
        stored["ckb_optimizer_is_partial"] = True
    saved["settings"], forms = _LATER_SETTINGS | saved["settings"], saved.setdefault("forms", {})
    if forms.get(whole := stored.get("hparams_name")) == "withheld":  # save_hyperparameters(config)
        arguments[whole] = dict(arguments)
        del forms[whole]
    for state in stored.get("callbacks", {}).values():
        if isinstance(state, dict) and "history" in state:
            state.pop("before", None)  # The features of 400 rows of each domain.
    description(saved, stored["state_dict"], "")


def description(saved: dict[str, Any], weights: dict[str, Any], prefix: str) -> None:
    """The part that also describes a wrapped model, whose weights' names start with ``prefix``."""
    if saved["format_version"] == CHECKPOINT_VERSION:
        return
    if (schema := saved["schema"]) and schema["mean"] and schema["columns"]:
        pairs = zip(schema["columns"], schema["mean"], strict=True)  # Version 1 took numbers only.
        numbers = [{"name": name, "kind": "number", "fill": mean} for name, mean in pairs]
        schema["fields"] = schema.get("fields") or numbers
    saved |= {"format_version": CHECKPOINT_VERSION, "trained_on": saved.pop("answered", {})}
    saved |= {"temperature": 1.0, "teacher": None}  # The head itself was scaled.
    for key in [key for key in weights if key.startswith(f"{prefix}objective.terms.")]:
        if key.endswith("._extra_state") and _is_memory(weights[key]):
            saved["teacher"] = _teacher(weights.pop(key), saved["task"] == "classification")


def optimizer(stored: dict[str, Any], head_parameters: int) -> None:
    if stored.pop("ckb_optimizer_is_partial", False):
        for state in stored.get("optimizer_states", ()):
            if (head := state["param_groups"][-1]).get("name") == "head":
                head["params"] = list(range(head["params"][0], head["params"][0] + head_parameters))


def benchmark_flags(stored: dict[str, Any]) -> list[str]:
    """A benchmark's ``settings.json`` as flags. Version 1 has each value as Python printed it."""
    flags = []
    for key, value in stored["settings"].items():
        if stored["format_version"] == 1:
            with suppress(ValueError, SyntaxError):
                value = ast.literal_eval(value)
        flags.append(f"--{key}={value if isinstance(value, str) else json.dumps(value)}")
    return flags


def same_digest(stored: str, now: str) -> bool:
    """Of a domain. Up to version 2, that of image files ended before the part for their bytes."""
    return now.startswith(stored)


def _is_memory(state: Any) -> bool:
    """Whether it is ``NeighbourTerm``'s, which held rows of both domains."""
    return isinstance(state, dict) and (not state or bool(state.keys() & {"voted_at", "written"}))


def _teacher(memory: dict[str, Any], classes: bool) -> dict[str, Any] | None:
    """What the last vote found. It has no network, so a run that goes on fits a new one."""
    if not (vote := memory.get("verdict")):
        return None
    labels, deviation = vote["labels"], vote["deviation"]
    return {
        "progress": memory["voted_at"],
        "classes": classes,
        "estimate": vote["trust"] or None,
        "deviation": [] if deviation is None else deviation.tolist(),
        "source_weights": vote["usage"],
        "source_moments": vote["source_moments"].tolist(),
        "target_moments": [labels.mean(0).tolist(), labels.std(0).tolist()],
    }
