"""Scores of target predictions that need no labels. Each is at most 1; higher is better."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class BNM(Metric):
    """Batch nuclear norm (Cui et al., 2020): ‖P‖_* / √(n min(n, classes)).

    It is 1 for sure predictions spread evenly over the classes, so it assumes balanced classes.
    ``update`` takes probabilities (n, classes).
    """

    higher_is_better, is_differentiable, full_state_update = True, False, False
    products: Tensor
    count: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("products", torch.zeros(num_classes, num_classes), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, probabilities: Tensor) -> None:
        with torch.autocast(probabilities.device.type, enabled=False):
            self.products += probabilities.float().T @ probabilities.float()
        self.count += len(probabilities)

    def compute(self) -> Tensor:
        squares = torch.linalg.eigvalsh(self.products.cpu().double().nan_to_num())
        norm = squares.clamp_min(0).sqrt().sum().float().to(self.device)
        return norm / (self.count * self.count.clamp_max(len(squares))).sqrt()


class InformationMaximisation(Metric):
    """The entropy of the mean prediction minus the mean entropy, over log(classes).

    It is 0 when every prediction is the same, and assumes balanced classes.
    ``update`` takes probabilities (n, classes).
    """

    higher_is_better, is_differentiable, full_state_update = True, False, False
    shares: Tensor
    entropy: Tensor
    count: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("shares", torch.zeros(num_classes), "sum")
        self.add_state("entropy", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, probabilities: Tensor) -> None:
        self.shares += probabilities.float().sum(0)
        self.entropy += torch.special.entr(probabilities.float()).sum()
        self.count += len(probabilities)

    def compute(self) -> Tensor:
        spread = torch.special.entr(self.shares / self.count).sum()
        return (spread - self.entropy / self.count) / math.log(len(self.shares))


class ClassAMI(Metric):
    """Adjusted mutual information of predictions and k-means clusters (Musgrave et al., 2022).

    There are as many clusters as classes. It is 0 when every prediction is the same.
    ``update`` takes probabilities (n, classes) and features (n, d), and keeps them.
    """

    higher_is_better, is_differentiable, full_state_update = True, False, False
    rows: list[Tensor]

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self.add_state("rows", [], "cat")

    def update(self, probabilities: Tensor, features: Tensor) -> None:
        predicted = probabilities.argmax(1, keepdim=True)
        self.rows.append(torch.cat([predicted.float(), features.detach().float()], 1))

    def compute(self) -> Tensor:
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.metrics import adjusted_mutual_info_score

        rows = dim_zero_cat(self.rows).nan_to_num().cpu().numpy()
        rows = rows[np.lexsort(rows.T[:3])]  # The same clusters however ranks shared the rows.
        if len(np.unique(rows[:, 0])) < 2:
            return torch.zeros((), device=self.device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            means = KMeans(min(self.num_classes, len(rows)), n_init=1, max_iter=30, random_state=0)
            score = adjusted_mutual_info_score(rows[:, 0], means.fit_predict(rows[:, 1:]))
        return torch.tensor(score, dtype=torch.float32, device=self.device)
