"""``ckb compare``."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.comparison import compare
from ckb_lightning.data.prepare import prepare
from ckb_lightning.errors import InputError
from ckb_lightning.files import check_not_input, write_json
from ckb_lightning.inputs import read
from ckb_lightning.inputs.domain import Domain, ReadOptions
from ckb_lightning.inputs.labels import class_key
from ckb_lightning.modules import load_model
from ckb_lightning.networks import Network, build_backbone
from ckb_lightning.schema import Schema

FORMAT_VERSION = 1
_NAMES = {"mmd": "MMD²", "kernel_bures": "kernel Bures²", "ckb": "CKB²"}


def run(args: list[str]) -> None:
    options = _parser().parse_args(args[1:])
    if options.output:
        check_not_input(options.output, options.source, options.target, options.ckpt_path)
    reading = ReadOptions(
        is_source=False,  # Neither side needs labels.
        regression=options.task == "regression",
        image_shape=(3, *[options.image_size or 224] * 2),
        image_root=options.image_root,
        label_columns=options.label_column,
        exclude_columns=options.exclude_columns,
        decimal=options.decimal,
    )
    load = _through_checkpoint if options.ckpt_path else _through_backbone
    domains, features, predicted = load(options, reading)
    usable = [x.isfinite().all(1) for x in features]
    labels, basis = _labels(domains), "true"
    if labels is None and predicted:
        labels, basis = predicted, "predicted"
    if labels is not None:
        known = [y.isfinite().all(1) if y.ndim == 2 else y >= 0 for y in labels]
        usable = [rows & labelled for rows, labelled in zip(usable, known, strict=True)]
    samples = [x[rows] for x, rows in zip(features + (labels or []), usable * 2, strict=False)]
    if min(map(len, samples)) < 2:
        raise InputError("Each side needs two or more usable samples. Check the files.")
    settings = {name: getattr(options, name) for name in ("epsilon", "permutations", "test_size")}
    results = compare(*samples, seed=options.seed, **settings)
    print(f"{len(samples[0]):,} source and {len(samples[1]):,} target samples")
    print(f"{'':<15}{'distance':>10}{'p-value':>10}")
    for name, result in results.items():
        print(f"{_NAMES[name]:<15}{result.value:>10.4f}{result.p_value:>10.3f}")
    if labels is None:
        print("CKB needs labels of the same classes on both sides, or --ckpt_path to predict them.")
    else:
        print(f"CKB is conditioned on the {basis} labels.")
    if options.output:
        report = {"format_version": FORMAT_VERSION} | {k: asdict(v) for k, v in results.items()}
        write_json(options.output, report)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("ckb compare", description="Measure how far apart two data sets are.")
    add = parser.add_argument
    for name in ("source", "target"):
        add(f"--data.{name}", dest=name, required=True, help="any input that fit takes")
    features = parser.add_mutually_exclusive_group()
    features.add_argument(
        "--model.backbone", dest="backbone", help="compare this backbone's features"
    )
    features.add_argument("--ckpt_path", help="compare this checkpoint's features")
    add("--epsilon", type=_positive, default=1e-2, help="CKB's regulariser (default: 0.01)")
    add("--permutations", type=_count, default=199, help="for the p-values (default: 199)")
    add("--test_size", type=_count, default=300, help="samples a side in the tests (default: 300)")
    add("--seed", type=int, default=0, help="of the samples and the permutations")
    add("--output", help="also write the results to this JSON file")
    for name in ("label_column", "exclude_columns"):
        add(f"--data.{name}", dest=name, nargs="+", default=(), help="as in fit")
    add("--data.task", dest="task", choices=["classification", "regression"], help="as in fit")
    add("--data.decimal", dest="decimal", choices=[".", ","], help="as in fit")
    add("--data.image_root", dest="image_root", help="as in fit")
    add("--data.image_size", dest="image_size", type=_count, help="as in fit")
    add("--data.skip_unreadable", dest="skip", choices=["true", "false"], help="as in fit")
    return parser


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ArgumentTypeError("must be above 0")
    return float(text)


def _count(text: str) -> int:
    if int(text) < 2:
        raise ArgumentTypeError("must be 2 or more")
    return int(text)


Loaded = tuple[list[Domain], list[Tensor], list[Tensor]]


def _through_checkpoint(options: Namespace, reading: ReadOptions) -> Loaded:
    model = load_model(options.ckpt_path).to("cuda" if torch.cuda.is_available() else "cpu")
    if (schema := model.schema) is None or options.task not in (None, schema.task):
        raise InputError("The checkpoint is untrained, or is for another --data.task.")
    reading = read.options_for(schema, reading)
    reading.label_columns = reading.label_columns or (schema.outputs if schema.label_mean else ())
    domains = [read.read(path, reading) for path in (options.source, options.target)]
    features, predicted = [], []
    for domain in domains:
        read.check_suits(domain, schema, options.image_size)
        frozen = model.network if model.network.takes_embeddings else None
        rows = prepare(domain, options.skip == "true", frozen).rows
        with torch.no_grad():
            batches = np.split(np.arange(len(rows)), range(64, len(rows), 64))
            outputs = [model.predict_step(rows.take(batch)) for batch in batches]
        features.append(torch.cat([output["embeddings"].cpu() for output in outputs]))
        predicted.append(torch.cat([output["predictions"].cpu() for output in outputs]))
    return domains, features, predicted


def _through_backbone(options: Namespace, reading: ReadOptions) -> Loaded:
    source = read.read(options.source, reading)
    shape = source.rows.shape
    schema = Schema(options.task or "classification", source.rows.kind, shape, [], source.columns)
    domains = [source, read.read(options.target, read.options_for(schema, reading))]
    read.check_suits(domains[1], schema)
    if (schema.kind == "images") != (options.backbone not in (None, "none")):
        raise InputError(
            "Images are compared through --model.backbone NAME or --ckpt_path, and vectors with no "
            f"backbone. {source.name} holds {schema.kind}."
        )
    network = None
    if schema.kind == "images":
        backbone = build_backbone(options.backbone, pretrained=True, size=shape[1:])
        network = Network(backbone, [1], 1, frozen=True)
        network.to("cuda" if torch.cuda.is_available() else "cpu").adopt(schema)
    features = []
    for domain in domains:
        rows = prepare(domain, options.skip == "true", network).rows
        values = rows.take(np.arange(len(rows)))
        if network is not None and values.ndim > 2:  # Built-in images are not cached.
            with torch.no_grad():
                device = network.head.weight.device
                values = torch.cat([network.embed(x.to(device)).cpu() for x in values.split(64)])
        features.append(values)
    if source.columns:  # Over both sides, so that the p-values stay exact.
        pooled = torch.cat(features)
        features = [(x - pooled.mean(0)) / pooled.std(0).clamp_min(1e-12) for x in features]
    return domains, features, []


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
