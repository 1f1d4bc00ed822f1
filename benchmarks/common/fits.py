"""Fits as ``ckb fit`` makes them, but with no progress bar or pictures, and a probe to compare.

The functions take *configs*, which are files or shipped names such as ``"method/ckb"``, and pass
their other settings on to ``ckb_lightning.from_config``.
"""

import logging
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from ckb_lightning import from_config
from ckb_lightning.runs.run import Run

#: The arguments with which a Lightning ``Trainer`` only trains, so that its steps can be timed.
TRAINING_ONLY: Mapping[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "limit_val_batches": 0,
}

#: The linear probe's inverse strength of regularisation.
PROBE_C = 0.1
#: The most iterations that the linear probe's solver takes.
PROBE_ITERATIONS = 500


def silence_messages() -> None:
    """Hide warnings and routine log lines for the rest of this process."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)


def fit_quietly(
    *configs: str,
    folder: str,
    seed: int | None,
    trainer: Mapping[str, object] | None = None,
    **settings: Any,
) -> Run:
    """Fit with no progress bar and no pictures, and return the finished run.

    Args:
        configs: The configs to apply over the defaults. Later ones win.
        folder: The folder under which the run writes its files.
        seed: The seed of all the run's random numbers. With None, the configs' setting stays.
        trainer: Further arguments of the Trainer.
        settings: Other arguments of ``from_config``, such as ``source`` and ``target``.
    """
    quiet_trainer = {"default_root_dir": folder, "enable_progress_bar": False, **(trainer or {})}
    run = from_config(
        *configs, trainer=quiet_trainer, seed_everything=seed, pictures=False, **settings
    )
    return run.fit()


def fit_on_one_device(
    *configs: str, folder: str, seed: int, save_checkpoint: bool = False, **settings: Any
) -> Run:
    """Fit quietly on one device, with no validation during training and by default no checkpoint.

    The scripts that run many fits in parallel use this. Its arguments are as in ``fit_quietly``.
    """
    trainer = {"enable_checkpointing": save_checkpoint, "limit_val_batches": 0, "devices": 1}
    return fit_quietly(*configs, folder=folder, seed=seed, trainer=trainer, **settings)


def fit_in_temporary_folder(
    *configs: str, seed: int, trainer: Mapping[str, object] | None = None, **settings: Any
) -> Run:
    """Fit quietly with no validation during training, and delete the run's files afterwards.

    The run keeps its model, data and summary in memory. The arguments are as in ``fit_quietly``.
    """
    trainer = {"limit_val_batches": 0, **(trainer or {})}
    with tempfile.TemporaryDirectory() as folder:
        return fit_quietly(*configs, folder=folder, seed=seed, trainer=trainer, **settings)


def predict_probabilities(run: Run, inputs: np.ndarray | pd.DataFrame | Tensor) -> Tensor:
    """Return a fitted classifier's probabilities for some rows, (rows, classes)."""
    probabilities = run.model.predict(inputs).probabilities
    assert probabilities is not None, "A regression has no probabilities."
    return probabilities


def predict_values(run: Run, inputs: np.ndarray | pd.DataFrame) -> np.ndarray:
    """Return a fitted regression's value for each row, (rows,). It must have one output."""
    return run.model.predict(inputs).predictions.numpy()[:, 0]


def target_accuracy(run: Run) -> float:
    """Return a finished run's accuracy on its labelled target, in %."""
    return 100 * run.summary["scores"]["test/accuracy"]


def linear_probe_accuracy(run: Run) -> float:
    """Return the target accuracy, in %, of logistic regression on the vectors that a run fitted.

    Those are its frozen backbone's embeddings, or with no backbone its inputs. The probe learns the
    whole source, including the rows that the run held out, and does not adapt.
    """
    train_vectors, train_labels = _read_split(run, "train")
    held_out_vectors, held_out_labels = _read_split(run, "val")
    target_vectors, target_labels = _read_split(run, "test")
    source_vectors = torch.cat([train_vectors, held_out_vectors])
    source_labels = torch.cat([train_labels, held_out_labels])

    classifier = LogisticRegression(C=PROBE_C, max_iter=PROBE_ITERATIONS)
    probe = make_pipeline(StandardScaler(), classifier)
    probe.fit(source_vectors, source_labels)
    return 100 * probe.score(np.asarray(target_vectors), np.asarray(target_labels))


def _read_split(run: Run, name: Literal["train", "val", "test"]) -> tuple[Tensor, Tensor]:
    """Return a split's vectors and labels. "train" and "val" are the source, "test" the target."""
    split = run.data.split(name)
    vectors, labels = split.fetch(np.arange(len(split)), seed=0)
    assert labels is not None, "The probe needs labels in both domains."
    return vectors, labels
