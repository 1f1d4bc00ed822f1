"""The ``SelfTraining`` callback, which fits a teacher during a run and trains a module on it.

The module first learns the labelled source alone. The callback then embeds a sample of both domains
and fits the *teacher* to it by the package's recommended method. In that method an ensemble of
simple models, the *learners*, labels the target. Its labels may be blended with those of the
*stack*, a model of the source that does not adapt. From then on, the module also learns the
teacher's predictions for each target batch, which are the *pseudo-labels*. If the target has too
few rows to adapt to, the teacher warns and cannot label, and the module goes on without them.

The callback reaches the module only through a *trainee*, an adapter that gives the module's
embeddings and scores (logits or values). The embeddings are *fixed* if training cannot change them.
A *recipe* is the settings that a teacher is fitted with. A *penalty* is a loss term that trains one
of the learners, such as CKB (the conditional kernel Bures distance) or MCC (minimum class
confusion).
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ckb_lightning.core.distributed import broadcast_from_rank_zero
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.run_length import run_length
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, Task
from ckb_lightning.data.batches import unpack_batch
from ckb_lightning.estimators import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.labelling import Estimate, default_panel
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.labelling.network_learner import Activations, Penalty
from ckb_lightning.losses import DomainOutput, LossTerm
from ckb_lightning.self_training.embedded_samples import embed_domains
from ckb_lightning.self_training.generic_trainee import GenericTrainee
from ckb_lightning.self_training.teacher import Teacher
from ckb_lightning.self_training.trainee import Trainee

#: The weight of the pseudo-labels' loss on fixed embeddings, where the source's loss has 1. It is
#: large so that the module follows the teacher.
_FIXED_EMBEDDINGS_WEIGHT = 4.0
#: If the trainee ``ramps_up_loss``, the loss starts at this fraction of its weight. A network that
#: learns from scratch would otherwise learn the first teacher's mistakes.
_RAMP_START = 0.1
#: A loss that ramps up rises to its full weight with this power of the run's progress.
_RAMP_POWER = 3


class SelfTraining(Callback):
    """The recommended method, for any LightningModule whose network trains.

    After a warm-up, it fits a teacher to a sample of both domains' embeddings. The teacher then
    gives each target batch its pseudo-labels.

    In your own module, train on batches ``{"source": (inputs, labels), "target": inputs}``, and add
    ``loss(batch["target"])`` to your own loss. Your layers, metrics and optimiser stay as they are.
    Once adapting has begun, batch norm keeps the target's running statistics (AdaBN).
    ``CKBClassifier`` and ``CKBRegressor`` take it as ``self_training``, and add the loss for you.

    Args:
        estimator: An estimator whose arguments are the teacher's settings, by default those of
            ``AdaptiveClassifier()``. For regression in your own module, pass
            ``AdaptiveRegressor()``. It is never fitted itself, and a checkpoint does not keep its
            ``learners``.
        start: When adapting begins: a fraction of the run if below 1, otherwise a step. By default
            it is 0.2, or the ``warmup`` of a ``CKBClassifier`` or ``CKBRegressor``.
        weight: A factor on the loss against the pseudo-labels.
        embed: A function that makes a vector of each input for the teacher, as a frozen backbone
            would. By default vectors are taken as they are, and other inputs as your last
            ``nn.Linear`` gets them. Those change as your module learns, so the teacher is refitted.
        forward: A function that gives the logits or values of some inputs. By default it is your
            module's own ``forward``.
        penalties: Loss terms by name, each of which trains one network of the teacher's ensemble.
            By default they are CKB and MCC.

    Raises:
        InputError: If ``weight`` or ``start`` is negative, if both ``penalties`` and the
            estimator's ``learners`` are given, or if the estimator is set to read columns.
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
        _check_not_negative("weight", weight)
        _check_not_negative("start", start or 0)
        if estimator is not None:
            _check_estimator(estimator, penalties)

        self.estimator = estimator
        self.start = start
        self.weight = weight
        self.embed = embed
        self.forward = forward
        self.penalties = penalties
        self.teacher: Teacher | None = None  # It is None until the warm-up ends.
        self._trainee: Trainee | None = None  # It is None until Lightning calls ``setup``.
        self._progress = 0.0  # The fraction of the run that has passed.
        self._is_loss_used = False  # Whether the module adds our loss to its own.

    @property
    def estimate(self) -> Estimate | None:
        """The estimated accuracy of the pseudo-labels on the target, if there is an estimate.

        It is None during the warm-up, and for a run that cannot have one, such as a regression.
        """
        if self.teacher is None:
            return None
        return self.teacher.estimate

    def loss(self, target: Any) -> Tensor:
        """Return a target batch's loss against its pseudo-labels, to add to your own loss.

        Args:
            target: The batch's entry ``"target"``. Any labels in it are ignored.

        Returns:
            A scalar that includes ``weight``. It is 0 during the warm-up, and stays 0 if the target
            has too few rows to adapt to.

        Raises:
            InputError: If this callback has not been given to the Trainer.
        """
        if self._trainee is None:
            raise InputError("Pass this SelfTraining to the Trainer too, as callbacks=[...].")
        self._is_loss_used = True
        # A teacher cannot label if the target was too small, or if an old checkpoint lacks a part.
        if self.teacher is None or not self.teacher.can_label:
            return torch.zeros(())

        batch = unpack_batch(target)  # It separates the inputs from any labels.
        pseudo_labels = self._trainee.pseudo_labels(self.teacher, batch)
        scores = self._trainee.target_scores(batch)
        return self.weight * self.unweighted_loss(scores, pseudo_labels)

    def unweighted_loss(self, scores: Tensor, pseudo_labels: Tensor) -> Tensor:
        """Return the soft cross-entropy or the squared error, without the user's ``weight``.

        It is scaled up on fixed embeddings. On others it is phased in over the run, if the trainee
        asks for that. A module of this package calls this from its own step, and not ``loss``.

        Args:
            scores: The module's logits or values for a target batch, (rows, outputs).
            pseudo_labels: The teacher's probabilities or values for that batch, (rows, outputs).
        """
        trainee = self._trainee
        assert trainee is not None
        loss = trainee.task.loss(scores, pseudo_labels.to(scores))
        if trainee.has_fixed_embeddings:
            return _FIXED_EMBEDDINGS_WEIGHT * loss
        if trainee.ramps_up_loss:
            ramp = _RAMP_START + (1 - _RAMP_START) * self._progress**_RAMP_POWER
            return ramp * loss
        return loss

    def recipe(self, trainee: Trainee, total_steps: int, output_count: int) -> Recipe:
        """Return the settings to fit a teacher with. The user's override the trainee's defaults.

        Args:
            trainee: The adapter of the module that is taught.
            total_steps: The number of steps in the run.
            output_count: The module's number of classes, or of predicted values.

        Raises:
            InputError: If one of the ``penalties`` has parameters.
        """
        recipe = trainee.default_recipe(total_steps)
        if self.estimator is not None:
            recipe = _with_estimator_settings(recipe, self.estimator, output_count)
        if self.penalties is not None:
            penalties = _as_penalties(self.penalties, trainee, output_count)
            # These are the default learners, with one small network for each penalty.
            learners = default_panel(
                classes=trainee.task.is_classification, penalties=penalties, steps=recipe.steps
            )
            recipe = replace(recipe, learners=learners)
        return recipe

    # The hooks of Lightning's Callback, which the Trainer calls

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Choose the trainee: that of a module of this package, or else a generic one.

        Such a module may lie inside the user's own. It then counts only if it holds this callback.
        """
        for module in pl_module.modules():
            if not isinstance(module, SelfTrainingHost):
                continue
            if module is pl_module or module.self_training is self:
                self._trainee = module.attach_self_training(self)
                self._is_loss_used = True  # Such a module adds the loss itself.
                return
        self._trainee = GenericTrainee(pl_module, self._estimator_task, self.embed, self.forward)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._trainee is not None
        is_resumed = trainer.global_step > 0
        if not is_resumed:  # This callback may still hold the teacher of an earlier fit.
            self.teacher = None
        self._trainee.begin_run(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Fit a teacher when the warm-up ends, and a new one whenever it has gone stale."""
        trainee = self._trainee
        assert trainee is not None
        total_steps = run_length(trainer)
        self._progress = min(trainer.global_step / total_steps, 1)
        if trainer.global_step < trainee.first_step(self.start, total_steps):
            return

        teacher = self.teacher
        # A teacher goes stale at intervals if the embeddings that it sees are changing.
        if teacher is None or teacher.is_stale(self._progress, trainee.has_fixed_embeddings):
            new_teacher = self._fit_teacher(trainer, trainee, total_steps)
            _keep_first_estimate(new_teacher, teacher)
            teacher = _broadcast_from_rank_zero(new_teacher)
            self.teacher = teacher
        trainee.begin_step(teacher)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._end_step()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._end_step()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse a run that never used the loss or left the warm-up, or let the trainee finish."""
        assert self._trainee is not None
        if not self._is_loss_used:
            raise InputError(
                "Nothing adapted: add SelfTraining.loss(batch['target']) to your loss."
            )
        if self.teacher is None and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise InputError("The run ended before adapting began. Lower SelfTraining's start.")
        self._trainee.end_run(self.teacher)

    def state_dict(self) -> dict[str, Any]:
        teacher_state = None if self.teacher is None else self.teacher.state()
        # A generic trainee learns whether its embeddings are fixed only from a batch. A resumed run
        # must know that before its first one, to tell whether the teacher is stale.
        has_fixed_embeddings = self._trainee is None or self._trainee.has_fixed_embeddings
        return {"teacher": teacher_state, "fixed": has_fixed_embeddings}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        teacher_state = state_dict["teacher"]
        self.teacher = Teacher.from_state(teacher_state) if teacher_state else None
        self._is_loss_used = True  # A resumed run may have no step left in which to call ``loss``.
        if self._trainee is not None and "fixed" in state_dict:  # Older checkpoints lack that key.
            self._trainee.resume(state_dict["fixed"])

    @property
    def _estimator_task(self) -> Task:
        """The task of a user's own module, which only the kind of ``estimator`` reveals."""
        if isinstance(self.estimator, AdaptiveRegressor):
            return REGRESSION
        return CLASSIFICATION

    def _end_step(self) -> None:
        if self._trainee is not None:
            self._trainee.end_step(self.teacher)

    def _fit_teacher(self, trainer: Trainer, trainee: Trainee, total_steps: int) -> Teacher:
        """Embed a sample of the training data with the module as it is now, and fit a teacher."""
        # The full recipe needs the number of outputs, which only the embedded sample shows.
        sampling_seed = trainee.default_recipe(total_steps).seed
        source, target = embed_domains(trainer, trainee, sampling_seed)
        recipe = self.recipe(trainee, total_steps, output_count=target.scores.shape[1])

        if source is None:  # A trained classifier is being adapted without its source.
            # All that is left of it is the size of each class, and any stack to blend with.
            class_counts, stack = trainee.source_knowledge()
            return Teacher.fit_without_source(target, recipe, self._progress, class_counts, stack)

        if not trainee.has_fixed_embeddings:
            # Only on fixed embeddings does the teacher have a stack to blend with.
            recipe = replace(recipe, blend=False)
        teacher = Teacher.fit(source, target, recipe, self._progress)
        # The anchor is a copy of the backbone's weights, or empty. With a copy, the teacher goes on
        # seeing the embeddings as they are now, while the backbone learns.
        teacher.anchor = trainee.anchor()
        return teacher


@runtime_checkable
class SelfTrainingHost(Protocol):
    """A module that supplies its own trainee, and adds the loss to its own training step.

    ``CKBClassifier`` and ``CKBRegressor`` are such modules.
    """

    self_training: SelfTraining | None

    def attach_self_training(self, callback: SelfTraining) -> Trainee:
        """Let a callback guide the training steps, and return its view of this module."""


def _check_not_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise InputError(f"SelfTraining's {name} must be 0 or more, got {value}.")


def _check_estimator(
    estimator: AdaptiveClassifier | AdaptiveRegressor, penalties: dict[str, LossTerm] | None
) -> None:
    """Refuse an estimator that has learners beside ``penalties``, or settings for a table."""
    if penalties is not None and estimator.learners:
        raise InputError("penalties and the estimator's learners each set the ensemble. Give one.")
    if any(estimator.read_settings().values()):  # Each is None or False unless the user set it.
        raise InputError(
            "SelfTraining's estimator is given vectors, and reads no columns. Pass arguments "
            "such as exclude_columns to the PairedDataModule."
        )


def _with_estimator_settings(
    recipe: Recipe, estimator: AdaptiveClassifier | AdaptiveRegressor, output_count: int
) -> Recipe:
    """Return a recipe in which the arguments of the user's estimator replace the defaults."""
    user_recipe = estimator.recipe()
    recipe = replace(
        recipe, learners=user_recipe.learners, blend=user_recipe.blend, steps=user_recipe.steps
    )
    if estimator.random_state is not None:  # Otherwise ``user_recipe`` has drawn a random seed.
        recipe = replace(recipe, seed=user_recipe.seed)

    if isinstance(estimator, AdaptiveClassifier) and estimator.open_set:
        # Here ``unknown_label`` is the index of the module's output for rows that fit no class. By
        # default it is the last, and the modulo turns a negative index into a positive one.
        unknown_label = -1 if estimator.unknown_label is None else estimator.unknown_label
        recipe = replace(
            recipe,
            unknown=unknown_label % output_count,
            false_unknown_rate=estimator.false_unknown_rate,
        )
    return recipe


def _as_penalties(
    terms: dict[str, LossTerm], trainee: Trainee, output_count: int
) -> dict[str, Penalty]:
    """Return loss terms as the plain functions that the networks of the ensemble train with.

    A term with the weight 0 is left out, and in regression so is one that needs classes.
    """
    penalties: dict[str, Penalty] = {}
    for name, term in copy.deepcopy(terms).items():  # ``setup`` would change the user's terms.
        term.setup(trainee.loss_context(output_count))
        if list(term.parameters()):  # A penalty is a plain function, so nothing would train them.
            raise InputError(f"The penalty '{name}' has parameters. Put it under losses.")

        suits_task = trainee.task.is_classification or not term.needs_classes
        if term.weight and suits_task:
            penalties[name] = partial(_weighted_term, term)
    return penalties


def _weighted_term(term: LossTerm, source: Activations, target: Activations) -> Tensor:
    """Return a term's weighted value. ``Activations`` are a ``DomainOutput``'s first fields."""
    return term.weight * term(DomainOutput(*source), DomainOutput(*target))


def _keep_first_estimate(teacher: Teacher, previous: Teacher | None) -> None:
    """Replace a new teacher's estimate of the accuracy by the previous teacher's, in place.

    A backbone that learns grows sure of its mistakes too, so a later estimate is too hopeful. Only
    the upper end of the estimate's interval may therefore rise. As every teacher inherits the
    estimate in turn, it is the first teacher's that lasts.
    """
    if previous is None or previous.estimate is None or teacher.estimate is None:
        return
    upper_end = max(previous.estimate.high, teacher.estimate.high)
    teacher.estimate = replace(previous.estimate, high=upper_end)


def _broadcast_from_rank_zero(teacher: Teacher) -> Teacher:
    """Return a copy of the first rank's teacher, so that all ranks learn the same labels."""
    return Teacher.from_state(broadcast_from_rank_zero(teacher.state()))
