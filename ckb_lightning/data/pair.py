"""A source and a target, in the form that a model takes. It needs no Lightning.

The *source* is the labelled data, and the *target* is the data that the model is adapted to. A
``Schema`` is a model's record of its inputs and outputs: columns, scaling, classes and so on. An
untrained model learns one from the source, and from then on all data is read by it.

``DomainPair`` is built in three layers:

- ``PairReader`` reads each domain when it is first needed (``domain``, ``pieces``, ``digest``), and
  keeps it in ``_cache``. It also finds the *outliers*, which are rows with extreme values.
- ``PairSplitter`` chooses the rows and labels for training and for scoring (``split`` and others).
  It keeps all that depends on the model in ``_view``. A ``Split`` is a selection of rows.
- This file takes the user's arguments, agrees on a schema with a model, and makes the batches for
  evaluation.

A domain's *role* is "source", "target" or "test". The last is the data that is scored and
predicted. It is the target itself, except in the benchmark of digits, which has a separate test
split. The *target's own labels* come with its data and only score the model. The ``target_labels``
are given separately, and trained on.

Within ``recording_warnings``, a warning is still issued, and is also kept for the run's report.
"""

import inspect
import os
import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import nn

from ckb_lightning.core.defaults import DEFAULT_IMAGE_SIZE
from ckb_lightning.core.errors import InputError, recording_warnings, warn
from ckb_lightning.core.schema import Embedder, Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.core.tasks import Task, TaskName, task_named
from ckb_lightning.data.changes import check_distinct, check_unchanged
from ckb_lightning.data.loaders import (
    BatchFormat,
    EvalLoader,
    labelled_batch,
    prediction_batch,
    validation_batch,
)
from ckb_lightning.data.new_classes import add_new_classes, check_no_class_is_forgotten
from ckb_lightning.data.pair_reader import ReadCache, Role
from ckb_lightning.data.pair_splitter import ModelView, PairSplitter
from ckb_lightning.data.preparation import prepare_rows
from ckb_lightning.data.settings import plain_settings, resolve_target
from ckb_lightning.data.split import Split
from ckb_lightning.data.trained_rows import record_rows
from ckb_lightning.encoding.scaling import learn_scaling
from ckb_lightning.encoding.time_columns import find_time_columns, has_time_candidates
from ckb_lightning.readers import pixel_ranges
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.gap_codes import check_gap_codes, find_gap_rules
from ckb_lightning.readers.group_categories import pool_categories_of_one_group
from ckb_lightning.readers.labels import encode_labels
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.repeated_ids import find_repeated_ids, has_other_ids, options_without
from ckb_lightning.readers.schemas import infer_schema, input_schema

#: The fraction of the source that is held out by default, to show any loss of accuracy there.
DEFAULT_VAL_FRACTION = 0.1
#: The default side of the images, in pixels, for a LeNet, which takes no other.
_LENET_IMAGE_SIZE = 28
#: Validation looks at a fixed sample of at most this many of the target's rows.
_MAX_VALIDATED_TARGET_ROWS = 5000


class DomainPair(PairSplitter):
    """A labelled source and a target, whose own labels are optional and only ever reported.

    Nothing is read until it is asked for. ``use_schema`` gives the pair a trained model's schema,
    and ``infer_schema`` learns one from the source.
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
        group_column: str | None = None,
        weight_column: str | None = None,
        series_column: str | None = None,
        time_column: str | None = None,
        allow_leakage: bool = False,
        decimal: Literal[".", ","] | None = None,
        image_root: str | os.PathLike | None = None,
        target_image_root: str | os.PathLike | None = None,
        text_column: str | None = None,
        categorical_columns: str | list[str] | None = None,
        numeric_columns: str | list[str] | None = None,
        missing_values: list[str | int | float] | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        header: bool | None = None,
        dayfirst: bool | None = None,
        sheet: str | int | None = None,
        target_sheet: str | int | None = None,
        filter_column: str | None = None,
        filter_values: list[str | int | float] | str | int | None = None,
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
        """Check and keep the settings.

        Args:
            source: The labelled data: a path, a DataFrame, a pair ``(inputs, labels)``, or a
                map-style dataset of ``(input, label)``. The inputs are an array, a DataFrame, or a
                list of paths or texts. For several sources, give a list. A trained model can also
                be fitted with no source.
            target: The data to adapt to, in any form that one source can have, or as inputs alone.
                By default it is the rows of the source's table whose label is blank.
            batch_size: The number of samples of each domain in a batch, on each device.
            target_labels: True labels of a few target rows: a CSV file of ``item,label``, or a
                dict. A fit trains on them, and no score counts them after that. A test scores on
                them. The target's own path stands for a random four fifths of the labels that it
                holds, and the rest score the fit.
            val_fraction: The fraction of each source class that is held out for validation. By
                default it is a tenth where a network trains. The recommended method on fixed
                vectors cross-validates instead, and by default learns from every row.
            num_workers: The number of processes that load batches. By default there are up to 8
                for images on a CUDA GPU under Linux, and otherwise none. Vectors that are held in
                memory use none.
            image_size: The side in pixels of the square that image files are squashed to. By
                default it is 224, or 28 for a LeNet.
            label_column: A table's label column, by name or position, or in regression several.
                For a folder, 0 confirms that its first level holds the classes.
            exclude_columns: A table's columns to leave out, such as ids.
            id_column: A table's column that names its rows, in place of their numbers.
            group_column: A table's column that says which rows belong together, such as a
                patient's visits. Every split keeps them on one side, and intervals allow for them.
            weight_column: A table's column that says how much each source row counts in training.
            series_column: In a long table of signals, the column that names each row's recording.
                Each recording becomes one signal, and the other columns are its channels.
            time_column: In a long table of signals, the column of times, as numbers or timestamps.
            allow_leakage: Whether to train on a column even though it gives the label away.
            decimal: A table's decimal mark, where the file leaves it in doubt.
            image_root: The folder on this computer that holds the images of a list file.
            target_image_root: The folder that holds the images of the target's list file, if it is
                not the source's.
            text_column: The column of a table that holds texts. Other columns are used beside it.
            categorical_columns: Columns of codes, which would otherwise be read as numbers.
            numeric_columns: Columns of measurements, which would otherwise be left out as ids.
            missing_values: Words or codes for a missing number or label, in place of NA and the
                like.
            encoding: The encoding of text that is neither UTF-8 nor UTF-16. By default it is
                Windows-1252.
            delimiter: A table's delimiter: a character, or "tab" or "space". By default it is
                detected.
            header: Whether a table's first row names its columns. By default it is detected.
            dayfirst: Whether 1/2/24 is in February, where the other dates leave it in doubt.
            sheet: The sheet of a workbook to read. By default it is the first.
            target_sheet: The sheet that holds the target, if it is not the source's.
            filter_column: A column of the target's table, by which only some of its rows are read.
            filter_values: The values of that column to keep, or periods of its dates as
                ``ckb monitor`` names them, such as 2024-03.
            first_label: Whether a feature file's labels count its ``classes`` from 0 or from 1.
            channels_last: Whether signals are saved as (rows, time, channels).
            skip_unreadable: Whether to train without damaged or missing images, in place of
                stopping.
            steps_per_epoch: The number of training batches in an epoch. By default an epoch ends
                with the shorter domain.
            seed: The seed of the validation split and of the batches. By default it is the one
                given to ``seed_everything``.
            task: Whether the labels are classes or values. By default the model decides.
            benchmark: The name of one of the paper's benchmarks. ``source`` and ``target`` then
                name its domains.
            root: The folder that holds the benchmark.
            download: Whether torchvision may fetch MNIST and USPS into ``root``.
        """
        arguments = dict(locals())
        del arguments["self"], arguments["__class__"]  # The use of ``super()`` adds the second.
        # In the settings, paths are absolute, data in memory is None, and the seed is filled in.
        settings = plain_settings(arguments)
        target = resolve_target(source, target, settings)
        super().__init__(source, target, target_labels, DEFAULT_VAL_FRACTION)
        self.settings = self._store_settings(settings)

    @staticmethod
    def setting_names() -> list[str]:
        """Return the names of the constructor's arguments."""
        return list(inspect.signature(DomainPair).parameters)

    # Agreeing on a schema with a model

    @property
    def schema(self) -> Schema:
        """The classes and the form of the inputs: a trained model's, or else the source's.

        With no schema so far, this reads the source, as classes unless the user set a ``task``.
        """
        if self._view.schema is not None:
            return self._view.schema
        return self.infer_schema(task_named(self.settings["task"]))

    def infer_schema(
        self,
        task: Task,
        backbone: str | nn.Module | None = None,
        classes: Sequence[str] = (),
        reading: Mapping[str, Any] | None = None,
    ) -> Schema:
        """Learn a schema from the source, and read all data by it from now on.

        Args:
            task: Classification or regression.
            backbone: The model's feature extractor or its name, or None if it takes vectors. It
                decides how images and arrays are read.
            classes: The class names of a classifier that was trained elsewhere. Its inputs are not
                scaled, and if there is no source their form is taken from the target. Any other
                model gives no names, and takes its classes from the source.
            reading: Values of ``ReadOptions`` that replace those of the settings.
        """
        role: Role = "source"
        if self.source is None and classes:
            role = "target"
        options = self._options_before_schema(role, task, backbone, classes)
        options = replace(options, **(reading or {}))

        with recording_warnings(self.warnings):
            domain = self._read(role, options)
            has_fixed_width = bool(classes) or isinstance(backbone, nn.Module)
            if not has_fixed_width:
                domain, options = self._without_ids_new_in_target(domain, options)
            if classes:
                schema = replace(input_schema(domain, task), outputs=list(classes))
            else:
                domain = pool_categories_of_one_group(domain, options)
                schema = infer_schema(domain, task)  # The readers' function, not this method.
                check_gap_codes(domain, schema, options.missing_values)
                held_out = self._rows_hidden_from_scaling(domain, schema)
                # This writes the scaling into the schema. ``raw_arrays`` says that the backbone is
                # the user's own module, which takes arrays as they are.
                learn_scaling(schema, domain, held_out, raw_arrays=isinstance(backbone, nn.Module))
                schema.gap_rules = find_gap_rules(domain, schema, options.missing_values)
            # Later data is read with the same label column, delimiter and so on.
            schema.reading = options.remembered_settings() | domain.reading
            if schema.kind == "images":
                self._learn_pixel_range(schema, domain, role)

        self.use_schema(schema)
        # This saves reading the domain again. It comes last, as ``use_schema`` may empty the cache.
        self._cache.domains.setdefault(role, domain)
        takes_raw_arrays = isinstance(backbone, nn.Module) and not domain.columns
        if self.target is not None and not classes and not takes_raw_arrays:
            self._ignore_time_columns(domain, schema)
        return schema

    def use_schema(
        self,
        schema: Schema,
        embedder: Embedder | None = None,
        trained_on: Mapping[str, str] | None = None,
        learnt_source: str | None = None,
    ) -> None:
        """Give all data in a model's form from now on.

        Args:
            schema: The model's schema.
            embedder: The model's frozen backbone, if it takes embeddings in place of the inputs.
            trained_on: The ``record_rows`` of the target rows whose labels the model has learnt. No
                score counts those rows.
            learnt_source: The digest of a source of which the model has learnt every row. No part
                of that source is held out.

        Raises:
            InputError: If the user set another task for the data than the model has.
        """
        if self.settings["task"] not in (None, schema.task.name):
            raise InputError(
                f"The data's task is {self.settings['task']}, but the model's is {schema.task}."
            )

        self._view = ModelView(
            schema=schema,
            is_fitting=self._view.is_fitting,
            embedder=embedder,
            trained_on=trained_on or {},
            learnt_source=learnt_source,
        )
        # What has been read stays valid as long as only the classes differ.
        if schema.without_classes != self._cache.form:
            self._cache = ReadCache(schema.without_classes)

    def forget_model(self) -> None:
        """Drop all that depends on one model, such as the splits and the rows that it has learnt.

        The schema and what has been read by it stay, until ``use_schema`` is given another.
        """
        self._view = ModelView(self._view.schema)
        self.labels_in_training = {}

    def forget_domains(self) -> None:
        """Drop what has been read, so that it is read again, with its warnings, when needed."""
        self._cache = ReadCache()

    def add_classes(self, warm_start: bool) -> Schema:
        """Extend the schema by the classes that the ``target_labels`` add, and return it.

        Args:
            warm_start: Whether the model is already trained. The source may then add classes too.

        Raises:
            InputError: If a trained model has a class that the new data lacks.
        """
        schema = self.schema
        if not schema.task.is_classification:
            return schema

        new_source = None
        if warm_start and self.source is not None:
            new_source = self.domain("source")
        with recording_warnings(self.warnings):
            options = self._label_file_options()
            labels = self.target_labels
            if self._labels_are_the_targets_own:
                labels = self._given_target_labels(self.domain("target"))
            schema = add_new_classes(schema, new_source, labels, options)
        self.use_schema(
            schema, self._view.embedder, self._view.trained_on, self._view.learnt_source
        )

        if new_source is not None:
            # The labels are matched only now, as ``strict`` refuses a class that the schema lacks.
            check_no_class_is_forgotten(
                schema, new_source, self.matched_target_labels(role="target", strict=True)
            )
        return schema

    # Beginning and resuming a fit

    def begin_fit(self, needs_target: bool = True) -> None:
        """Warn if the domains are the same data, and record the rows that have ``target_labels``.

        The record is ``labels_in_training``, which holds the rows' digests. It keeps those rows out
        of every score.

        Args:
            needs_target: Whether a source with no target is an error.
        """
        expects_target = self.target is not None or needs_target
        has_two_domains = self.source is not None and expects_target
        # With no schema the model is untrained, and needs both domains. The call below is then made
        # even if one is missing, because ``domain`` raises the error that says which.
        if has_two_domains or self._view.schema is None:
            with recording_warnings(self.warnings):
                check_distinct(self.domain("source"), self.domain("target"), self.settings)

        if self.is_one_table:
            # The model remembers this, so that no later score counts the labels in that table.
            self.schema.reading["one_table_sheet"] = self.settings["sheet"] or ""

        self._view.is_fitting = True
        self.labels_in_training = {}
        # With ``strict``, a label of a class that the model lacks is an error.
        target_labels = self.matched_target_labels(role="target", strict=True)
        if target_labels is not None:
            self.labels_in_training = record_rows(self.domain("target"), target_labels.rows)

    def fit_state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps: the seed, and each read domain's path and digest.

        The path is "" for data in memory.
        """
        contents = {}
        for role in ("source", "target"):
            if role in self._cache.domains:
                path = self.settings["source" if self.is_one_table else role]
                contents[role] = [str(path or ""), self.digest(role)]
        return {"seed": self.settings["seed"], "contents": contents}

    def resume(self, state: Mapping[str, Any]) -> None:
        """Take on the seed of a checkpoint's ``fit_state``, so that the run goes on as it was.

        Raises:
            InputError: If the data has changed since the checkpoint was saved.
        """
        self.settings["seed"] = state["seed"]
        self._view.splits = {}  # They depend on the seed.
        # ``fit_state`` covers only the domains that have been read, so the target is read now.
        self.domain("target")
        check_unchanged(state.get("contents", {}), self.fit_state()["contents"])

    # Batches for evaluation. In a distributed run, each process gets its own part of them.

    def validation_batches(self) -> EvalLoader:
        """Return the source's held-out rows and a sample of the target, keyed by domain."""
        splits = {}
        if self.source is not None:
            splits["source"] = self.split("val").weighted()
        if self.target is not None or self.source is None:  # With neither, ``split`` raises.
            target = self._drop_outliers(self.split("target"), role="target")
            splits["target"] = target.sample(_MAX_VALIDATED_TARGET_ROWS)
        return self._make_loader(splits, validation_batch)

    def require_scoring_split(self) -> Split:
        """Extend ``PairSplitter``'s check by the remedy for a model that learnt from one table."""
        is_source_table = self.is_one_table or self._is_target_the_learnt_table()
        if is_source_table and self.target_labels is None:
            self.domain("test")  # A table with no blank label gets its own error.
            raise InputError(
                "The labels in the source's table cannot test the model, as it has learnt those "
                "that were there at its fit. Label the rows of 'ckb suggest --random true', and "
                f"pass them as {setting('target_labels')}. For labels that were filled into the "
                "table since, list them in such a file of item,label, and name the table as "
                f"{setting('target')} too."
            )
        return super().require_scoring_split()

    def test_batches(self) -> EvalLoader:
        """Return the rows of the role "test" as batches of ``(inputs, labels)``.

        The labels are the ``target_labels`` that the model was not trained on, or else the target's
        own. Having neither is an ``InputError``.
        """
        split = self.require_scoring_split()
        if self.target_labels is not None:  # There is no need to predict the other rows.
            split = split.labelled()
        return self._make_loader({"target": split}, labelled_batch)

    def prediction_batches(self) -> EvalLoader:
        """Return the inputs of every row of the role "test", readable or not, in order."""
        domain = self.domain("test")
        rows = domain.rows
        # ``_resolve_role`` turns "test" into "target" where they are the same data.
        prepared = self._cache.prepared.get((self._resolve_role("test"), self._view.embedder))
        if prepared is not None:  # The rows have already been decoded or embedded.
            rows = prepared.rows

        self._outliers("target")  # This is only to warn of outliers, which are still predicted.
        split = Split(rows, np.arange(len(domain)))
        return self._make_loader({"target": split}, prediction_batch)

    def piece_batches(self, piece: Domain) -> EvalLoader:
        """Return the inputs of every row of a piece of a streamed target, and warn of outliers."""
        self._find_outliers(piece, is_source=False)
        split = Split(piece.rows, np.arange(len(piece)))
        return self._make_loader({"target": split}, prediction_batch)

    def _options_before_schema(
        self, role: Role, task: Task, backbone: str | nn.Module | None, classes: Sequence[str]
    ) -> ReadOptions:
        """Return how to read the first domain, when only the backbone says what the model takes."""
        default_size = _LENET_IMAGE_SIZE if backbone == "lenet" else DEFAULT_IMAGE_SIZE
        size = self.settings["image_size"] or default_size
        takes_vectors = backbone in (None, "none")
        is_custom = isinstance(backbone, nn.Module)
        return replace(
            self.read_options(role),
            task=task,
            image_shape=(3, size, size),
            vectors=takes_vectors,  # A signal of one channel is then read as a vector.
            # With ``tensors``, an array of bytes is not resized, except in a file with four axes.
            tensors=takes_vectors or is_custom or backbone == "rocket",
            raw_arrays=is_custom,  # The user's own backbone gets an array with no encoding.
            finds_bands=not classes,  # A new model takes as many channels as the image files have.
        )

    def _rows_hidden_from_scaling(self, source: Domain, schema: Schema) -> np.ndarray:
        """Return the indices of the validation rows, which the scaling must not learn from.

        Images and texts with no other columns get no scaling, so the source is not split for them.
        """
        has_scaling = source.rows.kind in ("vectors", "signals") or source.columns
        if not has_scaling or self.val_fraction == 0:
            return np.empty(0, int)

        # ``split`` needs the finished schema, so the rows are divided here in the same way.
        # With ``strict``, a label that does not fit the schema is an error.
        labels = encode_labels(source, schema, strict=True)
        prepared = prepare_rows(source, skip_unreadable=False)  # Only images can be unreadable.
        _, validation = self._hold_out(source, prepared, labels)
        return validation.indices

    def _without_ids_new_in_target(
        self, source: Domain, options: ReadOptions
    ) -> tuple[Domain, ReadOptions]:
        """Read the source again if an input is a repeated id of which the target has other values.

        Returns:
            The source, and the options that it was read with.
        """
        repeated_ids = find_repeated_ids(source, options)
        if not repeated_ids or self.target is None:
            return source, options

        schema = input_schema(source, options.task)
        schema.reading |= options.remembered_settings()
        # The target is read again later, and gives its warnings then.
        with recording_warnings([]), warnings.catch_warnings(action="ignore"):
            target = self._read("target", self.read_options("target").for_model(schema))
        new_ids = [field for field in repeated_ids if has_other_ids(target, source, field)]
        if not new_ids:
            return source, options

        options = options_without(new_ids, source, options)
        source = self._read("source", options)
        source.unused = [*source.unused, *(field.name for field in new_ids)]
        return source, options

    def _ignore_time_columns(self, source: Domain, schema: Schema) -> None:
        """Have a new model ignore the dates and counters that the target lies outside of."""
        if not has_time_candidates(source, schema):
            return
        target = self.domain("target")
        time_columns = find_time_columns(source, target, schema, self.settings["allow_leakage"])
        for name, columns in time_columns.items():
            # This changes the list in place, as the cache holds the schema's form with that list.
            schema.ignored[:] = sorted({*schema.ignored, *columns})
            with recording_warnings(self.warnings):
                warn(
                    f"The model does not use how early or late '{name}' is, as {target.name} lies "
                    f"outside its range in {source.name}. To drop the whole column, name it in "
                    f"{setting('exclude_columns')}."
                )

    def _learn_pixel_range(self, schema: Schema, domain: Domain, role: Role) -> None:
        """Set the values that are black and white in images of over 8 bits, from both domains."""
        domains = [domain]
        if role == "source" and self.target is not None:
            target_options = self.read_options("target").for_model(schema)
            domains.append(self._read("target", target_options))
        schema.pixel_range = pixel_ranges.learn_pixel_range(domains)
        # This changes the domain in place. The target is read again later, and gets the range then.
        pixel_ranges.apply_pixel_range(domain, schema.pixel_range, is_source=role == "source")

    def _make_loader(self, splits: dict[str, Split], batch_format: BatchFormat) -> EvalLoader:
        return EvalLoader(splits, batch_format, self.settings["batch_size"], self._count_workers())

    def _count_workers(self) -> int:
        """Return the number of loading processes. ``PairedDataModule`` overrides this."""
        return self.settings["num_workers"] or 0

    def _store_settings(self, settings: dict[str, Any]) -> MutableMapping[str, Any]:
        """Return the mapping that holds the settings. ``PairedDataModule`` overrides this."""
        return settings
