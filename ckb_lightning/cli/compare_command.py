"""The command ``ckb compare``."""

from dataclasses import asdict, replace

from jsonargparse import ArgumentParser

from ckb_lightning.cli import console
from ckb_lightning.core.errors import InputError
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.settings import with_names_as_text
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.runs import options
from ckb_lightning.runs.file_comparison import compare_files
from ckb_lightning.runs.options import TEXT, Flag
from ckb_lightning.storage.files import check_not_input, write_json

_COMPARISON_VERSION = 1
_FLAGS = {
    "ckpt_path": Flag(TEXT, None, "Compare this checkpoint's features."),
    "model.backbone": Flag(TEXT, None, "Compare this backbone's features."),
    "epsilon": Flag(float, 1e-2, "CKB's regulariser."),
    "permutations": Flag(int, 199, "For the p-values."),
    "test_size": Flag(int, 300, "Samples a side in the tests."),
    "seed": Flag(int, 0, "Of the samples and the permutations."),
    "output": Flag(TEXT, None, "Also write the results to this JSON file."),
}
_ONLY_FOR_TRAINING = {
    *("batch_size", "target_labels", "val_fraction", "num_workers", "steps_per_epoch"),
    *("seed", "benchmark", "root", "download"),
}


def run_command(command: str, args: list[str]) -> None:
    parser = ArgumentParser(
        prog=f"ckb {command}", description="", exit_on_error=False, allow_abbrev=False
    )
    options.add_flags(parser, _FLAGS)
    options.add_data_flags(parser, set(DomainPair.setting_names()) - _ONLY_FOR_TRAINING)
    flags = options.parse_flags(parser, args)
    data = with_names_as_text(vars(flags.data))
    if not (isinstance(data["source"], str) and data["target"]):
        raise InputError("'ckb compare' needs one --data.source and one --data.target.")
    if flags.ckpt_path and flags.model.backbone:
        raise InputError("Features come from --model.backbone or from --ckpt_path. Give one.")
    if not 0 < flags.epsilon < float("inf") or min(flags.permutations, flags.test_size) < 2:
        raise InputError("--epsilon must be above 0, and --permutations and --test_size 2 or more.")
    if flags.output:
        check_not_input(flags.output, data["source"], data["target"], flags.ckpt_path)

    size = data["image_size"] or 224
    reading = [  # Neither side needs labels.
        replace(ReadOptions.of(data, side), is_source=False, image_shape=(3, size, size))
        for side in ("source", "target")
    ]
    settings = {name: data[name] for name in ("task", "image_size", "skip_unreadable")}
    for name in ("ckpt_path", "epsilon", "permutations", "test_size", "seed"):
        settings[name] = flags[name]
    results, counts, basis = compare_files(
        [data["source"], data["target"]], reading, backbone=flags.model.backbone, **settings
    )
    print(console.comparison_text(results, counts, basis))
    if flags.output:
        content = {name: asdict(result) for name, result in results.items()}
        write_json(flags.output, {"format_version": _COMPARISON_VERSION} | content)
