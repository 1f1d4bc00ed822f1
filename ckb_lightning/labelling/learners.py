"""The interface of a learner, and the learners that fit a function to the source."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize, one_hot

from ckb_lightning.labelling.problem import Problem, reduce

Assumption = Literal["no shift", "shift", "absent classes", "offset"]
_PENALTIES = [10 ** (power / 2) for power in range(-6, 7)]


class Side(NamedTuple):
    """One domain's batch in a ``Network``. The target's labels are its predictions."""

    features: Tensor
    scores: Tensor
    labels: Tensor


Penalty = Callable[[Side, Side], Tensor]


class Learner(Protocol):
    """One opinion on the target. It may draw from torch's generator, which the panel seeds."""

    @property
    def assumes(self) -> Assumption:
        """What it takes the target to be like. The panel weighs it by the evidence for that."""

    def vote(self, problem: Problem) -> Tensor:
        """Class probabilities or values for the target's rows, (m, k)."""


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
        decay: The weight decay.
    """

    penalty: Penalty | None = None
    steps: int = 400
    classes: bool = True
    decay: float = 0.01

    @property
    def assumes(self) -> Assumption:
        return "no shift" if self.penalty is None else "shift"

    def vote(self, problem: Problem) -> Tensor:
        source, target = problem.reduced
        model = self.fit(source, problem.labels, target)
        # The target's own batch statistics take out an offset, but would split a lone class.
        model.train(self.penalty is not None and not (self.classes and problem.narrow))
        scores = model(target).detach()
        return scores.softmax(1) if self.classes else scores

    @torch.enable_grad()
    def fit(self, source: Tensor, labels: Tensor, target: Tensor | None = None) -> nn.Module:
        body, head = model = small_network(source.shape[1], labels.shape[1])
        optimizer = torch.optim.Adam(model.parameters(), weight_decay=self.decay, fused=True)
        for step in range(self.steps):
            optimizer.param_groups[0]["lr"] = 1e-3 * min(1, 2 * (1 - step / self.steps))
            rows = _batch(len(source))
            features = body(source[rows])
            known = Side(features, head(features), labels[rows])
            loss = (cross_entropy if self.classes else mse_loss)(known.scores, known.labels)
            if self.penalty is not None and target is not None and step >= self.steps // 5:
                scores = head(features := body(target[_batch(len(target))]))
                guesses = scores.detach()
                if self.classes:
                    guesses = one_hot(guesses.argmax(1), labels.shape[1]).float()
                loss = loss + self.penalty(known, Side(features, scores, guesses))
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


def small_network(width: int, outputs: int) -> nn.Sequential:
    body = nn.Sequential(nn.Linear(width, 256), nn.BatchNorm1d(256), nn.Tanh())
    return nn.Sequential(body, nn.Linear(256, outputs))


def _batch(size: int) -> Tensor:
    return torch.randperm(max(size, 128))[:128] % size
