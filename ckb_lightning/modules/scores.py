"""The scores of a validation or a test, accumulated batch by batch.

A domain that has labels of its own gets the usual scores, such as the accuracy. A classifier's
target also gets three label-free scores, which judge the predictions by their form alone: the batch
nuclear norm (BNM), the information maximisation, and the adjusted mutual information between the
predicted classes and clusters of the features (class AMI). The features are the head's inputs.

A ``Predictor`` is the trained model, and its *outcomes* are a running tally of its predictions
against labels. ``outputs.scores`` are its logits or values, and no measure of quality.
"""

from torch import Tensor
from torchmetrics import Metric

from ckb_lightning.core.distributed import gather_objects
from ckb_lightning.core.errors import warn
from ckb_lightning.data.batches import DomainBatch, class_probabilities, split_evaluation_batch
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.metrics import BNM, ClassAMI, InformationMaximisation
from ckb_lightning.modules.validation_losses import ValidationLosses
from ckb_lightning.networks import Outputs
from ckb_lightning.prediction.predictor import Predictor


def validation_scores(
    predictor: Predictor, data: DomainPair, losses: ValidationLosses | None = None
) -> dict[str, float]:
    """Return the scores that a Trainer's validation would log, without a Trainer.

    Args:
        predictor: The model to score.
        data: The source and the target, which supply the validation batches.
        losses: What measures the model's losses, if it was trained by any.

    Returns:
        Each score by the name that it is logged under, such as "val/source_accuracy".
    """
    accumulator = ScoreAccumulator(predictor, losses=losses)
    for batch in data.validation_batches():
        # A batch that does not name its domain is taken to be the source's.
        by_domain = split_evaluation_batch(batch, default="source")
        for domain, domain_batch in by_domain.items():
            accumulator.add(domain, domain_batch)
    return accumulator.validation_scores(data.has_learnt_source)


class ScoreAccumulator:
    """Accumulates a predictor's scores on each domain. Every rank must take part in computing them.

    Args:
        predictor: The model to score.
        label_free: Whether to give a classifier's target the label-free scores too.
        losses: What measures the model's losses, if those are wanted too.
    """

    def __init__(
        self, predictor: Predictor, label_free: bool = True, losses: ValidationLosses | None = None
    ) -> None:
        self.predictor = predictor
        self._losses = losses
        self._outcomes = {"source": predictor.new_outcomes(), "target": predictor.new_outcomes()}
        self._label_free_metrics: dict[str, Metric] = {}
        if label_free and predictor.is_classifier:
            class_count = len(predictor.classes)
            device = predictor.network.head.weight.device
            self._label_free_metrics = {
                "bnm": BNM(class_count).to(device),
                "class_ami": ClassAMI(class_count).to(device),
                "info_max": InformationMaximisation(class_count).to(device),
            }

    def add(self, domain: str, domain_batch: DomainBatch) -> None:
        """Predict a batch of the "source" or the "target", and count the outcome."""
        is_source = domain == "source"  # Batch norm may have statistics for each domain.
        outputs = self.predictor.outputs(domain_batch, is_source=is_source)
        if domain_batch.labels is not None:
            labels = self._hard_labels(domain_batch.labels)
            self.predictor.count(self._outcomes[domain], outputs.scores, labels)
        elif domain == "source":
            warn(
                "A validation batch of the source has no labels, so it is not scored. Give "
                "(inputs, labels), a dict with the key 'label', or {'target': inputs}."
            )

        if domain == "target" and self._label_free_metrics:
            self._update_label_free_metrics(outputs)

        if self._losses is None or not domain_batch.n_rows:
            return
        if not is_source:
            self._losses.add_target(outputs)
        elif domain_batch.labels is not None:
            self._losses.add_source(outputs, domain_batch.labels)

    def domain_scores(self, domain: str) -> dict[str, float]:
        """Return one domain's scores against its labels, over the rows of all ranks."""
        total = self.predictor.new_outcomes()
        for outcomes_of_rank in gather_objects(self._outcomes[domain]):
            total.merge(outcomes_of_rank)
        return total.scores()

    def validation_scores(self, has_learnt_source: bool = False) -> dict[str, float]:
        """Return every score, by the name that it is logged under.

        Args:
            has_learnt_source: Whether no row of the source was held out from this model. The
                source's scores are then those that the fit found by cross-validation.
        """
        source_scores = self.domain_scores("source")
        if has_learnt_source:
            source_scores = self.predictor.estimates.source_scores
        target_scores = self.domain_scores("target")

        scores = {f"source_{name}": value for name, value in source_scores.items()}
        scores |= {f"target_{name}": value for name, value in target_scores.items()}
        for name, metric in self._label_free_metrics.items():
            if metric.update_called:  # It was not if no batch of the target came.
                scores[name] = float(metric.compute())
        if "bnm" in scores:
            scores["score"] = _selection_score(scores)
        if self._losses is not None and not has_learnt_source:
            scores |= self._losses.compute()
        return {f"val/{name}": value for name, value in scores.items()}

    def _hard_labels(self, labels: Tensor) -> Tensor:
        """Return class probabilities as class indices, and any other labels as they are."""
        # Indices have one number for each row, and probabilities have several.
        are_probabilities = self.predictor.is_classifier and labels.numel() != len(labels)
        if are_probabilities:  # ``class_probabilities`` only checks them, and raises if need be.
            return class_probabilities(labels, len(self.predictor.classes)).argmax(1)
        return labels

    def _update_label_free_metrics(self, outputs: Outputs) -> None:
        # The logits were divided by a temperature to calibrate them. That is undone, so that these
        # scores judge the network's own confidence. The rest of a calibration stays in the logits:
        # class offsets, and a blend with a model that did not adapt.
        temperature = self.predictor.network.calibration.temperature
        probabilities = (outputs.scores * temperature).softmax(1)
        self._label_free_metrics["bnm"].update(probabilities)
        self._label_free_metrics["info_max"].update(probabilities)
        self._label_free_metrics["class_ami"].update(probabilities, outputs.features)


def _selection_score(scores: dict[str, float]) -> float:
    """Return one score to choose a checkpoint or settings by, which uses no label of the target.

    It is the product of BNM, class AMI and the source's accuracy. Each factor is near 0 for one
    kind of failure. The accuracy is left out if the source was not scored.
    """
    cluster_agreement = max(scores["class_ami"], 0)  # It is below 0 if worse than chance.
    return scores["bnm"] * cluster_agreement * scores.get("source_accuracy", 1)
