"""How far apart two data sets are, from their files."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.comparison import Comparison, compare
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tasks import TaskName, task_named
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data.changes import content_digest
from ckb_lightning.data.loaders import Split
from ckb_lightning.data.pair import DEFAULT_VAL_FRACTION
from ckb_lightning.data.preparation import prepare
from ckb_lightning.networks import Network, build_backbone
from ckb_lightning.networks.backbones import ENCODERS, check_takes
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.prediction.checkpoints import data_settings, read_checkpoint
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers import formats, pixel_ranges
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import class_key, encode
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.storage import migrations
from ckb_lightning.storage.files import StrPath, check_dense_size


class Loaded(NamedTuple):
    """Each side's rows. A network that learnt from some rows would make the tests find a shift.

    Attributes:
        tested: What the tests use, if that is not the ``features``.
        unseen: The rows that the tests may use, if that is not all of them.
    """

    domains: list[Domain]
    features: list[Tensor]
    predicted: list[Tensor]
    tested: list[Tensor] | None = None
    unseen: list[Tensor] | None = None


def compare_files(
    paths: Sequence[StrPath],
    reading: Sequence[ReadOptions],
    *,
    ckpt_path: StrPath | None = None,
    backbone: str | None = None,
    task: TaskName | None = None,
    image_size: int | None = None,
    skip_unreadable: bool = False,
    **settings: Any,
) -> tuple[dict[str, Comparison], list[int], str | None]:
    """What ``compare`` finds, each side's usable rows, and whether labels are true or predicted."""
    domains, features, predicted, tested, unseen = (
        _through_checkpoint(paths, reading, ckpt_path, task, image_size, skip_unreadable)
        if ckpt_path
        else _through_backbone(paths, reading, backbone, task, skip_unreadable)
    )
    usable = [x.isfinite().all(1) for x in features]
    labels, basis = _labels(domains), "true"
    if labels is None and predicted:
        labels, basis = predicted, "predicted"
    if labels is not None:
        known = [torch.from_numpy(is_labelled(y)) for y in labels]
        usable = [rows & labelled for rows, labelled in zip(usable, known, strict=True)]
    samples = [x[rows] for x, rows in zip(features + (labels or []), usable * 2, strict=False)]
    if min(map(len, samples)) < 2:
        raise InputError("Each side needs two or more usable samples. Check the files.")
    counts = [len(samples[0]), len(samples[1])]
    untested: dict[str, Any] = settings | {"permutations": 1}
    results = compare(*samples, **untested if tested else settings)
    if tested and unseen:
        usable = [rows & fresh for rows, fresh in zip(usable, unseen, strict=True)]
        samples = [x[rows] for x, rows in zip(tested + (labels or []), usable * 2, strict=False)]
        valid = compare(*samples, **settings) if min(map(len, samples)) >= 2 else {}
        for name, result in results.items():
            result.p_value = valid[name].p_value if valid else None  # type: ignore[assignment]
    return results, counts, None if labels is None else basis


def _through_checkpoint(
    paths: Sequence[StrPath],
    reading: Sequence[ReadOptions],
    checkpoint: StrPath,
    task: TaskName | None,
    image_size: int | None,
    skip: bool,
) -> Loaded:
    stored = read_checkpoint(checkpoint)
    fitted = data_settings(stored)
    contents = stored.get("PairedDataModule", {}).get("contents", {})
    model = Predictor.from_checkpoint(stored).to("cuda" if torch.cuda.is_available() else "cpu")
    schema = model.schema
    if task not in (None, schema.task.name):
        raise InputError(f"The checkpoint is for {schema.task}. Leave --data.task out.")
    sides = [options.for_model(schema) for options in reading]
    for options in sides:
        if schema.label_mean and not options.label_columns:
            options.label_columns = schema.outputs
    fraction = fitted.get("val_fraction")
    fraction = DEFAULT_VAL_FRACTION if fraction is None else fraction
    if learnt_whole := model.learnt_source:
        contents, fraction = contents | {"source": ["", learnt_whole]}, 0
    domains = list(map(formats.read, paths, sides))
    features, predicted, tested, unseen = [], [], [], []
    fixed = not any(x.requires_grad for x in model.network.backbone.parameters())
    for domain in domains:
        formats.check_suits(domain, schema, image_size)
        pixel_ranges.apply(domain, schema.pixel_range, domain is domains[0])
        frozen = FrozenBackbone(model.network) if model.network.takes_embeddings else None
        ready = prepare(domain, skip, frozen)
        embeddings, found, scores = model.outputs_of(Split(ready.rows, np.arange(len(domain))))
        tested.append(embeddings)
        digests = {role: content_digest(domain, role == "source") for role in contents}
        roles = [n for n, (_, x) in contents.items() if migrations.same_digest(x, digests[n])]
        unseen.append(torch.full((len(domain),), not roles or (fixed and roles == ["target"])))
        if "source" in roles:
            whole = Split(ready.rows, ready.order, encode(domain, schema, strict=True))
            held_out = whole.hold_out(fraction, fitted.get("seed", 0), ready.keys)[1]
            unseen[-1][held_out.indices] = True
        features.append(found)
        predicted.append(scores.argmax(1) if model.is_classifier else scores)
    return Loaded(domains, features, predicted, tested, unseen)


def _through_backbone(
    paths: Sequence[StrPath],
    reading: Sequence[ReadOptions],
    name: str | None,
    task: TaskName | None,
    skip: bool,
) -> Loaded:
    source = formats.read(paths[0], replace(reading[0], vectors=name != "rocket", finds_bands=True))
    shape, schema = source.rows.shape, formats.form_of(source, task_named(task))
    domains = [source, formats.read(paths[1], reading[1].for_model(schema))]
    formats.check_suits(domains[1], schema)
    limits = pixel_ranges.learn(domains)
    for domain in domains:
        pixel_ranges.apply(domain, limits, domain is source)
    name = name or ENCODERS.get(schema.kind)
    if schema.kind == "images" and name == "none":
        raise InputError("Images are compared through --model.backbone NAME or --ckpt_path.")
    network = None
    if name not in (None, "none"):
        if schema.kind != "texts":
            check_takes(name, "signals" if name == "rocket" else "images", schema)
        if schema.kind == "signals":  # Over both sides, as for a table.
            steps = [x.rows.take(np.arange(len(x))).transpose(1, 2).flatten(0, 1) for x in domains]
            both = torch.cat([x[~x[:, 0].isnan()] for x in steps])
            schema.mean, schema.std = both.mean(0).tolist(), (both.std(0) + 1e-12).tolist()
        backbone = build_backbone(name, pretrained=True, size=shape[1:], channels=shape[0])
        check_takes(name, backbone.description.get("takes", "images"), schema)
        network = Network(backbone, [1], 1, frozen=True)
        network.to("cuda" if torch.cuda.is_available() else "cpu").adopt(schema)
    features = []
    for domain in domains:
        rows = prepare(domain, skip, FrozenBackbone(network) if network else None).rows
        check_dense_size(domain.name, len(rows), math.prod(rows.shape), "Reduce its width")
        features.append(rows.take(np.arange(len(rows))).flatten(1))
    if source.columns:  # Over both sides, so that the p-values stay exact.
        pooled = torch.cat(features)
        features = [(x - pooled.mean(0)) / pooled.std(0).clamp_min(1e-12) for x in features]
    return Loaded(domains, features, [])


def _labels(domains: list[Domain]) -> list[Tensor] | None:
    """Both sides' labels, matched by name, if they have any in common."""
    source, target = (domain.labels for domain in domains)
    if source is None or target is None or source.shape[1:] != target.shape[1:]:
        return None
    if source.dtype != object:
        return [torch.tensor(labels, dtype=torch.float32) for labels in (source, target)]
    keys = [
        [None if name is None else class_key(name) for name in side] for side in (source, target)
    ]
    if not (set(keys[0]) & set(keys[1])) - {None}:
        return None
    index = {name: i for i, name in enumerate(sorted({k for side in keys for k in side if k}))}
    return [torch.tensor([index[name] if name else -1 for name in side]) for side in keys]
