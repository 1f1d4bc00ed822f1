"""The verdict on a run, and what to do next, in sentences."""

from collections.abc import Mapping
from pathlib import Path

from ckb_lightning.errors import listing
from ckb_lightning.labelling.diagnosis import Estimate

_LABEL = "Label the 30 rows that 'ckb suggest' lists, and fit again with --data.target_labels."
_SETTLE = "Label the rows of 'ckb suggest --count 10', and fit again with --data.target_labels."
_SAMPLE = (
    "Label the rows of 'ckb suggest --count 100 --random true', and fit again with "
    "--data.target_labels. They show if the outcome has become more or less common."
)
_CHECK = (
    "Check the model: label the rows of 'ckb suggest --random true', and pass them to 'ckb test' "
    "as --data.target_labels."
)


def verdict(estimate: Estimate | None, rows: int, adapted: bool, calibrated: bool) -> list[str]:
    """Of a classifier, on so many target rows."""
    sure = (
        "A prediction's confidence is its chance of being right, by the same experience."
        if calibrated
        else "This run's confidence is not calibrated: do not read it as the chance of being "
        "right. That takes method/recommended."
    )
    if estimate is None:
        return [
            "This run has no estimate of its accuracy on the target. A run of "
            "method/recommended gives one.",
            sure,
        ]
    lines = [
        f"About {estimate.accuracy:.0%} of the target's predictions are right, and probably from "
        f"{estimate.low:.0%} to {estimate.high:.0%}. This comes from experience on other shifts "
        "and is no guarantee: no method can see a change in what the labels mean."
    ]
    if adapted:
        count = f"{round(estimate.changed * rows):,} of {rows:,}" if rows else "some"
        lines.append(
            f"Against a network that did not adapt, about {count} predictions changed "
            f"({estimate.changed:.0%})."
        )
    return [*lines, sure]


def adaptation(share: float) -> list[str]:
    stack = "trees and linear models that learnt the source and did not adapt"
    if share == 0:
        return [
            f"The predictions come from {stack}: either the target is like the source, or the "
            "source is of a kind on which adapting does more harm than good."
        ]
    return [f"Of each prediction, {1 - share:.0%} comes from {stack}."] if share < 1 else []


def threshold(name: str, value: float) -> str:
    return (
        f"'{name}' is predicted wherever its probability is {value:.4g} or more. 'ckb predict' and "
        "'ckb export' keep that threshold."
    )


def uncalibrated(setting: str) -> list[str]:
    return [
        f"{setting}, there is no estimate of the accuracy, and the confidence is not calibrated: "
        "do not read it as the chance of being right."
    ]


def unknown_rows(name: str, count: int, rows: int) -> str:
    return (
        f"{count:,} of {rows:,} rows ({count / rows:.0%}) fit no class of the source, and are "
        f"predicted '{name}'. A new class that resembles a known one is missed."
    )


def strange_warning(share: float) -> str:
    return (
        f"About {share:.0%} of the target is a group that fits no class of the source. It may be a "
        "new class, or a known one that has moved far, and the estimate does not allow for it. See "
        "its rows in the report. Name its class in --data.target_labels, or add --config open_set."
    )


def source_usage(usage: Mapping[str, float]) -> str:
    shares = ", ".join(f"{Path(name).name} {share:.0%}" for name, share in usage.items())
    return f"How much each source was used: {shares}."


def regression_verdict(median: list[float] | None) -> list[str]:
    if median is None:
        return ["Without target labels, this method says nothing of its error on the target."]
    return [
        f"Expect half of the target's errors to be under {listing(f'{x:.3g}' for x in median)}. "
        "This comes from experience on other shifts and is no guarantee: no method can see a "
        "change in what the labels mean. 'ckb predict --interval 0.9' gives each row a range."
    ]


def next_step(estimate: Estimate | None, has_labels: bool, adapted: bool) -> str:
    if estimate is not None and estimate.disputed:
        return _SETTLE
    good = (
        estimate is not None and estimate.accuracy > 0.9 and not estimate.suggests_negative_transfer
    )
    return _CHECK if good or has_labels else _LABEL if adapted else _SAMPLE
