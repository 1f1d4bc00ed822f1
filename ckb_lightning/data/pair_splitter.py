"""Decides which rows and labels training may see, and which of them a score may count.

This is the middle of the three layers of ``DomainPair``. It gets each domain from ``PairReader``,
whose ``domain``, ``_prepared`` and ``_outliers`` read on demand and keep the result. *Prepared*
rows have been checked, and their ``order`` lists the readable ones. *Outliers* are rows with
extreme values. This layer gives back a ``Split``, a selection of a domain's rows with their labels.

The *source* is the labelled data, and the *target* is the data to predict. A target can have two
kinds of labels, which must not be confused:

- Its *own labels* come with its data, such as a table's label column. Training never sees them.
- The ``target_labels`` are given separately, for a few rows. A fit trains on them.

No score counts a row whose label the model is known to have trained on. Such rows are recognised by
a digest, and their labels are *hidden*, which sets the labels to -1 or NaN. The role ``"test"`` is
the data that is scored. It is the target itself, except in the benchmark of digits, which has a
separate test split.

Within ``recording_warnings``, a warning is still issued, and is also kept for the run's report.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from torch import Tensor

from ckb_lightning.core.errors import InputError, recording_warnings
from ckb_lightning.core.schema import Embedder, Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.pair_reader import PairReader, Role
from ckb_lightning.data.preparation import PreparedRows
from ckb_lightning.data.shared_rows import find_leaked_rows
from ckb_lightning.data.split import Split
from ckb_lightning.data.trained_rows import find_recorded_rows, hide_labels, record_rows
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import encode_labels
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.target_labels import LabelsInput, TargetLabels, read_target_labels

#: If a target's own labels are given to train on, this fraction of them is kept to score on.
_SCORED_OWN_LABELS = 0.2


@dataclass
class ModelView:
    """What the pair knows of the model that it serves, and what it has worked out for that model.

    ``DomainPair`` sets the first five attributes. This file fills in the last two.

    Attributes:
        schema: The model's record of its inputs and outputs, once there is one.
        is_fitting: Whether a fit has begun.
        embedder: The model's frozen backbone, if it takes embeddings in place of the inputs.
        trained_on: The digests of the target rows whose labels the model learnt in earlier fits,
            as ``record_rows`` gives them.
        learnt_source: The digest of a source of which the model has learnt every row.
        splits: The splits that have been made, by name.
        target_labels: The ``target_labels``, matched to the rows of each role.
    """

    schema: Schema | None = None
    is_fitting: bool = False
    embedder: Embedder | None = None
    trained_on: Mapping[str, str] = field(default_factory=dict)
    learnt_source: str | None = None
    splits: dict[str, Split] = field(default_factory=dict)
    target_labels: dict[Role, TargetLabels | None] = field(default_factory=dict)


class PairSplitter(PairReader):
    """Divides two domains into rows for training, for validation and for scoring.

    Attributes:
        target_labels: The labels of a few target rows as the user gave them, or None.
        default_val_fraction: The fraction of the source to hold out if the user sets none.
        labels_in_training: During a fit, the digests of the target rows whose labels it learns,
            because they have ``target_labels`` or are in the source too. ``DomainPair.begin_fit``
            records the first kind, and ``_split_target`` adds the second. After a fit,
            ``hide_from_scores`` adds the copies of the source that later data has.
    """

    def __init__(
        self, source: object, target: object, target_labels: object, default_val_fraction: float
    ) -> None:
        super().__init__(source, target)
        self.target_labels = target_labels
        self.default_val_fraction = default_val_fraction
        self.labels_in_training: dict[str, str] = {}
        self._view = ModelView()

    # Rows for training and validation

    def split(self, name: Literal["train", "val", "target", "test"]) -> Split:
        """Return the readable rows of the target, or of a part of the source.

        Args:
            name: ``"train"`` and ``"val"`` are the source's two parts, without its outliers.
                ``"target"`` and ``"test"`` keep their outliers. They have the target's own labels,
                which are hidden in the rows that the model was trained on.
        """
        splits = self._view.splits
        with recording_warnings(self.warnings):
            if name == "train" or name == "val":
                if name not in splits:
                    splits["train"], splits["val"] = self._split_source()
                return splits[name]

            role = self._resolve_role(name)  # "test" becomes "target" if they are the same data.
            if role not in splits:
                splits[role] = self._split_target(role)
            return splits[role]

    def unlabelled_target(self) -> Split:
        """Return the target's rows that training sees, with no labels."""
        target = self._drop_outliers(self.split("target"), role="target")
        return replace(target, labels=None)

    def training_target(self) -> Split:
        """Return the target's rows that training sees, with only the ``target_labels``."""
        target_labels = self.matched_target_labels(role="target")
        target = self.unlabelled_target()
        if target_labels is None:
            return target

        # A stray cell only suggests damage, and a user who has labelled the row has looked at it.
        vouched_for = np.intersect1d(target_labels.rows, list(self._stray_cells("target")))
        all_rows = self.split("target").indices
        is_kept = np.isin(all_rows, target.indices) | np.isin(all_rows, vouched_for)
        return replace(target, indices=all_rows[is_kept], labels=target_labels.labels)

    @property
    def val_fraction(self) -> float:
        """The fraction of the source that is held out for validation."""
        if self.has_learnt_source:
            return 0.0
        if self.settings["val_fraction"] is None:
            return self.default_val_fraction
        return self.settings["val_fraction"]

    @property
    def has_learnt_source(self) -> bool:
        """Whether the model has learnt every row of this source, so that none can validate it."""
        learnt_digest = self._view.learnt_source
        if learnt_digest is None or self.source is None:
            return False
        return learnt_digest == self.digest("source")

    # The labels that the user gave for a few target rows

    def matched_target_labels(
        self, role: Role = "test", strict: bool = False
    ) -> TargetLabels | None:
        """Return the ``target_labels``, matched to the target's rows.

        Args:
            role: The data to match them to, "target" or "test".
            strict: Whether a class that the model lacks is an error, as it is in a fit. A strict
                call always reads the labels again.

        Returns:
            The indices of the labelled ``rows``, with ``labels`` for the whole target, in which the
            other rows have -1 or NaN. It is None if no labels were given.
        """
        if self.target_labels is None:
            return None
        if strict or role not in self._view.target_labels:
            matched = self._match_target_labels(self.domain(role), strict)
            self._view.target_labels[role] = matched
        return self._view.target_labels[role]

    def unseen_target_labels(self) -> TargetLabels | None:
        """Return the matched ``target_labels`` if some can test the model, and else None.

        A label can test the model if it was not trained on. The result holds the others too.
        """
        target_labels = self.matched_target_labels()
        if target_labels is None:
            return None
        if set(target_labels.rows) <= set(self.trained_rows()):
            return None
        return target_labels

    def trained_rows(self, role: Role = "test") -> list[int]:
        """Return the indices of the target rows whose labels the model learns or has learnt."""
        domain = self.domain(role)
        record = {**self._view.trained_on, **self.labels_in_training}
        return find_recorded_rows(domain, record)

    # Rows for scoring

    def hide_from_scores(self, rows: Sequence[int]) -> None:
        """Count some rows of the role "test" among those whose labels the model has learnt."""
        self.labels_in_training |= record_rows(self.domain("test"), rows)
        self._view.splits.clear()

    def scoring_split(self) -> Split:
        """Return the readable rows of the role "test", with the labels that a score may count.

        Those are the ``target_labels`` that the model was not trained on. If there are no such
        labels, they are the target's own.
        """
        target_labels = self.unseen_target_labels()
        if target_labels is None:
            return self.split("test")

        # A file of labels may say how each of its rows was chosen. If some were drawn at random and
        # not trained on, those chosen in another way are hidden, as they would bias the score.
        hidden_rows = self.trained_rows()
        random_rows = {
            row for row, method in target_labels.choice_methods.items() if method == "random"
        }
        random_rows -= set(hidden_rows)
        if random_rows:
            hidden_rows += target_labels.choice_methods.keys() - random_rows

        labels = hide_labels(target_labels.labels, hidden_rows)  # It returns a copy.
        return replace(self.split("test"), labels=labels)

    def require_scoring_split(self) -> Split:
        """Return the ``scoring_split``, after checking that it can be scored.

        Raises:
            InputError: If no row has a label that a score may count.
        """
        split = self.scoring_split()
        if split.labels is None or not is_labelled(split.labels).any():
            raise InputError(
                f"{self.domain('test').name} has no labels that the model knows and was not "
                f"trained on, so it cannot be scored. Give a labelled {setting('target')} "
                f"and name any {setting('label_column')}, or label the rows of "
                "'ckb suggest --random true' and pass them as "
                f"{setting('target_labels')}."
            )
        return split

    def scorable_labels(self, piece: Domain) -> Tensor | None:
        """Return the labels that a score may count in one of the target's ``pieces``.

        Those are the ``target_labels`` if there are any, in which case the piece is the whole
        target. Otherwise they are the piece's own labels, or None.

        Labels are hidden for the rows that the model was trained on, and for those that the file of
        labels says were picked for being hard, which would bias the score.
        """
        target_labels = None
        if self.target_labels is not None:
            target_labels = self._match_target_labels(piece, strict=False)

        if target_labels is None:
            labels = encode_labels(piece, self.schema, strict=False)
            hard_rows = []
        else:
            labels = target_labels.labels
            hard_rows = target_labels.non_random_rows
        if labels is None:
            return None

        trained_rows = find_recorded_rows(piece, self._view.trained_on)
        return hide_labels(labels, [*hard_rows, *trained_rows])

    def _split_source(self) -> tuple[Split, Split]:
        """Return the source's training rows and its validation rows."""
        source = self.domain("source")
        # With ``strict``, a label that does not fit the schema is an error.
        labels = encode_labels(source, self.schema, strict=True)
        prepared = self._prepared("source", self._view.embedder)
        train, validation = self._hold_out(source, prepared, labels)
        train = self._drop_outliers(train, role="source")
        return train, self._drop_outliers(validation, role="source")

    def _hold_out(
        self, source: Domain, prepared: PreparedRows, labels: Tensor | None
    ) -> tuple[Split, Split]:
        """Divide the source's readable rows by ``val_fraction``, with any outliers still in.

        The division is stratified, and the ``keys`` let it keep duplicate rows together. So it
        does the rows of a group.
        """
        readable = Split(
            prepared.rows,
            prepared.order,
            labels,
            source.source_indices,
            source.groups,
            source.weights,
        )
        return readable.hold_out(self.val_fraction, self.settings["seed"], prepared.keys)

    def _split_target(self, role: Role) -> Split:
        """Return a target's readable rows, with those of its own labels that a score may count.

        During a fit on a target that has its own labels, this also adds the rows that are in the
        source to ``labels_in_training``.
        """
        target = self.domain(role)
        # Without ``strict``, labels that do not fit the model get a warning, and not an error.
        labels = encode_labels(target, self.schema, strict=False)
        prepared = self._prepared(role, self._view.embedder)
        if labels is None:
            return Split(prepared.rows, prepared.order, groups=target.groups)

        if self._view.is_fitting and self.source is not None:
            self._record_copies_of_source(role)

        labels = hide_labels(labels, self.trained_rows(role))
        return Split(prepared.rows, prepared.order, labels, groups=target.groups)

    def _record_copies_of_source(self, role: Role) -> None:
        """Add the target's rows that are in the source too to ``labels_in_training``.

        They are found, with a warning, only if the domains share more rows than chance would give.
        """
        target = self.domain(role)
        source_rows = self._prepared("source", self._view.embedder)
        target_rows = self._prepared(role, self._view.embedder)
        leaked_rows = find_leaked_rows(self.domain("source"), source_rows, target_rows, target.name)
        self.labels_in_training |= record_rows(target, leaked_rows)

    def _drop_outliers(self, split: Split, role: Role) -> Split:
        """Leave out the rows with extreme values. They are not trained on, but still predicted."""
        is_outlier = np.isin(split.indices, self._outliers(role))
        return replace(split, indices=split.indices[~is_outlier])

    def _can_stream_target(self) -> bool:
        """Extend ``PairReader``'s rule: ``target_labels`` can only be matched to a whole target."""
        return self.target_labels is None and super()._can_stream_target()

    @property
    def _labels_are_the_targets_own(self) -> bool:
        """Whether the user gave the target's own path as ``target_labels``."""
        path = self.settings["target_labels"]
        return path is not None and path == self.settings["target"]

    def _given_target_labels(self, target: Domain) -> LabelsInput:
        """Return the ``target_labels``, as a dict by item if they are the target's own.

        Of its own, a fixed random part is left out, so that a fit can still be scored.
        """
        if not self._labels_are_the_targets_own:
            return self.target_labels
        if target.labels is None:
            raise InputError(
                f"{target.name} is given as {setting('target_labels')}, and has no labels. Give a "
                "file of item,label, or name the target's label column."
            )
        shuffled = np.random.default_rng(0).permutation(len(target))
        rows = np.sort(shuffled[int(_SCORED_OWN_LABELS * len(target)) :])
        return {target.item_name(row): target.labels[row] for row in rows}

    def _match_target_labels(self, target: Domain, strict: bool) -> TargetLabels | None:
        """Read the ``target_labels``, and find the row of ``target`` that each belongs to."""
        options = self._label_file_options()
        with recording_warnings(self.warnings):
            return read_target_labels(
                self._given_target_labels(target), target, self.schema, options, lenient=not strict
            )

    def _label_file_options(self) -> ReadOptions:
        """Return how to read a file of ``target_labels``, which is as the source was read."""
        return self.read_options("source").for_model(self.schema)
