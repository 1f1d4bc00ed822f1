"""The CSV file of predictions."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from ckb_lightning.core.distributed import gather_objects, rank_and_size
from ckb_lightning.core.errors import InputError
from ckb_lightning.prediction.predictions import Failures
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.target_labels import check_replaceable
from ckb_lightning.storage.files import StrPath, as_text, csv_writer, replacing


class PredictionFile:
    """Streams batches into a CSV file, which appears once it is complete.

    Every rank calls ``write`` for each turn of the loader, and the first rank writes.

    Args:
        path: The file.
        predictor: The model whose predictions it takes.
        probabilities: Add a column for each class.
        embeddings: Add a column for each of the bottleneck's features.
        radius: In regression, add columns ``low`` and ``high``, so far from each value.

    Attributes:
        count: The rows that have been written.
    """

    def __init__(
        self,
        path: StrPath,
        predictor: Predictor,
        probabilities: bool = False,
        embeddings: bool = False,
        radius: list[float] | None = None,
    ) -> None:
        if probabilities and not predictor.is_classifier:
            raise InputError("A regression has no class probabilities. Leave that option out.")
        self.path, self.predictor = Path(path), predictor
        self.probabilities, self.embeddings, self.radius = probabilities, embeddings, radius
        self.count = 0
        self._piece: Domain | None = None
        self._piece_start = 0
        self._failures = Failures()
        self._open_files = ExitStack()
        self._writer: Any = None

    def __enter__(self) -> Self:
        rank, _ = rank_and_size()
        if rank == 0:
            check_replaceable(self.path)
            temporary = self._open_files.enter_context(replacing(self.path))
            file = temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="")
            self._writer = csv_writer(self._open_files.enter_context(file))
            self._writer.writerow(map(as_text, self._header()))
        return self

    def __exit__(self, *error: Any) -> None:
        self._open_files.__exit__(*error)
        if error[0] is None and self._piece is not None:
            self._failures.report(self._piece.name, self.count)

    def name_rows_by(self, piece: Domain) -> None:
        """Take the items of the next rows from a domain. Without one, they are row numbers."""
        self._piece, self._piece_start = piece, self.count

    def write(self, outputs: dict[str, Tensor]) -> dict[str, np.ndarray]:
        """Add one result of ``Predictor.predict_batch`` from each rank, and return them joined."""
        parts = gather_objects({key: x.cpu().numpy() for key, x in outputs.items()})
        batch = {key: np.concatenate([part[key] for part in parts]) for key in outputs}
        if self._writer is not None:
            self._writer.writerows(self._rows(batch))
        self.count += len(batch["embeddings"])
        return batch

    def _header(self) -> list[str]:
        names = self.predictor.classes
        suffixes = ["", *(f"_{name}" for name in names[1:])]
        if self.predictor.is_classifier:
            header = ["item", "prediction", "confidence"]
        else:
            header = ["item", *(f"prediction{suffix}" for suffix in suffixes)]
        if self.radius:
            header += [end + suffix for suffix in suffixes for end in ("low", "high")]
        if self.probabilities:
            header += [f"probability_{name}" for name in names]
        if self.embeddings:
            width = self.predictor.network.head.in_features
            header += [f"embedding_{number}" for number in range(width)]
        return header

    def _rows(self, batch: dict[str, np.ndarray]) -> Iterable[list[str]]:
        has_failed = np.isnan(batch["embeddings"]).any(1)
        for place, is_failure in enumerate(has_failed.tolist()):
            row = self.count - self._piece_start + place
            cells = self._cells(batch, place)
            if is_failure:
                cells = [""] * len(cells)
            if self._piece is None:
                yield [str(row), *cells]
                continue
            if is_failure:
                self._failures.add(self._piece, [row])
            yield [as_text(self._piece.item(row)), *cells]

    def _cells(self, batch: dict[str, np.ndarray], place: int) -> list[str]:
        prediction = batch["predictions"][place]
        if self.predictor.is_classifier:
            name = self.predictor.classes[int(prediction)]
            cells = [as_text(name), f"{batch['confidence'][place]:.6g}"]
        else:
            cells = list(map(str, prediction))
            for value, reach in zip(prediction, self.radius or (), strict=False):
                cells += [str(value - reach), str(value + reach)]
        if self.probabilities:
            cells += [f"{value:.6g}" for value in batch["probabilities"][place].tolist()]
        if self.embeddings:
            cells += [f"{value:.6g}" for value in batch["embeddings"][place].tolist()]
        return cells
