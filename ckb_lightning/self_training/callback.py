"""The callback that fits a teacher during a run, and gives the loss against its pseudo-labels."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from ckb_lightning.core.distributed import from_first
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded
from ckb_lightning.core.run_length import run_length
from ckb_lightning.data.batches import class_probabilities, unpack
from ckb_lightning.data.loaders import TrainLoader
from ckb_lightning.estimators import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.labelling import Estimate, default_panel
from ckb_lightning.labelling.adaptation import Recipe, most_source_rows
from ckb_lightning.labelling.ensemble import sample_sizes
from ckb_lightning.labelling.learners import Activations, Penalty
from ckb_lightning.losses import DomainOutput, LossTerm
from ckb_lightning.self_training.teacher import Embedded, Teacher
from ckb_lightning.self_training.trainee import PlainTrainee, Trainee
from ckb_lightning.self_training.training_sample import training_sample

#: Fixed pseudo-labels count so much more than the source's labels that the network follows them.
_EMPHASIS = 4.0
#: The loss of a network that learns from scratch starts at this share of its weight, and rises.
#: Otherwise it would learn the first teacher's mistakes.
_FIRST_SHARE = 0.1


@runtime_checkable
class OffersTrainee(Protocol):
    """A module that tells self-training how to see it, and adds the loss to its own step."""

    self_training: "SelfTraining | None"

    def trainee(self, callback: "SelfTraining") -> Trainee:
        """Take on the callback, and return this module as its trainee."""


class SelfTraining(Callback):
    """The recommended method, for any LightningModule whose network trains.

    After a warm-up, it adapts to a sample of both domains' embeddings. The result then gives each
    target batch its pseudo-labels.

    In your own module, train on batches ``{"source": (inputs, labels), "target": inputs}``, and add
    ``loss(batch["target"])`` to your own loss. Your layers, metrics and optimiser stay as they are.
    Once adapting has begun, batch norm keeps the target's running statistics (AdaBN).
    ``CKBClassifier`` and ``CKBRegressor`` take it as ``self_training``, and add the loss for you.

    Args:
        estimator: Its arguments are the method's settings, by default those of
            ``AdaptiveClassifier()``. For values in your own module, pass ``AdaptiveRegressor()``.
            A checkpoint does not keep its ``learners``.
        start: When adapting begins: a share of the run if below 1, otherwise a step. By default it
            is 0.2, or the ``warmup`` of a module of ours.
        weight: A factor on the loss.
        embed: Makes a vector of each input for the estimator, as a frozen backbone would. By
            default vectors are taken as they are, and other inputs as your last ``nn.Linear`` gets
            them. The estimator is then fitted again as your module learns.
        forward: Gives the logits or values of some inputs. By default it is your module's own.
        penalties: Loss terms by name, each of which trains one network of the ensemble. By default
            they are CKB and MCC.
    """

    def __init__(
        self,
        estimator: AdaptiveClassifier | AdaptiveRegressor | None = None,
        start: float | None = None,
        weight: float = 1.0,
        embed: Callable[[Any], Tensor] | None = None,
        forward: Callable[[Any], Tensor] | None = None,
        penalties: dict[str, LossTerm] | None = None,
    ) -> None:
        for name, value in (("weight", weight), ("start", start or 0)):
            if not 0 <= value < float("inf"):
                raise InputError(f"SelfTraining's {name} must be 0 or more, got {value}.")
        if penalties is not None and estimator is not None and estimator.learners:
            raise InputError(
                "penalties and the estimator's learners each set the ensemble. Give one."
            )
        if estimator is not None and any(estimator.reading().values()):
            raise InputError(
                "SelfTraining's estimator is given vectors, and reads no columns. Pass arguments "
                "such as exclude_columns to the PairedDataModule."
            )
        self.estimator = estimator
        self.start = start
        self.weight = weight
        self.embed = embed
        self.forward = forward
        self.penalties = penalties
        self.teacher: Teacher | None = None
        self._trainee: Trainee | None = None
        self._progress = 0.0
        self._is_used = False

    @property
    def estimate(self) -> Estimate | None:
        """The estimated accuracy of the pseudo-labels on the target, once adapting has begun."""
        return None if self.teacher is None else self.teacher.estimate

    def loss(self, target: Any) -> Tensor:
        """Return a target batch's loss against its pseudo-labels. It is 0 until adapting begins."""
        if self._trainee is None:
            raise InputError("Pass this SelfTraining to the Trainer too, as callbacks=[...].")
        self._is_used = True
        if self.teacher is None or not self.teacher.can_label:
            return torch.zeros(())
        part = unpack(target)
        labels = self._trainee.pseudo_labels(self.teacher, part)
        return self.weight * self.unweighted_loss(self._trainee.target_scores(part), labels)

    def unweighted_loss(self, scores: Tensor, pseudo_labels: Tensor) -> Tensor:
        """Return the soft cross-entropy or the squared error, as far as the teacher is trusted."""
        trainee = self._trainee
        assert trainee is not None
        distance = cross_entropy if trainee.is_classification else mse_loss
        loss = distance(scores, pseudo_labels.to(scores))
        if trainee.has_fixed_embeddings:
            return _EMPHASIS * loss
        if trainee.learns_from_scratch:
            return (_FIRST_SHARE + (1 - _FIRST_SHARE) * self._progress**3) * loss
        return loss

    def recipe(self, trainee: Trainee, steps: int, outputs: int) -> Recipe:
        """Return the method's settings, for a trainee with so many outputs and steps to train."""
        recipe, estimator = trainee.recipe(steps), self.estimator
        if estimator is not None:
            own = estimator.recipe()
            seed = recipe.seed if estimator.random_state is None else own.seed
            recipe = replace(
                recipe, learners=own.learners, blend=own.blend, steps=own.steps, seed=seed
            )
        if isinstance(estimator, AdaptiveClassifier) and estimator.open_set:
            unknown = -1 if estimator.unknown_label is None else estimator.unknown_label
            rate = estimator.false_unknown_rate
            recipe = replace(recipe, unknown=unknown % outputs, false_unknown_rate=rate)
        if self.penalties is not None:
            penalties = _as_functions(self.penalties, trainee, outputs)
            learners = default_panel(trainee.is_classification, penalties, recipe.steps)
            recipe = replace(recipe, learners=learners)
        return recipe

    # Lightning's hooks

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        for part in module.modules():
            if isinstance(part, OffersTrainee) and (part is module or part.self_training is self):
                self._trainee, self._is_used = part.trainee(self), True
                return
        is_classification = not isinstance(self.estimator, AdaptiveRegressor)
        self._trainee = PlainTrainee(module, is_classification, self.embed, self.forward)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._trainee is not None
        if not trainer.global_step:
            self.teacher = None
        self._trainee.begin_run(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        trainee, steps = self._trainee, run_length(trainer)
        assert trainee is not None
        self._progress = min(trainer.global_step / steps, 1)
        if trainer.global_step < trainee.first_step(self.start, steps):
            return
        earlier = self.teacher
        if earlier is None or earlier.is_stale(self._progress, trainee.has_fixed_embeddings):
            teacher = self._fit_teacher(trainer, trainee, steps)
            _keep_first_estimate(teacher, earlier)
            self.teacher = Teacher.from_state(from_first(teacher.state()))
        assert self.teacher is not None
        trainee.begin_step(self.teacher)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._trainee is not None:
            self._trainee.end_step(self.teacher)

    on_exception = on_train_batch_end  # type: ignore[assignment]

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._trainee is not None
        if not self._is_used:
            raise InputError(
                "Nothing adapted: add SelfTraining.loss(batch['target']) to your loss."
            )
        if self.teacher is None and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise InputError("The run ended before adapting began. Lower SelfTraining's start.")
        self._trainee.end_run(self.teacher)

    def state_dict(self) -> dict[str, Any]:
        is_fixed = self._trainee is None or self._trainee.has_fixed_embeddings
        return {"teacher": self.teacher and self.teacher.state(), "fixed": is_fixed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.teacher = state_dict["teacher"] and Teacher.from_state(state_dict["teacher"])
        self._is_used = True
        if self._trainee is not None and "fixed" in state_dict:
            self._trainee.resume(state_dict["fixed"])

    def _fit_teacher(self, trainer: Trainer, trainee: Trainee, steps: int) -> Teacher:
        source, target = _embed_domains(trainer, trainee, trainee.recipe(steps).seed)
        recipe = self.recipe(trainee, steps, outputs=target.scores.shape[1])
        if source is None:
            class_counts, stack = trainee.trained_model()
            return Teacher.fit_without_source(target, recipe, self._progress, class_counts, stack)
        recipe = replace(recipe, blend=recipe.blend and trainee.has_fixed_embeddings)
        teacher = Teacher.fit(source, target, recipe, self._progress)
        teacher.anchor = trainee.anchor()
        return teacher


def _keep_first_estimate(teacher: Teacher, earlier: Teacher | None) -> None:
    """A backbone grows sure of its mistakes too, so later estimates only raise the upper end."""
    if earlier is not None and earlier.estimate and teacher.estimate:
        high = max(earlier.estimate.high, teacher.estimate.high)
        teacher.estimate = replace(earlier.estimate, high=high)


def _embed_domains(
    trainer: Trainer, trainee: Trainee, seed: int
) -> tuple[Embedded | None, Embedded]:
    """Return a sample of each domain, without the rows whose embeddings are not finite."""
    most_source, most_target = sample_sizes(trainee.outputs)
    loader = trainer.train_dataloader
    if trainee.has_fixed_embeddings and isinstance(loader, TrainLoader) and loader.has_vectors:
        most_source = most_source_rows(loader.splits[0].rows.shape[0], trainee.outputs)
    source_batches: list[Embedded] = []
    target_batches: list[Embedded] = []
    with seeded(seed):
        for source, target in training_sample(trainer, most_source, most_target):
            for part, batches in ((source, source_batches), (target, target_batches)):
                if part is not None:
                    embeddings, scores = trainee.embed(part, is_source=part is source)
                    batch = Embedded(embeddings.float(), part.labels, part.origins, scores.float())
                    batches.append(_finite_rows(batch))
    if not source_batches:
        return None, _joined(target_batches, trainee)
    return _joined(source_batches, trainee), _joined(target_batches, trainee)


def _finite_rows(batch: Embedded) -> Embedded:
    rows = batch.embeddings.isfinite().all(1).cpu()
    return Embedded._make(None if column is None else column.cpu()[rows] for column in batch)


def _joined(batches: list[Embedded], trainee: Trainee) -> Embedded:
    """Return the batches as one, with class indices, or with values on the scale of the scores."""
    columns = zip(*batches, strict=True)
    whole = Embedded._make(None if column[0] is None else torch.cat(column) for column in columns)
    if (labels := whole.labels) is None:
        return whole
    if not trainee.is_classification:
        return whole._replace(labels=trainee.standardised(labels.reshape(len(labels), -1).float()))
    is_unlabelled = labels.reshape(len(labels), -1)[:, 0] < 0
    probabilities = class_probabilities(labels.float().clamp_min(0), whole.scores.shape[1])
    return whole._replace(labels=probabilities.argmax(1).masked_fill(is_unlabelled, -1))


def _as_functions(terms: dict[str, LossTerm], trainee: Trainee, outputs: int) -> dict[str, Penalty]:
    """Return loss terms in the form that the ensemble's networks take."""
    penalties: dict[str, Penalty] = {}
    for name, term in copy.deepcopy(terms).items():
        term.setup(trainee.loss_context(outputs))
        if list(term.parameters()):
            raise InputError(f"The penalty '{name}' has parameters. Put it under losses.")
        if term.weight and (trainee.is_classification or not term.needs_classes):
            penalties[name] = partial(_penalty, term)
    return penalties


def _penalty(term: LossTerm, source: Activations, target: Activations) -> Tensor:
    return term.weight * term(DomainOutput(*source), DomainOutput(*target))
