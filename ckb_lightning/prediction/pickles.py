"""Turning an estimator that release 0.3.0 pickled into a checkpoint.

A pickle names classes by their places, and those of that release have moved or gone. So each is
unpickled as a plain record of its attributes.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.core.schema import Field
from ckb_lightning.prediction.checkpoints import Checkpoint, up_to_date
from ckb_lightning.readers.labels import class_labels
from ckb_lightning.storage.files import StrPath

#: The modules whose classes a fitted estimator of that release could hold.
_MODULES = (
    *("estimators", "encoding", "errors", "schema", "monitoring.columns", "monitoring.reference"),
    *("labelling.clusters", "labelling.diagnosis", "labelling.learners", "labelling.stack"),
    "labelling.student",
)


class _Record:
    """An unpickled object of ours, with its attributes and none of its methods."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def read_pickled_estimator(path: StrPath) -> Checkpoint:
    """Return the checkpoint of an estimator that ``pickle`` or ``joblib`` wrote with 0.3.0."""
    try:
        with _classes_as_records():
            estimator = joblib.load(Path(path).expanduser())
    except Exception as error:  # Unpickling raises many kinds.
        raise InputError(
            f"{path} is no pickle of an estimator of release 0.3.0 ({first_line(error)}). Open a "
            "checkpoint with Predictor.load, and a later release's pickle with pickle or joblib."
        ) from error
    if not (isinstance(estimator, _Record) and hasattr(estimator, "encoder_")):
        raise InputError(
            f"{path} holds a {type(estimator).__name__}, and not a fitted estimator of release "
            "0.3.0. If the estimator is inside it, pickle that alone, with release 0.3.0."
        )
    return up_to_date({"ckb": _description(estimator), "state_dict": _weights(estimator)})


@contextmanager
def _classes_as_records() -> Iterator[None]:
    """Have every class of the ``_MODULES`` be found as a ``_Record`` within the block."""

    def record_class(name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (_Record,), {})

    names = [f"ckb_lightning.{name}" for name in _MODULES]
    imported = {name: sys.modules[name] for name in names if name in sys.modules}
    for name in names:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = record_class
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(imported)


def _description(estimator: _Record) -> dict[str, Any]:
    schema = _schema(estimator)
    axes, width = _layers(estimator)["project"].weight.shape
    deviation = estimator.deviation_
    return {
        "format_version": 4,
        "task": schema["task"],
        "backbone": {"name": "none", "width": schema["shape"][0]},
        "network": {
            "widths": [width, axes],
            "outputs": len(schema["outputs"]),
            "layer_order": "distilled",
            "frozen": True,
            "target_statistics": False,
        },
        "schema": schema,
        "custom_forward": None,
        "temperature": getattr(estimator, "temperature_", 1.0),
        "class_offsets": None,
        "decision": {},
        "estimates": {
            "estimate": _plain(estimator._estimate),
            "has_temperature": estimator._estimate is not None,
            "deviation": [] if deviation is None else deviation.tolist(),
            "adaptation": estimator.adaptation_ if estimator.learner_weights_ else None,
            "source_weights": estimator.source_weights_,
        },
        "reference": _reference(estimator),
        "trained_on": {},
    }


def _schema(estimator: _Record) -> dict[str, Any]:
    encoder = estimator.encoder_
    fields = _plain(encoder.fields)
    columns = [name for field in fields for name in Field(**field).columns]
    width = len(columns) or estimator.n_features_in_
    schema = {"kind": "vectors", "shape": [width], "columns": columns, "fields": fields}
    if not fields and encoder.projection is None:
        schema["fills"] = np.broadcast_to(encoder.fill, width).tolist()
    if not hasattr(estimator, "classes_"):
        means = np.atleast_1d(estimator._centre).tolist()
        outputs = [str(number) for number in range(len(means))]
        scaling = {"label_mean": means, "label_std": [1.0] * len(means)}
        return schema | {"task": "regression", "outputs": outputs} | scaling
    outputs = class_labels(estimator.classes_).tolist()
    schema |= {"task": "classification", "outputs": outputs}
    if hasattr(estimator, "_schema"):
        schema["counts"] = estimator._schema.counts
    for place in estimator._unknown_place:
        schema["unknown"] = outputs[place]
    return schema


def _reference(estimator: _Record) -> dict[str, Any] | None:
    reference = _plain(estimator.reference_)
    if reference is None:
        return None
    del reference["class_weights"]
    if hasattr(estimator, "_centre"):  # It watched its predictions less the labels' mean.
        predicted, mean = reference["columns"][-1], float(np.ravel(estimator._centre)[0])
        predicted["edges"] = [edge + mean for edge in predicted["edges"]]
    return reference


def _layers(estimator: _Record) -> dict[str, Any]:
    return vars(estimator.network_)["_modules"]


def _weights(estimator: _Record) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    places = {"project": "bottleneck.0", "hidden": "bottleneck.1", "head": "head"}
    for name, layer in _layers(estimator).items():
        weights |= layer.float().state_dict(prefix=f"{places[name]}.")
    weights |= {f"vectors.{name}": x for name, x in _encoder_state(estimator.encoder_).items()}
    if estimator.stack_ is not None:
        weights |= {f"stack.{name}": x for name, x in _stack_state(estimator.stack_).items()}
    return {f"network.{name}": tensor for name, tensor in weights.items()}


def _encoder_state(encoder: _Record) -> dict[str, Tensor]:
    """A column with an infinite scale was one to ignore."""
    state = {"knees": torch.tensor(encoder.knees, dtype=torch.float32)}
    if np.ndim(encoder.scale):
        scale = torch.tensor(encoder.scale, dtype=torch.float32)
        state |= {"std": scale.nan_to_num(posinf=1), "ignored": scale.isinf()}
    if encoder.projection is not None:
        state["projection"] = torch.tensor(encoder.projection, dtype=torch.float32)
    return {name: tensor for name, tensor in state.items() if len(tensor)}


def _stack_state(stack: _Record) -> dict[str, Tensor]:
    entries = {name: value for name, value in vars(stack).items() if name != "members"}
    for number, member in enumerate(stack.members):
        entries |= {f"{number}.{name}": value for name, value in vars(member).items()}
    return {name: torch.from_numpy(np.array(value)) for name, value in entries.items()}


def _plain(value: Any) -> Any:
    """Return records as dicts and arrays as tensors, at any depth."""
    if isinstance(value, _Record):
        return {name: _plain(item) for name, item in vars(value).items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return value.item() if isinstance(value, np.generic) else value
