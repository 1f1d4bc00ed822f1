"""Measurements of time and memory, for functions in this process and for whole commands."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

#: The ``ckb`` command, run by the same Python as the benchmark.
CKB_COMMAND = (sys.executable, "-m", "ckb_lightning")

#: A program that runs its arguments as a command, and prints that command's peak memory in kB. A
#: child inherits its parent's peak, so this small process stands between command and benchmark.
_LAUNCHER = (
    "import resource, subprocess, sys\n"
    "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class ProcessCost(NamedTuple):
    """The wall-clock time and the peak resident memory of a command."""

    seconds: float
    megabytes: float


def median_times(
    functions: Mapping[str, Callable[[], object]], rounds: int, device: str = "cpu"
) -> dict[str, float]:
    """Return the median number of seconds that each function takes.

    The functions take turns, so that a change in the machine's load affects them alike.

    Args:
        functions: The functions to time, by name.
        rounds: How many calls of each are timed. One more comes first, as a warm-up.
        device: Where they compute. On a CUDA device, the clock waits for the GPU to finish.
    """
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            if device.startswith("cuda"):
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def process_cost(command: Sequence[object]) -> ProcessCost:
    """Run a command with its output discarded, and return its time and memory. It needs Linux.

    Raises:
        subprocess.CalledProcessError: If the command fails.
    """
    arguments = [str(argument) for argument in command]
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", _LAUNCHER, *arguments])
    seconds = time.perf_counter() - start
    return ProcessCost(seconds, int(kilobytes) / 1024)
