"""The ensemble's members. To add one, write its class and name it in ``default_panel``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize, one_hot

from ckb_lightning.labelling.clusters import Centres, Discriminant
from ckb_lightning.labelling.problem import Assumption, Learner, Problem, reduce

_PENALTIES = [10 ** (power / 2) for power in range(-6, 7)]


class Activations(NamedTuple):
    """One domain's batch in a ``Network``. The target's labels are its predictions."""

    features: Tensor
    scores: Tensor
    labels: Tensor


Penalty = Callable[[Activations, Activations], Tensor]


def default_panel(
    classes: bool = True, penalties: Mapping[str, Penalty] | None = None, steps: int = 400
) -> dict[str, Learner]:
    """The learners of ``method/recommended``, by name.

    Args:
        classes: Whether the labels are classes, and not values.
        penalties: Each trains a network of its own. By default CKB, and for classes MCC.
        steps: How long each network trains.
    """
    if penalties is None:
        penalties = {"ckb": _ckb, "mcc": _mcc} if classes else {"ckb": _ckb}
    panel: dict[str, Learner] = {"source_only": Network(None, steps, classes)}
    panel |= {name: Network(penalty, steps, classes) for name, penalty in penalties.items()}
    if not classes:
        return panel | {"boosting": Boosting(), "centred": CentredRidge()}
    return panel | {
        "linear": Linear(),
        "columns": Discriminant("columns"),
        "covariance": Discriminant("covariance"),
        "equal_shares": Centres("shift"),
        "absent_classes": Centres("absent classes"),
    }


@dataclass
class Linear:
    """Logistic regression, with the target's class shares found by expectation-maximisation.

    That is the adjustment of Saerens, Latinne and Decaestecker (2002).
    """

    assumes: Assumption = "no shift"

    def vote(self, problem: Problem) -> Tensor:
        from sklearn.linear_model import LogisticRegression

        centre = problem.rooted[0].mean(0)
        source, target = (normalize(x - centre) for x in problem.rooted)
        source, target = reduce(source, target, 128)
        model = LogisticRegression(C=10, max_iter=100).fit(source, problem.labels.argmax(1))
        found = plain = torch.tensor(model.predict_proba(target), dtype=torch.float32)
        for _ in range(50):
            found = normalize(plain * found.mean(0) / problem.shares, p=1)
        return found


@dataclass
class Boosting:
    """Gradient-boosted trees for values. They stay within the range of the source's labels."""

    assumes: Assumption = "no shift"

    def vote(self, problem: Problem) -> Tensor:
        from sklearn.ensemble import HistGradientBoostingRegressor

        source, target = problem.reduced
        trees = HistGradientBoostingRegressor(random_state=0)
        values = [trees.fit(source, column).predict(target) for column in problem.labels.T]
        return torch.stack([torch.tensor(column) for column in values], 1)


@dataclass
class CentredRidge:
    """Ridge regression, with each domain centred on its own mean."""

    assumes: Assumption = "offset"

    def vote(self, problem: Problem) -> Tensor:
        from sklearn.linear_model import RidgeCV

        source, target = ((x - x.mean(0)).double().numpy() for x in problem.reduced)
        model = RidgeCV(_PENALTIES).fit(source, problem.labels)
        return torch.tensor(model.predict(target)).reshape(len(target), -1)


@dataclass
class Network:
    """One layer of 256 with batch norm and tanh, trained as the ``features`` config trains it.

    Attributes:
        penalty: The adaptation loss. With none, the target plays no part in training.
        steps: Of 128 rows a domain. The penalty starts after a fifth of them.
        classes: Whether the labels are classes, and not values.
    """

    penalty: Penalty | None = None
    steps: int = 400
    classes: bool = True

    @property
    def assumes(self) -> Assumption:
        return "no shift" if self.penalty is None else "shift"

    def vote(self, problem: Problem) -> Tensor:
        source, target = problem.reduced
        model = self.fit(source, problem.labels, target)
        # The target's own batch statistics take out an offset, but would split a lone class.
        model.train(self.penalty is not None and not (self.classes and problem.single_class))
        scores = model(target).detach()
        return scores.softmax(1) if self.classes else scores

    @torch.enable_grad()
    def fit(self, source: Tensor, labels: Tensor, target: Tensor) -> nn.Module:
        body = nn.Sequential(nn.Linear(source.shape[1], 256), nn.BatchNorm1d(256), nn.Tanh())
        model = nn.Sequential(body, head := nn.Linear(256, labels.shape[1]))
        optimizer = torch.optim.Adam(model.parameters(), weight_decay=0.01, fused=True)
        for step in range(self.steps):
            optimizer.param_groups[0]["lr"] = 1e-3 * min(1, 2 * (1 - step / self.steps))
            rows = _batch(len(source))
            features = body(source[rows])
            known = Activations(features, head(features), labels[rows])
            loss = (cross_entropy if self.classes else mse_loss)(known.scores, known.labels)
            if self.penalty is not None and step >= self.steps // 5:
                scores = head(features := body(target[_batch(len(target))]))
                guesses = scores.detach()
                if self.classes:
                    guesses = one_hot(guesses.argmax(1), labels.shape[1]).float()
                loss = loss + self.penalty(known, Activations(features, scores, guesses))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return model.eval()


def source_error(problem: Problem) -> Tensor:
    """Each value's squared error on new source rows, by ridge regression left one row out."""
    from sklearn.linear_model import RidgeCV

    model = RidgeCV(_PENALTIES, alpha_per_target=True)
    model.fit(problem.reduced[0].double(), problem.labels.double())
    return -torch.tensor(model.best_score_, dtype=torch.float32).reshape(-1)


def _batch(size: int) -> Tensor:
    return torch.randperm(max(size, 128))[:128] % size


def _ckb(source: Activations, target: Activations) -> Tensor:
    # The distances load torch's compiler, which takes seconds. Predicting does without them.
    from ckb_lightning.functional import conditional_kernel_bures

    return conditional_kernel_bures(source.features, target.features, source.labels, target.labels)


def _mcc(source: Activations, target: Activations) -> Tensor:
    from ckb_lightning.functional import class_confusion

    return class_confusion(target.scores)
