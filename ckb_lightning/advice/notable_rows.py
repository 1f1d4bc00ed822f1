"""The target rows that a fit's report page shows: rows to label, doubtful rows and unusual rows.

The domain "target" holds the rows that a fit adapts to, and "test" those that it predicts and
scores. They are the same rows, unless a benchmark has a separate test set.

*Novel* rows were found to fit no class of the source. *Unusual* rows are simply those whose
embeddings, the backbone's outputs, lie furthest from its classes. *Doubtful* rows are those with
the lowest confidence.
"""

from typing import NamedTuple

import numpy as np

from ckb_lightning.advice.suggestions import informative_rows, random_rows
from ckb_lightning.core.defaults import DEFAULT_SUGGESTED_ROWS
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor

#: The kinds of data whose most unusual rows are shown. A table has its moved columns shown instead.
KINDS_WITH_UNUSUAL_ROWS = ("images", "texts", "signals")

#: The page's random sample has at most this many rows.
_RANDOM_ROWS = 50
#: The random sample also takes at most one in this many of the target's rows.
_TARGET_ROWS_PER_RANDOM_ROW = 3
#: The page shows at most this many novel, doubtful and unusual rows each.
_ROWS_PER_GALLERY = 12

#: Unusual rows are searched for in a sample of this many rows, if they are held as vectors.
_SEARCHED_VECTORS = 5000
#: The search takes this many rows if they are larger inputs, which must pass through the backbone.
_SEARCHED_LARGE_INPUTS = 300


class RowsToLabel(NamedTuple):
    """Three lists of row indices that the user can label. No row of a domain is in two of them.

    Attributes:
        suggested: The rows of the domain "target" whose labels should improve the model most.
        novel: Some rows of the domain "target" that fit no class of the source.
        random: A random sample of the domain "test", on which to measure the model.
    """

    suggested: list[int]
    novel: list[int]
    random: list[int]


def choose_rows_to_label(
    predictor: Predictor, data: DomainPair, novel_rows: np.ndarray
) -> RowsToLabel:
    """Choose the rows that the page asks labels for. The model was trained on none of them.

    Args:
        predictor: The fitted model.
        data: The target that it was fitted on.
        novel_rows: The indices of the target rows that fit no class of the source.
    """
    test = data.domain("test")
    trained_rows = data.trained_rows(role="target")

    # The random rows are drawn first. Drawn from what the other lists leave, they would lack the
    # hard rows and be no random sample.
    random_count = min(_RANDOM_ROWS, len(test) // _TARGET_ROWS_PER_RANDOM_ROW)
    random = random_rows(data, data.trained_rows(role="test"), random_count)
    taken_rows = set(trained_rows)
    if test is data.domain("target"):  # Otherwise the random indices are of another data set.
        taken_rows.update(random)

    novel = [row for row in novel_rows.tolist() if row not in taken_rows]
    stride = len(novel) // _ROWS_PER_GALLERY + 1  # Evenly spaced, they fit into one gallery.
    novel = novel[::stride]
    taken_rows.update(novel)

    # The choice avoids rows like the ``labelled_rows``, but of the ``skipped_rows`` only those.
    suggested = informative_rows(
        predictor,
        data,
        labelled_rows=trained_rows,
        count=DEFAULT_SUGGESTED_ROWS,
        skipped_rows=taken_rows,
    )
    return RowsToLabel(suggested, novel, random)


def least_confident_rows(confidence: np.ndarray) -> list[int]:
    """Return the indices of the lowest confidences. NaN marks a failed row, which is left out."""
    predicted_count = np.isfinite(confidence).sum()
    count = min(_ROWS_PER_GALLERY, predicted_count)
    return np.argsort(confidence)[:count].tolist()  # NaN sorts last.


def most_unusual_rows(predictor: Predictor, data: DomainPair) -> list[int]:
    """Return the sampled target rows whose embeddings lie furthest from every class of the source.

    The result is empty if the source was absent or too small to be summed up, or if the rows are
    no images, texts or signals.
    """
    reference = predictor.reference  # Aggregates of the fit's data, such as its classes' centres.
    if reference is None or reference.source is None:
        return []
    if data.schema.kind not in KINDS_WITH_UNUSUAL_ROWS:
        return []

    target = data.split("target")
    are_vectors = target.rows.are_vectors
    sample = target.sample(_SEARCHED_VECTORS if are_vectors else _SEARCHED_LARGE_INPUTS)

    # Any NaN becomes 0, so that every row has a distance.
    embeddings = predictor.outputs_of(sample).embeddings.nan_to_num()
    distances = reference.distance_to_centres(embeddings.numpy())
    furthest = np.argsort(-distances)[:_ROWS_PER_GALLERY]
    return sample.indices[furthest].tolist()
