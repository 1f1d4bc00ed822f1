"""Default fits on raw texts and signals, beside what a user would try first.

Usage: python benchmarks/texts_and_signals.py DATA {texts,signals} [SEEDS]
DATA holds reviews/CATEGORY.csv and signals/person{1,2}.npz.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import default_fit, linear_probe, print_table
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline


def texts(data: Path, seeds: int) -> Iterator[tuple[str, list[float]]]:
    for source, target in permutations(sorted((data / "reviews").glob("*.csv")), 2):
        known, new = (pd.read_csv(path, keep_default_na=False) for path in (source, target))
        words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
        plain = make_pipeline(words, LogisticRegressionCV(Cs=[1, 10, 100], cv=3))
        baseline = 100 * plain.fit(known.text, known.label).score(new.text, new.label)
        runs = [default_fit(source, target, seed) for seed in range(seeds)]
        yield (
            f"{source.stem} → {target.stem}",
            [baseline, linear_probe(runs[0][0]), *(x for _, x in runs)],
        )


def signals(data: Path, seeds: int) -> Iterator[tuple[str, list[float]]]:
    """As recorded, cut to random lengths of 40% or more, and with a fifth of each channel lost."""
    random = np.random.default_rng(0)

    def damaged(rows: np.ndarray, how: str) -> np.ndarray:
        steps = np.arange(length := rows.shape[2])
        ends = random.integers(0.4 * length, length + 1, (len(rows), 1, 1))
        starts = random.integers(0, 0.8 * length, (*rows.shape[:2], 1))
        lost = (steps >= starts) & (steps < starts + 0.2 * length)
        return np.where(
            {"whole": False, "ragged": steps >= ends, "drop-outs": lost}[how], np.nan, rows
        )

    people = {number: np.load(data / f"signals/person{number}.npz") for number in (1, 2)}
    for how in ("whole", "ragged", "drop-outs"):
        for first, second in permutations(people):
            pair = [
                (damaged(people[n]["features"], how), people[n]["labels"]) for n in (first, second)
            ]
            flat = [(np.nan_to_num(x).reshape(len(x), -1), y) for x, y in pair]
            baseline = linear_probe(default_fit(flat[0], flat[1], 0, "method/source_only")[0])
            runs = [default_fit(pair[0], pair[1], seed) for seed in range(seeds)]
            yield (
                f"{how}, {first} → {second}",
                [baseline, linear_probe(runs[0][0]), *(x for _, x in runs)],
            )


def main(data: str, kind: str, seeds: str = "3") -> None:
    found = dict({"texts": texts, "signals": signals}[kind](Path(data), int(seeds)))
    found["Mean"] = list(np.mean(list(found.values()), 0))
    plain = "TF-IDF" if kind == "texts" else "flattened"
    header = ["Accuracy, %", plain, "probe", *(f"seed {seed}" for seed in range(int(seeds)))]
    print_table(header, ([name, *(f"{x:.1f}" for x in row)] for name, row in found.items()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    main(*sys.argv[1:])
