"""The predictions file."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Callback
from torch import Tensor

from ckb_lightning.data import PairedDataModule
from ckb_lightning.distributed import gather_objects, rank_and_size
from ckb_lightning.errors import InputError
from ckb_lightning.files import StrPath, as_text, csv_writer, replacing
from ckb_lightning.modules.predictions import check_columns, report_failures
from ckb_lightning.readers.domain import Domain
from ckb_lightning.schema import Schema


class PredictionFile:
    """Streams batches into a CSV file, which appears once it is complete.

    Every rank calls ``write`` for each turn of the loader, and the first rank writes. With no
    ``domain``, items are row numbers.
    """

    def __init__(
        self,
        path: StrPath,
        domain: Domain | None,
        schema: Schema,
        probabilities: bool = False,
        embeddings: bool = False,
        radius: list[float] | None = None,
    ) -> None:
        if probabilities and schema.task == "regression":
            raise InputError("A regression has no class probabilities. Leave that option out.")
        self.path, self.domain, self.schema = Path(path), domain, schema
        self.extras = ["probabilities"] * probabilities + ["embeddings"] * embeddings
        self.count, self.radius = 0, radius
        self._failed: list[int] = []
        self._stack = ExitStack()
        self._writer: Any = None

    def __enter__(self) -> Self:
        if rank_and_size()[0] == 0:
            path = self._stack.enter_context(replacing(self.path))
            file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
            self._writer = csv_writer(self._stack.enter_context(file))
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)
        if self._failed and error[0] is None and self.domain is not None:
            report_failures(self.domain, self._failed)

    def write(self, outputs: dict[str, Tensor]) -> dict[str, np.ndarray]:
        """Add one batch of ``predict_step`` from each rank, and return them joined."""
        parts = gather_objects({key: value.float().cpu().numpy() for key, value in outputs.items()})
        batch = {key: np.concatenate([part[key] for part in parts]) for key in outputs}
        if self._writer is not None:
            if not self.count:
                self._writer.writerow(map(as_text, self._header(batch["embeddings"].shape[1])))
            self._writer.writerows(self._row(batch, i) for i in range(len(batch["embeddings"])))
        self.count += len(batch["embeddings"])
        return batch

    def _header(self, width: int) -> list[str]:
        names = self.schema.outputs
        if self.schema.task == "classification":
            header = ["item", "prediction", "confidence"]
        else:
            header = ["item", "prediction", *(f"prediction_{name}" for name in names[1:])]
        if self.radius:
            suffixes = ["", *(f"_{name}" for name in names[1:])]
            header += [end + suffix for suffix in suffixes for end in ("low", "high")]
        if "probabilities" in self.extras:
            header += [f"probability_{name}" for name in names]
        if "embeddings" in self.extras:
            header += [f"embedding_{number}" for number in range(width)]
        return header

    def _row(self, batch: dict[str, np.ndarray], i: int) -> list[str]:
        if self.schema.task == "classification":
            label = self.schema.outputs[int(batch["predictions"][i])]
            cells = [as_text(label), f"{batch['confidence'][i]:.6g}"]
        else:
            cells = list(map(str, batch["predictions"][i]))
            for value, reach in zip(batch["predictions"][i], self.radius or (), strict=False):
                cells += [str(value - reach), str(value + reach)]
        cells += [f"{value:.6g}" for key in self.extras for value in batch[key][i].tolist()]
        if np.isnan(batch["embeddings"][i]).any():
            self._failed.append(self.count + i)
            cells = [""] * len(cells)
        row = self.count + i
        return [str(row) if self.domain is None else as_text(self.domain.item(row)), *cells]


def paired_data(trainer: Trainer) -> Any:
    """The Trainer's ``PairedDataModule``, or None with the user's own loaders."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    return data if isinstance(data, PairedDataModule) else None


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
        self.radius, self.count, self._stack = radius, 0, ExitStack()

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = paired_data(trainer)
        if data is None and trainer.world_size > 1:
            raise InputError("Your own loader's rows lose their order across devices. Use one.")
        domain = data.domain("test") if data else None
        schema: Any = data.schema if data else pl_module.schema
        if domain is not None and trainer.is_global_zero:
            check_columns(domain, schema, getattr(pl_module, "reference", None))
        file = PredictionFile(
            self.path, domain, schema, self.probabilities, self.embeddings, self.radius
        )
        self._file = self._stack.enter_context(file)

    def on_predict_batch_end(  # type: ignore[override]
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        self._file.write(outputs)
        self.count = self._file.count

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stack.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stack.__exit__(type(exception), exception, exception.__traceback__)
