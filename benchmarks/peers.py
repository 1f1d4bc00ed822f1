"""Score the deep methods of pytorch-adapt and skada on Office-31's features.

Usage: python benchmarks/peers.py FEATURES [METHOD WEIGHT]...

FEATURES holds amazon.npz, dslr.npz and webcam.npz. A METHOD is LIBRARY:NAME, such as skada:mcc, and
its WEIGHT is the factor on its adaptation loss. Each is scored on all six tasks. With no method,
the script searches methods and weights on two tasks. All get our network, optimiser and schedule.

Install the libraries for this script only:
    pip install --no-deps pytorch-adapt==0.0.83 pytorch-metric-learning==1.6.3 \
        skada==0.6.0 skorch tabulate
"""

import sys
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from common.markdown import print_table
from common.peer_libraries import TrainingData, train_with_pytorch_adapt, train_with_skada

#: The optimiser steps of each fit.
STEPS = 400
#: The function that trains with each library, by the first part of a method's name.
TRAINERS = {"pytorch-adapt": train_with_pytorch_adapt, "skada": train_with_skada}

#: The methods that the search tries.
SEARCH_METHODS = ("pytorch-adapt:mcc", "pytorch-adapt:bnm", "skada:mcc", "skada:dan", "skada:jdot")
#: The weights that the search tries for each method.
SEARCH_WEIGHTS = (0.3, 1, 3)
#: The pairs of source and target that the search uses, as our own baselines' search did.
SEARCH_TASKS = (("amazon", "webcam"), ("dslr", "amazon"))

#: Every pair of source and target, on which a chosen method is scored.
ALL_TASKS = tuple(permutations(("amazon", "dslr", "webcam"), 2))
#: The seeds over which a chosen method is averaged.
SEEDS = (0, 1, 2)


def main(features: str, *choices: str) -> None:
    folder = Path(features)
    if not choices:
        header = [f"weight {weight}" for weight in SEARCH_WEIGHTS]
        print_table(["method", *header], (search_row(folder, name) for name in SEARCH_METHODS))
        return

    methods = choices[0::2]
    weights = map(float, choices[1::2])
    chosen = zip(methods, weights, strict=True)
    rows = (all_tasks_row(folder, method, weight) for method, weight in chosen)
    print_table(["method", "six tasks"], rows)


def search_row(folder: Path, method: str) -> list[str]:
    """Return a method's accuracy at each weight of the search, with seed 0."""
    row = [method]
    for weight in SEARCH_WEIGHTS:
        accuracy = mean_accuracy(folder, SEARCH_TASKS, method, weight, seed=0)
        row.append(f"{accuracy:.1f}")
    return row


def all_tasks_row(folder: Path, method: str, weight: float) -> list[str]:
    """Return a method's accuracy on all the tasks, as a mean and a deviation over the seeds."""
    accuracies = [mean_accuracy(folder, ALL_TASKS, method, weight, seed) for seed in SEEDS]
    mean = np.mean(accuracies)
    deviation = np.std(accuracies, ddof=1)
    return [f"{method}, weight {weight:g}", f"{mean:.1f} ± {deviation:.1f}"]


def mean_accuracy(
    folder: Path, tasks: Sequence[tuple[str, ...]], method: str, weight: float, seed: int
) -> float:
    accuracies = [task_accuracy(folder, task, method, weight, seed) for task in tasks]
    return float(np.mean(accuracies))


def task_accuracy(
    folder: Path, task: tuple[str, ...], method: str, weight: float, seed: int
) -> float:
    """Train a method on one pair of source and target, and return its target accuracy in %."""
    library, loss_name = method.split(":")
    train = TRAINERS[library]

    source_name, target_name = task
    source = np.load(folder / f"{source_name}.npz")
    target = np.load(folder / f"{target_name}.npz")
    data = TrainingData(
        source_features=torch.tensor(source["features"]).float(),
        source_labels=torch.tensor(source["labels"]),
        target_features=torch.tensor(target["features"]).float(),
    )

    torch.manual_seed(seed)
    np.random.seed(seed)
    network = train(data, loss_name, weight, STEPS).eval()

    predictions = network(data.target_features).argmax(1).numpy()
    is_correct = predictions == target["labels"]
    return 100 * float(is_correct.mean())


if __name__ == "__main__":
    main(*sys.argv[1:])
