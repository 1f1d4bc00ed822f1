"""The callback that writes what ``trainer.predict`` gives."""

from contextlib import ExitStack
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback

from ckb_lightning.core.errors import InputError
from ckb_lightning.data.module import paired_data
from ckb_lightning.prediction.predictions import ColumnCheck
from ckb_lightning.prediction.predictor import as_predictor
from ckb_lightning.reports.prediction_file import PredictionFile
from ckb_lightning.storage.files import StrPath


class PredictionWriter(Callback):
    """Writes what ``trainer.predict`` gives, from any number of ranks.

    Pass ``return_predictions=False`` to ``predict``, and memory stays constant. With your own
    loader, items are row numbers, and it needs a single process.

    Args:
        path: The CSV file.
        probabilities: Add a column for each class.
        embeddings: Add a column for each of the bottleneck's features.
        radius: In regression, add columns ``low`` and ``high``, so far from each value.
    """

    def __init__(
        self,
        path: StrPath,
        probabilities: bool = False,
        embeddings: bool = False,
        radius: list[float] | None = None,
    ) -> None:
        self.path, self.probabilities, self.embeddings = path, probabilities, embeddings
        self.radius = radius
        self.count = 0
        self._open_files = ExitStack()

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        data = paired_data(trainer)
        if data is None and trainer.world_size > 1:
            raise InputError("Your own loader's rows lose their order across devices. Use one.")
        ours = next((part for part in module.modules() if hasattr(part, "predictor")), module)
        predictor = as_predictor(ours)
        file = PredictionFile(
            self.path, predictor, self.probabilities, self.embeddings, self.radius
        )
        self._file = self._open_files.enter_context(file)
        if data is None:
            return
        file.name_rows_by(data.domain("test"))
        if trainer.is_global_zero:
            column_check = ColumnCheck(predictor.schema, predictor.reference)
            column_check.add(data.domain("test"))
            column_check.warn()

    def on_predict_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        self._file.write(outputs)
        self.count = self._file.count

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._open_files.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._open_files.__exit__(type(error), error, error.__traceback__)
