"""Regression."""

from torch import Tensor
from torch.nn.functional import mse_loss
from torchmetrics import Metric

from ckb_lightning.functional._arguments import upcast
from ckb_lightning.losses import CKBTerm, LossTerm
from ckb_lightning.metrics.supervised import RegressionScores
from ckb_lightning.modules.base import AdaptationModule


class CKBRegressor(AdaptationModule):
    """Learns one or several numbers from a labelled source, adapted to an unlabelled target.

    By default the objective is the mean squared error + CKB², with CKB conditioned on the
    continuous labels. Labels from a ``PairedDataModule`` are standardised for training, and
    predictions come in their own units. ``AdaptationModule`` documents the arguments.
    """

    task = "regression"

    def _default_losses(self) -> dict[str, LossTerm]:
        return {"ckb": CKBTerm()}

    def _dense_labels(self, labels: Tensor) -> Tensor:
        columns = labels.reshape(len(labels), self.network.head.out_features)
        return upcast(self.network.labels(columns.to(self.dtype)))

    def _supervised_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        return mse_loss(scores, labels)

    def _pseudo_labels(self, scores: Tensor) -> Tensor:
        return upcast(scores.detach())

    def _decode(self, scores: Tensor) -> dict[str, Tensor]:
        return {"predictions": self.network.labels.undo(scores)}

    def _new_metrics(self, label_free: bool) -> dict[str, Metric]:
        centre = self.network.labels.mean.tolist() or [0.0] * self.network.head.out_features
        return {name: RegressionScores(centre) for name in ("source", "target")}
