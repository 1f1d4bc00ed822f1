"""Two models on one target: where they disagree, and which is better."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.labels import class_key

#: Two values differ if they are further apart than this share of the labels' deviation.
_DIFFERENT = 0.1


class Pair(NamedTuple):
    """The target's ``rows``, and for each what both models say, in the first one's terms."""

    rows: np.ndarray
    ours: np.ndarray
    theirs: np.ndarray
    differ: np.ndarray
    unseen: np.ndarray


def paired(predictor: Predictor, other: Predictor, data: DomainPair) -> Pair:
    """Each reads the target in its own way, as their columns or backbones may differ."""
    names, own = ([class_key(name) for name in model.classes] for model in (predictor, other))
    shared = set(names) & set(own) if predictor.is_classifier else names == own
    if other.schema.task != predictor.schema.task or not shared:
        raise InputError("The two models predict different things. Give two for the same label.")
    settings = {name: value for name, value in data.settings.items() if not name.startswith("_")}
    settings.update(source=None, target=data.target, target_labels=None)
    second = DomainPair(**settings)
    other.to(predictor.network.head.weight.device).attach(second)
    (rows, ours), (found, theirs) = _predictions(predictor, data), _predictions(other, second)
    rows, first, last = np.intersect1d(rows, found, return_indices=True)
    ours, theirs = ours[first], theirs[last]
    if predictor.is_classifier:
        theirs = np.array([names.index(x) if x in names else -2 for x in own])[theirs]
        differ = ours != theirs
    else:
        differ = (
            np.abs(ours - theirs) > _DIFFERENT * np.array(predictor.schema.label_std or 1)
        ).any(1)
    unseen = ~np.isin(rows, [*data.trained_rows(), *second.trained_rows()])
    return Pair(rows, ours, theirs, differ, unseen)


def against(predictor: Predictor, other: Predictor, data: DomainPair) -> dict[str, Any]:
    """How many predictions changed, and with labels the ``difference`` in the ``score``.

    Two classifiers score the same wherever they agree, so only the other rows need labels. The
    interval is Clopper and Pearson's on those, with a row that both get wrong as half a win.
    """
    pair, classes = paired(predictor, other, data), predictor.is_classifier
    found: dict[str, Any] = {"rows": len(pair.rows), "changed": int(pair.differ.sum())}
    given, unseen = data.answers(), data.unseen_answers()
    labels = data.split("test").labels if unseen is None else unseen.labels
    if labels is None or not pair.differ.any():
        return found
    hard = [row for row, how in given.chosen.items() if how == "suggested"] if given else []
    used = is_labelled(labels)[pair.rows] & pair.unseen & ~np.isin(pair.rows, hard)
    used &= pair.differ if classes else True
    if (count := int(used.sum())) < 2:
        return found
    truth, ours, theirs = labels.numpy()[pair.rows[used]], pair.ours[used], pair.theirs[used]
    if classes:
        wins = (count + (ours == truth).sum() - (theirs == truth).sum()) / 2
        low = stats.beta.ppf(0.025, wins, count - wins + 1) if wins else 0
        high = stats.beta.ppf(0.975, wins + 1, count - wins) if wins < count else 1
        ends = (2 * np.array([wins / count, low, high]) - 1) * pair.differ[pair.unseen].mean()
    else:
        gaps = (np.abs(ours - truth) - np.abs(theirs - truth)).mean(1)
        ends = np.array([gaps.mean(), *stats.ttest_1samp(gaps, 0).confidence_interval()])
    found |= {"score": "accuracy" if classes else "mae", "labelled": count}
    return found | dict(zip(("difference", "low", "high"), ends.tolist(), strict=True))


def _predictions(predictor: Predictor, data: DomainPair) -> tuple[np.ndarray, np.ndarray]:
    """Return the readable rows of the target, and the class or the values of each."""
    split = data.split("test")
    batches = (predictor.decode(batch.scores) for batch in predictor.batches_of(split))
    return split.indices, np.concatenate([batch.predictions.cpu().numpy() for batch in batches])
