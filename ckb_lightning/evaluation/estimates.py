"""What a fit has found about the quality of its own model, which the checkpoint keeps.

The *source* is the labelled data, and the *target* is the data to predict. The recommended method
blends two models: a network that adapts by learning pseudo-labels of the target, and the *stack*,
which is boosted trees and linear models that learn only the source. In *self-training*, a network
learns such pseudo-labels within a Trainer, and then predicts alone.
"""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from ckb_lightning.labelling.estimate import Estimate
from ckb_lightning.labelling.intervals import MEAN_NORMAL_ERROR, ErrorProfile

#: With no stack, a regression's deviation comes from an ensemble's learners. They share errors that
#: their disagreement does not show, so its intervals are widened by this factor.
_ENSEMBLE_WIDENING = 1.4


@dataclass
class FitEstimates:
    """What a fit with pseudo-labels learnt about its result. Other fits leave most of it empty.

    Attributes:
        estimate: The accuracy on the target, estimated without labels. It is not yet lowered for
            columns that seem to have a fault, such as other units: the checkpoint's ``Reference``
            has that lower figure. It is None if there is none, as in regression.
        has_temperature: Whether the logits were scaled so that the model's mean confidence matches
            the estimated accuracy.
        class_weights: The weight that the user gave each class, or None if all count alike. The
            model's probabilities include them, and so are not calibrated.
        deviation: In regression, the expected standard deviation of each output's error, in that
            output's units.
        error: In regression, the expected mean absolute error, as a mean over the outputs. It is
            None if only the ``deviation`` is known.
        error_growth: The factor by which ``error`` allows for the shift from the source.
        unadapted_error: The ``error`` of the model that did not adapt, if the fit made one.
        error_profiles: In regression, how each output's error depends on its prediction, in that
            output's units. The list is empty if no stack was fitted.
        adaptation: The adapted network's weight in a prediction, from 0 to 1. The stack has the
            rest. It is 1 after self-training. It is None if the fit used neither the recommended
            method nor self-training, or had too few target rows.
        source_weights: With several sources, each one's weight in the pseudo-labels.
        source_scores: The stack's cross-validated scores on the source, by name.
        source_rows: How many rows of the source the ``source_scores`` count.
        label_moments: After a regression has self-trained, ``[[mean, std], [mean, std]]`` of the
            source's standardised labels and of the target's pseudo-labels, each by output. The
            network predicts on the target's scale, and these moments convert between that scale
            and the source's when it is given source rows.
    """

    estimate: Estimate | None = None
    has_temperature: bool = False
    class_weights: list[float] | None = None
    deviation: list[float] = field(default_factory=list)
    error: float | None = None
    error_growth: float = 1.0
    unadapted_error: float | None = None
    error_profiles: list[ErrorProfile] = field(default_factory=list)
    adaptation: float | None = None
    source_weights: list[float] = field(default_factory=list)
    source_scores: dict[str, float] = field(default_factory=dict)
    source_rows: int = 0
    label_moments: list[list[list[float]]] = field(default_factory=list)

    @property
    def is_calibrated(self) -> bool:
        """Whether the model's probabilities can be read as chances of being right on the target."""
        return self.has_temperature and self.class_weights is None

    @property
    def stack_weight(self) -> float:
        """The stack's weight in a blended prediction, or 0 if ``adaptation`` is None."""
        if self.adaptation is None:
            return 0.0
        return 1 - self.adaptation

    @property
    def mean_absolute_error(self) -> float | None:
        """A regression's expected error. With only a deviation known, errors count as normal."""
        if self.error is not None or not self.deviation:
            return self.error
        return MEAN_NORMAL_ERROR * sum(self.deviation) / len(self.deviation)

    def interval_profiles(self) -> list[ErrorProfile]:
        """Return what each output's intervals follow from, or an empty list if nothing is known."""
        if self.error_profiles:
            return self.error_profiles
        return [ErrorProfile.normal(_ENSEMBLE_WIDENING * deviation) for deviation in self.deviation]

    def state(self) -> dict[str, Any]:
        """Return the estimates as plain data, which a checkpoint can hold."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild the estimates from what ``state`` returned."""
        estimates = cls(**state)
        # ``asdict`` made dicts of the nested classes too.
        if state.get("estimate"):
            estimates.estimate = Estimate(**state["estimate"])
        profiles = state.get("error_profiles", [])
        estimates.error_profiles = [ErrorProfile(**profile) for profile in profiles]
        return estimates
