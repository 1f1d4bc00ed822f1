"""Settings and fixtures that every test shares."""

import gc
import os

import numpy as np
import pytest
import threadpoolctl
import torch
from hypothesis import settings

from ckb_lightning import AdaptiveClassifier
from ckb_lightning.networks import Backbone
from tests import shortcuts
from tests.browser import browser, page  # noqa: F401  # They are fixtures.
from tests.helpers import PAPER, blobs, fit_command, save, write_images
from tests.samples import SOURCE, TARGET, town_table

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
gc.set_threshold(100_000)  # With torch loaded, frequent collections take much of the time.

# On such small data, further threads only wait for each other.
torch.set_num_threads(1)
threadpoolctl.threadpool_limits(1)

# Libraries that load later read these, as do pytest's workers and any other child process.
os.environ |= {
    "OMP_NUM_THREADS": "1",
    # Otherwise glibc returns each large tensor's memory to the system, and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="session", autouse=True)
def no_repeated_work():
    """Cache what is slow to build and the same for every test."""
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.avoid_repeated_work(patch)
        yield


@pytest.fixture(autouse=True)
def short_training(request, monkeypatch):
    """Shorten the training, unless the test is marked ``accuracy`` or ``full_training``.

    A fixture of a module or of the session is built before this one, and so trains in full.
    """
    markers = {marker.name for marker in request.node.iter_markers()}
    if not markers & {"accuracy", "full_training"}:
        shortcuts.shorten_training(monkeypatch)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Give each test its own working folder, caches and seed."""
    monkeypatch.chdir(tmp_path)
    for name in ("CKB_CACHE_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".cache"))
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    torch.manual_seed(0)


@pytest.fixture
def tiny_tables(monkeypatch):
    """Let a table of a few rows keep its categories and medians, which one row may then show."""
    for module in ("core.privacy", "readers.fields"):
        monkeypatch.setattr(f"ckb_lightning.{module}.MIN_SHARED_ROWS", 1)


@pytest.fixture
def embedded(monkeypatch):
    """Return a list that gets the size of every batch that any backbone embeds."""
    sizes = []
    forward = Backbone.forward

    def counting_forward(backbone, inputs):
        sizes.append(len(inputs))
        return forward(backbone, inputs)

    monkeypatch.setattr(Backbone, "forward", counting_forward)
    return sizes


@pytest.fixture(scope="session")
def vectors(tmp_path_factory):
    """Return a folder with ``source.npz`` and a shifted ``target.npz``, of three named classes."""
    folder = tmp_path_factory.mktemp("vectors")
    classes = np.array(["ant", "bee", "cat"])
    for name, count, shift in (("source", 150, 0.0), ("target", 101, 1.5)):
        features, labels = blobs(count, shift)
        np.savez(folder / name, features=features, labels=labels, classes=classes)
    return folder


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Return a folder with the class folders ``source`` and ``target``, of 24 and 18 images."""
    folder = tmp_path_factory.mktemp("images")
    write_images(folder / "source", per_class=8)
    write_images(folder / "target", per_class=6, seed=1)
    return folder


@pytest.fixture(scope="session")
def vector_run(vectors, tmp_path_factory):
    """Return the folder of a run of the paper's method on ``vectors``. Tests only read it."""
    root = tmp_path_factory.mktemp("vector_run")
    return fit_command(vectors / "source.npz", vectors / "target.npz", *PAPER, root=root, steps=40)


@pytest.fixture(scope="session")
def image_run(images, tmp_path_factory):
    """Return the folder of a run of the paper's method on ``images``. Tests only read it."""
    root = tmp_path_factory.mktemp("image_run")
    return fit_command(images / "source", images / "target", *PAPER, root=root, steps=30)


@pytest.fixture
def vector_files(vectors):
    """Return the paths of the source and the target in ``vectors``."""
    return vectors / "source.npz", vectors / "target.npz"


@pytest.fixture
def blob_files():
    """Write a source and a shifted target of ``blobs``, and return the files' names."""
    return save("s.npz", *blobs(90)), save("t.npz", *blobs(80, 1))


@pytest.fixture(scope="session")
def town_estimator():
    """Return an ``AdaptiveClassifier`` that is fitted to ``town_table``. Tests only read it."""
    source, labels = town_table(150)
    target, _ = town_table(90, 1)
    return AdaptiveClassifier(steps=30, random_state=0).fit(source, labels, X_target=target)


@pytest.fixture
def serving_flags(town_estimator):
    """Write ``town_estimator`` and a labelled ``new.csv``, and return the flags that name both."""
    town_estimator.predictor_.save("model.ckpt")
    rows, labels = town_table(120, 1)
    rows.assign(kind=labels).to_csv("new.csv", index=False)
    return "--ckpt_path", "model.ckpt", "--data.target", "new.csv"


@pytest.fixture
def cluster_files():
    """Write ``SOURCE`` and ``TARGET`` of ``samples.py``, and return the files' names."""
    return save("s.npz", *SOURCE), save("t.npz", *TARGET)
