"""A lazy table of Arrow batches, on which the job is written once for all engines.

`Rows` is an engine's `Partitions` followed by `Stage`s. Nothing is read until an action runs, and
an action reads and computes only the columns that it needs. Splits, stages and tasks may be
pickled and sent to executors, so they are module-level classes and functions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import pyarrow as pa

from sparkkm.core.arrow_compat import concatenate_batches
from sparkkm.core.engine.batching import group_batches
from sparkkm.core.engine.source import BatchSource

if TYPE_CHECKING:
    from sparkkm.etl.storage.path import StoragePath

INPUT_CHANGED_MESSAGE = (
    "The input changed while the job ran, so nothing was published. Run it again."
)

Result = TypeVar("Result")
Batches = Iterator[pa.RecordBatch]


class Split(Protocol):
    """A part of the input that one task reads, such as some row groups of a Parquet file."""

    def read_batches(self, column_names: Sequence[str]) -> Batches:
        """Yield the columns `column_names` in that order, with the same rows on every call."""


class Stage(Protocol):
    """A step that is applied to each partition's batches."""

    @property
    def schema(self) -> pa.Schema:
        """All the columns that the stage can return."""

    def list_inputs(self, column_names: Sequence[str]) -> list[str]:
        """Return the input columns that are needed to return `column_names`."""

    def transform_batches(self, batches: Batches, column_names: Sequence[str]) -> Batches:
        """Yield the columns `column_names`, from `batches` of the columns of `list_inputs`."""


@dataclass(frozen=True)
class ColumnStage:
    """A stage that computes `fields`. Each replaces the column of its name, or is appended.

    Attributes:
        input_schema: The columns before this stage.
        input_names: The columns that `function` reads.
        fields: The columns that `function` returns.
        function: Maps a batch of `input_names` to an array for each of `fields`.
        buffer_bytes: Batches of about this total size share one call of `function`.
    """

    input_schema: pa.Schema
    input_names: Sequence[str]
    fields: Sequence[pa.Field]
    function: Callable[[pa.RecordBatch], Sequence[pa.Array]]
    buffer_bytes: int = 0

    @cached_property
    def schema(self) -> pa.Schema:
        """The input columns, with `fields` at the indices of their names, or else appended."""
        fields_by_name = {field.name: field for field in (*self.input_schema, *self.fields)}
        return pa.schema(fields_by_name.values(), self.input_schema.metadata)

    def list_inputs(self, column_names: Sequence[str]) -> list[str]:
        """Return the copied columns among `column_names`, and `input_names` if any is computed."""
        computed_names = {field.name for field in self.fields}
        copied_names = [name for name in column_names if name not in computed_names]
        is_needed = len(copied_names) < len(column_names)
        return list(dict.fromkeys([*copied_names, *(self.input_names if is_needed else ())]))

    def transform_batches(self, batches: Batches, column_names: Sequence[str]) -> Batches:
        """Yield the columns `column_names`. `function` runs only if one of them needs it."""
        computed_names = [field.name for field in self.fields]
        is_needed = not set(computed_names).isdisjoint(column_names)
        for buffered in group_batches(batches, self.buffer_bytes):
            computed = {}
            if is_needed:
                inputs = concatenate_batches([batch.select(self.input_names) for batch in buffered])
                computed = dict(zip(computed_names, self.function(inputs), strict=True))
            offset = 0
            for batch in buffered:
                arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
                arrays |= {name: computed[name].slice(offset, len(batch)) for name in computed}
                offset += len(batch)
                yield pa.record_batch([arrays[name] for name in column_names], list(column_names))


@dataclass(frozen=True)
class FilterStage:
    """A stage that keeps the rows whose column `mask_name` is true. `schema` lacks that column."""

    schema: pa.Schema
    mask_name: str

    def list_inputs(self, column_names: Sequence[str]) -> list[str]:
        """Return `column_names` and the mask."""
        return [*column_names, self.mask_name]

    def transform_batches(self, batches: Batches, column_names: Sequence[str]) -> Batches:
        """Yield the selected rows of the columns `column_names`."""
        for batch in batches:
            yield batch.select(column_names).filter(batch[self.mask_name])


@dataclass(frozen=True)
class Scan:
    """What a task does to get some columns of `Rows` from a partition.

    Attributes:
        source_names: The columns to read from the partition.
        steps: Each stage, with the columns that it must return.
        schema: The columns of the result.
    """

    source_names: list[str]
    steps: list[tuple[Stage, list[str]]]
    schema: pa.Schema

    @property
    def has_filter(self) -> bool:
        """Whether the result may have fewer rows than the partitions."""
        return any(isinstance(stage, FilterStage) for stage, _ in self.steps)

    def transform_batches(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Return the non-empty batches of `schema`, from a partition's `source_names` columns."""
        result = filter(len, batches)
        for stage, column_names in self.steps:
            result = filter(len, stage.transform_batches(result, column_names))
        return result

    def read_split(self, split: Split) -> Batches:
        """Read `split`, and return its batches of `schema`."""
        return self.transform_batches(split.read_batches(self.source_names))


@dataclass(frozen=True)
class Observation(Generic[Result]):
    """The last step of a write, which also measures the rows.

    Attributes:
        schema: The columns that are written.
        function: Maps a batch to the batch to write, and to its measurements.
        merge: Combines two measurements.
        initial: The measurements of no rows.
    """

    schema: pa.Schema
    function: Callable[[pa.RecordBatch], tuple[pa.RecordBatch, Result]]
    merge: Callable[[Result, Result], Result]
    initial: Result


class ObservedBatches(Generic[Result]):
    """Iterates over the batches to write. After the last one, `result` has their measurements."""

    def __init__(self, batches: Batches, observation: Observation[Result]) -> None:
        self._batches = batches
        self._observation = observation
        self.result = observation.initial

    def __iter__(self) -> Batches:
        for batch in self._batches:
            written_batch, measurements = self._observation.function(batch)
            self.result = self._observation.merge(self.result, measurements)
            yield written_batch


class Lookup(Protocol):
    """A left join that gives each row one value, found by key in a second table.

    Two rows can match only if their keys are equal, so an engine may partition both by key.
    """

    @property
    def field(self) -> pa.Field:
        """The column that the join appends."""

    @property
    def input_names(self) -> Sequence[str]:
        """The columns of the first table that the join reads."""

    def add_row_keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Map a batch of `input_names` to the columns that `find_values` needs, with "key"."""

    def add_lookup_keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Map a batch of the second table to the columns that `find_values` needs, with "key"."""

    def find_values(self, rows: pa.Table, lookup_rows: pa.Table) -> pa.Array:
        """Return the value of `field` for each of `rows`. Both tables have their keys added."""


class Partitions(ABC):
    """Where the rows are, and how an engine runs tasks on them.

    Attributes:
        schema: The columns of the partitions.
        row_count: The number of rows, or None if only a scan can determine it.
    """

    schema: pa.Schema
    row_count: int | None = None

    @abstractmethod
    def map_batches(self, scan: Scan, task: Callable[[Batches], Result]) -> list[Result]:
        """Return the result of `task` on each partition's batches, in partition order."""

    @abstractmethod
    def open_source(self, scan: Scan, storage_level: str) -> AbstractContextManager[BatchSource]:
        """Return a context in which the batches of `scan` are cached for the passes of a fit."""

    @abstractmethod
    def write_parquet(
        self,
        scan: Scan,
        observation: Observation[Result],
        directory: "StoragePath",
        scratch_directory: "StoragePath",
    ) -> Result:
        """Write each row exactly once to Parquet files in `directory`; return the measurements.

        Tasks may leave the files of failed attempts in `scratch_directory`.
        """

    @abstractmethod
    def write_lines(
        self, scan: Scan, observation: Observation[Result], header: str, directory: "StoragePath"
    ) -> Result:
        """Write one .csv file in `directory`, and return the measurements.

        The file has `header`, and then the one string column of `observation` in row order. A line
        feed follows each.
        """

    @abstractmethod
    def join_lookup(self, rows: "Rows", lookup_rows: "Rows", lookup: Lookup) -> "Rows":
        """Return `rows`, which are on these partitions, in their order with `lookup.field`."""

    @abstractmethod
    def map_key_groups(self, rows: "Rows", task: Callable[[pa.Table], Result]) -> list[Result]:
        """Return the result of `task` on each of some non-empty tables that partition `rows`.

        `rows` are on these partitions, and have a string or integer column "key" without nulls.
        Rows with equal keys are in the same table.
        """

    def materialize_rows(self, rows: "Rows") -> "Rows":
        """Return `rows`, which are on these partitions, in the form that suits several scans."""
        return rows


@dataclass(frozen=True)
class Rows:
    """The rows of `partitions` after `stages`."""

    partitions: Partitions
    stages: tuple[Stage, ...] = ()

    @property
    def schema(self) -> pa.Schema:
        """The columns after the last stage."""
        return self.stages[-1].schema if self.stages else self.partitions.schema

    def add_stage(self, stage: Stage) -> "Rows":
        """Return these rows after `stage`."""
        return replace(self, stages=(*self.stages, stage))

    def add_columns(
        self,
        input_names: Sequence[str],
        fields: Sequence[pa.Field],
        function: Callable[[pa.RecordBatch], Sequence[pa.Array]],
        buffer_bytes: int = 0,
    ) -> "Rows":
        """Return these rows with `fields`, which `function` computes. See `ColumnStage`."""
        unique_names = list(dict.fromkeys(input_names))
        return self.add_stage(
            ColumnStage(self.schema, unique_names, fields, function, buffer_bytes)
        )

    def create_scan(self, column_names: Sequence[str] | None = None) -> Scan:
        """Return the scan that gives `column_names`, by default all the columns."""
        names = list(self.schema.names if column_names is None else column_names)
        schema = pa.schema(map(self.schema.field, names), self.schema.metadata)
        steps: list[tuple[Stage, list[str]]] = []
        for stage in reversed(self.stages):
            steps.insert(0, (stage, names))
            names = stage.list_inputs(names)
        return Scan(names, steps, schema)

    def map_partitions(
        self, task: Callable[[Batches], Result], column_names: Sequence[str] | None = None
    ) -> list[Result]:
        """Return the result of `task` on each partition's batches of `column_names`, in order."""
        return self.partitions.map_batches(self.create_scan(column_names), task)

    def count_rows(self) -> int:
        """Return the number of rows, from the files' metadata if possible."""
        keeps_rows = all(isinstance(stage, ColumnStage) for stage in self.stages)
        if keeps_rows and self.partitions.row_count is not None:
            return self.partitions.row_count
        return sum(self.map_partitions(_count_batch_rows, self.schema.names[:1]))

    def materialize_rows(self) -> "Rows":
        """Return these rows for several scans. See `Partitions.materialize_rows`."""
        return self.partitions.materialize_rows(self)

    def join_lookup(self, lookup_rows: "Rows", lookup: Lookup) -> "Rows":
        """Return these rows, in their order, with the column that `lookup` finds."""
        return self.partitions.join_lookup(self, lookup_rows, lookup)


def _count_batch_rows(batches: Iterable[Any]) -> int:
    return sum(map(len, batches))


def create_empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    """Return a batch of `schema` with no rows."""
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)
