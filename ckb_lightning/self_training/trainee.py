"""The interface through which the ensemble reaches the module that it teaches.

``EnsembleTeacher`` fits a teacher, a model that turns a module's embeddings into pseudo-labels for
the target. A trainee is the adapter that gives it those embeddings, and all else that it needs of
the module. ``GenericTrainee`` suits a user's own module, and ``ModuleTrainee`` this package's.

Scores are logits, or in regression values, with the shape (rows, outputs). A ``DomainBatch`` is one
domain's rows of a batch. The *warm-up* is the part of the run before the first teacher, in which
the module learns the source alone.
"""

from torch import Tensor

from ckb_lightning.core.tasks import Task
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.labelling.adaptation import Recipe
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.losses import Context
from ckb_lightning.self_training.teacher_model import TeacherModel
from ckb_lightning.self_training.training_sample import TrainingData

#: The maximum number of steps for each of a teacher's small networks if the embeddings change. Such
#: a teacher may be replaced several times in a run.
MAX_INTERIM_TEACHER_STEPS = 150


class Trainee:
    """A module as self-training sees it. The defaults suit a module of which nothing is known.

    Attributes:
        task: Classification or regression.
    """

    task: Task

    # What every trainee defines

    @property
    def has_fixed_embeddings(self) -> bool:
        """Whether training leaves the embeddings that the teacher sees as they are."""
        raise NotImplementedError

    def embed(self, batch: DomainBatch, is_source: bool) -> tuple[Tensor, Tensor]:
        """Return a batch's embeddings and scores, with no dropout and no gradient.

        ``is_source`` is for a module whose batch norm keeps statistics for each domain.
        """
        raise NotImplementedError

    def target_scores(self, batch: DomainBatch) -> Tensor:
        """Return the scores of a target batch as in training, with gradients."""
        raise NotImplementedError

    def pseudo_labels(self, teacher: TeacherModel, batch: DomainBatch) -> Tensor:
        """Return the teacher's probabilities or values for a target batch, (rows, outputs)."""
        raise NotImplementedError

    def first_step(self, start: float | None, total_steps: int) -> int:
        """Return the step at which adapting begins.

        Args:
            start: The user's choice, as a fraction of the run if below 1 and otherwise a step. With
                None, the trainee chooses.
            total_steps: The number of steps in the run.
        """
        raise NotImplementedError

    # Defaults that a trainee may override

    @property
    def output_count(self) -> int:
        """The number of classes or values, or 1 if unknown. It sets the teacher's sample sizes."""
        return 1

    @property
    def ramps_up_loss(self) -> bool:
        """Whether to phase the pseudo-labels' loss in, as the first teacher may be a poor one.

        A network that learns from scratch needs that. On fixed embeddings this property is ignored.
        """
        return False

    @property
    def outgrows_anchor(self) -> bool:
        """Whether a teacher that has an ``anchor`` is refitted at intervals all the same."""
        return False

    def default_recipe(self, total_steps: int) -> Recipe:
        """Return the settings to fit a teacher with, unless the user gives others."""
        return Recipe()

    def loss_context(self, output_count: int) -> Context:
        """Return the shared settings of the user's ``penalties``, which train the teacher.

        The features' width is left at 0. It sizes a term's parameters, and penalties have none.
        """
        return Context(width=0, outputs=output_count, classification=self.task.is_classification)

    def standardise(self, values: Tensor) -> Tensor:
        """Return a regression's labels on the scale of the scores in training."""
        return values

    def source_knowledge(self) -> tuple[list[int], Stack | None]:
        """Return what a trained module keeps of its source, to adapt it without that source.

        Returns:
            The number of the source's rows in each class, and the module's stack or None. A stack
            is a model of the source that does not adapt.
        """
        return [], None

    def anchor(self) -> dict[str, Tensor]:
        """Return a copy of the backbone's weights with which to embed all rows for a new teacher.

        The copy keeps the teacher's inputs as they were at its fit. With an empty dict, the
        teacher gets the embeddings of the module as it learns.
        """
        return {}

    # Hooks, which only a module of this package gets

    def begin_run(self, data: TrainingData) -> None:
        """Prepare for the first step of a run, whether it is new or resumed."""

    def end_step(self, teacher: TeacherModel | None) -> None:
        """Finish a step, even one that failed. The teacher is None during the warm-up."""

    def end_run(self, teacher: TeacherModel | None) -> None:
        """Finish the run. The teacher is None only if a ``fast_dev_run`` ended in the warm-up."""
