"""The `TableAdapter` through which the core fits on `Rows`, and scores them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import pyarrow as pa

from sparkkm.core.data.arrow import (
    get_column_kind,
    normalize_array,
    project_columns,
    resolve_column_path,
    select_column,
)
from sparkkm.core.data.prediction import Predictor
from sparkkm.core.data.table import FieldInfo, Projection, TableAdapter
from sparkkm.core.engine.source import BatchSource
from sparkkm.core.preprocessing.columns import TIME, Column
from sparkkm.core.preprocessing.times import parse_time_zone
from sparkkm.errors import InputError
from sparkkm.etl.rows import Batches, Rows, create_empty_batch
from sparkkm.etl.spark_schema import attach_spark_metadata, has_spark_type

# The type of each field that a `Predictor` returns. The last three list column indices.
FIELD_TYPES = {
    "cluster": pa.int32(),
    "distance": pa.float64(),
    "outlier": pa.bool_(),
    "name": pa.string(),
    "membership": pa.float64(),
    "anomaly_score": pa.float64(),
    "nearest": pa.list_(pa.struct({"cluster": pa.int32(), "distance": pa.float64()})),
    "invalid_columns": pa.list_(pa.int32()),
    "imputed_columns": pa.list_(pa.int32()),
    "unseen": pa.list_(pa.int32()),
}


class RowsTable(TableAdapter):
    """Reads `rows` as a Spark session in `time_zone` reads a DataFrame."""

    def __init__(self, rows: Rows, time_zone: str, cache: ExitStack | None = None) -> None:
        """With `cache`, each source stays open until that closes, for later reads of it."""
        self.rows = rows
        self.time_zone = time_zone
        self.column_names = rows.schema.names
        self._cache = cache
        self._sources: dict[str, BatchSource] = {}

    def get_field(self, name: str) -> FieldInfo:
        """Return the type of the column or struct field `name`, or raise InputError."""
        path = resolve_column_path(self.rows.schema, name)
        empty_batch = create_empty_batch(pa.schema([self.rows.schema.field(path[0])]))
        data_type = normalize_array(select_column(empty_batch, path)).type
        kind = get_column_kind(data_type)
        is_zoned = getattr(data_type, "tz", None) is not None
        return FieldInfo(
            kind,
            str(data_type),
            is_timezone_naive=kind == TIME and not is_zoned,
            is_all_null=pa.types.is_null(data_type),
            time_zone=self.time_zone if is_zoned else None,
        )

    def open_source(
        self, projection: Projection, storage_level: str
    ) -> AbstractContextManager[BatchSource]:
        """Return a context in which the columns of `projection` are cached."""
        scan = self.rows.add_stage(self.create_projector(projection)).create_scan()
        if self._cache is None:
            return self.rows.partitions.open_source(scan, storage_level)
        columns = {
            alias: (column.name, column.kind)
            for alias, column in projection.get_columns_by_alias().items()
        }
        key = repr((columns, dict(projection.role_columns), projection.id_column))
        if key not in self._sources:
            context = self.rows.partitions.open_source(scan, storage_level)
            self._sources[key] = self._cache.enter_context(context)
        return nullcontext(self._sources[key])

    def append_predictions(
        self,
        projection: Projection,
        predictor: Predictor,
        output_columns: dict[str, str],
        drop_invalid: bool,
        metadata: dict[str, Any],
    ) -> Rows:
        """Return the rows with a column for each field in `output_columns`.

        Invalid rows stay whatever `drop_invalid` is, with null outputs, since a job counts them.
        """
        fields = [pa.field(name, FIELD_TYPES[field]) for field, name in output_columns.items()]
        fields[0] = attach_spark_metadata(fields[0], metadata)
        projector = self.create_projector(projection)
        predict = partial(_predict_batch, projector, predictor, list(output_columns))
        input_names = projector.input_schema.names
        return self.rows.add_columns(input_names, fields, predict, predictor.min_batch_bytes)

    def create_projector(self, projection: Projection) -> "_Projector":
        """Return the stage that maps these rows to the batches that the core reads."""
        names = [column.name for column in projection.get_columns_by_alias().values()]
        role_names = projection.role_columns.values()
        names += [*role_names, *filter(None, [projection.id_column])]
        schema = self.rows.schema
        paths = {name: resolve_column_path(schema, name) for name in names}
        for name in (*(column.name for column in projection.columns), *role_names):
            _check_not_arrow_duration(schema, paths[name])
        input_names = dict.fromkeys(path[0] for path in paths.values())
        input_schema = pa.schema(map(schema.field, input_names))
        return _Projector(projection, paths, input_schema, self.time_zone)


def _check_not_arrow_duration(schema: pa.Schema, path: Sequence[str]) -> None:
    """Raise InputError if the field at `path` is a duration that Spark did not write.

    Spark's reader sees its stored integer and pandas its seconds, so a model would be ambiguous.
    """
    field = reduce(lambda parent, name: parent.type.field(name), path[1:], schema.field(path[0]))
    if pa.types.is_duration(field.type) and not has_spark_type(field):
        raise InputError(
            f"The column '{'.'.join(path)}' is of type {field.type}, which Spark and pandas read "
            "in different units. Convert it to a number, such as its seconds."
        )


@dataclass(frozen=True)
class _Projector:
    """The `Stage` that maps a batch of `input_schema` to one of `projection`.

    `paths` has the column and the struct fields for each name in `projection`.
    """

    projection: Projection
    paths: Mapping[str, Sequence[str]]
    input_schema: pa.Schema
    time_zone: str

    @cached_property
    def schema(self) -> pa.Schema:
        """The aliases of `projection`, with their types."""
        return self.project_batch(create_empty_batch(self.input_schema)).schema

    def list_inputs(self, column_names: Sequence[str]) -> list[str]:
        """Return the columns of `input_schema`."""
        return list(self.input_schema.names)

    def transform_batches(self, batches: Batches, column_names: Sequence[str]) -> Batches:
        """Yield the columns `column_names` of each projected batch."""
        return (self.project_batch(batch).select(column_names) for batch in batches)

    def project_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the columns of `projection` from `batch`."""

        def read_column(name: str) -> pa.Array:
            return normalize_array(select_column(batch, self.paths[name]))

        def read_scalar_feature(column: Column) -> pa.Array:
            values = read_column(column.name)
            if getattr(values.type, "tz", None) is None:
                return values
            # A model of zoneless times reads an instant as the session's clocks show it.
            zone = parse_time_zone(self.time_zone) if column.is_timezone_naive else "UTC"
            return values.cast(pa.timestamp("us", zone))

        return project_columns(self.projection, read_column, read_scalar_feature)


def _predict_batch(
    projector: _Projector, predictor: Predictor, fields: Sequence[str], batch: pa.RecordBatch
) -> list[pa.Array]:
    return predictor.predict(projector.project_batch(batch), fields)
