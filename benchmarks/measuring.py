"""Timing and tables that the benchmarks share."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ckb_lightning import from_config
from ckb_lightning.runs.run import Run


def median_times(
    runs: Mapping[str, Callable[[], object]], rounds: int, device: str = "cpu"
) -> dict[str, float]:
    """Seconds for each. They take turns, so that a change in load affects them alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            if device.startswith("cuda"):
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def process_cost(command: Sequence[object]) -> tuple[float, float]:
    """A command's seconds and peak memory in MB, on Linux."""
    # A child inherits its parent's peak, so a small process in between starts the command.
    launcher = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", launcher, *map(str, command)])
    return time.perf_counter() - start, int(kilobytes) / 1024


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("|", " | ".join(header), "|")
    print("|", " | ".join(["---"] + ["---:"] * (len(header) - 1)), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def default_fit(
    source: Any, target: Any, seed: int, *configs: str, **settings: Any
) -> tuple[Run, float]:
    """The run, and its accuracy on the target in %."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = {"default_root_dir": folder, "enable_progress_bar": False}
        trainer |= {"limit_val_batches": 0, **settings.pop("trainer", {})}
        settings |= {"trainer": trainer, "seed_everything": seed, "pictures": False}
        run = from_config(*configs, source=source, target=target, **settings).fit()
    return run, 100 * run.summary["scores"]["test/accuracy"]


def linear_probe(run: Run) -> float:
    """The accuracy of logistic regression on a frozen run's features, fitted on all the source."""
    splits = [run.data.split(name) for name in ("train", "val", "test")]
    train, held_out, target = (split.fetch(np.arange(len(split)), 0) for split in splits)
    source = [torch.cat(parts) for parts in zip(train, held_out, strict=True)]  # type: ignore[arg-type]
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=500))
    return 100 * probe.fit(*source).score(*map(np.asarray, target))
