"""The charts of ``monitor.html``, as heights from 0 at the top to 100."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.ticker import MaxNLocator

from ckb_lightning.core.errors import figure

_TITLES = {
    "accuracy": "Accuracy",
    "auroc": "AUROC",
    "recall": "Recall",
    "precision": "Precision",
    "mae": "Mean absolute error",
}


def charts(
    batches: Sequence[Mapping[str, Any]], output: str, classes: bool
) -> list[dict[str, Any]]:
    """One for each score that any batch has, and one for the predictions of ``output``."""
    found = []
    for name, title in _TITLES.items():
        points = []
        for batch in batches:
            estimate = batch["estimate"] or {}
            values = {"said": estimate.get(name), "true": batch["scores"].get(name)}
            values |= {end: estimate.get(end) for end in ("low", "high") if name == "accuracy"}
            points.append({key: x for key, x in values.items() if x is not None})
        legend = "Blue dots are estimates, and rings are by the labels."
        found += (
            [_chart(title, legend, batches, points, classes, " estimated")] if any(points) else []
        )
    points = [{"said": x["predicted"][output]} if output in x["predicted"] else {} for x in batches]
    title = f"Predicted as '{output}'" if classes else f"Mean predicted {output}"
    return [*found, _chart(title, "", batches, points, classes, "")]


def _chart(
    title: str,
    legend: str,
    batches: Sequence[Mapping[str, Any]],
    points: list[dict[str, float]],
    shares: bool,
    suffix: str,
) -> dict[str, Any]:
    values = [x for point in points for x in point.values()]
    form = "{:.1%}".format if shares else figure
    margin = 0.005 if shares else 0.01 * abs(max(values))
    low, high = min(values) - margin, max(values) + margin
    ticks = MaxNLocator(4).tick_values(*((max(low, 0), min(high, 1)) if shares else (low, high)))

    def height(value: float) -> float:
        return round(100 * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 2)

    drawn = []
    for batch, point in zip(batches, points, strict=True):
        words = {"said": suffix, "true": " by labels"}
        text = ", ".join(form(point[key]) + x for key, x in words.items() if key in point)
        heights: dict[str, Any] = {key: height(x) for key, x in point.items()}
        drawn.append(heights | {"text": text, "title": f"{batch['name']}: {text}"})
    marks = [(height(tick), form(tick).replace(".0%", "%")) for tick in ticks]
    return {"title": title, "legend": legend, "points": drawn, "ticks": marks}
