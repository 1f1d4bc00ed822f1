"""The LightningDataModule: a ``DomainPair`` with the hooks that a Trainer calls."""

import sys
from collections.abc import MutableMapping
from typing import Any, Protocol, runtime_checkable

from lightning import LightningDataModule, Trainer
from lightning.pytorch.utilities import suggested_max_num_workers
from lightning.pytorch.utilities.model_helpers import is_overridden

from ckb_lightning.core.distributed import from_first
from ckb_lightning.core.errors import InputError
from ckb_lightning.data.benchmarks import read_domain
from ckb_lightning.data.loaders import EvalLoader, TrainLoader
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.readers.several_sources import as_sources

_MOST_WORKERS = 8


@runtime_checkable
class UsesData(Protocol):
    """A model that takes its classes and its scaling from the data."""

    def use_data(self, data: DomainPair, fitting: bool = False) -> None:
        """Agree on a schema with ``data``."""


class PairedDataModule(DomainPair, LightningDataModule):
    """Pairs a labelled source with a target, whose own labels are optional and only ever reported.

    Training batches are ``{"source": (inputs, labels), "target": inputs}``. A validation batch
    holds one of those keys, with the target's labels beside its inputs if it has any. Test
    batches are the target's ``(inputs, labels)``, and prediction batches its inputs.
    """

    @property
    def batch_size(self) -> int:
        """Lightning's ``Tuner`` reads and sets it."""
        return self.settings["batch_size"]

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self.settings["batch_size"] = value

    def prepare_data(self) -> None:
        """Fetch the digits, on one process."""
        benchmark, root = self.settings["benchmark"], self.settings["root"]
        if not self.settings["download"] or benchmark != "digits":
            return
        parts = [(name, False) for name in (*as_sources(self.source), self.target)]
        for name, test in (*parts, (self.target, True)):
            if name is not None:
                read_domain(benchmark, root, str(name), self.options("source"), True, test=test)

    def setup(self, stage: str | None = None) -> None:
        """Introduce the data to the Trainer's models.

        That happens here because Lightning calls no hook of a wrapped module, and calls this hook
        before a callback such as weight averaging copies the module.
        """
        fitting = stage in (None, "fit")
        self.forget_model()
        if self.trainer is not None and self.trainer.state.status == "running":
            self.settings["seed"] = from_first(self.settings["seed"])
            for model in list(self.trainer.lightning_module.modules()):
                if isinstance(model, UsesData):
                    model.use_data(self, fitting)
        if not fitting:
            return
        least = 2 * max(self.source_count, 1)
        if self.batch_size < least:
            raise InputError(f"Batch norm needs a batch_size of {least} or more to train.")
        self.begin_fit()

    def teardown(self, stage: str) -> None:
        self.labels_in_training = {}

    def train_dataloader(self) -> TrainLoader:
        loader = TrainLoader(
            None if self.source is None else self.split("train"),
            self.training_target(),
            self.settings["batch_size"],
            self.settings["steps_per_epoch"],
            self.settings["seed"],
            self._workers(),
        )
        trainer = self.trainer
        if trainer is not None and trainer.state.status == "running" and trainer.state.fn == "fit":
            loader.trainer = trainer
            loader.raw = _moves_batches_plainly(trainer)
        return loader

    def val_dataloader(self) -> EvalLoader:
        return self.validation_batches()

    def test_dataloader(self) -> EvalLoader:
        return self.test_batches()

    def predict_dataloader(self) -> EvalLoader:
        return self.prediction_batches()

    def state_dict(self) -> dict[str, Any]:
        return self.fit_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            self.resume(state_dict)

    def _keep_settings(self, settings: dict[str, Any]) -> MutableMapping[str, Any]:
        """Keep them in ``hparams``, which checkpoints and loggers read."""
        # Lightning compares the arguments with each other, which arrays do not allow.
        self.save_hyperparameters(dict(settings), ignore=["source", "target", "target_labels"])
        self.hparams.update(settings)
        return self.hparams

    def _workers(self) -> int:
        """Return the number of loading processes. Elsewhere than on Linux, they rerun a script."""
        if self.settings["num_workers"] is not None:
            return self.settings["num_workers"]
        trainer = self.trainer
        if trainer is None or trainer.strategy.root_device.type != "cuda":
            return 0
        if sys.platform != "linux" or self.schema.kind != "images":
            return 0
        return min(suggested_max_num_workers(trainer.num_devices), _MOST_WORKERS)


def paired_data(trainer: Trainer) -> PairedDataModule | None:
    """Return the Trainer's ``PairedDataModule``, or None with the user's own loaders."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    return data if isinstance(data, PairedDataModule) else None


def _moves_batches_plainly(trainer: Trainer) -> bool:
    """Whether a batch goes to a GPU before any hook or precision plugin looks at it."""
    if trainer.strategy.root_device.type == "cpu":
        return False
    hosts = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    hooks = "on_before_batch_transfer", "transfer_batch_to_device"
    hooked = any(is_overridden(hook, host) for hook in hooks for host in hosts)
    return trainer.precision in ("32-true", "16-mixed", "bf16-mixed") and not hooked
