"""The recommended method, as scikit-learn estimators.

A stack of boosted trees and linear models learns the source. An ensemble of simple learners gives a
sample of the target soft pseudo-labels, and a small network is distilled from them. A prediction is
a blend of the two, by how much of a shift there is that those learners can mend.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state, gen_batches
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)
from torch import Tensor

from ckb_lightning import given_labels
from ckb_lightning.encoding import Encoder, take
from ckb_lightning.errors import InputError, Issue, warn
from ckb_lightning.labelling import Diagnosis, Estimate, Labelling, Learner, default_panel, label
from ckb_lightning.labelling.blending import (
    CALIBRATING,
    blended_estimate,
    distance,
    heed,
    settled,
    shift,
    suitability,
)
from ckb_lightning.labelling.diagnosis import (
    FEWEST_ROWS,
    estimate_accuracy,
    inverse_temperature,
    unused_sources,
)
from ckb_lightning.labelling.ensemble import plain_float32, sample_sizes
from ckb_lightning.labelling.novelty import check_rate
from ckb_lightning.labelling.stack import Stack, linked
from ckb_lightning.labelling.stacking import MOST_CELLS, HeldOut, fit_stack
from ckb_lightning.labelling.student import Student, distil
from ckb_lightning.labelling.target_labels import one_hot_answers
from ckb_lightning.labelling.voting import MANY_CLASSES
from ckb_lightning.monitoring.reference import Reference
from ckb_lightning.monitoring.summing import Claims
from ckb_lightning.observing import Observer
from ckb_lightning.tensors import is_labelled


class _AdaptiveEstimator(BaseEstimator):
    """Labels here are class indices (n,) with -1 for none, or values (n, k) with NaN."""

    # A Pipeline passes these on without being asked to.
    __metadata_request__fit = {"X_target": True, "y_target": True, "source_ids": True}  # noqa: RUF012

    learners: Mapping[str, Learner] | None
    blend: bool
    steps: int
    random_state: Any
    stack_: Stack | None
    diagnosis_: Diagnosis
    reference_: Reference | None
    #: The estimate, before it allows for damaged columns.
    _estimate: Estimate | None
    #: The mean confidence that the network should have.
    _confidence: float | None
    temperature_, false_unknown_rate = 1.0, 0.1

    def _adapt(
        self,
        X: Any,
        labels: Tensor,
        X_target: Any,
        answers: Tensor,
        source_ids: Any,
        unknown: int | None = None,
    ) -> Tensor:
        """Fit ``stack_`` and ``network_``. The result is the target's unlabelled sample."""
        if self.steps < 1:
            raise InputError(f"steps must be 1 or more, got {self.steps}.")
        random, classes = check_random_state(self.random_state), not labels.is_floating_point()
        seed, count = random.randint(2**31), len(self.classes_) if classes else labels.shape[1]
        most_source, most_target = sample_sizes(count)
        rows = given_labels.source_sample(labels, most_source, random)
        origins = given_labels.origins(X, source_ids)
        steps = max(self.steps, self.steps * count // 250)
        dense = one_hot_answers(labels[rows], count) if classes else labels[rows]
        with plain_float32(seed):
            self.encoder_ = Encoder.fit(X, dense, rows, classes)
            source = self.encoder_.transform(take(X, rows))
            target = source[:0]
            if X_target is not None:
                target, answers = self._target_sample(X_target, answers, most_target, random)
                self.encoder_.leave_out_markers(source, target)
            known, found = torch.from_numpy(is_labelled(answers)), None
            given = (one_hot_answers(answers, count) if classes else answers)[known]

            # The ensemble labels the target.
            if len(target) >= FEWEST_ROWS and len(source) > 1:
                learners = self.learners or default_panel(classes, steps=self.steps)
                own = None if origins is None else origins[rows]
                found = label(
                    source,
                    labels[rows],
                    target,
                    learners,
                    seed,
                    answers,
                    own,
                    unknown,
                    self.false_unknown_rate,
                )
            self._keep(found, known, unknown)

            # The stack learns the source, and yields as far as the evidence goes.
            if found and found.usage:
                used = np.flatnonzero(np.array(found.usage)[origins] > 0)
                X, labels = take(X, used), labels[used]
            held_out = self._fit_stack(X, labels, target[known], given, seed)
            if self.stack_ and held_out:
                self._blend(self.stack_, held_out, found, source, target, known, given)

            # A network extends the labels to any row.
            if found is None:
                inputs = torch.cat([source, target[known]])
                self.network_ = distil(inputs, torch.cat([dense, given]), classes, steps)
            else:
                pseudo = torch.nn.functional.pad(found.labels, (0, count - found.labels.shape[1]))
                if self.stack_ and self.stack_.share == 1:
                    own = pseudo.clamp_min(1e-9).log() if classes else pseudo
                    pseudo = linked(self.stack_.blend(target, own), classes)
                self.network_ = distil(target, pseudo, classes, steps, (source, dense))
        self.network_.double()  # So that a row's prediction does not depend on its batch.
        self.adaptation_ = 1 - self.stack_.share if self.stack_ else float(found is not None)
        return target[~known]

    def _fit_stack(
        self, X: Any, labels: Tensor, target: Tensor, given: Tensor, seed: int
    ) -> HeldOut | None:
        """To the whole source, and to the labelled ``target`` rows that do not calibrate it."""
        classes, self.stack_ = not labels.is_floating_point(), None
        if not self.blend or self.encoder_.projection is not None:
            return None
        if classes and not 1 < len(present := labels.unique()) <= MANY_CLASSES:
            return None
        most = MOST_CELLS // max(target.shape[1], given.shape[1])
        if len(labels) > most:
            rows = np.sort(given_labels.source_sample(labels, most, np.random.RandomState(seed)))
            X, labels = take(X, rows), labels[rows]
        inputs = self.encoder_.transform(X)
        labels = one_hot_answers(labels, given.shape[1]) if classes else labels
        if len(given) > CALIBRATING:
            inputs = torch.cat([inputs, target[CALIBRATING:]])
            labels = torch.cat([labels, given[CALIBRATING:]])
        if classes:  # It learns the source's classes alone.
            inputs, labels = (x[labels[:, present].any(1)] for x in (inputs, labels[:, present]))
        stack, held_out = fit_stack(inputs, labels, classes, seed) or (None, None)
        self.stack_ = stack.among(present, len(self.classes_)) if stack and classes else stack
        return held_out

    def _blend(
        self,
        stack: Stack,
        held_out: HeldOut,
        found: Labelling | None,
        source: Tensor,
        target: Tensor,
        known: Tensor,
        given: Tensor,
    ) -> None:
        """Settle the stack's share, and what that means for the diagnosis."""
        classes, consensus, moved = stack.classes, None, 0.0
        stack.least_share = settled(1 - suitability(held_out, classes, 0.3))
        if found is not None:
            own = found.labels.clamp_min(1e-9).log() if classes else found.labels
            said = linked(stack.blend(target, own), classes)  # Its share is still 1.
            stake = distance(said, found.labels, classes)
            moved = shift(found.evidence, source, target)
            stack.share = settled(1 - moved * suitability(held_out, classes, stake))
            consensus = None if found.foretold is None else found.foretold[:CALIBRATING]
        if len(given):
            heed(stack, target[known][:CALIBRATING], given[:CALIBRATING], consensus)
        self.stack_ = stack if stack.share else None
        if found and self._estimate:
            chances = stack(target).softmax(1)
            blended = found.labels.lerp(chances, stack.share).argmax(1)
            adaptation = moved * (1 - stack.least_share) if stack.share else 1.0
            disputed = 0.0 if known.any() else found.disputed(blended, adaptation)
            alone = estimate_accuracy(found.labels[~known], found.unadapted[~known])
            estimate = self._estimate = blended_estimate(
                alone, chances[~known], stack.share, held_out, moved, disputed
            )
            if not stack.share or estimate.guessing:
                self._confidence = estimate.accuracy
        elif self.deviation_ is not None:
            error = (held_out.stacked - held_out.truth).square().mean(0).sqrt().numpy()
            self.deviation_ += stack.share * (error - self.deviation_)

    def stack_for(self, outputs: int) -> Stack | None:
        """The stack, if there is one, with the inputs and the outputs of ``as_network``."""
        if (stack := self.stack_) is None:
            return None
        stack = replace(stack, scale=torch.tensor(self.encoder_.scale).float().reshape(-1))
        if not stack.classes:
            return replace(stack, offset=stack.offset + torch.tensor(self._centre).float())
        return stack.among(self.classes_, outputs)

    def as_network(self, outputs: int) -> Student:
        """The fitted estimator as one float32 network that takes arrays, before any temperature.

        For classes that are indices, it has so many ``outputs``, and the others never win.
        """
        state, encoder = self.network_.state_dict(), self.encoder_
        weight = state["project.weight"].numpy()
        weight = weight if encoder.projection is None else weight @ encoder.projection.T
        state["project.weight"] = torch.tensor(weight / encoder.scale)
        if hasattr(self, "classes_"):
            for name, absent in (("head.weight", 0.0), ("head.bias", -1e4)):
                own = state[name]
                state[name] = own.new_full((outputs, *own.shape[1:]), absent)
                state[name][self.classes_] = own
        else:
            state["head.bias"] = state["head.bias"] + torch.tensor(self._centre)
        return Student.from_state({name: value.float() for name, value in state.items()})

    def _keep(self, found: Labelling | None, known: Tensor, unknown: int | None) -> None:
        self.learner_weights_ = found.weights if found else {}
        self.source_weights_ = found.usage if found else []
        self.deviation_ = None if not found or found.deviation is None else found.deviation.numpy()
        estimate = None
        if found and hasattr(self, "classes_") and unknown is None and not known.all():
            disputed = 0.0 if known.any() else found.disputed(found.labels.argmax(1))
            estimate = estimate_accuracy(
                found.labels[~known], found.unadapted[~known], None, disputed
            )
        self._estimate, self._confidence = estimate, estimate.accuracy if estimate else None

    def _diagnose_fit(self, X: Any, labels: Tensor, X_target: Any, source_ids: Any) -> None:
        """Set ``reference_`` and ``diagnosis_``."""
        names = np.unique([] if source_ids is None else source_ids)
        usage = {f"Source {n}": x for n, x in zip(names, self.source_weights_, strict=False)}
        self.reference_, self.diagnosis_ = None, Diagnosis(None, unused_sources(usage))
        if X_target is not None and not self.learner_weights_:
            self.diagnosis_.issues.append(_SMALL_TARGET)
            warn(_SMALL_TARGET.message)
        if not self.learner_weights_:
            return
        if not labels.is_floating_point():
            schema = self.encoder_.schema(X, "classification", list(map(str, self.classes_)))
            schema.counts = labels.bincount(minlength=len(self.classes_)).tolist()
            schema.added = [x for x, n in zip(schema.outputs, schema.counts, strict=True) if not n]
        else:
            schema = self.encoder_.schema(X, "regression", [""] * labels.shape[1])
        share = self.stack_.share if self.stack_ else 0.0
        claims = Claims(self._estimate, bool(self._estimate), None, share, self.deviation_)
        self._schema, observer = schema, Observer(self.encoder_, self._forward, schema)
        clusters = self._estimate is not None and (not self.stack_ or self.stack_.least_share < 1)
        closed = clusters and not schema.added
        self.reference_, found = observer.of_fit(X, labels, X_target, claims, closed)
        self.diagnosis_ = replace(found, issues=found.issues + self.diagnosis_.issues)

    def diagnose(self, X: Any) -> Diagnosis:
        """Whether later rows have drifted from the fit's target, and the scores to expect there."""
        check_is_fitted(self)
        if (reference := self.reference_) is None or reference.target is None:
            raise InputError(
                f"There is no target to compare with. Fit with {FEWEST_ROWS} rows or more as "
                "X_target."
            )
        observer = Observer(self.encoder_, self._forward, self._schema)
        return observer.of_batch(self._checked(X), reference)

    def _target_sample(
        self, X_target: Any, answers: Tensor, most: int, random: np.random.RandomState
    ) -> tuple[Tensor, Tensor]:
        """Distinct rows, with the labelled ones first. Copies would be each other's neighbours."""
        order = random.permutation(len(answers))
        known = is_labelled(answers)[order]
        rows = np.concatenate([order[known][:most], order[~known][:most]])
        target = self.encoder_.transform(take(X_target, rows))
        distinct = np.sort(np.unique(target.numpy(), axis=0, return_index=True)[1])
        return target[distinct], answers[rows[distinct]]

    def _checked(self, X: Any, reset: bool = False) -> Any:
        """A DataFrame keeps its types, and is matched by the names of its columns."""
        columns = list(X.columns) if isinstance(X, pd.DataFrame) else None
        if reset:
            self._columns = columns
        if self._columns is None:
            settings = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
            return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan", **settings)
        if reset:
            validate_data(self, X, skip_check_array=True)
        if columns is None:
            X = check_array(X, dtype=None, ensure_all_finite=False)
            validate_data(self, X, reset=False, skip_check_array=True)
            X = pd.DataFrame(X, columns=self._columns).infer_objects()
        if X.empty:
            raise InputError(f"The DataFrame has the shape {X.shape}. Pass rows and columns.")
        return X

    def _checked_pair(self, X: Any, y: Any, X_target: Any, y_target: Any) -> tuple[Any, Any, Any]:
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None.")
        if X_target is None and y_target is not None:
            raise InputError("y_target labels rows of X_target. Pass that too.")
        if isinstance(X_target, pd.DataFrame) and not isinstance(X, pd.DataFrame):
            raise InputError(
                "X_target is a DataFrame and X is not, as happens when a Pipeline transforms X "
                "alone. Prepare both alike, or give the Pipeline transform_input=['X_target']."
            )
        X = self._checked(X, reset=True)
        check_consistent_length(X, y)
        indexed = isinstance(X, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)
        if indexed and not X.index.equals(y.index) and X.index.isin(y.index).all():
            raise InputError(
                "X and y have the same index in different orders. Pass y.loc[X.index] to match "
                "them by index, or y.to_numpy() to match them by position."
            )
        try:
            return X, y, None if X_target is None else self._checked(X_target)
        except ValueError as error:
            raise InputError(f"X_target does not suit X: {error}") from error

    def _scores(self, X: Any) -> Tensor:
        check_is_fitted(self)
        X = self._checked(X)
        parts = (take(X, rows) for rows in gen_batches(X.shape[0], 2048))
        return torch.cat([self._forward(self.encoder_.transform(x, torch.float64)) for x in parts])

    def _forward(self, inputs: Tensor) -> Tensor:
        scores = self.network_(inputs) / self.temperature_
        return self.stack_.blend(inputs, scores) if self.stack_ else scores

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


class AdaptiveClassifier(ClassifierMixin, _AdaptiveEstimator):
    """Learns classes from a labelled source, adapted to an unlabelled target.

    It takes arrays, sparse matrices, and DataFrames with categories, dates and gaps.

    Args:
        learners: The ensemble, by name. By default it is ``labelling.default_panel()``.
        open_set: Add a class for target rows that fit none of the source's.
        unknown_label: That class. By default it is ``"unknown"`` among names, and -1 among numbers.
        false_unknown_rate: About what share of the known rows may get that class.
        blend: Start from the stack, which does not adapt. Without it, the ensemble alone decides.
        steps: How long each of the small networks trains.
        random_state: A seed, as elsewhere in scikit-learn.

    Attributes:
        classes_: The labels, sorted, in the order of ``predict_proba``'s columns.
        adaptation_: The adapted network's share of a prediction. The stack has the rest.
        diagnosis_: The estimate of the accuracy on the target, what moved, and any issues.
        learner_weights_: Each learner's share of the pseudo-labels.
        source_weights_: With several sources, each one's share, in the sorted order of their ids.
    """

    def __init__(
        self,
        learners: Mapping[str, Learner] | None = None,
        *,
        open_set: bool = False,
        unknown_label: Any = None,
        false_unknown_rate: float = 0.1,
        blend: bool = True,
        steps: int = 400,
        random_state: Any = None,
    ) -> None:
        self.learners, self.blend, self.steps = learners, blend, steps
        self.random_state = random_state
        self.open_set, self.unknown_label = open_set, unknown_label
        self.false_unknown_rate = false_unknown_rate

    def fit(
        self, X: Any, y: Any, *, X_target: Any = None, y_target: Any = None, source_ids: Any = None
    ) -> Self:
        """With no target, it is an ordinary classifier.

        Args:
            X: The source's rows.
            y: Their labels.
            X_target: The target's rows, with the same columns.
            y_target: Labels of a few of them, to train on. Give a dict or a Series by row, or an
                entry for every row, with None, NaN or -1 where there is no label.
            source_ids: With several sources, the name or number of each row's source.
        """
        X, y, X_target = self._checked_pair(X, y, X_target, y_target)
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        if len(known := np.unique(y)) < 2:
            raise InputError(f"y has only one class, {known[0]}. A classifier needs two or more.")
        gaps = known.dtype.kind in "iuf" and np.ptp(known) >= len(known)
        if gaps and len(known) > max(len(y) / 4, 50):
            raise InputError(
                f"y looks continuous: it has {len(known):,} different numbers. Use "
                "AdaptiveRegressor, or if they are classes, give them as text."
            )
        given = given_labels.by_row(y_target, X_target, 1)[0]
        if -1 in known.tolist():
            given_labels.refuse_marks(given)
        given = given[given.notna() & ((given != -1) | (-1 in known.tolist()))].infer_objects()
        given_labels.refuse_slips(given, known)
        unknown = [self._unknown(known, X_target)] if self.open_set else []
        self.classes_ = given_labels.extended(known, [*given.unique(), *unknown])
        index = pd.Index(self.classes_)
        answers = torch.full((0 if X_target is None else X_target.shape[0],), -1)
        answers[given.index.tolist()] = torch.tensor(
            index.get_indexer(given.to_numpy(self.classes_.dtype))
        )
        labels = torch.tensor(index.get_indexer(y.astype(self.classes_.dtype)))
        place = index.get_indexer(unknown).tolist()
        target = self._adapt(X, labels, X_target, answers, source_ids, *place)
        self._unknown_place = place
        self.temperature_ = 1.0
        if self._confidence:
            logits = self.network_(target.double())
            self.temperature_ = 1 / inverse_temperature(logits, self._confidence)
        self._diagnose_fit(X, labels, X_target, source_ids)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, (n, classes), for any rows from the target's domain."""
        return self._scores(X).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class, in the type that the labels came in."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def unknown_score(self, X: Any) -> np.ndarray:
        """With ``open_set``, how poorly each row fits the known classes. Above 0, it is unknown."""
        if not self.open_set:
            raise InputError("Only a model with open_set=True scores unknown rows. Fit one.")
        scores = self._scores(X).numpy()
        (place,) = self._unknown_place
        return scores[:, place] - np.delete(scores, place, 1).max(1)

    def _unknown(self, known: np.ndarray, X_target: Any) -> Any:
        default = -1 if known.dtype.kind in "biuf" else "unknown"
        name = default if self.unknown_label is None else self.unknown_label
        if name in known.tolist():
            raise InputError(f"The source has the class {name!r}. Give another unknown_label.")
        check_rate(self.false_unknown_rate)
        if X_target is None:
            raise InputError("open_set finds unknown rows in a target. Pass X_target.")
        return name


class AdaptiveRegressor(RegressorMixin, _AdaptiveEstimator):
    """Learns one or several numbers from a labelled source, adapted to an unlabelled target.

    It takes the same inputs as ``AdaptiveClassifier``.

    Args:
        learners: The ensemble, by name. By default it is ``labelling.default_panel(False)``.
        blend: Start from the stack, which does not adapt. Without it, the ensemble alone decides.
        steps: How long each of the small networks trains.
        random_state: A seed, as elsewhere in scikit-learn.

    Attributes:
        adaptation_: The adapted network's share of a prediction. The stack has the rest.
        deviation_: Each output's expected root-mean-square error on the target, or None.
        diagnosis_: What moved, any issues, and the ``expected`` mean absolute error.
    """

    def __init__(
        self,
        learners: Mapping[str, Learner] | None = None,
        *,
        blend: bool = True,
        steps: int = 400,
        random_state: Any = None,
    ) -> None:
        self.learners, self.blend, self.steps = learners, blend, steps
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any, *, X_target: Any = None, y_target: Any = None, source_ids: Any = None
    ) -> Self:
        """As ``AdaptiveClassifier.fit``. In ``y_target``, None or NaN marks a row with no label."""
        X, y, X_target = self._checked_pair(X, y, X_target, y_target)
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self._shape, self._centre = y.shape[1:], y.mean(0)  # Float32 would lose a large offset.
        labels = torch.tensor(y - self._centre, dtype=torch.float32).reshape(len(y), -1)
        given = given_labels.by_row(y_target, X_target, labels.shape[1]).astype(float).to_numpy()
        given_labels.refuse_marks(pd.Series(given[:, 0]))
        answers = torch.tensor(given - self._centre, dtype=torch.float32)
        self._adapt(X, labels, X_target, answers, source_ids)
        self._diagnose_fit(X, labels, X_target, source_ids)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The values, in the labels' own units and shape."""
        return self._scores(X).numpy().reshape(-1, *self._shape) + self._centre

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


_SMALL_TARGET = Issue(
    "small_target",
    f"The target has fewer than {FEWEST_ROWS} distinct rows, which is too few to adapt to. The "
    "model is trained without adapting.",
)
