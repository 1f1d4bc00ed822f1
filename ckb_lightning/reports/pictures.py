"""The PNG pictures of a finished fit, which its page embeds and Weights & Biases receives.

They are drawn from the fit's ``Findings``: its logged history, its predictions of the target, any
labels that the target's file holds, and *snapshots*, which are the model's features of a sample of
both domains. After a fit with no training loop, the snapshot "before" has the backbone's embeddings
instead. No picture uses pyplot, so the user's own figures are left alone.
"""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox
from PIL import Image

from ckb_lightning.reports.findings import Findings
from ckb_lightning.storage.files import atomic_write

_SOURCE_COLOUR = "#0072b2"
_TARGET_COLOUR = "#e69f00"
#: The resolution of the files, in dots per inch.
_DPI = 90
#: A panel is cut out with this many pixels around it.
_PANEL_MARGIN = 3

#: An axis names at most this many classes.
_MAX_CLASSES_ON_AXIS = 70
#: With more classes than this, the picture of the domains has no legend for them.
_MAX_CLASSES_IN_LEGEND = 20
#: A class's name is cut to this many characters.
_MAX_NAME_LENGTH = 20
#: The palette "tab10" has this many colours. More classes get theirs from a continuous scale.
_DISTINCT_COLOURS = 10
#: The width of a bar, where a class has the width 1.
_BAR_WIDTH = 0.4
#: The number of bins in the histogram of a regression's values.
_HISTOGRAM_BINS = 20

#: With fewer rows than this, the first two features are plotted in place of t-SNE.
_MIN_TSNE_ROWS = 16
#: The perplexity of t-SNE is at most this, which is scikit-learn's default.
_MAX_PERPLEXITY = 30
#: The perplexity is also at most the number of rows divided by this.
_ROWS_PER_PERPLEXITY = 4
#: The number of iterations of t-SNE.
_TSNE_ITERATIONS = 400
#: The angle of t-SNE's Barnes-Hut approximation. A larger one is faster and less exact.
_TSNE_ANGLE = 0.8


class SavedPicture(NamedTuple):
    """A picture's file, and each of its plots as a PNG of its own, which suits a narrow page."""

    path: Path
    panels: list[bytes]


def save_pictures(findings: Findings, folder: Path) -> dict[str, SavedPicture]:
    """Save each picture that applies to a fit as ``<name>.png``, and return them by name."""
    pictures = {}
    # Names of classes are the user's. They may hold "$", or letters that the font lacks.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, plot in _choose_plots(findings).items():
            figure = plot(findings)
            figure.set_dpi(_DPI)
            path = folder / f"{name}.png"
            with atomic_write(path) as temporary:
                figure.savefig(temporary, format="png", dpi=_DPI, bbox_inches=figure.bbox_inches)
            pictures[name] = SavedPicture(path, _cut_into_panels(figure, path))
    return pictures


def _cut_into_panels(figure: Figure, path: Path) -> list[bytes]:
    """Return each plot of a saved figure as a PNG, with its labels and any legend or colour bar."""
    colour_bars = {
        axes: [mark.colorbar.ax for mark in (*axes.images, *axes.collections) if mark.colorbar]
        for axes in figure.axes
    }
    plots = [axes for axes in figure.axes if not any(axes in bars for bars in colour_bars.values())]

    panels = []
    with Image.open(path) as image:
        for axes in plots:
            boxes = [box for part in (axes, *colour_bars[axes]) if (box := part.get_tightbbox())]
            left, bottom, right, top = Bbox.union(boxes).padded(_PANEL_MARGIN).extents
            panel = image.crop((left, image.height - top, right, image.height - bottom))
            buffer = io.BytesIO()
            panel.save(buffer, "PNG")
            panels.append(buffer.getvalue())
    return panels


def _choose_plots(findings: Findings) -> dict[str, Callable[[Findings], Figure]]:
    plots: dict[str, Callable[[Findings], Figure]] = {}
    has_training_loop = not findings.record.is_one_pass
    if has_training_loop:
        plots["curves"] = _plot_curves
    if not findings.snapshots:  # The user's own loaders fed the fit, and nothing was predicted.
        return plots

    plots["domains"] = _plot_domains
    if findings.schema.task.is_classification:
        plots["class_shares"] = _plot_class_shares
        if findings.own_target_labels is not None:
            plots["confusion"] = _plot_confusion
    else:
        plots["predicted_values"] = _plot_predicted_values
    return plots


def _plot_curves(findings: Findings) -> Figure:
    """Plot the loss terms and the validation scores over the steps of training."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2)

    for name, points in findings.record.history.items():
        # Each name has [step, value] pairs. "train/" names are losses, and "val/" names metrics.
        if "mean_class" in name:  # The accuracy that is averaged over the classes gets no curve.
            continue
        if name.startswith("train/"):
            steps, values = np.array(points).T
            loss_axes.plot(steps, values, label=name.removeprefix("train/"))
        elif name.startswith("val/"):
            steps, values = np.array(points).T
            label = name.removeprefix("val/")
            is_score_on_target = "target_" in name
            linestyle = "--" if is_score_on_target else "-"
            score_axes.plot(steps, values, label=label, marker=".", linestyle=linestyle)

    loss_axes.set(title="Loss terms, unweighted", xlabel="step")
    score_axes.set(title="Validation scores", xlabel="step")
    for axes in (loss_axes, score_axes):
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(fontsize="small")
    return figure


def _plot_domains(findings: Findings) -> Figure:
    """Plot the model's features of both domains by t-SNE.

    There is a column for the snapshot "after" adapting, and one for any from "before". The top row
    is coloured by domain, and the bottom row by label.
    """
    snapshots = findings.snapshots
    figure = Figure(figsize=(4.6 * len(snapshots) + 1.6, 8.4), layout="constrained")
    top_row, bottom_row = figure.subplots(2, len(snapshots), squeeze=False)

    label_colours: _ClassColours | _ValueColours
    if findings.schema.task.is_classification:
        label_colours = _ClassColours(findings.schema.outputs)
    else:
        label_colours = _ValueColours(findings.schema.outputs[0], findings.source_labels[:, 0])

    for column, (stage, snapshot) in enumerate(snapshots.items()):
        domain_axes = top_row[column]
        label_axes = bottom_row[column]
        points = _in_two_dimensions(snapshot.features)
        domains = [
            ("source", ~snapshot.is_target, _SOURCE_COLOUR, "o"),
            ("target", snapshot.is_target, _TARGET_COLOUR, "^"),
        ]
        for name, is_member, colour, marker in domains:
            _scatter(domain_axes, points[is_member], marker, color=colour, label=name)
            label_colours.scatter(label_axes, points[is_member], marker, snapshot.labels[is_member])

        title = "The fitted model"
        if stage == "before":
            title = "What the model is given" if findings.record.is_one_pass else "Before adapting"
        domain_axes.set(title=f"{title}, by domain", xticks=[], yticks=[])
        label_axes.set(title="By label (source true, target predicted)", xticks=[], yticks=[])

    top_row[-1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    label_colours.add_key(bottom_row[-1])
    return figure


def _plot_class_shares(findings: Findings) -> Figure:
    """Plot each class's share of the source's labels beside its share of the predictions."""
    class_names = findings.schema.outputs
    source_shares = _class_shares(findings.source_labels, len(class_names))
    target_shares = _class_shares(findings.predictions, len(class_names))

    differences = np.abs(source_shares - target_shares)
    # The classes that differ most are shown, in the model's order.
    shown_classes = np.sort(np.argsort(-differences)[:_MAX_CLASSES_ON_AXIS])
    title = "Class shares"
    if len(shown_classes) < len(source_shares):
        title += ", where they differ most"

    height = max(2.6, 0.26 * len(shown_classes) + 1.4)
    figure = Figure(figsize=(5, height), layout="constrained")
    axes = figure.subplots()
    ticks = np.arange(len(shown_classes))
    bars = [
        ("source, true", source_shares, _SOURCE_COLOUR, -_BAR_WIDTH / 2),
        ("target, predicted", target_shares, _TARGET_COLOUR, _BAR_WIDTH / 2),
    ]
    for label, shares, colour, offset in bars:
        percentages = 100 * shares[shown_classes]
        axes.barh(ticks + offset, percentages, _BAR_WIDTH, color=colour, label=label)

    axes.set_yticks(ticks, [_shorten(class_names[index]) for index in shown_classes])
    axes.set(xlabel=f"{title}, %", ylim=(len(ticks) - 0.5, -0.5))
    axes.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def _plot_confusion(findings: Findings) -> Figure:
    """Plot the confusion matrix of a labelled target, in percent of each true class."""
    assert findings.own_target_labels is not None
    class_names = findings.schema.outputs
    class_count = len(class_names)
    counts = _confusion_counts(findings.own_target_labels, findings.predictions, class_count)
    percentages = 100 * counts / counts.sum(1, keepdims=True).clip(1)

    side = min(max(5, 0.2 * class_count + 2), 14)
    figure = Figure(figsize=(side + 1, side), layout="constrained")  # An inch for the colour bar.
    axes = figure.subplots()
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, label="% of true class")

    if class_count <= _MAX_CLASSES_ON_AXIS:
        tick_labels = [_shorten(name) for name in class_names]
        axes.set_xticks(range(class_count), tick_labels, rotation=90)
        axes.set_yticks(range(class_count), tick_labels)
    axes.set(title="Confusion on the target", xlabel="predicted", ylabel="true")
    return figure


def _plot_predicted_values(findings: Findings) -> Figure:
    """Plot the distribution of a regression's first output, and with labels its errors too."""
    name = findings.schema.outputs[0]
    predictions = findings.predictions[:, 0]

    if findings.own_target_labels is None:
        figure = Figure(figsize=(5.5, 4.2), layout="constrained")
        histogram_axes = figure.subplots()
    else:
        figure = Figure(figsize=(10, 4.2), layout="constrained")
        histogram_axes, scatter_axes = figure.subplots(1, 2)
        labels = findings.own_target_labels[:, 0]
        _plot_against_labels(scatter_axes, predictions, labels, name)

    histogram_axes.hist(
        [findings.source_labels[:, 0], predictions[np.isfinite(predictions)]],
        _HISTOGRAM_BINS,
        density=True,
        color=[_SOURCE_COLOUR, _TARGET_COLOUR],
        label=["source, true", "target, predicted"],
    )
    histogram_axes.set(title="Distribution", xlabel=name, ylabel="density")
    histogram_axes.legend()
    return figure


def _plot_against_labels(
    axes: Axes, predictions: np.ndarray, labels: np.ndarray, output_name: str
) -> None:
    """Scatter predicted values over true ones, with the diagonal on which they would be equal."""
    axes.scatter(labels, predictions, s=10, alpha=0.3, color=_TARGET_COLOUR)
    mean_label = np.nanmean(labels)  # The axes stretch to the line's point, so it is among these.
    axes.axline((mean_label, mean_label), slope=1, color="grey", linewidth=1)
    axes.set(title="On the target", xlabel=f"true {output_name}", ylabel="predicted")


class _ClassColours:
    """Colours points by their class, and explains the colours in a legend."""

    def __init__(self, class_names: list[str]) -> None:
        self._class_names = class_names
        self._palette: Colormap
        if len(class_names) <= _DISTINCT_COLOURS:
            self._palette = colormaps["tab10"].resampled(_DISTINCT_COLOURS)
        else:
            self._palette = colormaps["turbo"].resampled(len(class_names))

    def scatter(self, axes: Axes, points: np.ndarray, marker: str, labels: np.ndarray) -> None:
        _scatter(axes, points, marker, color=self._palette(labels.astype(int)))

    def add_key(self, axes: Axes) -> None:
        if len(self._class_names) > _MAX_CLASSES_IN_LEGEND:
            return

        handles = []
        for index in range(len(self._class_names)):
            handles.append(Line2D([], [], marker="o", linestyle="", color=self._palette(index)))
        names = [_shorten(name) for name in self._class_names]
        axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1))


class _ValueColours:
    """Colours points by a regression's first output, on a scale that spans the source's values."""

    def __init__(self, output_name: str, source_values: np.ndarray) -> None:
        self._output_name = output_name
        self._lowest = source_values.min()
        self._highest = source_values.max()

    def scatter(self, axes: Axes, points: np.ndarray, marker: str, labels: np.ndarray) -> None:
        _scatter(axes, points, marker, c=labels[:, 0], vmin=self._lowest, vmax=self._highest)

    def add_key(self, axes: Axes) -> None:
        last_scatter = axes.collections[-1]  # Any would do, as they all have the same scale.
        axes.figure.colorbar(last_scatter, ax=axes, label=self._output_name)


def _scatter(axes: Axes, points: np.ndarray, marker: str, **style: Any) -> None:
    """Draw points (rows, 2) as small dots. ``style`` has further arguments of ``Axes.scatter``."""
    axes.scatter(points[:, 0], points[:, 1], s=16, marker=marker, alpha=0.7, linewidths=0, **style)


def _in_two_dimensions(features: np.ndarray) -> np.ndarray:
    """Return a point (rows, 2) for each row of features, by t-SNE where that can run."""
    from sklearn.manifold import TSNE

    features = np.nan_to_num(features)
    row_count, width = features.shape
    is_too_small = row_count < _MIN_TSNE_ROWS or width < 2
    if is_too_small or _are_rows_equal(features):
        with_zero_column = np.pad(features, ((0, 0), (0, 1)))  # A single feature needs a second.
        return with_zero_column[:, :2]

    perplexity = min(_MAX_PERPLEXITY, row_count / _ROWS_PER_PERPLEXITY)
    tsne = TSNE(perplexity=perplexity, max_iter=_TSNE_ITERATIONS, angle=_TSNE_ANGLE, random_state=0)
    return tsne.fit_transform(features)


def _are_rows_equal(features: np.ndarray) -> bool:
    return not np.ptp(features, axis=0).any()


def _class_shares(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's share of some class indices, of which -1 is not counted."""
    known_labels = labels[labels >= 0].astype(int)
    counts = np.bincount(known_labels, minlength=class_count)
    return counts / max(counts.sum(), 1)


def _confusion_counts(labels: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Count the rows by true and predicted class, if both are among the model's classes.

    The index -1 means no label or no prediction, and one beyond the last is a class that it lacks.
    """
    is_counted = (labels >= 0) & (labels < class_count) & (predictions >= 0)
    counts = np.zeros((class_count, class_count))
    np.add.at(counts, (labels[is_counted], predictions[is_counted].astype(int)), 1)
    return counts


def _shorten(name: str) -> str:
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    return name[: _MAX_NAME_LENGTH - 1] + "…"
