"""An estimate of the target's class shares, and of whether they really differ from the source's."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ckb_lightning.losses.term import DomainOutput


class Shares:
    """Runs during the warm-up, while the predictions still owe nothing to pseudo-labels.

    Predicted shares differ from the source's for two reasons: label shift, and mistakes. Mistakes
    come with a loss of confidence on the target. So only the part of the difference that exceeds
    that loss counts as label shift.

    All state is in ``tensors``, under names that ``Memory`` does not use.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    @staticmethod
    def initial(source_labels: Tensor) -> dict[str, Tensor]:
        zeros, classes = source_labels.float().new_zeros, source_labels.shape[1]
        return {
            "source_counts": zeros(classes) + 1,
            "target_shares": normalize(source_labels.float().sum(0) + 1, p=1, dim=0),
            "confidence_gap": zeros(()),
            "source_accuracy": zeros(()),
            "shift": zeros(()),
        }

    @property
    def source(self) -> Tensor:
        return normalize(self.tensors["source_counts"], p=1, dim=0)

    @property
    def shift(self) -> Tensor:
        """From 0, for no sign of label shift, to 1."""
        return self.tensors["shift"]

    @property
    def doubt(self) -> Tensor:
        """From 0, for a model as sure of the target as of the source, to 1."""
        return _ramp(self.tensors["confidence_gap"], 0, 0.04)

    @property
    def clarity(self) -> Tensor:
        """From 0 to 1 as source accuracy goes from 75% to 85%.

        Where classes overlap more, neither clusters nor predicted shares can be trusted.
        """
        return _ramp(self.tensors["source_accuracy"], 0.75, 0.85)

    @property
    def trust(self) -> Tensor:
        """How far batch norm should follow the estimate while an image backbone is learning.

        Following it uncovers a shift that separate batch statistics hide, but such a backbone then
        learns the model's mistakes. So it takes a small loss of confidence, or a shift that shows.
        """
        sure = 1 - _ramp(self.tensors["confidence_gap"], 0.05, 0.1)
        return torch.maximum(self.shift, self.clarity * sure)

    def see_source(self, source: DomainOutput) -> None:
        self.tensors["source_counts"] += source.labels.sum(0)
        right = source.scores.argmax(1) == source.labels.argmax(1)
        accuracy = self.tensors["source_accuracy"]
        accuracy.copy_(accuracy.lerp(right.float().mean(), 0.2))

    def weights(self, labels: Tensor, shares: Tensor) -> Tensor:
        """Weights that give source rows these class shares. The limits keep a batch alive."""
        return (labels * (shares / self.source).clamp(0.02, 10).to(labels)).sum(1)

    def estimate(self, source: DomainOutput, target: DomainOutput) -> None:
        """Move the shares until the reweighted source is predicted as the target is."""
        state, classes = self.tensors, source.labels.shape[1]
        on_source, on_target = (d.scores.float().softmax(1).max(1) for d in (source, target))
        weights = self.weights(source.labels.float(), state["target_shares"])
        expected = normalize(weights, p=1, dim=0) @ one_hot(on_source.indices, classes).float()
        found = one_hot(on_target.indices, classes).float().mean(0)
        shares = (state["target_shares"] + 0.15 * (found - expected)).clamp_min(0)
        state["target_shares"] = normalize(shares, p=1, dim=0).lerp(self.source, 0.003)
        gap = (on_source.values.mean() - on_target.values.mean()).nan_to_num()
        state["confidence_gap"].lerp_(gap, 0.1)
        distance = (state["target_shares"] - self.source).abs().sum() / 2
        excess = distance - state["confidence_gap"].clamp_min(0)
        absent = (self.source * (state["target_shares"] < 0.3 * self.source)).sum()
        # Across a wide gap, rare classes that are left unprotected get absorbed by their
        # neighbours. There, only classes that are nearly absent justify dropping the balance.
        safe = torch.maximum(
            1 - _ramp(state["confidence_gap"], 0.05, 0.1), _ramp(absent, 0.2, 0.28)
        )
        state["shift"] = self.clarity * safe * _ramp(excess, 0.15, 0.2)


def _ramp(value: Tensor, start: float, end: float) -> Tensor:
    return ((value - start) / (end - start)).clamp(0, 1)
