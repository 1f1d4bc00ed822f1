"""Fits the model that does not adapt. Held-out rows stop, weigh and calibrate its members."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor

from ckb_lightning.core.robust import originals, row_keys
from ckb_lightning.labelling.problem import principal_axes
from ckb_lightning.labelling.stack import Affine, Stack, Trees, linked

#: LightGBM's settings for each kind of trees. The last are extremely randomised, like a forest's.
TREES: dict[str, dict[str, Any]] = {
    "deep": {"learning_rate": 0.1, "max_depth": 10},
    "shallow": {"learning_rate": 0.06, "max_depth": 4, "feature_fraction": 0.5},
    "random": {
        "learning_rate": 0.08,
        "num_leaves": 16,
        "feature_fraction": 0.5,
        "extra_trees": True,
    },
}
#: The members' weights are drawn towards equal ones, as if by so many rows.
PULL = 10.0
#: The source's cells that it is fitted to, and the rows from which only the deep trees are grown.
MOST_CELLS, _MANY_ROWS = 2**26, 50_000
#: There are no trees if the outputs times the cells that a row uses are more than this.
_MOST_WORK = 1500

Folds = list[tuple[np.ndarray, np.ndarray]]
Member = tuple[Trees | Affine, Tensor]


@dataclass
class HeldOut:
    """What was said of source rows by models that had not seen them, (rows, outputs) each.

    Attributes:
        truth: The rows' one-hot labels, or their values.
        stacked: The stack's predictions.
        linear: Those of its linear model alone.
        classes: The outputs of the whole model that these columns stand for.
    """

    truth: Tensor
    stacked: Tensor
    linear: Tensor
    classes: Tensor | None = None


def fit_stack(
    rows: Tensor, labels: Tensor, classes: bool, seed: int
) -> tuple[Stack, HeldOut] | None:
    """``labels`` are one-hot, with a row of every class, or values. A tiny source gives None."""
    centre, spread = torch.zeros(labels.shape[1]), torch.ones(labels.shape[1])
    if not classes:
        centre, spread = labels.mean(0), labels.std(0).clamp_min(1e-12)
    scaled, count = (labels - centre) / spread, labels.shape[1]
    count = 1 if classes and count == 2 else count
    folds = _folds(rows, labels if classes else None, count, seed)
    if sum(len(unseen) for _, unseen in folds) < 20:
        return None
    held = np.concatenate([unseen for _, unseen in folds])
    members, truth = _linear(rows, scaled, classes, folds), scaled[held]
    linear, sample = members[-1][1], rows[:: len(rows) // 500 + 1]
    work = count * (sample != sample.median(0).values).sum(1).float().mean()
    solved = classes and loss(linear, truth, True) < 0.1 * loss(labels.mean(0), truth, True)
    if len(rows) >= 100 and work <= _MOST_WORK and not solved:
        for member in _boosted(rows, scaled, classes, folds, seed):
            members.append(member)
            if _weights([linear, member[1]], truth, classes, 1)[1] < 0.1:
                break  # Other kinds of trees would do no better.
    weights = _weights([said for _, said in members], truth, classes, PULL)
    kept = weights > 0.02
    members = [member for member, keep in zip(members, kept, strict=True) if keep]
    weights = weights[kept] / weights[kept].sum()
    stacked = torch.stack([said for _, said in members], 2) @ weights
    if classes:
        spread = spread * (power := _power(stacked.clamp_min(1e-7).log(), truth))
        stacked = (power * stacked.clamp_min(1e-7).log()).softmax(1)
    else:
        stacked, linear = stacked * spread + centre, linear * spread + centre
    stack = Stack([member for member, _ in members], weights, classes, spread.diag(), centre)
    return stack, HeldOut(labels[held], stacked, linear)


def loss(said: Tensor, truth: Tensor, classes: bool) -> Tensor:
    """The negative log-likelihood, but for a constant. Errors in values count as Laplace's."""
    if classes:
        return -(said * truth).sum(1).clamp_min(1e-6).log().sum()
    return len(truth) * ((said - truth).abs().mean(0) + 1e-9).log().sum()


def _folds(rows: Tensor, labels: Tensor | None, count: int, seed: int) -> Folds:
    """As many of four as it takes to judge by. Copies stay together, and each class in training."""
    first = originals(row_keys(rows.numpy()))
    groups = np.zeros(len(rows), int) if labels is None else labels.argmax(1).numpy()
    order = np.random.default_rng(seed).permutation(np.unique(first))
    order = order[np.argsort(groups[order], kind="stable")]
    turn, parts = np.zeros(len(rows), int), max(4, len(rows) // 10_000)
    turn[order] = np.arange(len(order)) % parts
    turn[first[np.unique(groups, return_index=True)[1]]] = -1
    rarest = len(rows) if labels is None else max(int(labels.sum(0).min()), 1)
    needed = max(3000 / count / len(rows), 200 / rarest * (count == 1)) * parts
    numbers = range(min(int(np.ceil(needed)), 4 if parts == 4 else 1))
    folds = [(np.flatnonzero(turn[first] != n), np.flatnonzero(turn[first] == n)) for n in numbers]
    return [fold for fold in folds if len(fold[1])]


def _linear(rows: Tensor, labels: Tensor, classes: bool, folds: Folds) -> list[Member]:
    """With the penalty that does best, and before it with one ten times as large."""
    sample = rows[:: len(rows) // 4000 + 1]
    centre, spread = sample.mean(0), float(sample.std(0).max()) or 1.0
    axes = None
    if rows.shape[1] > 256 and rows.shape[1] * labels.shape[1] > 2000:
        axes = principal_axes(sample - centre, 256)[0]
    answers = (labels.argmax(1) if classes else labels).numpy()
    rank = np.arange(len(rows)) % (len(rows) // _MANY_ROWS + 1)  # So many rows are enough.
    rank[np.unique(answers, return_index=True)[1] if classes else []] = 0

    def inputs(chosen: np.ndarray) -> np.ndarray:
        scaled = ((rows[chosen] - centre) / spread).clamp(-5, 5)
        return (scaled if axes is None else scaled @ axes).double().numpy()

    def path(chosen: np.ndarray) -> Iterator[Affine]:
        x, y = inputs(chosen[rank[chosen] == 0]), answers[chosen[rank[chosen] == 0]]
        model: Any = LogisticRegression(warm_start=True, tol=1e-3) if classes else Ridge()
        for strength in (0.01, 0.1, 1, 10, 100):
            model.set_params(**{"C": strength} if classes else {"alpha": 1 / strength}).fit(x, y)
            weight = torch.tensor(np.atleast_2d(model.coef_).T).float()
            bias = torch.tensor(model.intercept_).float().reshape(-1)
            yield Affine(centre, weight if axes is None else axes @ weight, bias, spread)

    truth, found = torch.cat([labels[unseen] for _, unseen in folds]), list[Tensor]()
    for models in zip(*(path(seen) for seen, _ in folds), strict=True):
        pairs = zip(models, folds, strict=True)
        said = linked(torch.cat([model(rows[unseen]) for model, (_, unseen) in pairs]), classes)
        if found and loss(said, truth, classes) > loss(found[-1], truth, classes) - 1:
            break
        found.append(said)
    refitted = zip(found, path(np.arange(len(rows))), strict=False)
    return [(model, said) for said, model in list(refitted)[-2:]]


def _lightgbm_threads() -> int:
    """On macOS, LightGBM and torch each load an OpenMP runtime, and threads in both crash."""
    return 1 if sys.platform == "darwin" else torch.get_num_threads()


def _boosted(
    rows: Tensor, labels: Tensor, classes: bool, folds: Folds, seed: int
) -> Iterator[Member]:
    import lightgbm

    large, count = len(rows) > _MANY_ROWS, labels.shape[1]
    threads = _lightgbm_threads()
    common: dict[str, Any] = {"objective": "binary" if classes else "regression"}
    if classes and count > 2:
        common = {"objective": "multiclass", "num_class": count}
    common |= {"seed": seed, "deterministic": True, "force_col_wise": True, "verbose": -1}
    common |= {"lambda_l2": 1, "num_threads": threads}
    width = rows.shape[1] * (count if count > 2 else 1)  # Wide rows get coarser, quicker trees.
    common |= {"max_bin": 31 if width > 200 else 127, "bin_construct_sample_cnt": _MANY_ROWS}
    common |= {"feature_fraction": min(max(200 / width, 0.2), 1)}
    answers = [labels.argmax(1)] if classes else labels.T.contiguous()
    tables = [lightgbm.Dataset(rows.numpy(), y.numpy(), params=common) for y in answers]
    for settings in [TREES["deep"] | {"learning_rate": 0.15}] if large else TREES.values():
        boosters, said, settings = [], [], common | settings
        settings["feature_fraction"] = min(settings["feature_fraction"], common["feature_fraction"])
        for table in tables:
            stop: Any = [lightgbm.early_stopping(20, verbose=False)]
            found: Any = lightgbm.cv(
                settings,
                table,
                150 if large else 400 // (1 + count // 5),
                folds=folds,
                callbacks=stop,
                return_cvbooster=True,
            )["cvbooster"]
            pairs = zip(found.boosters, folds, strict=True)
            parts = [
                booster.predict(rows[unseen].numpy(), raw_score=True, num_threads=threads)
                for booster, (_, unseen) in pairs
            ]
            said.append(torch.tensor(np.concatenate(parts)).float().view(sum(map(len, parts)), -1))
            rounds = int(1.1 * found.best_iteration) + 1
            whole = found.boosters[0] if large else lightgbm.train(settings, table, rounds)
            boosters.append(whole)
        yield Trees.of(boosters), linked(torch.cat(said, 1), classes)


@torch.enable_grad()
def _weights(said: list[Tensor], truth: Tensor, classes: bool, pull: float) -> Tensor:
    joined = torch.stack(said, 2).double()

    def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = (logits := torch.tensor(point, requires_grad=True)).softmax(0)
        total = loss(joined @ weights, truth, classes) - pull * logits.log_softmax(0).mean()
        return total.item(), torch.autograd.grad(total, logits)[0].numpy()

    best = minimize(cost, np.zeros(len(said)), jac=True, method="L-BFGS-B", tol=1e-7).x
    return torch.tensor(best).softmax(0).float()


def _power(logits: Tensor, truth: Tensor) -> float:
    """Temperature scaling. The factor stays 1 unless the rows clearly speak against that."""

    def cost(exponent: float) -> float:
        return float(loss((logits * 2**exponent).softmax(1), truth, True)) + 25 * abs(exponent)

    return float(2 ** minimize_scalar(cost, bounds=(-2, 2)).x)
