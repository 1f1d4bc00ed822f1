"""The CKB loss, forward and backward, against Theorem 2 typed in as printed.

Usage: python benchmarks/loss_speed.py [DEVICE]
"""

import sys
from collections.abc import Callable
from functools import partial

import literal_theorem2
import torch
from measuring import median_times, print_table
from torch import Tensor

from ckb_lightning import CKBLoss
from ckb_lightning.functional import classwise_ot

Loss = Callable[..., Tensor]


def batch(count: int, classes: int, device: str) -> list[Tensor]:
    torch.manual_seed(0)
    source, target = (torch.randn(count, 512).tanh() for _ in range(2))
    labels = torch.eye(classes)[torch.randint(classes, (count,))]
    predictions = (3 * torch.randn(count, classes)).softmax(1)
    return [part.to(device) for part in (source, target, labels, predictions)]


def step(loss: Loss, parts: list[Tensor]) -> None:
    features = [part.detach().requires_grad_() for part in parts[:2]]
    loss(*features, *parts[2:]).backward()


def peak_megabytes(run: Callable[[], None], device: str) -> float:
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return float(torch.tensor([size for _, size in changes]).cumsum(0).max()) / 2**20


def against_literal(count: int, device: str) -> list[str]:
    parts, square = batch(count, 31, device), torch.randn(count, count, device=device)
    hard = [*parts[:3], torch.eye(31, device=device)[parts[3].argmax(1)]]
    runs: dict[str, Callable] = {
        "literal": partial(step, literal_theorem2.conditional_kernel_bures, parts),
        "ours": partial(step, CKBLoss(), parts),
        "hard": partial(step, CKBLoss(), hard),
        "iterative": partial(step, CKBLoss(solver="iterative"), parts),
        "svd": partial(torch.linalg.svd, square),
    }
    times = median_times(runs, 12_000 // count, device)
    memory = [peak_megabytes(runs[name], device) for name in ("ours", "literal")]
    ratios = [f"{times['literal'] / times[name]:.1f}x" for name in list(runs)[1:]]
    return [str(count), f"{1000 * times['ours']:.1f}", *ratios, f"{memory[0] / memory[1]:.2f}"]


def against_classwise_ot(classes: int, device: str) -> list[str]:
    parts = batch(256, classes, device)
    runs = {"ckb": partial(step, CKBLoss(), parts), "ot": partial(step, classwise_ot, parts)}
    times = median_times(runs, 20, device)
    return [str(classes), *(f"{1000 * seconds:.1f}" for seconds in times.values())]


def main(device: str = "cpu") -> None:
    header = ["samples a domain", "ms", "speed-up", "hard labels", "iterative solver"]
    header += ["one SVD alone", "memory"]
    print_table(header, (against_literal(count, device) for count in (40, 128, 512)))
    rows = (against_classwise_ot(classes, device) for classes in (2, 10, 31, 65, 200))
    print_table(["classes", "CKB, ms", "class-wise OT, ms"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
