"""The command ``ckb compare``, which measures how far apart two data sets are.

This file parses and checks the flags, and prints the result. ``compare_files`` does the work. The
distances are the maximum mean discrepancy (MMD), kernel Bures, and Conditional Kernel Bures (CKB),
which also needs labels. Each comes with the p-value of a permutation test.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal

from jsonargparse import Namespace

from ckb_lightning.core.defaults import DEFAULT_EPSILON, DEFAULT_IMAGE_SIZE
from ckb_lightning.core.errors import InputError
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.settings import with_names_as_text
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.runs import options
from ckb_lightning.runs.comparison_features import FeatureSettings
from ckb_lightning.runs.file_comparison import ComparisonSettings, FileComparison, compare_files
from ckb_lightning.runs.options import Flag
from ckb_lightning.storage.files import check_not_input, write_json

#: The version of the format of the JSON file that ``--output`` names.
_FORMAT_VERSION = 1

_FLAGS = {
    "ckpt_path": Flag(str | None, None, "Compare this checkpoint's features."),
    "model.backbone": Flag(str | None, None, "Compare this backbone's features."),
    "epsilon": Flag(float, DEFAULT_EPSILON, "CKB's regulariser."),
    "permutations": Flag(int, 199, "For the p-values."),
    "test_size": Flag(int, 300, "Samples a side in the tests."),
    "seed": Flag(int, 0, "Of the samples and the permutations."),
    "output": Flag(str | None, None, "Also write the results to this JSON file."),
}
#: The data's settings that only training uses. All the others are flags of this command too.
_TRAINING_DATA_SETTINGS = {
    "batch_size",
    "target_labels",
    "val_fraction",
    "num_workers",
    "steps_per_epoch",
    "seed",
    "benchmark",
    "root",
    "download",
}
#: How the printed table names each distance. The values are squared distances.
_DISTANCE_TITLES = {"mmd": "MMD²", "kernel_bures": "kernel Bures²", "ckb": "CKB²"}


def run_command(command: str, args: list[str]) -> None:
    """Run ``ckb compare`` with the flags ``args``: print the distances, and write any output."""
    parser = options.new_parser(command)
    options.add_flags(parser, _FLAGS)
    options.add_data_flags(parser, set(DomainPair.setting_names()) - _TRAINING_DATA_SETTINGS)
    flags = options.parse_flags(parser, args)
    data = with_names_as_text(vars(flags.data))  # A column or a sheet may be named by a number.
    _check_flags(flags, data)

    paths = [data["source"], data["target"]]
    read_options = [_read_options(data, "source"), _read_options(data, "target")]
    feature_settings = FeatureSettings(
        ckpt_path=flags.ckpt_path,
        backbone=flags.model.backbone,
        task=data["task"],
        image_size=data["image_size"],
        skip_unreadable=data["skip_unreadable"],
    )
    settings = ComparisonSettings(flags.epsilon, flags.permutations, flags.test_size, flags.seed)
    comparison = compare_files(paths, read_options, feature_settings, settings)

    print(_format_comparison(comparison))
    if flags.output:
        distances = {name: asdict(distance) for name, distance in comparison.distances.items()}
        write_json(flags.output, {"format_version": _FORMAT_VERSION, **distances})


def _check_flags(flags: Namespace, data: Mapping[str, Any]) -> None:
    """Raise an ``InputError`` for flags that are missing, out of range, or in conflict."""
    has_one_source = isinstance(data["source"], str)  # Several would be a list.
    if not (has_one_source and data["target"]):
        raise InputError("'ckb compare' needs one --data.source and one --data.target.")
    if flags.ckpt_path and flags.model.backbone:
        raise InputError("Features come from --model.backbone or from --ckpt_path. Give one.")
    if not 0 < flags.epsilon < math.inf or flags.permutations < 2 or flags.test_size < 2:
        raise InputError("--epsilon must be above 0, and --permutations and --test_size 2 or more.")
    if flags.output:  # It must not replace any of the inputs.
        check_not_input(flags.output, data["source"], data["target"], flags.ckpt_path)


def _read_options(data: dict[str, Any], side: Literal["source", "target"]) -> ReadOptions:
    """Return how to read one of the two files, from the data's settings."""
    size = data["image_size"] or DEFAULT_IMAGE_SIZE
    # With ``is_source``, every row would need a label. Here neither file needs any. The 3 channels
    # are only a default: a checkpoint's image shape, or the files' own channels, replace them.
    return replace(
        ReadOptions.from_settings(data, side), is_source=False, image_shape=(3, size, size)
    )


def _format_comparison(comparison: FileComparison) -> str:
    """Return the table of distances and p-values, with a note on anything that is missing."""
    lines = [
        f"{comparison.source_rows:,} source and {comparison.target_rows:,} target samples",
        f"{'':<15}{'distance':>10}{'p-value':>10}",
    ]
    for name, distance in comparison.distances.items():
        line = f"{_DISTANCE_TITLES[name]:<15}{distance.value:>10.4f}"
        if distance.p_value:  # It is None if there was no test, and is never 0.
            line += f"{distance.p_value:>10.3f}"
        lines.append(line)

    # With a checkpoint, only rows that it did not learn from are tested, and a side may have too
    # few. MMD is always tested if any distance is.
    if comparison.distances["mmd"].p_value is None:
        lines.append(
            "There are no p-values, as the checkpoint learnt from all the rows of one side."
        )
    if comparison.label_kind is None:  # Otherwise it is "true" or "predicted".
        lines.append(
            "CKB needs labels of the same classes on both sides, or --ckpt_path to predict them."
        )
    else:
        lines.append(f"CKB is conditioned on the {comparison.label_kind} labels.")
    return "\n".join(lines)
