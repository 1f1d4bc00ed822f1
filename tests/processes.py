"""Other processes, for the tests of signals, limits, several devices and start-up."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.helpers import ckb

#: No process of a test needs so many seconds, even on a busy machine.
TIMEOUT = 280
#: A fork saves seconds of imports, but is unsafe on macOS and after CUDA has been used.
_CAN_FORK = sys.platform == "linux" and not torch.cuda.is_available()


def ckb_in_fresh_process(*args, **options):
    """Run ``ckb`` in a new interpreter, and return the ``CompletedProcess`` with its output."""
    command = [sys.executable, "-m", "ckb_lightning", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


@contextlib.contextmanager
def child_process(function, *args):
    """Call a module-level function in a child process, and wait for it on leaving the block."""
    context = multiprocessing.get_context("fork" if _CAN_FORK else "spawn")
    child = context.Process(target=function, args=args)
    child.start()
    try:
        yield child
        child.join(TIMEOUT)
    finally:
        child.kill()
        child.join()


def ckb_in_child_process(*args, prepare=None, encoding="utf-8"):
    """Return a ``child_process`` that runs ``ckb``, and leads a process group of its own.

    The child prints to ``stdout.txt`` and ``stderr.txt`` in the working folder.

    Args:
        args: The command line, without ``ckb``.
        prepare: A module-level function that the child calls first.
        encoding: The encoding of the child's two streams.
    """
    return child_process(_run_child, args, prepare, encoding)


def wait_for_file(path, child):
    """Wait until ``path`` exists, or ``child`` has ended without writing it."""
    while child.is_alive() and not Path(path).exists():
        time.sleep(0.01)


def _run_child(args, prepare, encoding):
    """Run ``ckb`` as the child of ``ckb_in_child_process``."""
    os.setsid()
    # The streams stay open until the child ends, so that they get any traceback.
    sys.stdout = open("stdout.txt", "w", encoding=encoding)  # noqa: SIM115
    sys.stderr = open("stderr.txt", "w", encoding=encoding, errors="backslashreplace")  # noqa: SIM115
    if prepare is not None:
        prepare()
    ckb(*args)
