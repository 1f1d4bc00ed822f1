"""What a finished fit shows, and the signs of trouble that need no target labels."""

from dataclasses import dataclass, field

import numpy as np

from ckb_lightning.schema import Schema


@dataclass
class Findings:
    """Class arrays hold indices, with -1 for none. Regression arrays hold (n, k) values.

    Attributes:
        schema: The model's classes or outputs.
        scores: The final scores, by their logged names.
        history: The (step, value) pairs of each logged name.
        predictions: For each target row.
        confidence: For each target row, in classification.
        source_labels: Of the source's training rows.
        target_labels: For each target row, if it has labels.
        snapshots: A sample of both domains "before" and "after" adaptation: its ``features``,
            ``labels`` (true for the source, predicted for the target) and ``is_target``.
        strange: Target rows that fit no class of the source, perhaps of a sample.
        positive: The index of the class to find, if there is one.
        chances: Its probability for each target row.
    """

    schema: Schema
    scores: dict[str, float]
    history: dict[str, list[list[float]]]
    predictions: np.ndarray
    confidence: np.ndarray | None
    source_labels: np.ndarray
    target_labels: np.ndarray | None
    snapshots: dict[str, dict[str, np.ndarray]]
    strange: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    positive: int | None = None
    chances: np.ndarray | None = None

    def shares(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels[labels >= 0].astype(int), minlength=len(self.schema.outputs))
        return counts / max(counts.sum(), 1)


def warning_signs(findings: Findings) -> list[str]:
    if findings.schema.task == "regression":
        return _regression_signs(findings)
    signs, names = [], findings.schema.outputs
    known = findings.predictions[~np.isin(findings.predictions, findings.schema.foreign)]
    source, target = findings.shares(findings.source_labels), findings.shares(known)
    if findings.chances is not None and len(names) == 2:  # A rare class may never be the likelier.
        share = float(np.nanmean(findings.chances))
        target = np.array([1 - share, share] if findings.positive else [share, 1 - share])
    top = int(target.argmax())
    # Sampling alone moves the shares of a small target by about this much.
    noise = 0.4 * np.sqrt(source * (1 - source) / len(findings.predictions)).sum()
    if target[top] > max(0.9, (1 + source[top]) / 2):
        signs.append(
            f"Possible collapse: {target[top]:.0%} of the target is predicted as '{names[top]}'. "
            "Unless that is true, lower --model.alignment_weight or the learning rate."
        )
    elif (moved := np.abs(source - target).sum() / 2) > 0.2 + noise and source.any():
        most = int(np.abs(source - target).argmax())
        signs.append(
            f"The target's predicted class shares are far from the source's ({moved:.0%} of the "
            f"mass; '{names[most]}' goes from {source[most]:.0%} to {target[most]:.0%}). If that "
            "is real, avoid methods that assume equal shares (ckb_mmd, mcc). If not, classes "
            "are being confused."
        )
    accuracies = [value for _, value in findings.history.get("val/source_accuracy", [])]
    if accuracies and accuracies[-1] < max(accuracies) - 0.05:
        signs.append(
            f"Source accuracy fell from {max(accuracies):.1%} to {accuracies[-1]:.1%}. Lower "
            "--model.alignment_weight, and compare with method/source_only."
        )
    return signs


def _regression_signs(findings: Findings) -> list[str]:
    signs = []
    if (np.nanstd(findings.predictions, 0) < 0.05 * findings.source_labels.std(0)).any():
        signs.append(
            "Possible collapse: the target's predictions are nearly constant. Lower "
            "--model.alignment_weight or the learning rate."
        )
    errors = [value for _, value in findings.history.get("val/source_mae", [])]
    if errors and errors[-1] > 1.25 * min(errors):
        signs.append(
            f"The source's error rose from {min(errors):.3g} to {errors[-1]:.3g}. Lower "
            "--model.alignment_weight, and compare with method/source_only."
        )
    return signs
