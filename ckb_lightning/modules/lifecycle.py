"""What must happen in every run, whichever hooks a subclass or a wrapper overrides."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from ckb_lightning.errors import InputError, warn
from ckb_lightning.modules.batches import training_parts
from ckb_lightning.modules.layer_sync import KeepingLayerSync
from ckb_lightning.randomness import mix, seeded, seeded_torch


class Lifecycle(Callback):
    """A model puts this first among its Trainer's callbacks.

    Lightning sets callbacks up before the module, and some of them copy it at that point. So only
    a callback can build the network after the data is there and before they look.
    """

    def __init__(self, kind: type[Any]) -> None:
        self._kind, self._step = kind, ExitStack()
        self._models: list[Any] = []
        self._start: Any = None

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self._models = [model for model in module.modules() if isinstance(model, self._kind)]
        if type(getattr(trainer.strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
            trainer.strategy._layer_sync = KeepingLayerSync()  # type: ignore[attr-defined]
        for model in self._models:
            model._meet_data(fitting=stage == "fit")
            if stage == "fit" and model is module:
                model._check_built()
            if stage == "fit" and hasattr(model, "network") and model.network.is_lazy:
                with suppress(InputError, StopIteration):  # A subclass may have its own batches.
                    model._meet_batch(training_parts(_first_batch(trainer))[0])

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if module not in self._models:
            return
        watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
        for name in (str(getattr(watcher, "monitor", None)) for watcher in watchers):
            if name.startswith("val/target_"):
                label_free = "val/score" if module.task == "classification" else "val/source_mae"
                raise InputError(
                    f"{name} is monitored, and it uses the target's labels. They are only "
                    f"reported, and never stop a run or choose a checkpoint. Monitor {label_free}."
                )
        if isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch == 1:
            length = getattr(trainer.datamodule, "steps_per_epoch", None)  # type: ignore[attr-defined]
            if length is not None and trainer.val_check_interval > length:
                trainer.check_val_every_n_epoch = None  # Count the steps across epochs.
        if not module.training:  # As loading leaves it. Layers that the user has frozen stay so.
            module.train()
            for layer in module.modules():
                if {p.requires_grad for p in layer.parameters(recurse=False)} == {False}:
                    layer.eval()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._start = scaler and (trainer.global_step, scaler.get_scale())
        loader: Any = trainer.train_dataloader
        if trainer.max_steps < 0 and getattr(loader, "steps_alone", 0) > getattr(
            loader, "steps", 0
        ):
            warn(
                f"On {trainer.world_size} devices an epoch has {loader.steps} steps, and on one "
                f"{loader.steps_alone}. To train for as many, set steps_per_epoch or max_steps."
            )
        for model in (model for model in self._models if hasattr(model, "network")):
            model._plan(trainer)
            model._answered |= getattr(trainer.train_dataloader, "answered", {})
            for term in model.objective.terms.values():
                term.begin(resumed=trainer.global_step > 0)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:  # type: ignore[override]
        self._step.close()
        if module not in self._models:
            return
        part = index % trainer.accumulate_grad_batches
        seed = mix(module._seed, trainer.global_step, part, trainer.global_rank)
        self._step.enter_context(seeded_torch(seed, module.device))
        if getattr(trainer.precision_plugin, "scaler", None) is not None:
            statistics = [b for name, b in module.named_buffers() if ".running_" in name]
            self._step.callback(_restore_if_broken, [(b, b.clone()) for b in statistics])

    def on_after_backward(self, trainer: Trainer, module: Any) -> None:
        for model in (model for model in self._models if hasattr(model, "network")):
            if any(term.keeps_source_statistics for term in model.objective.terms.values()):
                model.network.copy_source_statistics()

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        """With nothing to learn from yet, weight decay alone would wear the network down."""
        if module in self._models and module.objective.waits:
            for group in optimizer.param_groups:
                self._step.callback(_restore_rate, group, group["lr"])
                group["lr"] = 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._step.close()
        for model in (model for model in self._models if hasattr(model, "network")):
            if trainer.global_step == model.objective.steps:
                factor = math.prod(term.finish() for term in model.objective.terms.values())
                for parameter in model.network.head.parameters():
                    parameter.data *= factor

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._step.close()

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if module in self._models and not module.network.head.weight.isfinite().all():
            raise InputError(
                f"Training diverged: the weights are not finite after step {trainer.global_step}. "
                "Lower the learning rate, and check the inputs for NaN or huge values."
            )

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self._start and (steps := trainer.global_step - self._start[0]):
            scaler = trainer.precision_plugin.scaler  # type: ignore[attr-defined]
            if (
                scaler.get_scale()
                <= self._start[1] * scaler.get_backoff_factor() ** steps
                < self._start[1]
            ):
                raise InputError(
                    f"All {steps} steps overflowed in float16 and were skipped, so nothing was "
                    "learnt. Use the precision bf16-mixed or 32-true, and check the inputs."
                )
        for model in self._models:
            model._trained = True
        plan = module.objective if module in self._models else None
        if plan is not None and trainer.global_step <= (plan.first_step or -1) < plan.steps:
            warn(f"The run stopped at step {trainer.global_step}, before adaptation started.")

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        for model in self._models:
            model._metrics = {}

    on_test_start = on_validation_start  # type: ignore[assignment]

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if module in self._models:
            module._save_into(checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if module in self._models:
            module._restore(checkpoint["ckb"])


def _first_batch(trainer: Trainer) -> Any:
    """Without moving any random generator, or using up a loader that runs only once."""
    with seeded(0):
        loaders = trainer.fit_loop._data_source.dataloader()
        parts = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
        if any(isinstance(loader, Iterator) for loader in parts.flattened):
            raise StopIteration
        batch = next(iter(CombinedLoader(parts.iterables)))[0]
        batch = trainer.lightning_module._on_before_batch_transfer(batch)
        return trainer.lightning_module._apply_batch_transfer_handler(batch, torch.device("cpu"))


def _restore_rate(group: dict[str, Any], rate: float) -> None:
    group["lr"] = group["lr"] or rate  # Unless a scheduler has set it since.


def _restore_if_broken(statistics: list[tuple[Tensor, Tensor]]) -> None:
    """A gradient scaler skips a non-finite batch, but batch norm has already averaged it in."""
    for current, earlier in statistics:
        current.copy_(torch.where(current.isfinite(), current, earlier))
