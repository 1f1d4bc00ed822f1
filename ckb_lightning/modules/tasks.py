"""All that differs between predicting classes and predicting values."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, one_hot
from torchmetrics import Metric

from ckb_lightning.errors import InputError, listing
from ckb_lightning.losses import CKBTerm, EntropyTerm, LabelMMDTerm, LossTerm
from ckb_lightning.metrics import BNM, ClassAMI, InformationMaximisation
from ckb_lightning.metrics.supervised import ClassificationScores, RegressionScores
from ckb_lightning.networks import Network
from ckb_lightning.schema import Schema


class Classes:
    def supervised_loss(
        self, scores: Tensor, labels: Tensor, classes: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        """``classes`` and ``rows`` are weights."""
        labels = labels if rows is None else labels * rows[:, None]
        return cross_entropy(scores, labels, None if classes is None else classes.to(labels))

    def default_losses(self) -> dict[str, LossTerm]:
        return {"entropy": EntropyTerm(), "ckb": CKBTerm(), "label_mmd": LabelMMDTerm()}

    def dense_labels(self, labels: Tensor, network: Network) -> Tensor:
        """Indices or probabilities as floats (n, outputs)."""
        count = network.head.out_features
        if labels.numel() == len(labels):
            try:
                return one_hot(labels.reshape(-1).long(), count)
            except RuntimeError as error:
                raise InputError(f"Labels must be class indices from 0 to {count - 1}.") from error
        if labels.shape[1:] != (count,) or ((labels.sum(1) - 1).abs() > 0.02).any():
            raise InputError(
                f"Each sample needs one class index, or {count} probabilities that sum to 1. "
                "Multi-label data is not supported: train one classifier for each label."
            )
        return labels

    def class_weights(self, given: Any, schema: Schema | None) -> Tensor:
        """Scaled so that the source's rows have a mean weight of 1."""
        assert schema is not None
        counts = torch.tensor(schema.counts or [1] * len(schema.outputs), dtype=torch.float32)
        if given == "balanced" and schema.counts:
            weights = 1 / counts.where(counts > 0, counts.mean())
        elif isinstance(given, dict):
            named = {str(name): float(weight) for name, weight in given.items()}
            if (unknown := named.keys() - {*schema.outputs}) or min(named.values(), default=1) <= 0:
                raise InputError(
                    "class_weights needs weights above 0 for classes among "
                    f"{listing(schema.outputs)}, got {listing(unknown) or given}."
                )
            weights = torch.tensor([named.get(name, 1.0) for name in schema.outputs])
        else:
            raise InputError("class_weights must be a dict, or 'balanced' with a PairedDataModule.")
        return weights * counts.sum() / (weights * counts).sum()

    def dense_answers(self, labels: Tensor, network: Network) -> Tensor:
        """The same for indices, with a row of NaN for each -1."""
        dense = self.dense_labels(labels.clamp_min(0), network)
        return torch.where(labels.reshape(-1, 1) < 0, torch.nan, dense)

    def answers_loss(self, scores: Tensor, answers: Tensor) -> Tensor:
        """Each row with an answer counts as much as a row of the source."""
        return cross_entropy(scores, answers.nan_to_num())

    def pseudo_labels(self, scores: Tensor, hard: bool) -> Tensor:
        return one_hot(scores.argmax(1), scores.shape[1]).to(scores) if hard else scores.softmax(1)

    def decode(self, scores: Tensor, model: Any) -> dict[str, Tensor]:
        probabilities = scores.softmax(1)
        best = decided(probabilities, model.positive, model.threshold)
        confidence = probabilities.gather(1, best[:, None])[:, 0]
        best = torch.where(confidence.isnan(), -1, best)
        return {"predictions": best, "confidence": confidence, "probabilities": probabilities}

    def update(self, metric: Metric, scores: Tensor, labels: Tensor, model: Any) -> None:
        if labels.numel() != len(labels):
            labels = self.dense_labels(labels, model.network).argmax(1)
        found, positive = self.decode(scores, model), model.positive
        chances = None if positive is None else found["probabilities"][:, positive]
        metric.update(found["predictions"], labels, chances)

    def metrics(self, model: Any) -> dict[str, Metric]:
        """Each domain's scores against its labels, and the target's label-free scores."""
        count, unknown = model.network.head.out_features, model.objective.context.unknown
        return {
            **{
                domain: ClassificationScores(count, unknown, model.positive)
                for domain in ("source", "target")
            },
            "bnm": BNM(count),
            "class_ami": ClassAMI(count),
            "info_max": InformationMaximisation(count),
        }

    def scores(self, metrics: dict[str, Metric]) -> dict[str, Tensor]:
        scores = _computed(metrics)
        if "bnm" in scores:  # Each factor is near 0 for one kind of failure.
            agreement = scores["class_ami"].clamp_min(0)
            scores["score"] = scores["bnm"] * agreement * scores.get("source_accuracy", 1)
        return scores


class Values:
    def supervised_loss(
        self, scores: Tensor, labels: Tensor, classes: Tensor | None, rows: Tensor | None
    ) -> Tensor:
        if rows is None:
            return mse_loss(scores, labels)
        return (rows[:, None] * (scores - labels).square()).mean()

    def default_losses(self) -> dict[str, LossTerm]:
        return {"ckb": CKBTerm()}

    def dense_labels(self, labels: Tensor, network: Network) -> Tensor:
        """(n, outputs), on the scale of the scores."""
        return network.labels(labels.reshape(len(labels), network.head.out_features))

    dense_answers = dense_labels

    def class_weights(self, given: Any, schema: Schema | None) -> Tensor:
        raise InputError("A regression has no classes. Leave class_weights out.")

    def answers_loss(self, scores: Tensor, answers: Tensor) -> Tensor:
        return mse_loss(scores, torch.where(answers.isnan(), scores.detach(), answers))

    def pseudo_labels(self, scores: Tensor, hard: bool) -> Tensor:
        return scores

    def decode(self, scores: Tensor, model: Any) -> dict[str, Tensor]:
        return {"predictions": model.network.labels.undo(scores)}

    def update(self, metric: Metric, scores: Tensor, labels: Tensor, model: Any) -> None:
        metric.update(model.network.labels.undo(scores), labels)

    def metrics(self, model: Any) -> dict[str, Metric]:
        centre = model.network.labels.mean.tolist() or [0.0] * model.network.head.out_features
        return {domain: RegressionScores(centre) for domain in ("source", "target")}

    def scores(self, metrics: dict[str, Metric]) -> dict[str, Tensor]:
        return _computed(metrics)


def decided(probabilities: Tensor, positive: int | None, threshold: float | None) -> Tensor:
    """The positive class if its probability reaches the threshold, or else the likeliest other."""
    if threshold is None or positive is None:
        return probabilities.argmax(1)
    is_positive = torch.arange(probabilities.shape[1], device=probabilities.device) == positive
    verdict = torch.where(probabilities >= threshold, 2.0, -1.0)
    return torch.where(is_positive, verdict, probabilities).argmax(1)


def _computed(metrics: dict[str, Metric]) -> dict[str, Tensor]:
    scores: dict[str, Tensor] = {}
    for name, metric in metrics.items():
        if metric.update_called and isinstance(value := metric.compute(), dict):
            scores |= {f"{name}_{key}": part for key, part in value.items()}
        elif metric.update_called:
            scores[name] = value
    return scores


def check_level(level: float, task: str) -> None:
    if task != "regression":
        raise InputError("Only a regression has intervals. For classes, use the confidence.")
    if not 0 < level < 1:
        raise InputError(f"interval is {level}. Give a share between 0 and 1, such as 0.9.")


TASKS: dict[str, Classes | Values] = {"classification": Classes(), "regression": Values()}
