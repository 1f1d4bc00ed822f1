"""A source and a target, read in the form that a model takes. It needs no Lightning."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.errors import InputError, noting, warn
from ckb_lightning.core.schema import Embedder, Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task, TaskName, task_named
from ckb_lightning.core.tensors import is_labelled
from ckb_lightning.data import loaders, new_classes
from ckb_lightning.data.benchmarks import read_domain
from ckb_lightning.data.changes import check_distinct, check_unchanged, content_digest
from ckb_lightning.data.loaders import EvalLoader, Split
from ckb_lightning.data.preparation import Prepared, prepare
from ckb_lightning.data.settings import plain_settings
from ckb_lightning.data.trained_rows import copies, digests, recognised, without
from ckb_lightning.encoding.scaling import learn_scaling
from ckb_lightning.readers import formats, pixel_ranges
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.labels import encode
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.outliers import doubts, wild_rows
from ckb_lightning.readers.overview import overview, shared_share
from ckb_lightning.readers.several_sources import as_sources, read_sources
from ckb_lightning.readers.target_labels import Answers, read_answers

#: The target's "test" part is the whole target, except in the benchmark of digits.
Role = Literal["source", "target", "test"]

DEFAULT_VAL_FRACTION = 0.1
_MOST_VALIDATED = 5000
#: A batch for evaluation has so many vectors, unless they would have more cells than this.
_SMALL_ROWS_PER_BATCH, _CELLS_PER_BATCH = 512, 2**26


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
    learnt_source: str | None = None
    splits: dict[str, Split] = field(default_factory=dict)
    answers: dict[Role, Answers | None] = field(default_factory=dict)


class DomainPair:
    """A labelled source and a target, whose own labels are optional and only ever reported.

    Nothing is read until it is asked for. ``read_as`` gives the pair a model's schema, and
    ``infer_schema`` learns one from the source.

    Attributes:
        settings: The constructor's arguments as plain data.
        warnings: Those that have been given about the data.
        default_val_fraction: The share of the source that is held out if ``val_fraction`` is None.
        labels_in_training: During a fit, the digests of the target rows whose labels are learnt.
    """

    def __init__(
        self,
        source: Any = None,
        target: Any = None,
        batch_size: int = 40,
        *,
        target_labels: Any = None,
        val_fraction: float | None = None,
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
        task: TaskName | None = None,
        benchmark: str | None = None,
        root: str | os.PathLike | None = None,
        download: bool = False,
    ) -> None:
        """Keep the settings.

        Args:
            source: A path, a DataFrame, a pair ``(inputs, labels)``, or a map-style dataset of
                ``(input, label)``. The inputs are an array, a DataFrame, or a list of paths or
                texts. A list of those is several sources. A trained model can also be fitted with
                none.
            target: The same as one source, or the inputs alone.
            target_labels: True labels of a few target rows: a CSV file of ``item,label``, or a
                dict. A fit trains on them, and no score counts them after that. A test scores on
                them.
            batch_size: Samples of each domain on each device.
            val_fraction: The share of each source class that is held out for validation. By default
                it is a tenth where a network trains. The recommended method on fixed vectors
                cross-validates instead, and by default learns from every row.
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
            missing_values: Words or codes for a missing number or label, in place of NA and the
                like.
            encoding: The encoding of text that is neither UTF-8 nor UTF-16. By default
                Windows-1252.
            delimiter: A table's delimiter: a character, or "tab" or "space". By default it is
                detected.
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
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        self.source, self.target, self.target_labels = source, target, target_labels
        self.settings = self._keep_settings(plain_settings(arguments))
        self.warnings: list[str] = []
        self.default_val_fraction = DEFAULT_VAL_FRACTION
        self.labels_in_training: dict[str, str] = {}
        self._files, self._view = _Files(), _View()

    @staticmethod
    def setting_names() -> list[str]:
        return list(inspect.signature(DomainPair).parameters)

    def _keep_settings(self, settings: dict[str, Any]) -> MutableMapping[str, Any]:
        return settings

    @property
    def schema(self) -> Schema:
        """The classes and the form of the inputs: a trained model's, or else the source's."""
        return self._view.schema or self.infer_schema(task_named(self.settings["task"]))

    @property
    def source_count(self) -> int:
        return len(as_sources(self.source))

    @property
    def has_learnt_source(self) -> bool:
        """Whether the model has learnt every row of this source, so that none can validate it."""
        learnt = self._view.learnt_source
        return learnt is not None and self.source is not None and learnt == self.digest("source")

    @property
    def val_fraction(self) -> float:
        """The share of the source that is held out."""
        if self.has_learnt_source:
            return 0.0
        given = self.settings["val_fraction"]
        return self.default_val_fraction if given is None else given

    # Agreeing with a model

    def infer_schema(
        self, task: Task, backbone: str | torch.nn.Module | None = None, classes: Sequence[str] = ()
    ) -> Schema:
        """Learn the schema from the source, and read by it from now on.

        Args:
            task: Classification or regression.
            backbone: The model's, which decides how images and arrays are read.
            classes: Those of a classifier that was trained elsewhere. Its inputs are not scaled,
                and it needs no source.
        """
        role: Role = "target" if self.source is None and classes else "source"
        size = self.settings["image_size"] or (28 if backbone == "lenet" else 224)
        takes_vectors = backbone in (None, "none")
        is_own_backbone = isinstance(backbone, torch.nn.Module)
        options = replace(
            self.options(role),
            task=task,
            image_shape=(3, size, size),
            vectors=takes_vectors,
            tensors=takes_vectors or is_own_backbone or backbone == "rocket",
            raw_arrays=is_own_backbone,
            finds_bands=not classes,
        )
        with noting(self.warnings):
            domain = self._read(role, options)
            if classes:
                schema = replace(formats.form_of(domain, task), outputs=list(classes))
            else:
                schema = formats.infer_schema(domain, options.task)
                learn_scaling(schema, domain, self._held_out(domain, schema), is_own_backbone)
            schema.reading = options.remembered()
            if schema.kind == "images":
                self._learn_pixel_range(schema, domain, role)
        self.read_as(schema)
        self._files.domains.setdefault(role, domain)
        return schema

    def read_as(
        self,
        schema: Schema,
        embedder: Embedder | None = None,
        trained_on: Mapping[str, str] | None = None,
        learnt_source: str | None = None,
    ) -> None:
        """Give the data in a model's form from now on.

        Args:
            schema: The model's.
            embedder: Its frozen backbone, if it takes embeddings in place of images or texts.
            trained_on: Digests of the target rows whose labels it knows, which no score counts.
            learnt_source: The digest of a source that it learnt whole. None of that is held out.
        """
        if self.settings["task"] not in (None, schema.task.name):
            raise InputError(
                f"The data's task is {self.settings['task']}, but the model's is {schema.task}."
            )
        self._view = _View(schema, self._view.fitting, embedder, trained_on or {}, learnt_source)
        if schema.form != self._files.form:
            self._files = _Files(schema.form)

    def forget_model(self) -> None:
        """Keep the schema and what has been read, and drop all else that one model asked for."""
        self._view = _View(self._view.schema)
        self.labels_in_training = {}

    def add_classes(self, warm_start: bool) -> Schema:
        """Return the schema with the classes that ``target_labels`` or a new source add."""
        schema = self.schema
        if not schema.task.is_classification:
            return schema
        source = self.domain("source") if warm_start and self.source is not None else None
        with noting(self.warnings):
            schema = new_classes.extended(
                schema, source, self.target_labels, self._label_file_options()
            )
        self.read_as(schema, self._view.embedder, self._view.trained_on, self._view.learnt_source)
        if source is not None:
            new_classes.check_none_is_forgotten(schema, source, self.answers("target", strict=True))
        return schema

    def begin_fit(self, needs_target: bool = True) -> None:
        """Check that the domains differ, and note the target rows whose labels will be learnt."""
        is_paired = self.source is not None and (self.target is not None or needs_target)
        if is_paired or self._view.schema is None:
            with noting(self.warnings):
                check_distinct(self.domain("source"), self.domain("target"), self.settings)
        self._view.fitting = True
        self.labels_in_training = {}
        if answers := self.answers("target", strict=True):
            self.labels_in_training = digests(self.domain("target"), answers.rows)

    # Domains and their parts

    def domain(self, role: Role) -> Domain:
        """Return the source, the target, or the part of the target that is scored and predicted."""
        role = self._stored_role(role)
        schema = self.schema  # Inferring it reads the source.
        if role not in self._files.domains:
            options = replace(self.options(role).for_model(schema), is_source=role == "source")
            with noting(self.warnings):
                self._files.domains[role] = self._conformed(self._read(role, options), role)
        return self._files.domains[role]

    def split(self, name: Literal["train", "val", "target", "test"]) -> Split:
        """Return the readable rows of a part of the source or of the target."""
        splits = self._view.splits
        with noting(self.warnings):
            if name == "train" or name == "val":
                if name not in splits:
                    splits["train"], splits["val"] = self._source_splits()
                return splits[name]
            role = self._stored_role(name)
            if role not in splits:
                splits[role] = self._target_split(role)
        return splits[role]

    def unlabelled(self) -> Split:
        """Return the target's rows that training sees, without their own labels."""
        return replace(self._without_outliers(self.split("target"), "target"), labels=None)

    def training_target(self) -> Split:
        """Return the target's rows that training sees, with the ``target_labels`` alone."""
        answers = self.answers("target")
        return replace(self.unlabelled(), labels=answers.labels if answers else None)

    def answers(self, role: Role = "test", strict: bool = False) -> Answers | None:
        """Return the ``target_labels``, matched to rows. A fit is ``strict`` about classes."""
        if self.target_labels is None:
            return None
        if strict or role not in self._view.answers:
            self._view.answers[role] = self._read_answers(self.domain(role), strict)
        return self._view.answers[role]

    def unseen_answers(self) -> Answers | None:
        """Return the ``target_labels``, unless the model was trained on every one of them."""
        answers = self.answers()
        if answers is None or set(answers.rows) <= set(self.trained_rows()):
            return None
        return answers

    def trained_rows(self, role: Role = "test") -> list[int]:
        """Return the target's rows whose labels the model has learnt, or is learning."""
        return recognised(self.domain(role), {**self._view.trained_on, **self.labels_in_training})

    def checked(self) -> Split:
        """Return the scored part of the target, with unseen ``target_labels`` or else its own."""
        answers = self.unseen_answers()
        if answers is None:
            return self.split("test")
        left_out = self.trained_rows()
        random = {row for row, how in answers.chosen.items() if how == "random"} - set(left_out)
        if random:  # Rows that were chosen in another way would bias them.
            left_out += answers.chosen.keys() - random
        return replace(self.split("test"), labels=without(answers.labels, left_out))

    def scorable(self) -> Split:
        """Return ``checked``, or raise an ``InputError`` if none of its rows has a label."""
        split = self.checked()
        if split.labels is None or not is_labelled(split.labels).any():
            raise InputError(
                f"{self.domain('test').name} has no labels that the model knows and was not "
                f"trained on, so it cannot be scored. Give a labelled {setting('target')} "
                f"and name any {setting('label_column')}, or label the rows of "
                "'ckb suggest --random true' and pass them as "
                f"{setting('target_labels')}."
            )
        return split

    def pieces(self, by: str | None = None) -> Iterator[Domain]:
        """Yield the scored part of the target. A table's file comes a piece at a time.

        The column ``by`` is kept among the cells without being an input.
        """
        options = self.options("target").for_model(self.schema)
        if by:
            options.unused = [*options.unused, by]
            excluded = options.exclude_columns
            options.exclude_columns = [x for x in excluded if x.casefold() != by.casefold()]
        can_stream = self.target is not None and self.target_labels is None
        if can_stream and not self.settings["benchmark"]:
            pieces = formats.read_pieces(self.target, options)
        else:
            pieces = iter([self._read("test", options)])
        for piece in pieces:
            yield self._conformed(piece, "target")

    def scorable_labels(self, piece: Domain) -> Tensor | None:
        """Return the labels of one of the ``pieces``, without those that would bias a score."""
        answers = None if self.target_labels is None else self._read_answers(piece, strict=False)
        labels = answers.labels if answers else encode(piece, self.schema, strict=False)
        if labels is None:
            return None
        picked_for_being_hard = answers.picked if answers else []
        return without(labels, [*picked_for_being_hard, *recognised(piece, self._view.trained_on)])

    def overview(self) -> dict[str, Any]:
        """Return what was read of each domain, and what was inferred or dropped on the way."""
        target = self.domain("target")
        if self.source is None:
            return {"target": overview(target)}
        source = self.domain("source")
        shared = shared_share(source, target)
        return {"source": overview(source), "target": overview(target), "shared": shared}

    def options(self, role: Role) -> ReadOptions:
        return ReadOptions.of(self.settings, "source" if role == "source" else "target")

    # Batches for evaluation. Each rank gets its own share of them.

    def validation_batches(self) -> EvalLoader:
        splits = {}
        if self.source is not None:
            splits["source"] = self.split("val")
        if self.target is not None or not splits:
            target = self._without_outliers(self.split("target"), "target")
            splits["target"] = target.sample(_MOST_VALIDATED)
        return self._loader(splits, loaders.by_domain)

    def test_batches(self) -> EvalLoader:
        split = self.scorable()
        if self.target_labels is not None:  # There is no need to predict the rest.
            split = split.labelled()
        return self._loader({"target": split}, loaders.labelled)

    def piece_batches(self, piece: Domain) -> EvalLoader:
        """Return the inputs of every row of one of the ``pieces``, and warn of any wild ones."""
        self._wild_rows(piece, is_source=False)
        split = Split(piece.rows, np.arange(len(piece)))
        return self._loader({"target": split}, loaders.unlabelled)

    def prediction_batches(self) -> EvalLoader:
        """Return the inputs of every row of the scored part, readable or not, in order."""
        domain = self.domain("test")
        ready = self._files.prepared.get((self._stored_role("test"), self._view.embedder))
        split = Split(ready.rows if ready else domain.rows, np.arange(len(domain)))
        self._without_outliers(split, "target")  # For its warnings.
        return self._loader({"target": split}, loaders.unlabelled)

    # What a checkpoint keeps

    def fit_state(self) -> dict[str, Any]:
        """Return the seed, and the path and the digest of each domain that has been read."""
        contents = {}
        for role in ("source", "target"):
            if role in self._files.domains:
                contents[role] = [str(self.settings[role] or ""), self.digest(role)]
        return {"seed": self.settings["seed"], "contents": contents}

    def resume(self, state: Mapping[str, Any]) -> None:
        """Take on a ``fit_state``'s seed, and refuse data that has changed since."""
        self.settings["seed"] = state["seed"]
        self._view.splits = {}
        self.domain("target")
        check_unchanged(state.get("contents", {}), self.fit_state()["contents"])

    def digest(self, role: Role) -> str:
        """Return a digest of a domain's content."""
        if role not in self._files.digests:
            domain = self.domain(role)
            self._files.digests[role] = content_digest(domain, with_labels=role == "source")
        return self._files.digests[role]

    def _stored_role(self, role: Role) -> Role:
        has_test_part = self.settings["benchmark"] == "digits"
        return "target" if role == "test" and not has_test_part else role

    def _read(self, role: Role, options: ReadOptions) -> Domain:
        side = "source" if role == "source" else "target"
        data = getattr(self, side)
        if data is None:
            raise InputError(f"No {side} was given. Pass its path as {setting(side)}.")

        def read_one(data: Any, options: ReadOptions) -> Domain:
            benchmark, root = self.settings["benchmark"], self.settings["root"]
            if not benchmark:
                return formats.read(data, options)
            download = self.settings["download"]
            return read_domain(benchmark, root, str(data), options, download, test=role == "test")

        if side == "source":
            return read_sources(as_sources(data), options, read_one)
        return read_one(data, options)

    def _conformed(self, domain: Domain, role: Role) -> Domain:
        """Refuse a domain that does not suit the schema, and give its images the schema's range."""
        formats.check_suits(domain, self.schema, self.settings["image_size"])
        pixel_ranges.apply(domain, self.schema.pixel_range, role == "source")
        return domain

    def _label_file_options(self) -> ReadOptions:
        return self.options("source").for_model(self.schema)

    def _read_answers(self, target: Domain, strict: bool) -> Answers | None:
        options = self._label_file_options()
        with noting(self.warnings):
            return read_answers(self.target_labels, target, self.schema, options, not strict)

    def _learn_pixel_range(self, schema: Schema, first: Domain, role: Role) -> None:
        domains = [first]
        if role == "source" and self.target is not None:
            domains.append(self._read("target", self.options("target").for_model(schema)))
        schema.pixel_range = pixel_ranges.learn(domains)
        pixel_ranges.apply(first, schema.pixel_range, role == "source")

    def _held_out(self, source: Domain, schema: Schema) -> np.ndarray:
        """Return the source's rows that its scaling must not learn from."""
        has_scaling = source.rows.kind in ("vectors", "signals") or source.columns
        if not has_scaling or self.val_fraction == 0:
            return np.empty(0, int)
        labels = encode(source, schema, strict=True)
        _, held_out = self._hold_out(source, prepare(source, False), labels)
        return held_out.indices

    def _hold_out(
        self, source: Domain, ready: Prepared, labels: Tensor | None
    ) -> tuple[Split, Split]:
        whole = Split(ready.rows, ready.order, labels, source.origins)
        return whole.hold_out(self.val_fraction, self.settings["seed"], ready.keys)

    def _source_splits(self) -> tuple[Split, Split]:
        source = self.domain("source")
        labels = encode(source, self.schema, strict=True)
        train, held_out = self._hold_out(source, self._prepare("source"), labels)
        return self._without_outliers(train, "source"), self._without_outliers(held_out, "source")

    def _target_split(self, role: Role) -> Split:
        domain = self.domain(role)
        labels = encode(domain, self.schema, strict=False)
        ready = self._prepare(role)
        if labels is not None:
            if self._view.fitting and self.source is not None:
                also_in_source = copies(self._prepare("source"), ready, domain.name)
                self.labels_in_training |= digests(domain, also_in_source)
            labels = without(labels, self.trained_rows(role))
        return Split(ready.rows, ready.order, labels)

    def _prepare(self, role: Role) -> Prepared:
        domain, embedder = self.domain(role), self._view.embedder
        if (role, embedder) not in self._files.prepared:
            ready = prepare(domain, self.settings["skip_unreadable"], embedder)
            self._files.prepared[role, embedder] = ready
        return self._files.prepared[role, embedder]

    def _without_outliers(self, split: Split, role: Role) -> Split:
        """Leave the wild rows out of a split. They are still predicted."""
        if role not in self._files.outliers:
            self._files.outliers[role] = self._wild_rows(self.domain(role), role == "source")
        is_wild = np.isin(split.indices, self._files.outliers[role])
        return replace(split, indices=split.indices[~is_wild])

    def _wild_rows(self, domain: Domain, is_source: bool) -> list[int]:
        if not len(domain):
            return []
        wild = wild_rows(domain, self.schema, is_source)
        with noting(self.warnings):
            for message in doubts(domain, wild, None if is_source else self.schema):
                warn(message)
        return list(wild)

    def _loader(
        self, splits: dict[str, Split], form: Callable[[str, Tensor, Tensor | None], Any]
    ) -> EvalLoader:
        batch_size = self.settings["batch_size"]
        if all(len(split.rows.shape) == 1 for split in splits.values()):
            width = max(split.rows.shape[0] for split in splits.values())
            batch_size = max(batch_size, min(_SMALL_ROWS_PER_BATCH, _CELLS_PER_BATCH // width))
        return EvalLoader(splits, form, batch_size, self._workers())

    def _workers(self) -> int:
        return self.settings["num_workers"] or 0
