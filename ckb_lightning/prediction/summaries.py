"""Running a model over data to sum that data up, so that drift can be found later.

The fit's own data becomes the ``Reference``, which the checkpoint keeps. Later data becomes a
``BatchSummary``, which is compared with it. Both count each row's *watched* numbers: its input
columns, some projections of its embedding, and its prediction. The ``evaluation`` package does the
arithmetic and needs no model, so this file supplies it with the model's outputs.

The *source* is the fit's labelled data, of which the split "train" was learnt, and the *target* is
the data that it adapted to. A ``Domain`` is either data set, and a ``Split`` is a selection of its
rows. *Embeddings* are the backbone's output. A *tally*, of the class ``Outcomes``, holds the sums
from which accuracy and the like follow.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Schema
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.split import Split
from ckb_lightning.evaluation import reference_builder
from ckb_lightning.evaluation.batch_summary import BatchSummary
from ckb_lightning.evaluation.columns import input_slices, watched_values
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.evaluation.importances import permutation_importance, rows_to_shuffle
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Reference
from ckb_lightning.evaluation.relatedness import Grouping
from ckb_lightning.networks.network import Outputs
from ckb_lightning.prediction.decision import Decoded
from ckb_lightning.readers.domain import Domain

#: The most rows whose outputs are held at a time while later data is summed up, if the inputs are
#: vectors in memory.
_VECTORS_PER_PART = 8192
#: The most rows whose outputs are held at a time, for all other inputs, such as images.
_OTHER_INPUTS_PER_PART = 256


class FittedModel(Protocol):
    """What this file needs of a ``Predictor``, which imports it and so cannot be imported here."""

    schema: Schema
    estimates: FitEstimates

    def attach(self, data: DomainPair) -> None:
        """Make the data give its rows in the form that the model takes."""

    def outputs(self, batch: DomainBatch) -> Outputs:
        """Return the embeddings, features and scores of a batch. Scores are logits or values."""

    def outputs_of(self, split: Split, is_source: bool = False) -> Outputs:
        """Return the ``outputs`` of all of a split's rows, on the CPU."""

    def decode(self, scores: Tensor) -> Decoded:
        """Turn scores into predicted classes or values."""


class FitData(NamedTuple):
    """What a checkpoint says of its fit's data, which is enough to read that data again.

    Attributes:
        settings: The arguments of the fit's ``DomainPair``, such as the paths.
        state: What the data saved for resuming the fit, such as its seed. It may be empty.
    """

    settings: dict[str, Any]
    state: dict[str, Any]

    def reopen(self, source: object = None) -> DomainPair:
        """Return the fit's data without any labels of its target. This never causes a download.

        Args:
            source: Where the source is now. By default it is where the fit read it.
        """
        settings: dict[str, Any] = self.settings | {"download": False, "target_labels": None}
        if source is not None:
            settings["source"] = source
        return DomainPair(**settings)


def build_reference(model: FittedModel, data: DomainPair) -> Reference:
    """Predict a sample of the fit's target, and of any source, and return their summary."""
    target = data.split("target")
    n_rows = reference_builder.sample_size(target.rows.shape)
    target_sample = _predict_sample(
        model, data.domain("target"), target.sample(n_rows), is_source=False
    )

    splits = [target]
    source_sample = None
    if data.source is not None:
        source = data.split("train")
        splits.append(source)
        source_sample = _predict_sample(
            model, data.domain("source"), source.sample(n_rows), is_source=True
        )

    importances = _watched_importances(model, splits)
    # The reference copies the fit's estimated accuracy or error from ``model.estimates``.
    return reference_builder.build_reference(
        model.schema, target_sample, source_sample, importances, model.estimates
    )


def rebuild_reference(model: FittedModel, fit_data: FitData) -> Reference:
    """Build the reference of a checkpoint from before its fit's end, from that fit's own files.

    Raises:
        InputError: If the files cannot be read, or have changed since the checkpoint was saved.
    """
    try:
        data = fit_data.reopen()
        model.attach(data)
        if data.source is not None:
            data.domain("source")  # ``resume`` looks for changes only in what has been read.
        # This takes on the fit's seed, and raises if the data has changed. With no saved state,
        # the seed of the settings stays and there is nothing to compare the data with.
        data.resume(fit_data.state or {"seed": data.settings["seed"]})
        return build_reference(model, data)
    except InputError as error:
        raise InputError(
            "The checkpoint holds no summary of its data, and the fit's own files cannot give "
            f"one ({error}) Use the last.ckpt of a finished fit, or fit again with --init_from."
        ) from error


def summarise_in_parts(
    model: FittedModel,
    summary: BatchSummary,
    domain: Domain,
    rows: np.ndarray,
    labels: Tensor | None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Predict rows of later data and add them to a summary, in parts that bound the memory.

    Args:
        model: The model that predicts them.
        summary: The sums so far, which are changed in place.
        domain: The data that the rows belong to.
        rows: The indices in the domain of the rows to add.
        labels: The true labels of the whole domain, if it has any.

    Yields:
        The indices of each part's rows that gave a prediction, and their embeddings.
    """
    are_vectors_in_memory = domain.rows.are_vectors and domain.rows.in_memory
    max_rows = _VECTORS_PER_PART if are_vectors_in_memory else _OTHER_INPUTS_PER_PART
    n_parts = len(rows) // max_rows + 1
    summary.rows += len(rows)  # Only this count includes the rows that give no prediction.

    for part in np.array_split(rows, n_parts):
        outputs = model.outputs_of(Split(domain.rows, part))
        is_predicted = outputs.scores.isfinite().all(1).numpy()
        if not is_predicted.any():
            continue

        predicted_rows = part[is_predicted]
        scores = outputs.scores[is_predicted]
        embeddings = outputs.embeddings.numpy()[is_predicted]
        part_labels = None if labels is None else labels[predicted_rows]

        add_to_tally(summary.outcomes, model.decode(scores), part_labels)
        values = watched_values(model.schema, domain, predicted_rows, embeddings, scores.numpy())
        summary.watched.add(values, Grouping.of_rows(domain, predicted_rows))
        yield predicted_rows, embeddings


def add_to_tally(outcomes: Outcomes, decoded: Decoded, labels: Tensor | None) -> None:
    """Add predictions and any true labels to a tally. The predictions must be on the CPU."""
    probabilities = None
    if decoded.probabilities is not None:
        probabilities = decoded.probabilities.numpy()

    label_array = None
    if labels is not None:
        labels = labels.cpu()
        if labels.is_floating_point():
            labels = labels.double()  # NumPy has no bfloat16.
        label_array = labels.numpy()

    outcomes.add(decoded.predictions.numpy(), probabilities, label_array)


def _predict_sample(
    model: FittedModel, domain: Domain, split: Split, is_source: bool
) -> reference_builder.Sample:
    """Return a split's rows with the model's outputs. Only the source's labels are used."""
    outputs = model.outputs_of(split, is_source)
    labels = None
    if is_source and split.labels is not None:
        labels = split.labels[split.indices]
    return reference_builder.Sample(
        domain, split.indices, outputs.embeddings, outputs.scores, labels
    )


def _watched_importances(model: FittedModel, splits: list[Split]) -> list[float]:
    """Return the importance of each input column that is watched. Images and the like have none.

    A diagnosis ranks the columns that have drifted by it, with those that matter most first.
    """
    column_slices = input_slices(model.schema)
    if model.schema.kind == "texts":
        # A table with a text reaches the network packed into bytes, where the slices do not point
        # at its columns. They cannot be shuffled, so all count alike, and the text as all together.
        return [1 / len(column_slices) for _ in column_slices] + [1.0]
    return column_importances(model, splits, column_slices)


def column_importances(
    model: FittedModel, splits: list[Split], column_slices: list[slice]
) -> list[float]:
    """Return the permutation importance of some columns, on a sample of each split's vectors."""
    if not column_slices:
        return []

    n_rows = rows_to_shuffle(len(column_slices))
    inputs_by_domain = []
    for split in splits:
        sample = split.sample(n_rows)
        # The seed fixes any random transforms in a user's own dataset.
        inputs, _ = sample.fetch(np.arange(len(sample)), seed=0)
        inputs_by_domain.append(inputs)

    def score(rows: Tensor) -> Tensor:
        return model.outputs(DomainBatch(rows)).scores

    return permutation_importance(inputs_by_domain, column_slices, score, model.schema.task)
