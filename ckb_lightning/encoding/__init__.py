"""The scaling of a model's inputs: learnt once from the source, stored, and applied to any row."""

from typing import NoReturn

from ckb_lightning.core.errors import InputError


class _OfAnOldPickle:
    """Explains what to do with a pickled estimator of release 0.3.0, as it is unpickled."""

    def __new__(cls) -> NoReturn:
        raise InputError(
            "This estimator was pickled with release 0.3.0. Open the file with "
            "ckb_lightning.Predictor.load_pickled_estimator(path)."
        )


def __getattr__(name: str) -> type:
    if name != "Encoder":  # The first of our classes that such a pickle asks for.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _OfAnOldPickle
