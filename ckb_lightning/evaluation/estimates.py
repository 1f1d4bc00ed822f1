"""What a fit says of its own model."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from ckb_lightning.labelling.diagnosis import Estimate


@dataclass
class FitEstimates:
    """What the recommended method learnt about its result. Other methods leave most of it empty.

    Attributes:
        estimate: Of the accuracy on the target, before it allows for damaged columns.
        has_temperature: Whether the confidence was fitted to that estimate.
        class_weights: The user's, which the probabilities include.
        deviation: In regression, the expected size of each output's error, in its own units.
        adaptation: The adapted network's share of a prediction. It is None if the recommended
            method did not run, or had too few rows to adapt to.
        source_weights: With several sources, each one's share of the pseudo-labels.
        source_scores: The cross-validated scores on the source, by name.
        source_rows: How many rows those scores count.
        label_moments: After a regression has self-trained, the mean and the deviation of the
            source's standardised labels, and then those of the target's pseudo-labels.
    """

    estimate: Estimate | None = None
    has_temperature: bool = False
    class_weights: list[float] | None = None
    deviation: list[float] = field(default_factory=list)
    adaptation: float | None = None
    source_weights: list[float] = field(default_factory=list)
    source_scores: dict[str, float] = field(default_factory=dict)
    source_rows: int = 0
    label_moments: list[list[list[float]]] = field(default_factory=list)

    @property
    def is_calibrated(self) -> bool:
        """Whether the model's probabilities are meant as chances on the target."""
        return self.has_temperature and self.class_weights is None

    @property
    def stack_weight(self) -> float:
        """The share of a prediction that comes from the model that did not adapt."""
        return 0.0 if self.adaptation is None else 1 - self.adaptation

    def state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        estimates = cls(**state)
        if state.get("estimate"):
            estimates.estimate = Estimate(**state["estimate"])
        return estimates
