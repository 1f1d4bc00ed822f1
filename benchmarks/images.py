"""Compare fits on image files with a probe: logistic regression on a frozen backbone's embeddings.

Usage: python benchmarks/images.py FOLDER [--pairs photo:sketch ...] [--fine_tune] [...]

FOLDER has a subfolder for each domain, as Office-31 and PACS do. Each pair is fitted with a frozen
backbone, and once more for each --fine_tune. The fits use the recommended method, and the probe
does not adapt.
"""

import multiprocessing
import time
from argparse import ArgumentParser, Namespace
from functools import partial
from itertools import permutations, product
from pathlib import Path

import numpy as np
import yaml
from common.fits import (
    fit_in_temporary_folder,
    linear_probe_accuracy,
    silence_messages,
    target_accuracy,
)
from common.markdown import print_table

#: The steps of fine-tuning with ``--short``, which a CPU can afford.
SHORT_STEPS = 200
#: The batch size of fine-tuning with ``--short``.
SHORT_BATCH_SIZE = 16


def main() -> None:
    options = parse_arguments()
    domains = sorted(path.name for path in options.folder.iterdir() if path.is_dir())
    all_pairs = [f"{source}:{target}" for source, target in permutations(domains, 2)]
    pairs = options.pairs or all_pairs

    jobs = product(pairs, range(options.seeds))
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        results = pool.map(partial(measure, options), jobs, chunksize=1)
    figures = np.reshape(results, (len(pairs), options.seeds, -1))  # (pairs, seeds, columns)

    rows = []
    for pair, pair_figures in zip(pairs, figures, strict=True):
        rows.append([pair, *summarise_seeds(pair_figures)])
    rows.append(["Mean", *summarise_seeds(figures.mean(0))])
    fine_tuning_header = ["fine-tuned", "seconds"] * len(options.fine_tune)
    print_table(["Accuracy, %", "probe", "frozen", *fine_tuning_header], rows)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", nargs="+", help="Each as SOURCE:TARGET. By default all.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--backbone")
    parser.add_argument(
        "--short",
        action="store_true",
        help=f"Fine-tune for {SHORT_STEPS} steps of {SHORT_BATCH_SIZE}, as a CPU can.",
    )
    parser.add_argument("--jobs", type=int, default=1, help="Runs at a time.")
    parser.add_argument(
        "--fine_tune",
        action="append",
        nargs="?",
        const={},
        default=[],
        type=yaml.safe_load,
        help="Also fine-tune, with any of the model's arguments as {lr: 0.01}. It may be repeated.",
    )
    return parser.parse_args()


def measure(options: Namespace, job: tuple[str, int]) -> list[float]:
    """Fit one pair with one seed, and print its figures at once to show progress.

    Returns:
        The accuracies of the probe and the frozen fit, in %, and then the accuracy and the seconds
        of each fine-tuned fit.
    """
    silence_messages()
    pair, seed = job
    source, target = pair.split(":")
    # This shipped config names the default backbone. It brings in the config "frozen" or
    # "fine_tune", according to ``freeze_backbone``.
    config_name = "images"
    fit = partial(
        fit_in_temporary_folder,
        config_name,
        source=options.folder / source,
        target=options.folder / target,
        seed=seed,
    )
    model = {"backbone": options.backbone} if options.backbone else {}
    data = {"image_size": options.size}

    frozen_run = fit(model=model | {"freeze_backbone": True}, data=data)
    figures = [linear_probe_accuracy(frozen_run), target_accuracy(frozen_run)]

    trainer = {}
    if options.short:
        data = data | {"batch_size": SHORT_BATCH_SIZE}
        trainer = {"max_steps": SHORT_STEPS}
    for model_arguments in options.fine_tune:
        tuned_model = model | {"freeze_backbone": False} | model_arguments
        start = time.perf_counter()
        accuracy = target_accuracy(fit(model=tuned_model, data=data, trainer=trainer))
        figures += [accuracy, time.perf_counter() - start]

    print(pair, seed, *np.round(figures, 1), flush=True)
    return figures


def summarise_seeds(figures: np.ndarray) -> list[str]:
    """Return the mean and the deviation of each column of ``figures``, (seeds, columns)."""
    ddof = 1 if len(figures) > 1 else 0  # One seed has no sample deviation, and shows 0.
    return [f"{column.mean():.1f} ± {column.std(ddof=ddof):.1f}" for column in figures.T]


if __name__ == "__main__":
    main()
