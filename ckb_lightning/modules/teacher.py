"""What self-training keeps of a fitted estimator. It holds no row of either domain."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import normalize

from ckb_lightning.errors import warn
from ckb_lightning.estimators import AdaptiveClassifier, AdaptiveRegressor
from ckb_lightning.labelling import Estimate, relabel
from ckb_lightning.labelling.diagnosis import FEWEST_ROWS
from ckb_lightning.labelling.ensemble import plain_float32
from ckb_lightning.labelling.stack import Stack
from ckb_lightning.labelling.student import Student, distil
from ckb_lightning.modules.batches import Part
from ckb_lightning.networks.network import evaluating

#: A backbone that learns outgrows its teacher, which is fitted again after this share of the run.
_PERIOD = 0.2


class Embedded(NamedTuple):
    """A domain's sample. Labels are class indices or values, with -1 or NaN for none."""

    embeddings: Tensor
    labels: Tensor | None
    origins: Tensor | None
    scores: Tensor


@dataclass
class Teacher:
    """Labels any batch from its embeddings.

    Attributes:
        progress: The share of the run that had passed when it was fitted.
        network: The estimator's, with an output for each of the model's.
        estimate: Of the accuracy, where there is one.
        deviation: In regression, the expected size of each output's error.
        source_weights: With several sources, each one's share.
        source_moments: The mean and the deviation of the source's labels. A mean of one-hot labels
            is the class shares.
        target_moments: The same for the pseudo-labels. It is empty if the target was too small.
        stack: The estimator's. A model of ours takes it over, and blends it in itself.
        confidence: With a stack, the mean confidence that the network alone should have.
        anchor: An unfrozen backbone's first weights, through which the teacher goes on seeing.
        probe: Batches of the target, on which to calibrate the model. They are never saved.
    """

    progress: float
    network: Student | None = None
    estimate: Estimate | None = None
    deviation: list[float] = field(default_factory=list)
    source_weights: list[float] = field(default_factory=list)
    source_moments: list[list[float]] = field(default_factory=list)
    target_moments: list[list[float]] = field(default_factory=list)
    classes: bool = True
    stack: Stack | None = None
    confidence: float | None = None
    anchor: dict[str, Tensor] = field(default_factory=dict)
    probe: list[Part] = field(default_factory=list)

    @classmethod
    def fit(
        cls,
        estimator: AdaptiveClassifier | AdaptiveRegressor,
        source: Embedded,
        target: Embedded,
        progress: float,
    ) -> Self:
        X, y, ids, X_target, y_target = (
            None if x is None else x.numpy() for x in (*source[:3], *target[:2])
        )
        estimator.fit(X, y, X_target=X_target, y_target=y_target, source_ids=ids)
        teacher = cls(progress, classes=isinstance(estimator, AdaptiveClassifier))
        stack = estimator.stack_for(outputs := target.scores.shape[1])
        if not estimator.learner_weights_:
            return replace(teacher, stack=stack)
        teacher.network = estimator.as_network(outputs)
        teacher.estimate = estimator._estimate
        teacher.deviation = [] if estimator.deviation_ is None else estimator.deviation_.tolist()
        if estimator.source_weights_:
            present = np.unique(ids)  # type: ignore[arg-type]
            teacher.source_weights = np.bincount(present, estimator.source_weights_).tolist()
        known = torch.eye(outputs)[source.labels] if teacher.classes else source.labels
        teacher.source_moments = _moments(known)  # type: ignore[arg-type]
        teacher.target_moments = _moments(teacher.labels(target.embeddings))
        return replace(teacher, stack=stack, confidence=estimator._confidence if stack else None)

    @classmethod
    def fit_without_source(
        cls, target: Embedded, progress: float, seed: int, counts: list[int]
    ) -> Self:
        """``counts`` are the rows of each class in the model's source, if they are known."""
        if len(target.embeddings.unique(dim=0)) < FEWEST_ROWS:
            warn(
                f"The target has fewer than {FEWEST_ROWS} distinct rows, which is too few to adapt "
                "to. The model stays as it was."
            )
            return cls(progress)
        shares = torch.tensor(counts) / sum(counts) if sum(counts) else None
        labels = relabel(target.embeddings, target.scores, target.labels, seed, shares).labels
        with plain_float32(seed):
            network = distil(target.embeddings, labels, True, 400)
        return cls(
            progress, network, source_moments=_moments(labels), target_moments=_moments(labels)
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        network, estimate = state.get("network"), state["estimate"]
        built: dict[str, Any] = {
            "network": network and Student.from_state(network),
            "estimate": estimate and Estimate(**estimate),
            "stack": Stack.from_state(state["stack"]) if state.get("stack") else None,
        }
        return cls(**state | built)

    def state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "probe"}
        network = self.network and {k: v.cpu() for k, v in self.network.state_dict().items()}
        state["anchor"] = {name: x.cpu() for name, x in self.anchor.items()}
        state["stack"] = self.stack and self.stack.state()
        return state | {"network": network, "estimate": self.estimate and asdict(self.estimate)}

    @property
    def adapts(self) -> bool:
        return bool(self.target_moments)

    @property
    def can_label(self) -> bool:
        return self.network is not None

    def is_stale(self, progress: float, fixed_embeddings: bool) -> bool:
        outgrown = not fixed_embeddings and self.progress + _PERIOD <= min(progress + 1e-9, 0.9)
        return self.adapts and ((outgrown and not self.anchor) or not self.can_label)

    @torch.no_grad()
    def labels(
        self, embeddings: Tensor, own: Tensor | None = None, class_weights: Tensor | None = None
    ) -> Tensor:
        """Class probabilities or values. A model's ``own`` logits make up half of each label."""
        assert self.network is not None
        with torch.autocast(embeddings.device.type, enabled=False):
            scores = self.network.to(embeddings.device)(embeddings.float()).nan_to_num()
        scores = self.stack.blend(embeddings.nan_to_num(), scores) if self.stack else scores
        if not self.classes:
            return scores
        labels = scores.softmax(1)
        if class_weights is not None:  # The user's costs move the decisions.
            labels = normalize(labels * class_weights.to(labels), p=1)
        if own is not None:
            labels = normalize(labels.lerp(own.float().softmax(1).nan_to_num(), 0.5) ** 2, p=1)
        return labels

    @torch.no_grad()
    def anchored(self, network: Any, inputs: Tensor) -> Tensor:
        """The embeddings that it was fitted to. Those of a backbone that learns drift away fast."""
        self.anchor = {name: x.to(inputs.device) for name, x in self.anchor.items()}
        with evaluating(network.backbone):
            return functional_call(network.backbone, self.anchor, (network.inputs(inputs),))

    def prior_ratios(self, labels: Tensor) -> Tensor | None:
        """Gives a source batch the target's class shares, or batch norm would hide label shift."""
        if not self.adapts:
            return None
        source, target = _beside(labels, [self.source_moments[0], self.target_moments[0]])
        return labels @ (target / source.clamp_min(1e-6)).clamp(0.02, 10)

    def on_source_scale(self, values: Tensor) -> Tensor:
        """Batch norm gives both domains' values one mean, which has to be the target's."""
        if not self.adapts:
            return values
        (mean, spread), (target_mean, target_spread) = _beside(
            values, [self.source_moments, self.target_moments]
        )
        return (values - target_mean) * (spread / target_spread.clamp_min(1e-6)).clamp(
            0.5, 2
        ) + mean

    def row_weights(self, origins: Tensor | None) -> Tensor | None:
        """How much each source row's label counts. It is about 1."""
        if origins is None or not (count := len(self.source_weights)):
            return None
        shares = _beside(origins.float(), [*self.source_weights, 0])
        return count * shares[origins.clamp_max(count)]


def _beside(like: Tensor, values: list[Any]) -> Tensor:
    """Unlike ``new_tensor``, it does not make a GPU finish its work first."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def _moments(labels: Tensor) -> list[list[float]]:
    return [labels.mean(0).tolist(), labels.std(0).tolist()]
