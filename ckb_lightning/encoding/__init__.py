"""The scaling of a model's inputs: learnt once from the source, stored, and applied to any row.

``scaling`` learns it for the inputs, ``vectors`` learns a further one for the recommended method,
and ``encoder.Encoder`` applies either. This file only deals with old pickles.
"""

from typing import NoReturn

from ckb_lightning.core.errors import InputError


class _OldPickleRefusal:
    """A stand-in class whose construction tells the user how to open a pickle of release 0.3.0."""

    def __new__(cls) -> NoReturn:
        raise InputError(
            "This estimator was pickled with release 0.3.0. Open the file with "
            "ckb_lightning.Predictor.load_pickled_estimator(path)."
        )


def __getattr__(name: str) -> type:
    """Give ``pickle`` the stand-in for ``Encoder``, the first of our classes that it asks for."""
    if name != "Encoder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _OldPickleRefusal
