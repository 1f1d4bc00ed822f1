"""How fast tables are read against pandas, and what the recipe costs on awkward shapes.

Usage: python benchmarks/inputs.py [reading] [shapes] [tenfold] [interactions]
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measuring import median_times, print_table, process_cost

from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions

RNG = np.random.default_rng(0)
#: The source's rows, the target's, the columns, the classes and the noise.
AWKWARD = {
    "100,000 target rows": (3000, 100_000, 128, 10, 3),
    "1,000 classes": (10_000, 5000, 128, 1000, 1.8),
    "20,000 columns": (2000, 2000, 20_000, 10, 15),
}
TENFOLD = {f"{rows:,} target rows": (3000, rows, 128, 10, 3) for rows in (100_000, 1_000_000)}
_TREES = """
import pathlib, sys, pandas
from sklearn.ensemble import HistGradientBoostingClassifier
source, target = map(pandas.read_parquet, sys.argv[1:3])
labels, truth = source.pop("label"), target.pop("label")
trees = HistGradientBoostingClassifier(random_state=0).fit(source, labels)
pathlib.Path(sys.argv[3]).write_text(str(trees.score(target, truth)))
"""


def reading(folder: Path) -> None:
    rows = []
    for count, width in ((200, 20_000), (1_000_000, 50)):
        block = pd.DataFrame(RNG.normal(size=(min(count, 10_000), width)).round(4)).add_prefix("x")
        header, body = block.assign(label=block.index % 3).to_csv(index=False).split("\n", 1)
        (path := folder / "table.csv").write_text(f"{header}\n{body * (count // len(block))}")
        runs = {"ours": partial(read, path, ReadOptions()), "pandas": partial(pd.read_csv, path)}
        times = median_times(runs, 1)  # type: ignore[arg-type]
        rows.append([f"{count:,} x {width:,}", *(f"{x:.1f}" for x in times.values())])
    print_table(["Seconds to read a CSV", "ours", "pandas"], rows)


def shapes(folder: Path, cases: dict[str, Any], methods: tuple[str, ...]) -> None:
    rows = []
    for name, (sources, targets, width, classes, noise) in cases.items():
        centres, offset = RNG.normal(size=(classes, width)), 0.3 * RNG.normal(size=width)
        for side, count in (("s", sources), ("t", targets)):
            labels = np.arange(count) % classes
            features = (
                centres[labels] + noise * RNG.normal(size=(count, width)) + offset * (side == "t")
            )
            np.savez(folder / side, features=features.astype("float16"), labels=labels)
        cells = []
        for method in methods:
            root = folder / name / method
            flags = [f"--data.source={folder}/s.npz", f"--data.target={folder}/t.npz"]
            flags += [f"--trainer.default_root_dir={root}", "--trainer.limit_val_batches=0"]
            fit = [sys.executable, "-m", "ckb_lightning", "fit", f"--config=method/{method}"]
            seconds, megabytes = process_cost([*fit, *flags, "--pictures=false"])
            scores = json.loads((root / "version_0/summary.json").read_text())["scores"]
            cells.append(
                f"{100 * scores['test/accuracy']:.1f}%, {seconds:.0f} s, {megabytes:,.0f} MB"
            )
        rows.append([name, *cells])
    print_table(["Gaussian classes", *methods], rows)


def interactions(folder: Path) -> None:
    """A whole ``ckb fit`` against a script that reads the same files and fits boosted trees."""
    rows = []
    for count, width in ((20_000, 12), (200_000, 12), (1_000_000, 50)):
        for side, size in (("s", count), ("t", 20_000)):
            x = pd.DataFrame(RNG.standard_normal((size, width), "float32")).add_prefix("x")
            odds = 4 * x.x0 * x.x1 + 2 * np.sin(3 * x.x2) * (x.x3 > 0) + RNG.logistic(size=size)
            x.assign(label=odds > 0).to_parquet(folder / f"{side}.parquet")
        files = [f"{folder}/{side}.parquet" for side in "st"]
        flags = [f"--data.source={files[0]}", f"--data.target={files[1]}"]
        flags += [f"--trainer.default_root_dir={(root := folder / str(count))}"]
        ours = process_cost([sys.executable, "-m", "ckb_lightning", "fit", *flags])
        peer = process_cost([sys.executable, "-c", _TREES, *files, str(folder / "score")])
        scores = json.loads((root / "version_0/summary.json").read_text())["scores"]
        found = (scores["test/accuracy"], *ours), (float((folder / "score").read_text()), *peer)
        rows.append(
            [f"{count:,} x {width}", *("{:.1%}, {:.0f} s, {:,.0f} MB".format(*x) for x in found)]
        )
    print_table(["Source", "`ckb fit`", "scikit-learn's boosted trees"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        parts: dict[str, Any] = {
            "reading": reading,
            "interactions": interactions,
            "shapes": partial(shapes, cases=AWKWARD, methods=("source_only", "ckb", "recommended")),
            "tenfold": partial(shapes, cases=TENFOLD, methods=("recommended",)),
        }
        for part in sys.argv[1:] or parts:
            parts[part](Path(tempfile.mkdtemp(dir=temporary)))
