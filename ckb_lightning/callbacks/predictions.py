"""The callback that writes the results of ``trainer.predict`` to a CSV file.

The callback opens, feeds and closes a ``PredictionFile``, which decides the file's columns. Its
``on_*`` methods are hooks of Lightning's ``Callback``, which the Trainer calls.
"""

from contextlib import ExitStack

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.data.module import paired_data
from ckb_lightning.labelling.intervals import IntervalRule
from ckb_lightning.prediction.predictions import ColumnCheck
from ckb_lightning.prediction.predictor import Predictor, as_predictor
from ckb_lightning.reports.prediction_file import PredictionFile
from ckb_lightning.storage.files import StrPath


class PredictionWriter(Callback):
    """Write the results of ``trainer.predict`` to one CSV file, from any number of devices.

    Pass ``return_predictions=False`` to ``predict``, and memory stays constant. With a loader of
    your own in place of a ``PairedDataModule``, rows are named by their numbers, and only a single
    process can predict.

    Args:
        path: The CSV file. It appears once it is complete.
        probabilities: Whether to add a column for each class.
        embeddings: Whether to add a column for each feature that the model's last layer takes.
            Despite the name, those are the output of its bottleneck, and not of its backbone.
        radius: In regression, half the width of each output's interval, in the labels' units.
            For widths that suit each row, give ``predictor.interval_rule(0.9)``. Either adds the
            columns ``low`` and ``high``.
    """

    def __init__(
        self,
        path: StrPath,
        probabilities: bool = False,
        embeddings: bool = False,
        radius: list[float] | IntervalRule | None = None,
    ) -> None:
        self.path = path
        self.probabilities = probabilities
        self.embeddings = embeddings
        self.radius = radius
        #: How many rows have been written.
        self.count = 0
        self._open_files = ExitStack()

    def _interval_rule(self) -> IntervalRule | None:
        if self.radius is None or isinstance(self.radius, IntervalRule):
            return self.radius
        return IntervalRule.constant(self.radius)

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Open the file, and warn of any columns of the data that look damaged."""
        data = paired_data(trainer)  # It is None with the user's own loader.
        if data is None and trainer.world_size > 1:
            raise InputError("Your own loader's rows lose their order across devices. Use one.")

        predictor = _find_predictor(module)
        file = PredictionFile(
            self.path, predictor, self.probabilities, self.embeddings, self._interval_rule()
        )
        self._file = self._open_files.enter_context(file)
        if data is None:
            return

        predicted_domain = data.domain("test")  # The target, or a benchmark's separate test set.
        file.name_rows_by(predicted_domain)
        if trainer.is_global_zero:
            # The reference holds aggregates of the fit's data, to compare these columns with.
            column_check = ColumnCheck(predictor.schema, predictor.reference)
            column_check.add(predicted_domain)
            column_check.warn()

    def on_predict_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: LightningModule, outputs: dict[str, Tensor], *_: object
    ) -> None:
        self._file.write(outputs)  # It gathers every process's batch, and only the first writes.
        self.count = self._file.count

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Close the file, which only now appears under its name, and report any failed rows."""
        self._open_files.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        """Discard the unfinished file."""
        # Unlike ``close``, this tells the file of the error, and so it is not put in place.
        self._open_files.__exit__(type(error), error, error.__traceback__)


def _find_predictor(module: LightningModule) -> Predictor:
    """Return the predictor of one of this package's modules, which a user's module may wrap."""
    for submodule in module.modules():
        if hasattr(submodule, "predictor"):
            return as_predictor(submodule)
    return as_predictor(module)  # This raises the error that says what the module should be.
