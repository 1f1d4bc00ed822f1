"""``ckb compare``."""

from argparse import ArgumentParser, ArgumentTypeError
from dataclasses import asdict, replace

from ckb_lightning.files import check_not_input, write_json
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.runs import request
from ckb_lightning.runs.compare import compare_files

FORMAT_VERSION = 1
_NAMES = {"mmd": "MMD²", "kernel_bures": "kernel Bures²", "ckb": "CKB²"}


def run(args: list[str]) -> None:
    options = _parser().parse_args(args[1:])
    if options.output:
        check_not_input(options.output, options.source, options.target, options.ckpt_path)
    for name in ("label_column", "exclude_columns", "categorical_columns", "missing_values"):
        if (given := getattr(options, name)) and given[0].startswith("["):  # As fit takes a list.
            setattr(options, name, request.names(" ".join(given)))
    size = options.image_size or 224
    reading = [  # Neither side needs labels.
        replace(ReadOptions.of(vars(options), side), is_source=False, image_shape=(3, size, size))
        for side in ("source", "target")
    ]
    names = "ckpt_path", "backbone", "task", "image_size", "epsilon", "permutations", "test_size"
    results, counts, basis = compare_files(
        [options.source, options.target],
        reading,
        skip_unreadable=options.skip == "true",
        seed=options.seed,
        **{name: getattr(options, name) for name in names},
    )
    print(f"{counts[0]:,} source and {counts[1]:,} target samples")
    print(f"{'':<15}{'distance':>10}{'p-value':>10}")
    for name, result in results.items():
        print(f"{_NAMES[name]:<15}{result.value:>10.4f}{result.p_value:>10.3f}")
    if basis is None:
        print("CKB needs labels of the same classes on both sides, or --ckpt_path to predict them.")
    else:
        print(f"CKB is conditioned on the {basis} labels.")
    if options.output:
        report = {"format_version": FORMAT_VERSION} | {k: asdict(v) for k, v in results.items()}
        write_json(options.output, report)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("ckb compare", description="Measure how far apart two data sets are.")
    add = parser.add_argument
    for name in ("source", "target"):
        add(f"--data.{name}", dest=name, required=True, help="any input that fit takes")
    features = parser.add_mutually_exclusive_group()
    features.add_argument(
        "--model.backbone", dest="backbone", help="compare this backbone's features"
    )
    features.add_argument("--ckpt_path", help="compare this checkpoint's features")
    add("--epsilon", type=_positive, default=1e-2, help="CKB's regulariser (default: 0.01)")
    add("--permutations", type=_count, default=199, help="for the p-values (default: 199)")
    add("--test_size", type=_count, default=300, help="samples a side in the tests (default: 300)")
    add("--seed", type=int, default=0, help="of the samples and the permutations")
    add("--output", help="also write the results to this JSON file")
    for name in ("label_column", "exclude_columns", "categorical_columns"):
        add(f"--data.{name}", dest=name, nargs="+", default=(), help="as in fit")
    add("--data.task", dest="task", choices=["classification", "regression"], help="as in fit")
    add("--data.decimal", dest="decimal", choices=[".", ","], help="as in fit")
    for name in (
        "image_root",
        "target_image_root",
        "text_column",
        "encoding",
        "delimiter",
        "sheet",
        "target_sheet",
    ):
        add(f"--data.{name}", dest=name, help="as in fit")
    for name in ("header", "dayfirst", "channels_last"):
        add(f"--data.{name}", dest=name, type=_boolean, help="as in fit")
    add("--data.missing_values", dest="missing_values", nargs="*", help="as in fit")
    add("--data.first_label", dest="first_label", type=int, choices=[0, 1], help="as in fit")
    add("--data.image_size", dest="image_size", type=_count, help="as in fit")
    add("--data.skip_unreadable", dest="skip", choices=["true", "false"], help="as in fit")
    return parser


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError("must be true or false")
    return text.lower() == "true"


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ArgumentTypeError("must be above 0")
    return float(text)


def _count(text: str) -> int:
    if int(text) < 2:
        raise ArgumentTypeError("must be 2 or more")
    return int(text)
