"""The adapter through which the ensemble teaches a user's own classifier or regressor.

The ensemble is fitted to the network's *embeddings*, one vector for each row. They are *fixed* if
training leaves them as they are. Otherwise the ensemble goes on seeing them through the *anchor*, a
copy of the weights that it was fitted with. It would misread those of a network that has moved on.
"""

import torch
from torch import Tensor

from ckb_lightning.core.run_length import step_of
from ckb_lightning.core.tasks import task_named
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.own_networks.augmentation import Augmentation
from ckb_lightning.own_networks.network import OwnNetwork
from ckb_lightning.self_training.step_watcher import StepWatcher
from ckb_lightning.self_training.teacher_model import TeacherModel
from ckb_lightning.self_training.trainee import MAX_INTERIM_TEACHER_STEPS, Trainee


class GenericTrainee(Trainee):
    """Gives the ensemble the embeddings and scores of any module. Its methods are ``Trainee``'s.

    Args:
        network: The network that learns.
        augmentation: Changes the inputs that the network sees.
        watcher: Knows how the user's own loss weighs the classes.
    """

    def __init__(
        self, network: OwnNetwork, augmentation: Augmentation, watcher: StepWatcher
    ) -> None:
        self.network = network
        self.augmentation = augmentation
        self.watcher = watcher
        self.task = task_named(network.task.name)

    @property
    def has_fixed_embeddings(self) -> bool:
        return self.network.has_fixed_embeddings

    @property
    def outgrows_anchor(self) -> bool:
        return True

    def first_step(self, start: float | None, total_steps: int) -> int:
        return step_of(start or 0, total_steps)

    def default_recipe(self, total_steps: int) -> Recipe:
        if self.has_fixed_embeddings:
            return Recipe()
        return Recipe(steps=MAX_INTERIM_TEACHER_STEPS)

    def anchor(self) -> dict[str, Tensor]:
        if self.has_fixed_embeddings:
            return {}
        return self.network.copy_weights()

    def embed(self, batch: DomainBatch, is_source: bool) -> tuple[Tensor, Tensor]:
        return self.network.embed(batch.inputs)

    def target_scores(self, batch: DomainBatch) -> Tensor:
        return self.network.target_scores(self.augmentation(batch.inputs))

    @torch.no_grad()
    def pseudo_labels(self, teacher: TeacherModel, batch: DomainBatch) -> Tensor:
        """Return the teacher's labels for a target batch, (rows, outputs).

        If the embeddings are not fixed, a classifier's own probabilities are averaged in.
        """
        class_weights = self.watcher.class_weights
        n_outputs = len(teacher.target_moments[0])
        if class_weights is not None and len(class_weights) != n_outputs:
            class_weights = None  # They are those of some other loss in the user's step.

        if self.has_fixed_embeddings:
            embeddings = self.network.fixed_embeddings(batch.inputs)
            return teacher.predict(embeddings, class_weights=class_weights)

        # The anchor is on the CPU after a broadcast or a checkpoint, and stays where it is moved.
        device = next(self.network.module.parameters()).device
        teacher.anchor = {name: weight.to(device) for name, weight in teacher.anchor.items()}
        embeddings, _ = self.network.embed(batch.inputs, teacher.anchor)
        return teacher.predict(embeddings, self.network.steady_scores(batch.inputs), class_weights)
