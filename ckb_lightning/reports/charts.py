"""The charts of ``monitor.html``, each of which follows one quantity from batch to batch.

A *batch* is a part of the monitored data, such as one month. The template draws the charts as SVG,
and this module works out where their marks go. A vertical *position* is in percent of the chart's
height, from 0 at the top to 100 at the bottom.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from matplotlib.ticker import MaxNLocator

from ckb_lightning.core.phrases import format_amount
from ckb_lightning.core.tasks import Task
from ckb_lightning.reports.monitored_batches import BatchEntry

#: What a chart can show of a batch: the value that the model estimates or predicts, the value that
#: labels measure, and the two ends of the estimate's interval.
Mark = Literal["by_model", "by_labels", "low", "high"]

#: The scores that can get a chart, in the page's order, with their titles.
_SCORE_TITLES = {
    "accuracy": "Accuracy",
    "auroc": "AUROC",
    "recall": "Recall",
    "precision": "Precision",
    "mae": "Mean absolute error",
}
_SCORE_LEGEND = "Blue dots are estimates, and rings are by the labels."

#: The axis of a chart of fractions reaches at least this far beyond its values.
_FRACTION_MARGIN = 0.005
#: The axis of a regression's chart reaches beyond its values by this fraction of the highest.
_RELATIVE_MARGIN = 0.01
#: The ticks divide an axis into at most this many intervals.
_MAX_TICK_INTERVALS = 4


@dataclass(frozen=True)
class ChartPoint:
    """One batch in a chart.

    Attributes:
        positions: The vertical position of each mark that the batch has.
        text: Its values in words, for the table below the charts.
        tooltip: That text after the batch's name.
    """

    positions: dict[Mark, float]
    text: str
    tooltip: str


@dataclass(frozen=True)
class Chart:
    """One quantity over all the batches.

    Attributes:
        title: The name of the quantity.
        legend: A sentence that explains the marks. It may be empty.
        points: One point for each batch, in order.
        ticks: The vertical position and the label of each line of the grid.
    """

    title: str
    legend: str
    points: list[ChartPoint]
    ticks: list[tuple[float, str]]


def make_charts(batches: Sequence[BatchEntry], output_name: str, task: Task) -> list[Chart]:
    """Return a chart of each score that any batch has, and then one of the predictions.

    Args:
        batches: The entries of ``monitor.json``, in the order in which to plot them.
        output_name: The class whose share of the predictions is plotted, or in regression the
            output whose mean is.
        task: The model's task. A classifier's quantities are fractions, and shown in percent.
    """
    names = [batch["name"] for batch in batches]

    charts = []
    for score_name, title in _SCORE_TITLES.items():
        values = [_score_values(batch, score_name) for batch in batches]
        if any(values):
            charts.append(
                _lay_out(title, _SCORE_LEGEND, names, values, task, model_value_suffix=" estimated")
            )

    if task.is_classification:
        title = f"Predicted as '{output_name}'"
    else:
        title = f"Mean predicted {output_name}"
    values = [_predicted_values(batch, output_name) for batch in batches]
    charts.append(_lay_out(title, legend="", batch_names=names, batch_values=values, task=task))
    return charts


def _score_values(batch: BatchEntry, score_name: str) -> dict[Mark, float]:
    """Return whichever marks a batch has for a score. Only the accuracy has an interval."""
    # "estimate" has what the model expects of itself, or None. "scores" are measured by labels.
    estimate = batch["estimate"] or {}
    values: dict[Mark, float | None] = {
        "by_model": estimate.get(score_name),
        "by_labels": batch["scores"].get(score_name),
    }
    if score_name == "accuracy":
        values["low"] = estimate.get("low")
        values["high"] = estimate.get("high")
    return {mark: value for mark, value in values.items() if value is not None}


def _predicted_values(batch: BatchEntry, output_name: str) -> dict[Mark, float]:
    if output_name not in batch["predicted"]:
        return {}
    return {"by_model": batch["predicted"][output_name]}


def _lay_out(
    title: str,
    legend: str,
    batch_names: list[str],
    batch_values: list[dict[Mark, float]],
    task: Task,
    model_value_suffix: str = "",
) -> Chart:
    """Put the values of all the batches on one axis.

    ``model_value_suffix``, such as " estimated", follows the model's value in each point's text.
    """
    all_values: list[float] = []
    for values in batch_values:
        all_values.extend(values.values())
    axis = _Axis(all_values, shows_fractions=task.is_classification)

    points = []
    for name, values in zip(batch_names, batch_values, strict=True):
        phrases = []
        if "by_model" in values:
            phrases.append(axis.format(values["by_model"]) + model_value_suffix)
        if "by_labels" in values:
            phrases.append(axis.format(values["by_labels"]) + " by labels")
        text = ", ".join(phrases)

        positions = {mark: axis.position(value) for mark, value in values.items()}
        points.append(ChartPoint(positions, text, tooltip=f"{name}: {text}"))

    return Chart(title, legend, points, axis.labelled_ticks())


class _Axis:
    """A vertical axis that runs between round numbers, and covers some values."""

    def __init__(self, values: list[float], shows_fractions: bool) -> None:
        if shows_fractions:
            low = max(min(values) - _FRACTION_MARGIN, 0)
            high = min(max(values) + _FRACTION_MARGIN, 1)
        else:
            margin = _RELATIVE_MARGIN * abs(max(values))
            low = min(values) - margin
            high = max(values) + margin

        self._ticks = MaxNLocator(_MAX_TICK_INTERVALS).tick_values(low, high)
        self._shows_fractions = shows_fractions

    def position(self, value: float) -> float:
        top = self._ticks[-1]
        bottom = self._ticks[0]
        return round(100 * (top - value) / (top - bottom), 2)

    def format(self, value: float) -> str:
        if self._shows_fractions:
            return f"{value:.1%}"
        return format_amount(value)  # Four significant digits, or a whole number from 1,000 on.

    def labelled_ticks(self) -> list[tuple[float, str]]:
        """Return each tick's position and label. A whole percentage has no decimal."""
        ticks = []
        for tick in self._ticks:
            label = self.format(tick).replace(".0%", "%")
            ticks.append((self.position(tick), label))
        return ticks
