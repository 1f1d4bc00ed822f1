"""A run in which no network trains under a Trainer: the recommended method, run once."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from lightning import Trainer

from ckb_lightning.advice.assessment import Training
from ckb_lightning.core.errors import listing, warn
from ckb_lightning.core.run_length import OPEN_ENDED
from ckb_lightning.data.module import PairedDataModule
from ckb_lightning.modules import AdaptationModule
from ckb_lightning.modules.scores import validation_scores
from ckb_lightning.modules.trainee import ModuleTrainee
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.prediction.one_pass_fit import adapt_predictor
from ckb_lightning.reports.findings import FitRecord
from ckb_lightning.reports.fit import as_score_before, score_before_adapting

#: An epoch counts as so many steps, unless the data's settings say otherwise.
_STEPS_PER_EPOCH = 100
#: These settings shape only a network that trains.
_OF_TRAINING = {
    *("model.bottleneck", "model.layer_order", "model.batch_norm", "model.alignment_weight"),
    *("model.hard_labels", "model.warmup", "model.flip", "model.augmentation", "model.unfreeze"),
    *("model.optimizer", "model.lr", "model.backbone_lr_scale", "model.head_lr_scale"),
    *("model.weight_decay", "model.schedule", "save_every_n_steps"),
}
#: These reach the ensemble only through ``SelfTraining``'s ``penalties``.
_OF_LOSS_TERMS = {"model.epsilon", "model.feature_kernel", "model.label_kernel"}


def adapts_once(model: AdaptationModule) -> bool:
    """Return whether a model's method is the recommended one alone, on vectors that are fixed."""
    is_recommended = model.self_training is not None and not model.hparams["losses"]
    return is_recommended and model.has_fixed_backbone and not model.overrides_forward


def planned_steps(trainer: Trainer, data: PairedDataModule) -> int:
    """Return the length that the settings give a run. The method's networks train no longer."""
    lengths = []
    if trainer.max_steps >= 0:
        lengths.append(trainer.max_steps)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        lengths.append(trainer.max_epochs * (data.settings["steps_per_epoch"] or _STEPS_PER_EPOCH))
    return min(lengths, default=OPEN_ENDED)


def warn_of_unused(model: AdaptationModule, typed: Collection[str], has_callbacks: bool) -> None:
    """Name the settings among those that were ``typed`` that such a run has no use for."""
    unused = set(_OF_TRAINING)
    callback = model.self_training
    assert callback is not None
    if callback.penalties is None:
        unused |= _OF_LOSS_TERMS
    names = sorted(unused.intersection(typed))
    if callback.weight != 1 or callback.start is not None:
        names.append("the weight and the start of SelfTraining")
    if has_callbacks:
        names.append("trainer.callbacks")
    if names:
        warn(
            f"These settings have no effect: {listing(names, 20)}. Where no backbone learns, the "
            "recommended method trains no network of the model's. To use them, name another "
            "method, such as method/ckb_mmd."
        )


def prepare_model_and_data(
    model: AdaptationModule, data: PairedDataModule, device: torch.device, keeps_model: bool = False
) -> None:
    """Read the data, and build the model's backbone for it, unless a finished model is kept."""
    data.prepare_data()
    data.forget_model()
    model.embeds_only = True
    model.use_data(data, fitting=not keeps_model)
    data.begin_fit()
    model.to(device).eval()


@contextmanager
def whole_source(data: PairedDataModule) -> Iterator[None]:
    """Hold out no rows by default within the block, as the method cross-validates."""
    default, data.default_val_fraction = data.default_val_fraction, 0.0
    try:
        yield
    finally:
        data.default_val_fraction = default


def adapt_and_record(
    model: AdaptationModule, data: PairedDataModule, steps: int, thorough: bool
) -> FitRecord:
    """Run the method on a prepared model, and return what to report of it."""
    predictor, callback = model.predictor, model.self_training
    assert callback is not None
    recipe = callback.recipe(ModuleTrainee(model, callback), steps, len(predictor.classes))
    scores = {}
    if model.warm_start and thorough:
        scores = score_before_adapting(predictor, data)
    result = adapt_predictor(predictor, data, recipe, model.class_weights)
    model.learnt_outputs = len(predictor.classes)
    predictor.attach(data)  # The data now knows that no source row was held out.

    labels = data.split("target").labels
    if thorough and not model.warm_start and labels is not None and result.unadapted is not None:
        scores = as_score_before(predictor, result.unadapted, labels[result.target_rows])
    return record_of(model, data, recipe.steps, thorough, scores)


def stored_scores_before(checkpoint: Checkpoint) -> dict[str, float]:
    """Return the scores from before adapting, which only a finished run's checkpoint still has."""
    history = checkpoint.get("callbacks", {}).get("FitReport", {}).get("history", {})
    return {name: pairs[0][1] for name, pairs in history.items() if name.startswith("before/")}


def record_of(
    model: AdaptationModule,
    data: PairedDataModule,
    steps: int,
    thorough: bool,
    scores_before: dict[str, float],
) -> FitRecord:
    """Return what to report of an adapted model, which is validated if ``thorough``."""
    scores = dict(scores_before)
    if thorough:
        scores |= validation_scores(model.predictor, data)
    history = {name: [[steps, value]] for name, value in scores.items()}
    training = Training(steps, has_source=data.source is not None)
    return FitRecord(training, history, thorough=thorough, is_adapted_once=True)
