"""The ``Diagnosis`` of a fit or a batch, and the issues that adapting itself can raise."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckb_lightning.core.errors import Issue
from ckb_lightning.labelling.estimate import Estimate

#: A target with fewer distinct rows says too little to adapt to.
MIN_TARGET_ROWS = 20

SMALL_TARGET = Issue(
    "small_target",
    f"The target has fewer than {MIN_TARGET_ROWS} distinct rows, which is too few to adapt to. The "
    "model has not been adapted.",
)


@dataclass(frozen=True)
class Diagnosis:
    """What a fit found out about its target, or what ``monitor`` found out about a batch.

    Attributes:
        estimate: The estimated accuracy on the target or the batch. It is None with no target, in
            regression, and with unknown classes.
        issues: What the user should know. It is empty if nothing was noticed.
        shift: What has changed: ``"none"``, ``"class_shares"`` or ``"inputs"``. A fit compares its
            target with the source, and a later batch is compared with that target. It is None after
            a fit with no target, or with under 20 distinct rows in it.
        columns: The columns that moved, by name, with those that matter most first. Each value is
            the largest change in the fraction of the rows that lie below a quantile, in a category
            or blank, from 0 to 1.
        expected: Other metrics to expect, where they can be estimated. ``commonest_class_accuracy``
            is that of always predicting the commonest class. With two classes, there are the
            positive class's ``auroc``, ``recall`` and ``precision``. In regression there is the
            ``mae``, from ``mae_low`` to ``mae_high``, and the ``median_mae`` of always predicting
            the source's median. A fit also has the ``unadapted_accuracy`` or ``unadapted_mae`` of
            the model that did not adapt.
    """

    estimate: Estimate | None
    issues: list[Issue]
    shift: str | None = None
    columns: dict[str, float] = field(default_factory=dict)
    expected: dict[str, float] = field(default_factory=dict)

    def estimates(self) -> dict[str, float] | None:
        """Return the accuracy, its interval and the ``expected`` metrics, or None if none exist."""
        metrics = {}
        if self.estimate is not None:
            metrics["accuracy"] = self.estimate.accuracy
            metrics["low"] = self.estimate.low
            metrics["high"] = self.estimate.high
        metrics.update(self.expected)
        return metrics or None


def estimate_issues(estimate: Estimate) -> list[Issue]:
    """Return the issue, if any, that an estimate of accuracy raises about the predictions.

    Either the model is only guessing, or some rows are *disputed*: their class depends on whether
    the class shares changed or the whole target moved.
    """
    if estimate.guessing:
        message = (
            "On held-out rows of the source, the model does no better than guessing. The inputs "
            "may say nothing of the label: check the label column, or add rows or better inputs."
        )
        return [Issue("no_signal", message)]

    if estimate.disputed:
        message = (
            "Either some classes have become far more common, or the whole target has moved so "
            "that it looks that way, and the data cannot tell which. The predictions assume the "
            f"first. Under the second, {estimate.disputed:.0%} of them would change. Ten labels "
            "will settle it."
        )
        return [Issue("ambiguous_shift", message)]
    return []


def new_class_issue(fraction: float) -> Issue:
    """Return the issue that this fraction of the target fits no class of the source."""
    message = (
        f"About {fraction:.0%} of the target is a group that fits no class of the source. It may "
        "be a new class, or a known one that has moved far. Label some of its rows."
    )
    return Issue("new_class", message)


def unused_source_issues(source_weights: Mapping[str, float]) -> list[Issue]:
    """Return an issue for each source whose weight in the pseudo-labels is 0."""
    issues = []
    for name, weight in source_weights.items():
        if not weight:
            message = (
                f"{name} was not used: its labels cannot be learnt, or contradict the other "
                "sources'. Check it."
            )
            issues.append(Issue("unused_source", message))
    return issues
