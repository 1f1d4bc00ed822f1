"""The callback that every fit has: it makes steps repeatable, and turns failures into errors.

A model trains on the source alone during a *warm-up*. *Adaptation* starts at the first step at
which a loss term or self-training uses the target. The module's ``configure_callbacks`` adds this
callback. It also repairs timm's norm layers under the Trainer's ``sync_batchnorm``.
"""

from contextlib import ExitStack
from typing import Any, get_args

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.randomness import derive_seed, seeded_torch
from ckb_lightning.core.spelling import model_setting, setting
from ckb_lightning.modules.configuration import ConfiguredModule
from ckb_lightning.modules.optimizers import complete_outside_optimizer
from ckb_lightning.modules.schedules import ScheduleName
from ckb_lightning.modules.tasks import training_task
from ckb_lightning.networks.norms import has_running_statistics


class TrainingChecks(Callback):
    """Seeds each step, and raises an error where a fit would otherwise fail in silence.

    This is a callback, and not part of the module, so that a subclass of the module can override
    Lightning's hooks freely.

    Args:
        model: The module to watch. It differs from a hook's ``pl_module`` if that one wraps it.
    """

    def __init__(self, model: ConfiguredModule) -> None:
        self.model = model
        self._step_cleanup = ExitStack()  # It undoes, after a step, what was set up for that step.
        # timm's norm layers that have an activation built in, as their ``act``, by name.
        self._norms_with_activation: dict[str, nn.Module] = {}
        # The step and the gradient scaler's scale at which this run began, or was resumed.
        self._first_step = 0
        self._first_loss_scale = 1.0

    # Lightning's hooks, in the order of a fit

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Size the model's layers, and note timm's norms before ``sync_batchnorm`` swaps them."""
        if stage != "fit":
            return
        self.model.prepare_fit()
        self._norms_with_activation = {
            name: layer
            for name, layer in self.model.network.named_modules()
            if has_running_statistics(layer) and hasattr(layer, "act")
        }

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_no_target_score_is_monitored(trainer)
        if not self.model.training:  # Loading leaves a model in evaluation mode.
            _train_all_but_frozen_layers(self.model)
        self._keep_activations_in_synchronised_norms()
        for optimizer in trainer.optimizers:
            if self.model.has_outside_optimizer or _holds_stand_in(optimizer):
                complete_outside_optimizer(optimizer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step
        scaler = _gradient_scaler(trainer)
        if scaler is not None:
            self._first_loss_scale = scaler.get_scale()
        self._check_adaptation_will_start(trainer)
        self._check_scheduler_will_step(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Seed dropout and augmentation afresh for each batch, so that a resumed run repeats them.

        In float16, also back up batch norm's statistics. Both last until the batch ends.
        """
        self._step_cleanup.close()  # It does nothing unless the last batch's end hook never ran.
        batch_in_step = batch_idx % trainer.accumulate_grad_batches
        seed = derive_seed(self.model.seed, trainer.global_step, batch_in_step, trainer.global_rank)
        # Leaving ``seeded_torch`` puts back the random state that torch had before.
        self._step_cleanup.enter_context(seeded_torch(seed, pl_module.device))

        if _gradient_scaler(trainer) is not None:  # In float16, a batch may overflow.
            backups = _back_up_running_statistics(self.model)
            self._step_cleanup.callback(_undo_non_finite_statistics, backups)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._step_cleanup.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._step_cleanup.close()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse a run that has diverged. Only the head's weights are looked at."""
        if not self.model.network.head.weight.isfinite().all():
            raise InputError(
                f"Training diverged: the weights are not finite after step {trainer.global_step}. "
                "Lower the learning rate, and check the inputs for NaN or huge values."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_not_every_step_overflowed(trainer)
        # A count above 0 marks the model as trained.
        self.model.trained_output_count = self.model.network.head.out_features
        self._check_adaptation_has_started(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.global_step:
            raise InputError(
                "No step was trained. Check the run's length, and limit_train_batches."
            )
        self._put_back_original_norms()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Call the model's ``save_into``, if a subclass has overridden the hook that would.

        ``save_into`` adds the plain data from which loading rebuilds the model, and the model's own
        ``on_save_checkpoint`` is a second name for it. A model inside a user's module is skipped,
        because a hook on its ``state_dict`` stores that data there, as one more tensor.
        """
        model_class = type(self.model)
        overrides_hook = model_class.on_save_checkpoint is not model_class.save_into
        if pl_module is self.model and overrides_hook:
            self.model.save_into(checkpoint)

    # The checks

    def _check_no_target_score_is_monitored(self, trainer: Trainer) -> None:
        """Refuse a callback or a scheduler that would steer the run by the target's own labels.

        Those are the labels that the target's data happens to hold. They give ``val/target_*``.
        """
        for monitored in monitored_names(trainer):
            if monitored.startswith("val/target_"):
                alternative = training_task(self.model.task).score_to_monitor  # Its logged name.
                raise InputError(
                    f"{monitored} is monitored, and it uses the target's labels. They are only "
                    f"reported, and never stop a run or choose a checkpoint. Monitor {alternative}."
                )

    def _check_adaptation_will_start(self, trainer: Trainer) -> None:
        """Warn of loss terms that start after the run ends, and refuse a run in which all do."""
        total_steps = self.model.run_length()
        first_steps = self.model.adaptation_first_steps()
        late_terms = [name for name, step in first_steps.items() if step >= total_steps]
        if not late_terms or _is_fast_dev_run(trainer):
            return

        message = (
            f"The run ends after {total_steps} steps, before adaptation by {', '.join(late_terms)} "
            "starts. Lower the warmup or the term's start, or train for longer."
        )
        if len(late_terms) == len(first_steps):
            raise InputError(message)
        warn(message)

    def _check_scheduler_will_step(self, trainer: Trainer) -> None:
        """Refuse the model's scheduler if it counts epochs, and the whole run is a single one."""
        is_own_scheduler = self.model.hparams["schedule"] not in (None, *get_args(ScheduleName))
        if not is_own_scheduler or self.model.hparams["schedule_interval"] is not None:
            return
        steps_per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        if self.model.run_length() > steps_per_epoch or _is_fast_dev_run(trainer):
            return
        if any(config.interval == "epoch" for config in trainer.lr_scheduler_configs):
            raise InputError(
                "The scheduler counts epochs, and the run has only one, so the rates would never "
                f"change. Set {model_setting('schedule_interval')} to step, or shorten the epochs "
                f"with {setting('steps_per_epoch')}."
            )

    def _check_adaptation_has_started(self, trainer: Trainer) -> None:
        """Refuse a run that was stopped while it still trained on the source alone."""
        first_steps = self.model.adaptation_first_steps()
        if not first_steps or _is_fast_dev_run(trainer):
            return
        # Steps are numbered from 0, so ``global_step`` is the first one that was not trained.
        if trainer.global_step <= min(first_steps.values()):
            raise InputError(
                f"The run stopped at step {trainer.global_step}, before adaptation started. Lower "
                "the warmup, or give early stopping more patience or a min_steps."
            )

    def _check_not_every_step_overflowed(self, trainer: Trainer) -> None:
        """Refuse a float16 run in which the gradient scaler skipped every step.

        The scaler multiplies its scale by its backoff factor at each step that it skips.
        """
        scaler = _gradient_scaler(trainer)
        step_count = trainer.global_step - self._first_step
        if scaler is None or not step_count:
            return

        scale_if_all_skipped = self._first_loss_scale * scaler.get_backoff_factor() ** step_count
        # The second comparison fails for a scaler whose scale cannot fall, such as a disabled one.
        if scaler.get_scale() <= scale_if_all_skipped < self._first_loss_scale:
            raise InputError(
                f"All {step_count} steps overflowed in float16 and were skipped, so nothing was "
                "learnt. Use the precision bf16-mixed or 32-true, and check the inputs."
            )

    # Synchronised batch norm

    def _keep_activations_in_synchronised_norms(self) -> None:
        """Swap in timm's synchronised batch norm wherever Lightning replaced a timm norm layer.

        timm builds an activation into its norm layers. With ``sync_batchnorm``, Lightning replaces
        them by torch's ``SyncBatchNorm``, which drops that activation.
        """
        network = self.model.network
        for name, original in self._norms_with_activation.items():
            if network.get_submodule(name) is not original:  # Lightning has replaced it.
                from timm.layers import convert_sync_batchnorm

                network.set_submodule(name, convert_sync_batchnorm(original))

    def _put_back_original_norms(self) -> None:
        """Return timm's norm layers to the network, with the statistics that the fit gathered."""
        network = self.model.network
        for name, original in self._norms_with_activation.items():
            trained = network.get_submodule(name)
            for buffer_name, buffer in trained.named_buffers(recurse=False):
                setattr(original, buffer_name, buffer)
            network.set_submodule(name, original)


def monitored_names(trainer: Trainer) -> list[str]:
    """Return the logged names that a Trainer's callbacks and schedulers watch."""
    watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    return [str(watcher.monitor) for watcher in watchers if getattr(watcher, "monitor", None)]


def _holds_stand_in(optimizer: Optimizer) -> bool:
    """Return whether an optimiser has the empty parameter of a model that was not built yet."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return any(not is_lazy(parameter) and not parameter.numel() for parameter in parameters)


def _train_all_but_frozen_layers(model: nn.Module) -> None:
    """Put a model in training mode, except for the layers whose parameters are all frozen."""
    model.train()
    for layer in model.modules():
        is_trainable = [parameter.requires_grad for parameter in layer.parameters(recurse=False)]
        if is_trainable and not any(is_trainable):
            layer.eval()


def _back_up_running_statistics(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return each of batch norm's running means and variances, paired with a copy of it."""
    return [
        (buffer, buffer.clone()) for name, buffer in model.named_buffers() if ".running_" in name
    ]


def _undo_non_finite_statistics(backups: list[tuple[Tensor, Tensor]]) -> None:
    """Put back the running statistics that a step has made infinite or NaN.

    A gradient scaler skips a batch that overflows, but batch norm has already averaged it in.
    """
    for statistic, backup in backups:
        statistic.copy_(torch.where(statistic.isfinite(), statistic, backup))


def _gradient_scaler(trainer: Trainer) -> GradScaler | None:
    """Return the Trainer's gradient scaler, which it has only in mixed float16 precision."""
    return getattr(trainer.precision_plugin, "scaler", None)


def _is_fast_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
