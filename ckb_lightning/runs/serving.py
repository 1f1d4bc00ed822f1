"""The work of the commands that come after a fit: predict, test, suggest and monitor.

They apply a ``Predictor``, the trained model, to the target of a ``DomainPair``, which reads the
data. Nothing here imports Lightning, so that these commands start quickly.

``target_labels`` are true labels for a few of the target's rows, usually in a CSV file that
``suggest`` wrote and someone filled in. A fit may train on them, or a test may score on them.
Without any that the model has not seen, a test scores on the labels in the target's own file. An
*item* is a row's name in files, such as an image's path or a row number.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from ckb_lightning.advice import guarantees, suggestions
from ckb_lightning.advice.model_comparison import compare_models
from ckb_lightning.core.defaults import DEFAULT_SUGGESTED_ROWS, DEFAULT_WANTED_ACCURACY
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.labelling.intervals import IntervalRule
from ckb_lightning.monitoring.commands import CallFiles
from ckb_lightning.monitoring.report import monitor_data
from ckb_lightning.prediction.checkpoints import Checkpoint, data_settings, read_checkpoint
from ckb_lightning.prediction.predictions import ColumnCheck
from ckb_lightning.prediction.predictor import Predictor, as_predictor
from ckb_lightning.prediction.source_copies import SourceCopies
from ckb_lightning.readers.batch_names import Period
from ckb_lightning.reports.heat_map_files import check_heat_map_request, write_heat_maps
from ckb_lightning.reports.label_file import write_label_file
from ckb_lightning.reports.prediction_file import PredictionFile
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.setting_errors import check_known
from ckb_lightning.runs.stored_data_settings import remembered_data_settings
from ckb_lightning.storage.files import StrPath, check_not_input, unused_path


class WrittenPredictions(NamedTuple):
    """A CSV file of predictions that has been written.

    Attributes:
        path: Where the file is.
        count: The number of rows that it predicts.
    """

    path: Path
    count: int  # type: ignore[assignment]  # It hides the method tuple.count.


def monitor(
    model: object,
    data: Any,
    *,
    by: str | None = None,
    period: Period | None = None,
    output: StrPath | None = None,
    append: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Check new data for drift, and estimate how well a model does on it, as ``ckb monitor`` does.

    The result is the content of ``monitor.json``.

    Args:
        model: A checkpoint's path, a ``Predictor``, or a fitted estimator or module.
        data: Anything that a ``PairedDataModule`` takes as a target. Any labels are scored.
        by: A table's column. Each of its values, or each period of its dates, makes a batch.
        period: The span of dates in one batch. By default it is a month.
        output: A folder for ``monitor.json`` and ``monitor.html``. By default nothing is written.
        append: Whether to keep the earlier batches in that folder.
        reading: Arguments of the ``PairedDataModule`` that say how to read the data, such as
            ``label_column``. By default they are those of the fit.

    Raises:
        InputError: If an argument is unknown, or the data does not suit the model.
    """
    check_known(reading, DomainPair.setting_names())
    if isinstance(model, str | os.PathLike):
        serving = Serving.from_checkpoint_file(model, reading | {"target": data})
        serving.predictor.to(device_for("auto"))
    else:
        serving = Serving(as_predictor(model), DomainPair(target=data, **reading))
    return serving.monitor(by, period, output, append)


@dataclass
class Serving:
    """A trained model together with the data to apply it to. Each command is a method.

    Attributes:
        predictor: The trained model.
        data: The target, and any ``target_labels``.
        decision: The positive class and threshold that the user asks for, if any.
        protected_files: Files that no output may replace, such as the checkpoint. The files of
            ``data`` are protected in any case.
        fit_labels_file: The file of ``target_labels`` that the fit was given, if the fit had this
            same target.
        labels_are_for_testing: Whether the user gave the ``target_labels`` with a checkpoint, and
            so expects a test to score on them.
        checkpoint_path: The file that the model came from, if any.
        given_settings: The names of the data's settings that the user gave with that file.
    """

    predictor: Predictor
    data: DomainPair
    decision: DecisionRequest = field(default_factory=DecisionRequest)
    protected_files: Sequence[StrPath | None] = ()
    fit_labels_file: str | None = None
    labels_are_for_testing: bool = False
    checkpoint_path: StrPath | None = None
    given_settings: Sequence[str] = ()

    @classmethod
    def from_checkpoint_file(
        cls, path: StrPath, given_data: Mapping[str, Any], backbone: nn.Module | None = None
    ) -> Self:
        """Load a checkpoint's model, with the data of its fit unless the user gives other data.

        Args:
            path: The checkpoint.
            given_data: The user's arguments of ``DomainPair``, which override the fit's. A value
                of None counts as not given.
            backbone: The user's own module, if the model was fitted with one.
        """
        checkpoint = read_checkpoint(path)
        given_data = {name: value for name, value in given_data.items() if value is not None}
        # This leaves out the fit's settings that no longer hold, such as a replaced target's sheet.
        fit_data = remembered_data_settings(checkpoint, given_data)

        # The model has learnt the fit's target_labels, so they are not passed on to be tested on.
        fit_labels_file = fit_data.pop("target_labels", None)
        if "target" in given_data:  # The fit's labels may be for other rows.
            fit_labels_file = None

        data_arguments = fit_data | given_data
        return cls(
            predictor=Predictor.from_checkpoint(checkpoint, backbone),
            data=DomainPair(**data_arguments),
            protected_files=[path, *data_files_of_fit(checkpoint)],
            fit_labels_file=fit_labels_file,
            labels_are_for_testing="target_labels" in given_data,
            checkpoint_path=path,
            given_settings=list(given_data),
        )

    def predict(
        self,
        output: StrPath | None = None,
        probabilities: bool = False,
        embeddings: bool = False,
        interval: float | None = None,
        heat_map_folder: StrPath | None = None,
    ) -> WrittenPredictions:
        """Write the target's predictions to a CSV file.

        A table's file is read a piece at a time. With ``target_labels`` to match to its rows, it is
        read whole, as one piece.

        Args:
            output: The CSV file. By default it is ``predictions.csv``, or a name that is not taken.
            probabilities: Whether to add a column for each class.
            embeddings: Whether to add each row's features, which the model's last layer takes.
            interval: In regression, add a range that should cover this fraction of the true values.
            heat_map_folder: A new folder for a picture of where the model looks in each image.
        """
        path, intervals = self.prepare_predictions(output, interval, heat_map_folder)
        predictor = self.predictor

        # This gathers, over all the pieces, how the columns differ from those of the fit. The
        # ``reference`` is the fit's summary of its data.
        column_check = ColumnCheck(predictor.schema, predictor.reference)
        with PredictionFile(path, predictor, probabilities, embeddings, intervals) as file:
            for piece in self.data.pieces():
                column_check.add(piece)
                file.name_rows_by(piece)  # The next rows are written under this piece's items.
                for inputs in self.data.piece_batches(piece):
                    file.write(predictor.predict_batch(inputs))
        column_check.warn()

        self.write_heat_maps(heat_map_folder)
        return WrittenPredictions(path, file.count)

    def prepare_predictions(
        self, output: StrPath | None, interval: float | None, heat_map_folder: StrPath | None
    ) -> tuple[Path, IntervalRule | None]:
        """Check the arguments of ``predict``, and make the model ready to predict.

        Returns:
            The file to write, and what gives each predicted value its interval. With no
            ``interval``, the second is None.
        """
        if heat_map_folder is not None:
            folder = Path(heat_map_folder).expanduser()
            check_heat_map_request(self.predictor, folder, self.data.target)
        path = Path(output or unused_path(Path("predictions.csv")))
        self._check_output(path)

        if self.data.target_labels is not None:  # They may set a threshold or the intervals.
            self.predictor.attach(self.data)
            self._hide_copies_of_source()
        self._prepare_predictor()
        if interval is None:
            return path, None
        return path, self._interval_rule(interval)

    def write_heat_maps(self, folder: StrPath | None) -> None:
        """Draw where the model looks in each of the target's images, if there is a ``folder``."""
        if folder is not None:
            # "test" is the target's own test part if a benchmark has one, and otherwise all of it.
            target = self.data.domain("test")
            write_heat_maps(self.predictor, target, Path(folder).expanduser())

    def test(
        self, wanted_accuracy: float = DEFAULT_WANTED_ACCURACY, against: StrPath | None = None
    ) -> dict[str, Any]:
        """Score the model on the target's labelled rows that it was not trained on.

        Args:
            wanted_accuracy: The accuracy, between 0 and 1, for which to find a confidence above
                which predictions are proven to have it.
            against: Another checkpoint to compare the model with. That needs no labels.

        Returns:
            The scores, and what a random sample proves, by names such as ``test/accuracy``. Any
            comparison is under ``against``, and stands alone if no rows can give fair scores.

        Raises:
            InputError: If there is neither a row to score nor a model to compare with.
        """
        if not 0 < wanted_accuracy < 1:
            raise InputError(f"wanted_accuracy is {wanted_accuracy}. Give a share, such as 0.9.")
        predictor = self.predictor
        data = self.data
        # This tells the data which target rows the model was trained on. The check below needs
        # that, and comes before ``_prepare_predictor``, which attaches again and sets a threshold.
        predictor.attach(data)
        # ``matched_target_labels`` is None if none were given, and
        # ``unseen_target_labels`` is None too if the model was trained on all of them.
        expects_test_on_labels = self.labels_are_for_testing and data.matched_target_labels()
        if expects_test_on_labels and not data.unseen_target_labels():
            raise InputError(
                "The model was trained on all of the target_labels, so they cannot test it. "
                "Label the rows of 'ckb suggest --random true', or leave the file out."
            )
        self._hide_copies_of_source()
        self._prepare_predictor()

        comparison = {}
        if against is not None:
            comparison["against"] = compare_models(predictor, as_predictor(against), data)
            if not self._has_rows_to_score():
                return comparison

        labelled_rows = data.require_scoring_split().labelled()
        scores = predictor.tally(labelled_rows).scores()
        result = {f"test/{name}": value for name, value in scores.items()}
        # This adds the counts of rows, and what they prove. It warns if they are no random sample.
        result |= guarantees.derive_guarantees(predictor, data, wanted_accuracy)
        return result | comparison

    def suggest(
        self,
        count: int = DEFAULT_SUGGESTED_ROWS,
        output: StrPath | None = None,
        random: bool = False,
        against: StrPath | None = None,
    ) -> list[str]:
        """Return the names of the target's items that are most worth labelling.

        Args:
            count: The number of items.
            output: A CSV file to write them to, for someone to fill in.
            random: Whether to draw a random sample instead, on which to test the model.
            against: Another checkpoint. The items are then those that show soonest which of the two
                models is better.
        """
        if output is not None:
            self._check_output(output, against)
        other_model = None
        if against is not None:
            other_model = as_predictor(against)

        # A further round of labelling builds on the fit's target_labels, which the new file keeps.
        is_next_round = not random and other_model is None and self.data.target_labels is None
        if is_next_round and self.fit_labels_file and os.path.isfile(self.fit_labels_file):
            self.data.target_labels = self.fit_labels_file

        items = suggestions.suggest(self.predictor, self.data, count, random, other_model)
        if output is not None:
            selection = self._selection_name(random, is_comparison=other_model is not None)
            write_label_file(output, items, self.data, selection)
        return items

    def monitor(
        self,
        by: str | None = None,
        period: Period | None = None,
        output: StrPath | None = None,
        append: bool = False,
    ) -> dict[str, Any]:
        """Check the target for drift from the fit's, and return the content of ``monitor.json``.

        The arguments are those of the function ``monitor`` above.
        """
        self._prepare_predictor()
        return monitor_data(self.predictor, self.data, by, period, output, append, self._files())

    def _files(self) -> CallFiles:
        """Return where the model and the data are, as a command would have to name them."""
        settings = self.data.settings
        if self.checkpoint_path is None or settings["target"] is None:
            return CallFiles()

        decision = {}
        if self.decision != DecisionRequest():
            decision = asdict(self.predictor.decision)
        return CallFiles(
            checkpoint=os.path.abspath(os.path.expanduser(self.checkpoint_path)),
            source=settings["source"],
            data={name: settings[name] for name in ("target", *self.given_settings)},
            decision=decision,
        )

    def _prepare_predictor(self) -> None:
        """Have the data read in the model's form, and give the model any requested threshold."""
        self.predictor.attach(self.data)
        self.decision.apply(self.predictor, self.data)

    def _hide_copies_of_source(self) -> None:
        """Keep any score from counting the rows that the model learnt from its source."""
        target = self.data.domain("test")
        if target.labels is None and self.data.target_labels is None:
            return

        copies = SourceCopies(self.predictor, self.data.source)
        self.data.hide_from_scores(copies.find(target))

        # If the fit took its target from its source's table, a filled-in copy is a likely test.
        if self.data.has_learnt_one_table() and target.labels is not None and not copies.has_source:
            warn(
                "The table that the model learnt has changed or is gone, so its rows cannot be "
                f"recognised. Make sure that {target.name} has only rows that were blank then."
            )

    def _interval_rule(self, coverage: float) -> IntervalRule:
        """Return what gives each value of a regression its prediction interval.

        The interval should hold the fraction ``coverage`` of the true values. It is measured on
        ``target_labels`` that the model was not trained on, if there are any. Otherwise it comes
        from the error that the fit estimated.
        """
        self.predictor.check_interval(coverage)
        if self.data.unseen_target_labels() is not None:
            return guarantees.conformal_intervals(self.predictor, self.data, coverage)
        if self.data.matched_target_labels() is not None:
            warn("The model was trained on the target_labels, so its estimate sets the interval.")
        return self.predictor.interval_rule(coverage)

    def _has_rows_to_score(self) -> bool:
        """Return whether there are labelled rows, other than those on which two models disagree.

        Rows that were chosen for a disagreement can rank the two models, but would bias a score.
        """
        target_labels = self.data.matched_target_labels()
        # ``choice_methods`` says how each row was chosen for labelling, in the words that
        # ``_selection_name`` gives. It is read back from the file that ``suggest`` wrote.
        if target_labels and set(target_labels.choice_methods.values()) == {"disagreement"}:
            return False
        return len(self.data.scoring_split().labelled()) > 0

    def _selection_name(self, is_random: bool, is_comparison: bool) -> str:
        """Return the word by which the file of suggestions records how its rows were chosen.

        A later test reads it, to know whether the rows are a random sample. Two regressions are
        compared on random rows, as they have no classes on which to disagree.
        """
        if is_comparison and self.predictor.is_classifier:
            return "disagreement"
        if is_comparison or is_random:
            return "random"
        return "suggested"

    def _check_output(self, output: StrPath, *further_inputs: StrPath | None) -> None:
        """Raise an ``InputError`` if writing ``output`` would replace one of the inputs."""
        data_files = _data_files(self.data.settings)
        check_not_input(output, *self.protected_files, *further_inputs, *data_files)


def device_for(accelerator: str) -> torch.device:
    """Return the device that one of Lightning's names for an accelerator stands for.

    Args:
        accelerator: ``"auto"``, ``"cpu"``, ``"gpu"``, ``"cuda"`` or ``"mps"``.

    Raises:
        InputError: If this computer has no such device.
    """
    gpus = []
    if torch.cuda.is_available():
        gpus.append("cuda")
    if torch.backends.mps.is_available():
        gpus.append("mps")

    if gpus and accelerator in ("auto", "gpu"):
        return torch.device(gpus[0])
    if accelerator in ("auto", "cpu"):
        return torch.device("cpu")
    if accelerator in gpus:
        return torch.device(accelerator)
    raise InputError(f"There is no accelerator '{accelerator}' here. Give auto or cpu.")


def data_files_of_fit(checkpoint: Checkpoint) -> list[str]:
    """Return the paths of the data that a checkpoint's fit read."""
    return _data_files(data_settings(checkpoint))


def _data_files(settings: Mapping[str, Any]) -> list[str]:
    """Return the paths of the sources, the target and the labels in the data's settings."""
    paths = []
    for name in ("source", "target", "target_labels"):
        value = settings.get(name)
        if isinstance(value, list):
            paths.extend(value)
        elif value:
            paths.append(value)
    return paths
