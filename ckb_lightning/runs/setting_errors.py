"""The one-line errors for settings that are unknown, invalid, or at odds with a checkpoint.

A setting's *key* is its dotted name, such as ``model.lr``. Nothing here imports Lightning.
"""

import re
from collections.abc import Collection, Iterable

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import did_you_mean
from ckb_lightning.runs.setting_keys import GROUPS

#: The parser's own error is cut off after this many characters.
_MAX_ERROR_LENGTH = 450
#: Where a setting may have several types, the parser explains why the value has none of them. Each
#: of these patterns in that explanation is replaced, in this order, so that the cause stands out.
_PLAINER_WORDING = {
    r"Does not validate against any of the Union subtypes Subtypes: .*? Errors: ": "",
    r"(\. Got value: Namespace\(| Given value type: <class 'jsonargparse).*": "",
    r" Given value type: <class '[\w.]+'>": "",
    r" ?- Expected a <class 'NoneType'>": "",
    r"- Expected a typing\.Literal\[[^]]*\] - Type .*? or a callable class: ": "",
    r"- Expected a typing\.Literal\[([^]]*)\]": r"It is none of \1.",
    r"- Expected a dot import path string: (\S+)": r"Nor is a class \1 known.",
    r": - ": ": ",
}
#: Names that people often type, and the settings that they mean.
_INTENDED_SETTINGS = {
    "seed": "seed_everything",
    "learning_rate": "model.lr",
    "ckpt": "ckpt_path",
    "checkpoint": "ckpt_path",
    "epochs": "trainer.max_epochs",
}


def check_known(keys: Iterable[str], known_keys: Collection[str]) -> None:
    """Check that each key is a known one, or lies within one as ``model.losses.ckb`` does.

    Raises:
        InputError: For the first unknown key, with a hint at what was meant.
    """
    for key in keys:
        if key in GROUPS:  # It is "model", "data" or "trainer" as a whole.
            continue
        if any(key == known or key.startswith(f"{known}.") for known in known_keys):
            continue
        hint = _hint_for(key, known_keys)
        raise InputError(f"There is no setting '{key}'{hint}. --help lists them all.")


def _hint_for(key: str, known_keys: Collection[str]) -> str:
    """Return " (did you mean ...?)" for an unknown key, or an empty string."""
    last_part = key.rpartition(".")[2]
    intended = _INTENDED_SETTINGS.get(last_part)
    if intended in known_keys:
        return f" (did you mean '{intended}'?)"

    # The group may have been left out, as in lr for model.lr.
    for known in known_keys:
        if known.endswith(f".{key}"):
            return f" (did you mean '{known}'?)"

    return did_you_mean(key, known_keys)  # It looks for a similar spelling.


def parser_error(error: Exception) -> InputError:
    """Return an error of jsonargparse's as an ``InputError`` of one line."""
    text = re.sub(r"\s+", " ", str(error))
    text = text.replace("Parser key ", "")  # jsonargparse puts these words before a setting's key.

    # This is how the parser reports --model.losses.NAME.init_args.X if it finds no argument X.
    term_match = re.search(r"NestedArg\(key='(\w+)\.init_args", text)
    if term_match:
        return unknown_term_error(term_match[1])

    for pattern, replacement in _PLAINER_WORDING.items():
        text = re.sub(pattern, replacement, text)
    text = text.rstrip(" .")
    message = f"{text[:_MAX_ERROR_LENGTH]}. Correct it; --help describes it."
    if re.search("Sequence|list|tuple", str(error)):
        message += " Write a list as [16,8]."
    return InputError(message)


def unknown_term_error(term_name: str) -> InputError:
    """Return the error for a flag ``--model.losses.NAME.init_args.X`` that has nothing to set.

    Either the method has no loss term NAME, or that term has no argument X.
    """
    return InputError(
        f"There is no loss term '{term_name}' with that setting. Check its name, and put this flag "
        "after a --config method/NAME that has it."
    )


def missing_checkpoint_error(command: str) -> InputError:
    """Return the error for a command that needs a trained model, and was given none."""
    return InputError(
        f"'ckb {command}' needs a trained model. Add --ckpt_path with a fit's last.ckpt."
    )


def changed_setting_error(key: str, value: object, stored: object) -> InputError:
    """Return the error for a setting whose ``value`` must be the one ``stored`` in a checkpoint."""
    if key == "model.losses" and isinstance(value, dict):
        # If the terms themselves differ, their names are enough to show it.
        names = list(value)
        stored_names = []
        if isinstance(stored, dict):
            stored_names = list(stored)
        if names != stored_names:
            value = names
            stored = stored_names
    return InputError(
        f"{key} is {value}, which differs from the checkpoint's {stored}. It cannot be changed: "
        "leave the setting out, or start a new fit."
    )
