"""The ``SelfTraining`` callback, which runs a teacher beside a Trainer.

The module first learns the labelled source alone. After that *warm-up* it also learns the
*pseudo-labels*, which are the teacher's predictions for each target batch.

A user's own module gets a ``Teacher``, as a plain PyTorch loop does. A *host* is a module of this
package. It gets that teacher's ensemble directly, through an adapter of its own, the *trainee*, and
adds the loss itself.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol, runtime_checkable

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor

from ckb_lightning.core.defaults import DEFAULT_IGNORE_INDEX
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.run_length import run_length
from ckb_lightning.estimators import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.labelling import Estimate
from ckb_lightning.losses import LossTerm
from ckb_lightning.own_networks.task_choice import check_task_name
from ckb_lightning.own_networks.tasks import NetworkTaskName
from ckb_lightning.self_training.ensemble_teacher import EnsembleTeacher
from ckb_lightning.self_training.host_teacher import HostTeacher
from ckb_lightning.self_training.settings import TeacherSettings
from ckb_lightning.self_training.teacher import Teacher
from ckb_lightning.self_training.trainee import Trainee
from ckb_lightning.self_training.training_sample import TrainingData


class SelfTraining(Callback):
    """Adapts any LightningModule whose network trains, by pseudo-labels for the target.

    In your own module, train on batches ``{"source": (inputs, labels), "target": inputs}``, and add
    ``loss(batch["target"])`` to your own loss. Your layers, metrics and optimiser stay as they are.
    Once adapting has begun, batch norm keeps the target's running statistics (AdaBN).
    ``CKBClassifier`` and ``CKBRegressor`` take it as ``self_training``, and add the loss for you.
    They have no use for ``embed``, ``forward`` or the last three arguments.

    Args:
        estimator: In classification and regression, an estimator whose arguments are the settings
            of the ensemble that labels the target. It is never fitted itself, and a checkpoint
            does not keep its ``learners``.
        start: When adapting begins: a fraction of the run if below 1, otherwise a step. By default
            it is 0.2, or 0.5 for several labels, or the ``warmup`` of a ``CKBClassifier`` or
            ``CKBRegressor``. Pass 0 for a network that is trained already.
        weight: A factor on the loss against the pseudo-labels. Where the recommended method runs
            once, 0 delivers the model that did not adapt.
        embed: A function that makes a vector of each input, by which rows are compared. By default
            vectors are taken as they are, and other inputs as your last layer gets them.
        forward: A function that gives the logits or values of a batch's inputs. By default it is
            your module's own ``forward``. It must prepare them as your step does.
        penalties: Loss terms by name, each of which trains one network of the ensemble. By default
            they are CKB and MCC.
        task: ``"classification"``, ``"multilabel"``, ``"regression"`` or ``"segmentation"``. By
            default it follows from the source's labels, and it is an error if they leave a doubt.
        ignore_index: The label of a mask's void pixels, or None if there is none.
        augment: Whether your module sees the target's images changed at random, or a function that
            changes a batch's inputs. It is that of ``Teacher``.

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
        task: NetworkTaskName | None = None,
        ignore_index: int | None = DEFAULT_IGNORE_INDEX,
        augment: bool | Callable[[Any], Any] = True,
    ) -> None:
        check_task_name(task)
        self.settings = TeacherSettings(estimator, start, weight, penalties)
        # A checkpoint describes the callback by the attributes that are named like its arguments.
        self.estimator = estimator
        self.start = start
        self.weight = weight
        self.embed = embed
        self.forward = forward
        self.penalties = penalties
        self.task = task
        self.ignore_index = ignore_index
        self.augment = augment

        self.teacher: Teacher | HostTeacher | None = None  # Lightning's ``setup`` chooses it.
        # A state that is loaded before there is a teacher waits here.
        self._early_state: dict[str, Any] = {}
        self._step: ExitStack | None = None  # It holds what the teacher has set for this step.

    @property
    def estimate(self) -> Estimate | None:
        """The estimated accuracy of the pseudo-labels on the target, if there is an estimate.

        It is None during the warm-up, with no source, and in any task but classification.
        """
        if self.teacher is None:
            return None
        return self.teacher.estimate

    def loss(self, target: Any) -> Tensor:
        """Return a target batch's loss against its pseudo-labels, to add to your own loss.

        Args:
            target: The batch's entry ``"target"``. Any labels in it are ignored.

        Returns:
            A scalar that includes ``weight``. It is 0 during the warm-up. Except in segmentation,
            it stays 0 if the target has fewer than 20 rows.

        Raises:
            InputError: If this callback has not been given to the Trainer.
        """
        if self.teacher is None:
            raise InputError("Pass this SelfTraining to the Trainer too, as callbacks=[...].")
        return self.teacher.loss(target)

    def total_steps(self, trainer: Trainer) -> int:
        """Return the length of the run, by which the teacher is scheduled."""
        return run_length(trainer)

    # The hooks of Lightning's Callback, which the Trainer calls

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Choose the teacher. It takes over from an earlier stage's, as a fit may be continued."""
        state = self.state_dict()
        self.teacher = self._new_teacher(pl_module)
        self.load_state_dict(state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.teacher is not None
        if isinstance(self.teacher, Teacher):
            _warn_of_choice_by_score(trainer)
        self.teacher.begin_run(TrainingData.of(trainer), is_resumed=trainer.global_step > 0)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        assert self.teacher is not None
        step = self.teacher.training_step(batch, trainer.global_step, self.total_steps(trainer))
        self._step = ExitStack()
        self._step.enter_context(step)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Undo what the teacher has set for the step, without the work that follows a whole one."""
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(type(exception), exception, exception.__traceback__)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.teacher is not None
        self.teacher.end_run(is_trial=bool(trainer.fast_dev_run))  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        if self.teacher is None:
            return self._early_state
        return self.teacher.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.teacher is None:
            self._early_state = state_dict
        elif state_dict:
            self.teacher.load_state_dict(state_dict)

    def _new_teacher(self, pl_module: LightningModule) -> Teacher | HostTeacher:
        """Return a host's teacher, or else one for the user's own module.

        A host may lie inside the user's own module. It then counts only if it holds this callback.
        """
        for module in pl_module.modules():
            if not isinstance(module, SelfTrainingHost):
                continue
            if module is pl_module or module.self_training is self:
                trainee = module.attach_self_training(self)
                return HostTeacher(EnsembleTeacher(trainee, self.settings))

        return Teacher(
            pl_module,
            self.task,
            start=self.start,
            weight=self.weight,
            ignore_index=self.ignore_index,
            augment=self.augment,
            forward=self.forward,
            embed=self.embed,
            estimator=self.estimator,
            penalties=self.penalties,
        )


@runtime_checkable
class SelfTrainingHost(Protocol):
    """A module that supplies its own trainee, and adds the loss to its own training step.

    ``CKBClassifier`` and ``CKBRegressor`` are such modules.
    """

    self_training: SelfTraining | None

    def attach_self_training(self, callback: SelfTraining) -> Trainee:
        """Let a callback guide the training steps, and return its view of this module."""


def _warn_of_choice_by_score(trainer: Trainer) -> None:
    """Warn if a callback picks a checkpoint or stops the run by a score of the user's."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ModelCheckpoint | EarlyStopping) and callback.monitor:
            warn(
                f"{type(callback).__name__} goes by '{callback.monitor}'. Adapting may worsen any "
                "score on the source, so the best one may be that of the warm-up, before anything "
                "was adapted. Use the last weights for the target."
            )
