"""The steps of a one-pass fit, which has no training loop. ``Run`` calls them in turn.

The default ("recommended") method labels the target with an ensemble of simple models that work on
vectors. If no backbone learns, those vectors never change, so the method is called once on the
whole data. No Trainer calls the callbacks, so this file also saves the checkpoint and logs.
``target_labels`` are true labels that the user gives for a few target rows, to be trained on.

The model's ``SelfTraining`` callback here only marks that method, and holds its settings. The
method changes the model's ``predictor``, which is its network with what the fit found out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from lightning import Trainer

from ckb_lightning.advice.assessment import Training
from ckb_lightning.advice.baseline import score_unadapted_model
from ckb_lightning.advice.fit_record import FitRecord
from ckb_lightning.callbacks import LastCheckpoint, tracking
from ckb_lightning.core.errors import warn
from ckb_lightning.core.phrases import short_list
from ckb_lightning.core.run_length import OPEN_ENDED_STEPS
from ckb_lightning.data.module import PairedDataModule
from ckb_lightning.modules import MODULES, AdaptationModule
from ckb_lightning.modules.factories import FACTORY_SETTINGS
from ckb_lightning.modules.scores import validation_scores
from ckb_lightning.modules.trainee import ModuleTrainee
from ckb_lightning.prediction.checkpoints import Checkpoint, write_checkpoint
from ckb_lightning.prediction.one_pass_fit import adapt_predictor
from ckb_lightning.reports.fit import WrittenReport
from ckb_lightning.runs.resolved_settings import ResolvedSettings
from ckb_lightning.runs.resumption import SavedRunSettings

#: An epoch counts as this many steps, unless the data's settings say otherwise. The shipped configs
#: for fixed vectors set the same ``steps_per_epoch``.
_DEFAULT_STEPS_PER_EPOCH = 100
#: The most settings that the warning about unused ones names.
_MAX_LISTED_SETTINGS = 20

#: These settings shape only a network that trains.
_TRAINING_SETTINGS = {
    "model.bottleneck",
    "model.layer_order",
    "model.batch_norm",
    "model.alignment_weight",
    "model.hard_labels",
    "model.warmup",
    "model.flip",
    "model.augmentation",
    "model.unfreeze",
    "model.optimizer",
    "model.lr",
    "model.backbone_lr_scale",
    "model.head_lr_scale",
    "model.weight_decay",
    "model.schedule",
    "model.schedule_interval",
    "save_every_n_steps",
}
#: These settings are for loss terms. They matter only if the user gives ``SelfTraining`` some as
#: ``penalties``, which train the small networks of the ensemble.
_LOSS_TERM_SETTINGS = {"model.epsilon", "model.feature_kernel", "model.label_kernel"}


@dataclass(frozen=True)
class Plan:
    """What a one-pass fit takes from the Trainer's settings.

    Attributes:
        steps: The length of the run. The method's own small networks train for no longer.
        validates: Whether to score the model. ``limit_val_batches=0`` turns that off.
        device: Where to compute.
    """

    steps: int
    validates: bool
    device: torch.device


def fits_in_one_pass(model: AdaptationModule) -> bool:
    """Return whether a model's method is the recommended one, with no loss terms, on fixed vectors.

    A user's subclass always goes through the training loop, which is what it may have changed.
    """
    is_recommended = model.self_training is not None and not model.hparams["losses"]
    return is_recommended and model.has_fixed_backbone and type(model) in MODULES.values()


# Before the method runs


def plan_fit(trainer: Trainer, data: PairedDataModule) -> Plan:
    """Return the plan of a fit. If it has limits in both steps and epochs, the shorter counts."""
    step_limits = []  # To Lightning, -1 or None is no limit.
    if trainer.max_steps >= 0:
        step_limits.append(trainer.max_steps)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        steps_per_epoch = data.settings["steps_per_epoch"] or _DEFAULT_STEPS_PER_EPOCH
        step_limits.append(trainer.max_epochs * steps_per_epoch)

    return Plan(
        steps=min(step_limits, default=OPEN_ENDED_STEPS),
        validates=trainer.limit_val_batches != 0,
        device=trainer.strategy.root_device,
    )


def ineffective_settings(model: AdaptationModule) -> set[str]:
    """Return the keys of the settings that have no effect on a model's one-pass fit."""
    assert model.self_training is not None
    if model.self_training.penalties is None:
        return _TRAINING_SETTINGS | _LOSS_TERM_SETTINGS
    return set(_TRAINING_SETTINGS)


def warn_of_unused_settings(model: AdaptationModule, resolved: ResolvedSettings) -> None:
    """Warn of any settings that the user chose, and that have no effect on a one-pass fit."""
    self_training = model.self_training
    assert self_training is not None

    # The shipped configs set many of these themselves, so only flags and Python arguments count. No
    # shipped config names the class of an optimiser or a scheduler, so such a class always does.
    chosen = set(resolved.typed_keys)
    for name in FACTORY_SETTINGS:
        if isinstance(model.hparams[name], dict):
            chosen.add(f"model.{name}")
    names = sorted(ineffective_settings(model) & chosen)

    # The default weight is 1, and 0 has the effect that the model does not adapt.
    if self_training.weight not in (0, 1) or self_training.start is not None:
        names.append("the weight and the start of SelfTraining")
    if resolved.python_values.get("trainer.callbacks") or resolved.config.trainer.callbacks:
        names.append("trainer.callbacks")

    if names:
        warn(
            f"These settings have no effect: {short_list(names, _MAX_LISTED_SETTINGS)}. Where no "
            "backbone learns, the recommended method trains no network of the model's. To use "
            "them, name another method, such as method/ckb_mmd."
        )


@contextmanager
def holding_out_nothing(data: PairedDataModule) -> Iterator[None]:
    """Hold out no source rows within the block, as the method cross-validates.

    Only the default changes, so a ``val_fraction`` that the user gave still holds rows out.
    """
    usual_fraction = data.default_val_fraction
    data.default_val_fraction = 0.0
    try:
        yield
    finally:
        data.default_val_fraction = usual_fraction


def prepare_model_and_data(
    model: AdaptationModule, data: PairedDataModule, device: torch.device, is_fitted: bool = False
) -> None:
    """Read the data and build the model's backbone for it, as a Trainer's setup would.

    A model that ``is_fitted`` already gets no new outputs for classes that the data adds.
    """
    data.prepare_data()
    data.forget_model()  # The data drops what it has prepared for any earlier model.
    model.embeds_only = True  # The network needs no bottleneck, as no Trainer will train it.
    model.use_data(data, fitting=not is_fitted)  # They agree on the form of the inputs and outputs.
    # This checks that the domains differ, and keeps the rows with ``target_labels`` out of scores.
    data.begin_fit()
    model.to(device).eval()


# Running the method


def adapt_and_record(model: AdaptationModule, data: PairedDataModule, plan: Plan) -> FitRecord:
    """Run the method on a prepared model, in place, and return what to report of it."""
    predictor = model.predictor
    self_training = model.self_training
    assert self_training is not None
    # The recipe is the method's settings: the model's defaults, overridden by the callback's. The
    # trainee is an adapter through which the callback asks the model for those defaults.
    trainee = ModuleTrainee(model, self_training)
    recipe = self_training.settings.recipe(trainee, plan.steps, len(predictor.classes))

    # The report shows what adapting has gained. With no source, the model that did not adapt is the
    # one that the fit starts from.
    scores_before = {}
    if plan.validates and data.source is None:
        scores_before = score_unadapted_model(predictor, data)

    # This gives the predictor new layers above its backbone, in place. Any ``class_weights`` say
    # how much each class counts in its decisions.
    result = adapt_predictor(predictor, data, recipe, model.class_weights)
    model.trained_output_count = len(predictor.classes)  # This marks the model as trained.
    predictor.attach(data)  # This tells the data whether the model has learnt every source row.

    if plan.validates and result.unadapted is not None:
        scores_before = score_unadapted_model(result.unadapted, data)

    # The recipe caps the steps of the method's networks, so they may be fewer than the plan's.
    return _build_record(model, data, recipe.steps, plan.validates, scores_before)


def _build_record(
    model: AdaptationModule,
    data: PairedDataModule,
    steps: int,
    validates: bool,
    scores_before: dict[str, float],
) -> FitRecord:
    """Return what to report of an adapted model. Each score's history is one (step, value) pair.

    Without ``validates``, the model is not scored, and the report skips its extra checks.
    """
    scores = dict(scores_before)
    if validates:
        scores |= validation_scores(model.predictor, data)
    history = {name: [[steps, value]] for name, value in scores.items()}
    assert model.self_training is not None
    may_adapt = model.self_training.weight > 0
    training = Training(steps, has_source=data.source is not None, may_adapt=may_adapt)
    return FitRecord(training, history, runs_extra_checks=validates, is_one_pass=True)


# Resuming from a checkpoint


def resume_data(model: AdaptationModule, data: PairedDataModule, checkpoint: Checkpoint) -> None:
    """Read the data as a checkpoint's fit did, and refuse it if it has changed since."""
    model.use_data(data)
    if data.source is not None:
        data.domain("source")  # This reads it, as ``resume`` checks only what has been read.
    # The stored state is the fit's seed and a digest of each domain. If the checkpoint has none,
    # the data's own state stands in for it, and so passes the check.
    data.resume(checkpoint.get("PairedDataModule") or data.fit_state())


def is_finished(checkpoint: Checkpoint, data: PairedDataModule, plan: Plan) -> bool:
    """Return whether a checkpoint's fit took all its steps, and learnt all ``target_labels``."""
    # A checkpoint that records no step counts as complete.
    steps_taken = checkpoint.get("global_step", plan.steps)
    # ``unseen_target_labels`` is None if none were given, or if the model was trained on them all.
    return steps_taken >= plan.steps and data.unseen_target_labels() is None


def record_finished_fit(
    model: AdaptationModule, data: PairedDataModule, plan: Plan, checkpoint: Checkpoint
) -> FitRecord:
    """Return what to report of a checkpoint's finished model, without running the method again."""
    # The predictor keeps this summary of the data, by which drift is detected later.
    model.predictor.build_reference(data)
    scores_before = _stored_scores_before(checkpoint)
    return _build_record(model, data, plan.steps, plan.validates, scores_before)


def _stored_scores_before(checkpoint: Checkpoint) -> dict[str, float]:
    """Return the scores from before adapting, which a finished model can no longer give.

    ``_build_checkpoint`` below stores them in the history, each as a single (step, value) pair.
    """
    callback_states = checkpoint.get("callbacks", {})
    history = callback_states.get("FitReport", {}).get("history", {})
    scores = {}
    for name, points in history.items():
        if name.startswith("before/"):
            _step, scores[name] = points[0]
    return scores


# After the method has run


def save_last_checkpoint(
    trainer: Trainer, model: AdaptationModule, data: PairedDataModule, record: FitRecord, steps: int
) -> None:
    """Write the file of the Trainer's ``LastCheckpoint`` callback, if it has that callback."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, LastCheckpoint):
            write_checkpoint(_build_checkpoint(trainer, model, data, record, steps), callback.path)
            callback.offer_to_loggers(trainer)  # Weights & Biases uploads it under ``log_model``.


def _build_checkpoint(
    trainer: Trainer, model: AdaptationModule, data: PairedDataModule, record: FitRecord, steps: int
) -> Checkpoint:
    """Return what a Trainer would save of a finished run, without the Trainer's own state."""
    checkpoint = model.to_checkpoint() | {
        "global_step": steps,
        "epoch": 0,
        "datamodule_hyper_parameters": dict(data.hparams),
        "PairedDataModule": data.fit_state(),
        # A fit that trains has the history here too, as the state of its callback ``FitReport``.
        "callbacks": {"FitReport": {"history": record.history}},
    }
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, SavedRunSettings):  # It adds the settings that a resumed fit needs.
            callback.on_save_checkpoint(trainer, model, checkpoint)
    return checkpoint


def log_fit(
    trainer: Trainer,
    model: AdaptationModule,
    data: PairedDataModule,
    record: FitRecord,
    report: WrittenReport,
    log_report: bool,
) -> None:
    """Send a fit's settings and scores to the Trainer's loggers, and close them.

    Weights & Biases also gets the report's findings, and with ``log_report`` its page.
    """
    for logger in trainer.loggers:
        logger.log_hyperparams({**model.hparams, **tracking.without_cells(data.hparams)})
        logger.log_metrics(report.summary["scores"], record.training.steps)

    for wandb_logger in tracking.wandb_loggers(trainer.loggers):
        names = tracking.run_identity(model, data)  # Of the method and domains, to group runs by.
        wandb_logger.log_hyperparams(names)
        tracking.send_fit(wandb_logger, report, log_report)

    for logger in trainer.loggers:
        logger.finalize("success")
