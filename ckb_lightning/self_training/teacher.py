"""The model that gives a training network its pseudo-labels. It needs no Trainer."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.core.errors import warn
from ckb_lightning.core.randomness import plain_float32
from ckb_lightning.encoding import vectors
from ckb_lightning.encoding.encoder import Encoder
from ckb_lightning.encoding.scaling import MOST_COLUMNS
from ckb_lightning.labelling.adaptation import Recipe, adapt, adapt_without_source
from ckb_lightning.labelling.diagnosis import SMALL_TARGET, Estimate
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.student import Student

#: A backbone that learns outgrows its teacher, which is fitted again after this share of the run.
_PERIOD = 0.2
#: Later in the run than this, a new teacher would have too few steps to teach in.
_LAST_REFIT = 0.9
#: The least and the most that a source row counts in batch statistics, by its class.
_ROW_WEIGHT_LIMITS = 0.02, 10


class Embedded(NamedTuple):
    """A sample of one domain, as a network sees it.

    Attributes:
        embeddings: (n, width).
        labels: Class indices (n,) or values (n, k), with -1 or NaN for none.
        source_ids: With several sources, each row's.
        scores: The network's logits or values, (n, outputs).
    """

    embeddings: Tensor
    labels: Tensor | None
    source_ids: Tensor | None
    scores: Tensor


@dataclass
class Teacher:
    """Labels any batch from its embeddings. It holds no row of either domain.

    Attributes:
        progress: The share of the run that had passed when it was fitted.
        is_classification: Whether its labels are class probabilities, and not values.
        encoder: Scales the embeddings.
        student: The network that was distilled from the ensemble's pseudo-labels.
        stack: The model that does not adapt, if it has a share in the labels.
        estimate: Of the labels' accuracy, where there is one.
        deviation: In regression, the expected size of each output's error.
        source_weights: With several sources, each one's share.
        source_moments: The mean and the deviation of the source's labels. A mean of one-hot labels
            is the class shares.
        target_moments: The same for the pseudo-labels. It is empty if the target was too small.
        anchor: Weights of the backbone through which it goes on seeing, while the backbone learns.
    """

    progress: float
    is_classification: bool = True
    encoder: Encoder = field(default_factory=lambda: Encoder(persistent=True))
    student: Student | None = None
    stack: Stack | None = None
    estimate: Estimate | None = None
    deviation: list[float] = field(default_factory=list)
    source_weights: list[float] = field(default_factory=list)
    source_moments: list[list[float]] = field(default_factory=list)
    target_moments: list[list[float]] = field(default_factory=list)
    anchor: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def fit(cls, source: Embedded, target: Embedded, recipe: Recipe, progress: float) -> Self:
        """Run the recommended method on both samples."""
        assert source.labels is not None
        outputs = target.scores.shape[1]
        teacher = cls(progress, is_classification=not source.labels.is_floating_point())
        with plain_float32(recipe.seed):
            source_vectors, target_vectors = teacher._learn_encoder(source, target)
        recipe = replace(recipe, blend=recipe.blend and not len(teacher.encoder.projection))
        model, _, _ = adapt(
            source_vectors,
            source.labels,
            target_vectors,
            outputs,
            recipe,
            target.labels,
            source.source_ids,
        )
        if not model.adapted:
            warn(SMALL_TARGET.message)
            return teacher

        teacher.student, teacher.stack = model.student, model.stack
        teacher.estimate, teacher.source_weights = model.estimate, model.source_weights
        if model.deviation is not None:
            teacher.deviation = model.deviation.tolist()
        source_labels = source.labels
        if teacher.is_classification:
            source_labels = torch.eye(outputs)[source_labels]
        teacher.source_moments = _moments(source_labels)
        teacher.target_moments = _moments(teacher.labels(target.embeddings))
        return teacher

    @classmethod
    def fit_without_source(
        cls,
        target: Embedded,
        recipe: Recipe,
        progress: float,
        class_counts: list[int],
        stack: Stack | None,
    ) -> Self:
        """Correct a trained classifier's labels. The last two arguments are that classifier's."""
        model = adapt_without_source(
            target.embeddings, target.scores, recipe, target.labels, class_counts, stack
        )
        if model is None:
            warn(SMALL_TARGET.message)
            return cls(progress)
        teacher = cls(progress, student=model.student, stack=model.stack)
        teacher.target_moments = _moments(teacher.labels(target.embeddings))
        teacher.source_moments = teacher.target_moments
        return teacher

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        plain = ("deviation", "source_weights", "source_moments", "target_moments")
        student, stack, estimate = (state.get(key) for key in ("network", "stack", "estimate"))
        return cls(
            state["progress"],
            state["classes"],
            Encoder.from_state(state.get("encoder", {})).float(),
            Student.from_state(student) if student else None,
            Stack.from_state(stack) if stack else None,
            Estimate(**estimate) if estimate else None,
            anchor=state.get("anchor", {}),
            **{name: state[name] for name in plain},
        )

    def state(self) -> dict[str, Any]:
        """Return it as plain data and tensors on the CPU."""
        return {
            "progress": self.progress,
            "classes": self.is_classification,
            "encoder": _on_cpu(self.encoder.state_dict()),
            "network": self.student and _on_cpu(self.student.state_dict()),
            "stack": self.stack and self.stack.state(),
            "estimate": self.estimate and asdict(self.estimate),
            "deviation": self.deviation,
            "source_weights": self.source_weights,
            "source_moments": self.source_moments,
            "target_moments": self.target_moments,
            "anchor": _on_cpu(self.anchor),
        }

    @property
    def adapts(self) -> bool:
        """Whether the target had enough rows to adapt to."""
        return bool(self.target_moments)

    @property
    def can_label(self) -> bool:
        return self.student is not None

    def is_stale(self, progress: float, has_fixed_embeddings: bool) -> bool:
        """Return whether a new teacher is due, at this share of the run."""
        if not self.adapts:
            return False
        if not self.can_label:
            return True
        if has_fixed_embeddings or self.anchor:
            return False
        return self.progress + _PERIOD <= min(progress + 1e-9, _LAST_REFIT)

    @torch.no_grad()
    def labels(
        self,
        embeddings: Tensor,
        own_logits: Tensor | None = None,
        class_weights: Tensor | None = None,
    ) -> Tensor:
        """Return class probabilities or values for some embeddings, (n, outputs).

        Args:
            embeddings: (n, width).
            own_logits: Those of the network that is taught. They make up half of each label.
            class_weights: How much each class counts in the user's decisions.
        """
        assert self.student is not None
        device = embeddings.device
        with torch.autocast(device.type, enabled=False):
            encoded = self.encoder.to(device)(embeddings.float().nan_to_num())
            scores = self.student.to(device)(encoded).nan_to_num()
        if self.stack is not None:
            scores = self.stack.blend(encoded, scores)
        if not self.is_classification:
            return scores
        labels = scores.softmax(1)
        if class_weights is not None:
            labels = normalize(labels * class_weights.to(labels), p=1)
        if own_logits is not None:
            mean = labels.lerp(own_logits.float().softmax(1).nan_to_num(), 0.5)
            labels = normalize(mean**2, p=1)  # Squaring sharpens them.
        return labels

    def class_share_weights(self, labels: Tensor) -> Tensor:
        """Return the weights that give a source batch the target's class shares, (n,).

        Without them, batch norm would hide a change in those shares. ``labels`` are one-hot.
        """
        source, target = _like(labels, [self.source_moments[0], self.target_moments[0]])
        return labels @ (target / source.clamp_min(1e-6)).clamp(*_ROW_WEIGHT_LIMITS)

    def source_row_weights(self, source_ids: Tensor) -> Tensor | None:
        """Return how much each source row's label counts, by its source. They average about 1."""
        if not (count := len(self.source_weights)):
            return None
        shares = _like(source_ids.float(), [*self.source_weights, 0])
        return count * shares[source_ids.clamp_max(count)]

    def _learn_encoder(self, source: Embedded, target: Embedded) -> tuple[Tensor, Tensor]:
        """Fit the ``encoder``, and return both samples encoded."""
        assert source.labels is not None
        if source.embeddings.shape[1] > MOST_COLUMNS:
            vectors.project_onto_labels(self.encoder, source.embeddings.numpy(), source.labels)
        else:
            vectors.scale_if_needed(self.encoder, source.embeddings, source.labels, True)
        source_vectors = self.encoder(source.embeddings).clone()
        target_vectors = self.encoder(target.embeddings).clone()
        vectors.ignore_domain_markers(self.encoder, source_vectors, target_vectors)
        return source_vectors, target_vectors


def _like(tensor: Tensor, values: list[Any]) -> Tensor:
    """Return ``tensor.new_tensor(values)``, without making a GPU finish its work first."""
    return torch.tensor(values, dtype=tensor.dtype).to(tensor.device, non_blocking=True)


def _moments(labels: Tensor) -> list[list[float]]:
    return [labels.mean(0).tolist(), labels.std(0).tolist()]


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
