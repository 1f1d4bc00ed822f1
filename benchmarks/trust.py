"""Measure the estimate of accuracy, the warning of harm, and what a few target labels add.

Usage: python benchmarks/trust.py DATA [--tasks development other] [--seeds 0]

The recommended method labels a target with an ensemble of learners. Each learner votes with class
probabilities, and their weighted sum is the consensus. With no labels, the package estimates an
accuracy from the consensus's margin: the mean lead of a row's first class over its second. This
script works on the votes that panel.py also uses, and keeps them in the same --output.

A *case* is the votes on one task with one seed, and its ``target_labels`` are the true classes of
all the target's rows. A *family* is the data sets that are made from the same data. The learner
``source_only`` does not adapt, and ``ckb`` and ``mcc`` are two that do.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common.markdown import print_table
from common.shift_tasks import HARM_POINTS, load_task
from common.votes import Case, load_cases, parse_arguments
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.labelling import Problem
from ckb_lightning.labelling.estimate import (
    Estimate,
    estimate_accuracy,
    interval_half_width,
    margin_logit,
)
from ckb_lightning.labelling.target_labels import apply_target_labels, most_informative

#: The inverse strength of regularisation in the fit of the accuracy's line.
LINE_C = 100
#: Every interval is as wide as it would be for a target of this many rows.
INTERVAL_ROWS = 1000
#: A fitted interval is the narrowest that holds this fraction of the other families' accuracies.
INTERVAL_LEVEL = 0.9

#: The numbers of target labels to give.
LABEL_BUDGETS = (0, 10, 30, 100)
#: The rows to label are suggested from a random sample of at most this many target rows.
MAX_CANDIDATE_ROWS = 1000
#: In the baseline, a labelled target row counts as this many source rows.
TARGET_ROW_WEIGHT = 10
#: The most iterations that the baseline's logistic regression takes.
LOGISTIC_ITERATIONS = 1000


class AccuracyLine(NamedTuple):
    """The logit of the accuracy, as a line in the logit of the consensus's margin.

    The package keeps the line that this script prints in ``labelling/estimate.py``.
    """

    slope: float
    intercept: float

    def estimate(self, case: Case) -> float:
        """Return the accuracy that the line expects of a case's consensus, from 0 to 1."""
        return expit(self.slope * margin_logit(case.consensus()) + self.intercept)


def main() -> None:
    options = parse_arguments(__doc__, ["development", "other"])
    cases_by_list = load_cases(options)
    distinct_cases = one_case_per_task(cases_by_list)

    line = fit_accuracy_line(distinct_cases)
    print(f"Slope and intercept on all tasks: {line.slope:.2f}, {line.intercept:.2f}\n")
    print_estimates(cases_by_list, distinct_cases)
    print_warnings(distinct_cases)
    for list_name, cases in cases_by_list.items():
        print_gain_from_labels(options.data, list_name, cases)


def one_case_per_task(cases_by_list: dict[str, list[Case]]) -> list[Case]:
    """Return the last case of each task, so that none counts twice for its lists or its seeds."""
    cases_by_task = {}
    for cases in cases_by_list.values():
        for case in cases:
            cases_by_task[case.task] = case
    return list(cases_by_task.values())


# The estimate and the warning


def fit_accuracy_line(cases: list[Case]) -> AccuracyLine:
    """Fit the line by logistic regression of the consensus's accuracy on its margin's logit."""
    margins = [[margin_logit(case.consensus())] for case in cases]
    accuracies = np.array([case.accuracy(case.consensus()) / 100 for case in cases])

    # scikit-learn takes no fractional labels. So each case enters twice, as right and as wrong,
    # weighted by its accuracy and by its error rate.
    outcomes = np.repeat([1, 0], len(cases))
    weights = np.append(accuracies, 1 - accuracies)
    model = LogisticRegression(C=LINE_C).fit(margins + margins, outcomes, sample_weight=weights)
    return AccuracyLine(model.coef_.item(), model.intercept_.item())


def fit_half_width(line: AccuracyLine, cases: list[Case]) -> float:
    """Return how far an interval has to reach from a line's estimates to hold most accuracies."""
    errors = [abs(line.estimate(case) - case.accuracy(case.consensus()) / 100) for case in cases]
    return float(np.quantile(errors, INTERVAL_LEVEL))


def print_estimates(cases_by_list: dict[str, list[Case]], distinct_cases: list[Case]) -> None:
    """Print how well the accuracy of the consensus, and of three single learners, is estimated.

    The consensus is estimated by a line that was fitted without the case's family of data sets.
    The learners are estimated as the package does it, with its own line.
    """
    held_out_lines = {}
    held_out_half_widths = {}
    for family in {case.family for case in distinct_cases}:
        other_cases = [case for case in distinct_cases if case.family != family]
        held_out_lines[family] = fit_accuracy_line(other_cases)
        held_out_half_widths[family] = fit_half_width(held_out_lines[family], other_cases)

    cells_by_row = defaultdict(list)
    for cases in cases_by_list.values():
        estimates = [held_out_lines[case.family].estimate(case) for case in cases]
        accuracies = [case.accuracy(case.consensus()) for case in cases]
        cell = summarise_estimates(estimates, accuracies)
        cells_by_row["The consensus, with each set left out"].append(cell)

        half_widths = [held_out_half_widths[case.family] for case in cases]
        cell = summarise_estimates(estimates, accuracies, half_widths)
        cells_by_row["The same, with the interval fitted on the other sets"].append(cell)

        for learner in ("source_only", "ckb", "mcc"):
            estimates = [estimate_for(case, case.votes[learner]).accuracy for case in cases]
            accuracies = [case.accuracy(case.votes[learner]) for case in cases]
            cells_by_row[f"`{learner}`"].append(summarise_estimates(estimates, accuracies))

    rows = [[name, *cells] for name, cells in cells_by_row.items()]
    print_table(["Error, coverage, width", *cases_by_list], rows)


def summarise_estimates(
    estimates: list[float],
    accuracy_percentages: list[float],
    half_widths: list[float] | None = None,
) -> str:
    """Return a cell with the estimates' mean error, and their intervals' coverage and mean width.

    The estimates run from 0 to 1. The error and the width are shown in points. By default the
    intervals are the package's.
    """
    centres = np.array(estimates)
    accuracies = np.array(accuracy_percentages) / 100
    if half_widths is None:
        half_widths = [interval_half_width(centre, INTERVAL_ROWS) for centre in centres]
    low = np.clip(centres - half_widths, 0, 1)
    high = np.clip(centres + half_widths, 0, 1)

    error = np.abs(centres - accuracies).mean()
    is_covered = (low <= accuracies) & (accuracies <= high)
    width = (high - low).mean()
    return f"{100 * error:.1f}, {is_covered.mean():.0%}, {100 * width:.0f}"


def print_warnings(cases: list[Case]) -> None:
    """Print how often the package warns that adapting has done harm, rightly, and misses a harm.

    It warns if many predictions have changed, and the ensemble finds them worse than before.
    """
    rows = []
    for method in ("recommended", "ckb", "mcc"):
        is_warned = np.zeros(len(cases), dtype=bool)
        is_harmed = np.zeros(len(cases), dtype=bool)
        for index, case in enumerate(cases):
            probabilities = case.consensus() if method == "recommended" else case.votes[method]
            unadapted_accuracy = case.accuracy(case.votes["source_only"])
            is_warned[index] = estimate_for(case, probabilities).suggests_negative_transfer
            is_harmed[index] = case.accuracy(probabilities) < unadapted_accuracy - HARM_POINTS

        n_rightly = (is_warned & is_harmed).sum()
        n_missed = (is_harmed & ~is_warned).sum()
        rows.append([f"`{method}`", is_warned.sum(), n_rightly, n_missed])
    print_table([f"Of {len(cases)} tasks", "warned", "rightly", "missed"], rows)


def estimate_for(case: Case, probabilities: Tensor) -> Estimate:
    """Return the package's estimate of how accurate some predictions of a case's target are."""
    unadapted_classes = case.votes["source_only"].argmax(1)
    return estimate_accuracy(case.consensus(), unadapted_classes, probabilities.argmax(1))


# A few target labels


def print_gain_from_labels(data: Path, list_name: str, cases: list[Case]) -> None:
    """Print the mean accuracy of each way to use target labels, for each number of them."""
    results = [accuracies_with_labels(data, case) for case in cases]
    rows = []
    for method in results[0]:
        cells = []
        for budget in LABEL_BUDGETS:
            mean_accuracy = np.mean([result[method][budget] for result in results])
            cells.append(f"{100 * mean_accuracy:.1f}")
        rows.append([method, *cells])
    print_table([f"Labels, {list_name}", *map(str, LABEL_BUDGETS)], rows)


def accuracies_with_labels(data: Path, case: Case) -> dict[str, dict[int, float]]:
    """Return the accuracy on the unlabelled rows, from 0 to 1, by method and number of labels.

    The ensemble gets the labels of random rows or of those that it suggests, and logistic
    regression gets those of the suggested rows. A target gives at most half of its rows.
    """
    source, target = load_task(data, case.task)
    source_labels = torch.from_numpy(source.labels)
    target_inputs = torch.from_numpy(target.inputs)
    torch.manual_seed(0)
    problem = Problem(  # It holds both domains' vectors in the form that the ensemble takes.
        torch.from_numpy(source.inputs), one_hot(source_labels).float(), target_inputs
    )

    random_order = torch.randperm(target.n_rows)
    candidates = random_order[:MAX_CANDIDATE_ROWS]
    ranking = most_informative(
        target_inputs[candidates],
        case.consensus()[candidates],
        n_labelled=0,
        count=max(LABEL_BUDGETS),
    )
    suggested_order = candidates[ranking]

    accuracies: dict[str, dict[int, float]] = defaultdict(dict)
    for budget in LABEL_BUDGETS:
        n_labels = min(budget, target.n_rows // 2)
        random_rows = random_order[:n_labels]
        suggested_rows = suggested_order[:n_labels]
        accuracies["Random"][budget] = ensemble_accuracy(case, problem, random_rows)
        accuracies["Suggested"][budget] = ensemble_accuracy(case, problem, suggested_rows)
        accuracies["Logistic regression, on the suggested"][budget] = logistic_accuracy(
            case, problem, source_labels, suggested_rows
        )
    return accuracies


def ensemble_accuracy(case: Case, problem: Problem, labelled_rows: Tensor) -> float:
    """Return the consensus's accuracy on the other rows, once some rows' labels correct it."""
    if len(labelled_rows):
        probabilities = corrected_consensus(case, problem, labelled_rows)
    else:
        probabilities = case.consensus()

    is_correct = probabilities.argmax(1) == case.target_labels
    is_scored = unlabelled_mask(case, labelled_rows)
    return float(is_correct[is_scored].float().mean())


def corrected_consensus(case: Case, problem: Problem, labelled_rows: Tensor) -> Tensor:
    """Return the class probabilities that the package gives when it knows some rows' labels."""
    # The target may have classes past the source's last, for which no learner has a column.
    n_source_classes = problem.labels.shape[1]
    n_classes = max(n_source_classes, int(case.target_labels.max()) + 1)
    votes = {name: pad(vote, (0, n_classes - vote.shape[1])) for name, vote in case.votes.items()}

    given_labels = torch.full((len(case.target_labels), n_classes), torch.nan)
    given_labels[labelled_rows] = one_hot(case.target_labels[labelled_rows], n_classes).float()
    # This reweighs the learners by the labels, and spreads the remaining errors to similar rows.
    probabilities, _, _ = apply_target_labels(
        problem, votes, case.weights(), given_labels, CLASSIFICATION
    )
    return probabilities


def logistic_accuracy(
    case: Case, problem: Problem, source_labels: Tensor, labelled_rows: Tensor
) -> float:
    """Return the accuracy of logistic regression on the source and the labelled target rows.

    It sees the ensemble's principal components, with each domain centred on its own mean.
    """
    source, target = problem.reduced
    source = source - source.mean(0)
    target = target - target.mean(0)
    scale = source.std()

    inputs = torch.cat([source, target[labelled_rows]]) / scale
    labels = torch.cat([source_labels, case.target_labels[labelled_rows]])
    weights = [1] * len(source_labels) + [TARGET_ROW_WEIGHT] * len(labelled_rows)
    model = LogisticRegression(max_iter=LOGISTIC_ITERATIONS)
    model.fit(inputs, labels, sample_weight=weights)

    is_scored = unlabelled_mask(case, labelled_rows)
    return model.score(target[is_scored] / scale, case.target_labels[is_scored])


def unlabelled_mask(case: Case, labelled_rows: Tensor) -> Tensor:
    is_unlabelled = torch.ones(len(case.target_labels), dtype=torch.bool)
    is_unlabelled[labelled_rows] = False
    return is_unlabelled


if __name__ == "__main__":
    main()
