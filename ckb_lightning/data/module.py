"""The DataModule."""

import copy
import os
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from lightning import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ckb_lightning.data import loaders
from ckb_lightning.data.answered import digests, recognised, without
from ckb_lightning.data.benchmarks import read_domain
from ckb_lightning.data.changes import check_unchanged, content_digest
from ckb_lightning.data.loaders import EvalLoader, Split, TrainLoader
from ckb_lightning.data.prepare import Prepared, prepare
from ckb_lightning.data.settings import plain_settings
from ckb_lightning.errors import InputError, warn
from ckb_lightning.readers import read
from ckb_lightning.readers.answers import Answers, new_classes, read_answers
from ckb_lightning.readers.domain import Domain, ReadOptions
from ckb_lightning.readers.labels import encode, natural_key
from ckb_lightning.readers.overview import overview, shared_share
from ckb_lightning.readers.several import as_sources, read_sources
from ckb_lightning.readers.wild import doubts, wild_rows
from ckb_lightning.schema import Needs, Schema, Task

Role = Literal["source", "target", "test"]

_MOST_VALIDATED = 5000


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
        num_workers: Processes that load batches. Vectors that are held in memory use none.
        image_size: Image files are squashed to this square. By default 224, or 28 for a LeNet.
        label_column: A table's label column, by name or place, or in regression several.
        exclude_columns: A table's columns to leave out, such as ids.
        decimal: A table's decimal mark, where the file leaves it in doubt.
        text_column: The column of a table that holds texts. No other column is then used.
        categorical_columns: Columns of codes, which would otherwise be read as numbers.
        missing_values: Words or codes for a missing number or label, in place of NA and the like.
        encoding: That of text files that are neither UTF-8 nor UTF-16. By default Windows-1252.
        delimiter: A table's: a character, or "tab" or "space". By default it is detected.
        header: Whether a table names its columns. By default it is detected.
        dayfirst: Whether 1/2/24 is in February, where the other dates leave it in doubt.
        sheet: A workbook's. By default the first.
        target_sheet: The target's, if it is another.
        first_label: Whether a feature file's labels count its ``classes`` from 0 or from 1.
        channels_last: Signals are saved as (rows, time, channels).
        image_root: The folder that holds the images of a list file on this computer.
        target_image_root: The target's, if it is another.
        skip_unreadable: Train without damaged or missing images, in place of stopping.
        steps_per_epoch: By default an epoch ends with the shorter domain.
        seed: Of the validation split and the batches. By default that of ``seed_everything``.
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
        num_workers: int = 0,
        image_size: int | None = None,
        label_column: str | int | list[str] | None = None,
        exclude_columns: str | list[str] | None = None,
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
        channels_last: bool = False,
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
        # Not save_hyperparameters, which compares the arguments and so cannot take arrays.
        self._set_hparams(plain_settings(arguments))
        self._hparams_initial, self._log_hyperparams = copy.deepcopy(self.hparams), True
        self._needs, self._served = Needs(), False
        self._inferred: Schema | None = None
        self._domains: dict[Role, Domain] = {}
        self._prepared: dict[Role, Prepared] = {}
        self._splits: dict[str, Split] = {}
        self._wild: dict[Role, list[int]] = {}
        self._answers: dict[Role, Answers | None] = {}
        self._fitting = False
        self._digests: dict[str, str] = {}
        #: The warnings about each domain's values.
        self.doubts: dict[Role, list[str]] = {}

    @property
    def schema(self) -> Schema:
        """The classes and the form of the inputs: a trained model's, or else the source's."""
        if self._needs.schema is not None:
            return self._needs.schema
        if self._inferred is None:
            self._inferred = self._infer()
        return self._inferred

    @property
    def batch_size(self) -> int:
        return self.hparams["batch_size"]

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self.hparams["batch_size"] = value

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train_dataloader())

    def overview(self) -> dict[str, Any]:
        """What was read of each domain, and what was inferred or dropped on the way."""
        found = {"target": overview(target := self.domain("target"))}
        if self.source is None:
            return found
        source = self.domain("source")
        return {"source": overview(source), **found, "shared": shared_share(source, target)}

    def offer(self) -> Schema | None:
        """The schema, if there is a source or a trained model's classes to take it from."""
        return None if self.source is None and not self._needs.classes else self.schema

    def new_classes(self) -> list[str]:
        """Those that the ``target_labels`` name, and that the schema lacks."""
        if self.target_labels is None or self.schema.task == "regression":
            return []
        return new_classes(self.target_labels, self.schema, self._options())

    def source_classes(self) -> list[str]:
        """Those that have a row in the source."""
        return sorted(set(self.domain("source").labels), key=natural_key)  # type: ignore[arg-type]

    def answered_classes(self) -> list[str]:
        """Those that the ``target_labels`` give a row."""
        answers = self.answers("target")
        return [self.schema.outputs[n] for n in answers.labels[answers.rows]] if answers else []

    def source_count(self) -> int:
        return len(as_sources(self.source))

    def serve(self, needs: Needs) -> None:
        """Read and prepare the data as a model needs it. Our models call this at each run."""
        if needs.task and self.hparams["task"] not in (None, needs.task):
            raise InputError(
                f"The data's task is {self.hparams['task']}, but the model's is {needs.task}."
            )
        options, known = self._options(), self._needs.schema or self._inferred
        renamed = needs.classes != self._needs.classes
        self._needs, self._served, self._splits, self._answers = needs, True, {}, {}
        # What was read for one model may not suit the next.
        same = replace(options, vectors=needs.vectors) if needs.schema else options
        forms = [schema and schema.form for schema in (known, needs.schema or self._inferred)]
        if same != self._options() or forms[0] != forms[1] or renamed:
            self._inferred, self._domains, self._prepared, self._wild = None, {}, {}, {}
            self._digests, self.doubts = {}, {}

    def domain(self, role: Role) -> Domain:
        """The source, the target, or the part of the target that is scored and predicted."""
        if role == "test" and self.hparams["benchmark"] != "digits":
            role = "target"
        if role not in self._domains:
            self._domains[role] = self._read(role)
        return self._domains[role]

    def prepare_data(self) -> None:
        """Fetch the digits, on one process. Nothing is kept, as no model has said what it needs."""
        where = self.hparams["benchmark"], self.hparams["root"]
        if self.hparams["download"] and where[0] == "digits":
            parts = [(name, False) for name in (*as_sources(self.source), self.target)]
            for name, test in (*parts, (self.target, True)):
                if name is not None:
                    read_domain(*where, str(name), self._options(), download=True, test=test)

    def setup(self, stage: str | None = None) -> None:
        if not self._served and self.trainer and self.trainer.state.status == "running":
            self.serve(Needs())  # Somebody else's module.
        self._splits, self._answers, self._fitting = {}, {}, stage == "fit"
        if stage in (None, "fit"):
            if self.hparams["batch_size"] < (least := 2 * max(self.source_count(), 1)):
                raise InputError(f"Batch norm needs a batch_size of {least} or more to train.")
            if self.source is not None or not (self._needs.schema or self._needs.classes):
                self._check_distinct()

    def teardown(self, stage: str) -> None:
        self._served = self._fitting = False

    def train_dataloader(self) -> TrainLoader:
        answers = self.answers("target")
        loader = TrainLoader(
            None if self.source is None else self.split("train"),
            replace(self.unlabelled(), labels=answers.labels if answers else None),
            self.hparams["batch_size"],
            self.hparams["steps_per_epoch"],
            self.hparams["seed"],
            self.hparams["num_workers"],
        )
        loader.answered = digests(self.domain("target"), answers.rows) if answers else {}
        loader.raw = self._fitting and _moves_batches_plainly(self.trainer)
        return loader

    def unlabelled(self) -> Split:
        """The target's rows that training sees."""
        return replace(self._tame(self.split("target"), "target"), labels=None)

    def answers(self, role: Role = "test") -> Answers | None:
        """The ``target_labels``, matched to the target's rows."""
        if self.target_labels is None:
            return None
        if role not in self._answers:
            given = self.target_labels, self.domain(role), self.schema, self._options()
            self._answers[role] = read_answers(*given, lenient=not self._fitting)
        return self._answers[role]

    def trained_rows(self, role: Role = "test") -> list[int]:
        """The target's rows whose labels the model was trained on, or is being trained on."""
        domain = self.domain(role)
        answers = (
            self.answers("target") if self._fitting and domain is self.domain("target") else None
        )
        return sorted(
            {*recognised(domain, self._needs.answered), *(answers.rows if answers else ())}
        )

    def checked(self) -> Split:
        """The scored part of the target, with the ``target_labels`` that were not trained on.

        If there are none, it has its own labels.
        """
        answers, test = None if self._fitting else self.answers(), self.split("test")
        if answers is None or set(answers.rows) <= set(trained := self.trained_rows()):
            return test
        return replace(test, labels=without(answers.labels, trained))

    def val_dataloader(self) -> EvalLoader:
        splits = {"source": self.split("val")} if self.source is not None else {}
        if self.target is not None or not splits:
            splits["target"] = self._tame(self.split("target"), "target").sample(_MOST_VALIDATED)
        return self._loader(splits, loaders.by_domain)

    def test_dataloader(self) -> EvalLoader:
        test = self.checked()
        if test.labels is None or not loaders.is_labelled(test.labels).any():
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
        ready = self._prepared.get("target") if domain is self._domains.get("target") else None
        split = Split(ready.rows if ready else domain.rows, np.arange(len(domain)))
        self._tame(split, "target")  # For its warnings.
        return self._loader({"target": split}, loaders.unlabelled)

    def split(self, name: Literal["train", "val", "target", "test"]) -> Split:
        """The readable rows of the source's two parts, of the target, or of its scored part."""
        if name == "test" and self.hparams["benchmark"] != "digits":
            name = "target"
        if name not in self._splits:
            role: Role = "source" if name in ("train", "val") else name  # type: ignore[assignment]
            labels = encode(self.domain(role), self.schema, strict=role == "source")
            if role != "source" and labels is not None:
                labels = without(labels, self.trained_rows(role))
            ready = self._prepare(role)
            whole = Split(ready.rows, ready.order, labels, self.domain(role).origins)
            if role == "source":
                parts = whole.hold_out(self.hparams["val_fraction"], self.hparams["seed"])
                self._splits["train"], self._splits["val"] = (self._tame(p, role) for p in parts)
            else:
                self._splits[name] = whole
        return self._splits[name]

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.hparams["seed"], "contents": self._contents()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            self.hparams["seed"], self._splits = state_dict["seed"], {}
            check_unchanged(state_dict.get("contents", {}), self._contents())

    def _contents(self) -> dict[str, list[str]]:
        """The path and the digest of each domain that has been read."""
        for role in self._domains.keys() & {"source", "target"} - self._digests.keys():
            self._digests[role] = content_digest(self._domains[role], role == "source")  # type: ignore[index]
        return {
            role: [str(self.hparams[role] or ""), found] for role, found in self._digests.items()
        }

    def _infer(self) -> Schema:
        if self.source is None and self._needs.classes:
            found = read.form_of(self.domain("target"), "classification")
        else:
            found = read.infer_schema(self.domain("source"), self._options().regression)
        plain: Any = {"outputs": list(self._needs.classes), "counts": [], "mean": [], "std": []}
        return replace(found, **plain, scale=1.0) if self._needs.classes else found

    def _check_distinct(self) -> None:
        source, target, settings = self.domain("source"), self.domain("target"), self.hparams
        if (share := shared_share(source, target)) <= 0.5:
            return
        lists = source.name != target.name and not (
            source.labels_are_folders or target.labels_are_folders
        )
        if (
            lists
            and source.rows.kind == "images"
            and settings["image_root"]
            and not settings["target_image_root"]
        ):
            raise InputError(
                f"{source.name} and {target.name} lead to the same images below "
                f"{settings['image_root']}. Give the target's folder as --data.target_image_root."
            )
        part = "The source and the target are" if share == 1 else f"{share:.0%} of the target is"
        warn(f"{part} the same data, so the target's scores say nothing of new data.")

    def _tame(self, split: Split, role: Role) -> Split:
        """Without its wild rows. They are still predicted."""
        if role not in self._wild:
            domain = self.domain(role)
            found = wild_rows(domain, role == "source", self.schema.std if role != "source" else ())
            self._wild[role] = list(found)
            self.doubts[role] = doubts(domain, found, self.schema if role != "source" else None)
            for doubt in self.doubts[role]:
                warn(doubt)
        return replace(split, indices=split.indices[~np.isin(split.indices, self._wild[role])])

    def _loader(self, splits: dict[str, Split], form: Any) -> EvalLoader:
        small = all(len(split.rows.shape) == 1 for split in splits.values())
        batch_size = max(self.hparams["batch_size"], 512 if small else 1)
        return EvalLoader(splits, form, batch_size, self.hparams["num_workers"])

    def _options(self, side: Literal["source", "target"] = "source") -> ReadOptions:
        options = ReadOptions.of(
            dict(self.hparams) | {"task": self._needs.task or self.hparams["task"]}, side
        )
        size = self.hparams["image_size"] or self._needs.image_size
        return replace(options, image_shape=(3, size, size), vectors=self._needs.vectors)

    def _read(self, role: Role) -> Domain:
        name: Literal["source", "target"] = "source" if role == "source" else "target"
        data, settings, options = getattr(self, name), self.hparams, self._options(name)
        if data is None:
            raise InputError(f"No {name} was given. Pass its path as --data.{name}.")
        first = role == "source" or (self.source is None and self._needs.classes)
        schema = self._needs.schema if first else self.schema
        if schema is not None:
            options = replace(read.options_for(schema, options), is_source=role == "source")

        def reader(data: Any, options: ReadOptions) -> Domain:
            if not settings["benchmark"]:
                return read.read(data, options)
            where = settings["benchmark"], settings["root"], str(data)
            return read_domain(*where, options, settings["download"], test=role == "test")

        if role == "source":
            domain = read_sources(as_sources(data), options, reader)
        else:
            domain = reader(data, options)
        if schema is not None:
            read.check_suits(domain, schema, settings["image_size"])
        return domain

    def _prepare(self, role: Role) -> Prepared:
        frozen = self._needs.embedder
        if role not in self._prepared or frozen != self._prepared[role].embedder:
            skip = self.hparams["skip_unreadable"]
            self._prepared[role] = prepare(self.domain(role), skip, frozen)
        return self._prepared[role]


def _moves_batches_plainly(trainer: Trainer | None) -> bool:
    """Whether a batch goes to a GPU before any hook or precision plugin looks at it."""
    if trainer is None or trainer.strategy.root_device.type == "cpu":
        return False
    hosts = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    hooks = "on_before_batch_transfer", "transfer_batch_to_device"
    hooked = any(is_overridden(hook, host) for hook in hooks for host in hosts)
    return trainer.precision in ("32-true", "16-mixed", "bf16-mixed") and not hooked
