"""Reads a source and a target when they are first needed, and keeps what has been read.

This is the lowest of the three layers of ``DomainPair``. ``PairSplitter`` builds on it to divide
the rows, and ``DomainPair`` to agree with a model and to make batches.

The *source* is the labelled data, the *target* is the data to predict, and a *domain* is either.
A ``Schema`` is a model's record of its inputs and outputs: columns, image size, classes and so on.
Every domain is read in the form that the schema asks for. An ``Embedder`` is a model's frozen
feature extractor, whose embeddings can be computed once and stand in for the inputs. *Outliers* are
rows with extreme values, and are looked for only among vectors in memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from ckb_lightning.core.errors import InputError, recording_warnings, warn
from ckb_lightning.core.schema import Embedder, Schema
from ckb_lightning.core.spelling import setting
from ckb_lightning.data.benchmarks import read_domain
from ckb_lightning.data.changes import content_digest
from ckb_lightning.data.preparation import PreparedRows, prepare_rows
from ckb_lightning.readers import formats, pixel_ranges
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.one_table import MIN_UNLABELLED_ROWS, UnlabelledRows
from ckb_lightning.readers.options import ReadOptions
from ckb_lightning.readers.outliers import find_outliers, outlier_warnings
from ckb_lightning.readers.overview import overview, shared_fraction
from ckb_lightning.readers.schemas import check_matches_schema
from ckb_lightning.readers.several_sources import as_sources, read_sources
from ckb_lightning.readers.stray_cells import find_stray_cells

#: What a domain is used for. "test" is the data that is scored and predicted. It is the target
#: itself, except in the benchmark of digits, where it is the target's separate test split.
Role = Literal["source", "target", "test"]


@dataclass
class ReadCache:
    """Everything that has been read in one form. A schema of another form needs a new cache.

    Attributes:
        form: The schema without its classes, which decides how files are read. It is None until
            there is a schema.
        domains: Each domain as it was read.
        prepared: Each domain's rows as training takes them, by role and embedder. They are
            embeddings, or with no embedder the rows themselves, with any image files checked.
        outliers: The indices of each domain's rows that have extreme values.
        digests: The digest of each domain's content.
    """

    form: Schema | None = None
    domains: dict[Role, Domain] = field(default_factory=dict)
    prepared: dict[tuple[Role, Embedder | None], PreparedRows] = field(default_factory=dict)
    outliers: dict[Role, list[int]] = field(default_factory=dict)
    digests: dict[Role, str] = field(default_factory=dict)


class PairReader(ABC):
    """Reads two domains on demand. A subclass provides the ``settings`` and the ``schema``.

    Attributes:
        source: The labelled data as the user gave it, a list of several sources, or None.
        target: The data to adapt to as the user gave it, or None. If none was given and the source
            is one table, it is that table's ``UnlabelledRows``, until it proves to have none.
        settings: The arguments of ``DomainPair`` as plain data.
        warnings: The text of each warning that has been given about the data, for a run's report.
            ``recording_warnings`` collects them, and still lets them through.
    """

    settings: MutableMapping[str, Any]

    def __init__(self, source: Any, target: Any) -> None:
        super().__init__()  # In ``PairedDataModule``, the next base is Lightning's.
        self.source = source
        self.target = target
        self.warnings: list[str] = []
        self._cache = ReadCache()

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """The schema that the domains are read by."""

    @property
    def source_count(self) -> int:
        """The number of sources, which is 0 if none was given."""
        return len(as_sources(self.source))

    @property
    def is_one_table(self) -> bool:
        """Whether the target is the rows of the source's table whose label is blank."""
        return isinstance(self.target, UnlabelledRows)

    def domain(self, role: Role) -> Domain:
        """Return the domain in that role, which is read on the first call and then kept.

        Raises:
            InputError: If it was not given, cannot be read, or does not suit the schema.
        """
        role = self._resolve_role(role)
        # The schema comes first, as inferring one reads the source and puts it in the cache.
        schema = self.schema
        if role not in self._cache.domains:
            options = self.read_options(role).for_model(schema)
            # ``for_model`` adds the schema's form of the inputs, and turns ``is_source`` off. A
            # source needs it on, so that a row without a label is refused.
            options = replace(options, is_source=role == "source")
            with recording_warnings(self.warnings):
                domain = self._read(role, options)
                self._conform_to_schema(domain, role)
            self._cache.domains[role] = domain
        return self._cache.domains[role]

    def pieces(self, by: str | None = None) -> Iterator[Domain]:
        """Yield the domain of the role "test" in pieces, none of which is kept.

        A table's file is streamed. Other data comes as one piece, and so does any target that
        ``_can_stream_target`` rules out.

        Args:
            by: A column that the caller will group the rows by. Each piece's ``raw_table`` keeps
                it, even if the model does not take it or the user excluded it.
        """
        options = self.read_options("target").for_model(self.schema)
        if by:
            # Listing the column as ``unused`` stops the warning that the model does not take it.
            # It must not be excluded either, as an excluded column is dropped from ``raw_table``.
            options.unused = [*options.unused, by]
            options.exclude_columns = [
                name for name in options.exclude_columns if name.casefold() != by.casefold()
            ]

        if self._can_stream_target():
            pieces = formats.read_pieces(self.target, options)
        else:
            pieces = iter([self._read("test", options)])
        for piece in pieces:
            self._conform_to_schema(piece, role="target")
            yield piece

    def overview(self) -> dict[str, Any]:
        """Return what was read of each domain, and what was inferred or dropped on the way.

        Returns:
            A summary under ``"target"``. With a source, there is also one under ``"source"``, and
            under ``"shared"`` the fraction of the target that is in the source too.
        """
        target = self.domain("target")
        if self.source is None:
            return {"target": overview(target)}  # The readers' function, not this method.

        source = self.domain("source")
        fraction = shared_fraction(source, target)
        return {"source": overview(source), "target": overview(target), "shared": fraction}

    def digest(self, role: Role) -> str:
        """Return a digest of a domain's content.

        Only the source's covers the labels too, as the target's own labels are never trained on.
        """
        if role not in self._cache.digests:
            domain = self.domain(role)
            self._cache.digests[role] = content_digest(domain, with_labels=role == "source")
        return self._cache.digests[role]

    def read_options(self, role: Role) -> ReadOptions:
        """Return the user's options for a domain. A target may have its own sheet or image root."""
        if role != "source":
            return ReadOptions.from_settings(self.settings, side="target")
        options = ReadOptions.from_settings(self.settings, side="source")
        if self.is_one_table or self.has_learnt_one_table():
            options.part = "labelled"
        return options

    def has_learnt_one_table(self) -> bool:
        """Return whether a trained model took its target from its source's table."""
        form = self._cache.form
        return form is not None and "one_table_sheet" in form.reading

    def _resolve_role(self, role: Role) -> Role:
        """Return "target" in place of "test" where they are the same data, to read it only once."""
        has_test_split = self.settings["benchmark"] == "digits"
        if role == "test" and not has_test_split:
            return "target"
        return role

    def _can_stream_target(self) -> bool:
        """Return whether the target may be read a piece at a time.

        ``PairSplitter`` overrides this, to rule out a target that is given with ``target_labels``.
        """
        return self.target is not None and not self.settings["benchmark"]

    def _read(self, role: Role, options: ReadOptions) -> Domain:
        """Read a domain, bypassing the cache. Several sources are joined into one domain."""
        if role == "source":
            return self._read_source(options)
        if self.target is None:
            message = f"No target was given. Pass its path as {setting('target')}."
            if self.source is not None:
                message += (
                    f" Or give one table as the source, in which the {MIN_UNLABELLED_ROWS} or more "
                    "rows to predict have a blank label."
                )
            raise InputError(message)
        return self._read_one(role, self.target, options)

    def _read_source(self, options: ReadOptions) -> Domain:
        """Read the source. If it is one table with no blank label, there is then no target."""
        if self.source is None:
            raise InputError(f"No source was given. Pass its path as {setting('source')}.")
        source = read_sources(as_sources(self.source), options, partial(self._read_one, "source"))
        if self.is_one_table and source.row_numbers is None:
            self.target = None
        return source

    def _is_target_the_learnt_table(self) -> bool:
        """Return whether the user has named as the target the one table that the model learnt.

        A model that took its target from its source's table remembers that table's sheet, which is
        "" if it had none. Any other model remembers None, which equals no sheet.
        """
        source_path = self.settings["source"]
        if source_path is None or self.settings["target"] != source_path:
            return False
        sheet = self.read_options("target").sheet or ""
        return sheet == self.schema.reading.get("one_table_sheet")

    def _read_one(self, role: Role, data: object, options: ReadOptions) -> Domain:
        """Read one path or object, or in a benchmark the domain that ``data`` names."""
        if not self.settings["benchmark"]:
            return formats.read(data, options)
        return read_domain(
            self.settings["benchmark"],
            self.settings["root"],
            str(data),
            options,
            download=self.settings["download"],
            test=role == "test",
        )

    def _conform_to_schema(self, domain: Domain, role: Role) -> None:
        """Refuse a domain that does not suit the schema, and else set its pixel range in place.

        The pixel range says which values are black and white in images of over 8 bits. A target
        that is the model's own table loses its labels, as the model has learnt them.
        """
        check_matches_schema(domain, self.schema, self.settings["image_size"])
        pixel_ranges.apply_pixel_range(domain, self.schema.pixel_range, is_source=role == "source")
        if role != "source" and self._is_target_the_learnt_table():
            domain.labels = None

    def _prepared(self, role: Role, embedder: Embedder | None) -> PreparedRows:
        """Return a domain's checked rows, or their embeddings if there is an ``embedder``."""
        domain = self.domain(role)
        key = (role, embedder)
        if key not in self._cache.prepared:
            self._cache.prepared[key] = prepare_rows(
                domain, self.settings["skip_unreadable"], embedder
            )
        return self._cache.prepared[key]

    def _outliers(self, role: Role) -> list[int]:
        """Return the indices of a domain's rows with extreme values. The first call warns."""
        if role not in self._cache.outliers:
            domain = self.domain(role)
            outliers = self._find_outliers(domain, role == "source", self._stray_cells(role))
            self._cache.outliers[role] = outliers
        return self._cache.outliers[role]

    def _stray_cells(self, role: Role) -> dict[int, int]:
        """Return the target rows with a cell far outside the source's, and that cell's column.

        The source is not read for this alone, so only a fit finds them. No other command lets one
        row move the others. Where rows may be of an unknown class, lying far out is no damage.
        """
        source = self._cache.domains.get("source")
        if role == "source" or source is None or self.schema.unknown_index is not None:
            return {}
        return find_stray_cells(self.domain(role), source, self._outliers("source"), self.schema)

    def _find_outliers(
        self, domain: Domain, is_source: bool, stray_cells: dict[int, int] | None = None
    ) -> list[int]:
        """Return the indices of the rows with extreme values, and warn of what looks wrong.

        They include any rows with ``stray_cells``, which map a row's index to the cell's column.
        """
        if len(domain) == 0:
            return []

        # This maps each outlier's index to the column in which it is furthest out.
        outliers = find_outliers(domain, self.schema, is_source) | (stray_cells or {})
        # A target's columns are also compared with the source's spreads, which the schema holds.
        schema_to_compare = None if is_source else self.schema
        with recording_warnings(self.warnings):
            for message in outlier_warnings(domain, outliers, schema_to_compare):
                warn(message)
        return list(outliers)
