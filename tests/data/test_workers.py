"""How many processes load images, and how they start."""

import multiprocessing
import shutil
import sys
from types import SimpleNamespace

import pytest

from ckb_lightning.data import workers

#: Forty float images of each domain, at 224 pixels.
BATCH_BYTES = 2 * 40 * 3 * 224 * 224 * 4


@pytest.fixture
def linux(monkeypatch, tmp_path):
    """Pretend to be on Linux with Python 3.14. Return a function that sets the shared memory."""
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "forkserver")
    monkeypatch.setattr(workers, "_SHARED_MEMORY", tmp_path)

    def set_megabytes(count):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=count * 2**20))

    return set_megabytes


@pytest.mark.parametrize(
    ("megabytes", "devices", "count"), [(64_000, 1, 8), (1000, 1, 7), (1000, 2, 3)]
)
def test_the_workers_batches_fit_in_shared_memory(linux, megabytes, devices, count):
    linux(megabytes)
    assert workers.default_worker_count(15, BATCH_BYTES, devices) == count


def test_dockers_shared_memory_gets_no_workers_and_a_remedy(linux):
    linux(64)
    with pytest.warns(UserWarning, match="--shm-size"):
        assert workers.default_worker_count(15, BATCH_BYTES, 1) == 0


def test_workers_fork_on_linux_unless_the_program_spawns(linux, monkeypatch):
    assert workers.start_method() == "fork"
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert workers.start_method() is None
    assert workers.default_worker_count(15, BATCH_BYTES, 1) == 0
