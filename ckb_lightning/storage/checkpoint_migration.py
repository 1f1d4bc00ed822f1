"""Every step from an older checkpoint to today's format. Each changes the loaded dict in place.

Checkpoints of version 1 are from release 0.1.0, of version 2 from 0.2.0, and of version 3 from
0.3.0. Beside Lightning's own entries, a checkpoint has the entry "ckb". That is called its
*description* here: it has the format's version, the model's settings, its schema, and whatever else
is not a weight.

The default method is *self-training*: a *teacher* gives the target pseudo-labels, which the network
learns. The *stack* is a model of the source alone, whose predictions are blended with the
network's. The *schema* says what the model takes and gives, and the *reference* holds aggregates of
the fit's data, which later data is compared with.
"""

from typing import Any

import numpy as np
import torch

from ckb_lightning.storage.config_migration import migrate_model_settings, rename_num_outputs

CHECKPOINT_VERSION = 4

#: A checkpoint's "custom_forward" names the user's subclass that predicting needs, or is None.
#: Older checkpoints did not name the class, so one that holds a subclass's layers gets this value.
UNNAMED_SUBCLASS = "?"

#: A part of a checkpoint, whose keys depend on its version.
Stored = dict[str, Any]

#: The arguments that checkpoints of version 1 or 2 lacked, with values that describe what they did.
_SETTINGS_SINCE_VERSION_3: Stored = {
    "class_weights": None,
    "embedding_precision": "float32",
    "open_set": False,
    "unfreeze": 0.0,
    "false_unknown_rate": 0.1,
}
#: All the arguments that version 1 had. Any others among its hyperparameters are a subclass's.
_SETTINGS_OF_VERSION_1 = {
    "alignment_weight",
    "augmentation",
    "backbone",
    "backbone_lr_scale",
    "batch_norm",
    "bottleneck",
    "epsilon",
    "feature_kernel",
    "flip",
    "freeze_backbone",
    "hard_labels",
    "head_lr_scale",
    "in_features",
    "label_kernel",
    "layer_order",
    "losses",
    "lr",
    "num_outputs",
    "optimizer",
    "pretrained",
    "schedule",
    "warmup",
    "weight_decay",
}
#: The DataModule's settings that the schema holds from version 4 on, with their names there.
_READING_OPTIONS = {
    "exclude_columns": "exclude_columns",
    "id_column": "id_column",
    "text_column": "text_column",
    "decimal": "decimal",
    "missing_values": "missing_values",
    "encoding": "encoding",
    "delimiter": "delimiter",
    "header": "header",
    "dayfirst": "dayfirst",
    "channels_last": "channels_last",
    "label_column": "label_columns",
}


def migrate_checkpoint(checkpoint: Stored) -> None:
    """Bring a whole checkpoint up to date."""
    description = checkpoint["ckb"]
    if description["format_version"] == CHECKPOINT_VERSION:
        return

    checkpoint.setdefault("hyper_parameters", {})
    if description["format_version"] < 3:
        _settings_to_version_3(checkpoint)
    teacher = migrate_description(description, checkpoint["state_dict"], prefix="")
    _settings_to_version_4(checkpoint)

    # Today the teacher is stored as the state of a callback, and not in the description.
    if teacher is not None:
        checkpoint.setdefault("callbacks", {})["SelfTraining"] = {"teacher": teacher}

    # A weight under any other name belongs to a layer that a subclass added.
    our_prefixes = ("network.", "objective.")
    if not all(name.startswith(our_prefixes) for name in checkpoint["state_dict"]):
        description["custom_forward"] = UNNAMED_SUBCLASS


def migrate_description(description: Stored, weights: Stored, prefix: str) -> Stored | None:
    """Bring a description up to date. It is a checkpoint's, or that of a model inside another.

    Args:
        description: The description, which is changed in place.
        weights: The model's ``state_dict``. The state of self-training's old loss term is removed.
        prefix: What the names of the model's weights start with. It is "" for a whole checkpoint.

    Returns:
        The state of self-training's teacher, which is taken out of the description, or None.
    """
    if description["format_version"] == CHECKPOINT_VERSION:
        return None
    if description["format_version"] < 3:
        _description_to_version_3(description, weights, prefix)

    schema = description["schema"]
    if schema:
        # Older schemas do not say whether each column has its own unit. A table's are taken to.
        schema["own_units"] = bool(schema["columns"])

    # From here on, the description is one of version 3, and becomes one of version 4.
    teacher = description.pop("teacher")
    # "share" is the stack's weight in the blend. It is absent if the model has no stack.
    stack_weight = float(weights.get(f"{prefix}network.stack.share", 0))
    estimates = _estimates_of_teacher(teacher, schema or {}, stack_weight)
    # The class weights move from the reference to the estimates.
    reference = description.setdefault("reference", None)
    if reference:
        class_weights = reference.pop("class_weights", None)
        if class_weights is not None:
            estimates["class_weights"] = class_weights.tolist()
        if schema["kind"] == "texts":
            _add_column_of_blank_texts(reference, schema)

    positive_class, threshold = description.get("decision", (None, None))
    description.update(
        estimates=estimates,
        decision={"positive_class": positive_class, "threshold": threshold},
        network={"outputs": description.pop("outputs")},
        format_version=CHECKPOINT_VERSION,
        custom_forward=None,
        class_offsets=None,
    )
    return teacher


def _add_column_of_blank_texts(reference: Stored, schema: Stored) -> None:
    """Give a reference the input column that counts blank texts, as if its fit had met none."""
    columns = reference["columns"]
    inputs = [column for column in columns if column["role"] == "input"]
    n_events = sum((column["categories"] or len(column["edges"])) + 1 for column in inputs)
    name = schema["fields"][0]["name"] if schema["fields"] else "text"
    columns.insert(len(inputs), {"name": name, "role": "input", "importance": 1.0})

    for profile in filter(None, [reference["source"], reference["target"]]):
        for key, position in [("events", n_events), ("moments", len(inputs))]:
            profile[key] = torch.from_numpy(np.insert(profile[key].numpy(), position, 0, axis=-1))


def migrate_optimizer(checkpoint: Stored, n_head_parameters: int) -> None:
    """Add a subclass's own layers to the optimiser of version 1, which left them out.

    This step comes last, as only the rebuilt model knows how many parameters its head has. It acts
    only on a checkpoint that ``_settings_to_version_3`` has marked.
    """
    if not checkpoint.pop("ckb_optimizer_is_partial", False):
        return
    for state in checkpoint.get("optimizer_states", ()):
        last_group = state["param_groups"][-1]
        if last_group.get("name") == "head":
            first_index = last_group["params"][0]
            last_group["params"] = list(range(first_index, first_index + n_head_parameters))


def is_same_digest(stored: str, current: str) -> bool:
    """Return whether two hashes of a domain's content match.

    Up to version 2, those of image files were shorter, so the stored one may be only a prefix.
    """
    return current.startswith(stored)


def _settings_to_version_3(checkpoint: Stored) -> None:
    """Keep the model's settings apart from the hyperparameters, which may be a subclass's."""
    description = checkpoint["ckb"]
    hyperparameters = checkpoint["hyper_parameters"]
    if "settings" not in description:  # It is of version 1.
        names = _SETTINGS_OF_VERSION_1 & hyperparameters.keys()
        description["settings"] = {name: hyperparameters.pop(name) for name in names}
        # ``migrate_optimizer`` reads this mark, once the model has been rebuilt.
        checkpoint["ckb_optimizer_is_partial"] = True
    description["settings"] = _SETTINGS_SINCE_VERSION_3 | description["settings"]

    # "forms" says how each of a subclass's arguments was stored, and "withheld" means not at all.
    # If the subclass called save_hyperparameters(config), the hyperparameters are the content of
    # that one argument, whose name is in "hparams_name". So it can be restored from them.
    forms = description.setdefault("forms", {})
    config_argument = checkpoint.get("hparams_name")
    if forms.get(config_argument) == "withheld":
        hyperparameters[config_argument] = dict(hyperparameters)
        del forms[config_argument]

    # The report's callback held the features of 400 rows of each domain, and no row may be kept.
    for state in checkpoint.get("callbacks", {}).values():
        if isinstance(state, dict) and "history" in state:
            state.pop("before", None)


def _description_to_version_3(description: Stored, weights: Stored, prefix: str) -> None:
    """Describe a table's columns, and turn self-training's memory of rows into a teacher."""
    schema = description["schema"]
    if schema and schema["mean"] and schema["columns"] and not schema.get("fields"):
        # Version 1 took only columns of numbers, and filled their gaps with the mean.
        schema["fields"] = [
            {"name": name, "kind": "number", "fill": mean}
            for name, mean in zip(schema["columns"], schema["mean"], strict=True)
        ]

    # These are the hashes of the target rows whose labels the model has learnt.
    description["trained_on"] = description.pop("answered", {})
    description["temperature"] = 1.0  # Calibration used to scale the head's own weights instead.
    description["teacher"] = None
    for key in list(weights):
        is_of_term = key.startswith(f"{prefix}objective.terms.") and key.endswith("._extra_state")
        if is_of_term and _is_self_training_memory(weights[key]):
            description["teacher"] = _teacher_of_memory(weights.pop(key), description["task"])


def _is_self_training_memory(state: object) -> bool:
    """Return whether a loss term's state is that of self-training, which was then a loss term.

    That state is empty, or has one of two keys. It could hold rows of data, so it is not kept.
    """
    if not isinstance(state, dict):
        return False
    return not state or "voted_at" in state or "written" in state


def _teacher_of_memory(memory: Stored, task_name: str) -> Stored | None:
    """Return a teacher's state from self-training's last pseudo-labels, or None if it had none.

    This teacher has no network, so a run that goes on fits a new one.
    """
    # The old names are: "verdict" for the last pseudo-labels and what was known of them, "trust"
    # for their estimated accuracy, and "usage" for each source's weight. "moments" are the mean and
    # the deviation of each output's labels.
    vote = memory.get("verdict")
    if not vote:
        return None

    deviation = []
    if vote["deviation"] is not None:
        deviation = vote["deviation"].tolist()
    pseudo_labels = vote["labels"]
    return {
        "progress": memory["voted_at"],
        "classes": task_name == "classification",
        "estimate": vote["trust"] or None,
        "deviation": deviation,
        "source_weights": vote["usage"],
        "source_moments": vote["source_moments"].tolist(),
        "target_moments": [pseudo_labels.mean(0).tolist(), pseudo_labels.std(0).tolist()],
    }


def _estimates_of_teacher(teacher: Stored | None, schema: Stored, stack_weight: float) -> Stored:
    """Return what a teacher of version 3 knew about the fit, as the fields of ``FitEstimates``.

    That class now holds such results, like the estimated accuracy, apart from the teacher.
    """
    if teacher is None or not teacher["target_moments"]:  # There were no pseudo-labels.
        return {}

    # The teacher's errors were in standardised units, and the estimates are in the labels' own.
    deviation = teacher["deviation"]
    if schema.get("label_std") and deviation:
        deviation = [size * std for size, std in zip(deviation, schema["label_std"], strict=True)]

    estimates = {
        "estimate": teacher["estimate"],
        # A model was calibrated if it had an estimate of its accuracy.
        "has_temperature": bool(teacher["estimate"]),
        "deviation": deviation,
        "adaptation": 1 - stack_weight,  # The network's weight in the blend.
        "source_weights": teacher["source_weights"],
    }
    is_regression = not teacher["classes"]
    if is_regression and not stack_weight:
        estimates["label_moments"] = [teacher["source_moments"], teacher["target_moments"]]
    return estimates


def _settings_to_version_4(checkpoint: Stored) -> None:
    """Copy what predicting needs out of the training settings, and update those settings."""
    description = checkpoint["ckb"]
    settings = description["settings"]

    description["network"].update(
        widths=settings["bottleneck"],
        layer_order=settings["layer_order"],
        frozen=settings["freeze_backbone"],
        target_statistics=settings["batch_norm"] == "target" and bool(settings["losses"]),
    )
    if settings["class_weights"]:  # Weighted probabilities are not calibrated.
        description["estimates"]["has_temperature"] = False
    if description["schema"]:
        data_settings = checkpoint.get("datamodule_hyper_parameters", {})
        description["schema"]["reading"] = _reading_options(data_settings)

    migrate_model_settings(settings)  # In place, it moves self-training out of the "losses".
    _hyperparameters_to_version_4(checkpoint["hyper_parameters"], description)


def _reading_options(data_settings: Stored) -> Stored:
    """Return the DataModule's settings for reading files that were set, by their new names."""
    options = {}
    for setting, option in _READING_OPTIONS.items():
        if data_settings.get(setting) is not None:
            options[option] = data_settings[setting]
    return options


def _hyperparameters_to_version_4(hyperparameters: Stored, description: Stored) -> None:
    """Update the constructor's arguments. A subclass's own, which "forms" lists, stay."""
    forms = description["forms"]
    if "losses" in hyperparameters and "losses" not in forms:
        hyperparameters["losses"] = description["settings"]["losses"]
        hyperparameters["self_training"] = description["settings"]["self_training"]

    if description["task"] == "regression":
        hyperparameters.pop("num_classes", None)
    elif "num_outputs" not in forms:
        rename_num_outputs(hyperparameters)  # It becomes "num_classes".
