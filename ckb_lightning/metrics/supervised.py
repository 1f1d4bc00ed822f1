"""Scores against labels. Unlabelled rows are left out, and with none left there is no score."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc, binary_average_precision
from torchmetrics.utilities import dim_zero_cat


class ClassificationScores(Metric):
    """Accuracy, and its mean over the classes that occur.

    torchmetrics' macro average would count an absent class as 0 once it is predicted. With an
    ``unknown`` class, the H-score is the harmonic mean of its recall and the others' mean accuracy.
    With a ``positive`` class, and its ``chances``, there are the scores of finding that class.
    """

    full_state_update = False
    right: Tensor
    seen: Tensor
    ranked: list[Tensor]

    def __init__(
        self,
        num_classes: int,
        unknown: int | None = None,
        positive: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.unknown, self.positive = unknown, positive
        if positive is not None:
            self.add_state("ranked", [], "cat")
        # The last place is for the labels that name a class which the model lacks.
        self.add_state("right", torch.zeros(num_classes + 1, dtype=torch.long), "sum")
        self.add_state("seen", torch.zeros(num_classes + 1, dtype=torch.long), "sum")

    def update(self, scores: Tensor, labels: Tensor, chances: Tensor | None = None) -> None:
        labels = labels.reshape(-1).long()
        known = labels >= 0
        predicted = scores.argmax(1) if scores.ndim == 2 else scores
        index = labels.clamp(0, len(self.seen) - 1)
        self.seen.index_add_(0, index, known.long())
        self.right.index_add_(0, index, (known & (predicted == labels)).long())
        if chances is not None:
            columns = (
                chances.float(),
                predicted.eq(self.positive or 0),
                labels.eq(self.positive or 0),
            )
            self.ranked.append(torch.stack(columns, 1)[known & chances.isfinite()].flatten())

    def compute(self) -> dict[str, Tensor]:
        if not (present := self.seen > 0).any():
            return {}
        recalls = self.right / self.seen
        scores = {"accuracy": self.right.sum() / self.seen.sum()}
        scores["mean_class_accuracy"] = recalls[present].mean()
        scores["commonest_class_accuracy"] = self.seen.max() / self.seen.sum()
        if self.positive is not None and present[self.positive] and present.sum() > 1:
            chances, flagged, truth = dim_zero_cat(self.ranked).view(-1, 3).T
            hits = (flagged * truth).sum()
            scores["auroc"] = binary_auroc(chances, truth.long())
            scores["average_precision"] = binary_average_precision(chances, truth.long())
            scores["recall"] = hits / truth.sum()
            scores["precision"] = hits / flagged.sum().clamp_min(1)
            scores["false_alarm_rate"] = (flagged.sum() - hits) / (1 - truth).sum()
        if self.unknown is not None and present[self.unknown] and present.sum() > 1:
            recall = scores["unknown_recall"] = recalls[self.unknown]
            known = (recalls.nansum() - recall) / (present.sum() - 1)
            scores["h_score"] = 2 * known * recall / (known + recall).clamp_min(1e-12)
        return scores


class RegressionScores(Metric):
    """Mean absolute error and R², each averaged over the outputs.

    Sums are taken about ``centre``, near the labels' mean, so that float32 keeps their spread.
    """

    full_state_update = False
    sums: Tensor
    count: Tensor

    def __init__(self, centre: list[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.centre = centre
        self.add_state("sums", torch.zeros(4, len(centre)), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, scores: Tensor, labels: Tensor) -> None:
        labels = labels.reshape(scores.shape).float()
        known = labels.isfinite().all(1)
        error = scores[known].float() - labels[known]
        centred = labels[known] - labels.new_tensor(self.centre)
        self.sums += torch.stack([error.abs(), error.square(), centred, centred.square()]).sum(1)
        self.count += known.sum()

    def compute(self) -> dict[str, Tensor]:
        if not self.count:
            return {}
        absolute, squared, first, second = self.sums / self.count
        variance = second - first.square()
        r2 = torch.where(variance > 1e-6 * second, 1 - squared / variance, 0)
        return {"mae": absolute.mean(), "r2": r2.mean()}
