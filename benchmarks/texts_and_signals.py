"""Raw texts against prepared features, and signals against flattening them.

Usage: python benchmarks/texts_and_signals.py DATA
DATA holds reviews/CATEGORY.csv, signals/person{1,2}.npz and shifts/amazon_reviews_minilm.
"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from measuring import print_table

from ckb_lightning import from_config


def scores(pairs: list[tuple[Any, Any]], **data: Any) -> list[str]:
    """Of ``source_only`` and ``recommended``: the mean over the pairs, and over three seeds."""

    def accuracy(method: str, seed: int, source: Any, target: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            run = from_config(
                f"method/{method}",
                data=data | {"source": source, "target": target},
                trainer={
                    "default_root_dir": folder,
                    "limit_val_batches": 0,
                    "enable_progress_bar": False,
                },
                seed_everything=seed,
                pictures=False,
            )
            return 100 * run.fit().summary["scores"]["test/accuracy"]

    cells = []
    for method in ("source_only", "recommended"):
        means = [np.mean([accuracy(method, seed, *pair) for pair in pairs]) for seed in range(3)]
        cells.append(f"{np.mean(means):.1f} ± {np.std(means, ddof=1):.1f}")
    return cells


def main(data: Path) -> None:
    def both_ways(first: Any, second: Any) -> list[tuple[Any, Any]]:
        return [(first, second), (second, first)]

    people = [data / f"signals/person{number}.npz" for number in (1, 2)]
    flat = [
        (x["features"].reshape(len(x["labels"]), -1), x["labels"]) for x in map(np.load, people)
    ]
    raw = [data / f"reviews/{name}.csv" for name in ("books", "kitchen")]
    prepared = [data / f"shifts/amazon_reviews_minilm/{path.stem}.npz" for path in raw]
    tasks: dict[str, tuple[list[Any], dict[str, str]]] = {
        "Signals, through `rocket`": (people, {}),
        "Signals, flattened": (flat, {}),
        "Reviews, as texts": (raw, {"text_column": "text"}),
        "Reviews, as prepared features": (prepared, {}),
    }
    rows = ([name, *scores(both_ways(*pair), **flags)] for name, (pair, flags) in tasks.items())
    print_table(["Target accuracy, %", "`source_only`", "`recommended`"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    main(Path(sys.argv[1]))
