"""The scores of a validation or a test."""

from torch import Tensor
from torchmetrics import Metric

from ckb_lightning.core.distributed import gather_objects
from ckb_lightning.core.errors import warn
from ckb_lightning.data.batches import Part, by_domain, class_probabilities
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.metrics import BNM, ClassAMI, InformationMaximisation
from ckb_lightning.networks import Outputs
from ckb_lightning.prediction.predictor import Predictor


class Scores:
    """Tallies a predictor's batches by domain. Every rank takes part in computing the scores.

    Args:
        predictor: The model to score.
        label_free: Also judge a classifier's target predictions without labels.
    """

    def __init__(self, predictor: Predictor, label_free: bool = True) -> None:
        self.predictor = predictor
        self._outcomes = {domain: predictor.new_outcomes() for domain in ("source", "target")}
        self._label_free: dict[str, Metric] = {}
        if label_free and predictor.is_classifier:
            count, device = len(predictor.classes), predictor.network.head.weight.device
            self._label_free = {
                "bnm": BNM(count).to(device),
                "class_ami": ClassAMI(count).to(device),
                "info_max": InformationMaximisation(count).to(device),
            }

    def add(self, domain: str, part: Part) -> None:
        outputs = self.predictor.outputs(part, is_source=domain == "source")
        if part.labels is not None:
            self.predictor.count(self._outcomes[domain], outputs.scores, self._labels(part.labels))
        elif domain == "source":
            warn(
                "A validation batch of the source has no labels, so it is not scored. Give "
                "(inputs, labels), a dict with the key 'label', or {'target': inputs}."
            )
        if domain == "target" and self._label_free:
            self._add_label_free(outputs)

    def of_domain(self, domain: str) -> dict[str, float]:
        """Return one domain's scores against its labels, over the rows of all ranks."""
        whole = self.predictor.new_outcomes()
        parts: list[Outcomes] = gather_objects(self._outcomes[domain])
        for part in parts:
            whole.merge(part)
        return whole.scores()

    def of_validation(self, has_learnt_source: bool = False) -> dict[str, float]:
        """Return every score, by the name that it is logged under.

        Args:
            has_learnt_source: Whether no row of the source was held out from this model. The scores
                of the fit's cross-validation then stand in.
        """
        source = self.of_domain("source")
        if has_learnt_source:
            source = self.predictor.estimates.source_scores
        scores = {f"source_{name}": value for name, value in source.items()}
        scores |= {f"target_{name}": value for name, value in self.of_domain("target").items()}
        for name, metric in self._label_free.items():
            if metric.update_called:
                scores[name] = float(metric.compute())
        if "bnm" in scores:  # Each factor is near 0 for one kind of failure.
            agreement = max(scores["class_ami"], 0)
            scores["score"] = scores["bnm"] * agreement * scores.get("source_accuracy", 1)
        return {f"val/{name}": value for name, value in scores.items()}

    def _labels(self, labels: Tensor) -> Tensor:
        are_probabilities = self.predictor.is_classifier and labels.numel() != len(labels)
        if are_probabilities:
            return class_probabilities(labels, len(self.predictor.classes)).argmax(1)
        return labels

    def _add_label_free(self, outputs: Outputs) -> None:
        temperature = self.predictor.network.calibration.temperature
        probabilities = (outputs.scores * temperature).softmax(1)  # As in training.
        self._label_free["bnm"].update(probabilities)
        self._label_free["info_max"].update(probabilities)
        self._label_free["class_ami"].update(probabilities, outputs.features)


def validation_scores(predictor: Predictor, data: DomainPair) -> dict[str, float]:
    """Return what a Trainer's validation would log, without one."""
    scores = Scores(predictor)
    for batch in data.validation_batches():
        for domain, part in by_domain(batch, "source").items():
            scores.add(domain, part)
    return scores.of_validation(data.has_learnt_source)
