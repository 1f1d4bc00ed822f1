"""The DataModule."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.utilities import suggested_max_num_workers
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from ckb_lightning.data import loaders, new_classes
from ckb_lightning.data.benchmarks import read_domain
from ckb_lightning.data.changes import check_distinct, check_unchanged, content_digest
from ckb_lightning.data.loaders import EvalLoader, Split, TrainLoader
from ckb_lightning.data.prepare import Prepared, prepare
from ckb_lightning.data.settings import plain_settings
from ckb_lightning.data.trained_rows import copies, digests, recognised, without
from ckb_lightning.distributed import from_first
from ckb_lightning.errors import InputError, noting, warn
from ckb_lightning.readers import pixel_ranges, read
from ckb_lightning.readers.answers import Answers, read_answers
from ckb_lightning.readers.domain import Domain, ReadOptions
from ckb_lightning.readers.labels import encode
from ckb_lightning.readers.overview import overview, shared_share
from ckb_lightning.readers.several import as_sources, read_sources
from ckb_lightning.readers.wild import doubts, wild_rows
from ckb_lightning.schema import Embedder, Schema, Task
from ckb_lightning.tensors import is_labelled

Role = Literal["source", "target", "test"]

_MOST_VALIDATED = 5000
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _noted(
    method: Callable[Concatenate[Any, _Arguments], _Result],
) -> Callable[Concatenate[Any, _Arguments], _Result]:
    """Its warnings are kept in the DataModule's ``warnings``."""

    @wraps(method)
    def call(self: Any, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with noting(self.warnings):
            return method(self, *args, **kwargs)

    return call


@dataclass
class _Files:
    """What has been read in one form. A schema of another form starts afresh."""

    form: Schema | None = None
    domains: dict[Role, Domain] = field(default_factory=dict)
    prepared: dict[tuple[Role, Embedder | None], Prepared] = field(default_factory=dict)
    outliers: dict[Role, list[int]] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)


@dataclass
class _View:
    """The data as one model takes it."""

    schema: Schema | None = None
    fitting: bool = False
    embedder: Embedder | None = None
    trained_on: Mapping[str, str] = field(default_factory=dict)
    splits: dict[str, Split] = field(default_factory=dict)
    answers: dict[Role, Answers | None] = field(default_factory=dict)


class PairedDataModule(LightningDataModule):
    """Pairs a labelled source with a target, whose own labels are optional and only ever reported.

    Training batches are ``{"source": (inputs, labels), "target": inputs}``. A validation batch
    holds one of those keys, with the target's labels beside its inputs if it has any. Test
    batches are the target's ``(inputs, labels)``, and prediction batches its inputs.

    Args:
        source: A path, a DataFrame, a pair ``(inputs, labels)``, or a map-style dataset of
            ``(input, label)``. The inputs are an array, a DataFrame, or a list of paths or texts.
            A list of those is several sources. A trained model can also be fitted with none.
        target: The same as one source, or the inputs alone.
        target_labels: True labels of a few target rows: a CSV file of ``item,label``, or a dict.
            A fit trains on them, and no score counts them after that. A test scores on them.
        batch_size: Samples of each domain on each device.
        val_fraction: The share of each source class held out for validation. 0 holds out none.
        num_workers: Processes that load batches. By default there are up to 8 for images on a
            CUDA GPU under Linux, and otherwise none. Vectors that are held in memory use none.
        image_size: Image files are squashed to this square. By default 224, or 28 for a LeNet.
        label_column: A table's label column, by name or place, or in regression several. For a
            folder, 0 confirms that its first level holds the classes.
        exclude_columns: A table's columns to leave out, such as ids.
        id_column: A table's column that names its rows, in place of their numbers.
        allow_leakage: Train on a column even though it gives the label away.
        decimal: A table's decimal mark, where the file leaves it in doubt.
        text_column: The column of a table that holds texts. Other columns are used beside it.
        categorical_columns: Columns of codes, which would otherwise be read as numbers.
        missing_values: Words or codes for a missing number or label, in place of NA and the like.
        encoding: The encoding of text that is neither UTF-8 nor UTF-16. By default Windows-1252.
        delimiter: A table's delimiter: a character, or "tab" or "space". By default it is detected.
        header: Whether a table names its columns. By default it is detected.
        dayfirst: Whether 1/2/24 is in February, where the other dates leave it in doubt.
        sheet: A workbook's sheet. By default it is the first.
        target_sheet: The target's sheet, if it is another.
        first_label: Whether a feature file's labels count its ``classes`` from 0 or from 1.
        channels_last: Whether signals are saved as (rows, time, channels).
        image_root: The folder that holds the images of a list file on this computer.
        target_image_root: The same folder for the target's list, if it is another.
        skip_unreadable: Train without damaged or missing images, in place of stopping.
        steps_per_epoch: By default an epoch ends with the shorter domain.
        seed: It decides the validation split and the batches. By default ``seed_everything``'s.
        task: By default that of the model.
        benchmark: One of the paper's benchmarks. ``source`` and ``target`` then name domains.
        root: The benchmark's folder.
        download: Let torchvision fetch MNIST and USPS into ``root``.
    """

    def __init__(
        self,
        source: Any = None,
        target: Any = None,
        batch_size: int = 40,
        *,
        target_labels: Any = None,
        val_fraction: float = 0.1,
        num_workers: int | None = None,
        image_size: int | None = None,
        label_column: str | int | list[str] | None = None,
        exclude_columns: str | list[str] | None = None,
        id_column: str | None = None,
        allow_leakage: bool = False,
        decimal: Literal[".", ","] | None = None,
        image_root: str | os.PathLike | None = None,
        target_image_root: str | os.PathLike | None = None,
        text_column: str | None = None,
        categorical_columns: str | list[str] | None = None,
        missing_values: list[str | int | float] | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        dayfirst: bool | None = None,
        sheet: str | int | None = None,
        target_sheet: str | int | None = None,
        first_label: Literal[0, 1] | None = None,
        channels_last: bool | None = None,
        skip_unreadable: bool = False,
        steps_per_epoch: int | None = None,
        seed: int | None = None,
        task: Task | None = None,
        benchmark: str | None = None,
        root: str | os.PathLike | None = None,
        download: bool = False,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        self.source, self.target, self.target_labels = source, target, target_labels
        settings, data = plain_settings(arguments), ["source", "target", "target_labels"]
        self.save_hyperparameters(dict(settings), ignore=data)  # It cannot compare arrays.
        self.hparams.update(settings)
        self._files, self._view = _Files(), _View()
        #: Those that it has given about the data.
        self.warnings: list[str] = []
        #: During a fit, the digests of the target's rows whose labels the model learns.
        self.labels_in_training: dict[str, str] = {}

    @property
    def schema(self) -> Schema:
        """The classes and the form of the inputs: a trained model's, or else the source's."""
        return self._view.schema or self.infer_schema(self.hparams["task"] or "classification")

    @property
    def batch_size(self) -> int:
        return self.hparams["batch_size"]

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self.hparams["batch_size"] = value

    def overview(self) -> dict[str, Any]:
        """What was read of each domain, and what was inferred or dropped on the way."""
        found = {"target": overview(target := self.domain("target"))}
        if self.source is None:
            return found
        source = self.domain("source")
        return {"source": overview(source), **found, "shared": shared_share(source, target)}

    def source_count(self) -> int:
        return len(as_sources(self.source))

    @_noted
    def infer_schema(self, task: Task, backbone: Any = None, classes: Sequence[str] = ()) -> Schema:
        """Learn it from the source, and read by it from now on.

        The ``classes`` are those of a classifier that was trained elsewhere. Its inputs are not
        scaled, and it needs no source.
        """
        role: Role = "target" if self.source is None and classes else "source"
        size = self.hparams["image_size"] or (28 if backbone == "lenet" else 224)
        options = replace(self._options(role), regression=task == "regression")
        options = replace(options, image_shape=(3, size, size), vectors=backbone in (None, "none"))
        own = isinstance(backbone, torch.nn.Module)
        options = replace(
            options, tensors=own or options.vectors or backbone == "rocket", finds_bands=not classes
        )
        domain = self._read(role, options)
        if classes:
            schema = replace(read.form_of(domain, task), outputs=list(classes))
        else:
            schema, held_out = read.infer_schema(domain, options.regression), np.empty(0, int)
            if domain.rows.kind in ("vectors", "signals") or domain.columns:
                labels = encode(domain, schema, strict=True)
                held_out = self._hold_out(domain, prepare(domain, False), labels)[1].indices
            read.learn_scaling(schema, domain, held_out)
        if schema.kind == "images":
            domains = [domain]
            if role == "source" and self.target is not None:
                domains.append(
                    self._read("target", read.options_for(schema, self._options("target")))
                )
            schema.pixel_range = pixel_ranges.learn(domains)
            pixel_ranges.apply(domain, schema.pixel_range, role == "source")
        self.read_as(schema)
        self._files.domains.setdefault(role, domain)
        return schema

    def read_as(
        self,
        schema: Schema,
        embedder: Embedder | None = None,
        trained_on: Mapping[str, str] | None = None,
    ) -> None:
        """Give the data in a model's form.

        Args:
            schema: The model's.
            embedder: Its frozen backbone, if it takes embeddings in place of images or texts.
            trained_on: Digests of the target rows whose labels it knows, which no score counts.
        """
        if self.hparams["task"] not in (None, schema.task):
            raise InputError(
                f"The data's task is {self.hparams['task']}, but the model's is {schema.task}."
            )
        self._view = _View(schema, self._view.fitting, embedder, trained_on or {})
        if schema.form != self._files.form:
            self._files = _Files(schema.form)

    @_noted
    def add_classes(self, warm_start: bool) -> Schema:
        """The schema, with those that the ``target_labels`` or a trained model's source add."""
        schema, options = self.schema, self._options("source")
        if schema.task == "regression":
            return schema
        source = self.domain("source") if warm_start and self.source is not None else None
        schema = new_classes.extended(schema, source, self.target_labels, options)
        self.read_as(schema, self._view.embedder, self._view.trained_on)
        if source is not None:
            new_classes.check_none_is_forgotten(schema, source, self.answers("target", strict=True))
        return schema

    @_noted
    def domain(self, role: Role) -> Domain:
        """The source, the target, or the part of the target that is scored and predicted."""
        role = "target" if role == "test" and self.hparams["benchmark"] != "digits" else role
        schema = self.schema  # Inferring it reads the source.
        if role not in self._files.domains:
            options = read.options_for(schema, self._options(role))
            domain = self._read(role, replace(options, is_source=role == "source"))
            read.check_suits(domain, schema, self.hparams["image_size"])
            pixel_ranges.apply(domain, schema.pixel_range, role == "source")
            self._files.domains[role] = domain
        return self._files.domains[role]

    def prepare_data(self) -> None:
        """Fetch the digits, on one process."""
        where = self.hparams["benchmark"], self.hparams["root"]
        if self.hparams["download"] and where[0] == "digits":
            parts = [(name, False) for name in (*as_sources(self.source), self.target)]
            for name, test in (*parts, (self.target, True)):
                if name is not None:
                    read_domain(
                        *where, str(name), self._options("source"), download=True, test=test
                    )

    def setup(self, stage: str | None = None) -> None:
        """The models come first, so that they are built before any callback copies them."""
        fitting = stage in (None, "fit")
        self._view = _View(self._view.schema)
        self.labels_in_training = {}
        if self.trainer is not None and self.trainer.state.status == "running":
            self.hparams["seed"] = from_first(self.hparams["seed"])
            for model in list(self.trainer.lightning_module.modules()):
                if callable(use_data := getattr(model, "use_data", None)):
                    use_data(self, fitting)
        if not fitting:
            return
        if self.batch_size < (least := 2 * max(self.source_count(), 1)):
            raise InputError(f"Batch norm needs a batch_size of {least} or more to train.")
        if self.source is not None or self._view.schema is None:
            with noting(self.warnings):
                check_distinct(self.domain("source"), self.domain("target"), self.hparams)
        self._view.fitting = True
        if answers := self.answers("target", strict=True):
            self.labels_in_training = digests(self.domain("target"), answers.rows)

    def teardown(self, stage: str) -> None:
        self.labels_in_training = {}

    def train_dataloader(self) -> TrainLoader:
        answers, trainer = self.answers("target"), self.trainer
        loader = TrainLoader(
            None if self.source is None else self.split("train"),
            replace(self.unlabelled(), labels=answers.labels if answers else None),
            self.hparams["batch_size"],
            self.hparams["steps_per_epoch"],
            self.hparams["seed"],
            self._workers(),
        )
        if trainer is not None and trainer.state.status == "running" and trainer.state.fn == "fit":
            loader.trainer, loader.raw = trainer, _moves_batches_plainly(trainer)
        return loader

    def pieces(self, by: str | None = None) -> Iterator[tuple[Domain, Tensor | None]]:
        """The target with the labels that may be scored, and a table's file a piece at a time.

        The column ``by`` is kept among the cells without being an input.
        """
        schema, options = self.schema, read.options_for(self.schema, self._options("target"))
        options.unused = [*options.unused, *[by] * bool(by)]  # type: ignore[list-item]
        whole = self.hparams["benchmark"] or self.target is None or self.target_labels is not None
        found = (
            iter([self._read("test", options)]) if whole else read.read_pieces(self.target, options)
        )
        for domain in found:
            read.check_suits(domain, schema, self.hparams["image_size"])
            pixel_ranges.apply(domain, schema.pixel_range, False)
            given = self.target_labels, domain, schema, self._options("source")
            answers = None if self.target_labels is None else read_answers(*given, lenient=True)
            labels = answers.labels if answers else encode(domain, schema, strict=False)
            if labels is not None:  # Rows that were picked for being hard would bias the scores.
                picked = answers.picked if answers else []
                labels = without(labels, [*picked, *recognised(domain, self._view.trained_on)])
            yield domain, labels

    def unlabelled(self) -> Split:
        """The target's rows that training sees."""
        return replace(self._without_outliers(self.split("target"), "target"), labels=None)

    @_noted
    def answers(self, role: Role = "test", strict: bool = False) -> Answers | None:
        """The ``target_labels``, matched to the target's rows. A fit is ``strict`` on classes."""
        if self.target_labels is None:
            return None
        if strict or role not in self._view.answers:
            given = self.target_labels, self.domain(role), self.schema, self._options("source")
            self._view.answers[role] = read_answers(*given, lenient=not strict)
        return self._view.answers[role]

    def trained_rows(self, role: Role = "test") -> list[int]:
        """The target's rows whose labels the model was trained on, or is being trained on."""
        return recognised(self.domain(role), {**self._view.trained_on, **self.labels_in_training})

    def checked(self) -> Split:
        """The scored part of the target, with the ``target_labels`` if there are any."""
        if (answers := self.answers()) is None:
            return self.split("test")
        if set(answers.rows) <= set(trained := self.trained_rows()):
            return self.split("test")  # Its own labels, if it has some.
        if random := {row for row, how in answers.chosen.items() if how == "random"} - set(trained):
            trained += answers.chosen.keys() - random  # The others would bias them.
        return replace(self.split("test"), labels=without(answers.labels, trained))

    def val_dataloader(self) -> EvalLoader:
        splits = {"source": self.split("val")} if self.source is not None else {}
        if self.target is not None or not splits:
            target = self._without_outliers(self.split("target"), "target")
            splits["target"] = target.sample(_MOST_VALIDATED)
        return self._loader(splits, loaders.by_domain)

    def test_dataloader(self) -> EvalLoader:
        test = self.checked()
        if test.labels is None or not is_labelled(test.labels).any():
            raise InputError(
                f"{self.domain('test').name} has no labels that the model knows and was not "
                "trained on, so it cannot be scored. Give a labelled --data.target, or label the "
                "rows of 'ckb suggest --random true' and pass them as --data.target_labels."
            )
        if self.target_labels is not None:  # There is no need to predict the rest.
            test = test.labelled()
        return self._loader({"target": test}, loaders.labelled)

    def predict_dataloader(self) -> EvalLoader:
        domain = self.domain("test")
        same = domain is self._files.domains.get("target")
        ready = self._files.prepared.get(("target", self._view.embedder)) if same else None
        split = Split(ready.rows if ready else domain.rows, np.arange(len(domain)))
        self._without_outliers(split, "target")  # For its warnings.
        return self._loader({"target": split}, loaders.unlabelled)

    @_noted
    def split(self, name: Literal["train", "val", "target", "test"]) -> Split:
        """The readable rows of the source's two parts, of the target, or of its scored part."""
        if name == "test" and self.hparams["benchmark"] != "digits":
            name = "target"
        if name not in self._view.splits:
            role: Role = "source" if name in ("train", "val") else name  # type: ignore[assignment]
            labels = encode(self.domain(role), self.schema, strict=role == "source")
            ready = self._prepare(role)
            if role != "source" and labels is not None:
                if self._view.fitting and self.source is not None:
                    known = copies(self._prepare("source"), ready, self.domain(role).name)
                    self.labels_in_training |= digests(self.domain(role), known)
                labels = without(labels, self.trained_rows(role))
            if role == "source":
                parts = self._hold_out(self.domain(role), ready, labels)
                self._view.splits["train"], self._view.splits["val"] = (
                    self._without_outliers(p, role) for p in parts
                )
            else:
                self._view.splits[name] = Split(
                    ready.rows, ready.order, labels, self.domain(role).origins
                )
        return self._view.splits[name]

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.hparams["seed"], "contents": self._contents()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            self.hparams["seed"], self._view.splits = state_dict["seed"], {}
            self.domain("target")
            check_unchanged(state_dict.get("contents", {}), self._contents())

    def _contents(self) -> dict[str, list[str]]:
        """The path and the digest of each domain that has been read."""
        domains, found = self._files.domains, self._files.digests
        for role in domains.keys() & {"source", "target"} - found.keys():
            found[role] = content_digest(domains[role], role == "source")  # type: ignore[index]
        return {role: [str(self.hparams[role] or ""), digest] for role, digest in found.items()}

    def _hold_out(self, source: Domain, ready: Prepared, labels: Any) -> tuple[Split, Split]:
        whole = Split(ready.rows, ready.order, labels, source.origins)
        return whole.hold_out(self.hparams["val_fraction"], self.hparams["seed"], ready.keys)

    @_noted
    def _without_outliers(self, split: Split, role: Role) -> Split:
        """They are still predicted."""
        if role not in (outliers := self._files.outliers):
            domain = self.domain(role)
            found = wild_rows(domain, self.schema, role == "source")
            outliers[role] = list(found)
            for message in doubts(domain, found, self.schema if role != "source" else None):
                warn(message)
        return replace(split, indices=split.indices[~np.isin(split.indices, outliers[role])])

    def _loader(self, splits: dict[str, Split], form: Any) -> EvalLoader:
        small = all(len(split.rows.shape) == 1 for split in splits.values())
        batch_size = max(self.hparams["batch_size"], 512 if small else 1)
        return EvalLoader(splits, form, batch_size, self._workers())

    def _workers(self) -> int:
        """Elsewhere than on Linux, a worker would run the user's script again."""
        if (given := self.hparams["num_workers"]) is not None:
            return given
        trainer = self.trainer
        if (
            trainer is None
            or trainer.strategy.root_device.type != "cuda"
            or sys.platform != "linux"
        ):
            return 0
        return min(suggested_max_num_workers(trainer.num_devices), 8) * (
            self.schema.kind == "images"
        )

    def _options(self, role: Role) -> ReadOptions:
        return ReadOptions.of(dict(self.hparams), "source" if role == "source" else "target")

    def _read(self, role: Role, options: ReadOptions) -> Domain:
        name, settings = "source" if role == "source" else "target", self.hparams
        if (data := getattr(self, name)) is None:
            raise InputError(f"No {name} was given. Pass its path as --data.{name}.")

        def reader(data: Any, options: ReadOptions) -> Domain:
            if not settings["benchmark"]:
                return read.read(data, options)
            where = settings["benchmark"], settings["root"], str(data)
            return read_domain(*where, options, settings["download"], test=role == "test")

        return (
            read_sources(as_sources(data), options, reader)
            if name == "source"
            else reader(data, options)
        )

    def _prepare(self, role: Role) -> Prepared:
        domain, key = self.domain(role), (role, self._view.embedder)
        if key not in self._files.prepared:
            self._files.prepared[key] = prepare(domain, self.hparams["skip_unreadable"], key[1])
        return self._files.prepared[key]


def _moves_batches_plainly(trainer: Trainer) -> bool:
    """Whether a batch goes to a GPU before any hook or precision plugin looks at it."""
    if trainer.strategy.root_device.type == "cpu":
        return False
    hosts = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    hooks = "on_before_batch_transfer", "transfer_batch_to_device"
    hooked = any(is_overridden(hook, host) for hook in hooks for host in hosts)
    return trainer.precision in ("32-true", "16-mixed", "bf16-mixed") and not hooked
