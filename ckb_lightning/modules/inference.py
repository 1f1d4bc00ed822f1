"""The module's validation, test and prediction steps.

Each step hands its batch to the module's ``Predictor``, the object that also predicts outside a
Trainer. The inherited ``_predictor_for`` returns it, or before any fit a temporary one.
``module.py`` adds the training step.

The target's labels here are its own, which only score the model. *Label-free* scores judge the
target's predictions without them, and ``val/score`` combines some of those with the source's
accuracy. A regression has no label-free scores, and no ``val/score``.
"""

from typing import Any

from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.data import batches
from ckb_lightning.data.module import paired_data
from ckb_lightning.modules.configuration import ConfiguredModule
from ckb_lightning.modules.scores import ScoreAccumulator
from ckb_lightning.modules.validation_losses import ValidationLosses
from ckb_lightning.prediction.predictions import Predictions

#: The validation scores that the progress bar shows.
_PROGRESS_BAR_SCORES = ("val/score", "val/source_accuracy", "val/source_mae")


class InferenceModule(ConfiguredModule):
    """Validates, tests and predicts. The Trainer calls the ``*_step`` and ``on_*`` hooks."""

    #: The scores of the validation or test epoch that is under way. It is None between epochs.
    _epoch_scores: ScoreAccumulator | None = None

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Add a batch of either domain, or of both, to the epoch's scores.

        A batch that names no domain goes by its loader's key, if that says "source" or "target".
        Otherwise the first loader is the source's, and any later one the target's.
        """
        loader_domain = batches.domain_of_loader(
            self.trainer.val_dataloaders, dataloader_idx, default="source"
        )
        by_domain = batches.split_evaluation_batch(batch, loader_domain, self.takes_several_inputs)
        for domain, domain_batch in by_domain.items():
            if self._epoch_scores is None:
                predictor = self._predictor_for(domain_batch.inputs)
                losses = self.new_validation_losses()
                self._epoch_scores = ScoreAccumulator(predictor, losses=losses)
            self._epoch_scores.add(domain, domain_batch)

    def on_validation_epoch_end(self) -> None:
        """Log the epoch's scores and losses under ``val/``."""
        epoch_scores = self._pop_epoch_scores()
        if epoch_scores is None or self.trainer.sanity_checking:
            return

        data = paired_data(self.trainer)  # It is None with the user's own loaders.
        # If the fit held out no source rows, validating on the source would flatter the model. The
        # source's scores are then those that the fit found by cross-validation.
        has_learnt_source = data is not None and data.has_learnt_source
        for name, value in epoch_scores.validation_scores(has_learnt_source).items():
            self.log(name, value, prog_bar=name in _PROGRESS_BAR_SCORES, sync_dist=True)

    def new_validation_losses(self) -> ValidationLosses:
        """Return what measures the losses of one validation, in batches of the training's size."""
        data = paired_data(self.trainer)
        if data is None:  # The user's own loaders show their batch size only in their batches.
            return ValidationLosses(self, batch_size=None)
        return ValidationLosses(self, data.batch_size * self.trainer.world_size)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Add a labelled batch of the target to the epoch's scores.

        A batch that names no domain is the target's, unless its loader's key says "source". The
        source's batches, and those with no labels, are skipped.
        """
        loader_domain = batches.domain_of_loader(
            self.trainer.test_dataloaders, dataloader_idx, default="target"
        )
        by_domain = batches.split_evaluation_batch(batch, loader_domain, self.takes_several_inputs)
        target = by_domain.get("target")
        if target is None or target.labels is None:
            return

        if self._epoch_scores is None:
            predictor = self._predictor_for(target.inputs)
            self._epoch_scores = ScoreAccumulator(predictor, label_free=False)
        self._epoch_scores.add("target", target)

    def on_test_epoch_end(self) -> None:
        """Log the target's scores under ``test/``."""
        epoch_scores = self._pop_epoch_scores()
        if epoch_scores is None:
            raise InputError("Testing needs the target's (inputs, labels). Without them, predict.")

        target_scores = epoch_scores.domain_scores("target")
        logged = {f"test/{name}": value for name, value in target_scores.items()}
        self.log_dict(logged, sync_dist=True)

    def predict_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """Return a batch's ``predictions`` and ``embeddings``, and for classes its probabilities.

        The entry ``embeddings`` holds the bottleneck's features. If the batch holds both domains,
        only the target is predicted.
        """
        by_domain = batches.split_evaluation_batch(
            batch, default="target", has_several_inputs=self.takes_several_inputs
        )
        domain_batch = by_domain.get("target") or by_domain["source"]
        return self._predictor_for(domain_batch.inputs).predict_batch(domain_batch.inputs)

    def predict(self, data: object, interval: float | None = None, **reading: Any) -> Predictions:
        """Predict in one call, with the preprocessing that the model was trained with.

        Args:
            data: Anything that ``Predictor.predict`` takes, such as a path, a DataFrame, a dataset,
                a tensor or an array.
            interval: In regression, the fraction of true values that an interval should hold.
            reading: Arguments of ``PairedDataModule`` on how to read files. By default they are
                those of the fit.

        Raises:
            InputError: If the model is not trained, or the data does not suit it.
        """
        is_batch_of_rows = len(getattr(data, "shape", ())) > 1
        if self._imported_classes and is_batch_of_rows:
            # Only a classifier that was trained elsewhere has ``_imported_classes``. It can predict
            # arrays before any fit here.
            return self._predictor_for(data).predict(data, interval, **reading)
        return self.predictor.predict(data, interval, **reading)

    def decide_by(self, positive_class: object = None, threshold: float | None = None) -> None:
        """Name the class to find, and the probability from which it is predicted.

        A row that falls short of the threshold gets the likeliest of the other classes. An argument
        of None keeps its setting, except that a new ``positive_class`` drops the old threshold.
        """
        self.predictor.decide_by(positive_class, threshold)

    def _pop_epoch_scores(self) -> ScoreAccumulator | None:
        """Return the scores of the epoch that has ended, and clear them for the next."""
        epoch_scores = self._epoch_scores
        self._epoch_scores = None
        return epoch_scores
