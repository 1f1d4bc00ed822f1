"""The settings that ``SelfTraining`` and ``Teacher`` share, and the ensemble's recipe from them.

The *ensemble* is the simple models that label the target in classification and regression. A
*recipe* is the settings that it is fitted with. A *penalty* is a loss term that trains one of its
networks, such as CKB (the conditional kernel Bures distance) or MCC (minimum class confusion). The
*trainee* is the adapter of the module that learns the ensemble's labels.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.estimators import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.labelling import default_panel
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.labelling.network_learner import Activations, Penalty
from ckb_lightning.losses import DomainOutput, LossTerm
from ckb_lightning.self_training.trainee import Trainee


@dataclass(frozen=True)
class TeacherSettings:
    """Holds and checks the arguments that ``Teacher`` and ``SelfTraining`` both describe.

    Raises:
        InputError: If ``weight`` or ``start`` is negative, if both ``penalties`` and the
            estimator's ``learners`` are given, or if the estimator is set to read columns.
    """

    estimator: AdaptiveClassifier | AdaptiveRegressor | None
    start: float | None
    weight: float
    penalties: dict[str, LossTerm] | None

    def __post_init__(self) -> None:
        _check_not_negative("weight", self.weight)
        _check_not_negative("start", self.start or 0)
        if self.estimator is not None:
            _check_estimator(self.estimator, self.penalties)

    @property
    def task_of_estimator(self) -> str | None:
        """The task that an ``AdaptiveRegressor`` states. A classifier leaves it open."""
        if isinstance(self.estimator, AdaptiveRegressor):
            return "regression"
        return None

    def check_suits(self, task: str) -> None:
        """Refuse settings of the ensemble that would have no effect on a task."""
        has_ensemble = task in ("classification", "regression")
        has_learners = self.estimator is not None and self.estimator.learners
        if not has_ensemble and (has_learners or self.penalties is not None):
            raise InputError(
                f"The task '{task}' has no ensemble for learners or penalties. Leave them out."
            )
        if self.estimator is not None and (task == "regression") != bool(self.task_of_estimator):
            raise InputError(
                f"An {type(self.estimator).__name__} does not suit the task '{task}'. Use "
                "AdaptiveClassifier for classes, and AdaptiveRegressor for values."
            )

    def recipe(self, trainee: Trainee, total_steps: int, output_count: int) -> Recipe:
        """Return the settings to fit a teacher with. The user's override the trainee's defaults.

        Args:
            trainee: The adapter of the module that is taught.
            total_steps: The number of steps in the run.
            output_count: The module's number of classes, or of predicted values.

        Raises:
            InputError: If one of the ``penalties`` has parameters.
        """
        recipe = replace(trainee.default_recipe(total_steps), adapts=self.weight > 0)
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


def _check_not_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise InputError(f"Self-training's {name} must be 0 or more, got {value}.")


def _check_estimator(
    estimator: AdaptiveClassifier | AdaptiveRegressor, penalties: dict[str, LossTerm] | None
) -> None:
    """Refuse an estimator that has learners beside ``penalties``, or settings for a table."""
    if penalties is not None and estimator.learners:
        raise InputError("penalties and the estimator's learners each set the ensemble. Give one.")
    if not estimator.adapt:
        raise InputError("Self-training adapts, and the estimator has adapt=False. Leave one out.")
    if any(estimator.read_settings().values()):  # Each is None or False unless the user set it.
        raise InputError(
            "Self-training's estimator is given vectors, and reads no columns. Pass arguments "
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
