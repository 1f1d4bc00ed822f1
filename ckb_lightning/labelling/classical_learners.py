"""The learners that fit one classical model to the source, and apply it to the target.

A *learner* is one member of the ensemble that gives the target pseudo-labels. Its ``vote`` returns
class probabilities or values for the target's rows, and ``assumes`` says what it takes the shift to
be. ``problem.reduced`` is both domains about their joint mean, cut to 256 principal axes if they
are wider. ``problem.labels`` and ``problem.class_shares`` are the source's. Classes are one-hot.

scikit-learn is imported within each function, as predicting with a saved model does without it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ckb_lightning.labelling.problem import Assumption, Problem
from ckb_lightning.labelling.subspaces import class_moments, discriminant_projection, joint_pca

#: The logistic regression works on at most this many principal axes.
_LOGISTIC_AXES = 128
#: The logistic regression's inverse regularisation strength, for inputs that are unit vectors.
_LOGISTIC_C = 10
#: The steps of expectation-maximisation that estimate the target's class shares.
_EM_STEPS = 50
#: The ridge on the linear discriminant's covariance, as a multiple of the mean variance.
_DISCRIMINANT_RIDGE = 0.5
#: The penalties among which a ridge regression chooses: half decades from 0.001 to 1,000.
_RIDGE_PENALTIES = [10 ** (power / 2) for power in range(-6, 7)]


@dataclass
class LogisticLearner:
    """Logistic regression, adjusted to the target's class shares.

    The shares are found by expectation-maximisation (Saerens, Latinne and Decaestecker, 2002).
    """

    assumes: Assumption = "no shift"

    def vote(self, problem: Problem) -> Tensor:
        from sklearn.linear_model import LogisticRegression

        source, target = problem.power_normalised  # Each cell's signed square root.
        centre = source.mean(0)
        source = normalize(source - centre)
        target = normalize(target - centre)
        source, target = joint_pca(source, target, _LOGISTIC_AXES)

        model = LogisticRegression(C=_LOGISTIC_C, max_iter=100)
        model.fit(source, problem.labels.argmax(1))
        unadjusted = torch.tensor(model.predict_proba(target), dtype=torch.float32)

        # Each step estimates the target's shares, and reweighs the model's probabilities by them.
        probabilities = unadjusted
        for _ in range(_EM_STEPS):
            target_shares = probabilities.mean(0)
            probabilities = normalize(unadjusted * target_shares / problem.class_shares, p=1)
        return probabilities


@dataclass
class DiscriminantLearner:
    """Linear discriminant analysis, a quick substitute for the network that does not adapt."""

    assumes: Assumption = "no shift"

    def vote(self, problem: Problem) -> Tensor:
        source, target = problem.reduced
        means, covariance = class_moments(source, problem.labels)  # It is within the classes.
        # With a focus of 0, the projection only whitens the spread within the classes.
        whitening = discriminant_projection(covariance, means, focus=0, ridge=_DISCRIMINANT_RIDGE)
        distances = torch.cdist(target @ whitening, means @ whitening)
        log_posteriors = problem.class_shares.log() - distances.square() / 2
        return log_posteriors.softmax(1)


@dataclass
class BoostingLearner:
    """Gradient-boosted trees for values. Unlike a linear model, they do not extrapolate."""

    assumes: Assumption = "no shift"

    def vote(self, problem: Problem) -> Tensor:
        from sklearn.ensemble import HistGradientBoostingRegressor

        source, target = problem.reduced
        predictions = []
        for output_labels in problem.labels.T:
            trees = HistGradientBoostingRegressor(random_state=0).fit(source, output_labels)
            predictions.append(torch.tensor(trees.predict(target)))
        return torch.stack(predictions, 1)


@dataclass
class CentredRidgeLearner:
    """Ridge regression with each domain centred on its own mean, which takes out an offset."""

    assumes: Assumption = "offset"

    def vote(self, problem: Problem) -> Tensor:
        from sklearn.linear_model import RidgeCV

        source, target = problem.reduced
        source = (source - source.mean(0)).double()
        target = (target - target.mean(0)).double()
        model = RidgeCV(_RIDGE_PENALTIES).fit(source.numpy(), problem.labels)
        predictions = torch.tensor(model.predict(target.numpy()))
        return predictions.reshape(len(target), -1)  # A single output may come as a vector.


def source_squared_error(problem: Problem) -> Tensor:
    """Return a ridge regression's leave-one-out squared error on the source, (outputs,)."""
    from sklearn.linear_model import RidgeCV

    model = RidgeCV(_RIDGE_PENALTIES, alpha_per_target=True)
    model.fit(problem.reduced.source.double(), problem.labels.double())
    # scikit-learn reports the negated error, so that more is better.
    negative_errors = torch.tensor(model.best_score_, dtype=torch.float32)
    return -negative_errors.reshape(-1)
