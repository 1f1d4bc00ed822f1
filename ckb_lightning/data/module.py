"""The ``LightningDataModule``, which gives a ``DomainPair`` the hooks that a Trainer calls.

``DomainPair`` reads, splits and batches the two domains without Lightning. This file adds what
depends on a Trainer: introducing the data to the model, choosing the number of loading processes,
and saving the data's state in checkpoints.

The *source* is the labelled data, and the *target* is the data that a model is adapted to. A
*schema* records what a model takes and gives: its columns, their scaling and its classes.

The public methods are Lightning's hooks. The constructor, ``settings``, and every method that is
called but not defined here come from ``DomainPair``.
"""

import math
from collections.abc import MutableMapping
from functools import partial
from typing import Any, Protocol, runtime_checkable

from lightning import LightningDataModule, Trainer
from lightning.pytorch.utilities import suggested_max_num_workers
from lightning.pytorch.utilities.model_helpers import is_overridden

from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.core.errors import InputError
from ckb_lightning.data.benchmarks import read_domain
from ckb_lightning.data.loaders import EvalLoader, TrainLoader
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.settings import SETTINGS_OF_CELLS
from ckb_lightning.data.workers import default_worker_count
from ckb_lightning.readers.several_sources import as_sources

#: Batch norm needs this many rows of each source in a batch to estimate a variance.
_MIN_ROWS_PER_SOURCE = 2
#: Under these precisions, Lightning does not convert a batch before it moves it to the device.
_PRECISIONS_THAT_KEEP_INPUTS = ("32-true", "16-mixed", "bf16-mixed")


@runtime_checkable
class UsesData(Protocol):
    """A model that takes its classes and its scaling from the data."""

    def use_data(self, data: DomainPair, fitting: bool = False) -> None:
        """Learn a schema from the data, or have the data read by the model's own schema.

        ``fitting`` says whether a fit is starting, and not an evaluation or a prediction.
        """


class PairedDataModule(DomainPair, LightningDataModule):
    """A DataModule that pairs a labelled source with the target that a model is adapted to.

    The target needs no labels. Any that its data holds only score the model. A fit trains on just
    those that are given separately, as ``target_labels``.

    Training batches are ``{"source": (inputs, labels), "target": inputs}``. A validation batch
    holds one of those keys, with the target's labels beside its inputs if it has any. Test
    batches are the target's ``(inputs, labels)``, and prediction batches its inputs.

    Example:
        >>> import torch
        >>> source = torch.randn(100, 8), torch.arange(100) % 2
        >>> data = PairedDataModule(source, torch.randn(60, 8), batch_size=10)
        >>> batch = next(iter(data.train_dataloader()))
        >>> batch["target"].shape
        torch.Size([10, 8])
    """

    @property
    def batch_size(self) -> int:
        """The rows of each domain on each device. Lightning's ``Tuner`` reads and sets it."""
        return self.settings["batch_size"]

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self.settings["batch_size"] = value

    def prepare_data(self) -> None:
        """Download the benchmark of digits if asked to. One process a machine calls this."""
        if not self.settings["download"] or self.settings["benchmark"] != "digits":
            return

        for source in as_sources(self.source):  # A list of any number of sources, such as "mnist".
            if source is not None:
                self._download_digits(str(source), test=False)
        if self.target is not None:
            self._download_digits(str(self.target), test=False)
            self._download_digits(str(self.target), test=True)  # The target is scored on this.

    def setup(self, stage: str | None = None) -> None:
        """Introduce the data to the Trainer's models, and check it if a fit is starting.

        Args:
            stage: Lightning's name for what is starting. None, as in a user's own call, is a fit.

        Raises:
            InputError: If the batches are too small to train on.
        """
        is_fitting = stage in (None, "fit")
        # This drops the splits and all else that was made for an earlier model. The schema stays
        # until a model brings its own, so that the data need not be read again.
        self.forget_model()

        trainer = self._running_trainer()
        if trainer is not None:
            # Every process must split and order the rows alike.
            self.settings["seed"] = broadcast_from_rank_zero(self.settings["seed"])
            self._introduce_to_models(trainer, is_fitting)

        if is_fitting:
            self._check_batch_size()
            # This reads both domains, warns if they are the same data, and notes in
            # ``labels_in_training`` the target rows that have ``target_labels``.
            self.begin_fit()

    def teardown(self, stage: str) -> None:
        """Forget the fit's record of the target rows whose labels it trained on.

        Those rows have ``target_labels``, or are in the source too. The record kept them out of the
        fit's scores, and the model now has its own copy.
        """
        self.labels_in_training = {}

    def train_dataloader(self) -> TrainLoader:
        """Return batches of the source's training rows, if there is a source, and of the target."""
        source = None
        if self.source is not None:
            source = self.split("train").weighted()
        loader = TrainLoader(
            source,
            self.training_target(),  # It has the ``target_labels``, and never the target's own.
            batch_size=self.settings["batch_size"],
            steps=self.settings["steps_per_epoch"],
            seed=self.settings["seed"],
            n_workers=self._count_workers(),
        )

        trainer = self._running_trainer()
        if trainer is not None and trainer.state.fn == "fit":
            loader.count_finished_steps = partial(_count_finished_batches, trainer)
            loader.keeps_images_as_bytes = _moves_batches_untouched(trainer)
        return loader

    def val_dataloader(self) -> EvalLoader:
        return self.validation_batches()

    def test_dataloader(self) -> EvalLoader:
        return self.test_batches()

    def predict_dataloader(self) -> EvalLoader:
        return self.prediction_batches()

    def state_dict(self) -> dict[str, Any]:
        """Return the seed, and the path and the digest of each domain, for a checkpoint."""
        return self.fit_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume a fit on the same data. Testing and predicting are free to use other data."""
        if self.trainer is None or self.trainer.state.fn == "fit":
            self.resume(state_dict)  # It takes the saved seed, and refuses data that has changed.

    def _running_trainer(self) -> Trainer | None:
        """Return the Trainer that is using the data at this moment, if there is one."""
        if self.trainer is not None and self.trainer.state.status == "running":
            return self.trainer
        return None

    def _introduce_to_models(self, trainer: Trainer, is_fitting: bool) -> None:
        """Let each model within the Trainer's module agree on a schema with the data.

        The DataModule does this because Lightning calls no hook of a wrapped module, and calls the
        DataModule's ``setup`` before a callback such as weight averaging copies the module.
        """
        # The list is made first, as ``use_data`` may build layers while the loop runs.
        for module in list(trainer.lightning_module.modules()):
            if isinstance(module, UsesData):
                module.use_data(self, is_fitting)

    def _check_batch_size(self) -> None:
        min_batch_size = _MIN_ROWS_PER_SOURCE * max(self.source_count, 1)
        if self.batch_size < min_batch_size:
            raise InputError(f"Batch norm needs a batch_size of {min_batch_size} or more to train.")

    def _download_digits(self, domain: str, test: bool) -> None:
        """Have torchvision fetch one split of "mnist" or "usps", by reading it."""
        options = self.read_options(role="source")  # They are required, but unused for digits.
        read_domain(
            name="digits",
            root=self.settings["root"],
            domain=domain,
            options=options,
            download=True,
            test=test,
        )

    def _store_settings(self, settings: dict[str, Any]) -> MutableMapping[str, Any]:
        """Keep the settings in ``hparams``, which checkpoints and loggers read.

        This overrides a hook of ``DomainPair``, whose constructor makes the result ``settings``.
        """
        # Lightning compares the constructor's arguments with each other, which arrays do not allow.
        # So the data is ignored at first, and ``update`` then adds its paths, or None. Loggers get
        # only what is not ignored, so the settings that quote cells are ignored too.
        ignored = ["source", "target", "target_labels", *SETTINGS_OF_CELLS]
        self.save_hyperparameters(dict(settings), ignore=ignored)
        self.hparams.update(settings)
        return self.hparams

    def _count_workers(self) -> int:
        """Return the number of loading processes. By default only images for a GPU get any.

        This overrides a hook of ``DomainPair``, which calls it for the evaluation loaders.
        """
        if self.settings["num_workers"] is not None:
            return self.settings["num_workers"]

        trainer = self.trainer
        if trainer is None or trainer.strategy.root_device.type != "cuda":
            return 0
        if self.schema.kind != "images":
            return 0
        # A training batch has both domains, and at most four bytes for each value.
        batch_bytes = 2 * self.batch_size * math.prod(self.schema.shape) * 4
        wanted = suggested_max_num_workers(trainer.num_devices)
        return default_worker_count(wanted, batch_bytes, trainer.num_devices)


def paired_data(trainer: Trainer) -> PairedDataModule | None:
    """Return the Trainer's ``PairedDataModule``, or None if it has the user's own loaders."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    if isinstance(data, PairedDataModule):
        return data
    return None


def _count_finished_batches(trainer: Trainer) -> int:
    """Return the number of training batches of the whole run, including those before a resume."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return progress.total.processed  # type: ignore[attr-defined]


def _moves_batches_untouched(trainer: Trainer) -> bool:
    """Return whether a batch goes to a GPU before any hook or precision plugin looks at it.

    Only then can images travel as bytes, since a hook or a plugin would expect tensors of floats.
    """
    if trainer.strategy.root_device.type == "cpu":
        return False

    hook_owners = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    for hook in ("on_before_batch_transfer", "transfer_batch_to_device"):
        if any(is_overridden(hook, owner) for owner in hook_owners):
            return False
    return trainer.precision in _PRECISIONS_THAT_KEEP_INPUTS
