"""Pictures of a finished fit. They use no pyplot, so the user's own figures are left alone."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ckb_lightning.reports.findings import Findings
from ckb_lightning.storage.files import replacing

_SOURCE, _TARGET = "#0072b2", "#e69f00"
_MOST_NAMES = 70


def draw_all(findings: Findings, folder: Path) -> dict[str, Path]:
    """Save each picture that applies, and return their paths by name."""
    drawers = {"curves": curves, "domains": domains}
    if findings.is_adapted_once:
        del drawers["curves"]
    if not findings.snapshots:  # The user's own loaders.
        del drawers["domains"]
    elif findings.schema.task.is_classification:
        drawers["class_shares"] = class_shares
        if findings.target_labels is not None:
            drawers["confusion"] = confusion
    else:
        drawers["predicted_values"] = predicted_values
    paths = {name: folder / f"{name}.png" for name in drawers}
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, draw in drawers.items():
            with replacing(paths[name]) as path:
                draw(findings).savefig(path, format="png", dpi=90)
    return paths


def curves(findings: Findings) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    titles = {"train/": "Loss terms, unweighted", "val/": "Validation scores"}
    for axes, (prefix, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for name, pairs in findings.history.items():
            if name.startswith(prefix) and "mean_class" not in name:
                style = {"marker": ".", "linestyle": "--" if "target_" in name else "-"}
                label = name.removeprefix(prefix)
                axes.plot(*np.array(pairs).T, label=label, **(style if prefix == "val/" else {}))
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(fontsize="small")
    return figure


def domains(findings: Findings) -> Figure:
    """t-SNE of the bottleneck's features, coloured by domain and by class."""
    stages = findings.snapshots
    figure = Figure(figsize=(4.6 * len(stages) + 1.6, 8.4), layout="constrained")
    grid = figure.subplots(2, len(stages), squeeze=False)
    classes = findings.schema.outputs if findings.schema.task.is_classification else []
    count = len(classes)
    palette = colormaps["tab10" if count <= 10 else "turbo"].resampled(max(count, 10))
    values = findings.source_labels if classes else findings.source_labels[:, 0]
    for (top, bottom), (stage, snapshot) in zip(grid.T, stages.items(), strict=True):
        points, labels = _in_two_dimensions(snapshot["features"]), snapshot["labels"]
        for name, colour, marker in (("source", _SOURCE, "o"), ("target", _TARGET, "^")):
            rows = snapshot["is_target"] == (name == "target")
            style: dict[str, Any] = {"s": 16, "marker": marker, "alpha": 0.7, "linewidths": 0}
            top.scatter(*points[rows].T, color=colour, label=name, **style)
            if classes:
                bottom.scatter(*points[rows].T, color=palette(labels[rows].astype(int)), **style)
            else:
                limits = {"vmin": values.min(), "vmax": values.max()}
                dots = bottom.scatter(*points[rows].T, c=labels[rows, 0], **limits, **style)
        title = f"{stage.capitalize()} adaptation" if len(stages) > 1 else "After training"
        top.set(title=f"{title}, by domain", xticks=[], yticks=[])
        bottom.set(title="By label (source true, target predicted)", xticks=[], yticks=[])
    top.legend(loc="upper left", bbox_to_anchor=(1, 1))
    if not classes:
        figure.colorbar(dots, ax=bottom, label=findings.schema.outputs[0])
    elif count <= 20:
        keys = [Line2D([], [], marker="o", linestyle="", color=palette(i)) for i in range(count)]
        bottom.legend(keys, _short(classes), loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def class_shares(findings: Findings) -> Figure:
    source, target = findings.shares(findings.source_labels), findings.shares(findings.predictions)
    shown = np.sort(np.argsort(-np.abs(source - target))[:_MOST_NAMES])
    figure = Figure(figsize=(max(6, 0.28 * len(shown) + 1), 4.2), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(shown))
    axes.bar(places - 0.2, 100 * source[shown], 0.4, color=_SOURCE, label="source, true")
    axes.bar(places + 0.2, 100 * target[shown], 0.4, color=_TARGET, label="target, predicted")
    axes.set_xticks(places, _short([findings.schema.outputs[i] for i in shown]), rotation=90)
    title = "Class shares" + (", where they differ most" if len(shown) < len(source) else "")
    axes.set(title=title, ylabel="%")
    axes.margins(y=0.2)
    axes.legend(ncols=2, loc="upper center")
    return figure


def confusion(findings: Findings) -> Figure:
    assert findings.target_labels is not None
    names, truth = findings.schema.outputs, findings.target_labels
    known = (truth >= 0) & (truth < len(names)) & (findings.predictions >= 0)
    counts = np.zeros((len(names), len(names)))
    np.add.at(counts, (truth[known], findings.predictions[known].astype(int)), 1)
    side = min(max(5, 0.2 * len(names) + 2), 14)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of true class")
    if len(names) <= _MOST_NAMES:
        axes.set_xticks(range(len(names)), _short(names), rotation=90)
        axes.set_yticks(range(len(names)), _short(names))
    axes.set(title="Confusion on the target", xlabel="predicted", ylabel="true")
    return figure


def predicted_values(findings: Findings) -> Figure:
    """Of a regression's first output."""
    name = findings.schema.outputs[0]
    predicted = findings.predictions
    truth = findings.target_labels
    figure = Figure(figsize=(5.5 if truth is None else 10, 4.2), layout="constrained")
    axes = figure.subplots(1, 1 if truth is None else 2, squeeze=False)[0]
    samples = [findings.source_labels[:, 0], predicted[np.isfinite(predicted[:, 0]), 0]]
    legend = ["source, true", "target, predicted"]
    axes[0].hist(samples, 20, density=True, color=[_SOURCE, _TARGET], label=legend)
    axes[0].set(title="Distribution", xlabel=name, ylabel="density")
    axes[0].legend()
    if truth is not None:
        axes[1].scatter(truth[:, 0], predicted[:, 0], s=10, alpha=0.3, color=_TARGET)
        axes[1].axline((np.nanmean(truth[:, 0]),) * 2, slope=1, color="grey", linewidth=1)
        axes[1].set(title="On the target", xlabel=f"true {name}", ylabel="predicted")
    return figure


def _in_two_dimensions(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE

    features = np.nan_to_num(features)
    if len(features) < 16 or features.shape[1] < 2 or not np.ptp(features, axis=0).any():
        return np.pad(features, ((0, 0), (0, 1)))[:, :2]
    perplexity = min(30, len(features) / 4)
    return TSNE(perplexity=perplexity, max_iter=400, angle=0.8, random_state=0).fit_transform(
        features
    )


def _short(names: list[str]) -> list[str]:
    return [name if len(name) <= 20 else name[:19] + "…" for name in names]
