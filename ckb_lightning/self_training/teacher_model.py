"""The fitted model by which the ensemble gives a training network its pseudo-labels.

It is the package's recommended method, ``adapt``, run on a sample of that network's embeddings. In
that method an ensemble of simple models labels the target's sample, and a small network, the
*student*, is distilled from those labels so that it can label any row. Its scores (logits or
values) may be blended with those of the *stack*, a model of the source that does not adapt.

Here it is called the *teacher*, and the network that it teaches the *trainee*. ``EnsembleTeacher``
fits it during a run. *Moments* are a mean and a standard deviation for each output.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.core.errors import warn
from ckb_lightning.core.randomness import seeded_float32
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION, Task, task_of
from ckb_lightning.encoding import vectors
from ckb_lightning.encoding.encoder import Encoder
from ckb_lightning.encoding.scaling import MAX_UNPROJECTED_WIDTH
from ckb_lightning.labelling.adaptation import Recipe, adapt, adapt_without_source
from ckb_lightning.labelling.diagnosis import SMALL_TARGET
from ckb_lightning.labelling.estimate import Estimate
from ckb_lightning.labelling.source_model import Source
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.student import Student

#: A backbone that learns outgrows its teacher, which is replaced after this fraction of the run.
_REFIT_PERIOD = 0.2
#: No refit is due after this fraction of the run, as the new teacher would have few steps to teach.
_LAST_REFIT = 0.9
#: Keeps a rounding error in the run's progress from delaying a refit by a step.
_PROGRESS_TOLERANCE = 1e-9
#: The weight of the trainee's own probabilities in a pseudo-label, if its logits are given.
_TRAINEE_WEIGHT = 0.5
#: A source row's minimum weight in batch statistics, however rare its class is in the target.
_MIN_ROW_WEIGHT = 0.02
#: A source row's maximum weight in batch statistics, however common its class is in the target.
_MAX_ROW_WEIGHT = 10


class EmbeddedSample(NamedTuple):
    """A sample of one domain, as the trainee sees it.

    Attributes:
        embeddings: The trainee's vector for each row, (rows, width).
        labels: Class indices (rows,) or values (rows, outputs), with -1 or NaN for an unlabelled
            row. For the target they are the ``target_labels`` that the user gave to be trained on,
            or None if there are none. Values are on the scale that the trainee trains on.
        source_ids: With several sources, the one that each row comes from, numbered from 0.
            Otherwise it is None.
        scores: The trainee's logits or values, (rows, outputs).
        groups: A number for each source row, which the rows of a group share, or None.
    """

    embeddings: Tensor
    labels: Tensor | None
    source_ids: Tensor | None
    scores: Tensor
    groups: Tensor | None = None


@dataclass
class TeacherModel:
    """Labels any batch from its embeddings. It holds no row of either domain.

    If the target was too small to adapt to, it has no student and no moments, and cannot label.

    Attributes:
        progress: The fraction of the run that had passed when the teacher was fitted.
        task: Classification or regression.
        encoder: Scales or projects the embeddings for the student and the stack.
        student: The network that was distilled from the ensemble's pseudo-labels.
        stack: The model that does not adapt, or None if it has no weight in the pseudo-labels.
        estimate: The estimated accuracy of the pseudo-labels, where there can be one.
        deviation: In regression, the expected size of each output's error. For classes it is empty.
        source_weights: With several sources, how far the pseudo-labels rely on each. They sum to 1.
            With one source the list is empty.
        source_moments: The mean and the standard deviation of the source's labels, by output. The
            mean of one-hot labels is the class proportions.
        target_moments: The mean and the standard deviation of the target's pseudo-labels.
        sampler_weights: How much more often than others the user's sampler draws each class's rows.
            They multiply the probabilities. The list is empty if it draws no row twice.
        anchor: A copy of the backbone's weights from when the teacher was fitted, or an empty dict.
            The trainee uses such a copy to embed rows for the teacher, while the backbone learns.
    """

    progress: float
    task: Task = CLASSIFICATION
    # A persistent encoder keeps its scaling in its ``state_dict``, which ``state`` saves.
    encoder: Encoder = field(default_factory=lambda: Encoder(persistent=True))
    student: Student | None = None
    stack: Stack | None = None
    estimate: Estimate | None = None
    deviation: list[float] = field(default_factory=list)
    source_weights: list[float] = field(default_factory=list)
    source_moments: list[list[float]] = field(default_factory=list)
    target_moments: list[list[float]] = field(default_factory=list)
    sampler_weights: list[float] = field(default_factory=list)
    anchor: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, source: EmbeddedSample, target: EmbeddedSample, recipe: Recipe, progress: float
    ) -> Self:
        """Fit a teacher by running the recommended method on a sample of each domain.

        Args:
            source: The labelled sample of the source.
            target: The sample of the target. If it is too small, the teacher cannot label.
            recipe: The method's settings.
            progress: The fraction of the run that has passed.
        """
        assert source.labels is not None
        output_count = target.scores.shape[1]
        teacher = cls(progress, task_of(source.labels))  # Labels that are floats mean regression.
        with seeded_float32(recipe.seed):  # It also turns off a Trainer's autocast on the CPU.
            source_vectors, target_vectors = teacher._fit_encoder(source, target)

        is_projected = len(teacher.encoder.projection) > 0
        if is_projected:  # The stack needs the embeddings' own columns, so it is left out.
            recipe = replace(recipe, blend=False)
        groups = None if source.groups is None else source.groups.numpy()
        labelled_source = Source(source_vectors, source.labels, source.source_ids, groups)
        model = adapt(labelled_source, target_vectors, output_count, recipe, target.labels).model
        if not model.has_target:  # The target has too few rows.
            warn(SMALL_TARGET.message)
            return teacher

        teacher.student = model.student
        teacher.stack = model.stack
        teacher.estimate = model.estimate
        teacher.source_weights = model.source_weights
        if model.deviation is not None:
            teacher.deviation = model.deviation.tolist()

        source_labels = source.labels
        if teacher.task.is_classification:
            source_labels = torch.eye(output_count)[source_labels]  # One-hot rows.
        teacher.source_moments = _mean_and_std(source_labels)
        teacher.target_moments = _mean_and_std(teacher.predict(target.embeddings))
        return teacher

    @classmethod
    def fit_without_source(
        cls,
        target: EmbeddedSample,
        recipe: Recipe,
        progress: float,
        class_counts: list[int],
        stack: Stack | None,
    ) -> Self:
        """Fit a teacher that corrects a trained classifier's labels by the target's own clusters.

        Args:
            target: The sample of the target, with that classifier's embeddings and logits. If it
                is too small, the teacher cannot label.
            recipe: The method's settings.
            progress: The fraction of the run that has passed.
            class_counts: How many rows each class had in the classifier's source, or empty if that
                is unknown.
            stack: The classifier's own stack, to blend the new student with, or None.
        """
        model = adapt_without_source(
            target.embeddings, target.scores, recipe, target.labels, class_counts, stack
        )
        if model is None:  # The target has too few rows.
            warn(SMALL_TARGET.message)
            return cls(progress)  # It has no student, and so cannot label.

        teacher = cls(progress, student=model.student, stack=model.stack)
        teacher.target_moments = _mean_and_std(teacher.predict(target.embeddings))
        # There are no source labels to measure. Equal moments say that the classes did not shift.
        teacher.source_moments = teacher.target_moments
        return teacher

    @property
    def adapts(self) -> bool:
        """Whether the target had enough rows to adapt to."""
        return bool(self.target_moments)

    @property
    def can_label(self) -> bool:
        """Whether ``predict`` works, which needs a student.

        This differs from ``adapts`` only for an older checkpoint's teacher, which may lack one.
        """
        return self.student is not None

    @property
    def value_moments(self) -> list[list[list[float]]]:
        """In regression, the source's moments and then the target's. For classes it is empty.

        With them, the trainee rescales its values for source rows to the source's labels.
        """
        if self.task.is_classification:
            return []
        return [self.source_moments, self.target_moments]

    def is_stale(self, progress: float, has_same_embeddings: bool) -> bool:
        """Return whether a new teacher should replace this one.

        Args:
            progress: The fraction of the run that has passed.
            has_same_embeddings: Whether a new teacher would see the embeddings that this one does.
        """
        if not self.adapts:  # The target would be too small again.
            return False
        if not self.can_label:  # It came from an older checkpoint, which kept no student.
            return True
        if has_same_embeddings:
            return False

        due_at = self.progress + _REFIT_PERIOD
        return due_at <= progress + _PROGRESS_TOLERANCE and due_at <= _LAST_REFIT

    @torch.no_grad()
    def predict(
        self,
        embeddings: Tensor,
        trainee_logits: Tensor | None = None,
        class_weights: Tensor | None = None,
    ) -> Tensor:
        """Return pseudo-labels as class probabilities or values, (rows, outputs).

        Args:
            embeddings: The trainee's vector for each row, (rows, width).
            trainee_logits: The trainee's own logits, (rows, classes), or None. Their probabilities
                are averaged with the teacher's, and then sharpened. A regression ignores them.
            class_weights: The user's weight for each class, (classes,), which multiplies its
                probability. With None, all classes count the same.
        """
        # ``to_predictions`` is a softmax for classes, and leaves a regression's values alone.
        predictions = self.task.to_predictions(self._scores(embeddings))
        if not self.task.is_classification:
            return predictions
        if self.sampler_weights:
            predictions = predictions * _new_tensor_like(predictions, self.sampler_weights)
            predictions = normalize(predictions, p=1)
        return _adjust_probabilities(predictions, trainee_logits, class_weights)

    def label_shift_weights(self, source_labels: Tensor) -> Tensor:
        """Return row weights that give a source batch the target's class proportions, (rows,).

        They are for batch norm's statistics. Batch norm centres each domain by itself, and would
        otherwise hide a change in those proportions. The teacher must be one that ``adapts``.

        Args:
            source_labels: The batch's one-hot labels, (rows, classes).
        """
        source_mean, _ = self.source_moments
        target_mean, _ = self.target_moments
        proportions = _new_tensor_like(source_labels, [source_mean, target_mean])
        source_proportions, target_proportions = proportions

        ratios = target_proportions / source_proportions.clamp_min(1e-6)
        return source_labels @ ratios.clamp(_MIN_ROW_WEIGHT, _MAX_ROW_WEIGHT)

    def source_row_weights(self, source_ids: Tensor) -> Tensor | None:
        """Return how much each source row's label counts, by which of several sources it is from.

        Args:
            source_ids: Each row's source, numbered from 0, (rows,).

        Returns:
            Weights that average about 1, (rows,), or None if there are no ``source_weights``.
        """
        source_count = len(self.source_weights)
        if not source_count:
            return None

        # The added 0 is the weight of any later source, which the teacher's sample lacked.
        weights = _new_tensor_like(source_ids.float(), [*self.source_weights, 0])
        return source_count * weights[source_ids.clamp_max(source_count)]

    def state(self) -> dict[str, Any]:
        """Return the teacher as plain data and CPU tensors, for a checkpoint or another rank."""
        state: dict[str, Any] = {
            "progress": self.progress,
            "classes": self.task.is_classification,  # A bool, and not the classes' names.
            "encoder": _to_cpu(self.encoder.state_dict()),
            "network": None,  # This key is the student's.
            "stack": None,
            "estimate": None,
            "deviation": self.deviation,
            "source_weights": self.source_weights,
            "source_moments": self.source_moments,
            "target_moments": self.target_moments,
            "sampler_weights": self.sampler_weights,
            "anchor": _to_cpu(self.anchor),
        }
        if self.student is not None:
            state["network"] = _to_cpu(self.student.state_dict())
        if self.stack is not None:
            state["stack"] = self.stack.state()
        if self.estimate is not None:
            state["estimate"] = asdict(self.estimate)
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Return the teacher that ``state`` saved. An older checkpoint may lack some entries."""
        teacher = cls(
            progress=state["progress"],
            task=CLASSIFICATION if state["classes"] else REGRESSION,
            encoder=Encoder.from_state(state.get("encoder", {})).float(),
            deviation=state["deviation"],
            source_weights=state["source_weights"],
            source_moments=state["source_moments"],
            target_moments=state["target_moments"],
            sampler_weights=state.get("sampler_weights", []),
            anchor=state.get("anchor", {}),
        )
        if state.get("network"):
            teacher.student = Student.from_state(state["network"])
        if state.get("stack"):
            teacher.stack = Stack.from_state(state["stack"])
        if state.get("estimate"):
            teacher.estimate = Estimate(**state["estimate"])
        return teacher

    def _fit_encoder(self, source: EmbeddedSample, target: EmbeddedSample) -> tuple[Tensor, Tensor]:
        """Fit the ``encoder``, and return the encoded embeddings of the source and the target."""
        assert source.labels is not None
        width = source.embeddings.shape[1]
        if width > MAX_UNPROJECTED_WIDTH:  # Very wide rows are projected onto a few axes.
            vectors.fit_projection(self.encoder, source.embeddings.numpy(), source.labels)
        else:  # The encoder is set to standardise only columns that seem to differ in their units.
            vectors.standardise_if_needed(
                self.encoder, source.embeddings, source.labels, are_embeddings=True
            )

        # ignore_domain_markers zeroes, in place, the columns that only tell the domains apart. It
        # gets copies, because an encoder with nothing to do returns the samples' own tensors.
        source_vectors = self.encoder(source.embeddings).clone()
        target_vectors = self.encoder(target.embeddings).clone()
        vectors.ignore_domain_markers(self.encoder, source_vectors, target_vectors)
        return source_vectors, target_vectors

    def _scores(self, embeddings: Tensor) -> Tensor:
        """Return the student's logits or values in float32, blended with the stack's if any."""
        assert self.student is not None
        device = embeddings.device
        with torch.autocast(device.type, enabled=False):
            encoder = self.encoder.to(device)
            student = self.student.to(device)
            # A row that is not finite, as after an overflow in float16, still gets finite scores.
            encoded = encoder(embeddings.float().nan_to_num())
            scores = student(encoded).nan_to_num()
        if self.stack is not None:  # It holds its own weight in the blend.
            scores = self.stack.blend(encoded, scores)
        return scores


def _adjust_probabilities(
    probabilities: Tensor, trainee_logits: Tensor | None, class_weights: Tensor | None
) -> Tensor:
    """Weigh the teacher's probabilities by class, then average them with the trainee's and sharpen.

    The weighing is skipped with no ``class_weights``, and the rest with no ``trainee_logits``.
    """
    if class_weights is not None:
        weighted = probabilities * class_weights.to(probabilities)
        probabilities = normalize(weighted, p=1)
    if trainee_logits is not None:
        trainee_probabilities = trainee_logits.float().softmax(1).nan_to_num()
        average = probabilities.lerp(trainee_probabilities, _TRAINEE_WEIGHT)
        probabilities = normalize(average**2, p=1)  # Squaring sharpens them.
    return probabilities


def _new_tensor_like(tensor: Tensor, values: list[float] | list[list[float]]) -> Tensor:
    """Return ``tensor.new_tensor(values)``, without making a GPU finish its work first."""
    return torch.tensor(values, dtype=tensor.dtype).to(tensor.device, non_blocking=True)


def _mean_and_std(labels: Tensor) -> list[list[float]]:
    return [labels.mean(0).tolist(), labels.std(0).tolist()]


def _to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
