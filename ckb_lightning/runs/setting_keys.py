"""The dotted keys by which settings are named, in flags and in configs alike.

Most settings are arguments of the model, the data or the Trainer, and their keys begin with that
*group*, as in ``model.lr``. The rest stand alone, as ``seed_everything`` does.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

Value = TypeVar("Value")

GROUPS = ("model", "data", "trainer")


def setting_of(key: str) -> str:
    """Return the key of the setting that a deeper key lies within.

    Example:
        >>> setting_of("model.losses.ckb.init_args.weight")
        'model.losses'
    """
    return ".".join(key.split(".")[:2])


def keys_of_flags(args: Sequence[str]) -> list[str]:
    """Return the keys that a command line names. The ``+`` of a flag that appends is dropped.

    Example:
        >>> keys_of_flags(["--model.lr", "0.1", "--trainer.callbacks+=Timer"])
        ['model.lr', 'trainer.callbacks']
    """
    keys = []
    for arg in args:
        if arg.startswith("--"):
            flag = arg.partition("=")[0]
            keys.append(flag.removeprefix("--").rstrip("+"))
    return keys


def flags_with_values(args: Sequence[str]) -> list[tuple[str, str]]:
    """Return each flag that has a value, with its first value, whichever way the two are written.

    Example:
        >>> flags_with_values(["--pictures", "-c", "sgd", "--model.lr=0.1"])
        [('-c', 'sgd'), ('--model.lr', '0.1')]
    """
    pairs = []
    for previous, arg in pairwise(["", *args]):
        flag, equals_sign, value = arg.partition("=")
        follows_bare_flag = previous.startswith("-") and "=" not in previous
        if arg.startswith("--") and equals_sign:
            pairs.append((flag, value))
        elif follows_bare_flag and not arg.startswith("-"):
            pairs.append((previous, arg))
    return pairs


def select_group(settings: Mapping[str, Value], group: str) -> dict[str, Value]:
    """Return the settings of one group, by their names within it.

    Example:
        >>> select_group({"model.lr": 0.1, "data.batch_size": 32}, "data")
        {'batch_size': 32}
    """
    prefix = f"{group}."
    selected = {}
    for key, value in settings.items():
        if key.startswith(prefix):
            selected[key.removeprefix(prefix)] = value
    return selected
