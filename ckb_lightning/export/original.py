"""Gives a trained model back as the timm model, Hugging Face model or own module that it began as.

This *original* has its library's own layers, and so ends in one linear layer, its *head*. A model
from ``from_classifier`` ends in such a layer too, and comes back exactly. A model with a named
backbone has further layers after that backbone, such as the bottleneck, for which the original has
no place. Its head is then fitted to the model's predictions on real rows, and checked on others.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.randomness import seeded_torch
from ckb_lightning.core.schema import TEXT_BYTES
from ckb_lightning.core.tensors import moved_to, tensors_in
from ckb_lightning.data.split import Split
from ckb_lightning.export.linear_head import fit_linear_head, own_linear_head
from ckb_lightning.export.trial_data import trial_inputs
from ckb_lightning.networks.heads import Headless, copy_module, find_head
from ckb_lightning.networks.hugging_face import with_classifier
from ckb_lightning.networks.library_models import is_timm_model, is_transformers_model
from ckb_lightning.networks.network import evaluating
from ckb_lightning.networks.texts import TextEncoder
from ckb_lightning.networks.timm_models import restore_timm_model
from ckb_lightning.prediction import batching
from ckb_lightning.prediction.predictor import Predictor, as_predictor

#: A head is fitted on at most this many random rows.
_MAX_FITTED_ROWS = 5000
#: An exact copy's probabilities or values may differ from the model's by this much, for rounding.
_TOLERANCE = 1e-3


def to_original(model: object, data: object = None, **reading: Any) -> nn.Module:
    """Return a trained model as the timm model, Hugging Face model or own module that it began as.

    The result has the adapted weights, the target's batch statistics and the calibration. It takes
    inputs that are prepared as its library prepares them, and needs nothing of this package.

    A model from ``from_classifier`` comes back exactly, unless a later fit added layers to it. With
    a named backbone, the result is that library's classifier for it. Its one last layer is fitted
    to the model's predictions of ``data``, unless the model's own head already fits there. A
    warning then says how far the two agree.

    Args:
        model: A ``Predictor``, a checkpoint's path, or a fitted module.
        data: Rows of the target, in any form that ``Predictor.predict`` takes. No label is used.
        reading: Arguments of ``PairedDataModule`` on how to read files.

    Returns:
        A new module on the CPU, in evaluation mode.

    Raises:
        InputError: If the model began as no such module, if it needs ``data`` and has none, or if
            the result would agree with it on under 90% of the rows that were held out.
    """
    predictor = as_predictor(model)
    _check_has_original(predictor)
    with seeded_torch(0):  # Any layer that only the original has gets the same weights each time.
        original, heads = _build_original(predictor)
    original = original.cpu().float().eval().requires_grad_()
    _name_outputs(original, predictor)

    if predictor.decision.threshold is not None:
        warn("The original model has no place for the threshold. Apply it to its probabilities.")
    if _copy_own_head(predictor, original, heads):
        return original
    if data is None:
        raise InputError(
            "The model has layers after its backbone that the original lacks, so the original's "
            "head must be fitted to its predictions. Pass the target's rows as data."
        )

    features, scores = _features_and_scores(predictor, original, heads, data, reading)
    head, agreement = fit_linear_head(features, scores, predictor.schema.task)
    head.copy_to(heads)
    warn(agreement)
    return original


def _check_has_original(predictor: Predictor) -> None:
    """Refuse a model that is more than, or other than, one classifier of a library or a user."""
    backbone = predictor.network.backbone
    keys = backbone.description.keys()
    if keys.isdisjoint({"head", "architecture", "config"}):
        raise InputError(
            "Only a model from from_classifier, or with a backbone of timm or Hugging Face, has an "
            "original. Export this one as ONNX or a .pt2 program."
        )
    if predictor.custom_model is not None or not keys.isdisjoint({"bands", "columns", "bgr"}):
        raise InputError(
            "The original has no place for this model's own forward, further bands or columns, or "
            "order of colours. Export it as ONNX or a .pt2 program."
        )


def _library_module(predictor: Predictor) -> nn.Module:
    """Return the part of a model that came from the library or the user, without our wrappers."""
    backbone = predictor.network.backbone
    if isinstance(backbone.module, Headless):
        return backbone.module.classifier
    if "config" in backbone.description:  # It is a model of transformers.
        return backbone.module.get_submodule("model")
    return backbone.module


def _build_original(predictor: Predictor) -> tuple[nn.Module, list[Any]]:
    """Return the original with all the weights but its head's, and the layers of that head.

    There are two such layers in a distilled transformer, which averages them.
    """
    network = predictor.network
    description = network.backbone.description
    trained = _library_module(predictor)
    n_outputs = len(predictor.classes)

    if "head" in description:
        head = nn.Linear(description["width"], n_outputs)
        placeholder = trained.get_submodule(description["head"])
        return copy_module(trained, replacements={id(placeholder): head}), [head]

    if "config" in description:
        classifier = with_classifier(trained, n_outputs, takes_texts=network.backbone.takes_texts)
        return classifier, [find_head(classifier, name=None)[1]]

    model: Any = restore_timm_model(description, n_classes=n_outputs)
    model.load_state_dict(trained.state_dict(), strict=False)  # Only the head's keys are missing.
    model.pretrained_cfg = model.default_cfg = model.pretrained_cfg | _timm_preprocessing(predictor)
    classifiers = model.get_classifier()
    if not isinstance(classifiers, tuple):
        classifiers = (classifiers,)
    layers = nn.ModuleList(classifiers).modules()
    return model, [layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]


def _timm_preprocessing(predictor: Predictor) -> dict[str, Any]:
    """Return how the model prepares an image, in the words of timm's ``pretrained_cfg``."""
    description = predictor.network.backbone.description
    size = description.get("size") or predictor.schema.shape[1:]
    return {
        "mean": tuple(description["mean"]),
        "std": tuple(description["std"]),
        "input_size": (3, *size),
        "test_input_size": None,
        "crop_pct": 1.0,
        "test_crop_pct": None,
        "crop_mode": "squash",
        "interpolation": "bilinear",
    }


def _name_outputs(original: Any, predictor: Predictor) -> None:
    """Put the class names where the original's library looks for them."""
    names = list(predictor.classes)
    if is_transformers_model(original):
        original.config.id2label = dict(enumerate(names))
        original.config.label2id = {name: index for index, name in enumerate(names)}
        if not predictor.is_classifier:
            original.config.problem_type = "regression"
    elif is_timm_model(original):
        original.num_classes = len(names)
        original.pretrained_cfg = copy.deepcopy(original.pretrained_cfg)
        original.pretrained_cfg.update(num_classes=len(names), label_names=names)


@torch.no_grad()
def _copy_own_head(predictor: Predictor, original: nn.Module, heads: list[Any]) -> bool:
    """Give the original the model's own head, and return whether it then predicts the same."""
    own_head = own_linear_head(predictor.network)
    if own_head is None or own_head.weight.shape != heads[0].weight.flatten(1).shape:
        return False
    own_head.copy_to(heads)
    if "head" in predictor.network.backbone.description:  # The head is back where it came from.
        return True

    # A library's classifier may pool the backbone's output otherwise than this package does.
    (inputs,) = trial_inputs(predictor)
    scores, original_scores = _run_both(predictor, original, inputs)
    to_predictions = predictor.schema.task.to_predictions
    return torch.allclose(
        to_predictions(original_scores), to_predictions(scores), rtol=_TOLERANCE, atol=_TOLERANCE
    )


@torch.no_grad()
def _features_and_scores(
    predictor: Predictor, original: nn.Module, heads: list[Any], data: object, reading: Any
) -> tuple[Tensor, Tensor]:
    """Return what the original's head is given for some rows, and the model's scores for them."""
    domain = predictor.read(data, **reading)
    rows = np.random.default_rng(0).permutation(len(domain))[:_MAX_FITTED_ROWS]
    split = Split(domain.rows, rows)

    inputs_by_head: dict[nn.Module, list[Tensor]] = {head: [] for head in heads}

    def record_input(head: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs_by_head[head].append(arguments[0].flatten(1))

    hooks = [head.register_forward_pre_hook(record_input) for head in heads]
    scores = []
    for positions in batching.batch_positions(split):
        batch = batching.load_batch(predictor.network, split, positions)
        scores.append(_run_both(predictor, original, batch.inputs)[0])
    for hook in hooks:
        hook.remove()

    features = torch.stack([torch.cat(inputs) for inputs in inputs_by_head.values()]).mean(0)
    return features, torch.cat(scores)


def _run_both(predictor: Predictor, original: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the model's scores for a batch, and the original's for the same prepared inputs."""
    network = predictor.network
    encoder = network.backbone.module
    if isinstance(encoder, TextEncoder) and inputs.dtype == torch.uint8:
        inputs = encoder.tokenize(inputs[:, :TEXT_BYTES])  # Bytes would be embedded out of order.
    inputs = moved_to(network.head.weight, inputs)

    calls = []

    def record_call(_module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        calls.append((arguments, named))

    hook = _library_module(predictor).register_forward_pre_hook(record_call, with_kwargs=True)
    with hook, evaluating(network):
        scores = network(inputs).float().cpu()

    arguments, named = moved_to(torch.zeros(()), calls[0])
    return scores, tensors_in(original(*arguments, **named))[0]
