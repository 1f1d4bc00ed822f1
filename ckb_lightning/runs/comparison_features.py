"""Reading the two data sets of ``ckb compare``, and turning their rows into features.

The features of the two *sides*, the source and the target, come from one of these:

- The model in a checkpoint, which also predicts labels. Its backbone gives *embeddings*, and its
  bottleneck turns those into the features.
- A pretrained backbone, whose embeddings serve as the features. Images, texts and signals each have
  a default one.
- The rows themselves, if they are vectors or a table, or signals under the backbone "none".

A ``Domain`` is one data set as it was read. A ``Schema`` is the form of a model's inputs and
outputs, in which any further data has to be read. A ``Predictor`` is a trained model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import TaskName, task_named
from ckb_lightning.data.changes import content_digest
from ckb_lightning.data.pair import DEFAULT_VAL_FRACTION
from ckb_lightning.data.preparation import PreparedRows, prepare_rows
from ckb_lightning.data.split import Split
from ckb_lightning.networks import Network, build_backbone
from ckb_lightning.networks.backbones import DEFAULT_BACKBONES, check_input_kind
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.prediction.checkpoints import Checkpoint, data_settings, read_checkpoint
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers import formats, pixel_ranges
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import encode_labels
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.schemas import check_matches_schema, input_schema
from ckb_lightning.storage.checkpoint_migration import is_same_digest
from ckb_lightning.storage.files import StrPath
from ckb_lightning.storage.size_limits import check_dense_size


@dataclass(frozen=True)
class FeatureSettings:
    """The user's settings that decide how rows become features.

    Attributes:
        ckpt_path: A checkpoint whose model gives the features.
        backbone: Without a checkpoint, the name of a pretrained backbone that gives them.
        task: Whether labels are classes or values. By default the checkpoint's task, or classes.
        image_size: The side of an image in pixels, if given. It must suit the checkpoint.
        skip_unreadable: Whether to go on without images that cannot be read.
    """

    ckpt_path: StrPath | None
    backbone: str | None
    task: TaskName | None
    image_size: int | None
    skip_unreadable: bool


@dataclass
class ModelOutputs:
    """What a checkpoint's model adds to the features of one side.

    Attributes:
        embeddings: The backbone's output, (rows, width), on which the p-values are computed.
        labels: The predicted class indices (rows,), or the predicted values (rows, outputs).
        is_unseen: True for each row that may count in a p-value, (rows,). The test would mistake
            the effect of training on a row for a shift. So only new data, the source's held-out
            rows, and the fit's target if the backbone learnt nothing, may count.
    """

    embeddings: Tensor
    labels: Tensor
    is_unseen: Tensor


@dataclass
class Side:
    """The source or the target, ready to be compared.

    Attributes:
        domain: The data set as it was read, with any labels of its own.
        features: The features of all its rows, (rows, width).
        model_outputs: The model's further outputs, or None if no checkpoint gave the features.
    """

    domain: Domain
    features: Tensor
    model_outputs: ModelOutputs | None = None


def load_sides(
    paths: Sequence[StrPath], read_options: Sequence[ReadOptions], settings: FeatureSettings
) -> list[Side]:
    """Read the source and the target, and return them with their features, in that order.

    Args:
        paths: The source's path and the target's.
        read_options: How to read each of the two.
        settings: Where the features come from.

    Raises:
        InputError: If a file cannot be read, or does not suit the other file or the model.
    """
    if settings.ckpt_path:
        checkpoint = read_checkpoint(settings.ckpt_path)
        return _load_with_checkpoint(paths, read_options, settings, checkpoint)
    return _load_with_backbone(paths, read_options, settings)


# Features from a checkpoint


@dataclass(frozen=True)
class _FitData:
    """What is needed to tell which rows a checkpoint's fit learnt from.

    Attributes:
        digests: A digest of the content of the fit's ``"source"`` and of its ``"target"``.
        val_fraction: The fraction of the source that the fit held out.
        seed: The seed that chose the held-out rows.
        has_fixed_backbone: Whether the backbone learnt nothing in the fit.
    """

    digests: dict[str, str]
    val_fraction: float
    seed: int
    has_fixed_backbone: bool


def _load_with_checkpoint(
    paths: Sequence[StrPath],
    read_options: Sequence[ReadOptions],
    settings: FeatureSettings,
    checkpoint: Checkpoint,
) -> list[Side]:
    """Read both sides in the form that a checkpoint's model takes, and pass them through it."""
    predictor = Predictor.from_checkpoint(checkpoint).to(_device_name())
    schema = predictor.schema
    if settings.task not in (None, schema.task.name):
        raise InputError(f"The checkpoint is for {schema.task}. Leave --data.task out.")
    fit_data = _describe_fit_data(checkpoint, predictor)

    domains = []
    for path, user_options in zip(paths, read_options, strict=True):
        options = user_options.for_model(schema)  # It is a copy, completed from the schema.
        # Only a regression has a label_mean. Its outputs are named after its label columns.
        if schema.label_mean and not options.label_columns:
            options.label_columns = schema.outputs
        domains.append(formats.read(path, options))

    sides = []
    for domain in domains:
        is_source = domain is domains[0]
        check_matches_schema(domain, schema, settings.image_size)
        # Images with over 8 bits a channel must be told which values are black and white. This
        # gives the domain the fit's range, in place. A source from another sensor gets its own
        # range, as does either side if the fit had no such images.
        pixel_ranges.apply_pixel_range(domain, schema.pixel_range, is_source)
        sides.append(_run_model(predictor, domain, fit_data, settings.skip_unreadable))
    return sides


def _describe_fit_data(checkpoint: Checkpoint, predictor: Predictor) -> _FitData:
    """Return what a checkpoint records of the data that its fit learnt from."""
    # "contents" has a path and a digest for each domain. ``Predictor.save`` does not write it.
    contents = checkpoint.get("PairedDataModule", {}).get("contents", {})
    digests = {role: digest for role, (_path, digest) in contents.items()}

    fit_settings = data_settings(checkpoint)
    val_fraction = fit_settings.get("val_fraction")
    if val_fraction is None:
        val_fraction = DEFAULT_VAL_FRACTION
    # ``learnt_source`` is the source's digest if the fit learnt all of its rows, and otherwise
    # None. Such a fit held nothing out, whatever the default fraction is.
    if predictor.learnt_source:
        digests["source"] = predictor.learnt_source
        val_fraction = 0

    backbone_weights = predictor.network.backbone.parameters()
    has_fixed_backbone = not any(weight.requires_grad for weight in backbone_weights)
    return _FitData(digests, val_fraction, fit_settings.get("seed", 0), has_fixed_backbone)


def _run_model(
    predictor: Predictor, domain: Domain, fit_data: _FitData, skip_unreadable: bool
) -> Side:
    """Pass every row of one side through a checkpoint's model."""
    frozen_backbone = None
    if predictor.network.takes_embeddings:  # The backbone is frozen, and its output can be cached.
        frozen_backbone = FrozenBackbone(predictor.network)
    # This refuses unreadable images unless they may be skipped, and runs any frozen backbone.
    prepared = prepare_rows(domain, skip_unreadable, frozen_backbone)

    all_rows = Split(prepared.rows, np.arange(len(domain)))  # A ``Split`` is a selection of rows.
    # A model may keep batch-norm statistics for each domain. ``outputs_of`` uses the target's by
    # default, so both sides pass through the same function. Scores are logits, or values.
    embeddings, features, scores = predictor.outputs_of(all_rows)
    labels = predictor.schema.task.to_labels(scores)

    is_unseen = _mark_unseen_rows(domain, prepared, predictor.schema, fit_data)
    return Side(domain, features, ModelOutputs(embeddings, labels, is_unseen))


def _mark_unseen_rows(
    domain: Domain, prepared: PreparedRows, schema: Schema, fit_data: _FitData
) -> Tensor:
    """Return for each row of a domain whether its embedding owes nothing to the fit, (rows,).

    Either side may be the fit's source, its target, or new data, so it is recognised by content.
    """
    roles_in_fit = []
    for role, stored_digest in fit_data.digests.items():
        with_labels = role == "source"  # Only the source's stored digest covers its labels.
        if is_same_digest(stored_digest, content_digest(domain, with_labels)):
            roles_in_fit.append(role)

    is_new_data = not roles_in_fit
    # The embeddings of the fit's target owe nothing to the fit if the backbone stayed as it was.
    is_untouched_target = roles_in_fit == ["target"] and fit_data.has_fixed_backbone
    is_unseen = torch.full((len(domain),), is_new_data or is_untouched_target)

    if "source" in roles_in_fit:  # Repeat the fit's split, to find the rows that it held out.
        # The split is stratified by class. ``strict`` refuses labels that the model does not know.
        labels = encode_labels(domain, schema, strict=True)
        source = Split(prepared.rows, prepared.order, labels)
        # ``order`` lists the readable rows, and ``keys`` tells which of them are duplicates.
        _, held_out = source.hold_out(fit_data.val_fraction, fit_data.seed, prepared.keys)
        is_unseen[held_out.indices] = True
    return is_unseen


# Features from a pretrained backbone, or from the rows themselves


def _load_with_backbone(
    paths: Sequence[StrPath], read_options: Sequence[ReadOptions], settings: FeatureSettings
) -> list[Side]:
    """Read both sides, and embed them with a pretrained backbone if they have or need one."""
    domains, schema = _read_in_form_of_source(paths, read_options, settings)

    # Vectors have no default backbone, and the user's "none" asks for the rows themselves.
    backbone_name = settings.backbone or DEFAULT_BACKBONES.get(schema.kind)
    if schema.kind == "images" and backbone_name == "none":
        raise InputError("Images are compared through --model.backbone NAME or --ckpt_path.")
    network = None
    if backbone_name is not None and backbone_name != "none":
        network = _build_frozen_network(backbone_name, schema, domains)

    features = [_feature_matrix(domain, network, settings.skip_unreadable) for domain in domains]
    is_table = bool(domains[0].columns)
    if is_table:  # Its columns may have different units.
        features = _standardise_together(features)
    return [Side(domain, matrix) for domain, matrix in zip(domains, features, strict=True)]


def _read_in_form_of_source(
    paths: Sequence[StrPath], read_options: Sequence[ReadOptions], settings: FeatureSettings
) -> tuple[list[Domain], Schema]:
    """Return the source and the target, and the source's form, in which the target was read."""
    source_path, target_path = paths
    source_options, target_options = read_options

    # The backbone "rocket" takes signals. Unless it is named, a signal of one channel is read as a
    # vector. With ``finds_bands``, image files decide their own number of channels.
    takes_vectors = settings.backbone != "rocket"
    source_options = replace(source_options, vectors=takes_vectors, finds_bands=True)
    source = formats.read(source_path, source_options)
    schema = input_schema(source, task_named(settings.task))

    target = formats.read(target_path, target_options.for_model(schema))
    check_matches_schema(target, schema)

    # Images with over 8 bits a channel must be told which values are black and white. Both sides
    # get the same range, in place, unless they seem to come from different sensors.
    domains = [source, target]
    pixel_range = pixel_ranges.learn_pixel_range(domains)
    for domain in domains:
        is_source = domain is source
        pixel_ranges.apply_pixel_range(domain, pixel_range, is_source)
    return domains, schema


def _build_frozen_network(backbone_name: str, schema: Schema, domains: list[Domain]) -> Network:
    """Return a network around a pretrained backbone, after checking that it suits the data."""
    # The backbone is checked twice: by its name before any weights are loaded, and by its own
    # description afterwards. Texts get only the second check, as no name shows a text model.
    if schema.kind != "texts":
        input_kind = "signals" if backbone_name == "rocket" else "images"
        check_input_kind(backbone_name, input_kind, schema)
    if schema.kind == "signals":
        _learn_channel_scaling(schema, domains)

    shape = schema.shape  # It is that of one row, such as (channels, height, width).
    backbone = build_backbone(backbone_name, pretrained=True, size=shape[1:], channels=shape[0])
    input_kind = backbone.description.get("takes", "images")  # Only texts and signals set the key.
    check_input_kind(backbone_name, input_kind, schema)

    # Only the backbone is run. The bottleneck and the head are placeholders, of width 1.
    network = Network(backbone, widths=[1], outputs=1, frozen=True)
    network.to(_device_name())
    network.adopt_schema(schema)  # It takes on the scaling of the inputs.
    return network


def _learn_channel_scaling(schema: Schema, domains: list[Domain]) -> None:
    """Set the schema's mean and deviation of each channel of a signal, over both sides together."""
    pooled = torch.cat([_time_steps(domain) for domain in domains])
    schema.mean = pooled.mean(0).tolist()
    schema.std = (pooled.std(0) + 1e-12).tolist()  # A constant channel must not divide by 0.


def _time_steps(domain: Domain) -> Tensor:
    """Return the steps of all of a domain's signals as (steps, channels), without missing ones."""
    signals = domain.rows.take(np.arange(len(domain)))  # (rows, channels, time)
    steps = signals.transpose(1, 2).flatten(0, 1)
    is_missing = steps[:, 0].isnan()  # A signal that is shorter than the rest is padded with NaN.
    return steps[~is_missing]


def _feature_matrix(domain: Domain, network: Network | None, skip_unreadable: bool) -> Tensor:
    """Return a domain's embeddings, or with no network its flattened rows, as (rows, width)."""
    frozen_backbone = None
    if network is not None:
        frozen_backbone = FrozenBackbone(network)
    rows = prepare_rows(domain, skip_unreadable, frozen_backbone).rows  # It runs the backbone.

    # This refuses a matrix that would take too much memory. ``rows.shape`` is that of one row.
    check_dense_size(domain.name, len(rows), math.prod(rows.shape), remedy="Reduce its width")
    return rows.take(np.arange(len(rows))).flatten(1)


def _standardise_together(features: list[Tensor]) -> list[Tensor]:
    """Standardise each column over both sides together.

    The result does not depend on which side a row is in, so a permutation test stays exact.
    """
    pooled = torch.cat(features)
    mean = pooled.mean(0)
    deviation = pooled.std(0).clamp_min(1e-12)  # A constant column must not divide by 0.
    return [(matrix - mean) / deviation for matrix in features]


def _device_name() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
