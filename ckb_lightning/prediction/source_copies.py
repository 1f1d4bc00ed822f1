"""Finds the rows of later data that a model learnt from its source, so that no score counts them.

The *source* is the labelled data of the model's fit. A checkpoint holds none of its rows, and no
digest of one, from which a cell could be guessed. So the source is read again. That works while it
is at hand, and is as it was in the fit.
"""

import warnings
from functools import cached_property

from ckb_lightning.core.errors import InputError, InputWarning
from ckb_lightning.data.shared_rows import SourceKeys
from ckb_lightning.data.trained_rows import content_keys
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.domain import Domain
from ckb_lightning.storage.checkpoint_migration import is_same_digest


class SourceCopies:
    """Recognises the rows of a model's source in other data. It reads the source once, if asked.

    Args:
        predictor: The model.
        source: Where the source is now. By default it is where the fit read it.
    """

    def __init__(self, predictor: Predictor, source: object = None) -> None:
        self._predictor = predictor
        self._source = source

    @property
    def has_source(self) -> bool:
        """Whether the source can be read, and is as the model learnt it."""
        return self._source_keys is not None

    def find(self, domain: Domain) -> list[int]:
        """Return the indices of the rows that are in the source too, and warn of any.

        Args:
            domain: Data that has been read in the model's form.
        """
        if self._source_keys is None:
            return []
        keys = content_keys(domain)
        if keys is None:
            return []
        return self._source_keys.find_copies(keys, domain.name).tolist()

    @cached_property
    def _source_keys(self) -> SourceKeys | None:
        """The keys of the source's rows, or None if those are not at hand or have no keys."""
        fit_digest = self._predictor.source_digest
        if fit_digest is None:
            return None

        # The fit has given the source's warnings.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            try:
                data = self._predictor.fit_data.reopen(self._source)
                self._predictor.attach(data)
                digest = data.digest("source")
            except InputError:
                return None

        if not is_same_digest(fit_digest, digest):
            return None
        source = data.domain("source")
        keys = content_keys(source)
        if keys is None:
            return None
        return SourceKeys.of(source, keys)
