"""Fits on image files, beside logistic regression on the frozen backbone's features.

Usage: python benchmarks/images.py FOLDER [--pairs photo:sketch ...] [--fine_tune] [...]
FOLDER has a subfolder for each domain, as Office-31 and PACS do.
"""

import argparse
import logging
import multiprocessing
import time
import warnings
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from measuring import default_fit, linear_probe, print_table


def measure(options: argparse.Namespace, job: tuple[str, int]) -> list[float]:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    source, target = (options.folder / name for name in job[0].split(":"))
    fit = partial(default_fit, source, target, job[1], "images", data={"image_size": options.size})
    backbone = {"backbone": options.backbone} if options.backbone else {}
    run, frozen = fit(model=backbone | {"freeze_backbone": True})
    found = [linear_probe(run), frozen]
    short: dict[str, Any] = {}
    if options.short:
        short = {
            "data": {"image_size": options.size, "batch_size": 16},
            "trainer": {"max_steps": 200},
        }
    for changes in options.fine_tune:
        start, model = time.perf_counter(), backbone | {"freeze_backbone": False} | changes
        found += [fit(model=model, **short)[1], time.perf_counter() - start]
    print(*job, *np.round(found, 1), flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add: Any = parser.add_argument
    add("folder", type=Path)
    add("--pairs", nargs="+", help="Each as SOURCE:TARGET. By default all.")
    add("--seeds", type=int, default=3)
    add("--size", type=int, default=224)
    add("--backbone")
    add("--short", action="store_true", help="Fine-tune for 200 steps of 16, as a CPU can.")
    add("--jobs", type=int, default=1, help="Runs at a time.")
    add(
        "--fine_tune",
        **{"action": "append", "nargs": "?", "const": {}, "default": [], "type": yaml.safe_load},
        help="Also fine-tune, with any of the model's arguments as {lr: 0.01}. It may be repeated.",
    )
    options = parser.parse_args()
    domains = sorted(path.name for path in options.folder.iterdir() if path.is_dir())
    pairs = options.pairs or list(map(":".join, permutations(domains, 2)))
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        runs = pool.map(partial(measure, options), product(pairs, range(options.seeds)), 1)
    found = np.reshape(runs, (len(pairs), options.seeds, -1))
    rows = (
        [name, *(f"{x.mean():.1f} ± {x.std(ddof=len(x) > 1):.1f}" for x in values.T)]
        for name, values in zip([*pairs, "Mean"], [*found, found.mean(0)], strict=True)
    )
    tuned = ["fine-tuned", "seconds"] * len(options.fine_tune)
    print_table(["Accuracy, %", "probe", "frozen", *tuned], rows)


if __name__ == "__main__":
    main()
