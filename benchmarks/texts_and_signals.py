"""Compare default fits on raw texts and signals with what a user would try first.

Usage: python benchmarks/texts_and_signals.py DATA {texts,signals} [SEEDS]

DATA holds reviews/CATEGORY.csv and signals/person{1,2}.npz. Neither of the two baselines adapts.
One is logistic regression on TF-IDF or on flattened signals. The other, the probe, is logistic
regression on the frozen backbone's embeddings, which the fit itself starts from.
"""

import sys
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from common.domains import LabelledDomain
from common.fits import (
    fit_in_temporary_folder,
    linear_probe_accuracy,
    silence_messages,
    target_accuracy,
)
from common.markdown import print_table
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline

#: The inverse strengths of regularisation from which the baseline for texts chooses.
TFIDF_CS = [1, 10, 100]
#: The folds of the cross-validation that chooses among ``TFIDF_CS``.
TFIDF_FOLDS = 3
#: A ragged signal keeps at least this fraction of its length.
MIN_RAGGED_FRACTION = 0.4
#: A drop-out covers this fraction of a channel's length.
DROP_OUT_FRACTION = 0.2

#: A row of the table: its name, and the accuracies of the baseline, the probe and each seed, in %.
Row = tuple[str, list[float]]


def main(data: str, kind: str, seeds: str = "3") -> None:
    n_seeds = int(seeds)
    measure = {"texts": measure_texts, "signals": measure_signals}[kind]
    accuracies = dict(measure(Path(data), n_seeds))
    accuracies["Mean"] = list(np.mean(list(accuracies.values()), axis=0))

    rows = []
    for name, row in accuracies.items():
        cells = [f"{accuracy:.1f}" for accuracy in row]
        rows.append([name, *cells])
    baseline_name = "TF-IDF" if kind == "texts" else "flattened"
    seed_names = [f"seed {seed}" for seed in range(n_seeds)]
    print_table(["Accuracy, %", baseline_name, "probe", *seed_names], rows)


def measure_texts(data: Path, n_seeds: int) -> Iterator[Row]:
    """Yield a row for each ordered pair of product categories."""
    categories = sorted((data / "reviews").glob("*.csv"))
    for source, target in permutations(categories, 2):
        baseline = tfidf_accuracy(source, target)
        accuracies = probe_and_fit_accuracies(source, target, n_seeds)
        yield f"{source.stem} → {target.stem}", [baseline, *accuracies]


def tfidf_accuracy(source_path: Path, target_path: Path) -> float:
    """Return the accuracy, in %, of logistic regression on TF-IDF of words and pairs of words."""
    source = pd.read_csv(source_path, keep_default_na=False)
    target = pd.read_csv(target_path, keep_default_na=False)
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    model = make_pipeline(vectorizer, LogisticRegressionCV(Cs=TFIDF_CS, cv=TFIDF_FOLDS))
    model.fit(source.text, source.label)
    return 100 * model.score(target.text, target.label)


def measure_signals(data: Path, n_seeds: int) -> Iterator[Row]:
    """Yield a row for each kind of damage, in each direction between the two people."""
    rng = np.random.default_rng(0)
    people = {number: np.load(data / f"signals/person{number}.npz") for number in (1, 2)}

    def load(person: int, damage: str) -> LabelledDomain[np.ndarray]:
        signals = damage_signals(people[person]["features"], damage, rng)
        return LabelledDomain(signals, people[person]["labels"])

    for damage in ("whole", "ragged", "drop-outs"):
        for source_person, target_person in permutations(people):
            source = load(source_person, damage)
            target = load(target_person, damage)
            # This run only prepares the flattened signals for logistic regression. Its own model,
            # from the shipped config that does not adapt, is not scored.
            flat_run = fit_in_temporary_folder(
                "method/source_only", source=flatten(source), target=flatten(target), seed=0
            )
            baseline = linear_probe_accuracy(flat_run)
            accuracies = probe_and_fit_accuracies(source, target, n_seeds)
            yield f"{damage}, {source_person} → {target_person}", [baseline, *accuracies]


def damage_signals(signals: np.ndarray, damage: str, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of signals, (rows, channels, steps), with NaN at the steps that are lost.

    Args:
        signals: The recordings.
        damage: ``"whole"`` loses nothing, ``"ragged"`` cuts each recording to a random length, and
            ``"drop-outs"`` loses one random stretch of each channel.
        rng: The source of the random lengths and stretches. Both are drawn for every damage.
    """
    n_rows, n_channels, length = signals.shape
    min_length = int(MIN_RAGGED_FRACTION * length)
    ragged_ends = rng.integers(min_length, length + 1, (n_rows, 1, 1))
    gap_length = DROP_OUT_FRACTION * length
    gap_starts = rng.integers(0, int((1 - DROP_OUT_FRACTION) * length), (n_rows, n_channels, 1))

    steps = np.arange(length)
    lost_steps = {
        "whole": np.zeros(length, dtype=bool),
        "ragged": steps >= ragged_ends,
        "drop-outs": (steps >= gap_starts) & (steps < gap_starts + gap_length),
    }
    return np.where(lost_steps[damage], np.nan, signals)


def flatten(domain: LabelledDomain[np.ndarray]) -> LabelledDomain[np.ndarray]:
    """Return each signal as one vector, with 0 at its lost steps."""
    vectors = np.nan_to_num(domain.inputs).reshape(domain.n_rows, -1)
    return LabelledDomain(vectors, domain.labels)


def probe_and_fit_accuracies(
    source: Path | LabelledDomain[np.ndarray],
    target: Path | LabelledDomain[np.ndarray],
    n_seeds: int,
) -> list[float]:
    """Return the probe's accuracy on the first fit's embeddings, and then each fit's own, in %."""
    runs = [
        fit_in_temporary_folder(source=source, target=target, seed=seed) for seed in range(n_seeds)
    ]
    return [linear_probe_accuracy(runs[0]), *map(target_accuracy, runs)]


if __name__ == "__main__":
    silence_messages()
    main(*sys.argv[1:])
