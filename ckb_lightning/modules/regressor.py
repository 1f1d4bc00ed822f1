"""Regression."""

from ckb_lightning.modules.base import AdaptationModule


class CKBRegressor(AdaptationModule):
    """Learns one or several numbers from a labelled source, adapted to an unlabelled target.

    By default the objective is the mean squared error + CKB², with CKB conditioned on the
    continuous labels. Labels from a ``PairedDataModule`` are standardised for training, and
    predictions come in their own units.
    """

    task = "regression"
