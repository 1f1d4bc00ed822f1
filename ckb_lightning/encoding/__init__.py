"""The scaling of a model's inputs: learnt once from the source, stored, and applied to any row.

``scaling`` learns it for the inputs, and ``vectors`` learns a further one for the vectors that the
target is pseudo-labelled from. ``encoder.Encoder`` applies either.

The code in this file only refuses pickles of release 0.3.0, which look for a class ``Encoder``
here.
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
