"""Study the conditional kernel Bures (CKB) distance as a statistic, with seeded simulations.

Usage: python benchmarks/estimator.py FEATURES

The three tables show how its estimate converges, how often a permutation test on it raises an
alarm, and how close the streaming metric's approximation by landmarks comes to the exact value.
FEATURES has a subfolder for each backbone, with Office-31's amazon.npz, dslr.npz and webcam.npz.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common.markdown import print_table
from torch import Tensor

from ckb_lightning import ConditionalKernelBures, LinearKernel
from ckb_lightning.comparison import compare
from ckb_lightning.functional import conditional_kernel_bures

#: The width of the simulated features.
WIDTH = 4
#: The distance of each simulated class's mean from the origin, along an axis of its own.
CLASS_DISTANCE = 3
#: The relative frequencies of three classes that are equally common.
EQUAL_SHARES = (1, 1, 1)

#: The samples a domain in each row of the table of convergence.
SAMPLE_SIZES = (16, 64, 256, 1024)
#: The draws over which each row of the table of convergence is averaged.
N_DRAWS = 20
#: The regularisation ε is this factor times n^-¼, for n samples a domain.
EPSILON_FACTOR = 0.1

#: The simulations in each row of the table of alarms.
N_SIMULATIONS = 400
#: The samples a domain in each simulation.
SIMULATION_SIZE = 40
#: The permutations of each test. With 19, the smallest p-value is 0.05.
N_PERMUTATIONS = 19
#: A p-value that is no larger than this is an alarm.
SIGNIFICANCE = 0.05

#: The most samples a domain on which the approximation is compared with the exact value.
MAX_EXACT_SAMPLES = 2000
#: The numbers of landmarks to try, which are samples by which the metric approximates the kernel.
#: The last is the metric's default.
LANDMARK_COUNTS = (256, 1024, 2048)


class Sample(NamedTuple):
    """Some features, (samples, width), and their class indices, (samples,)."""

    features: Tensor
    labels: Tensor


def main(features: Path) -> None:
    torch.manual_seed(0)
    print_table(["samples a domain", "ε", "absolute error"], map(convergence_row, SAMPLE_SIZES))
    print_table(["shift", "MMD", "kernel Bures", "CKB"], alarm_rows())
    print_table(
        ["features", "256 landmarks", "1,024", "2,048 (default)"], approximation_rows(features)
    )


def convergence_row(n_samples: int) -> list[str]:
    """Return the estimate's error on classes with covariance I in one domain and 4I in the other.

    With a linear kernel the true value is known: it is WIDTH (2 - 1)².
    """
    epsilon = EPSILON_FACTOR * n_samples**-0.25
    errors = []
    for _ in range(N_DRAWS):
        source = draw_gaussian_classes(n_samples, spread=1)
        target = draw_gaussian_classes(n_samples, spread=2)
        distance = conditional_kernel_bures(
            *distance_arguments(source, target), epsilon=epsilon, feature_kernel=LinearKernel()
        )
        errors.append(abs(float(distance) - WIDTH))

    mean = np.mean(errors)
    deviation = np.std(errors, ddof=1)
    return [str(n_samples), f"{epsilon:.3f}", f"{mean:.2f} ± {deviation:.2f}"]


def alarm_rows() -> Iterator[list[str]]:
    """Yield the alarm rates under no shift, a shift of the class shares, and one within classes."""
    yield ["none", *alarm_rates(spread=1, shares=EQUAL_SHARES)]
    yield ["class shares only", *alarm_rates(spread=1, shares=(8, 1, 1))]
    yield ["spread x 1.5", *alarm_rates(spread=1.5, shares=EQUAL_SHARES)]


def alarm_rates(spread: float, shares: tuple[float, ...]) -> list[str]:
    """Return how often MMD, kernel Bures and CKB each tell a target from the source.

    ``spread`` and ``shares`` are the target's. The source has a spread of 1, and equal shares.
    """
    alarms = []
    for seed in range(N_SIMULATIONS):
        source = draw_gaussian_classes(SIMULATION_SIZE, spread=1)
        target = draw_gaussian_classes(SIMULATION_SIZE, spread, shares)
        tests = compare(*distance_arguments(source, target), permutations=N_PERMUTATIONS, seed=seed)
        alarms.append([test.p_value <= SIGNIFICANCE for test in tests.values()])
    return [f"{rate:.1%}" for rate in np.mean(alarms, axis=0)]


def approximation_rows(features: Path) -> Iterator[list[str]]:
    """Yield the metric's relative errors for each backbone, from amazon to each other domain."""
    backbone_folders = sorted(path for path in features.iterdir() if path.is_dir())
    for folder in backbone_folders:
        for target_name in ("webcam", "dslr"):
            source = read_random_rows(folder / "amazon.npz")
            target = read_random_rows(folder / f"{target_name}.npz")
            errors = approximation_errors(source, target)
            yield [f"{folder.name}, amazon and {target_name}", *errors]


def approximation_errors(source: Sample, target: Sample) -> list[str]:
    """Return the metric's error relative to the exact distance, for each number of landmarks."""
    arguments = distance_arguments(source, target)
    exact = conditional_kernel_bures(*arguments)
    errors = []
    for n_landmarks in LANDMARK_COUNTS:
        metric = ConditionalKernelBures(landmarks=n_landmarks)
        metric.update(*arguments)
        relative_error = float(metric.compute() / exact - 1)
        errors.append(f"{relative_error:+.1%}")
    return errors


def draw_gaussian_classes(
    n_samples: int, spread: float, shares: tuple[float, ...] = EQUAL_SHARES
) -> Sample:
    """Draw from Gaussian classes with the deviation ``spread`` and the relative ``shares``."""
    labels = torch.multinomial(torch.tensor(shares).float(), n_samples, replacement=True)
    class_means = CLASS_DISTANCE * torch.eye(WIDTH)
    noise = spread * torch.randn(n_samples, WIDTH)
    return Sample(class_means[labels] + noise, labels)


def read_random_rows(path: Path) -> Sample:
    arrays = np.load(path)
    rows = torch.randperm(len(arrays["labels"]))[:MAX_EXACT_SAMPLES].numpy()
    features = torch.tensor(arrays["features"][rows]).float()
    labels = torch.tensor(arrays["labels"][rows])
    return Sample(features, labels)


def distance_arguments(source: Sample, target: Sample) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return two samples in the order that the package's distances take: features, then labels."""
    return source.features, target.features, source.labels, target.labels


if __name__ == "__main__":
    main(Path(sys.argv[1]))
