"""Seeded studies of the estimator: convergence, false alarms, and the metric's approximation.

Usage: python benchmarks/estimator.py FEATURES
"""

import sys
from pathlib import Path

import numpy as np
import torch
from measuring import print_table
from torch import Tensor

from ckb_lightning import ConditionalKernelBures, LinearKernel
from ckb_lightning.comparison import compare
from ckb_lightning.functional import conditional_kernel_bures

WIDTH = 4


def draw(count: int, spread: float, shares: tuple[float, ...] = (1, 1, 1)) -> tuple[Tensor, Tensor]:
    labels = torch.multinomial(torch.tensor(shares).float(), count, replacement=True)
    return 3 * torch.eye(WIDTH)[labels] + spread * torch.randn(count, WIDTH), labels


def convergence(count: int) -> list[str]:
    """Classes with covariance I and 4I. With a linear kernel the true value is WIDTH (2 - 1)²."""
    epsilon, errors = 0.1 * count**-0.25, []
    for _ in range(20):
        (s, ys), (t, yt) = draw(count, 1), draw(count, 2)
        value = conditional_kernel_bures(
            s, t, ys, yt, epsilon=epsilon, feature_kernel=LinearKernel()
        )
        errors.append(abs(float(value) - WIDTH))
    return [str(count), f"{epsilon:.3f}", f"{np.mean(errors):.2f} ± {np.std(errors, ddof=1):.2f}"]


def alarms(name: str, spread: float, shares: tuple[float, ...]) -> list[str]:
    found = []
    for seed in range(400):
        (s, ys), (t, yt) = draw(40, 1), draw(40, spread, shares)
        results = compare(s, t, ys, yt, permutations=19, seed=seed)
        found.append([result.p_value <= 0.05 for result in results.values()])
    return [name, *(f"{share:.1%}" for share in np.mean(found, 0))]


def approximation(name: str, source: Path, target: Path) -> list[str]:
    samples = []
    for data in (np.load(source), np.load(target)):
        rows = torch.randperm(len(data["labels"]))[:2000].numpy()
        samples.append(
            [torch.tensor(data["features"][rows]).float(), torch.tensor(data["labels"][rows])]
        )
    parts = [part for pair in zip(*samples, strict=True) for part in pair]
    exact, errors = conditional_kernel_bures(*parts), []
    for landmarks in (256, 1024, 2048):
        metric = ConditionalKernelBures(landmarks=landmarks)
        metric.update(*parts)
        errors.append(f"{float(metric.compute() / exact - 1):+.1%}")
    return [name, *errors]


def main(features: Path) -> None:
    torch.manual_seed(0)
    print_table(["samples a domain", "ε", "absolute error"], map(convergence, (16, 64, 256, 1024)))
    cases = [
        ("none", 1, (1, 1, 1)),
        ("class shares only", 1, (8, 1, 1)),
        ("spread x 1.5", 1.5, (1, 1, 1)),
    ]
    print_table(["shift", "MMD", "kernel Bures", "CKB"], (alarms(*case) for case in cases))
    rows = (
        approximation(
            f"{folder.name}, amazon and {name}", folder / "amazon.npz", folder / f"{name}.npz"
        )
        for folder in sorted(path for path in features.iterdir() if path.is_dir())
        for name in ("webcam", "dslr")
    )
    print_table(["features", "256 landmarks", "1,024", "2,048 (default)"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
