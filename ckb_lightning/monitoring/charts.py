"""The charts of ``monitor.html``, each of which shows one quantity for all the batches.

A *batch* is a part of the monitored data, such as one month. The template draws the charts as SVG,
and this module works out where their marks go. A *position* is in percent of the axis of values,
from 0 at its lower end to 100 at its upper end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from matplotlib.ticker import MaxNLocator

from ckb_lightning.core.phrases import format_amount
from ckb_lightning.core.tasks import Task
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.monitoring.entries import BatchEntry, issue_codes
from ckb_lightning.monitoring.status import is_damaged

#: What a chart can show of a batch: the value that the model estimates or predicts, the value that
#: labels measure, and what a constant answer would score by those labels.
Series = Literal["by_model", "by_labels", "baseline"]


class _Score(NamedTuple):
    """A score that can get a chart, with its keys in a batch's "estimate" and "scores"."""

    name: str
    title: str
    meaning: str
    low: str = ""
    high: str = ""
    baseline: str = ""


_ACCURACY = _Score(
    "accuracy",
    "Accuracy",
    "This is the share of the predictions that are right.",
    low="low",
    high="high",
    baseline="commonest_class_accuracy",
)
_ERROR = _Score(
    "mae",
    "Mean absolute error",
    "This is how far a prediction lies from the true value on average, so lower is better.",
    low="mae_low",
    high="mae_high",
    baseline="median_mae",
)
_RARE_CLASS_SCORES = (
    _Score(
        "auroc",
        "AUROC",
        "This is how often a row of '{}' ranks above one of the other class. Guessing gets 50%.",
    ),
    _Score("recall", "Recall", "This is the share of the rows of '{}' that are found."),
    _Score(
        "precision", "Precision", "This is the share of the predictions of '{}' that are right."
    ),
)

#: An axis reaches at least this fraction of its highest value beyond its values.
_RELATIVE_MARGIN = 0.01
#: The ticks divide an axis into at most this many intervals.
_MAX_TICK_INTERVALS = 4


class Figure(NamedTuple):
    """A quantity of one batch.

    Attributes:
        value: The quantity, or None if only its interval is known.
        interval: The two ends of its interval, or nothing.
        is_weak: Whether it rests on too few rows to go by.
    """

    value: float | None
    interval: Sequence[float] = ()
    is_weak: bool = False


@dataclass(frozen=True)
class Mark:
    """A ``Figure`` as the page shows it: with positions in place of values, and in words."""

    position: float | None
    interval: list[float]
    is_weak: bool
    text: str


@dataclass(frozen=True)
class Chart:
    """One quantity over all the batches.

    Attributes:
        title: The name of the quantity.
        meaning: A sentence that explains it.
        legend: The name of each series that occurs.
        points: For each batch in order, its mark in each series that it has one in.
        ticks: The position and the label of each line of the grid.
    """

    title: str
    meaning: str
    legend: dict[Series, str]
    points: list[dict[Series, Mark]]
    ticks: list[tuple[float, str]]


def make_charts(
    batches: Sequence[BatchEntry], output_name: str, is_output_rare: bool, task: Task
) -> list[Chart]:
    """Return a chart of each score that any batch has, and then one of the predictions.

    Args:
        batches: The entries of ``monitor.json``, in the order in which to plot them.
        output_name: The class whose share of the predictions is plotted, or in regression the
            output whose mean is.
        is_output_rare: Whether that is a rare class to find, of which accuracy says little.
        task: The model's task. A classifier's quantities are fractions, and shown in percent.
    """
    if task.is_classification:
        scores = [_ACCURACY, *_RARE_CLASS_SCORES] if is_output_rare else [_ACCURACY]
        baseline_name = "Always the commonest class"
        title = f"Predicted as '{output_name}'"
        meaning = "This is the share of the rows that the model gives this class."
    else:
        scores = [_ERROR]
        baseline_name = "Always the source's median"
        title = f"Mean predicted {output_name}"
        meaning = "This is the average of the model's predictions."
    score_legend: dict[Series, str] = {
        "by_model": "Estimated",
        "by_labels": "By the labels",
        "baseline": baseline_name,
    }

    charts = []
    for score in scores:
        figures = [_score_figures(batch, score) for batch in batches]
        if any(figures):
            explanation = score.meaning.format(output_name)
            charts.append(_lay_out(score.title, explanation, score_legend, figures, task))
    figures = [_predicted_figures(batch, output_name) for batch in batches]
    return [*charts, _lay_out(title, meaning, {"by_model": "Predicted"}, figures, task)]


def _score_figures(batch: BatchEntry, score: _Score) -> dict[Series, Figure]:
    """Return whichever figures a batch has for a score. Damaged data has no estimate to show."""
    figures: dict[Series, Figure] = {}
    estimate = batch["estimate"] or {}
    if score.name in estimate and not is_damaged(batch):
        value = None if batch.get("capped") else estimate[score.name]
        interval = [estimate[end] for end in (score.low, score.high) if end in estimate]
        figures["by_model"] = Figure(value, interval, is_weak=batch["rows"] < MIN_TARGET_ROWS)

    scores = batch["scores"]
    has_few_labels = batch["labelled"] < MIN_TARGET_ROWS
    if score.name in scores:
        interval = batch.get("intervals", {}).get(score.name, [])
        figures["by_labels"] = Figure(scores[score.name], interval, has_few_labels)
    if score.baseline in scores:
        figures["baseline"] = Figure(scores[score.baseline], is_weak=has_few_labels)
    return figures


def _predicted_figures(batch: BatchEntry, output_name: str) -> dict[Series, Figure]:
    interval = batch.get("intervals", {}).get("predicted", [])
    is_weak = batch["rows"] < MIN_TARGET_ROWS or "failed_rows" in issue_codes(batch)
    return {"by_model": Figure(batch["predicted"][output_name], interval, is_weak)}


def _lay_out(
    title: str,
    meaning: str,
    legend: dict[Series, str],
    figures_by_batch: list[dict[Series, Figure]],
    task: Task,
) -> Chart:
    """Put the figures of all the batches on one axis, whose range the weak ones do not set."""
    figures = [figure for by_series in figures_by_batch for figure in by_series.values()]
    firm_figures = [figure for figure in figures if not figure.is_weak]
    axis = _Axis(firm_figures or figures, shows_fractions=task.is_classification)

    points = [
        {series: axis.mark(figure) for series, figure in by_series.items()}
        for by_series in figures_by_batch
    ]
    legend = {series: name for series, name in legend.items() if any(series in p for p in points)}
    return Chart(title, meaning, legend, points, axis.labelled_ticks())


class _Axis:
    """An axis that runs between round numbers, and covers some figures with their intervals."""

    def __init__(self, figures: list[Figure], shows_fractions: bool) -> None:
        values = [figure.value for figure in figures if figure.value is not None]
        values += [end for figure in figures for end in figure.interval]
        margin = _RELATIVE_MARGIN * (max(map(abs, values)) or 1)
        low, high = min(values) - margin, max(values) + margin
        if min(values) >= 0:
            low = max(low, 0)
        if shows_fractions:
            high = min(high, 1)

        locator = MaxNLocator(_MAX_TICK_INTERVALS, steps=[1, 2, 5, 10])
        self._ticks = locator.tick_values(low, high)
        self._shows_fractions = shows_fractions

    def mark(self, figure: Figure) -> Mark:
        """Return a figure's mark. What lies beyond the axis is only in its text."""
        ends = " to ".join(map(self._format, figure.interval))
        interval = [min(max(self._position(end), 0), 100) for end in figure.interval]
        if figure.value is None:
            return Mark(None, interval, figure.is_weak, text=ends)

        text = self._format(figure.value)
        if ends:
            text += f" ({ends})"
        position = self._position(figure.value)
        return Mark(position if 0 <= position <= 100 else None, interval, figure.is_weak, text)

    def labelled_ticks(self) -> list[tuple[float, str]]:
        """Return each tick's position and label."""
        label = "{:.3g}%".format if self._shows_fractions else format_amount
        scale = 100 if self._shows_fractions else 1
        return [(self._position(tick), label(scale * tick)) for tick in self._ticks]

    def _position(self, value: float) -> float:
        low, high = self._ticks[0], self._ticks[-1]
        return round(float(100 * (value - low) / (high - low)), 2)

    def _format(self, value: float) -> str:
        if self._shows_fractions:
            return f"{value:.0%}"
        return format_amount(float(f"{value:.3g}"))
