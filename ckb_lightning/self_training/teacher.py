"""Self-training for a user's own network, in a plain PyTorch loop or under ``SelfTraining``.

The network learns the labelled source by the user's own loss. After a *warm-up* it also learns
*pseudo-labels*, which are a teacher's predictions for the unlabelled target. Each task has a
teacher of its own, and the class here chooses it and does what all of them need.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from ckb_lightning.core.defaults import DEFAULT_IGNORE_INDEX
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded
from ckb_lightning.data.batches import split_training_batch
from ckb_lightning.estimators import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.labelling import Estimate
from ckb_lightning.losses import LossTerm
from ckb_lightning.own_networks.augmentation import Augmentation, choose_augmentation
from ckb_lightning.own_networks.network import OwnNetwork
from ckb_lightning.own_networks.task_choice import check_task_name
from ckb_lightning.own_networks.tasks import MultiLabel, NetworkTaskName, Segmentation, Values
from ckb_lightning.self_training.ensemble_teacher import EnsembleTeacher
from ckb_lightning.self_training.generic_trainee import GenericTrainee
from ckb_lightning.self_training.mean_teacher import MeanTeacher
from ckb_lightning.self_training.neighbour_teacher import NeighbourTeacher
from ckb_lightning.self_training.settings import TeacherSettings
from ckb_lightning.self_training.step_watcher import StepWatcher
from ckb_lightning.self_training.task_teacher import TaskTeacher
from ckb_lightning.self_training.training_sample import TrainingData, as_loader

#: By default, the network learns the source alone for this fraction of the run.
_DEFAULT_START = 0.2
#: The teacher of several labels is made only once, so it waits until the network is nearly trained.
_MULTILABEL_START = 0.5
#: The task is settled on so many rows of the source, in at most so many batches.
_INSPECTED_ROWS = 256
INSPECTED_BATCHES = 16
#: At the end of a run, batch norm's statistics are measured on about so many rows of the target.
_STATISTICS_ROWS = 512


class Teacher:
    """Gives your own network pseudo-labels for the target, in a plain PyTorch loop.

    Take your batches from ``batches``, and add ``loss(target)`` to your own loss. Once adapting has
    begun, batch norm keeps the target's running statistics. In a LightningModule, use the callback
    ``SelfTraining``, which has the same arguments and runs a teacher for you.

    Args:
        network: Your module, which trains in place.
        task: ``"classification"``, ``"multilabel"``, ``"regression"`` or ``"segmentation"``. By
            default it follows from the source's labels, and it is an error if they leave a doubt.
        start: When adapting begins: a fraction of the run if below 1, otherwise a step. By default
            it is 0.2, or 0.5 for several labels. Pass 0 for a network that is trained already.
            With no source it is always 0.
        weight: A factor on the loss against the pseudo-labels.
        ignore_index: The label of a mask's void pixels, or None if there is none.
        augment: Whether the network sees the target's images warped, or in segmentation
            recoloured, or a function that changes a batch's inputs in your own way. In
            segmentation it must move no pixel. A regression gets only such a function.
        forward: A function that gives the network's output for a batch's inputs. By default it is
            the network's own ``forward``.
        embed: A function that makes a vector of each input, by which rows are compared. By default
            vectors are taken as they are, and other inputs as the network's last layer gets them.
            Segmentation has no use for it.
        estimator: In classification and regression, an estimator whose arguments are the settings
            of the ensemble that labels the target. It is never fitted itself.
        penalties: Loss terms by name, each of which trains one network of that ensemble. By
            default they are CKB and MCC.

    Raises:
        InputError: If a setting is out of range, or does not suit the task.

    Example:
        >>> images, masks = torch.randn(2, 8, 3, 16, 16), torch.randint(2, (8, 16, 16))
        >>> source, target = [(images[0], masks)], [images[1]]
        >>> network = nn.Conv2d(3, 2, 1)
        >>> optimizer = torch.optim.Adam(network.parameters())
        >>> teacher = Teacher(network, task="segmentation")
        >>> for (inputs, labels), unlabelled in teacher.batches(source, target, steps=5):
        ...     loss = nn.functional.cross_entropy(network(inputs), labels)
        ...     optimizer.zero_grad()
        ...     (loss + teacher.loss(unlabelled)).backward()
        ...     optimizer.step()
    """

    def __init__(
        self,
        network: nn.Module,
        task: NetworkTaskName | None = None,
        *,
        start: float | None = None,
        weight: float = 1.0,
        ignore_index: int | None = DEFAULT_IGNORE_INDEX,
        augment: bool | Augmentation = True,
        forward: Callable[..., Any] | None = None,
        embed: Callable[[Any], Tensor] | None = None,
        estimator: AdaptiveClassifier | AdaptiveRegressor | None = None,
        penalties: dict[str, LossTerm] | None = None,
    ) -> None:
        check_task_name(task)
        self.settings = TeacherSettings(estimator, start, weight, penalties)
        self.network = OwnNetwork(network, forward, embed)
        self._task_name = task or self.settings.task_of_estimator
        self._ignore_index = ignore_index
        self._augment = augment

        self._task_teacher: TaskTeacher | None = None  # It is None until a run begins.
        self._saved_state: dict[str, Any] | None = None  # A loaded state waits here for its run.
        self._next_step = 0
        self._is_loss_used = False
        self._has_final_statistics = False

    # What users call

    def batches(
        self, source: Iterable[Any] | None, target: Iterable[Any], steps: int
    ) -> Iterator[tuple[Any, Any]]:
        """Yield a batch of each domain for every step, on the network's device.

        Between the steps, this brings the teacher up to date. It puts the network in training mode
        if it is not, and starts each loader again when it runs out.

        Args:
            source: A loader of ``(inputs, labels)`` or of dicts, or None to adapt a trained network
                from the target alone. The source's batches are then None.
            target: A loader of the inputs to adapt to, which should shuffle them. Any labels in it
                are ignored.
            steps: The length of the run. After ``load_state_dict``, only the rest of it is yielded.

        Raises:
            InputError: If the batches do not suit the network or the task, if your loop prepares
                the inputs otherwise than ``forward`` does, or if it never calls ``loss``.
        """
        module = self.network.module
        device = next(module.parameters()).device
        loaders = {"target": as_loader("target", target)}
        if source is not None:
            loaders["source"] = as_loader("source", source)
        data = TrainingData(loaders, lambda batch: move_data_to_device(batch, device))
        streams = {name: _endless(loader) for name, loader in loaders.items()}

        first_step = 0 if self._saved_state is None else self._next_step
        self.begin_run(data, is_resumed=first_step > 0)
        for step in range(first_step, steps):
            if not module.training:
                module.train()
            batch = data.prepare({name: next(stream) for name, stream in streams.items()})
            with self.training_step(batch, step, steps):
                yield batch.get("source"), batch["target"]
        self.end_run()

    def loss(self, target: Any) -> Tensor:
        """Return a target batch's loss against its pseudo-labels, to add to your own loss.

        Args:
            target: A batch of the target, as its loader gave it. Any labels in it are ignored.

        Returns:
            A scalar that includes ``weight``. It is 0 during the warm-up. Except in segmentation,
            it stays 0 if the target has fewer than 20 rows.

        Raises:
            InputError: If no run has begun.
        """
        if self._task_teacher is None:
            raise InputError("Take the batches from teacher.batches(source, target, steps).")
        self._is_loss_used = True
        batch = self.network.unpack(target, self._has_several_inputs)._replace(labels=None)
        self._watcher.note_target(batch.inputs)
        if not self._task_teacher.can_label:
            return torch.zeros((), requires_grad=True)  # With no source, it is the only loss.
        return self.settings.weight * self._task_teacher.loss(batch)

    @property
    def estimate(self) -> Estimate | None:
        """The estimated accuracy of the pseudo-labels on the target.

        It is None during the warm-up, with no source, and in any task but classification.
        """
        if self._task_teacher is not None:
            return self._task_teacher.estimate
        return EnsembleTeacher.estimate_in(self._saved_state or {})

    def state_dict(self) -> dict[str, Any]:
        """Return what it takes to resume a run, as plain data and tensors, with no row of data."""
        if self._task_teacher is None:
            return self._saved_state or {}
        return self._task_teacher.state_dict() | {"next_step": self._next_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next call of ``batches`` go on from the result of ``state_dict``."""
        self._task_teacher = None
        self._saved_state = state
        self._next_step = state.get("next_step", 0)

    # What ``batches`` and the callback call

    @property
    def is_teaching(self) -> bool:
        """Whether the network is learning pseudo-labels."""
        return self._task_teacher is not None and self._task_teacher.can_label

    def begin_run(self, data: TrainingData, is_resumed: bool) -> None:
        """Settle the task on a sample of the data, and choose the teacher for it."""
        prepare = data.prepare
        data = replace(data, prepare=lambda batch: self.network.regroup(prepare(batch)))
        with seeded(0):  # The user's random numbers stay as they were.
            sources, targets = data.first_batches(_INSPECTED_ROWS, INSPECTED_BATCHES)
        targets = [target._replace(labels=None) for target in targets]
        if not targets:
            raise InputError("The target's loader gave no batch. Check its data.")
        # A module's own loss for one-hot labels is a cross-entropy, unless the user says otherwise.
        self.network.inspect(
            sources or targets, self._task_name, self._ignore_index, one_hot_means="classification"
        )

        self._data = data
        self._has_several_inputs = not isinstance(targets[0].inputs, Tensor)
        self._watcher = StepWatcher(self.network)
        # The state is a loaded one, or else that of the run that this one continues.
        state = self.state_dict()
        # Release 0.3.0 took any 2-D inputs as fixed embeddings. Such a teacher may need a new fit.
        is_fixed = self.network.has_fixed_embeddings
        was_fixed = state.get("fixed", is_fixed)
        if was_fixed != is_fixed:
            state = {}
        self._task_teacher = self._choose_teacher(has_source=bool(sources))
        if is_resumed and state:
            self._task_teacher.load_state_dict(state)
        self._saved_state = None
        self._is_loss_used = is_resumed  # Such a run may have no step left in which to use it.

    @contextmanager
    def training_step(self, batch: Any, step: int, total_steps: int) -> Iterator[None]:
        """Bring the teacher up to date, and oversee the user's step within the block."""
        assert self._task_teacher is not None
        self._task_teacher.begin_step(self._data, step, total_steps)
        self._next_step = step + 1
        self._has_final_statistics = False

        with ExitStack() as contexts:
            if self.is_teaching:
                contexts.enter_context(self.network.keeping_target_statistics())
            source, target = split_training_batch(self.network.regroup(batch))
            contexts.enter_context(self._watcher.watching(source, target))
            yield

        is_last_step = step + 1 >= total_steps
        self._watcher.check(is_last_step)
        if is_last_step:  # This comes before a Trainer saves its last checkpoint.
            self._measure_final_statistics()

    def end_run(self, is_trial: bool = False) -> None:
        """Refuse a run that adapted nothing, unless it is a trial that was too short to."""
        assert self._task_teacher is not None
        if not self._is_loss_used:
            raise InputError("Nothing adapted: add the teacher's loss(target) to your own loss.")
        if not self._task_teacher.has_begun and not is_trial:
            raise InputError(
                "The run ended before adapting began. Lower start, set max_steps or max_epochs, "
                "and keep early stopping from ending the warm-up."
            )
        self._measure_final_statistics()

    def _choose_teacher(self, has_source: bool) -> TaskTeacher:
        network = self.network
        task = network.task
        self.settings.check_suits(task.name)
        if isinstance(task, Values) and not has_source:
            raise InputError(
                "A regression cannot adapt without its source, as nothing then tells a change of "
                "the instrument from a change of the values. Pass some of the labelled data too."
            )

        start = self.settings.start
        if not has_source:  # There is nothing to warm up on.
            start = 0
        elif start is None:
            start = _MULTILABEL_START if isinstance(task, MultiLabel) else _DEFAULT_START

        augmentation = choose_augmentation(self._augment, task)
        if isinstance(task, Segmentation):
            return MeanTeacher(network, start, augmentation)
        if isinstance(task, MultiLabel):
            return NeighbourTeacher(network, start, augmentation)
        trainee = GenericTrainee(network, augmentation, self._watcher)
        return EnsembleTeacher(trainee, replace(self.settings, start=start))

    def _measure_final_statistics(self) -> None:
        """Give batch norm the statistics of the target as it is, without any augmentation."""
        if self.is_teaching and not self._has_final_statistics:
            with seeded(0):
                batches = self._data.sample_target(_STATISTICS_ROWS)
                self.network.measure_statistics(batch.inputs for batch in batches)
        self._has_final_statistics = True


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    """Yield a loader's batches, epoch after epoch."""
    while True:
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        if is_empty:
            raise InputError("A loader gave no batch when it started again. Pass one that can.")
