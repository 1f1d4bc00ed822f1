"""Scores of a classifier's predictions that need no labels, as torchmetrics.

They serve to compare runs on a target that has no labels. Each is at most 1, and higher is better.
As in any ``torchmetrics.Metric``, ``update`` adds a batch, and ``compute`` scores all the rows so
far.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

#: ``ClassAMI`` stops k-means after this many iterations.
_MAX_K_MEANS_ITERATIONS = 30
#: ``ClassAMI`` sorts its rows by their first few columns: the prediction, and two features.
_SORT_COLUMNS = 3


class BNM(Metric):
    """The batch nuclear norm of the predictions, scaled to at most 1 (Cui et al., 2020).

    With $P$ the $n$ rows of probabilities, and $‖P‖_*$ the sum of its singular values:

    $$
    ‖P‖_* / √(n min(n, classes))
    $$

    The score is 1 for sure predictions that are spread evenly over the classes, so it assumes
    balanced classes. ``update`` takes probabilities (n, classes).

    Args:
        num_classes: The number of classes.
        kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> float(BNM(num_classes=4)(torch.eye(4)))
        1.0
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False

    #: Pᵀ P, whose eigenvalues are the squares of P's singular values.
    products: Tensor
    #: The number of rows so far.
    count: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("products", torch.zeros(num_classes, num_classes), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor) -> None:
        # Autocast would run the product in half precision.
        with torch.autocast(probabilities.device.type, enabled=False):
            self.products += probabilities.float().T @ probabilities.float()
        self.count += len(probabilities)

    def compute(self) -> Tensor:
        # Apple's GPUs have no float64, and the decomposition would raise on NaN.
        eigenvalues = torch.linalg.eigvalsh(self.products.cpu().double().nan_to_num())
        singular_values = eigenvalues.clamp_min(0).sqrt()
        nuclear_norm = singular_values.sum().float().to(self.device)
        max_rank = self.count.clamp_max(len(eigenvalues))
        return nuclear_norm / (self.count * max_rank).sqrt()


class InformationMaximisation(Metric):
    """The mutual information of inputs and predicted classes, scaled to at most 1.

    The score rewards predictions that are each sure, and that together use every class. With $H$
    the entropy and $p$ a row's probabilities:

    $$
    (H(mean(p)) - mean(H(p))) / log(classes)
    $$

    It is 0 when every prediction is the same, and assumes balanced classes. ``update`` takes
    probabilities (n, classes).

    Args:
        num_classes: The number of classes.
        kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> round(float(InformationMaximisation(num_classes=2)(torch.eye(2))), 4)
        1.0
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False

    #: The sum of each class's probabilities over the rows. It is not yet divided by ``count``.
    shares: Tensor
    #: The sum of the rows' entropies.
    entropy: Tensor
    #: The number of rows so far.
    count: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("shares", torch.zeros(num_classes), dist_reduce_fx="sum")
        self.add_state("entropy", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor) -> None:
        probabilities = probabilities.float()
        self.shares += probabilities.sum(0)
        self.entropy += torch.special.entr(probabilities).sum()
        self.count += len(probabilities)

    def compute(self) -> Tensor:
        mean_prediction = self.shares / self.count
        entropy_of_mean = torch.special.entr(mean_prediction).sum()
        mean_entropy = self.entropy / self.count
        return (entropy_of_mean - mean_entropy) / math.log(len(mean_prediction))


class ClassAMI(Metric):
    """The agreement of predicted classes with clusters of the features (Musgrave et al., 2022).

    k-means finds as many clusters as there are classes, and the score is their adjusted mutual
    information (AMI) with the predictions. It is 0 when every prediction is the same.

    ``update`` takes probabilities (n, classes) and features (n, d). It keeps the features, so the
    memory grows with the rows.

    Args:
        num_classes: The number of classes, and so of clusters.
        kwargs: Passed on to ``torchmetrics.Metric``.

    Example:
        >>> probabilities = torch.eye(2)[[0, 0, 1, 1]]
        >>> features = torch.tensor([[0.0], [0.1], [5.0], [5.1]])
        >>> float(ClassAMI(num_classes=2)(probabilities, features))
        1.0
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False

    #: The batches so far. Each row is a predicted class, followed by the features.
    rows: list[Tensor]

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.add_state("rows", [], dist_reduce_fx="cat")

    def update(self, probabilities: Tensor, features: Tensor) -> None:
        predictions = probabilities.argmax(1, keepdim=True)
        self.rows.append(torch.cat([predictions.float(), features.detach().float()], 1))

    def compute(self) -> Tensor:
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.metrics import adjusted_mutual_info_score

        rows = dim_zero_cat(self.rows).nan_to_num().cpu().numpy()
        # k-means depends on the rows' order, which varies with the number of processes unless they
        # are sorted. ``lexsort`` takes one key in each row, hence the transpose.
        rows = rows[np.lexsort(rows.T[:_SORT_COLUMNS])]
        predictions = rows[:, 0]
        features = rows[:, 1:]
        if len(np.unique(predictions)) < 2:
            return torch.zeros((), device=self.device)

        n_clusters = min(self.num_classes, len(rows))
        k_means = KMeans(n_clusters, n_init=1, max_iter=_MAX_K_MEANS_ITERATIONS, random_state=0)
        # scikit-learn warns if k-means finds too few distinct clusters, and if there are so many
        # classes for the rows that they look like a regression's values. The score stands anyway.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            clusters = k_means.fit_predict(features)
            score = adjusted_mutual_info_score(predictions, clusters)
        return torch.tensor(score, dtype=torch.float32, device=self.device)
