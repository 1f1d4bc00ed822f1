"""Measure the time and memory that large or awkward inputs cost, on generated data.

Usage: python benchmarks/inputs.py [reading] [shapes] [tenfold] [interactions]

With no argument, every part is run:

    reading       Reading a wide and a long CSV file, against pandas.
    interactions  A fit on tables whose label depends on products of columns, against boosted trees.
    shapes        Fits with very many target rows, classes or columns.
    tenfold       A fit on a large target, and on one that is ten times as large.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common.markdown import print_table
from common.timing import CKB_COMMAND, ProcessCost, median_times, process_cost

from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions


class GaussianProblem(NamedTuple):
    """The size of a problem with Gaussian classes, and the deviation of a row about its class."""

    source_rows: int
    target_rows: int
    columns: int
    classes: int
    noise: float


#: The problems of the part ``shapes``, by their names in its table.
AWKWARD_PROBLEMS = {
    "100,000 target rows": GaussianProblem(3000, 100_000, columns=128, classes=10, noise=3),
    "1,000 classes": GaussianProblem(10_000, 5000, columns=128, classes=1000, noise=1.8),
    "20,000 columns": GaussianProblem(2000, 2000, columns=20_000, classes=10, noise=15),
}
#: The problems of the part ``tenfold``.
TENFOLD_PROBLEMS = {
    "100,000 target rows": GaussianProblem(3000, 100_000, columns=128, classes=10, noise=3),
    "1,000,000 target rows": GaussianProblem(3000, 1_000_000, columns=128, classes=10, noise=3),
}
#: The deviation of the random offset by which a Gaussian problem's target is moved.
OFFSET_SCALE = 0.3

#: The rows and the columns of each file in the part ``reading``.
CSV_SHAPES = ((200, 20_000), (1_000_000, 50))
#: A CSV file of more rows than this repeats one block of this many.
CSV_BLOCK_ROWS = 10_000

#: The rows and the columns of each source in the part ``interactions``.
INTERACTION_SHAPES = ((20_000, 12), (200_000, 12), (1_000_000, 50))
#: The rows of each target in the part ``interactions``.
INTERACTION_TARGET_ROWS = 20_000
#: The baseline of ``interactions``. It takes a source, a target, and a file for its accuracy. It is
#: a program, so that its time and memory are those of a whole process, as ours are.
BOOSTED_TREES_PROGRAM = """
import pathlib, sys, pandas
from sklearn.ensemble import HistGradientBoostingClassifier
source, target = map(pandas.read_parquet, sys.argv[1:3])
source_labels = source.pop("label")
target_labels = target.pop("label")
trees = HistGradientBoostingClassifier(random_state=0).fit(source, source_labels)
pathlib.Path(sys.argv[3]).write_text(str(trees.score(target, target_labels)))
"""


def main(*part_names: str) -> None:
    parts: dict[str, Callable[[Path, np.random.Generator], None]] = {
        "reading": time_reading,
        "interactions": time_interactions,
        "shapes": partial(
            time_gaussian_problems, AWKWARD_PROBLEMS, ("source_only", "ckb", "recommended")
        ),
        "tenfold": partial(time_gaussian_problems, TENFOLD_PROBLEMS, ("recommended",)),
    }
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        for name in part_names or parts:
            folder = Path(tempfile.mkdtemp(dir=temporary))
            parts[name](folder, rng)


def time_reading(folder: Path, rng: np.random.Generator) -> None:
    """Print the seconds that our reader and pandas take for each shape of CSV file."""
    path = folder / "table.csv"
    rows = []
    for n_rows, n_columns in CSV_SHAPES:
        write_random_csv(path, n_rows, n_columns, rng)
        readers: dict[str, Callable[[], object]] = {
            "ours": partial(read, path, ReadOptions()),
            "pandas": partial(pd.read_csv, path),
        }
        times = median_times(readers, rounds=1)
        rows.append(
            [f"{n_rows:,} x {n_columns:,}", f"{times['ours']:.1f}", f"{times['pandas']:.1f}"]
        )
    print_table(["Seconds to read a CSV", "ours", "pandas"], rows)


def write_random_csv(path: Path, n_rows: int, n_columns: int, rng: np.random.Generator) -> None:
    """Write a table of random numbers with four decimals, and a label of three classes."""
    block_rows = min(n_rows, CSV_BLOCK_ROWS)
    values = rng.normal(size=(block_rows, n_columns)).round(4)
    block = pd.DataFrame(values).add_prefix("x")
    block = block.assign(label=block.index % 3)

    header, body = block.to_csv(index=False).split("\n", 1)
    n_repeats = n_rows // block_rows
    path.write_text(f"{header}\n{body * n_repeats}")


def time_interactions(folder: Path, rng: np.random.Generator) -> None:
    """Print a whole ``ckb fit`` beside a program that reads the same files and fits trees."""
    source = folder / "s.parquet"
    target = folder / "t.parquet"
    score_file = folder / "score"
    rows = []
    for n_rows, n_columns in INTERACTION_SHAPES:
        draw_interaction_table(n_rows, n_columns, rng).to_parquet(source)
        draw_interaction_table(INTERACTION_TARGET_ROWS, n_columns, rng).to_parquet(target)

        our_cell = measure_fit(source, target, root=folder / str(n_rows))
        trees_command = [sys.executable, "-c", BOOSTED_TREES_PROGRAM, source, target, score_file]
        trees_cost = process_cost(trees_command)
        trees_cell = format_result(float(score_file.read_text()), trees_cost)
        rows.append([f"{n_rows:,} x {n_columns}", our_cell, trees_cell])
    print_table(["Source", "`ckb fit`", "scikit-learn's boosted trees"], rows)


def draw_interaction_table(n_rows: int, n_columns: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw a table whose yes-or-no label depends on products of its first four columns."""
    values = rng.standard_normal((n_rows, n_columns), "float32")
    table = pd.DataFrame(values).add_prefix("x")
    product = 4 * table.x0 * table.x1
    gated_wave = (2 * np.sin(3 * table.x2)).where(table.x3 > 0, 0)
    noisy_logit = product + gated_wave + rng.logistic(size=n_rows)
    return table.assign(label=noisy_logit > 0)


def time_gaussian_problems(
    problems: dict[str, GaussianProblem],
    methods: tuple[str, ...],
    folder: Path,
    rng: np.random.Generator,
) -> None:
    """Print the accuracy, time and memory of a whole ``ckb fit`` for each problem and method."""
    source = folder / "s.npz"
    target = folder / "t.npz"
    rows = []
    for name, problem in problems.items():
        centres = rng.normal(size=(problem.classes, problem.columns))
        offset = OFFSET_SCALE * rng.normal(size=problem.columns)
        write_gaussian_domain(
            source, problem.source_rows, centres, problem.noise, offset=0.0, rng=rng
        )
        write_gaussian_domain(target, problem.target_rows, centres, problem.noise, offset, rng)

        row = [name]
        for method in methods:
            flags = [
                f"--config=method/{method}",
                "--trainer.limit_val_batches=0",
                "--pictures=false",
            ]
            row.append(measure_fit(source, target, folder / name / method, *flags))
        rows.append(row)
    print_table(["Gaussian classes", *methods], rows)


def write_gaussian_domain(
    path: Path,
    n_rows: int,
    centres: np.ndarray,
    noise: float,
    offset: np.ndarray | float,
    rng: np.random.Generator,
) -> None:
    """Write rows that take turns among the class ``centres``, with noise and a common offset."""
    n_classes, n_columns = centres.shape
    labels = np.arange(n_rows) % n_classes
    features = centres[labels] + noise * rng.normal(size=(n_rows, n_columns)) + offset
    np.savez(path, features=features.astype("float16"), labels=labels)


def measure_fit(source: Path, target: Path, root: Path, *flags: str) -> str:
    """Run ``ckb fit`` with its output in the new folder ``root``, and return its table cell."""
    paths = [
        f"--data.source={source}",
        f"--data.target={target}",
        f"--trainer.default_root_dir={root}",
    ]
    cost = process_cost([*CKB_COMMAND, "fit", *flags, *paths])
    summary = json.loads((root / "version_0/summary.json").read_text())
    return format_result(summary["scores"]["test/accuracy"], cost)


def format_result(accuracy: float, cost: ProcessCost) -> str:
    return f"{accuracy:.1%}, {cost.seconds:.0f} s, {cost.megabytes:,.0f} MB"


if __name__ == "__main__":
    main(*sys.argv[1:])
