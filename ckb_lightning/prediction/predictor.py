"""The ``Predictor``: the model that every fit ends in, and that every later step takes.

Users need only the first group of its methods. The others serve the package's training loop,
reports and commands, which work with these terms:

- The *source* is the labelled data that the model learnt, and the *target* is the data that it was
  adapted to. A ``DomainPair`` holds both.
- *Embeddings*, *features* and *scores* are the outputs of the network's backbone, bottleneck and
  head. Scores are logits, or in regression values.
- A ``Domain`` is a data set that has been read, and a ``Split`` is a selection of its rows.
- A *tally*, of the class ``Outcomes``, holds the sums from which accuracy and the like follow.
- The *reference* sums up the fit's data. A *summary* of later data is compared with it for drift.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.randomness import seeded_torch
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task
from ckb_lightning.core.tensors import Inputs
from ckb_lightning.data.batches import DomainBatch
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.data.split import Split
from ckb_lightning.evaluation.batch_summary import BatchSummary
from ckb_lightning.evaluation.estimates import FitEstimates
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Reference
from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS, Diagnosis
from ckb_lightning.labelling.intervals import IntervalRule
from ckb_lightning.networks.backbones import restore_backbone
from ckb_lightning.networks.calibration import Calibration
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.networks.network import Network, Outputs, evaluating
from ckb_lightning.networks.norms import rescale_to_source
from ckb_lightning.prediction import batching, checkpoints, forward_pass, subclasses, summaries
from ckb_lightning.prediction.checkpoints import Checkpoint
from ckb_lightning.prediction.decision import Decision, Decoded, decode_logits
from ckb_lightning.prediction.inputs import read_inputs
from ckb_lightning.prediction.pickles import read_pickled_estimator
from ckb_lightning.prediction.predictions import (
    Predictions,
    build_predictions,
    report_failures,
    warn_of_damaged_columns,
)
from ckb_lightning.readers.domain import Domain
from ckb_lightning.storage.checkpoint_migration import CHECKPOINT_VERSION
from ckb_lightning.storage.files import StrPath

#: Reports call the positive class rare if it has under this fraction of the source's rows.
_RARE_CLASS_FRACTION = 0.25


class Predictor(nn.Module):
    """A fitted model that reads new data, predicts it, and says whether it has drifted.

    Every fit ends in one, so you do not construct it yourself. The estimators have it as
    ``predictor_``, ``CKBClassifier`` and ``CKBRegressor`` have it as ``predictor``, and
    ``Predictor.load`` opens a stored one. Loading and using it does not import Lightning.

    It is a plain ``nn.Module``: move it to a GPU with ``to``, and call it on a batch of tensors to
    get logits, or in regression values. For files, tables and texts, use ``predict``.

    Attributes:
        network: The layers: the scaling of the inputs, the backbone, the bottleneck, the head and
            the calibration of its scores.
        schema: What the model takes and gives: the task, the classes, and the columns with their
            scaling.
        decision: The rule that turns probabilities into a class, which ``decide_by`` sets.
        estimates: What the fit found about the model's quality, such as its estimated accuracy on
            the target.
        reference: Counts and sums over the fit's data, which ``diagnose`` compares later data
            with. It is None until the end of a fit that has a target.
        trained_on: A record of the target rows whose labels the model has learnt, so that no
            measure of its quality counts them. Each value is a digest of a row's content. The key
            is the row's name for an image file or a dataset's row, and otherwise that digest again.

    Example:
        >>> import numpy as np
        >>> from ckb_lightning import AdaptiveClassifier
        >>> rows = np.array([[0.0], [0.1], [5.0], [5.1]] * 5)
        >>> labels = ["low", "low", "high", "high"] * 5
        >>> predictor = AdaptiveClassifier(steps=50).fit(rows, labels).predictor_
        >>> predictor.classes
        ['high', 'low']
        >>> result = predictor.predict(np.array([[4.9], [0.2]]))
        >>> result.predictions
        ['high', 'low']
        >>> result.probabilities.shape
        torch.Size([2, 2])
    """

    def __init__(self, network: Network, schema: Schema) -> None:
        super().__init__()
        self.network = network
        self.schema = schema
        self.decision = Decision()
        self.estimates = FitEstimates()
        self.reference: Reference | None = None
        self.trained_on: dict[str, str] = {}
        #: The digest of the source, if the fit held none of its rows out, and else None. A later
        #: validation then holds none out either, as the model may have learnt any of them.
        self.learnt_source: str | None = None
        #: The user's LightningModule, if it overrides ``forward``. The scores then come from it.
        self.custom_model: nn.Module | None = None
        #: How to read the fit's data again. It is empty unless the model came from a checkpoint.
        self.fit_data = summaries.FitData(settings={}, state={})

    # What users call

    def predict(self, data: object, interval: float | None = None, **reading: Any) -> Predictions:
        """Predict new data, with the preprocessing that the model was trained with.

        It warns of columns that look damaged beside the fit's target, and of inputs that give no
        prediction, such as unreadable images.

        Args:
            data: Any path that ``PairedDataModule`` takes, an image's path or a list of them, a
                DataFrame, a list of texts, a dataset, or a tensor or array. Images are
                (n, channels, height, width) of any size, as uint8 or as floats in [0, 1]. A tensor
                or array of one input alone counts as a batch of one.
            interval: In regression, the fraction of true values that should lie between the
                result's ``low`` and ``high``, such as 0.9. By default there is no interval.
            reading: Arguments of ``PairedDataModule`` on how to read files. By default they are
                those of the fit.

        Returns:
            A ``Predictions`` with one row for each input, in input order and on the CPU. Classes
            are always names, so the label 1 is predicted as ``"1"``.

        Raises:
            InputError: If the data cannot be read or does not suit the model, if none of several
                inputs gives a prediction, or if the model cannot give the ``interval``.
        """
        intervals = None
        if interval is not None:
            intervals = self.interval_rule(interval)

        domain = self.read(data, **reading)
        warn_of_damaged_columns(domain, self.schema, self.reference)

        all_rows = Split(domain.rows, np.arange(len(domain)))
        features, scores = batching.join_features_and_scores(self.batches_of(all_rows))
        report_failures(domain, features)  # It warns, or raises if all of several inputs failed.
        return build_predictions(domain, self.schema, self.decode(scores), features, intervals)

    def diagnose(self, data: object, **reading: Any) -> Diagnosis:
        """Say whether new data has drifted from the fit's target, and what accuracy to expect.

        Args:
            data: Anything that ``predict`` takes. Any labels in it are not used.
            reading: Arguments of ``PairedDataModule`` on how to read files. By default they are
                those of the fit.

        Returns:
            A ``Diagnosis`` with the kind of ``shift``, the ``columns`` that moved, any ``issues``,
            and where there can be one an ``estimate`` of the accuracy. The shift is "none",
            "class_shares" if other shares of the classes would explain it, or "inputs".

        Raises:
            InputError: If the fit had no target of 20 rows or more to compare with, or if the data
                cannot be read or does not suit the model.

        Example:
            >>> import numpy as np
            >>> from ckb_lightning import AdaptiveClassifier
            >>> source, target = np.random.default_rng(0).normal(size=(2, 100, 3))
            >>> model = AdaptiveClassifier(steps=50).fit(source, source[:, 0] > 0, X_target=target)
            >>> model.predictor_.diagnose(target).shift
            'none'
            >>> model.predictor_.diagnose(target + 5).shift
            'inputs'
        """
        summary = self.new_summary()
        domain = self.read(data, **reading)
        for _ in self.summarise_in_parts(summary, domain, np.arange(len(domain))):
            pass  # Each turn adds a part of the rows to the summary.
        return summary.diagnose(summary.watched.drift())

    def decide_by(self, positive_class: object = None, threshold: float | None = None) -> None:
        """Set the class to find, and the probability from which it is predicted.

        A row that falls short of the threshold gets the likeliest of the other classes. With no
        threshold, every row gets its likeliest class. Both settings are saved and exported, and
        neither changes the probabilities.

        Args:
            positive_class: The name of the class to find. With None, it stays as it is. Of two
                classes, the default is one that has under 40% of the source, or else the second.
            threshold: A probability above 0 and below 1. With None, it stays as it is, unless the
                positive class changes, which drops it.

        Raises:
            InputError: If the model is a regression, if no class has that name, or if the
                threshold is no probability or has no positive class to apply to.
        """
        self.decision = self.decision.updated(self.schema, positive_class, threshold)

    @property
    def classes(self) -> list[str]:
        """The class names in the order of the probabilities, or a regression's output names."""
        return self.schema.outputs

    def save(self, path: StrPath) -> None:
        """Write the model to a checkpoint, which this and every later release can ``load``.

        The file holds the weights, the preprocessing, the decision rule and the reference, but no
        row of the data. The commands ``predict``, ``test``, ``suggest``, ``monitor`` and ``export``
        take it as their ``--ckpt_path``.

        Args:
            path: Where to write, such as "model.ckpt". An existing file is replaced in one step.

        Raises:
            InputError: If the path is no plain file, or its folder cannot be written to.
            OSError: If the disk is full. Any existing file is then left as it was.
        """
        checkpoints.write_checkpoint(self.to_checkpoint(), path)

    @classmethod
    def load(cls, path: StrPath | IO[bytes], backbone: nn.Module | None = None) -> "Predictor":
        """Open a file that ``save`` wrote, or the checkpoint of any fit of any release.

        The file is read as plain data and tensors, so it runs no code, and no backbone is
        downloaded. If the model is a subclass that overrides ``forward``, import that class first.

        Args:
            path: A path, an fsspec URL or an open binary file.
            backbone: Your own backbone, if the model was fitted with one.

        Returns:
            The predictor, in evaluation mode.

        Raises:
            InputError: If the file is no checkpoint of a trained model of this package, is from a
                release with a later format, or needs code that is absent.
        """
        return cls.from_checkpoint(checkpoints.read_checkpoint(path), backbone)

    @classmethod
    def load_pickled_estimator(cls, path: StrPath) -> "Predictor":
        """Open an estimator that release 0.3.0 wrote with ``pickle`` or ``joblib``.

        Unpickling can run any code, so open only a file that you trust. Then ``save`` the result,
        and use ``load`` from there on.

        Args:
            path: The pickle of a fitted ``AdaptiveClassifier`` or ``AdaptiveRegressor`` alone.

        Returns:
            The estimator's predictor, in evaluation mode.

        Raises:
            InputError: If the file holds anything else, or cannot be unpickled.
        """
        return cls.from_checkpoint(read_pickled_estimator(path))

    def forward(self, inputs: Inputs) -> Tensor:
        """Return a batch's logits, or its values in the labels' own units, (n, outputs)."""
        with evaluating(self):  # The network is shared with any module that is still training.
            if self.custom_model is not None:
                return self.custom_model.forward(inputs)
            return self.network(inputs)

    # From data to scores

    def read(self, data: object, **reading: Any) -> Domain:
        """Read data in the form that the model takes. The arguments are those of ``predict``."""
        if not self.schema.shape:  # It is empty if a sample is a list or a dict of tensors.
            raise InputError("A sample has several inputs. Use predict_step, or Trainer.predict.")
        return read_inputs(data, self.schema, reading)

    def attach(self, data: DomainPair, embeds: bool = True) -> None:
        """Make a source and a target give their rows in the form that this model takes.

        Args:
            data: The two domains, which are changed in place.
            embeds: Whether a frozen backbone runs over each domain once, so that its embeddings
                stand in for the inputs. Turn it off if the caller needs the inputs themselves.
        """
        embedder = None
        if embeds and self.network.takes_embeddings:  # Only a frozen backbone can run beforehand.
            embedder = FrozenBackbone(self.network)
        # The last two arguments keep rows that the model has learnt out of tests and validation.
        data.use_schema(self.schema, embedder, self.trained_on, self.learnt_source)

    @torch.no_grad()
    def outputs(self, batch: DomainBatch, is_source: bool = False) -> Outputs:
        """Return the embeddings, features and scores of a batch, in evaluation mode.

        Args:
            batch: Rows of one domain, on any device. It may be empty.
            is_source: Whether they are the source's. Batch norm may keep statistics for each
                domain, and then uses the source's in place of the target's.

        Returns:
            Tensors (n, width) of float32 or float64. Values are in the labels' own units.
        """
        if not batch.n_rows:
            return forward_pass.empty_outputs(self.network)

        inputs = forward_pass.prepare_inputs(self.network, batch.inputs)
        with evaluating(self):
            embeddings, features, scores = forward_pass.run_network(
                self.network, self.custom_model, inputs, is_source, batch.source_ids
            )
        if is_source:
            # If a regression's network was trained on a teacher model's pseudo-labels for the
            # target, its values have their mean and spread, even for source rows. This gives them
            # the source labels' instead. For any other model ``label_moments`` is empty, and the
            # scores stay as they are.
            scores = rescale_to_source(scores, self.estimates.label_moments)
        return Outputs(embeddings, features, forward_pass.to_label_units(scores, self.schema))

    def batches_of(self, split: Split, is_source: bool = False) -> Iterator[Outputs]:
        """Yield the ``outputs`` of a split's rows, a batch at a time and in order."""
        for positions in batching.batch_positions(split):
            yield self.outputs(batching.load_batch(self.network, split, positions), is_source)

    def outputs_of(self, split: Split, is_source: bool = False) -> Outputs:
        """Return the ``outputs`` of all of a split's rows together, on the CPU."""
        batches = self.batches_of(split, is_source)
        return batching.join_outputs(batches, forward_pass.score_dtype(self.schema))

    # From scores to predictions

    def predict_batch(self, inputs: Inputs) -> dict[str, Tensor]:
        """Predict one batch that is already in the form that the model takes.

        Returns:
            The ``predictions``, which are class indices or values, and the entry ``embeddings``.
            Despite its name, that holds the bottleneck's features and not the backbone's output. A
            classifier adds ``confidence`` and ``probabilities``. A row that gave no prediction has
            NaN, and the class index -1.
        """
        outputs = self.outputs(DomainBatch(inputs))
        entries = self.decode(outputs.scores)._asdict()
        entries["embeddings"] = outputs.features.float()
        return {name: values for name, values in entries.items() if values is not None}

    def decode(self, scores: Tensor) -> Decoded:
        """Turn logits into classes by the decision rule. A regression's values stay as they are."""
        # This is float32, or float64 for a regression whose labels need it, such as timestamps.
        scores = scores.to(forward_pass.score_dtype(self.schema))
        if self.is_classifier:
            return decode_logits(scores, self.positive_index, self.decision.threshold)
        return Decoded(scores)

    @property
    def is_classifier(self) -> bool:
        return self.schema.task.is_classification

    @property
    def positive_index(self) -> int | None:
        """The index of the positive class, which is the class to find, if there is one."""
        return self.decision.positive_index(self.schema)

    @property
    def rare_class(self) -> str | None:
        """The name of the positive class, if it is under a quarter of the source."""
        class_counts = self.schema.counts  # It is empty if the source's counts are not known.
        positive = self.positive_index
        if positive is None or not class_counts:
            return None
        if class_counts[positive] >= _RARE_CLASS_FRACTION * sum(class_counts):
            return None
        return self.classes[positive]

    def interval_rule(self, coverage: float) -> IntervalRule:
        """Return the function that gives a regression's predictions their intervals.

        Args:
            coverage: The fraction of the true values that the intervals should hold.

        Raises:
            InputError: If the model is a classifier, the coverage is not between 0 and 1, or the
                fit gave no estimate of its errors.
        """
        self.check_interval(coverage)
        profiles = self.estimates.interval_profiles()
        if not profiles:
            raise InputError(
                "An interval needs a model from method/recommended that has an estimate of its "
                f"error, or a random sample of labels as {setting('target_labels')}."
            )
        multiples = [profile.multiple(coverage) for profile in profiles]
        return IntervalRule(profiles, multiples, self.lowest_values)

    @property
    def lowest_values(self) -> list[float]:
        """For each output of a regression, 0 if it is never negative, or else minus infinity."""
        floor = self.network.calibration.floor or [-math.inf] * len(self.classes)
        return [0.0 if math.isfinite(score) else score for score in floor]

    def check_interval(self, coverage: float) -> None:
        """Refuse an interval for a classifier, or one whose coverage is not between 0 and 1."""
        if self.is_classifier:
            raise InputError("Only a regression has intervals. For classes, use the confidence.")
        if not 0 < coverage < 1:
            raise InputError(f"interval is {coverage}. Give a share between 0 and 1, such as 0.9.")

    # Tallies and summaries

    def new_outcomes(self) -> Outcomes:
        """Return an empty tally of this model's predictions."""
        estimates = self.estimates
        return Outcomes(
            self.schema, self.positive_index, estimates.class_weights, estimates.error_profiles
        )

    def count(self, outcomes: Outcomes, scores: Tensor, labels: Tensor | None = None) -> None:
        """Add the predictions for some scores to a tally, with their true labels if any."""
        summaries.add_to_tally(outcomes, self.decode(scores.cpu()), labels)

    def tally(self, split: Split, is_source: bool = False) -> Outcomes:
        """Predict a split, and return the tally of its predictions against any labels it has."""
        outcomes = self.new_outcomes()
        batches = zip(self.batches_of(split, is_source), batching.batch_labels(split), strict=True)
        for outputs, labels in batches:
            self.count(outcomes, outputs.scores, labels)
        return outcomes

    def build_reference(self, data: DomainPair) -> None:
        """Set the ``reference`` from a sample of the fit's data, which must have a target."""
        self.reference = summaries.build_reference(self, data)

    def new_summary(self) -> BatchSummary:
        """Return an empty summary of later rows, to compare with the fit's target.

        A checkpoint from before its fit's end has no reference. If it names the fit's files, one
        is built from those, and is kept.

        Raises:
            InputError: If the fit's target was absent or too small, or its files cannot be read
                or have changed.
        """
        if self.reference is None and self.fit_data.settings:
            self.reference = summaries.rebuild_reference(self, self.fit_data)
        if self.reference is None or self.reference.target is None:
            raise InputError(
                "The model has no target to compare with. Fit it with a target of "
                f"{MIN_TARGET_ROWS} rows or more, as X_target or in a PairedDataModule."
            )
        return BatchSummary(self.reference, self.new_outcomes())

    def summarise_in_parts(
        self, summary: BatchSummary, domain: Domain, rows: np.ndarray, labels: Tensor | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Predict some rows, and add them to a summary a part at a time as the caller iterates.

        Args:
            summary: A result of ``new_summary``, which is changed in place.
            domain: The data that the rows belong to.
            rows: The indices in the domain of the rows to add.
            labels: The true labels of the whole domain, if it has any.

        Yields:
            The indices of each part's rows that gave a prediction, and their embeddings.
        """
        yield from summaries.summarise_in_parts(self, summary, domain, rows, labels)

    # The contents of a checkpoint

    def to_checkpoint(self) -> Checkpoint:
        """Return what ``save`` writes: the model's ``description``, and its weights on the CPU."""
        if isinstance(self.custom_model, subclasses.CustomModel):
            # The user's module has to be rebuilt on loading, so it saves itself.
            return self.custom_model.to_checkpoint()
        weights = checkpoints.network_weights(self.network)
        return {"ckb": self.description(), "state_dict": weights}

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, backbone: nn.Module | None = None
    ) -> "Predictor":
        """Do what ``load`` does, for a checkpoint that has been read and migrated already."""
        saved = checkpoint["ckb"]
        if saved["schema"] is None:
            raise InputError("The checkpoint's model is not trained. Give the last.ckpt of a fit.")
        if saved["custom_forward"]:  # The model is a user's subclass, whose code is needed.
            predictor = subclasses.load_custom_model(checkpoint, backbone).predictor
            assert isinstance(predictor, Predictor)
            return predictor

        # New layers draw weights, which are replaced at once. The caller's random state is kept.
        with seeded_torch(seed=0):
            network = Network(restore_backbone(saved["backbone"], backbone), **saved["network"])
            predictor = cls(network, Schema.from_dict(saved["schema"]))
            network.adopt_schema(predictor.schema)  # It sets the scaling of inputs and labels.

        predictor.restore(saved)
        predictor.remember_fit_data(checkpoint)
        checkpoints.load_network_weights(predictor, checkpoint)
        return predictor.eval()

    def description(self) -> dict[str, Any]:
        """Return all but the weights as plain data, which is a checkpoint's entry "ckb"."""
        custom_class = None
        if self.custom_model is not None:
            custom_class = subclasses.class_path(self.custom_model)

        reference_state = None
        if self.reference is not None:
            reference_state = self.reference.state()

        return describe_network(self.network, self.schema.task) | {
            "schema": self.schema.to_dict(),
            "custom_forward": custom_class,
            "temperature": self.network.calibration.temperature,
            "class_offsets": self.network.calibration.class_offsets,
            "floor": self.network.calibration.floor,
            "decision": asdict(self.decision),
            "estimates": self.estimates.state(),
            "reference": reference_state,
            "trained_on": self.trained_on,
            "learnt_source": self.learnt_source,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Take on the fit's results from a ``description``. The weights and the schema stay."""
        self.network.calibration.temperature = saved["temperature"]
        self.network.calibration.class_offsets = saved["class_offsets"]
        self.network.calibration.floor = saved.get("floor")  # Not every checkpoint has this entry.
        self.decision = Decision(**saved["decision"])
        self.estimates = FitEstimates.from_state(saved["estimates"])
        self.trained_on = dict(saved["trained_on"])
        self.learnt_source = saved.get("learnt_source")  # Not every checkpoint has this entry.

        self.reference = None
        if saved["reference"]:
            self.reference = Reference.from_state(saved["reference"])

    def remember_fit_data(self, checkpoint: Checkpoint) -> None:
        """Note how a checkpoint's fit read its data, in case that has to be read again."""
        state = checkpoint.get("PairedDataModule", {})  # Lightning stores its state there.
        self.fit_data = summaries.FitData(checkpoints.data_settings(checkpoint), state)

    @property
    def source_digest(self) -> str | None:
        """The digest of the content of the fit's source, or None if that is not known."""
        contents = self.fit_data.state.get("contents", {})
        if "source" not in contents:
            return self.learnt_source
        _path, digest = contents["source"]
        return digest

    def forget_fit(self) -> None:
        """Drop the calibration, ``estimates`` and reference, which further training makes stale."""
        self.network.calibration = Calibration()
        self.estimates = FitEstimates()
        self.reference = None
        self.fit_data = summaries.FitData(settings={}, state={})


def as_predictor(model: object) -> Predictor:
    """Return the ``Predictor`` behind whatever a user passes as a model.

    Args:
        model: A ``Predictor``, a checkpoint's path, a fitted estimator, or a trained
            ``CKBClassifier`` or ``CKBRegressor``.

    Raises:
        InputError: If it is none of those.
    """
    if isinstance(model, str | os.PathLike):
        return Predictor.load(model)

    of_estimator = getattr(model, "predictor_", None)
    of_module = getattr(model, "predictor", None)
    for candidate in (model, of_estimator, of_module):
        if isinstance(candidate, Predictor):
            return candidate
    raise InputError(
        f"The {type(model).__name__} is no trained model of this package. Give a Predictor, a "
        "checkpoint's path, or a fitted estimator, CKBClassifier or CKBRegressor."
    )


def describe_network(network: Network, task: Task) -> dict[str, Any]:
    """Return the part of a checkpoint's entry "ckb" that even an untrained network has.

    A LightningModule that has seen no data saves this alone. The schema None marks it as untrained.
    """
    return {
        "format_version": CHECKPOINT_VERSION,
        "task": task.name,
        "backbone": network.backbone.description,
        "network": network.architecture(),
        "schema": None,
    }
