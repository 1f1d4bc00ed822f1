"""What the commands after a fit do. They take a ``Predictor``, and need no Lightning."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from ckb_lightning.advice import guarantees, heat_maps, suggestions
from ckb_lightning.advice.model_comparison import against as compare_with
from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.checkpoints import Checkpoint, data_settings, read_checkpoint
from ckb_lightning.prediction.predictions import ColumnCheck
from ckb_lightning.prediction.predictor import Predictor, as_predictor
from ckb_lightning.reports.monitor import monitor_data
from ckb_lightning.reports.monitored_batches import Period
from ckb_lightning.reports.prediction_file import PredictionFile
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.options import check_known
from ckb_lightning.runs.stored_data_settings import remembered_data
from ckb_lightning.storage.files import StrPath, check_not_input, unused_path


class WrittenPredictions(NamedTuple):
    path: Path
    count: int  # type: ignore[assignment]


def monitor(
    model: Any,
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
        period: By default a month.
        output: A folder for ``monitor.json`` and ``monitor.html``. By default nothing is written.
        append: Keep the folder's earlier batches.
        reading: Arguments of the DataModule, such as ``label_column``. By default the fit's.
    """
    check_known(reading, DomainPair.setting_names())
    if isinstance(model, str | os.PathLike):
        serving = Serving.open(model, reading | {"target": data})
        serving.predictor.to(device_for("auto"))
    else:
        serving = Serving(as_predictor(model), DomainPair(target=data, **reading))
    return serving.monitor(by, period, output, append)


def device_for(accelerator: str) -> torch.device:
    """Return the device that one of Lightning's names for an accelerator stands for."""
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    gpus = [name for name, is_there in usable.items() if is_there]
    choices = {"auto": [*gpus, "cpu"], "gpu": gpus, "cpu": ["cpu"]} | {
        name: [name] for name in gpus
    }
    if not choices.get(accelerator):
        raise InputError(f"There is no accelerator '{accelerator}' here. Give auto or cpu.")
    return torch.device(choices[accelerator][0])


@dataclass
class Serving:
    """A predictor and the data to apply it to. Each command is a method.

    Attributes:
        predictor: The model.
        data: Its target, and any ``target_labels``.
        decision: What the user asks of the decision rule.
        inputs: Further files that no output may replace.
        earlier_labels: The file of labels that the fit was given, if it was for this target.
        tests_given_labels: Whether the ``target_labels`` were given to test on.
    """

    predictor: Predictor
    data: DomainPair
    decision: DecisionRequest = field(default_factory=DecisionRequest)
    inputs: Sequence[StrPath | None] = ()
    earlier_labels: str | None = None
    tests_given_labels: bool = False

    @classmethod
    def open(
        cls, path: StrPath, given: Mapping[str, Any], backbone: nn.Module | None = None
    ) -> Self:
        """Load a checkpoint, with its fit's data under the ``given`` settings of the data."""
        checkpoint = read_checkpoint(path)
        given = {name: value for name, value in given.items() if value is not None}
        settings = remembered_data(checkpoint, given)
        earlier_labels = settings.pop("target_labels", None)
        return cls(
            Predictor.from_checkpoint(checkpoint, backbone),
            DomainPair(**settings | given),
            inputs=[path, *files_of_fit(checkpoint)],
            earlier_labels=None if "target" in given else earlier_labels,
            tests_given_labels="target_labels" in given,
        )

    def predict(
        self,
        output: StrPath | None = None,
        probabilities: bool = False,
        embeddings: bool = False,
        interval: float | None = None,
        heat_map_folder: StrPath | None = None,
    ) -> WrittenPredictions:
        """Write the target's predictions. A table's file is read a piece at a time."""
        path, radius = self.prepare_predictions(output, interval, heat_map_folder)
        predictor = self.predictor
        column_check = ColumnCheck(predictor.schema, predictor.reference)
        with PredictionFile(path, predictor, probabilities, embeddings, radius) as file:
            for piece in self.data.pieces():
                column_check.add(piece)
                file.name_rows_by(piece)
                for inputs in self.data.piece_batches(piece):
                    file.write(predictor.predict_batch(inputs))
        column_check.warn()
        self.write_heat_maps(heat_map_folder)
        return WrittenPredictions(path, file.count)

    def prepare_predictions(
        self, output: StrPath | None, interval: float | None, heat_map_folder: StrPath | None
    ) -> tuple[Path, list[float] | None]:
        """Check what ``predict`` is asked for, and return its file and any interval's radius."""
        if heat_map_folder is not None:
            folder = Path(heat_map_folder).expanduser()
            heat_maps.check_wanted(self.predictor, folder, self.data.target)
        path = Path(output or unused_path(Path("predictions.csv")))
        self._check_output(path)
        self._begin()
        return path, None if interval is None else self._radius(interval)

    def write_heat_maps(self, folder: StrPath | None) -> None:
        if folder is not None:
            target = self.data.domain("test")
            heat_maps.write_heat_maps(self.predictor, target, Path(folder).expanduser())

    def test(self, wanted_accuracy: float = 0.9, against: StrPath | None = None) -> dict[str, Any]:
        """Return the scores on the target's labelled rows, and what they prove."""
        if not 0 < wanted_accuracy < 1:
            raise InputError(f"wanted_accuracy is {wanted_accuracy}. Give a share, such as 0.9.")
        predictor, data = self.predictor, self.data
        predictor.attach(data)
        if self.tests_given_labels and data.answers() and not data.unseen_answers():
            raise InputError(
                "The model was trained on all of the target_labels, so they cannot test it. "
                "Label the rows of 'ckb suggest --random true', or leave the file out."
            )
        self._begin()
        comparison = {}
        if against is not None:
            comparison["against"] = compare_with(predictor, as_predictor(against), data)
            answers = data.answers()
            only_disputed = answers and set(answers.chosen.values()) == {"disagreement"}
            if only_disputed or not len(data.checked().labelled()):
                return comparison
        measured = predictor.tally(data.scorable().labelled()).scores()
        scores = {f"test/{name}": value for name, value in measured.items()}
        return scores | guarantees.check(predictor, data, wanted_accuracy) | comparison

    def suggest(
        self,
        count: int = 30,
        output: StrPath | None = None,
        random: bool = False,
        against: StrPath | None = None,
    ) -> list[str]:
        """Return the items to label, and write them to any ``output``."""
        if output is not None:
            self._check_output(output, against)
        other = None if against is None else as_predictor(against)
        is_next_round = not random and other is None and self.data.target_labels is None
        if is_next_round and self.earlier_labels and os.path.isfile(self.earlier_labels):
            self.data.target_labels = self.earlier_labels  # The new file has those too.
        items = suggestions.suggest(self.predictor, self.data, count, random, other)
        if output is not None:
            chosen = "random" if random or other is not None else "suggested"
            if other is not None and self.predictor.is_classifier:
                chosen = "disagreement"
            suggestions.write_questions(output, items, self.data, chosen)
        return items

    def monitor(
        self,
        by: str | None = None,
        period: Period | None = None,
        output: StrPath | None = None,
        append: bool = False,
    ) -> dict[str, Any]:
        """Check the target for drift from that of the fit, and return ``monitor.json``."""
        self._begin()
        return monitor_data(self.predictor, self.data, by, period, output, append)

    def _begin(self) -> None:
        self.predictor.attach(self.data)
        self.decision.apply(self.predictor, self.data)

    def _radius(self, level: float) -> list[float]:
        self.predictor.check_interval(level)
        if self.data.unseen_answers() is not None:
            return guarantees.conformal_radius(self.predictor, self.data, level)
        if self.data.answers() is not None:
            warn("The model was trained on the target_labels, so the ensemble sets the interval.")
        return self.predictor.radius(level).tolist()

    def _check_output(self, output: StrPath, *further_inputs: StrPath | None) -> None:
        check_not_input(output, *self.inputs, *further_inputs, *_data_files(self.data.settings))


def files_of_fit(checkpoint: Checkpoint) -> list[str]:
    """Return the paths of the data that a checkpoint's fit read."""
    return _data_files(data_settings(checkpoint))


def _data_files(settings: Mapping[str, Any]) -> list[str]:
    paths = []
    for name in ("source", "target", "target_labels"):
        value = settings.get(name) or []
        paths += value if isinstance(value, list) else [value]
    return paths
