"""Write targets whose class shares are changed, for the label-shift results.

Usage: python benchmarks/label_shift.py DATA OUTPUT
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from ckb_lightning.readers.digits import read_demo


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
        subsets = {"all": np.arange(len(y)), "tail": long_tail(y, rng)}
        subsets["ten"] = np.flatnonzero(y < 10)
        subsets["half1"], subsets["half2"] = np.array_split(rng.permutation(len(y)), 2)
        for draw in (1, 2):  # These played no part in designing the recipe.
            rng = np.random.default_rng(100 * draw + seed)
            subsets[f"tail{draw}"] = long_tail(y, rng)
            subsets[f"ten{draw}"] = np.flatnonzero(np.isin(y, rng.permutation(31)[:10]))
        for name, rows in subsets.items():
            path = output / f"{domain}_{name}.npz"
            np.savez(path, features=x[rows], labels=y[rows], classes=data["classes"])


def wine(path: Path, output: Path) -> None:
    """Two halves of one table. A target keeps a seventh of the good wines, or of the poor ones."""
    table = pd.read_csv(path).sample(frac=1, random_state=0, ignore_index=True)
    table["label"] = np.where(table.pop("quality") > 5, "good", "poor")
    table[::2].to_csv(output / "wine.csv", index=False)
    half = table[1::2]
    for label in ("good", "poor"):
        kept = (half.label != label) | (np.arange(len(half)) % 7 == 0)
        half[kept].to_csv(output / f"wine_few_{label}.csv", index=False)


def digits(output: Path) -> None:
    """The quick start's target, with a long tail and with five classes."""
    uci, rng = read_demo("demo:uci"), np.random.default_rng(100)
    labels = np.array(uci.labels, int)
    subsets = {"tail": long_tail(labels, rng)}
    subsets["five"] = np.flatnonzero(np.isin(labels, rng.permutation(10)[:5]))
    for name, rows in subsets.items():
        for row, image in zip(rows, uci.rows.take(rows), strict=True):
            folder = output / f"uci_{name}" / str(labels[row])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image[0]).round().byte().numpy()).save(folder / f"{row}.png")


def main(data: Path, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    office(data / "office31-features/resnet50", output)
    wine(data / "wine/winequality-white.csv", output)
    digits(output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
