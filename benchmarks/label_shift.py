"""Write targets whose class shares are changed, for the label-shift results.

Usage: python benchmarks/label_shift.py DATA OUTPUT
"""

import sys
from pathlib import Path

import numpy as np


def long_tail(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The share that is kept falls tenfold from the first class to the last, in a random order."""
    order = rng.permutation(labels.max() + 1)
    kept = []
    for position, label in enumerate(order):
        rows = rng.permutation(np.flatnonzero(labels == label))
        kept.append(rows[: max(round(len(rows) * 0.1 ** (position / (len(order) - 1))), 1)])
    return np.sort(np.concatenate(kept))


def office(features: Path, output: Path) -> None:
    for seed, domain in enumerate(("webcam", "amazon")):
        data, rng = np.load(features / f"{domain}.npz"), np.random.default_rng(seed)
        x, y = data["features"], data["labels"]
        subsets = {"tail": long_tail(y, rng), "ten": np.flatnonzero(y < 10)}
        for name, rows in subsets.items():
            path = output / f"{domain}_{name}.npz"
            np.savez(path, features=x[rows], labels=y[rows], classes=data["classes"])


def main(data: Path, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    office(data / "office31-features/resnet50", output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
