"""What must happen in every fit: repeatable steps, and errors in place of silent failures."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.randomness import mix, seeded_torch
from ckb_lightning.modules.base import NetworkModule
from ckb_lightning.networks.norms import has_statistics


class TrainingChecks(Callback):
    """Seeds each step, and raises an error where a fit would fail in silence.

    It is a callback, so that a subclass of the ``model`` can override hooks freely.
    """

    def __init__(self, model: NetworkModule) -> None:
        self.model, self._step = model, ExitStack()
        self._activated_norms: dict[str, nn.Module] = {}

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.model.prepare_fit()
            layers = self.model.network.named_modules()
            self._activated_norms = {
                n: x for n, x in layers if has_statistics(x) and hasattr(x, "act")
            }

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
        for name in (str(getattr(watcher, "monitor", None)) for watcher in watchers):
            if name.startswith("val/target_"):
                label_free = "val/score" if self.model.task.is_classification else "val/source_mae"
                raise InputError(
                    f"{name} is monitored, and it uses the target's labels. They are only "
                    f"reported, and never stop a run or choose a checkpoint. Monitor {label_free}."
                )
        if not self.model.training:  # As loading leaves it. Layers that are frozen stay so.
            self.model.train()
            for layer in self.model.modules():
                if {p.requires_grad for p in layer.parameters(recurse=False)} == {False}:
                    layer.eval()
        for name, layer in self._activated_norms.items():
            if self.model.network.get_submodule(name) is not layer:
                from timm.layers import convert_sync_batchnorm

                # Lightning's synchronised batch norm drops the activation that timm builds in.
                self.model.network.set_submodule(name, convert_sync_batchnorm(layer))

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        scaler = _scaler(trainer)
        self._start = trainer.global_step, scaler and scaler.get_scale()
        steps, starts = self.model.run_length(), self.model.adaptation_starts()
        late = [name for name, start in starts.items() if start >= steps]
        if late and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            problem = (
                f"The run ends after {steps} steps, before adaptation by {', '.join(late)} starts. "
                "Lower the warmup or the term's start, or train for longer."
            )
            if len(late) == len(starts):
                raise InputError(problem)
            warn(problem)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:  # type: ignore[override]
        """Dropout and augmentation depend on the step alone, so that a resume repeats them."""
        self._step.close()
        part = index % trainer.accumulate_grad_batches
        seed = mix(self.model.seed, trainer.global_step, part, trainer.global_rank)
        self._step.enter_context(seeded_torch(seed, module.device))
        if _scaler(trainer):
            statistics = [b for name, b in self.model.named_buffers() if ".running_" in name]
            self._step.callback(_restore_if_broken, [(b, b.clone()) for b in statistics])

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._step.close()

    on_exception = on_train_batch_end  # type: ignore[assignment]

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.model.network.head.weight.isfinite().all():
            raise InputError(
                f"Training diverged: the weights are not finite after step {trainer.global_step}. "
                "Lower the learning rate, and check the inputs for NaN or huge values."
            )

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        steps = trainer.global_step - self._start[0]
        scale = self._start[1]
        scaler = _scaler(trainer)
        if (
            steps
            and scaler
            and scaler.get_scale() <= scale * scaler.get_backoff_factor() ** steps < scale
        ):
            raise InputError(
                f"All {steps} steps overflowed in float16 and were skipped, so nothing was "
                "learnt. Use the precision bf16-mixed or 32-true, and check the inputs."
            )
        self.model.learnt_outputs = self.model.network.head.out_features
        first = min(self.model.adaptation_starts().values(), default=None)
        if first is not None and trainer.global_step <= first and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise InputError(
                f"The run stopped at step {trainer.global_step}, before adaptation started. Lower "
                "the warmup, or give early stopping more patience or a min_steps."
            )

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.global_step:
            raise InputError(
                "No step was trained. Check the run's length, and limit_train_batches."
            )
        for name, layer in self._activated_norms.items():
            for key, buffer in self.model.network.get_submodule(name).named_buffers(recurse=False):
                setattr(layer, key, buffer)
            self.model.network.set_submodule(name, layer)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if module is self.model and type(module).on_save_checkpoint is not type(module).save_into:
            module.save_into(checkpoint)


def _scaler(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _restore_if_broken(statistics: list[tuple[Tensor, Tensor]]) -> None:
    """A gradient scaler skips a non-finite batch, but batch norm has already averaged it in."""
    for current, earlier in statistics:
        current.copy_(torch.where(current.isfinite(), current, earlier))
