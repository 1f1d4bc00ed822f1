"""Parallel jobs whose results are kept on disk, so that an interrupted benchmark can resume.

A job is one measurement, such as one method on one task with one seed. Its result is a file under
``--output``, in a subfolder for the present state of the code. A job whose file exists is not run
again.
"""

import hashlib
import json
import os
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

import pandas as pd

from ckb_lightning.storage.files import write_json
from common.fits import silence_messages

Job = TypeVar("Job")

#: The repository's root, which holds the code that is measured.
REPOSITORY = Path(__file__).resolve().parents[2]


def add_pool_arguments(
    parser: ArgumentParser, output: str, seeds: Sequence[int] = (0, 1, 2)
) -> None:
    """Add the flags ``--seeds``, ``--jobs`` and ``--output``, with the given defaults."""
    parser.add_argument("--seeds", nargs="+", type=int, default=list(seeds))
    parser.add_argument(
        "--jobs", type=int, default=os.cpu_count(), help="processes, of one thread each"
    )
    parser.add_argument("--output", type=folder_for_this_code, default=output)


def folder_for_this_code(output: str) -> Path:
    """Return a subfolder of ``output`` that is named by a digest of all that a result depends on.

    That is the package, its configs and these scripts. After an edit, no old result is found.
    """
    hasher = hashlib.sha256()
    for pattern in ("ckb_lightning/**/*.py", "configs/**/*.yaml", "benchmarks/**/*.py"):
        for path in sorted(REPOSITORY.glob(pattern)):
            hasher.update(path.read_bytes())
    return Path(output, hasher.hexdigest()[:8])


def run_jobs(
    run_job: Callable[[Job], Mapping[str, object]], jobs: Iterable[Job], n_processes: int
) -> pd.DataFrame:
    """Run the jobs in parallel, and return a table with each one's result as a row, in order."""
    with process_pool(n_processes) as pool:
        return pd.DataFrame(pool.map(run_job, jobs))


def process_pool(n_processes: int) -> ProcessPoolExecutor:
    """Return a pool of fresh processes, each of which computes on one thread."""
    # A spawned process reads this when it imports its libraries.
    os.environ["OMP_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(n_processes, get_context("spawn"))


def load_or_measure(path: Path, measure: Callable[[], Mapping[str, float]]) -> dict[str, float]:
    """Return the figures in a JSON file. If there is none, first measure them and write it.

    To measure also hides warnings and routine log lines, for the rest of this process.
    """
    if not path.exists():
        silence_messages()
        write_json(path, measure())
    return json.loads(path.read_text())
