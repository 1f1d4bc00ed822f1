"""What differs in training between predicting classes and predicting values."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss, one_hot

from ckb_lightning.core.errors import InputError, listing
from ckb_lightning.core.schema import Schema
from ckb_lightning.data.batches import class_probabilities
from ckb_lightning.losses import CKBTerm, EntropyTerm, LabelMMDTerm, LossTerm
from ckb_lightning.networks import Network


class Classes:
    """Labels are class indices or probabilities, and scores are logits."""

    def default_losses(self) -> dict[str, LossTerm]:
        return {"entropy": EntropyTerm(), "ckb": CKBTerm(), "label_mmd": LabelMMDTerm()}

    def supervised_loss(
        self,
        scores: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        row_weights: Tensor | None,
    ) -> Tensor:
        if row_weights is not None:
            labels = labels * row_weights[:, None]
        if class_weights is not None:
            class_weights = class_weights.to(labels)
        return cross_entropy(scores, labels, class_weights)

    def answers_loss(self, scores: Tensor, answers: Tensor) -> Tensor:
        """Return the loss on the target's true labels. Each counts as much as a source row's."""
        return cross_entropy(scores, answers.nan_to_num())

    def dense_labels(self, labels: Tensor, network: Network) -> Tensor:
        """Return the labels as (n, outputs)."""
        return class_probabilities(labels, network.head.out_features)

    def dense_answers(self, labels: Tensor, network: Network) -> Tensor:
        """Return class indices as one-hot rows, with a row of NaN for each -1."""
        dense = self.dense_labels(labels.clamp_min(0), network)
        return torch.where(labels.reshape(-1, 1) < 0, torch.nan, dense)

    def pseudo_labels(self, scores: Tensor, hard: bool) -> Tensor:
        if hard:
            return one_hot(scores.argmax(1), scores.shape[1]).to(scores)
        return scores.softmax(1)

    def class_weights(self, given: Any, schema: Schema) -> Tensor:
        """Return each class's weight, scaled so that the source's rows have a mean weight of 1."""
        counts = torch.tensor(schema.counts or [1] * len(schema.outputs), dtype=torch.float32)
        if given == "balanced" and schema.counts:
            weights = 1 / counts.where(counts > 0, counts.mean())
        elif isinstance(given, dict):
            named = {str(name): float(weight) for name, weight in given.items()}
            unknown = named.keys() - set(schema.outputs)
            if unknown or min(named.values(), default=1) <= 0:
                raise InputError(
                    "class_weights needs weights above 0 for classes among "
                    f"{listing(schema.outputs)}, got {listing(unknown) or given}."
                )
            weights = torch.tensor([named.get(name, 1.0) for name in schema.outputs])
        else:
            raise InputError("class_weights must be a dict, or 'balanced' with a PairedDataModule.")
        return weights * counts.sum() / (weights * counts).sum()


class Values:
    """Labels and scores are numbers, which are standardised in training."""

    def default_losses(self) -> dict[str, LossTerm]:
        return {"ckb": CKBTerm()}

    def supervised_loss(
        self,
        scores: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        row_weights: Tensor | None,
    ) -> Tensor:
        if row_weights is None:
            return mse_loss(scores, labels)
        return (row_weights[:, None] * (scores - labels).square()).mean()

    def answers_loss(self, scores: Tensor, answers: Tensor) -> Tensor:
        return mse_loss(scores, torch.where(answers.isnan(), scores.detach(), answers))

    def dense_labels(self, labels: Tensor, network: Network) -> Tensor:
        """Return the labels as (n, outputs), on the scale of the scores."""
        return network.labels(labels.reshape(len(labels), network.head.out_features))

    dense_answers = dense_labels

    def pseudo_labels(self, scores: Tensor, hard: bool) -> Tensor:
        return scores

    def class_weights(self, given: Any, schema: Schema) -> Tensor:
        raise InputError("A regression has no classes. Leave class_weights out.")


TASKS: dict[str, Classes | Values] = {"classification": Classes(), "regression": Values()}
