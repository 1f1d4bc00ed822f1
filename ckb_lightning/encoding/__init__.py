"""The scaling of a model's inputs: learnt from the labelled source, and applied to any later row.

``scaling`` learns it for the inputs. ``vectors`` learns a further one for the vectors from which
simple models guess the labels of the target, the data to predict. ``encoder.Encoder`` applies
either.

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
    """Give ``pickle`` the stand-in for ``Encoder``, this package's first class in such a file."""
    if name != "Encoder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _OldPickleRefusal
