"""Time the conditional kernel Bures (CKB) loss, forward and backward, on random features.

Usage: python benchmarks/loss_speed.py [DEVICE]

The first table compares it with the paper's Theorem 2 typed in as printed, as the batch grows. The
second compares it with class-wise optimal transport, as the number of classes grows.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from common import literal_theorem2
from common.markdown import print_table
from common.timing import median_times
from torch import Tensor

from ckb_lightning import CKBLoss
from ckb_lightning.functional import classwise_ot

#: The width of the features.
FEATURE_WIDTH = 512
#: The deviation of the random logits from which the target's soft labels are made.
LOGIT_SCALE = 3

#: The samples a domain in each row of the first table.
BATCH_SIZES = (40, 128, 512)
#: The number of classes in the first table.
N_CLASSES = 31
#: A row of the first table is timed for ``TIMED_SAMPLES // batch_size`` rounds.
TIMED_SAMPLES = 12_000

#: The number of classes in each row of the second table.
CLASS_COUNTS = (2, 10, 31, 65, 200)
#: The samples a domain in the second table.
CLASSWISE_BATCH_SIZE = 256
#: The rounds for which a row of the second table is timed.
CLASSWISE_ROUNDS = 20


class Batch(NamedTuple):
    """A loss's arguments: features, (samples, width), and one-hot or soft labels, (samples, k)."""

    source: Tensor
    target: Tensor
    source_labels: Tensor
    target_labels: Tensor


def main(device: str = "cpu") -> None:
    header = [
        "samples a domain",
        "ms",
        "speed-up",
        "hard labels",
        "iterative solver",
        "one SVD alone",
        "memory",
    ]
    print_table(header, (compare_with_literal(size, device) for size in BATCH_SIZES))

    rows = (compare_with_classwise_ot(n_classes, device) for n_classes in CLASS_COUNTS)
    print_table(["classes", "CKB, ms", "class-wise OT, ms"], rows)


def compare_with_literal(batch_size: int, device: str) -> list[str]:
    """Return a row with our time, and with speeds and memory relative to the literal theorem's.

    Ours is timed with soft target labels, with one-hot ones, and with its iterative solver. One SVD
    alone shows the limit for any method that needs an SVD.
    """
    batch = random_batch(batch_size, N_CLASSES, device)
    square_matrix = torch.randn(batch_size, batch_size, device=device)
    hard_labels = torch.eye(N_CLASSES, device=device)[batch.target_labels.argmax(1)]
    hard_batch = batch._replace(target_labels=hard_labels)

    steps: dict[str, Callable[[], object]] = {
        "literal": partial(forward_and_backward, literal_theorem2.conditional_kernel_bures, batch),
        "ours": partial(forward_and_backward, CKBLoss(), batch),
        "hard": partial(forward_and_backward, CKBLoss(), hard_batch),
        "iterative": partial(forward_and_backward, CKBLoss(solver="iterative"), batch),
        "svd": partial(torch.linalg.svd, square_matrix),
    }
    times = median_times(steps, TIMED_SAMPLES // batch_size, device)
    our_memory = peak_megabytes(steps["ours"], device)
    literal_memory = peak_megabytes(steps["literal"], device)

    row = [str(batch_size), f"{1000 * times['ours']:.1f}"]
    for name in ("ours", "hard", "iterative", "svd"):
        row.append(f"{times['literal'] / times[name]:.1f}x")
    row.append(f"{our_memory / literal_memory:.2f}")
    return row


def compare_with_classwise_ot(n_classes: int, device: str) -> list[str]:
    """Return a row with the milliseconds of CKB, and those of class-wise optimal transport."""
    batch = random_batch(CLASSWISE_BATCH_SIZE, n_classes, device)
    steps = {
        "ckb": partial(forward_and_backward, CKBLoss(), batch),
        "ot": partial(forward_and_backward, classwise_ot, batch),
    }
    times = median_times(steps, CLASSWISE_ROUNDS, device)
    return [str(n_classes), f"{1000 * times['ckb']:.1f}", f"{1000 * times['ot']:.1f}"]


def random_batch(batch_size: int, n_classes: int, device: str) -> Batch:
    """Return a seeded batch, with one-hot labels for the source and soft ones for the target."""
    torch.manual_seed(0)
    source = torch.randn(batch_size, FEATURE_WIDTH).tanh()
    target = torch.randn(batch_size, FEATURE_WIDTH).tanh()
    source_classes = torch.randint(n_classes, (batch_size,))
    target_logits = LOGIT_SCALE * torch.randn(batch_size, n_classes)
    return Batch(
        source=source.to(device),
        target=target.to(device),
        source_labels=torch.eye(n_classes)[source_classes].to(device),
        target_labels=target_logits.softmax(1).to(device),
    )


def forward_and_backward(loss: Callable[..., Tensor], batch: Batch) -> None:
    """Compute a loss, and its gradient with respect to both domains' features."""
    source = batch.source.detach().requires_grad_()
    target = batch.target.detach().requires_grad_()
    loss(source, target, batch.source_labels, batch.target_labels).backward()


def peak_megabytes(step: Callable[[], object], device: str) -> float:
    """Return the most memory that tensors take at any moment of one call."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() / 2**20

    # The CPU keeps no such statistic, so add up the profiler's allocations and releases in order.
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    memory_events = [event for event in events if event.name() == "[memory]"]
    memory_events.sort(key=lambda event: (event.start_ns(), event.nbytes()))
    bytes_in_use = torch.tensor([event.nbytes() for event in memory_events]).cumsum(0)
    return float(bytes_in_use.max()) / 2**20


if __name__ == "__main__":
    main(*sys.argv[1:])
