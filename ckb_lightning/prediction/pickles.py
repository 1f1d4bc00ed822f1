"""Turning an estimator that release 0.3.0 pickled into a checkpoint.

A pickle names each class by its module, and that release's classes have moved or gone. So each of
its objects is unpickled as a *record*, which has the object's attributes and none of its methods.
The module and attribute names in this file are those of 0.3.0, and must not follow later renames.

That estimator's *encoder* scaled or projected the inputs, and its *network* was a small one that
had adapted to the target. Any *stack* held boosted trees and linear models that did not adapt, and
was blended with the network. A *field* says how one column of a table becomes numbers.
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
from ckb_lightning.prediction.checkpoints import Checkpoint, check_and_migrate
from ckb_lightning.readers.labels import class_labels
from ckb_lightning.storage.files import StrPath

#: The modules of that release whose classes a fitted estimator could hold.
_OLD_MODULES = (
    "estimators",
    "encoding",
    "errors",
    "schema",
    "monitoring.columns",
    "monitoring.reference",
    "labelling.clusters",
    "labelling.diagnosis",
    "labelling.learners",
    "labelling.stack",
    "labelling.student",
)
#: The checkpoint format that this file writes. ``check_and_migrate`` brings it up to date.
_FORMAT_VERSION = 4
#: For each layer of the old estimator's network, its name in the checkpoint.
_LAYER_NAMES = {"project": "bottleneck.0", "hidden": "bottleneck.1", "head": "head"}


class _Record:
    """An unpickled object of release 0.3.0, with its attributes and none of its methods."""

    def __getattr__(self, name: str) -> Any:
        """Fail as usual. This is defined so that a type checker lets any attribute be read."""
        raise AttributeError(name)


def read_pickled_estimator(path: StrPath) -> Checkpoint:
    """Return the checkpoint of an estimator that ``pickle`` or ``joblib`` wrote with 0.3.0.

    Unpickling can run any code, so the file must be one that the user trusts.

    Raises:
        InputError: If the file cannot be unpickled, or holds anything but such an estimator.
    """
    try:
        with _classes_as_records():
            estimator = joblib.load(Path(path).expanduser())
    except Exception as error:  # Unpickling raises many kinds of error.
        raise InputError(
            f"{path} is no pickle of an estimator of release 0.3.0 ({first_line(error)}). Open a "
            "checkpoint with Predictor.load, and a later release's pickle with pickle or joblib."
        ) from error

    is_fitted_estimator = isinstance(estimator, _Record) and hasattr(estimator, "encoder_")
    if not is_fitted_estimator:
        raise InputError(
            f"{path} holds a {type(estimator).__name__}, and not a fitted estimator of release "
            "0.3.0. If the estimator is inside it, pickle that alone, with release 0.3.0."
        )
    return check_and_migrate({"ckb": _description(estimator), "state_dict": _weights(estimator)})


@contextmanager
def _classes_as_records() -> Iterator[None]:
    """Replace the old modules, within the block, by stand-ins whose every class is a record."""
    module_names = [f"ckb_lightning.{name}" for name in _OLD_MODULES]
    real_modules = {name: sys.modules[name] for name in module_names if name in sys.modules}
    for name in module_names:
        stand_in = ModuleType(name)
        vars(stand_in)["__getattr__"] = _record_class
        sys.modules[name] = stand_in

    try:
        yield
    finally:
        for name in module_names:
            del sys.modules[name]
        sys.modules.update(real_modules)


def _record_class(name: str) -> type:
    """Return a record class for any name that the unpickler looks up in a stand-in module.

    Special names such as ``__path__`` are Python's own questions about the module, and fail.
    """
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (_Record,), {})


# The checkpoint's description of the model


def _description(estimator: _Record) -> dict[str, Any]:
    """Return the checkpoint's entry "ckb", with the keys of ``Predictor.description``.

    An estimator has no backbone. Its layers have the order "distilled", with no batch norm.
    """
    schema = _schema(estimator)
    projected_width, input_width = _layers(estimator)["project"].weight.shape
    return {
        "format_version": _FORMAT_VERSION,
        "task": schema["task"],
        "backbone": {"name": "none", "width": schema["shape"][0]},
        "network": {
            "widths": [input_width, projected_width],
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
        "estimates": _estimates(estimator),
        "reference": _reference(estimator),
        "trained_on": {},
    }


def _schema(estimator: _Record) -> dict[str, Any]:
    """Return what the estimator takes and gives, as the stored form of a ``Schema``."""
    inputs = _input_schema(estimator)
    if hasattr(estimator, "classes_"):
        return inputs | _classifier_schema(estimator)
    return inputs | _regressor_schema(estimator)


def _input_schema(estimator: _Record) -> dict[str, Any]:
    """Return the schema's entries on the inputs. Only a table has fields and named columns."""
    encoder = estimator.encoder_
    fields = _to_plain_data(encoder.fields)
    columns = []
    for field in fields:
        columns.extend(Field(**field).columns)  # The names of the numbers that it becomes.

    width = len(columns) or estimator.n_features_in_
    schema = {"kind": "vectors", "shape": [width], "columns": columns, "fields": fields}
    if not fields and encoder.projection is None:
        # A fill stands in for a missing number. A table's fields hold their own.
        schema["fills"] = np.broadcast_to(encoder.fill, width).tolist()
    return schema


def _classifier_schema(estimator: _Record) -> dict[str, Any]:
    """Return the schema's entries on the classes."""
    class_names = class_labels(estimator.classes_).tolist()  # As text, so 2.0 becomes "2".
    schema = {"task": "classification", "outputs": class_names}
    if hasattr(estimator, "_schema"):
        schema["counts"] = estimator._schema.counts  # The training rows of each class.
    # This is empty, or holds the index of the output for rows that fit no class.
    for index in estimator._unknown_place:
        schema["unknown"] = class_names[index]
    return schema


def _regressor_schema(estimator: _Record) -> dict[str, Any]:
    """Return the schema's entries on the values, which that release centred and did not scale."""
    means = np.atleast_1d(estimator._centre).tolist()
    n_outputs = len(means)
    return {
        "task": "regression",
        "outputs": [str(index) for index in range(n_outputs)],
        "label_mean": means,
        "label_std": [1.0] * n_outputs,
    }


def _estimates(estimator: _Record) -> dict[str, Any]:
    """Return what the fit found about its own quality, as the stored form of ``FitEstimates``.

    ``_estimate`` is a classifier's estimated accuracy on the target, or None. The temperature that
    calibrates the confidence was fitted only if there was one.
    """
    deviation = []  # A regression's expected error in each output.
    if estimator.deviation_ is not None:
        deviation = estimator.deviation_.tolist()

    adaptation = None  # The network's weight in the blend with the stack.
    if estimator.learner_weights_:  # If no learner labelled the target, the fit did not adapt.
        adaptation = estimator.adaptation_

    return {
        "estimate": _to_plain_data(estimator._estimate),
        "has_temperature": estimator._estimate is not None,
        "deviation": deviation,
        "adaptation": adaptation,
        "source_weights": estimator.source_weights_,
    }


def _reference(estimator: _Record) -> dict[str, Any] | None:
    """Return the summary of the fit's data, if any, as the stored form of a ``Reference``."""
    reference = _to_plain_data(estimator.reference_)
    if reference is None:
        return None

    del reference["class_weights"]  # Today's ``Reference`` has no such attribute.
    if hasattr(estimator, "_centre"):  # Only a regressor has it.
        # That release binned a regression's predictions less the labels' mean, so add it back.
        label_mean = float(np.ravel(estimator._centre)[0])
        prediction_column = reference["columns"][-1]  # Its "edges" are those of its bins.
        prediction_column["edges"] = [edge + label_mean for edge in prediction_column["edges"]]
    return reference


def _to_plain_data(value: object) -> Any:
    """Turn records into dicts, arrays into tensors and NumPy's scalars into Python's, in depth."""
    if isinstance(value, _Record):
        return {name: _to_plain_data(item) for name, item in vars(value).items()}
    if isinstance(value, list):
        return [_to_plain_data(item) for item in value]
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if isinstance(value, np.generic):
        return value.item()
    return value


# The checkpoint's weights


def _weights(estimator: _Record) -> dict[str, Tensor]:
    """Return the checkpoint's "state_dict": the layers, the encoder and any stack."""
    weights: dict[str, Tensor] = {}
    for old_name, layer in _layers(estimator).items():
        weights |= layer.float().state_dict(prefix=f"{_LAYER_NAMES[old_name]}.")

    weights |= _prefixed("vectors.", _encoder_weights(estimator.encoder_))
    if estimator.stack_ is not None:
        weights |= _prefixed("stack.", _stack_weights(estimator.stack_))
    return _prefixed("network.", weights)


def _layers(estimator: _Record) -> dict[str, Any]:
    """Return the network's layers by name. They are torch's own classes, and so not records.

    The network itself is a record, so they are read from where an ``nn.Module`` stores them.
    """
    return vars(estimator.network_)["_modules"]


def _encoder_weights(encoder: _Record) -> dict[str, Tensor]:
    """Return the buffers of today's ``Encoder``, without those of the steps that it skips."""
    # "knees" is the stored name of each column's log scale, which tames a long tail.
    buffers = {"knees": torch.tensor(encoder.knees, dtype=torch.float32)}
    if np.ndim(encoder.scale):  # Each column has a scale of its own.
        # That release ignored a column by giving it an infinite scale. Today a mask marks such a
        # column, and its scale is a neutral 1.
        scale = torch.tensor(encoder.scale, dtype=torch.float32)
        buffers["std"] = scale.nan_to_num(posinf=1)
        buffers["ignored"] = scale.isinf()
    if encoder.projection is not None:
        buffers["projection"] = torch.tensor(encoder.projection, dtype=torch.float32)
    return {name: tensor for name, tensor in buffers.items() if len(tensor)}


def _stack_weights(stack: _Record) -> dict[str, Tensor]:
    """Return the tensors of the stack. Those of each model within it start with its number."""
    attributes = {name: value for name, value in vars(stack).items() if name != "members"}
    for index, member in enumerate(stack.members):
        attributes |= _prefixed(f"{index}.", vars(member))
    return {name: torch.from_numpy(np.array(value)) for name, value in attributes.items()}


def _prefixed(prefix: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in entries.items()}
