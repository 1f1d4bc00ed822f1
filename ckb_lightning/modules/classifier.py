"""Classification."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot
from torchmetrics import Metric

from ckb_lightning.errors import InputError
from ckb_lightning.functional._arguments import upcast
from ckb_lightning.losses import CKBTerm, EntropyTerm, LabelMMDTerm, LossTerm
from ckb_lightning.metrics import BNM, ClassAMI, InformationMaximisation
from ckb_lightning.metrics.supervised import ClassificationScores
from ckb_lightning.modules.base import AdaptationModule
from ckb_lightning.networks import Outputs


class CKBClassifier(AdaptationModule):
    """Learns classes from a labelled source, adapted to an unlabelled target.

    By default the objective is the paper's: cross-entropy + 0.05 entropy + CKB² + label MMD².
    ``AdaptationModule`` documents the other arguments.

    Args:
        num_classes: By default it comes from a ``PairedDataModule``.
        backbone: A timm name, a Hugging Face name, ``"lenet"``, ``"alexnet"``, an ``nn.Module``,
            or None for vectors.
    """

    task = "classification"

    def __init__(
        self,
        num_classes: int | None = None,
        backbone: str | nn.Module | None = "resnet50",
        **settings: Any,
    ) -> None:
        if num_classes is not None and num_classes < 2:
            raise InputError(f"num_classes must be 2 or more, got {num_classes}.")
        super().__init__(num_classes, backbone, **settings)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        self._check_built()
        count = self.network.head.out_features
        return self.schema.outputs if self.schema else [str(index) for index in range(count)]

    def _default_losses(self) -> dict[str, LossTerm]:
        return {"entropy": EntropyTerm(), "ckb": CKBTerm(), "label_mmd": LabelMMDTerm()}

    def _dense_labels(self, labels: Tensor) -> Tensor:
        if labels.ndim != 2 or labels.shape[1] == 1:
            labels = one_hot(labels.reshape(-1).long(), self.network.head.out_features)
        return upcast(labels.to(self.dtype))

    def _supervised_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(scores, labels)

    def _pseudo_labels(self, scores: Tensor) -> Tensor:
        scores = upcast(scores.detach())
        if self.hparams["hard_labels"]:
            return one_hot(scores.argmax(1), scores.shape[1]).to(scores.dtype)
        return scores.softmax(1)

    def _decode(self, scores: Tensor) -> dict[str, Tensor]:
        probabilities = scores.softmax(1)
        confidence, best = probabilities.max(1)
        best = torch.where(confidence.isnan(), -1, best)
        return {"predictions": best, "confidence": confidence, "probabilities": probabilities}

    def _new_metrics(self, label_free: bool) -> dict[str, Metric]:
        count = self.network.head.out_features
        metrics: dict[str, Metric] = {n: ClassificationScores(count) for n in ("source", "target")}
        if label_free:
            metrics["bnm"], metrics["class_ami"] = BNM(count), ClassAMI(count)
            metrics["info_max"] = InformationMaximisation(count)
        return metrics

    def _update_label_free(self, outputs: Outputs) -> None:
        probabilities = outputs.scores.softmax(1)
        self._metrics["bnm"].update(probabilities)
        self._metrics["info_max"].update(probabilities)
        self._metrics["class_ami"].update(probabilities, outputs.features)

    def _overall(self, scores: dict[str, Tensor]) -> Tensor | None:
        """Each factor is near 0 for one kind of failure, so a collapsed run cannot score well."""
        if "bnm" not in scores:
            return None
        return scores["bnm"] * scores["class_ami"].clamp_min(0) * scores.get("source_accuracy", 1)
