"""How many *workers*, the processes that load batches ahead of time, start and in what way."""

import multiprocessing
import shutil
import sys
from pathlib import Path

from ckb_lightning.core.errors import warn
from ckb_lightning.core.spelling import setting

#: The largest number of workers for each device, unless the user sets the number.
_MAX_DEFAULT_WORKERS = 8
#: A worker's batches that may wait at once: two of training's, and two of validation's, which hold
#: one domain and so are half as large.
_WAITING_BATCHES = 3
#: On Linux, the batches wait here. Docker gives it only 64 MB by default.
_SHARED_MEMORY = Path("/dev/shm")


def default_worker_count(wanted: int, batch_bytes: int, device_count: int) -> int:
    """Return how many workers each device gets, so that their batches fit in shared memory.

    Args:
        wanted: The number of workers that the machine's cores allow for each device.
        batch_bytes: The size of a training batch.
        device_count: The number of devices that share the machine.
    """
    if start_method() != "fork":  # Each worker would run the user's script again.
        return 0

    wanted = min(wanted, _MAX_DEFAULT_WORKERS)
    shared_bytes = shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else 0
    fitting = shared_bytes // (_WAITING_BATCHES * batch_bytes * device_count)
    if wanted and not fitting:
        warn(
            f"Images are loaded with no workers, as {_SHARED_MEMORY} has only "
            f"{shared_bytes // 2**20} MB. In Docker, add --shm-size=2g. To keep it so, set "
            f"{setting('num_workers', 0)}."
        )
    return min(wanted, fitting)


def start_method() -> str | None:
    """Return "fork" on Linux, unless the program has chosen "spawn". None is Python's default.

    From Python 3.14 on, that default is "forkserver" on Linux. It imports the user's script again,
    and so starts a second fit if the script has no guard for ``__main__``.
    """
    if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn":
        return None
    return "fork"
